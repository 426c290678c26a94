"""The routines that all programs share, compiled once in a process."""

from collections.abc import Callable
from functools import cache

from oarlock.artifact import disk_cache, jit
from oarlock.codegen.llvm.builder import Module
from oarlock.host.exchange import exchange
from oarlock.rt import boundary, buffers, caching_allocator, checks, guard_pages, threads
from oarlock.schedule.target import host_target


@cache
def support_addresses() -> dict[str, int]:
    """The address of each routine. Its arguments are words, and by default it returns 0."""
    module = Module(host_target())
    routines: tuple[Callable[..., None], ...] = (*buffers.ROUTINES, *boundary.ROUTINES)
    memory = guard_pages if module.target.is_guarded else caching_allocator
    routines += (*memory.ROUTINES, *checks.ROUTINES, *threads.ROUTINES)
    for write in routines:
        arity = write.__code__.co_argcount - 1
        function = module.function(f"oarlock.{write.__name__}", ["i64"] * arity)
        write(function, *function.integers())
        function.ret()
    with disk_cache.writing(True):  # It holds nothing of the call that first needs it.
        code = jit.object_code(str(module), module.target, optimise=True)
    imports = exchange()._asdict() | checks.ADDRESSES | threads.ADDRESSES
    library = jit.keep_forever(jit.link([code], imports, module.functions))
    return {name: library[name] for name in module.functions}
