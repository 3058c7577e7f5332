//! `kubebus manifests check`: gathers the current findings from the replicas of the worker.
//!
//! Every replica lists all nodes, and adds a report to those that it owns. So the asker knows when it has
//! heard enough without knowing how many replicas there are.

use std::{collections::BTreeMap, time::Duration};

use kubebus_runtime::{
    Survey,
    bus::{Bus, Error, duration_within},
    protocol::codec,
};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use crate::{Finding, Kind, NAME, reports::Report};

/// A page ends once it is over this size. Even with the largest report it fits NATS's default `max_payload`.
const PAGE: usize = 128 << 10;
/// With the longest names and details, a report of this many findings is 750 KiB.
const MAX_FINDINGS: usize = 300;
/// How long after a replica's answer to wait for the others, before asking again.
const ROUND: Duration = Duration::from_millis(250);
/// How long to wait for a first answer before asking again.
const SILENCE: Duration = Duration::from_secs(3);

/// The flags of `kubebus manifests check`.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "check")]
#[non_exhaustive]
pub struct Options {
    /// Check only this node
    #[arg(long, env = "KUBEBUS_NODE", value_parser = crate::node_name, value_name = "NAME")]
    pub node: Option<String>,
    /// How long to wait for work in flight before saying "cannot tell"
    #[arg(long, env = "KUBEBUS_CHECK_TIMEOUT", default_value = "10s", value_parser = duration_within(..), value_name = "DURATION")]
    pub timeout: Duration,
}

/// The result of a check.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Outcome {
    /// Sorted by node, file and pod.
    pub findings: Vec<Finding>,
    /// How many of the nodes have a published directory.
    pub nodes: usize,
}

impl Outcome {
    /// The outcome of a check that could not be made.
    pub fn cannot_tell(options: &Options, cause: impl std::fmt::Display) -> Self {
        let node = options.node.as_deref().unwrap_or_default();
        Self { findings: vec![Finding::cannot_tell(node, cause)], nodes: 0 }
    }

    /// 2 if anything cannot be told, else 1 if there is a finding other than a note, else 0.
    pub fn exit_code(&self) -> u8 {
        let code = |found: &Finding| match found.finding {
            Kind::CannotTell => 2,
            Kind::Note => 0,
            _ => 1,
        };
        self.findings.iter().map(code).max().unwrap_or(0)
    }
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Question {
    #[serde(default)]
    pub node: Option<String>,
}

/// Part of one replica's answer, or all the pages of one survey merged.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Page {
    nodes: BTreeMap<String, Option<Report>>,
    /// Set on the last page of a replica that has listed every node.
    complete: bool,
    /// Why the replica cannot list the nodes.
    unable: Option<String>,
}

impl Page {
    pub fn unable(cause: String) -> Self {
        Self { unable: Some(cause), ..Self::default() }
    }

    fn merge(&mut self, page: Page) {
        for (node, report) in page.nodes {
            let known = self.nodes.entry(node).or_default();
            *known = report.or(known.take());
        }
        self.complete |= page.complete;
        self.unable = page.unable.or(self.unable.take());
    }

    /// Keeps the final reports of an earlier survey, so that nodes need not all be at rest at one moment.
    fn remember(&mut self, earlier: &Self) {
        for (node, report) in self.nodes.iter_mut().filter(|(_, report)| !is_final(report)) {
            if let Some(old) = earlier.nodes.get(node).filter(|old| is_final(old) || report.is_none()) {
                report.clone_from(old);
            }
        }
    }

    fn is_final(&self) -> bool {
        self.complete && self.nodes.values().all(is_final)
    }

    fn outcome(self, options: &Options) -> Outcome {
        if !self.complete {
            let why = self.unable.as_deref().unwrap_or("no hash-checker answered in time");
            return Outcome::cannot_tell(options, why);
        }
        let mut outcome = Outcome::default();
        for (node, report) in self.nodes {
            if !is_final(&report) {
                outcome.findings.push(Finding::cannot_tell(&node, "the node is still being worked on"));
            }
            outcome.nodes += usize::from(report.as_ref().is_some_and(|report| report.covered));
            outcome.findings.extend(report.into_iter().flat_map(|report| report.findings));
        }
        if outcome.nodes == 0 && outcome.findings.is_empty() {
            let whom = if options.node.is_some() { "this node" } else { "any node" };
            let why = format!("no directory is published for {whom}; run `kubebus manifests publish`");
            return Outcome::cannot_tell(options, why);
        }
        outcome.findings.sort();
        outcome
    }
}

pub(crate) fn paginate(nodes: impl IntoIterator<Item = (String, Option<Report>)>) -> Vec<Page> {
    let mut pages = Vec::new();
    let mut page = Page::default();
    let mut size = 0;
    for (node, mut report) in nodes {
        if let Some(Report { findings, .. }) =
            report.as_mut().filter(|report| report.findings.len() > MAX_FINDINGS)
        {
            let left_out = format!("{} more findings are left out", findings.drain(MAX_FINDINGS..).len());
            findings.push(Finding::cannot_tell(&node, left_out));
        }
        size += codec::encode(&(&node, &report)).map_or(0, |bytes| bytes.len());
        page.nodes.insert(node, report);
        if size > PAGE {
            pages.push(std::mem::take(&mut page));
            size = 0;
        }
    }
    pages.push(Page { complete: true, ..page });
    pages
}

fn is_final(report: &Option<Report>) -> bool {
    report.as_ref().is_some_and(|report| !report.provisional)
}

/// Asks for the findings. Whatever goes wrong is a finding too, of the kind [`Kind::CannotTell`].
pub async fn run(bus: &Bus, options: &Options) -> Outcome {
    // A publisher takes in an edit only once its directory has been still, and has no way to be asked.
    tokio::time::sleep(6 * crate::publish::STILL).await;
    let deadline = Instant::now() + options.timeout.clamp(ROUND, Duration::from_secs(3600));
    let mut best = Page::default();
    while Instant::now() < deadline && !best.is_final() {
        match ask(bus, options, &best, deadline).await {
            // The deadline may cut the last survey short.
            Ok(merged) if !merged.complete && merged.unable.is_none() => {}
            Ok(merged) => best = merged,
            Err(Error::NoResponders(_)) => {
                let why = "no hash-checker is running; start `kubebus hash-checker`";
                return Outcome::cannot_tell(options, why);
            }
            Err(error) => return Outcome::cannot_tell(options, error),
        }
    }
    best.outcome(options)
}

async fn ask(bus: &Bus, options: &Options, earlier: &Page, deadline: Instant) -> Result<Page, Error> {
    let mut survey = Survey::start(bus, NAME, &Question { node: options.node.clone() }).await?;
    let mut merged = Page::default();
    let mut wait = SILENCE;
    while !merged.is_final() {
        let Ok(page) = timeout_at(deadline.min(Instant::now() + wait), survey.next()).await else { break };
        merged.merge(page?);
        wait = ROUND;
    }
    merged.remember(earlier);
    Ok(merged)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL: Options = Options { node: None, timeout: Duration::ZERO };

    fn report(node: &str, kinds: &[Kind]) -> (String, Option<Report>) {
        let findings =
            kinds.iter().map(|kind| Finding::new(node, "a.yaml", "", *kind, "x".repeat(2000))).collect();
        (node.into(), Some(Report { covered: true, provisional: false, findings }))
    }

    fn merged(replicas: impl IntoIterator<Item = Vec<(String, Option<Report>)>>) -> Page {
        let mut merged = Page::default();
        replicas.into_iter().flat_map(paginate).for_each(|page| merged.merge(page));
        merged
    }

    #[test]
    fn a_node_that_no_replica_reports_on_is_never_clean() {
        let first = vec![report("a", &[]), ("b".into(), None)];
        assert!(!merged([first.clone()]).is_final());
        assert_eq!(merged([first.clone()]).outcome(&ALL).exit_code(), 2);
        let both = merged([first, vec![("a".into(), None), report("b", &[])]]);
        assert!(both.is_final());
        assert_eq!(both.outcome(&ALL).exit_code(), 0);
    }

    #[test]
    fn notes_are_clean_and_doubt_outranks_findings() {
        let code = |kinds| merged([vec![report("a", kinds)]]).outcome(&ALL).exit_code();
        assert_eq!(code(&[Kind::Note]), 0);
        assert_eq!(code(&[Kind::Note, Kind::Stale]), 1);
        assert_eq!(code(&[Kind::Stale, Kind::CannotTell]), 2);
    }

    #[test]
    fn nothing_published_is_not_clean() {
        assert_eq!(merged([vec![("a".into(), Some(Report::default()))]]).outcome(&ALL).exit_code(), 2);
    }

    #[test]
    fn every_page_fits_a_message() {
        let pages = paginate((0..5).map(|n| report(&format!("n{n}"), &[Kind::Broken; 2000])));
        assert!(pages.iter().all(|page| codec::encode(page).unwrap().len() < 1 << 20));
        assert_eq!(pages.iter().map(|page| page.nodes.len()).sum::<usize>(), 5);
        assert_eq!(pages.iter().filter(|page| page.complete).count(), 1);
    }
}
