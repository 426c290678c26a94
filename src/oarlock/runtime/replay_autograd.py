"""How the "paddle" back end runs the ops of `ops.autograd`: on Paddle's tape."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from oarlock.graph import Block, GraphFailure, Node, Value
from oarlock.host import eager, tape
from oarlock.ops.autograd import custom_gradient, gradient
from oarlock.transforms.queries import free_values

Runner = Callable[[list[Any], dict[Value, Any], Any], Sequence[Any]]


def take_gradient(node: Node, tensors: Sequence[Any]) -> list[Any]:
    held = dict(zip(node.inputs, tensors, strict=True))
    outputs, seeds, targets, stops = ([held[x] for x in part] for part in gradient.operands(node))
    found = tape.gradients(outputs, seeds, targets, node.attrs["create_graph"], stops)
    if node.attrs["reports"]:
        pairs = zip(found, targets, strict=True)
        grads = [paddle.zeros_like(x) if grad is None else grad for grad, x in pairs]
        return [*grads, *(np.array(grad is not None) for grad in found)]
    if any(grad is None for grad in found):
        raise GraphFailure("an input of `paddle.grad` is unused", node.location)
    return found


def custom_gradient_step(
    node: Node, runner: Callable[[Block], Runner], as_tensor: Callable[[Any], Any]
) -> Runner:
    runners = {block: runner(block) for block in node.blocks}
    closure, count = [x for block in node.blocks for x in free_values(block)], len(node.outputs)

    def step(held: list[Any], values: dict[Value, Any], symbols: Any) -> Sequence[Any]:
        tensors = list(map(as_tensor, held))
        kept, sizes = {x: values[x] for x in closure}, dict(symbols)

        def run(block: Block, arguments: list[Any]) -> list[Any]:
            return list(map(as_tensor, runners[block](arguments, dict(kept), dict(sizes))))

        return _Application(node, tensors[:count], tensors[count:], run).outputs()

    return step


class _Application:
    def __init__(self, node: Node, results: list[Any], sources: list[Any], run: Any) -> None:
        self.node, self.results, self.run = node, [x.detach() for x in results], run
        self.taped = {i: x for i, x in enumerate(sources) if not x.stop_gradient}

    def outputs(self) -> list[Any]:
        if not (self.taped and eager.is_grad_enabled()):
            return self.results
        outputs = [x.clone() for x in self.results]  # One on a source's memory is taken as it.
        bare = tape.attach_bare(list(self.taped.values()), outputs, self.pull_back)
        return list(bare if self.node.attrs["is_pylayer"] else map(tape.hookable, bare))

    def pull_back(self, grads: Sequence[Any]) -> list[Any]:
        backward = custom_gradient.backward(self.node, tuple(grad is not None for grad in grads))
        if backward is None:
            raise RuntimeError("the backward of a PyLayer raises without all its gradients")
        given = [
            paddle.zeros_like(result) if grad is None else grad
            for result, grad, takes in zip(self.results, grads, backward.given, strict=True)
            if takes
        ]
        found = self.run(backward.block, [*self.outputs(), *given])
        by_source = dict(zip(backward.yields, found, strict=True))
        return [by_source.get(i) for i in self.taped]
