"""The thread pool: its memory, and the support routines that run a kernel as a parallel for.

The caller offers one part to each worker and does the first itself. It then takes back any part
that has not been started, so a worker that is asleep or has lost its core delays nothing.
"""

import ctypes
import os
import re

from oarlock.artifact.jit import keep_forever
from oarlock.codegen.llvm import atomics
from oarlock.codegen.llvm.builder import WORD, Function, Index, Int, least
from oarlock.host.modes import omp_num_threads
from oarlock.schedule.kernel import WORK_A_PART

MOST_THREADS = 256


_WANTED, _BUSY, _STARTED = range(3)  # The words of the pool. The first is the number of threads.
_STATE, _TASK, _ARGUMENTS, _PARTS, _SCRATCH_BYTES, _STATUS, _PART, _LOCK = range(8)  # Of a worker.
_IDLE, _OFFERED, _RUNNING, _ASLEEP = range(4)
_SLOT = 32  # Words, so that no two workers share a pair of cache lines.

_SPINS, _ROUNDS = 64, 1000  # A worker looks so often between yields, and yields so often awake.
_MOST_SCRATCH_KEPT = 2**24
_NOT_RUN = -1

_pool = keep_forever((ctypes.c_int64 * (_SLOT * MOST_THREADS))())
ADDRESSES = {"pool": ctypes.addressof(_pool)}


def set_num_threads(count: int) -> None:
    """Sets how many threads compiled code may use, from its next kernel on."""
    if isinstance(count, bool) or not hasattr(count, "__index__"):
        raise TypeError(f"the number of threads must be an int, not {type(count).__name__}")
    if not 1 <= count <= MOST_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MOST_THREADS}, not {count}")
    _pool[_WANTED] = count


def get_num_threads() -> int:
    """How many threads compiled code may use. It starts as `OMP_NUM_THREADS`, or else 1."""
    return int(_pool[_WANTED])


def _forget_workers() -> None:
    _pool[_BUSY] = _pool[_STARTED] = 0


_asked = re.match(r"\s*([0-9]{1,9})\s*(,|$)", omp_num_threads())
set_num_threads(min(max(int(_asked[1]), 1), MOST_THREADS) if _asked else 1)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)


def _run(task: Int, *arguments: Index) -> Int:
    f = task.function
    listed = ", ".join(f"i64 {f.integer(argument).name}" for argument in arguments)
    return Int(f, f.value(f"call i64 {task.pointer()}({listed})"))


def _worker(pool: Int, part: Index) -> Int:
    return pool + part * (_SLOT * WORD)


def await_change(f: Function, worker: Int, state: Int) -> None:
    """Spin-waits. Returns 0 if the worker is still in that state after a millisecond or two."""

    def look(_: Index) -> None:
        f.ret_if(atomics.read(worker).differs(state), 1)
        if f.module.target.triple.startswith("x86_64"):
            f.invoke("void", "llvm.x86.sse2.pause", [])

    def one_round(_: Index) -> None:
        f.for_range(0, _SPINS, 1, look)
        f.call_int("sched_yield")

    f.for_range(0, _ROUNDS, 1, one_round)


def work(f: Function, worker: Int) -> None:
    cell, again = f.array([0, 0]), f.label()
    f.jump(again)
    f.begin(again)
    is_unwanted = f.call("oarlock.await_change", worker, _IDLE).equals(0)
    with f.when(is_unwanted), f.when(atomics.compare_exchange(worker, _IDLE, _ASLEEP)):
        f.call_int("PyThread_acquire_lock", worker[_LOCK], 1)
    with f.when(atomics.compare_exchange(worker, _OFFERED, _RUNNING)):
        size = worker[_SCRATCH_BYTES]
        with f.when(f.call("oarlock.reserve", cell, size).equals(0)):
            given = (worker[_ARGUMENTS], worker[_PART], worker[_PARTS], cell[1])
            worker[_STATUS] = _run(worker[_TASK], *given)
        atomics.write(worker, _IDLE)
        with f.when(size > _MOST_SCRATCH_KEPT):
            f.call("oarlock.clear", cell)
    f.jump(again)
    f.begin(f.label())


def spawn_workers(f: Function, pool: Int, parts: Int) -> None:
    """Starts the workers that are missing. Returns the number of parts that they can do."""

    def start(part: Index) -> None:
        worker, lock = _worker(pool, part), f.call("PyThread_allocate_lock")
        f.ret_if(lock.equals(0), part)
        f.call_int("PyThread_acquire_lock", lock, 1)
        worker[_STATE], worker[_PART], worker[_LOCK] = _IDLE, part, lock
        thread = f.call("PyThread_start_new_thread", f.address_of("oarlock.work"), worker)
        with f.when(thread.equals(-1)):
            f.call("PyThread_free_lock", lock)
            f.ret(part)
        pool[_STARTED] = part

    f.for_range(pool[_STARTED] + 1, parts, 1, start)
    f.ret(parts)


def parallel_for(
    f: Function, task: Int, arguments: Int, work: Int, scratch: Int, size: Int
) -> None:
    """Parallel for: returns the first failing part's status. A busy pool means one part."""
    pool = f.address_of("pool")
    wanted, busy = f.integer(least(pool[_WANTED], work // WORK_A_PART)), pool + _BUSY * WORD
    with f.when(wanted > 1), f.when(atomics.swap(busy, 1).equals(0)):
        parts = f.call("oarlock.spawn_workers", pool, wanted)
        job: list[Index] = [task, arguments, parts, size, _NOT_RUN]

        def offer(part: Index) -> None:
            worker = _worker(pool, part)
            for field, word in enumerate(job, _TASK):
                worker[field] = word
            with f.when(atomics.swap(worker, _OFFERED).equals(_ASLEEP)):
                f.call("PyThread_release_lock", worker[_LOCK])

        def collect(part: Index, first: list[Int]) -> list[Int]:
            worker, wait, done = _worker(pool, part), f.label(), f.label()
            f.branch(atomics.compare_exchange(worker, _OFFERED, _IDLE), done, wait)
            f.begin(wait)
            f.branch(f.call("oarlock.await_change", worker, _RUNNING).equals(0), wait, done)
            f.begin(done)
            status = worker[_STATUS]
            is_left = status.equals(_NOT_RUN)
            status = f.replace_if(
                is_left, status, lambda: _run(task, arguments, part, parts, scratch)
            )
            return [first[0].equals(0).select(status, first[0])]

        f.for_range(1, parts, 1, offer)
        (status,) = f.for_carried(1, parts, 1, [_run(task, arguments, 0, parts, scratch)], collect)
        atomics.write(busy, 0)
        f.ret(status)
    f.ret(_run(task, arguments, 0, 1, scratch))


ROUTINES = (await_change, work, spawn_workers, parallel_for)
