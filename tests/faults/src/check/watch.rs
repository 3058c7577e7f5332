//! Follows one kind on the API server, through its restarts and compactions.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::{AsyncBufReadExt, StreamExt};
use http::Method;
use kubebus_sandbox::{Api, ApiError};
use parking_lot::Mutex;
use serde_json::Value;

use super::State;
use crate::kinds::{Kind, name, text};

/// After a watch has ended, a listing stands in for the changes that it missed.
pub(super) async fn follow(api: Api, kind: Kind, state: Arc<Mutex<State>>) {
    loop {
        match api.request(Method::GET, &kind.path(), None).await {
            Ok(list) => {
                replace(&mut state.lock(), kind, list["items"].as_array().cloned().unwrap_or_default());
                watch(&api, kind, text(&list["metadata"]["resourceVersion"]), &state).await;
            }
            Err(ApiError { code: 404, .. }) if kind == Kind::MachinePool => {
                replace(&mut state.lock(), kind, Vec::new())
            }
            Err(_) => {}
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

fn replace(state: &mut State, kind: Kind, objects: Vec<Value>) {
    let mut changes = BTreeMap::from_iter(state.world.all(kind).map(|old| (name(old).to_owned(), None)));
    changes.extend(objects.into_iter().map(|new| (name(&new).to_owned(), Some(new))));
    changes.into_iter().for_each(|(key, new)| state.saw(kind, &key, new));
}

async fn watch(api: &Api, kind: Kind, version: &str, state: &Mutex<State>) -> Option<()> {
    let request = http::Request::get(format!("{}?watch=true&resourceVersion={version}", kind.path()));
    let client = api.client();
    let mut lines = std::pin::pin!(client.request_stream(request.body(Vec::new()).ok()?).await.ok()?.lines());
    loop {
        let mut event: Value = serde_json::from_str(&lines.next().await?.ok()?).ok()?;
        let object = event["object"].take();
        let key = name(&object).to_owned();
        match text(&event["type"]) {
            "ADDED" | "MODIFIED" => state.lock().saw(kind, &key, Some(object)),
            "DELETED" => state.lock().saw(kind, &key, None),
            _ => return None,
        }
    }
}
