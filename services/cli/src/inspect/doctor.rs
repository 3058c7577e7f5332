//! `kubebus doctor`: gathers findings from NATS, the bus's own state, the watcher and the writer.

use std::{collections::BTreeMap, process::ExitCode};

use kubebus_bus::{Bus, Error as BusError};
use kubebus_protocol::{Checkup, Finding, Grant, grant::GRANTS, inspect::Level};

use super::{
    Common, checks, count,
    print::Page,
    snapshot::{CORE, Snapshot},
    streams,
};
use crate::Error;

const AREAS: [&str; 8] =
    ["nats", "services", "feeds", super::subscriptions::AREA, "rbac", "crds", "webhooks", "nodes"];

pub async fn run(common: Common) -> Result<ExitCode, Error> {
    let mut findings = Vec::new();
    let examined = async {
        let bus = common.connect().await?;
        if let Some(snapshot) = examine_bus(&bus, &mut findings).await? {
            findings.extend(examine_cluster(&bus, &snapshot).await);
        }
        Ok(())
    };
    match examined.await {
        Err(error @ BusError::Config(_)) => return Err(error.into()),
        examined => findings.extend(examined.err().as_ref().map(out_of_reach)),
    }
    findings.sort_by_key(|finding| AREAS.iter().position(|area| *area == finding.area));
    common.output.print(&findings, || page(&findings))?;
    let healthy = findings.iter().all(|finding| finding.level != Level::Problem);
    Ok(if healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The finding for a NATS that cannot be used.
pub fn out_of_reach(error: &BusError) -> Finding {
    let fix = match error {
        BusError::OldServer(_) => "upgrade nats-server to 2.12 or newer",
        BusError::NoJetStream => "start nats-server with --jetstream",
        BusError::Unauthorized { .. } => "correct the credentials in the --nats-* flags",
        BusError::Disconnected => "start NATS, or mend the network to it",
        BusError::Unreachable { .. } | BusError::Nats(_) => {
            "start NATS, or correct NATS_URL and the --nats-* flags; only a WebSocket port takes ws:// or wss://"
        }
        _ => "check that most NATS servers are up, and that this user may call $JS.API",
    };
    Finding::problem("nats", error.to_string(), fix)
}

/// Adds what NATS and the state on it show. It gives no snapshot if the server is cut off.
pub async fn examine_bus(bus: &Bus, findings: &mut Vec<Finding>) -> Result<Option<Snapshot>, BusError> {
    let server = bus.client().server_info();
    findings.push(Finding::ok("nats", format!("NATS {} has JetStream", server.version)));
    findings.push(checks::payload(server.max_payload));
    let streams = match streams::list(bus).await {
        Err(error) if server.cluster.is_some() && !matches!(error, BusError::Disconnected) => {
            let name = &server.server_name;
            let message = format!(
                "the NATS server {name} is cut off from its peers, or most of them are down: {error}"
            );
            findings.push(Finding::problem(
                "nats",
                message,
                "mend its routes, or check that this user may call $JS.API",
            ));
            return Ok(None);
        }
        streams => streams?,
    };
    findings.extend(checks::storage(&bus.api("INFO", "").await?, &streams));
    // The server does not tell: a leaf node names a cluster even if it stands alone, and may use another's JetStream.
    let is_clustered = match streams.found.first() {
        Some(stream) => stream.info.cluster.is_some(),
        None => server.cluster.is_some(),
    };
    findings.extend(checks::replicas(is_clustered || !streams.missing.is_empty(), &streams));

    let snapshot = Snapshot::read(bus, &streams).await;
    findings.extend(checks::audit(&bus.subjects().audit_stream(), &streams, &snapshot));
    findings.extend(checks::system(&snapshot));
    Ok(Some(snapshot))
}

/// What only the watcher and the writer can find out, since it takes calls to the API server.
pub async fn examine_cluster(bus: &Bus, snapshot: &Snapshot) -> Vec<Finding> {
    let running = snapshot.services.iter().filter(|service| service.running().count() > 0);
    let workers = running.filter(|service| {
        !CORE.contains(&service.name.as_str()) && snapshot.subscription(&service.name).is_err()
    });
    let checkup = Checkup { workers: workers.filter_map(|worker| worker.name.parse().ok()).collect() };
    let ask = async |service, area, what| {
        bus.ask(service, "checkup", &checkup).await.unwrap_or_else(|error| {
            let fix = format!("run this again once a {service} is up and reaches the API server");
            vec![Finding::problem(area, format!("cannot check {what}: {error}"), fix)]
        })
    };
    let (kinds, rights) =
        tokio::join!(ask("watcher", "crds", "CRDs and webhooks"), ask("writer", "rbac", "RBAC"));
    [kinds, rights, declared_rights(bus, snapshot).await].concat()
}

/// Has the writer check the rights that workers declare in their code.
async fn declared_rights(bus: &Bus, snapshot: &Snapshot) -> Vec<Finding> {
    let mut workers = BTreeMap::<&str, Vec<Grant>>::new();
    for service in &snapshot.services {
        // Replicas differ during an upgrade.
        let lists = service.running().filter_map(|replica| replica.details.get(GRANTS));
        for grant in lists.flat_map(|text| serde_json::from_str::<Vec<Grant>>(text).unwrap_or_default()) {
            let grants = workers.entry(&service.name).or_default();
            grants.extend(Some(grant).filter(|grant| !grants.contains(grant)));
        }
    }
    if workers.is_empty() {
        return Vec::new();
    }
    bus.ask("writer", GRANTS, &workers).await.unwrap_or_else(|error| {
        let message = format!("cannot check the rights that workers declare: {error}");
        vec![Finding::warning("rbac", message, "run this again once a writer of this release is up")]
    })
}

fn page(findings: &[Finding]) -> Page {
    let mut page = Page::default();
    for Finding { level, area, message, fix, .. } in findings {
        let level = match level {
            Level::Ok => "ok",
            Level::Warning => "WARNING",
            Level::Problem => "PROBLEM",
        };
        page.line(format_args!("{level:<8} {area:<9} {message}"));
        if !fix.is_empty() {
            page.line(format_args!("{:<18} fix: {fix}", ""));
        }
    }
    let of = |level, word| count(findings.iter().filter(|finding| finding.level == level).count(), word);
    page.gap();
    page.line(format_args!("{}, {}", of(Level::Problem, "problem"), of(Level::Warning, "warning")));
    page
}
