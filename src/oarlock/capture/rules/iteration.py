"""Iterators, and the builtins that consume them."""

import operator
import types
from typing import Any

import numpy as np

from oarlock.capture.breaks import Break, Unsupported, will_raise
from oarlock.capture.polyfills import builtins, iterators, protocols
from oarlock.capture.polyfills import tensors as tensor_polyfills
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.rules.attributes import special
from oarlock.capture.rules.containers import members, readable_set, stored
from oarlock.capture.rules.folding import fold, fold_constants, natively
from oarlock.capture.rules.table import FOLLOW, add_rule_with, replace, rule
from oarlock.capture.rules.whole_calls import run_callers_eagerly
from oarlock.capture.state import arithmetic, kinds, numbers
from oarlock.capture.state.context import Context, TailCall, tail
from oarlock.capture.state.keys import as_key
from oarlock.capture.state.kinds import is_data, type_of
from oarlock.capture.state.objects import lookup
from oarlock.capture.state.values import SymbolicScalar, SymbolicTensor


@rule(len)
def _len(ctx: Context, value: Any, /) -> Any:
    if is_data(value):
        return fold(ctx, len, (value,), {})
    call = special(ctx, value, "__len__")
    is_stand_in = type(value) in (SymbolicTensor, builtins.Range)
    is_builtin = type(call.function) is types.WrapperDescriptorType
    return call if is_stand_in or is_builtin else tail(protocols.length, value)


@rule(range)
def _range(ctx: Context, /, *args: Any) -> Any:
    if all(kinds.is_constant(bound) for bound in args):
        return natively(range, *args)
    return tail(builtins.make_range, *args)


@rule(builtins.varying_range)
def _varying_range(ctx: Context, start: Any, stop: Any, step: Any) -> builtins.Range:
    return ctx.heap.track(builtins.Range(start, stop, step))


@rule(builtins.fixed_range)
def _fixed_range(ctx: Context, span: Any) -> range:
    bounds = span.start, span.stop, span.step
    return range(*(numbers.specialize(ctx, ctx.resolve(bound)) for bound in bounds))


@rule(iter)
def _iter(ctx: Context, value: Any, /, *sentinel: Any) -> Any:
    cls = type_of(value)
    if sentinel:
        return tail(iterators.CallIterator, value, *sentinel)
    if cls is range:
        count = max(-((value.start - value.stop) // value.step), 0)
        return ctx.heap.track(iterators.RangeIterator(value.start, value.step, count))
    if cls is frozenset:
        return tail(iter, tuple(value))
    if cls in (str, bytes, np.ndarray):
        if cls is np.ndarray and not value.ndim:
            raise will_raise("a 0-d array is iterated")
        return ctx.heap.track(iterators.SequenceIterator(value, len, operator.getitem))
    iter_method = lookup(ctx, cls, "__iter__")
    if iter_method is ABSENT and type(value) is SymbolicTensor and value.operand.value.rank:
        return ctx.heap.track(iterators.SequenceIterator(value, len, tensor_polyfills.row))
    if iter_method is ABSENT and lookup(ctx, cls, "__getitem__") is not ABSENT:
        return ctx.heap.track(iterators.SubscriptIterator(value))
    if iter_method is None or iter_method is ABSENT:
        raise will_raise(f"a {cls.__name__} cannot be iterated")
    if type(iter_method) is not types.WrapperDescriptorType:
        return value if issubclass(cls, iterators.Iterator) else tail(protocols.iterator_of, value)
    is_iterator = lookup(ctx, cls, "__next__") is not ABSENT and kinds.is_immutable_class(cls)
    return value if is_iterator else tail(iter_method, value)


@rule(next)
def _next(ctx: Context, iterator: Any, /, *default: Any) -> Any:
    if default and issubclass(type(iterator), iterators.Iterator):
        return special(ctx, iterator, "advance", *default)
    call = special(ctx, iterator, "__next__")
    if type(call.function) is types.WrapperDescriptorType:
        raise Unsupported("outside-state", f"C code keeps the state of a {type(iterator).__name__}")
    return tail(iterators.next_or_default, iterator, next, *default) if default else call


@rule(reversed)
def _reversed(ctx: Context, value: Any, /) -> Any:
    if type(value) is range:
        return tail(iter, value[::-1])
    if lookup(ctx, type_of(value), "__reversed__") is not ABSENT:
        return special(ctx, value, "__reversed__")
    special(ctx, value, "__getitem__")
    return tail(iterators.Reversed, len, operator.getitem, value)


@rule(iterators.is_unchanged)
def _is_unchanged(ctx: Context, container: Any, members: tuple[Any, ...]) -> bool:
    present = stored(ctx, container)
    if issubclass(type(container), set):
        return set(present) == {as_key(ctx, member) for member in members}
    if issubclass(type(container), dict):
        return present == [as_key(ctx, member) for member in members]
    pairs = zip(present, members, strict=False)
    return len(present) == len(members) and all(a is b or kinds.same_atom(a, b) for a, b in pairs)


@rule(iterators.leave_to_cpython)
def _leave_to_cpython(ctx: Context) -> None:
    reason = "a container is changed in a loop over it"
    run_callers_eagerly(ctx, Break("outside-state", reason, ctx.user_location()))


def _aggregate(ctx: Context, function: Any, polyfill: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`sum` and the like: folded for scalars, which have no identity to lose; else a polyfill."""
    if len(args) == 1 and type(args[0]) is set and "key" not in kwargs:
        present = readable_set(ctx, args[0])
        if all(type(member) is int for member in present):  # Their order cannot show.
            args = (tuple(present),)
    picks = function in (min, max)
    items = args if picks and len(args) > 1 else members(ctx, args[0] if args else None, True)
    given = (*(items or ()), *args[1:], *kwargs.values())
    is_constant = items is not None and "key" not in kwargs and kinds.is_constant(given)
    result = fold_constants(ctx, function, *args, **kwargs) if is_constant else NotImplemented
    if result is NotImplemented and picks and items and len(items) == 2 and not kwargs:
        result = _pick_number(ctx, function, *items)
    return TailCall(polyfill, args, kwargs) if result is NotImplemented else result


def _pick_number(ctx: Context, pick: Any, a: Any, b: Any) -> Any:
    if not (is_data(a) and is_data(b)) or SymbolicScalar not in (type(a), type(b)):
        return NotImplemented
    result = arithmetic.compute(ctx, pick.__name__, a, b)
    is_early = all(type(x) is not SymbolicScalar or numbers.is_early(ctx, x) for x in (a, b))
    return fold(ctx, pick, (a, b), {}) if result is NotImplemented and is_early else result


add_rule_with(sum, _aggregate, sum, builtins.sum_)
add_rule_with(any, _aggregate, any, builtins.any_)
add_rule_with(all, _aggregate, all, builtins.all_)
add_rule_with(sorted, _aggregate, sorted, builtins.sorted_)
add_rule_with(min, _aggregate, min, types.MethodType(builtins.extreme, min))
add_rule_with(max, _aggregate, max, types.MethodType(builtins.extreme, max))


@rule(builtins.sorting_order)
def _sorting_order(ctx: Context, keys: Any, reverse: Any) -> Any:
    def order(real: list[Any], reverse: bool) -> list[int]:
        return sorted(range(len(real)), key=real.__getitem__, reverse=reverse)

    result = fold_constants(ctx, order, keys, reverse)
    return FOLLOW if result is NotImplemented else result


replace(zip, iterators.Zip)
replace(enumerate, iterators.Enumerate)
replace(map, iterators.Map)
replace(filter, iterators.Filter)
