"""Brings a value from outside into a trace, and guards what the trace may then assume of it."""

import functools
import types
from typing import Any

import numpy as np

from oarlock.capture.breaks import Unsupported
from oarlock.capture.guards import expr
from oarlock.capture.guards.guard_set import Guards, brief
from oarlock.capture.state import kinds
from oarlock.capture.state.context import Context
from oarlock.capture.state.values import Origin, Storage, SymbolicScalar, SymbolicTensor, Unread
from oarlock.graph import Input, Size, Symbol, TensorType
from oarlock.host import eager, gradients, jit, tensors
from oarlock.host.optimizers import varying_attributes
from oarlock.ops.operands import Operand

FREE_AXES = "_oarlock_free_axes"
"""The attribute that `dynamic_dims` leaves on a tensor."""
_VARIES = object()


def lift(ctx: Context, origin: Origin, value: Any, varies: bool = False) -> Any:
    """Lifts a value into the trace. `varies`: a number is already known to differ between calls."""
    if origin.code not in ctx.lifted:
        ctx.lifted[origin.code] = _lift(ctx, origin, value, varies)
    return ctx.lifted[origin.code]


def read(ctx: Context, value: Any) -> Any:
    return lift(ctx, value.origin, value.value) if type(value) is Unread else value


def pin(ctx: Context, origin: Origin, value: Any) -> Any:
    """Requires this very object at the origin."""
    name = ctx.guards.constant(value)
    if origin.code != name:
        ctx.guards.require(expr.Is(origin.code, name), f"{origin.path} is {brief(value)}")
    if not kinds.is_atom(value):
        ctx.heap.adopt(value)
    return value


def trust(ctx: Context, value: Any) -> Any:
    """A value that nothing replaces, such as the default argument of a library's function."""
    if type(value) is tuple:
        return tuple([trust(ctx, item) for item in value])
    if issubclass(type(value), tensors.Tensor):
        return lift(ctx, Origin(ctx.guards.constant(value), "<constant>"), value)
    if not kinds.is_constant(value) and id(value) not in ctx.heap.made:
        ctx.heap.adopt(value)
    return value


def require_equal(ctx: Context, origin: Origin, value: Any) -> Any:
    guards, code = ctx.guards, origin.code
    name = guards.constant(value)
    test: expr.GuardExpr
    if type(value) in (int, str) or (type(value) is float and value and value == value):
        test = expr.Equals(code, name, type(value))
    else:
        test = expr.Alike(code, name, guards.constant(kinds.same_atom))
    guards.require(test, f"{origin.path} == {brief(value)}")
    return value


def fixed_array(ctx: Context, array: Any) -> Any:
    """A copy of an array. If it is from outside, its elements are guarded from now on."""
    if entry := ctx.heap.outside.get(id(array)):
        guards, origin = ctx.guards, entry.origin
        if _has_changed(ctx, f"elements of {origin.path}", hash(array.tobytes())):
            raise Unsupported("outside-state", f"the elements of the array `{origin.path}` change")
        test = guards.call(_same_array, origin.code, guards.constant(array.copy()))
        guards.require(test, f"the elements of {origin.path} are the same")
    return array.copy()


def _same_array(a: Any, b: Any) -> bool:
    return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()


def require_type(ctx: Context, origin: Origin, cls: type) -> None:
    test = expr.HasType(origin.code, ctx.guards.constant(cls))
    ctx.guards.require(test, f"{origin.path} is a {brief(cls)}")


def grad_at_entry(ctx: Context) -> bool:
    origin = ctx.guards.read(ctx.guards.call(eager.is_grad_enabled), "grad mode")
    return lift(ctx, origin, eager.is_grad_enabled())


def may_record_gradients(ctx: Context) -> bool:
    return grad_at_entry(ctx) or ctx.speculation_log.enables_gradients


def early_symbol(ctx: Context, origin: Origin, hint: int) -> Symbol:
    symbol = Symbol(hint, -np.inf)
    ctx.symbol_origins[symbol] = lambda: origin
    ctx.has_wide_ints = True
    return symbol


def _lift(ctx: Context, origin: Origin, value: Any, varies: bool) -> Any:
    cls = type(value)
    if value is None or (cls is bool and not varies) or kinds.is_pinned(value):
        return pin(ctx, origin, value)
    if cls is bool or kinds.is_scalar(value):
        if not varies and not _has_changed(ctx, origin.path, value):
            return require_equal(ctx, origin, value)
        require_type(ctx, origin, cls)
        if cls is int:
            return SymbolicScalar(int, value, size=early_symbol(ctx, origin, value).size)
        return SymbolicScalar(cls, value, origin=origin)
    if kinds.is_atom(value):
        return require_equal(ctx, origin, value)
    if (known := _already_lifted(ctx, origin, value)) is not None:
        return known
    if issubclass(cls, tensors.Tensor) and tensors.graph_dtype(value) is not None:
        return _lift_tensor(ctx, origin, value)
    if cls is types.FunctionType and _is_made_once(value):
        return pin(ctx, origin, value)
    if cls is tuple and kinds.is_constant(value) and not _has_changed(ctx, origin.path, value):
        return require_equal(ctx, origin, value)
    require_type(ctx, origin, cls)
    if cls in kinds.BOUND_BUILTINS:
        return _lift_bound_builtin(ctx, origin, value)
    if (parts := kinds.parts_of(value)) is not None:
        value = kinds.assemble(cls, _lift_parts(ctx, origin, value, parts))
        if cls is tuple and not parts:  # There is only one empty tuple.
            return value
    elif issubclass(cls, tuple) and kinds.native_base(cls) is tuple:
        value = _lift_tuple_with_attributes(ctx, origin, value)
    elif issubclass(cls, tensors.Tensor):
        test = expr.Is(ctx.guards.call(tensors.graph_dtype, origin.code), ctx.guards.constant(None))
        ctx.guards.require(test, f"{origin.path} is not a dense tensor")
    for name in varying_attributes(value):
        ctx.request.history[f"{origin.path}.{name}"] = _VARIES
    ctx.heap.adopt(value, origin)
    return value


def _is_made_once(function: Any) -> bool:
    name = function.__code__.co_qualname
    return "<" not in name and function.__closure__ is None


def _has_changed(ctx: Context, path: str, value: Any) -> bool:
    """Whether compilations have found different values at the path, this one included."""
    history = ctx.request.history
    before = history.setdefault(path, value)
    if type(before) is tuple and type(value) is tuple and not kinds.same_atom(before, value):
        for index, item in enumerate(before):
            history.setdefault(f"{path}[{index}]", item)
    if before is not _VARIES and type(before) is type(value) and not kinds.same_atom(before, value):
        history[path] = _VARIES
    return history[path] is _VARIES


def _already_lifted(ctx: Context, origin: Origin, value: Any) -> Any:
    if known := ctx.input_tensors.get(id(value)):
        first, lifted = known[1].origin, known[1]
    elif entry := ctx.heap.outside.get(id(value)):
        first, lifted = entry.origin, value
    else:
        return None
    assert first is not None
    ctx.guards.require_same(origin, first)
    return lifted


def _lift_parts(ctx: Context, origin: Origin, value: Any, parts: Any) -> list[Any]:
    guards, count = ctx.guards, len(parts)
    whole = origin
    if type(value) is not tuple:
        whole = guards.read(guards.call(kinds.parts_of, origin.code), origin.path)
    if issubclass(type(value), tuple):
        guards.require(expr.HasLength(whole.code, count), f"len({origin.path}) == {count}")
    names = [f"{origin.path}[{index}]" for index in range(count)]
    if origin.path == "args":
        names[: len(ctx.request.argument_names)] = ctx.request.argument_names
    return [
        lift(ctx, guards.read(guards.item(whole.code, index), names[index]), part)
        for index, part in enumerate(parts)
    ]


def _lift_tuple_with_attributes(ctx: Context, origin: Origin, value: Any) -> Any:
    """A copy with lifted items. It has the same `__dict__`, which is read like any other."""
    code = expr.TupleOf(ctx.guards.call(tuple.__iter__, origin.code))
    items = lift(ctx, ctx.guards.read(code, origin.path), tuple(tuple.__iter__(value)))
    twin = kinds.assemble(type(value), items)
    object.__setattr__(twin, "__dict__", vars(value))
    return twin


def _lift_bound_builtin(ctx: Context, origin: Origin, value: Any) -> Any:
    """Lifts `items.append` as `list.append` bound to `items`, like any other method."""
    guards, receiver, name = ctx.guards, value.__self__, value.__name__
    for base in kinds.mro(type(receiver)):
        method = kinds.class_dict(base).get(name)
        if kinds.is_pinned(method) and callable(method) and method.__get__(receiver) == value:
            owner = guards.attribute(origin, "__self__")
            test = f"{origin.code} == {guards.constant(method)}.__get__({owner.code})"
            guards.require(test, f"{origin.path} is the method {name}")
            value = types.MethodType(method, lift(ctx, owner, receiver))
            break
    ctx.heap.adopt(value, origin)
    return value


def _free_axes(ctx: Context, origin: Origin, tensor: Any, shape: list[int]) -> set[int]:
    key = f"{origin.path}.shape of rank {len(shape)}"
    before = ctx.request.history.setdefault(key, list(shape))
    before[:] = [old if old == new else None for old, new in zip(before, shape, strict=True)]
    free = {axis for axis, size in enumerate(before) if size is None}
    free |= ctx.request.free_axes.get(id(tensor), set()) | vars(tensor).get(FREE_AXES, set())
    free |= {axis % len(shape) for axis in vars(tensor).get(jit.DYNAMIC_DIMS, ()) if shape}
    return {axis for axis in free if axis < len(shape) and shape[axis]}


def _read_size(guards: Guards, tensor: Origin, axis: int) -> Origin:
    shape = guards.attribute(tensor, "shape")
    return guards.read(guards.item(shape.code, axis), f"{tensor.path}.shape[{axis}]")


def _lift_tensor(ctx: Context, origin: Origin, tensor: Any) -> SymbolicTensor:
    """Lifts a tensor as a graph input. The graph guards its dtype, shape, strides and device."""
    require_type(ctx, origin, type(tensor))
    guards, real_shape = ctx.guards, list(tensor.shape)
    shape: list[Size] = list(real_shape)
    free = _free_axes(ctx, origin, tensor, real_shape)
    for axis in sorted(free):
        symbol = Symbol(real_shape[axis], low=ctx.request.least_size)
        shape[axis] = symbol.size
        if not ctx.request.sizes_are_free:
            ctx.symbol_origins[symbol] = functools.partial(_read_size, guards, origin, axis)
    strides = None if tensor.is_contiguous() else tuple(tensor.strides)
    declared = strides and tuple(Symbol(s, low=2).size if free and s > 1 else s for s in strides)
    dtype, device = tensors.graph_dtype(tensor), eager.device_of(tensor)
    assert dtype is not None
    is_taped = may_record_gradients(ctx)
    if is_taped:
        lift(ctx, guards.attribute(origin, "stop_gradient"), tensor.stop_gradient)
    is_taped = is_taped and not tensor.stop_gradient
    needs_defined_grad = is_taped and not gradients.is_plain_parameter(tensor)
    is_parameter = tensors.is_parameter(tensor)
    passed = Input(
        declared, is_taped, device, needs_defined_grad=needs_defined_grad, is_parameter=is_parameter
    )
    value = ctx.graph.add_input(TensorType(dtype, tuple(shape)), passed, origin.path)
    ctx.input_codes.append(origin.code)
    storage = Storage(Operand(value, strides, tensor.stop_gradient, device), origin)
    lifted = SymbolicTensor(type(tensor), storage)
    ctx.input_tensors[id(tensor)] = tensor, lifted
    ctx.real_tensors[lifted] = tensor
    return lifted
