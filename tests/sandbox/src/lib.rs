//! A real Kubernetes control plane and NATS, as child processes on loopback. Start at [`Sandbox::builder`].
//!
//! This is test code: a call that cannot do its job panics and says why, unless it returns a `Result`.
//! A sandbox that is dropped by a panic prints the end of every log.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used, reason = "a panic is how a test fails")]

mod api;
mod control_plane;
mod fixtures;
mod gateway;
mod ingress;
mod metrics;
mod nats;
mod net;
mod observers;
mod pki;
mod process;
mod proxy;
mod sandbox;
mod service;
mod site;
mod tls_front;
pub mod tools;
mod wait;
mod webhooks;

pub use api::{Api, ApiError};
pub use control_plane::ControlPlane;
pub use fixtures::{condition, is_ready, simulated_node};
pub use gateway::Gateway;
pub use ingress::EmptyIngress;
pub use metrics::Metrics;
pub use nats::{Nats, NatsNode, Snapshot};
pub use net::{Port, http_get};
pub use observers::{Jaeger, Prometheus};
pub use pki::Certificate;
pub use process::{Output, Process};
pub use proxy::Proxy;
pub use sandbox::{Builder, Sandbox};
pub use service::{Launch, Service};
pub use tls_front::TlsFront;
pub use wait::{Outcome, PATIENCE, consistently, eventually, eventually_eq, eventually_within};
pub use webhooks::{BrokenWebhook, Defect};
