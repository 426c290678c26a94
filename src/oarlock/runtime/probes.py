"""Keeps on disk what probing has shown of Paddle's kernels, which it runs at their full sizes."""

import contextlib
import functools
from collections.abc import Iterator

from oarlock.host import tensors
from oarlock.ops import probing
from oarlock.runtime import remembering

_MOST_STORED = 2000


@functools.lru_cache(maxsize=1)
def _adopt_flags(flags: str) -> None:
    """Paddle's flags decide such things as whether a kernel gives a view."""
    probing.outcomes.clear()


@contextlib.contextmanager
def probes_remembered(subject: str) -> Iterator[None]:
    """Outcomes hold for any caller. The subject only groups those that are wanted together."""
    if not remembering.is_enabled():
        yield
        return
    flags = repr([(name, tensors.flags[name]) for name in sorted(tensors.flags.keys())])
    _adopt_flags(flags)
    description = f"probes of {subject} under {flags}"
    known = remembering.recall(description) or {}
    probing.outcomes.update(known)
    count = len(probing.outcomes)
    yield
    # A refusal may have been for want of memory.
    new = [
        (key, x) for key, x in list(probing.outcomes.items())[count:] if type(x) is probing.Outcome
    ]
    if new:
        remembering.store(description, dict([*known.items(), *new][-_MOST_STORED:]))
