"""The caching allocator: keeps large freed buffers for the next request of their size.

A training step frees and allocates the same buffers again and again. The C library hands such
memory back to the system, and faulting it in anew takes longer than the arithmetic on it.

A request that finds no such buffer frees as many bytes of the oldest, so the cache does not add
to the peak of the buffers in use. A thread that finds the table busy goes to the C library.
"""

from oarlock.llvm import atomics
from oarlock.llvm.builder import WORD, Function, Index, Int

SMALLEST, MOST_BYTES, MOST_CACHED = 32 * 2**10, 256 * 2**20, 1024
_HUGE_PAGE, _MADV_HUGEPAGE = 2**21, 14

_BUSY, _COUNT, _BYTES, _ENTRIES = range(4)  # An entry is an address and a size, oldest first.


def _lock(f: Function) -> tuple[Int, Int]:
    """Tries to lock the table. Returns it, and whether it was busy already."""
    table = f.static("cached", _ENTRIES + 2 * MOST_CACHED)
    return table, atomics.swap(table, 1, "acquire")


def _unlock(table: Int) -> None:
    atomics.write(table, 0)


def _entry(table: Int, position: Index) -> Int:
    return table + (position * 2 + _ENTRIES) * WORD


def _remove(f: Function, table: Int, position: Index) -> Int:
    entry = _entry(table, position)
    address = entry[0]
    table[_BYTES], table[_COUNT] = table[_BYTES] - entry[1], table[_COUNT] - 1
    f.call("memmove", entry, entry + 2 * WORD, (table[_COUNT] - position) * (2 * WORD))
    return address


def alloc(f: Function, size: Int) -> None:
    with f.when(size >= SMALLEST):
        table, was_busy = _lock(f)
        with f.when(was_busy.equals(0)):
            count, wanted = table[_COUNT], table[_BYTES] - size

            def look(age: Index) -> None:
                with f.when(_entry(table, count - 1 - age)[1].equals(size)):
                    address = _remove(f, table, count - 1 - age)
                    _unlock(table)
                    f.ret(address)

            def evict(_: Index) -> None:
                with f.when(table[_BYTES] > wanted):
                    f.call("free", _remove(f, table, 0))

            f.for_range(0, count, 1, look)
            f.for_range(0, count, 1, evict)
            _unlock(table)
    address = f.call("malloc", size)
    with f.when((size >= 2 * _HUGE_PAGE) & address.differs(0)):
        if "linux" in f.module.target.triple:  # Fewer faults at first, and fewer misses of the TLB.
            start, stop = (address + (_HUGE_PAGE - 1)) & -_HUGE_PAGE, (address + size) & -_HUGE_PAGE
            f.call_int("madvise", start, stop - start, _MADV_HUGEPAGE)
    f.ret(address)


def free(f: Function, address: Int, size: Int) -> None:
    with f.when(size >= SMALLEST):
        table, was_busy = _lock(f)
        with f.when(was_busy.equals(0)):
            with f.when((table[_COUNT] < MOST_CACHED) & (table[_BYTES] + size <= MOST_BYTES)):
                entry = _entry(table, table[_COUNT])
                entry[0], entry[1] = address, size
                table[_BYTES], table[_COUNT] = table[_BYTES] + size, table[_COUNT] + 1
                _unlock(table)
                f.ret()
            _unlock(table)
    f.call("free", address)


ROUTINES = (alloc, free)
