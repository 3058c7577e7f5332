//! The answers of the two webhooks. Any replica can give them: it finds objects in its last synced caches,
//! and reads them afresh before it pins a pod or refuses a request because of them.

use std::sync::Arc;
use std::time::Duration;

use kubebus_runtime::{Handle, Object, Target};
use kubebus_webhook::{Admission, Refusal, Request};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::feeds::{BY_TARGET, Feeds};
use crate::objects::{Pod, Reference};
use crate::state::{KIND, Shape, Spec, State};
use crate::whitelist::{CONFIG_MAP, built_in};
use crate::{pin, validate};

const GET_TIMEOUT: Duration = Duration::from_secs(4);

pub(crate) struct Admitter {
    pub feeds: Arc<Feeds>,
    pub worker: Handle,
}

impl Admission for Admitter {
    const MUTATE_PATH: &str = "/mutate-pod";
    const VALIDATE_PATH: &str = "/validate-persistentpodstate";

    async fn mutate(&self, request: &Request) -> Result<Option<Value>, Refusal> {
        if request.operation != "CREATE" || !request.sub_resource.is_empty() {
            return Ok(None);
        }
        let Pod { metadata, .. } = request.read()?;
        let Some(owner) = metadata.controller().map(|owner| &owner.reference) else { return Ok(None) };
        let candidates = match self.targeting(&request.namespace, owner) {
            Ok(candidates) => candidates,
            Err(_) if self.feeds.last_good().is_some_and(|list| !list.supports(owner)) => return Ok(None),
            Err(unknown) => return Err(unknown),
        };
        if candidates.is_empty() || !self.supports(owner).await? {
            return Ok(None);
        }
        for candidate in candidates {
            let state = self.get::<State>(candidate.target()).await?;
            let applies =
                |state: &Object<State>| state.spec.target.matches(owner) && !state.metadata.is_terminating();
            if let Some(state) = state.filter(applies) {
                let mut pod = request.object.clone();
                pin::pin(&mut pod, &metadata.name, &state)
                    .map_err(|error| Refusal::Invalid(error.to_string()))?;
                return Ok((pod != request.object).then_some(pod));
            }
        }
        Ok(None)
    }

    async fn validate(&self, request: &Request) -> Result<(), Refusal> {
        if !matches!(request.operation.as_str(), "CREATE" | "UPDATE") || !request.sub_resource.is_empty() {
            return Ok(());
        }
        let state: State = request.read()?;
        let old = request.read_old::<State>()?;
        let old = old.as_ref().map(|old| &old.spec);
        let api_version = request.object["apiVersion"].as_str().unwrap_or_default();
        if old.is_some_and(Spec::has_lost_keys)
            && let Ok(Some(served)) = self.feeds.states.last_known().served()
            && served != api_version
        {
            return Err(Refusal::Invalid(format!(
                "apiVersion: the CRD does not convert between its versions, so a write at {api_version} would lose the label keys, and the pods their pins; use {served}, whose list is called {}",
                Shape::of(&served).keys_field()
            )));
        }
        // An unchanged spec is allowed even if it is invalid by now, so that finalizers can be removed.
        if old == Some(&state.spec) {
            return Ok(());
        }
        let mut faults = validate::faults(&state.spec, old, Shape::of(api_version));
        match self.faults_in_cluster(&request.namespace, &state).await {
            Ok(more) => faults.extend(more),
            Err(unknown) if faults.is_empty() => return Err(unknown),
            Err(_) => {}
        }
        if faults.is_empty() { Ok(()) } else { Err(Refusal::Invalid(faults.join("; "))) }
    }
}

impl Admitter {
    async fn faults_in_cluster(&self, namespace: &str, state: &State) -> Result<Vec<String>, Refusal> {
        let target = &state.spec.target;
        let mut faults = Vec::new();
        if !self.supports(target).await? {
            let kind = &target.kind;
            let group = target.group();
            faults.push(format!(
                "spec.targetRef.kind: {kind:?} of group {group:?} is not in the whitelist of {CONFIG_MAP}"
            ));
        }
        for other in
            self.targeting(namespace, target)?.iter().filter(|other| other.name != state.metadata.name)
        {
            if self.get::<State>(other.target()).await?.is_some_and(|other| other.spec.target.matches(target))
            {
                faults.push(format!("spec.targetRef: {KIND} {} already targets {target}", other.name));
            }
        }
        Ok(faults)
    }

    fn targeting(&self, namespace: &str, workload: &Reference) -> Result<Vec<Arc<Object<State>>>, Refusal> {
        let states = self.feeds.states.last_known().list(BY_TARGET, workload.key_in(namespace));
        states.map_err(|unknown| Refusal::Unknown(format!("{unknown}; try again")))
    }

    async fn supports(&self, workload: &Reference) -> Result<bool, Refusal> {
        if built_in(workload).is_some() || self.feeds.last_good().is_some_and(|list| list.supports(workload))
        {
            return Ok(true);
        }
        let whitelist = self.feeds.whitelist(self.get(self.feeds.config_target()).await?.as_ref());
        let malformed =
            || Refusal::Unknown(format!("the whitelist in {CONFIG_MAP} is malformed; see its Events"));
        Ok(whitelist.ok_or_else(malformed)?.supports(workload))
    }

    async fn get<T: DeserializeOwned>(&self, target: Target) -> Result<Option<Object<T>>, Refusal> {
        let get =
            async { self.worker.writer().await.get(target.clone()).await.map_err(|refusal| refusal.message) };
        let answer =
            tokio::time::timeout(GET_TIMEOUT, get).await.unwrap_or(Err("no answer from the writer".into()));
        answer.map_err(|cause| Refusal::Unknown(format!("cannot read {target}: {cause}; try again")))
    }
}
