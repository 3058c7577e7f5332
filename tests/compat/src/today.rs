//! What is built from the working tree.

use std::error::Error;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use kubebus_sandbox::tools;
use tempfile::TempPath;

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

pub struct Today {
    kubebus: TempPath,
}

impl Today {
    pub fn build() -> Result<Self, Box<dyn Error>> {
        // Naming this program too keeps the features that its dependencies were just compiled with.
        let built = tools::cargo_build(&["--bin=kubebus", "--example=compat"], "kubebus")?;
        Ok(Self { kubebus: private_copy(&built, "kubebus-new-") })
    }

    pub fn given(kubebus: &Path) -> Result<Self, String> {
        if !kubebus.is_file() {
            return Err(format!("--kubebus {}: no such file", kubebus.display()));
        }
        Ok(Self { kubebus: private_copy(kubebus, "kubebus-new-") })
    }

    pub fn kubebus(&self) -> &Path {
        &self.kubebus
    }
}

/// Compiles a program's source against today's crates. The compiler prints its own errors.
pub fn compile(source: &str) -> Result<TempPath, tools::Error> {
    let folder = repository().join("tests/compat/old-program/target");
    fs::create_dir_all(&folder).expect("make a folder for the program");
    // Two parts that run at once would otherwise compile each other's program.
    let lock = File::create(folder.join("lock")).expect("make a lock file");
    lock.lock().expect("lock the folder");
    fs::write(folder.join("program.rs"), source).expect("write the program");
    let targets = ["--example=old-program", "--features=kubebus-old-program/written"];
    Ok(private_copy(&tools::cargo_build(&targets, "old-program")?, "old-program-"))
}

/// A copy that no later build replaces. It is removed when dropped.
fn private_copy(program: &Path, prefix: &str) -> TempPath {
    // The temporary directory may forbid running programs, and this program's own cannot.
    let this = std::env::current_exe().expect("find this program");
    let folder = this.parent().expect("a program is in a directory");
    let copy = tempfile::Builder::new().prefix(prefix).tempfile_in(folder).expect("make a file");
    let copy = copy.into_temp_path();
    fs::copy(program, &copy).expect("copy a program");
    copy
}
