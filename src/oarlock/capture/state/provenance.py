"""A tensor's provenance: ints that say which allocation it lies in, and which views led to it.

A graph hands out a copy of whatever leaves a branch or a loop. If someone could tell, the trace
starts again, and the graph also carries the provenance of such tensors:

    y = x[i] if flag else x * 2    # (allocation of x, subscript, i), or (allocation of x * 2)

Each step is its number in the table, then the trip of each loop around it, then its arguments.
So two tensors are one object in eager just if their provenances are equal. A 0 is padding.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from oarlock.capture.breaks import Unsupported
from oarlock.capture.state.values import Provenance, Storage, SymbolicTensor
from oarlock.graph import DType, Polynomial, Value, sizes
from oarlock.host import eager
from oarlock.host.kernels import GETITEM, kernel_named
from oarlock.ops import primitives as p
from oarlock.ops.calls import leaves, map_nest
from oarlock.ops.operands import Operand, Scalar, ViewCall
from oarlock.ops.subscripts import addressed_axes

Reader: TypeAlias = Callable[[Any, str], Any]
"""Gives the fields of objects, on the path that is meant."""


class ProvenanceStep(NamedTuple):
    """An allocation or a view. `make` takes the tensor before it, and the step's arguments."""

    make: Callable[[Any, Iterator[int]], Any]
    trips: int = 0
    arguments: int = 0
    is_allocation: bool = False
    is_slice: bool = False  # It may take everything.


class OpenLoop(NamedTuple):
    """A loop whose body is being traced."""

    first_serial: int  # No older storage has as high a `serial`.
    trips: tuple[Value, ...]  # The number of its trip, if trips are counted.


DETACHED, CONTIGUOUS = 1, 2
"""The steps of a tensor that got another place on the tape, and of `contiguous`."""


class ProvenanceTable:
    """The steps that one trace has numbered."""

    def __init__(self, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        contiguous = kernel_named("Tensor.contiguous").function
        self.steps = {
            DETACHED: ProvenanceStep(lambda x, _: x.detach()),
            CONTIGUOUS: ProvenanceStep(lambda x, _: contiguous(x)),
        }
        self.loops: list[OpenLoop] = []
        self.back_edges: dict[Storage, set[Storage]] = {}  # What each may be one trip later.
        self._allocations: dict[Storage, Provenance] = {}
        self._views: dict[
            int, tuple[Provenance, ViewCall]
        ] = {}  # By `id`, which the view keeps valid.

    def add_view(self, view: ViewCall) -> None:
        if not self.is_enabled:
            return
        take, varying = view_taker(view)

        def make(base: Any, numbers: Iterator[int]) -> Any:
            return take(base, *(read(numbers) for read in readers))

        readers = list(map(_argument_reader, varying))
        parts = [x if type(x) is Polynomial else x.value for x in varying]
        count = sum(prod(map(sizes.hint, x.shape)) if type(x) is Value else 1 for x in parts)
        trips = [trip for loop in self.loops for trip in loop.trips]
        step = ProvenanceStep(make, len(trips), count, is_slice=is_plain_slice(view))
        self._views[id(view)] = (self._number(step), *trips, *parts), view

    def of_view(self, view: ViewCall) -> Provenance:
        return self._views[id(view)][0] if self.is_enabled else ()

    def of_storage(self, storage: Storage, read: Reader = getattr) -> Provenance:
        if not self.is_enabled:
            return ()
        if provenance := read(storage, "provenance"):
            return provenance
        if storage not in self._allocations:
            self._allocations[storage] = self._allocation(storage, read(storage, "contents"))
        return self._allocations[storage]

    def of_tensor(
        self, tensor: SymbolicTensor, read: Reader = getattr, then: int = 0
    ) -> Provenance:
        """The provenance of a tensor, with the step `then` added."""
        if not self.is_enabled:
            return ()
        parts = [*self.of_storage(read(tensor, "storage"), read)]
        parts += [part for view in read(tensor, "views") for part in self.of_view(view)]
        return (*parts, *[DETACHED] * read(tensor, "is_cut"), *[then] * bool(then))

    def is_older_than_loop(self, storage: Storage) -> bool:
        return storage.origin is not None or storage.serial < self.loops[-1].first_serial

    def _allocation(self, storage: Storage, contents: Operand) -> Provenance:
        # An input is at hand after the graph, so nothing has to make it.
        declared = () if storage.origin else contents.value.shape
        shape = [size if isinstance(size, int) else None for size in declared]
        dtype, device = contents.value.dtype, contents.device

        def make(_: Any, numbers: Iterator[int]) -> Any:
            return eager.filled(
                [next(numbers) if n is None else n for n in shape], 0, dtype, device
            )

        around = [] if storage.origin else self.loops
        trips = [x for loop in around if loop.first_serial <= storage.serial for x in loop.trips]
        free = [size for size in declared if type(size) is Polynomial]
        return self._number(ProvenanceStep(make, len(trips), len(free), True)), *trips, *free

    def _number(self, step: ProvenanceStep) -> int:
        self.steps[len(self.steps) + 1] = step
        return len(self.steps)


def is_plain_slice(view: ViewCall) -> bool:
    """Whether it is a subscript of nothing but `...` and slices without a step."""
    if view.op.name != GETITEM:
        return False
    items = [item for _, item in addressed_axes(view.arguments["subscript"], view.base.value.rank)]
    return all(type(item) is slice and item.step in (None, 1) for item in items)


def dependencies(provenance: Provenance) -> list[Any]:
    """The values and symbols that have to be in scope."""
    return [x for part in provenance for x in _dependencies(part)]


def _dependencies(part: Any) -> Any:
    return [part] if type(part) is Value else sizes.symbols_in(part)


def as_vector(provenance: Provenance) -> Value:
    pieces: list[Value] = []
    for is_fixed, group in groupby(provenance, lambda part: type(part) is int):
        parts: list[Any] = [*group]
        pieces += [p.constant(parts, DType.INT64)] if is_fixed else map(_as_piece, parts)
    return p.concat(pieces, 0) if len(pieces) > 1 else pieces[0]


def _as_piece(part: Any) -> Value:
    value = as_integers(part)
    return value if value.rank == 1 else p.reshape(value, [sizes.product(value.shape)])


def as_integers(part: Any) -> Value:
    value = part if type(part) is Value else p.size_value(part)
    if not value.dtype.is_integer:
        raise Unsupported("aliased-write", "a view that a float selects leaves a branch or a loop")
    return value if value.dtype is DType.INT64 else p.cast(value, DType.INT64)


def is_scalar(part: Any) -> bool:
    return type(part) is not Value or part.rank == 0


def _argument_reader(leaf: Any) -> Callable[[Iterator[int]], Any]:
    if type(leaf) is not Operand:
        return next
    shape, dtype = tuple(map(sizes.hint, leaf.value.shape)), leaf.value.dtype.value

    def read(numbers: Iterator[int]) -> Any:
        elements = np.fromiter(numbers, dtype, prod(shape))
        return eager.from_array(elements.reshape(shape))

    return read


class _Given(int):
    """Stands for an argument of a view's kernel that each call supplies."""


def view_taker(view: ViewCall) -> tuple[Callable[..., Any], Sequence[Any]]:
    """A function that takes the view of a real base, and what it needs after that base."""
    varying: list[Any] = []

    def slot(leaf: Any) -> Any:
        if leaf is view.base:
            return _Given(0)
        if type(leaf) not in (Operand, Scalar, Polynomial):
            return leaf
        varying.append(leaf)
        return _Given(len(varying))

    arguments = map_nest(slot, (view.args, view.kwargs))
    function, position = view.op.function, view.position

    is_fixed = [x for x in leaves(arguments) if type(x) is _Given] == [0]
    is_fixed = is_fixed and bool(view.args) and view.args[0] is view.base

    def take(*given: Any) -> Any:
        if is_fixed:
            result = function(given[0], *arguments[0][1:], **arguments[1])
        else:
            args, kwargs = map_nest(lambda x: given[x] if type(x) is _Given else x, arguments)
            result = function(*args, **kwargs)
        if isinstance(result, eager.Tensor):
            return result
        return [x for x in leaves(result) if isinstance(x, eager.Tensor)][position]

    return take, varying
