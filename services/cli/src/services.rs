//! Running a service as this process.

use std::process::ExitCode;

use clap::Args;
use kubebus_runtime::{Host, Process};

use crate::Error;

/// A service's own flags, those that it shares with some other services, and those of every process.
#[derive(Args)]
#[group(skip)]
pub struct Service<Own: Args, Shared: Args = ()> {
    #[command(flatten)]
    own: Own,
    #[command(flatten)]
    shared: Shared,
    #[command(flatten)]
    process: Process,
}

impl<Own: Args, Shared: Args> Service<Own, Shared> {
    pub async fn serve<E: Into<Error>>(
        self,
        name: &str,
        run: impl AsyncFnOnce(Host, Own, Shared) -> Result<(), E>,
    ) -> Result<ExitCode, Error> {
        self.process
            .run(&format!("kubebus-{name}"), async |host| run(host, self.own, self.shared).await)
            .await?;
        Ok(ExitCode::SUCCESS)
    }
}
