//! Names of the NATS headers that kubebus sets.

/// The sender's [`VERSION`](crate::VERSION).
pub const PROTOCOL: &str = "Kubebus-Protocol";
/// What a feed message is: an [`Op`](crate::feed::Op).
pub const OP: &str = "Kubebus-Op";
/// The object's uid.
pub const UID: &str = "Kubebus-Uid";
/// The object's resourceVersion.
pub const RESOURCE_VERSION: &str = "Kubebus-Resource-Version";
/// The apiVersion at which the object was read.
pub const API_VERSION: &str = "Kubebus-Api-Version";
/// The object's escaped name, present only where the subject holds a hash of it.
pub const NAME: &str = "Kubebus-Name";
/// In a feed's history: the listing, the message's sequence in the feed, and the sequence of the change before it.
pub const LINK: &str = "Kubebus-Link";
/// W3C trace context.
pub const TRACEPARENT: &str = "traceparent";
