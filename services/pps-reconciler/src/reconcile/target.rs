//! Reading the workload that a PersistentPodState targets.

use kubebus_runtime::{Code, Context, Feed, Halt, Intent, Key, Object, Target};

use crate::feeds::Feeds;
use crate::objects::Reference;
use crate::whitelist::{CONFIG_MAP, built_in};
use crate::workload::{Ordinals, Workload};

/// What is known of the workload.
pub(super) enum TargetState {
    Missing,
    /// It is being deleted, with its pods.
    Terminating,
    Present {
        uid: String,
        wanted: Option<Ordinals>,
    },
    /// Nothing can be said of it, for this reason.
    Unreadable(String),
}

/// Reads the workload, from its feed or from the API server.
pub(super) struct TargetReader<'a> {
    cx: &'a Context,
    feeds: &'a Feeds,
    target: &'a Reference,
    /// `None` for a kind that is not supported.
    feed: Option<Feed>,
}

impl<'a> TargetReader<'a> {
    /// `None` if the whitelist matters, and no good one is known.
    pub fn new(cx: &'a Context, feeds: &'a Feeds, target: &'a Reference) -> Result<Option<Self>, Halt> {
        let mut whitelist = feeds.whitelist_for(cx, target)?;
        // Records of an unlisted kind may be dropped, so the cache alone is not trusted to say that it is.
        if whitelist.as_ref().is_some_and(|whitelist| !whitelist.supports(target)) {
            whitelist = feeds.whitelist(cx.fresh(feeds.config_target())?.as_ref());
        }
        Ok(whitelist.map(|whitelist| Self { cx, feeds, target, feed: whitelist.feed_of(target) }))
    }

    /// Why pods are not pinned, if the kind is not supported. No feed then tells of changes to the workload.
    pub fn unsupported(&self) -> Option<String> {
        let kind = &self.target.kind;
        let group = self.target.group();
        let message = || {
            format!(
                "{kind} of group {group:?} is not in the whitelist of {CONFIG_MAP}, so pods are not pinned"
            )
        };
        self.feed.is_none().then(message)
    }

    /// Reads the cache if it has the right version, unless `afresh`.
    pub fn read(&self, afresh: bool) -> Result<TargetState, Halt> {
        let Self { cx, target, .. } = *self;
        let namespace = cx.key().namespace();
        let api_version = built_in(target).unwrap_or(&target.api_version);
        if target.name.is_empty() {
            return Ok(TargetState::Unreadable("spec.targetRef.name is empty".into()));
        }
        let mut feed_version = None;
        if let Some(feed) = &self.feed {
            let store = cx.store(&self.feeds.workloads, feed)?;
            let cached = cx.get(&store, &Key::new(namespace, &target.name))?;
            feed_version = cx.served(&store)?;
            if !afresh && feed_version.as_deref() == Some(api_version) {
                return self.state_of(cached.as_deref());
            }
        }
        let get =
            |version: &str| cx.ask(Intent::get(Target::new(version, &target.kind, namespace, &target.name)));
        let answer = match (get(api_version)?, feed_version) {
            // targetRef cannot be changed, so it may outlive the version that it names.
            (Err(refusal), Some(feed_version)) if refusal.code == Code::NotServed => get(&feed_version)?,
            (answer, _) => answer,
        };
        match answer.map(|done| done.object.as_ref().map(Object::from_json)) {
            Ok(Some(Ok(workload))) => self.state_of(Some(&workload)),
            Ok(Some(Err(error))) => Ok(TargetState::Unreadable(error.to_string())),
            Ok(None) => Err(Halt::failed("the writer's answer lacks the workload")),
            Err(refusal) if refusal.code == Code::NotFound => Ok(TargetState::Missing),
            Err(refusal) => Ok(TargetState::Unreadable(refusal.message)),
        }
    }

    fn state_of(&self, workload: Option<&Object<Workload>>) -> Result<TargetState, Halt> {
        let Some(workload) = workload else { return Ok(TargetState::Missing) };
        if workload.is_terminating() && !workload.is_orphaning() {
            return Ok(TargetState::Terminating);
        }
        let wanted = match self.feed {
            Some(_) => workload.ordinals(self.target),
            None => self.scale(workload)?.map(|replicas| workload.scaled_to(replicas)),
        };
        Ok(TargetState::Present { uid: workload.uid.clone(), wanted })
    }

    /// The replicas in the scale subresource: 0 if the kind has none, and `None` if it cannot be read.
    fn scale(&self, workload: &Object<Workload>) -> Result<Option<u64>, Halt> {
        Ok(match self.cx.ask(Intent::get(workload.target()).subresource("scale"))? {
            Ok(done) => done.object.map(|scale| scale["spec"]["replicas"].as_u64().unwrap_or(0)),
            Err(refusal) => matches!(refusal.code, Code::NotFound | Code::NotServed).then_some(0),
        })
    }
}
