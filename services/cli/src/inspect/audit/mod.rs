//! `kubebus audit`: the writes and refusals of every worker.

pub mod filter;
mod manifests;

use std::{collections::BTreeSet, process::ExitCode};

use kubebus_bus::Error as BusError;
use kubebus_protocol::{Name, Verb, audit::Record, codec};

use self::{filter::Filter, manifests::Manifests};
use super::{
    Common,
    print::{Page, remark},
    selection::{self, Scope},
    some,
    span::Span,
    why::heading,
};
use crate::Error;

#[derive(clap::Args)]
#[group(id = "audit")]
pub struct Options {
    /// Kinds and names as kubectl takes them: cm, cm,deploy, cm settings or cm/settings [default: all]
    #[arg(value_name = "KIND [NAME]")]
    objects: Vec<String>,
    #[command(flatten)]
    scope: Scope,
    /// Only these workers
    #[arg(long, env = "KUBEBUS_AUDIT_WORKER", value_delimiter = ',', value_name = "NAMES")]
    worker: Vec<Name>,
    /// Only these verbs: create, replace, patch, apply, delete or event. An eviction counts as a delete
    #[arg(long, env = "KUBEBUS_AUDIT_VERB", value_delimiter = ',', value_parser = filter::verb, value_name = "VERBS")]
    verb: Vec<Verb>,
    /// Only writes that were refused
    #[arg(long, env = "KUBEBUS_AUDIT_REFUSED")]
    refused: bool,
    /// Print the objects that were deleted, as manifests for `kubectl apply`
    #[arg(long, env = "KUBEBUS_AUDIT_MANIFESTS", conflicts_with_all = ["follow", "refused"])]
    manifests: bool,
    #[command(flatten)]
    span: Span,
    #[command(flatten)]
    common: Common,
}

pub async fn run(
    Options { objects, scope, worker, verb, refused, manifests, span, common }: Options,
) -> Result<ExitCode, Error> {
    let objects = selection::parse(&objects)?;
    let bus = common.connect().await?;
    let mut filter = Filter {
        workers: worker,
        verbs: verb,
        namespace: scope.namespace().into(),
        refused,
        ..Filter::default()
    };
    let unknown = filter.choose(&bus, objects).await;
    if let Some(why) = unknown.as_ref().filter(|_| span.follow) {
        remark(why);
    }
    let stream = bus.subjects().audit_stream();
    if !span.follow && matches!(bus.stream_state(&stream).await, Err(BusError::NoStream)) {
        return Err("there is no audit stream; see `kubebus doctor`".into());
    }

    let mut deleted = Manifests::default();
    let mut workers = BTreeSet::new();
    let mut matches = 0;
    span.read(&bus, stream, filter.subjects(bus.subjects()), |delivery| {
        let Ok(record) = codec::decode::<Record>(&delivery.payload) else { return Ok(()) };
        workers.insert(record.worker.to_string());
        if !filter.admits(&record) {
            return Ok(());
        }
        matches += 1;
        if manifests {
            deleted.note(record);
            return Ok(());
        }
        Ok(common.output.print_one(&record, || line(&record))?)
    })
    .await?;

    if let Some(why) = unknown.filter(|_| matches == 0) {
        return Err(why.into());
    }
    if manifests && matches > 0 {
        return deleted.print(common.output);
    }
    if matches == 0 {
        let others = some(workers, 10).filter(|_| !filter.workers.is_empty());
        remark(format_args!(
            "no {} matches{}",
            if manifests { "deletion" } else { "record" },
            others.map(|names| format!("; there are some of {names}")).unwrap_or_default()
        ));
    }
    Ok(ExitCode::SUCCESS)
}

fn line(record: &Record) -> Page {
    let why = record.refusal.as_ref().map_or(record.reason.clone(), ToString::to_string);
    let mut page = Page::default();
    page.line(format_args!("{}{}{why}", heading(record).trim_end(), if why.is_empty() { "" } else { ": " }));
    page
}
