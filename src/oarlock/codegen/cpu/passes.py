"""Sorts the instructions of a kernel into passes over its reduction axes."""

from oarlock.codegen.cpu.body import cost_of, has_effect
from oarlock.ops import primitives as p
from oarlock.schedule.fusion import AxisKind
from oarlock.schedule.kernel import FIRST, LOAD, Kernel


class Passes:
    """When each instruction runs, and which values wait in scratch for a later pass."""

    def __init__(self, kernel: Kernel) -> None:
        self.instructions = kernel.instructions
        folded = kernel.axes(AxisKind.REDUCTION)
        self.ready: list[int] = []  # After so many passes.
        self.varies: list[bool] = []  # Along the reduction axes.
        for inst in self.instructions:
            reduces = isinstance(inst.op, p.Reduce)
            moves = any(kernel.places[i].strides[a] != 0 for i in inst.places for a in folded)
            self.ready.append(max((self.ready[i] for i in inst.operands), default=0) + reduces)
            moves = moves or any(self.varies[i] for i in inst.operands)
            self.varies.append(moves and not reduces and inst.op != FIRST)
        self.reductions: dict[int, list[int]] = {}
        self.effects: dict[int, list[int]] = {}
        for number, inst in enumerate(self.instructions):
            if isinstance(inst.op, p.Reduce):
                self.reductions.setdefault(self.ready[number] - 1, []).append(number)
            elif has_effect(inst) and self.varies[number]:
                self.effects.setdefault(self.ready[number], []).append(number)
        self.count = max([*self.reductions, *self.effects], default=-1) + 1
        self.first_pass: dict[int, int] = {}
        self.reloads: list[list[int]] = [[] for _ in range(self.count)]
        self.costs = [0] * self.count
        for current in range(self.count):
            seen: set[int] = set()
            for number in self.effects.get(current, []):
                self._visit(number, current, seen)
            for number in self.reductions.get(current, []):
                self._visit(self.instructions[number].operands[0], current, seen)
        self.saved = sorted({number for reloads in self.reloads for number in reloads})

    def _visit(self, number: int, current: int, seen: set[int]) -> None:
        if number in seen or not self.varies[number]:
            return
        seen.add(number)
        if self.first_pass.setdefault(number, current) < current and not self._is_cheap(number):
            self.reloads[current].append(number)
            return
        self.costs[current] += cost_of(self.instructions[number])
        for operand in self.instructions[number].operands:
            self._visit(operand, current, seen)

    def _is_cheap(self, number: int) -> bool:
        inst = self.instructions[number]
        sources = [self.instructions[i].op for i in inst.operands if self.varies[i]]
        return cost_of(inst) <= 1 and sources in ([], [LOAD])
