"""Many of Paddle's ops lack a CPU kernel for a narrow dtype. A wider one then stands in."""

from functools import cache

from paddle.base import core

from oarlock.graph import DType


@cache
def _kernels() -> dict[str, list[str]]:
    return dict(core._get_registered_phi_kernels("all"))


def dtype_for(op: str, dtype: DType) -> DType:
    """The dtype in which the op can take such a tensor."""
    if dtype.widened is dtype or not (keys := _kernels().get(op)):
        return dtype
    has_kernel = f"(CPU, Undefined(AnyLayout), {dtype.value})" in keys
    return dtype if has_kernel else dtype.widened
