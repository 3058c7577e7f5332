//! Which workers are served, as whom, and for which kinds.

use kubebus_kube::AllowList;
use kubebus_protocol::{Name, Profile, Refusal, refusal};

use crate::options::Options;

/// No worker may have these names, or it could use the bucket of the watcher or the writer.
const RESERVED: [&str; 2] = ["watcher", "writer"];

#[derive(Clone)]
pub(crate) struct Policy {
    /// The namespace of the ServiceAccounts to impersonate.
    impersonate: Option<Name>,
    /// The patterns of `--allow-worker`.
    allowed: Vec<String>,
    pub kinds: AllowList,
    profiles: &'static [Profile],
}

impl Policy {
    pub fn new(options: &Options, kinds: AllowList, profiles: &'static [Profile]) -> Self {
        let impersonate = options.impersonate.then(|| options.impersonate_namespace.clone());
        Self { impersonate, allowed: options.allow_worker.clone(), kinds, profiles }
    }

    /// The profile of a built-in worker.
    pub fn profile(&self, worker: &Name) -> Option<&'static Profile> {
        Profile::find(self.profiles, worker)
    }

    /// Whether `worker` may send intents.
    pub fn check(&self, worker: &Name) -> Result<(), Refusal> {
        let name = worker.as_str();
        let matches = |pattern: &String| {
            pattern.strip_suffix('*').map_or(pattern == name, |prefix| name.starts_with(prefix))
        };
        let profile = self.profile(worker);
        if RESERVED.contains(&name) || profile.is_some_and(|profile| !profile.writes) {
            Err(refusal!(NotAllowed, "a worker cannot be named {name}"))
        } else if profile.is_some() || self.impersonate.is_some() || self.allowed.iter().any(matches) {
            Ok(())
        } else {
            Err(refusal!(
                NotAllowed,
                "the writer does not serve {name}; start the writer with --allow-worker {name}"
            ))
        }
    }

    /// Whether `identity` may have its bucket made.
    pub fn check_enrolment(&self, identity: &Name) -> Result<(), Refusal> {
        if self.profile(identity).is_some() { Ok(()) } else { self.check(identity) }
    }

    /// The user to impersonate for a worker.
    pub fn user(&self, worker: &Name) -> Option<String> {
        self.impersonate
            .as_ref()
            .map(|namespace| format!("system:serviceaccount:{namespace}:kubebus-{worker}"))
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use kubebus_profiles::BUILT_IN;

    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        options: Options,
    }

    fn served(flags: &[&str]) -> Vec<&'static str> {
        let policy =
            Policy::new(&Flags::parse_from([&["x"], flags].concat()).options, "*".parse().unwrap(), BUILT_IN);
        let workers = ["lease-renewer", "mine", "mine-too", "watcher"];
        workers.into_iter().filter(|worker| policy.check(&worker.parse().unwrap()).is_ok()).collect()
    }

    #[test]
    fn publishers_of_manifests_get_a_bucket_and_nothing_else() {
        for flags in [&["x"][..], &["x", "--allow-worker=*"], &["x", "--impersonate"]] {
            let policy = Policy::new(&Flags::parse_from(flags).options, "*".parse().unwrap(), BUILT_IN);
            let name = "manifests".parse().unwrap();
            assert!(policy.check_enrolment(&name).is_ok() && policy.check(&name).is_err());
        }
    }

    #[test]
    fn only_built_in_and_named_workers_get_the_writers_own_rights() {
        assert_eq!(served(&[]), ["lease-renewer"]);
        assert_eq!(served(&["--allow-worker=mine"]), ["lease-renewer", "mine"]);
        assert_eq!(served(&["--allow-worker=mine-*"]), ["lease-renewer", "mine-too"]);
        assert_eq!(served(&["--allow-worker=*"]), ["lease-renewer", "mine", "mine-too"]);
        assert_eq!(served(&["--impersonate"]), ["lease-renewer", "mine", "mine-too"]);
    }
}
