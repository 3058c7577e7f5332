//! Giving each pod an IP that no other has.
//!
//! The pods themselves are the only record, so nothing is lost in a restart or a wipe, and deleting a pod frees its
//! address. Two pods may choose the same one at the same moment. So a pod first writes its choice, and starts only
//! when that has come back through the feed: by then the feed has shown every earlier choice too.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use ipnet::IpNet;
use kubebus_runtime::{Context, Halt, Object, Store};

use crate::{dice, pod::Pod};

/// Indexes pods by the address that they hold.
pub(crate) const BY_IP: &str = "ip";
/// No real network has these addresses.
pub(crate) const DEFAULT_RANGE: IpNet = IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(240, 0, 0, 0)), 8);
/// In a range with this many bits a clash is so rare that a pod starts at once, and moves if there is one.
const VAST: u8 = 24;
/// All of a smaller range is searched. A larger one counts as full when about one address in 1,000 is left.
const MAX_TRIES: u128 = 4096;

/// What stands between a pod and an address of its own.
pub(crate) enum Address {
    /// It has one.
    Settled,
    /// This one is free, and the pod may start with it.
    Sure(IpAddr),
    /// This one seems free.
    Choice(IpAddr),
    /// Another pod has chosen the same, and will give way.
    Contested,
    Exhausted,
}

/// The pods that use an address. One that has finished only shows it.
pub(crate) fn users(cx: &Context, pods: &Store<Pod>, ip: &str) -> Result<Vec<Arc<Object<Pod>>>, Halt> {
    Ok(cx.list(pods, BY_IP, ip)?.into_iter().filter(|pod| !pod.has_finished()).collect())
}

/// `can_move` says whether another pod would be given a new address, as one on a failed node would not.
pub(crate) fn find(
    cx: &Context,
    pods: &Store<Pod>,
    pod: &Object<Pod>,
    range: IpNet,
    can_move: impl Fn(&Pod) -> bool,
) -> Result<Address, Halt> {
    if let Some(held) = pod.held_ip() {
        let rank = |pod: &Object<Pod>| (can_move(pod), pod.is_pending(), pod.uid.clone());
        let users = users(cx, pods, held)?;
        if users.iter().all(|other| rank(other) >= rank(pod)) {
            return Ok(if users.len() > 1 && pod.is_pending() {
                Address::Contested
            } else {
                Address::Settled
            });
        }
    }
    let mut reusable = None;
    for ip in candidates(range, &pod.uid) {
        let holders = cx.list(pods, BY_IP, ip.to_string())?;
        if holders.is_empty() {
            let is_sure = host_bits(range) >= VAST && pod.held_ip().is_none();
            return Ok(if is_sure { Address::Sure(ip) } else { Address::Choice(ip) });
        }
        // A Job keeps its finished pods, which would otherwise fill the range and stall it.
        reusable = reusable.or(holders.iter().all(|holder| holder.has_finished()).then_some(ip));
    }
    Ok(reusable.map_or(Address::Exhausted, Address::Choice))
}

fn host_bits(range: IpNet) -> u8 {
    range.max_prefix_len() - range.prefix_len()
}

/// The addresses of a range but for its first and last, in an order that the uid decides.
fn candidates(range: IpNet, uid: &str) -> impl Iterator<Item = IpAddr> {
    let last = (1_u128 << host_bits(range).min(64)) - 1;
    // An odd stride visits every address once, as their number is a power of two.
    let [first, stride] = [dice(&[uid]), dice(&[uid, "stride"]) | 1].map(u128::from);
    let offsets = (0..MAX_TRIES.min(last + 1)).map(move |step| (first + step * stride) & last);
    offsets.filter(move |offset| (1..last).contains(offset)).map(move |offset| match range.network() {
        IpAddr::V4(network) => Ipv4Addr::from_bits(network.to_bits() | offset as u32).into(),
        IpAddr::V6(network) => Ipv6Addr::from_bits(network.to_bits() | offset).into(),
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_address_of_a_range_is_tried_once() {
        for (range, count) in [
            ("10.0.0.1/24", 254),
            ("10.0.0.8/30", 2),
            ("10.0.0.8/32", 0),
            ("fd00::/120", 254),
            ("::/0", 4096),
        ] {
            let range: IpNet = range.parse().unwrap();
            for uid in ["a", "b", "c"] {
                let tried = BTreeSet::from_iter(candidates(range, uid));
                assert_eq!(tried.len(), count, "{range}");
                assert!(tried.iter().all(|ip| range.contains(ip) && *ip != range.network()));
            }
        }
    }
}
