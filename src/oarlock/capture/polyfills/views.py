"""Stand-ins for the views of a dict that are made in a call.

At a break a stand-in becomes the real thing, also where it is the `self` of a method here. So the
methods read it only through `table_of` and `kind_of`.
"""

import collections
import gc
import operator
from typing import Any

from oarlock.capture.polyfills.iterators import TableIterator
from oarlock.capture.polyfills.mappings import stored_keys

_SET_LIKE: Any = (set, frozenset, type({}.keys()), type({}.items()))


def table_of(view: Any) -> Any:
    """The dict behind a real view or proxy. A rule answers for a stand-in."""
    return gc.get_referents(view)[0]


def kind_of(view: Any) -> str:
    """The kind of a real view: keys, values or items. A rule answers for a stand-in."""
    return type(view).__name__.rpartition("_")[2]


def real_view(table: Any, kind: str) -> Any:
    is_ordered = isinstance(table, collections.OrderedDict)
    return getattr(collections.OrderedDict if is_ordered else dict, kind)(table)


def _compare(view: Any, test: Any, other: Any) -> Any:
    if kind_of(view) == "values" or not isinstance(other, _SET_LIKE):
        return NotImplemented
    part, whole = (other, view) if test is operator.ge or test is operator.gt else (view, other)
    return test(len(view), len(other)) and False not in [item in whole for item in part]


class TableView:
    """`keys()`, `values()` or `items()` of a dict."""

    __slots__ = ("kind", "table")

    def __init__(self, kind: str, table: Any, /) -> None:
        self.table, self.kind = table, kind

    def __iter__(self) -> Any:
        table = table_of(self)
        return TableIterator(table, stored_keys(table), kind_of(self))

    def __reversed__(self) -> Any:
        table = table_of(self)
        return TableIterator(table, stored_keys(table), kind_of(self), -1)

    def __len__(self) -> int:
        return dict.__len__(table_of(self))

    def __contains__(self, wanted: Any) -> bool:
        if kind_of(self) == "keys":
            return dict.__contains__(table_of(self), wanted)
        return wanted in list(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self)!r})"

    def __eq__(self, other: Any) -> Any:
        return _compare(self, operator.eq, other)

    def __le__(self, other: Any) -> Any:
        return _compare(self, operator.le, other)

    def __ge__(self, other: Any) -> Any:
        return _compare(self, operator.ge, other)

    def __lt__(self, other: Any) -> Any:
        return _compare(self, operator.lt, other)

    def __gt__(self, other: Any) -> Any:
        return _compare(self, operator.gt, other)

    def __and__(self, other: Any) -> set[Any]:
        return set(self) & set(other)

    def __or__(self, other: Any) -> set[Any]:
        return set(self) | set(other)

    def __xor__(self, other: Any) -> set[Any]:
        return set(self) ^ set(other)

    def __sub__(self, other: Any) -> set[Any]:
        return set(self) - set(other)

    def __rsub__(self, other: Any) -> set[Any]:
        return set(other) - set(self)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def isdisjoint(self, other: Any) -> bool:
        return not self & other


class TableProxy:
    """A `mappingproxy`."""

    __slots__ = ("table",)

    def __init__(self, table: Any) -> None:
        self.table = table

    def get(self, key: Any, default: Any = None, /) -> Any:
        return table_of(self).get(key, default)

    def keys(self) -> Any:
        return table_of(self).keys()

    def values(self) -> Any:
        return table_of(self).values()

    def items(self) -> Any:
        return table_of(self).items()

    def copy(self) -> Any:
        return table_of(self).copy()

    def __getitem__(self, key: Any) -> Any:
        return table_of(self)[key]

    def __contains__(self, key: Any) -> bool:
        return key in table_of(self)

    def __iter__(self) -> Any:
        return iter(table_of(self))

    def __reversed__(self) -> Any:
        return reversed(table_of(self))

    def __len__(self) -> int:
        return len(table_of(self))

    def __eq__(self, other: Any) -> Any:
        return table_of(self) == other

    def __or__(self, other: Any) -> Any:
        return table_of(self) | other

    def __ror__(self, other: Any) -> Any:
        return other | table_of(self)

    def __str__(self) -> str:
        return str(table_of(self))

    def __repr__(self) -> str:
        return f"mappingproxy({table_of(self)!r})"
