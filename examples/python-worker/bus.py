"""Requests over a kubebus bus, in protocol version 1."""

import json
import logging
from collections.abc import Mapping
from typing import Any, Self

import msgpack
from nats.aio.client import Client
from nats.errors import Error as NatsError
from nats.errors import NoRespondersError

Fields = dict[str, Any]

VERSION = "1"
# The writer's default deadline, and time for its answer to arrive.
WRITE_TIMEOUT = 10.5

log = logging.getLogger(__name__)


class BusError(Exception):
    """A failure after which to wait, look again and start over."""

    def __init__(self, code: str, message: str, retry_after: float = 0) -> None:
        super().__init__(f"{code}: {message}")
        self.code = code
        self.retry_after = retry_after


def check_version(headers: Mapping[str, str] | None) -> None:
    """Refuses a message of another major version, or of none."""
    major = (headers or {}).get("Kubebus-Protocol", "").partition(".")[0]
    if major != VERSION:
        found = f"protocol version {major}" if major else "no protocol version"
        raise BusError("invalid", f"the message has {found} and this program speaks {VERSION}")


def decode(body: bytes) -> Fields:
    """Reads a MessagePack map."""
    try:
        fields = msgpack.unpackb(body)
    except (ValueError, msgpack.UnpackException) as error:
        raise BusError("invalid", f"malformed message: {error}") from error
    if not isinstance(fields, dict):
        raise BusError("invalid", "the message is not a map")
    return fields


class Bus:
    """One worker's connection to one cluster's bus."""

    def __init__(self, cluster: str, worker: str) -> None:
        self.cluster = cluster
        self.worker = worker
        self.nats = Client()
        # Counts disconnections. Whatever was read before one may have been wiped since.
        self.breaks = 0

    async def connect(self, urls: str) -> Self:
        """Waits until NATS is reachable, and reconnects for ever after."""

        async def count_break() -> None:
            self.breaks += 1

        async def report(error: Exception) -> None:
            log.warning("NATS: %r", error)

        await self.nats.connect(
            urls.split(","),
            # Services answer nowhere else.
            inbox_prefix=f"kubebus.{self.cluster}.inbox.{self.worker}",
            max_reconnect_attempts=-1,
            ping_interval=2,
            disconnected_cb=count_break,
            error_cb=report,
        )
        return self

    async def _exchange(
        self, subject: str, body: bytes, headers: dict[str, str] | None, seconds: float
    ) -> tuple[dict[str, str] | None, bytes]:
        # The client would buffer the request, and an intent must not be sent late.
        if not self.nats.is_connected:
            raise BusError("unavailable", "the connection to NATS was lost")
        try:
            answer = await self.nats.request(subject, body, seconds, headers=headers)
        except NoRespondersError as error:
            raise BusError("unavailable", f"nothing answers on {subject}") from error
        except NatsError as error:
            raise BusError("unavailable", f"{subject}: {error}") from error
        return answer.headers, answer.data

    async def jetstream(self, call: str, body: Fields | None = None) -> Fields:
        """Calls JetStream's own API, which speaks JSON."""
        request = json.dumps(body).encode() if body else b""
        _, data = await self._exchange(f"$JS.API.{call}", request, None, 5)
        answer: Fields = json.loads(data)
        if "error" in answer:
            raise BusError("unavailable", answer["error"].get("description", ""))
        return answer

    async def request(self, topic: str, body: Fields, seconds: float, traceparent: str = "") -> Fields:
        """Asks the service on `kubebus.<cluster>.<topic>`, and raises its refusal."""
        headers = {"Kubebus-Protocol": VERSION} | ({"traceparent": traceparent} if traceparent else {})
        subject = f"kubebus.{self.cluster}.{topic}"
        answer_headers, data = await self._exchange(subject, msgpack.packb(body), headers, seconds)
        check_version(answer_headers)
        answer = decode(data)
        if "ok" in answer:
            return dict(answer["ok"])
        refusal = answer.get("refused", {})
        pause = refusal.get("retry_after_ms", 0) / 1000
        raise BusError(refusal.get("code", "unavailable"), refusal.get("message", ""), pause)

    async def write(self, intent: Fields, cause: Fields, traceparent: str = "") -> Fields:
        """Sends an intent to the writer. It has no claim, so run one replica only."""
        request = {"intent": intent, "cause": cause}
        return await self.request(f"write.{self.worker}", request, WRITE_TIMEOUT, traceparent)
