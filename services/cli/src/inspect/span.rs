//! `--since` and `--follow`: which part of a stream of history a command prints.

use std::time::Duration;

use jiff::Timestamp;
use kubebus_bus::{Bus, Delivery, Scroll, Start, duration_within};

use super::print::remark;
use crate::Error;

#[derive(Clone, Copy, Default, clap::Args)]
#[group(id = "start")]
pub struct Since {
    /// Only what is newer than this: a duration such as 10m or 1h, or a time such as 2030-01-31T09:00:00Z
    #[arg(long, alias = "since-time", env = "KUBEBUS_SINCE", value_parser = parse, value_name = "WHEN")]
    pub since: Option<Timestamp>,
}

/// Reads a duration before now, or a time.
pub fn parse(text: &str) -> Result<Timestamp, String> {
    let ago = |duration: Duration| Timestamp::now().checked_sub(duration).unwrap_or_default();
    let time = text.parse().or_else(|_| duration_within(..)(text).map(ago));
    let time =
        time.map_err(|_| "expected a duration such as 10m or 1h, or a time such as 2030-01-31T09:00:00Z")?;
    Ok(time.max(Timestamp::UNIX_EPOCH))
}

impl Since {
    pub fn start(self) -> Start {
        self.since.map_or(Start::First, Start::At)
    }
}

#[derive(Clone, Copy, Default, clap::Args)]
#[group(id = "span")]
pub struct Span {
    #[command(flatten)]
    pub since: Since,
    /// Go on printing what is new
    #[arg(short, long, visible_alias = "watch", short_alias = 'w', env = "KUBEBUS_FOLLOW")]
    pub follow: bool,
}

impl Span {
    /// Shows `each` the messages that match `filters`. While following, it outlasts every outage.
    pub async fn read(
        self,
        bus: &Bus,
        stream: String,
        filters: Vec<String>,
        mut each: impl FnMut(Delivery) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if !self.follow {
            // Under a steady flow a slow reader would never catch up.
            let last = bus.stream_state(&stream).await?.last_seq;
            let mut scroll = Scroll::new(bus, stream, filters, self.since.start());
            while let Some(delivery) =
                scroll.next_stored().await?.filter(|delivery| delivery.sequence <= last)
            {
                each(delivery)?;
            }
            return Ok(());
        }
        let mut scroll = Scroll::new(bus, stream, filters, self.since.start());
        let mut is_waiting = false;
        loop {
            match scroll.next().await {
                Ok(delivery) => {
                    is_waiting = false;
                    delivery.map_or(Ok(()), &mut each)?;
                }
                Err(error) if !std::mem::replace(&mut is_waiting, true) => {
                    remark(format_args!("waiting: {error}"))
                }
                Err(_) => {}
            }
        }
    }
}
