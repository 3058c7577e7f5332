"""Feeds, and the objects that are read from them."""

from collections.abc import Sequence
from dataclasses import dataclass

from ._plan import Intent, Json, Target, Value

_IDENTITY = ("apiVersion", "kind", "metadata.namespace", "metadata.name", "metadata.uid")


@dataclass(frozen=True)
class Feed:
    """Something that a `Worker` follows. Give it to the reads of a `Context`."""

    place: int
    declared: Json
    """Its entry in the hello."""

    def target(self, key: str) -> Target:
        """The object of this feed that has the key `namespace/name`, or `name`."""
        namespace, _, name = key.rpartition("/")
        return Target(self.declared["api_version"], self.declared["kind"], namespace, name)


class Paths(dict[str, list[str]]):
    """The paths that a feed's objects have. As a dict, it splits a path, or raises if it may not be read."""

    def __init__(self, feed: Feed) -> None:
        declared = feed.declared
        fields = declared["fields"]
        if fields is None:
            fields = ["metadata"] if declared["metadata_only"] else [""]
        if declared["role"] == "manage":
            fields = [*fields, "metadata.generation", "metadata.deletionTimestamp"]
        self.kind = declared["kind"]
        self.kept = [*fields, *_IDENTITY, "metadata.resourceVersion"]

    def __missing__(self, path: str) -> list[str]:
        if "[" in path:
            raise ValueError(f"a path has no subscripts, so get the list in {path!r} and take its item")
        if "" not in self.kept and all(below(path, kept) is None for kept in self.kept):
            raise ValueError(f"{path!r} is not among the fields that the {self.kind} feed declares")
        self[path] = path.split(".")
        return self[path]


def below(path: str, name: str) -> str | None:
    """What is left of `path` below the field `name`, if it leads there."""
    head, rest = path[: len(name)], path[len(name) :]
    return rest[1:] if head.lower() == name.lower() and rest[:1] in ("", ".") else None


def value_at(value: Value, path: str) -> Value:
    if not path:
        return value
    if isinstance(value, list):
        return [found for item in value if (found := value_at(item, path)) is not None] or None
    if not isinstance(value, dict):
        return None
    if path in value:
        return value[path]
    # A name may have dots of its own, as most labels do.
    dot = 0
    while (dot := path.find(".", dot + 1)) > 0:
        if (found := value_at(value.get(path[:dot]), path[dot + 1 :])) is not None:
            return found
    return None


class Object:
    """An object as it was read. A write made from it lands on exactly this version, or not at all."""

    __slots__ = ("_paths", "data")

    def __init__(self, data: Json, paths: Paths | None = None) -> None:
        self.data = data
        """The manifest, with only the declared fields."""
        self._paths = paths

    def get(self, path: str, default: Value = None) -> Value:
        """The value at a path such as `status.phase`. A path through a list gives a list.

        The path must be a declared field or lie below one, since anything else would look absent.
        """
        names = path.split(".") if self._paths is None else self._paths[path]
        value: Value = self.data
        try:
            for name in names:
                value = value[name]
        except (KeyError, TypeError):
            value = value_at(self.data, path)
        return default if value is None else value

    def __getitem__(self, path: str) -> Value:
        """As `get`, but an absent field raises `KeyError`."""
        if (value := self.get(path)) is None:
            raise KeyError(f"{self!r} has no {path}")
        return value

    def __contains__(self, path: str) -> bool:
        return self.get(path) is not None

    def __repr__(self) -> str:
        return f"<{self.data.get('kind')} {self.key}>"

    def _metadata(self, name: str) -> str:
        return str(self.data["metadata"].get(name, ""))

    @property
    def name(self) -> str:
        return self._metadata("name")

    @property
    def namespace(self) -> str:
        """Empty for a cluster-scoped object."""
        return self._metadata("namespace")

    @property
    def uid(self) -> str:
        return self._metadata("uid")

    @property
    def resource_version(self) -> str:
        return self._metadata("resourceVersion")

    @property
    def key(self) -> str:
        """`namespace/name`, or `name`."""
        return f"{self.namespace}/{self.name}".removeprefix("/")

    @property
    def target(self) -> Target:
        return Target(self.data["apiVersion"], self.data["kind"], self.namespace, self.name)

    def patch(
        self,
        patch: Json | Sequence[Json],
        *,
        subresource: str = "",
        patch_type: str = "merge",
        reason: str = "",
    ) -> Intent:
        """A patch of the type `merge`, `strategic` or `json`. It is always of the whole manifest."""
        return Intent("patch", self.target, patch, subresource, patch_type, reason=reason)

    def apply(self, fields: Json, *, subresource: str = "", force: bool = False, reason: str = "") -> Intent:
        """A server-side apply of the fields that this worker owns."""
        return Intent("apply", self.target, fields, subresource, force=force, reason=reason)

    def delete(self, *, options: Json | None = None, reason: str = "") -> Intent:
        """A deletion. `options` are Kubernetes' DeleteOptions, such as `{"gracePeriodSeconds": 0}`."""
        return Intent("delete", self.target, options, reason=reason)

    def event(self, reason: str, message: str, *, warning: bool = False) -> Intent:
        """An Event about the object. It is recorded once, however often it is planned."""
        body = {"warning": warning, "reason": reason, "message": message}
        return Intent("event", self.target, body, reason=reason)
