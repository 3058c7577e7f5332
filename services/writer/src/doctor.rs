//! What `kubebus doctor` learns through the writer: whether RBAC and admission let the workers write.
//!
//! The questions name only workers and rights, so the asker cannot use them to act as a worker.

use std::{collections::BTreeMap, time::Duration};

use futures::future::try_join_all;
use kubebus_kube::{Api, Failure, Found};
use kubebus_protocol::{Checkup, Code, Feed, Finding, Grant, Intent, Name, Refusal, Rule};
use serde_json::Value;
use tokio::time::Instant;

use crate::{
    admit::Policy,
    call::{Caller, Executor},
};

const CALL_TIME: Duration = Duration::from_secs(12);
const MAX_WORKERS: usize = 256;
const MAX_GRANTS: usize = 128;
const MAX_VERBS: usize = 8;

pub(crate) async fn run((api, policy): (Api, Policy), mut checkup: Checkup) -> Result<Vec<Finding>, Refusal> {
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
        let Some(profile) = policy.profile(worker) else { continue };
        findings.extend(rights(&api, worker, profile.grants, user.as_deref()).await?);
        if let Some(object) = profile.admission_probe {
            findings.extend(
                probe(&api, Caller { worker, user, deadline: Instant::now() + CALL_TIME }, object()).await,
            );
        }
    }
    Ok(findings)
}

/// Checks the rights that workers declare in their code.
pub(crate) async fn declared(
    (api, policy): (Api, Policy),
    workers: BTreeMap<Name, Vec<Grant>>,
) -> Result<Vec<Finding>, Refusal> {
    let mut findings = Vec::new();
    for (worker, grants) in
        workers.iter().filter(|(worker, _)| policy.check(worker).is_ok()).take(MAX_WORKERS)
    {
        let grants = Vec::from_iter(grants.iter().take(MAX_GRANTS));
        let verbs =
            grants.iter().map(|grant| Vec::from_iter(grant.verbs.iter().take(MAX_VERBS).map(String::as_str)));
        let verbs = Vec::from_iter(verbs);
        let rules = Vec::from_iter(grants.iter().zip(&verbs).map(|(grant, verbs)| Rule {
            namespace: &grant.namespace,
            ..Rule::new(verbs, &grant.group, &grant.resource)
        }));
        findings.extend(rights(&api, worker, &rules, policy.user(worker).as_deref()).await?);
        for grant in grants {
            findings.extend(misnamed(&api, worker, grant).await.filter(|new| !findings.contains(new)));
        }
    }
    Ok(findings)
}

/// A right to a resource that does not exist can be granted, and allows nothing.
async fn misnamed(api: &Api, worker: &Name, Grant { group, kind, resource, .. }: &Grant) -> Option<Finding> {
    Feed::preferred(group, kind).validate().ok()?;
    let Ok(Found::Served(served)) = api.look_up(group, "", kind).await else { return None };
    let declared = resource.split('/').next()?;
    (served.plural != declared).then(|| {
        let message =
            format!("{worker} calls the resource of {kind} {declared}, but it is {}", served.plural);
        Finding::problem("rbac", message, "implement `Kind::plural` for its type, and print its values again")
    })
}

async fn rights(
    api: &Api,
    worker: &Name,
    grants: &[Rule<'_>],
    user: Option<&str>,
) -> Result<Option<Finding>, Refusal> {
    let reviews =
        grants.iter().flat_map(|grant| grant.verbs.iter().map(|verb| lack(api, user, verb, *grant)));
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
async fn lack(api: &Api, user: Option<&str>, verb: &str, grant: Rule<'_>) -> Result<Option<String>, Failure> {
    let Rule { group, resource, namespace, .. } = grant;
    let allowed = api.allows(user, verb, grant, CALL_TIME).await?;
    let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
    let after =
        |before: &str, part: &str| if part.is_empty() { String::new() } else { format!("{before}{part}") };
    Ok((!allowed).then(|| {
        format!(
            "{verb} {resource}{}{}{}",
            after(".", group),
            after("/", subresource),
            after(" in ", namespace)
        )
    }))
}

/// Has the API server call a worker's webhook, by a dry run of creating `object`.
async fn probe(api: &Api, caller: Caller<'_>, object: Value) -> Option<Finding> {
    let create = Intent::create(object).dry_run();
    let kind = &create.target.kind;
    match Executor::new(api.clone()).run(&caller, &create).await {
        Ok(_) => Some(Finding::ok("webhooks", format!("a dry run of a {kind} passes admission"))),
        Err(refusal)
            if refusal.code == Code::Timeout || refusal.message.contains("failed calling webhook") =>
        {
            Some(Finding::problem(
                "webhooks",
                format!("a dry run of a {kind} fails: {}", refusal.message),
                format!(
                    "check that clientConfig reaches {}'s --webhook-addr, and that caBundle signs its --webhook-cert",
                    caller.worker
                ),
            ))
        }
        // A missing CRD or right has a finding of its own.
        Err(_) => None,
    }
}
