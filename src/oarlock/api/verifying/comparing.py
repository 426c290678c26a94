"""Whether two values are the same up to rounding, and if not, how they differ."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle

from oarlock.host import eager

_TOLERANCES = {"float64": 1e-9, "complex128": 1e-9, "float16": 2e-2, "bfloat16": 4e-2}
_TOLERANCES |= dict.fromkeys(["float32", "complex64", "float"], 1e-4)
_SAMPLE = 32
_JITTER = {"float32": 1e-6, "float64": 2e-15}
_JITTERED_RUNS = 3
_JITTER_MARGIN = 4


class Elements(NamedTuple):
    """A copy of a tensor, an array or a float."""

    array: Any
    dtype: str

    @classmethod
    def of(cls, value: Any) -> "Elements":
        if type(value) is float:  # It may well have come from a float32.
            return cls(np.array(value), "float")
        if not isinstance(value, eager.Tensor):
            return cls(np.array(value), value.dtype.name)
        dtype = str(eager.dtype_of(value.dtype) or value.dtype)
        return cls(
            (value.detach().astype("float32") if dtype == "bfloat16" else value).numpy(), dtype
        )

    @property
    def type(self) -> str:
        return f"{self.dtype}{list(self.array.shape)}"

    def matches(self, other: "Elements") -> bool:
        """Whether the two are equal up to rounding. A sample makes it quick where they are not."""
        if self.dtype != other.dtype or self.array.shape != other.array.shape:
            return False
        step = self.array.size // _SAMPLE + 1
        sample, other_sample = (Elements(x.array.flat[::step], x.dtype) for x in (self, other))
        return not (_wrong(sample, other_sample, 0).any() or _wrong(self, other, 0).any())


def _distances(want: Any, got: Any) -> Any:
    """Elementwise distances: zero for equal infinities or two NaNs, and infinite for one NaN."""
    with np.errstate(all="ignore"):
        gaps = np.abs(want * 1.0 - got * 1.0)
    is_same = (want == got) | ((want != want) & (got != got))
    return np.where(is_same, 0, np.where(gaps > 0, gaps, np.where(np.isnan(gaps), np.inf, 1)))


def _wrong(want: Elements, got: Elements, slack: float) -> Any:
    if np.array_equal(want.array, got.array):
        return np.False_
    sizes = np.nan_to_num(np.abs(want.array * 1.0), posinf=0)
    # The median, since a mask of -1e9 must not excuse all the other elements.
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 0
    allowed = _TOLERANCES.get(want.dtype, 0) * (sizes + typical) + slack
    return _distances(want.array, got.array) > allowed


def jittered(tensor: Any, draws: np.random.Generator) -> Any:
    """A copy whose floats are moved by a few roundings. Whole numbers stay: they may be labels."""
    if (size := _JITTER.get(str(eager.dtype_of(tensor.dtype)))) is None:
        return tensor.detach().clone()
    old = tensor.numpy()
    factor = 1 + size * draws.standard_normal(old.shape) * (old != np.round(old))
    return eager.from_array((old * factor).astype(old.dtype), eager.device_of(tensor))


def sensitivity(
    wanted: Mapping[str, Any], run_jittered: Callable[[np.random.Generator], Mapping[str, Any]]
) -> dict[str, float]:
    """How far rounding in the inputs alone may move each value. No compiler can do better."""
    runs = map(run_jittered, map(np.random.default_rng, range(_JITTERED_RUNS)))
    gaps = [[_distance(want, run.get(name)) for name, want in wanted.items()] for run in runs]
    return dict(zip(wanted, _JITTER_MARGIN * np.max(gaps, axis=0), strict=True))


def _distance(want: Any, got: Any) -> float:
    """The largest finite distance between elements. Zero for values that have none."""
    if type(want) is type(got) is Elements and want.type == got.type:
        return float(np.nan_to_num(_distances(want.array, got.array), posinf=0).max(initial=0))
    return 0.0


def mismatch(want: Any, got: Any, slack: float = 0.0) -> str | None:
    """How `got` differs from eager's `want`. Each is Elements, or a text for any other value."""
    if not (type(want) is type(got) is Elements and want.type == got.type):
        eager_text, text = (f"a {x.type}" if type(x) is Elements else x for x in (want, got))
        return None if eager_text == text else f"eager gives {eager_text}, and compiled {text}"
    wrong = _wrong(want, got, slack)
    if not wrong.any():
        return None
    worst = np.argmax(np.where(wrong, _distances(want.array, got.array), 0))
    index = tuple(map(int, np.unravel_index(worst, wrong.shape)))
    values = f"eager gives {want.array[index]!s}, and compiled {got.array[index]!s}"
    count = f"{wrong.sum():,} of the {wrong.size:,} elements of a {want.type} differ"
    return f"{count}; at {list(index)} {values}" if index else values


def mismatches(
    wanted: Mapping[str, Any], actual: Mapping[str, Any], slack: Mapping[str, float]
) -> dict[str, str]:
    pairs = (
        (name, mismatch(wanted.get(name, "none"), actual.get(name, "none"), slack.get(name, 0)))
        for name in {**wanted, **actual}
    )
    return {name: how for name, how in pairs if how}


def probe_loss(outputs: Mapping[str, Any]) -> Any:
    """A sum with weights that the names fix. Equal ones would hide a softmax's gradient."""
    loss = None
    for name, output in outputs.items():
        if not output.stop_gradient and output.is_floating_point() and 0 not in output.shape:
            draws = np.random.default_rng(zlib.crc32(ascii(name).encode()))
            weights, signs = (
                draws.uniform(0.5, 1.5, output.shape),
                draws.choice([-1, 1], output.shape),
            )
            given = paddle.to_tensor(np.asarray(weights * signs), place=output.place)
            term = (output.astype("float64") * given).sum()
            loss = term if loss is None else loss + term
    return None if loss is None or loss.stop_gradient else loss


def gradient_elements(tensor: Any, grad: Any) -> Elements | str:
    """The elements of a gradient. No gradient counts as zeros."""
    if grad is None:
        return Elements.of(paddle.zeros_like(tensor))
    return Elements.of(grad) if eager.is_plain(grad) else "a sparse gradient"
