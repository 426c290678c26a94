"""`explain`: what the compiler makes of one call."""

import collections
import linecache
import os
import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from oarlock.api.cache import Compilation
from oarlock.api.engine import Engine
from oarlock.api.explaining.page import Page
from oarlock.api.explaining.timing import GRAPHS, GUARDS, Clock, HostCall, host_call_of
from oarlock.api.isolated_engine import CallTarget
from oarlock.capture.breaks import Break
from oarlock.graph import Graph, Location, format_graph
from oarlock.host.abi import CAPABILITIES
from oarlock.runtime import Program


@dataclass(frozen=True)
class Cost:
    """What one break or one line's calls of one kernel took in the call."""

    cause: Break | HostCall
    count: int  # How often it ran.
    seconds: float
    share: float  # Of the call's time, from 0 to 1.

    @property
    def location(self) -> Location | None:
        return self.cause.location

    @property
    def kind(self) -> str:
        return "break" if isinstance(self.cause, Break) else "host call"

    def __str__(self) -> str:
        runs = f"ran {_count(self.count, 'time')}" if self.count else "did not run"
        if isinstance(self.cause, Break):
            return f"[{self.cause.name}], {runs}. {_advice(self.cause)}"
        return f"{self.cause.name}, {runs}"


@dataclass(frozen=True)
class Recompilation:
    name: str  # Of the function.
    reason: str
    location: Location | None  # Of the break that the graph follows.

    def __str__(self) -> str:
        where = f" after the break at {self.location}" if self.location else ""
        return f"{self.name}{where}: {self.reason}"


@dataclass(frozen=True)
class GraphReport:
    text: str = field(repr=False)  # As captured, in Paddle's ops.
    lowered_text: str = field(repr=False)  # In primitives and host calls.
    llvm_ir: str = field(repr=False)
    guards: list[str] = field(repr=False)
    host_calls: list[HostCall] = field(repr=False)
    op_count: int
    seconds: dict[str, float]  # By stage of the compiler.
    replayed_because: str | None  # Why it runs on Paddle's kernels and tape, and not natively.
    _backward: Callable[[], list[Program]] = field(repr=False)

    @cached_property
    def backward(self) -> list["GraphReport"]:
        """The graphs of its backward pass, one for each node of the tape. Asking compiles them."""
        return [_program_report(program.lowered, program, [], {}) for program in self._backward()]

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, repr=False)
class Report:
    name: str
    graphs: list[GraphReport]
    breaks: list[Break]
    result: Any
    recompilations: list[Recompilation]
    _compilations: list[Compilation]
    _clock: Clock

    @property
    def host_calls(self) -> list[HostCall]:
        return [call for graph in self.graphs for call in graph.host_calls]

    @property
    def guards(self) -> list[str]:
        return [guard for graph in self.graphs for guard in graph.guards]

    @property
    def llvm_ir(self) -> str:
        return "\n".join(graph.llvm_ir for graph in self.graphs)

    @property
    def seconds(self) -> dict[str, float]:
        """The compile time of all the graphs, by stage."""
        total: dict[str, float] = collections.defaultdict(float)
        for graph in self.graphs:
            for stage, seconds in graph.seconds.items():
                total[stage] += seconds
        return dict(total)

    @cached_property
    def costs(self) -> list[Cost]:
        """The breaks and host calls, the costliest first."""
        seconds, counts = self._clock.seconds, self._clock.counts
        total = sum(seconds.values()) or 1.0
        causes: list[Break | HostCall] = [*self.breaks, *dict.fromkeys(self.host_calls)]
        costs = [Cost(x, counts[x], seconds[x], seconds[x] / total) for x in causes]
        return sorted(costs, key=lambda cost: -cost.seconds)

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one page that needs nothing else, with the graphs beside the source."""
        page, reports = Page(self.host_calls), enumerate(self.graphs, 1)
        for cost in self.costs:
            page.add_note(cost.kind, str(cost), cost.location, _percent(cost.share))
        for again in self.recompilations:
            page.add_note("recompiled", f"{again.name}: {again.reason}", again.location)
        for compilation in self._compilations:
            traced = compilation.trace
            if traced.graph.body.nodes:
                number, graph = next(reports)
                page.add_graph(f"Graph {number}: {_count(graph.op_count, 'op')}", traced.graph)
            if traced.stop:
                page.add_break(f"Break: {traced.stop.reason}", traced.stop.location)
        Path(path).write_text(page.html(self._headline(), self._time()), "utf-8")

    def _headline(self) -> str:
        counts: list[tuple[list[Any], str]] = [
            (self.graphs, "graph"),
            (self.breaks, "break"),
            (self.host_calls, "host call"),
        ]
        return f"{self.name}: " + ", ".join(_count(len(items), noun) for items, noun in counts)

    def _time(self) -> str:
        parts = collections.defaultdict(float, {GRAPHS: self._clock.seconds[GRAPHS]})
        for cost in self.costs:
            parts[f"{cost.kind}s"] += cost.seconds
        parts[GUARDS] = self._clock.seconds[GUARDS]
        total = sum(parts.values())
        shares = ", ".join(f"{name} {_percent(t / (total or 1))}" for name, t in parts.items())
        return f"The call took {total * 1e3:,.2f} ms, compiling aside: {shares}"

    def _by_line(self) -> Iterator[str]:
        groups: dict[Location | None, list[Cost]] = collections.defaultdict(list)
        for cost in self.costs:
            groups[cost.location].append(cost)
        shares = {where: sum(cost.share for cost in costs) for where, costs in groups.items()}
        for where in sorted(groups, key=lambda where: -shares[where]):
            yield f"{_percent(shares[where]):>5}  {where or 'The whole function'}"
            yield from quoted_line(where, " " * 7)
            for cost in groups[where]:
                text = f"{_percent(cost.share):>4} {cost.kind} {cost}"
                yield from textwrap.wrap(
                    text,
                    96,
                    initial_indent=" " * 7,
                    subsequent_indent=" " * 12,
                    break_on_hyphens=False,
                )

    def __repr__(self) -> str:
        lines = [self._headline()]
        for number, graph in enumerate(self.graphs, 1):
            stages = ", ".join(f"{stage} {t * 1e3:.0f} ms" for stage, t in graph.seconds.items())
            sizes = f"{_count(graph.op_count, 'op')}, {_count(len(graph.guards), 'guard')}"
            lines.append(f"  Graph {number}: {sizes}; {stages}")
            if graph.replayed_because:
                lines.append(f"    Runs on Paddle's kernels, because {graph.replayed_because}")
            for backward in graph.backward:
                names = ", ".join(dict.fromkeys(call.name for call in backward.host_calls))
                calls = _count(len(backward.host_calls), "host call") + f" ({names})" * bool(names)
                lines.append(f"    Backward: {_count(backward.op_count, 'primitive')}, {calls}")
        lines += [f"  {x}: {x.fallback}" for x in CAPABILITIES if x.is_present is False]
        lines += [self._time(), *self._by_line()]
        lines += ["Recompilations:"] * bool(self.recompilations)
        lines += [f"  {again}" for again in self.recompilations]
        return "\n".join(lines)


def quoted_line(location: Location | None, indent: str) -> list[str]:
    """The source of a line, if it is at hand."""
    text = linecache.getline(location.file, location.line).strip() if location else ""
    return [f"{indent}| {text}"] * bool(text)


def _advice(cause: Break) -> str:
    return f"{cause.reason[:1].upper()}{cause.reason[1:]}. {cause.remedy}"


def _percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _graph_report(compilation: Compilation) -> GraphReport:
    traced, program = compilation.trace, compilation.program
    return _program_report(traced.graph, program, traced.guards.tests, {"capture": traced.seconds})


def _program_report(
    graph: Graph, program: Program, tests: Iterable[str], seconds: dict[str, float]
) -> GraphReport:
    inputs = [f"{value.name} is {value.type}" for value in graph.body.params]
    return GraphReport(
        format_graph(graph),
        format_graph(program.lowered),
        program.llvm_ir,
        [*tests, *inputs, *map(str, program.lowered.conditions)],
        list(map(host_call_of, program.host_calls)),
        sum(1 for _ in graph.body.walk()),
        seconds | program.seconds,
        program.replayed_because,
        program.backward,
    )


def _recompilations(name: str, engine: Engine) -> Iterator[Recompilation]:
    for compilation in engine.compilations:
        if compilation.cause:
            yield Recompilation(name, compilation.cause, compilation.location)
    for cause in engine.fallbacks:
        if cause.name == "recompile-limit":
            yield Recompilation(name, f"{cause.reason}. Such calls run eagerly", cause.location)


def report_of(engine: Engine, result: Any = None, earlier: Iterable[Recompilation] = ()) -> Report:
    compilations = list(engine.compilations)
    graphs = [_graph_report(c) for c in compilations if c.trace.graph.body.nodes]
    breaks = [c.trace.stop for c in compilations if c.trace.stop] + engine.fallbacks
    known = list(earlier)
    return Report(
        engine.name,
        graphs,
        list(dict.fromkeys(breaks)),
        result,
        known + [again for again in _recompilations(engine.name, engine) if again not in known],
        compilations,
        engine.observer if isinstance(engine.observer, Clock) else Clock(),
    )


def explain(callable: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Compiles `callable` afresh, makes the call once, and reports on it.

    `callable` is a Layer or a function, compiled or not. The call has its usual effects. If it has
    been in use, the report also says why it was compiled again in that time.
    """
    subject = CallTarget(callable)
    in_use = subject.engines_in_use().items()
    earlier = [again for name, engine in in_use for again in _recompilations(name, engine)]
    engine = subject.engine(clock := Clock())
    result = engine.run(subject.function, (*subject.bound, *args), kwargs)
    clock.switch(None)
    return report_of(engine, result, earlier)
