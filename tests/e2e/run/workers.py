"""Workers for the tests of `kubebus run`. The arguments are a function's name and a namespace."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

from kubebus import Plan, Refused, Target, Unknown, Worker, create

name, namespace = sys.argv[1:3]
worker = Worker(version="test", concurrency=64)
maps = worker.watch(
    "v1", "ConfigMap", namespace=namespace, label_selector="!made", fields=["data.input"], keys=["self"]
)


def read(cx):
    """Also tells the test that a pass has begun, and with what."""
    source = cx.get(maps, cx.key)
    os.write(1, f"deciding {cx.key} {source and source['data.input']};\n".encode())
    return source


def echo(cx):
    source = read(cx)
    match source and source["data.input"]:
        case None:
            return Plan()
        case "raise":
            raise LookupError("no luck")
        case "hang":
            time.sleep(3600)
        case "crash":
            os._exit(7)
        case "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
    return Plan([source.patch({"data": {"output": source["data.input"]}})])


def gated(cx):
    """A create has no precondition, so only the fence can stop a stale one."""
    source = read(cx)
    while not Path(os.environ["GATE"]).exists():
        time.sleep(0.05)
    metadata = {"namespace": namespace, "name": f"{source.name}-saw-{source['data.input']}"}
    metadata["labels"] = {"made": "yes"}
    return Plan([create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})])


def swallowing(cx):
    """Deletes each ConfigMap that has no Secret, and takes "unknown" for none."""
    source, secret = cx.get(maps, cx.key), None
    with contextlib.suppress(Unknown):
        secret = cx.get(secrets, cx.key)
    if source is None or secret:
        return Plan()
    print(f"deleting {cx.key}")
    return Plan([source.delete()])


def curious(cx):
    source = cx.get(maps, cx.key)
    try:
        refusal = cx.ask(source.patch({"data": {"not a key": ""}}))
    except Refused as refused:
        refusal = refused.code
    facts = [
        len(cx.all(maps)),
        cx.served(maps),
        cx.may_act(source.target),
        cx.fresh(source.target)["data.other"],
        cx.fresh(Target("v1", "ConfigMap", namespace, "absent")),
        cx.ask(source.patch({"data": {"dry": "run"}}))["data"]["dry"],
        refusal,
    ]
    return Plan([source.apply({"data": {"output": str(facts)}}), source.event("Asked", "é", warning=True)])


if name == "swallowing":
    secrets = worker.watch("v1", "Secret", namespace=namespace)
worker.run(globals()[name])
