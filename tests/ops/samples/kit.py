"""What a sample is, and the shapes, dtypes and options that many of them share."""

import inspect
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle

FLOATS = ("float32", "float64")
INTEGERS = ("int32", "int64")
NUMBERS = FLOATS + INTEGERS
BITS = (*INTEGERS, "bool")
ALL = (*NUMBERS, "bool")

# In a shape, N and M are sizes that also get tried as symbols.
N, M = 7, 11
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, -3.0, 6.0, 100.0, -100.0]


@dataclass(frozen=True)
class Index:
    """An int64 tensor of numbers in `low..high - 1`, or with `unique`, of different ones."""

    shape: tuple
    high: int
    low: int = 0
    unique: bool = False


@dataclass(frozen=True)
class Mask:
    shape: tuple


@dataclass(frozen=True)
class Sample:
    """A tuple among `arguments` is the shape of a tensor of the dtype under test."""

    function: object
    arguments: tuple
    dtypes: tuple = FLOATS
    special: bool = True  # Eager's answer for NaN and infinities is worth matching.
    free: bool = True  # Paddle's Python does not read the sizes, so they can be symbols.
    empty: bool = True
    gradient: bool = True
    strided: bool = True
    tolerance: float | None = None

    def __repr__(self):
        if self.function.__name__ != "<lambda>":
            return f"{self.function.__name__}{self.arguments}"
        code = inspect.unwrap(self.function).__code__
        return f"{Path(code.co_filename).stem}:{code.co_firstlineno}"

    def make(self, dtype, sizes=None, special=False, seed=0):
        random = np.random.default_rng(seed)

        def one(spec):
            if not isinstance(spec, tuple | Index | Mask):
                return spec
            shape = [(sizes or {}).get(n, n) for n in getattr(spec, "shape", spec)]
            if isinstance(spec, Index) and spec.unique:
                return paddle.to_tensor(random.permutation(spec.high)[: shape[0]])
            if isinstance(spec, Index):
                return paddle.to_tensor(np.asarray(random.integers(spec.low, spec.high, shape)))
            if isinstance(spec, Mask) or dtype == "bool":
                return paddle.to_tensor(np.asarray(random.random(shape) < 0.5))
            if dtype in INTEGERS:
                values = random.integers(1, 9, shape) * random.choice([-1, 1], shape)
            else:
                values = random.choice(SPECIAL, shape) if special else random.normal(0, 2, shape)
            return paddle.to_tensor(np.asarray(values, dtype))

        return [one(spec) for spec in self.arguments]


def sample(function, *arguments, **options):
    return Sample(function, arguments or ((N, M),), **options)


def each(functions, *arguments, **options):
    return [sample(function, *arguments, **options) for function in functions]


def named(module, names):
    return [getattr(module, name) for name in names.split()]


PAIR = ((N, M), (M,))
IMAGE = (N, 4, 6, M)
PLAIN = {"special": False}
FIXED = {"free": False, "empty": False}
