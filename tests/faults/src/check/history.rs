//! What no change of an object may do.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use kubebus_sandbox::{condition, is_ready};
use serde_json::Value;

use super::model::{image, term};
use crate::kinds::{Kind, name, number, text};
use crate::workload::{Wishes, ZONE};

/// A node whose Lease is not renewed for this long goes NotReady.
const GRACE: Duration = Duration::from_secs(50);
/// The same, while a healthy replica of everything is left. A Lease is renewed every 10 s.
const SURVIVABLE_GAP: Duration = Duration::from_secs(30);
/// How long the controller manager's watches may back off once the API server is back.
const BACKOFF: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct History {
    pub lapses_allowed: bool,
    /// Whether the faults in force leave a healthy replica of everything.
    pub survivable: bool,
    /// Set while a restore of etcd takes everything back.
    pub may_go_back: bool,
    /// When each Lease was last seen to be renewed. A replica's clock may be wrong, so its times are not used.
    pub renewed: HashMap<String, Instant>,
    /// For a while after this the controller manager may judge by a stale cache, and only the Leases count.
    pub api_server_started: Option<Instant>,
    pub lapses: usize,
    /// The zone first recorded for each pod's name.
    zones: HashMap<String, String>,
    highest_term: u64,
}

impl History {
    /// The promises that a change breaks. `None` is an object that does not exist.
    pub fn judge(
        &mut self,
        kind: Kind,
        old: Option<&Value>,
        new: Option<&Value>,
        wishes: &Wishes,
    ) -> Vec<String> {
        let gap =
            new.filter(|_| kind == Kind::Lease).map_or(Duration::ZERO, |new| self.note_renewal(old, new));
        if self.may_go_back {
            self.zones.clear();
            return Vec::new();
        }
        let Some(old) = old else { return Vec::new() };
        let new = new.filter(|new| new["metadata"]["uid"] == old["metadata"]["uid"]);
        let terminating = |object: &Value| !object["metadata"]["deletionTimestamp"].is_null();
        let Some(new) = new.filter(|new| !terminating(new)) else {
            let excused = terminating(old) || may_go(kind, old, wishes);
            return Vec::from_iter((!excused).then(|| "was wrongly deleted".into()));
        };
        let fell = |what: &str, read: &dyn Fn(&Value) -> u64| {
            (read(new) < read(old)).then(|| format!("{what} went back from {} to {}", read(old), read(new)))
        };
        let broken = match kind {
            Kind::Cluster => {
                vec![fell("its status", &|it| number(&it["status"]["workers"]["availableReplicas"]))]
            }
            Kind::ConfigMap => {
                vec![fell("its data", &|it| number(&it["data"]["number"])), fell("its term", &term)]
            }
            Kind::Lease => {
                let [was, is] = [old, new].map(|lease| text(&lease["spec"]["renewTime"]));
                // The server writes every time in one form, so text order is time order.
                let earlier = term(old) == 0 && is < was;
                let longest = if self.survivable { SURVIVABLE_GAP } else { GRACE };
                let late = old["metadata"]["namespace"] == "kube-node-lease"
                    && gap >= longest
                    && !self.lapses_allowed;
                vec![
                    fell("its term", &term),
                    late.then(|| format!("was not renewed for {gap:.0?}")),
                    earlier.then(|| format!("its renewal went back from {was} to {is}")),
                ]
            }
            Kind::Node if is_ready(old) && !is_ready(new) => {
                self.lapses += 1;
                let stale = self.api_server_started.is_some_and(|started| started.elapsed() < BACKOFF)
                    && condition(new, "Ready")["reason"] == "NodeStatusUnknown";
                vec![(!self.lapses_allowed && !stale).then(|| "went NotReady in a short outage".into())]
            }
            Kind::PersistentPodState => {
                let records = old["status"]["podStates"].as_object().into_iter().flatten();
                let judge = |(pod, was): (&String, &Value)| {
                    let record =
                        |state: &Value| number(&state["status"]["podStates"][pod]["annotations"]["number"]);
                    let first = self
                        .zones
                        .entry(pod.clone())
                        .or_insert_with(|| text(&was["nodeTopologyLabels"][ZONE]).into());
                    match &new["status"]["podStates"][pod] {
                        Value::Null => Some(format!("lost the record of {pod}")),
                        is if is["nodeTopologyLabels"][ZONE] != **first => {
                            Some(format!("{pod} left zone {first}"))
                        }
                        _ => fell(&format!("the record of {pod}"), &record),
                    }
                };
                records.map(judge).collect()
            }
            _ => Vec::new(),
        };
        broken.into_iter().flatten().collect()
    }

    /// Gives the time since the Lease's last renewal, if this change is the next.
    fn note_renewal(&mut self, old: Option<&Value>, new: &Value) -> Duration {
        if old.is_some_and(|old| old["spec"]["renewTime"] == new["spec"]["renewTime"]) {
            return Duration::ZERO;
        }
        self.renewed.insert(name(new).into(), Instant::now()).map(|last| last.elapsed()).unwrap_or_default()
    }

    /// Notes that a leader's command ran. Two leaders overlap if one runs after its successor has.
    pub fn led(&mut self, term: u64) -> Option<String> {
        self.highest_term = if self.may_go_back { term } else { self.highest_term.max(term) };
        (term < self.highest_term)
            .then(|| format!("the leader of term {term} ran after that of {}", self.highest_term))
    }
}

fn may_go(kind: Kind, object: &Value, wishes: &Wishes) -> bool {
    let name = name(object);
    match kind {
        Kind::Pod if name.starts_with("agent-") => image(object) < wishes.manifest,
        Kind::Pod => wishes.doomed.contains(text(&object["metadata"]["uid"])),
        // The API server has Leases of its own, and the garbage collector takes a deleted node's.
        _ => ["passing-", "probe-", "apiserver-"].iter().any(|prefix| name.starts_with(prefix)),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn judge(kind: Kind, old: Value, new: Option<Value>) -> String {
        let wishes = Wishes { doomed: ["doomed".into()].into(), manifest: 7, applied: 0 };
        History::default().judge(kind, Some(&old), new.as_ref(), &wishes).join("; ")
    }

    #[test]
    fn a_number_may_not_fall_or_vanish() {
        let cluster = |count: Value| json!({"status": {"workers": {"availableReplicas": count}}});
        assert_eq!(judge(Kind::Cluster, cluster(5.into()), Some(cluster(6.into()))), "");
        assert_eq!(
            judge(Kind::Cluster, cluster(5.into()), Some(cluster(Value::Null))),
            "its status went back from 5 to 0"
        );
        let termed = |term: &str| json!({"metadata": {"annotations": {"kubebus.io/term": term}}});
        for kind in [Kind::ConfigMap, Kind::Lease] {
            assert_eq!(judge(kind, termed("10"), Some(termed("9"))), "its term went back from 10 to 9");
        }
    }

    #[test]
    fn only_doomed_pods_and_outdated_mirrors_may_be_deleted_or_replaced() {
        let pod = |name: &str, uid: &str, image: &str| json!({"metadata": {"name": name, "uid": uid}, "spec": {"containers": [{"image": image}]}});
        assert_eq!(judge(Kind::Pod, pod("left-0", "doomed", ""), None), "");
        assert_eq!(judge(Kind::Pod, pod("agent-node-0", "a", "agent:6"), None), "");
        assert_eq!(judge(Kind::Pod, pod("agent-node-0", "a", "agent:7"), None), "was wrongly deleted");
        assert_eq!(
            judge(Kind::Pod, pod("left-0", "a", ""), Some(pod("left-0", "b", ""))),
            "was wrongly deleted"
        );
    }

    #[test]
    fn a_record_may_not_be_lost_or_moved() {
        let state =
            |zone: &str| json!({"status": {"podStates": {"p": {"nodeTopologyLabels": {ZONE: zone}}}}});
        assert_eq!(judge(Kind::PersistentPodState, state("a"), Some(state("a"))), "");
        assert_eq!(judge(Kind::PersistentPodState, state("a"), Some(state("b"))), "p left zone a");
        assert_eq!(judge(Kind::PersistentPodState, state("a"), Some(json!({}))), "lost the record of p");
    }

    #[test]
    fn just_after_a_restart_of_the_api_server_a_node_is_judged_by_its_lease() {
        let mut history = History { api_server_started: Some(Instant::now()), ..History::default() };
        let wishes = Wishes { doomed: Default::default(), manifest: 0, applied: 0 };
        let mut judge = |kind, old, new| history.judge(kind, Some(&old), Some(&new), &wishes).join("; ");
        let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
        let unknown = json!({"type": "Ready", "status": "Unknown", "reason": "NodeStatusUnknown"});
        assert_eq!(judge(Kind::Node, ready.clone(), json!({"status": {"conditions": [unknown]}})), "");
        assert_eq!(judge(Kind::Node, ready, json!({})), "went NotReady in a short outage");
        let lease = |second: u8| json!({"metadata": {"namespace": "kube-node-lease"}, "spec": {"renewTime": format!("2027-01-01T00:00:{second:02}.000000Z")}});
        let mut renew_after = |seconds, survivable| {
            history.survivable = survivable;
            history.renewed.insert(String::new(), Instant::now() - Duration::from_secs(seconds));
            history.judge(Kind::Lease, Some(&lease(0)), Some(&lease(1)), &wishes).join("; ")
        };
        assert_eq!([renew_after(45, false), renew_after(25, true)], ["", ""]);
        assert_eq!(renew_after(50, false), "was not renewed for 50s");
        assert_eq!(renew_after(30, true), "was not renewed for 30s");
    }

    #[test]
    fn a_node_may_not_lapse_nor_a_leader_outlast_its_successor() {
        let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
        assert_eq!(judge(Kind::Node, ready, Some(json!({}))), "went NotReady in a short outage");
        let mut history = History::default();
        assert_eq!([3, 3, 8, 3].map(|term| history.led(term).is_some()), [false, false, false, true]);
    }
}
