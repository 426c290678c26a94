"""The few functions of NumPy's that are not simply folded."""

import math
from typing import Any

import numpy as np

from oarlock.capture.polyfills import builtins, protocols
from oarlock.capture.rules.arrays import refuse_write
from oarlock.capture.rules.containers import members
from oarlock.capture.rules.folding import fold, fold_constants
from oarlock.capture.rules.table import FOLLOW, add_rule_with, rule
from oarlock.capture.state import arithmetic, kinds, numbers
from oarlock.capture.state.context import Context, TailCall, tail
from oarlock.capture.state.values import SymbolicScalar, SymbolicTensor


@rule(np.isscalar)
def _is_scalar(ctx: Context, element: Any) -> Any:
    if type(element) is SymbolicScalar:
        return np.isscalar(element.hint)
    return False if type(element) in (SymbolicTensor, list, tuple, np.ndarray) else FOLLOW


@rule(type(np.s_).__getitem__)
def _subscript_itself(ctx: Context, maker: Any, item: Any) -> Any:
    entry = ctx.heap.outside.get(id(maker))
    if entry is None or (maker is not np.s_ and maker is not np.index_exp):
        return FOLLOW
    return item if ctx.inputs.pin(entry.origin, maker) is np.s_ or type(item) is tuple else (item,)


def _write_unchecked(ctx: Context, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Refuses the writes that a read-only array does not stop."""
    raise refuse_write(ctx, name)


add_rule_with(np.ufunc.at, _write_unchecked, "at")
add_rule_with(np.ndarray.resize, _write_unchecked, "resize")


def _product(ctx: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    factors = members(ctx, args[0]) if len(args) == 1 else None
    are_sizes = factors and all(kinds.type_of(factor) is int for factor in factors)
    if are_sizes and not kwargs and SymbolicScalar in map(type, factors or ()):
        if function is math.prod:
            return tail(builtins.prod, factors)
        if abs(math.prod(getattr(x, "hint", x) for x in factors or ())) < 2**63:
            return tail(protocols.then, np.int64, builtins.prod, factors)
    if function is np.prod:
        return fold(ctx, function, args, kwargs)
    result = fold_constants(ctx, function, *args, **kwargs)
    return TailCall(builtins.prod, args, kwargs) if result is NotImplemented else result


def _numpy_test(ctx: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    number = args[0] if len(args) == 1 and type(args[0]) is SymbolicScalar else None
    if number and number.kind in (int, np.int64):
        return function(0)
    if number and number.value is not None:
        return numbers.as_kind(arithmetic.compute(ctx, function.__name__, number), np.bool_)
    return fold(ctx, function, args, kwargs)


def _make_scalar(ctx: Context, kind: type, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1 or type(number := args[0]) is not SymbolicScalar or number.origin:
        return FOLLOW
    is_alike = number.kind in (kind, numbers.BUILTIN_KINDS[kind])
    fits = number.kind is not int or abs(number.hint) < 2**63
    return numbers.as_kind(number, kind) if is_alike and fits else FOLLOW


@rule(np.generic.item)
def _item(ctx: Context, scalar: Any, /, *args: Any) -> Any:
    is_computed = numbers.kind_of(scalar) in numbers.BUILTIN_KINDS
    return numbers.item_of(ctx, scalar) if is_computed and not args else FOLLOW


for _kind in numbers.BUILTIN_KINDS:
    add_rule_with(_kind, _make_scalar, _kind)
for _function in (np.prod, math.prod):
    add_rule_with(_function, _product, _function)
for _test in (np.isfinite, np.isnan, np.isinf):
    add_rule_with(_test, _numpy_test, _test)
