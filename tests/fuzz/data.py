"""The numbers in a program's arguments and weights."""

import zlib

import numpy as np
import paddle

ZEROS = ("sparse", "hole", "blank")
"""Patterns of exact zeros: most elements, a box, and everything at one call."""
OUTLIERS = {"outlier": (8192, -9999, 2**20), "fill": (-9999, 1e8, -1e15, 1e30)}
"""Patterns that give one element such a value."""
FINE = "fine"
"""All bits are in use, as in learnt weights. Only such filters take Winograd's form."""
STRAY = "stray"
"""At one call, the last index is out of range."""
_NOT_FINITE = (np.nan, np.inf, -np.inf)


def _box(draw, shape):
    """A subscript that takes about half of up to two axes, and all of the others."""
    box = [slice(None)] * len(shape)
    images = [(2, 3), (2, 3), (1, 2)][draw.integers(3)]
    for axis in images if len(shape) == 4 else draw.permutation(len(shape))[:2]:
        start = draw.integers(shape[axis] // 2 + 1)
        box[axis] = slice(start, start + shape[axis] // 2 + 1)
    return tuple(box)


def _apply_pattern(numbers, given, draw, is_odd_call):
    pattern = given.pattern
    if pattern == "sparse":
        numbers[draw.random(numbers.shape) < 0.85] = 0
    elif pattern == "hole":
        if given.dtype == "bool":
            numbers[...] = True
        numbers[_box(draw, numbers.shape)] = 0
    elif pattern == "blank" and is_odd_call:
        numbers[...] = 0
    elif pattern == FINE:
        numbers[...] = draw.normal(0, 0.25, numbers.shape)
    elif pattern == STRAY and is_odd_call:
        numbers.flat[-1] = 1_000_000
    elif pattern in OUTLIERS:
        values = _NOT_FINITE if given.is_wild else OUTLIERS[pattern]
        numbers.flat[draw.integers(numbers.size)] = draw.choice(values)


def tensor_for(name, given, call, seed, needs_gradient):
    """Floats are multiples of a quarter, so ties are common and most sums are exact."""
    key = zlib.crc32(name.encode())
    draw = np.random.default_rng([seed, call, key])
    low, high = (0, given.below) if given.below else (0, 2) if given.dtype == "bool" else (-6, 7)
    numbers = draw.integers(low, high, given.shapes[call])
    is_float = given.dtype.startswith("float")
    numbers = np.asarray(numbers / 4 if is_float else numbers, given.dtype)
    if given.is_wild and given.pattern not in OUTLIERS:
        wild = draw.choice(_NOT_FINITE, numbers.shape).astype(given.dtype)
        numbers = np.where(draw.random(numbers.shape) < 0.1, wild, numbers)
    if numbers.size:
        _apply_pattern(numbers, given, draw, (seed + key) % len(given.shapes) == call)
    tensor = paddle.to_tensor(numbers)
    tensor.stop_gradient = not (is_float and needs_gradient)
    return tensor
