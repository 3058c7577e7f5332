//! The annotations of a mirror pod.

pub const HASH: &str = "kubernetes.io/config.hash";
pub const MIRROR: &str = "kubernetes.io/config.mirror";
pub const SEEN: &str = "kubernetes.io/config.seen";
pub const SOURCE: &str = "kubernetes.io/config.source";
/// Marks a mirror pod as ours, and names the scope that its manifest was published for.
pub const SCOPE: &str = "kubebus.io/manifest-scope";
/// What a manifest cannot set.
pub const OVERWRITTEN: [&str; 4] = [HASH, SEEN, SOURCE, SCOPE];
