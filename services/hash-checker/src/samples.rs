//! Manifests and mirror pods for the unit tests.

use std::path::Path;

use proptest::test_runner::{Config, RngSeed};
use serde_json::Value;

use crate::manifest::Manifest;

pub const WEB: &str = "\
apiVersion: v1
kind: Pod
metadata:
  name: web
  labels:
    app: web
spec:
  containers:
  - name: main
    image: web:1
    args: [--port=80, --verbose]
    resources:
      limits: {cpu: 0.5, memory: 64Mi}
    livenessProbe:
      httpGet: {port: 80}
";

pub fn parse(text: &str) -> Manifest {
    Manifest::parse(text.as_bytes()).unwrap_or_else(|error| panic!("{error} in\n{text}"))
}

/// `WEB` with one piece of text replaced.
pub fn web_with(old: &str, new: &str) -> String {
    assert!(WEB.contains(old), "{old}");
    WEB.replacen(old, new, 1)
}

/// Each manifest of the reference data by its name, with the mirror pod that a real kubelet made of it.
pub fn kubelet_pairs() -> Vec<(String, Vec<u8>, Value)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data/mirror-pairs");
    let entries = std::fs::read_dir(&folder)
        .unwrap_or_else(|error| panic!("the reference data is not at {}: {error}", folder.display()));
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let pairs = Vec::from_iter(names.filter_map(|name| {
        let stem = name.strip_suffix(".mirror.json")?;
        let read = |extension| std::fs::read(folder.join(format!("{stem}.{extension}")));
        let mirror = serde_json::from_slice(&read("mirror.json").unwrap()).unwrap();
        Some((stem.to_owned(), read("yaml").or_else(|_| read("json")).unwrap(), mirror))
    }));
    assert!(!pairs.is_empty());
    pairs
}

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 128, ..Config::default() }
}
