//! Fuzz targets for the parsers that kubebus has of its own. Each takes any bytes, and panics only on a fault.
//!
//! `tests/fuzz/run` drives them with libFuzzer. The test here drives them with seeded mutations.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used, reason = "a panic is how a target fails")]

use kubebus_kube::AllowList;
use kubebus_protocol::{
    codec,
    diff::Diff,
    feed::{Feed, Mark, Outline, Want},
    intent::Request,
    member::MemberEntry,
    names::{Name, escape, token, unescape},
    pool::{LeaseEntry, Pool},
    selector::Selector,
    weight,
};
use serde_json::{Value, json};

/// A parser, and valid inputs to start from.
pub struct Target {
    /// Its name.
    pub name: &'static str,
    /// Checks one input, and says whether the parser accepted it.
    pub check: fn(&[u8]) -> bool,
    /// Valid inputs.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

const POD_YAML: &str = "apiVersion: v1\nkind: Pod\nmetadata:\n  name: a\n  labels: &l {x: \"1\"}\n  annotations: {<<: *l}\n\
    spec:\n  hostNetwork: yes\n  priority: 0x10\n  containers:\n  - name: c\n    image: i:1\n    args:\n    - |\n      \
    text\n    ports: [{containerPort: 80}]\n    resources: {limits: {cpu: 0.5, memory: 1Gi, a.b/c: 1e3}}\n";
const POD_JSON: &str = r#"{"apiVersion":"v1","kind":"Pod","metadata":{"name":"a"},"spec":{"containers":
    [{"name":"c","image":"i\u00e9","livenessProbe":{"httpGet":{"port":80}}}],"volumes":[{"name":"v"}]}}"#;

/// Every target.
pub const TARGETS: [Target; 9] = [
    Target { name: "names", check: names, seeds: || texts(&["a-b", "system=3Anode", "=", "é.*"]) },
    Target {
        name: "selectors",
        check: selectors,
        seeds: || texts(&["a=b,!c,d.e/f in (g, h),i!=j,k notin (l),m"]),
    },
    Target {
        name: "flags",
        check: flags,
        seeds: || texts(&["Pod,*.apps,Lease.coordination.k8s.io", "v1.34.2-rc.1"]),
    },
    Target { name: "messages", check: messages, seeds: sample_messages },
    Target { name: "intents", check: intents, seeds: sample_intents },
    Target { name: "static-pods", check: static_pods, seeds: || texts(&[POD_YAML, POD_JSON]) },
    Target { name: "folders", check: folders, seeds: || texts(&[&format!("{POD_JSON}\n"), FOLDER_YAML]) },
    Target { name: "whitelists", check: whitelists, seeds: || texts(&[WHITELIST]) },
    Target { name: "times-and-versions", check: times_and_versions, seeds: || texts(&[TIMES_AND_VERSIONS]) },
];

const FOLDER_YAML: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\ndata: {k: v}\n---\napiVersion: v1\n\
    kind: List\nitems:\n- {apiVersion: apps/v1, kind: Deployment, metadata: {name: b, namespace: c}}\n";
const WHITELIST: &str = r#"{"workloads":[{"Group":"a.io","Version":"v1","Kind":"Set"}]}"#;
const TIMES_AND_VERSIONS: &str =
    "2026-01-02T03:04:05.678+09:30\n9999-12-31T23:59:59Z\nv1.34.0+a.1\n1.34.0+a.2\n1.3\nv2.0.0-rc.1";

fn texts(texts: &[&str]) -> Vec<Vec<u8>> {
    texts.iter().map(|text| text.as_bytes().into()).collect()
}

fn names(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    assert_eq!(unescape(&escape(&text)).as_deref(), Some(&*text));
    assert!(token(&text).bytes().all(|byte| byte.is_ascii_graphic() && !b".*>".contains(&byte)));
    unescape(&text).is_some()
}

fn selectors(bytes: &[u8]) -> bool {
    let Ok(selector) = String::from_utf8_lossy(bytes).parse::<Selector>() else { return false };
    assert_eq!(selector.to_string().parse::<Selector>().expect("a printed selector"), selector);
    true
}

fn flags(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let kinds = text.parse::<AllowList>().map(|list| list.check("apps", "Deployment"));
    let pool = Pool::new("pool").and_then(|pool| pool.with_version(&text)).map(|pool| pool.lease_name());
    [text.parse::<Name>().is_ok(), kinds.is_ok(), pool.is_ok()].contains(&true)
}

fn sample_messages() -> Vec<Vec<u8>> {
    let feed = Feed::new("apps/v1", "Deployment").namespace("a").labels("b=c").named("d");
    let object =
        json!({"kind": "Pod", "metadata": {"name": "a", "labels": {"b": "c"}}, "spec": [1, 2.5, null]});
    let encoded =
        [codec::encode(&Want::new(feed, true)), codec::encode(&Mark::default()), codec::encode(&object)];
    encoded.into_iter().chain([codec::encode(&MemberEntry::default())]).map(Result::unwrap).collect()
}

fn messages(bytes: &[u8]) -> bool {
    _ = (
        codec::decode::<Mark>(bytes),
        codec::decode::<MemberEntry>(bytes),
        codec::decode::<LeaseEntry>(bytes),
    );
    _ = Outline::of(bytes);
    if let Some(Want { feed, .. }) =
        codec::decode(bytes).ok().filter(|want: &Want| want.feed.validate().is_ok())
    {
        let id = feed.id();
        assert!(id.as_str().len() <= 160 && !id.as_str().contains(['.', '*', '>', ' ', '/']), "{id}");
    }
    let (weight, tree) = (weight::of(bytes), codec::decode::<Value>(bytes));
    assert!(weight.is_ok() || tree.is_err(), "a readable message cannot be weighed");
    tree.is_ok()
}

fn sample_intents() -> Vec<Vec<u8>> {
    let target = json!({"api_version": "v1", "kind": "Pod", "namespace": "a", "name": "b"});
    let object =
        json!({"metadata": {"name": "b"}, "deleteOptions": {}, "status": {"conditions": [{"type": "c"}]}});
    let intents = [
        json!({"verb": "patch", "subresource": "status", "body": object}),
        json!({"verb": "patch", "patch_type": "json", "body": [{"op": "remove", "path": "/a"}]}),
        json!({"verb": "create", "subresource": "eviction", "body": object}),
        json!({"verb": "apply", "body": object}),
        json!({"verb": "delete"}),
    ];
    let encode = |mut intent: Value| {
        (intent["target"], intent["uid"], intent["resource_version"]) =
            (target.clone(), "u".into(), "7".into());
        codec::encode(&json!({"intent": intent})).unwrap()
    };
    intents.map(encode).into()
}

fn intents(bytes: &[u8]) -> bool {
    let Ok(Request { intent, .. }) = codec::decode(bytes) else { return false };
    Diff::asked_by(&intent.body).fit(&intent.target);
    let Some(body) = kubebus_writer::body_of(&intent) else { return false };
    Diff::between(&intent.body, &body).fit(&intent.target);
    if intent.verb.needs_preconditions() && !intent.dry_run {
        let carries = |value: &str| body.to_string().contains(&json!(value).to_string());
        assert!(carries(&intent.uid) && carries(&intent.resource_version), "no preconditions in {body}");
    }
    true
}

fn static_pods(bytes: &[u8]) -> bool {
    let Some((mut pod, hash)) = kubebus_hash_checker::read_manifest(bytes) else { return false };
    (pod["apiVersion"], pod["kind"]) = ("v1".into(), "Pod".into());
    let again = kubebus_hash_checker::read_manifest(pod.to_string().as_bytes());
    assert_eq!(again.map(|(_, hash)| hash), Some(hash), "the hash of {pod} changes when it is read again");
    true
}

fn folders(bytes: &[u8]) -> bool {
    let Some(targets) = kubebus_leader_pool::read_targets(bytes, &Pool::new("pool").unwrap()) else {
        return false;
    };
    assert!(targets.iter().all(|target| target.validate().is_ok() && !target.name.is_empty()), "{targets:?}");
    true
}

fn whitelists(bytes: &[u8]) -> bool {
    kubebus_pps_reconciler::is_whitelist(&String::from_utf8_lossy(bytes))
}

fn times_and_versions(bytes: &[u8]) -> bool {
    let Ok(text) = std::str::from_utf8(bytes) else { return false };
    let counts = kubebus_cluster_aggregator::read_times_and_versions(text);
    assert_eq!(counts.iter().map(|(_, count)| *count as usize).sum::<usize>(), text.lines().count());
    true
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    fn mutate(rng: &mut Rng, bytes: &mut Vec<u8>) {
        let at = rng.usize(..=bytes.len());
        let end = (at + rng.usize(..8)).min(bytes.len());
        let piece = match rng.u8(..4) {
            0 => vec![rng.u8(..); end - at],
            1 => vec![rng.choice(*b" \n\t\"'\\{}[]():,=!&*#-+.09e").unwrap()],
            2 => bytes[at..end].repeat(rng.usize(2..200)),
            _ => Vec::new(),
        };
        bytes.splice(at..end, piece);
    }

    #[test]
    fn every_parser_accepts_its_seeds_and_survives_their_mutations() {
        for Target { name, check, seeds } in TARGETS {
            let (seeds, mut rng) = (seeds(), Rng::with_seed(1));
            assert!(seeds.iter().take(2).all(|seed| check(seed)), "{name} refuses a seed");
            for _ in 0..1500 {
                let mut input = rng.choice(&seeds).unwrap().clone();
                (0..rng.u8(1..4)).for_each(|_| mutate(&mut rng, &mut input));
                let outcome = std::panic::catch_unwind(|| check(&input));
                assert!(outcome.is_ok(), "{name} fails on b\"{}\"", input.escape_ascii());
            }
        }
    }
}
