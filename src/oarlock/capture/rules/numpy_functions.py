"""The few functions of NumPy's that are not simply folded."""

import math
from typing import Any

import numpy as np

from oarlock.capture.polyfills import builtins
from oarlock.capture.rules.arrays import refuse_write
from oarlock.capture.rules.containers import members
from oarlock.capture.rules.folding import fold, fold_constants
from oarlock.capture.rules.table import FOLLOW, add_rule_with, rule
from oarlock.capture.state import kinds
from oarlock.capture.state.context import Context, Tail, tail
from oarlock.capture.state.lifting import pin
from oarlock.capture.state.values import SymbolicTensor, Varying


@rule(np.isscalar)
def _is_scalar(ctx: Context, element: Any) -> Any:
    if type(element) is Varying:
        return np.isscalar(element.hint)
    return False if type(element) in (SymbolicTensor, list, tuple, np.ndarray) else FOLLOW


@rule(type(np.s_).__getitem__)
def _subscript_itself(ctx: Context, maker: Any, item: Any) -> Any:
    entry = ctx.heap.outside.get(id(maker))
    if entry is None or (maker is not np.s_ and maker is not np.index_exp):
        return FOLLOW
    return item if pin(ctx, entry.origin, maker) is np.s_ or type(item) is tuple else (item,)


def _write_unchecked(ctx: Context, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """For the writers that a read-only array does not stop."""
    raise refuse_write(ctx, name)


add_rule_with(np.ufunc.at, _write_unchecked, "at")
add_rule_with(np.ndarray.resize, _write_unchecked, "resize")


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
    number = args[0] if len(args) == 1 and type(args[0]) is Varying else None
    if number and number.kind is int:
        return function(0)
    if number and number.value is not None and not ctx.lessons.inverts_flags:
        return tail(getattr(math, function.__name__), *args)
    return fold(ctx, function, args, kwargs)


for _function in (np.prod, math.prod):
    add_rule_with(_function, _product, _function)
for _test in (np.isfinite, np.isnan, np.isinf):
    add_rule_with(_test, _numpy_test, _test)
