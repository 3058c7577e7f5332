//! Reference data from other projects, which the repository does not hold.

use std::fs;
use std::path::{Path, PathBuf};

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data")
}

/// If so, the tests that read it are ignored.
pub fn is_absent() -> bool {
    !folder().is_dir()
}

/// A file or a folder of the data, which must exist.
pub fn path(name: &str) -> PathBuf {
    let path = folder().join(name);
    assert!(path.exists(), "this test needs the reference data at {}", path.display());
    path
}

pub fn read(name: &str) -> String {
    fs::read_to_string(path(name)).unwrap()
}
