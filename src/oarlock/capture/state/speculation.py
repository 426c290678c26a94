"""The speculation log. Tracing has no effects, so after a wrong guess it can simply restart."""

from collections.abc import Hashable
from typing import Any, Literal, NoReturn

from oarlock.capture.breaks import Break
from oarlock.capture.interpreter.frames import Routine

Site = tuple[tuple[Routine, int], ...]
"""An instruction, with the calls that lead to it."""

EntryKind = Literal[
    "no-fork",  # The test at this site is a break.
    "graph-loop",  # The loop at this site becomes a node, unless it is also to be unrolled.
    "unroll",
    "peel",  # Of a loop's site and the number of a trip.
    "real-call",  # This callee, or this one call of it, runs eagerly as a whole.
    "linked-reshape",  # See `state.sharing`.
    "real-leaf",  # See `reconstruct.autograd_meta`.
    "cache-miss",  # Of a cached function and a key.
    # The rest hold for the whole trace, and have no site.
    "provenance",  # See `state.provenance`.
    "trip-provenance",  # Provenance that also tells the trips of a loop apart.
    "ids-escape",
    "inputs-overlap",
    "writes-arrays",  # A write to a NumPy array is a break. See `rules.arrays`.
    "enables-gradients",  # The code turns on the grad mode that its caller had off.
]


class Restart(Exception):
    """Restarts the trace: a new entry of the speculation log changes what was traced before."""


class SpeculationLog:
    """What earlier attempts learned: for a site and a kind, the break that was the reason."""

    def __init__(self) -> None:
        self._reasons: dict[tuple[Hashable, EntryKind], Break | None] = {}
        self.restarts = 0

    def has(self, kind: EntryKind, site: Hashable = None) -> bool:
        return (site, kind) in self._reasons

    def reason(self, kind: EntryKind, site: Hashable) -> Break | None:
        return self._reasons.get((site, kind))

    def sites(self, kind: EntryKind) -> list[Any]:
        return [site for site, logged in self._reasons if logged == kind]

    def record(self, kind: EntryKind, site: Hashable, reason: Break | None = None) -> None:
        """Adds an entry. A loop in the graph that must not fork is to be unrolled."""
        is_loop = kind == "no-fork" and self.has("graph-loop", site)
        self._reasons[site, "unroll" if is_loop else kind] = reason

    def restart(self, kind: EntryKind, *sites: Hashable, reason: Break | None = None) -> NoReturn:
        """Records an entry for each site, or with none for the whole trace, and restarts."""
        for site in sites or (None,):
            self.record(kind, site, reason)
        raise Restart
