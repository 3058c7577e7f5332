//! What a shadow does in place of a write: a dry run, and a log line with its diff.

use std::{sync::LazyLock, time::Duration};

use kubebus_bus::{Bus, Recent, hash};
use kubebus_protocol::{Code, Diff, Done, Intent, Refusal, Request, Verb};
use kubebus_telemetry::metrics::{self, KeyValue};

use super::exchange::exchange;

const MAX_SHOWN: usize = 100_000;

/// Hashes of the writes shown. None of them lands, so a worker may well plan each again and again.
static SHOWN: LazyLock<Recent<u64>> = LazyLock::new(|| Recent::new(MAX_SHOWN, Duration::MAX));
metrics::declare! { WRITES = counter("kubebus.shadow.writes", "Distinct writes that a shadow would make"); }

/// Answers as the API server would have, and changes nothing.
pub(crate) async fn send(bus: &Bus, mut request: Request) -> Result<Done, Refusal> {
    let worker = bus.identity().as_str();
    request.shadow = true;
    // A shadow's claims are not in the bucket that the writer checks.
    request.claim = None;
    let planned = request.intent.clone();
    // A writer makes every write of a shadow a dry run, unless it is too old to know `shadow`.
    request.intent.dry_run |= planned.is_write();
    if !planned.is_write() || planned.heartbeat {
        return exchange(bus, &request).await;
    }
    let mut outcome = if planned.verb == Verb::Event {
        Ok(Done::default())
    } else {
        // The writer tells the diff only to a worker that may read the object.
        let mut asking = request.clone();
        asking.intent.return_object = true;
        match exchange(bus, &asking).await {
            Err(refusal) if refusal.code == Code::Forbidden => exchange(bus, &request).await,
            outcome => outcome,
        }
    };
    if let Some((line, identity)) = describe(&planned, &outcome)
        && SHOWN.insert(hash((worker, identity)))
    {
        let labels =
            [KeyValue::new("worker", worker.to_owned()), KeyValue::new("verb", planned.verb.as_str())];
        WRITES.add(1, &labels);
        tracing::info!(worker, "shadow: {line}");
    }
    if let Ok(done) = &mut outcome {
        done.object.take_if(|_| !planned.return_object);
    }
    outcome
}

/// What to say of a write, and a hash that ignores its values, which may hold the time. There is nothing
/// to say of one that changes nothing, or that lost a race and will be planned again.
fn describe(intent: &Intent, outcome: &Result<Done, Refusal>) -> Option<(String, u64)> {
    let Intent { verb, target, subresource, reason, body, .. } = intent;
    if *verb == Verb::Event {
        let line = format!("would record an Event on {target}: {reason}: {}", body["message"]);
        return Some((line.clone(), hash(line)));
    }
    let refusal = outcome.as_ref().err();
    if refusal.is_some_and(|refusal| {
        refusal.code.is_transient() || (refusal.code.is_stale_read() && *verb != Verb::Create)
    }) {
        return None;
    }
    let diff = match outcome.as_ref().ok().and_then(|done| done.diff.clone()) {
        Some(diff) if diff.fields.is_empty() && diff.omitted == 0 => return None,
        Some(diff) => diff,
        None if *verb == Verb::Delete => Diff::default(),
        None => Diff::asked_by(body).fit(target),
    };
    let part = |before: &str, text: &str, after: &str| match text {
        "" => String::new(),
        _ => format!("{before}{text}{after}"),
    };
    let mut fields = Vec::from_iter(diff.fields.iter().map(|field| match diff.before_unknown {
        true => format!("{} = {}", field.path, field.shown()[1]),
        false => field.to_string(),
    }));
    fields.extend((diff.omitted > 0).then(|| format!("and {} more", diff.omitted)));
    let head = format!(
        "would {} {}{target}{}",
        verb.as_str(),
        part("", subresource, " of "),
        part(" (", reason, ")")
    );
    let refused = part("; it would be refused: ", &refusal.map(Refusal::to_string).unwrap_or_default(), "");
    let paths = Vec::from_iter(diff.fields.iter().map(|field| &field.path));
    let identity = hash((&head, &intent.resource_version, paths, refusal.map(|refusal| refusal.code)));
    Some((format!("{head}{}{refused}", part(": ", &fields.join("; "), "")), identity))
}

#[cfg(test)]
mod tests {
    use kubebus_protocol::intent::Target;
    use serde_json::{Value, json};

    use super::*;

    fn patch(kind: &str) -> Intent {
        Intent::new(Verb::Patch, Target::new("v1", kind, "ns", "a"), json!({"data": {"k": "new"}}))
    }

    fn changed(before: Value, after: Value) -> Result<Done, Refusal> {
        let mut done = Done::default();
        done.diff = Some(Diff::between(&before, &after));
        Ok(done)
    }

    #[test]
    fn a_write_is_shown_with_its_reason_and_its_fields() {
        let intent = patch("Pod").subresource("status").because("why");
        let shown = |time| describe(&intent, &changed(json!({"t": 0}), json!({"k": 1, "t": time}))).unwrap();
        assert_eq!(shown(5).0, "would patch status of Pod ns/a (why): k: (none) -> 1; t: 0 -> 5");
        assert_eq!(shown(5).1, shown(6).1, "a later pass plans the same write");
    }

    #[test]
    fn no_change_and_a_lost_race_are_not_shown_but_a_refusal_is() {
        let refused = |code| describe(&patch("Pod"), &Err(Refusal::new(code, "no"))).map(|shown| shown.0);
        assert_eq!(describe(&patch("Pod"), &changed(json!({"k": 1}), json!({"k": 1}))), None);
        assert_eq!([refused(Code::Conflict), refused(Code::Busy)], [None, None]);
        assert_eq!(
            refused(Code::Invalid).unwrap(),
            r#"would patch Pod ns/a: data.k = "new"; it would be refused: invalid: no"#
        );
    }

    #[test]
    fn a_secrets_values_are_not_shown() {
        let (line, _) = describe(&patch("Secret"), &Ok(Done::default())).unwrap();
        assert_eq!(line, r#"would patch Secret ns/a: data.k = "(hidden)""#);
    }
}
