//! What an intent leaves behind: [`telemetry`], the [`traffic`] in `kubebus status`, and an [`audit`] record
//! with its [`diff`].

mod audit;
mod diff;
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
        if is_heartbeat(intent) {
            return;
        }
        let mut record = Record::new(worker, request, outcome, jiff::Timestamp::now());
        if self.repeats.is_due(&mut record) {
            record.trace_id = trace::current_id().unwrap_or_default();
            record.diff = diff.unwrap_or_else(|| diff_of(intent, None, None)).fit(&intent.target);
            self.audit.record(record);
        }
    }
}
