"""Generates the kernel of a matrix product with its fused elementwise epilogue.

A block of the right operand stays in the second-level cache while strips of a few rows of the
left one pass over it, a register tile at a time. Each finished strip goes through the
epilogue while it is still in the first-level cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from oarlock.codegen.cpu.blocking import (
    FEW_ROWS,
    STRIPS_PACKED,
    Blocking,
    MatmulProblem,
    choose_blocking,
)
from oarlock.codegen.cpu.body import cost_of, emit_epilogue, loop_segments, registers_a_step
from oarlock.codegen.cpu.frame import KernelFrame, KernelRoutine, Schedule
from oarlock.codegen.cpu.tiles import call_shared, pack_panels, pack_remainder, prefetch, tile
from oarlock.llvm.builder import Flag, Index, Int, Module, dot, greatest, least, unravel
from oarlock.llvm.vectors import Pointer
from oarlock.ops import primitives as p
from oarlock.schedule.fusion import AxisKind
from oarlock.schedule.kernel import DimArg, Kernel
from oarlock.schedule.operands import MatmulOperandLayout
from oarlock.schedule.target import CACHE_LINE, Target

_MOST_PREFETCHED = 32 * CACHE_LINE  # At a time. More would wait for the first to arrive.


@dataclass(frozen=True)
class MatmulVariant:
    """The choices for products of at most so many rows."""

    most_rows: float
    blocking: Blocking
    lanes: int  # Of the epilogue.
    cuts_columns: bool  # Threads share out the columns, and not the rows.
    cuts_each_matrix: bool  # They share out the rows of each matrix, and not of the whole batch.


@dataclass(frozen=True)
class MatmulSchedule(Schedule):
    variants: tuple[MatmulVariant, ...]  # The first that has room for the rows runs.


def matmul_schedules(kernel: Kernel, target: Target) -> Iterator[MatmulSchedule]:
    """The blocks for the cache and then for a quarter of it, each cut for threads in both ways."""
    for cache_bytes in (target.cache_bytes, target.cache_bytes // 4):
        variants = tuple(_variants(kernel, replace(target, cache_bytes=cache_bytes)))
        yield MatmulSchedule(variants)
        yield MatmulSchedule(tuple(replace(x, cuts_columns=not x.cuts_columns) for x in variants))
        if variants[0].blocking.is_prepacked:  # The operand is stored in these very blocks.
            return


def _product_in(kernel: Kernel) -> int:
    return [inst.op for inst in kernel.instructions].index(p.matmul)


def _variants(kernel: Kernel, target: Target) -> Iterator[MatmulVariant]:
    inst, (column_axis,) = kernel.instructions[_product_in(kernel)], kernel.axes(AxisKind.COLUMN)
    row_sizes: list[Any] = [kernel.shape[axis] for axis in kernel.axes(AxisKind.ROW)]
    m = math.inf if any(isinstance(n, DimArg) for n in row_sizes) else math.prod(row_sizes)
    form: MatmulOperandLayout = dict(inst.attrs)["form"]
    n, b_across = kernel.shape[column_axis], kernel.places[inst.places[1]].strides[column_axis]
    step = target.width(inst.dtype) * registers_a_step(sum(map(cost_of, kernel.instructions)))
    is_plain = form.prepacked is None and form.run is None
    # An unknown number of rows gets the code for one row and for a few, as well as for many.
    for rows in (1, FEW_ROWS, m) if m == math.inf and b_across == 1 and is_plain else (m,):
        problem = MatmulProblem.of(rows, n, *inst.extents[:3], b_across)
        plan = choose_blocking(target, inst.dtype, problem, form.run, bool(form.prepacked))
        assert form.prepacked in (None, plan.layout), "the operand is packed for another target"
        lanes = math.gcd(plan.block_columns, step)
        # Threads that share rows keep to their own activations, but each goes over all weights.
        least_wide = max(rows * (8 if plan.is_prepacked else 2), math.lcm(plan.panel, lanes))
        is_wide = n > least_wide if isinstance(n, int) else rows < 64
        # Each thread then reads the rows that are in its own cache.
        by_matrix = form.is_written_by_rows and not is_wide and rows >= 8 * plan.rows
        yield MatmulVariant(rows, plan, lanes, is_wide, by_matrix)


def generate_product(module: Module, kernel: Kernel, schedule: MatmulSchedule) -> KernelRoutine:
    *limited, general = schedule.variants
    sizes = map(max, zip(*(x.blocking.scratch_sizes() for x in schedule.variants), strict=True))
    dtype = kernel.instructions[_product_in(kernel)].dtype
    frame = KernelFrame(module, kernel, schedule, "matmul", [(dtype, size) for size in sizes])
    rows: Any = math.prod(frame.shape[axis] for axis in kernel.axes(AxisKind.ROW))
    for variant in limited:
        with frame.function.when(rows <= variant.most_rows):
            _Product(frame, rows, variant).generate()
            frame.function.ret()
    _Product(frame, rows, general).generate()
    return frame.finish()


class _Product:
    def __init__(self, frame: KernelFrame, m: Index, variant: MatmulVariant) -> None:
        self.frame, self.number, self.m = frame, _product_in(frame.kernel), m
        self.plan, self.lanes = variant.blocking, variant.lanes
        self.kernel, self.function = frame.kernel, frame.function
        inst = self.kernel.instructions[self.number]
        form: MatmulOperandLayout = dict(inst.attrs)["form"]
        self.a_place, self.b_place = inst.places
        (self.column_axis,) = self.kernel.axes(AxisKind.COLUMN)
        self.row_axes = self.kernel.axes(AxisKind.ROW)  # None, for a single row.
        self.width = self.function.module.target.width(inst.dtype)
        self.packed_b, self.packed_a, self.sums = frame.scratch
        self.n = frame.shape[self.column_axis]
        self.k, self.a_step, self.b_step, *layout = frame.numbers(inst.extents)
        # Sizes and strides by turns, if the left operand has several axes of rows or of steps.
        count = 2 * form.row_axes
        self.row_layout, self.step_layout = layout[:count], layout[count:]
        self.a_row = frame.strides[self.a_place][self.row_axes[-1]] if self.row_axes else 0
        self.b_across = frame.strides[self.b_place][self.column_axis]
        self.cuts_columns = variant.cuts_columns and frame.is_parallel
        self.cuts_each_matrix = variant.cuts_each_matrix

    def generate(self) -> None:
        self.frame.sweep(self.kernel.axes(AxisKind.BATCH), {}, self.matrix)

    def matrix(self, batch: dict[int, Index]) -> None:
        function, plan, frame = self.function, self.plan, self.frame
        outer, unit = {} if self.cuts_each_matrix else batch, math.lcm(plan.panel, self.lanes)
        top, bottom = (
            (0, self.m) if self.cuts_columns else frame.thread_range(outer, self.m, plan.rows)
        )
        first, last = frame.thread_range(batch, self.n, unit) if self.cuts_columns else (0, self.n)

        def columns(start: Index) -> None:
            left, count = start, _extent(self.n, start, plan.block_columns)
            if self.cuts_columns:
                left = greatest(start, first)
                count = least(start + plan.block_columns, last) - left

            def rows(top: Index, bottom: Index) -> None:
                part = partial(self.block, batch, top, bottom, left, count)
                # Even a sum of nothing has to be written.
                function.for_range(0, greatest(self.k, 1), plan.block_depth, part)

            if plan.is_split:
                step = plan.block_rows
                function.for_range(
                    top, bottom, step, lambda row: rows(row, least(row + step, bottom))
                )
            else:
                rows(top, bottom)

        with function.when(first < last if self.cuts_columns else top < bottom):
            function.for_range(
                first - first % plan.block_columns, last, plan.block_columns, columns
            )

    def block(
        self,
        batch: dict[int, Index],
        top: Index,
        bottom: Index,
        left: Index,
        columns: Index,
        k: Index,
    ) -> None:
        function, plan = self.function, self.plan
        depth = _extent(self.k, k, plan.block_depth)
        a, b = (self.frame.locate(place, batch) for place in (self.a_place, self.b_place))
        b = b + self.right_offset(k, left)
        panels = self.prepare_right(b, columns, depth)
        look_ahead = self.look_ahead(b, left, k, bottom - top)

        def strip(row: Index) -> None:
            rows = least(bottom - row, plan.rows) if self.heights() != [plan.rows] else plan.rows
            sums = self.sums + ((row - top) * plan.sums_row if plan.is_split else 0)

            def finish(i: Index) -> None:
                self.finish_row(batch, row + i, left, columns, sums + i * plan.sums_row)

            ahead = self.share_of_next_block(b, row - top, bottom - top)
            if plan.is_split and self.a_step not in (0, 1) and not plan.is_prepacked:
                deeper = a + (row * self.a_row + (k + plan.block_depth) * self.a_step)
                ahead = _Ahead(deeper, 0, self.a_step)
            for height in self.heights():
                has_height = rows.equals(height) if isinstance(rows, Int) else rows == height
                with function.when(has_height):
                    operand = self.left_strip(a, row, height, k, depth, top, bottom)
                    for run in panels:
                        self.multiply_panels(
                            operand, run, sums, height, depth, k, look_ahead, ahead
                        )
            with function.when(k + plan.block_depth >= self.k):
                function.for_range(0, rows, 1, finish)

        function.for_range(top, bottom, plan.rows, strip)

    def right_offset(self, k: Index, left: Index) -> Index:
        """The offset of the right operand's block that starts at step `k` and column `left`."""
        plan = self.plan
        if not plan.is_prepacked:
            return k * self.b_step + left * self.b_across
        whole_depth = (self.k + plan.block_depth - 1) // plan.block_depth * plan.block_depth
        within = left % plan.block_columns
        return (left - within) * whole_depth + k * plan.block_columns + within * plan.block_depth

    def look_ahead(self, b: Pointer, left: Index, k: Index, rows: Index) -> Callable[[], None]:
        """The prefetch to emit before each tile, so the next block is cached when it is packed."""
        function, plan = self.function, self.plan
        if not plan.packs_right or 1 not in (self.b_step, self.b_across):
            return lambda: None
        is_deeper = k + plan.block_depth < self.k
        beside = plan.block_columns * self.b_across - k * self.b_step
        start = b + _either(is_deeper, plan.block_depth * self.b_step, beside)
        runs, stride, length = plan.block_depth, self.b_step, plan.block_columns
        if self.b_across != 1:
            runs, stride, length = length, self.b_across, runs
        tiles = greatest(rows // plan.rows, 1) * (plan.block_columns // plan.panel)
        most = max(1, _MOST_PREFETCHED // (length * b.dtype.itemsize))
        share = least(function.integer(runs) // tiles + 1, most)
        stop = _either(is_deeper, runs, _either(left + plan.block_columns < self.n, runs, 0))
        done = function.array([0])

        def fetch() -> None:
            first = done[0]
            with function.when(first < stop):
                call_shared(function, prefetch, start + first * stride, share, stride, length)
                done[0] = first + share

        return fetch

    def share_of_next_block(self, b: Pointer, done: Index, rows: Index) -> _Ahead:
        """A strip's share of the prefetch of the next prepacked block, which follows this one."""
        plan = self.plan
        if not plan.is_prepacked or (isinstance(self.m, int) and not plan.rows < self.m <= 1024):
            return _Ahead(b, 0, 0)
        size = plan.block_depth * plan.block_columns
        strips = (rows + plan.rows - 1) // plan.rows
        start = b + (size + done // plan.rows * size // strips)
        return _Ahead(
            start, plan.block_depth * plan.panel // strips, (strips + plan.panel - 1) // strips
        )

    def heights(self) -> list[int]:
        """The numbers of rows that a strip can have."""
        rows = self.plan.rows
        if not isinstance(self.m, int):
            return list(range(1, rows + 1))
        return sorted({rows, self.m % rows or rows})

    def prepare_right(self, b: Pointer, columns: Index, depth: Index) -> list[_Panels]:
        """Packs what has to be packed, and says where the tiles find their columns."""
        function, plan, panel = self.function, self.plan, self.plan.panel
        packs = plan.packs_right
        count, panel_step = columns // panel, plan.block_depth * panel
        rest = self.n % panel
        vectors = -(-rest // self.width) if isinstance(rest, int) else panel // self.width
        has_rest = _either(columns > count * panel, 1, 0)
        if plan.is_prepacked:
            whole = _Panels(0, count, panel // self.width, b, panel, panel_step)
            last = _Panels(count, has_rest, vectors, b + count * panel_step, panel, 0)
            return [whole] if rest == 0 else [whole, last]
        source = (depth, b, self.b_step, self.b_across)
        if packs and count != 0:
            call_shared(function, pack_panels, panel, count, *source, self.packed_b, panel_step)
        start, step, jump = (self.packed_b, panel, panel_step) if packs else (b, self.b_step, panel)
        panels = [_Panels(0, count, panel // self.width, start, step, jump)]
        if rest == 0:
            return panels
        start = b + count * panel * self.b_across
        if not packs and isinstance(rest, int) and rest % self.width == 0:
            return [*panels, _Panels(count, has_rest, vectors, start, self.b_step, 0)]
        spare = self.packed_b + (count * panel_step if packs else 0)
        with function.when(has_rest > 0):
            call_shared(function, pack_remainder, panel, rest, depth, start, *source[2:], spare)
        return [*panels, _Panels(count, has_rest, vectors, spare, panel, 0)]

    def left_strip(
        self, a: Pointer, row: Index, rows: int, k: Index, depth: Index, top: Index, bottom: Index
    ) -> tuple[Pointer | Index, ...]:
        """The last arguments of `tile`, for the strip at `row` between `top` and `bottom`."""
        if self.step_layout:  # The windows of an image are read where they are.
            shape, strides = self.row_layout[::2], self.row_layout[1::2]
            starts = [a + dot(unravel(row + i, shape), strides) for i in range(rows)]
            return self.plan.piece, *starts, *self.step_layout
        start = a + (row * self.a_row + k * self.a_step)
        return 0, *self.prepare_left(start, rows, row - top, bottom - row, depth)

    def prepare_left(
        self, a: Pointer, rows: int, rows_done: Index, rows_left: Index, depth: Index
    ) -> tuple[Pointer, Index, Index]:
        """Where the tiles find a strip, with its strides by row and by step."""
        function, plan = self.function, self.plan
        # Steps of many cache lines would push the strip out of the cache between two tiles.
        if self.a_step in (0, 1) or plan.block_columns <= plan.panel:
            return a, self.a_row, self.a_step
        source, size = (depth, a, self.a_step, self.a_row), plan.block_depth * rows
        if rows < plan.rows:
            call_shared(function, pack_panels, rows, 1, *source, self.packed_a, size)
            return self.packed_a, 1, rows
        slot = function.integer(rows_done // rows % STRIPS_PACKED)
        with function.when(slot.equals(0)):
            count = least(rows_left // rows, STRIPS_PACKED)
            call_shared(function, pack_panels, rows, count, *source, self.packed_a, size)
        return self.packed_a + slot * size, 1, rows

    def multiply_panels(
        self,
        left: tuple[Pointer | Index, ...],
        run: _Panels,
        sums: Pointer,
        rows: int,
        depth: Index,
        k: Index,
        look_ahead: Callable[[], None],
        ahead: _Ahead,
    ) -> None:
        def one(number: Index) -> None:
            look_ahead()
            right = (run.start + number * run.jump, run.step)
            result = (sums + (run.first + number) * self.plan.panel, self.plan.sums_row, k)
            wanted = (ahead.start + (run.first + number) * ahead.jump, ahead.step)
            sizes = (rows, run.vectors, depth)
            call_shared(self.function, tile, *sizes, *right, *result, *wanted, *left)

        self.function.for_range(0, run.count, 1, one)

    def finish_row(
        self, batch: dict[int, Index], row: Index, left: Index, columns: Index, sums: Pointer
    ) -> None:
        row_indices = unravel(row, [self.frame.shape[axis] for axis in self.row_axes])
        indices = batch | dict(zip(self.row_axes, row_indices, strict=True))
        parts = loop_segments(columns, self.lanes, self.width)
        if isinstance(self.n, int) and self.n % self.lanes == 0:
            parts = parts[:1]
        start = indices | {self.column_axis: left}
        emit_epilogue(self.frame, start, self.column_axis, parts, self.number, sums)


@dataclass(frozen=True)
class _Panels:
    """`count` panels of the right operand, `jump` apart, from panel `first` of the block on."""

    first: Index
    count: Index
    vectors: int
    start: Pointer
    step: Index
    jump: Index


@dataclass(frozen=True)
class _Ahead:
    """The prefetches of a strip's tiles: where each starts, `jump` apart, and its step."""

    start: Pointer
    jump: Index
    step: Index


def _extent(size: Index, start: Index, block: int) -> Index:
    return block if isinstance(size, int) and size % block == 0 else least(size - start, block)


def _either(flag: Flag | bool, chosen: Index, other: Index) -> Index:
    if isinstance(flag, bool):
        return chosen if flag else other
    return flag.select(chosen, other)
