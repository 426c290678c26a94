"""The thread pool: the support routines that run a kernel as a parallel for.

The caller offers one part to each worker and does the first itself. It then takes back any part
that has not been started, so a worker that is asleep or has lost its core delays nothing.
"""

from oarlock.llvm import atomics
from oarlock.llvm.builder import WORD, Function, Index, Int, least
from oarlock.rt.interface import PLATFORM, Service

MOST_THREADS = 256

_BUSY, _STARTED = range(2)  # The words of the pool, and then those of a worker.
_STATE, _TASK, _ARGUMENTS, _PARTS, _SCRATCH_BYTES, _STATUS, _PART, _LOCK, _PLATFORM = range(9)
_IDLE, _OFFERED, _RUNNING, _ASLEEP = range(4)
_SLOT = 32  # Words, so that no two workers share a pair of cache lines.

_SPINS, _ROUNDS = 64, 1000  # A worker looks so often between yields, and yields so often awake.
_MOST_SCRATCH_KEPT = 2**24
_NOT_RUN = -1


def _pool(f: Function) -> Int:
    return f.static("pool", _SLOT * MOST_THREADS)


def forget_workers(f: Function) -> None:
    pool = _pool(f)
    pool[_BUSY] = pool[_STARTED] = 0


def _worker(pool: Int, part: Index) -> Int:
    return pool + part * (_SLOT * WORD)


def await_change(f: Function, worker: Int, state: Int) -> None:
    """Spin-waits. Returns 0 if the worker is still in that state after a millisecond or two."""

    def look(_: Index) -> None:
        f.ret_if(atomics.read(worker).differs(state), 1)
        atomics.pause(f)

    def one_round(_: Index) -> None:
        f.for_range(0, _SPINS, 1, look)
        worker[_PLATFORM][Service.YIELD].call()

    f.for_range(0, _ROUNDS, 1, one_round)


def work(f: Function, worker: Int) -> None:
    cell, again = f.array([0, 0]), f.label()
    f.jump(again)
    f.begin(again)
    is_unwanted = f.call("oarlock_await_change", worker, _IDLE).equals(0)
    with f.when(is_unwanted), f.when(atomics.compare_exchange(worker, _IDLE, _ASLEEP)):
        worker[_PLATFORM][Service.ACQUIRE].call(worker[_LOCK], 1)
    with f.when(atomics.compare_exchange(worker, _OFFERED, _RUNNING)):
        size = worker[_SCRATCH_BYTES]
        with f.when(f.call("oarlock_reserve", cell, size).equals(0)):
            given = (worker[_ARGUMENTS], worker[_PART], worker[_PARTS], cell[1])
            worker[_STATUS] = worker[_TASK].call(*given)
        atomics.write(worker, _IDLE)
        with f.when(size > _MOST_SCRATCH_KEPT):
            f.call("oarlock_clear", cell)
    f.jump(again)
    f.begin(f.label())


def spawn_workers(f: Function, platform: Int, pool: Int, parts: Int) -> None:
    """Starts the workers that are missing. Returns the number of parts that they can do."""

    def start(part: Index) -> None:
        worker, lock = _worker(pool, part), platform[Service.NEW_LOCK].call()
        f.ret_if(lock.equals(0), part)
        platform[Service.ACQUIRE].call(lock, 1)
        worker[_STATE], worker[_PART], worker[_LOCK] = _IDLE, part, lock
        worker[_PLATFORM] = platform
        thread = platform[Service.START_THREAD].call(f.address_of("oarlock_work"), worker)
        with f.when(thread.equals(-1)):
            platform[Service.FREE_LOCK].call(lock)
            f.ret(part)
        pool[_STARTED] = part

    f.for_range(pool[_STARTED] + 1, parts, 1, start)
    f.ret(parts)


def parallel_for(
    f: Function, context: Int, task: Int, arguments: Int, work: Int, scratch: Int, size: Int
) -> None:
    """Parallel for: returns the first failing part's status. A busy pool means one part."""
    pool, platform = _pool(f), context[PLATFORM]
    most = work // f.module.target.thresholds.work_a_part
    wanted = f.integer(least(platform[Service.THREADS], most))
    busy = pool + _BUSY * WORD
    with f.when(wanted > 1), f.when(atomics.swap(busy, 1).equals(0)):
        parts = f.call("oarlock_spawn_workers", platform, pool, least(wanted, MOST_THREADS))
        job: list[Index] = [task, arguments, parts, size, _NOT_RUN]

        def offer(part: Index) -> None:
            worker = _worker(pool, part)
            for field, word in enumerate(job, _TASK):
                worker[field] = word
            with f.when(atomics.swap(worker, _OFFERED).equals(_ASLEEP)):
                worker[_PLATFORM][Service.RELEASE].call(worker[_LOCK])

        def collect(part: Index, first: list[Int]) -> list[Int]:
            worker, wait, done = _worker(pool, part), f.label(), f.label()
            f.branch(atomics.compare_exchange(worker, _OFFERED, _IDLE), done, wait)
            f.begin(wait)
            f.branch(f.call("oarlock_await_change", worker, _RUNNING).equals(0), wait, done)
            f.begin(done)
            status = worker[_STATUS]
            is_left = status.equals(_NOT_RUN)
            status = f.replace_if(
                is_left, status, lambda: task.call(arguments, part, parts, scratch)
            )
            return [first[0].equals(0).select(status, first[0])]

        f.for_range(1, parts, 1, offer)
        (status,) = f.for_carried(1, parts, 1, [task.call(arguments, 0, parts, scratch)], collect)
        atomics.write(busy, 0)
        f.ret(status)
    f.ret(task.call(arguments, 0, 1, scratch))


ROUTINES = (forget_workers, await_change, work, spawn_workers, parallel_for)
