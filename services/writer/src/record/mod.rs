//! What an intent leaves behind: [`telemetry`], the [`traffic`] in `kubebus status`, and an [`audit`] record
//! with its [`diff`] or its object's [`last_state`].

mod audit;
mod diff;
mod last_state;
mod repeats;
pub(crate) mod telemetry;
mod traffic;

use std::time::Duration;

pub(crate) use diff::diff_of;
use kubebus_bus::{Bus, Task};
use kubebus_protocol::{Code, Diff, Done, Name, Refusal, Request, Verb, audit::Record};
use kubebus_telemetry::trace;

use self::{audit::Audit, repeats::Repeats, traffic::TrafficCounter};
use crate::classify::is_heartbeat;

/// What is known of what an intent did to its object.
#[derive(Default)]
pub(crate) struct Effect {
    /// `None` if the intent did not reach the API server.
    pub diff: Option<Diff>,
    /// The object that it deletes.
    pub last_state: Option<serde_json::Value>,
}

pub(crate) struct Recorder {
    pub traffic: TrafficCounter,
    pub audit: Audit,
    repeats: Repeats,
}

impl Recorder {
    /// Also gives the task that stores audit records. It ends after the recorder is dropped.
    pub fn start(bus: Bus, audit_age: Duration) -> (Self, Task) {
        // The series exists from the start, so that an alert sees its first increase.
        telemetry::dropped(0, Code::Invalid.as_str());
        let (audit, task) = audit::start(bus, audit_age);
        (Self { traffic: TrafficCounter::default(), audit, repeats: Repeats::default() }, task)
    }

    /// Records an outcome.
    pub fn record(
        &self,
        worker: &Name,
        request: &Request,
        outcome: &Result<Done, Refusal>,
        Effect { diff, last_state }: Effect,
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
        if is_heartbeat(intent) {
            return;
        }
        let mut record = Record::new(worker, request, outcome, jiff::Timestamp::now());
        if self.repeats.is_due(&mut record) {
            record.trace_id = trace::current_id().unwrap_or_default();
            record.diff = diff.unwrap_or_else(|| diff_of(intent, None, None)).fit(&intent.target);
            // After a timeout or a server's failure, the object may be gone too.
            let may_be_gone = outcome
                .as_ref()
                .err()
                .is_none_or(|refusal| matches!(refusal.code, Code::Timeout | Code::Unavailable));
            record.last_state = last_state.filter(|_| may_be_gone).and_then(last_state::fit);
            self.audit.record(record);
        }
    }
}
