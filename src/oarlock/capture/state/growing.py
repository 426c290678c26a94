"""Lists whose length, or an index into which, only the graph knows."""

from collections.abc import Callable, Sequence
from typing import Any

from oarlock.capture.breaks import Unsupported
from oarlock.capture.polyfills import iterators
from oarlock.capture.state import aliasing, kinds, numbers, tensors
from oarlock.capture.state.context import Context
from oarlock.capture.state.values import Choice, Spread, Storage, SymbolicTensor
from oarlock.graph import ListType, Size, Value, sizes
from oarlock.host import tensors as host
from oarlock.ops import primitives as p
from oarlock.ops.operands import Operand

_MOST_OPTIONS = 64


def _count(spread: Spread) -> Size:
    return numbers.late_size(p.list_length(spread.items), low=0)


def length(ctx: Context, items: list[Any]) -> Any:
    return numbers.integer(sum(_count(x) if type(x) is Spread else 1 for x in items))


def item(ctx: Context, items: list[Any], index: Any) -> Any:
    spreads = [position for position, x in enumerate(items) if type(x) is Spread]
    if spreads and type(index) is int and spreads[-1] - len(items) < index < spreads[0]:
        return items[index]
    # A loop over a Python container is better unrolled than made to choose on every trip.
    if not spreads and (
        ctx.frames[-1].routine.code.co_filename == iterators.__file__
        or not 0 < len(items) <= _MOST_OPTIONS
    ):
        raise Unsupported("varying-value", "a list is indexed by a number that depends on a tensor")
    ctx.builder.location = ctx.user_location()
    packed = pack(ctx, items) if spreads else None
    count = p.list_length(packed.items) if packed else p.size_value(len(items))
    position = numbers.as_value(ctx, index)
    if not sizes.at_least(numbers.size_of(ctx, index), 0).decided():
        position = p.select(position < 0, position + count, position)
    if packed is None:
        p.check((position >= 0) & (position < count), "list index out of range")
        return Choice(position, tuple(items))
    return _item_at(packed, position)


def _item_at(packed: Spread, position: Value) -> Any:
    if packed.columns:
        return kinds.assemble(packed.kind, [_item_at(own, position) for own in packed.columns])
    value = p.list_item(packed.items, position)
    if packed.kind in numbers.DTYPES:
        return numbers.late(value)
    operand = Operand(value, None, packed.stop_gradient, packed.device)
    return SymbolicTensor(host.Tensor, Storage(operand, links=packed.links))


def describe(item: Any) -> tuple[Any, ...] | None:
    """What items must agree in to be in one list of the graph."""
    if columns := columns_of(item):
        forms = tuple(map(describe, columns))
        return None if None in forms else (item.kind if type(item) is Spread else type(item), forms)
    if type(item) is Spread:
        kind = item.kind if item.kind in numbers.DTYPES else False
        return kind, item.items.dtype, item.items.rank, item.device
    if type(item) is SymbolicTensor:
        return False, item.operand.value.dtype, item.operand.value.rank, item.operand.device
    kind = numbers.kind_of(item)
    return (kind, numbers.DTYPES[kind], 0, "cpu") if kind else None


def columns_of(item: Any) -> Sequence[Any]:
    """The parts of a tuple, or of any number of them."""
    if type(item) is Spread:
        return item.columns
    return (issubclass(type(item), tuple) and kinds.parts_of(item)) or ()


def joined(cls: type, columns: Sequence[Spread]) -> Spread:
    links = frozenset().union(*(column.links for column in columns))
    return Spread(columns[0].items, cls, links=links, columns=tuple(columns))


def can_pack(items: list[Any]) -> bool:
    forms = {describe(item) for item in items}
    return len(forms) == 1 and None not in forms and Spread not in map(type, items[1:])


def pack(
    ctx: Context, items: list[Any], operand_of: Callable[[Any], Operand] = tensors.operand_of
) -> Spread:
    """All the items as one list of the graph."""
    if not can_pack(items):
        raise Unsupported("paths-disagree", "a list that grows on a tensor holds unlike items")
    packed = items[0] if type(items[0]) is Spread else None
    if columns := list(zip(*map(columns_of, items), strict=True)):
        cls = packed.kind if packed else type(items[0])
        return joined(cls, [pack(ctx, list(column), operand_of) for column in columns])
    for own in items[packed is not None :]:
        if type(own) is SymbolicTensor:
            operand, kind = operand_of(own), host.Tensor
            links = aliasing.link(ctx, own.storage)
        else:
            operand, kind = Operand(numbers.as_value(ctx, own)), kinds.type_of(own)
            links = frozenset()
        value = operand.value
        if packed is None:
            packed = Spread(p.empty_list(ListType(value.dtype, value.shape)), kind)
        stops = packed.stop_gradient and operand.stop_gradient
        grown = p.list_append(packed.items, value)
        packed = Spread(grown, kind, stops, operand.device, packed.links | links)
    assert packed is not None
    return packed
