//! Plans carried out on objects in memory. Tests of the same on a real API server are in `tests/e2e/operators`.

use std::collections::BTreeSet;

use kubebus_protocol::{Code, Feed, Intent, Refusal, Target, Verb};
use proptest::{prelude::*, test_runner::RngSeed};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Error, Offline, RecordedPass};
use crate::{Context, Halt, Kind, Managed, Object, Plan, Worker};

#[derive(Deserialize, PartialEq)]
struct Parent {
    #[serde(default)]
    children: BTreeSet<String>,
}

impl Kind for Parent {
    fn feed() -> Feed {
        Feed::new("example.com/v1", "Parent")
    }
}

#[derive(Deserialize, PartialEq)]
struct Map {}

impl Kind for Map {
    fn feed() -> Feed {
        Feed::new("v1", "ConfigMap")
    }
}

const FINALIZER: &str = "example.com/f";
const PARENT: &str =
    "{apiVersion: example.com/v1, kind: Parent, metadata: {namespace: 'n', name: p}, children: [a, b]}";

fn map(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"k": "v"}})
}

fn test(decide: impl Fn(&Context, &Object<Managed<Parent>>) -> Result<Plan, Halt> + 'static) -> Offline {
    let mut worker = Worker::new("w", "1");
    let parents = worker.manage::<Parent>().build();
    _ = worker.own::<Map>().build();
    worker.clean_up(&parents, FINALIZER, async |_| Ok::<_, String>(()));
    let mut test = Offline::new(worker, move |cx| {
        cx.get(&parents, cx.key())?.map_or(Ok(Plan::none()), |it| decide(cx, &it))
    });
    test.add_yaml(PARENT).unwrap();
    test
}

fn family() -> Offline {
    test(|_, parent| {
        Ok(parent
            .plan()
            .finalizer(FINALIZER)
            .children(parent.children.iter().map(|name| map(name)))
            .report_children("Synced"))
    })
}

fn maps_in(test: &Offline) -> Vec<String> {
    test.list("ConfigMap").iter().map(|map| Target::of(map).name).collect()
}

fn failure(plan: impl Fn(&Object<Managed<Parent>>) -> Plan + 'static) -> String {
    test(move |_, parent| Ok(plan(parent))).settle().unwrap_err().to_string()
}

#[test]
fn a_refused_child_is_reported_and_stops_only_the_pruning() {
    let mut test = family();
    test.settle().unwrap();
    test.refuse("ConfigMap", "n/c", Refusal::new(Code::Forbidden, "over quota"));
    test.patch("Parent", "n/p", json!({"children": ["c", "d"]})).unwrap();
    assert!(matches!(test.settle(), Err(Error::Halted(..))));
    let synced = |test: &Offline| test.get("Parent", "n/p").unwrap()["status"]["conditions"][0].take();
    assert_eq!(synced(&test)["message"], "create of ConfigMap n/c: over quota");
    assert_eq!(maps_in(&test), ["a", "b", "d"]);
    test.refuse("ConfigMap", "n/c", None);
    test.settle().unwrap();
    assert_eq!((maps_in(&test), &synced(&test)["status"]), (vec!["c".into(), "d".into()], &json!("True")));
}

#[test]
fn a_plan_that_names_no_children_prunes_none() {
    let mut test = test(|_, parent| {
        Ok(if parent.children.is_empty() { parent.plan() } else { parent.plan().children([map("a")]) })
    });
    test.settle().unwrap();
    test.patch("Parent", "n/p", json!({"children": []})).unwrap();
    assert_eq!((test.settle().unwrap(), maps_in(&test)), (vec![], vec!["a".into()]));
}

#[test]
fn an_object_is_cleaned_up_even_if_its_pass_fails() {
    let mut test = test(|_, parent| match parent.is_terminating() {
        true => Err(Halt::failed("a bad spec")),
        false => Ok(parent.plan().finalizer(FINALIZER).children([map("a")])),
    });
    test.settle().unwrap();
    test.delete("Parent", "n/p").unwrap();
    assert!(test.get("Parent", "n/p").is_some());
    test.settle().unwrap();
    assert_eq!((test.get("Parent", "n/p"), maps_in(&test)), (None, vec![]));
}

#[test]
fn each_mistake_in_a_plan_is_named() {
    let child = |edit: Value| {
        let mut child = map("a");
        json_patch::merge(&mut child, &edit);
        failure(move |parent| parent.plan().children([&child]))
    };
    for (failure, cause) in [
        (child(json!({"kind": "Secret"})), "Secret n/a is in no feed that the worker declared with `own`"),
        (child(json!({"metadata": {"namespace": "other"}})), "not in its owner's namespace"),
        (child(json!({"metadata": 1})), "a child needs an apiVersion, a kind and a metadata.name"),
        (failure(|parent| parent.plan().children([map("a"), map("a")])), "is planned twice"),
        (failure(|_| Plan::none().children([map("a")])), "must begin with `object.plan()`"),
        (failure(|parent| parent.plan().finalizer("other")), "the finalizer other has no `clean_up`"),
        (failure(|parent| parent.plan().status("Ready")), "a status must be a map"),
        (failure(|parent| parent.delete().into()), "does not declare that it may delete Parent"),
        (failure(|parent| parent.patch(json!({"same": 1})).into()), "never settles"),
    ] {
        assert!(failure.contains(cause), "{failure}");
    }
}

#[test]
fn yaml_as_people_save_it_gives_the_same_objects() {
    let load = |text: &str| {
        let mut test = Offline::new(Worker::new("w", "1"), |_| Ok(Plan::none()));
        test.add_yaml(text).map(|()| test.list("Parent"))
    };
    let clean = load(PARENT).unwrap();
    for text in
        [format!("\u{feff}# note\r\n---\r\n{PARENT}\r\n---\r\n"), format!("kind: List\nitems:\n- {PARENT}")]
    {
        assert_eq!(load(&text).unwrap(), clean, "{text}");
    }
    assert!(load(&PARENT.replace("'n'", "no")).unwrap_err().to_string().contains("namespace is false"));
    assert!(load("kind: Parent").unwrap_err().to_string().contains("needs an apiVersion"));
}

#[test]
fn a_field_of_the_wrong_type_is_named_with_its_object() {
    let mut test = family();
    test.patch("Parent", "n/p", json!({"children": ["a", 5]})).unwrap();
    let why = test.pass("n/p").unwrap_err().to_string();
    assert!(why.starts_with("Parent n/p is unknown: children[1]: invalid type: integer"), "{why}");
}

#[test]
fn what_a_recording_lacks_is_unknown_and_never_absent() {
    let read = |key: &str, objects| json!({"feed": Parent::feed(), "query": {"get": key}, "api_version": "", "objects": objects});
    let parent: Value = serde_saphyr::from_str(PARENT).unwrap();
    let recorded = |key: &str| {
        let reads = [read("n/p", json!([parent])), read("n/absent", json!([]))];
        let pass = json!({"worker": "w", "version": "1", "key": key, "key_exists": true, "time": "2027-01-01T00:00:00Z", "reads": reads, "answers": []});
        RecordedPass::parse_all(&format!("\u{feff}{pass:#}\r\n")).unwrap().remove(0)
    };
    assert!(family().replay(&recorded("n/p")).unwrap().child("ConfigMap", "b").is_some());
    assert_eq!(family().replay(&recorded("n/absent")).unwrap(), Plan::none());
    assert!(family().replay(&recorded("n/other")).unwrap_err().unknown().is_some());
    let mut asking = test(|cx, parent| {
        Ok(Plan::none().write_if(cx.fresh::<Map>(parent.target())?.is_none(), || parent.delete()))
    });
    assert!(asking.replay(&recorded("n/p")).unwrap_err().unknown().is_some());
}

#[test]
fn a_child_that_arrives_during_a_pass_is_not_pruned_by_it() {
    let mut worker = Worker::new("w", "1");
    let parents = worker.manage::<Parent>().build();
    let maps = worker.own::<Map>().build();
    let mut test = Offline::new(worker, move |cx| {
        let parent = cx.get(&parents, cx.key())?.unwrap();
        let existing = cx.all(&maps)?;
        let mut late = map("late");
        let metadata = json!({"namespace": "n", "labels": {"kubebus.io/worker": "w"}, "ownerReferences": [parent.as_controller()]});
        json_patch::merge(&mut late["metadata"], &metadata);
        // This stands for the write of the key's last owner, which the caches show only now.
        if existing.is_empty() {
            futures::executor::block_on(cx.send(Intent::create(late)))?;
        }
        Ok(parent.plan().children(existing.iter().map(|it| map(&it.name))))
    });
    test.add_yaml(PARENT).unwrap();
    assert!(test.settle().unwrap().iter().all(|write| write.verb != Verb::Delete));
}

#[test]
fn a_second_json_patch_from_one_read_is_planned_again() {
    let mut test = test(|_, parent| {
        let unwanted = parent.children.iter().enumerate().filter(|(_, name)| *name != "c");
        let remove = |(place, _)| {
            parent.patch(json!([{"op": "remove", "path": format!("/children/{place}")}])).json_patch()
        };
        Ok(Plan::none().write_all(unwanted.map(remove)))
    });
    test.patch("Parent", "n/p", json!({"children": ["a", "b", "c"]})).unwrap();
    test.settle().unwrap();
    assert_eq!(test.get("Parent", "n/p").unwrap()["children"], json!(["c"]));
}

#[test]
fn a_child_that_its_feed_would_not_show_is_refused() {
    let mut worker = Worker::new("w", "1");
    let parents = worker.manage::<Parent>().build();
    worker.own::<Map>().narrow(|feed| feed.labels("app=x")).build();
    let mut test =
        Offline::new(worker, move |cx| Ok(cx.get(&parents, cx.key())?.unwrap().plan().children([map("a")])));
    test.add_yaml(PARENT).unwrap();
    assert!(test.settle().unwrap_err().to_string().contains("is in no feed"));
}

#[test]
fn a_spared_child_is_neither_repaired_nor_made_again() {
    let mut worker = Worker::new("w", "1");
    let parents = worker.manage::<Parent>().build();
    let maps = worker.own::<Map>().build();
    let mut test = Offline::new(worker, move |cx| {
        let parent = cx.get(&parents, cx.key())?.unwrap();
        Ok(match cx.get(&maps, &"n/a".into())? {
            _ if !parent.children.is_empty() => parent.plan().children([map("a"), map("b")]),
            Some(child) => parent.plan().spare(&child),
            None => parent.plan(),
        })
    });
    test.add_yaml(PARENT).unwrap();
    test.settle().unwrap();
    test.patch("Parent", "n/p", json!({"children": []})).unwrap();
    test.patch("ConfigMap", "n/a", json!({"data": {"k": "drift"}})).unwrap();
    assert_eq!((test.settle().unwrap().len(), maps_in(&test)), (1, vec!["a".into()]));
    test.delete("ConfigMap", "n/a").unwrap();
    assert_eq!(test.settle().unwrap(), []);
}

#[test]
fn objects_that_would_run_no_pass_fail_the_test() {
    for (from, to, cause) in
        [("[a, b]", "5", "children: invalid type"), ("Parent", "Parnet", "no object stands for a key")]
    {
        let mut test = family();
        test.delete("Parent", "n/p").unwrap();
        test.add_yaml(&PARENT.replace(from, to)).unwrap();
        let error = test.settle().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 64, ..Default::default() })]

    #[test]
    fn the_children_follow_the_plan_and_strangers_are_never_written(
        steps in prop::collection::vec((prop::collection::btree_set("[a-d]", 0..4), "[a-d]", 0..3u8), 1..6),
    ) {
        let mut test = family();
        let owner = json!([{"uid": "other", "controller": true}]);
        let metadata = json!({"namespace": "n", "name": "stranger", "ownerReferences": owner, "labels": {"kubebus.io/worker": "w"}});
        test.add(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})).unwrap();
        for (wanted, victim, harm) in steps {
            test.patch("Parent", "n/p", json!({"children": wanted})).unwrap();
            let victim = format!("n/{victim}");
            _ = match harm {
                0 => test.delete("ConfigMap", &victim),
                1 => test.patch("ConfigMap", &victim, json!({"data": {"k": "drift"}})),
                _ => Ok(()),
            };
            let writes = test.settle().unwrap();
            prop_assert!(writes.iter().all(|write| write.target.name != "stranger" && write.verb != Verb::Event));
            prop_assert_eq!(maps_in(&test), Vec::from_iter(wanted.iter().cloned().chain(["stranger".into()])));
            for name in wanted {
                prop_assert_eq!(&test.get("ConfigMap", &format!("n/{name}")).unwrap()["data"]["k"], "v");
            }
            prop_assert_eq!(test.settle().unwrap(), []);
        }
    }
}
