//! The runtime's side of the socket, against a worker that the test plays. It needs no server, as the objects are
//! those of an [`Offline`]. `tests/e2e/run` has the same with real workers and servers.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    runtime::Runtime,
};

use super::{
    connection::{Connection, Lines},
    hello::declare,
};
use crate::{
    model::{Halt, Plan},
    testing::Offline,
};

const PAGE: &str = include_str!("../../../../docs/socket.md");

/// The lines of the page's example that one side writes.
fn documented(side: &str) -> Vec<Value> {
    PAGE.lines()
        .filter_map(|line| line.strip_prefix(side))
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// Runs a pass over `shop`, in which the worker answers each message with the next of `lines`. Also gives what the
/// worker was sent.
fn pass(hello: &Value, lines: Vec<Value>) -> (Result<Plan, Halt>, Vec<Value>) {
    let runtime = Runtime::new().unwrap();
    let _entered = runtime.enter();
    let (connection, queued) = Connection::new(Duration::from_secs(60));
    let connection = Arc::new(connection);
    let (worker, remote) = declare("w", &hello.to_string(), &connection).unwrap();
    let (ours, theirs) = UnixStream::pair().unwrap();
    let (reader, writer) = ours.into_split();
    let serving = runtime.spawn(async move {
        connection.serve(Lines::new(reader), writer, queued, Duration::from_secs(600)).await
    });
    let playing = runtime.spawn(async move {
        let (reader, mut writer) = theirs.into_split();
        let (mut reader, mut lines, mut heard) =
            (BufReader::new(reader).lines(), VecDeque::from(lines), Vec::new());
        while let Ok(Some(line)) = reader.next_line().await {
            let message: Value = serde_json::from_str(&line).unwrap();
            if message["type"] != "ping" {
                heard.push(message);
                _ = writer.write_all(format!("{}\n", lines.pop_front().unwrap_or_default()).as_bytes()).await;
            }
        }
        heard
    });
    let mut test = Offline::with(worker, remote);
    let objects = "
{apiVersion: v1, kind: Namespace, metadata: {name: shop, labels: {team: a}}}
---
{apiVersion: v1, kind: Pod, metadata: {namespace: shop, name: web}, spec: {nodeName: a}, status: {phase: Running}}";
    test.add_yaml(objects).unwrap();
    let plan = test.pass("shop");
    serving.abort();
    (plan, runtime.block_on(playing).unwrap())
}

#[test]
fn the_documented_exchange_is_what_happens() {
    let mut lines = documented("worker:  ");
    let (plan, heard) = pass(&lines.remove(0), lines);
    assert_eq!(heard, documented("runtime: "));
    let intent = &plan.unwrap().intents[0];
    assert_eq!((&*intent.target.name, &*intent.uid, &*intent.resource_version), ("shop", "uid-1", "1"));
}

#[test]
fn each_mistake_in_a_pass_is_named() {
    let hello = documented("worker:  ").remove(0);
    let target = json!({"api_version": "v1", "kind": "Pod", "namespace": "shop", "name": "web"});
    let delete = json!({"type": "plan", "intents": [{"verb": "delete", "target": target}]});
    let read = json!({"type": "get", "feed": 1, "key": "shop/web"});
    for (mut lines, cause) in [
        (vec![delete.clone()], "Pod shop/web, which it did not read in this pass"),
        (vec![read.clone(), json!({"type": "all", "feed": 7}), read, delete], "declared no feed 7"),
        (
            vec![json!({"type": "list", "feed": 1, "index": "x", "value": ""}), json!({"type": "plan"})],
            "no index \"x\"",
        ),
        (
            vec![json!({"type": "plan", "intents": [{"verb": "create", "dryRun": true}]})],
            "intents[0].dryRun: unknown field",
        ),
        (vec![json!({"type": "plan", "again_in_ms": -1})], "plan.again_in_ms: invalid value"),
        (vec![json!({"type": "plan", "children": []})], "read its key from the managed feed"),
        (vec![json!({"type": "plan", "spared": [target]})], "spares children but lacks `children`"),
        (
            vec![json!({"type": "plan", "children": [], "spared": [target]})],
            "shop/web, which it did not read",
        ),
        (vec![json!({"type": "done"})], "must end a pass with `plan` or `failure`"),
        (vec![json!({"type": "guess"})], "unknown variant `guess`"),
        (vec![json!({"type": "failure", "message": "no luck"})], "no luck"),
    ] {
        lines.iter_mut().for_each(|line| line["id"] = 1.into());
        let halt = pass(&hello, lines).0.unwrap_err().to_string();
        assert!(halt.contains(cause), "{halt}");
    }
}

#[test]
fn each_mistake_in_a_hello_is_named() {
    let feed = |changes: Value| {
        let mut feed = json!({"api_version": "v1", "kind": "Pod", "keys": ["self"]});
        json_patch::merge(&mut feed, &changes);
        json!({"feeds": [feed]})
    };
    for (changes, cause) in [
        (json!({"protocol": 2, "novelty": 1}), "speaks protocol 2, and this kubebus only 1"),
        (json!({"protocol": null}), "lacks `protocol`"),
        (json!({"type": "plan"}), "expected `hello`"),
        (json!({"rights": [{"verb": "update"}]}), "rights[0].verb: unknown variant `update`"),
        (feed(json!({"keys": []})), "no pass would ever run"),
        (feed(json!({"keys": ["name"]})), "\"name\" is none of self"),
        (feed(json!({"kind": ""})), "feed 0 of the worker"),
        (feed(json!({"fields": ["spec.containers[*].image"]})), "is no path of a field"),
        (feed(json!({"fields": [".status.phase"]})), "is no path of a field"),
        (feed(json!({"metadata_only": true, "role": "manage"})), "a managed feed cannot be metadata-only"),
        (feed(json!({"metadata_only": true, "fields": ["status.phase"]})), "never has status.phase"),
        (feed(json!({"metadata_only": true, "indexes": ["field:spec.nodeName"]})), "never has spec.nodeName"),
        (feed(json!({"finalizers": ["a/b"]})), "only a managed feed"),
    ] {
        let mut hello = documented("worker:  ").remove(0);
        json_patch::merge(&mut hello, &changes);
        let connection = Arc::new(Connection::new(Duration::ZERO).0);
        let error = declare("w", &hello.to_string(), &connection).err().unwrap();
        assert!(error.contains(cause), "{error}");
    }
}
