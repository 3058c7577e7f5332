"""Declaring a worker, running it and testing it."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import TypedDict, Unpack

from ._context import Context
from ._objects import Feed, Object, Paths
from ._offline import Offline
from ._plan import Json, Plan, Value, message_of
from ._socket import Connection, connect, encode

Decide = Callable[[Context], Plan]
_NO_ASYNC = "a clean-up cannot be async; call asyncio.run inside a plain function"


class Options(TypedDict, total=False):
    fields: Sequence[str] | None
    """The paths to cache, such as `status.phase`. Only a change there runs a key. The default is all."""
    keys: Sequence[str]
    """Which keys each object stands for: `self`, `namespace`, `owner:KIND`, `label:NAME` or `field:PATH`."""
    indexes: Sequence[str]
    """What `Context.list` can look up, in the same words as `keys`."""
    may: Sequence[str]
    """The rights to declare on the kind: a verb and maybe a subresource, as in `patch` or `patch status`."""
    namespace: str
    label_selector: str
    field_selector: str
    metadata_only: bool
    plural: str
    """The kind's name in RBAC, if that is irregular."""


class Worker:
    """The feeds that a worker follows. Its name is the one given to `kubebus run`."""

    def __init__(self, *, version: str = "", concurrency: int | None = None) -> None:
        """`concurrency` is the most passes that run at once, each in a thread."""
        self._hello: Json = {"type": "hello", "protocol": 1, "version": version, "concurrency": concurrency}
        self._feeds: list[Feed] = []
        self._rights: list[Json] = []
        self._clean_ups: dict[str, Callable[[Object], object]] = {}
        self._validators: dict[int, Callable[[Object, Object | None], str | None]] = {}

    def watch(self, api_version: str, kind: str, **options: Unpack[Options]) -> Feed:
        """Follows a kind, as in `watch("v1", "Pod", fields=["status.phase"], keys=["self"])`."""
        return self._follow("watch", api_version, kind, options)

    def manage(self, api_version: str, kind: str, **options: Unpack[Options]) -> Feed:
        """Follows the kind whose children, finalizers and status the plans set. Each object is a key."""
        return self._follow("manage", api_version, kind, options)

    def own(self, api_version: str, kind: str, **options: Unpack[Options]) -> Feed:
        """Lets a kind be a child. The feed has only this worker's children."""
        return self._follow("own", api_version, kind, options)

    def _follow(self, role: str, api_version: str, kind: str, options: Options) -> Feed:
        for name, value in options.items():
            if name not in Options.__annotations__:
                raise TypeError(f"a feed has no option {name!r}, only {', '.join(Options.__annotations__)}")
            if name in ("fields", "keys", "indexes", "may") and isinstance(value, str):
                raise TypeError(f"{name} must be a list, as in {name}=[{value!r}]")
        declared: Json = {"fields": None, "indexes": [], "namespace": "", "metadata_only": False, **options}
        self.may(api_version, kind, *declared.pop("may", ()), namespace=declared["namespace"])
        declared |= {"api_version": api_version, "kind": kind, "role": role}
        self._feeds.append(Feed(len(self._feeds), declared))
        return self._feeds[-1]

    def may(self, api_version: str, kind: str, *rights: str, namespace: str = "", plural: str = "") -> None:
        """Declares rights on a kind that the worker does not follow, as in `may("v1", "Pod", "create")`."""
        scope = {"api_version": api_version, "kind": kind, "namespace": namespace, "plural": plural}
        for verb, _, subresource in (right.partition(" ") for right in rights):
            self._rights.append(scope | {"verb": verb, "subresource": subresource})

    def clean_up(self, feed: Feed, finalizer: str, function: Callable[[Object], object]) -> None:
        """Calls `function` for an object that has the finalizer and is being deleted.

        When it returns, the finalizer is removed. When it raises, it is called again later.
        """
        if inspect.iscoroutinefunction(function):
            raise TypeError(_NO_ASYNC)
        feed.declared.setdefault("finalizers", []).append(finalizer)
        self._clean_ups[finalizer] = function

    def validate(self, feed: Feed, function: Callable[[Object, Object | None], str | None]) -> None:
        """Serves a validating webhook. `function(new, old)` returns why it refuses `new`, or `None`."""
        if feed.place in self._validators:
            raise ValueError(f"the {feed.declared['kind']} feed already has a validating function")
        feed.declared["validate"] = True
        self._validators[feed.place] = function

    def run(self, decide: Decide) -> None:
        """Serves `kubebus run` until that ends. Several threads call `decide`, for different keys."""
        hello = self._hello | {"feeds": [feed.declared for feed in self._feeds], "rights": self._rights}
        with contextlib.suppress(KeyboardInterrupt):
            Connection(connect(), partial(self._handle, decide)).serve(hello)

    def test(
        self, decide: Decide, key: str, objects: Iterable[Json], *, time: datetime | None = None
    ) -> Plan:
        """Runs one pass over plain manifests, with no server, and gives its plan."""
        time = time or datetime(2025, 1, 1, tzinfo=UTC)
        job = {"key": key, "time": time.isoformat(), "cause": {"trigger": "takeover"}, "traceparent": None}
        plan = decide(Context(job, Offline(self._feeds, self._rights, objects).read))
        encode(message_of(plan))
        return plan

    def _handle(self, decide: Decide, job: Json, read: Callable[[Json], Value]) -> Json:
        match job["type"]:
            case "pass":
                return message_of(decide(Context(job, read)))
            case "clean_up":
                paths = Paths(self._feeds[job["feed"]])
                if inspect.isawaitable(self._clean_ups[job["finalizer"]](Object(job["object"], paths))):
                    raise TypeError(_NO_ASYNC)
                return {"type": "done"}
            case "validate":
                old = Object(job["old"]) if job["old"] else None
                why = self._validators[job["feed"]](Object(job["object"]), old)
                if not isinstance(why, str | None):
                    raise TypeError(f"a validating function must return a text or None, not {why!r}")
                return {"type": "done"} if why is None else {"type": "refusal", "message": why}
        raise ValueError(f"this library does not know the job {job['type']!r}")
