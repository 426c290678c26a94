"""How the "paddle" back end runs the ops of `ops.autograd`: on Paddle's tape."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle

from oarlock.graph import Block, GraphFailure, Node, Value
from oarlock.host import abi, eager, tape
from oarlock.ops.autograd import custom_gradient, gradient
from oarlock.ops.calls import call
from oarlock.transforms.queries import free_values, made_by, reads

Runner = Callable[[list[Any], dict[Value, Any], Any], Sequence[Any]]


def take_gradient(node: Node, tensors: Sequence[Any]) -> list[Any]:
    held = dict(zip(node.inputs, tensors, strict=True))
    outputs, seeds, targets, stops = ([held[x] for x in part] for part in gradient.operands(node))
    totals = tape.gradients(outputs, seeds, targets, node.attrs["create_graph"], stops)
    if node.attrs["reports"]:
        pairs = zip(totals, targets, strict=True)
        grads = [paddle.zeros_like(x) if grad is None else grad for grad, x in pairs]
        return [*grads, *(np.array(grad is not None) for grad in totals)]
    if any(grad is None for grad in totals):
        raise GraphFailure("an input of `paddle.grad` is unused", node.location)
    return totals


def custom_gradient_step(
    node: Node, runner: Callable[[Block], Runner], as_tensor: Callable[[Any], Any]
) -> Runner:
    runners = {block: runner(block) for block in node.blocks}
    closure, count = [x for block in node.blocks for x in free_values(block)], len(node.outputs)
    is_registered = _can_register(node)

    def step(held: list[Any], values: dict[Value, Any], symbols: Any) -> Sequence[Any]:
        tensors = list(map(as_tensor, held))
        kept, sizes = {x: values[x] for x in closure}, dict(symbols)

        def run(block: Block, arguments: list[Any]) -> list[Any]:
            return list(map(as_tensor, runners[block](arguments, dict(kept), dict(sizes))))

        if is_registered and not tensors[0].is_leaf and eager.is_grad_enabled():
            # The nodes of one tensor share a real hook, in which the last node comes first.
            maker = made_by(node.inputs[0], custom_gradient)
            hooks = values[maker.blocks[0].params[0]] if maker else []
            if not hooks:
                tape.add_hook(tensors[0], partial(_run_hooks, hooks, tensors[0].detach()))
            hooks.insert(0, partial(run, node.blocks[0]))
            values[node.blocks[0].params[0]] = hooks
            return tensors[:1]
        return _ReplayedPyLayer(node, tensors[:count], tensors[count:], run).outputs()

    return step


def _can_register(node: Node) -> bool:
    """Whether it can be a real hook, which also sees what a higher derivative sends to the result
    that an op has saved. One that reads its own tensor would keep that alive for ever.
    """
    maker = node.inputs[0].node if custom_gradient.is_hook(node) else None
    if not (maker and (maker.op is call or _can_register(maker))):
        return False
    (block,) = node.blocks
    used = [*block.results, *(x for inner in block.nodes for x in reads(inner))]
    return block.params[0] not in used


def _run_hooks(hooks: list[Any], result: Any, grad: Any) -> Any:
    for hook in hooks if grad is not None else ():
        (grad,) = hook([result, grad])
    return grad


class _ReplayedPyLayer:
    def __init__(self, node: Node, results: list[Any], sources: list[Any], run: Any) -> None:
        self.node, self.results, self.run = node, [x.detach() for x in results], run
        self.taped = {i: x for i, x in enumerate(sources) if not x.stop_gradient}

    def outputs(self) -> list[Any]:
        if not (self.taped and eager.is_grad_enabled()):
            return self.results
        if not abi.PYLAYERS():
            raise GraphFailure(str(abi.PYLAYERS), self.node.location)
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
        source_grads = self.run(backward.block, [*self.outputs(), *given])
        by_source = dict(zip(backward.yields, source_grads, strict=True))
        return [by_source.get(i) for i in self.taped]
