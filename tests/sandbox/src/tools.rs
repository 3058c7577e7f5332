//! Pinned programs, installed into a cache on first use.
//!
//! Each function returns the directory that holds its programs. They block, and may be called from many
//! threads and processes at once.

mod optional;

use std::env;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

pub use self::optional::{
    cargo_build, current_etcd, faketime, go_build, helm, jaeger, kubelet, prometheus, python, python_worker,
};

/// A conda-forge package.
#[derive(Clone, Copy, Debug)]
pub struct Package {
    /// Its name.
    pub name: &'static str,
    /// Its exact version.
    pub version: &'static str,
    /// The end of its `linux-64` archive's name, after the version. Used where there is no conda client.
    pub build: &'static str,
    /// That archive's SHA-256.
    pub sha256: &'static str,
}

const KUBERNETES_SERVER: Package = Package {
    name: "kubernetes-server",
    version: "1.34.3",
    build: "h6950dcc_0.conda",
    sha256: "631a0431adb3dde7c9599b4dc0f8b8b2c53d2c7bb3b1dc558f66adef0024c907",
};
const KUBERNETES_CLIENT: Package = Package {
    name: "kubernetes-client",
    version: "1.34.3",
    build: "h6950dcc_0.conda",
    sha256: "1d64241b9bc5bd6513094543b98e19ce80918b9df392cee6e001aebaafadcc8e",
};
const ETCD: Package = Package {
    name: "etcd",
    version: "3.4.16",
    build: "ha8f183a_0.tar.bz2",
    sha256: "0ecaf7feef2caa0eb0d9f7fb5054c40a54d269167020ec870f8697617361e8a4",
};
const GO: Package = Package {
    name: "go",
    version: "1.26.3",
    build: "h1a1113d_0.conda",
    sha256: "79ca91d63d14f0eb151a6e3e199b880e277e8485083f7001321b6c3178f877da",
};
/// The oldest Go 1.x that builds this nats-server.
const OLDEST_GO_MINOR: u32 = 26;
const NATS_VERSION: &str = "2.15.1";
const CONDA_CLIENTS: [&str; 3] = ["micromamba", "mamba", "conda"];
const PROGRESS_EVERY: Duration = Duration::from_secs(15);

/// Why a tool could not be installed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// No variable says where the cache is.
    #[error("there is no home directory for the tool cache: set KUBEBUS_CACHE_DIR")]
    NoCache,
    /// The cache cannot be written.
    #[error("cannot write {path}: {source}; KUBEBUS_CACHE_DIR moves the tool cache")]
    Cache {
        /// The file or directory.
        path: PathBuf,
        /// The cause.
        source: io::Error,
    },
    /// An installer failed.
    #[error("{step} failed: {cause}; fix what it reports above, and run again")]
    Step {
        /// What it was doing.
        step: String,
        /// How it ended.
        cause: String,
    },
    /// Python cannot run from a bare archive.
    #[error("the Python example needs Python 3.11 or newer with venv, or a conda client, on PATH")]
    NoPython,
    /// Archives are pinned for one platform only.
    #[error("installing {0} on this platform needs micromamba, mamba or conda on PATH")]
    NeedsCondaClient(String),
}

/// `etcd`, `kube-apiserver`, `kube-controller-manager`, `kube-scheduler` and `kubectl`.
pub fn kubernetes() -> Result<PathBuf, Error> {
    let name = format!("kubernetes-{}-etcd-{}", KUBERNETES_SERVER.version, ETCD.version);
    given_servers().map_or_else(|| conda(&name, &[KUBERNETES_SERVER, KUBERNETES_CLIENT, ETCD]), Ok)
}

/// `nats-server`.
pub fn nats_server() -> Result<PathBuf, Error> {
    let package = format!("github.com/nats-io/nats-server/v2@v{NATS_VERSION}");
    given_servers().map_or_else(|| go_install(&format!("nats-server-{NATS_VERSION}"), &package), Ok)
}

/// A directory whose programs stand in for those of [`kubernetes`] and [`nats_server`].
fn given_servers() -> Option<PathBuf> {
    env::var_os("KUBEBUS_SERVERS_DIR").filter(|dir| !dir.is_empty()).map(PathBuf::from)
}

/// Installs conda-forge packages as the tool `name`, which must change when they do. Without a conda client
/// exactly these archives are unpacked, so they must run without their dependencies, as Go programs do.
pub fn conda(name: &str, packages: &[Package]) -> Result<PathBuf, Error> {
    cached(&cache_dir()?, name, |prefix| {
        let mut command = match CONDA_CLIENTS.into_iter().find_map(on_path) {
            Some(client) => {
                let mut command = Command::new(client);
                command.args([
                    "create",
                    "--yes",
                    "--quiet",
                    "--override-channels",
                    "--channel",
                    "conda-forge",
                ]);
                command.arg("--prefix").arg(prefix);
                command.args(packages.iter().map(|package| format!("{}={}", package.name, package.version)));
                command
            }
            None if cfg!(all(target_os = "linux", target_arch = "x86_64")) => {
                let mut command = Command::new(conda_fetch()?);
                command.arg(prefix);
                for Package { name, version, build, sha256 } in packages {
                    command.arg(format!("linux-64/{name}-{version}-{build}")).arg(sha256);
                }
                command
            }
            None => return Err(Error::NeedsCondaClient(name.into())),
        };
        run(&format!("downloading {name}"), &mut command)
    })
}

/// Builds the Go program `package@version` as the tool `name`, which must change when the version does.
pub fn go_install(name: &str, package: &str) -> Result<PathBuf, Error> {
    cached(&cache_dir()?, name, |prefix| {
        let mut command = go()?;
        run(&format!("building {name}"), command.args(["install", package]).env("GOBIN", prefix.join("bin")))
    })
}

/// Installs the tool `name` by calling `build` with a directory, which it must make and give a `bin`.
pub fn install(name: &str, build: impl FnOnce(&Path) -> Result<(), Error>) -> Result<PathBuf, Error> {
    cached(&cache_dir()?, name, build)
}

/// A `go` command: the one on `PATH` if it is new enough, else a pinned one.
pub fn go() -> Result<Command, Error> {
    let new_enough = |go: &PathBuf| {
        let output = Command::new(go).args(["env", "GOVERSION"]).output();
        output.is_ok_and(|output| go_minor(&String::from_utf8_lossy(&output.stdout)) >= Some(OLDEST_GO_MINOR))
    };
    let mut command = match on_path("go").filter(new_enough) {
        Some(go) => Command::new(go),
        None => {
            let root = conda(&format!("go-{}", GO.version), &[GO])?.with_file_name("go");
            let mut command = Command::new(root.join("bin/go"));
            command.env("GOROOT", root);
            command
        }
    };
    command.env("CGO_ENABLED", "0");
    Ok(command)
}

/// A `cargo` command that does not inherit the variables which cargo set for this program. Build scripts watch
/// some of them, so they would cause needless rebuilds.
pub fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    for (name, _) in env::vars_os() {
        let prefixes = ["CARGO_PKG_", "CARGO_MANIFEST_", "CARGO_BIN_", "CARGO_CRATE_", "OUT_DIR"];
        if prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command
}

/// Builds the small conda client in `tests/conda-fetch`.
fn conda_fetch() -> Result<PathBuf, Error> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("conda-fetch");
    let target = source.join("target");
    let mut command = cargo();
    command.args(["build", "--locked", "--quiet", "--target-dir"]).arg(&target).current_dir(source);
    run("building conda-fetch, since no conda client is on PATH", &mut command)?;
    Ok(target.join("debug/conda-fetch"))
}

fn cache_dir() -> Result<PathBuf, Error> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user_cache = || variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let dir = variable("KUBEBUS_CACHE_DIR").or_else(|| Some(user_cache()?.join("kubebus")));
    let dir = dir.ok_or(Error::NoCache)?.join("tools");
    std::path::absolute(&dir).map_err(|source| Error::Cache { path: dir, source })
}

/// Runs `install` unless it has once run to its end. What an interrupted run left is removed first.
fn cached(
    cache: &Path,
    name: &str,
    install: impl FnOnce(&Path) -> Result<(), Error>,
) -> Result<PathBuf, Error> {
    let prefix = cache.join(name);
    let marker = prefix.join("installed");
    if !marker.exists() {
        let unwritable = |source| Error::Cache { path: prefix.clone(), source };
        let _lock = lock(cache, name).map_err(unwritable)?;
        if !marker.exists() {
            if prefix.exists() {
                fs::remove_dir_all(&prefix).map_err(unwritable)?;
            }
            progress(&format!("installing {name} into {}, once", cache.display()));
            install(&prefix)?;
            fs::write(marker, "").map_err(unwritable)?;
            progress(&format!("installed {name}"));
        }
    }
    Ok(prefix.join("bin"))
}

fn lock(cache: &Path, name: &str) -> io::Result<File> {
    fs::create_dir_all(cache)?;
    let file = File::create(cache.join(format!("{name}.lock")))?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            progress(&format!("waiting for another install of {name}"));
            file.lock()?;
        }
        Err(TryLockError::Error(error)) => return Err(error),
    }
    Ok(file)
}

/// Runs one step of an install, and reports its progress on standard error.
pub fn run(step: &str, command: &mut Command) -> Result<(), Error> {
    let failed = |cause: String| Error::Step { step: step.into(), cause };
    progress(step);
    let child = command.stdin(Stdio::null()).stdout(io::stderr()).spawn();
    let mut child = child.map_err(|error| failed(format!("{}: {error}", command.get_program().display())))?;
    let (start, mut next_report) = (Instant::now(), PROGRESS_EVERY);
    loop {
        match child.try_wait().map_err(|error| failed(error.to_string()))? {
            Some(status) if status.success() => return Ok(()),
            Some(status) => return Err(failed(status.to_string())),
            None => std::thread::sleep(Duration::from_millis(100)),
        }
        if start.elapsed() >= next_report {
            progress(&format!("still {step} ({} s)", next_report.as_secs()));
            next_report += PROGRESS_EVERY;
        }
    }
}

/// Writes past the test harness, which would swallow `eprintln!`.
fn progress(message: &str) {
    let _ = writeln!(io::stderr(), "sandbox: {message}");
}

fn on_path(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(program)).find(|path| path.is_file())
}

fn go_minor(version: &str) -> Option<u32> {
    version.strip_prefix("go1.")?.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[test]
    fn go_versions_are_read_as_numbers() {
        let minors = ["go1.26.3\n", "go1.9", "go1.27rc1", "devel", ""].map(go_minor);
        assert_eq!(minors, [Some(26), Some(9), Some(27), None, None]);
    }

    #[test]
    fn racing_installs_run_once() {
        let (cache, runs) = (tempfile::tempdir().unwrap(), AtomicUsize::new(0));
        let install = |prefix: &Path| {
            runs.fetch_add(1, Ordering::SeqCst);
            std::thread::sleep(Duration::from_millis(50));
            fs::create_dir_all(prefix.join("bin")).unwrap();
            Ok(())
        };
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| assert!(cached(cache.path(), "example", install).unwrap().is_dir()));
            }
        });
        assert_eq!(runs.into_inner(), 1);
    }

    #[test]
    fn a_failed_install_is_done_again_from_nothing() {
        let cache = tempfile::tempdir().unwrap();
        let failed = cached(cache.path(), "example", |prefix| {
            fs::create_dir_all(prefix.join("half")).unwrap();
            run("unpacking", &mut Command::new("false"))
        });
        assert!(failed.unwrap_err().to_string().starts_with("unpacking failed: exit status: 1"));
        let bin = cached(cache.path(), "example", |prefix| {
            assert!(!prefix.exists());
            fs::create_dir_all(prefix.join("bin")).unwrap();
            Ok(())
        });
        assert!(bin.unwrap().is_dir());
    }
}
