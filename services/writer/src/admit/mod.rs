//! The checks that depend only on the writer's flags and on the intent itself.

mod policy;
mod validate;

use kubebus_kube::AllowList;
use kubebus_protocol::{intent::Intent, reply::Refusal};
pub(crate) use policy::Policy;
pub(crate) use validate::validate;

pub(crate) struct Admission {
    /// Which workers are served.
    pub policy: Policy,
    /// Which kinds they may use.
    pub kinds: AllowList,
}

impl Admission {
    /// Refuses an intent that is malformed, or about a kind that is not allowed.
    pub fn check(&self, intent: &Intent) -> Result<(), Refusal> {
        validate(intent)?;
        self.kinds.check(intent.target.group(), &intent.target.kind)
    }
}
