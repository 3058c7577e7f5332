//! What a process gives to the services that it runs.

use kubebus_telemetry::Health;
use tokio_util::sync::CancellationToken;

use crate::{Bus, Error, MemberOptions, Options, Role};

/// What a service needs from the process that runs it.
#[derive(Clone)]
#[non_exhaustive]
pub struct Host {
    /// How to reach the bus.
    pub bus: Options,
    /// How to be a member.
    pub member: MemberOptions,
    /// Where to report readiness.
    pub health: Health,
    /// Cancelled when the service should finish its work and return.
    pub shutdown: CancellationToken,
    /// Whether workers run as shadows, which take no live shard and change nothing.
    pub shadow: bool,
}

impl Host {
    /// Gathers the parts.
    pub fn new(bus: Options, member: MemberOptions, health: Health, shutdown: CancellationToken) -> Self {
        Self { bus, member, health, shutdown, shadow: false }
    }

    /// Connects as `identity`, waiting for NATS to be reachable. Gives `None` if shut down first.
    pub async fn connect(&self, identity: &str, role: Role) -> Result<Option<Bus>, Error> {
        if self.shadow && role == Role::Core {
            return Err(Error::Config(format!("--shadow is for workers, and the {identity} is not one")));
        }
        let connecting = Bus::connect(&self.bus, identity, role, &self.health);
        let bus = self.shutdown.run_until_cancelled(connecting).await.transpose()?;
        Ok(bus.inspect(|bus| bus.set_shadow(self.shadow)))
    }
}
