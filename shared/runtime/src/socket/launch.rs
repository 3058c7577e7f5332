//! `kubebus run`: starting the worker or waiting for it, and running a replica for as long as it answers.

use std::{
    ffi::OsString,
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    process::Stdio,
    sync::Arc,
    time::Duration,
};

use kubebus_bus::{Host, duration_within};
use kubebus_protocol::Name;
use kubebus_telemetry::Check;
use tempfile::TempDir;
use tokio::{
    net::{UnixListener, unix::OwnedWriteHalf},
    process::{Child, Command},
    time::{sleep, timeout},
};

use super::{
    connection::{Connection, GONE, Lines},
    hello::declare,
};
use crate::api::{Failure, Process, Webhooks};

const USUAL_START: Duration = Duration::from_secs(10);
/// A worker that has not said hello by then is taken to hang.
const LONGEST_START: Duration = Duration::from_secs(120);
/// How long a worker gets to exit once its socket has closed.
const EXIT_TIME: Duration = Duration::from_secs(2);

/// The flags of `kubebus run`.
#[derive(clap::Args)]
#[group(skip)]
pub struct Run {
    /// The worker's name, which is its identity on the bus and in the cluster
    name: Name,
    /// The worker's program and its arguments
    #[arg(last = true, required_unless_present = "socket", value_name = "COMMAND")]
    command: Vec<OsString>,
    /// Where to listen for a worker that is started in another way, as in a sidecar
    #[arg(long, env = "KUBEBUS_SOCKET", value_name = "PATH")]
    socket: Option<PathBuf>,
    /// How long the worker may take over one pass or clean-up
    #[arg(long, env = "KUBEBUS_JOB_TIMEOUT", default_value = "60s", value_name = "DURATION", value_parser = duration_within("100ms"..="60s"))]
    job_timeout: Duration,
    /// How long the worker may be silent before this replica ends
    #[arg(long, env = "KUBEBUS_WORKER_TIMEOUT", default_value = "10s", value_name = "DURATION", value_parser = duration_within("1s"..="24h"))]
    worker_timeout: Duration,
    /// Print the Helm chart's values that admit this worker, and exit
    #[arg(long, env = "KUBEBUS_PRINT_VALUES")]
    print_values: bool,
    #[command(flatten)]
    webhooks: Webhooks,
    #[command(flatten)]
    process: Process,
}

impl Run {
    /// Runs one replica until SIGTERM or SIGINT, or fails when its worker does.
    pub async fn run(self) -> Result<(), Failure> {
        if !self.print_values {
            return self.process.clone().run(self.name.as_str(), async |host| self.serve(host).await).await;
        }
        // Standard output is for the values.
        let mut started = Started::new(&self, io::stderr().into())?;
        let (hello, ..) =
            timeout(LONGEST_START, started.hello()).await.or(Err("the worker said no hello"))??;
        let (worker, _) =
            declare(self.name.as_str(), &hello, &Arc::new(Connection::new(self.job_timeout).0))?;
        Ok(io::stdout().write_all(worker.chart_values().as_bytes())?)
    }

    async fn serve(&self, mut host: Host) -> Result<(), Failure> {
        let mut started = Started::new(self, Stdio::inherit())?;
        let answering = host.health.check(format!("{}: worker", self.name));
        let path = started.path.clone();
        let (hello, lines, socket) = tokio::select! {
            greeted = started.hello() => greeted?,
            never = report_waiting(&answering, &path) => match never {},
            () = host.shutdown.cancelled() => return Ok(()),
        };
        let (connection, queued) = Connection::new(self.job_timeout);
        let connection = Arc::new(connection);
        let (worker, remote) = declare(self.name.as_str(), &hello, &connection)?;
        answering.pass();

        let signalled = host.shutdown.clone();
        host.shutdown = signalled.child_token();
        let stop = host.shutdown.clone();
        let mut replica = std::pin::pin!(self.webhooks.serve(host, worker, remote));
        let lost = tokio::select! {
            ended = &mut replica => Err(ended),
            why = connection.serve(lines, socket, queued, self.worker_timeout) => Ok(why),
            why = started.exit() => Ok(why),
        };
        connection.close();
        stop.cancel();
        let mut why = match lost {
            Ok(why) => why,
            Err(ended) => {
                started.exit_soon().await;
                return ended;
            }
        };
        answering.wait(&why);
        // This gives up the claims.
        replica.await?;
        if why == GONE {
            why = started.exit_soon().await.unwrap_or(why);
        }
        // Ctrl-C, and the end of a pod, reach the worker too.
        if signalled.is_cancelled() { Ok(()) } else { Err(why.into()) }
    }
}

async fn report_waiting(check: &Check, path: &Path) -> std::convert::Infallible {
    let why = format!("waiting for the worker's hello on {}", path.display());
    check.wait(&why);
    sleep(USUAL_START).await;
    check.fail(&why);
    sleep(LONGEST_START - USUAL_START).await;
    check.stuck(&why);
    std::future::pending().await
}

/// The socket, and the worker's process if it is ours. Dropping this kills that process.
struct Started {
    listener: Option<UnixListener>,
    path: PathBuf,
    child: Option<Child>,
    _folder: Option<TempDir>,
}

impl Started {
    fn new(run: &Run, stdout: Stdio) -> Result<Self, String> {
        let (path, folder) = match &run.socket {
            Some(path) => (path.clone(), None),
            None => {
                let mut folder = tempfile::Builder::new();
                let folder = folder.prefix("kubebus-").permissions(Permissions::from_mode(0o700)).tempdir();
                let folder = folder
                    .map_err(|error| format!("cannot make a socket: {error}; name a place with --socket"))?;
                (folder.path().join("socket"), Some(folder))
            }
        };
        let listener =
            listen(&path).map_err(|error| format!("cannot listen on {}: {error}", path.display()))?;
        let child = run.command.split_first().map(|(program, arguments)| {
            let mut command = Command::new(program);
            command.args(arguments).env("KUBEBUS_SOCKET", &path).stdout(stdout).kill_on_drop(true);
            command.spawn().map_err(|error| format!("cannot start {}: {error}", program.display()))
        });
        Ok(Self { listener: Some(listener), path, child: child.transpose()?, _folder: folder })
    }

    /// The worker's first line, and its connection. No second worker can connect afterwards.
    async fn hello(&mut self) -> Result<(String, Lines, OwnedWriteHalf), String> {
        let listener = self.listener.take().ok_or(GONE)?;
        let greeting = async {
            let accepted =
                listener.accept().await.map_err(|error| format!("cannot accept the worker: {error}"));
            let (reader, writer) = accepted?.0.into_split();
            let mut lines = Lines::new(reader);
            Ok((lines.next().await?.1, lines, writer))
        };
        tokio::select! {
            biased;
            greeted = greeting => greeted,
            why = self.exit() => Err(format!("{why}, before it said hello")),
        }
    }

    /// Waits for the process to end, and says how it did.
    async fn exit(&mut self) -> String {
        let Some(child) = &mut self.child else { return std::future::pending().await };
        child
            .wait()
            .await
            .map_or_else(|error| error.to_string(), |status| format!("the worker ended with {status}"))
    }

    async fn exit_soon(&mut self) -> Option<String> {
        self.child.as_ref()?;
        timeout(EXIT_TIME, self.exit()).await.ok()
    }
}

/// A socket that an earlier run left is replaced, and no other file is. The group may connect, as a pod's
/// containers share one.
fn listen(path: &Path) -> io::Result<UnixListener> {
    if fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket()) {
        fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o660))?;
    Ok(listener)
}
