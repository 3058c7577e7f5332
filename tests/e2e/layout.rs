//! The rules of the source tree that `docs/code.md` states.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::harness::Suite;

/// Each may use only those before it.
const RUNTIME_FOLDERS: [&str; 10] =
    ["model", "schedule", "cache", "write", "pass", "api", "testing", "socket", "election", "support"];

pub fn register(suite: &mut Suite) {
    suite.test(the_runtimes_folders_have_no_cycle);
    suite.test(the_core_names_no_worker);
    suite.test(no_end_to_end_test_relies_on_a_test_attribute);
}

/// Each source file below `folder`, with its code but not its comments or tests.
fn sources(folder: &Path) -> Vec<(PathBuf, String)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(folder);
    let mut found = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            found.extend(sources(&path));
        } else if path.extension().is_some_and(|it| it == "rs")
            && !path.to_string_lossy().ends_with("tests.rs")
        {
            let text = fs::read_to_string(&path).unwrap();
            let code = text.split("#[cfg(test)]").next().unwrap().lines();
            found.push((path, code.filter(|line| !line.trim_start().starts_with("//")).collect()));
        }
    }
    assert!(!found.is_empty());
    found
}

async fn the_runtimes_folders_have_no_cycle() {
    for (position, folder) in RUNTIME_FOLDERS.iter().enumerate() {
        for (path, code) in sources(&Path::new("shared/runtime/src").join(folder)) {
            for import in code.split("crate::").skip(1).map(|rest| rest.split(';').next().unwrap()) {
                let names = |folder: &&str| import.contains(&format!("{folder}::"));
                let (earlier, later) = RUNTIME_FOLDERS.split_at(position);
                assert!(
                    earlier.iter().any(names) && !later.iter().any(names),
                    "{} uses crate::{import}",
                    path.display()
                );
            }
        }
    }
}

async fn the_core_names_no_worker() {
    let workers = kubebus_profiles::BUILT_IN.iter().filter(|profile| profile.writes);
    for folder in ["services/watcher/src", "services/writer/src", "shared/bus/src", "shared/kube/src"] {
        for (path, code) in sources(Path::new(folder)) {
            let named = workers.clone().find(|worker| code.contains(worker.name));
            assert!(named.is_none(), "{} names {}", path.display(), named.unwrap().name);
        }
    }
}

/// The harness would never run such a test, and nothing else would say so.
async fn no_end_to_end_test_relies_on_a_test_attribute() {
    let attributes = ["test]", "tokio::test"].map(|name| format!("#[{name}"));
    for (path, code) in sources(Path::new("tests/e2e")) {
        let marked = attributes.iter().any(|attribute| code.contains(attribute));
        assert!(!marked, "{} has a test attribute; add the test to `register` instead", path.display());
    }
}
