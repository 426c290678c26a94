"""Paddle's global state, and the helpers of Paddle's that would fix a symbolic size."""

import contextlib
import math
import warnings
from typing import Any

import numpy as np
import paddle

from oarlock.capture.polyfills import builtins
from oarlock.capture.polyfills import tensors as polyfills
from oarlock.capture.rules.containers import members
from oarlock.capture.rules.folding import fold, fold_constants
from oarlock.capture.rules.metadata import stops_gradient
from oarlock.capture.rules.table import FOLLOW, add_rule, add_rule_with, is_called_by, replace, rule
from oarlock.capture.state import kinds, numbers, tensors
from oarlock.capture.state.context import UNCHANGED, Context, Restart, Tail, tail
from oarlock.capture.state.lifting import grad_at_entry, lift, may_record_gradients, pin
from oarlock.capture.state.values import SymbolicTensor, Varying
from oarlock.graph import DType
from oarlock.host import tensors as host

add_rule(host.is_grad_enabled, tensors.is_grad_enabled)


@rule(host.set_grad_enabled)
def _set_grad_enabled(ctx: Context, enabled: Any, /) -> Any:
    enabled = numbers.specialize(ctx, enabled)
    if type(enabled) is not bool:
        return FOLLOW
    # Words, since two paths that differ here must stay apart rather than merge into a flag.
    if enabled and not may_record_gradients(ctx):
        ctx.lessons.enables_gradients = True
        raise Restart
    is_changed = enabled is not grad_at_entry(ctx)
    ctx.heap.touch(ctx.modes)["grad"] = ("on" if enabled else "off") if is_changed else UNCHANGED
    return None


if host.SETTINGS_TYPES:  # `auto_cast` reads these lists only to put them back.
    add_rule(host.AMP_LISTS[0], lambda ctx, tracer: (set(), set()))
    add_rule(host.AMP_LISTS[1], lambda ctx, tracer, allowed, blocked: None)


@rule(paddle.get_flags)
def _get_flags(ctx: Context, flags: Any) -> Any:
    names = [flags] if type(flags) is str else members(ctx, flags)
    if names is None or not all(type(name) is str and host.flags.is_public(name) for name in names):
        return FOLLOW
    return {name: _read_flag(ctx, host.flags, name) for name in names}


@rule(type(host.flags).__getitem__.__func__)
def _read_flag(ctx: Context, flags: Any, name: Any, /) -> Any:
    if flags is not host.flags or type(name) is not str or name not in flags:
        return FOLLOW
    origin = ctx.guards.read(ctx.guards.item(ctx.guards.constant(flags), name), name)
    return lift(ctx, origin, flags[name])


@rule(paddle.utils.unique_name.generate)
def _unique_name(ctx: Context, key: Any) -> Any:
    """Many ops make a helper for static mode before they look at the mode. Its name is unread."""
    return key if is_called_by(ctx, "LayerHelper.__init__") else FOLLOW


# It sets a variable of the environment that only static mode reads.
replace(host.without_stride_check, contextlib.nullcontext)


@rule(np.isscalar)
def _is_scalar(ctx: Context, element: Any) -> Any:
    if type(element) is Varying:
        return np.isscalar(element.hint)
    return False if type(element) in (SymbolicTensor, list, tuple, np.ndarray) else FOLLOW


def _call(ctx: Context, function: Any, query: bool, /, *args: Any, **kwargs: Any) -> Any:
    return fold(ctx, function, args, kwargs, query)


for _function in host.PURE_FUNCTIONS:
    add_rule_with(_function, _call, _function, False)
for _function in host.QUERIES:
    add_rule_with(_function, _call, _function, True)


@rule(paddle.broadcast_shape)
def _broadcast_shape(ctx: Context, x_shape: Any, y_shape: Any) -> Any:
    result = fold_constants(ctx, paddle.broadcast_shape, x_shape, y_shape)
    return tail(polyfills.broadcast_shape, x_shape, y_shape) if result is NotImplemented else result


add_rule(polyfills.is_surely, lambda ctx, flag: flag is True)


@rule(paddle.where)
def _where(ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
    is_usual = len(args) == 3 and not kwargs and type(args[0]) is SymbolicTensor
    if (
        not is_usual
        or args[0].operand.value.dtype is not DType.BOOL
        or any(x is None for x in args)
    ):
        return FOLLOW
    return tail(polyfills.where, *args)


@rule(host.Tensor.set_value)
def _set_value(ctx: Context, tensor: Any, value: Any) -> Any:
    given = [x for x in (tensor, value) if type(x) is not np.ndarray]
    is_plain = all(type(x) is SymbolicTensor and x.operand.strides is None for x in given)
    return tail(polyfills.set_value, tensor, value) if is_plain else FOLLOW


@rule(type(np.s_).__getitem__)
def _subscript_itself(ctx: Context, maker: Any, item: Any) -> Any:
    entry = ctx.heap.outside.get(id(maker))
    if entry is None or (maker is not np.s_ and maker is not np.index_exp):
        return FOLLOW
    return item if pin(ctx, entry.origin, maker) is np.s_ or type(item) is tuple else (item,)


def _product(ctx: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    factors = members(ctx, args[0]) if len(args) == 1 else None
    are_sizes = factors and all(kinds.type_of(factor) is int for factor in factors)
    if are_sizes and not kwargs and Varying in map(type, factors or ()):
        return tail(builtins.prod, factors)
    if function is np.prod:
        return fold(ctx, function, args, kwargs)
    result = fold_constants(ctx, function, *args, **kwargs)
    return Tail(builtins.prod, args, kwargs) if result is NotImplemented else result


def _numpy_test(ctx: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and type(args[0]) is Varying and args[0].kind is int:
        return function(0)
    if len(args) == 1 and type(args[0]) is Varying and args[0].value is not None:
        return tail(getattr(math, function.__name__), *args)
    return fold(ctx, function, args, kwargs)


for _function in (np.prod, math.prod):
    add_rule_with(_function, _product, _function)
for _function in (np.isfinite, np.isnan, np.isinf):
    add_rule_with(_function, _numpy_test, _function)


def _within_to(ctx: Context, instead: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.to` hides warnings that the ops it is traced to do not give."""
    return tail(instead) if is_called_by(ctx, "_to") else FOLLOW


add_rule_with(warnings.catch_warnings, _within_to, contextlib.nullcontext)
add_rule_with(warnings.filterwarnings, _within_to, tuple)


@rule(paddle.nn.LayerList.__getitem__, paddle.nn.Sequential.__getitem__)
def _layer_at(ctx: Context, layers: Any, index: Any) -> Any:
    """They make a key of the index, which an int from a tensor cannot be."""
    is_late = type(index) is Varying and not numbers.is_early(ctx, index)
    return tail(polyfills.item_of_listed, layers, index) if is_late else FOLLOW


@rule(host.Tensor.__deepcopy__)
def _copy_deeply(ctx: Context, tensor: Any, memo: Any) -> Any:
    if type(tensor) is not SymbolicTensor or not stops_gradient(ctx, tensor):
        return FOLLOW
    return tensors.call_kernel(ctx, "Tensor.clone", tensor)
