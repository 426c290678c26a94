"""How a matrix product reaches its operands: by strides, through windows, or packed beforehand."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from oarlock.graph import Node, Shape, Size, sizes
from oarlock.ops import primitives as p
from oarlock.schedule.fusion import FusedOp
from oarlock.schedule.views import BufferKind, View, coalesce


class PackedLayout(NamedTuple):
    """The layout of a prepacked matrix: blocks of so many columns and steps, cut into panels."""

    panel: int
    block_columns: int
    block_depth: int


Packer: TypeAlias = Callable[[View, View, int | None], tuple[View, PackedLayout]]
"""The target's prepacking of a constant right operand, given both operands and the left's `run`."""


class MatmulOperandLayout(NamedTuple):
    """The layout of a matrix product's operands, beyond their strides."""

    prepacked: PackedLayout | None = None  # Of a constant right operand.
    run: int | None = None  # The left operand is windows, whose steps are dense for so long,
    row_axes: int = 0  # and whose rows lie along so many axes.
    is_written_by_rows: bool = False  # A thread has written the same rows of each left matrix.


def fold_batch(a: View, b: View) -> tuple[View, View]:
    """Folds batch axes along which `b` repeats into rows, where the strides of `a` allow."""
    while len(a.shape) > 2 and (b.strides[-3] == 0 or b.shape[-3] == 1):
        rows, (steps,) = coalesce(a.shape[-3:-1], [a.strides[-3:-1]])
        if len(rows) > 1:
            break
        shape = (*a.shape[:-3], sizes.product(rows), a.shape[-1])
        a = View(a.storage, shape, (*a.strides[:-3], *(steps or (0,)), a.strides[-1]), a.offset)
        b = b.transposed([axis for axis in range(len(b.shape)) if axis != len(b.shape) - 3])
    return a, b


def overlaps(view: View) -> bool:
    """Whether a copy of the view would be larger than its storage."""
    return sizes.hint(sizes.product(view.shape)) > sizes.hint(sizes.product(view.storage.shape))


def _is_packable(b: View) -> bool:
    repeats = any(n != 1 and stride == 0 for n, stride in zip(b.shape, b.strides, strict=True))
    is_known = not sizes.symbols_in([b.shape, b.strides, b.offset])
    return b.storage.kind is BufferKind.CONSTANT and is_known and not repeats


def _split(view: View, size: Size) -> tuple[View, View] | None:
    """The first axes, and the last ones that have so many elements between them."""
    rank = len(view.shape)
    for cut in range(rank, -1, -1):
        if sizes.product(view.shape[cut:]) == size:
            return view.transposed(range(cut)), view.transposed(range(cut, rank))
    return None


def _layout(view: View) -> Shape:
    """The view's coalesced sizes and strides, interleaved."""
    shape, (strides,) = coalesce(view.shape, [view.strides])
    return tuple(n for pair in zip(shape, strides, strict=True) for n in pair)


def _through(windows: View, shape: Shape) -> tuple[View, Shape, Shape] | None:
    """The first element of each matrix of this shape, and the layouts of rows and of steps."""
    by_steps = _split(windows, shape[-1])
    by_rows = by_steps and _split(by_steps[0], shape[-2])
    if not by_steps or not by_rows:
        return None
    corners, steps = by_rows[0].reshaped(shape[:-2]), _layout(by_steps[1])
    if corners is None or steps[-1] != 1 or not isinstance(steps[-2], int):
        return None
    return corners.with_axes(len(corners.shape), shape[-2:]), _layout(by_rows[1]), steps


def product_of(
    node: Node,
    a: View,
    b: View,
    result: View,
    pack: Packer,
    windows: View | None,
    is_written_by_rows: bool,
) -> FusedOp:
    """The operation of a matrix product. If `a` is a copy of `windows`, it may read those."""
    (m, depth), n, rank = a.shape[-2:], b.shape[-1], len(a.shape)
    form = MatmulOperandLayout(is_written_by_rows=is_written_by_rows)
    layout: Shape = ()
    if windows and (addressing := _through(windows, a.shape)):
        a, rows, steps = addressing
        form = form._replace(row_axes=len(rows) // 2, run=sizes.hint(steps[-2]))
        layout = rows + steps
    if _is_packable(b):
        b, packed = pack(a, b, form.run)
        form = form._replace(prepacked=packed)
    left = a.without([rank - 1]).with_axes(rank - 1, (n,))
    right = b.without([rank - 2]).with_axes(rank - 2, (m,))
    extents = (depth, a.strides[-1], b.strides[-2], *layout)
    attrs = (("form", form),)
    return FusedOp(
        p.matmul, node, [left, right], result, attrs, indexed_operands=2, extents=extents
    )
