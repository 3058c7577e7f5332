//! What the API server's watches showed of the nodes.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Duration;

use kubebus_sandbox::is_ready;
use serde_json::Value;
use tokio::time::Instant;

struct Lease {
    renew_time: String,
    seen: Instant,
    longest_gap: Duration,
}

#[derive(Default)]
pub struct Record {
    ready: HashSet<String>,
    lapsed: BTreeSet<String>,
    leases: HashMap<String, Lease>,
    renewals: usize,
    /// Set if every Lease existed by then, so that the wait for its first renewal counts.
    pub leased_since: Option<Instant>,
}

impl Record {
    /// Notes a watch event of a Node.
    pub fn node(&mut self, event: &Value) {
        let name = name(event);
        if event["type"] != "DELETED" && is_ready(&event["object"]) {
            self.ready.insert(name);
        } else if self.ready.remove(&name) {
            self.lapsed.insert(name);
        }
    }

    /// Notes a watch event of a Lease. As for the controller manager, only a later `renewTime` is a renewal.
    pub fn lease(&mut self, event: &Value, seen: Instant) {
        let object = &event["object"];
        let Some(renew_time) = object["spec"]["renewTime"].as_str() else { return };
        if object["metadata"]["namespace"] != "kube-node-lease" {
            return;
        }
        let longest_gap = self.leased_since.map_or(Duration::ZERO, |since| seen - since);
        let first = || Lease { renew_time: renew_time.into(), seen, longest_gap };
        let lease = self.leases.entry(name(event)).or_insert_with(first);
        // The server writes every time in UTC with six digits of fraction, so text order is time order.
        if *renew_time > *lease.renew_time {
            *lease = Lease { longest_gap: lease.longest_gap.max(seen - lease.seen), ..first() };
            self.renewals += 1;
        }
    }

    /// How many nodes are Ready, and how many have a Lease.
    pub fn ready_and_leased(&self) -> (usize, usize) {
        (self.ready.len(), self.leases.len())
    }

    pub fn renewals(&self) -> usize {
        self.renewals
    }

    /// The nodes that were Ready and then were not, even if they recovered.
    pub fn lapsed(&self) -> &BTreeSet<String> {
        &self.lapsed
    }

    /// The longest that any node went without a renewal, counting a wait that has not ended.
    pub fn longest_gap(&self, now: Instant) -> (Duration, &str) {
        let gaps = self.leases.iter().map(|(node, lease)| (lease.longest_gap.max(now - lease.seen), &**node));
        gaps.max().unwrap_or_default()
    }
}

fn name(event: &Value) -> String {
    event["object"]["metadata"]["name"].as_str().unwrap_or_default().into()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_node_has_lapsed_only_if_it_was_ready_before() {
        let mut record = Record::default();
        for (name, status) in
            [("a", "Unknown"), ("a", "True"), ("b", "True"), ("b", "Unknown"), ("b", "True")]
        {
            let status = json!({"conditions": [{"type": "Ready", "status": status}]});
            record
                .node(&json!({"type": "MODIFIED", "object": {"metadata": {"name": name}, "status": status}}));
        }
        assert_eq!(Vec::from_iter(record.lapsed()), ["b"]);
        assert_eq!(record.ready_and_leased(), (2, 0));
    }

    #[test]
    fn a_gap_ends_only_with_a_later_renew_time_and_counts_while_it_is_open() {
        let (mut record, start) = (Record::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        for (seconds, renew_time) in [(0, "00"), (10, "00"), (14, "14"), (24, "24")] {
            let metadata = json!({"namespace": "kube-node-lease", "name": "a"});
            record.lease(
                &json!({"object": {"metadata": metadata, "spec": {"renewTime": renew_time}}}),
                at(seconds),
            );
        }
        assert_eq!(record.renewals(), 2);
        assert_eq!(record.longest_gap(at(25)), (Duration::from_secs(14), "a"));
        assert_eq!(record.longest_gap(at(54)), (Duration::from_secs(30), "a"));
    }
}
