"""The microkernels of a matrix product: a register tile, packing and prefetching."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from oarlock.graph import DType
from oarlock.llvm.builder import Function, Index, Int, Module, dot, greatest, least, unravel
from oarlock.llvm.vectors import Pointer, Span, Vector
from oarlock.schedule.target import CACHE_LINE


def call_shared(
    function: Function, write: Callable[..., None], *arguments: Pointer | Index
) -> None:
    """Calls a function whose body is `write(function, *arguments)`, with plain ints built in."""
    pattern = [
        a if isinstance(a, int) else a.dtype if isinstance(a, Pointer) else None for a in arguments
    ]
    name = function.module.once(_specialise, write, *pattern)
    function.invoke("i64", name, [a for a in arguments if not isinstance(a, int)])


def _specialise(module: Module, write: Callable[..., None], *pattern: Hashable) -> str:
    types = ["i64" if item is None else "ptr" for item in pattern if not isinstance(item, int)]
    function = module.function(module.fresh_name(write.__name__), types)
    names = iter(function.parameters)
    arguments: list[Any] = []
    for item in pattern:
        if isinstance(item, DType):
            arguments.append(Pointer(function, item, next(names)))
        else:
            arguments.append(Int(function, next(names)) if item is None else item)
    write(function, *arguments)
    function.ret()
    return function.name


def tile(
    function: Function,
    rows: int,
    vectors: int,
    depth: Index,
    b: Pointer,
    b_step: Index,
    c: Pointer,
    c_row: int,
    first: Index,
    ahead: Pointer,
    ahead_step: Index,
    piece: int,
    *left: Any,
) -> None:
    """`c = a @ b`, or `c += a @ b` if `first` is not 0, for `rows` by `vectors` registers.

    With no `piece`, `left` is `a` and its strides by row and by step. Otherwise it is the start
    of each row, and then the size and stride of each axis that its steps run over; the tile takes
    those from `first` on, a piece at a time. Meanwhile it fetches from `ahead`.
    """
    width = function.module.target.width(b.dtype)
    span = Span(width, width)
    # A small tile keeps several sums of each result, or it would wait for every multiply-add.
    ways, length = max(1, 8 // (rows * vectors)), piece or depth
    ways = ways if isinstance(length, int) and length % ways == 0 else 1
    size = rows * vectors

    def sweep(
        starts: list[Pointer], a_step: Index, done: Index, sums: list[Vector]
    ) -> list[Vector]:
        panel, wanted = b + done * b_step, ahead + done * ahead_step

        def step(at: Index, sums: list[Vector]) -> list[Vector]:
            if ahead_step != 0:
                (wanted + at * ahead_step).prefetch()
            for way in range(ways):
                k = at + way
                right = [(panel + k * b_step + j * width).load(span) for j in range(vectors)]
                for row, start in enumerate(starts):
                    factor = (start + k * a_step).load().spread(width)
                    for j in range(vectors):
                        slot = way * size + row * vectors + j
                        sums[slot] = factor.apply("fmuladd", right[j], sums[slot])
            return sums

        return function.for_carried(0, length, ways, sums, step)

    def sweep_piece(done: Index, sums: list[Vector]) -> list[Vector]:
        offset = dot(unravel(first + done, left[rows::2]), left[rows + 1 :: 2])
        return sweep([start + offset for start in left[:rows]], 1, done, sums)

    sums = [Vector.literal(function, b.dtype, 0, width)] * size * ways
    if piece:
        sums = function.for_carried(0, depth, piece, sums, sweep_piece)
    else:
        a, a_row, a_step = left
        sums = sweep([a + row * a_row for row in range(rows)], a_step, 0, sums)
    sums = [sum(sums[at + size :: size], sums[at]) for at in range(size)]
    places = [c + (row * c_row + j * width) for row in range(rows) for j in range(vectors)]
    if first != 0:
        with function.when(function.integer(first).differs(0)):
            for place, total in zip(places, sums, strict=True):
                place.store(place.load(span) + total, span)
            function.ret()
    for place, total in zip(places, sums, strict=True):
        place.store(total, span)


def pack_panels(
    function: Function,
    panel: int,
    count: Index,
    depth: Index,
    source: Pointer,
    step: Index,
    across: Index,
    packed: Pointer,
    panel_step: int,
) -> None:
    """Copies `count` panels, each `depth` steps of `panel` elements, to where each is dense."""
    width = function.module.target.width(source.dtype)
    span = Span.covering(panel if across == 1 else min(panel, width))

    def copy(k: Index, number: Index) -> None:
        for j in range(0, panel, span.width):
            part = Span(span.width, min(span.width, panel - j))
            lanes = (source + (k * step + (number * panel + j) * across)).load(part, across)
            (packed + (number * panel_step + k * panel + j)).store(lanes, part)

    def turn(k: Index, j: Index, number: Index) -> None:
        square, corner = Span(width, width), source + (k + (number * panel + j) * across)
        rows = _transposed([(corner + i * across).load(square) for i in range(width)])
        for i, row in enumerate(rows):
            (packed + (number * panel_step + (k + i) * panel + j)).store(row, square)

    def turn_panel(number: Index) -> None:
        whole = depth - depth % width
        function.for_range(
            0,
            panel,
            width,
            lambda j: function.for_range(0, whole, width, lambda k: turn(k, j, number)),
        )
        function.for_range(whole, depth, 1, lambda k: copy(k, number))

    if step == 1 and across != 1 and panel % width == 0:
        function.for_range(0, count, 1, turn_panel)
    else:
        function.for_range(
            0, depth, 1, lambda k: function.for_range(0, count, 1, lambda n: copy(k, n))
        )


def pack_remainder(
    function: Function,
    panel: int,
    columns: Index,
    depth: Index,
    source: Pointer,
    step: Index,
    across: Index,
    packed: Pointer,
) -> None:
    """Copies fewer columns than a panel has, and fills their last register with zeros."""
    width = function.module.target.width(source.dtype)

    def copy(k: Index) -> None:
        for j in range(0, columns if isinstance(columns, int) else panel, width):
            part = Span(width, greatest(least(columns - j, width), 0))
            lanes = (source + (k * step + j * across)).load(part, across)
            (packed + (k * panel + j)).store(lanes, Span(width, width))

    function.for_range(0, depth, 1, copy)


def prefetch(function: Function, start: Pointer, runs: Index, stride: Index, length: int) -> None:
    """Prefetches so many runs of `length` elements, which need not exist."""
    line = CACHE_LINE // start.dtype.itemsize

    def fetch(run: Index) -> None:
        function.for_range(0, length, line, lambda at: (start + run * stride + at).prefetch())

    function.for_range(0, runs, 1, fetch)


def _transposed(rows: Sequence[Vector]) -> list[Vector]:
    """Transposes a square in registers, by swapping ever smaller blocks across its diagonal."""
    rows, width = list(rows), len(rows)
    block = width // 2
    while block:
        upper = [lane + width - block if lane & block else lane for lane in range(width)]
        lower = [lane + block for lane in upper]
        for i in range(width):
            if not i & block:
                pair = rows[i], rows[i + block]
                rows[i], rows[i + block] = (pair[0].shuffle(s, pair[1]) for s in (upper, lower))
        block //= 2
    return rows
