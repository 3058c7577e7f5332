//! The system under test: two replicas of every service, each behind proxies of its own.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::future::join_all;
use kubebus_sandbox::{Builder, Launch, Port, Proxy, Sandbox, Service, http_get, tools};
use serde_json::json;
use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;

use crate::schedule::{SERVICES, Server, Who};

/// The watcher's and the writer's user and group. An administrator would be exempt from throttling.
pub(crate) const USER: &str = "kubebus";
/// The group of the ServiceAccounts that the writer impersonates.
pub(crate) const WORKERS: &str = "system:serviceaccounts:kubebus";
pub(crate) const POOL: &str = "faults";
/// The worker in Python. A schedule does not name it: it suffers whatever cluster-aggregator does.
pub(crate) const ECHO: &str = "echo";
/// The subscription. A schedule does not name it either: it suffers whatever hash-checker does.
pub(crate) const POD_LOG: &str = "pod-log";
const WEBHOOKS: &str = include_str!("../../../services/pps-reconciler/webhooks.yaml");

/// NATS's configuration: the chart's pings, and an account with a limit on what it stores.
pub(crate) fn nats_config(max_file: i64) -> String {
    let pings = include_str!("../../../deploy/nats.conf").lines().find(|line| line.starts_with("ping_"));
    let pings = pings.unwrap_or_default();
    format!(
        "{pings}\n\
         accounts {{ BUS {{ jetstream {{ max_file: {max_file} }}, users: [{{user: bus, password: bus}}] }} }}\n\
         no_auth_user: bus"
    )
}

pub(crate) struct Replica {
    pub service: &'static str,
    pub number: usize,
    pub process: Mutex<Service>,
    to_nats: Vec<Proxy>,
    to_api: Option<Proxy>,
    webhook: Port,
}

impl Replica {
    pub fn links(&self, server: Server) -> &[Proxy] {
        match server {
            Server::Nats => &self.to_nats,
            Server::Api => self.to_api.as_slice(),
        }
    }
}

/// The files through which the workload and the checker meet `manifests publish` and `lead`.
#[derive(Clone)]
pub(crate) struct Files {
    pub manifests: PathBuf,
    pub applied: PathBuf,
    /// The leading command appends its term here, ten times a second.
    pub terms: PathBuf,
}

impl Files {
    pub fn new(sandbox: &Sandbox) -> Self {
        let [manifests, applied, terms] =
            ["manifests", "applied", "terms"].map(|name| sandbox.dir().join(name));
        fs::create_dir(&manifests).and_then(|()| fs::create_dir(&applied)).expect("make the folders");
        fs::write(&terms, "").expect("make the file of terms");
        Self { manifests, applied, terms }
    }
}

/// Starts the servers, and installs the CRDs.
pub(crate) async fn servers(builder: Builder) -> Sandbox {
    let builder = builder.controller_manager().scheduler().audit_log().nats_nodes(3).proxied_routes();
    // With a watch cache, a compaction of etcd would end no watch.
    let builder = builder.api_server_arg("--watch-cache-sizes=pods#0").nats_config(&nats_config(-1));
    let sandbox = builder.start().await;
    sandbox.api().apply_yaml(&sandbox.kubebus(["crds"]).output().await.success()).await;
    let binding = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRoleBinding",
        "metadata": {"name": USER},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "Group", "name": USER}, {"kind": "Group", "name": WORKERS}],
    });
    sandbox.api().create(binding).await;
    sandbox
}

pub(crate) struct Rig {
    pub replicas: Vec<Replica>,
    _webhook_service: AbortOnDropHandle<()>,
    pub sandbox: Sandbox,
}

impl Rig {
    pub async fn start(
        sandbox: Sandbox,
        files: &Files,
        writer_flags: &[&str],
        with_later_services: bool,
    ) -> Self {
        let mut replicas = Vec::new();
        let services =
            SERVICES.into_iter().chain([ECHO, POD_LOG].into_iter().filter(|_| with_later_services));
        for (service, number) in services.flat_map(|service| [(service, 0), (service, 1)]) {
            let flags = if service == "writer" { writer_flags } else { &[] };
            replicas.push(replica(&sandbox, files, service, number, flags).await);
        }
        join_all(replicas.iter().map(async |replica| replica.process.lock().await.ready().await)).await;
        let mut endpoints = Vec::new();
        for replica in replicas.iter().filter(|replica| replica.service == "pps-reconciler") {
            endpoints.push((replica.webhook.address(), replica.process.lock().await.http_address()));
        }
        let service = Proxy::start(endpoints[0].0).await;
        sandbox.register_webhooks(WEBHOOKS, &[service.address()]).await;
        Self {
            replicas,
            _webhook_service: AbortOnDropHandle::new(tokio::spawn(act_as_a_service(service, endpoints))),
            sandbox,
        }
    }

    pub fn of(&self, who: Who) -> impl Iterator<Item = &Replica> {
        self.replicas.iter().filter(move |replica| {
            let named = match replica.service {
                ECHO => "cluster-aggregator",
                POD_LOG => "hash-checker",
                service => service,
            };
            who.covers(named, replica.number)
        })
    }

    /// How often a text occurs in the logs of the services' processes, ended ones too.
    pub fn logged(&self, text: &str) -> usize {
        let logs = fs::read_dir(self.sandbox.dir().join("logs")).expect("list the logs").flatten();
        let ours = logs.filter(|log| log.file_name().to_string_lossy().contains("replica"));
        ours.map(|log| {
            String::from_utf8_lossy(&fs::read(log.path()).unwrap_or_default()).matches(text).count()
        })
        .sum()
    }

    /// The processes that ended or panicked by themselves.
    pub async fn casualties(&self) -> Vec<String> {
        let mut found = Vec::from_iter((self.logged("panicked") > 0).then(|| "a service panicked".into()));
        for replica in &self.replicas {
            let process = replica.process.lock().await;
            found.extend(process.exit_status().map(|status| format!("{} ended: {status}", process.name())));
        }
        found
    }
}

/// Keeps `service` pointed at a webhook whose replica passes its probe, and at one that is ready if there is one.
async fn act_as_a_service(service: Proxy, endpoints: Vec<(SocketAddr, SocketAddr)>) {
    let passes = async |(_, http): (_, SocketAddr), probe: &'static str| {
        let answer =
            tokio::time::timeout(Duration::from_secs(2), http_get(&format!("http://{http}/{probe}"))).await;
        matches!(answer, Ok(Ok(_)))
    };
    let mut current = 0;
    loop {
        tokio::time::sleep(Duration::from_millis(500)).await;
        for probe in ["readyz", "healthz"] {
            if passes(endpoints[current], probe).await {
                break;
            }
            if passes(endpoints[1 - current], probe).await {
                current = 1 - current;
                service.divert(endpoints[current].0);
                break;
            }
        }
    }
}

async fn replica(
    sandbox: &Sandbox,
    files: &Files,
    service: &'static str,
    number: usize,
    flags: &[&str],
) -> Replica {
    let to_nats = join_all(sandbox.nats().nodes().iter().map(|node| Proxy::start(node.address()))).await;
    let (webhook, mut to_api) = (Port::reserve(), None);
    let mut launch = command(sandbox, files, service, number, &webhook)
        .name(format!("{service} replica {number}"))
        .nats_url(Vec::from_iter(to_nats.iter().map(Proxy::nats_url)).join(","));
    for flag in flags {
        launch = launch.arg(flag);
    }
    if SERVICES[..2].contains(&service) {
        let (proxy, kubeconfig) = sandbox.control_plane().proxy_as(USER, USER).await;
        (launch, to_api) = (launch.kubeconfig(kubeconfig), Some(proxy));
    }
    Replica { service, number, process: Mutex::new(launch.spawn()), to_nats, to_api, webhook }
}

fn command(sandbox: &Sandbox, files: &Files, service: &str, number: usize, webhook: &Port) -> Launch {
    let launch = if service == ECHO {
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/echo.py");
        sandbox.worker(ECHO, &tools::python_worker(&script).expect("find Python"))
    } else if service == POD_LOG {
        let fields = "--field=spec.nodeName,spec.containers.image,status.phase";
        sandbox.kubebus(["subscribe", POD_LOG, "pods", "--namespace=default", "--max-mib=64", fields])
    } else {
        sandbox.kubebus([service])
    };
    // The runtime's lines tell the checker which replica ran which key.
    let launch = launch.env("KUBEBUS_LOG", "info,kubebus_runtime=debug");
    match service {
        "watcher" => launch.arg("--log=info,kubebus_watcher::relay=debug"),
        "writer" => launch.arg("--impersonate"),
        // So few that the workload's nodes fill them as a thousand fill the default.
        "lease-renewer" => launch.arg("--node-lease-parallelism=4"),
        "manifests" => {
            // A path for each, as on two hosts.
            let own = files.manifests.with_extension(number.to_string());
            std::os::unix::fs::symlink(&files.manifests, &own).expect("link the manifests");
            launch.arg("publish").arg("--node-selector=type=kwok").arg("--dir").arg(own)
        }
        "pps-reconciler" => {
            let certificate = sandbox.certificate(service);
            let launch = launch.arg(format!("--webhook-addr={webhook}"));
            launch.arg("--webhook-cert").arg(certificate.cert).arg("--webhook-key").arg(certificate.key)
        }
        "lead" => {
            let script = r#"while echo "$KUBEBUS_TERM" >>"$0"; do sleep 0.1; done"#;
            let launch = launch.arg(POOL).arg("--timeout=5s").arg("--apply").arg(&files.applied);
            launch.arg("--").arg("sh").arg("-c").arg(script).arg(&files.terms)
        }
        _ => launch,
    }
}
