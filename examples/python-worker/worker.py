"""Keeps an annotation on each ConfigMap labelled example.com/count-keys equal to its number of keys."""

import asyncio
import contextlib
import logging
import os
from typing import NoReturn

from bus import Bus, BusError, Fields
from feed import Cache, Feed

NAME = "my-key-counter"
ANNOTATION = "example.com/keys"
RETRY_AFTER = 1

log = logging.getLogger(NAME)


def decide(config_map: Fields) -> Fields | None:
    """The intent that makes the annotation right, or None if it is right."""
    metadata = config_map["metadata"]
    keys = str(len(config_map.get("data", {})) + len(config_map.get("binaryData", {})))
    if metadata.get("annotations", {}).get(ANNOTATION) == keys:
        return None
    return {
        "verb": "patch",
        "target": {
            "api_version": "v1",
            "kind": "ConfigMap",
            "namespace": metadata["namespace"],
            "name": metadata["name"],
        },
        "body": {"metadata": {"annotations": {ANNOTATION: keys}}},
        # The write lands on exactly what was read, or not at all.
        "uid": metadata["uid"],
        "resource_version": metadata["resourceVersion"],
        "reason": f"keys: {keys}",
    }


async def reconcile(bus: Bus, cache: Cache) -> NoReturn:
    """Decides from the latest state of each object that changed."""
    while True:
        subject = await cache.next_change()
        entry = cache.objects.get(subject)
        if entry is None:
            log.info("%s left the feed", subject)
        elif entry.object is not None and (intent := decide(entry.object)):
            cause = {
                "trigger": "changed",
                "object": intent["target"],
                "resource_version": intent["resource_version"],
            }
            try:
                await bus.write(intent, cause, entry.traceparent)
            except BusError as error:
                log.warning("cannot write %s: %s", subject, error)
                # Decide again later. A refused intent is never sent as it was.
                asyncio.get_running_loop().call_later(RETRY_AFTER, cache.touch, subject)
                await asyncio.sleep(error.retry_after)


async def main() -> None:
    bus = Bus(os.environ.get("KUBEBUS_CLUSTER", "default"), NAME)
    await bus.connect(os.environ.get("NATS_URL", "nats://127.0.0.1:4222"))
    cache = Cache(bus, Feed("ConfigMap", labels="example.com/count-keys"))
    await asyncio.gather(cache.follow(), reconcile(bus, cache))


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main())
