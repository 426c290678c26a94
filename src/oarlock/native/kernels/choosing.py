"""Picks the generator that suits a kernel."""

from oarlock.native.assembly import Module
from oarlock.native.kernels.frame import Routine
from oarlock.native.kernels.loops import generate_loops
from oarlock.native.kernels.matmul import generate_product
from oarlock.native.kernels.sequences import generate_sequential
from oarlock.native.kernels.squares import generate_sandwich
from oarlock.native.kernels.stencils import find_stencil, generate_stencil
from oarlock.native.planning.launches import Kernel
from oarlock.ops import primitives as p


def generate_kernel(module: Module, kernel: Kernel) -> Routine:
    ops = {instruction.op for instruction in kernel.instructions}
    if p.matmul in ops:
        return generate_product(module, kernel)
    if any(isinstance(op, p.Sequential) for op in ops):
        return generate_sequential(module, kernel)
    if p.sandwich in ops:
        return generate_sandwich(module, kernel)
    stencil = find_stencil(kernel)
    return generate_stencil(module, kernel, stencil) if stencil else generate_loops(module, kernel)
