//! The commands that look into a running system. They need the bus and nothing else.

pub mod audit;
pub mod causes;
pub mod checks;
pub mod doctor;
mod events;
pub mod keys;
pub mod print;
mod record;
pub mod selection;
pub mod snapshot;
pub mod span;
mod status;
mod streams;
pub mod subscriptions;
mod tail;
mod why;

use std::{collections::BTreeSet, io::ErrorKind, process::ExitCode};

use kubebus_bus::Bus;
use kubebus_protocol::{
    guard::OPERATOR,
    inspect::{Kind, Lookup},
};

use self::print::Format;
use crate::Error;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show services, feeds, pools, writes and refusals
    Status(status::Options),
    /// List a worker's keys that are failing, waiting or hot
    Keys(keys::Options),
    /// Run a worker's failing and waiting keys now, or one key
    Retry(keys::Retry),
    /// List the writes and refusals of every worker, or print what was deleted
    Audit(audit::Options),
    /// Print the changes of a kind as they happen
    Tail(tail::Options),
    /// Explain the recent writes to an object
    Why(why::Options),
    /// Print a subscription's events as JSON lines
    Events(events::Options),
    /// Save the next passes of one key, for a test to replay
    Record(record::Options),
    /// Check NATS, RBAC, CRDs and webhooks, and say how to fix what is wrong
    Doctor(Common),
    /// Print a shell's completion script
    #[command(alias = "completion")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(clap::Args)]
#[group(id = "inspect")]
pub struct Common {
    /// How to print
    #[arg(short, long, env = "KUBEBUS_OUTPUT", value_enum, default_value_t, value_name = "FORMAT")]
    output: Format,
    #[command(flatten)]
    bus: kubebus_bus::Options,
}

impl Common {
    async fn connect(&self) -> Result<Bus, kubebus_bus::Error> {
        Bus::connect_once(&self.bus, OPERATOR).await
    }
}

/// `cli` describes the whole command line, for completions.
pub async fn run(command: Command, cli: fn() -> clap::Command) -> Result<ExitCode, Error> {
    let result = match command {
        Command::Status(options) => status::run(options).await,
        Command::Keys(options) => keys::run(options).await,
        Command::Retry(options) => keys::retry(options).await,
        Command::Audit(options) => audit::run(options).await,
        Command::Tail(options) => tail::run(options).await,
        Command::Why(options) => why::run(options).await,
        Command::Events(options) => events::run(options).await,
        Command::Record(options) => record::run(options).await,
        Command::Doctor(common) => doctor::run(common).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut cli(), "kubebus", &mut script);
            print::write(&script).map(|()| ExitCode::SUCCESS).map_err(Error::from)
        }
    };
    result.or_else(|error| match error.downcast_ref::<std::io::Error>() {
        // The reader of a pipe has all that it wants.
        Some(error) if error.kind() == ErrorKind::BrokenPipe => Ok(ExitCode::SUCCESS),
        _ => Err(print::safe(&error.to_string()).into()),
    })
}

/// The kinds that `spelling` may mean, best first.
async fn kinds(bus: &Bus, spelling: &str) -> Result<Vec<Kind>, kubebus_bus::Error> {
    bus.ask("watcher", "kind", &Lookup { spelling: spelling.into() }).await
}

fn no_such_kind(spelling: &str) -> Error {
    format!("the cluster has no kind {spelling:?}; `kubectl api-resources` lists them").into()
}

/// `n` things, such as `1 replica` or `2 replicas`.
pub fn count(n: usize, thing: &str) -> String {
    format!("{n} {thing}{}", if n == 1 { "" } else { "s" })
}

/// The first few of some names.
pub fn some(names: impl IntoIterator<Item: AsRef<str>>, most: usize) -> Option<String> {
    let names = Vec::from_iter(BTreeSet::from_iter(names.into_iter().map(|name| name.as_ref().to_owned())));
    let (first, rest) = names.split_at(names.len().min(most));
    let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
    (!first.is_empty()).then(|| first.join(", ") + &more)
}
