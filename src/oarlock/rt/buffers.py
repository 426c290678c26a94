"""Support routines for reference-counted buffers, lists and workspaces.

A cell is two words: a buffer, or 0 for borrowed memory, and then the address of the elements or
the length of a list. Whatever a call owns is in a cell of its workspace, so a failure can free it.
Routines that allocate return a `Status`.
"""

from oarlock.llvm import atomics
from oarlock.llvm.builder import WORD, Function, Index, Int, greatest
from oarlock.rt.interface import WORKSPACE, Status

HEADER = 64
"""A buffer's fields take so many bytes, just before its elements, which are aligned alike."""

REFERENCES, ALLOCATION, CAPACITY, OWNER, ITEMS, COUNT, ITEM_WORDS, ALLOCATED = range(8)
"""`OWNER` is a client's object that holds the elements. A list's item is a cell, then sizes."""

CELL = 2 * WORD

TOO_LARGE = 2**60


def retain(f: Function, buffer: Int) -> None:
    with f.when(buffer.differs(0)):
        atomics.add(buffer, 1)


def release(f: Function, buffer: Int) -> None:
    f.ret_if(buffer.equals(0), 0)
    f.ret_if(atomics.add(buffer, -1) > 1, 0)  # Tensors give their buffers back from any thread.
    with f.when(buffer[OWNER].differs(0)):
        (buffer + HEADER)[0].call(buffer[OWNER])
    with f.when(buffer[ITEMS].differs(0)):
        f.for_range(0, buffer[COUNT], 1, lambda i: f.call("oarlock_release", _item(buffer, i)[0]))
        f.call("free", buffer[ITEMS])
    routine = "oarlock_free_pages" if f.module.target.is_guarded else "oarlock_free"
    f.call(routine, buffer[ALLOCATION], buffer[ALLOCATED])


def clear(f: Function, cell: Int) -> None:
    buffer = cell[0]
    cell[0] = 0
    f.call("oarlock_release", buffer)


def times(f: Function, a: Int, b: Int) -> None:
    """A product of sizes that saturates at `TOO_LARGE`, which no allocation grants."""
    f.ret_if(a.equals(0) | b.equals(0), 0)
    f.ret_if((a < 0) | (b < 0) | (a > TOO_LARGE // b), TOO_LARGE)
    f.ret(a * b)


def floor_divide(f: Function, a: Int, b: Int) -> None:
    f.ret_if(b.equals(-1), 0 - a)
    quotient = a.signed_quotient(b)
    f.ret_if((quotient * b).differs(a) & ((a ^ b) < 0), quotient - 1)
    f.ret(quotient)


def allocate(f: Function, cell: Int, size: Int) -> None:
    """Fills an empty cell with a new buffer."""
    if f.module.target.is_guarded:
        buffer = allocation = f.call("oarlock_alloc_pages", total := size + HEADER)
    else:
        allocation = f.call("oarlock_alloc", total := size + 2 * HEADER)
        buffer = (allocation + (HEADER - 1)) & -HEADER
    f.ret_if(allocation.equals(0), Status.NO_MEMORY)
    fields: list[Index] = [1, allocation, size, 0, 0, 0, 0, total]
    for field, word in enumerate(fields):
        buffer[field] = word
    cell[0], cell[1] = buffer, buffer + HEADER


def reserve(f: Function, cell: Int, size: Int) -> None:
    """Makes room in a cell that keeps its buffer from call to call."""
    if f.module.target.is_guarded:
        f.call("oarlock_clear", cell)
        f.ret(f.call("oarlock_allocate", cell, size))
    with f.when(cell[0].differs(0)):
        f.ret_if(cell[0][CAPACITY] >= size, Status.DONE)
        f.call("oarlock_clear", cell)
    f.ret(f.call("oarlock_allocate", cell, size + size // 8))


def make_unique(f: Function, cell: Int, size: Int, most_references: Int) -> None:
    """Copy on write: copies the elements, unless their buffer is ours and has few enough users."""
    old, data = cell[0], cell[1]
    with f.when(old.differs(0)):
        f.ret_if(old[OWNER].equals(0) & (old[REFERENCES] <= most_references), Status.DONE)
    f.ret_if(f.call("oarlock_allocate", cell, size).differs(0), Status.NO_MEMORY)
    f.call("memcpy", cell[1], data, size)
    f.call("oarlock_release", old)


def adopt(f: Function, cell: Int, owner: Int, data: Int, drop: Int) -> None:
    """Fills an empty cell with elements that `owner` holds. The buffer itself holds `drop`."""
    f.ret_if(f.call("oarlock_allocate", cell, WORD).differs(0), Status.NO_MEMORY)
    cell[1][0] = drop
    cell[0][OWNER], cell[1] = owner, data


def _item(buffer: Int, position: Index) -> Int:
    return buffer[ITEMS] + buffer[ITEM_WORDS] * position * WORD


def item(f: Function, cell: Int, position: Int) -> None:
    f.ret(_item(cell[0], position))


def append(f: Function, cell: Int, new: Int, words: Int) -> None:
    """Appends an item. Lists share a buffer for as long as each is a prefix of the longest."""
    old, length = cell[0], cell[1]
    is_last = f.replace_if(old.differs(0), old.differs(0), lambda: old[COUNT].equals(length))
    with f.when(~is_last):
        f.ret_if(f.call("oarlock_allocate", cell, 0).differs(0), Status.NO_MEMORY)
        cell[0][ITEM_WORDS], cell[1] = words, 0

        def keep(position: Index) -> None:
            with f.when(f.call("oarlock_append", cell, _item(old, position), words).differs(0)):
                f.call("oarlock_release", old)
                f.ret(Status.NO_MEMORY)

        f.for_range(0, length, 1, keep)
        f.call("oarlock_release", old)
    buffer = cell[0]
    with f.when(buffer[CAPACITY].equals(length)):
        capacity = greatest(length * 2, 8)
        items = f.call("realloc", buffer[ITEMS], capacity * words * WORD)
        f.ret_if(items.equals(0), Status.NO_MEMORY)
        buffer[ITEMS], buffer[CAPACITY] = items, capacity
    f.call("memcpy", _item(buffer, length), new, words * WORD)
    f.call("oarlock_retain", new[0])
    buffer[COUNT] = cell[1] = length + 1


def measure_join(f: Function, cell: Int, axis: Int, shape: Int) -> None:
    """Writes the shape of the items joined along `axis`, or of one if that is -1.

    Returns 1 if there are none, or if they do not fit each other.
    """
    buffer, length = cell[0], cell[1]
    f.ret_if(length.equals(0), 1)
    rank = buffer[ITEM_WORDS] - 2
    f.call("memcpy", shape, _item(buffer, 0) + CELL, rank * WORD)

    def compare(position: Index, dim: Index) -> None:
        size = (_item(buffer, position) + CELL)[dim]
        f.ret_if(axis.differs(dim) & size.differs(shape[dim]), 1)
        shape[dim] = shape[dim] + axis.equals(dim).select(size, 0)

    f.for_range(
        1, length, 1, lambda position: f.for_range(0, rank, 1, lambda dim: compare(position, dim))
    )


def join(f: Function, cell: Int, axis: Int, itemsize: Int, result: Int) -> None:
    """Interleaves the items: for each point of the axes before `axis`, the rest of each."""
    buffer, length = cell[0], cell[1]

    def product(item: Int, start: Index, stop: Index) -> Int:
        return f.for_carried(
            start, stop, 1, [f.integer(1)], lambda i, n: [n[0] * (item + CELL)[i]]
        )[0]

    def copy(outer: Index, position: Index, place: Int) -> list[Int]:
        item = _item(buffer, position)
        size = product(item, axis, buffer[ITEM_WORDS] - 2) * itemsize
        f.call("memcpy", place, item[1] + size * outer, size)
        return [place + size]

    def copy_all(outer: Index, place: list[Int]) -> list[Int]:
        return f.for_carried(0, length, 1, place, lambda position, at: copy(outer, position, at[0]))

    f.for_carried(0, product(_item(buffer, 0), 0, axis), 1, [result], copy_all)


def open_workspace(f: Function, context: Int, layout: Int) -> None:
    """The context's workspace, or 0 without memory: cells below the address, the arena above.

    `layout` has the count of cells and the bytes of the arena.
    """
    below = (layout[0] * CELL + (HEADER - 1)) & -HEADER
    with f.when(context[WORKSPACE].equals(0)):
        cell = f.alloca(2)
        f.ret_if(f.call("oarlock_allocate", cell, below + layout[1]).differs(0), 0)
        f.call("memset", cell[1], 0, below)
        context[WORKSPACE], cell[0][COUNT] = cell[0], below // CELL
    f.ret(context[WORKSPACE] + HEADER + below)


def close(f: Function, context: Int) -> None:
    """Frees the context's workspace, and all that its cells hold."""
    buffer = context[WORKSPACE]
    f.ret_if(buffer.equals(0), 0)
    f.for_range(0, buffer[COUNT], 1, lambda i: f.call("oarlock_clear", buffer + HEADER + i * CELL))
    f.call("oarlock_clear", context + WORKSPACE * WORD)


ROUTINES = (
    retain,
    release,
    clear,
    times,
    floor_divide,
    allocate,
    reserve,
    make_unique,
    adopt,
    item,
    append,
    measure_join,
    join,
    open_workspace,
    close,
)
