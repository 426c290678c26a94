"""Links compiled code into the process, and makes a Python function of it."""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NoReturn

from oarlock.artifact import jit
from oarlock.artifact.format import Artifact, FailureSite, HostCallSite
from oarlock.codegen.cpu.target import host_target
from oarlock.graph import GraphFailure
from oarlock.host import eager
from oarlock.host.abi import exchange
from oarlock.llvm.builder import WORD, Module
from oarlock.ops.calls import is_collective
from oarlock.ops.execution import bind_call
from oarlock.rt.interface import CONSTANTS, ENTRY, PLATFORM, Status
from oarlock.rt.library import runtime_module
from oarlock.runtime import platform, wrapper


@cache
def _routines() -> dict[str, int]:
    """Links the runtime and the wrapper, once in a process. Gives the address of each routine."""
    client = Module(host_target()).with_routines(*wrapper.ROUTINES, *platform.ROUTINES)
    modules = (runtime_module(host_target()), client)
    names = [name for module in modules for name in module.functions]
    library = jit.link_forever(map(str, modules), client.target, exchange()._asdict(), names)
    routines = {name: library[name] for name in names}
    platform.fill_table(routines)
    if hasattr(os, "register_at_fork"):
        forget_workers = ctypes.PYFUNCTYPE(None)(routines["oarlock_forget_workers"])
        os.register_at_fork(after_in_child=forget_workers)
    return routines


def load(compiled: Artifact) -> Callable[..., tuple[Any, ...] | None]:
    """Links the code as a function, which alone keeps its constants and workspace alive."""
    routines = _routines()
    library = jit.link(compiled.objects, routines, [ENTRY])
    addresses = (ctypes.c_int64 * len(compiled.constants))()
    addresses[:] = [array.ctypes.data for array in compiled.constants]
    memory = bytearray(wrapper.STATE_WORDS * WORD)
    state = (ctypes.c_int64 * wrapper.STATE_WORDS).from_buffer(memory)
    state[PLATFORM], state[CONSTANTS] = map(ctypes.addressof, (platform.TABLE, addresses))
    state[wrapper.RUN], state[wrapper.INPUT_COUNT] = library[ENTRY], len(compiled.inputs)
    state[wrapper.OUTPUT_COUNT] = len(compiled.outputs)
    close = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(routines["oarlock_close"])
    weakref.finalize(library, close, state).atexit = False
    callables = (_raiser(compiled.failures), *map(_host_function, compiled.host_calls))
    kept = (library, addresses, compiled.constants)
    return jit.builtin(routines["oarlock_call_program"], (memory, *callables, *kept))


def _raiser(failures: Sequence[FailureSite]) -> Callable[[int], NoReturn]:
    def fail(status: int) -> NoReturn:
        if status == Status.NO_MEMORY:
            raise MemoryError("a compiled graph could not allocate a tensor")
        message, location, is_fatal = failures[status - 1]
        raise GraphFailure(message, location, IndexError(message) if is_fatal else None)

    return fail


def _host_function(host_call: HostCallSite) -> Callable[..., tuple[Any, ...]]:
    node, symbols = host_call
    run = bind_call(node, may_write=is_collective(node))
    count, location = len(node.inputs), node.location
    output_count = len(node.outputs)

    def function(*arguments: Any) -> tuple[Any, ...]:
        was_enabled = eager.is_grad_enabled()
        try:
            eager.set_grad_enabled(False)  # A graph that takes its own gradients gets parameters.
            sizes = dict(zip(symbols, arguments[count:], strict=True)) if symbols else {}
            outputs = run(list(arguments[:count]), sizes)
            if len(outputs) != output_count:
                raise TypeError(f"{len(outputs)} results in place of {output_count}")
            return tuple([x if x.is_contiguous() else x.contiguous() for x in outputs])
        except (GraphFailure, MemoryError):
            raise
        except Exception as error:
            raise GraphFailure(f"{type(error).__name__}: {error}", location) from error
        finally:
            eager.set_grad_enabled(was_enabled)

    return function
