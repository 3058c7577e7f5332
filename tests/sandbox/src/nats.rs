//! The sandbox's NATS servers.

use std::fmt::Write;
use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::future::join_all;
use nix::sys::signal::Signal;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::net::{Port, http_get};
use crate::process::{Process, isolated};
use crate::proxy::Proxy;
use crate::site::{Site, copy_dir};

#[derive(Clone, Debug)]
pub(crate) struct NatsOptions {
    pub(crate) nodes: usize,
    pub(crate) jetstream: bool,
    pub(crate) config: String,
    pub(crate) proxied_routes: bool,
    pub(crate) max_store: Option<u64>,
}

/// One NATS server, or a cluster of them. Addresses stay the same across restarts.
pub struct Nats {
    site: Arc<Site>,
    nodes: Vec<NatsNode>,
    /// Each proxied route, with the node that dials it and the node that it reaches.
    routes: Vec<([usize; 2], Proxy)>,
    /// Nothing listens here.
    _dead_end: Port,
}

/// One NATS server.
pub struct NatsNode {
    site: Arc<Site>,
    name: String,
    program: PathBuf,
    config_file: PathBuf,
    base_config: String,
    store: PathBuf,
    client_port: Port,
    monitor_port: Port,
    _route_port: Port,
    process: Mutex<Option<Arc<Process>>>,
}

/// A copy of stored data, to restore later.
#[derive(Debug)]
pub struct Snapshot(pub(crate) PathBuf);

impl Snapshot {
    pub(crate) fn save(&self, name: &str, store: &Path) {
        copy_dir(store, &self.0.join(name)).expect("copy a store");
    }

    pub(crate) fn load(&self, name: &str, store: &Path) {
        fs::remove_dir_all(store).expect("remove a store");
        copy_dir(&self.0.join(name), store).expect("restore a store");
    }
}

impl Nats {
    pub(crate) async fn new(site: &Arc<Site>, program: &Path, options: &NatsOptions) -> Self {
        let route_ports: Vec<_> = (0..options.nodes).map(|_| Port::reserve()).collect();
        let direct = Vec::from_iter(route_ports.iter().map(Port::address));
        let mut routes = Vec::new();
        for from in (0..options.nodes).filter(|_| options.proxied_routes) {
            for to in (0..options.nodes).filter(|to| *to != from) {
                routes.push(([from, to], Proxy::start(direct[to]).await));
            }
        }
        let dead_end = Port::reserve();
        let node = |(index, route_port): (usize, Port)| {
            let name = format!("nats-{index}");
            let (client_port, monitor_port, store) =
                (Port::reserve(), Port::reserve(), site.dir().join(&name));
            fs::create_dir(&store).expect("make a store");
            let mut config = format!("server_name: {name}\nlisten: {client_port}\nhttp: {monitor_port}\n");
            if options.jetstream {
                let limit = options.max_store.map(|bytes| format!(", max_file_store: {bytes}"));
                let _ = writeln!(
                    config,
                    "jetstream {{ store_dir: {}{} }}",
                    json!(store),
                    limit.unwrap_or_default()
                );
            }
            if options.nodes > 1 {
                let mut cluster = format!("name: sandbox, listen: \"{route_port}\"");
                let mut peers = direct.clone();
                if options.proxied_routes {
                    let own = routes.iter().filter(|([from, _], _)| *from == index);
                    peers = own.map(|(_, proxy)| proxy.address()).collect();
                    // Servers tell one another this address, and would use the real one to get round a proxy.
                    let _ = write!(cluster, ", advertise: \"{dead_end}\"");
                }
                let peers = Vec::from_iter(peers.iter().map(|peer| format!("nats://{peer}")));
                let _ = write!(cluster, ", routes: {}", json!(peers));
                // Advertised addresses would let a client get round its proxy.
                let _ = writeln!(config, "cluster {{ {cluster}, no_advertise: true }}");
            }
            NatsNode {
                site: site.clone(),
                program: program.into(),
                config_file: site.dir().join(format!("{name}.conf")),
                base_config: config,
                name,
                store,
                client_port,
                monitor_port,
                _route_port: route_port,
                process: Mutex::new(None),
            }
        };
        let nodes = route_ports.into_iter().enumerate().map(node).collect();
        let nats = Self { site: site.clone(), nodes, routes, _dead_end: dead_end };
        nats.configure(&options.config);
        nats
    }

    /// The value for `NATS_URL`: each node's URL, joined by commas.
    pub fn url(&self) -> String {
        self.nodes.iter().map(NatsNode::url).collect::<Vec<_>>().join(",")
    }

    /// Each server.
    pub fn nodes(&self) -> &[NatsNode] {
        &self.nodes
    }

    /// A new proxy in front of the first node.
    pub async fn proxy(&self) -> Proxy {
        Proxy::start(self.nodes[0].address()).await
    }

    /// The proxies between one node and these peers. Stalling them all cuts the node off.
    pub fn routes(&self, node: usize, peers: &[usize]) -> Vec<&Proxy> {
        assert!(!self.routes.is_empty(), "this sandbox was built without proxied_routes()");
        let joins = |ends: &[usize; 2]| {
            peers.iter().any(|peer| *peer != node && ends.contains(&node) && ends.contains(peer))
        };
        self.routes.iter().filter(|(ends, _)| joins(ends)).map(|(_, proxy)| proxy).collect()
    }

    /// Replaces the extra configuration, from each node's next start or SIGHUP.
    pub fn configure(&self, config: &str) {
        for node in &self.nodes {
            fs::write(&node.config_file, format!("{}{config}\n", node.base_config)).expect("write a config");
        }
    }

    /// Replaces the extra configuration, and has each running node load it.
    pub fn reload(&self, config: &str) {
        self.configure(config);
        self.nodes.iter().for_each(|node| node.process().signal(Signal::SIGHUP));
    }

    /// Starts each node that is down, and waits until all are healthy, JetStream included.
    pub async fn start(&self) {
        self.nodes.iter().for_each(NatsNode::spawn);
        join_all(self.nodes.iter().map(|node| node.healthy("healthz"))).await;
    }

    /// Stops every node with SIGTERM.
    pub async fn stop(&self) {
        join_all(self.nodes.iter().map(NatsNode::stop)).await;
    }

    /// Stops every node with SIGKILL.
    pub fn kill(&self) {
        self.nodes.iter().for_each(NatsNode::kill);
    }

    /// Kills every node, and starts it again with nothing stored.
    pub async fn wipe(&self) {
        self.kill();
        self.nodes.iter().for_each(NatsNode::empty_store);
        self.start().await;
    }

    /// Stops every node, copies what it stores, and starts it again.
    pub async fn snapshot(&self) -> Snapshot {
        self.stop().await;
        let snapshot = Snapshot(self.site.fresh_path("", "nats-snapshot"));
        self.nodes.iter().for_each(|node| snapshot.save(&node.name, &node.store));
        self.start().await;
        snapshot
    }

    /// Kills every node, and starts it again rolled back to `snapshot`.
    pub async fn restore(&self, snapshot: &Snapshot) {
        self.kill();
        self.nodes.iter().for_each(|node| snapshot.load(&node.name, &node.store));
        self.start().await;
    }
}

impl NatsNode {
    /// Its server name, as JetStream reports a leader: `nats-0` and so on.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where clients connect.
    pub fn address(&self) -> SocketAddr {
        self.client_port.address()
    }

    /// That address as a URL.
    pub fn url(&self) -> String {
        format!("nats://{}", self.client_port)
    }

    /// Its latest process, to pause, measure or read the log of.
    pub fn process(&self) -> Arc<Process> {
        self.process.lock().clone().expect("a node is started with its sandbox")
    }

    /// A page of its monitoring port, such as `connz` or `jsz?streams=true`.
    pub async fn monitor(&self, page: &str) -> Value {
        let text =
            http_get(&format!("http://{}/{page}", self.monitor_port)).await.expect("a monitoring page");
        serde_json::from_str(&text).expect("JSON from the monitoring port")
    }

    /// Whether a page of its monitoring port, such as `/healthz`, succeeds.
    pub async fn passes(&self, probe: &str) -> bool {
        http_get(&format!("http://{}{probe}", self.monitor_port)).await.is_ok()
    }

    /// Removes all that it stores. It must be down.
    pub fn empty_store(&self) {
        fs::remove_dir_all(&self.store).and_then(|()| fs::create_dir(&self.store)).expect("wipe a store");
    }

    /// Cuts each file of messages in half, as a disk that lost power might. It must be down.
    pub fn tear_store(&self) {
        let mut paths = vec![self.store.clone()];
        while let Some(path) = paths.pop() {
            if let Ok(entries) = fs::read_dir(&path) {
                paths.extend(entries.flatten().map(|entry| entry.path()));
            } else if path.extension().is_some_and(|extension| extension == "blk") {
                let file = fs::File::options().write(true).open(&path).expect("open a block");
                file.metadata().and_then(|found| file.set_len(found.len() / 2)).expect("cut a block");
            }
        }
    }

    /// Starts it if it is down, and waits until it takes clients. Its cluster may still lack a leader.
    pub async fn start(&self) {
        self.spawn();
        self.healthy("healthz?js-enabled-only=true").await;
    }

    /// Stops it with SIGTERM.
    pub async fn stop(&self) {
        self.process().terminate().await;
    }

    /// Stops it with SIGKILL.
    pub fn kill(&self) {
        self.process().kill();
    }

    fn spawn(&self) {
        let mut process = self.process.lock();
        if !process.as_ref().is_some_and(|process| process.is_running()) {
            let mut command = isolated(&self.program);
            command.arg("--config").arg(&self.config_file);
            *process = Some(Arc::new(Process::spawn(&self.site, &self.name, &mut command)));
        }
    }

    async fn healthy(&self, page: &str) {
        let url = format!("http://{}/{page}", self.monitor_port);
        self.process().until("be healthy", || http_get(&url)).await;
    }
}
