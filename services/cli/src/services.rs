//! Running a service as this process.

use std::process::ExitCode;

use kubebus_runtime::{Host, Process};

use crate::Error;

pub async fn serve<E: Into<Error>>(
    name: &str,
    process: Process,
    service: impl AsyncFnOnce(Host) -> Result<(), E>,
) -> Result<ExitCode, Error> {
    process.run(&format!("kubebus-{name}"), service).await?;
    Ok(ExitCode::SUCCESS)
}
