use std::{fs, os::unix::fs::symlink, path::Path, sync::Arc, time::Instant};

use kubebus_runtime::protocol::codec;

use super::{
    catalog::{Catalog, State},
    directory::{Directory, Occasion},
    *,
};
use crate::samples::{WEB, parse, web_with};

fn scan(path: &Path) -> Result<Files, String> {
    Directory::new(path.into()).read(Occasion::Scan, Instant::now())
}

fn names(files: &Files) -> Vec<&str> {
    files.values().map(|file| file.name.as_str()).collect()
}

#[test]
fn files_are_chosen_and_ordered_as_by_the_kubelet() {
    let dir = tempfile::tempdir().unwrap();
    let at = |name| dir.path().join(name);
    fs::create_dir(at("sub")).unwrap();
    for name in ["a", "a.txt", "a.yaml~", "#a#", "a.yaml.bak", "a.yaml", "B", ".hidden", "sub/a"] {
        fs::write(at(name), WEB).unwrap();
    }
    for (target, link) in [(".hidden", "link"), ("nowhere", "dangling"), ("loop", "loop"), ("sub", "to-sub")]
    {
        symlink(target, at(link)).unwrap();
    }
    nix::unistd::mkfifo(&at("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let files = scan(dir.path()).unwrap();
    assert_eq!(names(&files), ["#a#", "B", "a", "a.txt", "a.yaml", "a.yaml.bak", "a.yaml~", "link"]);
    assert!(files.values().all(|file| file.manifest.is_some()));
    assert_eq!(names(&scan(&at("a.txt")).unwrap()), ["a.txt"]);
}

#[test]
fn a_missing_directory_is_not_an_empty_one() {
    let dir = tempfile::tempdir().unwrap();
    assert_eq!(scan(dir.path()), Ok(Files::new()));
    assert!(scan(&dir.path().join("gone")).unwrap_err().contains("No such file"));
}

#[test]
fn bad_files_give_only_a_name_and_a_cause_and_the_others_go_on() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("a-secret"), "apiVersion: v1\nkind: Secret\ndata: {key: hunter2}").unwrap();
    fs::File::create(dir.path().join("b-huge")).unwrap().set_len(1 << 40).unwrap();
    fs::write(dir.path().join("c-fat"), web_with("--verbose", &"hunter2".repeat(120_000))).unwrap();
    fs::write(dir.path().join("d-good"), WEB).unwrap();
    let files = scan(dir.path()).unwrap();
    let problems = Vec::from_iter(files.values().map(|file| file.problem.clone()));
    let broken = |cause: &str| Some(Problem::Broken(cause.into()));
    let expected = [
        broken("not a v1 Pod: its kind is Secret"),
        broken("the file is too large: the kubelet reads only files under 10 MiB"),
        Some(Problem::Oversized("default/web".into())),
        None,
    ];
    assert_eq!(problems, expected);
    assert!(!format!("{files:?}").contains("hunter2"));
}

#[test]
fn a_broken_edit_keeps_its_pod_only_until_the_next_scan() {
    let dir = tempfile::tempdir().unwrap();
    let mut directory = Directory::new(dir.path().into());
    let start = Instant::now();
    let mut read = |text: &str, occasion, seconds| {
        fs::write(dir.path().join("a"), text).unwrap();
        directory.read(occasion, start + Duration::from_secs(seconds)).unwrap().pop_first().unwrap().1
    };
    let good = read(WEB, Occasion::Scan, 0);
    assert_eq!(read(&format!("# touched\n{WEB}"), Occasion::Event, 1), good);
    let half_written = read("", Occasion::Scan, 2);
    assert!(half_written.problem.is_some() && half_written.manifest == good.manifest);
    assert_eq!(read("", Occasion::Event, 5), half_written);
    assert_eq!(read("", Occasion::Scan, 20).manifest, None);
}

#[test]
fn the_stored_formats_are_pinned() {
    let scope = Scope::Node("n.1".into());
    let index = Index {
        scope: scope.clone(),
        origin: "h:/d".into(),
        listing: Listing::Files(vec![("s".into(), "d".into())]),
    };
    let file = File::new("a".into(), Timestamp::UNIX_EPOCH, None, Some(Problem::Broken("why".into())));
    let stored: serde_json::Value = codec::decode(&codec::encode(&(index, &file)).unwrap()).unwrap();
    let expected = serde_json::json!([
        {"scope": {"node": "n.1"}, "origin": "h:/d", "listing": {"files": [["s", "d"]]}},
        {"name": "a", "digest": file.digest, "seen": "1970-01-01T00:00:00Z", "manifest": null, "problem": {"broken": "why"}},
    ]);
    assert_eq!(stored, expected);
    assert_eq!((scope.key(), scope.to_string()), ("node.n_1".into(), "node:n.1".into()));
}

struct Bus {
    catalog: Catalog,
    now: Instant,
}

impl Bus {
    fn new() -> Self {
        Self { catalog: Catalog::default(), now: Instant::now() }
    }

    fn file(&mut self, publisher: &str, text: &str) -> Arc<File> {
        let file = File::new("a".into(), Timestamp::UNIX_EPOCH, Some(parse(text)), None);
        self.catalog.put_file(publisher, "a", file.clone());
        Arc::new(file)
    }

    /// Gives whether anybody is woken.
    fn index(&mut self, publisher: &str, file: &File, live: bool) -> bool {
        let listing = Listing::Files(vec![("a".into(), file.digest.clone())]);
        let index = Index { scope: Scope::Node("n1".into()), origin: publisher.into(), listing };
        self.catalog.put_index(publisher, index, live, self.now).is_some()
    }

    fn after(&mut self, seconds: u64) -> Option<State> {
        self.now += Duration::from_secs(seconds);
        self.catalog.age(self.now);
        self.catalog.covering("n1", None).pop().map(|(_, state)| State::clone(&state))
    }
}

const ONE: &str = "node.n1.one";
const OTHER: &str = "node.n1.other";

#[test]
fn an_index_counts_only_while_it_is_seen_being_refreshed() {
    let mut bus = Bus::new();
    let file = bus.file(ONE, WEB);
    assert!(bus.index(ONE, &file, false));
    assert_eq!(bus.after(10), Some(State::Awaited));
    assert!(bus.index(ONE, &file, true));
    assert!(!bus.index(ONE, &file, true), "a refresh wakes nobody");
    assert_eq!(bus.after(15), Some(State::Current(vec![file])));
    assert!(matches!(bus.after(1), Some(State::Unknown(cause)) if cause.contains("gone silent")));
    assert_eq!(bus.after(3600), None);
}

#[test]
fn a_file_counts_only_with_its_index() {
    let mut bus = Bus::new();
    let old = bus.file(ONE, WEB);
    bus.index(ONE, &old, true);
    let new = bus.file(ONE, &web_with("web:1", "web:2"));
    assert_eq!(bus.after(0), Some(State::Current(vec![old.clone()])));
    bus.index(ONE, &new, true);
    assert_eq!(bus.after(0), Some(State::Current(vec![new])));
    bus.index(ONE, &old, true);
    assert!(matches!(bus.after(0), Some(State::Unknown(cause)) if cause.contains("not on the bus")));
}

#[test]
fn two_publishers_of_one_scope_must_agree() {
    let mut bus = Bus::new();
    let file = bus.file(ONE, WEB);
    let same = bus.file(OTHER, WEB);
    bus.index(ONE, &file, true);
    assert!(!bus.index(OTHER, &same, true));
    let edited = bus.file(OTHER, &web_with("web:1", "web:2"));
    bus.index(OTHER, &edited, true);
    assert!(matches!(bus.after(10), Some(State::Unknown(cause)) if cause.contains("they differ")));
    bus.index(OTHER, &edited, true);
    assert_eq!(bus.after(10), Some(State::Current(vec![edited])));
}

#[test]
fn an_index_outside_the_keys_of_its_scope_is_ignored() {
    let mut bus = Bus::new();
    let file = bus.file("node.n10.one", WEB);
    assert!(!bus.index("node.n10.one", &file, true));
    assert_eq!(bus.after(0), None);
}
