//! The patches of a pod's status, for each step of its life.

use std::net::IpAddr;

use jiff::Timestamp;
use kubebus_runtime::Condition;
use serde_json::{Value, json};

use crate::pod::{Container, Pod};

const UNREADY: [(&str, bool); 2] = [("ContainersReady", false), ("Ready", false)];

/// Sets or removes the pod's address. It must be sent as a merge patch, which replaces the list.
pub(crate) fn addressed(ip: Option<IpAddr>) -> Value {
    json!({"status": {"podIP": ip, "podIPs": ip.map(|ip| [json!({"ip": ip})])}})
}

impl Pod {
    /// `ip` is `None` if the pod has one already.
    pub fn started(&self, ip: Option<IpAddr>, host_ip: Option<IpAddr>, now: Timestamp) -> Value {
        let gates = self.spec.readiness_gates.iter().map(|gate| (gate.condition_type.as_str(), true));
        let unset_gates = gates.filter(|(name, _)| self.status.conditions.get(name).is_none());
        let healthy = [("Initialized", true), ("ContainersReady", true), ("Ready", self.gates_are_open())];
        let mut status = self.container_statuses(None, now);
        status["phase"] = "Running".into();
        status["startTime"] = json!(now);
        status["conditions"] = self.turn(healthy.into_iter().chain(unset_gates), now);
        for (field, ip) in [("hostIP", host_ip), ("podIP", if self.spec.host_network { host_ip } else { ip })]
        {
            if let Some(ip) = ip {
                status[field] = json!(ip);
                status[format!("{field}s")] = json!([{"ip": ip}]);
            }
        }
        json!({"status": status})
    }

    pub fn with_readiness(&self, now: Timestamp) -> Value {
        json!({"status": {"conditions": self.turn(self.readiness(), now)}})
    }

    /// The patch that makes the pod unready, if it is Ready.
    pub fn withdrawn(&self, now: Timestamp) -> Option<Value> {
        self.status
            .conditions
            .is_true("Ready")
            .then(|| json!({"status": {"conditions": self.turn(UNREADY, now)}}))
    }

    pub fn ended(&self, exit_code: u8, now: Timestamp) -> Value {
        let mut status = self.container_statuses(Some(exit_code), now);
        status["phase"] = if exit_code == 0 { "Succeeded" } else { "Failed" }.into();
        status["conditions"] = self.turn(UNREADY, now);
        json!({"status": status})
    }

    /// Those of the conditions that must change. A strategic patch leaves the rest, and their times.
    fn turn<'a>(&self, wanted: impl IntoIterator<Item = (&'a str, bool)>, now: Timestamp) -> Value {
        let wanted = wanted.into_iter().map(|(name, holds)| Condition::new(name, holds, ""));
        json!(self.status.conditions.transitions(wanted, now))
    }

    /// With no exit code, the containers run.
    fn container_statuses(&self, exit_code: Option<u8>, now: Timestamp) -> Value {
        let began = self.status.start_time.filter(|_| exit_code.is_some()).unwrap_or(now);
        let status = |container: &Container, end: Option<(u8, Timestamp)>| {
            let state = match end {
                None => json!({"running": {"startedAt": began}}),
                Some((code, time)) => {
                    let reason = if code == 0 { "Completed" } else { "Error" };
                    json!({"terminated": {"exitCode": code, "reason": reason, "startedAt": began, "finishedAt": time}})
                }
            };
            json!({"name": container.name, "image": container.image, "ready": exit_code.is_none(), "started": end.is_none(), "state": state})
        };
        let end = exit_code.map(|code| (code, now));
        let main = self.spec.containers.iter().map(|container| status(container, end));
        let init =
            self.spec.init_containers.iter().map(|init| {
                status(init, if init.restart_policy == "Always" { end } else { Some((0, began)) })
            });
        json!({"containerStatuses": main.collect::<Value>(), "initContainerStatuses": init.collect::<Value>()})
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pod::tests::pod;

    const NOW: Timestamp = Timestamp::constant(90, 0);

    fn running(ready: &str) -> Pod {
        pod(json!({}), "Running", ready, Value::Null)
    }

    #[test]
    fn readiness_is_withdrawn_once() {
        assert_eq!(running("True").withdrawn(NOW).unwrap()["status"]["conditions"][1]["status"], "False");
        assert_eq!(running("False").withdrawn(NOW), None);
    }

    #[test]
    fn restoring_touches_only_the_conditions_that_change() {
        let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": NOW, "reason": "", "message": ""});
        assert_eq!(running("False").with_readiness(NOW), json!({"status": {"conditions": [ready]}}));
    }

    #[test]
    fn a_pod_that_is_failed_by_hand_stops_being_ready() {
        let failed = pod(json!({}), "Failed", "True", Value::Null);
        assert_eq!(Some(failed.with_readiness(NOW)), failed.withdrawn(NOW));
    }

    #[test]
    fn a_finished_container_says_when_it_ran() {
        let expected = json!({"exitCode": 0, "reason": "Completed", "startedAt": "1970-01-01T00:01:00Z", "finishedAt": NOW});
        assert_eq!(
            running("True").ended(0, NOW)["status"]["containerStatuses"][0]["state"]["terminated"],
            expected
        );
    }
}
