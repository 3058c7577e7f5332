"""What a pass decides."""

from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from typing import Any

Value = Any
"""Whatever JSON can hold."""
Json = dict[str, Value]


@dataclass(frozen=True)
class Target:
    """One object, by name. The namespace of a cluster-scoped object is empty."""

    api_version: str
    kind: str
    namespace: str
    name: str


@dataclass(frozen=True)
class Intent:
    """One write, as data. It does nothing until it is in a plan. An `Object` or `create` makes it."""

    verb: str
    target: Target | None
    body: Value = None
    subresource: str = ""
    patch_type: str = "merge"
    force: bool = False
    reason: str = ""


def create(manifest: Json, *, reason: str = "") -> Intent:
    """Creates an object. Give it a fixed name, since a create may be sent twice."""
    return Intent("create", None, manifest, reason=reason)


@dataclass(frozen=True)
class Condition:
    """A condition of the managed object. `holds` is `None` where that is unknown."""

    type: str
    holds: bool | None
    reason: str
    message: str = ""


@dataclass
class Plan:
    """The outcome of a pass. `Plan()` does nothing.

    The fields from `finalizers` on are about the key's object in the managed feed.
    """

    intents: list[Intent] = field(default_factory=list)
    _: KW_ONLY
    again_in: timedelta | None = None
    """Runs the key again after this long at the latest."""
    finalizers: list[str] = field(default_factory=list)
    children: list[Json] | None = None
    """The manifests of all children. Any other is deleted. `None` leaves the children as they are."""
    spared: list[Target] = field(default_factory=list)
    """Children that this pass read, and that are to stay as they are. It needs `children` too."""
    report_children: str | None = None
    """The type of a condition that says whether the children are as planned."""
    status: Json | None = None
    """The whole status, apart from its conditions."""
    conditions: list[Condition] = field(default_factory=list)

    def child(self, kind: str, name: str) -> Json | None:
        """The planned child of this kind and name, for a test to look at."""
        children = self.children or []
        return next((it for it in children if (it["kind"], it["metadata"]["name"]) == (kind, name)), None)


def message_of(plan: object) -> Json:
    if not isinstance(plan, Plan):
        raise TypeError(f"the function must return a Plan, not {type(plan).__name__}")
    for name in ("intents", "finalizers", "children", "spared", "conditions"):
        if not isinstance(value := getattr(plan, name), list | tuple | None):
            raise TypeError(f"a plan's {name} must be a list, not {type(value).__name__}")
    message = vars(plan) | {"type": "plan", "conditions": [_condition(it) for it in plan.conditions]}
    delay = message.pop("again_in")
    if isinstance(delay, timedelta):
        # Rounded up, so that the pass does not come just before the moment that it waits for.
        message["again_in_ms"] = max(0, -(-delay // timedelta(milliseconds=1)))
    elif delay is not None:
        raise TypeError(f"again_in must be a timedelta, not {type(delay).__name__}")
    return message


def _condition(it: Condition) -> Json:
    # The text "False" would count as true.
    if not isinstance(it.holds, bool | None):
        raise TypeError(f"the condition {it.type} needs True, False or None, not {it.holds!r}")
    status = "Unknown" if it.holds is None else str(it.holds)
    return {"type": it.type, "status": status, "reason": it.reason, "message": it.message}
