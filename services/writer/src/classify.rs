//! The classes of intent that the writer treats differently.

use kubebus_protocol::{Intent, Verb};

/// Whether it is about a Lease. Those have a lane of their own.
pub(crate) fn is_lease(intent: &Intent) -> bool {
    intent.target.kind == "Lease"
        && intent.target.group() == "coordination.k8s.io"
        && intent.verb != Verb::Event
}

/// Whether it takes or renews a Lease. Only an operator may stop that: nodes and leaders depend on it.
pub(crate) fn keeps_a_lease(intent: &Intent) -> bool {
    is_lease(intent) && intent.verb != Verb::Delete
}

/// Whether it is a heartbeat, which gets no audit record. Only the renewal of a Lease can be one, or a
/// worker could hide any write by calling it a heartbeat.
pub(crate) fn is_heartbeat(intent: &Intent) -> bool {
    intent.heartbeat && is_lease(intent) && matches!(intent.verb, Verb::Replace | Verb::Patch)
}

/// Whether it changes an existing object. An eviction or a binding is a create only in form.
pub(crate) fn needs_preconditions(intent: &Intent) -> bool {
    intent.verb.needs_preconditions() || (intent.verb == Verb::Create && !intent.subresource.is_empty())
}

/// Whether the API server answers it with the object as it is afterwards, so that it can have a diff.
pub(crate) fn has_fields(intent: &Intent) -> bool {
    match intent.verb {
        Verb::Create => intent.subresource.is_empty(),
        verb => matches!(verb, Verb::Replace | Verb::Patch | Verb::Apply),
    }
}

/// Whether it deletes or evicts its target.
pub(crate) fn is_deletion(intent: &Intent) -> bool {
    intent.verb == Verb::Delete || (intent.verb == Verb::Create && intent.subresource == "eviction")
}
