"""Runs a forward graph, and puts nodes on Paddle's tape that run its backward graphs."""

import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from oarlock import locks, progress
from oarlock.artifact import disk_cache
from oarlock.codegen.compiler import timed
from oarlock.codegen.cpu.expand import expand_for_autodiff
from oarlock.graph import Graph, GraphFailure
from oarlock.host import eager, gradients, modes, tape
from oarlock.runtime.collector import collecting_rarely
from oarlock.runtime.compiled import Program
from oarlock.runtime.graph_cache import cached
from oarlock.runtime.output_dependencies import OutputDependencies, differentiate
from oarlock.schedule.target import Target
from oarlock.transforms.autodiff import NotDifferentiable, Stage

_Taped: TypeAlias = tuple[tuple[bool, bool], ...]
"""For each input of a backward graph, whether it needs a gradient, and `needs_defined_grad`."""

MOST_PULLBACKS = 256
"""Of one graph. Each set of results that get a gradient has its own."""

_MODIFIED = "a tensor used in gradient computation has been modified by an inplace operation"
_DROPPED = (
    "a hook watches a result of `{}` that no variable holds any more, and would miss what "
    "`create_graph` sends to it. Keep that tensor until the gradient has been taken"
)
_NO_HIGHER_ORDER = (
    '`{}` has no gradient of its own, because {}. Pass backend="paddle" to `to_static`'
)


class _BackwardProgram(NamedTuple):
    program: Program
    yields: list[int]  # The places of the inputs whose gradients it gives.
    ties: dict[int, set[int]]  # See `Derivative.ties`.


class Training:
    """A forward program and its backward ones. Those compile lazily, as most calls need none."""

    def __init__(self, graph: Graph, target: Target, compile: Callable[[Graph], Program]) -> None:
        self.seconds: dict[str, float] = {}
        expand = partial(expand_for_autodiff, target=target)
        with timed(self.seconds, "differentiate"):
            # The name is unique, since backward graphs fit only this very forward graph.
            self.name, (self.derivative, pairs) = cached(
                f"derivative for {target}",
                graph,
                lambda: (os.urandom(16).hex(), differentiate(graph, expand)),
            )
        self.compile, self.forward = compile, compile(self.derivative.forward)
        self._dependencies = OutputDependencies(graph, pairs) if pairs else None
        self._pullbacks: dict[Any, _BackwardProgram] = {}
        self._is_stored = disk_cache.is_writing()  # As the forward graph was.
        self._lock = locks.ForkSafeLock()

    def run(self, *inputs: Any) -> tuple[Any, ...] | None:
        derivative, was_enabled = self.derivative, eager.is_grad_enabled()
        try:
            eager.set_grad_enabled(False)  # A signal may be handled right after it.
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
            outputs = values[len(inputs) : len(inputs) + derivative.result_count]
            if self._dependencies:
                self._dependencies.show(inputs, outputs)
            for position in derivative.of_inner_leaves:
                if outputs[position].stop_gradient:
                    outputs[position] = gradients.as_computed(outputs[position])
        finally:
            eager.set_grad_enabled(was_enabled)
        return tuple(outputs)

    def _attach(self, stage: Stage, values: list[Any], numbers: list[int]) -> None:
        places, ends, count = stage.inputs, stage.outputs, self.derivative.size_count
        if len(numbers) > count:
            flags = stage.flags
            places = [i for i in places if i not in flags or numbers[count + flags[i]]]
            places = [i for i in places if not values[i].stop_gradient]
            ends = [i for i in ends if i not in flags or numbers[count + flags[i]]]
        if not (places and ends):
            return
        saved = _SavedForBackward(self, stage, values, numbers[:count])
        groups = [(places, ends)]
        if stage.unshared:
            groups = _by_recipients(stage, values, places, ends, numbers[count:])
        for places, ends in groups:
            inputs, outputs = [values[i] for i in places], [values[i] for i in ends]
            pull_back = partial(saved.pull_back, places, inputs, ends)
            taped = tape.attach_bare(inputs, outputs, pull_back)
            for place, output in zip(ends, taped, strict=True):
                values[place] = output if place in stage.bare else tape.hookable(output)
        for i in stage.saved_outputs:
            if (place := stage.saved[i]) not in stage.bare:
                saved.handed_out[i] = weakref.ref(values[place]), gradients.node_of(values[place])

    def pullback(
        self, stage: Stage, seeds: tuple[int, ...], taped: _Taped = ()
    ) -> _BackwardProgram:
        key = stage, seeds, taped
        if (backward := self._pullbacks.get(key)) is None:
            with (
                self._lock,
                progress.compiling("a backward pass"),
                collecting_rarely(),
                disk_cache.writing(self._is_stored),
            ):
                progress.reach("differentiate")
                which = f"pullback {self.name} {self.derivative.stages.index(stage)} {seeds}"
                make = partial(self.derivative.pullback, stage, seeds)
                graph, yields = made = cached(which, None, make)
                ties = self.derivative.ties(stage, seeds, made) if taped else {}
                for i, (needs, minds) in enumerate(taped):
                    graph.inputs[i] = replace(
                        graph.inputs[i], requires_grad=needs, needs_defined_grad=minds
                    )
                try:
                    backward = self._pullbacks[key] = _BackwardProgram(
                        self.compile(graph), yields, ties
                    )
                except NotDifferentiable as reason:
                    raise RuntimeError(_NO_HIGHER_ORDER.format(graph.name, reason)) from None
                if len(self._pullbacks) > MOST_PULLBACKS:
                    del self._pullbacks[next(iter(self._pullbacks))]
        return backward

    def backward_programs(self) -> list[Program]:
        return [self.pullback(stage, tuple(stage.outputs))[0] for stage in self.derivative.stages]


def _by_recipients(
    stage: Stage, values: list[Any], places: list[int], ends: list[int], flags: list[int]
) -> list[tuple[list[int], list[int]]]:
    """The inputs and outputs of each node that a stage needs on this path.

    Paddle runs every op and hook that an edge leads to. So outputs share a node only if they
    depend on the same ones. In `u * 2, v * 2`, the op that made `v` must not run for the first.
    """
    names = {
        i: name for i in places if i in stage.unshared and (name := gradients.recipient(values[i]))
    }
    if not names:
        return [(places, ends)]
    groups: dict[frozenset[int], tuple[set[int], list[int]]] = {}
    for end in ends:
        if used := stage.dependencies[end].on_path(flags).intersection(places):
            key = frozenset([name for i, name in names.items() if i in used])
            inputs, outputs = groups.setdefault(key, (set(), []))
            inputs |= used
            outputs.append(end)
    return [([i for i in places if i in used], outputs) for used, outputs in groups.values()]


def _tie(grads: dict[int, Any], inputs: dict[int, Any], ties: dict[int, set[int]]) -> None:
    """Lets each gradient pass zeros to the inputs that it is tied to."""
    asked = set(map(gradients.node_of, tape.named_by_paddle_grad()))
    for place in ties.keys() & grads.keys() & inputs.keys():
        if inputs[place].is_leaf and gradients.node_of(inputs[place]) not in asked:
            continue  # Paddle drops this one.
        if tied := [x for i, x in inputs.items() if i in ties[place]]:
            grad = grads[place]
            pull_back = partial(_with_zeros, tied)
            (bare,) = tape.attach_bare([grad, *tied], [tape.hookable(grad.detach())], pull_back)
            grads[place] = tape.hookable(bare)


def _with_zeros(tied: list[Any], grads: Sequence[Any]) -> list[Any]:
    (grad,) = grads
    return [grad, *(None if grad is None else x.new_zeros(x.shape) for x in tied)]


class _SavedForBackward:
    """The residuals that one run of one stage saves for its backward."""

    __slots__ = ("handed_out", "missed", "saved", "sizes", "stage", "training", "versions")

    def __init__(self, training: Training, stage: Stage, values: list[Any], sizes: Any) -> None:
        self.training, self.stage, self.sizes = training, stage, sizes
        # The saved values that the user gets as results, and their nodes.
        self.handed_out: dict[int, tuple[Callable[[], Any], int]] = {}
        self.missed: tuple[int, ...] = ()  # The places of those that are hooked, and gone.
        self.saved = saved = [values[i] for i in stage.saved]
        for i in stage.saved_outputs:  # The output will hold the node, which holds this.
            saved[i] = saved[i].detach()
        self.versions = [saved[i].inplace_version for i in stage.exposed]

    def pull_back(
        self,
        places: list[int],
        inputs: list[Any],
        outputs: Sequence[int],
        grads: Sequence[Any],
        of_saved: bool = False,
    ) -> list[Any]:
        """The gradients of a node's `inputs`, which are at `places`.

        The `outputs` are those of the stage, or if `of_saved` values that it has saved.
        """
        saved = self.saved
        if self.versions != [saved[i].inplace_version for i in self.stage.exposed]:
            raise tape.StaleTensor(_MODIFIED)
        seeds = tuple([i for i, grad in zip(outputs, grads, strict=True) if grad is not None])
        given = [
            grad if grad.is_contiguous() else grad.clone() for grad in grads if grad is not None
        ]
        if not given:
            return [None] * len(inputs)
        if of_saved and any(place in seeds for place in self.missed):
            raise RuntimeError(_DROPPED.format(self.training.derivative.forward.name))
        taped: _Taped = ()
        if eager.is_grad_enabled():  # As under `create_graph`.
            saved = self._saved_on_tape(
                places, inputs, self._saved_results(() if of_saved else seeds)
            )
            arguments = (*self.sizes, *saved, *given)
            taped = tuple(
                (False, False)
                if getattr(x, "stop_gradient", True)
                else (True, tape.needs_defined_grad(x))
                for x in arguments
            )
        program, yields, ties = self.training.pullback(self.stage, seeds, taped)
        try:
            results = program.run(*self.sizes, *saved, *given)
        except GraphFailure as failure:  # There is no eager code to run in its place.
            raise failure.error or failure.__cause__ or RuntimeError(str(failure)) from None
        if results is None:
            raise tape.StaleTensor(_MODIFIED)
        totals = dict(zip(yields, results, strict=False))
        if len(results) > len(yields):
            flags = results[-1].tolist()
            totals = {i: totals[i] for i, flag in zip(yields, flags, strict=True) if flag}
        modes.check_for_nan(totals.values())
        for grad in totals.values():
            grad.stop_gradient = False  # As that of an op's gradient is.
        if ties:
            _tie(totals, dict(zip(places, inputs, strict=True)), ties)
        return [totals.get(place) for place in places]

    def _saved_results(self, seeds: Sequence[int]) -> dict[int, Any]:
        """The user's own tensors, since whoever watches one sees what higher derivatives send.

        A gradient has just come through the nodes of the `seeds`, so those still exist.
        """
        results = {}
        for index, (reference, node) in self.handed_out.items():
            result, place = reference(), self.stage.saved[index]
            if (
                result is not None
                and not result.stop_gradient
                and gradients.node_of(result) == node
            ):
                results[index] = result
            elif place in seeds and place not in self.missed and gradients.is_watched(node):
                self.missed += (place,)
        return results

    def _saved_on_tape(
        self, places: list[int], inputs: list[Any], results: dict[int, Any]
    ) -> list[Any]:
        """The saved values but for `results`, as outputs of more nodes with the same inputs."""
        stage, saved = self.stage, [results.get(i, x) for i, x in enumerate(self.saved)]
        sensitive = {i for i, x in zip(places, inputs, strict=True) if gradients.recipient(x)}
        unused = {index: set(sensitive) for index in stage.derived}
        for place in sensitive:
            for index in self.training.derivative.saved_from(stage, place):
                unused[index].remove(place)
        groups: dict[frozenset[int], list[int]] = {}
        for index, skipped in unused.items():
            if index not in results:
                groups.setdefault(frozenset(skipped), []).append(index)
        for left_out, indices in groups.items():
            kept = {i: x for i, x in zip(places, inputs, strict=True) if i not in left_out}
            if kept:
                sources, ends = list(kept.values()), [stage.saved[i] for i in indices]
                pull_back = partial(self.pull_back, list(kept), sources, ends, of_saved=True)
                taped = tape.attach_bare(sources, [saved[i].detach() for i in indices], pull_back)
                for i, value in zip(indices, taped, strict=True):
                    saved[i] = value
        return saved
