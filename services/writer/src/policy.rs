//! Which workers are served, and as whom.

use kubebus_protocol::{
    names::Name,
    reply::{Code, Refusal},
};

use crate::Options;

pub(crate) const BUILT_IN: [&str; 6] =
    ["cluster-aggregator", "hash-checker", "leader-pool", "lease-renewer", "pod-simulator", "pps-reconciler"];
/// Their buckets must never be made or used on a worker's word.
const RESERVED: [&str; 2] = ["watcher", "writer"];
/// Publishers of manifests run on nodes. They get a bucket, and none of the writer's rights.
const PUBLISHERS: &str = "manifests";

pub(crate) fn pattern(text: &str) -> Result<String, String> {
    let sample = text.strip_suffix('*').map_or(text.into(), |prefix| format!("{prefix}x"));
    sample
        .parse::<Name>()
        .map(|_| text.into())
        .map_err(|_| "expected a worker's name, perhaps ending in *".into())
}

pub(crate) struct Policy {
    /// The namespace of the ServiceAccounts to impersonate.
    impersonate: Option<Name>,
    allowed: Vec<String>,
}

impl Policy {
    pub fn new(options: &Options) -> Self {
        let allowed =
            BUILT_IN.into_iter().map(String::from).chain(options.allow_worker.iter().cloned()).collect();
        Self { impersonate: options.impersonate.then(|| options.impersonate_namespace.clone()), allowed }
    }

    pub fn check(&self, worker: &Name) -> Result<(), Refusal> {
        let name = worker.as_str();
        let matches = |pattern: &String| {
            pattern.strip_suffix('*').map_or(pattern == name, |prefix| name.starts_with(prefix))
        };
        if RESERVED.contains(&name) || name == PUBLISHERS {
            Err(Refusal::new(Code::NotAllowed, format_args!("a worker cannot be named {name}")))
        } else if self.impersonate.is_some() || self.allowed.iter().any(matches) {
            Ok(())
        } else {
            Err(Refusal::new(
                Code::NotAllowed,
                format_args!("the writer does not serve {name}; start it with --allow-worker {name}"),
            ))
        }
    }

    /// Whether `identity` may have its bucket made.
    pub fn check_enrolment(&self, identity: &Name) -> Result<(), Refusal> {
        if identity.as_str() == PUBLISHERS { Ok(()) } else { self.check(identity) }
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

    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        options: Options,
    }

    fn served(flags: &[&str]) -> Vec<&'static str> {
        let policy = Policy::new(&Flags::parse_from([&["x"], flags].concat()).options);
        let workers = ["lease-renewer", "mine", "mine-too", "watcher"];
        workers.into_iter().filter(|worker| policy.check(&worker.parse().unwrap()).is_ok()).collect()
    }

    #[test]
    fn publishers_of_manifests_get_a_bucket_and_nothing_else() {
        for flags in [&["x"][..], &["x", "--allow-worker=*"], &["x", "--impersonate"]] {
            let (policy, name) =
                (Policy::new(&Flags::parse_from(flags).options), PUBLISHERS.parse().unwrap());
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
