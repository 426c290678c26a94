"""The CPU's schedules for a kernel, and the generator that follows each."""

from collections.abc import Iterator
from dataclasses import replace

from oarlock.codegen.cpu.axes import LoopSchedule, loop_schedules
from oarlock.codegen.cpu.frame import KernelRoutine, Schedule
from oarlock.codegen.cpu.loops import generate_loops
from oarlock.codegen.cpu.matmul import MatmulSchedule, generate_product, matmul_schedules
from oarlock.codegen.cpu.sequences import generate_argsort, generate_nonzero, generate_scan
from oarlock.codegen.cpu.stencils import StencilSchedule, find_stencil, generate_stencil
from oarlock.codegen.cpu.winograd import generate_winograd_transform
from oarlock.graph import sizes
from oarlock.llvm.builder import Module
from oarlock.ops import primitives as p
from oarlock.schedule.kernel import Kernel, Launch
from oarlock.schedule.target import Target


def candidates(kernel: Kernel, target: Target) -> Iterator[Schedule]:
    """The kernel's schedules, the best guess first. They agree up to the order of sums."""
    ops = {instruction.op for instruction in kernel.instructions}
    if p.matmul in ops:
        yield from matmul_schedules(kernel, target)
    elif p.winograd_transform in ops or any(isinstance(op, p.Sequential) for op in ops):
        yield Schedule()
    else:
        if stencil := find_stencil(kernel):
            yield stencil
        yield from loop_schedules(kernel, target)


def emit(module: Module, kernel: Kernel, schedule: Schedule) -> KernelRoutine:
    """Writes the kernel's function into the module."""
    match schedule:
        case MatmulSchedule():
            return generate_product(module, kernel, schedule)
        case StencilSchedule():
            return generate_stencil(module, kernel, schedule)
        case LoopSchedule():
            return generate_loops(module, kernel, schedule)
    match kernel.instructions[-2].op:  # Before the store.
        case p.winograd_transform:
            return generate_winograd_transform(module, kernel, schedule)
        case p.argsort:
            return generate_argsort(module, kernel, schedule)
        case p.nonzero:
            return generate_nonzero(module, kernel, schedule)
    return generate_scan(module, kernel, schedule)


def routine_for(module: Module, launch: Launch) -> KernelRoutine:
    """The function for a launch, by the best guess. Equal kernels share one."""
    is_parallel = sizes.bounds(launch.work)[1] >= 2 * module.target.thresholds.work_a_part
    return module.once(_emit_best, launch.kernel, is_parallel)


def _emit_best(module: Module, kernel: Kernel, is_parallel: bool) -> KernelRoutine:
    best = next(candidates(kernel, module.target))
    return emit(module, kernel, replace(best, is_parallel=is_parallel))
