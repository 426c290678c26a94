"""Picks the generator that suits a kernel."""

from oarlock.codegen.cpu.frame import KernelRoutine
from oarlock.codegen.cpu.loops import generate_loops
from oarlock.codegen.cpu.matmul import generate_product
from oarlock.codegen.cpu.sequences import generate_sequential
from oarlock.codegen.cpu.stencils import find_stencil, generate_stencil
from oarlock.codegen.cpu.winograd import generate_winograd_transform
from oarlock.codegen.llvm.builder import Module
from oarlock.ops import primitives as p
from oarlock.schedule.kernel import Kernel


def generate_kernel(module: Module, kernel: Kernel) -> KernelRoutine:
    ops = {instruction.op for instruction in kernel.instructions}
    if p.matmul in ops:
        return generate_product(module, kernel)
    if any(isinstance(op, p.Sequential) for op in ops):
        return generate_sequential(module, kernel)
    if p.winograd_transform in ops:
        return generate_winograd_transform(module, kernel)
    stencil = find_stencil(kernel)
    return generate_stencil(module, kernel, stencil) if stencil else generate_loops(module, kernel)
