//! An earlier release, built from git history into the tool cache.
//!
//! It has a source tree and a target directory of its own. Cargo could not tell its crates from today's in a
//! shared one, since their names, versions and relative paths may all be the same.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use kubebus_sandbox::tools::{self, Error};

use crate::today::repository;

pub struct Release {
    pub number: u32,
    dir: PathBuf,
}

impl Release {
    /// Builds it, unless the cache has it.
    pub fn build(number: u32, commit: &str) -> Result<Self, Error> {
        let bin = tools::install(&format!("kubebus-{commit}"), |dir| {
            let release = Self { number, dir: dir.into() };
            release.check_out(commit)?;
            release.compile()
        })?;
        Ok(Self { number, dir: bin.parent().expect("bin is in a directory").into() })
    }

    /// Its `kubebus` binary, under a name that shows in logs and in `ps`.
    pub fn kubebus(&self) -> PathBuf {
        self.dir.join("bin/kubebus-old")
    }

    /// Its Rust example, compiled against its own crates.
    pub fn rust_example(&self) -> PathBuf {
        self.dir.join("bin/my-pod-counter-old")
    }

    /// A path in its source tree.
    pub fn source(&self, path: &str) -> PathBuf {
        self.dir.join("source").join(path)
    }

    /// The directory with the rustdoc JSON of its libraries.
    pub fn api(&self) -> PathBuf {
        self.dir.join("api")
    }

    fn check_out(&self, commit: &str) -> Result<(), Error> {
        let step = format!("checking out release {}", self.number);
        let found = git().args(["cat-file", "-e", &format!("{commit}^{{commit}}")]).output();
        if !found.is_ok_and(|output| output.status.success()) {
            let cause = format!(
                "git does not have the commit {commit}. This needs a clone with its history: in a shallow one, \
                 run `git fetch --unshallow`"
            );
            return Err(Error::Step { step, cause });
        }
        let source = self.source("");
        fs::create_dir_all(&source).map_err(|source| self.unwritable(source))?;
        let archive = self.dir.join("source.tar");
        tools::run(&step, git().args(["archive", commit, "--output"]).arg(&archive))?;
        tools::run("unpacking it", Command::new("tar").arg("-xf").arg(&archive).current_dir(source))
    }

    fn compile(&self) -> Result<(), Error> {
        let target = self.dir.join("target");
        let built = target.join("debug");
        copy_dependencies(&built).map_err(|source| self.unwritable(source))?;

        let mut cargo = tools::cargo();
        // Naming an example gives the dependencies the features that they have in today's tests.
        cargo.args(["build", "--locked", "--bin=kubebus", "--example=my-pod-counter"]);
        cargo
            .current_dir(self.source(""))
            .env("CARGO_TARGET_DIR", &target)
            .env("CARGO_BUILD_BUILD_DIR", &target)
            .env("CARGO_INCREMENTAL", "0")
            .env("RUSTC_WORKSPACE_WRAPPER", repository().join("tests/compat/rustc-and-rustdoc"))
            .env("KUBEBUS_API_DIR", self.api());
        tools::run(&format!("building release {}", self.number), &mut cargo)?;

        let keep_programs = || {
            fs::create_dir(self.dir.join("bin"))?;
            fs::rename(built.join("kubebus"), self.kubebus())?;
            fs::rename(built.join("examples/my-pod-counter"), self.rust_example())?;
            fs::remove_dir_all(&target)
        };
        keep_programs().map_err(|source| self.unwritable(source))
    }

    fn unwritable(&self, source: io::Error) -> Error {
        Error::Cache { path: self.dir.clone(), source }
    }
}

fn git() -> Command {
    let mut git = Command::new("git");
    git.current_dir(repository());
    git
}

/// Copies the compiled third-party crates from this program's own target directory. Cargo reuses those whose
/// version, features and flags match, and compiles the rest.
fn copy_dependencies(to: &Path) -> io::Result<()> {
    let program = std::env::current_exe()?;
    let from = program.ancestors().nth(2).expect("this program is in PROFILE/examples");
    for folder in [".fingerprint", "build", "deps"] {
        fs::create_dir_all(to.join(folder))?;
        for entry in fs::read_dir(from.join(folder)).into_iter().flatten() {
            let path = entry?.path();
            let name = path.file_name().unwrap_or_default();
            let is_ours = name.to_string_lossy().contains("kubebus");
            let is_program = path.is_file() && path.extension().is_none();
            if !is_ours && !is_program {
                copy_with_times(&path, &to.join(folder).join(name))?;
            }
        }
    }
    Ok(())
}

/// Cargo judges by modification times whether a crate is up to date.
fn copy_with_times(from: &Path, to: &Path) -> io::Result<()> {
    if from.is_dir() {
        fs::create_dir(to)?;
        for entry in fs::read_dir(from)? {
            let entry = entry?;
            copy_with_times(&entry.path(), &to.join(entry.file_name()))?;
        }
        return Ok(());
    }
    fs::copy(from, to)?;
    File::open(to)?.set_modified(from.metadata()?.modified()?)
}
