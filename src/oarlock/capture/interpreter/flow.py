"""The control-flow graph of a function: natural loops, a topological order, and liveness."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from oarlock.capture.interpreter.instructions import Instruction

_ENDS = {"jump", "return", "raise", "reraise", "raise_current"}


@dataclass(frozen=True)
class NaturalLoop:
    header: int
    body: frozenset[int]
    is_for: bool
    yields: bool


class _DepthFirstSearch(NamedTuple):
    predecessors: list[list[int]]  # The reachable ones, of each instruction.
    back_edges: set[tuple[int, int]]  # Those that close a cycle.


class ControlFlowGraph:
    """The control-flow graph of a routine, with its analyses."""

    def __init__(self, instructions: Sequence[Instruction], always_live: int) -> None:
        self.instructions = instructions
        self.always_live = always_live
        self.successors: list[list[int]] = []
        for index, (op, arg, _, handler) in enumerate(instructions):
            onward = [] if op in _ENDS else [index + 1]
            if op.startswith("jump"):
                onward.append(arg)
            if handler:
                onward.append(handler.target)
            self.successors.append(onward)

    @cached_property
    def _search(self) -> _DepthFirstSearch:
        predecessors: list[list[int]] = [[] for _ in self.instructions]
        back_edges, open_, seen = set(), {0}, {0}
        stack = [(0, iter(self.successors[0]))]
        while stack:
            index, rest = stack[-1]
            target = next(rest, None)
            if target is None:
                open_.remove(stack.pop()[0])
                continue
            predecessors[target].append(index)
            if target in open_:
                back_edges.add((index, target))
            elif target not in seen:
                seen.add(target)
                open_.add(target)
                stack.append((target, iter(self.successors[target])))
        return _DepthFirstSearch(predecessors, back_edges)

    def _leading_to(self, ends: Iterable[int], known: set[int]) -> set[int]:
        predecessors, pending = self._search.predecessors, list(ends)
        while pending:
            if (index := pending.pop()) not in known:
                known.add(index)
                pending += predecessors[index]
        return known

    @cached_property
    def loops(self) -> dict[int, NaturalLoop]:
        bodies: dict[int, set[int]] = {}
        for end, header in self._search.back_edges:
            self._leading_to([end], bodies.setdefault(header, {header}))
        return {
            header: NaturalLoop(
                header,
                frozenset(body),
                self.instructions[header].op == "next",
                any(self.instructions[index].op == "yield" for index in body),
            )
            for header, body in bodies.items()
        }

    def _exits(self, loop: NaturalLoop) -> set[int]:
        return {target for index in loop.body for target in self.successors[index]} - loop.body

    @cached_property
    def exit_tests(self) -> dict[int, list[range]]:
        """By a loop's header, the instructions that decide each way out of it but raising."""
        return {
            header: [
                self._line_before(index) for index in loop.body if self._may_leave(loop, index)
            ]
            for header, loop in self.loops.items()
        }

    def _may_leave(self, loop: NaturalLoop, index: int) -> bool:
        op, target, _, _ = self.instructions[index]
        return op.startswith("jump_if") and bool({index + 1, target} - loop.body - self.doomed)

    def _line_before(self, index: int) -> range:
        start = index
        while start and self.instructions[start - 1].line == self.instructions[index].line:
            start -= 1
        return range(start, index)

    @cached_property
    def stops(self) -> frozenset[int]:
        """The points where a path waits for the others: joins, and the exits of each loop."""
        predecessors = self._search.predecessors
        stops = {index for index, sources in enumerate(predecessors) if len(sources) > 1}
        stops.update(i.handler.target for i in self.instructions if i.handler)
        return frozenset(stops.union(self.loops, *map(self._exits, self.loops.values())))

    @cached_property
    def rank(self) -> dict[int, int]:
        """A topological order. `~header` is the end of a trip: after the body, before the exits."""
        back_edges = self._search.back_edges
        edges = {
            index: [~target if (index, target) in back_edges else target for target in targets]
            for index, targets in enumerate(self.successors)
            if index == 0 or self._search.predecessors[index]
        }
        for header, loop in self.loops.items():
            exits = self._exits(loop)
            edges[~header] = [~e if self._continues(loop, e) else e for e in exits]
        waiting = dict.fromkeys(edges, 0)
        for targets in edges.values():
            for target in targets:
                waiting[target] += 1
        rank: dict[int, int] = {}
        ready = [0]
        while ready:
            index = heapq.heappop(ready)
            rank[index] = len(rank)
            for target in edges[index]:
                waiting[target] -= 1
                if not waiting[target]:
                    heapq.heappush(ready, target)
        # Only a cycle with two ways in leaves any over. The order decides size, not meaning.
        return rank | {index: len(rank) + abs(index) for index in edges if index not in rank}

    def _continues(self, inner: NaturalLoop, target: int) -> bool:
        return target in self.loops and inner.header in self.loops[target].body

    @cached_property
    def doomed(self) -> frozenset[int]:
        """The instructions from which every way on ends in `raise`."""
        ends = [i for i, instr in enumerate(self.instructions) if instr.op in ("return", "yield")]
        return frozenset(range(len(self.instructions))) - self._leading_to(ends, set())

    @cached_property
    def live(self) -> list[int]:
        """Liveness: for each instruction, a mask of the slots that it or a later one may read."""
        live = [self.always_live] * len(self.instructions)
        changed = True
        while changed:
            changed = False
            for index in reversed(range(len(live))):
                op, slot, _, _ = self.instructions[index]
                mask = 0
                for target in self.successors[index]:
                    mask |= live[target]
                if op == "store":
                    mask &= ~(1 << slot)
                elif op in ("load", "take"):
                    mask |= 1 << slot
                if mask & ~live[index]:
                    live[index] |= mask
                    changed = True
        return live
