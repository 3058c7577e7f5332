use jiff::Timestamp;
use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::{
    annotation,
    manifest::{Manifest, text_of},
    mirror::Pod,
    published::{File, Problem},
    samples::{WEB, parse, seeded, web_with},
};

const KEY: &str = "default/web-n1";

/// A node with its mirror pods, on which decisions are carried out.
struct World {
    simulated: bool,
    settings: Settings,
    covering: Vec<(Scope, Arc<State>)>,
    excluding: Vec<Scope>,
    pods: BTreeMap<String, Value>,
    /// The answer to every create and dry run, if they fail.
    refusal: Option<&'static str>,
    memory: Memory,
    now: Instant,
    done: Vec<String>,
}

fn own() -> Scope {
    Scope::Node("n1".into())
}

fn shared() -> Scope {
    Scope::Selector("pool=a".into())
}

fn file(name: &str, text: &str) -> Arc<File> {
    let parsed = Manifest::parse(text.as_bytes());
    let problem = parsed.as_ref().err().map(|error| Problem::Broken(error.to_string()));
    Arc::new(File::new(name.into(), Timestamp::UNIX_EPOCH, parsed.ok(), problem))
}

fn current(files: &[(&str, &str)]) -> Arc<State> {
    Arc::new(State::Current(files.iter().map(|(name, text)| file(name, text)).collect()))
}

impl World {
    fn new(simulated: bool) -> Self {
        Self {
            simulated,
            settings: Settings { dry_run: true, settle: Duration::from_secs(120) },
            covering: vec![(own(), current(&[("a.yaml", WEB)]))],
            excluding: Vec::new(),
            pods: BTreeMap::new(),
            refusal: None,
            memory: Memory::default(),
            now: Instant::now(),
            done: Vec::new(),
        }
    }

    fn publish(&mut self, files: &[(&str, &str)]) -> &mut Self {
        self.covering = vec![(own(), current(files))];
        self
    }

    fn kubelet_mirrors(&mut self, text: &str) -> &mut Self {
        let mut pod = mirror::build(&parse(text), Timestamp::UNIX_EPOCH, "n1", Some("u"));
        pod["metadata"]["annotations"][annotation::MIRROR] = parse(text).hash[..32].into();
        pod["metadata"]["uid"] = parse(text).hash.into();
        self.pods.insert(KEY.into(), pod);
        self
    }

    fn wait(&mut self, seconds: u64) -> &mut Self {
        self.now += Duration::from_secs(seconds);
        self
    }

    fn decide(&mut self) -> Decision {
        let cached =
            Vec::from_iter(self.pods.values().map(|pod| serde_json::from_value::<Pod>(pod.clone()).unwrap()));
        let mirrors = self.pods.iter().zip(&cached).map(|((key, pod), cached)| {
            (
                key.clone(),
                CachedMirror { uid: text_of(&pod["metadata"]["uid"]), mirror: cached.0.as_ref().unwrap() },
            )
        });
        let view = View {
            node: "n1",
            node_uid: Some("u"),
            simulated: self.simulated,
            time: Timestamp::constant(100, 0),
            covering: self.covering.clone(),
            excluding: self.excluding.clone(),
            mirrors: mirrors.collect(),
        };
        decide(&view, self.settings, &mut self.memory, self.now)
    }

    /// Carries out decisions until one has no actions.
    fn settle(&mut self) -> Decision {
        for _ in 0..5 {
            let decision = self.decide();
            if decision.actions.is_empty() {
                return decision;
            }
            decision.actions.into_iter().for_each(|action| self.carry_out(action));
        }
        panic!("no rest after {:?}", self.done);
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Call { call, mut pod, .. } => {
                pod["spec"]["priority"] = 0.into();
                self.done.push(if call.purpose == Purpose::Create { "create" } else { "dry run" }.into());
                if call.purpose == Purpose::Create && self.refusal.is_none() {
                    self.pods.insert(call.pod.clone(), pod.clone());
                }
                let admitted = Arc::new(Admitted { pod, warnings: Vec::new() });
                self.memory.record(call, self.refusal.map_or(Ok(admitted), |why| Err(why.into())), self.now);
            }
            Action::Delete { pod, .. } => {
                self.done.push("delete".into());
                self.pods.remove(&pod).unwrap();
            }
            Action::Rescope { pod, scope } => {
                self.done.push("rescope".into());
                self.pods.get_mut(&pod).unwrap()["metadata"]["annotations"][annotation::SCOPE] = scope.into();
            }
        }
    }

    fn kinds(&mut self) -> Vec<Kind> {
        self.settle().findings.iter().map(|found| found.finding).collect()
    }

    fn detail(&mut self, kind: Kind) -> String {
        let findings = self.settle().findings;
        findings
            .iter()
            .find(|found| found.finding == kind)
            .unwrap_or_else(|| panic!("{findings:?}"))
            .detail
            .clone()
    }

    /// What it takes to come to rest, with what was done since the last call.
    fn work(&mut self) -> Vec<String> {
        self.settle();
        std::mem::take(&mut self.done)
    }
}

#[test]
fn a_managed_mirror_is_made_as_a_kubelet_would() {
    let mut world = World::new(true);
    assert_eq!(world.work(), ["create"]);
    let hash = parse(WEB).hash;
    let expected = json!({
        "name": "web-n1",
        "namespace": "default",
        "labels": {"app": "web"},
        "annotations": {
            "kubernetes.io/config.hash": hash,
            "kubernetes.io/config.mirror": hash,
            "kubernetes.io/config.seen": "1970-01-01T00:00:00.000000000Z",
            "kubernetes.io/config.source": "file",
            "kubebus.io/manifest-scope": "node:n1",
        },
        "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": "n1", "uid": "u", "controller": true}],
    });
    assert_eq!(world.pods[KEY]["metadata"], expected);
    assert_eq!(world.pods[KEY]["spec"]["nodeName"], "n1");
    assert_eq!(world.kinds(), []);
}

#[test]
fn only_a_new_hash_replaces_a_managed_mirror() {
    let mut world = World::new(true);
    world.work();
    world.pods.get_mut(KEY).unwrap()["spec"]["containers"][0]["image"] = "changed-through-the-api".into();
    world.memory = Memory::default();
    assert_eq!(world.publish(&[("renamed", &format!("# comment\n{WEB}"))]).work(), [""; 0]);
    assert_eq!(world.publish(&[("a.yaml", &web_with("web:1", "web:2"))]).work(), ["delete", "create"]);
    assert_eq!(world.publish(&[("a.yaml", "broken")]).work(), ["delete"]);
    assert_eq!(world.kinds(), [Kind::Broken]);
}

#[test]
fn a_mirror_being_deleted_is_finished_off_once() {
    let mut world = World::new(true);
    world.work();
    world.pods.get_mut(KEY).unwrap()["metadata"]["deletionGracePeriodSeconds"] = 30.into();
    assert_eq!(world.work(), ["delete", "create"]);
    world.pods.get_mut(KEY).unwrap()["metadata"]["deletionGracePeriodSeconds"] = 0.into();
    assert_eq!(world.work(), ["delete", "create"], "a deletion that was cut off");
    let metadata = &mut world.pods.get_mut(KEY).unwrap()["metadata"];
    metadata["deletionGracePeriodSeconds"] = 0.into();
    metadata["finalizers"] = json!(["a/b"]);
    assert_eq!(world.work(), [""; 0]);
    assert!(world.detail(Kind::Stale).contains("finalizer"));
}

#[test]
fn a_refused_create_is_retried_less_and_less_often() {
    let mut world = World::new(true);
    world.refusal = Some("exceeded quota");
    assert!(world.detail(Kind::Missing).contains("exceeded quota"));
    let attempts: usize = (0..300).map(|_| world.wait(1).work().len()).sum();
    assert_eq!(attempts, 9);
    world.refusal = None;
    assert_eq!(world.wait(60).kinds(), []);
}

#[test]
fn nothing_is_deleted_on_a_doubt() {
    let unreadable =
        File::new("a.yaml".into(), Timestamp::UNIX_EPOCH, None, Some(Problem::Unreadable("denied".into())));
    let oversized = File::new(
        "a.yaml".into(),
        Timestamp::UNIX_EPOCH,
        None,
        Some(Problem::Oversized("default/web".into())),
    );
    let only = |state| vec![(own(), Arc::new(state))];
    for (covering, expected) in [
        (Vec::new(), Kind::CannotTell),
        (only(State::Awaited), Kind::CannotTell),
        (only(State::Unknown("silent".into())), Kind::CannotTell),
        (only(State::Current(vec![Arc::new(unreadable)])), Kind::CannotTell),
        (only(State::Current(vec![Arc::new(oversized)])), Kind::Broken),
        (vec![(shared(), current(&[]))], Kind::CannotTell),
        (vec![(shared(), current(&[("b.yaml", &web_with("web:1", "web:2"))]))], Kind::CannotTell),
    ] {
        let mut world = World::new(true);
        world.work();
        world.covering = covering;
        assert_eq!((world.work().len(), world.kinds()), (0, vec![expected]), "{:?}", world.covering);
    }
}

#[test]
fn a_mirror_follows_its_manifest_from_scope_to_scope() {
    let mut world = World::new(true);
    world.work();
    world.covering = vec![(shared(), current(&[("a.yaml", WEB)]))];
    assert_eq!(world.work(), ["rescope"]);
    world.covering = Vec::new();
    world.excluding = vec![shared()];
    assert_eq!(world.work(), ["delete"]);
}

#[test]
fn a_manifest_that_claims_to_be_a_mirror_gets_none() {
    for simulated in [true, false] {
        for (field, cause) in [
            ("annotations: {kubernetes.io/config.mirror: x}", "config.mirror"),
            ("resourceVersion: '7'", "resourceVersion"),
        ] {
            let mut world = World::new(simulated);
            world.publish(&[("a.yaml", &web_with("  labels:", &format!("  {field}\n  labels:")))]);
            assert!(world.detail(Kind::Missing).contains(cause));
            assert_eq!(world.work(), [""; 0]);
        }
    }
}

#[test]
fn a_dry_run_is_made_once_for_a_manifest_and_a_mirror() {
    let mut world = World::new(false);
    assert!(world.kubelet_mirrors(WEB).decide().provisional);
    assert_eq!(world.work(), ["dry run"]);
    assert_eq!(world.wait(86_400).work(), [""; 0]);
    let decision = world.settle();
    assert!(decision.findings.is_empty() && !decision.provisional && decision.again_at.is_none());
}

#[test]
fn a_refused_dry_run_explains_a_missing_mirror_and_is_no_verdict_on_a_present_one() {
    let mut world = World::new(false);
    world.refusal = Some("exceeded quota");
    assert!(world.detail(Kind::Missing).contains("exceeded quota"));
    assert_eq!(world.kubelet_mirrors(&web_with("web:1", "web:2")).kinds(), [Kind::CannotTell]);
}

#[test]
fn history_shows_that_an_unexplained_field_was_removed() {
    let without_probe = web_with("    livenessProbe:\n      httpGet: {port: 80}\n", "");
    let mut world = World::new(false);
    world.settings.dry_run = false;
    assert_eq!(world.kubelet_mirrors(WEB).kinds(), []);
    assert_eq!(world.publish(&[("a.yaml", &without_probe)]).kinds(), [Kind::Stale]);
    assert!(world.detail(Kind::Stale).contains("spec.containers[0].livenessProbe"));
    world.memory = Memory::default();
    assert_eq!(world.kinds(), [Kind::Unexplained]);
    assert_eq!(world.kubelet_mirrors(&without_probe).kinds(), []);
    assert_eq!(world.work(), [""; 0]);
}

#[test]
fn a_kubelet_that_is_quicker_than_the_publisher_leaves_nothing_stale() {
    for edit in [web_with("web:1", "web:2"), web_with("app: web", "app: web\n    new: a")] {
        let mut world = World::new(false);
        world.kubelet_mirrors(WEB).settle();
        assert_eq!(world.kubelet_mirrors(&edit).kinds().len(), 1);
        assert_eq!(world.publish(&[("a.yaml", &edit)]).kinds(), []);
    }
}

#[test]
fn a_duplicate_says_which_file_the_mirror_matches_whatever_their_order() {
    let edit = web_with("    app: web\n", "");
    for (mirrored, matches) in [(WEB, "matches a.yaml.bak"), (&edit, "matches a.yaml")] {
        let mut world = World::new(false);
        world.kubelet_mirrors(mirrored).publish(&[("a.yaml", &edit), ("a.yaml.bak", WEB)]);
        assert_eq!(world.kinds(), [Kind::Duplicate]);
        let detail = world.detail(Kind::Duplicate);
        assert!(
            detail.starts_with("a.yaml is shadowed by a.yaml.bak") && detail.ends_with(matches),
            "{detail}"
        );
    }
}

#[test]
fn only_a_mirror_from_a_file_can_be_orphaned() {
    let mut world = World::new(false);
    assert_eq!(world.kubelet_mirrors(WEB).publish(&[]).kinds(), [Kind::Orphaned]);
    world.pods.get_mut(KEY).unwrap()["metadata"]["annotations"][annotation::SOURCE] = "http".into();
    assert_eq!(world.kinds(), []);
}

#[test]
fn a_field_that_a_newer_cluster_knows_is_not_unknown() {
    let mut world = World::new(false);
    world.kubelet_mirrors(WEB).publish(&[("a.yaml", &format!("{WEB}  futureField: 1\n"))]);
    assert_eq!(world.kinds(), [Kind::UnknownField]);
    world.pods.get_mut(KEY).unwrap()["spec"]["futureField"] = 1.into();
    assert_eq!(world.kinds(), []);
}

#[test]
fn a_finding_is_an_alarm_after_the_settle_time_and_the_grace_period() {
    let mut world = World::new(false);
    let start = world.now;
    assert_eq!(
        world.kubelet_mirrors(WEB).publish(&[]).settle().again_at,
        Some(start + Duration::from_secs(150))
    );
    assert_eq!(world.wait(149).settle().alarms, []);
    let due = world.wait(1).settle();
    assert_eq!((due.alarms.len(), &due.events), (1, &due.alarms));
    world.memory.announced(&due.events[0]);
    assert_eq!((world.settle().alarms.len(), world.settle().events.len()), (1, 0));
    world.publish(&[("a.yaml", WEB)]).settle();
    assert_eq!(world.publish(&[]).wait(149).settle().alarms, []);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_history_of_edits_converges_and_leaves_other_mirrors_alone(
        simulated: bool,
        foreign: bool,
        steps in prop::collection::vec((prop::collection::vec((0..2, 0..2), 0..3), any::<bool>()), 1..4),
    ) {
        let mut world = World::new(simulated);
        if foreign {
            world.kubelet_mirrors(WEB);
        }
        let untouched = world.pods.clone();
        for (files, restart) in steps {
            let texts = files.iter().map(|(name, tag)| WEB.replace("name: web", ["name: web", "name: db"][*name as usize]).replace(":1", &format!(":{tag}")));
            let texts = Vec::from_iter(texts);
            world.publish(&Vec::from_iter(texts.iter().map(|text| ("file", text.as_str()))));
            if restart {
                world.memory = Memory::default();
            }
            world.settle();
            let hash = |pod: &Value| text_of(&pod["metadata"]["annotations"][annotation::MIRROR]).to_owned();
            let managed = texts.iter().filter(|_| simulated).map(|text| (mirror::key(&parse(text), "n1"), parse(text).hash));
            let expected = managed.chain(untouched.iter().map(|(key, pod)| (key.clone(), hash(pod))));
            let found = world.pods.iter().map(|(key, pod)| (key.clone(), hash(pod)));
            prop_assert_eq!(BTreeMap::from_iter(found), BTreeMap::from_iter(expected));
        }
    }
}

#[test]
fn a_mirror_pod_that_outlasts_its_grace_is_stuck_and_the_likely_cause_is_named() {
    let once = WEB.replace("spec:\n", "spec:\n  restartPolicy: Never\n");
    let deleted = |text: &str, deadline: i64, finalizers: &[&str]| {
        let mut world = World::new(false);
        world.publish(&[("a.yaml", text)]).kubelet_mirrors(text);
        let metadata = &mut world.pods.get_mut(KEY).unwrap()["metadata"];
        metadata["deletionTimestamp"] = json!(Timestamp::constant(deadline, 0));
        metadata["finalizers"] = json!(finalizers);
        world
    };
    let mut in_time = deleted(WEB, 130, &[]);
    assert_eq!(
        (in_time.kinds(), in_time.decide().again_at),
        (vec![], Some(in_time.now + Duration::from_secs(30)))
    );
    assert!(deleted(WEB, 99, &["a/b"]).detail(Kind::Stuck).contains("a finalizer holds it"));
    let mut ended = deleted(&once, 99, &[]);
    assert!(ended.detail(Kind::Stuck).contains("runs once"));
    ended.pods.clear();
    assert!(ended.detail(Kind::Missing).contains("runs once"));
}
