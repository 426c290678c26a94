"""Cache blocking of matrix products, and prepacking of constant operands to match."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oarlock.graph import DType, sizes
from oarlock.ops.primitives import Array
from oarlock.schedule.operands import PackedLayout
from oarlock.schedule.target import CACHE_LINE, Target
from oarlock.schedule.views import Buffer, BufferKind, View

TILE_ROWS = 6
FEW_ROWS = 2 * TILE_ROWS
"""Up to here the right operand is used too seldom to pay for packing it."""

STRIPS_PACKED = 8
"""A transposed left operand is packed so many strips at a time, which are whole cache lines."""

_NARROW_BYTES = 256  # Of a block's row. So few stores of a strip drain while the next is computed.
_UNKNOWN = 2**40


class MatmulProblem(NamedTuple):
    """A product of `m` by `k` and `k` by `n` elements, and the strides that matter to it."""

    m: int
    n: int
    k: int
    a_step: int  # Along `k`.
    b_step: int
    b_across: int  # Along `n`.

    @staticmethod
    def of(*terms: object) -> MatmulProblem:
        """The problem with these terms. One that is known only at run time counts as huge."""
        return MatmulProblem(*(term if isinstance(term, int) else _UNKNOWN for term in terms))


@dataclass(frozen=True)
class Blocking:
    """The sizes of a register tile, and of the blocks that stay in the cache."""

    rows: int
    panel: int
    block_rows: int
    block_columns: int
    block_depth: int
    packs_right: bool
    piece: int  # A block's depth is whole pieces, each within one run of the left operand.
    is_prepacked: bool

    @property
    def is_split(self) -> bool:
        """Whether the depth is split into blocks, so that a block of rows keeps partial sums."""
        return self.block_rows != _UNKNOWN

    @property
    def layout(self) -> PackedLayout:
        return PackedLayout(self.panel, self.block_columns, self.block_depth)

    @property
    def sums_row(self) -> int:
        return self.block_columns + 16  # The slack spreads rows over cache sets.

    def scratch_sizes(self) -> tuple[int, int, int]:
        """The elements of the packed right operand, of the packed left one, and of the sums."""
        return (
            self.block_depth * (self.block_columns if self.packs_right else self.panel),
            self.block_depth * self.rows * STRIPS_PACKED,
            self.sums_row * (self.block_rows if self.is_split else self.rows),
        )


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _even_share(size: int, most: int, unit: int) -> int:
    """The size of a block, such that the last is not much smaller than the others."""
    most = max(unit, most - most % unit)
    return _round_up(-(-size // -(-size // most)), unit)


def _longest_piece(run: int, most: int) -> int:
    """A divisor of the run. One that is too long for the cache beats one that is very short."""
    return next((n for n in range(min(run, most), most // 8, -1) if run % n == 0), run)


def choose_blocking(
    target: Target,
    dtype: DType,
    problem: MatmulProblem,
    run: int | None,
    is_prepacked: bool = False,
) -> Blocking:
    """The tile and block sizes. They suit `run`, if the left operand is dense only for so long."""
    m, n, k, a_step, b_step, b_across = problem
    run = run or 1
    width, budget = target.width(dtype), target.cache_bytes // dtype.itemsize
    rows = _even_share(m, TILE_ROWS, 1) if m <= FEW_ROWS else TILE_ROWS
    # A tile needs a register for each sum, for each vector of the right row, and one to spare.
    vectors = 8 if rows == 1 else min(8, (target.registers - 1) // (rows + 1))
    panel = _even_share(n, vectors * width, width) if n < _UNKNOWN else vectors * width
    is_near = k * abs(b_step) * dtype.itemsize <= target.thresholds.near_bytes
    packs = not is_prepacked and (b_across != 1 or not (m <= FEW_ROWS or is_near))
    narrowest = math.lcm(panel, _NARROW_BYTES // dtype.itemsize)
    # A huge left operand is fetched again for each block. A transposed one is packed again,
    # unless a block is one panel.
    is_wide = _UNKNOWN > m * k > 8 * budget or (a_step not in (0, 1) and panel < narrowest)
    is_deep = a_step in (0, 1) and (m > 4 * FEW_ROWS or is_prepacked)
    deepest = budget * dtype.itemsize // (4 * _NARROW_BYTES) if is_deep else 1280 // dtype.itemsize
    piece = _longest_piece(run, deepest)
    if not (packs or is_prepacked) and k * n > budget and n > 2 * panel and run == 1:
        # Few rows of a large matrix at a time are few streams, which the CPU fetches ahead.
        depth, columns = _even_share(k, 16, 1), _even_share(n, 1024, panel)
    else:
        depth = _even_share(k, deepest, piece)
        columns = _even_share(n, min(512, budget // 2 // depth) * is_wide, narrowest)
        columns = min(columns, _round_up(n, panel))
    block_rows = _even_share(m, max(264, budget // 4 // columns), rows) if depth < k else _UNKNOWN
    return Blocking(rows, panel, block_rows, columns, depth, packs, piece, is_prepacked)


class ConstantPacker:
    """Prepacks each constant operand once, however many products use it."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._packed: dict[tuple[View, PackedLayout], Buffer] = {}
        self._room, self._taken = np.empty(0, "uint8"), 0

    def pack(self, a: View, b: View, run: int | None) -> tuple[View, PackedLayout]:
        (m, k), dtype = a.shape[-2:], b.storage.dtype
        problem = MatmulProblem.of(m, b.shape[-1], k, a.strides[-1], *b.strides[-2:])
        layout = choose_blocking(self.target, dtype, problem, run, is_prepacked=True).layout
        if (b, layout) not in self._packed:
            whole, shape = b.storage.origin, [sizes.hint(size) for size in b.shape]
            offset, *steps = (sizes.hint(n) * whole.itemsize for n in (b.offset, *b.strides))
            array = self._in_panels(np.ndarray(shape, whole.dtype, whole, offset, steps), layout)
            self._packed[b, layout] = Buffer(dtype, array.shape, BufferKind.CONSTANT, array)
        storage = self._packed[b, layout]
        return View(storage, b.shape, (*storage.whole().strides[:-1], 0, 0)), layout

    def _in_panels(self, matrices: Array, layout: PackedLayout) -> Array:
        """Each matrix as its blocks of panels, in the order of their use and padded with 0."""
        (*batch, k, n), (panel, block_columns, block_depth) = matrices.shape, layout
        depth, columns = _round_up(k, block_depth), _round_up(n, block_columns)
        padded = matrices.reshape(-1, k, n)
        if (depth, columns) != (k, n):
            padded = np.pad(padded, [(0, 0), (0, depth - k), (0, columns - n)])
        cuts = (depth // block_depth, block_depth, columns // block_columns)
        blocks = padded.reshape(len(padded), *cuts, -1, panel).transpose(0, 3, 1, 4, 2, 5)
        result = self._allocate(blocks.nbytes).view(blocks.dtype).reshape(blocks.shape)
        result[...] = blocks
        return result.reshape(*batch, -1)

    def _allocate(self, size: int) -> Array:
        """Bump-allocates from a few large arrays, which NumPy puts on huge pages."""
        self._taken += size
        if len(self._room) < size + CACHE_LINE:
            self._room = np.empty(max(size, min(4 * self._taken, 2**26)) + CACHE_LINE, "uint8")
        start = -self._room.ctypes.data % CACHE_LINE
        memory, self._room = self._room[start : start + size], self._room[start + size :]
        return memory
