"""Runs a forward graph, and puts nodes on Paddle's tape that run its backward graphs."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from oarlock import progress
from oarlock.graph import Graph
from oarlock.host import eager, gradients, tape
from oarlock.runtime.collector import collecting_rarely
from oarlock.runtime.relating import Relations
from oarlock.runtime.remembering import remembered
from oarlock.transforms.differentiate import BACKWARD, Derivative, NotDifferentiable, Stage

if TYPE_CHECKING:
    from oarlock.runtime.program import Program

_Taped: TypeAlias = tuple[tuple[bool, bool], ...]
"""For each input of a backward graph, whether it needs a gradient in turn, and minds zeros."""

MOST_PULLBACKS = 256
"""Of one graph. Each set of results that get a gradient has its own."""

_MODIFIED = "a tensor used in gradient computation has been modified by an inplace operation"
_NO_HIGHER_ORDER = (
    '`{}` has no gradient of its own, because {}. Pass backend="paddle" to `to_static`'
)
_ZEROS = (
    "an input of a compiled function gets a gradient of zeros where eager may give it none, as "
    "it matters only to a result of a tensor's loop or `if` that got no gradient. Optimizers with "
    'weight decay or momentum tell the two apart. Pass backend="paddle" to `to_static`'
)


def differentiated(graph: Graph) -> tuple[Derivative, str]:
    """With a name of its own, since backward graphs fit only the very forward graph that it has."""
    return remembered("derivative", graph, lambda: (Derivative(graph), os.urandom(16).hex()))


class Training:
    """A backward graph is compiled when it is first run, for most calls never go backward."""

    def __init__(
        self, graph: Graph, derivative: Derivative, name: str, compile: Callable[[Graph], Program]
    ) -> None:
        self.derivative, self.name, self.compile = derivative, name, compile
        self.forward = compile(derivative.forward)
        self._relations = Relations(graph, derivative.relations) if derivative.relations else None
        self.is_first_order = not graph.name.endswith(BACKWARD)
        self._pullbacks: dict[Any, tuple[Program, list[int]]] = {}
        self._lock = threading.RLock()

    def run(self, *inputs: Any) -> tuple[Any, ...] | None:
        derivative, was_enabled = self.derivative, eager.is_grad_enabled()
        eager.set_grad_enabled(False)
        try:
            results = self.forward.run(*inputs)
            if results is None:
                return None
            eager.set_grad_enabled(True)
            values = [*inputs, *results]
            numbers = results[-1].tolist() if derivative.has_numbers else []
            for place in derivative.leaves:
                values[place].stop_gradient = False
            for place in derivative.dead_ends:
                values[place] = gradients.as_computed(values[place])
            for stage in derivative.stages:
                self._attach(stage, values, numbers)
            own = values[len(inputs) : len(inputs) + derivative.result_count]
            if self._relations:
                self._relations.show(inputs, own)
            for position in derivative.of_inner_leaves:
                if own[position].stop_gradient:
                    own[position] = gradients.as_computed(own[position])
        finally:
            eager.set_grad_enabled(was_enabled)
        return tuple(own)

    def _attach(self, stage: Stage, values: list[Any], numbers: list[int]) -> None:
        places, ends, count = stage.inputs, stage.outputs, self.derivative.size_count
        if len(numbers) > count:
            flags = stage.flags
            places = [i for i in places if i not in flags or numbers[count + flags[i]]]
            places = [i for i in places if not values[i].stop_gradient]
            ends = [i for i in ends if i not in flags or numbers[count + flags[i]]]
        if places and ends:
            node = _Pass(self, stage, values, places, numbers[:count])
            outputs = [values[i] for i in ends]
            taped = tape.attach_bare(node.inputs, outputs, partial(node.pull_back_outputs, ends))
            for place, output in zip(ends, taped, strict=True):
                values[place] = output if place in stage.bare else tape.hookable(output)

    def pullback(
        self, stage: Stage, seeds: tuple[int, ...], taped: _Taped = ()
    ) -> tuple[Program, list[int]]:
        """The program, and the places of the inputs whose gradients it gives."""
        key = stage, seeds, taped
        if (found := self._pullbacks.get(key)) is None:
            with self._lock, progress.compiling("a backward pass"), collecting_rarely():
                progress.reach("differentiate")
                which = f"pullback {self.name} {self.derivative.stages.index(stage)} {seeds}"
                make = partial(self.derivative.pullback, stage, seeds)
                graph, yields = remembered(which, None, make)
                for i, (needs, minds) in enumerate(taped):
                    graph.inputs[i] = replace(
                        graph.inputs[i], requires_grad=needs, minds_zeros=minds
                    )
                try:
                    found = self._pullbacks[key] = self.compile(graph), yields
                except NotDifferentiable as reason:
                    raise RuntimeError(_NO_HIGHER_ORDER.format(graph.name, reason)) from None
                if len(self._pullbacks) > MOST_PULLBACKS:
                    del self._pullbacks[next(iter(self._pullbacks))]
        return found

    def backward_programs(self) -> list[Program]:
        return [self.pullback(stage, tuple(stage.outputs))[0] for stage in self.derivative.stages]


class _Pass:
    """What one run of one stage keeps for its backward."""

    __slots__ = ("inputs", "places", "saved", "sizes", "stage", "training", "versions")

    def __init__(
        self, training: Training, stage: Stage, values: list[Any], places: list[int], sizes: Any
    ) -> None:
        self.training, self.stage, self.places, self.sizes = training, stage, places, sizes
        self.inputs = [values[i] for i in places]
        self.saved = saved = [values[i] for i in stage.saved]
        for i in stage.own_outputs:  # The output will hold the node, which holds this.
            saved[i] = saved[i].detach()
        self.versions = [saved[i].inplace_version for i in stage.exposed]

    def pull_back_outputs(self, outputs: Sequence[int], grads: Sequence[Any]) -> list[Any]:
        found = self.pull_back(outputs, grads)
        # By identity, since `None in found` would compare each tensor with it.
        if self.training.is_first_order and id(None) in map(id, found):
            pairs = zip(found, self.inputs, strict=True)
            if any(grad is None and tape.minds_zeros(x) for grad, x in pairs):
                warnings.warn(_ZEROS, RuntimeWarning, stacklevel=1)
        return found

    def pull_back(self, outputs: Sequence[int], grads: Sequence[Any]) -> list[Any]:
        saved = self.saved
        if self.versions != [saved[i].inplace_version for i in self.stage.exposed]:
            raise tape.StaleTensor(_MODIFIED)
        seeds = tuple([i for i, grad in zip(outputs, grads, strict=True) if grad is not None])
        given = [
            grad if grad.is_contiguous() else grad.clone() for grad in grads if grad is not None
        ]
        if not given:
            return [None] * len(self.inputs)
        taped: _Taped = ()
        if eager.is_grad_enabled():  # As under `create_graph`.
            saved = self._saved_on_tape()
            arguments = (*self.sizes, *saved, *given)
            taped = tuple(
                (False, False) if getattr(x, "stop_gradient", True) else (True, tape.minds_zeros(x))
                for x in arguments
            )
        program, yields = self.training.pullback(self.stage, seeds, taped)
        results = program.run(*self.sizes, *saved, *given)
        if results is None:
            raise tape.StaleTensor(_MODIFIED)
        found = dict(zip(yields, results, strict=False))
        if len(results) > len(yields):
            flags = results[-1].tolist()
            found = {i: found[i] for i, is_reached in zip(yields, flags, strict=True) if is_reached}
        return [found.get(place) for place in self.places]

    def _saved_on_tape(self) -> list[Any]:
        """The saved values, as outputs of a second node that leads to the same inputs."""
        stage, saved = self.stage, list(self.saved)
        if stage.derived:
            outputs = [saved[i].detach() for i in stage.derived]
            pull_back = partial(self.pull_back, [stage.saved[i] for i in stage.derived])
            taped = tape.attach_bare(self.inputs, outputs, pull_back)
            for i, value in zip(stage.derived, taped, strict=True):
                saved[i] = value
        return saved
