"""Lays out a program's workspace: a fixed arena, and cells for all that it cannot hold."""

import bisect

_UNIT = 64


class Arena:
    """Hands out offsets, the lowest that fit first, so that the cache sees few addresses."""

    def __init__(self) -> None:
        self.size = 0
        self._taken: list[tuple[int, int]] = []
        self._packed = 0  # So many of the first ranges have no gap before them.

    def take(self, size: int) -> int:
        size = -(-size // _UNIT) * _UNIT or _UNIT
        if size % 4096 == 0:
            size += 5 * _UNIT  # Streams that are whole pages apart contend for cache sets.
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
        return start

    def give_back(self, start: int) -> None:
        position = bisect.bisect_left(self._taken, (start, 0))
        del self._taken[position]
        self._packed = min(self._packed, position)


class Cells:
    """Hands out the numbers of cells. Those that keep their buffer never mix with the others."""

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

    def give_back(self, number: int) -> None:
        self._free[self._keeps[number]].append(number)
