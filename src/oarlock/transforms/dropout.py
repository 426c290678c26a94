"""Replaces dropout by a pure function of a key, so that it fuses and its mask need not be stored.

A run draws one number from Paddle's generator. Each use's key comes from that number, from which
use it is, and from the trips of the loops around it.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from oarlock.graph import Block, DType, Graph, Node, TensorType, Value
from oarlock.host import eager
from oarlock.host.kernels import kernel_named
from oarlock.ops import primitives as p
from oarlock.ops.calls import Slot, call
from oarlock.ops.formulas import expand
from oarlock.ops.primitives.elementwise import COMPUTABLE
from oarlock.transforms.rewriting import Rewriter, respelled

_KERNELS = ("dropout", "rnn")


def with_keyed_dropout(graph: Graph) -> Graph:
    return _Keying(graph).run() if any(map(_drops, graph.body.walk())) else graph


def _drops(node: Node) -> bool:
    if node.op is not call or not call.is_ordered(node):
        return False
    return node.attrs["kernel"].name in _KERNELS and node.inputs[0].dtype in COMPUTABLE


class _Keying(Rewriter):
    def __init__(self, source: Graph) -> None:
        super().__init__(source)
        self.uses = itertools.count()
        self.keys: list[Value] = []  # Of the run, and of the present trip of each loop.

    def begin(self) -> None:
        self.builder.location = next(filter(_drops, self.source.body.walk())).location
        args: Any = (0, 2**31 - 1, [], eager.PADDLE_DTYPES[DType.INT32], eager.place_of("cpu"))
        attrs = {"kernel": kernel_named("randint"), "args": args, "kwargs": {}, "results": (0,)}
        self.keys.append(self.builder.add(call, [], [TensorType(DType.INT32, ())], attrs).output)

    def rewrite(self, node: Node) -> Sequence[Value]:
        if node.op is p.loop and any(map(_drops, node.blocks[0].walk())):
            return self._loop(node)
        if not _drops(node):
            return self.copy(node)
        attrs = node.attrs | {"kwargs": {**node.attrs["kwargs"], "key": Slot(len(node.inputs))}}
        expansion = expand(attrs, [*self.mapped(node.inputs), self._next_key()])
        if expansion is None:
            return self.copy(node)
        self.builder.block.nodes += expansion[0]
        return respelled(expansion[1], node)

    def _next_key(self) -> Value:
        return p.scramble(p.constant(next(self.uses), DType.INT32), self.keys[-1])

    def _loop(self, node: Node) -> list[Value]:
        (body,), key, first = node.blocks, self._next_key(), p.constant(0, DType.INT32)
        trip = Value(first.type)
        new = Block([trip, *self.declare(body.params)], binds=body.binds)
        with self.builder.inside(new):
            self.keys.append(p.scramble(trip, key))
            again, *results = self.inline(body)
            new.results = [again, trip + 1, *results]
        self.keys.pop()
        self.builder.location = node.location
        inputs, types = [first, *self.mapped(node.inputs)], [x.type for x in (trip, *node.outputs)]
        return self.builder.add(p.loop, inputs, types, {}, [new], node.binds).outputs[1:]
