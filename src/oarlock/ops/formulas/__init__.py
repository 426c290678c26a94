"""Paddle's ops as formulas over primitives, a module per family."""

from oarlock.ops.formula_table import expand, formula_for
from oarlock.ops.formulas import (  # noqa: F401  (Importing a family registers its formulas.)
    activations,
    arithmetic,
    convolution,
    detection,
    factories,
    functions,
    gathering,
    losses,
    masks,
    matrices,
    movement,
    norms,
    optimizers,
    ordering,
    patches,
    pooling,
    products,
    recurrent,
    reductions,
    resampling,
    scans,
    subscripting,
    warping,
)

__all__ = ["expand", "formula_for"]
