"""The C methods of containers that run as they are, once their arguments have been made real."""

import collections
import enum
from typing import Any, NamedTuple

from oarlock.capture.breaks import Unsupported, will_raise
from oarlock.capture.polyfills import builtins, iterators, sequences
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.rules.containers import drained, expect, members, readable_set, stored
from oarlock.capture.rules.folding import natively
from oarlock.capture.rules.table import add_rule_with, method, rule
from oarlock.capture.state import kinds, lists, numbers, set_order
from oarlock.capture.state.context import Context, tail
from oarlock.capture.state.keys import as_key
from oarlock.capture.state.objects import lookup


class ArgumentRole(enum.Enum):
    """What a method does with an argument."""

    VALUE = enum.auto()  # Only stores it.
    INDEX = enum.auto()
    KEY = enum.auto()
    VALUES = enum.auto()  # An iterable of them.
    KEYS = enum.auto()
    SET = enum.auto()  # The other operand of an operator.


VALUE, INDEX, KEY, VALUES, KEYS, SET = ArgumentRole


class MethodSignature(NamedTuple):
    roles: tuple[ArgumentRole, ...]
    changes_receiver: bool


def reading(*roles: ArgumentRole) -> MethodSignature:
    return MethodSignature(roles, False)


def changing(*roles: ArgumentRole) -> MethodSignature:
    return MethodSignature(roles, True)


_SIGNATURES: dict[type, dict[str, MethodSignature]] = {
    list: {
        "__mul__ __rmul__": reading(INDEX),
        "clear reverse": changing(),
        "__delitem__ __imul__": changing(INDEX),
        "insert": changing(INDEX, VALUE),
    },
    tuple: {
        "__len__ __getnewargs__": reading(),
        "__mul__ __rmul__": reading(INDEX),
    },
    collections.deque: {
        "__len__ copy __copy__": reading(),
        "__getitem__": reading(INDEX),
        "pop popleft clear reverse": changing(),
        "append appendleft": changing(VALUE),
        "extend extendleft __iadd__": changing(VALUES),
        "rotate __delitem__": changing(INDEX),
        "insert __setitem__": changing(INDEX, VALUE),
        "__init__": changing(VALUES, INDEX),
    },
    set: {
        "__len__ copy": reading(),
        "__contains__": reading(KEY),
        "issubset issuperset isdisjoint symmetric_difference": reading(KEYS),
        "union difference intersection": reading(KEYS, KEYS, KEYS, KEYS),
        "__eq__ __ne__ __lt__ __le__ __gt__ __ge__": reading(SET),
        "__and__ __or__ __xor__ __sub__ __rand__ __ror__ __rxor__ __rsub__": reading(SET),
        "pop clear": changing(),
        "add discard remove": changing(KEY),
        "__init__": changing(KEYS),
        "update difference_update intersection_update": changing(KEYS, KEYS, KEYS, KEYS),
        "__iand__ __ior__ __ixor__ __isub__": changing(SET),
    },
}
_ONE_BY_ONE = {collections.deque.extend, collections.deque.extendleft, collections.deque.__iadd__}
_ONE_BY_ONE |= {set.update, set.difference_update}


def run_method(
    ctx: Context,
    function: Any,
    signature: MethodSignature,
    receiver: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    expect(function.__objclass__, receiver)
    if len(args) > len(signature.roles) or set(kwargs) - {"maxlen"}:
        raise will_raise(f"`{function.__name__}` does not take these arguments")
    real = []
    for position, (role, argument) in enumerate(zip(signature.roles, args, strict=False), 1):
        real.append(_real_argument(ctx, role, argument))
        if real[-1] is _NOT_YET:
            return _after_converting(ctx, function, role, position, (receiver, *args), kwargs)
    kwargs = {name: numbers.specialize(ctx, value) for name, value in kwargs.items()}
    if function.__name__ == "__init__" and id(receiver) in ctx.heap.outside:
        raise Unsupported("outside-state", "an older container is initialised again")
    is_set = function.__objclass__ is set
    history = set_order.extended(ctx, receiver, function, real) if is_set else None
    if function is set.pop:
        set_order.refuse_unknown_order(receiver, lists.contents(ctx, receiver))
    if is_set and not signature.changes_receiver:
        target = readable_set(ctx, receiver)
    else:
        target = lists.contents(ctx, receiver, changing=signature.changes_receiver)
    result = natively(function, target, *real, **kwargs)
    if is_set and signature.changes_receiver:
        set_order.note(
            ctx, receiver, None if function is set.pop and target is not receiver else history
        )
    elif is_set and type(result) is set:
        set_order.note(ctx, result, history if id(receiver) not in ctx.heap.outside else None)
    return receiver if result is target and signature.changes_receiver else result


_NOT_YET = object()
"""The marker for an argument that has to be converted before the method takes it."""


def _real_argument(ctx: Context, role: ArgumentRole, argument: Any) -> Any:
    cls = type(argument)
    if role is VALUE:
        return argument
    if role is INDEX:
        return _real_index(ctx, argument)
    if role is KEY:
        return as_key(ctx, argument)
    if role is SET or (role is KEYS and cls in (set, frozenset)):
        if not issubclass(cls, set | frozenset):
            return _NOT_YET
        return argument if cls is frozenset else readable_set(ctx, argument)
    if (items := members(ctx, argument)) is None:
        return _NOT_YET
    if role is VALUES:
        return items
    keys = [as_key(ctx, item) for item in items]
    return dict.fromkeys(keys) if cls is dict else keys  # A set takes a dict's in another order.


def _real_index(ctx: Context, index: Any) -> Any:
    index = ctx.resolve(index)
    if type(index) is slice:
        bounds = [_real_index(ctx, bound) for bound in (index.start, index.stop, index.step)]
        if any(bound is _NOT_YET for bound in bounds):
            raise Unsupported("tensor-to-python", "a list is sliced by a tensor or an object")
        return slice(*bounds)
    index = numbers.specialize(ctx, index)
    return index if kinds.is_constant(index) else _NOT_YET


def _after_converting(
    ctx: Context, function: Any, role: ArgumentRole, position: int, args: Any, kwargs: Any
) -> Any:
    """The call again, after the code that makes an int or a list of `args[position]`."""
    if role is INDEX and lookup(ctx, kinds.type_of(args[position]), "__index__") is not ABSENT:
        return tail(builtins.with_index, function, position, *args)
    if role is SET or function.__name__.endswith("mul__"):
        return NotImplemented
    if role is INDEX:
        raise will_raise("an index is not an int")
    if function in _ONE_BY_ONE:
        return tail(sequences.one_by_one, function, *args)
    return drained(function, position, args, **kwargs)


for _base, _signatures in _SIGNATURES.items():
    for _names, _signature in _signatures.items():
        for _name in _names.split():
            add_rule_with(method(_base, _name), run_method, method(_base, _name), _signature)


@rule(method(set, "__iter__"))
def _iterate_set(ctx: Context, items: Any, /) -> Any:
    return ctx.heap.track(iterators.TableIterator(items, tuple(stored(ctx, items)), "set"))
