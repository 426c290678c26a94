"""Merges tensors and their storages."""

from typing import Any

from oarlock.capture.control.merger import Merger
from oarlock.capture.control.seam import NOTHING, Seam
from oarlock.capture.state import aliasing
from oarlock.capture.state.layout import Snapshot
from oarlock.capture.state.values import (
    Storage,
    SymbolicTensor,
)
from oarlock.graph import DType, Value, sizes
from oarlock.host import tensors as host
from oarlock.ops import primitives as p
from oarlock.ops.calls import leaves
from oarlock.ops.operands import Operand, Scalar

_CONTENTS, _WHICH = vars(Storage)["contents"], vars(Storage)["which"]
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
    operands = [merger.operand(side, given[side]) if side in given else None for side in (0, 1)]
    links = aliasing.link(ctx, *(merger.slot(side, x, "storage") for side, x in given.items()))
    older = [_number_of(merger, side, given[side]) if side in given else None for side in (0, 1)]
    which = _merge_which(merger.seam, *older)
    storage = Storage(_merge_operands(merger.seam, *operands), links=links, which=which)
    ctx.link_sites[storage] = merger.seam.site
    merged = SymbolicTensor(
        one.cls if all(x.cls is one.cls for x in others) else host.Tensor, storage
    )
    ctx.merged_from[merged] = frozenset().union(
        *(aliasing.identities(ctx, x) for x in given.values())
    )
    return merged


def merge_storages(seam: Seam, a: Snapshot | None, b: Snapshot | None) -> Snapshot:
    model = a or b
    assert model is not None
    contents = _merge_operands(seam, *(x and x.fields[_CONTENTS] for x in (a, b)))
    which = _merge_which(seam, *(x and x.fields[_WHICH] for x in (a, b)))
    return Snapshot(None, model.fields | {_CONTENTS: contents, _WHICH: which})


def _outlives(merger: Merger, tensor: SymbolicTensor, sides: list[int]) -> bool:
    """Whether it has one place on the tape, and its views can be taken beyond the seam."""
    places = {
        (merger.slot(side, tensor, "is_cut"), merger.slot(side, tensor, "storage"))
        for side in sides
    }
    return len(places) == 1 and not merger.seam.defines(_view_parts(tensor))


def _view_parts(tensor: SymbolicTensor) -> list[Any]:
    """The values and symbols that taking the tensor's views again would need."""
    parts: list[Any] = []
    for view in tensor.views:
        for leaf in leaves((view.args, view.kwargs)):
            parts += [leaf.value] if type(leaf) in (Operand, Scalar) else sizes.symbols_in(leaf)
    return [*parts, tensor.first_value] if tensor.views else parts


def _settle_view(merger: Merger, tensor: SymbolicTensor, sides: list[int]) -> None:
    """What a tensor remembers of a write on one side is not valid beyond it."""
    fields = dict(merger.state(sides[0], tensor).fields)
    for side in sides:
        seen = merger.slot(side, tensor, "seen")
        if seen is not fields[_SEEN] or (seen and merger.seam.sides[side].defines([seen.value])):
            fields[_SEEN] = None
    merger.keep(tensor, Snapshot(None, fields))


def _merge_operands(seam: Seam, a: Operand | None, b: Operand | None) -> Operand:
    one = a or b
    assert one is not None
    value = seam.value(*(operand.value if operand else None for operand in (a, b)))
    if a and b and a.stop_gradient and not b.stop_gradient:
        seam.is_widened = True
    stops = all(operand.stop_gradient for operand in (a, b) if operand)
    if value is one.value and stops == one.stop_gradient:
        return one
    has_same_layout = not (a and b) or (a.strides == b.strides and value.type == one.value.type)
    return Operand(value, one.strides if has_same_layout else None, stops, one.device)


def _number_of(merger: Merger, side: int, tensor: SymbolicTensor) -> Value | int:
    """Which older tensor this is, so that whoever gets the merged one gets that very object."""
    ctx = merger.ctx
    which = merger.slot(side, merger.slot(side, tensor, "storage"), "which")
    if which is not None and not tensor.views:
        return which
    is_new = merger.seam.sides[side].defines([tensor.first_value])
    # One object of the trace stands for the tensors of all trips of a loop.
    if is_new or (ctx.open_loops and not tensor.origin):
        if tensor.views:
            ctx.copied |= tensor.storage.aliases
        return 0
    return ctx.numbered.setdefault(tensor, len(ctx.numbered) + 1)


def _merge_which(seam: Seam, a: Value | int | None, b: Value | int | None) -> Value | None:
    def as_value(number: Any) -> Value | None:
        return p.constant(number, DType.INT64) if type(number) is int else number

    if all(number is None or number == 0 for number in (a, b)):
        return None
    return seam.value(*seam.on_each_side(as_value, a, b))
