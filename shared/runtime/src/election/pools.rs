//! Listing pools, from the bus alone.

use std::collections::BTreeMap;

use kubebus_bus::{Bucket, Bus, Error};
use kubebus_protocol::{
    MemberEntry, MemberState,
    member::MEMBER_PREFIX,
    pool::{Candidacy, LeaseEntry, Pool, Purpose, SECTION, SERVICE},
};
use serde::Serialize;

/// A pool that has candidates.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct PoolStatus {
    /// Its name.
    pub pool: String,
    /// Its version; empty if it has none.
    pub version: String,
    /// Its Lease, as `namespace/name`; empty until leader-pool has answered.
    pub lease: String,
    /// The Lease's holder, a candidate or not; empty if there is none.
    pub leader: String,
    /// The term, if a candidate holds the Lease.
    pub term: Option<u64>,
    /// The ids of its candidates, the leader included.
    pub candidates: Vec<String>,
    /// Why leader-pool cannot read or write the Lease.
    pub problem: String,
}

/// Every pool that has candidates, by name and version. It is what leader-pool last wrote, so it is out
/// of date while none runs.
pub async fn pools(bus: &Bus) -> Result<Vec<PoolStatus>, Error> {
    let records = match Bucket::section(bus, SERVICE, SECTION)?.load(&[">"]).await {
        Err(Error::NoStream) => return Ok(Vec::new()),
        records => records?,
    };
    let mut candidates = BTreeMap::<Pool, Vec<String>>::new();
    let mut entries = Vec::new();
    for record in records {
        let Some(member) = record.key.strip_prefix(MEMBER_PREFIX) else {
            entries.extend(record.value());
            continue;
        };
        if let Ok(MemberEntry { state: MemberState::Active, details, .. }) = record.value()
            && let Ok((id, Candidacy { pool, purpose: Purpose::Lead, .. })) =
                Candidacy::read(member, &details)
        {
            candidates.entry(pool).or_default().push(id.into());
        }
    }
    candidates.values_mut().for_each(|ids| ids.sort());
    Ok(candidates.into_iter().map(|(pool, ids)| status(&pool, ids, &entries)).collect())
}

/// `entries` are in the order of their writing.
fn status(pool: &Pool, candidates: Vec<String>, entries: &[LeaseEntry]) -> PoolStatus {
    let name = pool.lease_name();
    let named = entries.iter().filter(|entry| {
        entry.lease.split_once('/').is_some_and(|(namespace, lease)| {
            lease == name && pool.lease_namespace().is_none_or(|chosen| chosen == namespace)
        })
    });
    let entry = named.max_by_key(|entry| candidates.contains(&entry.holder)).cloned().unwrap_or_default();
    PoolStatus {
        pool: pool.name().into(),
        version: pool.version().unwrap_or_default().into(),
        term: entry.grant.filter(|grant| grant.member == entry.holder).map(|grant| grant.term),
        lease: entry.lease,
        leader: entry.holder,
        candidates,
        problem: entry.problem,
    }
}
