//! `--apply` and `retire`.

use kubebus_runtime::{Code, Object, Writer, pools};
use kubebus_sandbox::{consistently, eventually_eq};

use super::*;

const TERM: &str = "/metadata/annotations/kubebus.io~1term";
const VERSION: &str = "/metadata/resourceVersion";
const RBAC: &str = "rbac.authorization.k8s.io/v1";

const WORKER_CONFIG: &str = "
apiVersion: v1
kind: ConfigMap
metadata:
  name: worker-config-${KUBEBUS_POOL_VERSION}
data:
  version: ${KUBEBUS_POOL_VERSION}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: system:bootstrappers:worker-config-${KUBEBUS_POOL_VERSION}
  namespace: default
rules:
  - apiGroups: ['']
    resources: [configmaps]
    verbs: [get, list, watch]
    resourceNames: ['worker-config-${KUBEBUS_POOL_VERSION}']
---
apiVersion: v1
kind: Namespace
metadata:
  name: shared-by-versions
";

fn applying(sb: &Sandbox, args: &[&str], dir: &Path) -> Launch {
    lead(sb, args).arg("--apply").arg(dir)
}

async fn has(sb: &Sandbox, name: &str, data: Value) {
    eventually_eq(&format!("the data of {name}"), data, async || config_map(sb, name, "/data").await).await;
}

pub async fn a_new_version_leads_at_once_and_the_old_one_is_retired_later(Rig { sb, .. }: &Rig) {
    let dir = folder(sb, "upgrade");
    std::fs::write(dir.join("config.yaml"), WORKER_CONFIG).unwrap();
    let candidate = |version| applying(sb, &["worker-config", "--version", version, NEVER], &dir).spawn();
    let role = async |version| {
        sb.api().get(RBAC, "Role", &format!("default/system:bootstrappers:worker-config-{version}")).await
    };
    let old = candidate("v1.29.4+k0s.0");
    let (old_term, old_id) = leads(&old, 0).await;
    let standby = candidate("v1.29.5+k0s.0");
    standby.logged("standing by").await;
    eventually("the 1.29 Role", async || role("1.29").await).await;
    let old_object = config_map(sb, "worker-config-1.29", "").await;

    let new = candidate("v1.30.2+k0s.0");
    let (_, new_id) = leads(&new, 0).await;
    has(sb, "worker-config-1.30", json!({"version": "1.30"})).await;
    let new_role = eventually("the 1.30 Role", async || role("1.30").await).await;
    assert_eq!(new_role["rules"][0]["resourceNames"], json!(["worker-config-1.30"]));
    assert_eq!(holder(sb, "kubebus-worker-config-1.30").await, new_id);
    assert_eq!(holder(sb, "kubebus-worker-config-1.29").await, old_id);
    assert_eq!(config_map(sb, "worker-config-1.29", "").await, old_object);
    assert!(!has_led(&standby));
    let listed = pools(&connect(sb, "operator").await).await.unwrap();
    let listed = listed.iter().find(|pool| pool.version == "1.29").unwrap();
    assert_eq!((&listed.leader, listed.term, listed.candidates.len()), (&old_id, Some(old_term), 2));

    assert!(old.terminate().await.success());
    let (term, id) = leads(&standby, 0).await;
    assert!(term > old_term);
    eventually_eq("the stamp", term.to_string(), async || config_map(sb, "worker-config-1.29", TERM).await)
        .await;
    let retire = || sb.kubebus(["retire", "worker-config", "--version=1.29"]).output();
    let refused = retire().await;
    assert!(refused.code == Some(1) && refused.stderr.contains(&id), "{refused:?}");

    standby.terminate().await;
    assert!(role("1.29").await.is_some(), "a version's objects outlive its candidates");
    let retired = retire().await.success();
    assert!(retired.contains("deleted ConfigMap default/worker-config-1.29"), "{retired}");
    assert_eq!((role("1.29").await, config_map(sb, "worker-config-1.29", "").await), (None, Value::Null));
    eventually_eq("no Lease", Value::Null, async || lease(sb, "kubebus-worker-config-1.29", "").await).await;
    assert_eq!(role("1.30").await, Some(new_role));
    eventually("1.30 to take over the shared Namespace", async || {
        let metadata = sb.api().field("v1", "Namespace", "shared-by-versions", "/metadata").await;
        metadata["labels"]["kubebus.io/pool-version"] == "1.30" && metadata["deletionTimestamp"].is_null()
    })
    .await;
}

pub async fn an_object_passes_in_place_to_a_newer_version_once_the_older_has_stopped(Rig { sb, .. }: &Rig) {
    let dir = folder(sb, "dns");
    write_config_map(&dir, "dns.json", "dns", json!({"by": "${KUBEBUS_POOL_VERSION}"}));
    let old = applying(sb, &["dns", "--version=1.34", NEVER], &dir).spawn();
    has(sb, "dns", json!({"by": "1.34"})).await;
    let uid = config_map(sb, "dns", "/metadata/uid").await;
    let refusing = applying(sb, &["dns", "--version=1.35", NEVER], &dir).spawn();
    refusing.logged("or give --take-over").await;
    refusing.terminate().await;

    let new = applying(sb, &["dns", "--version=1.35", "--take-over", NEVER], &dir).spawn();
    new.logged("once version 1.34 has no candidate").await;
    new.ready().await;
    assert_eq!(config_map(sb, "dns", "/data/by").await, "1.34");
    old.terminate().await;
    let retired = sb.kubebus(["retire", "dns", "--version=1.34"]).output().await.success();
    has(sb, "dns", json!({"by": "1.35"})).await;
    assert!(retired.contains("found nothing to delete by the Lease kubebus-dns-1.34"), "{retired}");
    assert_eq!(config_map(sb, "dns", "/metadata/uid").await, uid);
}

pub async fn a_new_leader_does_not_prune_while_its_folder_is_being_written(Rig { sb, .. }: &Rig) {
    let dir = folder(sb, "partial");
    write_config_map(&dir, "a.json", "partial-a", json!({"x": "1"}));
    write_config_map(&dir, "b.json", "partial-b", json!({"x": "1"}));
    let mut leader = applying(sb, &["partial", NEVER], &dir).spawn();
    has(sb, "partial-b", json!({"x": "1"})).await;
    let uid = config_map(sb, "partial-b", "/metadata/uid").await;
    leader.terminate().await;

    std::fs::remove_file(dir.join("b.json")).unwrap();
    leader.restart();
    leads(&leader, 0).await;
    consistently("nothing is pruned", A_WHILE, async || {
        config_map(sb, "partial-b", "/metadata/uid").await == uid
    })
    .await;
    write_config_map(&dir, "b.json", "partial-b", json!({"x": "2"}));
    has(sb, "partial-b", json!({"x": "2"})).await;
    assert_eq!(config_map(sb, "partial-b", "/metadata/uid").await, uid);
}

pub async fn edits_are_followed_drift_is_repaired_and_trouble_prunes_nothing(Rig { sb, .. }: &Rig) {
    let dir = folder(sb, "edits");
    let api = sb.api();
    write_config_map(&dir, "a.json", "edits-a", json!({"x": "1", "y": "1"}));
    write_config_map(&dir, "b.json", "edits-b", json!({"x": "1"}));
    // The API server rewrites this quantity as 500m.
    let quota = "{apiVersion: v1, kind: ResourceQuota, metadata: {name: edits}, spec: {hard: {cpu: '0.5'}}}";
    std::fs::write(dir.join("quota.yaml"), quota).unwrap();
    let mut leader = applying(sb, &["edits", NEVER], &dir).spawn();
    has(sb, "edits-a", json!({"x": "1", "y": "1"})).await;

    write_config_map(&dir, "a.json", "edits-a", json!({"x": "2"}));
    has(sb, "edits-a", json!({"x": "2"})).await;
    api.patch("v1", "ConfigMap", "default/edits-a", json!({"data": {"x": "drifted"}})).await;
    has(sb, "edits-a", json!({"x": "2"})).await;
    api.delete("v1", "ConfigMap", "default/edits-a").await;
    has(sb, "edits-a", json!({"x": "2"})).await;
    assert_eq!(leader.log().matches("of ResourceQuota").count(), 1, "a rewritten value is not drift");

    std::fs::write(dir.join("b.json"), "{ broken").unwrap();
    leader.logged("b.json: ").await;
    write_config_map(&dir, "a.json", "edits-a", json!({"x": "3"}));
    has(sb, "edits-a", json!({"x": "3"})).await;
    write_config_map(&dir, "b.json", "Refused_Name", json!({}));
    leader.logged("b.json: cannot apply ConfigMap default/Refused_Name").await;
    let away = dir.with_extension("away");
    std::fs::rename(&dir, &away).unwrap();
    leader.logged(&format!("cannot read the folder {}", dir.display())).await;
    std::fs::create_dir(&dir).unwrap();
    leader.logged("the folder is empty").await;
    consistently("nothing is pruned", A_WHILE, async || !config_map(sb, "edits-b", "").await.is_null()).await;
    assert!(!leader.is_ready().await && !leader.log().contains("delete of"));

    // A new term fences an object even if its manifest is refused.
    leader.terminate().await;
    write_config_map(&dir, "b.json", "edits-b", json!({"refused key": ""}));
    leader.restart();
    let (term, _) = leads(&leader, 0).await;
    for name in ["edits-a", "edits-b"] {
        eventually_eq("the stamp", term.to_string(), async || config_map(sb, name, TERM).await).await;
    }

    // The next leader finds the quota, though no file names its kind any more.
    leader.terminate().await;
    std::fs::remove_file(dir.join("b.json")).unwrap();
    std::fs::rename(away.join("a.json"), dir.join("a.json")).unwrap();
    leader.restart();
    has(sb, "edits-b", Value::Null).await;
    eventually("no quota", async || api.get("v1", "ResourceQuota", "default/edits").await.is_none()).await;
    assert_eq!(config_map(sb, "edits-a", "/data").await, json!({"x": "3"}));
    leader.ready().await;
    let log = leader.log();
    consistently("nothing is written at rest", A_WHILE, async || {
        leader.log().matches(" of ConfigMap").count() == log.matches(" of ConfigMap").count()
    })
    .await;
}

pub async fn a_leader_that_was_cut_off_makes_a_full_pass_in_its_next_term(Rig { sb, .. }: &Rig) {
    let dir = folder(sb, "cut");
    let proxy = sb.nats().proxy().await;
    write_config_map(&dir, "a.json", "cut-a", json!({"x": "1"}));
    write_config_map(&dir, "b.json", "cut-b", json!({"x": "1"}));
    let only = applying(sb, &["cut", SHORT], &dir).nats_url(proxy.nats_url()).spawn();
    has(sb, "cut-b", json!({"x": "1"})).await;
    let (first, _) = leads(&only, 0).await;
    proxy.cut();
    only.logged("standing again").await;
    proxy.heal();
    let (second, _) = leads(&only, 1).await;
    assert!(second > first);
    write_config_map(&dir, "a.json", "cut-a", json!({"x": "2"}));
    has(sb, "cut-a", json!({"x": "2"})).await;
    eventually("the unchanged object to be stamped", async || {
        config_map(sb, "cut-b", TERM).await.as_str().unwrap().parse::<u64>().unwrap() >= second
    })
    .await;
}

pub async fn a_paused_leader_cannot_overwrite_its_successor(Rig { sb, .. }: &Rig) {
    a_paused_leader_is_fenced(sb, "paused", async {}).await;
}

pub async fn a_paused_leader_cannot_overwrite_its_successor_after_a_wipe(Rig { sb, .. }: &mut Rig) {
    a_paused_leader_is_fenced(sb, "wiped", sb.nats().wipe()).await;
}

/// `meanwhile` happens while the old leader is paused, before its successor stands.
async fn a_paused_leader_is_fenced(sb: &Sandbox, pool: &str, meanwhile: impl Future) {
    let [old_dir, new_dir] = ["old", "new"].map(|name| {
        let dir = folder(sb, &format!("{pool}-{name}"));
        write_config_map(&dir, "a.json", pool, json!({"by": "both"}));
        dir
    });
    write_config_map(&new_dir, "b.json", &format!("{pool}-new"), json!({"by": "new"}));
    let old = applying(sb, &[pool, SHORT], &old_dir).spawn();
    has(sb, pool, json!({"by": "both"})).await;
    let (old_term, _) = leads(&old, 0).await;
    old.pause();
    // The write that it could have had on its way, and one that it will want to make.
    let read: Object<Value> = Object::from_json(&config_map(sb, pool, "").await).unwrap();
    let pending = read.patch(json!({"data": {"by": "old"}}));
    write_config_map(&old_dir, "a.json", pool, json!({"by": "old"}));
    meanwhile.await;

    let new = applying(sb, &[pool, NEVER], &new_dir).spawn();
    let (term, id) = leads(&new, 0).await;
    assert!(term > old_term);
    has(sb, &format!("{pool}-new"), json!({"by": "new"})).await;
    eventually_eq("the stamp", term.to_string(), async || config_map(sb, pool, TERM).await).await;
    let versions =
        async || (config_map(sb, pool, VERSION).await, config_map(sb, &format!("{pool}-new"), VERSION).await);
    let stamped = versions().await;

    let writer = Writer::new(connect(sb, &format!("pool-{pool}")).await, "test");
    assert_eq!(writer.send(pending).await.unwrap_err().code, Code::Conflict);
    old.resume();
    old.logged("standing again").await;
    old.logged(&format!("{id} holds the Lease")).await;
    consistently("the successor's objects are untouched", A_WHILE, async || versions().await == stamped)
        .await;
}
