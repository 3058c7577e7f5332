//! The sandbox and its builder.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use serde_json::json;

use crate::api::Api;
use crate::control_plane::{ControlPlane, ControlPlaneOptions};
use crate::nats::{Nats, NatsOptions};
use crate::pki::{Authority, Certificate};
use crate::process::Output;
use crate::service::{Launch, Service};
use crate::site::Site;
use crate::tools;

/// What a sandbox runs. By default: etcd, the API server, and one NATS server with JetStream.
#[derive(Clone, Debug)]
#[must_use = "nothing runs until start"]
pub struct Builder {
    kubebus: Option<PathBuf>,
    with_control_plane: bool,
    control_plane: ControlPlaneOptions,
    nats: NatsOptions,
    nats_tls: bool,
}

impl Builder {
    /// The binary that [`Sandbox::kubebus`] runs.
    pub fn kubebus(mut self, binary: impl Into<PathBuf>) -> Self {
        self.kubebus = Some(binary.into());
        self
    }

    /// Runs the controller manager, with its default timings: the controllers for nodes, namespaces,
    /// ServiceAccounts, garbage collection and workloads.
    pub fn controller_manager(mut self) -> Self {
        self.control_plane.controller_manager_args.get_or_insert_default();
        self
    }

    /// Runs the controller manager with one more flag. `--controllers=NAME` adds a controller.
    pub fn controller_manager_arg(mut self, flag: impl Into<String>) -> Self {
        self.control_plane.controller_manager_args.get_or_insert_default().push(flag.into());
        self
    }

    /// Runs the controller manager so that a silent node, new or not, goes NotReady after `grace`.
    pub fn node_grace(self, grace: Duration) -> Self {
        self.controller_manager_arg("--node-monitor-period=1s")
            .controller_manager_arg(format!("--node-monitor-grace-period={}ms", grace.as_millis()))
            .controller_manager_arg(format!("--node-startup-grace-period={}ms", grace.as_millis()))
    }

    /// Runs the scheduler.
    pub fn scheduler(mut self) -> Self {
        self.control_plane.scheduler = true;
        self
    }

    /// Records API calls for [`ControlPlane::audit_log`].
    pub fn audit_log(mut self) -> Self {
        self.control_plane.audit_log = true;
        self
    }

    /// Gives the API server one more flag.
    pub fn api_server_arg(mut self, flag: impl Into<String>) -> Self {
        self.control_plane.api_server_args.push(flag.into());
        self
    }

    /// Runs this etcd in place of the pinned one.
    pub fn etcd(mut self, program: PathBuf) -> Self {
        self.control_plane.etcd = Some(program);
        self
    }

    /// Runs NATS alone, which starts at once.
    pub fn without_control_plane(mut self) -> Self {
        self.with_control_plane = false;
        self
    }

    /// Runs a NATS cluster of this size.
    pub fn nats_nodes(mut self, nodes: usize) -> Self {
        assert!(nodes > 0, "a sandbox has at least one NATS node");
        self.nats.nodes = nodes;
        self
    }

    /// Puts a proxy on each route between NATS servers, for [`Nats::routes`].
    pub fn proxied_routes(mut self) -> Self {
        self.nats.proxied_routes = true;
        self
    }

    /// Limits what each NATS server stores. Unlike an account's limit, this one cannot be seen by clients.
    pub fn nats_max_store(mut self, bytes: u64) -> Self {
        self.nats.max_store = Some(bytes);
        self
    }

    /// Runs NATS without JetStream.
    pub fn without_jetstream(mut self) -> Self {
        self.nats.jetstream = false;
        self
    }

    /// Adds lines to each NATS server's configuration, such as users or `max_payload`.
    pub fn nats_config(mut self, config: &str) -> Self {
        self.nats.config += &format!("{config}\n");
        self
    }

    /// Makes NATS require TLS, with a certificate from [`Sandbox::ca_file`]. The sandbox's commands trust it.
    pub fn nats_tls(mut self) -> Self {
        self.nats_tls = true;
        self
    }

    /// Installs any server that the cache lacks, starts them, and waits until they are ready.
    pub async fn start(mut self) -> Sandbox {
        let nats_server = installed(tools::nats_server).await;
        let kubernetes =
            OptionFuture::from(self.with_control_plane.then(|| installed(tools::kubernetes))).await;
        let site = Arc::new(Site::new());
        let authority = Arc::new(Authority::new(&site));
        if self.nats_tls {
            let Certificate { cert, key } = authority.issue(&site, "nats", None);
            self =
                self.nats_config(&format!("tls {{ cert_file: {}, key_file: {} }}", json!(cert), json!(key)));
        }
        let nats = Nats::new(&site, &nats_server.join("nats-server"), &self.nats).await;
        let control_plane =
            kubernetes.as_ref().map(|bin| ControlPlane::start(&site, &authority, bin, &self.control_plane));
        let ((), control_plane) = tokio::join!(nats.start(), OptionFuture::from(control_plane));
        let tool_dirs = kubernetes.into_iter().chain([nats_server]).collect();
        Sandbox {
            control_plane,
            nats,
            nats_tls: self.nats_tls,
            kubebus: self.kubebus,
            tool_dirs,
            authority,
            site,
        }
    }
}

pub(crate) async fn installed(tool: fn() -> Result<PathBuf, tools::Error>) -> PathBuf {
    tokio::task::spawn_blocking(tool).await.expect("install a tool").unwrap_or_else(|error| panic!("{error}"))
}

/// Running servers and their directory. All of it goes once this and its services are dropped, or when the
/// program dies.
pub struct Sandbox {
    control_plane: Option<ControlPlane>,
    nats: Nats,
    nats_tls: bool,
    kubebus: Option<PathBuf>,
    tool_dirs: Vec<PathBuf>,
    authority: Arc<Authority>,
    site: Arc<Site>,
}

impl Sandbox {
    /// Starts describing a sandbox.
    pub fn builder() -> Builder {
        Builder {
            kubebus: None,
            with_control_plane: true,
            control_plane: ControlPlaneOptions::default(),
            nats: NatsOptions {
                nodes: 1,
                jetstream: true,
                config: String::new(),
                proxied_routes: false,
                max_store: None,
            },
            nats_tls: false,
        }
    }

    /// The Kubernetes servers: faults, identities and the audit log.
    pub fn control_plane(&self) -> &ControlPlane {
        self.control_plane.as_ref().expect("this sandbox was built without a control plane")
    }

    /// The Kubernetes API, as the administrator `admin`.
    pub fn api(&self) -> &Api {
        self.control_plane().api()
    }

    /// The administrator's kubeconfig.
    pub fn kubeconfig(&self) -> &Path {
        self.control_plane().kubeconfig()
    }

    /// The NATS servers.
    pub fn nats(&self) -> &Nats {
        &self.nats
    }

    /// The value for `NATS_URL`.
    pub fn nats_url(&self) -> String {
        self.nats.url()
    }

    /// The sandbox's directory, where a test may keep files too. Logs are in `logs`.
    pub fn dir(&self) -> &Path {
        self.site.dir()
    }

    /// Writes a new file whose name ends in `name`, and returns its path.
    pub fn write_file(&self, name: &str, contents: &str) -> PathBuf {
        self.site.write(name, contents)
    }

    /// The PEM file of the authority behind every certificate here.
    pub fn ca_file(&self) -> &Path {
        self.authority.file()
    }

    /// A new certificate with this common name, for a webhook or a TLS client.
    pub fn certificate(&self, name: &str) -> Certificate {
        self.authority.issue(&self.site, name, None)
    }

    /// A user's certificate that expires after `lifetime`.
    pub fn expiring_certificate(&self, name: &str, group: &str, lifetime: Duration) -> Certificate {
        self.authority.issue_for(lifetime, &self.site, name, Some(group))
    }

    /// The directories that hold `kubectl` and `nats-server`.
    pub fn tool_dirs(&self) -> &[PathBuf] {
        &self.tool_dirs
    }

    /// Prints the end of every log, as a panic does.
    pub fn print_log_tails(&self) {
        self.site.print_log_tails();
    }

    /// Prepares `kubebus ARGS`, as [`command`](Self::command) does.
    pub fn kubebus(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Launch {
        self.command(self.kubebus.as_ref().expect("this sandbox was built without a kubebus binary"), args)
    }

    /// Prepares `kubebus run NAME -- COMMAND`. Give it flags as variables, since an argument would go to the command.
    pub fn worker(&self, name: &str, command: &[impl AsRef<OsStr>]) -> Launch {
        command.iter().fold(self.kubebus(["run", name, "--"]), Launch::arg)
    }

    /// Starts `kubebus NAME` for each name, and waits until all are ready.
    pub async fn start_services<const N: usize>(&self, names: [&str; N]) -> [Service; N] {
        let services = names.map(|name| self.kubebus([name]).spawn());
        for service in &services {
            service.ready().await;
        }
        services
    }

    /// Runs `kubectl ARGS` as the administrator.
    pub async fn kubectl(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Output {
        self.command("kubectl", args).output().await
    }

    /// Prepares any program, with this sandbox's `KUBECONFIG` and `NATS_URL`, and its tools first on `PATH`.
    pub fn command(&self, program: impl AsRef<Path>, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Launch {
        let inherited = std::env::var_os("PATH").unwrap_or_default();
        let path =
            std::env::join_paths(self.tool_dirs.iter().cloned().chain(std::env::split_paths(&inherited)));
        // Always set, so that nothing falls back on the user's own cluster.
        let kubeconfig = self.dir().join("kubeconfig");
        let launch = Launch::new(
            &self.site,
            program.as_ref(),
            args.into_iter().map(|arg| arg.as_ref().into()).collect(),
        )
        .env("PATH", path.expect("join PATH"))
        .env("KUBECACHEDIR", self.dir().join("kubectl-cache"))
        .kubeconfig(kubeconfig)
        .nats_url(self.nats_url());
        if self.nats_tls { launch.env("KUBEBUS_NATS_CA_FILE", self.ca_file()) } else { launch }
    }
}
