//! What the watcher and the writer are told about a worker that ships with them.
//!
//! They name no worker themselves. The program that runs them hands in a [`Profile`] for each.

use serde_json::Value;

use crate::names::Name;

/// A worker's name, its default limits, and what `kubebus doctor` checks for it.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// Its identity on the bus. The writer serves it without `--allow-worker`.
    pub name: &'static str,
    /// Whether it may send intents. If not, it gets a bucket and nothing else.
    pub writes: bool,
    /// Its default for `--write-budget`.
    pub write_budget: u32,
    /// Its default for `--delete-limit`.
    pub delete_limit: u32,
    /// What goes wrong while it is paused, which `kubebus pause` warns of.
    pub harm_of_pause: Option<&'static str>,
    /// The rights that it needs, whatever its flags.
    pub grants: &'static [Rule<'static>],
    /// The group, version and kind of each custom kind whose status it writes. The version may be empty.
    pub custom_kinds: &'static [[&'static str; 3]],
    /// The admission webhooks that it answers.
    pub webhooks: &'static [Webhook],
    /// Gives an object whose creation one of those webhooks judges. A dry run shows that it is reached.
    pub admission_probe: Option<fn() -> Value>,
}

impl Profile {
    /// A worker with the usual limits, and nothing for `doctor` to check.
    pub const fn named(name: &'static str) -> Self {
        Self {
            name,
            writes: true,
            write_budget: 200,
            delete_limit: 200,
            harm_of_pause: None,
            grants: &[],
            custom_kinds: &[],
            webhooks: &[],
            admission_probe: None,
        }
    }

    /// As [`Self::named`], for a worker that writes once for each node or pod, and so thousands at once.
    pub const fn bulk(name: &'static str) -> Self {
        Self { write_budget: 1000, ..Self::named(name) }
    }

    /// The profile of `worker`, if it has one.
    pub fn find<'a>(profiles: &'a [Self], worker: &Name) -> Option<&'a Self> {
        profiles.iter().find(|profile| profile.name == worker.as_str())
    }
}

/// One RBAC rule.
#[derive(Clone, Copy, Debug)]
pub struct Rule<'a> {
    /// Such as `get` and `patch`.
    pub verbs: &'a [&'a str],
    /// The API group; empty for the core group.
    pub group: &'a str,
    /// Such as `pods` or `pods/status`.
    pub resource: &'a str,
    /// Empty for all namespaces.
    pub namespace: &'a str,
}

impl<'a> Rule<'a> {
    /// A rule for all namespaces.
    pub const fn new(verbs: &'a [&'a str], group: &'a str, resource: &'a str) -> Self {
        Self { verbs, group, resource, namespace: "" }
    }
}

/// An admission webhook.
#[derive(Clone, Copy, Debug)]
pub struct Webhook {
    /// Its name within its configuration.
    pub name: &'static str,
    /// Whether it is mutating, and not validating.
    pub mutating: bool,
    /// Whether it judges pods. It must then skip kube-system, or an outage could keep the bus from starting.
    pub judges_pods: bool,
    /// What goes wrong while it is not configured.
    pub harm_of_absence: &'static str,
    /// How to configure it.
    pub fix: &'static str,
}
