"""Memory planning: a workspace is a static arena, and cells (buffer slots) for the rest."""

import bisect
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

from oarlock.schedule.target import CACHE_LINE
from oarlock.schedule.views import Buffer


class Arena:
    """A first-fit allocator of offsets. The lowest go first, so the cache sees few addresses."""

    def __init__(self) -> None:
        self.size = 0
        self._offsets: dict[Buffer, int] = {}
        self._taken: list[tuple[int, int]] = []
        self._packed = 0  # So many of the first ranges have no gap before them.

    def offset(self, storage: Buffer) -> int | None:
        return self._offsets.get(storage)

    def take(self, storage: Buffer, size: int) -> None:
        size = -(-size // CACHE_LINE) * CACHE_LINE or CACHE_LINE
        if size % 4096 == 0:
            size += 5 * CACHE_LINE  # Streams that are whole pages apart contend for cache sets.
        taken, start = self._taken, self._taken[self._packed - 1][1] if self._packed else 0
        while self._packed < len(taken) and taken[self._packed][0] == start:
            start = taken[self._packed][1]
            self._packed += 1
        position = self._packed
        while position < len(taken) and taken[position][0] - start < size:
            start = taken[position][1]
            position += 1
        taken.insert(position, (start, start + size))
        self.size = max(self.size, start + size)
        self._offsets[storage] = start

    def release(self, storage: Buffer) -> None:
        position = bisect.bisect_left(self._taken, (self._offsets.pop(storage), 0))
        del self._taken[position]
        self._packed = min(self._packed, position)

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """Surrounds the body of a loop."""
        yield


class CheckedArena(Arena):
    """An arena that raises if the plan could let two live storages overlap.

    A storage must lie apart from all that are held with it, and must be held at each of its uses.
    """

    def __init__(self) -> None:
        super().__init__()
        self._held: list[tuple[int, int]] = []  # Sorted, and kept apart from what is checked.
        self._gone: set[Buffer] = set()

    def offset(self, storage: Buffer) -> int | None:
        if storage in self._gone:
            raise AssertionError(f"the arena has given away {storage}, which is still in use")
        return super().offset(storage)

    def take(self, storage: Buffer, size: int) -> None:
        super().take(storage, size)
        span = self._offsets[storage], self._offsets[storage] + size
        self._held.insert(position := bisect.bisect(self._held, span), span)
        around = self._held[max(position - 1, 0) : position + 2]
        if span[1] > self.size or any(stop > start for (_, stop), (start, _) in pairwise(around)):
            raise AssertionError(f"the arena has put {storage} over other memory")

    def release(self, storage: Buffer) -> None:
        del self._held[bisect.bisect_left(self._held, (self._offsets[storage], 0))]
        super().release(storage)
        self._gone.add(storage)

    @contextmanager
    def repeating(self) -> Iterator[None]:
        before = set(self._offsets)
        yield
        if not before <= self._offsets.keys():
            raise AssertionError("the arena has given away what the next trip of a loop may use")


class BufferSlots:
    """An allocator of cell numbers. Cells that keep their buffer never mix with the others."""

    def __init__(self) -> None:
        self.count = 0
        self._free: dict[bool, list[int]] = {False: [], True: []}
        self._keeps: list[bool] = []

    def take(self, keeps: bool) -> int:
        if self._free[keeps]:
            return self._free[keeps].pop()
        self._keeps.append(keeps)
        self.count += 1
        return self.count - 1

    def release(self, number: int) -> None:
        self._free[self._keeps[number]].append(number)
