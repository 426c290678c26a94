"""Draws dropout's masks from Paddle's generator, with vectors, and stores them as bits.

Paddle's kernel takes one number of a 64-bit Mersenne Twister for each element, rounds it to a
float32 below 1, and drops the element if that is less than the rate.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from oarlock.artifact import jit
from oarlock.codegen.cpu.body import emit_vector_loop, loop_segments
from oarlock.codegen.cpu.target import host_target
from oarlock.graph import DType
from oarlock.host import abi, eager
from oarlock.host.abi import ENGINE_WORDS
from oarlock.host.kernels import PaddleOp
from oarlock.llvm.builder import WORD, Function, Index, Int, Module, least
from oarlock.llvm.vectors import Pointer, Span, Vector
from oarlock.ops.primitives.randomness import words_for

_Fill: TypeAlias = Callable[[int, int, float], None]  # Takes an address, a count and a rate.

_CHUNK = 4096  # So many flags are made as bytes, and then packed.

# The parameters of `std::mt19937_64`.
_MIDDLE, _LOWER_BITS, _TWIST = 156, 2**31 - 1, 0xB5026F5AA96619E9
_TEMPERING = (
    (Vector.unsigned_shift, 29, 0x5555555555555555),
    (Vector.__lshift__, 17, 0x71D67FFFEDA60000),
    (Vector.__lshift__, 37, 0xFFF7EEE000000000),
    (Vector.unsigned_shift, 43, -1),
)


def _draw_masks(*requests: tuple[int, float]) -> list[Any]:
    """A vector of words for each count and rate, drawn in order."""
    fill, masks = _chosen_fill(), []
    for count, rate in requests:
        masks.append(words := eager.filled([words_for(count)], 0, DType.INT32))
        if not 0 <= rate <= 1:
            raise ValueError("the rate of dropout must be between 0 and 1")
        fill(words.data_ptr(), count, rate)
    return masks


DRAW_MASKS = PaddleOp("dropout_masks", _draw_masks, is_ordered=True)


@cache
def _chosen_fill() -> _Fill:
    """The routine that fills masks: native code, if it draws just what this Paddle does."""
    if not abi.GENERATOR():
        return _fill_eagerly
    address = abi.generator_address()
    fill, count, outcomes = partial(_fill_natively, _routine(), address), 2 * ENGINE_WORDS + 5, []
    for candidate in (fill, _fill_eagerly):
        with eager.generators_restored():
            words = np.zeros(words_for(count), np.int32)
            candidate(words.ctypes.data, count, 0.3)
            outcomes.append((words.tolist(), eager.dropout_mask(count, 0.5).tolist()))
    return fill if outcomes[0] == outcomes[1] else _fill_eagerly


def _fill_eagerly(address: int, count: int, rate: float) -> None:
    bits = np.packbits(eager.dropout_mask(count, rate), bitorder="little")
    ctypes.memmove(address, bits.ctypes.data, bits.size)


def _fill_natively(routine: Any, source: int, address: int, count: int, rate: float) -> None:
    if (threshold := _least_kept(rate)) is not None:
        routine(source, address, count, threshold)


@lru_cache(maxsize=64)
def _least_kept(rate: float) -> int | None:
    """The least random number that keeps an element. None at a rate of 1, which draws nothing."""
    if np.float32(rate) == 1:
        return None
    limit = np.float32(rate) * np.float32(2.0**64)
    halfway = math.ceil((float(np.nextafter(limit, np.float32(0))) + float(limit)) / 2)
    return halfway + int(np.float32(halfway) < limit)


def _routine() -> Callable[[int, int, int, int], None]:
    """Compiles the mask routine. It keeps the GIL, so no other thread draws or swaps the engine."""
    module = Module(host_target())
    _write_routine(module.function("draw_mask", ["i64"] * 4))
    code = jit.object_code(str(module), module.target, optimise=True)
    library = jit.keep_forever(jit.link([code], {}, ["draw_mask"]))
    return ctypes.PYFUNCTYPE(None, *[ctypes.c_uint64] * 4)(library["draw_mask"])


def _write_routine(function: Function) -> None:
    source, mask, count, threshold = function.integers()
    state = source[abi.STATES] + source[abi.CURRENT_INDEX] * (abi.STATE_WORDS * WORD)
    engine = state[abi.ENGINE]
    numbers = Pointer(function, DType.INT64, engine.pointer())
    flags = Pointer(function, DType.BOOL, function.alloca(_CHUNK // WORD).pointer())
    register = function.module.target.width(DType.INT64)

    def run(_: Index, carried: list[Int], size: Index) -> Sequence[Int]:
        """Makes flags until the chunk is full or the engine's words are used up."""
        done, position = carried
        is_spent = (position >= ENGINE_WORDS) & (done < size)
        with function.when(is_spent):
            _twist(numbers, register)
        position = is_spent.select(0, position)
        length = least(size - done, ENGINE_WORDS - position)

        def step(at: Index, span: Span) -> None:
            number = _tempered((numbers + position + at).load(span))
            kept = number.unsigned_at_least(Vector.of(threshold))
            (flags + done + at).store(kept, span)

        emit_vector_loop(function, loop_segments(length, register, register), step)
        return done + length, position + length

    def chunk(first: Index, carried: list[Int]) -> Sequence[Int]:
        size, runs = least(count - first, _CHUNK), _CHUNK // ENGINE_WORDS + 2
        start = [function.integer(0), *carried]
        _, position = function.for_carried(0, runs, 1, start, lambda i, both: run(i, both, size))

        def pack(at: Index) -> None:
            is_drawn = Span(64, least(size - at, 64)).mask(function)
            mask[(first + at) // 64] = ((flags + at).load(Span(64, 64)) & is_drawn).bits()

        function.for_range(0, size, 64, pack)
        return [position]

    (engine[ENGINE_WORDS],) = function.for_carried(0, count, _CHUNK, [engine[ENGINE_WORDS]], chunk)
    function.ret()


def _twist(numbers: Pointer, lanes: int) -> None:
    """Replaces each word of the engine, from itself, the next and the one halfway round."""

    def step(start: int, at: Index, span: Span) -> None:
        offsets = (start, (start + 1) % ENGINE_WORDS, (start + _MIDDLE) % ENGINE_WORDS)
        word, following, opposite = ((numbers + at + offset).load(span) for offset in offsets)
        joined = (word & ~_LOWER_BITS) | (following & _LOWER_BITS)
        shifted = opposite ^ joined.unsigned_shift(1)
        is_even = (following & 1).equals(0)
        (numbers + at + start).store(is_even.select(shifted, shifted ^ _TWIST), span)

    last = ENGINE_WORDS - 1
    for start, stop in ((0, _MIDDLE), (_MIDDLE, last), (last, ENGINE_WORDS)):
        emit_vector_loop(
            numbers.function, loop_segments(stop - start, lanes, lanes), partial(step, start)
        )


def _tempered(number: Vector) -> Vector:
    for shift, distance, mask in _TEMPERING:
        number = number ^ (shift(number, distance) & mask)
    return number
