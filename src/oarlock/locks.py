"""Locks that a forked process does not inherit as held.

A child has only the thread that forked it, so nothing there would release another thread's lock.
"""

import functools
import os
import sys
import threading
import weakref
from contextlib import AbstractContextManager
from typing import Any


class ForkSafeLock:
    """A reentrant lock that is free in a child, unless the thread that forked holds it.

    What it guards must be usable at any point, since the holder's work is left unfinished.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _fork_safe_locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


delaying_fork = threading.RLock()
"""Held around short work that a child must not find half done. It runs none of the user's code."""

_fork_safe_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()
_awaited: list[AbstractContextManager[Any]] = [delaying_fork]
_had_other_threads = False  # At the last fork.


def delay_forks_by(lock: AbstractContextManager[Any]) -> None:
    """Has every fork wait for a library's lock, whose holder must never take `delaying_fork`."""
    _awaited.append(lock)


def _before_fork() -> None:
    global _had_other_threads
    for lock in _awaited:
        lock.__enter__()
    _had_other_threads = len(sys._current_frames()) > 1


def _after_fork() -> None:
    for lock in reversed(_awaited):
        lock.__exit__(None, None, None)


def _after_fork_in_child() -> None:
    _after_fork()
    if not _had_other_threads:
        return
    for holder in _fork_safe_locks:
        holder._lock = _usable_in_child(holder._lock)
    for cached in _locked_properties():
        cached.lock = _usable_in_child(cached.lock)


def _usable_in_child(lock: threading.RLock) -> threading.RLock:
    if not lock.acquire(blocking=False):
        return threading.RLock()
    lock.release()
    return lock


def _locked_properties() -> list[Any]:
    """Python 3.11 computes a `cached_property` under one lock for all instances."""
    if sys.version_info >= (3, 12):
        return []
    modules = [x for name, x in sys.modules.items() if name.startswith("oarlock.")]
    classes = {x for module in modules for x in vars(module).values() if issubclass(type(x), type)}
    members = (x for cls in classes for x in vars(cls).values())
    return [x for x in members if type(x) is functools.cached_property]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
