"""Operators, truth and identity."""

import collections
import dataclasses
import itertools
import math
import operator
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from oarlock.capture.breaks import will_raise
from oarlock.capture.polyfills import builtins, iterators, protocols
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.rules import metadata
from oarlock.capture.rules.attributes import special
from oarlock.capture.rules.folding import fold
from oarlock.capture.rules.table import add_rule_with, method, replace, rule
from oarlock.capture.state import arithmetic, dicts, kinds, numbers
from oarlock.capture.state.context import Context, TailCall, tail
from oarlock.capture.state.kinds import is_data, type_of
from oarlock.capture.state.objects import lookup
from oarlock.capture.state.values import SymbolicScalar, SymbolicTensor, TensorName
from oarlock.graph import Condition
from oarlock.host.tensors import Tensor
from oarlock.ops import primitives as p

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
_DATA_TYPES = (*kinds.SCALARS, np.generic, np.ndarray, frozenset, range, type)
_SEQUENCES = (list, tuple, collections.deque, str, bytes)
_UNIQUE: dict[type, Any] = {int: range(-5, 257), tuple: [()], np.bool_: (False, True)}


def _on_data(ctx: Context, function: Any, name: str, *operands: Any) -> Any:
    if SymbolicScalar in map(type, operands):
        if (result := arithmetic.compute(ctx, name, *operands)) is not NotImplemented:
            return result
        kinds_ = {type_of(operand) for operand in operands}
        if name in ("eq", "ne") and kinds_ & {bool, int, float} and kinds_ & {str, type(None)}:
            return name == "ne"
    return fold(ctx, function, operands, {})


def _declines(slot: Any, receiver: Any, other: Any) -> bool:
    """Whether a C method of plain data is sure to answer NotImplemented."""
    if type(slot) is not types.WrapperDescriptorType:
        return False
    if slot.__objclass__ is object:
        return slot.__name__ != "__ne__"
    if not issubclass(type_of(receiver), _DATA_TYPES) or slot is method(str, "__mod__"):
        return False
    if issubclass(type_of(receiver), np.generic | np.ndarray):
        return type(other) is SymbolicTensor
    return not (is_data(other) or issubclass(type_of(other), (*_DATA_TYPES, set)))


class _Attempt(NamedTuple):
    """A special method that an operator may call."""

    slot: Any
    name: str
    is_reflected: bool


def _attempts(ctx: Context, name: str, in_place: bool, a: Any, b: Any) -> list[_Attempt]:
    """The special methods that a binary operator tries, in CPython's order."""
    left, right = type_of(a), type_of(b)
    names = [f"__i{name}__", f"__{name}__"] if in_place else [f"__{name}__"]
    attempts = [_Attempt(lookup(ctx, left, dunder), dunder, False) for dunder in names]
    is_comparison = name in _MIRRORED
    if not _is_tensor_op(a, b) and (is_comparison or left is not right):
        reflected_name = f"__{_MIRRORED[name]}__" if is_comparison else f"__r{name}__"
        reflected = _Attempt(lookup(ctx, right, reflected_name), reflected_name, True)
        is_first = left is not right and left in kinds.mro(right)
        if is_first and not is_comparison:
            is_first = reflected.slot is not lookup(ctx, left, reflected_name)
        attempts.insert(int(in_place) if is_first else len(attempts), reflected)
    # The `__rmul__` of a tensor or a NumPy scalar leaves a sequence to repeat itself.
    if name == "add" or (name == "mul" and not issubclass(right, np.generic | Tensor)):
        attempts.sort(key=lambda attempt: _is_last_resort(attempt, left))
    return attempts


def _is_last_resort(attempt: _Attempt, left: type) -> bool:
    """Whether it joins or repeats, which comes after arithmetic: `items += array` adds elements."""
    slot = attempt.slot
    if type(slot) is not types.WrapperDescriptorType or slot.__objclass__ not in _SEQUENCES:
        return False
    # A subclass that is written in Python inherits `+=` as arithmetic.
    return attempt.name != "__iadd__" or kinds.native_base(left) is left


def _is_tensor_op(a: Any, b: Any) -> bool:
    return type(a) is SymbolicTensor and (type(b) is SymbolicTensor or is_data(b))


def _binary(ctx: Context, function: Any, name: str, in_place: bool, a: Any, b: Any, /) -> Any:
    if is_data(a) and is_data(b):
        if in_place and type(a) is type(b) is np.ndarray and id(a) not in ctx.heap.outside:
            b = ctx.inputs.fixed_array(b)
        return _on_data(ctx, function, name, a, b)
    calls = [
        (_unbound(slot, dunder), is_reflected)
        for slot, dunder, is_reflected in _attempts(ctx, name, in_place, a, b)
        if slot is not ABSENT and not _declines(slot, *((b, a) if is_reflected else (a, b)))
    ]
    if calls and type(a) is SymbolicTensor and (type(b) is SymbolicTensor or numbers.kind_of(b)):
        return tail(calls[0][0], a, b)
    otherwise = {"eq": protocols.identical, "ne": protocols.distinct}.get(name)
    refusal = types.MethodType(_unsupported_operands, function)
    return tail(protocols.try_in_turn, tuple(calls), otherwise or refusal, a, b)


def _unbound(slot: Any, name: str) -> Any:
    if type(slot) in (types.FunctionType, types.WrapperDescriptorType, types.MethodDescriptorType):
        return slot
    return types.MethodType(protocols.call_named, name)


def _unsupported_operands(function: Any, a: Any, b: Any) -> Any:
    return function(a, b)


@rule(_unsupported_operands)
def _refuse_operands(ctx: Context, function: Any, a: Any, b: Any) -> Any:
    raise will_raise(
        f"no `{function.__name__}` of a {type_of(a).__name__} and a {type_of(b).__name__}"
    )


for _name in (*_ARITHMETIC, *_MIRRORED):
    for _prefix in ("", "i") if _name in _ARITHMETIC else ("",):
        _function = getattr(operator, f"__{_prefix}{_name}__")
        add_rule_with(_function, _binary, _function, _name, bool(_prefix))
replace(method(object, "__ne__"), protocols.not_equal_by_default)


@rule(method(object, "__eq__"))
def _equal_by_default(ctx: Context, a: Any, b: Any, /) -> Any:
    return _is(ctx, a, b) or NotImplemented


def _unary(ctx: Context, function: Any, name: str, operand: Any, /) -> Any:
    if is_data(operand):
        return _on_data(ctx, function, name, operand)
    return special(ctx, operand, f"__{name}__")


for _name in ("neg", "pos", "invert", "abs"):
    add_rule_with(getattr(operator, _name), _unary, getattr(operator, _name), _name)
add_rule_with(abs, _unary, abs, "abs")


def _math(ctx: Context, name: str, /, *args: Any) -> Any:
    function = getattr(math, name)
    if name == "pow" and len(args) == 2 and type(args[0]) in (int, bool):
        args = float(args[0]), args[1]
    elif name == "pow" and args and type_of(args[0]) in (int, bool):
        return tail(protocols.float_power, *args)
    if len(args) == 1 and type(args[0]) is SymbolicTensor:
        return tail(protocols.then, function, float, *args)
    if all(map(is_data, args)) and len(args) == (2 if name == "pow" else 1):
        return _on_data(ctx, function, name, *args)
    return fold(ctx, function, args, {})


for _name in arithmetic.MATH_FUNCTIONS:
    add_rule_with(getattr(math, _name), _math, _name)


@rule(pow)
def _pow(ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 2 and not kwargs:
        return tail(operator.pow, *args)
    return fold(ctx, pow, args, kwargs)


@rule(divmod)
def _divmod(ctx: Context, a: Any, b: Any, /) -> Any:
    if type_of(a) is int and type_of(b) is int and b != 0:
        return tail(builtins.divide_with_remainder, a, b)
    return _binary(ctx, divmod, "divmod", False, a, b)


@rule(bool)
def _bool(ctx: Context, value: Any = False, /) -> Any:
    """`bool`, as a flag that may be symbolic. Only a jump needs it decided."""
    if numbers.kind_of(value) in numbers.BUILTIN_KINDS:
        value = numbers.item_of(ctx, value)
    cls = type_of(value)
    if cls is bool:
        return value
    if type(value) is TensorName:
        return True
    if type(value) is SymbolicScalar and (cls is int or value.value is not None):
        return arithmetic.compute(ctx, "ne", value, 0)
    if is_data(value):
        return fold(ctx, bool, (value,), {})
    if lookup(ctx, cls, "__bool__") is not ABSENT:
        if type(value) is SymbolicTensor:
            return special(ctx, value, "__bool__")
        return tail(protocols.checked, value, "__bool__", bool)
    if lookup(ctx, cls, "__len__") is ABSENT:
        return True
    if issubclass(cls, dict) and lookup(ctx, cls, "__len__") is dict.__len__:
        return dicts.has_entries(ctx, value)
    return tail(protocols.has_items, value)


@rule(operator.truth)
def _truth(ctx: Context, value: Any, /) -> Any:
    flag = _bool(ctx, value)
    if type(flag) is TailCall:
        return tail(protocols.then, operator.truth, flag.function, *flag.args)
    # A fork repeats the call, so the call has to be on this very flag.
    if flag is not value and type(flag) is SymbolicScalar:
        return tail(operator.truth, flag)
    return numbers.specialize(ctx, flag)


@rule(operator.not_)
def _not(ctx: Context, value: Any, /) -> Any:
    flag = _bool(ctx, value)
    if type(flag) is TailCall:
        return tail(protocols.then, operator.not_, flag.function, *flag.args)
    if type(flag) is not SymbolicScalar:
        return not flag
    if isinstance(flag.condition, Condition):
        condition, inverse = flag.condition.negated(), None if flag.value is None else ~flag.value
        return dataclasses.replace(flag, hint=not flag.hint, condition=condition, value=inverse)
    if flag.value is None or flag.value in ctx.facts:
        return not numbers.decide(ctx, flag)
    return numbers.late(p.bit_not(flag.value), not flag.hint)


@rule(iterators.prefer_branch)
def _prefer_branch(ctx: Context, flag: Any) -> Any:
    """Prefers a branch to a guard for tensor sizes only. An int from outside is better unrolled."""
    if type(flag) is SymbolicScalar and any(symbol.low > 0 for symbol in numbers.symbols_of(flag)):
        return dataclasses.replace(flag, prefers_branch=True)
    return flag


@rule(operator.is_)
def _is(ctx: Context, a: Any, b: Any, /) -> bool:
    if type_of(a) is not type_of(b):
        return False
    if not ctx.frames[-1].routine.is_library and _has_copies(a) and _has_copies(b):
        return _is_same_value(ctx, a, b)
    if a is b:
        return True
    if SymbolicScalar in (type(a), type(b)):
        return kinds.same_atom(numbers.specialize(ctx, a), numbers.specialize(ctx, b))
    if not kinds.is_constant(a):
        origins = ctx.heap.origin_of(a), ctx.heap.origin_of(b)
        if origins[0] and origins[1]:
            test = f"{origins[0].code} is not {origins[1].code}"
            ctx.guards.require(test, f"{origins[0].path} is not {origins[1].path}")
        elif type(a) is SymbolicTensor:
            metadata.refuse_if_linked(a, b)
    return False


def _has_copies(value: Any) -> bool:
    """Whether another object may be equal to this one, and so pass the same guards."""
    if type(value) is SymbolicScalar:
        return value.kind not in (bool, np.bool_)
    is_value = kinds.is_scalar(value) or type(value) in (tuple, frozenset, range)
    return is_value and kinds.is_constant(value) and value not in _UNIQUE.get(type(value), ())


def _places(value: Any, code: str, lifted: Any) -> Iterator[str]:
    """Expressions for the value within what was read at `code`."""
    if lifted is value:
        yield code
    elif type(lifted) is tuple:
        for index, item in enumerate(lifted):
            yield from _places(value, f"{code}[{index}]", item) if kinds.is_constant(item) else ()


def _is_same_value(ctx: Context, a: Any, b: Any) -> bool:
    """`a is b`, which the guards ask of every place that either may have been read from."""
    if a is b and type(a) is SymbolicScalar:
        return True
    left, right = numbers.specialize(ctx, a), numbers.specialize(ctx, b)
    if not (kinds.same_atom(left, right) and _has_copies(left)):
        return kinds.same_atom(left, right)
    lifted = ctx.inputs.lifted.items()
    firsts, seconds = (
        [place for code, x in lifted for place in _places(value, code, x)] for value in (a, b)
    )
    if a is b:  # Found in one place only, it may have been compared with a literal.
        firsts, seconds = firsts[:1], firsts[1:]
    if firsts or seconds:
        constants = ctx.guards.constant((left, right))
        pairs = itertools.product(firsts or [f"{constants}[0]"], seconds or [f"{constants}[1]"])
        for first, second in pairs:
            words = f"two equal values are {'one object' if left is right else 'two objects'}"
            ctx.guards.require(f"({first} is {second}) is {left is right}", words)
    return left is right


@rule(operator.is_not)
def _is_not(ctx: Context, a: Any, b: Any, /) -> bool:
    return not _is(ctx, a, b)


def _subscript(ctx: Context, function: Any, name: str, owner: Any, /, *args: Any) -> Any:
    if name == "__setitem__" and type(owner) is np.ndarray and id(owner) not in ctx.heap.outside:
        args = tuple([ctx.inputs.fixed_array(x) if type(x) is np.ndarray else x for x in args])
    if is_data(owner):
        return fold(ctx, function, (owner, *args), {})
    is_class = name == "__getitem__" and kinds.is_a(owner, type)
    if is_class and lookup(ctx, type(owner), name) is ABSENT:
        return tail(protocols.subscript_class, owner, *args)
    return special(ctx, owner, name, *args)


for _name in ("__getitem__", "__setitem__", "__delitem__"):
    add_rule_with(getattr(operator, _name), _subscript, getattr(operator, _name), _name)


@rule(operator.contains)
def _contains(ctx: Context, container: Any, wanted: Any, /) -> Any:
    if type(container) is frozenset:
        return tail(set.__contains__, set(container), wanted)
    if type(container) is range and type(wanted) is SymbolicScalar:
        container = ctx.heap.track(builtins.Range(container.start, container.stop, container.step))
    elif is_data(container):
        return fold(ctx, operator.contains, (container, wanted), {})
    slot = lookup(ctx, type_of(container), "__contains__")
    if slot is ABSENT:
        return tail(protocols.contains_by_search, container, wanted)
    call = special(ctx, container, "__contains__", wanted)
    is_builtin = type(slot) in (types.WrapperDescriptorType, types.MethodDescriptorType)
    return call if is_builtin else tail(protocols.then, bool, call.function, *call.args)
