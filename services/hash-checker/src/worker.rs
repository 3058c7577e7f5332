//! One replica of the worker: feeds in, [`decide`], intents out. A key is a node's name.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use kubebus_runtime::{
    Code, Context, Error, Feed, Halt, Handle, Host, Intent, Metadata, NodeSelection, Object, Plan, Reconcile,
    Refusal, Store, Worker,
    bus::{self, Bucket, duration_within},
    metrics::{self, KeyValue},
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    Finding, NAME, annotation,
    check::{self, Page, Question},
    decide::{Action, Admitted, CachedMirror, Call, Decision, Memory, Purpose, Settings, View, decide},
    mirror::Pod,
    published::{IDENTITY, Scope, follow::Follower},
    reports::{Posted, Report, Reports},
};

/// Calls in one pass, so that a large directory does not make the pass run out of time.
const MAX_CALLS: usize = 32;

metrics::declare! {
    DRY_RUNS = counter("kubebus.mirror.dry_runs", "Dry runs of mirror pods");
    WRITES = counter("kubebus.mirror.writes", "Writes of mirror pods on simulated nodes, by verb");
}

/// The flags of `kubebus hash-checker`.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Mirror pods")]
#[group(id = "hash-checker")]
#[non_exhaustive]
pub struct Options {
    /// Audit without the API server's dry run, which needs the right to create pods
    #[arg(long, env = "KUBEBUS_NO_DRY_RUN")]
    pub no_dry_run: bool,
    /// How long a finding must last, beyond the pod's grace period, to become an Event and a metric
    #[arg(long, env = "KUBEBUS_SETTLE_TIME", default_value = "2m", value_parser = duration_within(..="24h"), value_name = "DURATION")]
    pub settle_time: Duration,
}

#[derive(Deserialize, PartialEq)]
struct Node {
    metadata: Metadata,
}

/// The objects of one pass.
struct Objects {
    node: Option<Arc<Object<Node>>>,
    pods: BTreeMap<String, Arc<Object<Pod>>>,
}

struct Checker {
    settings: Settings,
    simulated: NodeSelection,
    nodes: Store<Node>,
    pods: Store<Pod>,
    manifests: Follower,
    reports: Reports,
    handle: Handle,
}

/// Runs one replica until the host shuts down. It manages the `simulated` nodes and audits the rest.
pub async fn run(host: Host, options: Options, simulated: NodeSelection) -> Result<(), Error> {
    simulated.check()?;
    DRY_RUNS.add(0, &[]);
    for verb in ["create", "delete", "patch"] {
        WRITES.add(0, &[KeyValue::new("verb", verb)]);
    }
    let mut worker = Worker::new(NAME, env!("CARGO_PKG_VERSION"));
    let checker = Arc::new(Checker {
        settings: Settings { dry_run: !options.no_dry_run, settle: options.settle_time },
        nodes: worker.feed::<Node>(simulated.feed()).keys(|node| [node.key()]).build(),
        pods: worker
            .feed::<Pod>(Feed::new("v1", "Pod"))
            .index("node", |pod| pod.0.as_ref().map(|mirror| mirror.node.clone()))
            .build(),
        simulated,
        manifests: Follower::new(),
        reports: Reports::new(),
        handle: worker.handle(),
    });
    let publishers = IDENTITY.parse().map_err(|error| bus::Error::Config(format!("{error}")))?;
    let follow = async {
        let bucket = Bucket::of(&checker.handle.bus().await, &publishers);
        checker.manifests.run(bucket, |scope, remains| checker.wake(scope, remains)).await
    };
    tokio::select! {
        ended = worker.run_with(host, Driver(checker.clone())) => ended,
        never = follow => match never {},
        never = checker.handle.answer_surveys(|question| checker.answer(question)) => match never {},
    }
}

impl Checker {
    fn wake(&self, scope: &Scope, remains: bool) {
        match scope {
            Scope::Node(node) if remains => self.handle.add_key(node.as_str().into()),
            Scope::Node(node) => self.handle.remove_key(node.as_str().into()),
            // Nodes that are not loaded yet run when they are.
            Scope::Selector(_) => {
                self.nodes.last_known().all().iter().flatten().for_each(|node| self.handle.wake(node.key()))
            }
        }
    }

    /// Lists every node in question, with the report of each that is this replica's and up to date.
    fn answer(&self, question: Question) -> Vec<Page> {
        let names = match self.node_names(question.node) {
            Ok(names) => names,
            Err(cause) => return vec![Page::unable(cause)],
        };
        check::paginate(names.into_iter().map(|name| {
            let report =
                self.handle.is_idle(&name.as_str().into()).then(|| self.reports.get(&name)).flatten();
            (name, report)
        }))
    }

    fn node_names(&self, only: Option<String>) -> Result<BTreeSet<String>, String> {
        self.manifests.gap().map_or(Ok(()), Err)?;
        self.pods.served().map_err(|unknown| unknown.to_string())?;
        let nodes = self.nodes.all().map_err(|unknown| unknown.to_string())?;
        let catalog = self.manifests.catalog();
        let named = catalog
            .scopes()
            .filter_map(|scope| if let Scope::Node(node) = scope { Some(node) } else { None });
        let names = nodes.iter().map(|node| &node.name).chain(named);
        Ok(names.filter(|name| only.as_ref().is_none_or(|only| only == *name)).cloned().collect())
    }

    fn read(&self, cx: &Context) -> Result<Objects, kubebus_runtime::Unknown> {
        let pods = cx.list(&self.pods, "node", cx.key())?.into_iter().map(|pod| (pod.key().to_string(), pod));
        Ok(Objects { node: cx.get(&self.nodes, cx.key())?, pods: pods.collect() })
    }

    fn view<'a>(&self, cx: &'a Context, objects: &'a Objects) -> View<'a> {
        let name = cx.key().as_str();
        let catalog = self.manifests.catalog();
        let metadata = objects.node.as_ref().map(|node| &node.metadata);
        let cached = |pod: &'a Object<Pod>| Some(CachedMirror { uid: &pod.uid, mirror: pod.0.as_deref()? });
        View {
            node: name,
            time: cx.now(),
            node_uid: objects.node.as_ref().map(|node| node.uid.as_str()),
            simulated: metadata
                .is_some_and(|node| self.simulated.selects(name, &node.labels, &node.annotations)),
            covering: catalog.covering(name, metadata.map(|node| &node.labels)),
            excluding: metadata.map(|node| catalog.excluding(&node.labels)).unwrap_or_default(),
            mirrors: objects.pods.iter().filter_map(|(key, pod)| Some((key.clone(), cached(pod)?))).collect(),
        }
    }
}

struct Driver(Arc<Checker>);

#[derive(Default)]
struct Remembered {
    memory: Memory,
    posted: Option<Arc<Posted>>,
}

impl Reconcile for Driver {
    type Memory = Remembered;

    async fn reconcile(&self, cx: &Context, kept: &mut Remembered) -> Result<Plan, Halt> {
        let checker = &self.0;
        let node = cx.key().as_str();
        let objects = checker.read(cx).inspect_err(|unknown| {
            let findings = vec![Finding::cannot_tell(node, unknown)];
            let report = Report { covered: true, provisional: true, findings };
            kept.posted = Some(checker.reports.post(node, report, Vec::new()));
        })?;
        let view = checker.view(cx, &objects);
        let Decision { actions, findings, alarms, events, provisional, again_at } =
            decide(&view, checker.settings, &mut kept.memory, Instant::now());
        let mut report = Report { covered: !view.covering.is_empty(), provisional, findings };
        let alarms = Vec::from_iter(alarms.iter().map(|alarm| alarm.finding));
        kept.posted = Some(checker.reports.post(node, report.clone(), alarms.clone()));

        if actions.iter().any(|action| matches!(action, Action::Delete { .. })) {
            confirm(cx, objects.node.as_deref())?;
        }
        let mut plan = Plan::none();
        if let Some(at) = again_at {
            plan = plan.again_in(at.saturating_duration_since(Instant::now()));
        }
        if !actions.is_empty() || events.len() > MAX_CALLS {
            plan = plan.again_in(Duration::ZERO);
        }
        // One pod that cannot be written does not delay the others.
        let mut refusals = Vec::new();
        for action in actions.into_iter().take(MAX_CALLS) {
            match act(cx, action, &objects, &mut kept.memory).await {
                Err(refusal @ Refusal { code: Code::Timeout | Code::Busy | Code::Deposed, .. }) => {
                    return Err(refusal.into());
                }
                outcome => refusals.extend(outcome.err()),
            }
        }
        // A lost race mends itself, so any other refusal says more.
        refusals.sort_by_key(|refusal| refusal.code.is_stale_read());
        if refusals.first().is_some_and(|refusal| !refusal.code.is_stale_read()) {
            let failed = refusals.iter().filter(|refusal| !refusal.code.is_stale_read());
            report.findings.extend(
                failed.map(|refusal| Finding::cannot_tell(node, format!("a write failed: {refusal}"))),
            );
            report.findings.dedup();
            kept.posted = Some(checker.reports.post(node, report, alarms));
        }
        for alarm in events.iter().take(MAX_CALLS) {
            announce(cx, alarm, &objects).await?;
            kept.memory.announced(alarm);
        }
        refusals.into_iter().next().map_or(Ok(plan), |refusal| Err(refusal.into()))
    }
}

/// Reads the Node afresh before a deletion. Its labels and annotations decide whether it is simulated and
/// which scopes include it, and the Node feed may be behind.
fn confirm(cx: &Context, cached: Option<&Object<Node>>) -> Result<(), Halt> {
    let Some(cached) = cached else { return Ok(()) };
    match cx.fresh::<Node>(cached.target())? {
        Some(fresh) if fresh.uid == cached.uid && fresh.data == cached.data => Ok(()),
        _ => Err(Refusal::new(Code::Conflict, "the node has changed since it was cached").into()),
    }
}

async fn act(cx: &Context, action: Action, objects: &Objects, memory: &mut Memory) -> Result<(), Refusal> {
    let intent = match action {
        Action::Call { call, pod, reason } => {
            return ask(cx, call, Intent::create(pod).because(reason), memory).await;
        }
        Action::Delete { pod, reason } => {
            let pod = objects.pods.get(&pod);
            // A pod with no grace left was either removed a moment ago, or its deletion was cut off. A get
            // tells which, and spares a second delete in the usual case.
            if let Some(pod) = pod.filter(|pod| pod.0.as_ref().is_some_and(|it| it.deletion_grace == Some(0)))
                && cx.send(Intent::get(pod.target())).await?.uid != pod.uid
            {
                return Err(Refusal::new(Code::Conflict, "the mirror pod has been replaced"));
            }
            pod.map(|pod| pod.delete().grace_seconds(0).because(reason))
        }
        Action::Rescope { pod, scope } => objects.pods.get(&pod).map(|pod| {
            let reason = format!("its manifest is now published for {scope}");
            pod.patch(json!({"metadata": {"annotations": {annotation::SCOPE: scope}}})).because(reason)
        }),
    };
    let Some(intent) = intent else { return Ok(()) };
    let verb = intent.verb.as_str();
    cx.send(intent).await.map(|_| WRITES.add(1, &[KeyValue::new("verb", verb)]))
}

/// Sends a create or its dry run, and remembers the answer.
async fn ask(cx: &Context, call: Call, create: Intent, memory: &mut Memory) -> Result<(), Refusal> {
    let real = call.purpose == Purpose::Create;
    match cx.send(if real { create } else { create.dry_run() }).await {
        Ok(done) => {
            if real {
                WRITES.add(1, &[KeyValue::new("verb", "create")])
            } else {
                DRY_RUNS.add(1, &[])
            }
            let admitted = Admitted { pod: done.object.unwrap_or(Value::Null), warnings: done.warnings };
            memory.record(call, Ok(Arc::new(admitted)), Instant::now());
        }
        Err(refusal) if refusal.code == Code::Unavailable => {
            memory.record_outage(call, refusal.message, Instant::now())
        }
        Err(refusal) if refusal.code.is_transient() => return Err(refusal),
        Err(refusal) => memory.record(call, Err(refusal.message), Instant::now()),
    }
    Ok(())
}

/// Records an alarm as an Event about the mirror pod, or else about the node.
async fn announce(cx: &Context, alarm: &Finding, objects: &Objects) -> Result<(), Refusal> {
    let reason = &alarm.finding.event_reason();
    let message = if alarm.file.is_empty() {
        alarm.detail.clone()
    } else {
        format!("{}: {}", alarm.file, alarm.detail)
    };
    tracing::warn!(node = alarm.node, pod = alarm.pod, finding = alarm.finding.as_str(), "{message}");
    let on_pod = objects.pods.get(&alarm.pod).map(|pod| pod.warning(reason, &message));
    let Some(event) = on_pod.or_else(|| Some(objects.node.as_ref()?.warning(reason, &message))) else {
        return Ok(());
    };
    match cx.send(event).await {
        Err(refusal) if refusal.code.is_transient() => return Err(refusal),
        Err(refusal) => tracing::warn!(node = alarm.node, "cannot record an Event: {refusal}"),
        Ok(_) => {}
    }
    Ok(())
}
