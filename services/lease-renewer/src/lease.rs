//! What to do about one node's Lease.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use kubebus_runtime::{Intent, Owner, Target, Verb};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

/// The same for every replica, so that a handover waits for no expiry. No node can have this name.
const HOLDER: &str = "kubebus/lease-renewer";
/// Short enough that a call lost with a writer can be repeated well within one interval.
pub(crate) const CALL_TIME: Duration = Duration::from_secs(4);
/// For a Lease whose writes are slow, as behind a webhook that hangs. The API server gives a write 34 s.
pub(crate) const SLOW_CALL_TIME: Duration = Duration::from_secs(35);

pub(crate) fn target(node: &str) -> Target {
    Target::new("coordination.k8s.io/v1", "Lease", "kube-node-lease", node)
}

#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    /// It is ours, and was renewed in this interval.
    Current,
    Renew(Intent),
    /// It must be created, taken over, or given to the node's current uid.
    Acquire(Intent),
    /// Someone else holds it: look again after this long.
    Wait(Duration),
    /// A kubelet holds it. Renewing it, however old, would hide a dead machine.
    Kubelet,
}

/// When Leases are renewed, which follows from their duration.
pub(crate) struct Schedule {
    pub duration_seconds: u32,
}

impl Schedule {
    pub fn interval(&self) -> Duration {
        Duration::from_secs(self.duration_seconds.into()) / 4
    }

    /// The number of the interval that `time` falls in, and how far into it. Each node's intervals are
    /// shifted by a hash of its name, which spreads renewals and lets any replica keep the rhythm.
    fn position(&self, node: &str, time: Timestamp) -> (i64, Duration) {
        let shift = Sha256::digest(node).iter().take(6).fold(0, |shift, byte| shift << 8 | i64::from(*byte));
        let micros = time.as_microsecond() + shift;
        let interval = i64::from(self.duration_seconds) * 250_000;
        (micros.div_euclid(interval), Duration::from_micros(micros.rem_euclid(interval).unsigned_abs()))
    }

    pub fn until_next_renewal(&self, node: &str, now: Timestamp) -> Duration {
        self.interval() - self.position(node, now).1
    }

    /// `unchanged_for` is how long this replica has seen the Lease's spec as it is, on a monotonic clock.
    /// Another holder's timestamps are never compared with our clock.
    pub fn decide(
        &self,
        node: &Owner,
        lease: Option<&Value>,
        unchanged_for: Duration,
        now: Timestamp,
    ) -> Step {
        let Some(lease) = lease.filter(|lease| lease["metadata"].is_object()) else {
            let Target { api_version, kind, namespace, name } = target(&node.name);
            let empty = json!({"apiVersion": api_version, "kind": kind, "metadata": {"namespace": namespace, "name": name}});
            let create = Intent::create(self.renewed(node, empty, now)).within(CALL_TIME);
            return Step::Acquire(create.because("the node has no Lease"));
        };
        let spec = &lease["spec"];
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let holder = text(&spec["holderIdentity"]);
        let renewed = renew_time(lease);
        let replace = |body| {
            let uid = text(&lease["metadata"]["uid"]);
            let version = text(&lease["metadata"]["resourceVersion"]);
            Intent::new(Verb::Replace, target(&node.name), body).against(&uid, &version).within(CALL_TIME)
        };
        if holder == node.name {
            return Step::Kubelet;
        }
        if holder != HOLDER {
            let duration =
                spec["leaseDurationSeconds"].as_u64().filter(|_| !holder.is_empty() && renewed.is_some());
            let left = Duration::from_secs(duration.unwrap_or(0)).saturating_sub(unchanged_for);
            if !left.is_zero() {
                return Step::Wait(left.min(self.interval() / 2));
            }
            let mut taken = self.renewed(node, lease.clone(), now);
            taken["spec"]["leaseTransitions"] =
                (spec["leaseTransitions"].as_i64().unwrap_or(0) + 1).min(i32::MAX.into()).into();
            return Step::Acquire(replace(taken).because("the Lease was free or had expired"));
        }
        let next = self.renewed(node, lease.clone(), now);
        if next["metadata"]["ownerReferences"] != lease["metadata"]["ownerReferences"] {
            Step::Acquire(replace(next).because("the Lease was not owned by the node's current uid"))
        } else if renewed
            .is_some_and(|renewed| self.position(&node.name, renewed).0 == self.position(&node.name, now).0)
        {
            Step::Current
        } else {
            Step::Renew(replace(next).heartbeat())
        }
    }

    fn renewed(&self, node: &Owner, mut lease: Value, now: Timestamp) -> Value {
        // The node controller counts only a renewTime that advances, so it must even if our clock is behind.
        let after_last =
            renew_time(&lease).and_then(|last| last.checked_add(SignedDuration::from_micros(1)).ok());
        if !lease["spec"].is_object() {
            lease["spec"] = json!({});
        }
        lease["spec"]["renewTime"] =
            format!("{:.6}", after_last.map_or(now, |earliest| earliest.max(now))).into();
        lease["spec"]["holderIdentity"] = HOLDER.into();
        lease["spec"]["leaseDurationSeconds"] = self.duration_seconds.into();
        let owners = lease["metadata"]["ownerReferences"].as_array().into_iter().flatten();
        let others = owners.filter(|owner| owner["kind"] != "Node");
        lease["metadata"]["ownerReferences"] = others.cloned().chain([json!(node)]).collect();
        // This turns off field tracking, which is a quarter of the API server's work for a renewal.
        lease["metadata"]["managedFields"] = json!([{}]);
        lease
    }
}

fn renew_time(lease: &Value) -> Option<Timestamp> {
    lease["spec"]["renewTime"].as_str()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const SCHEDULE: Schedule = Schedule { duration_seconds: 40 };
    const SECOND: Duration = Duration::from_secs(1);

    fn node(uid: &str) -> Owner {
        Owner {
            api_version: "v1".into(),
            kind: "Node".into(),
            name: "n".into(),
            uid: uid.into(),
            controller: false,
        }
    }

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(1_800_000_000 + second).unwrap()
    }

    fn lease(holder: &str, renewed: Timestamp) -> Value {
        json!({
            "metadata": {"uid": "l", "resourceVersion": "7", "labels": {"kept": "yes"}, "ownerReferences": [node("u")]},
            "spec": {"holderIdentity": holder, "leaseDurationSeconds": 25, "renewTime": renewed},
        })
    }

    fn decide(lease: &Value, unchanged_for: u32) -> Step {
        SCHEDULE.decide(&node("u"), Some(lease), unchanged_for * SECOND, at(0))
    }

    #[test]
    fn a_new_lease_is_owned_by_its_node_and_has_six_fraction_digits() {
        let Step::Acquire(intent) = SCHEDULE.decide(&node("u"), None, Duration::ZERO, at(0)) else {
            panic!()
        };
        assert_eq!((intent.verb, intent.target), (Verb::Create, target("n")));
        let spec = json!({"holderIdentity": HOLDER, "leaseDurationSeconds": 40, "renewTime": "2027-01-15T08:00:00.000000Z"});
        assert_eq!(intent.body["spec"], spec);
        assert_eq!(
            intent.body["metadata"]["ownerReferences"],
            json!([{"apiVersion": "v1", "kind": "Node", "name": "n", "uid": "u"}])
        );
    }

    #[test]
    fn a_renewal_is_a_guarded_heartbeat_that_keeps_the_rest() {
        let Step::Renew(intent) = decide(&lease(HOLDER, at(-10)), 0) else { panic!() };
        assert_eq!((intent.heartbeat, &*intent.uid, &*intent.resource_version), (true, "l", "7"));
        assert_eq!(intent.body["metadata"]["labels"]["kept"], "yes");
        assert_eq!(intent.body["spec"].get("leaseTransitions"), None);
    }

    #[test]
    fn renew_time_advances_even_if_the_clock_was_set_back() {
        let Step::Renew(intent) = decide(&lease(HOLDER, at(3600)), 0) else { panic!() };
        assert_eq!(intent.body["spec"]["renewTime"], "2027-01-15T09:00:00.000001Z");
    }

    #[test]
    fn a_kubelets_lease_is_never_taken() {
        assert_eq!(decide(&lease("n", at(-86_400)), 86_400), Step::Kubelet);
    }

    #[test]
    fn another_holder_is_waited_out_by_what_was_seen_and_not_by_its_timestamp() {
        let ancient = lease("kwok", at(-86_400));
        assert_eq!(decide(&ancient, 0), Step::Wait(5 * SECOND));
        assert_eq!(decide(&ancient, 24), Step::Wait(SECOND));
        let Step::Acquire(intent) = decide(&lease("kwok", at(86_400)), 25) else { panic!() };
        assert_eq!(
            (&intent.body["spec"]["holderIdentity"], &intent.body["spec"]["leaseTransitions"]),
            (&json!(HOLDER), &json!(1))
        );
    }

    #[test]
    fn an_empty_holder_or_spec_is_free() {
        assert!(matches!(decide(&lease("", at(0)), 0), Step::Acquire(_)));
        assert!(matches!(decide(&json!({"metadata": {}}), 0), Step::Acquire(_)));
    }

    #[test]
    fn an_owner_with_an_old_uid_is_corrected_at_once() {
        let Step::Acquire(intent) =
            SCHEDULE.decide(&node("new"), Some(&lease(HOLDER, at(0))), Duration::ZERO, at(0))
        else {
            panic!()
        };
        assert_eq!(intent.body["metadata"]["ownerReferences"], json!([node("new")]));
    }

    #[test]
    fn nodes_seen_together_do_not_renew_together() {
        let mut each_second = [0; 10];
        for number in 0..1000 {
            each_second
                [SCHEDULE.until_next_renewal(&format!("node-{number}"), at(0)).as_secs() as usize % 10] += 1;
        }
        assert!(each_second.iter().all(|count| (70..130).contains(count)), "{each_second:?}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 32, ..Default::default() })]

        #[test]
        fn extra_passes_add_no_renewal(wakes in prop::collection::vec(1..20_000u64, 1..40)) {
            let mut now = at(0) + SCHEDULE.until_next_renewal("n", at(0));
            let start = now;
            let mut lease = lease(HOLDER, now);
            let mut renewals = 0;
            for wake in wakes {
                now += Duration::from_millis(wake).min(SCHEDULE.until_next_renewal("n", now));
                if let Step::Renew(intent) = SCHEDULE.decide(&node("u"), Some(&lease), Duration::ZERO, now) {
                    lease = intent.body;
                    renewals += 1;
                }
            }
            prop_assert_eq!(renewals, now.duration_since(start).as_secs() / 10);
        }
    }
}
