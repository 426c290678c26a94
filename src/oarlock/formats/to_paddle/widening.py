"""Many of Paddle's ops lack a CPU kernel for a narrow dtype. A wider one then stands in."""

from oarlock.graph import DType
from oarlock.host.kernels import lacks_cpu_kernel


def dtype_for(op: str, dtype: DType) -> DType:
    """The dtype in which the op can take such a tensor."""
    return dtype.widened if dtype.widened is not dtype and lacks_cpu_kernel(op, dtype) else dtype
