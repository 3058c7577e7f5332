//! The pass over a namespace, which has a label for as long as it has a PersistentPodState. The label lets the pod
//! webhook fail closed there, and open everywhere else.

use kubebus_runtime::{Context, Halt, Intent, Object, Plan};
use serde_json::json;

use crate::feeds::{BY_NAMESPACE, Feeds};
use crate::objects::{NAMESPACE_LABEL, Namespace};

pub(super) fn reconcile(cx: &Context, feeds: &Feeds) -> Result<Plan, Halt> {
    let Some(namespaces) = &feeds.namespaces else { return Ok(Plan::none()) };
    let name = cx.key().namespace();
    let Some(namespace) = cx.get(namespaces, &name.into())? else { return Ok(Plan::none()) };
    let has_states = !cx.list(&feeds.states, BY_NAMESPACE, name)?.is_empty();
    Ok(Plan::none().write_all(decide(&namespace, has_states)))
}

fn decide(namespace: &Object<Namespace>, has_states: bool) -> Option<Intent> {
    let (value, why) = match (namespace.is_labelled(), has_states) {
        (false, true) => (json!("true"), "it has a PersistentPodState"),
        (true, false) => (json!(null), "it has no PersistentPodState"),
        _ => return None,
    };
    Some(namespace.patch(json!({"metadata": {"labels": {NAMESPACE_LABEL: value}}})).because(why))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_label_follows_the_states_and_nothing_else_is_touched() {
        let patch = |labels, has_states| {
            let namespace =
                Object::from_json(&json!({"metadata": {"name": "shop", "labels": labels}})).unwrap();
            decide(&namespace, has_states).map(|intent| intent.body)
        };
        let setting = |value| Some(json!({"metadata": {"labels": {NAMESPACE_LABEL: value}}}));
        let (plain, labelled) = (json!({"a": "b"}), json!({"a": "b", NAMESPACE_LABEL: "true"}));
        assert_eq!(patch(&plain, true), setting(json!("true")));
        assert_eq!(patch(&labelled, false), setting(json!(null)));
        assert_eq!([patch(&plain, false), patch(&labelled, true)], [None, None]);
    }
}
