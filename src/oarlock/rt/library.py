"""The routines that all programs share, compiled once in a process."""

from functools import cache

from oarlock.artifact import jit
from oarlock.codegen.llvm.builder import Module
from oarlock.host.abi import exchange
from oarlock.rt import boundary, buffers, caching_allocator, guard_pages, threads
from oarlock.schedule.target import host_target


@cache
def support_addresses() -> dict[str, int]:
    """The address of each routine. Its arguments are words, and by default it returns 0."""
    memory = guard_pages if host_target().is_guarded else caching_allocator
    routines = (*buffers.ROUTINES, *boundary.ROUTINES, *memory.ROUTINES, *threads.ROUTINES)
    module = Module(host_target()).with_routines(*routines)
    imports = exchange()._asdict() | threads.ADDRESSES
    library = jit.link_forever([str(module)], imports, module.functions)
    return {name: library[name] for name in module.functions}
