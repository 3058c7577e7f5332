//! The latest findings of the nodes that this replica owns, for `check` and for metrics.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use kubebus_runtime::metrics::{self, KeyValue};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{Finding, Kind};

metrics::declare! {
    ALARMS = level("kubebus.mirror.findings", "Findings about static pods that have lasted");
}

/// What the last pass found on one node.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Report {
    /// Whether any directory is published for the node.
    pub covered: bool,
    /// Whether the findings are about to change.
    pub provisional: bool,
    pub findings: Vec<Finding>,
}

/// A report and its share of the metrics. The key's memory owns it, so both are withdrawn when the key moves
/// to another replica.
pub(crate) struct Posted {
    report: Report,
    alarms: Vec<Kind>,
}

fn count(kinds: &[Kind], change: i64) {
    kinds.iter().for_each(|kind| ALARMS.add(change, &[KeyValue::new("finding", kind.as_str())]));
}

impl Drop for Posted {
    fn drop(&mut self) {
        count(&self.alarms, -1);
    }
}

pub(crate) struct Reports(Mutex<HashMap<String, Weak<Posted>>>);

impl Reports {
    /// Starts every series at zero, so that a rule can tell "none" from "not running".
    pub fn new() -> Self {
        count(&Kind::alarms(), 0);
        Self(Mutex::default())
    }

    pub fn post(&self, node: &str, report: Report, alarms: Vec<Kind>) -> Arc<Posted> {
        let posted = Arc::new(Posted { report, alarms });
        count(&posted.alarms, 1);
        let mut reports = self.0.lock();
        if reports.len() == reports.capacity() {
            reports.retain(|_, posted| posted.strong_count() > 0);
        }
        reports.insert(node.into(), Arc::downgrade(&posted));
        posted
    }

    pub fn get(&self, node: &str) -> Option<Report> {
        Some(self.0.lock().get(node)?.upgrade()?.report.clone())
    }
}
