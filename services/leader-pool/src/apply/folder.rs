//! Following a folder. It is polled, which works alike for editors, mounted ConfigMaps and network shares.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use kubebus_runtime::{bus::Task, election::Pool, telemetry::Check};
use tokio::{sync::watch, time::Instant};

use super::manifest::{self, Manifest};

const POLL: Duration = Duration::from_millis(500);
const MAX_BYTES: u64 = 16 << 20;
const MAX_FILES: usize = 4096;

/// Each file's content, or why it cannot be read.
type Files = BTreeMap<PathBuf, Result<Vec<u8>, String>>;

/// What a folder holds.
#[derive(Debug, Default)]
pub(crate) struct Folder {
    pub manifests: Vec<Manifest>,
    /// Each names a file or the folder.
    pub problems: Vec<String>,
    /// Whether two readings in a row agreed, so that it is not in the middle of being written.
    settled: bool,
    /// When it was last seen to change.
    pub changed_at: Option<Instant>,
}

impl Folder {
    /// Whether an object that it lacks is really unwanted.
    pub fn is_complete(&self) -> bool {
        self.settled && self.problems.is_empty()
    }

    fn of(dir: &Path, files: &Result<Files, String>, pool: &Pool, settled: bool) -> Self {
        let mut folder = Self {
            settled,
            changed_at: Some(Instant::now()),
            problems: Vec::from_iter(files.as_ref().err().cloned()),
            ..Self::default()
        };
        for (path, content) in files.iter().flatten() {
            let file = path.display().to_string();
            let bytes = content.as_ref().map_err(String::clone);
            match bytes.and_then(|bytes| manifest::parse(&file, bytes, pool)) {
                Ok(manifests) => folder.manifests.extend(manifests),
                Err(why) => folder.problems.push(format!("{file}: {why}")),
            }
        }
        if folder.manifests.is_empty() && folder.problems.is_empty() {
            let why = "the folder is empty: it has no manifest in a .yaml, .yml or .json file";
            folder.problems.push(format!("{}: {why}", dir.display()));
        }
        folder.manifests.sort_by_key(|manifest| !manifest::contains_objects(&manifest.target));
        folder
    }

    fn report(&self, check: &Check) {
        for problem in &self.problems {
            tracing::warn!("{problem}; nothing is pruned until this is mended");
        }
        match self.problems.first() {
            Some(problem) => check.wait(problem),
            None => check.pass(),
        }
    }
}

fn is_manifest(path: &Path) -> bool {
    let hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    let known = |extension: &std::ffi::OsStr| {
        ["yaml", "yml", "json"].iter().any(|known| extension.eq_ignore_ascii_case(known))
    };
    !hidden && path.extension().is_some_and(known)
}

fn read_file(path: &Path, budget: &mut u64) -> io::Result<Vec<u8>> {
    // Opening a pipe would never return.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    let size = File::open(path)?.take(*budget + 1).read_to_end(&mut bytes)? as u64;
    *budget = budget.checked_sub(size).ok_or_else(|| io::Error::other("the folder exceeds 16 MiB"))?;
    Ok(bytes)
}

fn list(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in dir.read_dir()? {
        paths.extend(Some(entry?.path()).filter(|path| is_manifest(path)));
        if paths.len() > MAX_FILES {
            return Err(io::Error::other("it has more than 4,096 files"));
        }
    }
    paths.sort();
    Ok(paths)
}

fn read(dir: &Path) -> Result<Files, String> {
    let paths = list(dir).map_err(|error| format!("cannot read the folder {}: {error}", dir.display()))?;
    let mut budget = MAX_BYTES;
    let with_content = |path: PathBuf| {
        let content = read_file(&path, &mut budget).map_err(|error| format!("cannot read it: {error}"));
        (path, content)
    };
    Ok(paths.into_iter().map(with_content).collect())
}

/// Reads the folder, which must be there, and then its changes.
pub(crate) fn follow(
    dir: PathBuf,
    pool: Pool,
    check: Check,
) -> Result<(watch::Receiver<Arc<Folder>>, Task), String> {
    let mut last = Ok(read(&dir)?);
    let (publish, folder) = watch::channel(Arc::new(Folder::of(&dir, &last, &pool, false)));
    let following = Task::spawn("folder", async move {
        let mut published = false;
        loop {
            tokio::time::sleep(POLL).await;
            let dir = dir.clone();
            let pool = pool.clone();
            let poll = tokio::task::spawn_blocking(move || {
                let files = read(&dir);
                let same = files == last;
                let folder = (same && !published).then(|| Folder::of(&dir, &files, &pool, true));
                (files, same, folder)
            });
            let (files, same, folder) = match poll.await {
                Ok(polled) => polled,
                // The panic ends the process. Otherwise the last reading would stay in force for ever.
                Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
                Err(_) => return,
            };
            last = files;
            published = same;
            if let Some(folder) = folder {
                folder.report(&check);
                publish.send_replace(Arc::new(folder));
            }
        }
    });
    Ok((folder, following))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAP: &str = "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}}";

    fn folder(files: &[(&str, &str)]) -> Folder {
        let dir = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, text)| std::fs::write(dir.path().join(name), text).unwrap());
        Folder::of(Path::new("dir"), &read(dir.path()), &Pool::new("p").unwrap(), true)
    }

    #[test]
    fn namespaces_come_first_and_other_files_are_passed_over() {
        let namespace = "{apiVersion: v1, kind: Namespace, metadata: {name: ns}}";
        let folder = folder(&[("a.YAML", MAP), ("z.yml", namespace), (".a.yaml", "{"), ("a.yaml~", "{")]);
        assert!(folder.is_complete(), "{folder:?}");
        assert_eq!(
            Vec::from_iter(folder.manifests.iter().map(|it| &it.target.kind)),
            ["Namespace", "ConfigMap"]
        );
    }

    #[test]
    fn a_broken_file_or_an_empty_or_unreadable_folder_is_named_and_incomplete() {
        let broken = folder(&[("a.yaml", MAP), ("b.yaml", "kind: [")]);
        assert_eq!((broken.manifests.len(), broken.is_complete()), (1, false));
        assert!(broken.problems[0].contains("b.yaml: "), "{broken:?}");
        for empty in [folder(&[]), folder(&[("a.yaml", "# nothing")])] {
            assert!(
                !empty.is_complete() && empty.problems[0].starts_with("dir: the folder is empty"),
                "{empty:?}"
            );
        }
        let dir = Path::new("/no/such/folder");
        let missing = Folder::of(dir, &read(dir), &Pool::new("p").unwrap(), true);
        assert!(!missing.is_complete() && missing.problems[0].contains("/no/such/folder"));
    }
}
