//! Which fields a write changed. A diff from here is whole: [`Diff::fit`] it before it leaves the process.

use bytes::Bytes;
use kubebus_protocol::{Diff, Intent, PatchType, Verb};
use serde_json::Value;

use crate::classify::has_fields;

/// What an intent changed, given the object before it and the API server's answer. If either is missing,
/// it is what the intent asked for.
pub(crate) fn diff_of(intent: &Intent, before: Option<&Value>, answer: Option<&Bytes>) -> Diff {
    let changed = || Some(Diff::between(before?, &serde_json::from_slice(answer?).ok()?));
    changed().unwrap_or_else(|| asked(intent, before))
}

fn asked(intent: &Intent, before: Option<&Value>) -> Diff {
    match before {
        _ if !has_fields(intent) => Diff::default(),
        _ if intent.verb == Verb::Create => Diff::between(&Value::Null, &intent.body),
        Some(before) if intent.verb == Verb::Replace => Diff::between(before, &intent.body),
        Some(before) if intent.verb == Verb::Patch && intent.patch_type == PatchType::Merge => {
            let mut after = before.clone();
            json_patch::merge(&mut after, &intent.body);
            Diff::between(before, &after)
        }
        _ => Diff::asked_by(&intent.body),
    }
}

#[cfg(test)]
mod tests {
    use kubebus_protocol::intent::Target;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_refused_write_is_compared_with_what_was_read_where_that_is_known() {
        let patch = Intent::new(Verb::Patch, Target::default(), json!({"spec": {"n": 2, "same": 1}}));
        let known = asked(&patch, Some(&json!({"spec": {"n": 1, "same": 1}})));
        assert_eq!(Vec::from_iter(known.fields.iter().map(ToString::to_string)), ["spec.n: 1 -> 2"]);
        let unknown = asked(&patch, None);
        assert_eq!((unknown.fields.len(), unknown.before_unknown), (2, true));
        let delete = Intent::new(Verb::Delete, Target::default(), Value::Null).grace_seconds(0);
        assert_eq!(asked(&delete, None), Diff::default());
    }
}
