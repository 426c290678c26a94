"""The iterators of `itertools`, each under its own name."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

from oarlock.capture.polyfills import iterators
from oarlock.capture.polyfills.markers import ABSENT, DONE


class Count(iterators.Iterator):
    __slots__ = ("step", "value")

    def __init__(self, start: Any = 0, step: Any = 1) -> None:
        self.value, self.step = start, step

    def advance(self, default: Any) -> Any:
        value = self.value
        self.value = value + self.step
        return value


class Repeat(iterators.Iterator):
    __slots__ = ("item", "left")

    def __init__(self, object: Any, times: Any = None) -> None:
        self.item, self.left = object, None if times is None else operator.index(times)

    def advance(self, default: Any) -> Any:
        if self.left is not None:
            if self.left <= 0:
                return default
            self.left -= 1
        return self.item

    def __length_hint__(self) -> Any:
        return NotImplemented if self.left is None else max(self.left, 0)


def chain(*iterables: Any) -> Iterator[Any]:
    return chain_from(None, iterables)


def chain_from(_: Any, iterables: Any, /) -> Iterator[Any]:
    return (item for iterable in iterables for item in iterable)


def cycle(iterable: Any, /) -> Iterator[Any]:
    saved = []
    for item in iterable:
        saved.append(item)
        yield item
    while saved:
        for item in saved:
            yield item


def islice(iterable: Any, /, *bounds: Any) -> Iterator[Any]:
    window = slice(*bounds)
    start, step = window.start or 0, 1 if window.step is None else window.step
    if start < 0 or step < 1 or (window.stop is not None and window.stop < 0):
        raise ValueError("Indices for islice() must be None or an integer: 0 <= x <= sys.maxsize.")
    return _sliced(iter(iterable), start, window.stop, step)


def _sliced(source: Any, start: int, stop: int | None, step: int) -> Iterator[Any]:
    position = 0
    while stop is None or position < max(start, stop):
        item = next(source, DONE)
        if item is DONE:
            return
        if position >= start and (position - start) % step == 0:
            yield item
        position += 1


def accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    total = ABSENT if initial is None else initial
    if total is not ABSENT:
        yield total
    for item in iterable:
        total = item if total is ABSENT else (func or operator.add)(total, item)
        yield total


def pairwise(iterable: Any, /) -> Iterator[Any]:
    previous = ABSENT
    for item in iterable:
        if previous is not ABSENT:
            yield previous, item
        previous = item


def zip_longest(*iterables: Any, fillvalue: Any = None) -> Iterator[Any]:
    sources: list[Any] = [iter(iterable) for iterable in iterables]
    while True:
        items = []
        for position, source in enumerate(sources):
            item = DONE if source is None else next(source, DONE)
            if item is DONE:
                sources[position] = None
            items.append(fillvalue if item is DONE else item)
        if all(source is None for source in sources):
            return
        yield tuple(items)


def starmap(function: Any, iterable: Any, /) -> Iterator[Any]:
    return (function(*args) for args in iterable)


def compress(data: Any, selectors: Any) -> Iterator[Any]:
    return (item for item, keep in zip(data, selectors, strict=False) if keep)


def filterfalse(test: Any, iterable: Any, /) -> Iterator[Any]:
    return (item for item in iterable if not (test or bool)(item))


def takewhile(test: Any, iterable: Any, /) -> Iterator[Any]:
    for item in iterable:
        if not test(item):
            return
        yield item


def dropwhile(test: Any, iterable: Any, /) -> Iterator[Any]:
    is_dropping = True
    for item in iterable:
        is_dropping = is_dropping and bool(test(item))
        if not is_dropping:
            yield item


def batched(iterable: Any, n: int, *, strict: bool = False) -> Iterator[Any]:
    if n < 1:
        raise ValueError("n must be at least one")
    source = iter(iterable)

    def take() -> tuple[Any, ...]:
        batch = tuple(islice(source, n))
        if strict and 0 < len(batch) < n:
            raise ValueError("batched(): incomplete batch")
        return batch

    return (batch for batch in iter(take, ()))


def tee(iterable: Any, n: int = 2, /) -> tuple[Iterator[Any], ...]:
    source = iter(iterable)
    seen: list[Any] = []

    def reader() -> Iterator[Any]:
        for position in itertools.count():
            if position == len(seen):
                seen.append(next(source, DONE))
            if seen[position] is DONE:
                return
            yield seen[position]

    return tuple([reader() for _ in range(n)])


def groupby(iterable: Any, key: Any = None) -> Iterator[Any]:
    source = iter(iterable)
    ahead: list[Any] = []  # The next item and its key, once read.
    groups = 0

    def peek() -> bool:
        if not ahead and (item := next(source, DONE)) is not DONE:
            ahead[:] = item, item if key is None else key(item)
        return bool(ahead)

    def group(label: Any, number: int) -> Iterator[Any]:
        while groups == number and peek() and ahead[1] == label:
            item = ahead[0]
            ahead.clear()
            yield item

    while peek():
        label = ahead[1]
        yield label, group(label, groups)
        groups += 1
        while peek() and ahead[1] == label:
            ahead.clear()


def index_tuples(arrange: Any, sizes: tuple[int, ...], *args: Any, **kwargs: Any) -> Any:
    return tuple(arrange(*map(range, sizes), *args, **kwargs))


def product(*iterables: Any, repeat: int = 1) -> Iterator[Any]:
    pools = [tuple(iterable) for iterable in iterables] * repeat
    picks = index_tuples(itertools.product, tuple(map(len, pools)))
    return (tuple([pool[i] for pool, i in zip(pools, pick, strict=True)]) for pick in picks)


def _arrangements(arrange: Any, iterable: Any, r: Any) -> Iterator[Any]:
    pool = tuple(iterable)
    picks = index_tuples(arrange, (len(pool),), r)
    return (tuple([pool[i] for i in pick]) for pick in picks)


# Each has a generator of its own, since the code of a generator tells what class it passes for.
def permutations(iterable: Any, r: Any = None) -> Iterator[Any]:
    return (items for items in _arrangements(itertools.permutations, iterable, r))


def combinations(iterable: Any, r: int) -> Iterator[Any]:
    return (items for items in _arrangements(itertools.combinations, iterable, r))


def combinations_with_replacement(iterable: Any, r: int) -> Iterator[Any]:
    return (items for items in _arrangements(itertools.combinations_with_replacement, iterable, r))
