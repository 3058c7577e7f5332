//! A sandbox's directory and process group, which outlive neither it nor the program that made it.
//!
//! Two shells wait on pipes that only this program holds. However it ends, SIGKILL included, the pipes close:
//! one shell kills the process group, which takes grandchildren too, and the other removes the directory.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};

/// SIGHUP is ignored because the kernel sends it to an orphaned group that has a stopped member.
const KILL_GROUP: &str = "trap '' HUP INT TERM; read -r _; kill -s KILL 0";
/// The second pass catches files that a dying server wrote during the first.
const REMOVE_DIRECTORY: &str = r#"trap '' HUP INT TERM; read -r _; rm -rf "$1"; sleep 1; rm -rf "$1""#;
const TAIL_LINES: usize = 25;
const TAIL_WIDTH: usize = 400;

pub(crate) struct Site {
    dir: PathBuf,
    group_leader: Child,
    sweeper: Child,
    serial: AtomicUsize,
}

impl Site {
    pub(crate) fn new() -> Self {
        let dir = tempfile::Builder::new().prefix("kubebus-").tempdir().expect("make a directory").keep();
        fs::create_dir(dir.join("logs")).expect("make the log directory");
        let (group_leader, sweeper) = (guard(KILL_GROUP, &dir), guard(REMOVE_DIRECTORY, &dir));
        Self { dir, group_leader, sweeper, serial: AtomicUsize::new(0) }
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    pub(crate) fn process_group(&self) -> i32 {
        self.group_leader.id().cast_signed()
    }

    /// A path in `folder` that was never given out before. Such paths sort by age.
    pub(crate) fn fresh_path(&self, folder: &str, name: &str) -> PathBuf {
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
        self.dir.join(folder).join(format!("{:03}-{name}", self.serial.fetch_add(1, Ordering::Relaxed)))
    }

    pub(crate) fn write(&self, name: &str, contents: &str) -> PathBuf {
        let path = self.fresh_path("", name);
        fs::write(&path, contents).unwrap_or_else(|error| panic!("write {}: {error}", path.display()));
        path
    }

    pub(crate) fn print_log_tails(&self) {
        let entries = fs::read_dir(self.dir.join("logs")).into_iter().flatten().flatten();
        let mut logs: Vec<_> = entries.map(|entry| entry.path()).collect();
        logs.sort();
        for log in logs {
            let tail = tail(&read_lossy(&log));
            if !tail.is_empty() {
                eprintln!("----- end of {} -----\n{tail}", log.file_name().unwrap_or_default().display());
            }
        }
    }

    fn keep_logs(&self, folder: &Path) {
        let target = folder.join(self.dir.file_name().unwrap_or_default());
        match copy_dir(&self.dir.join("logs"), &target) {
            Ok(()) => eprintln!("the sandbox's logs are in {}", target.display()),
            Err(error) => eprintln!("cannot keep the logs in {}: {error}", target.display()),
        }
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        // Waiting closes the pipe first.
        let _ = self.group_leader.wait();
        if std::thread::panicking() {
            self.print_log_tails();
        }
        if let Some(folder) = std::env::var_os("KUBEBUS_SANDBOX_LOGS") {
            self.keep_logs(Path::new(&folder));
        }
        if fs::remove_dir_all(&self.dir).is_ok() {
            let _ = self.sweeper.kill();
        }
        let _ = self.sweeper.wait();
    }
}

fn guard(script: &str, dir: &Path) -> Child {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", script, "kubebus-sandbox"]).arg(dir).process_group(0);
    shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().expect("start /bin/sh")
}

/// A file's text; empty if there is no such file.
pub(crate) fn read_lossy(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

pub(crate) fn tail(text: &str) -> String {
    let skipped = text.lines().count().saturating_sub(TAIL_LINES);
    let lines = text.lines().skip(skipped).map(|line| line.chars().take(TAIL_WIDTH).collect::<String>());
    lines.collect::<Vec<_>>().join("\n")
}

pub(crate) fn copy_dir(from: &Path, to: &Path) -> std::io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let target = to.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            copy_dir(&entry.path(), &target)?;
        } else {
            fs::copy(entry.path(), target)?;
        }
    }
    Ok(())
}
