"""Merges tensors and their storages."""

from functools import partial
from itertools import zip_longest
from typing import Any

from oarlock.capture.control.merger import Merger
from oarlock.capture.control.phi import NOTHING, Join
from oarlock.capture.state import sharing, tensors
from oarlock.capture.state.layout import ObjectSnapshot
from oarlock.capture.state.provenance import as_integers, as_vector, dependencies, is_scalar
from oarlock.capture.state.values import Provenance, Storage, SymbolicTensor
from oarlock.graph import Symbol, TensorType, Value, sizes
from oarlock.host import tensors as host
from oarlock.ops.calls import leaves
from oarlock.ops.operands import Operand, Scalar

_CONTENTS, _PROVENANCE = vars(Storage)["contents"], vars(Storage)["provenance"]
_SEEN = vars(SymbolicTensor)["seen"]


def merge_tensors(merger: Merger, a: Any, b: Any) -> SymbolicTensor:
    """The tensor itself if it is the same on both sides; else a new one, linked to both."""
    ctx = merger.ctx
    given = {side: x for side, x in enumerate((a, b)) if x is not NOTHING}
    one, *others = given.values()
    if all(other is one for other in others) and _outlives(merger, one, list(given)):
        merger.shared(merger.slot(min(given), one, "storage"), a, b)
        _settle_view(merger, one, list(given))
        return one
    cls = one.cls if all(x.cls is one.cls for x in others) else host.Tensor
    merged = SymbolicTensor(cls, _new_storage(merger, given))
    ctx.aliases.merged_from[merged] = frozenset().union(
        *(ctx.aliases.identities(x) for x in given.values())
    )
    return merged


def _new_storage(merger: Merger, given: dict[int, SymbolicTensor]) -> Storage:
    """The storage of a tensor that is one of `given`, depending on the predecessor."""
    ctx, join = merger.ctx, merger.join
    read = {side: partial(merger.slot, side) for side in given}
    operands = {side: merger.operand(side, x) for side, x in given.items()}
    sources = [read[side](x, "storage") for side, x in given.items()]
    table = ctx.aliases.provenance
    provenances = {side: table.of_tensor(x, read[side]) for side, x in given.items()}
    strided = [sharing.may_be_strided(x, operands[side], read[side]) for side, x in given.items()]
    storage = Storage(
        _merge_operands(join, operands.get(0), operands.get(1)),
        links=ctx.aliases.link(*sources),
        provenance=_merge_provenances(join, provenances),
        may_be_strided=any(strided),
    )
    ctx.aliases.link_sites[storage] = join.site
    join.is_widened |= storage.may_be_strided != strided[0]
    widen_by_links(join, sources[0].aliases, storage.links)
    if join.is_back_edge:
        table.back_edges.setdefault(sources[0], set()).add(sources[-1])
    return storage


def widen_by_links(join: Join, before: frozenset[Storage], after: frozenset[Storage]) -> None:
    """Widens a loop's join by new links: an older tensor may reach a variable after many trips."""
    if join.is_back_edge:
        join.is_widened |= any(map(join.ctx.aliases.provenance.is_older_than_loop, after - before))


def merge_storages(merger: Merger, storage: Storage, sides: list[int]) -> ObjectSnapshot:
    join, table = merger.join, merger.ctx.aliases.provenance
    operands = {side: merger.slot(side, storage, "contents") for side in sides}
    contents = _merge_operands(join, operands.get(0), operands.get(1))
    given = {side: table.of_storage(storage, partial(merger.slot, side)) for side in sides}
    provenance = given[sides[0]]
    is_defined = len(sides) == 2 or contents is operands[sides[0]]
    if not is_defined or not _is_unchanged(join, given):
        provenance = _merge_provenances(join, given)
    fields = merger.state(sides[0], storage).fields
    return ObjectSnapshot(None, fields | {_CONTENTS: contents, _PROVENANCE: provenance})


def _outlives(merger: Merger, tensor: SymbolicTensor, sides: list[int]) -> bool:
    """Whether the tensor has one place on the tape, and its views can be taken after the join."""
    places = {
        (merger.slot(side, tensor, "is_cut"), merger.slot(side, tensor, "storage"))
        for side in sides
    }
    return len(places) == 1 and not merger.join.defines(_view_parts(merger, sides[0], tensor))


def _view_parts(merger: Merger, side: int, tensor: SymbolicTensor) -> list[Any]:
    """The values and symbols that taking the tensor's views again would need."""
    parts: list[Any] = []
    views = merger.slot(side, tensor, "views")
    for view in views:
        parts += dependencies(merger.ctx.aliases.provenance.of_view(view))
        for leaf in leaves((view.args, view.kwargs)):
            parts += [leaf.value] if type(leaf) in (Operand, Scalar) else sizes.symbols_in(leaf)
    return [*parts, merger.slot(side, tensor, "first_value")] if views else parts


def _settle_view(merger: Merger, tensor: SymbolicTensor, sides: list[int]) -> None:
    """Drops a tensor's cached view if it comes from a write in one predecessor."""
    fields = dict(merger.state(sides[0], tensor).fields)
    for side in sides:
        seen = merger.slot(side, tensor, "seen")
        if seen is not fields[_SEEN] or (seen and merger.join.sides[side].defines([seen.value])):
            fields[_SEEN] = None
    merger.keep(tensor, ObjectSnapshot(None, fields))


def _merge_operands(join: Join, a: Operand | None, b: Operand | None) -> Operand:
    one = a or b
    assert one is not None
    value = join.value(*(operand.value if operand else None for operand in (a, b)))
    if a and b and a.stop_gradient and not b.stop_gradient:
        join.is_widened = True
    stops = all(operand.stop_gradient for operand in (a, b) if operand)
    taped_if = _merge_taped_flags(join, a, b)
    if value is one.value and stops == one.stop_gradient and (stops or taped_if is one.taped_if):
        return one
    has_same_layout = not (a and b) or (a.strides == b.strides and value.type == one.value.type)
    join.is_widened |= one.strides is not None and not has_same_layout
    return Operand(value, one.strides if has_same_layout else None, stops, one.device, taped_if)


def _merge_taped_flags(join: Join, a: Operand | None, b: Operand | None) -> Value | None:
    """The phi of the `taped_if` flags. None if the tensor is taped on all paths, or on none."""
    flags = [
        x and not x.stop_gradient and (True if x.taped_if is None else x.taped_if) for x in (a, b)
    ]
    given = {flag for flag in flags if flag is not None}
    if given in ({True}, {False}):
        return None
    values = join.on_each_side(tensors.taped_flag, a or NOTHING, b or NOTHING)
    return join.value(*values, key=("taped", *flags))


def _is_unchanged(join: Join, given: dict[int, Provenance]) -> bool:
    first, *others = given.values()
    return all(x == first for x in others) and not join.defines(dependencies(first))


def _merge_provenances(join: Join, given: dict[int, Provenance]) -> Provenance:
    """Merges provenances. A side with no such tensor gives padding, which matches no other."""
    if not any(given.values()) or (len(given) == 2 and _is_unchanged(join, given)):
        return given[min(given)]
    first, second = (given.get(side, (0,)) for side in (0, 1))
    is_carried = join.is_back_edge and join.defines(dependencies(first))
    # If each trip of a loop takes one more view, the length is not fixed.
    if (is_carried and len(second) > len(first)) or not all(map(is_scalar, first + second)):
        return (_merge_vectors(join, first, second, len(given) == 2),)
    return tuple(
        a if _is_unchanged(join, {0: (a,), 1: (b,)}) else _merge_parts(join, a, b)
        for a, b in zip_longest(first, second, fillvalue=0)
    )


def _merge_vectors(join: Join, first: Provenance, second: Provenance, has_both: bool) -> Value:
    a, b = join.on_each_side(as_vector, first, second)
    assert a is not None and b is not None
    (length,) = a.shape
    if join.is_back_edge and has_both and isinstance(length, int) and b.shape != a.shape:
        # For the next template. Its length needs a symbol apart, since padding may have changed it.
        a = Value(TensorType(a.dtype, (Symbol(length, low=1).size,)))
    return join.value(a, b)


def _merge_parts(join: Join, a: Any, b: Any) -> Value:
    return join.value(*join.on_each_side(as_integers, a, b), key=("provenance", a, b))
