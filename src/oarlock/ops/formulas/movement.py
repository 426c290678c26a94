"""Ops that rearrange, join, cut and repeat tensors."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from oarlock.graph import Size, Value, current_builder, sizes
from oarlock.ops import primitives as p
from oarlock.ops.formulas.arguments import (
    as_axis,
    as_constant,
    as_items,
    as_number,
    as_size,
    as_sizes,
    at_least,
    same,
    static,
)
from oarlock.ops.formulas.idioms import along, drop_axes, flat, insert_axis, narrow, replaced
from oarlock.ops.primitives.sequences import backwards
from oarlock.ops.registry import SAFE, SAFE_IF_FITTING, TOTAL, define, formula, only_if


def _with_rest(parts: Sequence[Size], rest: Size) -> list[Size]:
    return [rest if part == -1 else part for part in parts]


@formula("reshape", safety=SAFE | TOTAL, is_window=True, is_reshape=True, copies_if_needed=True)
@formula("view_shape", safety=SAFE_IF_FITTING, is_window=True, is_reshape=True)
def reshape(x: Value, shape: Any) -> Value:
    wanted = as_sizes(shape, low=1)
    if 0 not in x.shape:
        only_if(0 not in wanted[x.rank :])
        wanted = [x.shape[axis] if size == 0 else size for axis, size in enumerate(wanted)]
    if -1 in wanted:
        given, total = -sizes.product(wanted), sizes.product(x.shape)
        # Eager cancels an empty axis too: [0, 5, 8] as [0, -1] is [0, 40].
        cancels = sizes.symbols_in(given) <= set(current_builder().graph.body.binds)
        cancels = cancels and given != 0 and total // given * given == total
        only_if(at_least(given, 0 if cancels else 1))
        wanted = _with_rest(wanted, total // given)
    return p.reshape(x, wanted)


@formula(
    "flatten",
    safety=SAFE_IF_FITTING | TOTAL,
    is_window=True,
    is_reshape=True,
    copies_if_needed=True,
)
def flatten(x: Value, start_axis: Any, stop_axis: Any) -> Value:
    start, stop = as_axis(start_axis, x.rank), as_axis(stop_axis, x.rank) + 1
    return p.reshape(x, (*x.shape[:start], sizes.product(x.shape[start:stop]), *x.shape[stop:]))


@formula("squeeze", safety=SAFE | TOTAL, is_window=True, is_reshape=True)
def squeeze(x: Value, axis: Any) -> Value:
    axes = [as_axis(item, x.rank) for item in as_items(axis)] or range(x.rank)
    return drop_axes(x, [axis for axis in axes if x.rank and same(x.shape[axis], 1)])


@formula("unsqueeze", safety=SAFE | TOTAL, is_window=True, is_reshape=True)
def unsqueeze(x: Value, axis: Any) -> Value:
    for item in as_items(axis):
        x = insert_axis(x, as_axis(item, x.rank + 1))
    return x


@formula("transpose", safety=SAFE | TOTAL, is_window=True)
def transpose(x: Value, perm: Any) -> Value:
    return p.transpose(x, [as_axis(axis, x.rank) for axis in as_items(perm)])


@formula("expand", safety=SAFE | TOTAL)
def expand(x: Value, shape: Any) -> Value:
    wanted = as_sizes(shape)
    padded = (1,) * (len(wanted) - x.rank) + x.shape
    only_if(len(padded) == len(wanted))
    return p.broadcast(x, [a if b == -1 else b for a, b in zip(padded, wanted, strict=True)])


@formula("expand_as", safety=SAFE_IF_FITTING)
def expand_as(x: Value, y: Value | None, target_shape: Any = None) -> Value:
    return expand(x, target_shape) if y is None else p.broadcast(x, y.shape)


@formula("broadcast_tensors", safety=SAFE_IF_FITTING)
def broadcast_tensors(inputs: list[Value]) -> list[Value]:
    shape = p.broadcast_shapes(*(x.shape for x in inputs))
    return [p.broadcast(x, shape) for x in inputs]


@formula("meshgrid", safety=SAFE_IF_FITTING)
def meshgrid(inputs: list[Value]) -> list[Value]:
    return broadcast_tensors([along(x, axis, len(inputs)) for axis, x in enumerate(inputs)])


def repeated(x: Value, axis: int, times: Size, each: bool) -> Value:
    if times == 1:
        return x
    size, spread = x.shape[axis], insert_axis(x, axis + each)
    spread = p.broadcast(spread, replaced(spread.shape, axis + each, times))
    return p.reshape(spread, replaced(x.shape, axis, size * times))


@formula("tile", safety=SAFE | TOTAL)
def tile(x: Value, repeat_times: Any) -> Value:
    times = as_sizes(repeat_times)
    x = p.reshape(x, (1,) * (len(times) - x.rank) + x.shape)
    for axis, count in enumerate(times, x.rank - len(times)):
        x = repeated(x, axis, count, each=False)
    return x


@formula("repeat_interleave", safety=SAFE_IF_FITTING)
def repeat_interleave(x: Value, repeats: Any, axis: Any, output_size: Any = -1) -> Value:
    only_if(x.rank > 0)
    axis, repeats, promised = as_axis(axis, x.rank), as_size(repeats), as_size(output_size, -1)
    only_if(promised == -1 or same(promised, x.shape[axis] * repeats))
    return repeated(x, axis, repeats, each=True)


@formula("concat", safety=SAFE_IF_FITTING | TOTAL)
def concat(x: list[Value], axis: Any) -> Value:
    return p.concat(x, as_axis(axis, x[0].rank))


@formula("stack", safety=SAFE | TOTAL)
def stack(x: list[Value], axis: Any) -> Value:
    axis = as_axis(axis, x[0].rank + 1)
    return p.concat([insert_axis(part, axis) for part in x], axis)


@formula("split", safety=SAFE | TOTAL)
def split(x: Value, sections: Any, axis: Any) -> list[Value]:
    axis, lengths = as_axis(axis, x.rank), as_sizes(sections)
    lengths = _with_rest(lengths, x.shape[axis] - sum(lengths) - 1)
    only_if(same(sum(lengths), x.shape[axis]) and all(at_least(length, 0) for length in lengths))
    parts: list[Value] = []
    start: Size = 0
    for length in lengths:
        parts.append(narrow(x, axis, start, length))
        start += length
    return parts


@formula("split_with_num", safety=SAFE | TOTAL)
def split_with_num(x: Value, num: Any, axis: Any) -> list[Value]:
    count = as_constant(num)
    return split(x, [x.shape[as_axis(axis, x.rank)] // count] * count, axis)


@formula("unbind", safety=SAFE_IF_FITTING | TOTAL, is_window=True)
@formula("unstack", safety=SAFE_IF_FITTING)
def unbind(x: Value, axis: Any, num: Any = None) -> list[Value]:
    axis = as_axis(axis, x.rank)
    count = as_constant(x.shape[axis])
    return [drop_axes(narrow(x, axis, index, 1), [axis]) for index in range(count)]


@formula("flip", safety=SAFE | TOTAL)
@formula("reverse")
def flip(x: Value, axis: Any) -> Value:
    for each in {as_axis(item, x.rank) for item in as_items(axis) if x.rank}:
        x = backwards(x, each)
    return x


@formula("roll", safety=SAFE | TOTAL)
def roll(x: Value, shifts: Any, axis: Any = None) -> Value:
    if not as_items(axis):
        return p.reshape(roll(flat(x), shifts, [0]), x.shape)
    for shift, item in zip(as_sizes(shifts, low=-math.inf), as_items(axis), strict=True):
        each = as_axis(item, x.rank)
        size = x.shape[each]
        moved = shift % sizes.maximum(size, 1)
        parts = [narrow(x, each, size - moved, moved), narrow(x, each, 0, size - moved)]
        x = p.concat(parts, each)
    return x


def _padded(x: Value, axis: int, before: Size, after: Size, mode: str, value: Any) -> Value:
    size = x.shape[axis]
    if not (at_least(before, 0) and at_least(after, 0)):  # A negative width cuts.
        start, stop = sizes.maximum(-before, 0), size + sizes.minimum(after, 0)
        only_if(mode == "constant" and at_least(stop - start, 1))
        x = narrow(x, axis, start, stop - start)
        return _padded(x, axis, before + start, after + size - stop, mode, value)

    def edge(length: Size, is_before: bool) -> Value:
        shape = replaced(x.shape, axis, length)
        if mode == "constant":
            return p.broadcast(as_number(value, x.dtype), shape)
        only_if(at_least(size, {"replicate": 1, "circular": length, "reflect": length + 1}[mode]))
        if mode == "replicate":
            return p.broadcast(narrow(x, axis, 0 if is_before else size - 1, 1), shape)
        if mode == "circular":
            return narrow(x, axis, size - length if is_before else 0, length)
        return narrow(x, axis, length if is_before else size - 2, length, -1)

    first = [edge(before, True)] if before != 0 else []
    return p.concat([*first, x, *([edge(after, False)] if after != 0 else [])], axis)


@formula("pad", safety=SAFE_IF_FITTING)
def pad(x: Value, paddings: Any, pad_value: Any) -> Value:
    widths = as_sizes(paddings)
    only_if(all(at_least(width, 0) for width in widths))
    for axis in range(x.rank):
        x = _padded(x, axis, widths[2 * axis], widths[2 * axis + 1], "constant", pad_value)
    return x


@formula("pad3d", safety=SAFE_IF_FITTING)
def pad3d(x: Value, paddings: Any, mode: str, pad_value: Any, data_format: str) -> Value:
    widths, last = as_sizes(paddings), 3 if data_format.endswith("C") else 4
    for step in range(3):
        x = _padded(x, last - step, widths[2 * step], widths[2 * step + 1], mode, pad_value)
    return x


def _channels_first(x: Value, layout: str) -> Value:
    return p.transpose(x, [0, 3, 1, 2]) if layout.endswith("C") else x


def _channels_back(x: Value, layout: str) -> Value:
    return p.transpose(x, [0, 2, 3, 1]) if layout.endswith("C") else x


@formula("pixel_shuffle", safety=SAFE_IF_FITTING)
def pixel_shuffle(x: Value, factor: int, data_format: str) -> Value:
    x = _channels_first(x, data_format)
    batch, channels, height, width = x.shape
    channels //= static(factor) * factor
    blocks = p.reshape(x, (batch, channels, factor, factor, height, width))
    spread = p.transpose(blocks, [0, 1, 4, 2, 5, 3])
    shape = (batch, channels, height * factor, width * factor)
    return _channels_back(p.reshape(spread, shape), data_format)


@formula("pixel_unshuffle", safety=SAFE_IF_FITTING)
def pixel_unshuffle(x: Value, factor: int, data_format: str) -> Value:
    x = _channels_first(x, data_format)
    batch, channels, height, width = x.shape
    height, width = height // static(factor), width // factor
    blocks = p.reshape(x, (batch, channels, height, factor, width, factor))
    gathered = p.transpose(blocks, [0, 1, 3, 5, 2, 4])
    shape = (batch, channels * factor * factor, height, width)
    return _channels_back(p.reshape(gathered, shape), data_format)


@formula("channel_shuffle", safety=SAFE_IF_FITTING)
def channel_shuffle(x: Value, groups: int, data_format: str) -> Value:
    x = _channels_first(x, data_format)
    grouped = p.reshape(x, replaced(x.shape, 1, static(groups), x.shape[1] // groups))
    return _channels_back(p.reshape(p.transpose(grouped, [0, 2, 1, 3, 4]), x.shape), data_format)


@formula("temporal_shift", safety=SAFE_IF_FITTING)
def temporal_shift(x: Value, segments: int, shift_ratio: Any, data_format: str) -> Value:
    """Some channels come from the frame before, and as many from the frame after."""
    x = _channels_first(x, data_format)
    clips = p.reshape(x, replaced(x.shape, 0, x.shape[0] // static(segments), segments))
    channels, ratio = static(x.shape[1]), np.float32(as_constant(shift_ratio))
    ends = [0, int(np.float32(channels) * ratio), int(np.float32(2 * channels) * ratio), channels]
    only_if(ends == sorted(ends))
    parts = [narrow(clips, 2, start, stop - start) for start, stop in pairwise(ends)]
    parts[0] = narrow(_padded(parts[0], 1, 1, 0, "constant", 0), 1, 0, segments)
    parts[1] = narrow(_padded(parts[1], 1, 0, 1, "constant", 0), 1, 1, segments)
    return _channels_back(p.reshape(p.concat(parts, 2), x.shape), data_format)


define("Tensor.detach", "Tensor._tensor_use_gpudnn", is_window=True, is_reshape=True)
define("index_select_strided", "as_strided", "tensor_unfold", is_window=True)
define("as_real", "as_complex", safety=SAFE | TOTAL, is_window=True)
define("view_dtype", safety=SAFE, is_window=True)
