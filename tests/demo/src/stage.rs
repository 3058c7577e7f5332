//! What the scenes share: the sandbox, the running services and the things to try.

use std::path::{Path, PathBuf};
use std::time::Duration;

use kubebus_sandbox::{Jaeger, Port, Prometheus, Sandbox, Service};
use tokio::signal::unix::{SignalKind, signal};

/// Long enough for a user who kills a service to watch what happens without it.
const RESTART_EVERY: Duration = Duration::from_secs(5);

pub struct Stage {
    /// What runs for the rest of the demo.
    pub services: Vec<Service>,
    /// With `--observe`, where services export their traces.
    pub jaeger: Option<Jaeger>,
    /// With `--observe`, set by the last scene.
    pub prometheus: Option<Prometheus>,
    pub console: Port,
    pub sandbox: Sandbox,
    kubebus: PathBuf,
    suggestions: Vec<(String, String)>,
}

impl Stage {
    /// Starts the servers.
    pub async fn set(kubebus: PathBuf, observe: bool) -> Self {
        println!(
            "\nStarting etcd, the API server, the controller manager, the scheduler and NATS on loopback"
        );
        let sandbox = Sandbox::builder().kubebus(&kubebus).controller_manager().scheduler().start().await;
        let jaeger = if observe { Some(Jaeger::start(&sandbox).await) } else { None };
        Self {
            services: Vec::new(),
            jaeger,
            prometheus: None,
            console: Port::reserve(),
            sandbox,
            kubebus,
            suggestions: Vec::new(),
        }
    }

    pub fn console_url(&self) -> String {
        format!("http://{}", self.console)
    }

    /// Announces a scene.
    pub fn title(&self, title: &str) {
        println!("\n{title}");
    }

    /// Tells what has just happened.
    pub fn say(&self, line: impl AsRef<str>) {
        println!("  {}", line.as_ref());
    }

    /// Starts `kubebus ARGS` for the rest of the demo, and waits until it is ready.
    pub async fn start(&mut self, args: &[&str]) {
        let mut launch = self.sandbox.kubebus(args);
        if let Some(jaeger) = &self.jaeger {
            launch = launch
                .env("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", jaeger.traces_endpoint())
                .env("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc");
        }
        let service = launch.start().await;
        self.say(format!(
            "{} is ready: pid {}, http://{}",
            service.name(),
            service.pid(),
            service.http_address()
        ));
        self.services.push(service);
    }

    /// Adds a shell command to the things to try.
    pub fn suggest(&mut self, purpose: &str, command: impl Into<String>) {
        self.suggestions.push((purpose.into(), command.into()));
    }

    /// Panics if a service has ended.
    pub fn check_services(&self) {
        for service in &self.services {
            assert!(service.is_running(), "{} has ended", service.name());
        }
    }

    /// Prints how to use the cluster, and keeps every service running until Ctrl-C.
    pub async fn stay_up(&mut self) {
        let mut interrupt = signal(SignalKind::interrupt()).expect("catch Ctrl-C");
        self.print_guide();
        while tokio::time::timeout(RESTART_EVERY, interrupt.recv()).await.is_err() {
            for service in &mut self.services {
                if let Some(status) = service.exit_status() {
                    service.restart();
                    println!("{} ended ({status}); started again as pid {}", service.name(), service.pid());
                }
            }
        }
        println!("\nStopping, and removing {}", self.sandbox.dir().display());
    }

    fn print_guide(&self) {
        let tools = self.sandbox.tool_dirs().iter().map(PathBuf::as_path);
        let path: Vec<_> = self.kubebus.parent().into_iter().chain(tools).map(quoted).collect();
        println!("\nThe cluster is up, and its console is at {}. In another terminal:\n", self.console_url());
        println!("  export KUBECONFIG={}", quoted(self.sandbox.kubeconfig()));
        println!("  export NATS_URL={}", self.sandbox.nats_url());
        println!("  export PATH={}:\"$PATH\"", path.join(":"));
        for (purpose, command) in &self.suggestions {
            println!("\n  # {purpose}\n  {command}");
        }
        println!("\nLogs are in {}. Ctrl-C stops everything.", self.sandbox.dir().join("logs").display());
    }
}

/// A path as one word for a shell.
fn quoted(path: &Path) -> String {
    format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"))
}
