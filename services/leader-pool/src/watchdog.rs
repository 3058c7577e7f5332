//! The watchdog: a small process that leads the command's process group, and kills the group at the
//! deadline or when `kubebus lead` dies. So the command stops even if `lead` is killed or paused.
//!
//! `lead` writes lines to it. An empty line sets the watchdog's clock to zero, and is answered. A number is
//! the deadline, in milliseconds on that clock. `lead` starts its own clock only after the answer, so a slow
//! pipe can make the watchdog fire early, but never late.

use std::{io, process::Stdio, time::Duration};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::{Pid, getpgrp, getpid},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStdin, Command},
    signal::unix::{SignalKind, signal},
    time::Instant,
};

/// The hidden subcommand that must call [`run`]. It keeps the name that it had in the first release.
pub const SUBCOMMAND: &str = "lead-guard";

/// How early the watchdog's clock may be.
const TOLERANCE: Duration = Duration::from_millis(20);
const START_TIME: Duration = Duration::from_secs(60);

/// Watches this process's group. It returns only if it cannot.
pub async fn run() -> io::Result<()> {
    use Signal::*;
    if getpgrp() != getpid() {
        return Err(io::Error::other("only `kubebus lead` starts this"));
    }
    // What is sent to the group is meant for the command.
    for caught in [SIGTERM, SIGINT, SIGQUIT, SIGHUP, SIGUSR1, SIGUSR2, SIGTSTP, SIGTTIN, SIGTTOU] {
        _ = signal(SignalKind::from_raw(caught as i32))?;
    }
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    let mut answers = tokio::io::stdout();
    let mut zero = Instant::now();
    let mut deadline = None;
    loop {
        let line = match deadline {
            Some(deadline) => tokio::time::timeout_at(deadline, lines.next_line()).await.unwrap_or(Ok(None)),
            None => lines.next_line().await,
        };
        let Ok(Some(line)) = line else { break };
        match line.parse() {
            Ok(milliseconds) => deadline = zero.checked_add(Duration::from_millis(milliseconds)),
            Err(_) => {
                zero = Instant::now();
                _ = answers.write_all(b"\n").await;
                _ = answers.flush().await;
            }
        }
    }
    // Run by hand, it is given no deadline, and the group may be a shell's pipeline.
    if deadline.is_some() {
        killpg(getpid(), SIGKILL)?;
    }
    Ok(())
}

/// A running watchdog. Dropping it kills its group.
pub(crate) struct Watchdog {
    process: Child,
    lines: ChildStdin,
    group: Pid,
    zero: Instant,
    /// The most by which its clock is early.
    error: Duration,
    deadline: Instant,
}

impl Watchdog {
    pub async fn start() -> io::Result<Self> {
        // Unlike the program's path, this still works once an upgrade has replaced the file.
        let program =
            if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
        let mut process = Command::new(program)
            .arg0("kubebus")
            .arg(SUBCOMMAND)
            .env("TOKIO_WORKER_THREADS", "1")
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let group = process.id().and_then(|id| i32::try_from(id).ok()).map(Pid::from_raw);
        let (Some(group), Some(lines), Some(mut answers)) =
            (group, process.stdin.take(), process.stdout.take())
        else {
            return Err(io::Error::other("the watchdog ended at once"));
        };
        let now = Instant::now();
        let mut watchdog = Self { process, lines, group, zero: now, error: Duration::MAX, deadline: now };
        for _ in 0..20 {
            let asked = Instant::now();
            watchdog.lines.write_all(b"\n").await?;
            tokio::time::timeout(START_TIME, answers.read_u8()).await??;
            watchdog.zero = Instant::now();
            watchdog.error = asked.elapsed();
            if watchdog.error < TOLERANCE {
                break;
            }
        }
        Ok(watchdog)
    }

    /// The process group for the command to join.
    pub fn group(&self) -> i32 {
        self.group.as_raw()
    }

    pub async fn set_deadline(&mut self, deadline: Instant) -> io::Result<()> {
        if self.may_have_fired() && self.deadline > self.zero {
            return Err(io::ErrorKind::TimedOut.into());
        }
        self.deadline = deadline;
        let line = format!("{}\n", deadline.saturating_duration_since(self.zero).as_millis());
        tokio::time::timeout_at(deadline, self.lines.write_all(line.as_bytes())).await?
    }

    /// Whether the last deadline that it was given has come.
    pub fn may_have_fired(&self) -> bool {
        self.deadline.saturating_duration_since(Instant::now()) <= self.error + Duration::from_millis(1)
    }

    pub async fn ended(&mut self) {
        _ = self.process.wait().await;
    }

    /// Signals the group. Its id is not reused while the watchdog or the command has not been waited for.
    pub fn signal(&self, signal: Signal) {
        _ = killpg(self.group, signal);
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if self.process.id().is_some() {
            self.signal(Signal::SIGKILL);
        }
    }
}
