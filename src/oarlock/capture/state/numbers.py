"""Symbolic scalars. An early one is known before the graph runs; a late one is computed by it."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from oarlock.capture.breaks import Unsupported
from oarlock.capture.guards import expr
from oarlock.capture.guards.guard_set import Origin
from oarlock.capture.state import overflow
from oarlock.capture.state.context import Context
from oarlock.capture.state.values import SymbolicScalar
from oarlock.graph import Condition, DType, Polynomial, Size, Symbol, Value, sizes
from oarlock.graph.hint_policy import UNKNOWN_SIZE_HINT
from oarlock.ops import primitives as p

BUILTIN_KINDS: dict[type, type] = {np.bool_: bool, np.int64: int, np.float64: float}
"""The NumPy scalars that a graph can compute, with the Python number that holds the same."""
DTYPES: dict[type, DType] = {bool: DType.BOOL, int: DType.INT64, float: DType.FLOAT64}
DTYPES |= {kind: DTYPES[builtin] for kind, builtin in BUILTIN_KINDS.items()}


def integer(size: Size) -> Any:
    return size if isinstance(size, int) else SymbolicScalar(int, sizes.hint(size), size=size)


def flag(condition: Condition) -> Any:
    known = condition.decided()
    return (
        SymbolicScalar(bool, condition.evaluate(), condition=condition) if known is None else known
    )


def late_size(value: Value, hint: int | None = None, low: float = -math.inf) -> Size:
    symbol = Symbol(UNKNOWN_SIZE_HINT if hint is None else hint, low)
    p.bind_size(p.cast(value, DType.INT64), symbol)
    return symbol.size


def late(value: Value, hint: Any = None) -> SymbolicScalar:
    """The Python number for a 0-d value of the graph."""
    if value.dtype == DType.BOOL:
        return SymbolicScalar(bool, bool(hint), value=value)
    if value.dtype.is_float:
        return SymbolicScalar(
            float, 1.0 if hint is None else hint, value=p.cast(value, DType.FLOAT64)
        )
    return integer(late_size(value, hint))


def from_data(ctx: Context, value: Value, hint: Any = None) -> SymbolicScalar:
    """`late`, for a value that may be any of its dtype."""
    number = late(value, hint)
    if value.dtype is DType.INT64:
        # A check after each step of each counter would bloat a saved model.
        ctx.inputs.bounds.has_wide_ints |= not ctx.request.sizes_are_free
    elif number.size is not None:
        ctx.inputs.bounds.note_bound(number.size, 256**value.dtype.itemsize)
    return number


def kind_of(value: Any) -> type | None:
    """One of `DTYPES`, for a value that a graph can hold as a number.

    Of NumPy's scalars, that is only one which the trace has computed.
    """
    cls = value.kind if type(value) is SymbolicScalar else type(value)
    if cls is int and type(value) is int and not -(2**63) <= value < 2**63:
        return None
    if cls in BUILTIN_KINDS and (type(value) is not SymbolicScalar or value.origin):
        return None
    return cls if cls in DTYPES else None


def as_kind(number: Any, kind: type) -> Any:
    """A number that has no origin as a NumPy scalar of the same dtype, or the reverse."""
    if type(number) is not SymbolicScalar:
        return kind(number)
    return dataclasses.replace(number, kind=kind, hint=kind(number.hint), shape=None)


def symbols_of(number: SymbolicScalar) -> set[Symbol]:
    return sizes.symbols_in([number.size, number.condition])


def is_early(ctx: Context, number: SymbolicScalar) -> bool:
    is_computed = number.value is not None or number.recipe is not None
    return not is_computed and all(s in ctx.inputs.symbol_origins for s in symbols_of(number))


def is_late(ctx: Context, value: Any) -> bool:
    return type(value) is SymbolicScalar and not is_early(ctx, value)


def _late_error(ctx: Context, number: SymbolicScalar) -> Unsupported:
    is_size = bool(symbols_of(number) & set(ctx.graph.body.binds))
    source = "a size that was declared free" if is_size else "the contents of a tensor"
    return Unsupported("varying-value", f"Python needs a value here that depends on {source}")


def origin_of(ctx: Context, number: SymbolicScalar) -> Origin:
    if not is_early(ctx, number):
        raise _late_error(ctx, number)
    if number.origin:
        return number.origin
    if number.kind in BUILTIN_KINDS:
        code, path = origin_of(ctx, item_of(ctx, number))
        return ctx.guards.read(ctx.guards.call(number.kind, code), path)
    size = number.condition.size if number.condition else number.size
    assert size is not None
    if not number.condition and isinstance(size, Polynomial) and size.symbol:
        return ctx.inputs.symbol_origins[size.symbol]()
    test = f" {number.condition.relation} 0" if number.condition else ""
    code = sizes.format_size(size, lambda symbol: ctx.inputs.symbol_origins[symbol]().code)
    path = sizes.format_size(size, lambda symbol: ctx.inputs.symbol_origins[symbol]().path)
    return ctx.guards.read(code + test, path + test)


def _holds_for_inputs(ctx: Context, condition: Condition) -> bool:
    """Leaves a test of input sizes to the graph, which makes it natively, if it can."""
    symbols = sizes.symbols_in(condition)
    is_native = all(s.low > 0 and s in ctx.inputs.symbol_origins for s in symbols)
    if is_native and condition not in ctx.graph.conditions:
        ctx.graph.conditions.append(condition)
    return is_native


def specialize(ctx: Context, number: Any) -> Any:
    """Specializes a number to its value in this call, and guards that."""
    if type(number) is not SymbolicScalar:
        return number
    if number.kind is bool:
        return decide(ctx, number)
    if kind_of(number) in BUILTIN_KINDS:
        return number.kind(specialize(ctx, item_of(ctx, number)))
    if number.size is not None and _holds_for_inputs(ctx, sizes.equal(number.size, number.hint)):
        return number.hint
    return ctx.inputs.require_equal(origin_of(ctx, number), number.hint)


def decide(ctx: Context, test: SymbolicScalar) -> bool:
    """The value of a flag on this path."""
    subject = test.condition or test.value
    if subject in ctx.facts:
        return ctx.facts[subject]
    if test.condition and (opposite := test.condition.negated()) in ctx.facts:
        return not ctx.facts[opposite]
    if not is_early(ctx, test) or (test.prefers_branch and not ctx.refusal()):
        raise ctx.fork(lambda: as_value(ctx, test), subject, True, False)
    condition = test.condition and (test.condition if test.hint else test.condition.negated())
    if not (condition and _holds_for_inputs(ctx, condition)):
        origin = origin_of(ctx, test)
        outcome = expr.Is(origin.code, ctx.guards.constant(test.hint))
        ctx.guards.require(outcome, f"`{origin.path}` is {test.hint}")
    return test.hint


def bind_symbols(ctx: Context, symbols: Iterable[Symbol]) -> None:
    """Makes inputs of the early ints that the graph is about to mention."""
    for symbol in sorted(symbols, key=lambda symbol: symbol.serial):
        if symbol in ctx.inputs.symbol_origins and symbol not in ctx.graph.body.binds:
            if not -(2**63) <= symbol.hint < 2**63:
                raise Unsupported("varying-value", "an int here does not fit in 64 bits")
            ctx.inputs.pass_number(ctx.inputs.symbol_origins[symbol](), DType.INT64, symbol)


def size_of(ctx: Context, number: Any) -> Size:
    """An int or a bool as a size."""
    if type(number) is not SymbolicScalar:
        ctx.inputs.bounds.has_wide_ints |= abs(int(number)) > overflow.LIMIT
        return int(number)
    if number.size is not None:
        return number.size
    if is_early(ctx, number):
        origin = origin_of(ctx, number)
        converted = ctx.guards.read(ctx.guards.call(int, origin.code), origin.path)
        return ctx.inputs.early_symbol(converted, int(number.hint)).size
    key = "size", number.condition or number.value  # A fork repeats calls, which must agree.
    if key not in ctx.facts:
        value = as_value(ctx, number)
        is_flag = value.dtype is DType.BOOL
        ctx.facts[key] = late_size(value, int(number.hint), 0 if is_flag else -math.inf)
        if is_flag:
            ctx.inputs.bounds.note_bound(ctx.facts[key], 1)
    return ctx.facts[key]


def graph_size(ctx: Context, number: Any) -> Size:
    size = size_of(ctx, number)
    bind_symbols(ctx, sizes.symbols_in(size))
    return size


def as_value(ctx: Context, number: Any, kind: type | None = None) -> Value:
    """A bool, an int or a float as a 0-d value of the graph."""
    if type(number) is not SymbolicScalar:
        return p.constant(number, DTYPES[kind or type(number)])
    bind_symbols(ctx, symbols_of(number))
    if number.value is not None:
        value = number.value
    elif number.size is not None:
        value = p.size_value(number.size)
    elif number.condition is not None:
        size, relation = p.size_value(number.condition.size), number.condition.relation
        value = size >= 0 if relation == ">=" else p.equal(size, 0)
        value = ~value if relation == "!=" else value
    else:
        assert number.origin is not None
        value = ctx.inputs.pass_number(number.origin, DTYPES[number.kind])
    return p.cast(value, DTYPES[kind or number.kind])


def item_of(ctx: Context, number: SymbolicScalar) -> SymbolicScalar:
    """`as_builtin`, also of a bool that the trace has computed, which no kernel would take."""
    return as_kind(number, bool) if kind_of(number) is np.bool_ else as_builtin(ctx, number)


def as_builtin(ctx: Context, number: SymbolicScalar) -> SymbolicScalar:
    """A NumPy scalar as the Python number that a kernel would take it for."""
    if issubclass(number.kind, np.integer):
        return integer(size_of(ctx, number))
    if kind_of(number) is np.float64:
        return as_kind(number, float)
    if not issubclass(number.kind, np.floating):
        return number
    origin = origin_of(ctx, number)
    converted = ctx.guards.read(ctx.guards.call(float, origin.code), origin.path)
    return SymbolicScalar(float, float(number.hint), origin=converted)
