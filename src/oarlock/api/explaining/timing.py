"""An engine that notes where the time of its one call goes."""

import collections
import dataclasses
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from oarlock import progress
from oarlock.api.engine import Engine
from oarlock.capture.breaks import Break
from oarlock.capture.rules.output import take_log
from oarlock.capture.segments import Pause, Trace
from oarlock.graph import Location, Node
from oarlock.host import eager
from oarlock.ops.collectives import communicates
from oarlock.ops.execution import BoundCall, calls_watched
from oarlock.runtime.program import Program

GRAPHS, GUARDS = "graphs", "guards and effects"


@dataclass(frozen=True)
class HostCall:
    """An op that runs on Paddle's own kernel."""

    name: str
    location: Location | None

    def __str__(self) -> str:
        return self.name + (f" at {self.location}" if self.location else "")


def host_call_of(node: Node) -> HostCall:
    return HostCall(node.attrs["kernel"].name, node.location)


class Clock:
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

    def charging(self, account: Hashable, function: Callable[..., Any]) -> Callable[..., Any]:
        def charged(*args: Any) -> Any:
            if (outer := self.account) is None:  # A warm-up run.
                return function(*args)
            self.switch(account)
            try:
                return function(*args)
            finally:
                self.switch(outer)

        return charged


def _now() -> float:
    """The time, less that spent compiling. A break may compile too, as `backward()` does."""
    return time.perf_counter() - progress.seconds_spent()


class TimedEngine(Engine):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.clock = Clock()

    def run(self, *args: Any) -> Any:
        try:
            return super().run(*args)
        finally:
            self.clock.switch(None)

    def _compile(self, *args: Any) -> None:
        self.clock.switch(None)
        super()._compile(*args)

    def _note(self, cause: Break) -> None:
        super()._note(cause)
        self.clock.switch(cause)

    def _program(self, traced: Trace) -> Program:
        clock, graph = self.clock, traced.graph
        is_pure = not (communicates(graph.body.nodes) or any(x.is_written for x in graph.inputs))

        def watch(node: Node, call: BoundCall) -> BoundCall:
            return clock.charging(host_call_of(node), call)

        with calls_watched(watch):
            program = super()._program(traced)
        charged = clock.charging(GRAPHS, program.run)

        def run(*inputs: Any) -> Any:
            if clock.account is not None:
                return charged(*inputs)
            if is_pure:
                with eager.generators_restored():
                    program.run(*inputs)
                take_log()
            return None  # As if the inputs did not fit, so the segment stops before its effects.

        return dataclasses.replace(program, run=run)

    def _segment(self, traced: Trace, program: Program) -> Callable[..., Any]:
        segment, clock = super()._segment(traced, program), self.clock
        is_cold = bool(traced.graph.body.params)

        def timed(*values: Any) -> Any:
            nonlocal is_cold
            if is_cold:  # A first run mostly loads code and memory, so it is a warm-up.
                is_cold = False
                clock.switch(None)
                segment(*values)
            clock.switch(GUARDS)
            outcome = segment(*values)
            if type(outcome) is Pause:
                clock.switch(traced.stop)
            return outcome

        return timed
