"""A class may say one thing in two ways, one of them faster. A subclass may change only one."""

from typing import Any


def outranks(instance: Any, name: str, other: str) -> bool:
    """Whether member `name` was defined after `other`, which then no longer speaks for it.

    A member that `__getattr__` fetches from a wrapped object is older than any other.
    """
    for scope in getattr(instance, "__dict__", {}), *map(vars, type(instance).__mro__):
        if other in scope:
            return False
        if name in scope:
            return True
    return False
