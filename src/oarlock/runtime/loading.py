"""Links compiled code into the process, and makes a Python function of it."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from oarlock.artifact import jit
from oarlock.codegen.compiler import Artifact
from oarlock.codegen.host.frame_state import FailureSite
from oarlock.codegen.host.objects import HostCallSite
from oarlock.codegen.host.program import ENTRY, STATE
from oarlock.graph import GraphFailure
from oarlock.host import eager
from oarlock.ops.collectives import is_collective
from oarlock.ops.execution import bind_call
from oarlock.rt.buffers import IDLE_WORKSPACE, Status
from oarlock.rt.library import support_addresses


def load(compiled: Artifact) -> Callable[..., tuple[Any, ...] | None]:
    """Links the code as a function, which alone keeps its constants and workspace alive."""
    state = (ctypes.c_int64 * 3)(0, compiled.arena_bytes, compiled.cell_count)
    imports = {name: array.ctypes.data for name, array in compiled.constants.items()}
    imports |= {STATE: ctypes.addressof(state), **support_addresses()}
    library = jit.link(compiled.objects, imports, [ENTRY])
    weakref.finalize(library, _free_workspace, state).atexit = False
    callables = (_raiser(compiled.failures), *map(_host_function, compiled.host_calls))
    return jit.builtin(library[ENTRY], (*callables, library, compiled.constants))


def _free_workspace(state: Any) -> None:
    signature = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    signature(support_addresses()["oarlock.destroy_workspace"])(state, state[IDLE_WORKSPACE])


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
