//! Renders a release's chart and today's with the same values, and compares what comes out.

mod samples;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use kubebus_sandbox::tools;
use serde_json::Value;

use crate::Verdict;
use crate::json::text;
use crate::release::Release;
use crate::today::repository;

pub fn check(release: &Release) -> Verdict {
    let helm = tools::helm().map_err(|error| error.to_string())?.join("helm");
    let folder = tempfile::tempdir().expect("make a directory");
    let schema = fs::read(release.source("deploy/values.schema.json")).expect("read the schema");
    let samples = samples::of(&serde_json::from_slice(&schema).expect("a JSON schema"));

    let mut files =
        Vec::from(["deploy/values.yaml", "tests/e2e/deploy/values.yaml"].map(|it| release.source(it)));
    for (index, values) in samples.documents.iter().enumerate() {
        let file = folder.path().join(format!("every-key-{index}.json"));
        fs::write(&file, values.to_string()).expect("write values");
        files.push(file);
    }

    let mut broken = BTreeSet::new();
    let mut honoured = BTreeSet::new();
    for file in &files {
        let old = render(&helm, release.source("deploy"), file)
            .unwrap_or_else(|error| panic!("the release itself refuses {}: {error}", file.display()));
        let new = render(&helm, repository().join("deploy"), file)
            .map_err(|error| format!("today's chart refuses {}: {error}", file.display()))?;
        broken
            .extend(objects(&old).difference(&objects(&new)).map(|it| format!("{it} is no longer rendered")));
        for (marker, key) in samples.markers.iter().filter(|(marker, _)| old.contains(*marker)) {
            honoured.insert(key);
            if !new.contains(marker) {
                broken.insert(format!("{key} no longer reaches what is rendered"));
            }
        }
    }
    assert!(!honoured.is_empty(), "no sample reached what the release renders");
    if !broken.is_empty() {
        return Err(Vec::from_iter(broken).join("\n"));
    }
    let keys = samples.keys.len();
    Ok(format!(
        "{} files with {keys} keys render, and {} keys were traced into the output",
        files.len(),
        honoured.len()
    ))
}

fn render(helm: &Path, chart: PathBuf, values: &Path) -> Result<String, String> {
    let mut command = Command::new(helm);
    command.args(["template", "kubebus", "--namespace=platform", "--kube-version=1.34.3"]);
    let output = command.arg(chart).arg("--values").arg(values).output().expect("run helm");
    let said = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(said(&output.stdout)) } else { Err(said(&output.stderr)) }
}

fn objects(yaml: &str) -> BTreeSet<String> {
    let documents: Vec<Value> = serde_saphyr::from_multiple(yaml).expect("helm prints YAML");
    documents.iter().map(|it| format!("{} {}", text(&it["kind"]), text(&it["metadata"]["name"]))).collect()
}
