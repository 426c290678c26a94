"""Reachability in any directed graph."""

from collections.abc import Callable, Iterable
from typing import TypeVar

_T = TypeVar("_T")


def reachable(starts: Iterable[_T], successors: Callable[[_T], Iterable[_T]]) -> set[_T]:
    """The starts, and all that they lead to. Each is asked for its successors once."""
    reached, pending = set(), list(starts)
    while pending:
        if (item := pending.pop()) not in reached:
            reached.add(item)
            pending += successors(item)
    return reached
