//! Whole creates and applies, whose body is all that the worker sets on an object.
//!
//! An apply removes only fields that an earlier *apply* set. The API server counts a create or a patch as another
//! manager's, even under the same name. So a whole create is made by an apply, and a whole apply first takes over
//! what the worker set in other ways.

use bytes::Bytes;
use kubebus_protocol::{Code, Done, Intent, Refusal, Verb, refusal};
use serde_json::{Value, json};

use super::execute::{Caller, Executor};

/// No object has this version. The API server ignores it when it creates, and otherwise answers with a conflict.
const NO_OBJECTS_VERSION: &str = "1";

pub(super) async fn create(
    executor: &Executor,
    caller: &Caller<'_>,
    intent: &Intent,
) -> Result<(Done, Bytes), Refusal> {
    let mut apply = intent.clone().against("", NO_OBJECTS_VERSION).force();
    apply.verb = Verb::Apply;
    executor.call(caller, &apply).await.map_err(|mut refusal| {
        // A race for a ResourceQuota is a conflict too, and says nothing about the object.
        if refusal.code == Code::Conflict && !refusal.message.contains("on resourcequotas") {
            refusal.code = Code::AlreadyExists;
            refusal.message = format!("{} already exists", intent.target);
        }
        refusal
    })
}

pub(super) async fn apply(
    executor: &Executor,
    caller: &Caller<'_>,
    intent: &Intent,
) -> Result<(Done, Bytes), Refusal> {
    let (_, live) = executor.call(caller, &Intent::get(intent.target.clone())).await?;
    let live = parse(&live)?;
    let entries = taken_over(&live["metadata"]["managedFields"], &caller.manager());
    if intent.dry_run {
        let (mut done, result) = executor.call(caller, intent).await?;
        done.unchanged = entries.is_none() && timeless(live) == timeless(parse(&result)?);
        return Ok((done, result));
    }
    let Some(entries) = entries else { return executor.call(caller, intent).await };
    let patch =
        Intent::new(Verb::Patch, intent.target.clone(), json!({"metadata": {"managedFields": entries}}));
    let (patched, _) = executor.call(caller, &patch.against(&intent.uid, &intent.resource_version)).await?;
    executor.call(caller, &intent.clone().against(&intent.uid, &patched.resource_version)).await
}

fn parse(body: &[u8]) -> Result<Value, Refusal> {
    serde_json::from_slice(body).map_err(|error| refusal!(TooLarge, "cannot read the object: {error}"))
}

/// An apply that changes nothing may still renew the time of its entry, by which the entries are sorted.
fn timeless(mut object: Value) -> Value {
    if let Some(Value::Array(entries)) = object.pointer_mut("/metadata/managedFields") {
        entries.iter_mut().filter_map(Value::as_object_mut).for_each(|entry| _ = entry.remove("time"));
        entries.sort_by_cached_key(Value::to_string);
    }
    object
}

/// The `managedFields` in which what `manager` set by creates and patches counts as applied, or `None` if there
/// is nothing to change. Finalizers stay as they are, because one that an apply drops skips its clean-up.
fn taken_over(entries: &Value, manager: &str) -> Option<Vec<Value>> {
    let is_own = |entry: &Value| entry["manager"] == manager && entry.get("subresource").is_none();
    let (own, mut entries): (Vec<_>, Vec<_>) = entries.as_array()?.iter().cloned().partition(is_own);
    let mut applied = json!({});
    let mut has_taken_any = false;
    for mut entry in own {
        if entry["operation"] == "Update" {
            let metadata = entry.pointer_mut("/fieldsV1/f:metadata").and_then(Value::as_object_mut);
            if let Some(finalizers) = metadata.and_then(|fields| fields.remove("f:finalizers")) {
                let mut kept = entry.clone();
                kept["fieldsV1"] = json!({"f:metadata": {"f:finalizers": finalizers}});
                entries.push(kept);
                if entry["fieldsV1"] == json!({"f:metadata": {}}) {
                    continue;
                }
            }
            has_taken_any = true;
        }
        json_patch::merge(&mut applied, &entry);
    }
    applied["operation"] = "Apply".into();
    entries.push(applied);
    has_taken_any.then_some(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(manager: &str, operation: &str, fields: Value) -> Value {
        json!({"manager": manager, "operation": operation, "fieldsV1": fields})
    }

    #[test]
    fn only_the_workers_own_fields_are_taken_over_and_only_once() {
        let finalizers = json!({"f:finalizers": {"v:\"a\"": {}}});
        let theirs = entry("kubectl", "Update", json!({"f:data": {"f:c": {}}}));
        let mut status = entry("w", "Update", json!({"f:status": {}}));
        status["subresource"] = "status".into();
        let before = json!([
            entry("w", "Apply", json!({"f:data": {"f:a": {}}})),
            entry("w", "Update", json!({"f:data": {"f:b": {}}, "f:metadata": finalizers})),
            theirs,
            status,
        ]);
        let after = json!([
            theirs,
            status,
            entry("w", "Update", json!({"f:metadata": finalizers})),
            entry("w", "Apply", json!({"f:data": {"f:a": {}, "f:b": {}}, "f:metadata": {}})),
        ]);
        assert_eq!(json!(taken_over(&before, "w")), after);
        assert_eq!(taken_over(&after, "w"), None);
        assert_eq!(taken_over(&Value::Null, "w"), None);
    }
}
