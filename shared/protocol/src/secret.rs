//! Where a Secret's values can be, besides its `data`.

/// Annotations in which well-known tools keep a copy of the whole object, or of a Secret's value.
pub const COPIES: [&str; 7] = [
    "kubectl.kubernetes.io/last-applied-configuration",
    "banzaicloud.com/last-applied",
    "kapp.k14s.io/original",
    "kapp.k14s.io/original-diff",
    "kopf.zalando.org/last-handled-configuration",
    "objectset.rio.cattle.io/applied",
    "openshift.io/token-secret.value",
];
