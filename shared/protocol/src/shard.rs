//! How keys fall into shards, and claims onto members. Replicas of different releases must agree on both.

use std::{cmp::Reverse, collections::BTreeMap};

use sha2::{Digest, Sha256};

/// The number of shards of every worker.
pub const SHARDS: usize = 64;

/// The shard of a key: the first byte of its SHA-256, modulo [`SHARDS`].
pub fn shard_of(key: &str) -> usize {
    usize::from(Sha256::digest(key)[0]) % SHARDS
}

/// The name of a shard's claim.
pub fn claim_name(shard: usize) -> String {
    format!("shard-{shard:02}")
}

/// How claims are spread over members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spread {
    /// Each claim goes to the member that ranks highest for it, whatever other claims exist.
    Independent,
    /// The same, but a member that has its share is passed over. For a set that every member agrees on.
    Even,
}

/// Gives each claim a member by rendezvous hashing. With no members the result is empty.
pub fn assign<'a>(
    claims: impl IntoIterator<Item = &'a str>,
    members: &[&'a str],
    spread: Spread,
) -> BTreeMap<&'a str, &'a str> {
    let mut claims = Vec::from_iter(claims);
    claims.sort_unstable();
    let share = match spread {
        Spread::Independent => usize::MAX,
        Spread::Even => claims.len().div_ceil(members.len().max(1)),
    };
    let mut load: BTreeMap<&str, usize> = members.iter().map(|member| (*member, 0)).collect();
    let rank = |claim: &str, member: &str| Reverse(Sha256::digest(format!("{claim}\n{member}")));
    let owners = claims.into_iter().filter_map(|claim| {
        let free = load.iter_mut().filter(|(_, count)| **count < share);
        let (member, count) = free.min_by_key(|(member, _)| rank(claim, member))?;
        *count += 1;
        Some((claim, *member))
    });
    owners.collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_shard_of_a_key_is_pinned() {
        assert_eq!(shard_of("abc"), 0xba % 64);
        assert_eq!(shard_of(""), 0xe3 % 64);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, ..crate::seeded() })]

        #[test]
        fn shards_are_all_owned_evenly_in_any_order(ids in prop::collection::btree_set("[a-z]{6}", 1..8)) {
            let claims: Vec<_> = (0..SHARDS).map(claim_name).collect();
            let mut members: Vec<_> = ids.iter().map(String::as_str).collect();
            let owners = assign(claims.iter().map(String::as_str), &members, Spread::Even);
            prop_assert_eq!(owners.len(), SHARDS);
            for member in &members {
                let held = owners.values().filter(|owner| *owner == member).count();
                prop_assert!(held <= SHARDS.div_ceil(members.len()));
            }
            members.reverse();
            prop_assert_eq!(assign(claims.iter().rev().map(String::as_str), &members, Spread::Even), owners);
        }

        #[test]
        fn a_leaving_member_moves_only_its_own_claims(ids in prop::collection::btree_set("[a-z]{6}", 2..6)) {
            let claims: Vec<_> = (0..16).map(claim_name).collect();
            let members: Vec<_> = ids.iter().map(String::as_str).collect();
            let before = assign(claims.iter().map(String::as_str), &members, Spread::Independent);
            let after = assign(claims.iter().map(String::as_str), &members[1..], Spread::Independent);
            prop_assert!(before.iter().all(|(claim, owner)| *owner == members[0] || after[claim] == *owner));
        }
    }
}
