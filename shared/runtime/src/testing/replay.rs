//! Answering a pass from a recording. What was not recorded is unknown.

use kubebus_protocol::{Code, Done, FeedState, Intent, Refusal, Target};

use crate::{
    cache::AnyCache,
    model::{Key, Query, RecordedPass, Unknown},
    pass::StandIn,
};

const NOT_RECORDED: &str = "it is not in the recording";

fn key_of(object: &serde_json::Value) -> Key {
    let Target { namespace, name, .. } = Target::of(object);
    Key::new(&namespace, &name)
}

impl StandIn for RecordedPass {
    fn prepare(&self, cache: &dyn AnyCache, query: &Query) -> Result<(), Unknown> {
        let feed = cache.feed();
        let reads = Vec::from_iter(self.reads.iter().filter(|read| read.feed == *feed));
        if let Some(unknown) =
            reads.iter().find(|read| read.query == *query).and_then(|read| read.unknown.clone())
        {
            return Err(unknown);
        }
        let mut known = reads.iter().filter(|read| read.unknown.is_none());
        let answering = known.find(|read| match query {
            _ if read.query == *query || read.query == Query::All => true,
            Query::Get(key) => read.objects.iter().any(|object| key_of(object).as_str() == key),
            other => *other == Query::Served,
        });
        let Some(read) = answering else {
            let part = match query {
                Query::Get(key) => format!("{key} of "),
                Query::List { index, value } => format!("{index} {value} of "),
                Query::All | Query::Served => String::new(),
            };
            return Err(Unknown::new(format_args!("{part}{feed}"), NOT_RECORDED, FeedState::Syncing));
        };
        cache.fill(&read.api_version, &mut read.objects.iter());
        Ok(())
    }

    fn check_answerable(&self, intent: &Intent) -> Result<(), Unknown> {
        let unknown = || {
            Unknown::new(
                format_args!("the {} of {}", intent.verb.as_str(), intent.target),
                NOT_RECORDED,
                FeedState::Syncing,
            )
        };
        self.answers.iter().any(|answer| answer.intent == *intent).then_some(()).ok_or_else(unknown)
    }

    fn send(&self, intent: &Intent) -> Result<Done, Refusal> {
        let answer = self.answers.iter().find(|answer| answer.intent == *intent);
        answer.map_or_else(
            || Err(Refusal::new(Code::Unavailable, NOT_RECORDED)),
            |answer| answer.outcome.clone().into(),
        )
    }
}
