"""What a pass can read."""

import builtins
from collections.abc import Callable
from datetime import datetime

from ._objects import Feed, Object, Paths
from ._plan import Intent, Json, Target, Value


class Unknown(Exception):
    """A read has no answer yet, as while a feed loads. Let it pass: the key runs again when there is one.

    Catching it does no harm and no good, since the plan of this pass is discarded.
    """


class Refused(Exception):
    """The writer or the API server refused a dry run. `code` is a word such as `invalid`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Context:
    """One pass over one key. The key runs again whenever something that it read from a feed changes."""

    def __init__(self, job: Json, read: Callable[[Json], Value]) -> None:
        self.key: str = job["key"]
        self.time = datetime.fromisoformat(job["time"])
        """When the pass began, in UTC. Use it in place of the clock, so that a test can set it."""
        self.cause: Json = job["cause"]
        """What woke the key. It is for logs: decide from what you read."""
        self.traceparent: str | None = job["traceparent"]
        """The pass's place in a trace, as the W3C header has it."""
        self._read = read

    def get(self, feed: Feed, key: str) -> Object | None:
        """The object with the key `namespace/name`, or `name`. `None` means that there is none."""
        found = self._read({"type": "get", "feed": feed.place, "key": key})
        return None if found is None else Object(found, Paths(feed))

    def list(self, feed: Feed, index: str, value: str) -> builtins.list[Object]:
        """The objects that have this value in one of the feed's indexes."""
        return self._objects(feed, {"type": "list", "index": index, "value": value})

    def all(self, feed: Feed) -> builtins.list[Object]:
        """Every object of a feed. Any change in the feed then runs this key, so prefer an index."""
        return self._objects(feed, {"type": "all"})

    def _objects(self, feed: Feed, read: Json) -> builtins.list[Object]:
        paths = Paths(feed)
        return [Object(found, paths) for found in self._read(read | {"feed": feed.place})]

    def served(self, feed: Feed) -> bool:
        """Whether the cluster has the feed's kind at all."""
        return bool(self._read({"type": "served", "feed": feed.place}))

    def fresh(self, target: Target) -> Object | None:
        """The whole object, from the API server. A later change to it does not run the key."""
        found = self._read({"type": "fresh", "target": target})
        return None if found is None else Object(found)

    def ask(self, intent: Intent) -> Json:
        """The object that a write would leave, by a dry run. Raises `Refused` if it would be refused."""
        answer = self._read({"type": "ask", "intent": intent})
        if "refusal" in answer:
            raise Refused(answer["refusal"]["code"], answer["refusal"]["message"])
        return dict(answer["object"] or {})

    def may_act(self, on: Target) -> bool:
        """Whether work outside Kubernetes may be done: not in a shadow, and not while the worker is held."""
        return bool(self._read({"type": "may_act", "target": on}))
