"""Support routines that give each buffer pages of its own, so that a stray access shows.

A buffer ends at a page that cannot be touched, and starts out as poison: NaN, or -1. What it leaves
of its pages stays poison, which is checked when it is freed.
"""

import mmap

from oarlock.llvm.builder import WORD, Function, Index, Int

_POISON = 0xFF


def _span(size: Int) -> Int:
    """The bytes between the two guard pages."""
    return (size + (mmap.PAGESIZE - 1)) & -mmap.PAGESIZE


def _start(span: Int, size: Int) -> Int:
    return (span - size) & -WORD


def alloc_pages(f: Function, size: Int) -> None:
    """Maps a buffer between two guard pages. Returns 0 if there is no memory."""
    span, flags = _span(size), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    guard = f.call("mmap", 0, span + 2 * mmap.PAGESIZE, 0, flags, -1, 0)
    f.ret_if(guard.equals(-1), 0)
    pages = guard + mmap.PAGESIZE
    with f.when(f.call_int("mprotect", pages, span, mmap.PROT_READ | mmap.PROT_WRITE).differs(0)):
        f.call_int("munmap", guard, span + 2 * mmap.PAGESIZE)
        f.ret(0)
    f.call("memset", pages, _POISON, span)
    f.ret(pages + _start(span, size))


def free_pages(f: Function, address: Int, size: Int) -> None:
    span, pages = _span(size), address & -mmap.PAGESIZE

    def abort_if(is_damaged: Int) -> None:
        with f.when(is_damaged.differs(0)):
            f.call("abort")

    def look(offset: Index) -> None:
        abort_if((pages + offset).read(8) - _POISON)

    start = _start(span, size)
    abort_if(address - pages - start)  # The size is the last word before the elements.
    f.for_range(0, start, 1, look)
    f.for_range(start + size, span, 1, look)
    f.call_int("munmap", pages - mmap.PAGESIZE, span + 2 * mmap.PAGESIZE)


ROUTINES = (alloc_pages, free_pages)
