//! `kubebus lead` and `kubebus retire`.

use std::process::ExitCode;

use kubebus_runtime::{
    bus,
    telemetry::{self, Telemetry},
};

use crate::Error;

#[derive(clap::Args)]
#[group(skip)]
pub struct Lead {
    #[command(flatten)]
    options: kubebus_leader_pool::lead::Options,
    #[command(flatten)]
    bus: bus::Options,
    #[command(flatten)]
    telemetry: telemetry::Options,
}

#[derive(clap::Args)]
#[group(skip)]
pub struct Retire {
    #[command(flatten)]
    options: kubebus_leader_pool::retire::Options,
    #[command(flatten)]
    bus: bus::Options,
}

pub async fn lead(Lead { options, bus, telemetry }: Lead) -> Result<ExitCode, Error> {
    let telemetry = Telemetry::start("kubebus-lead", &telemetry).await?;
    let code = kubebus_leader_pool::lead::run(&bus, telemetry.health(), options).await;
    telemetry.finish().await;
    Ok(code?.into())
}

pub async fn retire(Retire { options, bus }: Retire) -> Result<ExitCode, Error> {
    let mut has_deleted = false;
    let pool = kubebus_leader_pool::retire::run(&bus, options, |target| {
        has_deleted = true;
        println!("deleted {target}");
    })
    .await?;
    if !has_deleted {
        println!(
            "found nothing to delete by the Lease {}; if the pool's candidates had --lease-name or --lease-namespace, run this again with them",
            pool.lease_name()
        );
    }
    println!("retired {pool}");
    Ok(ExitCode::SUCCESS)
}

pub async fn guard() -> Result<ExitCode, Error> {
    kubebus_leader_pool::guard::run().await?;
    Ok(ExitCode::SUCCESS)
}
