//! Running a worker as a program.

use kubebus_bus::{Host, MemberOptions};
use kubebus_telemetry::{Telemetry, shutdown_on_signal};

/// The flags that every kubebus service has. Parse them alone with [`Process::from_args`], or flatten
/// them into a command line of your own.
#[derive(Clone, clap::Parser)]
#[command(about = None, long_about = None)]
#[group(id = "process")]
#[non_exhaustive]
pub struct Process {
    /// Run a worker beside the live one: take none of its shards, change nothing, and log what it would write
    #[arg(long, env = "KUBEBUS_SHADOW", help_heading = "Guards")]
    pub shadow: bool,
    /// How to reach the bus.
    #[command(flatten)]
    pub bus: kubebus_bus::Options,
    /// How to be a member.
    #[command(flatten)]
    pub member: MemberOptions,
    /// Logs and endpoints.
    #[command(flatten)]
    pub telemetry: kubebus_telemetry::Options,
}

impl Process {
    /// Reads the program's arguments and variables, and exits with a message if they are wrong.
    pub fn from_args() -> Self {
        clap::Parser::parse()
    }

    /// Runs `service` with logs, traces, metrics and health endpoints under the name `program`. SIGTERM and
    /// SIGINT shut its host down.
    pub async fn run<E>(
        self,
        program: &str,
        service: impl AsyncFnOnce(Host) -> Result<(), E>,
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>>
    where
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        let shutdown = shutdown_on_signal()?;
        let telemetry = Telemetry::start(program, &self.telemetry).await?;
        let mut host = Host::new(self.bus, self.member, telemetry.health().clone(), shutdown);
        host.shadow = self.shadow;
        let result = service(host).await;
        telemetry.finish().await;
        result.map_err(Into::into)
    }
}
