//! `kubebus unsubscribe`.

use std::process::ExitCode;

use kubebus_bus::Bus;
use kubebus_protocol::{Done, Name, guard::OPERATOR, subscription::UNSUBSCRIBE};

use crate::{
    Error,
    inspect::{count, snapshot::Snapshot},
};

#[derive(clap::Args)]
#[group(id = "unsubscribe")]
pub struct Options {
    /// The subscription's name
    name: Name,
    #[command(flatten)]
    bus: kubebus_bus::Options,
}

pub async fn run(Options { name, bus }: Options) -> Result<ExitCode, Error> {
    let bus = Bus::connect_once(&bus, OPERATOR).await?;
    let snapshot = Snapshot::now(&bus).await?;
    let events = snapshot.subscription(name.as_str())?.events;
    let mut running = snapshot
        .services
        .iter()
        .filter(|service| service.name == name.as_str())
        .flat_map(|service| service.running());
    if let Some(replica) = running.next() {
        return Err(format!(
            "{name} still runs on {}, which would make the log again; stop it first",
            replica.id
        )
        .into());
    }
    bus.ask::<Done>("watcher", UNSUBSCRIBE, &name).await?;
    println!("deleted the subscription {name}, with {}", count(events as usize, "event"));
    Ok(ExitCode::SUCCESS)
}
