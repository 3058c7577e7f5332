//! etcd, the API server, the controller manager and the scheduler.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::Method;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::api::{Api, must};
use crate::nats::Snapshot;
use crate::net::{Port, http_call};
use crate::pki::{Authority, new_key};
use crate::process::{Process, isolated};
use crate::proxy::Proxy;
use crate::site::{Site, read_lossy};

/// What nodes, workloads, ownership and RBAC need. Every further controller costs start-up time and watches.
const CONTROLLERS: [&str; 13] = [
    "clusterrole-aggregation",
    "daemonset",
    "deployment",
    "garbage-collector",
    "job",
    "namespace",
    "node-lifecycle",
    "persistentvolumeclaim-protection",
    "pod-garbage-collector",
    "replicaset",
    "serviceaccount",
    "statefulset",
    "taint-eviction",
];

/// The flags that the controller manager and the scheduler share. The default rate limit, 20 calls a second,
/// would take minutes to untaint a thousand nodes.
const CLIENT_FLAGS: [&str; 4] =
    ["--leader-elect=false", "--secure-port=0", "--kube-api-qps=500", "--kube-api-burst=1000"];

const AUDIT_POLICY: &str = "\
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
- {level: None, users: ['system:apiserver']}
- {level: Metadata}
";

#[derive(Clone, Debug, Default)]
pub(crate) struct ControlPlaneOptions {
    pub(crate) audit_log: bool,
    pub(crate) api_server_args: Vec<String>,
    pub(crate) controller_manager_args: Option<Vec<String>>,
    pub(crate) scheduler: bool,
    pub(crate) etcd: Option<PathBuf>,
}

/// One server that can be started again with the same arguments.
struct Server {
    program: PathBuf,
    args: Vec<String>,
    process: Mutex<Option<Arc<Process>>>,
}

impl Server {
    fn new(program: PathBuf, args: Vec<String>) -> Self {
        Self { program, args, process: Mutex::new(None) }
    }

    fn start(&self, site: &Site) -> Arc<Process> {
        let mut slot = self.process.lock();
        if let Some(running) = slot.as_ref().filter(|process| process.is_running()) {
            return running.clone();
        }
        let name = self.program.file_name().unwrap_or_default().to_string_lossy();
        let mut command = isolated(&self.program);
        // Go's collector takes much of a short-lived server's CPU; this trades memory for it.
        command.args(&self.args).env("GOGC", "300");
        slot.insert(Arc::new(Process::spawn(site, &name, &mut command))).clone()
    }

    fn process(&self) -> Arc<Process> {
        let process = self.process.lock().clone();
        process.unwrap_or_else(|| panic!("this sandbox does not run {}", self.program.display()))
    }
}

/// The Kubernetes side of a sandbox. RBAC is on.
pub struct ControlPlane {
    site: Arc<Site>,
    authority: Arc<Authority>,
    api: Api,
    kubeconfig: PathBuf,
    api_port: Port,
    etcd_port: Port,
    _etcd_peer_port: Port,
    etcd: Server,
    api_server: Server,
    controller_manager: Server,
    scheduler: Server,
}

impl ControlPlane {
    pub(crate) async fn start(
        site: &Arc<Site>,
        authority: &Arc<Authority>,
        bin: &Path,
        options: &ControlPlaneOptions,
    ) -> Self {
        let (api_port, etcd_port, etcd_peer_port) = (Port::reserve(), Port::reserve(), Port::reserve());
        let kubeconfig_of = |name| {
            let user = certificate_user(site, authority, name, Some("system:masters"));
            write_kubeconfig(site, authority, api_port.address(), user)
        };
        let client_args = |name| {
            let identity = format!("--kubeconfig={}", kubeconfig_of(name).display());
            CLIENT_FLAGS.map(String::from).into_iter().chain([identity]).collect::<Vec<_>>()
        };
        let mut manager_args = client_args("system:kube-controller-manager");
        let controllers = CONTROLLERS.map(|name| format!("{name}-controller"));
        manager_args.push(format!("--controllers={}", controllers.join(",")));
        manager_args.extend(options.controller_manager_args.iter().flatten().cloned());
        let api_args = api_server_args(site, authority, &api_port, &etcd_port, options);
        let kubeconfig = site.dir().join("kubeconfig");
        fs::rename(kubeconfig_of("admin"), &kubeconfig).expect("name the kubeconfig");

        let plane = Self {
            site: site.clone(),
            authority: authority.clone(),
            api: Api::connect(&kubeconfig).await,
            kubeconfig,
            etcd: Server::new(
                options.etcd.clone().unwrap_or_else(|| bin.join("etcd")),
                etcd_args(site, &etcd_port, &etcd_peer_port),
            ),
            api_server: Server::new(bin.join("kube-apiserver"), api_args),
            controller_manager: Server::new(bin.join("kube-controller-manager"), manager_args),
            scheduler: Server::new(bin.join("kube-scheduler"), client_args("system:kube-scheduler")),
            api_port,
            etcd_port,
            _etcd_peer_port: etcd_peer_port,
        };
        plane.start_api_server().await;
        plane.api.create_namespace("default").await;
        if options.scheduler {
            plane.scheduler.start(site);
        }
        if options.controller_manager_args.is_some() {
            let its_work = "/api/v1/namespaces/kube-public/serviceaccounts/default";
            plane.controller_manager.start(site).until("start work", || plane.api.get_text(its_work)).await;
        }
        plane
    }

    pub(crate) fn api(&self) -> &Api {
        &self.api
    }

    pub(crate) fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// Where the API server listens, across restarts.
    pub fn address(&self) -> SocketAddr {
        self.api_port.address()
    }

    /// The etcd process.
    pub fn etcd(&self) -> Arc<Process> {
        self.etcd.process()
    }

    /// The latest API server process, to kill, pause or measure.
    pub fn api_server(&self) -> Arc<Process> {
        self.api_server.process()
    }

    /// The controller manager's process, if the sandbox was built with one.
    pub fn controller_manager(&self) -> Arc<Process> {
        self.controller_manager.process()
    }

    /// The scheduler's process, if the sandbox was built with one.
    pub fn scheduler(&self) -> Arc<Process> {
        self.scheduler.process()
    }

    /// Starts etcd and the API server if they are down, and waits until they are ready.
    pub async fn start_api_server(&self) {
        self.etcd.start(&self.site).until("answer", || self.etcd_revision()).await;
        let server = self.api_server.start(&self.site);
        server.until("be ready", || self.api.get_text("/readyz")).await;
        for namespace in ["default", "kube-system", "kube-node-lease"] {
            let path = format!("/api/v1/namespaces/{namespace}");
            server.until("make its namespaces", || self.api.get_text(&path)).await;
        }
    }

    /// Starts another API server on the same etcd, and waits until it is ready. After SIGTERM it goes on
    /// serving for two seconds, and then answers 429 until it has stopped. It has no audit log.
    pub async fn second_api_server(&self) -> (Arc<Process>, Port) {
        let port = Port::reserve();
        let same = self
            .api_server
            .args
            .iter()
            .filter(|arg| !arg.starts_with("--audit-") && !arg.starts_with("--secure-port"));
        let graceful = ["--shutdown-delay-duration=2s", "--shutdown-send-retry-after=true"].map(String::from);
        let args = same.cloned().chain(graceful).chain([format!("--secure-port={}", port.number())]);
        let process = Server::new(self.api_server.program.clone(), args.collect()).start(&self.site);
        let admin = certificate_user(&self.site, &self.authority, "admin", Some("system:masters"));
        let api = Api::connect(&write_kubeconfig(&self.site, &self.authority, port.address(), admin)).await;
        process.until("be ready", || api.get_text("/readyz")).await;
        (process, port)
    }

    /// Restarts the controller manager and the scheduler, whose caches do not follow a restore of etcd.
    pub fn restart_controllers(&self) {
        for server in [&self.controller_manager, &self.scheduler] {
            server.process().kill();
            server.start(&self.site);
        }
    }

    /// Kills the API server and starts it again.
    pub async fn restart_api_server(&self) {
        self.api_server().kill();
        self.start_api_server().await;
    }

    /// Drops etcd's history. The API server's watch cache keeps its own, so a watch from an old version gets
    /// 410 Gone only after a restart of the API server, or if that runs with `--watch-cache=false`.
    pub async fn compact_etcd(&self) {
        let revision = self.etcd_revision().await.expect("read etcd's revision");
        if let Err(error) =
            self.etcd_call("compaction", json!({"revision": revision, "physical": true})).await
        {
            assert!(error.contains("has been compacted"), "compact etcd: {error}");
        }
    }

    /// Copies etcd's data. It and the API server restart.
    pub async fn snapshot_etcd(&self) -> Snapshot {
        self.api_server().kill();
        self.etcd().terminate().await;
        let snapshot = Snapshot(self.site.fresh_path("", "etcd-snapshot"));
        snapshot.save("etcd", &self.site.dir().join("etcd"));
        self.start_api_server().await;
        snapshot
    }

    /// Rolls etcd back, so that resource versions go backwards. It and the API server restart.
    pub async fn restore_etcd(&self, snapshot: &Snapshot) {
        self.api_server().kill();
        self.etcd().kill();
        snapshot.load("etcd", &self.site.dir().join("etcd"));
        self.start_api_server().await;
    }

    async fn etcd_revision(&self) -> Result<Value, String> {
        let range = self.etcd_call("range", json!({"key": BASE64_STANDARD.encode("/")})).await?;
        Ok(range["header"]["revision"].clone())
    }

    async fn etcd_call(&self, name: &str, body: Value) -> Result<Value, String> {
        let url = format!("http://{}/v3/kv/{name}", self.etcd_port);
        serde_json::from_str(&http_call(Method::POST, &url, body.to_string()).await?)
            .map_err(|e| e.to_string())
    }

    /// The audit events so far, at level Metadata, less the API server's own calls. A call is recorded just
    /// after it is answered; a watch when it starts (`stage` is `ResponseStarted`) and when it ends.
    pub fn audit_log(&self) -> Vec<Value> {
        read_lossy(&self.audit_path()).lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// The file behind [`audit_log`](Self::audit_log), with one event on each line.
    pub fn audit_path(&self) -> PathBuf {
        let path = self.site.dir().join("audit.jsonl");
        assert!(path.exists(), "this sandbox was built without audit_log()");
        path
    }

    /// A new proxy in front of the API server, and an administrator's kubeconfig that goes through it.
    pub async fn proxy(&self) -> (Proxy, PathBuf) {
        self.proxy_as("admin", "system:masters").await
    }

    /// [`proxy`](Self::proxy), for another user.
    pub async fn proxy_as(&self, name: &str, group: &str) -> (Proxy, PathBuf) {
        let proxy = Proxy::start(self.address()).await;
        let user = certificate_user(&self.site, &self.authority, name, Some(group));
        let kubeconfig = write_kubeconfig(&self.site, &self.authority, proxy.address(), user);
        (proxy, kubeconfig)
    }

    /// A kubeconfig for a user. The group `system:masters` may do anything; others need RBAC rules.
    pub fn user_kubeconfig(&self, name: &str, group: Option<&str>) -> PathBuf {
        let user = certificate_user(&self.site, &self.authority, name, group);
        write_kubeconfig(&self.site, &self.authority, self.address(), user)
    }

    /// A kubeconfig with the token of a ServiceAccount, which is created if need be.
    pub async fn service_account_kubeconfig(&self, namespace: &str, name: &str) -> PathBuf {
        self.api.create_service_account(namespace, name).await;
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token");
        let request = json!({"spec": {"expirationSeconds": 24 * 60 * 60}});
        let reply = must(self.api.request(Method::POST, &path, Some(&request)).await);
        write_kubeconfig(
            &self.site,
            &self.authority,
            self.address(),
            json!({"token": reply["status"]["token"]}),
        )
    }
}

fn etcd_args(site: &Site, client: &Port, peer: &Port) -> Vec<String> {
    vec![
        format!("--data-dir={}", site.dir().join("etcd").display()),
        format!("--listen-client-urls=http://{client}"),
        format!("--advertise-client-urls=http://{client}"),
        format!("--listen-peer-urls=http://{peer}"),
        format!("--initial-advertise-peer-urls=http://{peer}"),
        format!("--initial-cluster=default=http://{peer}"),
        "--unsafe-no-fsync".into(),
        "--logger=zap".into(),
        "--log-level=error".into(),
    ]
}

fn api_server_args(
    site: &Site,
    authority: &Authority,
    port: &Port,
    etcd: &Port,
    options: &ControlPlaneOptions,
) -> Vec<String> {
    let serving = authority.issue(site, "kube-apiserver", None);
    let token_key = new_key();
    let path = |flag: &str, path: &Path| format!("--{flag}={}", path.display());
    let mut args = vec![
        format!("--etcd-servers=http://{etcd}"),
        format!("--secure-port={}", port.number()),
        "--bind-address=127.0.0.1".into(),
        // The endpoint reconciler would refuse a loopback address.
        "--advertise-address=127.0.0.1".into(),
        "--endpoint-reconciler-type=none".into(),
        "--service-cluster-ip-range=10.96.0.0/16".into(),
        "--authorization-mode=RBAC".into(),
        "--allow-privileged=true".into(),
        "--profiling=false".into(),
        "--service-account-issuer=https://kubernetes.default.svc".into(),
        path("service-account-key-file", &site.write("token.pub", &token_key.public_key_pem())),
        path("service-account-signing-key-file", &site.write("token.key", &token_key.serialize_pem())),
        path("client-ca-file", authority.file()),
        path("tls-cert-file", &serving.cert),
        path("tls-private-key-file", &serving.key),
    ];
    if options.audit_log {
        args.push(path("audit-policy-file", &site.write("audit-policy.yaml", AUDIT_POLICY)));
        args.push(path("audit-log-path", &site.dir().join("audit.jsonl")));
        // Megabytes. A rotation would hide the earlier events.
        args.push("--audit-log-maxsize=10000".into());
    }
    args.extend(options.api_server_args.iter().cloned());
    args
}

fn embedded(path: &Path) -> String {
    BASE64_STANDARD.encode(read_lossy(path))
}

fn certificate_user(site: &Site, authority: &Authority, name: &str, group: Option<&str>) -> Value {
    let files = authority.issue(site, name, group);
    json!({"client-certificate-data": embedded(&files.cert), "client-key-data": embedded(&files.key)})
}

fn write_kubeconfig(site: &Site, authority: &Authority, server: SocketAddr, user: Value) -> PathBuf {
    let cluster = json!({"server": format!("https://{server}"), "certificate-authority-data": embedded(authority.file())});
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "sandbox",
        "clusters": [{"name": "sandbox", "cluster": cluster}],
        "users": [{"name": "sandbox", "user": user}],
        "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "sandbox"}}],
    });
    site.write("kubeconfig", &format!("{config:#}\n"))
}
