//! Helm, and a stand-in for the kubelet that runs the chart's containers as processes.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Parser;
use kubebus_bus::Bus;
use kubebus_runtime::Process;
use kubebus_sandbox::{Launch, Output, Port, Sandbox, Service, eventually, http_get, tools};
use serde_json::Value;

pub const NAMESPACE: &str = "platform";

/// A path in the repository.
pub fn source(path: &str) -> String {
    format!("{}/../../{path}", env!("CARGO_MANIFEST_DIR"))
}

pub async fn helm(sandbox: &Sandbox, args: &[&str]) -> Output {
    let bin = tokio::task::spawn_blocking(tools::helm).await.unwrap().unwrap();
    sandbox.command(bin.join("helm"), [args, &["--namespace", NAMESPACE]].concat()).output().await
}

pub async fn template(sandbox: &Sandbox, flags: &[&str]) -> Output {
    helm(sandbox, &[&["template", "kubebus", &source("deploy"), "--kube-version=1.34.3"], flags].concat())
        .await
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

pub fn documents(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(yaml).unwrap()
}

/// The objects of one release.
pub struct Release {
    pub objects: Vec<Value>,
}

/// What a container starts with. Its volumes are directories, and every path into one is changed to suit.
struct Container {
    command: Vec<String>,
    args: Vec<String>,
    env: BTreeMap<String, String>,
}

/// The chart's NATS servers, on loopback.
pub struct Nats {
    pub servers: Vec<Service>,
    pub url: String,
    pub store: PathBuf,
    _ports: Vec<[Port; 3]>,
}

impl Release {
    pub fn new(yaml: &str) -> Self {
        Self { objects: documents(yaml) }
    }

    pub async fn render(sandbox: &Sandbox, flags: &[&str]) -> Self {
        Self::new(&template(sandbox, flags).await.success())
    }

    pub fn all<'a>(&'a self, kinds: &'a [&str]) -> impl Iterator<Item = &'a Value> {
        self.objects.iter().filter(|object| kinds.iter().any(|kind| object["kind"] == *kind))
    }

    pub fn get(&self, kind: &str, name: &str) -> &Value {
        let found = self.objects.iter().find(|o| o["kind"] == kind && o["metadata"]["name"] == name);
        found.unwrap_or_else(|| panic!("the release has no {kind} {name}"))
    }

    /// The keys and values of a Secret or a ConfigMap.
    pub fn data(&self, kind: &str, name: &str) -> BTreeMap<String, String> {
        let read = |value: &Value| match kind {
            "Secret" => String::from_utf8(BASE64_STANDARD.decode(text(value)).unwrap()).unwrap(),
            _ => text(value).into(),
        };
        self.get(kind, name)["data"].as_object().unwrap().iter().map(|(k, v)| (k.clone(), read(v))).collect()
    }

    pub fn pod(&self, component: &str) -> &Value {
        let mut workloads = self.all(&["Deployment", "DaemonSet", "StatefulSet", "Job"]);
        let found = workloads.find(|object| object["metadata"]["name"] == format!("kubebus-{component}"));
        &found.unwrap_or_else(|| panic!("the release does not run {component}"))["spec"]["template"]["spec"]
    }

    fn files(&self, volume: &Value) -> BTreeMap<String, String> {
        if let Some(name) = volume["secret"]["secretName"].as_str() {
            return self.data("Secret", name);
        }
        let project = |source: &Value| match &source["secret"] {
            Value::Null => self.data("ConfigMap", text(&source["configMap"]["name"])),
            secret => {
                let data = self.data("Secret", text(&secret["name"]));
                let file = |item: &Value| (text(&item["path"]).into(), data[text(&item["key"])].clone());
                if secret["items"].is_null() { data } else { items(&secret["items"]).map(file).collect() }
            }
        };
        items(&volume["projected"]["sources"]).flat_map(project).collect()
    }

    /// Lays out a component's pod under `root`. `changes` are further replacements, such as of addresses.
    fn container(&self, component: &str, pod: &str, root: &Path, changes: &[(String, String)]) -> Container {
        let spec = self.pod(component);
        let container = &spec["containers"][0];
        let moved = |path: &str| format!("{}{path}", root.display());
        let mounts = Vec::from_iter(items(&container["volumeMounts"]));
        let changed = |original: &str| {
            let paths = mounts.iter().map(|mount| text(&mount["mountPath"]));
            let all = paths.map(|path| (path.into(), moved(path))).chain(changes.iter().cloned());
            all.fold(original.to_owned(), |text, (old, new): (String, String)| text.replace(&old, &new))
        };
        for mount in &mounts {
            let dir = PathBuf::from(moved(text(&mount["mountPath"])));
            fs::create_dir_all(&dir).unwrap();
            let volumes = items(&spec["volumes"]).filter(|volume| volume["name"] == mount["name"]);
            for (name, content) in volumes.flat_map(|volume| self.files(volume)) {
                fs::write(dir.join(name), changed(&content)).unwrap();
            }
        }
        let variable = |variable: &Value| {
            let from = &variable["valueFrom"];
            let secret = &variable["valueFrom"]["secretKeyRef"];
            let value = match from["fieldRef"]["fieldPath"].as_str() {
                Some("metadata.name") => pod.into(),
                Some("spec.nodeName") => "node-0".into(),
                _ if secret.is_object() => {
                    self.data("Secret", text(&secret["name"]))[text(&secret["key"])].clone()
                }
                _ => changed(variable["value"].as_str()?),
            };
            Some((text(&variable["name"]).into(), value))
        };
        Container {
            command: items(&container["command"]).map(|word| changed(text(word))).collect(),
            args: items(&container["args"]).map(|arg| changed(text(arg))).collect(),
            env: items(&container["env"]).filter_map(variable).collect(),
        }
    }

    /// The root under which [`Self::launch`] puts a component's volumes.
    pub fn root(sandbox: &Sandbox, component: &str) -> PathBuf {
        sandbox.dir().join(format!("pod-{component}"))
    }

    /// Prepares a component's container. It has Kubernetes credentials only if its pod mounts a token.
    pub async fn launch(&self, sandbox: &Sandbox, component: &str, nats_url: &str) -> Launch {
        let Container { args, mut env, .. } =
            self.container(component, component, &Self::root(sandbox, component), &[]);
        env.remove("KUBEBUS_HTTP_ADDR");
        env.insert("KUBEBUS_NATS_URL".into(), nats_url.into());
        env.insert("KUBEBUS_MEMBER_TIMEOUT".into(), "6s".into());
        let pod = self.pod(component);
        let kubeconfig = if pod["automountServiceAccountToken"] == true {
            let account = text(&pod["serviceAccountName"]);
            sandbox.control_plane().service_account_kubeconfig(NAMESPACE, account).await
        } else {
            sandbox.dir().join("no-kubeconfig")
        };
        let launch = sandbox.kubebus(args).kubeconfig(kubeconfig);
        env.iter().fold(launch, |launch, (name, value)| launch.env(name, value))
    }

    /// Runs each pod of the StatefulSet, and waits until all pass its startup probe.
    pub async fn start_nats(&self, sandbox: &Sandbox) -> Nats {
        let replicas = self.get("StatefulSet", "kubebus-nats")["spec"]["replicas"].as_u64().unwrap();
        let ports = Vec::from_iter((0..replicas).map(|_| [(); 3].map(|()| Port::reserve())));
        let local = |port: &Port| format!("localhost:{}", port.number());
        let routes = ports.iter().enumerate().map(|(index, [_, route, _])| {
            (format!("kubebus-nats-{index}.kubebus-nats-peers.{NAMESPACE}.svc:6222"), local(route))
        });
        let store = Self::root(sandbox, "nats");
        let start = |(index, own): (usize, &[Port; 3])| {
            let listeners = [4222, 6222, 8222].iter().zip(own);
            let listeners = listeners.map(|(number, port)| (format!("\":{number}\""), format!("\"{port}\"")));
            let pod = format!("kubebus-nats-{index}");
            let changes = Vec::from_iter(listeners.chain(routes.clone()));
            let Container { command, args, env } = self.container("nats", &pod, &store.join(&pod), &changes);
            let launch = sandbox.command(&command[0], command[1..].iter().chain(&args)).name(pod);
            env.iter().fold(launch, |launch, (name, value)| launch.env(name, value)).spawn()
        };
        let servers: Vec<_> = ports.iter().enumerate().map(start).collect();
        let probe = text(&self.pod("nats")["containers"][0]["startupProbe"]["httpGet"]["path"]);
        for ([.., monitor], server) in ports.iter().zip(&servers) {
            eventually("NATS to pass its probe", async || {
                assert!(server.is_running(), "{}", server.log());
                http_get(&format!("http://{monitor}{probe}")).await
            })
            .await;
        }
        let url =
            Vec::from_iter(ports.iter().map(|[client, ..]| format!("tls://{}", local(client)))).join(",");
        Nats { servers, url, store, _ports: ports }
    }

    /// The flags with which a program outside the chart connects as `user`.
    pub fn login(&self, sandbox: &Sandbox, user: &str, nats_url: &str) -> Vec<String> {
        let file = |secret: &str, key: &str| sandbox.write_file(key, &self.data("Secret", secret)[key]);
        vec![
            format!("--nats-url={nats_url}"),
            format!("--nats-user=default.{user}"),
            format!("--nats-password-file={}", file(&format!("kubebus-user-{user}"), "password").display()),
            format!("--nats-ca-file={}", file("kubebus-nats-ca", "ca.crt").display()),
        ]
    }
}

/// Connects with these flags, under the name `identity`.
pub async fn connect(flags: &[String], identity: &str) -> Bus {
    let process = Process::parse_from(["test"].into_iter().chain(flags.iter().map(String::as_str)));
    eventually("a connection", async || Bus::connect_once(&process.bus, identity).await).await
}
