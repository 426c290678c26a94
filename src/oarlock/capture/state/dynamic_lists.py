"""Dynamic lists: those whose length, or an index into which, only the graph knows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from oarlock.capture.breaks import Unsupported
from oarlock.capture.polyfills import iterators
from oarlock.capture.state import kinds, numbers, sharing, tensors
from oarlock.capture.state.context import Context
from oarlock.capture.state.provenance import Reader, as_vector
from oarlock.capture.state.values import Choice, DynamicList, Storage, SymbolicTensor
from oarlock.graph import DType, ListType, Size, Value, sizes
from oarlock.host import tensors as host
from oarlock.ops import primitives as p
from oarlock.ops.operands import Operand

_MOST_OPTIONS = 64
PROVENANCES, FLAGS = ListType(DType.INT64, (None,)), ListType(DType.BOOL, ())


def _count(spread: DynamicList) -> Size:
    return numbers.late_size(p.list_length(spread.items), low=0)


def length(ctx: Context, items: list[Any]) -> Any:
    return numbers.integer(sum(_count(x) if type(x) is DynamicList else 1 for x in items))


def item(ctx: Context, items: list[Any], index: Any) -> Any:
    spreads = [position for position, x in enumerate(items) if type(x) is DynamicList]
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


def _item_at(packed: DynamicList, position: Value) -> Any:
    if packed.columns:
        return kinds.assemble(packed.kind, [_item_at(x, position) for x in packed.columns])
    value = p.list_item(packed.items, position)
    if packed.kind in numbers.DTYPES:
        return numbers.as_kind(numbers.late(value), packed.kind)
    operand = Operand(value, None, packed.stop_gradient, packed.device)
    if packed.taped_if is not None and packed.may_stop_gradient and not packed.stop_gradient:
        operand = replace(operand, taped_if=p.list_item(packed.taped_if, position))
    provenance = () if packed.provenances is None else (p.list_item(packed.provenances, position),)
    storage = Storage(operand, None, packed.links, provenance, packed.may_be_strided)
    return SymbolicTensor(host.Tensor, storage)


def describe(item: Any) -> tuple[Any, ...] | None:
    """What items must agree in to be in one list of the graph."""
    if columns := columns_of(item):
        forms = tuple(map(describe, columns))
        return (
            None
            if None in forms
            else (item.kind if type(item) is DynamicList else type(item), forms)
        )
    if type(item) is DynamicList:
        number = item.kind if item.kind in numbers.DTYPES else False
        return number, item.items.dtype, item.items.rank, item.device
    if type(item) is SymbolicTensor:
        return False, item.operand.value.dtype, item.operand.value.rank, item.operand.device
    kind = numbers.kind_of(item)
    return (kind, numbers.DTYPES[kind], 0, "cpu") if kind else None


def columns_of(item: Any) -> Sequence[Any]:
    """The parts of a tuple, or of any number of them."""
    if type(item) is DynamicList:
        return item.columns
    return (issubclass(type(item), tuple) and kinds.parts_of(item)) or ()


def joined(cls: type, columns: Sequence[DynamicList]) -> DynamicList:
    links = frozenset().union(*(column.links for column in columns))
    return DynamicList(columns[0].items, cls, links=links, columns=tuple(columns))


def can_pack(items: list[Any]) -> bool:
    forms = {describe(item) for item in items}
    return len(forms) == 1 and None not in forms and DynamicList not in map(type, items[1:])


def pack(ctx: Context, items: list[Any], read: Reader = getattr) -> DynamicList:
    """All the items as one list of the graph."""
    if not can_pack(items):
        raise Unsupported("paths-disagree", "a list that grows on a tensor holds unlike items")
    packed = items[0] if type(items[0]) is DynamicList else None
    if columns := list(zip(*map(columns_of, items), strict=True)):
        cls = packed.kind if packed else type(items[0])
        return joined(cls, [pack(ctx, list(column), read) for column in columns])
    for item in items[packed is not None :]:
        is_tensor = type(item) is SymbolicTensor
        operand = (
            tensors.operand_of(item, read) if is_tensor else Operand(numbers.as_value(ctx, item))
        )
        value = operand.value
        if packed is None:
            kind = host.Tensor if is_tensor else kinds.type_of(item)
            packed = DynamicList(p.empty_list(ListType(value.dtype, value.shape)), kind)
        stops = packed.stop_gradient and operand.stop_gradient
        grown = p.list_append(packed.items, value)
        packed = replace(packed, items=grown, stop_gradient=stops, device=operand.device)
        if is_tensor:
            packed = _with_facts_of(ctx, packed, item, operand, read)
    assert packed is not None
    return packed


def _with_facts_of(
    ctx: Context, packed: DynamicList, tensor: SymbolicTensor, operand: Operand, read: Reader
) -> DynamicList:
    """Notes what the list's new item shares memory with, and whether it is on the tape."""
    links, provenances = ctx.aliases.link(read(tensor, "storage")), packed.provenances
    if provenance := ctx.aliases.provenance.of_tensor(tensor, read):
        before = p.empty_list(PROVENANCES) if provenances is None else provenances
        provenances = p.list_append(before, as_vector(provenance))
    may_stop = operand.stop_gradient or operand.taped_if is not None
    flags = p.empty_list(FLAGS) if packed.taped_if is None else packed.taped_if
    return replace(
        packed,
        links=packed.links | links,
        provenances=provenances,
        may_be_strided=packed.may_be_strided or sharing.may_be_strided(tensor, operand, read),
        taped_if=p.list_append(flags, tensors.taped_flag(operand)),
        may_stop_gradient=packed.may_stop_gradient or may_stop,
        may_repeat=packed.may_repeat or not links.isdisjoint(packed.links),
    )
