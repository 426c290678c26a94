"""The function of a kernel: its arguments, its outer loops and each thread's part of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oarlock.graph import DType
from oarlock.llvm.builder import Index, Int, Module, dot, greatest, least
from oarlock.llvm.vectors import KernelFunction, Pointer
from oarlock.schedule.kernel import Dim, Kernel

EVEN_POINTS = 64
"""The iterations that split about evenly among any likely number of threads."""


@dataclass(frozen=True)
class Schedule:
    """How a kernel is computed. Subclasses hold the choices of the kernels that have any."""

    is_parallel: bool = field(default=True, kw_only=True)  # Whether threads may share a launch.


def parallel_axis(kernel: Kernel, axes: Sequence[int]) -> int | None:
    """The axis to parallelize: the outermost that splits evenly, or else the innermost."""
    points = 1
    for axis in axes:
        size = kernel.shape[axis]
        if (points := points * (size if isinstance(size, int) else 1)) >= EVEN_POINTS:
            return axis
    return axes[-1] if axes else None


class KernelRoutine(NamedTuple):
    """A kernel's function. It takes the places, then the parameters, then the scratch buffers.

    If it `is_parallel`, it also takes which part to do, and of how many.
    """

    name: str
    failures: list[tuple[int, str]]  # The instruction and the message, by status minus one.
    scratch: list[tuple[DType, int]]  # Elements needed for each point of the reduction axes.
    is_parallel: bool
    task: str | None = None  # What threads call, if the kernel can be cut into parts.


class KernelFrame:
    """A kernel's function while it is written, and its arguments."""

    def __init__(
        self,
        module: Module,
        kernel: Kernel,
        schedule: Schedule,
        stem: str,
        scratch: list[tuple[DType, int]],
    ) -> None:
        self.kernel, self.is_parallel = kernel, schedule.is_parallel
        types = ["ptr" if place.is_memory else "i64" for place in kernel.places]
        types += ["i64"] * kernel.parameter_count + ["ptr"] * len(scratch)
        name = module.fresh_name(stem)
        self.function = function = KernelFunction(
            module, name, types + ["i64"] * 2 * self.is_parallel, "i64"
        )
        module.functions[name] = function
        names = iter(function.parameters)
        self.starts: list[Any] = [
            Pointer(function, place.dtype, next(names))
            if place.is_memory
            else Int(function, next(names))
            for place in kernel.places
        ]
        self._parameters = [Int(function, next(names)) for _ in range(kernel.parameter_count)]
        self.scratch = [Pointer(function, dtype, next(names)) for dtype, _ in scratch]
        self.shape = self.numbers(kernel.shape)
        self.strides = [self.numbers(place.strides) for place in kernel.places]
        self._part = [Int(function, name) for name in names]
        self._types, self._is_cut = tuple(types), False
        self._routine = KernelRoutine(name, function.failures, scratch, self.is_parallel)

    def numbers(self, terms: Sequence[Dim]) -> list[Index]:
        return [t if isinstance(t, int) else self._parameters[t.position] for t in terms]

    def locate(self, place: int, indices: Mapping[int, Index]) -> Any:
        """The address of a buffer argument at the indices. Axes that they leave out are at 0."""
        strides = [self.strides[place][axis] for axis in indices]
        return self.starts[place] + dot(list(indices.values()), strides)

    def thread_range(
        self, outer: Mapping[int, Index], size: Index, unit: int = 1
    ) -> tuple[Index, Index]:
        """Where this part starts and stops along an axis, within the loops over `outer`.

        The parts cut all those points into equal runs, at multiples of `unit`. A kernel that asks
        for its portion must do all its work within one.
        """
        if not self.is_parallel:
            return 0, size
        self._is_cut, (part, parts) = True, self._part
        total = units = (size + (unit - 1)) // unit
        before: Index = 0
        for axis, index in reversed([*outer.items()]):
            before, total = before + index * total, total * self.shape[axis]
        start, stop = (
            least(greatest(least(total * boundary // parts - before, units), 0) * unit, size)
            for boundary in (part, part + 1)
        )
        return start, stop

    def sweep(
        self,
        axes: Sequence[int],
        indices: dict[int, Index],
        body: Callable[[dict[int, Index]], None],
        cut: int | None = None,
    ) -> None:
        """Emits a loop nest over the axes. The loop over `cut` covers only this part's portion."""
        if not axes:
            body(indices)
            return
        axis, *inner = axes
        size = self.shape[axis]
        ends = self.thread_range(indices, size) if axis == cut else (0, size)
        self.function.for_range(
            *ends, 1, lambda i: self.sweep(inner, {**indices, axis: i}, body, cut)
        )

    def finish(self) -> KernelRoutine:
        self.function.ret()
        if not self._is_cut:
            return self._routine
        task = _task_for(self.function.module, self.function.name, self._types, len(self.scratch))
        return self._routine._replace(task=task)


def _task_for(module: Module, kernel: str, types: tuple[str, ...], scratch: int) -> str:
    """A trampoline that calls a kernel with an array of words. The last are scratch offsets."""
    f = module.function(f"task.{kernel}", ["i64"] * 4)
    words, part, parts, base = f.integers()
    values = [words[i] + (base if i >= len(types) - scratch else 0) for i in range(len(types))]
    pairs = zip(types, values, strict=True)
    arguments = [Pointer(f, DType.INT8, x.pointer()) if t == "ptr" else x for t, x in pairs]
    f.ret(f.call(kernel, *arguments, part, parts))
    return f.name
