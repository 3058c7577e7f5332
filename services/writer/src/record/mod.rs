//! What an intent leaves behind: [`telemetry`], the [`traffic`] in `kubebus status`, and an [`audit`] record
//! with its [`diff`].

mod audit;
mod diff;
pub(crate) mod telemetry;
mod traffic;

use std::time::Duration;

pub(crate) use diff::diff_of;
use kubebus_bus::{Bus, Recent, Task, hash};
use kubebus_protocol::{Code, Diff, Done, Intent, Name, Refusal, Request, Verb, audit::Record};
use kubebus_telemetry::trace;

use self::{audit::Audit, traffic::TrafficCounter};
use crate::classify::is_heartbeat;

const MAX_REFUSED: usize = 100_000;

pub(crate) struct Recorder {
    pub traffic: TrafficCounter,
    pub audit: Audit,
    /// Hashes of the guards' refusals that have an audit record.
    refused: Recent<u64>,
}

impl Recorder {
    /// Also gives the task that stores audit records. It ends after the recorder is dropped.
    pub fn start(bus: Bus, audit_age: Duration) -> (Self, Task) {
        // The series exists from the start, so that an alert sees its first increase.
        telemetry::dropped(0, Code::Invalid.as_str());
        let (audit, task) = audit::start(bus, audit_age);
        let refused = Recent::new(MAX_REFUSED, Duration::MAX);
        (Self { traffic: TrafficCounter::default(), audit, refused }, task)
    }

    /// Records an outcome. `diff` is `None` if the intent did not reach the API server.
    pub fn record(
        &self,
        worker: &Name,
        request: &Request,
        outcome: &Result<Done, Refusal>,
        diff: Option<Diff>,
        took: Duration,
    ) {
        let intent = &request.intent;
        telemetry::answered(worker, intent, outcome, took);
        let repeated_event =
            intent.verb == Verb::Event && outcome.as_ref().is_ok_and(|done| done.resource_version.is_empty());
        if !intent.is_write() || repeated_event {
            return;
        }
        self.traffic.count(worker, is_heartbeat(intent), outcome);
        let repeated_refusal = || {
            guard_refusal(worker, intent, outcome).is_some_and(|refusal| !self.refused.insert(hash(refusal)))
        };
        if is_heartbeat(intent) || repeated_refusal() {
            return;
        }
        let mut record = Record::new(worker, request, outcome, jiff::Timestamp::now());
        record.trace_id = trace::current_id().unwrap_or_default();
        record.diff = diff.unwrap_or_else(|| diff_of(intent, None, None)).fit(&intent.target);
        self.audit.record(record);
    }
}

/// What tells one refusal by a guard from another. Each is recorded only once: a worker that is stopped
/// retries without end, and would push the object's history out of the audit stream.
fn guard_refusal<'a>(
    worker: &'a Name,
    intent: &'a Intent,
    outcome: &'a Result<Done, Refusal>,
) -> Option<impl std::hash::Hash + 'a> {
    let refusal = outcome.as_ref().err().filter(|refusal| refusal.code.is_guard())?;
    let Intent { verb, target, resource_version, reason, .. } = intent;
    Some((worker, verb, target, resource_version, reason, refusal.code, &refusal.message))
}

#[cfg(test)]
mod tests {
    use std::hash::BuildHasher;

    use kubebus_protocol::intent::Target;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_write_that_a_guard_refuses_again_and_again_counts_as_one_refusal() {
        let hasher = std::hash::RandomState::new();
        let hash = |version, code| {
            let intent = Intent::new(Verb::Patch, Target::default(), json!({})).against("u", version);
            guard_refusal(&"w".parse().unwrap(), &intent, &Err(Refusal::new(code, "no")))
                .map(|refusal| hasher.hash_one(refusal))
        };
        assert_eq!(hash("1", Code::Held).unwrap(), hash("1", Code::Held).unwrap());
        assert_ne!(hash("1", Code::Held), hash("2", Code::Held));
        assert_eq!(hash("1", Code::Conflict), None);
    }
}
