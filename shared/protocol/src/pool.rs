//! Pools: what candidates and leader-pool tell one another, in one section of leader-pool's bucket.
//!
//! | Key in the section | Written by | Value |
//! |---|---|---|
//! | `member.<pool>.<id>` | a candidate | a member's entry, whose details are a [`Candidacy`] |
//! | `lease.<namespace>.<name>` | leader-pool | a [`LeaseEntry`] |

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use serde::{Deserialize, Serialize};

use crate::{
    names::{is_label, is_object_name, is_subdomain, token},
    target::Invalid,
};

/// The service that holds Leases for candidates, and owns the bucket.
pub const SERVICE: &str = "leader-pool";
/// The section of its bucket that candidates share.
pub const SECTION: &str = "pools";
/// The annotation that holds the term, on a pool's Lease and on each object that a leader applied.
pub const TERM_ANNOTATION: &str = "kubebus.io/term";
/// How many kinds a pool can record.
pub const MAX_KINDS: usize = 64;

/// So that `pool-<name>` is still a DNS label.
const MAX_NAME: usize = 58;

/// A name, a version or a Lease that no pool can have.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct InvalidPool(Invalid);

fn require(valid: bool, part: &'static str, value: &str, expected: &str) -> Result<(), InvalidPool> {
    Invalid::unless(valid, part, value, expected).map_err(InvalidPool)
}

/// One election: a name, perhaps a version, and the Lease that decides it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pool {
    name: String,
    version: Option<String>,
    lease_name: Option<String>,
    lease_namespace: Option<String>,
}

impl Pool {
    /// The pool of this name, without a version.
    pub fn new(name: &str) -> Result<Self, InvalidPool> {
        let expected = "use 1 to 58 lower-case letters, digits and inner hyphens";
        require(is_label(name) && name.len() <= MAX_NAME, "pool name", name, expected)?;
        Ok(Self { name: name.into(), version: None, lease_name: None, lease_namespace: None })
    }

    /// The pool of one minor version: `v1.30.2+k0s.0` gives that of `1.30`.
    pub fn with_version(self, version: &str) -> Result<Self, InvalidPool> {
        let minor = minor_version(version);
        require(minor.is_some(), "version", version, "expected major.minor, as in 1.30 or v1.30.2+build")?;
        Ok(Self { version: minor, ..self })
    }

    /// Uses the Lease of this name, as an existing election does.
    pub fn with_lease_name(self, name: &str) -> Result<Self, InvalidPool> {
        let expected = "use lower-case letters, digits, and inner hyphens and dots";
        require(is_object_name(name), "Lease name", name, expected)?;
        Ok(Self { lease_name: Some(name.into()), ..self })
    }

    /// Uses a Lease in this namespace, instead of the one that leader-pool is configured with.
    pub fn with_lease_namespace(self, namespace: &str) -> Result<Self, InvalidPool> {
        let expected = "use 1 to 63 lower-case letters, digits and inner hyphens";
        require(is_label(namespace), "Lease namespace", namespace, expected)?;
        Ok(Self { lease_namespace: Some(namespace.into()), ..self })
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its version, as `major.minor`.
    pub fn version(&self) -> Option<&str> {
        self.version.as_deref()
    }

    /// The name of its Lease: by default `kubebus-<name>` or `kubebus-<name>-<version>`.
    pub fn lease_name(&self) -> String {
        match (&self.lease_name, &self.version) {
            (Some(name), _) => name.clone(),
            (None, Some(version)) => format!("kubebus-{}-{version}", self.name),
            (None, None) => format!("kubebus-{}", self.name),
        }
    }

    /// The namespace of its Lease, if one was chosen.
    pub fn lease_namespace(&self) -> Option<&str> {
        self.lease_namespace.as_deref()
    }

    /// Whether its Lease was chosen by name, and so may serve others too.
    pub fn has_named_lease(&self) -> bool {
        self.lease_name.is_some()
    }

    /// The worker that `kubebus lead` acts as: `pool-<name>`, for every version.
    pub fn identity(&self) -> String {
        format!("pool-{}", self.name)
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.version.iter().try_for_each(|version| write!(f, " {version}"))
    }
}

fn minor_version(text: &str) -> Option<String> {
    let bare = text.strip_prefix(['v', 'V']).unwrap_or(text);
    let (numbers, suffix) = bare.split_at(bare.find(['-', '+']).unwrap_or(bare.len()));
    let numbers: Vec<u32> = numbers.split('.').map(|number| number.parse().ok()).collect::<Option<_>>()?;
    let plain = suffix.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-+_".contains(&byte));
    match numbers[..] {
        [major, minor] | [major, minor, _] if plain => Some(format!("{major}.{minor}")),
        _ => None,
    }
}

/// What a candidate is there for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Purpose {
    /// To lead.
    #[default]
    Lead,
    /// To delete the pool's objects. It is chosen only while the pool has no other candidate.
    Retire,
    /// It has deleted them, so the Lease can go too.
    Retired,
}

/// What a candidate says in the details of its member's entry.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Candidacy {
    /// What it stands for.
    pub pool: Pool,
    /// Why.
    pub purpose: Purpose,
    /// The kinds that it wants recorded on the Lease while it leads, such as `Deployment.apps`.
    pub kinds: BTreeSet<String>,
}

impl Candidacy {
    /// Standing for `pool`.
    pub fn new(pool: Pool, purpose: Purpose) -> Self {
        Self { pool, purpose, kinds: BTreeSet::new() }
    }

    /// The details of its entry. The pool's name is in the key, which NATS permissions can confine.
    pub fn details(&self) -> BTreeMap<String, String> {
        let purpose = match self.purpose {
            Purpose::Lead => None,
            Purpose::Retire => Some("retire".into()),
            Purpose::Retired => Some("retired".into()),
        };
        let details = [
            ("version", self.pool.version.clone()),
            ("lease-name", self.pool.lease_name.clone()),
            ("lease-namespace", self.pool.lease_namespace.clone()),
            ("purpose", purpose),
            ("kinds", (!self.kinds.is_empty()).then(|| join_kinds(&self.kinds))),
        ];
        details.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
    }

    /// Reads the entry of the member `<pool>.<id>`, and gives the id too.
    pub fn read<'a>(
        member: &'a str,
        details: &BTreeMap<String, String>,
    ) -> Result<(&'a str, Self), InvalidPool> {
        let (name, id) = member.split_once('.').unwrap_or((member, ""));
        require(!id.is_empty(), "candidate", member, "expected <pool>.<id>")?;
        let mut pool = Pool::new(name)?;
        for (detail, value) in details {
            pool = match detail.as_str() {
                "version" => pool.with_version(value)?,
                "lease-name" => pool.with_lease_name(value)?,
                "lease-namespace" => pool.with_lease_namespace(value)?,
                _ => pool,
            };
        }
        let purpose = match details.get("purpose").map(String::as_str) {
            Some("retire") => Purpose::Retire,
            Some("retired") => Purpose::Retired,
            _ => Purpose::Lead,
        };
        let kinds = details.get("kinds").map(|text| split_kinds(text)).unwrap_or_default();
        Ok((id, Self { pool, purpose, kinds }))
    }
}

/// Kinds as one text, separated by commas.
pub fn join_kinds(kinds: &BTreeSet<String>) -> String {
    Vec::from_iter(kinds.iter().map(String::as_str)).join(",")
}

/// Reverses [`join_kinds`], leaving out what cannot be a kind.
pub fn split_kinds(text: &str) -> BTreeSet<String> {
    let kinds = text.split(',').filter(|kind| is_subdomain(&kind.to_ascii_lowercase()));
    kinds.take(MAX_KINDS).map(String::from).collect()
}

/// The key of a Lease's entry.
pub fn lease_key(namespace: &str, name: &str) -> String {
    format!("lease.{}.{}", token(namespace), token(name))
}

/// The fact that a write of the Lease succeeded, and named one renewal of a candidate.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Grant {
    /// The candidate's member id, which is the Lease's holder.
    pub member: String,
    /// A renewal of its entry that was seen before the Lease was written. The candidate counts its
    /// deadline from when it sent that one, so a late grant is merely a short one.
    pub renewal: u64,
    /// The resourceVersion that the acquiring write replaced.
    pub term: u64,
    /// The candidate's timeout.
    pub timeout_ms: u64,
}

/// What leader-pool knows of one Lease. It is rewritten by compare-and-set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct LeaseEntry {
    /// The Lease, as `namespace/name`.
    pub lease: String,
    /// The resourceVersion at which it had this holder.
    pub resource_version: u64,
    /// Its holder, a candidate or not; empty if it has none.
    pub holder: String,
    /// Its duration.
    pub duration_seconds: u32,
    /// The last grant, until its candidate has left or been revoked.
    pub grant: Option<Grant>,
    /// The kinds that the pool's leaders have recorded.
    pub kinds: BTreeSet<String>,
    /// Why leader-pool cannot read or write the Lease.
    pub problem: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn versioned(version: &str) -> Result<Pool, InvalidPool> {
        Pool::new("worker-config")?.with_version(version)
    }

    #[test]
    fn patch_releases_and_builds_share_their_minor_version_s_pool() {
        for version in ["1.30", "v1.30", "1.30.2", "v1.30.2+k0s.0", "v1.30.0-rc.1", "1.30+", "01.30"] {
            assert_eq!(versioned(version).unwrap().lease_name(), "kubebus-worker-config-1.30", "{version}");
        }
        assert_eq!(versioned("1.3").unwrap().version(), Some("1.3"));
        assert_eq!(Pool::new("a").unwrap().lease_name(), "kubebus-a");
    }

    #[test]
    fn what_is_no_name_version_or_lease_is_refused() {
        for version in
            ["", "1", "latest", "1.x", "1.30.", "1.30.2.1", "1.30 ", "1.30-a b", "1.-3", "1.99999999999"]
        {
            assert!(versioned(version).is_err(), "{version:?}");
        }
        for name in ["", "A", "a.b", "a_b", "-a", "*", &"a".repeat(59)] {
            assert!(Pool::new(name).is_err(), "{name:?}");
        }
        let pool = || Pool::new("a").unwrap();
        assert!(pool().with_lease_name("a/b").is_err());
        assert!(pool().with_lease_name("a..b").is_err());
        assert!(pool().with_lease_name(&format!("{}.example.com", "a".repeat(70))).is_ok());
        assert!(pool().with_lease_namespace("a.b").is_err());
    }

    #[test]
    fn a_candidacy_s_details_are_pinned() {
        let pool =
            versioned("v1.30.2").unwrap().with_lease_name("l").unwrap().with_lease_namespace("n").unwrap();
        let mut candidacy = Candidacy::new(pool, Purpose::Retire);
        candidacy.kinds = split_kinds("Role.rbac.authorization.k8s.io,,a b,ConfigMap");
        let details = candidacy.details();
        let pinned = serde_json::json!({
            "version": "1.30", "lease-name": "l", "lease-namespace": "n", "purpose": "retire",
            "kinds": "ConfigMap,Role.rbac.authorization.k8s.io",
        });
        assert_eq!(serde_json::json!(details), pinned);
        assert_eq!(Candidacy::read("worker-config.host-1", &details).unwrap(), ("host-1", candidacy));
        assert!(Candidacy::read("no-id", &details).is_err());
    }
}
