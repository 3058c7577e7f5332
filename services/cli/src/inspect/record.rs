//! `kubebus record`: saves the passes of one key, for a test to replay.

use std::{
    fs::File,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use async_nats::Subscriber;
use futures::StreamExt;
use kubebus_bus::{Bus, protocol_headers, random_id};
use kubebus_protocol::{
    Name, Refusal, Reply, codec,
    guard::OPERATOR,
    recording::{Interest, MAX_PASS_BYTES, Piece, REPEAT_EVERY},
    refusal,
};
use kubebus_runtime::testing::RecordedPass;
use tokio::time::{Instant, interval, sleep_until};

use super::print::{Page, remark};
use crate::Error;

/// The key is woken for its first pass, so that one is due at once.
const FIRST_PASS_TIME: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Options {
    /// The worker's name
    worker: Name,
    /// The key, which for most workers is NAMESPACE/NAME, or NAME for a cluster-scoped object
    key: String,
    /// How many passes to save. The key is woken for the first, and the others are waited for
    #[arg(long, env = "KUBEBUS_PASSES", default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    passes: u32,
    /// Where to save them, in place of standard output. The file must not exist
    #[arg(short, long, env = "KUBEBUS_FILE", value_name = "FILE")]
    file: Option<PathBuf>,
    #[command(flatten)]
    bus: kubebus_bus::Options,
}

pub async fn run(Options { worker, key, passes, file, bus }: Options) -> Result<ExitCode, Error> {
    let cannot_create = |path: &PathBuf, error| format!("cannot create {}: {error}", path.display());
    if let Some(path) = file.as_ref().filter(|path| path.exists()) {
        return Err(cannot_create(path, io::ErrorKind::AlreadyExists.into()).into());
    }
    let bus = Bus::connect_once(&bus, OPERATOR).await?;
    let interest = Interest { id: random_id().parse()?, key };
    let messages = bus.client().subscribe(bus.subjects().recorded(&worker, &interest.id)).await?;
    let mut arrivals = Arrivals { messages, text: String::new() };
    let mut repeats = interval(REPEAT_EVERY);
    let deadline = Instant::now() + FIRST_PASS_TIME;
    let mut output: Option<Box<dyn Write>> = None;
    let mut saved = 0;
    while saved < passes {
        let arrival = tokio::select! {
            arrival = arrivals.next() => arrival?,
            _ = repeats.tick() => {
                let body = codec::encode(&interest)?.into();
                bus.client().publish_with_headers(bus.subjects().record(&worker), protocol_headers(None), body).await?;
                continue;
            }
            () = sleep_until(deadline), if saved == 0 => return Err(format!(
                "no pass came from {worker} within {FIRST_PASS_TIME:?}; check in `kubebus status` that it runs and owns \
                 its shards, that its runtime can record, and that NATS lets it publish on {}",
                bus.subjects().scoped(format_args!("recorded.{worker}.*"))
            ).into()),
        };
        let pass = match arrival {
            Ok(pass) => pass,
            Err(refusal) => {
                remark(format_args!("a pass is left out: {}", refusal.message));
                continue;
            }
        };
        // The file is made only now, so that a recording which fails leaves none.
        let output = match (&mut output, &file) {
            (Some(output), _) => output,
            (none, Some(path)) => {
                none.insert(Box::new(File::create_new(path).map_err(|error| cannot_create(path, error))?))
            }
            (none, None) => none.insert(Box::new(io::stdout())),
        };
        output.write_all(Page::json(&pass)?.text().as_bytes())?;
        saved += 1;
        remark(format_args!("saved pass {saved} of {passes}: {}", summary(&pass)));
    }
    Ok(ExitCode::SUCCESS)
}

fn summary(pass: &RecordedPass) -> String {
    let read = super::count(pass.objects().count(), "object");
    let halt = pass.halt.as_ref().map(|why| format!(", and halted: {why}")).unwrap_or_default();
    let doubt = if pass.key_exists { "" } else { "; no object stands for this key, so check its spelling" };
    format!("it read {read}{halt}{doubt}")
}

/// Puts passes together from their pieces.
struct Arrivals {
    messages: Subscriber,
    text: String,
}

impl Arrivals {
    /// The next pass, or why one is left out. Cancelling this loses nothing.
    async fn next(&mut self) -> Result<Result<RecordedPass, Refusal>, Error> {
        loop {
            let message = self.messages.next().await.ok_or(kubebus_bus::Error::Disconnected)?;
            let Piece { offset, total, text } = match Result::from(Bus::read::<Reply<Piece>>(&message)?) {
                Ok(piece) => piece,
                Err(refusal) => return Ok(Err(refusal)),
            };
            if offset == 0 {
                self.text.clear();
            }
            if offset != self.text.len() || total > MAX_PASS_BYTES {
                return Ok(Err(refusal!(Unavailable, "a part of it was lost")));
            }
            self.text += &text;
            if self.text.len() >= total {
                return Ok(Ok(serde_json::from_str(&std::mem::take(&mut self.text))?));
            }
        }
    }
}
