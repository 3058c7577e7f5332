//! A pass that the worker decides: answering its reads, and turning its message into a plan.

use std::{sync::Arc, time::Duration};

use kubebus_protocol::{Done, Intent, Refusal, Target, Verb};
use kubebus_telemetry::trace;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{
    connection::Connection,
    messages::{Message, Planned, Write},
    objects::{Cached, Kept, to_json},
    versions::Versions,
};
use crate::{
    cache::Store,
    model::{Halt, Managed, Plan},
    pass::{Context, Reconcile, hold_question},
    write::{decode, found},
};

/// The most calls to the API server that one pass may ask for.
const MAX_CALLS: usize = 256;

pub(super) struct Remote {
    pub connection: Arc<Connection>,
    pub stores: Vec<Store<Managed<Kept>>>,
    /// The place of the managed feed.
    pub managed: Option<usize>,
}

impl Reconcile for Remote {
    type Memory = ();

    async fn reconcile(&self, cx: &Context, _: &mut ()) -> Result<Plan, Halt> {
        let traceparent = trace::parent_of(&tracing::Span::current());
        let job = json!({"type": "pass", "key": cx.key().as_str(), "time": cx.now(), "cause": cx.cause(), "traceparent": traceparent});
        let mut job = self.connection.begin(job).await.map_err(Halt::failed)?;
        let mut reads = Reads { remote: self, cx, versions: Versions::default(), subject: None, calls: 0 };
        // The first read that had no answer decides the pass, whatever the worker makes of it.
        let mut halt: Option<Halt> = None;
        loop {
            let read = match job.next().await {
                Ok(Message::Plan(planned)) => return halt.map_or_else(|| reads.plan(*planned), Err),
                Ok(Message::Done {} | Message::Refusal { .. }) => {
                    return Err(Halt::failed("the worker must end a pass with `plan` or `failure`"));
                }
                Ok(Message::Failure { message }) => return Err(halt.unwrap_or(Halt::failed(message))),
                Err(why) => return Err(Halt::failed(why)),
                Ok(read) => read,
            };
            let answer = match halt.take() {
                Some(earlier) => Err(earlier),
                None => reads.answer(read).await,
            };
            job.answer(answer.map_err(|why| halt.insert(why).to_string())).await.map_err(Halt::failed)?;
        }
    }
}

/// What one pass has read.
struct Reads<'a> {
    remote: &'a Remote,
    cx: &'a Context,
    versions: Versions,
    /// The key's object in the managed feed.
    subject: Option<Arc<Cached>>,
    calls: usize,
}

impl Reads<'_> {
    /// Gives JSON.
    async fn answer(&mut self, read: Message) -> Result<String, Halt> {
        let Self { cx, remote, .. } = *self;
        let store = |feed: usize| {
            remote
                .stores
                .get(feed)
                .ok_or_else(|| Halt::failed(format_args!("the worker declared no feed {feed}")))
        };
        match read {
            Message::Get { feed, key } => {
                Ok(cx.get(store(feed)?, &key.into())?.map_or("null".into(), |object| self.show(feed, object)))
            }
            Message::List { feed, index, value } => {
                store(feed)?.index(&index).map_err(Halt::failed)?;
                Ok(self.show_all(feed, cx.list(store(feed)?, &index, value)?))
            }
            Message::All { feed } => Ok(self.show_all(feed, cx.all(store(feed)?)?)),
            Message::Served { feed } => Ok(cx.served(store(feed)?)?.is_some().to_string()),
            Message::Fresh { target } => {
                let object = found(self.call(Intent::get(target.clone())).await?)?;
                if let Some(read) = object.as_ref().map(decode::<IgnoredAny>).transpose()? {
                    self.versions.note(&target, (read.uid, read.resource_version));
                }
                Ok(Value::from(object).to_string())
            }
            Message::MayAct { target } => {
                let (uid, _) = self.versions.of(&target)?;
                let answer = self.call(hold_question(target)).await?;
                Ok(cx.current_unless_stopped(answer)?.is_some_and(|current| current.uid == uid).to_string())
            }
            Message::Ask { intent } => Ok(match self.call(self.intent(intent)?.dry_run()).await? {
                Ok(done) => json!({"object": done.object}),
                Err(refusal) => json!({"refusal": {"code": refusal.code, "message": refusal.message}}),
            }
            .to_string()),
            _ => Err(Halt::failed("the message is no read")),
        }
    }

    fn show_all(&mut self, feed: usize, objects: Vec<Arc<Cached>>) -> String {
        format!("[{}]", Vec::from_iter(objects.into_iter().map(|object| self.show(feed, object))).join(","))
    }

    fn show(&mut self, feed: usize, object: Arc<Cached>) -> String {
        self.versions.note(&object.target(), (object.uid.clone(), object.resource_version.clone()));
        if self.remote.managed == Some(feed) && object.key() == *self.cx.key() {
            self.subject.get_or_insert_with(|| object.clone());
        }
        to_json(&object)
    }

    /// A refusal that should soon end is no answer.
    async fn call(&mut self, intent: Intent) -> Result<Result<Done, Refusal>, Halt> {
        self.calls += 1;
        if self.calls > MAX_CALLS {
            return Err(Halt::failed(format_args!("the pass asked more than {MAX_CALLS} questions")));
        }
        match self.cx.send(intent).await {
            Err(refusal) if refusal.code.is_transient() => Err(refusal.into()),
            answer => Ok(answer),
        }
    }

    fn intent(&self, write: Write) -> Result<Intent, Halt> {
        let Write { verb, target, subresource, body, patch_type, force, reason } = write;
        let mut intent = Intent::new(verb, target.unwrap_or_else(|| Target::of(&body)), body).because(reason);
        if verb != Verb::Create || !subresource.is_empty() {
            (intent.uid, intent.resource_version) = self.versions.of(&intent.target)?;
        }
        if verb == Verb::Event {
            // An Event is about the object, whatever its version.
            intent.resource_version.clear();
        }
        (intent.subresource, intent.patch_type, intent.force) = (subresource, patch_type, force);
        Ok(intent)
    }

    fn plan(&self, planned: Planned) -> Result<Plan, Halt> {
        let Planned {
            intents,
            again_in_ms,
            finalizers,
            children,
            spared,
            report_children,
            status,
            conditions,
        } = planned;
        let mut plan = Plan::none();
        plan.intents = intents.into_iter().map(|write| self.intent(write)).collect::<Result<_, _>>()?;
        plan.again_in = again_in_ms.map(Duration::from_millis);
        if let Some(children) = children {
            plan = plan.children(children);
        } else if !spared.is_empty() {
            return Err(Halt::failed(
                "the plan spares children but lacks `children`; give that, even if it is empty",
            ));
        }
        // A misspelt target would spare nothing, and its child would be deleted.
        spared.iter().try_for_each(|child| self.versions.of(child).map(drop))?;
        if let Some(status) = status {
            plan = plan.status(status);
        }
        let desired = &mut plan.desired;
        (desired.finalizers, desired.spared, desired.children_condition) =
            (finalizers, spared, report_children);
        desired.conditions.extend(conditions.into_iter().map(|it| it.clone().message(it.message)));
        if *desired != Default::default() {
            let why = "a plan with children, a finalizer or a status needs the pass to read its key from the managed feed";
            desired.subject =
                Some(Box::new(self.subject.as_ref().ok_or_else(|| Halt::failed(why))?.subject()));
        }
        Ok(plan)
    }
}
