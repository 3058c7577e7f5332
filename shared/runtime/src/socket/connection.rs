//! The socket to the worker, on which many jobs are open at once.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use futures::StreamExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    io::AsyncWriteExt,
    net::unix::{OwnedReadHalf, OwnedWriteHalf},
    sync::mpsc,
    time::{Instant, MissedTickBehavior, interval, timeout_at},
};
use tokio_util::codec::{FramedRead, LinesCodec, LinesCodecError};

use super::messages::{Head, Message, decode};

const MAX_LINE_MIB: usize = 16;
const QUEUED_LINES: usize = 64;
/// Each job that is never answered probably holds one of the worker's threads for good.
const MAX_OVERDUE: usize = 64;
/// How many pings the worker may miss.
const PINGS: u32 = 10;
/// For how many pings a job may be overdue. By default that is a minute.
const OVERDUE_PINGS: u32 = 6 * PINGS;
pub(super) const GONE: &str = "the worker closed the socket";

pub(super) struct Lines(FramedRead<OwnedReadHalf, LinesCodec>);

impl Lines {
    pub fn new(socket: OwnedReadHalf) -> Self {
        Self(FramedRead::new(socket, LinesCodec::new_with_max_length(MAX_LINE_MIB << 20)))
    }

    pub async fn next(&mut self) -> Result<(Head, String), String> {
        let line = self.0.next().await.ok_or(GONE)?.map_err(|error| match error {
            LinesCodecError::MaxLineLengthExceeded => {
                format!("the worker wrote a line of over {MAX_LINE_MIB} MiB")
            }
            LinesCodecError::Io(error) if error.kind() == std::io::ErrorKind::ConnectionReset => GONE.into(),
            LinesCodecError::Io(error) => format!("cannot read from the worker: {error}"),
        })?;
        Ok((Head::of(&line)?, line))
    }
}

#[derive(Default)]
struct Jobs {
    last_id: u64,
    open: HashMap<u64, mpsc::Sender<String>>,
    /// Those that were given up, and that the worker has not ended, each with its key and the pings since then.
    overdue: HashMap<u64, (String, u32)>,
    is_closed: bool,
}

pub(super) struct Connection {
    outgoing: mpsc::Sender<String>,
    jobs: Mutex<Jobs>,
    job_timeout: Duration,
    /// The pings since the worker was last heard.
    missed: AtomicU32,
}

impl Connection {
    /// Also gives the lines to write, for [`Self::serve`].
    pub fn new(job_timeout: Duration) -> (Self, mpsc::Receiver<String>) {
        let (outgoing, queued) = mpsc::channel(QUEUED_LINES);
        (Self { outgoing, jobs: Mutex::default(), job_timeout, missed: AtomicU32::new(0) }, queued)
    }

    /// Carries messages until the worker is of no more use, and says why. Every job then fails.
    pub async fn serve(
        &self,
        lines: Lines,
        socket: OwnedWriteHalf,
        queued: mpsc::Receiver<String>,
        patience: Duration,
    ) -> String {
        let Err(why) = tokio::select! {
            ended = self.read(lines) => ended,
            ended = write(socket, queued) => ended,
            ended = self.ping(patience) => ended,
        };
        self.close();
        why
    }

    pub fn close(&self) {
        *self.jobs.lock() = Jobs { is_closed: true, ..Jobs::default() };
    }

    async fn read(&self, mut lines: Lines) -> Result<Infallible, String> {
        loop {
            let (head, line) = lines.next().await?;
            self.missed.store(0, Ordering::Relaxed);
            match head.id {
                _ if head.r#type == "pong" => {}
                None => return Err(format!("the worker sent a message with no id: {line:.200}")),
                Some(id) => self.route(id, &head, line)?,
            }
        }
    }

    fn route(&self, id: u64, head: &Head, line: String) -> Result<(), String> {
        let mut jobs = self.jobs.lock();
        let job = if head.ends_a_job() { jobs.open.remove(&id) } else { jobs.open.get(&id).cloned() };
        match job {
            Some(job) if job.try_send(line).is_err() => {
                return Err(format!("the worker does not wait for the answers in job {id}"));
            }
            Some(_) => {}
            None if !head.ends_a_job() => self.dismiss(id),
            None if jobs.overdue.remove(&id).is_some() => {
                tracing::warn!("the worker ended job {id} too late, so that is ignored")
            }
            None => tracing::warn!(
                "the worker ended job {id} a second time, or was never given it, so that is ignored"
            ),
        }
        Ok(())
    }

    /// Answers a read of a job that was given up, so that the worker does not wait for ever.
    fn dismiss(&self, id: u64) {
        _ = self.outgoing.try_send(answer(id, Err("the job is over".into())));
    }

    /// Pings are counted, not timed, so that a pause of this process is not held against the worker.
    async fn ping(&self, patience: Duration) -> Result<Infallible, String> {
        let mut ticks = interval(patience / PINGS);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            if self.missed.fetch_add(1, Ordering::Relaxed) >= PINGS {
                return Err(format!("the worker has said nothing for {patience:?}, not even to a ping"));
            } else if self.jobs.lock().overdue.len() >= MAX_OVERDUE {
                return Err(format!("the worker hangs in {MAX_OVERDUE} jobs"));
            }
            for (id, (key, pings)) in &mut self.jobs.lock().overdue {
                *pings += 1;
                if *pings > OVERDUE_PINGS {
                    return Err(format!("the worker hangs in job {id} {key:?}, long after its time ran out"));
                }
            }
            _ = self.outgoing.try_send(json!({"type": "ping"}).to_string());
        }
    }

    /// Gives the worker a job. `message` gains its id.
    pub async fn begin(&self, mut message: Value) -> Result<Job<'_>, String> {
        // There is room for a read and an end, in case the worker gives up waiting for an answer.
        let (sender, lines) = mpsc::channel(2);
        let id = {
            let mut jobs = self.jobs.lock();
            let id = jobs.last_id + 1;
            jobs.last_id = id;
            if jobs.is_closed {
                return Err(GONE.into());
            }
            jobs.open.insert(id, sender);
            id
        };
        let deadline = Instant::now() + self.job_timeout;
        let key = message["key"].as_str().unwrap_or_default().to_owned();
        let mut job = Job { connection: self, id, key, lines, deadline, owes_an_answer: false };
        message["id"] = id.into();
        job.send(message.to_string()).await?;
        Ok(job)
    }
}

fn answer(id: u64, result: Result<String, String>) -> String {
    match result {
        Ok(result) => format!(r#"{{"type":"answer","id":{id},"result":{result}}}"#),
        Err(why) => json!({"type": "answer", "id": id, "unknown": why}).to_string(),
    }
}

async fn write(mut socket: OwnedWriteHalf, mut queued: mpsc::Receiver<String>) -> Result<Infallible, String> {
    loop {
        let line = queued.recv().await.ok_or(GONE)? + "\n";
        socket.write_all(line.as_bytes()).await.or(Err(GONE))?;
    }
}

/// One pass, clean-up or validation. Dropping it gives it up.
pub(super) struct Job<'a> {
    connection: &'a Connection,
    id: u64,
    key: String,
    lines: mpsc::Receiver<String>,
    deadline: Instant,
    owes_an_answer: bool,
}

impl Job<'_> {
    /// Answers the last read with a result, which is JSON, or with why there is none.
    pub async fn answer(&mut self, result: Result<String, String>) -> Result<(), String> {
        self.send(answer(self.id, result)).await
    }

    async fn send(&mut self, line: String) -> Result<(), String> {
        self.connection.outgoing.send(line).await.or(Err(GONE))?;
        self.owes_an_answer = false;
        Ok(())
    }

    pub async fn next(&mut self) -> Result<Message, String> {
        let late = |_| format!("the worker did not finish within {:?}", self.connection.job_timeout);
        let line = timeout_at(self.deadline, self.lines.recv()).await.map_err(late)?.ok_or(GONE)?;
        self.owes_an_answer = true;
        decode(&line)
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        let mut jobs = self.connection.jobs.lock();
        if jobs.open.remove(&self.id).is_some() {
            jobs.overdue.insert(self.id, (std::mem::take(&mut self.key), 0));
            if self.owes_an_answer || !self.lines.is_empty() {
                self.connection.dismiss(self.id);
            }
        }
    }
}
