use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::samples::{WEB, kubelet_pairs, parse, seeded, web_with};

/// The different, the unexplained and the noted.
fn compare(manifest: &Manifest, admitted: Option<&Value>, mirror: &Value) -> [String; 3] {
    let Comparison { different, unexplained, notes, .. } =
        Comparison::of(manifest, admitted, mirror).unwrap();
    [different, unexplained, notes]
        .map(|list| Vec::from_iter(list.iter().map(ToString::to_string)).join(", "))
}

/// Compares an edit of `WEB` with the mirror of `WEB`, on a server that adds nothing.
fn edited(text: &str) -> [String; 3] {
    compare(&parse(text), Some(&parse(text).pod), &parse(WEB).pod)
}

#[test]
#[ignore = "needs the reference data"]
fn what_a_real_kubelet_made_matches_without_a_dry_run() {
    for (name, bytes, mirror) in kubelet_pairs() {
        assert_eq!(compare(&Manifest::parse(&bytes).unwrap(), None, &mirror), ["", "", ""], "{name}");
    }
}

#[test]
#[ignore = "needs the reference data"]
fn a_changed_an_added_and_a_removed_field_are_found_in_each_real_pair_without_a_dry_run() {
    for (name, bytes, mirror) in kubelet_pairs() {
        let mut manifest = Manifest::parse(&bytes).unwrap();
        manifest.pod["spec"]["containers"][0]["image"] = "other:1".into();
        manifest.pod["spec"]["hostPID"] = true.into();
        manifest.pod["spec"].as_object_mut().unwrap().remove("hostNetwork").unwrap();
        let different = "spec.containers[0].image (changed), spec.hostPID (only in the manifest)";
        assert_eq!(
            compare(&manifest, None, &mirror),
            [different, "spec.hostNetwork (only in the mirror)", ""],
            "{name}"
        );
    }
}

#[test]
fn each_difference_has_its_own_path() {
    for (text, expected) in [
        (web_with("--port=80, ", ""), "spec.containers[0].args[0] (only in the mirror)"),
        (web_with("--port=80", "--new, --port=80"), "spec.containers[0].args[0] (only in the manifest)"),
        (web_with("--verbose", "--quiet"), "spec.containers[0].args[1] (changed)"),
        (
            web_with("--port=80, --verbose", "--verbose, --port=80"),
            "spec.containers[0].args (in another order)",
        ),
        (
            web_with("  - name: main", "  - {name: new, image: a}\n  - name: main"),
            "spec.containers[0] (only in the manifest)",
        ),
        (
            web_with("    livenessProbe:\n      httpGet: {port: 80}\n", ""),
            "spec.containers[0].livenessProbe (only in the mirror)",
        ),
        (web_with("app: web", "app: other"), "metadata.labels.app (changed)"),
        (web_with("0.5", "500m"), ""),
    ] {
        assert_eq!(edited(&text), [expected, "", ""]);
    }
}

#[test]
fn a_label_that_only_the_mirror_has_is_a_note() {
    assert_eq!(edited(&web_with("    app: web\n", "")), ["", "", "metadata.labels.app (only in the mirror)"]);
}

#[test]
fn a_removed_argument_differs_even_without_a_dry_run() {
    let without = |text| compare(&parse(&web_with(text, "")), None, &parse(WEB).pod);
    assert_eq!(without(", --verbose"), ["spec.containers[0].args[1] (only in the mirror)", "", ""]);
    assert_eq!(without("[--port=80, --verbose]"), ["spec.containers[0].args (only in the mirror)", "", ""]);
}

#[test]
fn only_a_dry_run_explains_what_a_webhook_adds() {
    let injected = parse(&web_with("  - name: main", "  - {name: proxy, image: a}\n  - name: main")).pod;
    assert_eq!(compare(&parse(WEB), Some(&injected), &injected), ["", "", ""]);
    assert_eq!(compare(&parse(WEB), None, &injected), ["", "spec.containers[0] (only in the mirror)", ""]);
    let edit = parse(&web_with("web:1", "web:2"));
    let mut admitted = injected.clone();
    admitted["spec"]["containers"][1]["image"] = "web:2".into();
    assert_eq!(compare(&edit, Some(&admitted), &injected), ["spec.containers[1].image (changed)", "", ""]);
}

#[test]
fn admission_of_another_day_makes_no_difference() {
    let annotated =
        "  annotations: {container.apparmor.security.beta.kubernetes.io/main: unconfined}\n  labels:";
    let manifest = parse(&format!("{}  runtimeClassName: vm\n", web_with("  labels:", annotated)));
    let mut added = manifest.pod.clone();
    added["metadata"]["annotations"]["kubernetes.io/limit-ranger"] =
        "LimitRanger plugin set: ephemeral-storage request for container main".into();
    let spec = &mut added["spec"];
    spec["containers"][0]["resources"]["requests"]["ephemeral-storage"] = "1Gi".into();
    spec["containers"][0]["securityContext"] = json!({"appArmorProfile": {"type": "Unconfined"}});
    spec["priority"] = 7.into();
    spec["priorityClassName"] = "usual".into();
    spec["preemptionPolicy"] = "Never".into();
    spec["overhead"] = json!({"cpu": "1"});
    spec["nodeSelector"] = json!({"vm": "yes"});
    spec["tolerations"].as_array_mut().unwrap().push(json!({"key": "vm"}));
    assert_eq!(compare(&manifest, Some(&added), &manifest.pod), ["", "", ""]);
    assert_eq!(compare(&manifest, Some(&manifest.pod), &added), ["", "", ""]);
    assert_eq!(compare(&manifest, None, &added), ["", "", ""]);
}

#[test]
fn what_admission_cannot_have_added_is_not_excused() {
    let [different, ..] = edited(&web_with("cpu: 0.5, ", ""));
    assert!(
        different.starts_with("spec.containers[0].resources.limits.cpu (only in the mirror)"),
        "{different}"
    );
    let critical = parse(&format!("{WEB}  priorityClassName: system-node-critical\n")).pod;
    assert_eq!(
        compare(&parse(WEB), Some(&parse(WEB).pod), &critical)[0],
        "spec.priorityClassName (only in the mirror)"
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn two_lists_differ_exactly_when_they_are_unequal(
        ours in prop::collection::vec("[abc]", 0..5),
        theirs in prop::collection::vec("[abc]", 0..5),
    ) {
        let [one, other] = [&ours, &theirs].map(|args| parse(&web_with("--port=80, --verbose", &args.join(", "))));
        prop_assert_eq!(compare(&one, Some(&one.pod), &other.pod)[0].is_empty(), ours == theirs);
    }
}
