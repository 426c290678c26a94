"""Traces at one choice of hints after another, in the order that `graph.hint_policy` gives."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import paddle
from paddle.static import InputSpec

from oarlock.api.specs import is_free, map_arguments, specs_in
from oarlock.capture.breaks import Break, HintBreak
from oarlock.graph import Graph, Node, Symbol, Value, sizes
from oarlock.graph.builder import HintOracle
from oarlock.graph.hint_policy import DIVISIBLE_HINT, FREE_IMAGE_SIZES, FREE_SIZES, MOST_ELEMENTS
from oarlock.host import eager
from oarlock.host.kernels import kernel_of
from oarlock.ops.calls import call, call_of
from oarlock.runtime.replay import as_tensor, step_of

_T = TypeVar("_T")


class Candidate(NamedTuple):
    """One choice of hints."""

    oracle: Callable[..., HintOracle] | None = None  # For sizes from data. None is the placeholder.
    shapes: tuple[tuple[int, ...], ...] = ()  # One for each spec.
    has_gradients: bool = False  # Whether the inputs may need any.

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))


class Attempt(NamedTuple, Generic[_T]):
    candidate: Candidate
    outcome: _T
    refusal: Break | None  # Why another candidate is to be tried.


def search(
    candidates: Iterable[Candidate], trace: Callable[[Candidate], Attempt[_T]]
) -> list[Attempt[_T]]:
    """The first attempt that is not refused, or else each refusal, the most informative first.

    That is one where no kernel raised, nor needless gradients interfered, at the largest sizes.
    """
    refused: list[Attempt[_T]] = []
    last: Break | None = None
    for candidate in candidates:
        if candidate.oracle is _Divisible and not isinstance(last, HintBreak):
            continue
        attempt = trace(candidate)
        if attempt.refusal is None:
            return [attempt]
        if candidate.oracle is None or attempt.refusal != last:  # Else the oracle changed nothing.
            refused.insert(0, attempt)
        last = attempt.refusal
    return sorted(refused, key=_rank)


def _rank(attempt: Attempt[Any]) -> tuple[bool, bool, int]:
    raises = attempt.refusal is not None and attempt.refusal.name == "raises"
    return raises, attempt.candidate.has_gradients, -attempt.candidate.elements


def for_call(is_respecialization: bool) -> list[Candidate]:
    real = Candidate(RealTensorPropagation)
    return [real] if is_respecialization else [Candidate(), real]


def for_specs(
    nest: Any, examples: Sequence[InputSpec] = (), for_saving: bool = False
) -> Iterator[Candidate]:
    """The candidates for a nest of specs. `examples` describe real inputs, if there were any."""
    specs = list(specs_in(nest))
    table = FREE_IMAGE_SIZES if any(len(spec.shape) == 4 for spec in specs) else FREE_SIZES
    choices = [[[first] + [rest] * len(spec.shape) for spec in specs] for first, rest in table]
    if [len(x.shape) for x in examples] == [len(spec.shape) for spec in specs]:
        choices.insert(1, [[max(size, 2) for size in x.shape] for x in examples])
    options = [tuple(map(_filled, specs, choice)) for choice in choices]
    counts = {shapes: max(map(math.prod, shapes), default=0) for shapes in options}
    most = max(2 * MOST_ELEMENTS, min(counts.values()))
    # A spec asks for gradients unless told otherwise, which few models mean.
    # A saved model may be given an input that has them, and must then know where they stop.
    for has_gradients in (for_saving, not for_saving):
        for shapes in (shapes for shapes, count in counts.items() if count <= most):
            yield Candidate(None, shapes, has_gradients)
            yield Candidate(_Divisible, shapes, has_gradients)


def _filled(spec: InputSpec, free_sizes: list[int]) -> tuple[int, ...]:
    return tuple(free_sizes[axis] if is_free(n) else n for axis, n in enumerate(spec.shape))


def made_up_arguments(nest: Any, candidate: Candidate, for_saving: bool = False) -> Any:
    """The nest, with zeros for each spec."""
    shapes = iter(candidate.shapes)

    def made_up(leaf: Any) -> Any:
        if not isinstance(leaf, InputSpec):
            return leaf
        tensor = paddle.zeros(next(shapes), leaf.dtype)
        is_wanted = candidate.has_gradients and (for_saving or not leaf.stop_gradient)
        tensor.stop_gradient = not (is_wanted and tensor.is_floating_point())
        return tensor

    return map_arguments(made_up, nest)


class _Divisible:
    """A hint oracle with no real call: it takes sizes from data to split into short rows."""

    def __init__(self, graph: Graph, inputs: Callable[[], dict[Value, Any]]) -> None:
        pass

    def resolve_hints(self, node: Node) -> None:
        for symbol in node.binds:
            if symbol.low <= DIVISIBLE_HINT <= symbol.high:
                symbol.expect(DIVISIBLE_HINT)

    def tensor(self, value: Value) -> None:
        return None


class RealTensorPropagation:
    """A hint oracle that runs the graph on a call's real inputs, as it is traced.

    It runs the outermost block alone: only that is sure to run in eager too.
    """

    def __init__(self, graph: Graph, inputs: Callable[[], dict[Value, Any]]) -> None:
        self._graph, self._inputs = graph, inputs
        self._values: dict[Value, Any] = {}
        self._symbols: dict[Symbol, int] = {}
        self._seen: set[Node] = set()
        self._has_failed = False

    def resolve_hints(self, node: Node) -> None:
        self._catch_up()
        for symbol in node.binds:
            if symbol in self._symbols:
                symbol.expect(self._symbols[symbol])

    def tensor(self, value: Value) -> Any:
        self._catch_up()
        return as_tensor(self._values[value]) if value in self._values else None

    def _catch_up(self) -> None:
        values, symbols, body = self._values, self._symbols, self._graph.body
        values.update(self._inputs())
        symbols.update((symbol, symbol.hint) for symbol in body.binds)
        with eager.grad_mode(False), eager.generators_restored():
            for node in body.nodes:
                if node not in self._seen and not self._has_failed:
                    self._seen.add(node)
                    self._run(node)

    def _run(self, node: Node) -> None:
        values, symbols = self._values, self._symbols
        if _has_effects(node) or not all(x in values for x in node.inputs):
            return
        if not sizes.symbols_in(node.attrs) <= {*symbols, *node.binds}:
            return
        step = step_of(node)
        try:
            outputs = step([values[x] for x in node.inputs], values, symbols)
        except Exception:  # Eager may stop here too, so what follows is not safe to run.
            self._has_failed = True
        else:
            values.update(zip(node.outputs, outputs, strict=True))


def _has_effects(node: Node) -> bool:
    """Whether it has effects, such as printing. Paddle's kernels have none but random draws."""
    if node.op is call:
        return node.op.is_ordered(node) and kernel_of(call_of(node).op.function) is None
    return any(_has_effects(inner) for block in node.blocks for inner in block.nodes)
