//! Every subject, stream and bucket name, scoped by cluster.

use crate::{
    feed::FeedId,
    intent::Target,
    names::{Name, token},
};

/// The names that belong to one cluster on a shared NATS.
#[derive(Clone, Debug)]
pub struct Subjects {
    cluster: Name,
}

impl Subjects {
    /// The names of `cluster`.
    pub fn new(cluster: Name) -> Self {
        Self { cluster }
    }

    /// The cluster's name.
    pub fn cluster(&self) -> &Name {
        &self.cluster
    }

    /// `kubebus.<cluster>.<rest>`.
    pub fn scoped(&self, rest: impl std::fmt::Display) -> String {
        format!("kubebus.{}.{rest}", self.cluster)
    }

    /// What the subjects of a feed's stream begin with, the last dot included.
    pub fn feed_prefix(&self, feed: &FeedId) -> String {
        self.scoped(format_args!("obj.{feed}."))
    }

    /// The subject of one object in a feed.
    pub fn object(&self, feed: &FeedId, namespace: &str, name: &str) -> String {
        self.scoped(format_args!("obj.{feed}.{}.{}", token(namespace), token(name)))
    }

    /// The subject of a feed's marks.
    pub fn mark(&self, feed: &FeedId) -> String {
        self.scoped(format_args!("obj.{feed}.mark"))
    }

    /// The name of a feed's stream.
    pub fn feed_stream(&self, feed: &FeedId) -> String {
        format!("{}{feed}", self.feed_stream_prefix())
    }

    /// What the names of this cluster's feed streams begin with.
    pub fn feed_stream_prefix(&self) -> String {
        format!("kubebus_{}_feed_", self.cluster)
    }

    /// The name of the stream of a feed's history.
    pub fn history_stream(&self, feed: &FeedId) -> String {
        format!("kubebus_{}_history_{feed}", self.cluster)
    }

    /// What the subjects of a feed's history begin with, the last dot included. They end as the feed's do.
    pub fn history_prefix(&self, feed: &FeedId) -> String {
        self.scoped(format_args!("history.{feed}."))
    }

    /// The name of the stream that is a subscription's log.
    pub fn log_stream(&self, subscription: &Name) -> String {
        format!("kubebus_{}_events_{subscription}", self.cluster)
    }

    /// What the subjects of a subscription's events begin with, the last dot included.
    pub fn log_prefix(&self, subscription: &Name) -> String {
        self.scoped(format_args!("events.{subscription}."))
    }

    /// The name of the stream in which a subscription remembers what it has logged.
    pub fn checkpoint_stream(&self, subscription: &Name) -> String {
        format!("kubebus_{}_checkpoint_{subscription}", self.cluster)
    }

    /// What the subjects of that stream begin with, the last dot included.
    pub fn checkpoint_prefix(&self, subscription: &Name) -> String {
        self.scoped(format_args!("checkpoint.{subscription}."))
    }

    /// Where `worker` registers its interest in a feed.
    pub fn want(&self, worker: &Name, feed: &FeedId) -> String {
        self.scoped(format_args!("want.{worker}.{feed}"))
    }

    /// Where `worker` asks for its bucket to exist.
    pub fn enrol(&self, worker: &Name) -> String {
        self.scoped(format_args!("enrol.{worker}"))
    }

    /// Where `worker` sends its intents.
    pub fn write(&self, worker: &Name) -> String {
        self.scoped(format_args!("write.{worker}"))
    }

    /// Where `asker` puts a question to every replica of `worker`. They subscribe with `*` for the asker.
    pub fn survey(&self, asker: &str, worker: &Name) -> String {
        self.scoped(format_args!("survey.{asker}.{worker}"))
    }

    /// Where `asker` puts a question to one replica of the watcher or the writer.
    pub fn ask(&self, asker: &str, service: &str, question: &str) -> String {
        self.scoped(format_args!("ask.{asker}.{service}.{question}"))
    }

    /// Where an operator sends an [`Interest`](crate::recording::Interest). It is in the worker's inbox, which
    /// every worker may subscribe to.
    pub fn record(&self, worker: &Name) -> String {
        format!("{}.record", self.inbox(worker))
    }

    /// Where an operator asks every replica of `worker` a [`Question`](crate::keys::Question).
    pub fn keys(&self, worker: &Name) -> String {
        format!("{}.keys", self.inbox(worker))
    }

    /// Where an operator sends such a question as an order to run those keys now.
    pub fn retry(&self, worker: &Name) -> String {
        format!("{}.retry", self.inbox(worker))
    }

    /// Where `worker` sends the passes of the recording `id`, or its answer to the question `id`.
    pub fn recorded(&self, worker: &Name, id: &Name) -> String {
        self.scoped(format_args!("recorded.{worker}.{id}"))
    }

    /// Where an operator sends an [`Order`](crate::guard::Order).
    pub fn hold(&self) -> String {
        self.scoped(format_args!("hold.{}", crate::guard::OPERATOR))
    }

    /// The prefix of every reply and delivery subject of `worker`, without a last dot.
    pub fn inbox(&self, worker: &Name) -> String {
        self.scoped(format_args!("inbox.{worker}"))
    }

    /// Whether `subject` lies in the inbox of `worker`. A service replies nowhere else, because NATS
    /// does not check a request's reply subject against the sender's permissions.
    pub fn is_inbox_of(&self, worker: &Name, subject: &str) -> bool {
        subject.strip_prefix(&self.inbox(worker)).is_some_and(|rest| rest.starts_with('.'))
    }

    /// The worker that sent a request: the token after `want`, `enrol` or `write`.
    pub fn sender(subject: &str) -> Option<Name> {
        subject.split('.').nth(3)?.parse().ok()
    }

    /// The name of the KV bucket of `worker`.
    pub fn bucket(&self, worker: &Name) -> String {
        format!("kubebus_{}_{worker}", self.cluster)
    }

    /// The name of the KV bucket that holds what concerns the whole cluster, such as its identity.
    pub fn cluster_bucket(&self) -> String {
        format!("kubebus_{}", self.cluster)
    }

    /// The name of the audit stream.
    pub fn audit_stream(&self) -> String {
        format!("kubebus_{}_audit", self.cluster)
    }

    /// The subject of the audit records of one object. The API version plays no part.
    pub fn audit(&self, target: &Target) -> String {
        let kind = token(&target.kind_name());
        let namespace = token(&target.namespace);
        let name = token(&target.name);
        self.scoped(format_args!("audit.{kind}.{namespace}.{name}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::feed::Feed;

    #[test]
    fn subjects_are_pinned() {
        let subjects = Subjects::new("prod".parse().unwrap());
        let pods = Feed::new("v1", "Pod").id();
        let worker = "w".parse().unwrap();
        assert_eq!(subjects.object(&pods, "default", "a.b"), "kubebus.prod.obj.Pod.default.a_b");
        assert_eq!(subjects.object(&pods, "", "n"), "kubebus.prod.obj.Pod.=.n");
        assert_eq!(subjects.mark(&pods), "kubebus.prod.obj.Pod.mark");
        assert_eq!(subjects.feed_stream(&pods), "kubebus_prod_feed_Pod");
        assert_eq!(subjects.bucket(&worker), "kubebus_prod_w");
        assert_eq!(Subjects::sender(&subjects.want(&worker, &pods)), Some(worker.clone()));
        assert_eq!(Subjects::sender(&subjects.write(&worker)), Some(worker));
        let target = Target::new("apps/v1", "Deployment", "default", "web");
        assert_eq!(subjects.audit(&target), "kubebus.prod.audit.Deployment_apps.default.web");
    }

    #[test]
    fn an_inbox_does_not_include_those_of_longer_names() {
        let subjects = Subjects::new("c".parse().unwrap());
        let worker = "w".parse().unwrap();
        assert!(subjects.is_inbox_of(&worker, "kubebus.c.inbox.w.1"));
        assert!(!subjects.is_inbox_of(&worker, "kubebus.c.inbox.w2.1"));
        assert!(!subjects.is_inbox_of(&worker, "kubebus.c.write.w"));
    }
}
