//! Subscriptions, as `kubebus status` shows them and `kubebus doctor` judges them.

use kubebus_bus::{Bus, Error, StreamInfo};
use kubebus_protocol::{
    Finding,
    subscription::{Definition, REPORT, Report, WEBHOOK},
};
use serde::Serialize;

use super::{
    count,
    print::{Page, age, mib},
    snapshot::Service,
};

#[derive(Default, Serialize)]
pub struct Subscription {
    pub name: String,
    #[serde(flatten)]
    pub definition: Definition,
    pub stream: String,
    /// How many replicas are running.
    pub replicas: usize,
    /// How many events the log has.
    pub events: u64,
    /// How many it has ever had.
    pub logged: u64,
    pub bytes: u64,
    pub consumers: Vec<Consumer>,
    pub report: Report,
}

#[derive(Serialize)]
pub struct Consumer {
    pub name: String,
    /// The events that it has not acknowledged.
    pub behind: u64,
    /// How long ago the oldest of them was logged, where that is known.
    pub behind_seconds: Option<u64>,
}

/// The most consumers whose oldest event is looked up.
const MAX_LOOKUPS: usize = 20;

impl Subscription {
    /// Gives `None` for a stream that is not a log.
    pub async fn read(bus: &Bus, stream: &StreamInfo) -> Result<Option<Self>, Error> {
        let StreamInfo { info, answered } = stream;
        let prefix = format!("{}_events_", bus.subjects().cluster_bucket());
        let (Some(name), Some(definition)) =
            (info.config.name.strip_prefix(&prefix), Definition::of_log(&info.config.metadata))
        else {
            return Ok(None);
        };
        let mut consumers = Vec::new();
        let listed = bus.list_consumers(&info.config.name).await?.found;
        for found in listed.into_iter().filter(|found| found.config.durable_name.is_some()) {
            let behind = found.num_pending + found.num_ack_pending as u64;
            let mut oldest = None;
            if behind > 0 && consumers.len() < MAX_LOOKUPS && found.config.filter_subjects.is_empty() {
                let filter =
                    if found.config.filter_subject.is_empty() { ">" } else { &found.config.filter_subject };
                oldest =
                    bus.first_from(&info.config.name, found.ack_floor.stream_sequence + 1, filter).await?;
            }
            let behind_seconds = oldest
                .map(|event| (answered.as_second() - event.time.unix_timestamp()).max(0).cast_unsigned());
            consumers.push(Consumer { name: found.name, behind, behind_seconds });
        }
        Ok(Some(Self {
            name: name.into(),
            definition,
            stream: info.config.name.clone(),
            events: info.state.messages,
            logged: info.state.last_sequence,
            bytes: info.state.bytes,
            consumers,
            ..Self::default()
        }))
    }

    /// Adds what its replicas say. Only the one that owns the log has anything to report.
    pub fn hear(&mut self, service: &Service) {
        self.replicas = service.running().count();
        let owner = service.running().find(|replica| replica.claims > 0);
        self.report =
            owner.and_then(|owner| serde_json::from_str(owner.details.get(REPORT)?).ok()).unwrap_or_default();
        if let Some(backlog) = &self.report.webhook {
            self.consumers.push(Consumer {
                name: WEBHOOK.into(),
                behind: backlog.events,
                behind_seconds: backlog.oldest.first().map(|stuck| {
                    stuck.since.duration_until(jiff::Timestamp::now()).as_secs().max(0).cast_unsigned()
                }),
            });
        }
    }

    pub fn size(&self) -> String {
        format!("{} of {} MiB", mib(self.bytes).trim_end_matches(" MiB"), self.definition.max_bytes >> 20)
    }

    pub fn findings(&self) -> Vec<Finding> {
        let Self { name, report, .. } = self;
        let mut findings = Vec::new();
        let mut warn = |message: String, fix: &str| findings.push(Finding::warning(AREA, message, fix));
        if self.replicas == 0 {
            let fix = format!(
                "start `kubebus subscribe {name}` again, or delete the log with `kubebus unsubscribe {name}`"
            );
            warn(format!("{name} has no replica, so nothing is logged"), &fix);
        }
        for path in &report.unmatched_fields {
            warn(format!("no object of {name} has the field {path}"), "if it is misspelt, correct --field");
        }
        for consumer in self.consumers.iter().filter(|consumer| self.is_at_risk(consumer)) {
            let message = format!("the consumer {consumer} of {name} will soon miss events");
            warn(
                message,
                "start it or speed it up, raise --retain and --max-mib, or delete it if it is abandoned",
            );
        }
        if !report.problem.is_empty() {
            findings.push(Finding::problem(
                AREA,
                format!("{name}: {}", report.problem),
                format!("if this lasts, read the log of {name}"),
            ));
        }
        if let Some(backlog) = &report.webhook
            && let Some(oldest) = backlog.oldest.first()
        {
            let message =
                format!("the webhook of {name} holds up {}, first {oldest}", count(backlog.stuck, "object"));
            findings.push(Finding::problem(
                AREA,
                message,
                "check the URL, the headers and the receiver, which must answer with 2xx even to an event that it ignores",
            ));
        }
        if findings.is_empty() {
            let most = self.consumers.iter().map(|consumer| consumer.behind).max();
            let consumers =
                most.map_or("no consumer".into(), |most| format!("its consumers are at most {most} behind"));
            let events = count(self.events as usize, "event");
            findings.push(Finding::ok(
                AREA,
                format!("{name} has {events} in {}, and {consumers}", mib(self.bytes)),
            ));
        }
        findings
    }

    /// Whether what it has yet to read fills half of the log's size, or half of its age.
    fn is_at_risk(&self, consumer: &Consumer) -> bool {
        let bytes = consumer.behind.saturating_mul(self.bytes.checked_div(self.events).unwrap_or(0));
        bytes > self.definition.max_bytes / 2
            || consumer.behind_seconds > Some(self.definition.retain_seconds / 2)
    }
}

pub const AREA: &str = "events";

impl std::fmt::Display for Consumer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let time = self.behind_seconds.map(|seconds| format!(", {}", age(seconds))).unwrap_or_default();
        write!(f, "{} ({} behind{time})", self.name, self.behind)
    }
}

pub fn table<'a>(page: &mut Page, subscriptions: impl IntoIterator<Item = &'a Subscription>) {
    let rows = subscriptions.into_iter().map(|it| {
        let consumers = Vec::from_iter(it.consumers.iter().map(ToString::to_string)).join(", ");
        [
            it.name.clone(),
            it.definition.to_string(),
            it.events.to_string(),
            it.size(),
            age(it.definition.retain_seconds),
            consumers,
        ]
    });
    page.table(["SUBSCRIPTION", "OBJECTS", "EVENTS", "SIZE", "RETAIN", "CONSUMERS"], rows);
}

#[cfg(test)]
mod tests {
    use kubebus_protocol::inspect::Level;

    use super::*;

    #[test]
    fn a_consumer_is_warned_of_once_half_of_the_log_is_unread() {
        let level = |behind, behind_seconds| {
            let consumers = vec![Consumer { name: "c".into(), behind, behind_seconds }];
            let mut log =
                Subscription { replicas: 1, events: 80, bytes: 800, consumers, ..Subscription::default() };
            (log.definition.max_bytes, log.definition.retain_seconds) = (1000, 60);
            log.findings()[0].level
        };
        assert_eq!([level(0, None), level(50, Some(30))], [Level::Ok; 2]);
        assert_eq!([level(51, None), level(1, Some(31))], [Level::Warning; 2]);
    }
}
