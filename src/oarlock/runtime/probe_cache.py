"""The disk cache of probe results, since probes run Paddle's kernels at their full sizes."""

import functools
from collections.abc import Callable

from oarlock.host import tensors
from oarlock.ops.inference import probing
from oarlock.runtime import graph_cache

_MOST_STORED = 2000


@functools.lru_cache(maxsize=1)
def _adopt_flags(flags: str) -> None:
    """Clears the probe results when Paddle's flags change: they decide such things as views."""
    probing.outcomes.clear()


def load_probes(subject: str) -> Callable[[], None]:
    """Loads the stored outcomes, and gives a function that stores those that have come since.

    Outcomes hold for any caller. The subject only groups those that are wanted together.
    """
    if not graph_cache.is_enabled():
        return lambda: None
    flags = repr([(name, tensors.flags[name]) for name in sorted(tensors.flags.keys())])
    _adopt_flags(flags)
    description = f"probes of {subject} under {flags}"
    known = graph_cache.load(description) or {}
    probing.outcomes.update(known)
    count = len(probing.outcomes)

    def store() -> None:
        latest = list(probing.outcomes.items())[count:]
        # A refusal may have been for want of memory.
        if new := [(key, x) for key, x in latest if type(x) is probing.ProbeResult]:
            graph_cache.store(description, dict([*known.items(), *new][-_MOST_STORED:]))

    return store
