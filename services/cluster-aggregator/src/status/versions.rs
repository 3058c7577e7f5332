//! Sums and orders the `versions` of a counter block.

use std::cmp::Ordering;
use std::collections::HashMap;

use semver::Version;

use crate::objects::VersionCount;

/// The limits of the Cluster's schema.
const MAX_ENTRIES: usize = 32;
const MAX_VERSION_BYTES: usize = 256;

/// Sums per exact string, lowest version first.
pub(crate) fn sum(counts: Vec<VersionCount>) -> Vec<VersionCount> {
    let mut places = HashMap::new();
    let mut totals: Vec<(Option<Version>, VersionCount)> = Vec::new();
    for VersionCount { version, replicas } in counts {
        let place = *places.entry(version).or_insert_with_key(|version| {
            totals.push((parse(version), VersionCount { version: version.clone(), replicas: 0 }));
            totals.len() - 1
        });
        let total = &mut totals[place].1.replicas;
        *total = total.saturating_add(replicas);
    }
    totals.sort_by(|(a, a_count), (b, b_count)| match (a, b) {
        (Some(a), Some(b)) => a.cmp_precedence(b),
        (None, None) => a_count.version.cmp(&b_count.version),
        _ => a.is_none().cmp(&b.is_none()),
    });
    // Builds have only a partial order, on which the standard sort may panic. Insertion is what Go does.
    for end in 1..totals.len() {
        for place in (1..=end).rev() {
            if !build_precedes(&totals[place], &totals[place - 1]) {
                break;
            }
            totals.swap(place, place - 1);
        }
    }
    totals.into_iter().map(|(_, count)| count).collect()
}

/// Whether two lists differ at most in their order. Upstream's is random for builds such as `+rke2r1` and `+rke2r2`.
pub(super) fn are_equivalent(ours: &[VersionCount], theirs: &[VersionCount]) -> bool {
    ours.len() == theirs.len() && ours.iter().all(|count| theirs.contains(count)) && is_well_formed(theirs)
}

/// Whether a list has only semantic versions, lowest first, and no negative count.
pub(super) fn is_well_formed(counts: &[VersionCount]) -> bool {
    let parsed =
        Vec::from_iter(counts.iter().map(|count| parse(&count.version).filter(|_| count.replicas >= 0)));
    let is_in_order = |a: &Version, b: &Version| {
        a.cmp_precedence(b)
            .then_with(|| compare_builds(&a.build, &b.build).unwrap_or(Ordering::Equal))
            .is_le()
    };
    parsed.iter().all(Option::is_some) && parsed.iter().flatten().is_sorted_by(|a, b| is_in_order(a, b))
}

/// Cuts a list down to what the schema accepts.
pub(super) fn limited(mut counts: Vec<VersionCount>) -> Vec<VersionCount> {
    counts.truncate(MAX_ENTRIES);
    for VersionCount { version, replicas } in &mut counts {
        version.truncate(version.floor_char_boundary(MAX_VERSION_BYTES));
        *replicas = (*replicas).max(0);
    }
    counts
}

/// Whether `a` goes before `b` although semver ranks them the same.
fn build_precedes(a: &(Option<Version>, VersionCount), b: &(Option<Version>, VersionCount)) -> bool {
    let (Some(a_version), Some(b_version)) = (&a.0, &b.0) else { return false };
    a_version.cmp_precedence(b_version).is_eq()
        && compare_builds(&a_version.build, &b_version.build)
            .is_some_and(|order| order.then_with(|| a.1.version.cmp(&b.1.version)).is_lt())
}

/// Numbers compare, and go before words. Two different words do not compare.
fn compare_builds(a: &str, b: &str) -> Option<Ordering> {
    let number =
        |part: &str| part.bytes().all(|byte| byte.is_ascii_digit()).then(|| part.parse().unwrap_or(u64::MAX));
    let a = a.split_terminator('.');
    let b = b.split_terminator('.');
    for (a, b) in a.clone().zip(b.clone()) {
        let order = match (number(a), number(b)) {
            (Some(a), Some(b)) => a.cmp(&b),
            (None, None) if a != b => return None,
            (a, b) => a.is_none().cmp(&b.is_none()),
        };
        if order.is_ne() {
            return Some(order);
        }
    }
    Some(a.count().cmp(&b.count()))
}

/// Semver, forgiving a `v`, leading zeroes, and a missing minor or patch number.
fn parse(text: &str) -> Option<Version> {
    let text = text.trim();
    let text = text.strip_prefix('v').unwrap_or(text);
    let (core, suffix) = text.split_at(text.find(['-', '+']).unwrap_or(text.len()));
    let numbers: Vec<u64> = core.split('.').map(|number| number.parse().ok()).collect::<Option<_>>()?;
    match numbers[..] {
        [major, minor, patch] => format!("{major}.{minor}.{patch}{suffix}").parse().ok(),
        [major, minor] if suffix.is_empty() => Some(Version::new(major, minor, 0)),
        [major] if suffix.is_empty() => Some(Version::new(major, 0, 0)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(versions: &str) -> String {
        let counts = versions.split(' ').map(|version| VersionCount { version: version.into(), replicas: 1 });
        sum(counts.collect()).iter().map(|count| count.version.as_str()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn versions_ascend_by_semver_and_unparsable_ones_come_last_as_text() {
        assert_eq!(
            order("zzz v1.10.0 1.2-rc v1.9 v1.10.0-rc.1 1.02.0 latest"),
            "1.02.0 v1.9 v1.10.0-rc.1 v1.10.0 1.2-rc latest zzz"
        );
    }

    #[test]
    fn ties_go_by_numeric_builds_and_then_by_text() {
        assert_eq!(
            order("v1.0.0+k3s.10 v1.0.0+k3s.9 v1.0.0+7 v1.0.0 1.0.0 v1.0.0+k3s"),
            "1.0.0 v1.0.0 v1.0.0+7 v1.0.0+k3s v1.0.0+k3s.9 v1.0.0+k3s.10"
        );
    }

    #[test]
    fn builds_that_do_not_compare_keep_their_order() {
        assert_eq!(order("v1.0.0+b v2.0.0 v1.0.0+a"), "v1.0.0+b v1.0.0+a v2.0.0");
        assert_eq!(order("v1.0.0+a v2.0.0 v1.0.0+b"), "v1.0.0+a v1.0.0+b v2.0.0");
    }
}
