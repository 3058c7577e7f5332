"""Answers a pass's reads from plain objects, as the runtime does from its caches."""

import json
from collections.abc import Iterable
from copy import deepcopy
from datetime import date

from ._objects import Feed, Object, Paths, below, value_at
from ._plan import Json, Target, Value


class Offline:
    def __init__(self, feeds: list[Feed], rights: list[Json], objects: Iterable[Json]) -> None:
        self._feeds = feeds
        self._objects: dict[Target, Object] = {}
        kinds = {(it["api_version"], it["kind"]) for it in [*rights, *(feed.declared for feed in feeds)]}
        for number, given in enumerate(objects, 1):
            it = Object(json.loads(json.dumps(given, default=_yaml_time)))
            if not all(path in it for path in ("apiVersion", "kind", "metadata.name")):
                raise ValueError(f"object {number} needs an apiVersion, a kind and a metadata.name")
            if (kind := (it["apiVersion"], it["kind"])) not in kinds:
                raise ValueError(f"object {number} is a {' '.join(kind)}, which the worker does not declare")
            it.data["metadata"] = {"uid": f"uid-{number}", "resourceVersion": "1"} | it.data["metadata"]
            self._objects[it.target] = it

    def read(self, read: Json) -> Value:
        return deepcopy(self._find(read))

    def _find(self, read: Json) -> Value:
        match read["type"]:
            case "served" | "may_act":
                return True
            case "ask":
                raise RuntimeError("a dry run needs a server")
            case "fresh":
                fresh = self._objects.get(read["target"])
                return None if fresh is None else fresh.data
        feed = self._feeds[read["feed"]]
        declared = feed.declared
        found = [
            it
            for it in sorted(self._objects.values(), key=lambda it: it.key)
            if it.target == feed.target(it.key) and declared["namespace"] in ("", it.namespace)
        ]
        if read["type"] == "get":
            wanted = feed.target(read["key"])
            for it in found:
                if it.name == wanted.name and bool(it.namespace) != bool(wanted.namespace):
                    raise ValueError(f"{read['key']!r} was read, but that object's key is {it.key!r}")
            found = [it for it in found if it.key == read["key"]]
        elif read["type"] == "list":
            if read["index"] not in declared["indexes"]:
                raise ValueError(f"the {declared['kind']} feed has no index {read['index']!r}")
            found = [it for it in found if read["value"] in values(read["index"], it)]
        kept = Paths(feed).kept
        shown = [narrowed(it.data, kept) for it in found]
        return next(iter(shown), None) if read["type"] == "get" else shown


def _yaml_time(value: object) -> str:
    """A YAML parser makes a date of a time that has no quotes."""
    if not isinstance(value, date):
        raise TypeError(f"a {type(value).__name__} has no JSON form: {value!r}")
    return value.isoformat().replace("+00:00", "Z")


def narrowed(value: Value, paths: list[str]) -> Value:
    if "" in paths:
        return value
    if paths and isinstance(value, list):
        return [narrowed(item, paths) or {} for item in value]
    kept = {}
    for name, field in value.items() if paths and isinstance(value, dict) else ():
        field = narrowed(field, [rest for path in paths if (rest := below(path, name)) is not None])
        if field is not None:
            kept[name] = field
    return kept or None


def values(source: str, it: Object) -> list[str]:
    """An object's values in an index."""
    prefix = f"{it.namespace}/" if it.namespace else ""
    match source.partition(":"):
        case ("self", _, ""):
            return [it.key]
        case ("namespace", _, ""):
            return _texts(it.get("metadata.namespace"))
        case ("owner", _, kind):
            owners = it.get("metadata.ownerReferences", [])
            return [prefix + owner["name"] for owner in owners if owner["kind"] == kind]
        case ("label", _, label):
            return _texts(it.get(f"metadata.labels.{label}"))
        case ("field", _, path):
            return _texts(value_at(it.data, path))
        case ("namespace/label" | "namespace/field", _, _):
            return [prefix + value for value in values(source.removeprefix("namespace/"), it)]
    raise ValueError(f"{source!r} is none of self, namespace, owner:KIND, label:NAME and field:PATH")


def _texts(value: Value) -> list[str]:
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    if value is None or isinstance(value, dict):
        return []
    return [value if isinstance(value, str) else json.dumps(value)]
