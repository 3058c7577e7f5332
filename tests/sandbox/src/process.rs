//! One child process and its log.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;

use crate::site::{Site, read_lossy, tail};
use crate::wait::{Outcome, PATIENCE, Patience};

/// Linux reports CPU time in hundredths of a second on every common architecture.
const TICK: Duration = Duration::from_millis(10);

/// A child process of the sandbox. Dropping it kills it.
#[derive(Debug)]
pub struct Process {
    name: String,
    pid: u32,
    child: Mutex<Child>,
    log: PathBuf,
}

/// What a command printed, and how it ended.
#[derive(Debug)]
pub struct Output {
    /// The exit code; `None` if a signal ended it.
    pub code: Option<i32>,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Output {
    /// The standard output of a command that must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.code == Some(0), "exit code {:?}\n{}{}", self.code, self.stdout, self.stderr);
        self.stdout
    }
}

impl Process {
    /// Starts `command`, with both of its outputs in one log.
    pub(crate) fn spawn(site: &Site, name: &str, command: &mut Command) -> Self {
        Self::spawn_with(site, name, command, None)
    }

    /// Runs `command` to its end.
    pub(crate) async fn output(site: &Site, name: &str, command: &mut Command) -> Output {
        let stdout = site.fresh_path("", "stdout");
        let process = Self::spawn_with(site, name, command, Some(&stdout));
        let code = process.exited().await.code();
        Output { code, stdout: read_lossy(&stdout), stderr: process.log() }
    }

    fn spawn_with(site: &Site, name: &str, command: &mut Command, stdout: Option<&Path>) -> Self {
        let log = site.fresh_path("logs", &format!("{name}.log"));
        let open = |path: &Path| File::options().create(true).append(true).open(path).expect("open a log");
        command.stdin(Stdio::null()).stdout(open(stdout.unwrap_or(&log))).stderr(open(&log));
        let child = command.process_group(site.process_group()).spawn();
        let child =
            child.unwrap_or_else(|error| panic!("start {}: {error}", command.get_program().display()));
        Self { name: name.into(), pid: child.id(), child: Mutex::new(child), log }
    }

    /// The name that its log goes by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// How it ended; `None` while it runs or is paused.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child.lock().try_wait().expect("poll a child")
    }

    /// Whether it has not ended.
    pub fn is_running(&self) -> bool {
        self.exit_status().is_none()
    }

    /// Waits for it to end.
    pub async fn exited(&self) -> ExitStatus {
        let what = format!("{} to exit", self.name);
        let mut patience = Patience::new(&what, PATIENCE);
        loop {
            if let Some(status) = patience.attempt(async { self.exit_status() }).await {
                return status;
            }
        }
    }

    /// SIGKILL. It is gone when this returns.
    pub fn kill(&self) {
        let mut child = self.child.lock();
        let _ = child.kill();
        let _ = child.wait();
    }

    /// SIGTERM, then waits for it to end.
    pub async fn terminate(&self) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        self.resume();
        self.exited().await
    }

    /// SIGSTOP: it freezes with its connections open.
    pub fn pause(&self) {
        self.signal(Signal::SIGSTOP);
    }

    /// SIGCONT.
    pub fn resume(&self) {
        self.signal(Signal::SIGCONT);
    }

    /// Sends a signal, unless it has ended.
    pub fn signal(&self, signal: Signal) {
        // The id cannot be reused until the child is reaped, which needs this lock.
        let mut child = self.child.lock();
        if matches!(child.try_wait(), Ok(None)) {
            kill(Pid::from_raw(self.pid.cast_signed()), signal).expect("signal a child");
        }
    }

    /// All that it has printed.
    pub fn log(&self) -> String {
        read_lossy(&self.log)
    }

    /// The file behind [`log`](Self::log).
    pub fn log_path(&self) -> &Path {
        &self.log
    }

    /// Waits for a log line that contains `text`, and returns the first one.
    pub async fn logged(&self, text: &str) -> String {
        let find = || async { self.log().lines().find(|line| line.contains(text)).map(str::to_owned) };
        self.until(&format!("log {text:?}"), find).await
    }

    /// Waits for a probe to succeed, but fails at once if the process has ended.
    pub(crate) async fn until<O: Outcome, F: Future<Output = O>>(
        &self,
        what: &str,
        mut probe: impl FnMut() -> F,
    ) -> O::Value {
        let what = format!("{} to {what}", self.name);
        let mut patience = Patience::new(&what, PATIENCE);
        loop {
            // Read first, so that its last words still count.
            let ended = self.exit_status();
            if let Some(value) = patience.attempt(probe()).await {
                return value;
            }
            if let Some(status) = ended {
                panic!("waited for {what}, but it ended ({status}):\n{}", tail(&self.log()));
            }
        }
    }

    /// The program that it runs, as the kernel reports it. Linux only, and only while it runs.
    pub fn program(&self) -> PathBuf {
        fs::read_link(format!("/proc/{}/exe", self.pid))
            .unwrap_or_else(|error| panic!("find the program of {}: {error}", self.name))
    }

    /// Its resident memory in bytes. Linux only, and only while it runs.
    pub fn rss(&self) -> u64 {
        self.memory("VmRSS:")
    }

    /// The most resident memory that it has had, in bytes. Linux only, and only while it runs.
    pub fn peak_rss(&self) -> u64 {
        self.memory("VmHWM:")
    }

    /// The user and system CPU time that it has used. Linux only, and only while it runs.
    pub fn cpu_time(&self) -> Duration {
        let stat = self.proc_file("stat");
        // The command's name, in brackets, may hold spaces. After it, utime and stime are the 12th and 13th.
        let fields = stat.rsplit_once(')').expect("a command name").1.split_whitespace();
        TICK * fields.skip(11).take(2).map(|ticks| ticks.parse::<u32>().expect("a tick count")).sum::<u32>()
    }

    fn memory(&self, field: &str) -> u64 {
        let status = self.proc_file("status");
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
        let kibibytes = value.and_then(|value| value.parse::<u64>().ok());
        kibibytes.unwrap_or_else(|| panic!("{} has no {field}", self.name)) * 1024
    }

    fn proc_file(&self, name: &str) -> String {
        assert!(self.is_running(), "{} has ended, so it cannot be measured", self.name);
        let path = format!("/proc/{}/{name}", self.pid);
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("read {path}: {error}"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A command for `program` that inherits nothing which could point it away from the sandbox.
pub(crate) fn isolated(program: &Path) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        let ours = ["KUBE", "NATS_", "OTEL_", "ETCD_"].iter().any(|prefix| upper.starts_with(prefix));
        if ours || upper.ends_with("_PROXY") {
            command.env_remove(name);
        }
    }
    command
}
