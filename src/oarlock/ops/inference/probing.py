"""Learns what a kernel returns and writes, by running it on made-up operands.

Those may break what the kernel relies on, so unless it is known to be safe it runs in another
process.
"""

import copy
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from oarlock import locks
from oarlock.graph import (
    Builder,
    DType,
    Graph,
    Polynomial,
    Size,
    Symbol,
    TensorType,
    Value,
    current_builder,
    sizes,
)
from oarlock.graph.hint_policy import UNKNOWN_SIZE_HINT
from oarlock.host import eager, isolation, modes, tape
from oarlock.host.kernels import PaddleOp, kernel_named
from oarlock.ops import primitives as p
from oarlock.ops.calls import leaves, map_nest, operands_in
from oarlock.ops.formulas import op_def
from oarlock.ops.operands import KernelRaises, Operand, Scalar, Unrecordable
from oarlock.ops.primitives.elementwise import COMPUTABLE
from oarlock.ops.registry import SAFE, SAFE_IF_FITTING, Arguments, OpDef, applied

MOST_CACHED = 4096


class ProbedTensor(NamedTuple):
    """A tensor that a probe saw. Operands are named by their positions in `Probe.operands`."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    stop_gradient: bool
    device: str
    same_as: int | None = None
    view_of: int | None = None


class ProbeResult(NamedTuple):
    result: Any  # A nest of `ProbedTensor` and constants.
    writes: dict[int, ProbedTensor]
    unreached: frozenset[int]  # The operands that need a gradient and get none, such as labels.


class _Untried(KernelRaises):
    """The probe's process gave no answer. Real operands may still work."""


class _UnsafeCall(BaseException):
    """Ends a call on made-up inputs. It is no Exception, or the call would fall back to eager."""


outcomes: dict[bytes, ProbeResult | Unrecordable] = {}
_inputs_are_made_up = ContextVar("inputs are made up", default=False)


@contextmanager
def stopping_before_unsafe_kernels() -> Iterator[None]:
    """Ends a call on made-up inputs when its trace meets a kernel that may trust them."""
    token = _inputs_are_made_up.set(True)
    try:
        with suppress(_UnsafeCall):
            yield
    finally:
        _inputs_are_made_up.reset(token)


@dataclass(frozen=True)
class Probe:
    """A call, and the made-up circumstances in which to try it."""

    op: PaddleOp
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad_enabled: bool
    # The operands that give sizes, with their elements where those are known.
    elements: Mapping[Operand, list[Any] | None]
    symbols: Mapping[Symbol, int] | None = None  # None is the hints.
    nudge: int = 0  # Added to the numbers that vary, to see which sizes follow them.
    _seen: dict[Operand, int] = field(default_factory=dict, init=False)

    @cached_property
    def operands(self) -> list[Operand]:
        return operands_in((self.args, self.kwargs))

    @property
    def definition(self) -> OpDef:
        return op_def(self.op.name)

    @cached_property
    def arguments(self) -> Arguments:
        return self.op.bind(self.args)

    @cached_property
    def outcome(self) -> ProbeResult:
        """The result. Raises Unrecordable if the kernel fails, or does what no node can."""
        if self.op.is_in_place and any(map(_is_tensor, leaves(self.args))):
            raise Unrecordable(f"`{self.op.name}` writes to a tensor that has no elements yet")
        if (refusal := self.definition.refusal) and (reason := refusal(self.arguments)):
            raise Unrecordable(reason)
        if self.symbols is not None and self._may_trust_its_sizes():
            raise Unrecordable(f"`{self.op.name}` is not tried at other sizes")
        call = self.op.name, self.grad_enabled, self.nudge, self._key((self.args, self.kwargs))
        key = hashlib.sha256(ascii(call).encode()).digest()  # The disk cache must not see the call.
        outcome = outcomes.get(key)
        if outcome is None:
            outcome = self._concrete()._run_safely()
            if len(outcomes) >= MOST_CACHED:
                outcomes.clear()
            outcomes[key] = outcome
        # A kernel that has raised by itself will only raise again.
        if _inputs_are_made_up.get() and type(outcome) is not KernelRaises:
            self._concrete()._stop_unless_safe()
        if not isinstance(outcome, Unrecordable):
            return outcome
        if self.symbols is None and not self.nudge:
            real = {x: current_builder().real_tensor(x.value) for x in self.operands}
            if all(tensor is not None for tensor in real.values()):
                return self._attempt(lambda operand: real[operand].detach().clone())
        raise copy.copy(outcome)

    def _may_trust_its_sizes(self) -> bool:
        """Whether it may die on sizes that do not fit, as many with labels or lengths do."""
        data = [x for x in self.operands if x not in self.elements]
        has_indices = len(data) > 1 and any(x.value.dtype.is_integer for x in data)
        return has_indices and not (self.definition.formula or self.definition.checks_its_sizes)

    def _concrete(self) -> "Probe":
        """The same probe with plain numbers for sizes, and with no ties to the graph."""

        def twin(x: Operand) -> Operand:
            type = TensorType(x.value.dtype, tuple(map(self.size, x.value.shape)))
            strides = x.strides if self.symbols is None else None
            return replace(x, value=Value(type), strides=strides)

        twins = {x: twin(x) for x in self.operands}
        args, kwargs = map_nest(
            lambda x: twins[x] if type(x) is Operand else self._number(x), (self.args, self.kwargs)
        )
        elements = {twins[x]: list(self._elements(x) or ()) for x in self.elements}
        return Probe(self.op, args, kwargs, self.grad_enabled, elements, nudge=self.nudge)

    def _run_safely(self) -> ProbeResult | Unrecordable:
        if self._is_safe():
            return self._run()
        devices = {x.device for x in self.operands} - {"cpu"}
        try:
            return isolation.call_isolated(self._run, min(devices, default="cpu"))
        except isolation.NoAnswer as problem:
            return _Untried(f"`{self.op.name}` {problem}")

    def _stop_unless_safe(self) -> None:
        if not self._is_safe():
            raise _UnsafeCall

    def _is_safe(self) -> bool:
        """Whether the kernel checks its operands, or else its formula finds that they fit."""
        definition, shapes = self.definition, [x.value.shape for x in self.operands]
        if SAFE in definition.safety or (definition.is_safe_at and definition.is_safe_at(shapes)):
            return True
        is_empty = any(0 in shape for shape in shapes)
        if definition.formula is None or is_empty or SAFE_IF_FITTING not in definition.safety:
            return False

        def as_value(leaf: Any) -> Any:
            if type(leaf) is not Operand:
                return leaf
            if (elements := self._elements(leaf)) is None:
                return Value(TensorType(_computable(leaf.value.dtype), leaf.value.shape))
            shape = tuple(map(self.size, leaf.value.shape))
            return p.constant(np.resize(np.array(elements), shape), leaf.value.dtype)

        args = self.args
        if definition.dropout_rate:  # Its mask is drawn later. Sizes fit alike without one.
            args = tuple((self.arguments | {definition.dropout_rate: 0.0}).values())
        try:
            with Builder(Graph()):
                applied(definition.formula, self.op.name, *map_nest(as_value, (args, self.kwargs)))
        except Exception:  # A formula may rely on what the kernel would have refused.
            return False
        return True

    def size(self, size: Size) -> int:
        return sizes.hint(size) if self.symbols is None else sizes.evaluate(size, self.symbols)

    def _number(self, leaf: Any) -> Any:
        if type(leaf) is Scalar:
            return leaf.hint + self.nudge if type(leaf.hint) is int else leaf.hint
        return self.size(leaf) if type(leaf) is Polynomial else leaf

    def _elements(self, operand: Operand) -> tuple[Any, ...] | None:
        if operand not in self.elements:
            return None
        known = self.elements[operand]
        return (1 + self.nudge,) if known is None else tuple(map(self._number, known))

    def _key(self, item: Any) -> Any:
        kind = type(item)
        if kind is Operand:
            value, position = item.value, self._seen.setdefault(item, len(self._seen))
            shape = tuple(map(self.size, value.shape))
            facts = item.strides, item.stop_gradient, item.device, self._elements(item)
            return position, value.dtype, shape, facts
        if kind is tuple or kind is list:
            return kind, *map(self._key, item)
        if kind is dict:
            return kind, *item, *map(self._key, item.values())
        if kind is slice:
            return kind, *map(self._key, (item.start, item.stop, item.step))
        if kind is np.ndarray:
            return item.dtype.str, item.shape, hashlib.sha256(item.tobytes()).digest()
        item = self._number(item)
        return type(item), item if isinstance(item, int | float | str | None) else repr(item)

    def _run(self) -> ProbeResult | Unrecordable:
        # Zero is in range for any index. What refuses it, or a singular matrix, gets another try.
        with suppress(Unrecordable):
            return self._attempt(partial(self._made_up, is_plain=True))
        try:
            return self._attempt(partial(self._made_up, is_plain=False))
        except Unrecordable as refusal:
            return copy.copy(refusal)  # Without its traceback.

    def _attempt(self, make: Callable[[Operand], Any]) -> ProbeResult:
        with locks.delaying_fork, modes.nan_check_off():
            return self._observed(make)

    def _observed(self, make: Callable[[Operand], Any]) -> ProbeResult:
        name, check = self.op.name, self.definition.check
        op = kernel_named(self.definition.stand_in) if self.definition.stand_in else self.op
        hidden = self.definition.writes and self.definition.writes(self.arguments)
        declared = operands_in([hidden, self.kwargs.get("out")])
        # Only a kernel that has no formula can surprise us with a write.
        is_unknown = self.definition.formula is None
        restored = eager.generators_restored() if self.op.is_ordered else nullcontext()
        try:
            dummies = {operand: self._dummy(operand, make(operand)) for operand in self.operands}
            before = [_layout(dummy) for dummy in dummies.values()]
            nodes = {
                i: tape.grad_fn(x) for i, x in enumerate(dummies.values()) if not x.stop_gradient
            }
            contents = [dummy.numpy().tobytes() for dummy in dummies.values() if is_unknown]
            args, kwargs = map_nest(lambda x: self._argument(x, dummies), (self.args, self.kwargs))
            if check is not None:
                check(*args, **kwargs)
            with eager.grad_mode(self.grad_enabled), restored:
                result = op.function(*args, **kwargs)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise KernelRaises(f"`{name}` raises {type(error).__name__}: {reason}") from None
        tensors = list(dummies.values())
        if before != [_layout(dummy) for dummy in tensors]:
            raise Unrecordable(f"`{name}` changes the shape, dtype or memory of its argument")
        if _is_tensor(result) and not eager.is_plain(result):
            raise Unrecordable(f"`{name}` gives a tensor that is not dense, or has no elements")
        unreached = self._unreached(nodes, result)
        if scratch := self.definition.scratch:
            result = list(result)
            result[scratch] = [None] * len(result[scratch])
        result = map_nest(lambda leaf: self._describe(leaf, tensors), result)
        written = {self.operands.index(operand) for operand in declared}
        written.update(i for i, old in enumerate(contents) if old != tensors[i].numpy().tobytes())
        if self.op.is_in_place:
            returned = [leaf for leaf in leaves(result) if type(leaf) is ProbedTensor]
            aliased = {i for leaf in returned for i in (leaf.same_as, leaf.view_of)}
            written.update([i for i in aliased if i is not None] or [0])
        writes = {i: self._describe(tensors[i], []) for i in sorted(written)}
        return ProbeResult(result, writes, unreached - written)

    def _unreached(self, nodes: dict[int, Any], result: Any) -> frozenset[int]:
        """The operands that get no gradient, given the nodes of the tape that made them."""
        ends = [tape.grad_fn(x) for x in leaves(result) if _is_tensor(x) and not x.stop_gradient]
        if not ends or self.op.name.startswith("Tensor."):  # A method picks its ops by size.
            return frozenset()
        reached = tape.reached_from(ends)
        return frozenset(i for i, node in nodes.items() if node.node_ptr() not in reached)

    def _argument(self, leaf: Any, dummies: dict[Operand, Any]) -> Any:
        if type(leaf) is Operand:
            return dummies[leaf]
        if type(leaf) is np.ndarray and leaf.dtype.kind in "iu" and self.definition.check:
            return np.zeros_like(leaf)  # A fatal index is reported when the graph runs.
        return self._number(leaf)

    def _made_up(self, operand: Operand, is_plain: bool) -> Any:
        dtype, shape = operand.value.dtype, tuple(map(self.size, operand.value.shape))
        count, array = math.prod(shape), None
        if (elements := self._elements(operand)) is not None:
            array = np.resize(np.array(elements), shape)
        elif rows := self._counted_by(operand):
            array = (np.arange(count) == 0).reshape(shape) * self.size(rows.value.shape[0])
        elif (element := self._only_safe_element(dtype)) is not None:
            return eager.filled(shape, element, dtype, operand.device)
        elif self.definition.scores and operand in self._operands_at(self.definition.scores):
            array = np.broadcast_to(np.arange(shape[-1]) < UNKNOWN_SIZE_HINT, shape)
        elif dtype is DType.BOOL:
            picked = min(count, UNKNOWN_SIZE_HINT) - abs(self.nudge)
            array = (np.arange(count) < picked).reshape(shape)
        elif not is_plain and not dtype.is_integer and len(shape) >= 2:
            array = np.broadcast_to(1 + np.eye(shape[-2], shape[-1]), shape)
        if array is None or count == 0:
            is_zero = dtype.is_integer and is_plain
            return eager.filled(shape, 0 if is_zero else 1, dtype, operand.device)
        return eager.from_array(array, operand.device).astype(eager.PADDLE_DTYPES[dtype])

    def _operands_at(self, parameter: str) -> list[Operand]:
        return operands_in(self.arguments[parameter])

    def _counted_by(self, operand: Operand) -> Operand | None:
        """If the operand has counts, the one whose rows they must add up to."""
        if self.definition.counts is None:
            return None
        return dict(zip(*map(self._operands_at, self.definition.counts), strict=False)).get(operand)

    def _only_safe_element(self, dtype: DType) -> float | None:
        if dtype.is_integer:
            return self.definition.safe_integer
        return self.definition.safe_float if dtype.is_float else None

    def _dummy(self, operand: Operand, dummy: Any) -> Any:
        """The tensor, put on the tape and laid out as the operand is."""
        if not operand.stop_gradient:
            # A leaf could not be written in place.
            dummy.stop_gradient = False
            with eager.grad_mode(True):
                dummy = dummy.clone()
        if operand.strides is not None and self.symbols is None and 0 not in dummy.shape:
            with eager.grad_mode(True):
                dummy = eager.with_strides(dummy, operand.strides)
        return dummy

    def _describe(self, leaf: Any, operands: list[Any]) -> Any:
        if not _is_tensor(leaf):
            return leaf
        if not eager.is_plain(leaf):
            if leaf.is_sparse() or leaf.is_dist():
                raise Unrecordable(f"`{self.op.name}` gives a tensor that is not dense")
            return None  # An optional result that the kernel left out.
        dtype = eager.dtype_of(leaf.dtype)
        if dtype is None:
            raise Unrecordable(f"`{self.op.name}` gives a tensor of {leaf.dtype}")
        same_as = next((i for i, other in enumerate(operands) if other is leaf), None)
        view_of, memory = None, eager.memory_of(leaf)
        if same_as is None and memory:
            shared = (i for i, other in enumerate(operands) if eager.memory_of(other) == memory)
            view_of = next(shared, None)
        strides = None if 0 in leaf.shape or leaf.is_contiguous() else tuple(leaf.strides)
        facts = strides, leaf.stop_gradient, eager.device_of(leaf), same_as, view_of
        return ProbedTensor(dtype, tuple(leaf.shape), *facts)


def _computable(dtype: DType) -> DType:
    """A dtype of the same kind that formulas take. Whether sizes fit does not depend on it."""
    if dtype in COMPUTABLE:
        return dtype
    return DType.INT32 if dtype.is_integer else DType.FLOAT32


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, eager.Tensor)


def _layout(tensor: Any) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, eager.memory_of(tensor)
