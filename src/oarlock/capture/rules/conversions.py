"""Conversions to numbers and to text."""

import math
import operator
import types
from typing import Any

from oarlock.capture.breaks import Unsupported, will_raise
from oarlock.capture.polyfills import opcodes, protocols
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.rules.attributes import special
from oarlock.capture.rules.containers import drained, members
from oarlock.capture.rules.folding import NotPlain, fold
from oarlock.capture.rules.table import FOLLOW, add_rule, add_rule_with, method, replace, rule
from oarlock.capture.state import arithmetic, kinds, numbers
from oarlock.capture.state.context import Context, tail
from oarlock.capture.state.kinds import is_data, type_of
from oarlock.capture.state.objects import lookup
from oarlock.capture.state.values import SymbolicScalar, SymbolicTensor
from oarlock.ops import primitives as p


def _convert(ctx: Context, cls: Any, hooks: tuple[str, ...], /, *args: Any, **kwargs: Any) -> Any:
    """`int`, `float`, `operator.index` and the functions that round."""
    if len(args) != 1 or kwargs:
        if cls is round and args and not is_data(args[0]):
            return special(ctx, args[0], "__round__", *args[1:], **kwargs)
        return fold(ctx, cls, args, kwargs)
    (value,) = args
    numpy_kind = numbers.kind_of(value)
    if numpy_kind in numbers.BUILTIN_KINDS and hasattr(numpy_kind, hooks[0]):
        value = numbers.item_of(ctx, value)
    kind = numbers.kind_of(value) if type(value) is SymbolicScalar else None
    if kind in (int, bool) and cls is not float:
        return numbers.integer(numbers.size_of(ctx, value))
    if (
        kind in (bool, int, float)
        and not numbers.is_early(ctx, value)
        and cls is not operator.index
    ):
        if cls is float:
            return numbers.late(numbers.as_value(ctx, value, float), float(value.hint))
        rounding = {math.floor: p.floor, math.ceil: lambda x: -p.floor(-x), round: p.rint}
        return arithmetic.truncate(ctx, value, rounding.get(cls))
    if is_data(value) or kinds.is_constant(value):
        return fold(ctx, cls, args, {})
    for hook in hooks:
        if lookup(ctx, type_of(value), hook) is not ABSENT:
            if type(value) is SymbolicTensor and hook == "__float__" and cls is not float:
                return tail(protocols.then, cls, float, value)
            if cls in (int, float, operator.index) and type(value) is not SymbolicTensor:
                wanted = float if hook == "__float__" else int
                return tail(protocols.then, cls, protocols.checked, value, hook, wanted)
            return special(ctx, value, hook)
    raise will_raise(f"a {type_of(value).__name__} is not a number")


add_rule_with(int, _convert, int, ("__int__", "__index__"))
add_rule_with(float, _convert, float, ("__float__", "__index__"))
add_rule_with(operator.index, _convert, operator.index, ("__index__",))
add_rule_with(round, _convert, round, ("__round__",))
add_rule_with(math.trunc, _convert, math.trunc, ("__trunc__",))
add_rule_with(math.floor, _convert, math.floor, ("__floor__", "__float__"))
add_rule_with(math.ceil, _convert, math.ceil, ("__ceil__", "__float__"))


_NESTS = (list, tuple, dict, set)


def _as_text(ctx: Context, function: Any, hook: str, /, *args: Any, **kwargs: Any) -> Any:
    value = args[0] if args else None
    if type(value) is SymbolicTensor and (function is not format or value.operand.value.rank):
        raise Unsupported("tensor-to-python", "a tensor is turned into text")
    is_class = issubclass(type(value), type)
    if function is format and type(value) is str and args[1:] in ((), ("",)):
        return value
    if not is_class or type(lookup(ctx, type(value), hook)) is not types.FunctionType:
        try:
            return fold(ctx, function, args, kwargs)
        except NotPlain:
            if kwargs or len(args) > 1 + (function is format) or type(value) in _NESTS:
                raise
    if function is format:
        return tail(protocols.formatted, value, args[1] if args[1:] else "")
    return tail(protocols.checked, value, hook, str)


add_rule_with(str, _as_text, str, "__str__")
add_rule_with(repr, _as_text, repr, "__repr__")
add_rule_with(format, _as_text, format, "__format__")
replace(method(object, "__str__"), repr)
add_rule(opcodes.build_string, lambda ctx, *parts: fold(ctx, opcodes.build_string, parts, {}))


@rule(method(object, "__format__"))
def _format_object(ctx: Context, value: Any, spec: Any, /) -> Any:
    return FOLLOW if spec != "" else tail(str, value)


@rule(method(str, "join"))
def _join(ctx: Context, separator: Any, parts: Any, /) -> Any:
    if (items := members(ctx, parts)) is None:
        return drained(str.join, 1, (separator, parts))
    return fold(ctx, str.join, (separator, items), {})


@rule(hash)
def _hash(ctx: Context, value: Any, /) -> Any:
    if is_data(value) or type(value) is tuple:
        return fold(ctx, hash, (value,), {})
    return special(ctx, value, "__hash__")


@rule(id)
def _id(ctx: Context, value: Any, /) -> Any:
    entry = ctx.heap.entry(value) if kinds.parts_of(value) is None else None
    if type(value) is SymbolicTensor and value.origin:
        origin, real = value.origin, ctx.inputs.real_tensors[value]
    elif entry:
        origin, real = entry.origin, value
    elif (
        ctx.speculation_log.has("ids-escape")
        or ctx.heap.is_forked
        or ctx.aliases.linked
        or type(value) is SymbolicScalar
    ):
        raise Unsupported("unknown-function", "`id` is asked of an object made in this call")
    else:  # It tells objects apart as well as the real one would, for as long as it stays inside.
        ctx.heap.traced_ids.add(id(ctx.heap.keep(value)))
        return id(value)
    return ctx.inputs.lift(ctx.guards.read(f"id({origin.code})", f"id({origin.path})"), id(real))
