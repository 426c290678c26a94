"""The definitions of Paddle's ops, most with a formula over primitives, a module per family."""

from oarlock.ops.formulas import (  # noqa: F401  (Importing a family defines its ops.)
    activations,
    arithmetic,
    convolution,
    detection,
    factories,
    functions,
    gathering,
    host_ops,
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
    subscripting,
    warping,
)
from oarlock.ops.registry import expand, op_def

__all__ = ["expand", "op_def"]
