"""Runs a forward graph, and puts nodes on Paddle's tape that run its backward graphs."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from oarlock import progress
from oarlock.graph import Graph
from oarlock.host import tape
from oarlock.runtime.collector import collecting_rarely
from oarlock.runtime.remembering import remembered
from oarlock.transforms.differentiate import Derivative, Stage

if TYPE_CHECKING:
    from oarlock.runtime.program import Program

_MODIFIED = "a tensor used in gradient computation has been modified by an inplace operation"


def differentiated(graph: Graph) -> tuple[Derivative, str]:
    """With a name of its own, since backward graphs fit only the very forward graph that it has."""
    return remembered("derivative", graph, lambda: (Derivative(graph), os.urandom(16).hex()))


class Training:
    """A backward graph is compiled when it is first run, for most calls never go backward."""

    def __init__(
        self, derivative: Derivative, name: str, compile: Callable[[Graph], Program]
    ) -> None:
        self.derivative, self.name, self.compile = derivative, name, compile
        self.forward = compile(derivative.forward)
        self._pullbacks: dict[Any, tuple[Program, list[int]]] = {}
        self._lock = threading.RLock()

    def run(self, *inputs: Any) -> tuple[Any, ...] | None:
        derivative, was_enabled = self.derivative, tape.is_grad_enabled()
        tape.set_grad_enabled(False)
        try:
            results = self.forward.run(*inputs)
            if results is None:
                return None
            tape.set_grad_enabled(True)
            values = [*inputs, *results]
            numbers = results[-1].tolist() if derivative.has_numbers else []
            for place in derivative.leaves:
                values[place].stop_gradient = False
            for stage in derivative.stages:
                self._attach(stage, values, numbers)
        finally:
            tape.set_grad_enabled(was_enabled)
        return tuple(values[len(inputs) : len(inputs) + derivative.result_count])

    def _attach(self, stage: Stage, values: list[Any], numbers: list[int]) -> None:
        places, count = stage.inputs, self.derivative.size_count
        if len(numbers) > count:
            flags = stage.flags
            places = [i for i in places if i not in flags or numbers[count + flags[i]]]
            places = [i for i in places if not values[i].stop_gradient]
        if places:
            node = _Pass(self, stage, values, places, numbers[:count])
            outputs = [values[i] for i in stage.outputs]
            taped = tape.attach(node.inputs, outputs, partial(node.pull_back, stage.outputs))
            for place, output in zip(stage.outputs, taped, strict=True):
                values[place] = output

    def pullback(
        self, stage: Stage, seeds: tuple[int, ...], taped: tuple[bool, ...] = ()
    ) -> tuple[Program, list[int]]:
        """The program, and the places of the inputs whose gradients it gives.

        `taped` says which of its own inputs need gradients in turn.
        """
        key = stage, seeds, taped
        if key not in self._pullbacks:
            with self._lock, progress.compiling("a backward pass"), collecting_rarely():
                progress.reach("differentiate")
                which = f"pullback {self.name} {self.derivative.stages.index(stage)} {seeds}"
                make = partial(self.derivative.pullback, stage, seeds)
                graph, yields = remembered(which, None, make)
                for i, is_taped in enumerate(taped):
                    graph.inputs[i] = replace(graph.inputs[i], requires_grad=is_taped)
                self._pullbacks[key] = self.compile(graph), yields
        return self._pullbacks[key]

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
        taped: tuple[bool, ...] = ()
        if tape.is_grad_enabled():  # As under `create_graph`.
            saved = self._saved_on_tape()
            arguments = (*self.sizes, *saved, *given)
            taped = tuple(not getattr(x, "stop_gradient", True) for x in arguments)
        program, yields = self.training.pullback(self.stage, seeds, taped)
        results = program.run(*self.sizes, *saved, *given)
        if results is None:
            raise tape.StaleTensor(_MODIFIED)
        found = dict(zip(yields, results, strict=True))
        return [found.get(place) for place in self.places]

    def _saved_on_tape(self) -> list[Any]:
        """The saved values, as outputs of a second node that leads to the same inputs."""
        stage, saved = self.stage, list(self.saved)
        if stage.derived:
            outputs = [saved[i].detach() for i in stage.derived]
            pull_back = partial(self.pull_back, [stage.saved[i] for i in stage.derived])
            taped = tape.attach(self.inputs, outputs, pull_back)
            for i, value in zip(stage.derived, taped, strict=True):
                saved[i] = value
        return saved
