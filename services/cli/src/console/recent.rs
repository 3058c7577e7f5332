//! The newest audit records, in memory, so that a page which refreshes itself does not read the stream each time.

use std::{collections::VecDeque, convert::Infallible, sync::Arc, time::Duration};

use kubebus_bus::{Bus, Error, Scroll, Start};
use kubebus_protocol::{audit::Record, codec};
use parking_lot::Mutex;

pub const MAX_RECORDS: usize = 20_000;
const MAX_BYTES: usize = 32 << 20;
/// A list shows only the paths of a record's first few fields.
const KEPT_FIELDS: usize = 3;

#[derive(Default)]
pub struct Recent(Mutex<Records>);

#[derive(Default)]
struct Records {
    /// Oldest first, each with its size.
    all: VecDeque<(Arc<Record>, usize)>,
    bytes: usize,
    /// Whether the stream has older ones.
    is_partial: bool,
}

impl Recent {
    pub async fn follow(&self, bus: &Bus) -> Infallible {
        let stream = bus.subjects().audit_stream();
        let skipped = loop {
            match bus.stream_state(&stream).await {
                Ok(state) if state.messages > MAX_RECORDS as u64 => {
                    break state.last_seq - MAX_RECORDS as u64;
                }
                Ok(_) | Err(Error::NoStream) => break 0,
                Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            }
        };
        self.0.lock().is_partial = skipped > 0;
        let mut scroll = Scroll::new(bus, stream, Vec::new(), Start::After(skipped));
        loop {
            if let Ok(Some(delivery)) = scroll.next().await
                && let Ok(record) = codec::decode(&delivery.payload)
            {
                self.add(record);
            }
        }
    }

    fn add(&self, mut record: Record) {
        record.last_state = None;
        record.diff.omitted += record.diff.fields.len().saturating_sub(KEPT_FIELDS);
        record.diff.fields.truncate(KEPT_FIELDS);
        record.diff.fields.iter_mut().for_each(|field| (field.before, field.after) = (None, None));
        let size = codec::encode(&record).map_or(0, |bytes| bytes.len());
        let records = &mut *self.0.lock();
        records.bytes += size;
        records.all.push_back((Arc::new(record), size));
        while records.all.len() > MAX_RECORDS || records.bytes > MAX_BYTES {
            records.bytes -= records.all.pop_front().map_or(0, |(_, size)| size);
            records.is_partial = true;
        }
    }

    /// The newest `limit` records that are wanted, newest first.
    pub fn newest(&self, limit: usize, is_wanted: impl Fn(&Record) -> bool) -> Vec<Arc<Record>> {
        let records = self.0.lock();
        records
            .all
            .iter()
            .rev()
            .map(|(record, _)| record)
            .filter(|record| is_wanted(record))
            .take(limit)
            .cloned()
            .collect()
    }

    /// When the oldest record here was made, unless these are all that there are.
    pub fn horizon(&self) -> Option<jiff::Timestamp> {
        let records = self.0.lock();
        records.all.front().filter(|_| records.is_partial).map(|(record, _)| record.time)
    }
}
