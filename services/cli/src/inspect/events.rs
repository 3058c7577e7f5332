//! `kubebus events`: prints a subscription's log.

use std::process::ExitCode;

use kubebus_bus::Error as BusError;
use kubebus_protocol::{Name, names::token};

use super::{Common, Format, print::Page, selection::Scope, snapshot::Snapshot, span::Span};
use crate::Error;

#[derive(clap::Args)]
#[group(id = "events")]
pub struct Options {
    /// The subscription's name
    name: Name,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    span: Span,
    #[command(flatten)]
    common: Common,
}

pub async fn run(Options { name, scope, span, common }: Options) -> Result<ExitCode, Error> {
    let bus = common.connect().await?;
    let stream = bus.subjects().log_stream(&name);
    if let Err(BusError::NoStream) = bus.stream_state(&stream).await {
        Snapshot::now(&bus).await?.subscription(name.as_str())?;
    }
    let prefix = bus.subjects().log_prefix(&name);
    // A gap has no namespace, and nor has an object of a kind that is not namespaced.
    let namespaces = [scope.namespace(), ""].into_iter().filter(|_| !scope.namespace().is_empty());
    let filters = namespaces.map(|namespace| format!("{prefix}*.{}.*", token(namespace))).collect();
    span.read(&bus, stream, filters, |event| {
        if common.output == Format::Yaml {
            let event: serde_json::Value = serde_json::from_slice(&event.payload)?;
            return Ok(Format::Yaml.print_one(&event, Page::default)?);
        }
        let mut page = Page::default();
        page.line(String::from_utf8_lossy(&event.payload));
        Ok(page.print()?)
    })
    .await?;
    Ok(ExitCode::SUCCESS)
}
