//! Carries out an intent on the API server.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use kubebus_bus::Recent;
use kubebus_kube::{Answer, Api, Failure, Found, Resource, query, strip_managed_fields};
use kubebus_protocol::{
    Code, Done, Intent, Name, Refusal, Rule, Target, Verb, feed::split_api_version, refusal,
};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::Instant;

use super::{events, request::call_for, whole};
use crate::classify::has_fields;

const REVIEW_KEPT: Duration = Duration::from_secs(30);
const MAX_REVIEWS: usize = 10_000;
const EVENT_KEPT: Duration = Duration::from_secs(600);
const MAX_EVENTS: usize = 20_000;
const DEFAULT_PAUSE: Duration = Duration::from_secs(1);

/// Who an intent is carried out for, and by when.
pub(crate) struct Caller<'a> {
    pub worker: &'a Name,
    /// The user to impersonate.
    pub user: Option<String>,
    pub deadline: Instant,
}

impl Caller<'_> {
    /// Its name in `managedFields`.
    pub fn manager(&self) -> String {
        format!("kubebus-{}", self.worker)
    }

    pub fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }
}

pub(crate) struct Executor {
    api: Api,
    /// By apiVersion and kind. An entry is dropped when the server turns out not to serve it.
    resources: Mutex<HashMap<(String, String), Arc<Resource>>>,
    /// Each user, kind and namespace for which a read was lately found to be allowed.
    reviews: Recent<[String; 3]>,
    /// The Events lately found to exist, so that a repeat costs no API call.
    events: Recent<Target>,
}

fn kind_of(target: &Target) -> (String, String) {
    (target.api_version.clone(), target.kind.clone())
}

fn refusal(failure: Failure) -> Refusal {
    let status = match failure {
        Failure::Refused(status) => status,
        Failure::Timeout => return Refusal::new(Code::Timeout, failure),
        Failure::Unreachable(why) => return Refusal::new(Code::Unavailable, why),
    };
    let code = match status.code {
        403 => Code::Forbidden,
        404 if status.names_an_object() => Code::NotFound,
        409 if status.reason == "AlreadyExists" => Code::AlreadyExists,
        409 if status.is_field_conflict() => Code::FieldConflict,
        409 => Code::Conflict,
        413 => Code::TooLarge,
        429 => Code::Busy,
        504 => Code::Timeout,
        400 | 405 | 406 | 415 | 422 => Code::Invalid,
        // This is how the API server refuses an apply that has an unknown field, or a value of the wrong type.
        500 if status.message.starts_with("failed to create typed patch object") => Code::Invalid,
        _ => Code::Unavailable,
    };
    let pause = status.retry_after.or((code == Code::Busy).then_some(DEFAULT_PAUSE));
    let mut refusal =
        Refusal::new(code, &status.message).after(pause.unwrap_or_default().min(Duration::from_secs(60)));
    refusal.status = Some(status.code);
    refusal.warnings = status.warnings;
    refusal
}

fn done(answer: Answer, intent: &Intent) -> Result<Done, Refusal> {
    #[derive(Deserialize)]
    struct Head {
        kind: String,
        #[serde(default)]
        metadata: Metadata,
    }
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct Metadata {
        name: String,
        uid: String,
        resource_version: String,
    }
    let Head { kind, metadata } = answer.json().map_err(refusal)?;
    // Only a deletion, an eviction and a binding are answered with a Status. Any other is a proxy's.
    if kind == "Status" && (intent.verb == Verb::Get || has_fields(intent)) && intent.target.kind != kind {
        return Err(refusal(Failure::garbled("it is not the object")));
    }
    let mut done = Done::default();
    done.uid = metadata.uid;
    done.resource_version = metadata.resource_version;
    done.warnings = answer.warnings;
    if intent.target.name.is_empty() {
        done.name = metadata.name;
    }
    if intent.return_object || intent.verb == Verb::Get {
        let too_deep = |error| refusal!(TooLarge, "cannot carry the resulting object: {error}");
        let mut object: Value = serde_json::from_slice(&answer.body).map_err(too_deep)?;
        strip_managed_fields(object.get_mut("metadata"));
        done.object = Some(object);
    }
    Ok(done)
}

impl Executor {
    pub fn new(api: Api) -> Self {
        Self {
            api,
            resources: Mutex::default(),
            reviews: Recent::new(MAX_REVIEWS, REVIEW_KEPT),
            events: Recent::new(MAX_EVENTS, EVENT_KEPT),
        }
    }

    /// Records an Event unless it is there already, in which case the outcome has no resourceVersion.
    pub async fn record_event(&self, caller: &Caller<'_>, intent: &Intent) -> Result<Done, Refusal> {
        let create = events::creation(caller.worker, intent, jiff::Timestamp::now())?;
        if self.events.contains(&create.target) {
            return Ok(Done::default());
        }
        let mut done = match self.run(caller, &create).await {
            Err(refusal) if refusal.code == Code::AlreadyExists => Done::default(),
            outcome => outcome?,
        };
        if create.is_write() {
            self.events.insert(create.target);
        }
        done.uid.clear();
        Ok(done)
    }

    /// Carries out a valid intent that is not an Event.
    pub async fn run(&self, caller: &Caller<'_>, intent: &Intent) -> Result<Done, Refusal> {
        Ok(self.exchange(caller, intent).await?.0)
    }

    /// As [`Self::run`], with the body of the API server's answer.
    pub async fn exchange(&self, caller: &Caller<'_>, intent: &Intent) -> Result<(Done, Bytes), Refusal> {
        match intent.verb {
            Verb::Create if intent.whole => Box::pin(whole::create(self, caller, intent)).await,
            Verb::Apply if intent.whole => Box::pin(whole::apply(self, caller, intent)).await,
            _ => self.call(caller, intent).await,
        }
    }

    /// Makes one call to the API server.
    pub(super) async fn call(&self, caller: &Caller<'_>, intent: &Intent) -> Result<(Done, Bytes), Refusal> {
        let target = &intent.target;
        let resource = self.resource(intent).await?;
        if intent.return_object && intent.verb != Verb::Get {
            self.check_may_read(caller, target, &resource).await?;
        }
        let in_collection = intent.verb == Verb::Create && intent.subresource.is_empty();
        let mut path = resource.path(&target.namespace, if in_collection { "" } else { &target.name });
        if !intent.subresource.is_empty() {
            path = format!("{path}/{}", intent.subresource);
        }
        let when = |condition, value| if condition { value } else { "" };
        let manager = caller.manager();
        // The server gets the same deadline, so that a write does not land long after its worker has moved on.
        let timeout = format!("{}ms", caller.time_left().as_millis().max(1));
        let parameters = query(&[
            ("fieldManager", when(!matches!(intent.verb, Verb::Get | Verb::Delete), &manager)),
            ("dryRun", when(intent.dry_run && intent.verb != Verb::Get, "All")),
            ("force", when(intent.force && intent.verb == Verb::Apply, "true")),
            ("timeout", &timeout),
        ]);
        let request = call_for(intent).to(&(path + &parameters), caller.user.as_deref());
        let outcome = self.api.call(request, caller.time_left()).await.map_err(refusal);
        if outcome
            .as_ref()
            .is_err_and(|refusal| (refusal.code, refusal.status) == (Code::Unavailable, Some(404)))
        {
            // The kind may be gone, or a proxy may have lost its backend. Discovery tells which.
            self.resources.lock().remove(&kind_of(target));
            self.resource(intent).await?;
        }
        let answer = outcome?;
        let body = answer.body.clone();
        Ok((done(answer, intent)?, body))
    }

    async fn resource(&self, intent: &Intent) -> Result<Arc<Resource>, Refusal> {
        let Intent { target, subresource, .. } = intent;
        let misfit = |resource: &Resource| {
            if !subresource.is_empty() && !resource.subresources.contains(subresource) {
                return Some(refusal!(NotServed, "{} has no {subresource} subresource", target.kind_name()));
            }
            let scope = if resource.namespaced {
                "is namespaced, so the target needs a namespace"
            } else {
                "is not namespaced"
            };
            (resource.namespaced == target.namespace.is_empty())
                .then(|| refusal!(Invalid, "{} {scope}", target.kind_name()))
        };
        if let Some(known) =
            self.resources.lock().get(&kind_of(target)).filter(|known| misfit(known).is_none())
        {
            return Ok(known.clone());
        }
        let (group, version) = split_api_version(&target.api_version);
        let Found::Served(resource) = self.api.find(group, version, &target.kind).await.map_err(refusal)?
        else {
            return Err(refusal!(
                NotServed,
                "the cluster does not serve {} at {}",
                target.kind,
                target.api_version
            ));
        };
        let resource = Arc::new(resource);
        self.resources.lock().insert(kind_of(target), resource.clone());
        misfit(&resource).map_or(Ok(resource), Err)
    }

    /// Refuses as `forbidden` if the worker may not get objects of this kind in this namespace.
    pub(super) async fn review_reading(&self, caller: &Caller<'_>, intent: &Intent) -> Result<(), Refusal> {
        self.check_may_read(caller, &intent.target, &*self.resource(intent).await?).await
    }

    /// The API server answers any write with the whole object, even an empty dry-run patch. Without this
    /// check, a worker that may write an object could read it too.
    async fn check_may_read(
        &self,
        caller: &Caller<'_>,
        target: &Target,
        resource: &Resource,
    ) -> Result<(), Refusal> {
        let Some(user) = &caller.user else { return Ok(()) };
        let question = [user.clone(), target.kind_name(), target.namespace.clone()];
        if self.reviews.contains(&question) {
            return Ok(());
        }
        let rule = Rule { namespace: &target.namespace, ..Rule::new(&[], target.group(), &resource.plural) };
        if !self.api.allows(Some(user), "get", rule, caller.time_left()).await.map_err(refusal)? {
            return Err(refusal!(
                Forbidden,
                "{user} may not get {}, so it cannot ask for the object",
                resource.plural
            ));
        }
        self.reviews.insert(question);
        Ok(())
    }
}
