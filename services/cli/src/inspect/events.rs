//! `kubebus events`: prints a subscription's log.

use std::process::ExitCode;

use kubebus_bus::{Bus, Error as BusError};
use kubebus_protocol::{Name, guard::OPERATOR, names::token};

use super::{print::Page, snapshot::Snapshot, span::Span};
use crate::Error;

#[derive(clap::Args)]
#[group(id = "events")]
pub struct Options {
    /// The subscription's name
    name: Name,
    /// Only this namespace, and gaps [default: all]
    #[arg(short, long, env = "KUBEBUS_NAMESPACE", value_name = "NAME")]
    namespace: Option<Name>,
    /// Every namespace, even if one is given
    #[arg(short = 'A', long, env = "KUBEBUS_ALL_NAMESPACES")]
    all_namespaces: bool,
    #[command(flatten)]
    span: Span,
    #[command(flatten)]
    bus: kubebus_bus::Options,
}

pub async fn run(Options { name, namespace, all_namespaces, span, bus }: Options) -> Result<ExitCode, Error> {
    let bus = Bus::connect_once(&bus, OPERATOR).await?;
    let stream = bus.subjects().log_stream(&name);
    if let Err(BusError::NoStream) = bus.stream_state(&stream).await {
        Snapshot::now(&bus).await?.subscription(name.as_str())?;
    }
    let prefix = bus.subjects().log_prefix(&name);
    // A gap has no namespace, and nor has an object of a kind that is not namespaced.
    let namespaces =
        namespace.iter().filter(|_| !all_namespaces).flat_map(|namespace| [namespace.as_str(), ""]);
    let filters = namespaces.map(|namespace| format!("{prefix}*.{}.*", token(namespace))).collect();
    span.read(&bus, stream, filters, |event| {
        let mut page = Page::default();
        page.line(String::from_utf8_lossy(&event.payload));
        Ok(page.print()?)
    })
    .await?;
    Ok(ExitCode::SUCCESS)
}
