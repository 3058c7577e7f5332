//! Reads a static pod directory as the kubelet does.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs,
    io::{self, Read},
    os::unix::{ffi::OsStringExt, fs::OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use kubebus_runtime::protocol::names::sha256_hex;

use super::{File, Files, Problem, mount::Mount};
use crate::manifest::{Error, MAX_FILE, Manifest};

const MAX_FILES: usize = 1000;
/// The JSON of one pod. With its envelope it fits NATS's default `max_payload` of 1 MiB.
pub(crate) const MAX_POD: usize = 768 << 10;
/// The JSON of all pods, which every replica of the worker holds.
const MAX_TOTAL: usize = 16 << 20;
/// A file that has been broken for less than this may be half written.
const HALF_WRITTEN: Duration = Duration::from_secs(1);
/// The cause that only a new mount mends.
pub(crate) const MOVED: &str =
    "the mounted directory was moved or deleted on the host; restart the container to mount the new one";

/// Why a directory is read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Occasion {
    /// A file event, after which a file that has just broken keeps its pod.
    Event,
    Scan,
}

pub(crate) struct Directory {
    path: PathBuf,
    /// As it was at the last good reading.
    mount: Option<Mount>,
    known: BTreeMap<Vec<u8>, Known>,
}

#[derive(Clone)]
struct Known {
    /// The hash of the bytes, which spares parsing them again.
    content: Option<String>,
    /// When these bytes were first read.
    since: Instant,
    size: usize,
    file: Arc<File>,
}

impl Directory {
    pub fn new(path: PathBuf) -> Self {
        Self { path, mount: None, known: BTreeMap::new() }
    }

    /// Reads every file. An error means that nothing can be said about the directory.
    pub fn read(&mut self, occasion: Occasion, now: Instant) -> Result<Files, String> {
        let mount = Mount::at(&self.path);
        if mount.as_ref().zip(self.mount.as_ref()).is_some_and(|(mount, first)| mount.has_left(first)) {
            return Err(MOVED.into());
        }
        self.mount = mount;
        let mut found = BTreeMap::new();
        let mut total = 0;
        for (name, path) in self.entries().map_err(|error| error.to_string())? {
            let name = name.into_vec();
            let bytes = if self.mount.is_some() && path.is_symlink() && !path.exists() {
                Err(io::Error::other("it is a link to a file outside the mounted directory, or to nothing"))
            } else {
                let Some(bytes) = read_regular(&path).transpose() else { continue };
                bytes
            };
            let mut known = examine(&name, bytes, self.known.get(&name), now);
            if occasion == Occasion::Scan && now.duration_since(known.since) >= HALF_WRITTEN {
                known.forget_last_good();
            }
            total += known.size;
            if total > MAX_TOTAL {
                // This spares parsing them again at each retry.
                self.known = found;
                return Err(format!("its pods come to more than {} MiB", MAX_TOTAL >> 20));
            }
            found.insert(name, known);
        }
        self.known = found;
        Ok(self.known.iter().map(|(name, known)| (name.clone(), known.file.clone())).collect())
    }

    fn entries(&self) -> io::Result<Vec<(OsString, PathBuf)>> {
        if fs::metadata(&self.path)?.is_file() {
            return Ok(vec![(self.path.file_name().unwrap_or_default().into(), self.path.clone())]);
        }
        let mut entries = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            if !entry.file_name().as_encoded_bytes().starts_with(b".") {
                entries.push((entry.file_name(), entry.path()));
            }
            if entries.len() > MAX_FILES {
                return Err(io::Error::other(format!("it has more than {MAX_FILES} entries")));
            }
        }
        Ok(entries)
    }
}

impl Known {
    fn forget_last_good(&mut self) {
        if let File { name, seen, manifest: Some(_), problem: problem @ Some(Problem::Broken(_)), .. } =
            &*self.file
        {
            self.file = Arc::new(File::new(name.clone(), *seen, None, problem.clone()));
            self.size = 0;
        }
    }
}

enum Bytes {
    All(Vec<u8>),
    TooMany,
}

/// Gives `None` for what the kubelet skips: anything but a regular file or a link to one.
fn read_regular(path: &Path) -> io::Result<Option<Bytes>> {
    let read = || {
        let metadata = fs::metadata(path)?;
        if !metadata.is_file() || metadata.len() >= MAX_FILE {
            return Ok(metadata.is_file().then_some(Bytes::TooMany));
        }
        // The entry may have become a pipe since, and opening that would block.
        let file = fs::File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path)?;
        let mut bytes = Vec::new();
        file.take(MAX_FILE).read_to_end(&mut bytes)?;
        io::Result::Ok(Some(Bytes::All(bytes)))
    };
    match read() {
        Err(error)
            if matches!(
                error.raw_os_error(),
                Some(nix::libc::ENOENT | nix::libc::ENOTDIR | nix::libc::ELOOP)
            ) =>
        {
            Ok(None)
        }
        result => result,
    }
}

fn examine(name: &[u8], bytes: io::Result<Bytes>, before: Option<&Known>, now: Instant) -> Known {
    let content = match &bytes {
        Ok(Bytes::All(bytes)) => Some(sha256_hex(bytes)),
        Ok(Bytes::TooMany) => Some(String::new()),
        Err(_) => None,
    };
    if let Some(before) = before.filter(|before| content.is_some() && before.content == content) {
        return before.clone();
    }
    let last_good = before.and_then(|before| before.file.manifest.as_ref());
    let broken = |error: Error| (last_good.cloned(), Some(Problem::Broken(error.to_string())));
    let (manifest, problem) = match bytes {
        Err(error) => (last_good.cloned(), Some(Problem::Unreadable(error.to_string()))),
        Ok(Bytes::TooMany) => broken(Error::TooLarge),
        Ok(Bytes::All(bytes)) => match Manifest::parse(&bytes) {
            Ok(manifest) if size(&manifest) > MAX_POD => (None, Some(Problem::Oversized(manifest.id()))),
            Ok(manifest) => (Some(manifest), None),
            Err(error) => broken(error),
        },
    };
    let unchanged = manifest.as_ref().zip(last_good).is_some_and(|(new, old)| new.hash == old.hash);
    let seen = before.filter(|_| unchanged).map_or_else(Timestamp::now, |before| before.file.seen);
    let size = manifest.as_ref().map_or(0, size);
    let file = File::new(String::from_utf8_lossy(name).into(), seen, manifest, problem);
    Known { content, since: now, size, file: Arc::new(file) }
}

fn size(manifest: &Manifest) -> usize {
    manifest.pod.to_string().len()
}
