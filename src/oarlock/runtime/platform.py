"""CPython's platform table: its threads and locks, the GIL and signals."""

import ctypes
import re
from collections.abc import Mapping

from oarlock.artifact import jit
from oarlock.host.modes import omp_num_threads
from oarlock.llvm.builder import Function, Int
from oarlock.rt.interface import CONTEXT_WORDS, Service
from oarlock.rt.threads import MOST_THREADS

THREAD = CONTEXT_WORDS
"""A further word of a context: Python's thread while the GIL is released."""

_COARSE_CLOCK = 6  # Monotonic and cheap, on Linux and macOS alike.

_FUNCTIONS = {
    Service.START_THREAD: "PyThread_start_new_thread",
    Service.NEW_LOCK: "PyThread_allocate_lock",
    Service.FREE_LOCK: "PyThread_free_lock",
    Service.ACQUIRE: "PyThread_acquire_lock",
    Service.RELEASE: "PyThread_release_lock",
    Service.YIELD: "sched_yield",
    Service.CLOCK: "oarlock_clock",
    Service.IS_INTERRUPTED: "oarlock_handle_signals",
    Service.BEFORE_LONG_WORK: "oarlock_drop_gil",
    Service.HOST_CALL: "oarlock_call_python",
}

TABLE = jit.keep_forever((ctypes.c_int64 * len(Service))())


def fill_table(routines: Mapping[str, int]) -> None:
    for service, name in _FUNCTIONS.items():
        TABLE[service] = routines.get(name) or jit.c_function(name)


def set_num_threads(count: int) -> None:
    """Sets how many threads compiled code may use, from its next kernel on."""
    if isinstance(count, bool) or not hasattr(count, "__index__"):
        raise TypeError(f"the number of threads must be an int, not {type(count).__name__}")
    if not 1 <= count <= MOST_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MOST_THREADS}, not {count}")
    TABLE[Service.THREADS] = count


def get_num_threads() -> int:
    """How many threads compiled code may use. It starts as `OMP_NUM_THREADS`, or else 1."""
    return int(TABLE[Service.THREADS])


_asked = re.match(r"\s*([0-9]{1,9})\s*(,|$)", omp_num_threads())
set_num_threads(min(max(int(_asked[1]), 1), MOST_THREADS) if _asked else 1)


def clock(f: Function) -> None:
    f.call_int("clock_gettime", _COARSE_CLOCK, time := f.alloca(2))
    f.ret(time[0] * 10**9 + time[1])


def drop_gil(f: Function, context: Int) -> None:
    with f.when(context[THREAD].equals(0)):
        context[THREAD] = f.call("PyEval_SaveThread")


def take_gil(f: Function, context: Int) -> None:
    with f.when(context[THREAD].differs(0)):
        f.call("PyEval_RestoreThread", context[THREAD])
        context[THREAD] = 0


def handle_signals(f: Function, context: Int) -> None:
    take_gil(f, context)
    f.ret(f.call_int("PyErr_CheckSignals"))


ROUTINES = (clock, drop_gil, handle_signals)
