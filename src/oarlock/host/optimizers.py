"""What capture needs to know of Paddle's optimizers and learning-rate schedulers."""

import copy
import importlib
import importlib.util
import sys
import types
from typing import Any

from paddle import distributed, pir
from paddle.base import core, framework
from paddle.base.layer_helper import LayerHelper
from paddle.optimizer import Optimizer, lr

from oarlock import locks
from oarlock.host import eager

optimization_pass = Optimizer._create_optimization_pass
program_guard = pir.core.program_guard
end_warm_up = core._set_warmup
SCHEDULER_STEPS = (lr.LRScheduler.step, lr.CosineAnnealingWarmRestarts.step)

_MOVING = ("last_epoch", "last_lr", "T_cur", "T_i")
_TABLES = ("_accumulators", "_master_weights", "_learning_rate_map", "_already_create_accumulator")
_NAME_READERS = ("paddle.optimizer.", "paddle.incubate.optimizer.")
_LAZY_MODULES = (
    "paddle.optimizer.fusion_utils",
    "paddle.distributed.auto_parallel.fully_shard_fusion",  # From Paddle 3.3.1 on.
)


def varying_attributes(value: Any) -> tuple[str, ...]:
    """The numbers of an object that are meant to change from one step to the next."""
    if issubclass(type(value), lr.LRScheduler):
        return _MOVING
    return ("_learning_rate",) if issubclass(type(value), Optimizer) else ()


def files_by_name(module: str) -> bool:
    """Whether the code of this module keeps state under the names of tensors."""
    return module.startswith(_NAME_READERS)


def is_step(module: str, function: str) -> bool:
    return module.startswith(_NAME_READERS) and function in ("step", "minimize")


def load_lazy_parts() -> None:
    """Loads what Paddle would at the first step of a process, so that a trace need not."""
    distributed.get_world_size()
    with locks.delaying_fork:  # A module has a lock while it is imported.
        for name in _LAZY_MODULES:
            if name not in sys.modules and importlib.util.find_spec(name):
                importlib.import_module(name)


def state_tables(optimizer: Any) -> list[Any]:
    """The containers that grow when an optimizer makes its tensors."""
    state = vars(optimizer)
    return [*(state[name] for name in _TABLES if name in state), *optimizer._accumulators.values()]


def make_state(optimizer: Any, parameters: Any) -> bool:
    """Makes the tensors that a step would make first. Says whether any was missing.

    `parameters` is a list, or a group's dict.
    """
    before = list(map(len, state_tables(optimizer)))
    settings = {name: x for name, x in vars(optimizer).items() if type(x) in (bool, float, str)}
    optimizer.helper = optimizer.helper or LayerHelper(type(optimizer).__name__)
    with eager.grad_mode(False):
        if optimizer._global_learning_rate() is None:
            optimizer._create_global_learning_rate()
        optimizer._create_accumulators(framework.default_main_program().global_block(), parameters)
    end_warm_up(False)
    if isinstance(parameters, dict):  # The group's settings have become the optimizer's.
        vars(optimizer).update(settings)
    return list(map(len, state_tables(optimizer))) != before


def schedulers_within(scheduler: Any) -> list[Any]:
    """The scheduler, and those that its step goes on to."""
    inner = [x for x in vars(scheduler).values() if issubclass(type(x), lr.LRScheduler)]
    return [scheduler, *(x for child in inner for x in schedulers_within(child))]


def _calls_back(scheduler: Any) -> bool:
    """Whether a step calls a function of the user's that can reach more than its argument."""
    state = vars(scheduler)
    function = state.get("lr_lambda") or state.get("scale_fn")
    if type(function) is types.FunctionType:
        return bool(function.__code__.co_names or function.__closure__ or function.__defaults__)
    return function is not None and getattr(function, "__self__", None) is not scheduler


def is_pure(scheduler: Any) -> bool:
    """Whether a step only computes new numbers from those that the scheduler has."""
    return all(
        type(x).__module__ == lr.__name__
        and type(x) not in (lr.LambdaDecay, lr.ReduceOnPlateau)
        and not _calls_back(x)
        and not x.verbose
        for x in schedulers_within(scheduler)
    )


def _twin(scheduler: Any) -> Any:
    twin = copy.copy(scheduler)
    for name, value in vars(scheduler).items():
        if issubclass(type(value), lr.LRScheduler):
            setattr(twin, name, _twin(value))
    return twin


def after_step(scheduler: Any, epoch: Any) -> list[dict[str, Any]]:
    """The numbers that each scheduler within this one would have. It is left as it is."""
    twin = _twin(scheduler)
    twin.step(epoch)
    states = map(vars, schedulers_within(twin))
    return [{name: state[name] for name in _MOVING if name in state} for state in states]
