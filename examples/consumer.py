"""Prints the events of the subscription `my-rollouts`, and goes on where it stopped."""

import asyncio
import json
import os

import nats


async def main() -> None:
    bus = await nats.connect(os.environ["NATS_URL"])
    subjects = "kubebus.default.events.my-rollouts.>"
    log = await bus.jetstream().subscribe(subjects, durable="printer", manual_ack=True)
    async for message in log.messages:
        event = json.loads(message.data)
        print(event["type"], event.get("subject"), event["data"].get("after"), flush=True)
        await message.ack()


asyncio.run(main())
