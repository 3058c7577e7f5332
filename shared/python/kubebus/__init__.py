"""Write a kubebus worker in Python, and run it with `kubebus run NAME -- python3 FILE`.

Declare feeds on a `Worker`, and give it a function from a `Context` to a `Plan`.
"""

from ._context import Context, Refused, Unknown
from ._objects import Feed, Object
from ._plan import Condition, Intent, Plan, Target, create
from ._worker import Worker

__all__ = [
    "Condition",
    "Context",
    "Feed",
    "Intent",
    "Object",
    "Plan",
    "Refused",
    "Target",
    "Unknown",
    "Worker",
    "create",
]
