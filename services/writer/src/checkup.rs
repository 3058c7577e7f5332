//! What `kubebus doctor` learns through the writer: whether RBAC and admission let the workers write.
//!
//! The question names workers and nothing else, so it gives its asker no way to act as one.

use std::time::Duration;

use futures::future::try_join_all;
use http::{Request, header::CONTENT_TYPE};
use kubebus_bus::Bus;
use kubebus_kube::{Api, Failure};
use kubebus_protocol::{
    inspect::{Checkup, Finding},
    intent::Intent,
    names::Name,
    reply::{Code, Refusal},
};
use serde_json::{Value, json};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Options,
    execute::{Caller, Executor},
    policy::Policy,
};

const CALL_TIME: Duration = Duration::from_secs(12);
const MAX_WORKERS: usize = 256;

/// What built-in workers need whatever their flags: worker, verbs, group, resource and namespace.
const NEEDED: [[&str; 5]; 9] = [
    ["cluster-aggregator", "patch", "cluster.x-k8s.io", "clusters/status", ""],
    ["lease-renewer", "get create update", "coordination.k8s.io", "leases", "kube-node-lease"],
    ["lease-renewer", "patch", "", "nodes/status", ""],
    ["pod-simulator", "patch", "", "pods/status", ""],
    ["pod-simulator", "delete", "", "pods", ""],
    ["pod-simulator", "get", "", "nodes", ""],
    ["pps-reconciler", "get create patch delete", "apps.kruise.io", "persistentpodstates", ""],
    ["pps-reconciler", "patch", "apps.kruise.io", "persistentpodstates/status", ""],
    ["pps-reconciler", "get", "apps", "statefulsets", ""],
];

/// Answers checkups until the handle is dropped.
pub(crate) fn start(bus: &Bus, api: &Api, options: &Options) -> AbortOnDropHandle<()> {
    let (api, options) = (api.clone(), options.clone());
    bus.answer("checkup", move |checkup| run(api.clone(), Policy::new(&options), checkup))
}

async fn run(api: Api, policy: Policy, mut checkup: Checkup) -> Result<Vec<Finding>, Refusal> {
    checkup.workers.sort();
    checkup.workers.dedup();
    let mut findings = Vec::new();
    for worker in checkup.workers.iter().take(MAX_WORKERS) {
        let user = policy.user(worker);
        if let Err(refusal) = policy.check(worker) {
            let message = format!("{worker} is running, but may not write");
            findings.push(Finding::problem("rbac", message, refusal.message));
            continue;
        }
        findings.extend(rights(&api, worker, user.as_deref()).await?);
        if worker.as_str() == "pps-reconciler" {
            findings.extend(probe(&api, Caller { worker, user, deadline: Instant::now() + CALL_TIME }).await);
        }
    }
    Ok(findings)
}

async fn rights(api: &Api, worker: &Name, user: Option<&str>) -> Result<Option<Finding>, Refusal> {
    let needed = NEEDED.iter().filter(|[needer, ..]| *needer == worker.as_str());
    let reviews =
        needed.flat_map(|[_, verbs, rest @ ..]| verbs.split(' ').map(|verb| lack(api, user, verb, *rest)));
    let who = user.unwrap_or("the writer's user");
    let lacks = match try_join_all(Vec::from_iter(reviews)).await {
        Ok(reviews) if reviews.is_empty() => return Ok(None),
        Ok(reviews) => Vec::from_iter(reviews.into_iter().flatten()).join(", "),
        Err(failure) if failure.code() == 403 => {
            let fix = format!("let the writer impersonate {who}");
            return Ok(Some(Finding::problem("rbac", format!("cannot act for {worker}: {failure}"), fix)));
        }
        Err(failure) => return Err(Refusal::new(Code::Unavailable, failure)),
    };
    Ok(Some(if lacks.is_empty() {
        Finding::ok("rbac", format!("{worker} may make its writes"))
    } else {
        Finding::problem(
            "rbac",
            format!("{worker} may not {lacks}"),
            format!("bind a role with those rules to {who}"),
        )
    }))
}

/// The right, in words, if the user lacks it.
async fn lack(
    api: &Api,
    user: Option<&str>,
    verb: &str,
    [group, path, namespace]: [&str; 3],
) -> Result<Option<String>, Failure> {
    let (resource, subresource) = path.split_once('/').unwrap_or((path, ""));
    let attributes = json!({"verb": verb, "group": group, "resource": resource, "subresource": subresource, "namespace": namespace});
    let mut request = Request::post("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews")
        .header(CONTENT_TYPE, "application/json");
    if let Some(user) = user {
        request = request.header("Impersonate-User", user);
    }
    let review = json!({"spec": {"resourceAttributes": attributes}}).to_string();
    let answer = api.call(request.body(review.into_bytes()), CALL_TIME).await?;
    let review: Value = serde_json::from_slice(&answer.body).map_err(Failure::garbled)?;
    let after =
        |before: &str, part: &str| if part.is_empty() { String::new() } else { format!("{before}{part}") };
    Ok((review["status"]["allowed"] != true).then(|| {
        format!(
            "{verb} {resource}{}{}{}",
            after(".", group),
            after("/", subresource),
            after(" in ", namespace)
        )
    }))
}

/// Has the API server call pps-reconciler's validating webhook, by a dry run. The pod webhook shares its
/// listener and certificate.
async fn probe(api: &Api, caller: Caller<'_>) -> Option<Finding> {
    let create = Intent::create(json!({
        "apiVersion": "apps.kruise.io/v1alpha1",
        "kind": "PersistentPodState",
        "metadata": {"namespace": "default", "generateName": "kubebus-doctor-"},
        "spec": {
            "targetRef": {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "kubebus-doctor"},
            "requiredPersistentTopology": {"nodeTopologyKeys": ["kubernetes.io/hostname"]},
        },
    }));
    match Executor::new(api.clone()).run(&caller, &create.dry_run()).await {
        Ok(_) => Some(Finding::ok("webhooks", "a dry run of a PersistentPodState passes admission")),
        Err(refusal)
            if refusal.code == Code::Timeout || refusal.message.contains("failed calling webhook") =>
        {
            Some(Finding::problem(
                "webhooks",
                format!("a dry run of a PersistentPodState fails: {}", refusal.message),
                "check that clientConfig reaches pps-reconciler's --webhook-addr, and that caBundle signs its --webhook-cert",
            ))
        }
        // A missing CRD or right has a finding of its own.
        Err(_) => None,
    }
}
