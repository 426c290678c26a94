"""A call of one of Paddle's kernels as a node: the normal form of everything captured."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from oarlock.graph import Block, Node, Op, Polynomial, Symbol, Type, Value, current_builder
from oarlock.host.collectives import Collective
from oarlock.host.kernels import PaddleOp
from oarlock.ops.operands import Operand, Scalar


@dataclass(frozen=True)
class Slot:
    """A placeholder for input `index` of the node, within its arguments."""

    index: int
    is_number: bool = False  # The 0-d input is passed as a Python bool, int or float.
    hint: bool | int | float = field(default=0, compare=False)  # A number that it may well be.


class IntegerEdges(NamedTuple):
    """The positions of a call's integer and bool inputs and outputs that gradients pass through."""

    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


class PaddleCall(NamedTuple):
    """The payload of a `call` node. `args` and `kwargs` are nests of constants, slots and sizes.

    The node is pure. Its outputs are the leaves of the op's result at the positions `results`,
    followed by the new contents of the inputs at the positions `writes`.
    """

    op: PaddleOp
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    integer_edges: IntegerEdges | None = None
    is_gradient: bool = False  # Differentiation made it.
    is_tried: bool = False  # It stands under a `try`, so even a saved model keeps its failure.

    @property
    def arguments(self) -> dict[str, Any]:
        return self.op.bind(self.args)

    @property
    def attrs(self) -> dict[str, Any]:
        return {"call": self}

    def slots(self) -> list[Slot]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if type(leaf) is Slot]

    def emit(
        self, inputs: Iterable[Value], types: Iterable[Type], binds: Iterable[Symbol] = ()
    ) -> Node:
        return current_builder().add(call, inputs, types, self.attrs, binds=binds)


def call_of(node: Node) -> PaddleCall:
    return node.attrs["call"]


def called_name(node: Node | None) -> str:
    """The name of the Paddle op that a node calls, or "" if it is no call."""
    return call_of(node).op.name if node is not None and node.op is call else ""


def amend_call(node: Node, **changes: Any) -> None:
    node.attrs = call_of(node)._replace(**changes).attrs


def set_ordered(node: Node) -> None:
    """Makes a call run in its place, even if nothing uses its results."""
    amend_call(node, op=replace(call_of(node).op, is_ordered=True))


def map_nest(change: Callable[[Any], Any], nest: Any) -> Any:
    """Applies `change` to the leaves of nested lists, tuples, dicts, slices and calls."""
    if type(nest) in (list, tuple):
        return type(nest)(map_nest(change, item) for item in nest)
    if type(nest) is dict:
        return {key: map_nest(change, item) for key, item in nest.items()}
    if type(nest) is slice:
        return slice(*map_nest(change, (nest.start, nest.stop, nest.step)))
    if type(nest) is PaddleCall:
        return PaddleCall(*map_nest(change, tuple(nest)))
    return change(nest)


def leaves(nest: Any) -> list[Any]:
    items: list[Any] = []
    map_nest(items.append, nest)
    return items


def operands_in(nest: Any) -> list[Operand]:
    """The distinct operands of a nest, in order."""
    return list(dict.fromkeys(leaf for leaf in leaves(nest) if type(leaf) is Operand))


class _ArrayKey:
    """The bytes of a large array as a key, which neither copies them nor hashes them all."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __hash__(self) -> int:
        return hash(self.array.flat[:: self.array.size // 64].tobytes())

    def __eq__(self, other: object) -> bool:
        return type(other) is _ArrayKey and self.array.tobytes() == other.array.tobytes()


def attribute_key(item: Any) -> Any:
    """A key for attributes. 1, 1.0 and True give different keys, as do 0.0 and -0.0."""
    kind = type(item)
    if kind in (int, str, Polynomial, Slot):
        return item
    if kind is tuple or kind is list or kind is PaddleCall:
        return kind, *map(attribute_key, item)
    if kind is dict:
        return kind, *item, *map(attribute_key, item.values())
    if kind is np.ndarray:
        return item.dtype.str, item.shape, item.tobytes() if item.size < 256 else _ArrayKey(item)
    if kind is slice:
        return kind, *map(attribute_key, (item.start, item.stop, item.step))
    return kind, repr(item)


def fill_slots(nest: Any, inputs: Sequence[Value]) -> Any:
    """The arguments as a formula takes them: a Value for a tensor, a Scalar for a number."""

    def fill(leaf: Any) -> Any:
        if type(leaf) is not Slot:
            return leaf
        return Scalar(inputs[leaf.index], leaf.hint) if leaf.is_number else inputs[leaf.index]

    return map_nest(fill, nest)


class CallOp(Op):
    """A call of a Paddle op. Lowering replaces it by its formula; what remains is a host call."""

    def is_ordered(self, node: Node) -> bool:
        return call_of(node).op.is_ordered

    def describe(self, node: Node, operands: list[str]) -> str:
        def show(nest: Any) -> str:
            named = map_nest(lambda x: _Text(operands[x.index]) if type(x) is Slot else x, nest)
            return repr(named)

        arguments = [show(argument) for argument in call_of(node).args]
        arguments += [f"{key}={show(argument)}" for key, argument in call_of(node).kwargs.items()]
        return f"paddle.{called_name(node)}({', '.join(arguments)})"


class _Text(str):
    def __repr__(self) -> str:
        return str(self)


call = CallOp("call")


def is_collective(node: Node) -> bool:
    return node.op is call and type(call_of(node).op) is Collective


def communicates(nodes: Iterable[Node]) -> bool:
    """Whether the nodes or their blocks hold a collective, those of backward passes included."""
    return any(map(is_collective, Block(nodes=list(nodes)).walk()))
