"""Brings a value from outside into a trace, and guards what the trace may then assume of it."""

import collections
import functools
import types
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from oarlock.capture.breaks import Unsupported
from oarlock.capture.guards import expr
from oarlock.capture.guards.guard_set import Guards, Origin, brief
from oarlock.capture.state import kinds
from oarlock.capture.state.heap import Heap
from oarlock.capture.state.overflow import IntBounds
from oarlock.capture.state.speculation import SpeculationLog
from oarlock.capture.state.values import Storage, SymbolicScalar, SymbolicTensor, Unread
from oarlock.graph import DType, Graph, Input, Size, Symbol, TensorType, Value
from oarlock.graph.builder import HintOracle
from oarlock.host import eager, gradients, jit, tensors
from oarlock.host.optimizers import varying_attributes
from oarlock.ops.operands import Operand

FREE_AXES = "_oarlock_free_axes"
"""The attribute that `dynamic_dims` leaves on a tensor."""
_VARIES = object()


@dataclass(frozen=True)
class Request:
    """The options of a trace, which its caller gives besides the frames."""

    history: dict[str, Any]  # What was found at each origin before. Tracing adds to it.
    free_axes: Mapping[int, frozenset[int]] = field(default_factory=dict)  # By `id` of a tensor.
    argument_names: tuple[str, ...] = ()
    name: str = "main"
    checks_indices: bool = False  # Kernels that a bad index would kill the process in are breaks.
    sizes_are_free: bool = False  # No guard may fix a symbolic size: the graph has to serve all.
    least_size: int = 1  # Of a free axis. A compiled call with an empty one gets another graph.
    enters_loops: bool = False  # The graph may fail where an empty input would skip a loop.
    fills_caches: bool = False  # The same for an `if`, such as one that builds a table.
    hint_oracle: Callable[..., HintOracle] | None = None  # Made of a graph and its real inputs.
    thawed: set[int] | None = None  # If given, weights are frozen unless their `id` is in it.


class Inputs:
    """What a trace has read from outside. Lifting a value guards what the trace assumes of it."""

    def __init__(self, request: Request, log: SpeculationLog, heap: Heap, graph: Graph) -> None:
        self.request, self.speculation_log = request, log
        self.heap, self.guards, self.graph = heap, heap.guards, graph
        self.history = request.history
        self.lifted: dict[str, Any] = {}  # By the code of an origin.
        self.codes: list[str] = []  # An expression for each input of the graph.
        self.tensors: dict[int, tuple[Any, SymbolicTensor]] = {}  # By `id` of the real one.
        self.real_tensors: dict[SymbolicTensor, Any] = {}  # The same, the other way round.
        self.numbers: dict[Hashable, Value] = {}
        self.symbol_origins: dict[Symbol, Callable[[], Origin]] = {}
        self.bounds = IntBounds(self.guards, graph, self.symbol_origins)
        self.lookups: dict[tuple[int, str], Any] = {}  # Attributes of classes, by `id` and name.
        self._calls: collections.Counter[str] = collections.Counter()
        self.is_outdated = False  # It has read what has since been changed for real.

    def lift(self, origin: Origin, value: Any, varies: bool = False) -> Any:
        """Lifts a value into the trace. `varies`: a number is known to differ between calls."""
        if origin.code not in self.lifted:
            self.lifted[origin.code] = self._lift(origin, value, varies)
        return self.lifted[origin.code]

    def read(self, value: Any) -> Any:
        return self.lift(value.origin, value.value) if type(value) is Unread else value

    def pin(self, origin: Origin, value: Any) -> Any:
        """Requires this very object at the origin."""
        name = self.guards.constant(value)
        if origin.code != name:
            self.guards.require(expr.Is(origin.code, name), f"{origin.path} is {brief(value)}")
        if not kinds.is_atom(value):
            self.heap.adopt(value)
        return value

    def trust(self, value: Any) -> Any:
        """A value that nothing replaces, such as the default argument of a library's function."""
        if type(value) is tuple:
            return tuple([self.trust(item) for item in value])
        if issubclass(type(value), tensors.Tensor):
            return self.lift(Origin(self.guards.constant(value), "<constant>"), value)
        if not kinds.is_constant(value) and id(value) not in self.heap.made:
            self.heap.adopt(value)
        return value

    def require_equal(self, origin: Origin, value: Any) -> Any:
        guards, code = self.guards, origin.code
        name = guards.constant(value)
        test: expr.GuardExpr
        if type(value) in (int, str) or (type(value) is float and value and value == value):
            test = expr.Equals(code, name, type(value))
        else:
            test = expr.Alike(code, name, guards.constant(kinds.same_atom))
        guards.require(test, f"{origin.path} == {brief(value)}")
        return value

    def fixed_array(self, array: Any) -> Any:
        """A copy of an array. If it is from outside, its elements are guarded from now on."""
        if entry := self.heap.outside.get(id(array)):
            guards, origin = self.guards, entry.origin
            if self._has_changed(f"elements of {origin.path}", hash(array.tobytes())):
                reason = f"the elements of the array `{origin.path}` change"
                raise Unsupported("outside-state", reason)
            test = guards.call(_same_array, origin.code, guards.constant(array.copy()))
            guards.require(test, f"the elements of {origin.path} are the same")
        return array.copy()

    def _require_type(self, origin: Origin, cls: type) -> None:
        test = expr.HasType(origin.code, self.guards.constant(cls))
        self.guards.require(test, f"{origin.path} is a {brief(cls)}")

    def grad_at_entry(self) -> bool:
        origin = self.guards.read(self.guards.call(eager.is_grad_enabled), "grad mode")
        return self.lift(origin, eager.is_grad_enabled())

    def may_record_gradients(self) -> bool:
        return self.grad_at_entry() or self.speculation_log.has("enables-gradients")

    def early_symbol(self, origin: Origin, hint: int) -> Symbol:
        symbol = Symbol(hint, -np.inf)
        self.symbol_origins[symbol] = lambda: origin
        self.bounds.has_wide_ints = True
        return symbol

    def _lift(self, origin: Origin, value: Any, varies: bool) -> Any:
        cls = type(value)
        if value is None or (cls is bool and not varies) or kinds.is_pinned(value):
            return self.pin(origin, value)
        if cls is bool or kinds.is_scalar(value):
            if not varies and not self._has_changed(origin.path, value):
                return self.require_equal(origin, value)
            self._require_type(origin, cls)
            if cls is int:
                return SymbolicScalar(int, value, size=self.early_symbol(origin, value).size)
            return SymbolicScalar(cls, value, origin=origin)
        if kinds.is_atom(value):
            return self.require_equal(origin, value)
        if (known := self._already_lifted(origin, value)) is not None:
            return known
        if issubclass(cls, tensors.Tensor) and tensors.graph_dtype(value) is not None:
            return self._lift_tensor(origin, value)
        if cls is types.FunctionType and _is_made_once(value):
            return self.pin(origin, value)
        if cls is tuple and kinds.is_constant(value) and not self._has_changed(origin.path, value):
            return self.require_equal(origin, value)
        self._require_type(origin, cls)
        if cls in kinds.BOUND_BUILTINS:
            return self._lift_bound_builtin(origin, value)
        if (parts := kinds.parts_of(value)) is not None:
            value = kinds.assemble(cls, self._lift_parts(origin, value, parts))
            if cls is tuple and not parts:  # There is only one empty tuple.
                return value
        elif issubclass(cls, tuple) and kinds.native_base(cls) is tuple:
            value = self._lift_tuple_with_attributes(origin, value)
        elif issubclass(cls, tensors.Tensor):
            dtype = self.guards.call(tensors.graph_dtype, origin.code)
            test = expr.Is(dtype, self.guards.constant(None))
            self.guards.require(test, f"{origin.path} is not a dense tensor")
        for name in varying_attributes(value):
            self.history[f"{origin.path}.{name}"] = _VARIES
        self.heap.adopt(value, origin)
        return value

    def _has_changed(self, path: str, value: Any) -> bool:
        """Whether compilations have found different values at the path, this one included."""
        history = self.history
        before = history.setdefault(path, value)
        is_comparable = before is not _VARIES and type(before) is type(value)
        if is_comparable and not kinds.same_atom(before, value):
            for index, item in enumerate(before if type(before) is tuple else ()):
                history.setdefault(f"{path}[{index}]", item)
            history[path] = _VARIES
        return history[path] is _VARIES

    def _already_lifted(self, origin: Origin, value: Any) -> Any:
        if known := self.tensors.get(id(value)):
            first, lifted = known[1].origin, known[1]
        elif entry := self.heap.outside.get(id(value)):
            first, lifted = entry.origin, value
        else:
            return None
        assert first is not None
        self.guards.require_same(origin, first)
        return lifted

    def _lift_parts(self, origin: Origin, value: Any, parts: Any) -> list[Any]:
        guards, count = self.guards, len(parts)
        whole = origin
        if type(value) is not tuple:
            whole = guards.read(guards.call(kinds.parts_of, origin.code), origin.path)
        if issubclass(type(value), tuple):
            guards.require(expr.HasLength(whole.code, count), f"len({origin.path}) == {count}")
        names = [f"{origin.path}[{index}]" for index in range(count)]
        if origin.path == "args":
            names[: len(self.request.argument_names)] = self.request.argument_names
        return [
            self.lift(guards.read(guards.item(whole.code, index), names[index]), part)
            for index, part in enumerate(parts)
        ]

    def _lift_tuple_with_attributes(self, origin: Origin, value: Any) -> Any:
        """A copy with lifted items. It has the same `__dict__`, which is read like any other."""
        code = expr.TupleOf(self.guards.call(tuple.__iter__, origin.code))
        items = self.lift(self.guards.read(code, origin.path), tuple(tuple.__iter__(value)))
        twin = kinds.assemble(type(value), items)
        object.__setattr__(twin, "__dict__", vars(value))
        return twin

    def _lift_bound_builtin(self, origin: Origin, value: Any) -> Any:
        """Lifts `items.append` as `list.append` bound to `items`, like any other method."""
        guards, receiver, name = self.guards, value.__self__, value.__name__
        for base in kinds.mro(type(receiver)):
            method = kinds.class_dict(base).get(name)
            if kinds.is_pinned(method) and callable(method) and method.__get__(receiver) == value:
                owner = guards.attribute(origin, "__self__")
                test = f"{origin.code} == {guards.constant(method)}.__get__({owner.code})"
                guards.require(test, f"{origin.path} is the method {name}")
                value = types.MethodType(method, self.lift(owner, receiver))
                break
        self.heap.adopt(value, origin)
        return value

    def _free_axes(self, origin: Origin, tensor: Any, shape: list[int]) -> set[int]:
        key = f"{origin.path}.shape of rank {len(shape)}"
        before = self.history.setdefault(key, list(shape))
        before[:] = [old if old == new else None for old, new in zip(before, shape, strict=True)]
        free = {axis for axis, size in enumerate(before) if size is None}
        free |= self.request.free_axes.get(id(tensor), set()) | vars(tensor).get(FREE_AXES, set())
        free |= {axis % len(shape) for axis in vars(tensor).get(jit.DYNAMIC_DIMS, ()) if shape}
        return {axis for axis in free if axis < len(shape) and shape[axis]}

    def _lift_tensor(self, origin: Origin, tensor: Any) -> SymbolicTensor:
        """Lifts a tensor as an input. The graph guards its dtype, shape, strides and device."""
        self._require_type(origin, type(tensor))
        guards, real_shape = self.guards, list(tensor.shape)
        shape: list[Size] = list(real_shape)
        free = self._free_axes(origin, tensor, real_shape)
        for axis in sorted(free):
            symbol = Symbol(real_shape[axis], low=self.request.least_size)
            shape[axis] = symbol.size
            if not self.request.sizes_are_free:
                self.symbol_origins[symbol] = functools.partial(_read_size, guards, origin, axis)
        strides = None if tensor.is_contiguous() else tuple(tensor.strides)
        declared = strides and tuple(
            Symbol(s, low=2).size if free and s > 1 else s for s in strides
        )
        dtype, device = tensors.graph_dtype(tensor), eager.device_of(tensor)
        assert dtype is not None
        is_taped = self.may_record_gradients()
        if is_taped:
            self.lift(guards.attribute(origin, "stop_gradient"), tensor.stop_gradient)
        is_taped = is_taped and not tensor.stop_gradient
        needs_defined_grad = is_taped and not gradients.is_plain_parameter(tensor)
        is_parameter = tensors.is_parameter(tensor)
        passed = Input(
            declared,
            is_taped,
            device,
            needs_defined_grad=needs_defined_grad,
            is_parameter=is_parameter,
        )
        value = self.add(origin, TensorType(dtype, tuple(shape)), passed)
        storage = Storage(Operand(value, strides, tensor.stop_gradient, device), origin)
        lifted = SymbolicTensor(type(tensor), storage)
        self.tensors[id(tensor)] = tensor, lifted
        self.real_tensors[lifted] = tensor
        return lifted

    def add(self, origin: Origin, input_type: TensorType, passed: Input) -> Value:
        """Adds an input to the graph, which each call gets from the origin."""
        self.codes.append(origin.code)
        return self.graph.add_input(input_type, passed, origin.path)

    def pass_number(self, origin: Origin, dtype: DType, symbol: Symbol | None = None) -> Value:
        key = symbol or origin.code
        if key not in self.numbers:
            passed = Input(is_number=True, symbol=symbol)
            self.numbers[key] = self.add(origin, TensorType(dtype, ()), passed)
        return self.numbers[key]

    def guard_identities(self) -> None:
        """Guards that objects which were written, or told apart, stay distinct in later calls."""
        groups: dict[type, list[Origin]] = collections.defaultdict(list)
        identified = set()
        inputs = [(tensor, tensor.origin) for _, tensor in self.tensors.values()]
        for value, origin in [*inputs, *((e.value, e.origin) for e in self.heap.outside.values())]:
            groups[type(value)] += [origin] if origin else []
            if id(value) in self.heap.identified:
                identified.add(type(value))
        for cls in identified:
            codes = tuple(origin.code for origin in groups[cls])
            if len(codes) > 1:
                words = f"no two of the {len(codes)} {cls.__name__} objects are one"
                self.guards.require(expr.Distinct(codes), words)

    def call_path(self, name: str) -> str:
        """A path for the result of a call that guards repeat, alike in every compilation."""
        self._calls[name] += 1
        return f"{name}(...) #{self._calls[name]}"

    def real_values(self) -> dict[Value, Any]:
        inputs = {tensor.first_value: real for real, tensor in self.tensors.values()}
        for key, value in self.numbers.items():
            number = self.lifted.get(key) if isinstance(key, str) else key
            if isinstance(number, Symbol | SymbolicScalar):
                inputs[value] = np.array(number.hint, value.dtype.value)
        return inputs

    def ask(self, query: Any, tensor: SymbolicTensor, words: str) -> Any:
        """Asks about an input as it is before the call. The answer is guarded."""
        assert tensor.origin is not None
        code, path = tensor.origin
        origin = self.guards.read(self.guards.call(query, code), words.format(path))
        return self.lift(origin, query(self.real_tensors[tensor]))


def _same_array(a: Any, b: Any) -> bool:
    return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()


def _is_made_once(function: Any) -> bool:
    name = function.__code__.co_qualname
    return "<" not in name and function.__closure__ is None


def _read_size(guards: Guards, tensor: Origin, axis: int) -> Origin:
    shape = guards.attribute(tensor, "shape")
    return guards.read(guards.item(shape.code, axis), f"{tensor.path}.shape[{axis}]")
