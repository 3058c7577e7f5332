//! Whether an intent is well formed, and could be carried out safely.

use kubebus_protocol::{Code, Intent, PatchType, Refusal, Verb};
use serde_json::Value;

use crate::classify::needs_preconditions;

/// The subresources that workers may use. The others stream, run commands or hand out credentials.
const SUBRESOURCES: [&str; 9] =
    ["", "approval", "binding", "ephemeralcontainers", "eviction", "finalize", "resize", "scale", "status"];

fn require(holds: bool, problem: impl std::fmt::Display) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(Refusal::new(Code::Invalid, problem)) }
}

pub(crate) fn validate(intent: &Intent) -> Result<(), Refusal> {
    let Intent { verb, target, subresource, uid, resource_version, body, .. } = intent;
    target.validate().map_err(|error| Refusal::new(Code::Invalid, error))?;
    require(
        SUBRESOURCES.contains(&subresource.as_str()),
        format_args!("the subresource {subresource:?} is not offered"),
    )?;
    require(
        !target.name.is_empty() || (*verb == Verb::Create && subresource.is_empty()),
        "the target has no name",
    )?;
    require(
        !intent.whole
            || (matches!(verb, Verb::Create | Verb::Apply)
                && subresource.is_empty()
                && !target.name.is_empty()),
        "only a create or an apply of a named object can be whole",
    )?;
    if needs_preconditions(intent) && !intent.dry_run {
        // Both are needed. With only a stale resourceVersion, a replace would re-create a deleted object.
        let given = !uid.is_empty() && !resource_version.trim_start_matches('0').is_empty();
        require(
            given,
            format_args!(
                "a {} needs the uid and the resourceVersion that were read; make a new object with create",
                verb.as_str()
            ),
        )?;
    }
    match verb {
        Verb::Get => Ok(()),
        Verb::Delete => {
            require(body.is_null() || body.is_object(), "the body of a delete must be DeleteOptions")
        }
        Verb::Patch if intent.patch_type == PatchType::Json => {
            require(body.is_array(), "a JSON patch must be a list")
        }
        _ => {
            let metadata = body.get("metadata");
            require(
                body.is_object() && metadata.is_none_or(Value::is_object),
                "the body and its metadata must be maps",
            )?;
            let agrees = |field, wanted: &str| {
                body["metadata"][field].as_str().is_none_or(|given| given.is_empty() || given == wanted)
            };
            require(
                agrees("name", &target.name) && agrees("namespace", &target.namespace),
                "the body names another object than the target",
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use kubebus_protocol::intent::Target;
    use serde_json::json;

    use super::*;

    fn intent(verb: Verb, body: Value) -> Intent {
        Intent::new(verb, Target::new("v1", "Pod", "ns", "a"), body).against("u", "7")
    }

    #[test]
    fn a_change_of_an_existing_object_needs_both_preconditions() {
        for verb in [Verb::Replace, Verb::Patch, Verb::Apply, Verb::Delete] {
            validate(&intent(verb, json!({}))).unwrap();
            for (uid, version) in [("", ""), ("u", ""), ("", "7"), ("u", "0"), ("u", "00")] {
                assert!(
                    validate(&intent(verb, json!({})).against(uid, version)).is_err(),
                    "{verb:?} {uid} {version}"
                );
            }
        }
    }

    #[test]
    fn an_intent_cannot_reach_past_its_target() {
        let named = |name: &str| Intent::get(Target::new("v1", "Pod", "ns", name));
        let refused = [
            named(""),
            named(".."),
            named("a/log"),
            named("a").subresource("exec"),
            intent(Verb::Create, json!({})).subresource("token"),
            intent(Verb::Create, json!({"metadata": {"name": "b"}})),
            intent(Verb::Patch, json!({"metadata": null})),
            intent(Verb::Patch, json!([])),
            intent(Verb::Patch, json!({})).whole(),
            intent(Verb::Apply, json!({})).subresource("status").whole(),
            intent(Verb::Replace, json!("text")),
        ];
        for intent in refused {
            assert_eq!(validate(&intent).unwrap_err().code, Code::Invalid, "{intent:?}");
        }
    }
}
