//! Leaving a NATS server that is cut off from its peers.
//!
//! Such a server keeps its clients and answers their pings, so the client library never leaves it. From one
//! connection it looks just like an election, or a full store, when moving would only cost every cache a
//! replay. So a client moves only once another server has done what its own cannot.

use std::{sync::atomic::Ordering, time::Duration};

use async_nats::connection::State;
use kubebus_telemetry::metrics;
use tokio::time::timeout;

use crate::Bus;

/// Each connection goes to a random server, as it must behind a load balancer, so it may take several.
const ATTEMPTS: usize = 8;
const CONNECT_TIME: Duration = Duration::from_secs(2);

metrics::declare! { pub(crate) MOVES = counter("kubebus.nats.moves", "Times that a client left a NATS server that could not serve it"); }

impl Bus {
    /// Moves this connection to another server if `works` holds there and not here. Call it after a failure.
    pub async fn leave_if_cut_off<F: Future<Output = bool>>(&self, works: impl Fn(Self) -> F) {
        let here = self.client().server_info();
        if here.cluster.is_none() || self.client().connection_state() != State::Connected {
            return;
        }
        let Some(other) = self.connect_elsewhere(&here.server_id).await else { return };
        if !works(other).await || works(self.clone()).await {
            return;
        }
        tracing::warn!(
            "the NATS server {} cannot serve this client, and another can; leaving it",
            here.server_name
        );
        MOVES.add(1, &[]);
        for _ in 0..ATTEMPTS {
            if !self.is_on(&here.server_id) {
                return;
            }
            self.is_moving().store(true, Ordering::Release);
            let mut breaks = self.breaks();
            let reconnecting = async {
                _ = self.client().force_reconnect().await;
                _ = breaks.changed().await;
                // This completes once there is a new connection.
                _ = self.client().flush().await;
            };
            _ = timeout(CONNECT_TIME, reconnecting).await;
        }
    }

    fn is_on(&self, server_id: &str) -> bool {
        self.client().server_info().server_id == server_id
    }

    async fn connect_elsewhere(&self, server_id: &str) -> Option<Self> {
        for _ in 0..ATTEMPTS {
            let other = timeout(CONNECT_TIME, self.connect_again()).await.ok()?.ok()?;
            if !other.is_on(server_id) {
                return Some(other);
            }
        }
        None
    }
}
