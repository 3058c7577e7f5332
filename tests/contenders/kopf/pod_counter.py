"""The job of examples/pod-counter.py in kopf, with one shared connection.

It keeps its own sets of pods, because a `kopf.index` takes many minutes to load 20,000.
"""

import asyncio
import collections
import json
import os
import ssl
import tempfile
from base64 import b64decode
from pathlib import Path

import aiohttp
import kopf

ANNOTATION = "example.com/running-pods"
KUBECONFIG = Path(os.environ["KUBECONFIG"]).read_text()
written = {}
running = collections.defaultdict(set)
turns = collections.defaultdict(asyncio.Lock)


@kopf.on.startup()
async def start(settings, memo, **_):
    settings.posting.enabled = False
    config = json.loads(KUBECONFIG)
    cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    context = ssl.create_default_context(cadata=b64decode(cluster["certificate-authority-data"]).decode())
    with tempfile.NamedTemporaryFile(buffering=0) as pem:
        pem.write(b64decode(user["client-certificate-data"]) + b64decode(user["client-key-data"]))
        context.load_cert_chain(pem.name)
    memo.api = aiohttp.ClientSession(cluster["server"], connector=aiohttp.TCPConnector(ssl=context))


@kopf.on.event("pods")
async def count(type, namespace, name, status, memo, **_):
    if type != "DELETED" and status.get("phase") == "Running":
        running[namespace].add(name)
    else:
        running[namespace].discard(name)
    async with turns[namespace]:
        number = str(len(running[namespace]))
        if written.get(namespace) != number:
            patch = {"metadata": {"annotations": {ANNOTATION: number}}}
            headers = {"Content-Type": "application/merge-patch+json"}
            async with memo.api.patch(
                f"/api/v1/namespaces/{namespace}", json=patch, headers=headers
            ) as reply:
                reply.raise_for_status()
                await reply.read()
            written[namespace] = number
