//! Replays the subscription's log, as a consumer would.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::kinds::{name, text};

/// The uid and the subscription's fields of each pod, by name.
pub(crate) type Pods = BTreeMap<String, Value>;

fn summary(uid: &Value, pod: &Value) -> Value {
    let images =
        pod["spec"]["containers"].as_array().into_iter().flatten().map(|container| &container["image"]);
    json!([uid, pod["spec"]["nodeName"], Vec::from_iter(images), pod["status"]["phase"]])
}

pub(super) fn of_cluster<'a>(pods: impl Iterator<Item = &'a Value>) -> Pods {
    pods.map(|pod| (name(pod).into(), summary(&pod["metadata"]["uid"], pod))).collect()
}

/// The pods that the events in these JSON lines leave, or the first event that does not follow from those before.
pub(crate) fn replay(lines: &str) -> Result<Pods, String> {
    let mut known = BTreeMap::<String, (Value, Value)>::new();
    let mut ids = BTreeSet::new();
    // Syncs come only at the start, and after a gap.
    let mut may_sync = true;
    for line in lines.lines() {
        let mut event: Value = serde_json::from_str(line).map_err(|error| format!("{error}: {line}"))?;
        let mut data = event["data"].take();
        let kind = text(&event["type"]).trim_start_matches("io.kubebus.");
        let last = known.remove(text(&data["name"]));
        let follows = match kind {
            "gap" => true,
            "sync" => may_sync && last.is_none(),
            "created" => last.is_none() && data["before"].is_null(),
            _ => {
                last == Some((data["uid"].clone(), data["before"].clone())) && data["before"] != data["after"]
            }
        };
        if !follows || !ids.insert(event["id"].to_string()) {
            return Err(format!("the log has {line} after {last:?}"));
        }
        may_sync = matches!(kind, "gap" | "sync");
        match kind {
            "gap" => known.clear(),
            "deleted" => {}
            _ => _ = known.insert(text(&data["name"]).into(), (data["uid"].take(), data["after"].take())),
        }
    }
    Ok(known.into_iter().map(|(name, (uid, pod))| (name, summary(&uid, &pod))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_must_begin_where_the_last_ended_unless_a_gap_is_between() {
        let replayed = |events: &[(&str, Option<u8>, Option<u8>)]| {
            let line = |(id, (kind, before, after))| {
                let data = json!({"name": "a", "uid": "u", "before": before, "after": after});
                format!("{}\n", json!({"id": id, "type": format!("io.kubebus.{kind}"), "data": data}))
            };
            replay(&events.iter().copied().enumerate().map(line).collect::<String>())
                .map(|pods| pods.len())
                .ok()
        };
        let [sync, gap] = [("sync", None, Some(1)), ("gap", None, None)];
        assert_eq!(replayed(&[sync, ("updated", Some(1), Some(2)), gap, sync]), Some(1));
        assert_eq!(replayed(&[sync, ("deleted", Some(1), None)]), Some(0));
        assert_eq!(replayed(&[sync, ("updated", Some(2), Some(3))]), None);
        assert_eq!(replayed(&[sync, ("deleted", Some(1), None), sync]), None);
    }
}
