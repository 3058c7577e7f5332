//! `kubebus lead`: stand for a pool, and act while leading.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use futures::future::OptionFuture;
use kubebus_runtime::{
    bus::{self, Bus, Role, duration_within},
    election::{Candidate, Pool},
    telemetry::Health,
};

use crate::{
    Error,
    apply::Applier,
    command::{Program, Signals},
    watchdog::Watchdog,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_millis(2500);
/// The default with a command. It outlasts an election within NATS, since restarting a command is costly.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(15);

/// The arguments that name a pool.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "pool-name")]
pub(crate) struct PoolOptions {
    /// The pool's name
    pool: String,
    /// Use the pool of this minor version: v1.30.2+k0s.0 means 1.30
    #[arg(long, env = "KUBEBUS_POOL_VERSION", value_name = "VERSION")]
    version: Option<String>,
    /// The Lease, as when joining an existing election [default: kubebus-POOL, or kubebus-POOL-VERSION]
    #[arg(long, env = "KUBEBUS_LEASE_NAME", value_name = "NAME")]
    lease_name: Option<String>,
    /// The Lease's namespace [default: leader-pool's --pool-namespace]
    #[arg(long, env = "KUBEBUS_LEASE_NAMESPACE", value_name = "NAME")]
    lease_namespace: Option<String>,
}

impl PoolOptions {
    pub fn pool(&self) -> Result<Pool, Error> {
        let mut pool = Pool::new(&self.pool)?;
        if let Some(version) = &self.version {
            pool = pool.with_version(version)?;
        }
        if let Some(name) = &self.lease_name {
            pool = pool.with_lease_name(name)?;
        }
        if let Some(namespace) = &self.lease_namespace {
            pool = pool.with_lease_namespace(namespace)?;
        }
        Ok(pool)
    }
}

/// The arguments of `kubebus lead`.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "lead")]
pub struct Options {
    #[command(flatten)]
    pool: PoolOptions,
    /// How long a silent leader keeps the pool, from 500ms to 5m [default: 2500ms; 15s with a command]
    #[arg(long, env = "KUBEBUS_TIMEOUT", value_parser = duration_within("500ms"..="5m"), value_name = "DURATION")]
    timeout: Option<Duration>,
    /// Keep this folder's manifests applied while leading
    #[arg(long, env = "KUBEBUS_APPLY", value_name = "DIR")]
    apply: Option<PathBuf>,
    /// Take an object over from an older version of the pool, once that has no candidate
    #[arg(long, env = "KUBEBUS_TAKE_OVER", requires_all = ["apply", "version"])]
    take_over: bool,
    /// Run this while leading
    #[arg(last = true, value_name = "CMD")]
    command: Vec<OsString>,
}

/// Stands until the command exits or a signal ends it, and gives the status to exit with. It catches the
/// process's signals itself, as they are meant for the command.
pub async fn run(bus: &bus::Options, health: &Health, options: Options) -> Result<u8, Error> {
    let pool = options.pool.pool()?;
    let program = Program::find(&options.command)?;
    let timeout =
        options.timeout.unwrap_or(if program.is_some() { COMMAND_TIMEOUT } else { DEFAULT_TIMEOUT });
    let applier =
        options.apply.map(|dir| Applier::open(dir, &pool, options.take_over, health)).transpose()?;
    let mut signals = Signals::catch()?;
    let identity = pool.identity();
    let bus = tokio::select! {
        bus = Bus::connect(bus, &identity, Role::Worker, health) => bus?,
        () = signals.ending() => return Ok(0),
    };
    let mut candidate = Candidate::stand(&bus, pool.clone(), timeout, health)?;
    tracing::info!("standing for {pool}");
    let outcome = serve(&bus, &pool, &mut candidate, program, applier, signals).await;
    candidate.resign().await;
    outcome
}

/// Serves one term after another. No work is running when it returns.
async fn serve(
    bus: &Bus,
    pool: &Pool,
    candidate: &mut Candidate,
    program: Option<Program<'_>>,
    applier: Option<Applier>,
    mut signals: Signals,
) -> Result<u8, Error> {
    loop {
        // Started ahead, so that a failover does not wait for it.
        let watchdog = OptionFuture::from(program.as_ref().map(|_| Watchdog::start())).await.transpose()?;
        let leadership = tokio::select! {
            biased;
            () = signals.ending() => return Ok(0),
            leadership = candidate.lead() => leadership,
        };
        tracing::info!("leading {pool} in term {} as {}", leadership.term(), leadership.id());
        let applying = async {
            OptionFuture::from(applier.as_ref().map(|applier| applier.serve(bus, &leadership))).await;
            std::future::pending().await
        };
        let running = async {
            match program.as_ref().zip(watchdog) {
                Some((program, watchdog)) => program.run(pool, &leadership, watchdog, &mut signals).await,
                None => tokio::select! {
                    () = leadership.lost() => Ok(None),
                    () = signals.ending() => Ok(Some(0)),
                },
            }
        };
        let exit = tokio::select! {
            exit = running => exit?,
            never = applying => never,
        };
        match exit {
            Some(code) => return Ok(code),
            None => tracing::warn!("lost {pool} in term {}; standing again", leadership.term()),
        }
    }
}
