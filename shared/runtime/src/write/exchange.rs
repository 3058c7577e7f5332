//! One request to the writer and its answer, with their telemetry.

use std::{
    borrow::Cow,
    sync::LazyLock,
    time::{Duration, Instant},
};

use kubebus_bus::{Bus, Error, Recent, hash};
use kubebus_protocol::{Code, Done, Intent, Refusal, Request, intent::DEFAULT_TIMEOUT};
use kubebus_telemetry::{conventions, trace};
use tracing::{Span, field::Empty};

/// How long past an intent's deadline the writer's answer is waited for.
const ANSWER_TIME: Duration = Duration::from_millis(500);
/// The deadline where the default has proved too short. The API server gives a write 34 s.
const LONG_TIMEOUT: Duration = Duration::from_secs(45);

/// Hashes of the destinations, and of the objects in them, for which the writer's last answer was slow.
static SLOW: LazyLock<Recent<u64>> = LazyLock::new(|| Recent::new(10_000, Duration::from_secs(120)));

/// An intent that sets no deadline gets a long one where calls are slow, as behind a webhook that hangs. It is
/// not the default, because a key would then wait that long for each intent that a writer lost.
pub(super) async fn exchange(bus: &Bus, request: &Request) -> Result<Done, Refusal> {
    let destination = hash((bus.identity(), request.intent.destination()));
    let places = [destination, hash((destination, &request.intent.target.name))];
    let mut request = Cow::Borrowed(request);
    if request.intent.timeout_ms == 0 && places.iter().any(|place| SLOW.contains(place)) {
        request.to_mut().intent.timeout_ms = LONG_TIMEOUT.as_millis() as u64;
    }
    let began = Instant::now();
    let answer = ask(bus, &request).await?;
    if began.elapsed() > DEFAULT_TIMEOUT / 2 {
        places.into_iter().for_each(|place| _ = SLOW.insert(place));
    } else if answer.is_ok() {
        places.iter().for_each(|place| SLOW.remove(place));
    }
    answer
}

/// The writer's answer, or why there was none.
async fn ask(bus: &Bus, request: &Request) -> Result<Result<Done, Refusal>, Refusal> {
    let subject = bus.subjects().write(bus.identity());
    let timeout = request.intent.timeout() + ANSWER_TIME;
    // A heartbeat whose trace is not sampled gets no span.
    let unexported = request.intent.heartbeat.then(|| trace::parent_of(&Span::current())).flatten();
    let unexported = unexported.filter(|parent| trace::is_unsampled(parent));
    let span = if unexported.is_some() { Span::none() } else { span(&subject, &request.intent) };
    let traceparent = unexported.or_else(|| trace::parent_of(&span));
    let began = Instant::now();
    let reply = bus.request(subject.clone(), request, traceparent.as_deref(), timeout).await;
    let answered = matches!(reply, Ok(_) | Err(Error::Refused(_)));
    let outcome = reply.map_err(refusal);
    let error = outcome.as_ref().err().map(|refusal| refusal.code.as_str());
    error.inspect(|error| conventions::failed(&span, error));
    conventions::sent("send", &subject, 1, began, error);
    if answered { Ok(outcome) } else { outcome.map(Ok) }
}

fn refusal(error: Error) -> Refusal {
    match error {
        Error::Refused(refusal) => refusal,
        Error::NoResponders(_) => Refusal::new(Code::Unavailable, "no writer is running"),
        Error::Timeout(_) => Refusal::new(Code::Timeout, "the writer did not answer in time"),
        Error::TooLarge(_) => Refusal::new(Code::TooLarge, error),
        error => Refusal::new(Code::Unavailable, error),
    }
}

fn span(subject: &str, intent: &Intent) -> Span {
    let span = tracing::info_span!(
        "send",
        otel.name = format!("send {subject}"),
        otel.kind = "producer",
        otel.status_code = Empty,
        error.type = Empty,
        messaging.system = "nats",
        messaging.destination.name = subject,
        messaging.operation.name = "send",
        messaging.operation.type = "send",
        kubebus.verb = intent.verb.as_str(),
        kubebus.kind = intent.target.kind,
        kubebus.namespace = intent.target.namespace,
        kubebus.name = intent.target.name,
    );
    if intent.heartbeat && Span::current().is_none() {
        trace::sample_as_heartbeat(&span);
    }
    span
}
