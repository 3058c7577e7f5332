//! Simulated nodes, on which hash-checker stands in for the kubelet.

use std::time::Duration;

use kubebus_sandbox::{Defect, Sandbox, Service, consistently, eventually, eventually_eq, simulated_node};
use serde_json::{Value, json};

use super::{Directory, MIRROR, expect, kubelet_mirror, limit, manifest, pod_writes};
use crate::harness::{Group, Suite};

pub const NODES: usize = 12;
pub const FLEET: &str = "--node-selector=type=kwok";

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Rig::start, |rig| &rig.sb)
            .shared(one_edit_replaces_each_mirror_once)
            .shared(admission_defaults_cause_no_loop)
            .shared(only_its_own_mirrors_are_touched)
            .shared(a_broken_edit_ends_the_pod_at_the_next_scan)
            .shared(each_write_that_fails_is_reported)
            .exclusive(a_shadow_tries_once_to_replace_a_stale_mirror),
    );
}

/// The pipeline, and two replicas of hash-checker.
pub struct Rig {
    pub checkers: [Service; 2],
    _core: [Service; 2],
    pub sb: Sandbox,
}

impl Rig {
    pub async fn start() -> Self {
        let sb = crate::sandbox().audit_log().start().await;
        let core = sb.start_services(["watcher", "writer"]).await;
        let checkers = sb.start_services(["hash-checker", "hash-checker"]).await;
        Self { checkers, _core: core, sb }
    }
}

async fn node(sb: &Sandbox, name: &str) -> Value {
    let mut node = simulated_node(name);
    node["metadata"]["labels"]["type"] = "alone".into();
    sb.api().create(node).await
}

/// The verbs of the writes to one pod that succeeded.
fn done_to(sb: &Sandbox, pod: &str) -> Vec<String> {
    pod_writes(sb, |name| name == pod)
        .into_iter()
        .filter(|(_, code)| *code < 300)
        .map(|(verb, _)| verb)
        .collect()
}

async fn one_edit_replaces_each_mirror_once(Rig { sb, .. }: &Rig) {
    let api = sb.api();
    api.create_namespace("fleet").await;
    let nodes = api.create_nodes("fleet", NODES + 1).await;
    let web = manifest("fleet", "web");
    let dir = Directory::publish(sb, FLEET, &[("web.yaml", &web)]).await;
    let running = async |image: &str| {
        let pods = api.list("v1", "Pod", "fleet").await;
        pods.iter().filter(|pod| pod["spec"]["containers"][0]["image"] == image).count()
    };
    eventually_eq("a mirror on each node", NODES + 1, async || running("app:1").await).await;

    let pod = api.get("v1", "Pod", "fleet/web-fleet-0").await.unwrap();
    let hash = pod.pointer(MIRROR).unwrap();
    assert_eq!(
        (hash.as_str().unwrap().len(), &pod["metadata"]["annotations"]["kubernetes.io/config.hash"]),
        (64, hash)
    );
    let uid = api.field("v1", "Node", "fleet-0", "/metadata/uid").await;
    let owner =
        json!({"apiVersion": "v1", "kind": "Node", "name": "fleet-0", "uid": uid, "controller": true});
    assert_eq!(pod["metadata"]["ownerReferences"], json!([owner]));
    assert_eq!(pod["spec"]["tolerations"], json!([{"operator": "Exists", "effect": "NoExecute"}]));
    assert_eq!((&pod["spec"]["nodeName"], &pod["spec"]["volumes"]), (&json!("fleet-0"), &Value::Null));

    api.patch("v1", "Node", &nodes[NODES], json!({"metadata": {"labels": {"type": "other"}}})).await;
    eventually_eq("the mirror of a node that left the selector to go", NODES, async || {
        running("app:1").await
    })
    .await;

    // The extra document shows when the respelt file has arrived.
    dir.write("web.yaml", format!("# Saved again\n{web}---\nmore\n").replace('\n', "\r\n"));
    expect(sb, "fleet-0", 1, &[("extra-documents", "")]).await;
    dir.write("web.yaml", web.replace("app:1", "app:2"));
    eventually_eq("each mirror to be replaced", NODES, async || running("app:2").await).await;
    for node in &nodes[..NODES] {
        eventually_eq("one replacement", ["create", "delete", "create"], async || {
            done_to(sb, &format!("web-{node}"))
        })
        .await;
    }
}

async fn admission_defaults_cause_no_loop(Rig { sb, .. }: &Rig) {
    limit(sb, "limited").await;
    node(sb, "limited").await;
    let files = [("a", &*manifest("limited", "web")), ("b", &manifest("later", "late"))];
    let _dir = Directory::publish(sb, "--node=limited", &files).await;
    expect(sb, "limited", 1, &[("missing", "\"later\" not found")]).await;
    sb.api().create_namespace("later").await;
    expect(sb, "limited", 0, &[]).await;
    let cpu =
        sb.api().field("v1", "Pod", "limited/web-limited", "/spec/containers/0/resources/limits/cpu").await;
    assert_eq!(cpu, "20m");
    let once = async || pod_writes(sb, |name| name == "web-limited") == [("create".into(), 201)];
    consistently("one create and no further write", Duration::from_secs(2), once).await;
}

async fn only_its_own_mirrors_are_touched(Rig { sb, .. }: &Rig) {
    let api = sb.api();
    api.create_namespace("mixed").await;
    node(sb, "mixed").await;
    let mut ordinary = kubelet_mirror("mixed", "plain", "mixed");
    ordinary["metadata"]["annotations"].take();
    api.create_all(vec![
        ordinary,
        kubelet_mirror("mixed", "theirs", "mixed"),
        kubelet_mirror("mixed", "left", "mixed"),
    ])
    .await;
    let texts = ["plain", "theirs", "ours"].map(|name| manifest("mixed", name).replace("app:1", "app:2"));
    let dir =
        Directory::publish(sb, "--node=mixed", &[("a", &texts[0]), ("b", &texts[1]), ("c", &texts[2])]).await;
    let others = [("missing", "already exists"), ("different", "image"), ("orphaned", "")];
    expect(sb, "mixed", 1, &others).await;

    let ours = async || api.get("v1", "Pod", "mixed/ours-mixed").await.map(|pod| pod["metadata"].clone());
    let first = ours().await.unwrap();
    api.delete("v1", "Pod", "mixed/ours-mixed").await;
    let second =
        eventually("a new mirror", async || ours().await.filter(|new| new["uid"] != first["uid"])).await;
    assert_eq!(second["annotations"], first["annotations"]);
    dir.remove("c");
    eventually("the orphan to be deleted", async || ours().await.is_none()).await;
    expect(sb, "mixed", 1, &others).await;
    for pod in ["plain-mixed", "theirs-mixed", "left-mixed"] {
        assert_eq!(done_to(sb, pod), [""; 0], "{pod}");
    }
}

async fn a_broken_edit_ends_the_pod_at_the_next_scan(Rig { sb, .. }: &Rig) {
    node(sb, "broken").await;
    let dir = Directory::scanned(sb, "--node=broken", &[("a.yaml", &manifest("default", "web"))], "1s").await;
    expect(sb, "broken", 0, &[]).await;
    dir.write("a.yaml", manifest("default", "web") + "    env: [{name: A, value: 1}]\n");
    eventually_eq("the mirror to be deleted", ["create", "delete"], async || done_to(sb, "web-broken")).await;
    expect(sb, "broken", 1, &[("broken", "spec.containers[0].env[0].value must be a string")]).await;
}

async fn a_shadow_tries_once_to_replace_a_stale_mirror(Rig { sb, checkers, .. }: &mut Rig) {
    node(sb, "shadowed").await;
    let web = manifest("default", "web");
    let dir = Directory::publish(sb, "--node=shadowed", &[("web.yaml", &web)]).await;
    eventually("the mirror", async || sb.api().get("v1", "Pod", "default/web-shadowed").await).await;
    checkers.iter().for_each(|checker| checker.kill());
    dir.write("web.yaml", web.replace("app:1", "app:2"));

    let shadow = sb.kubebus(["hash-checker", "--shadow"]).start().await;
    shadow.logged("would delete Pod default/web-shadowed").await;
    consistently("one dry run", Duration::from_secs(3), async || {
        let log = sb.control_plane().audit_log();
        let deletes =
            log.iter().filter(|call| call["verb"] == "delete" && call["objectRef"]["name"] == "web-shadowed");
        deletes.count() <= 1
    })
    .await;
}

async fn each_write_that_fails_is_reported(Rig { sb, .. }: &Rig) {
    node(sb, "twice").await;
    let mut files = Vec::new();
    for namespace in ["first", "second"] {
        sb.api().create_namespace(namespace).await;
        files.push((namespace, manifest(namespace, "web")));
    }
    let files = Vec::from_iter(files.iter().map(|(name, text)| (*name, text.as_str())));
    let dir = Directory::publish(sb, "--node=twice", &files).await;
    expect(sb, "twice", 0, &[]).await;
    let mut webhooks = Vec::new();
    for (namespace, _) in &files {
        let webhook = sb.break_writes(namespace, "pods", Defect::Down).await;
        let delete = format!("/api/v1/namespaces/{namespace}/pods/web-twice?dryRun=All");
        eventually("the webhook", async || {
            sb.api().request(http::Method::DELETE, &delete, None).await.is_err()
        })
        .await;
        webhooks.push(webhook);
    }

    files.iter().for_each(|(name, _)| dir.remove(name));
    eventually("a finding for each deletion", async || {
        let (_, findings) = super::check(sb, "twice").await;
        let failed = findings.iter().filter(|found| super::is(found, "cannot-tell", "a write failed"));
        if failed.count() == 2 { Ok(()) } else { Err(findings) }
    })
    .await;
}
