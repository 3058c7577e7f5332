//! Running a command for one term.

use std::{
    ffi::OsString,
    io::{self, IsTerminal},
    os::unix::process::ExitStatusExt,
    path::Path,
    process::{ExitStatus, Stdio},
};

use futures::future::select_all;
use kubebus_runtime::{
    election::{Leadership, Pool},
    telemetry::die_with_parent,
};
use nix::{
    sys::signal::Signal::{self, *},
    unistd::{AccessFlags, access},
};
use tokio::{
    process::{Child, Command},
    signal::unix::{self, SignalKind},
};

use crate::{Error, watchdog::Watchdog};

/// The signals that are passed on to the command.
pub(crate) struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    pub fn catch() -> io::Result<Self> {
        let catch = |signal| Ok((signal, unix::signal(SignalKind::from_raw(signal as i32))?));
        [SIGTERM, SIGINT, SIGQUIT, SIGHUP, SIGUSR1, SIGUSR2]
            .map(catch)
            .into_iter()
            .collect::<io::Result<_>>()
            .map(Self)
    }

    async fn next(&mut self) -> Signal {
        let caught = self.0.iter_mut().map(|(signal, stream)| {
            Box::pin(async move {
                stream.recv().await;
                *signal
            })
        });
        select_all(caught).await.0
    }

    /// Waits for a signal that asks for an end, and discards the others.
    pub async fn ending(&mut self) {
        while !is_ending(self.next().await) {}
    }
}

fn is_ending(signal: Signal) -> bool {
    matches!(signal, SIGTERM | SIGINT | SIGQUIT)
}

/// A program and its arguments.
pub(crate) struct Program<'a> {
    name: &'a OsString,
    arguments: &'a [OsString],
}

impl<'a> Program<'a> {
    /// Checks that the program can be started, so that a standby does not learn otherwise at a failover.
    pub fn find(words: &'a [OsString]) -> Result<Option<Self>, Error> {
        let Some((name, arguments)) = words.split_first() else { return Ok(None) };
        let program = Self { name, arguments };
        let runnable = |path: &Path| match path.metadata()?.is_file() {
            true => access(path, AccessFlags::X_OK).map_err(io::Error::from),
            false => Err(io::Error::new(io::ErrorKind::PermissionDenied, "it is not a file")),
        };
        let found = match std::env::var_os("PATH") {
            _ if name.as_encoded_bytes().contains(&b'/') => runnable(Path::new(name)),
            Some(path) if !std::env::split_paths(&path).any(|dir| runnable(&dir.join(name)).is_ok()) => {
                Err(io::Error::new(io::ErrorKind::NotFound, "there is no such program on PATH"))
            }
            _ => Ok(()),
        };
        found.map_err(|error| program.cannot_start(error))?;
        Ok(Some(program))
    }

    fn cannot_start(&self, source: io::Error) -> Error {
        Error::Start { program: format!("{:?}", self.name), source }
    }

    /// Runs it while `leadership` lasts. Gives the status to exit with, or `None` to stand again. Either
    /// way its process group is gone.
    pub async fn run(
        &self,
        pool: &Pool,
        leadership: &Leadership,
        mut watchdog: Watchdog,
        signals: &mut Signals,
    ) -> Result<Option<u8>, Error> {
        let mut deadline = leadership.deadline();
        if watchdog.set_deadline(deadline).await.is_err() || !leadership.is_held() {
            return Ok(None);
        }
        let mut child = self.spawn(pool, leadership, &watchdog).map_err(|error| self.cannot_start(error))?;
        let mut ending = false;
        let exited = loop {
            tokio::select! {
                biased;
                () = leadership.lost() => break false,
                () = watchdog.ended() => break false,
                _ = child.wait() => break !watchdog.may_have_fired(),
                signal = signals.next() => {
                    ending |= is_ending(signal);
                    watchdog.signal(signal);
                }
                () = leadership.deadline_moved(deadline) => {
                    deadline = leadership.deadline();
                    if watchdog.set_deadline(deadline).await.is_err() {
                        break false;
                    }
                }
            }
        };
        if !exited {
            watchdog.signal(SIGTERM);
            let patience = tokio::time::timeout_at(leadership.deadline().min(deadline), child.wait());
            tokio::select! {
                _ = patience => {}
                () = watchdog.ended() => {}
            }
        }
        watchdog.signal(SIGKILL);
        // It may have left the group.
        _ = child.start_kill();
        let status = child.wait().await?;
        watchdog.ended().await;
        tracing::info!("the command ended ({status})");
        Ok((exited || ending).then(|| code(status)))
    }

    fn spawn(&self, pool: &Pool, leadership: &Leadership, watchdog: &Watchdog) -> io::Result<Child> {
        let mut command = Command::new(self.name);
        command
            .args(self.arguments)
            .env("KUBEBUS_POOL", pool.name())
            .env("KUBEBUS_TERM", leadership.term().to_string())
            .env("KUBEBUS_CANDIDATE", leadership.id())
            .process_group(watchdog.group())
            .kill_on_drop(true);
        if let Some(version) = pool.version() {
            command.env("KUBEBUS_POOL_VERSION", version);
        }
        // Reading the terminal from another process group would suspend it.
        if io::stdin().is_terminal() {
            command.stdin(Stdio::null());
        }
        // This covers `lead` and its watchdog being killed together, as `pkill kubebus` would.
        die_with_parent(&mut command).spawn()
    }
}

/// As a shell reports it.
fn code(status: ExitStatus) -> u8 {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    code.and_then(|code| u8::try_from(code).ok()).unwrap_or(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_cannot_start_is_refused_by_name() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for name in ["no-such-program", "/no/such/program", "/", "", file.path().to_str().unwrap()] {
            let error = Program::find(&[name.into()]).err().unwrap().to_string();
            assert!(error.starts_with(&format!("cannot start {name:?}: ")), "{error}");
        }
        assert!(Program::find(&["sh".into()]).unwrap().is_some());
    }

    #[test]
    fn death_by_a_signal_is_reported_as_128_more() {
        assert_eq!([3 << 8, 15].map(|raw| code(ExitStatus::from_raw(raw))), [3, 143]);
    }
}
