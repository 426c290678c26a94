"""A Layer, its loss, its optimizer and its metrics as three compiled programs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import paddle
from paddle import Tensor, nn

from oarlock.api.observer import Observer
from oarlock.api.static_function import Options, StaticFunction
from oarlock.capture.breaks import ConversionError
from oarlock.capture.segments import ENTRY, trace
from oarlock.capture.state.inputs import Request
from oarlock.distributed import state
from oarlock.distributed.batches import Splitter
from oarlock.distributed.ranks import Ranks
from oarlock.distributed.steps import ModelSteps, as_list
from oarlock.distributed.strategy import plan_of
from oarlock.graph import Graph, format_graph
from oarlock.host import eager, parallel
from oarlock.ops.calls import map_nest

_STEPS: dict[str, Any] = {
    "train": ModelSteps.train,
    "eval": ModelSteps.evaluate,
    "predict": ModelSteps.predict,
}


def to_static(
    layer: nn.Layer,
    loader: Any = None,
    loss: Callable[..., Any] | None = None,
    optimizer: Any = None,
    strategy: Any = None,
    input_spec: Any = None,
    metrics: Any = None,
) -> DistModel:
    """Compiles a model on every rank, with the weights of rank 0. See docs/reference/api.md."""
    metrics = [] if metrics is None else as_list(metrics)
    _expect("layer", layer, isinstance(layer, nn.Layer), "a Layer")
    _expect("loss", loss, loss is None or callable(loss), "a Layer or a function")
    is_optimizer = optimizer is None or isinstance(optimizer, paddle.optimizer.Optimizer)
    _expect("optimizer", optimizer, is_optimizer, "a paddle.optimizer.Optimizer")
    for metric in metrics:
        _expect("a metric", metric, isinstance(metric, paddle.metric.Metric), "a Metric")
    layer, splitter = parallel.unwrapped(layer), Splitter(loader, input_spec)
    plan = plan_of(strategy, paddle.distributed.get_world_size())
    _refuse_what_cannot_be_averaged(layer)
    if plan.shards and parallel.updates_all_at_once(optimizer):
        raise NotImplementedError("strategy.sharding does not support use_multi_tensor=True")
    ranks = Ranks()
    if ranks.count > 1:
        ranks.share(list(filter(eager.is_plain, [*layer.parameters(), *layer.buffers()])), 0)
    return DistModel(ModelSteps(layer, loss, optimizer, metrics, plan, ranks), splitter)


def _expect(name: str, value: Any, is_right: bool, kind: str) -> None:
    if not is_right:
        raise TypeError(f"{name} must be {kind}, not {type(value).__name__}")


def _refuse_what_cannot_be_averaged(layer: nn.Layer) -> None:
    for name, x in layer.named_parameters():
        if x.is_distributed or getattr(x, "no_sync", False) or x.is_dist():
            raise NotImplementedError(
                f"each rank has its own part of `{name}`, and this is data parallelism;"
                " give the Layer or the whole step to oarlock.to_static"
            )
    for name, sublayer in layer.named_sublayers(include_self=True):
        if parallel.has_sparse_gradient(sublayer):
            raise NotImplementedError(f"`{name}` has sparse=True, which is not supported")


def _set_training(layer: nn.Layer, is_training: bool) -> None:
    if is_training:
        layer.train()
    else:
        layer.eval()


class _Heartbeats(Observer):
    """An observer that keeps the other ranks waiting for as long as this one compiles."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks

    def compiling(self) -> AbstractContextManager[object]:
        is_awaited = self._ranks.count > 1 and self._ranks.stage == "absent"
        return self._ranks.sending_heartbeats() if is_awaited else nullcontext()


class DistModel:
    """What `to_static` returns. A call runs one step of the selected program."""

    def __init__(self, steps: ModelSteps, splitter: Splitter) -> None:
        self._steps, self._splitter = steps, splitter
        self._programs = {
            mode: self._compiled(function, splitter.specs(mode))
            for mode, function in _STEPS.items()
        }
        self._update = self._compiled(ModelSteps.update, None)
        self._accumulated = 0
        if steps.optimizer is not None:
            local = [i for i in steps.updated if steps.owners[i] == steps.ranks.rank]
            parallel.create_state(steps.optimizer, [steps.parameters[i] for i in local])
        has_loss = steps.loss is not None
        self._select("train" if has_loss and steps.optimizer else "eval" if has_loss else "predict")

    def _compiled(self, function: Any, specs: tuple[Any, ...] | None) -> StaticFunction:
        full_graph = self._steps.plan.full_graph
        compiled = StaticFunction(function, Options(specs, full_graph=full_graph), self._steps)
        compiled._engine.observer = _Heartbeats(self._steps.ranks)
        return compiled

    def train(self) -> None:
        self._select("train")

    def eval(self) -> None:
        self._select("eval")

    def predict(self) -> None:
        self._select("predict")

    def _select(self, mode: str) -> None:
        self._check(mode)
        self._mode = mode
        _set_training(self._steps.layer, mode == "train")

    def _check(self, mode: str) -> None:
        if mode not in _STEPS:
            raise ValueError(f"mode must be 'train', 'eval' or 'predict', not {mode!r}")
        needs = {"train": ["loss", "optimizer"], "eval": ["loss"], "predict": []}[mode]
        if missing := [name for name in needs if getattr(self._steps, name) is None]:
            raise ValueError(f"{mode}() needs to_static's `{'` and `'.join(missing)}`")

    def __call__(self, *args: Any) -> Any:
        """The loss of all the ranks' batches together, or what the Layer predicts for this one."""
        steps, mode = self._steps, self._mode
        with paddle.set_grad_enabled(mode == "train"):
            if mode == "predict":
                return self._programs[mode](*self._splitter.split(mode, args))
            with self._in_step():
                loss, scores = self._programs[mode](*self._splitter.split(mode, args))
            if mode == "train" and steps.plan.calls_per_update > 1:
                self._accumulated += 1
                if self._accumulated == steps.plan.calls_per_update:
                    self._accumulated = 0
                    with self._in_step():
                        self._update()
        if steps.metrics:
            self._update_metrics(scores)
        return loss

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """Wraps a step, so an error on one rank raises on all and leaves no gradient behind."""
        steps = self._steps
        self._expect_consistent()
        steps.ranks.stage = "absent"
        try:
            yield
        except Exception:
            steps.ranks.announce_failure(steps.blank_report())
            self._start_afresh()
            raise

    def _start_afresh(self) -> None:
        self._steps.forget_gradients()
        self._accumulated = 0

    def _expect_consistent(self) -> None:
        if self._steps.ranks.stage == "sharing":
            raise RuntimeError("a sharded update failed half way; restart from a checkpoint")

    def _update_metrics(self, scores: Any) -> None:
        arrays = map_nest(lambda x: x.numpy() if isinstance(x, Tensor) else x, scores)
        for part in self._steps.ranks.gather(arrays):
            for metric, arguments in zip(self._steps.metrics, part or (), strict=False):
                metric.update(*arguments)

    def state_dict(self, mode: str = "all") -> dict[str, Any]:
        """The model's state. Under sharding it is gathered, so every rank has to call this."""
        self._expect_consistent()
        return state.state_of(self._steps, mode, state.optimizer_state)

    def set_state_dict(self, state_dict: dict[str, Any]) -> None:
        _expect("state_dict", state_dict, isinstance(state_dict, dict), "a dict")
        state.restore(self._steps, state_dict)
        self._start_afresh()

    def main_program(self, mode: str | None = None) -> RankProgram:
        self._check(mode := mode or self._mode)
        return RankProgram(self._steps, mode, self._splitter)


class RankProgram:
    """One of a model's programs, as this rank has it. Looking at it involves no other rank."""

    def __init__(self, steps: ModelSteps, mode: str, splitter: Splitter) -> None:
        self._steps, self._mode, self._splitter = steps, mode, splitter

    def state_dict(self, mode: str = "all") -> dict[str, Any]:
        is_training = self._mode == "train"
        return state.state_of(
            self._steps, mode, state.local_tensors if is_training else lambda _: {}
        )

    @cached_property
    def _graph(self) -> Graph:
        steps, is_training = self._steps, self._mode == "train"
        arguments = (steps, *self._splitter.example(self._mode))
        modes = [(x, x.training) for x in steps.layer.sublayers(include_self=True)]
        if steps.layer.training != is_training:
            _set_training(steps.layer, is_training)
        try:
            with paddle.set_grad_enabled(is_training):
                values: Any = (_STEPS[self._mode], arguments, {}, None, None)
                traced = trace(ENTRY, values, Request({}, name=self._mode))
        finally:
            for sublayer, was_training in modes:
                sublayer.training = was_training
        if traced.stop:
            raise ConversionError(traced.stop)
        return traced.graph

    def __str__(self) -> str:
        return format_graph(self._graph)
