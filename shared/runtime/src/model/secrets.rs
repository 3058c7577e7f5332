//! Keeping the values of Secrets out of a recorded pass.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use kubebus_protocol::{FeedState, Intent, Reply, Target, secret::COPIES};
use serde_json::{Value, json};

use super::RecordedPass;

const HIDDEN: &str = "(hidden)";
/// A shorter value, such as `true`, would be found in places that it was never copied to.
const SHORTEST_SOUGHT: usize = 8;

/// The values that were hidden, in plain text and in base64.
#[derive(Default)]
struct Hidden {
    plain: BTreeSet<String>,
    encoded: BTreeSet<String>,
}

impl Hidden {
    /// Hides the values in a Secret, or in a patch of one.
    fn hide(&mut self, secret: &mut Value) {
        for operation in secret.as_array_mut().into_iter().flatten() {
            operation.get_mut("value").map(Value::take);
        }
        if let Some(Value::Object(annotations)) = secret.pointer_mut("/metadata/annotations") {
            annotations.retain(|name, _| !COPIES.contains(&name.as_str()));
        }
        for value in texts(secret, "data") {
            let decoded = BASE64_STANDARD.decode(&value).ok().and_then(|bytes| String::from_utf8(bytes).ok());
            self.plain.extend(decoded.map(|text| text.trim().into()));
            self.encoded.insert(std::mem::replace(value, BASE64_STANDARD.encode(HIDDEN)));
        }
        self.plain.extend(texts(secret, "stringData").map(|value| std::mem::replace(value, HIDDEN.into())));
    }

    fn hide_if_secret(&mut self, object: &mut Value) {
        if Target::of(object).is_secret() {
            self.hide(object);
        }
    }

    fn hide_in(&mut self, intent: &mut Intent) {
        if intent.target.is_secret() {
            self.hide(&mut intent.body);
        }
    }
}

/// The values in a field. One that is not text, as a worker may plan by mistake, is made text first.
fn texts<'a>(object: &'a mut Value, field: &str) -> impl Iterator<Item = &'a mut String> {
    let values = object.get_mut(field).and_then(Value::as_object_mut).into_iter().flatten();
    values.filter_map(|(_, value)| {
        if !value.is_string() && !value.is_null() {
            *value = value.to_string().into();
        }
        if let Value::String(text) = value { Some(text) } else { None }
    })
}

fn replace_everywhere(value: &mut Value, replacements: &[(String, String)]) {
    match value {
        Value::String(text) => {
            for (from, to) in replacements {
                if text.contains(from) {
                    *text = text.replace(from, to);
                }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| replace_everywhere(item, replacements)),
        Value::Object(fields) => {
            fields.values_mut().for_each(|field| replace_everywhere(field, replacements))
        }
        _ => {}
    }
}

impl RecordedPass {
    /// Its JSON, with every value of a Secret replaced, and every plain copy of one elsewhere. They all become the
    /// same text, so a worker that copies a value replays to the recorded plan.
    pub(crate) fn without_secrets(mut self) -> Value {
        let mut hidden = Hidden::default();
        let names = self.objects().map(Target::of).flat_map(|target| [target.namespace, target.name]);
        let names = BTreeSet::from_iter(names);
        self.reads
            .iter_mut()
            .flat_map(|read| &mut read.objects)
            .for_each(|object| hidden.hide_if_secret(object));
        // The reason why a Secret did not decode may quote a value.
        let of_secrets = self.reads.iter_mut().filter(|read| read.feed.kind_name() == "Secret");
        for unknown in of_secrets.filter_map(|read| read.unknown.as_mut()) {
            if unknown.state == FeedState::Live {
                hidden.plain.insert(std::mem::replace(&mut unknown.why, HIDDEN.into()));
            }
        }
        for answer in &mut self.answers {
            hidden.hide_in(&mut answer.intent);
            match &mut answer.outcome {
                Reply::Ok(done) => done.object.iter_mut().for_each(|object| hidden.hide_if_secret(object)),
                Reply::Refused(refusal) if answer.intent.target.is_secret() => {
                    refusal.message = HIDDEN.into()
                }
                Reply::Refused(_) => {}
            }
        }
        if let Some(plan) = &mut self.plan {
            plan.intents.iter_mut().for_each(|intent| hidden.hide_in(intent));
            plan.desired.children.iter_mut().flatten().for_each(|child| hidden.hide_if_secret(child));
        }
        // A value that is an object's name is no secret, and the pass would be unreadable without it.
        let is_sought = |value: &String| value.len() >= SHORTEST_SOUGHT && !names.contains(value);
        let plain = hidden.plain.into_iter().filter(is_sought).map(|value| (value, HIDDEN.to_owned()));
        let encoded =
            hidden.encoded.into_iter().filter(is_sought).map(|value| (value, BASE64_STANDARD.encode(HIDDEN)));
        let mut replacements = Vec::from_iter(plain.chain(encoded));
        replacements.sort_by_key(|(value, _)| std::cmp::Reverse(value.len()));
        let mut pass = json!(self);
        replace_everywhere(&mut pass, &replacements);
        pass
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_value_is_left_in_a_read_an_answer_a_plan_or_a_copy() {
        let secret = |field: &str, value: &str| {
            let metadata = json!({"name": "customers", "annotations": {COPIES[0]: "copy-1"}});
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, field: {"k": value}})
        };
        let stored = |value: &str| secret("data", &BASE64_STANDARD.encode(value));
        let target = Target::of(&stored(""));
        let patch = |body| json!({"verb": "patch", "target": target, "body": body});
        let read = json!({"feed": {}, "query": "all", "api_version": "v1", "objects": [stored("long-read\n"), stored("customers")]});
        let unknown = json!({"what": "Secret s", "why": "invalid type: string bad-1", "state": "live"});
        let undecoded = json!({"feed": {"kind": "Secret"}, "query": "all", "api_version": "v1", "objects": [], "unknown": unknown});
        let pass = json!({
            "worker": "w", "version": "1", "key": "customers", "key_exists": true, "time": "2027-01-01T00:00:00Z",
            "reads": [read, undecoded], "halt": "Secret s is unknown: invalid type: string bad-1",
            "answers": [{"intent": Intent::get(target.clone()), "outcome": {"ok": {"object": stored("got-1")}}}],
            "plan": {
                "intents": [patch(json!({"stringData": {"k": "set-1", "pin": 918273}})), patch(json!([{"op": "add", "value": "set-2"}]))],
                "desired": {"children": [secret("stringData", "child-1"), {"data": {"url": "db://me:long-read@host"}}]},
            },
        });
        let text =
            RecordedPass::parse_all(&pass.to_string()).unwrap().remove(0).without_secrets().to_string();
        for value in ["copy-1", "long-read", "got-1", "set-1", "set-2", "child-1", "bad-1", "918273"] {
            assert!(
                !text.contains(value) && !text.contains(&BASE64_STANDARD.encode(value)),
                "{value} is in {text}"
            );
        }
        assert!(text.contains("db://me:(hidden)@host") && text.contains(r#""key":"customers""#), "{text}");
    }
}
