//! The guards' flags: a number for every worker, with exceptions by name.

use std::str::FromStr;

use kubebus_protocol::{Name, Profile};

/// The flags of the writer's guards.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Guards")]
#[group(id = "guards")]
pub(crate) struct Limits {
    /// Writes a second for each worker, as N, off or WORKER=N [default: 200; built-in workers 1000]
    #[arg(long, env = "KUBEBUS_WRITE_BUDGET", value_delimiter = ',', value_name = "LIMITS")]
    write_budget: Vec<Limit>,
    #[arg(long, env = "KUBEBUS_DELETE_LIMIT", value_delimiter = ',', value_name = "LIMITS", help = delete_limit_help())]
    delete_limit: Vec<Limit>,
    /// Reverted writes to one object in a minute that make a fight, as N, off or WORKER=N [default: 5]
    #[arg(long, env = "KUBEBUS_FIGHT_LIMIT", value_delimiter = ',', value_name = "LIMITS")]
    fight_limit: Vec<Limit>,
    /// The namespace of the ConfigMap kubebus-holds, which lists the workers that are paused or held
    #[arg(long, env = "KUBEBUS_HOLDS_NAMESPACE", default_value = "kube-system", value_name = "NAME")]
    pub holds_namespace: Name,
    #[arg(skip)]
    pub profiles: &'static [Profile],
}

/// Each limit is `None` where the guard is off.
fn delete_limit_help() -> String {
    let usual = Profile::named("").delete_limit;
    let others = kubebus_profiles::BUILT_IN.iter().filter(|profile| profile.delete_limit != usual);
    let others =
        String::from_iter(others.map(|profile| format!("; {} {}", profile.name, profile.delete_limit)));
    format!(
        "Deletions a minute beyond which a worker is held, as N, off or WORKER=N [default: {usual}{others}]"
    )
}

impl Limits {
    /// Takes the built-in workers' defaults from their profiles.
    pub fn with_defaults(self, profiles: &'static [Profile]) -> Self {
        Self { profiles, ..self }
    }

    fn defaults(&self, worker: &Name) -> Profile {
        Profile::find(self.profiles, worker).copied().unwrap_or(Profile::named(""))
    }

    pub fn write_budget(&self, worker: &Name) -> Option<u32> {
        choose(&self.write_budget, worker, self.defaults(worker).write_budget)
    }

    pub fn delete_limit(&self, worker: &Name) -> Option<u32> {
        choose(&self.delete_limit, worker, self.defaults(worker).delete_limit)
    }

    pub fn fight_limit(&self, worker: &Name) -> Option<u32> {
        choose(&self.fight_limit, worker, 5)
    }
}

#[derive(Clone, Debug)]
struct Limit {
    worker: Option<Name>,
    value: Option<u32>,
}

fn choose(given: &[Limit], worker: &Name, default: u32) -> Option<u32> {
    let find = |wanted: Option<&Name>| given.iter().rfind(|limit| limit.worker.as_ref() == wanted);
    find(Some(worker)).or_else(|| find(None)).map_or(Some(default), |limit| limit.value)
}

impl FromStr for Limit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (worker, value) = text.split_once('=').map_or((None, text), |(name, value)| (Some(name), value));
        let worker =
            worker.map(|name| name.trim().parse()).transpose().map_err(|error| format!("{error}"))?;
        match (value.trim(), value.trim().parse()) {
            ("off", _) => Ok(Self { worker, value: None }),
            (_, Ok(number @ 1..=1_000_000)) => Ok(Self { worker, value: Some(number) }),
            _ => Err("expected a number from 1 to 1000000 or `off`, perhaps after `WORKER=`".into()),
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        options: Limits,
    }

    pub fn options(flags: &[&str]) -> Limits {
        Flags::parse_from([&["x"], flags].concat()).options.with_defaults(kubebus_profiles::BUILT_IN)
    }

    fn delete_limits(flags: &[&str]) -> [Option<u32>; 3] {
        let options = options(flags);
        ["a", "b", "pps-reconciler"].map(|worker| options.delete_limit(&worker.parse().unwrap()))
    }

    #[test]
    fn a_name_beats_a_bare_number_which_beats_every_default() {
        assert_eq!(delete_limits(&[]), [Some(200), Some(200), Some(2000)]);
        assert_eq!(delete_limits(&["--delete-limit=a=off"]), [None, Some(200), Some(2000)]);
        assert_eq!(delete_limits(&["--delete-limit=a=7,9"]), [Some(7), Some(9), Some(9)]);
    }

    #[test]
    fn zero_is_refused_as_it_could_mean_none_or_unlimited() {
        for bad in ["0", "a=0", "-1", "", "a=", "=5", "A=5", "5/s", "99999999999"] {
            assert!(bad.parse::<Limit>().is_err(), "{bad}");
        }
    }
}
