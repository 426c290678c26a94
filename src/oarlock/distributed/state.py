"""The state of a model in the form that one eager process has, however it is sharded."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from oarlock.distributed.steps import ModelSteps
from oarlock.ops.calls import map_nest

_SCHEDULE, _MASTERS = "LR_Scheduler", "master_weights"


def state_of(
    steps: ModelSteps, mode: str, of_optimizer: Callable[[ModelSteps], dict[str, Any]]
) -> dict[str, Any]:
    if mode not in ("all", "param", "opt"):
        raise ValueError(f"mode must be 'all', 'param' or 'opt', not {mode!r}")
    weights = {} if mode == "opt" else dict(steps.layer.state_dict())
    return weights | ({} if mode == "param" else of_optimizer(steps))


def _owner(steps: ModelSteps, key: str) -> int | None:
    """The rank that keeps an entry. An optimizer names each after its parameter."""
    matches = [
        (len(x.name), owner)
        for x, owner in zip(steps.parameters, steps.owners, strict=True)
        if f"{key}_".startswith(f"{x.name}_")
    ]
    return max(matches)[1] if matches else None


def _local_part(steps: ModelSteps, state: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _local_part(steps, value) if key == _MASTERS else value
        for key, value in state.items()
        if _owner(steps, key) in (None, steps.ranks.rank)
    }


def _local_state(steps: ModelSteps) -> dict[str, Any]:
    return {} if steps.optimizer is None else _local_part(steps, steps.optimizer.state_dict())


def local_tensors(steps: ModelSteps) -> dict[str, Any]:
    return {key: value for key, value in _local_state(steps).items() if key != _SCHEDULE}


def _merged(state: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    masters = {**state.get(_MASTERS, {}), **more.get(_MASTERS, {})}
    return state | more | ({_MASTERS: masters} if masters else {})


def optimizer_state(steps: ModelSteps) -> dict[str, Any]:
    state = _local_state(steps)
    if not steps.plan.shards:
        return state
    for rank, part in enumerate(steps.ranks.gather(map_nest(np.asarray, local_tensors(steps)))):
        if rank != steps.ranks.rank:
            state = _merged(state, map_nest(paddle.to_tensor, part))
    return state


def restore(steps: ModelSteps, state: dict[str, Any]) -> None:
    """Loads `state`, and keeps what it lacks. If an entry does not fit, nothing changes."""
    weights, present = steps.layer.state_dict(), _local_state(steps)
    for key, value in state.items():
        known = weights.get(key, present.get(key))
        is_shared = steps.optimizer is not None and key in (_SCHEDULE, _MASTERS)
        if known is None and not is_shared and _owner(steps, key) is None:
            raise ValueError(f"{key!r} is the state of neither this layer nor this optimizer")
        if isinstance(known, paddle.Tensor):
            _check_fit(key, value, known)
    with paddle.no_grad():
        for key in weights.keys() & state.keys():
            weights[key].set_value(state[key])
    if rest := {key: value for key, value in state.items() if key not in weights}:
        steps.optimizer.set_state_dict(_merged(present, _local_part(steps, rest)))


def _check_fit(key: str, value: Any, known: Any) -> None:
    if not isinstance(value, paddle.Tensor | np.ndarray):
        raise TypeError(f"{key!r} must be a tensor or an array, not {type(value).__name__}")
    given = value if isinstance(value, paddle.Tensor) else paddle.to_tensor(value)
    if (given.shape, given.dtype) != (known.shape, known.dtype):
        wanted, actual = (f"{x.dtype} {list(x.shape)}" for x in (known, given))
        raise ValueError(f"{key!r} must be {wanted}, not {actual}")
