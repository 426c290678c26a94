"""An observer that notes where the time of one call goes."""

import collections
import time
from collections.abc import Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from oarlock import progress
from oarlock.api.observer import Observer, Run
from oarlock.capture.breaks import Break
from oarlock.capture.segments import Pause, Trace
from oarlock.capture.state.effects import take_log
from oarlock.graph import Graph, Location, Node
from oarlock.host import eager
from oarlock.ops.calls import called_name, communicates
from oarlock.ops.execution import BoundCall

GRAPHS, GUARDS = "graphs", "guards and effects"


@dataclass(frozen=True)
class HostCall:
    """An op that runs on Paddle's own kernel."""

    name: str
    location: Location | None

    def __str__(self) -> str:
        return self.name + (f" at {self.location}" if self.location else "")


def host_call_of(node: Node) -> HostCall:
    return HostCall(called_name(node), node.location)


class Clock(Observer):
    """A timer that charges each moment to one account: a break, a host call, GRAPHS or GUARDS."""

    def __init__(self) -> None:
        self.seconds: dict[Hashable, float] = collections.defaultdict(float)
        self.counts: collections.Counter[Hashable] = collections.Counter()
        self.account: Hashable = None  # With None, the clock stands still.
        self._since = 0.0

    def switch(self, account: Hashable) -> None:
        now = _now()
        if self.account is not None:
            self.seconds[self.account] += now - self._since
        self.counts[account] += 1
        self.account, self._since = account, _now()

    def _charging(self, account: Hashable, function: Run) -> Run:
        def charged(*args: Any) -> Any:
            if (outer := self.account) is None:  # A warm-up run.
                return function(*args)
            self.switch(account)
            try:
                return function(*args)
            finally:
                self.switch(outer)

        return charged

    def compiling(self) -> AbstractContextManager[object]:
        self.switch(None)
        return super().compiling()

    def see_fallback(self, cause: Break) -> None:
        self.switch(cause)

    def wrap_call(self, node: Node, call: BoundCall) -> BoundCall:
        return self._charging(host_call_of(node), call)

    def wrap_graph(self, graph: Graph, run: Run) -> Run:
        is_pure = not (communicates(graph.body.nodes) or any(x.is_written for x in graph.inputs))
        charged = self._charging(GRAPHS, run)

        def timed(*inputs: Any) -> Any:
            if self.account is not None:
                return charged(*inputs)
            if is_pure:
                with eager.generators_restored():
                    run(*inputs)
                take_log()
            return None  # As if the inputs did not fit, so the segment stops before its effects.

        return timed

    def wrap_segment(self, traced: Trace, segment: Run) -> Run:
        is_cold = bool(traced.graph.body.params)

        def timed(*values: Any) -> Any:
            nonlocal is_cold
            if is_cold:  # A first run mostly loads code and memory, so it is a warm-up.
                is_cold = False
                self.switch(None)
                segment(*values)
            self.switch(GUARDS)
            outcome = segment(*values)
            if type(outcome) is Pause:
                self.switch(traced.stop)
            return outcome

        return timed


def _now() -> float:
    """The time, less that spent compiling. A break may compile too, as `backward()` does."""
    return time.perf_counter() - progress.seconds_spent()
