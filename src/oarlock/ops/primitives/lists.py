"""Ops on lists of tensors whose length is known only at run time. Lists are values: pure."""

from oarlock.graph import DType, ListType, Op, Size, Symbol, TensorType, Value, current_builder
from oarlock.graph.hint_policy import UNKNOWN_SIZE_HINT


def _with_symbols(shape: tuple[Size | None, ...]) -> tuple[tuple[Size, ...], list[Symbol]]:
    fresh = {axis: Symbol(UNKNOWN_SIZE_HINT) for axis, size in enumerate(shape) if size is None}
    known = tuple(fresh[axis].size if size is None else size for axis, size in enumerate(shape))
    return known, list(fresh.values())


class EmptyList(Op):
    def __call__(self, type: ListType) -> Value:
        return current_builder().add(self, [], [type]).output


class Append(Op):
    """The list with one more tensor. Sizes in which that differs from the rest become `None`."""

    def __call__(self, items: Value, item: Value) -> Value:
        pairs = zip(items.type.shape, item.shape, strict=True)
        type = ListType(items.dtype, tuple(a if a == b else None for a, b in pairs))
        return current_builder().add(self, [items, item], [type]).output


class Length(Op):
    """The number of tensors, as a 0-d int64."""

    def __call__(self, items: Value) -> Value:
        return current_builder().add(self, [items], [TensorType(DType.INT64, ())]).output


class ListItem(Op):
    """The tensor at a 0-d int64 position. One outside `0..length - 1` fails the graph."""

    def __call__(self, items: Value, position: Value) -> Value:
        shape, fresh = _with_symbols(items.type.shape)
        type = TensorType(items.dtype, shape)
        return current_builder().add(self, [items, position], [type], binds=fresh).output


class ListJoin(Op):
    """The tensors joined along `axis`, a new one if `stack`.

    An empty list, or tensors that do not fit each other, fail the graph.
    """

    def __call__(self, items: Value, axis: int, stack: bool) -> Value:
        item_shape = items.type.shape
        shape, fresh = _with_symbols((*item_shape[:axis], None, *item_shape[axis + (not stack) :]))
        attrs = {"axis": axis, "stack": stack}
        type = TensorType(items.dtype, shape)
        return current_builder().add(self, [items], [type], attrs, binds=fresh).output


empty_list = EmptyList("empty_list")
list_append = Append("list_append")
list_length = Length("list_length")
list_item = ListItem("list_item")
list_join = ListJoin("list_join")
