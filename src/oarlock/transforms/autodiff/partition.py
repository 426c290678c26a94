"""Min-cut partitioning: which residuals the forward pass saves, and what is rematerialized.

The choice is a minimum cut, by bytes, between what cannot be rematerialized and what is needed.
"""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from typing import TypeAlias

from oarlock.graph import Block, Node, Value, sizes
from oarlock.graph.reachability import reachable
from oarlock.ops import primitives as p
from oarlock.ops.calls import call
from oarlock.transforms.autodiff.activity import NotDifferentiable
from oarlock.transforms.autodiff.lists import is_list
from oarlock.transforms.queries import VIEWS, is_shallow_product, viewed

_BYTES_A_TENSOR = 4096
"""Handing a tensor from one pass to the other takes as long as storing so many bytes."""

_LARGE = 2**20  # In bytes.

_Vertex: TypeAlias = tuple[Value | None, bool]  # A value, before or after the edge that stores it.
_SOURCE: _Vertex = (None, False)
_SINK: _Vertex = (None, True)


def _is_under_recompute(node: Node | None) -> bool:
    if node is None or node.location is None or not node.location.is_recomputed:
        return False
    is_pure_call = node.op is call and not (call.is_ordered(node) or node.binds)
    return is_pure_call or isinstance(node.op, p.Primitive)


def can_rematerialize(node: Node | None) -> bool:
    if _is_under_recompute(node):
        return True
    if node is None or not isinstance(node.op, p.Primitive):
        return False
    is_cheap = isinstance(node.op, p.Lanewise) or node.op in VIEWS or not node.inputs
    return is_cheap or (is_shallow_product(node) and _cost(node.output) > _LARGE + _BYTES_A_TENSOR)


def operands_in_memory(block: Block) -> set[Value]:
    """What the forward pass cannot fuse away, and is small, so that storing it costs little."""
    operands = (viewed(x) for n in block.nodes if n.op in (call, p.matmul) for x in n.inputs)
    return {x for x in operands if _cost(x) < _LARGE and not _is_under_recompute(x.node)}


def choose_saved(needed: Iterable[Value], in_memory: Collection[Value]) -> list[Value]:
    """The residuals to save. What is needed and `in_memory` anyway is saved as it is."""
    wanted = dict.fromkeys(map(viewed, needed))
    settled = [x for x in wanted if x in in_memory and _has_operands(x)]
    network = _Network()
    pending = [x for x in wanted if x not in in_memory or not _has_operands(x)]
    for value in pending:
        network.connect((value, True), _SINK, math.inf)
    seen = {*settled, *pending}
    values = list(pending)
    for value in values:
        network.connect((value, False), (value, True), _cost(value))
        if value.node is None or not can_rematerialize(value.node):
            network.connect(_SOURCE, (value, False), math.inf)
            continue
        for operand in map(viewed, value.node.inputs):
            network.connect((operand, True), (value, False), math.inf)
            if operand not in seen:
                seen.add(operand)
                values.append(operand)
    late = network.side_of_sink()
    return settled + [x for x in values if (x, True) in late and (x, False) not in late]


def _has_operands(value: Value) -> bool:
    """Whether it is more than a constant, which costs nothing to make again."""
    return value.node is None or bool(value.node.inputs) or not can_rematerialize(value.node)


def _cost(value: Value) -> float:
    if is_list(value):
        raise NotDifferentiable("the gradient needs a list")
    return sizes.hint(sizes.product(value.shape)) * value.dtype.itemsize + _BYTES_A_TENSOR


class _Network:
    def __init__(self) -> None:
        self.room: dict[_Vertex, dict[_Vertex, float]] = defaultdict(dict)

    def connect(self, start: _Vertex, end: _Vertex, capacity: float) -> None:
        self.room[start][end] = capacity
        self.room[end].setdefault(start, 0)

    def side_of_sink(self) -> Collection[_Vertex]:
        """The sink's side of the minimum cut nearest to it, which rematerializes the least."""
        for start in list(self.room[_SOURCE]):
            while self._augment(start):
                pass
        return reachable([_SINK], lambda end: [x for x in self.room[end] if self.room[x][end] > 0])

    def _augment(self, start: _Vertex) -> bool:
        came_from, queue = {start: _SOURCE, _SOURCE: _SOURCE}, deque([start])
        while queue and _SINK not in came_from:
            here = queue.popleft()
            for there, room in self.room[here].items():
                if room > 0 and there not in came_from:
                    came_from[there] = here
                    queue.append(there)
        if _SINK not in came_from:
            return False
        path, end = [], _SINK
        while end != start:
            path.append((came_from[end], end))
            end = came_from[end]
        flow = min(self.room[a][b] for a, b in path)
        for a, b in path:
            self.room[a][b] -= flow
            self.room[b][a] += flow
        return True
