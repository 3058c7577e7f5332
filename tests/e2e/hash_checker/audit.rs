//! Nodes with a kubelet, which the tests stand in for by creating mirror pods themselves.

use std::fs;

use kubebus_sandbox::{Sandbox, Service, eventually, eventually_eq};
use serde_json::{Value, json};

use super::{Directory, check, expect, is, kubelet_mirror, limit, manifest, pod_writes};
use crate::data;
use crate::harness::{Group, Suite};

pub fn register(suite: &mut Suite) {
    suite.group(
        Group::new(Rig::start, |rig| &rig.sb)
            .shared(a_backup_file_overrides_the_manifest)
            .shared(a_stuck_mirror_pod_is_found_and_its_absence_explained)
            .shared(a_check_straight_after_an_edit_has_the_new_verdict)
            .shared(a_fixed_uid_freezes_the_mirror)
            .shared(misindented_limits_are_dropped)
            .shared(admission_refuses_the_mirror)
            .shared(admission_defaults_are_no_difference)
            .shared(a_full_quota_is_no_verdict)
            .shared(bad_files_are_named_and_the_rest_goes_on)
            .shared(what_a_mount_hides_is_no_verdict)
            .exclusive(a_mirror_outlives_its_manifest)
            .exclusive(an_audit_changes_no_pod)
            .exclusive(without_a_dry_run_a_removed_field_is_still_found),
    );
    suite.group(
        Group::new(Rig::start, |rig| &rig.sb)
            .ignored_if(data::is_absent())
            .shared(what_a_real_kubelet_made_matches_until_it_is_edited),
    );
    suite.test(with_no_checker_or_no_directory_there_is_no_verdict);
}

struct Rig {
    checker: Service,
    _core: [Service; 2],
    sb: Sandbox,
}

impl Rig {
    async fn start() -> Self {
        let sb = crate::sandbox().audit_log().start().await;
        let core = sb.start_services(["watcher", "writer"]).await;
        let checker = sb.kubebus(["hash-checker", "--settle-time=1s"]).start().await;
        Self { checker, _core: core, sb }
    }
}

async fn with_no_checker_or_no_directory_there_is_no_verdict() {
    let sb = crate::sandbox().start().await;
    expect(&sb, "", 2, &[("cannot-tell", "no hash-checker is running")]).await;
    let _services = sb.start_services(["watcher", "writer", "hash-checker"]).await;
    expect(&sb, "", 2, &[("cannot-tell", "no directory is published")]).await;
}

/// A node that is not simulated, with the mirror pod of `manifest(namespace, "web")`.
async fn mirrored(sb: &Sandbox, namespace: &str, node: &str) {
    real_node(sb, node).await;
    sb.api().create(kubelet_mirror(namespace, "web", node)).await;
}

async fn real_node(sb: &Sandbox, name: &str) {
    sb.api().create(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}})).await;
}

async fn a_stuck_mirror_pod_is_found_and_its_absence_explained(Rig { sb, .. }: &Rig) {
    real_node(sb, "stuck").await;
    let mut mirror = kubelet_mirror("default", "once", "stuck");
    mirror["spec"]["restartPolicy"] = "Never".into();
    sb.api().create(mirror).await;
    let once = manifest("default", "once") + "  restartPolicy: Never\n";
    let _directory = Directory::publish(sb, "--node=stuck", &[("once.yaml", &once)]).await;
    expect(sb, "stuck", 0, &[]).await;
    sb.api().delete("v1", "Pod", "default/once-stuck").await;
    expect(sb, "stuck", 1, &[("stuck", "runs once")]).await;
    sb.api().delete_now("v1", "Pod", "default/once-stuck").await;
    expect(sb, "stuck", 1, &[("missing", "runs once")]).await;
}

async fn a_check_straight_after_an_edit_has_the_new_verdict(Rig { sb, .. }: &Rig) {
    mirrored(sb, "default", "edited").await;
    let good = manifest("default", "web");
    let directory = Directory::publish(sb, "--node=edited", &[("web.yaml", &good)]).await;
    expect(sb, "edited", 0, &[]).await;
    directory.write("web.yaml", good.replace("  name: web", "\u{a0}\u{a0}name: web"));
    let (_, findings) = check(sb, "edited").await;
    assert!(findings.iter().any(|found| is(found, "broken", "line 4 has a no-break space")), "{findings:?}");
    directory.write("web.yaml", good);
    assert_eq!(check(sb, "edited").await, (0, vec![]));
}

/// The publisher sees the directory as a container would: through a bind mount, and nothing around it.
async fn what_a_mount_hides_is_no_verdict(Rig { sb, .. }: &Rig) {
    mirrored(sb, "default", "mounted").await;
    let [host, container] = [(); 2].map(|()| tempfile::tempdir_in(sb.dir()).unwrap().keep());
    let (manifests, web) = (host.join("manifests"), manifest("default", "web"));
    fs::create_dir(&manifests).unwrap();
    fs::write(host.join("outside.yaml"), &web).unwrap();
    std::os::unix::fs::symlink("../outside.yaml", manifests.join("a.yaml")).unwrap();
    let script = r#"mount --bind "$1" "$2" && exec "$0" manifests publish --node=mounted --scan-interval=1s --dir "$2""#;
    let command = sb.command(
        "unshare",
        ["--map-root-user", "--mount", "sh", "-c", script, env!("CARGO_BIN_EXE_kubebus")],
    );
    let mut publisher = command.arg(&manifests).arg(&container).start().await;
    expect(sb, "mounted", 2, &[("cannot-tell", "a link to a file outside the mounted directory")]).await;
    fs::rename(host.join("outside.yaml"), manifests.join("a.yaml")).unwrap();
    expect(sb, "mounted", 0, &[]).await;

    fs::rename(&manifests, host.join("old")).and_then(|()| fs::create_dir(&manifests)).unwrap();
    fs::write(manifests.join("a.yaml"), &web)
        .and_then(|()| fs::write(manifests.join("b.yaml"), "words"))
        .unwrap();
    expect(sb, "mounted", 2, &[("cannot-tell", "was moved or deleted on the host")]).await;
    eventually("its liveness probe to fail", async || publisher.get("/healthz").await.is_err()).await;
    publisher.terminate().await;
    publisher.restart();
    expect(sb, "mounted", 1, &[("broken", "not a v1 Pod")]).await;
}

async fn a_backup_file_overrides_the_manifest(Rig { sb, .. }: &Rig) {
    mirrored(sb, "default", "backup").await;
    let web = manifest("default", "web");
    let dir = Directory::publish(sb, "--node=backup", &[("a.yaml", &web), ("a.yaml.bak", &web)]).await;
    expect(sb, "backup", 1, &[("duplicate", "a.yaml is shadowed by a.yaml.bak")]).await;
    dir.write("a.yaml", web.replace("tier: one", "tier: two"));
    expect(sb, "backup", 1, &[("duplicate", "the mirror pod matches a.yaml.bak")]).await;
    dir.remove("a.yaml.bak");
    expect(sb, "backup", 1, &[("different", "metadata.labels.tier"), ("stale", "metadata.labels.tier")])
        .await;
}

async fn a_fixed_uid_freezes_the_mirror(Rig { sb, .. }: &Rig) {
    mirrored(sb, "default", "fixed").await;
    let edited = manifest("default", "web")
        .replace("  labels:", "  uid: my-fixed-uid\n  labels:")
        .replace("app:1", "app:2");
    let _dir = Directory::publish(sb, "--node=fixed", &[("a.yaml", &edited)]).await;
    let cause = "spec.containers[0].image (changed); the cause may be the fixed metadata.uid";
    let findings = expect(sb, "fixed", 1, &[("different", cause), ("fixed-uid", "metadata.uid")]).await;
    let detail = format!("differs at {cause}");
    let expected = json!({"node": "fixed", "file": "a.yaml", "pod": "default/web-fixed", "finding": "different", "detail": detail});
    assert_eq!(findings[0], expected);
    let table = sb.kubebus(["manifests", "check", "--node=fixed"]).output().await.stdout;
    assert!(table.starts_with("NODE   FILE    POD                FINDING    DETAIL\n"), "{table}");
    assert!(table.contains(&format!("fixed  a.yaml  default/web-fixed  different  {detail}\n")), "{table}");
}

async fn misindented_limits_are_dropped(Rig { sb, .. }: &Rig) {
    mirrored(sb, "default", "indent").await;
    let text = manifest("default", "web") + "    resources:\n    limits: {cpu: 2}\n";
    let _dir = Directory::publish(sb, "--node=indent", &[("a.yaml", &text)]).await;
    expect(sb, "indent", 1, &[("unknown-field", "spec.containers[0].limits")]).await;
}

async fn admission_refuses_the_mirror(Rig { sb, .. }: &Rig) {
    let metadata = json!({"name": "strict", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}});
    sb.api().create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})).await;
    let mut ordinary = kubelet_mirror("default", "taken", "refused");
    ordinary["metadata"]["annotations"].take();
    sb.api().create_namespace("default").await;
    sb.api().create(ordinary).await;
    real_node(sb, "refused").await;
    let texts = [("strict", "web"), ("nowhere", "web"), ("default", "taken"), ("default", "late")];
    let texts = texts.map(|(namespace, name)| manifest(namespace, name));
    let files = [("a", &*texts[0]), ("b", &texts[1]), ("c", &texts[2]), ("d", &texts[3])];
    let _dir = Directory::publish(sb, "--node=refused", &files).await;
    let reasons = ["violates PodSecurity", "\"nowhere\" not found", "already exists", "would accept it"];
    expect(sb, "refused", 1, &reasons.map(|reason| ("missing", reason))).await;
}

/// One mirror is older than the LimitRange, and the other got its defaults.
async fn admission_defaults_are_no_difference(Rig { sb, .. }: &Rig) {
    sb.api().create_namespace("defaults").await;
    mirrored(sb, "defaults", "defaults").await;
    limit(sb, "defaults").await;
    eventually("the LimitRange to apply", async || {
        sb.api().delete_now("v1", "Pod", "defaults/new-defaults").await;
        let mirror = sb.api().create(kubelet_mirror("defaults", "new", "defaults")).await;
        mirror["spec"]["containers"][0]["resources"]["limits"]["cpu"] == "20m"
    })
    .await;
    let files = [("a", &*manifest("defaults", "web")), ("b", &manifest("defaults", "new"))];
    let _dir = Directory::publish(sb, "--node=defaults", &files).await;
    expect(sb, "defaults", 0, &[]).await;
    let label = json!({"metadata": {"labels": {"team": "a"}}});
    sb.api().patch("v1", "Pod", "defaults/web-defaults", label).await;
    expect(sb, "defaults", 0, &[("note", "metadata.labels.team")]).await;
}

async fn a_full_quota_is_no_verdict(Rig { sb, .. }: &Rig) {
    sb.api().create_namespace("full").await;
    mirrored(sb, "full", "quota").await;
    let metadata = json!({"namespace": "full", "name": "pods"});
    let one = json!({"pods": "1"});
    sb.api()
        .create(
            json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": one}}),
        )
        .await;
    sb.api()
        .patch_status("v1", "ResourceQuota", "full/pods", json!({"status": {"hard": one, "used": one}}))
        .await;
    let _dir = Directory::publish(sb, "--node=quota", &[("a.yaml", &manifest("full", "web"))]).await;
    expect(sb, "quota", 2, &[("cannot-tell", "exceeded quota")]).await;
    sb.api().delete("v1", "ResourceQuota", "full/pods").await;
    expect(sb, "quota", 0, &[]).await;
}

async fn bad_files_are_named_and_the_rest_goes_on(Rig { sb, .. }: &Rig) {
    mirrored(sb, "default", "bad").await;
    let bomb = (0..30).fold("a0: &a0 x\n".to_owned(), |text, n| {
        format!("{text}a{0}: &a{0} [*a{n}, *a{n}, *a{n}]\n", n + 1)
    });
    let dir = Directory::publish(sb, "--node=bad", &[("bomb", &bomb), ("deep", &"[".repeat(1 << 20))]).await;
    let windows = format!("\u{feff}{}---\nkind: Other\n", manifest("default", "web")).replace('\n', "\r\n");
    dir.write("web.txt", Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes)));
    dir.write("secret.yaml", "apiVersion: v1\nkind: Secret\nstringData: {password: hunter2}\n");
    fs::File::create(dir.path.join("huge")).unwrap().set_len(1 << 32).unwrap();
    let expected = [
        ("broken", "aliases expand"),
        ("broken", "nested more than"),
        ("broken", "under 10 MiB"),
        ("broken", "its kind is Secret"),
        ("extra-documents", "first document"),
    ];
    let findings = expect(sb, "bad", 1, &expected).await;
    let files = Vec::from_iter(findings.iter().map(|found| &found["file"]));
    assert_eq!(files, ["bomb", "deep", "huge", "secret.yaml", "web.txt"]);
    assert!(dir.publisher.peak_rss() < 300 << 20, "{}", dir.publisher.peak_rss());
}

async fn what_a_real_kubelet_made_matches_until_it_is_edited(Rig { sb, .. }: &Rig) {
    let folder = data::path("mirror-pairs");
    real_node(sb, "n1").await;
    sb.api().create_namespace("team").await;
    limit(sb, "limited").await;
    let mut manifests = Vec::new();
    for name in fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap())
    {
        let text = fs::read_to_string(folder.join(&name)).unwrap();
        if name.ends_with(".mirror.json") {
            let mut mirror: Value = serde_json::from_str(&text).unwrap();
            mirror["metadata"]["resourceVersion"].take();
            sb.api().create(mirror).await;
        } else if name != "README.md" {
            manifests.push((name, text));
        }
    }
    let files = Vec::from_iter(manifests.iter().map(|(name, text)| (name.as_str(), text.as_str())));
    let dir = Directory::publish(sb, "--node=n1", &files).await;
    let about_files = [("fixed-uid", ""), ("unknown-field", "spec.HostPID"), ("extra-documents", "")];
    expect(sb, "n1", 1, &about_files).await;

    let (yaml, json) = ("hostNetwork: true", "\"hostNetwork\": true,");
    let more_yaml = format!("{yaml}\n  hostIPC: true");
    let more_json = format!("{json} \"hostIPC\": true,");
    for (edits, path) in [
        (&[("pause:1", "pause:2")][..], "spec.containers[0].image (changed)"),
        (&[(yaml, &more_yaml), (json, &more_json)], "spec.hostIPC (only in the manifest)"),
        (&[(yaml, ""), (json, "")], "spec.hostNetwork (only in the mirror)"),
    ] {
        for (name, text) in &files {
            let text = text.replace("hostNetwork: yes", yaml);
            dir.write(name, edits.iter().fold(text, |text, (old, new)| text.replace(old, new)));
        }
        eventually(&format!("every pair to differ at {path}"), async || {
            let (_, findings) = check(sb, "n1").await;
            let found = |name: &str| {
                findings.iter().any(|found| found["file"] == name && is(found, "different", path))
            };
            if files.iter().all(|(name, _)| found(name)) { Ok(()) } else { Err(json!(findings).to_string()) }
        })
        .await;
    }
    files.iter().for_each(|(name, text)| dir.write(name, text));
    expect(sb, "n1", 1, &about_files).await;
    assert_eq!(pod_writes(sb, |_| true), []);
}

async fn a_mirror_outlives_its_manifest(Rig { sb, checker, .. }: &mut Rig) {
    mirrored(sb, "default", "orphan").await;
    expect(sb, "orphan", 2, &[("cannot-tell", "no directory is published")]).await;
    let dir = Directory::publish(sb, "--node=orphan", &[("a.yaml", &manifest("default", "web"))]).await;
    expect(sb, "orphan", 0, &[]).await;
    dir.write("a.yaml", manifest("default", "web") + "# a comment\n");
    dir.write("notes.txt", "words");
    expect(sb, "orphan", 1, &[("broken", "not a v1 Pod")]).await;
    let log = sb.control_plane().audit_log();
    let dry_runs = log.iter().filter(|entry| entry["objectRef"]["name"] == "web-orphan-kubebus-dry-run");
    assert_eq!(dry_runs.count(), 1, "the dry run is cached");

    dir.remove("a.yaml");
    dir.remove("notes.txt");
    expect(sb, "orphan", 1, &[("orphaned", "")]).await;
    eventually_eq("an Event about the orphan", vec![json!("web-orphan")], async || {
        let events = sb.api().list("v1", "Event", "default").await;
        let orphans = events.iter().filter(|event| event["reason"] == "MirrorPodOrphaned");
        Vec::from_iter(orphans.map(|event| event["involvedObject"]["name"].clone()))
    })
    .await;
    let orphans = async || checker.metrics().await.sum("kubebus_mirror_findings", &[("finding", "orphaned")]);
    eventually_eq("the metric", 1.0, orphans).await;
    sb.api().delete_now("v1", "Pod", "default/web-orphan").await;
    eventually_eq("the metric to clear", 0.0, orphans).await;
    let output = sb.kubebus(["manifests", "check", "--node=orphan"]).output().await;
    assert_eq!(output.success().trim(), "No findings on 1 node.");
}

/// It looks at all that has happened on the rig.
async fn an_audit_changes_no_pod(Rig { sb, .. }: &mut Rig) {
    mirrored(sb, "default", "untouched").await;
    let edited = manifest("default", "web").replace("app:1", "app:2");
    let files = [("a", &*edited), ("b", &manifest("default", "absent"))];
    let _dir = Directory::publish(sb, "--node=untouched", &files).await;
    expect(sb, "untouched", 1, &[("different", "image"), ("missing", "would accept it")]).await;
    assert_eq!(pod_writes(sb, |_| true), []);
}

async fn without_a_dry_run_a_removed_field_is_still_found(Rig { sb, checker, .. }: &mut Rig) {
    // With its dry runs allowed, the first checker shows that they would be counted.
    mirrored(sb, "default", "counted").await;
    let _counted = Directory::publish(sb, "--node=counted", &[("a.yaml", &manifest("default", "web"))]).await;
    expect(sb, "counted", 0, &[]).await;
    assert!(checker.terminate().await.success());

    let dry_runs = || {
        let log = sb.control_plane().audit_log();
        log.iter().filter(|entry| entry["requestURI"].as_str().unwrap().contains("dryRun")).count()
    };
    let _checker = sb.kubebus(["hash-checker", "--no-dry-run"]).start().await;
    let before = dry_runs();
    mirrored(sb, "default", "fallback").await;
    let web = manifest("default", "web");
    let removed = web.replace("  hostNetwork: true\n", "");
    let dir = Directory::publish(sb, "--node=fallback", &[("a.yaml", &removed)]).await;
    expect(sb, "fallback", 1, &[("unexplained", "spec.hostNetwork")]).await;
    dir.write("a.yaml", &web);
    expect(sb, "fallback", 0, &[]).await;
    dir.write("a.yaml", &removed);
    expect(sb, "fallback", 1, &[("stale", "spec.hostNetwork")]).await;
    assert!(before > 0);
    assert_eq!(dry_runs(), before);
    assert_eq!(pod_writes(sb, |_| true), []);
}
