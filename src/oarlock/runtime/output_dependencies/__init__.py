"""Output dependencies: shows on the tape that a branch or loop computed one result from another.

The native backward pass takes such a gradient straight to the inputs. That is right unless someone
watches the earlier result, by a hook or by `paddle.grad`. So the later result gets one more node,
with an edge to the earlier. If that is watched, the node runs the graph again on Paddle's kernels
to find the part in question. It sends the part to the tensor that the user holds, and its negative
to the tensor behind that one, since the native pass will add it once more.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from graphlib import TopologicalSorter
from typing import Any

from oarlock.graph import Graph
from oarlock.host import eager, gradients, tape
from oarlock.ops.calls import call
from oarlock.runtime.output_dependencies.analysis import dependent_pairs
from oarlock.runtime.output_dependencies.lineage import with_lineage
from oarlock.runtime.replay import replay
from oarlock.transforms.autodiff import Derivative
from oarlock.transforms.rewriting import Pass

_REFUSAL = (
    "a hook or `paddle.grad` watches a result of `{}` from which a tensor's loop or `if` computed "
    'another result, and {}. Pass backend="paddle" to `to_static`'
)


def differentiate(graph: Graph, expand: Pass) -> tuple[Derivative, list[tuple[int, int]]]:
    """The derivative, and the `dependent_pairs`. A last result tells which hold on the path."""
    pairs = dependent_pairs(graph)
    tracked = with_lineage(graph, pairs) if pairs else graph
    return Derivative(tracked, expand, bare={i for pair in pairs for i in pair}), pairs


class OutputDependencies:
    def __init__(self, graph: Graph, pairs: list[tuple[int, int]]) -> None:
        self.graph, self.pairs = graph, pairs
        self._on_path = lru_cache(self._earlier_results)
        self.tensors = [i for i, passed in enumerate(graph.inputs) if not passed.is_number]

    def show(self, inputs: Sequence[Any], results: list[Any]) -> None:
        """Replaces the related results, which are `bare`, by those that the user is to get."""
        ordered = self._on_path(*results.pop().tolist())
        bare, versions = list(results), self._versions(inputs)
        for position, earlier in ordered.items():
            result = bare[position]
            if result.is_leaf:
                continue
            if earlier := [i for i in earlier if not bare[i].is_leaf]:
                nodes = {i: gradients.node_of(results[i]) for i in earlier}
                sources = [result, *(x for i in earlier for x in (results[i], bare[i]))]
                pull_back = partial(self._pull_back, inputs, versions, position, nodes)
                (result,) = tape.attach_bare(sources, [tape.hookable(result.detach())], pull_back)
            results[position] = tape.hookable(result)

    def _earlier_results(self, *orders: int) -> dict[int, list[int]]:
        """For each result in the pairs, the earliest first, those that it was computed from."""
        earlier: dict[int, list[int]] = {i: [] for pair in self.pairs for i in pair}
        for (source, result), order in zip(self.pairs, orders, strict=True):
            if order > 0:
                earlier[result].append(source)
        return {i: earlier[i] for i in TopologicalSorter(earlier).static_order()}

    def _versions(self, inputs: Sequence[Any]) -> list[int]:
        return [inputs[i].inplace_version for i in self.tensors]

    def _pull_back(
        self, inputs: Any, versions: list[int], position: int, nodes: dict[int, int], grads: Any
    ) -> list[Any]:
        (grad,), parts = grads, {}
        watched = [i for i, node in nodes.items() if gradients.is_watched(node)]
        if watched and grad is not None:
            if obstacle := self._obstacle(inputs, versions):
                raise RuntimeError(_REFUSAL.format(self.graph.name, obstacle))
            parts = self._parts(inputs, position, grad, watched)
        pairs = [(parts[i], -parts[i]) if i in parts else (None, None) for i in nodes]
        return [grad, *(x for pair in pairs for x in pair)]

    def _obstacle(self, inputs: Sequence[Any], versions: list[int]) -> str | None:
        if eager.is_grad_enabled():
            return "`create_graph` is set"
        if any(node.op is call and call.is_ordered(node) for node in self.graph.body.walk()):
            return "the call draws random numbers or has other effects"
        if versions != self._versions(inputs) or any(x.is_written for x in self.graph.inputs):
            return "an input has been changed in place"
        return None

    def _parts(self, inputs: Any, position: int, grad: Any, watched: list[int]) -> dict[int, Any]:
        """What reaches each watched result from the one at `position`, and through no other."""
        pairs = zip(inputs, self.graph.inputs, strict=True)
        leaves = [tape.as_leaf(x) if passed.requires_grad else x for x, passed in pairs]
        results, parts = replay(self.graph, copies=False)(*leaves), {}
        assert results is not None

        def keep(i: int, part: Any) -> Any:
            parts[i] = part.clone()
            return part.new_zeros(part.shape)

        with eager.grad_mode(True):
            for i in watched:
                results[i].register_hook(partial(keep, i))
        tape.backward([results[position]], [grad])
        return parts
