"""Makes up inputs for a loaded model, and compares what models give for them."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import paddle

from oarlock.api.saving.translated_layer import TranslatedLayer
from oarlock.formats.files.program import Var
from oarlock.graph import DType
from oarlock.graph.hint_policy import SAMPLE_SIZES

Shapes: TypeAlias = Sequence[tuple[str, tuple[int, ...]]]

_TOLERANCE = 1e-3


def arrays(result: Any) -> list[Any]:
    return [x.numpy() for x in (result if isinstance(result, list) else [result])]


def sample(model: TranslatedLayer, method: str, shapes: Shapes) -> tuple[dict[str, Any], list[Any]]:
    """Inputs that the method accepts, and what Paddle's own kernels give for them."""
    inputs, given = model._method(method).program.inputs, dict(shapes)
    known = {name for saved in model._saved.values() for name in saved.program.inputs}
    for name in given.keys() - known:
        raise ValueError(f"the model has no input {name!r}, only {', '.join(inputs)}")
    failures = []
    for free in SAMPLE_SIZES:
        random = np.random.default_rng(0)
        feed = {name: _made_up(random, var, given.get(name), free) for name, var in inputs.items()}
        paddle.seed(0)
        try:
            run = getattr(model, method).dygraph_function
            return feed, arrays(run(*map(paddle.to_tensor, feed.values())))
        except Exception as error:
            failures.append(str(error).strip().partition("\n")[0])
    raise ValueError(f"the model does not run on the sample input, so give --shape: {failures[0]}")


def _made_up(random: Any, var: Var, shape: tuple[int, ...] | None, free: int) -> Any:
    if shape is None:
        shape = tuple(n if n >= 0 else free if axis else 1 for axis, n in enumerate(var.shape))
    if var.dtype is DType.BFLOAT16:
        raise ValueError("no sample can be made for an input of bfloat16")
    # Ones are in range as indices, and sensible as counts.
    values = random.random(shape) if var.dtype.is_float else np.ones(shape)
    return np.asarray(values, var.dtype.value)


def largest_difference(got: Sequence[Any], expected: Sequence[Any], who: str) -> float:
    """The largest difference between the outputs. Raises ValueError for more than rounding."""
    largest = 0.0
    for position, (a, b) in enumerate(zip(got, expected, strict=True)):
        problem = f"output {position} of {who} differs from the source's on the sample input"
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            raise ValueError(f"{problem}: {a.dtype}{list(a.shape)}, not {b.dtype}{list(b.shape)}")
        is_inexact, is_finite = b.dtype.kind in "fc", np.isfinite(b)
        a, b = (x.astype(np.result_type(x, "float64")) for x in (a, b))
        gap = float(np.abs(a[is_finite] - b[is_finite]).max(initial=0))
        allowed = is_inexact * _TOLERANCE * float(np.abs(b[is_finite]).max(initial=1e-2))
        if not (gap <= allowed and np.array_equal(a[~is_finite], b[~is_finite], equal_nan=True)):
            raise ValueError(f"{problem}, by {gap:.3g}")
        largest = max(largest, gap)
    return largest
