use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::samples::{WEB, parse, seeded, web_with};

const WEB_JSON: &str = r#"{"spec": {"containers": [{"livenessProbe": {"httpGet": {"port": 80}}, "name": "main",
	"resources": {"limits": {"memory": "64Mi", "cpu": "500m"}}, "image": "web:1", "args": ["--port=80", "--verbose"]}]},
	"metadata": {"labels": {"app": "web"}, "name": "web"}, "kind": "Pod", "apiVersion": "v1"}"#;

fn error(bytes: impl AsRef<[u8]>) -> String {
    Manifest::parse(bytes.as_ref()).unwrap_err().to_string()
}

fn yaml(text: &str) -> Value {
    yaml::parse(text.as_bytes()).unwrap().value
}

fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(unit).collect()
}

/// A change here replaces every managed mirror pod at the next upgrade.
#[test]
fn the_hash_is_pinned_across_releases() {
    let hashed = concat!(
        r#"{"metadata":{"labels":{"app":"web"},"name":"web","namespace":"default"},"spec":{"containers":[{"#,
        r#""args":["--port=80","--verbose"],"image":"web:1","imagePullPolicy":"IfNotPresent","livenessProbe":{"#,
        r#""failureThreshold":3,"httpGet":{"path":"/","port":80,"scheme":"HTTP"},"periodSeconds":10,"#,
        r#""successThreshold":1,"timeoutSeconds":1},"name":"main","resources":{"#,
        r#""limits":{"cpu":"500000000n","memory":"67108864000000000n"},"#,
        r#""requests":{"cpu":"500000000n","memory":"67108864000000000n"}},"#,
        r#""terminationMessagePath":"/dev/termination-log","terminationMessagePolicy":"File"}],"#,
        r#""dnsPolicy":"ClusterFirst","enableServiceLinks":true,"restartPolicy":"Always","#,
        r#""schedulerName":"default-scheduler","securityContext":{},"terminationGracePeriodSeconds":30,"#,
        r#""tolerations":[{"effect":"NoExecute","operator":"Exists"}]}}"#,
    );
    assert_eq!(parse(WEB).hash, sha256_hex(hashed.as_bytes()));
    assert_eq!(parse(WEB).hash, "84bf6eea506bb59352ac8cd0d1969928851b408db363c2b32a3d85068eb3c690");
    let every_default = format!(
        "{WEB}    ports: [{{containerPort: 80}}]
    env:
    - {{name: A, valueFrom: {{fieldRef: {{fieldPath: spec.nodeName}}}}}}
    - {{name: B, valueFrom: {{resourceFieldRef: {{resource: limits.cpu}}}}}}
    securityContext: {{privileged: false, runAsUser: 0}}
  hostNetwork: true
  volumes:
  - {{name: a}}
  - {{name: b, hostPath: {{path: /b}}}}
  - {{name: c, downwardAPI: {{}}}}
  - {{name: d, projected: {{}}}}
  - {{name: e, image: {{reference: e}}}}
  - {{name: f, iscsi: {{lun: 0}}}}
  - {{name: g, rbd: {{}}}}
  - {{name: h, azureDisk: {{}}}}
"
    );
    assert_eq!(
        parse(&every_default).hash,
        "6bec5ac38a0dcadf462f99947435df6557cc64be605eb79312b83f17a6adc4a9"
    );
}

#[test]
fn every_way_of_saving_a_file_gives_the_same_hash() {
    let saved: [(&str, Vec<u8>); 14] = [
        ("comments", format!("# top\n---\n{}", WEB.replace('\n', " # why\n\n")).into()),
        ("CRLF", WEB.replace('\n', "\r\n").into()),
        ("CR", WEB.replace('\n', "\r").into()),
        ("no last line end", WEB.trim_end().into()),
        ("BOM", format!("\u{feff}{WEB}").into()),
        ("UTF-16LE", utf16(&WEB.replace('\n', "\r\n"), u16::to_le_bytes)),
        ("UTF-16BE", utf16(WEB, u16::to_be_bytes)),
        ("JSON", format!("\n  {WEB_JSON}\n").into()),
        ("JSON with a BOM", format!("\u{feff}{WEB_JSON}").into()),
        ("JSON in UTF-16", utf16(WEB_JSON, u16::to_le_bytes)),
        (
            "anchors",
            web_with("name: web\n  labels:\n    app: web", "name: &n web\n  labels: {<<: {app: *n}}").into(),
        ),
        (
            "defaults",
            format!("{WEB}    env: []\n  restartPolicy: Always\n  hostPID: false\n  priority:\n").into(),
        ),
        (
            "overwritten",
            format!("{}  nodeName: x\nstatus: {{}}\n", web_with("  name: web", "  name: web\n  uid: u"))
                .into(),
        ),
        ("Kind", web_with("kind:", "Kind:").into()),
    ];
    for (how, bytes) in saved {
        assert_eq!(Manifest::parse(&bytes).map(|manifest| manifest.hash), Ok(parse(WEB).hash), "{how}");
    }
}

#[test]
fn any_real_change_gives_another_hash() {
    let changes = [
        web_with("web:1", "web:2"),
        web_with("app: web", "app: web\n    empty: ''"),
        web_with("--port=80, --verbose", "--verbose, --port=80"),
        web_with("64Mi", "64M"),
        format!("{WEB}    securityContext: {{privileged: false}}\n"),
        format!("{WEB}    securityContext: {{runAsUser: 0}}\n"),
        format!("{WEB}  terminationGracePeriodSeconds: 0\n"),
        format!("{WEB}  affinity: {{}}\n"),
        WEB.into(),
    ];
    let hashes = std::collections::BTreeSet::from_iter(changes.iter().map(|text| parse(text).hash));
    assert_eq!(hashes.len(), changes.len());
}

#[test]
fn scalars_follow_yaml_1_1() {
    let read = yaml(
        "[yes, Off, 0440, 0x1F, 1_000, 1e3, 08, -0b11, 0.5, 2024-01-02, 1:30, '7', !!str 7, ~, 1.2.3, +]",
    );
    let expected = json!([
        true,
        false,
        288,
        31,
        1000,
        1000,
        8,
        -3,
        0.5,
        "2024-01-02",
        "1:30",
        "7",
        "7",
        null,
        "1.2.3",
        "+"
    ]);
    assert_eq!(read, expected);
    assert_eq!(yaml("y: a\n010: b\nc:"), json!({"true": "a", "8": "b", "c": null}));
}

/// The expectations are those of `sigs.k8s.io/yaml` v1.6.0, with which the kubelet reads YAML.
#[test]
fn where_yaml_parsers_disagree_the_kubelets_is_followed() {
    for (text, expected) in [
        ("a: \"x\"# why", json!("x")),
        ("a: [cat, -]", json!(["cat", "-"])),
        ("a: \"\\\\'it\\'s\"", json!("\\'it's")),
        ("a: [\n\tb,\n\tc,\n]", json!(["b", "c"])),
        ("a:\tb\t# why\n", json!("b")),
        ("a: b\n \t\n", json!("b")),
        ("a: |\n  b\n  \tc", json!("b\n\tc")),
        ("a: http://b/c?d", json!("http://b/c?d")),
    ] {
        assert_eq!(yaml(text)["a"], expected, "{text:?}");
    }
    for (text, cause) in [
        ("a: 1\n\t\nb: 2", "line 2: a tab"),
        ("a: 1\n\t# why\nb: 2", "line 2: a tab"),
        ("a:\n-\tb", "line 2: a tab"),
        ("a: [curl, http://b/c?d]", "needs quotes"),
        ("a: [--listen, :8080]", "needs quotes"),
        ("\u{feff}{\"a\": \"\\/b\"}", "only JSON"),
        ("a: \"\\ud83d\\ude00\"", "only JSON"),
        ("%YAML 1.2\n---\na: 1", "other than 1.1"),
    ] {
        assert!(error(text).contains(cause), "{text:?}: {}", error(text));
    }
}

#[test]
fn a_repeated_key_replaces_in_yaml_and_merges_in_json() {
    assert_eq!(yaml("a: {b: 1, c: 1}\na: {c: 2}"), json!({"a": {"c": 2}}));
    assert_eq!(json::parse(br#"{"a": {"b": 1, "c": 1}, "a": {"c": 2}}"#), Ok(json!({"a": {"b": 1, "c": 2}})));
    assert_eq!(yaml("a: 0\n<<: [{a: 1, b: 1}, {a: 2, c: 2}]\nb: 3"), json!({"a": 1, "b": 3, "c": 2}));
}

#[test]
fn what_has_no_effect_is_noted() {
    let manifest = parse(&format!("{WEB}    limits: {{cpu: 2}}\n  HostPID: true\n---\n: [broken"));
    assert_eq!(manifest.unknown_fields, ["spec.HostPID", "spec.containers[0].limits"]);
    assert!(manifest.extra_documents && !manifest.fixed_uid);
    assert_eq!(manifest.hash, parse(WEB).hash);
    assert!(!parse(&format!("---\n{WEB}---\n# nothing\n...\n")).extra_documents);
    assert!(parse(&web_with("  name: web", "  name: web\n  uid: u")).fixed_uid);
}

#[test]
fn the_no_execute_toleration_is_appended_or_replaced_in_place() {
    let tolerations =
        |given: &str| parse(&format!("{WEB}  tolerations: {given}\n")).pod["spec"]["tolerations"].take();
    let ours = json!({"operator": "Exists", "effect": "NoExecute"});
    assert_eq!(tolerations("[{operator: Exists}]"), json!([{"operator": "Exists"}, ours]));
    let timed = "[{operator: Exists, effect: NoExecute, tolerationSeconds: 9}, {key: a}]";
    assert_eq!(tolerations(timed), json!([ours, {"key": "a"}]));
}

#[test]
fn the_pull_policy_follows_the_tag() {
    for (image, policy) in [
        ("web", "Always"),
        ("host:5000/web", "Always"),
        ("web:latest@sha256:00", "Always"),
        ("web@sha256:00", "IfNotPresent"),
        ("host:5000/web:1", "IfNotPresent"),
    ] {
        assert_eq!(
            parse(&web_with("web:1", image)).pod["spec"]["containers"][0]["imagePullPolicy"],
            policy,
            "{image}"
        );
    }
}

#[test]
fn what_the_kubelet_refuses_is_refused_with_its_cause() {
    let more = |text: &str| format!("{WEB}{text}\n");
    for (text, cause) in [
        (String::new(), "is empty"),
        (format!("---\n---\n{WEB}"), "is empty"),
        (web_with("apiVersion: ", "apiVersion:\u{a0}"), "line 1 has a no-break space"),
        (format!("// JSON has no comments\n{WEB_JSON}"), "invalid YAML at line 2"),
        (more("  priority: '1'"), "spec.priority must be an integer, without quotes"),
        ("just words".into(), "not a mapping"),
        (web_with("apiVersion: v1\n", ""), "no apiVersion"),
        (web_with("v1", "apps/v1"), "apiVersion is not v1"),
        (web_with("Pod", "PodList"), "its kind is PodList"),
        (web_with("  name: web", "  generateName: web"), "metadata.name is required"),
        (web_with("name: web", "name: Web"), "metadata.name must be"),
        (web_with("app: web", "app: yes"), "metadata.labels.app must be a string (put it in quotes)"),
        (web_with("app: web", "app: a b"), "metadata.labels.app is not a valid label"),
        (web_with("64Mi", "64MB"), "limits.memory must be a quantity"),
        (web_with("    image: web:1\n", ""), "containers[0].image is required"),
        (web_with("  labels", "\tlabels"), "invalid YAML at line"),
        ("{apiVersion: v1, kind: Pod}".into(), "must be JSON"),
        (WEB_JSON.repeat(2), "trailing characters"),
        (WEB_JSON.replace("\"port\": 80", "\"port\": 80.0"), "port must be an integer or a string"),
        (more("    env: [{name: A, value: 1}]"), "env[0].value must be a string"),
        (more("    volumeMounts: [{name: a, mountPath: /a}]"), "volumeMounts[0].name names no volume"),
        (more("  - {name: main, image: a}"), "containers[1].name is used twice"),
        (more("  schedulingGates: [{name: a}]"), "schedulingGates may not be set"),
        (more("  serviceAccountName: a"), "refers to a service account"),
        (more("  imagePullSecrets: [{name: a}]"), "refers to a secret"),
        (more("    envFrom: [{configMapRef: {name: a}}]"), "envFrom[0].configMapRef refers to a config map"),
        (more("  volumes: [{name: a, persistentVolumeClaim: {claimName: a}}]"), "a persistent volume claim"),
        (more("  volumes: [{name: a, projected: {sources: [{secret: {}}]}}]"), "sources[0].secret refers"),
        (more("x: &a [*a]"), "inside its own anchor"),
    ] {
        assert!(error(&text).contains(cause), "{} lacks {cause}", error(&text));
    }
    assert!(error([b"# caf\xe9\n", WEB.as_bytes()].concat()).contains("line 1: bytes that are not UTF-8"));
    assert!(error(&utf16(WEB, u16::to_le_bytes)[2..]).contains("UTF-16 without a byte order mark"));
    assert_eq!(
        parse(&more("  nodeSelector: {secret: a}")).pod["spec"]["nodeSelector"],
        json!({"secret": "a"})
    );
}

#[test]
fn an_error_never_quotes_the_file() {
    for text in [
        "hunter2",
        "kind: hunter2",
        "kind: Secret\ndata: {hunter2: hunter2}",
        "kind: Pod\napiVersion: hunter2",
        "a: *hunter2",
        "a: !!int hunter2",
        "a: !hunter2! b",
        "%hunter2\na: [",
        "a: \"\\hunter2\"",
        "hunter2: a: b",
        "{\"hunter2\": hunter2}",
        &web_with("64Mi", "hunter2"),
    ] {
        assert!(!error(text).contains("hunter2"), "{}", error(text));
    }
}

#[test]
fn a_file_must_be_under_10_mib() {
    let mut bytes = WEB_JSON.as_bytes().to_vec();
    bytes.resize(10_485_759, b' ');
    assert_eq!(Manifest::parse(&bytes).unwrap().hash, parse(WEB).hash);
    bytes.push(b' ');
    assert_eq!(Manifest::parse(&bytes), Err(Error::TooLarge));
}

#[test]
fn deep_wide_and_expanding_files_are_stopped() {
    let chain = |item: &dyn Fn(usize) -> String, levels| {
        (0..levels).fold("a0: &a0 x\n".to_owned(), |text, n| {
            format!("{text}a{}: &a{} [{}]\n", n + 1, n + 1, item(n))
        })
    };
    for (text, expected) in [
        (format!("a: {}", "[".repeat(1 << 20)), Error::TooDeep),
        ("- ".repeat(1 << 19), Error::TooDeep),
        ("{\"a\":".repeat(1 << 18), Error::TooDeep),
        (chain(&|n| format!("*a{n}"), 200), Error::TooDeep),
        (chain(&|n| format!("*a{n}, ").repeat(9), 20), Error::AliasExpansion),
        (format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a, ".repeat(100)), Error::AliasExpansion),
        (format!("{{\"a\": [{}0]}}", "0,".repeat(200_000)), Error::TooManyValues),
        ("- 0\n".repeat(200_000), Error::TooManyValues),
    ] {
        assert_eq!(Manifest::parse(text.as_bytes()), Err(expected), "{}", &text[..40]);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_damaged_file_is_refused_or_normalises_to_a_fixed_point(
        edits in prop::collection::vec((0..WEB.len(), prop::sample::select(b" \n-:[]{}&*!|>'\"#0an\xff".to_vec())), 1..3),
    ) {
        let mut bytes = WEB.as_bytes().to_vec();
        edits.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        if let Ok(Manifest { mut pod, hash, .. }) = Manifest::parse(&bytes) {
            pod["apiVersion"] = "v1".into();
            pod["kind"] = "Pod".into();
            prop_assert_eq!(parse(&pod.to_string()).hash, hash);
        }
    }
}
