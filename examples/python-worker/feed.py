"""Following one feed into a cache that never mistakes unknown for absent."""

import asyncio
import contextlib
import hashlib
import logging
import time
import uuid
from dataclasses import asdict, dataclass
from typing import NoReturn

from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.errors import Error as NatsError

from bus import Bus, BusError, Fields, check_version, decode

MARK_INTERVAL = 2
STALL_AFTER = 15
SILENCE = 5
NANOSECONDS = 10**9

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Feed:
    """A kind, perhaps narrowed. `labels` must be in canonical form."""

    kind: str
    group: str = ""
    version: str = "v1"
    namespace: str = ""
    labels: str = ""
    fields: str = ""
    metadata_only: bool = False

    @property
    def id(self) -> str:
        """The feed's name on the bus."""
        name = ".".join(filter(None, [self.kind, self.group])).replace(".", "_")
        if self.version and (self.group, self.version) != ("", "v1"):
            name += f"={self.version}"
        narrowing = [self.namespace, self.labels, self.fields, "metadata" if self.metadata_only else ""]
        if any(narrowing):
            name += "=" + _sha256("\n".join(narrowing))[:12]
        return name if len(name) <= 160 else f"{name[:120]}=={_sha256(name)[:32]}"


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@dataclass(frozen=True)
class Entry:
    """An object that exists. `object` is None if it is withheld, and so unknown."""

    object: Fields | None
    traceparent: str


class Cache:
    """The objects of a feed, by subject. They may be believed only while `is_live`."""

    def __init__(self, bus: Bus, feed: Feed) -> None:
        self.objects: dict[str, Entry] = {}
        self._bus = bus
        self._feed = feed
        # The connection under which the cache is complete, if it is.
        self._live_under: int | None = None
        self._changed: set[str] = set()
        self._news = asyncio.Event()
        self._wants_mark = asyncio.Event()

    @property
    def is_live(self) -> bool:
        """Whether an object that is not in the cache is absent."""
        return self._live_under == self._bus.breaks

    def touch(self, subject: str) -> None:
        """Has `next_change` give a subject (again)."""
        self._changed.add(subject)
        self._news.set()

    async def next_change(self) -> str:
        """Waits until the cache is live and a subject has changed. Changes of one subject are merged."""
        while not (self.is_live and self._changed):
            self._news.clear()
            await self._news.wait()
        return self._changed.pop()

    async def follow(self) -> None:
        """Keeps the cache up to date through every outage, until cancelled."""
        await asyncio.gather(self._keep_wanting(), self._keep_reading())

    async def _keep_wanting(self) -> NoReturn:
        topic = f"want.{self._bus.worker}.{self._feed.id}"
        while True:
            want = {"feed": asdict(self._feed), "mark": self._wants_mark.is_set()}
            self._wants_mark.clear()
            try:
                await self._bus.request(topic, want, MARK_INTERVAL)
            except BusError as error:
                log.warning("cannot ask for the feed: %s", error)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wants_mark.wait(), MARK_INTERVAL)

    async def _keep_reading(self) -> NoReturn:
        while True:
            try:
                await self._read()
            except (BusError, NatsError) as error:
                self._live_under = None
                log.info("the feed is unknown: %s", error)
            await asyncio.sleep(0.5)

    async def _read(self) -> NoReturn:
        """Makes one pass over the stream. It is never resumed: the stream may have been replaced."""
        bus, breaks = self._bus, self._bus.breaks
        stream = f"kubebus_{bus.cluster}_feed_{self._feed.id}"
        inbox, name = bus.nats.new_inbox(), uuid.uuid4().hex
        messages = await bus.nats.subscribe(inbox)
        try:
            config = {
                "name": name,
                "deliver_subject": inbox,
                "deliver_policy": "all",
                "ack_policy": "none",
                "flow_control": True,
                "idle_heartbeat": NANOSECONDS,
                "inactive_threshold": 10 * NANOSECONDS,
                "mem_storage": True,
                "num_replicas": 1,
            }
            await bus.jetstream(f"CONSUMER.CREATE.{stream}.{name}", {"stream_name": stream, "config": config})
            subscribed_at = (await bus.jetstream(f"STREAM.INFO.{stream}"))["state"]["last_seq"]
            self._wants_mark.set()
            await self._load(messages, subscribed_at, breaks)
        finally:
            with contextlib.suppress(NatsError):
                await messages.unsubscribe()

    async def _load(self, messages: Subscription, subscribed_at: int, breaks: int) -> NoReturn:
        objects: dict[str, Entry] = {}
        delivered, complete, last_mark = 0, False, time.monotonic()
        while True:
            message = await messages.next_msg(SILENCE)
            if self._bus.breaks != breaks:
                raise BusError("unavailable", "the connection to NATS was lost")
            if time.monotonic() - last_mark > STALL_AFTER:
                raise BusError("unavailable", "no mark came from the watcher")
            if message.reply.startswith("$JS.ACK."):
                position, delivered = message.metadata, delivered + 1
                if position.sequence.consumer != delivered:
                    raise BusError("unavailable", "a message was lost")
                mark = self._apply(objects, message)
                # An older mark may be from before a rollback.
                if mark is not None and position.sequence.stream > subscribed_at:
                    last_mark = time.monotonic()
                    if mark.get("state") not in ("live", "not-served"):
                        complete, self._live_under = False, None
                        log.info("the feed is %s: %s", mark.get("state"), mark.get("detail"))
                    elif mark.get("objects", 0) == len(objects):
                        complete = True
                    elif position.num_pending == 0:
                        raise BusError("unavailable", "the cache differs from the last mark")
                caught_up = position.num_pending == 0
            else:
                caught_up = await self._control(message, delivered)
            if complete and caught_up and not self.is_live:
                self._swap(objects, breaks)

    def _apply(self, objects: dict[str, Entry], message: Msg) -> Fields | None:
        """Takes in a change, or gives back a mark."""
        headers = message.headers or {}
        check_version(headers)
        traceparent = headers.get("traceparent", "")
        match headers.get("Kubebus-Op"):
            case "mark":
                return decode(message.data)
            case "put":
                objects[message.subject] = Entry(decode(message.data), traceparent)
            case "withheld":
                objects[message.subject] = Entry(None, traceparent)
            case "delete":
                objects.pop(message.subject, None)
            case _:
                raise BusError("invalid", f"the message on {message.subject} is not the watcher's")
        if objects is self.objects:
            self.touch(message.subject)
        return None

    async def _control(self, message: Msg, delivered: int) -> bool:
        """Answers flow control, and says whether the message shows that nothing is pending."""
        headers = message.headers or {}
        if resume := message.reply or headers.get("Nats-Consumer-Stalled"):
            await self._bus.nats.publish(resume)
            return False
        if headers.get("Nats-Last-Consumer") != str(delivered):
            raise BusError("unavailable", "a message or the consumer was lost")
        return True

    def _swap(self, objects: dict[str, Entry], breaks: int) -> None:
        old, self.objects, self._live_under = self.objects, objects, breaks
        self._changed.update(key for key in old.keys() | objects.keys() if old.get(key) != objects.get(key))
        self._news.set()
        log.info("the feed is live with %d objects", len(objects))
