"""The runtime library: the routines that all programs share. It needs only the C library."""

from oarlock.llvm.builder import Module
from oarlock.rt import buffers, caching_allocator, checks, guard_pages, threads
from oarlock.schedule.target import Target


def runtime_module(target: Target) -> Module:
    memory = guard_pages if target.is_guarded else caching_allocator
    module = Module(target).with_routines(*buffers.ROUTINES, *memory.ROUTINES)
    return module.with_routines(*checks.ROUTINES, *threads.ROUTINES)
