"""What data parallelism needs of Paddle's optimizers, losses and strategies."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle

from oarlock.host.optimizers import make_state


def _has_groups(optimizer: Any) -> bool:
    return isinstance(optimizer._param_groups[0], dict)


def parameters_of(optimizer: Any) -> list[Any]:
    groups = optimizer._param_groups
    return [x for group in groups for x in group["params"]] if _has_groups(optimizer) else [*groups]


def create_state(optimizer: Any, parameters: list[Any]) -> None:
    """Makes the tensors that the optimizer would make at its first step, for these parameters."""
    if not _has_groups(optimizer):
        make_state(optimizer, parameters)
        return
    chosen = set(map(id, parameters))
    for group in optimizer._param_groups:
        make_state(optimizer, group | {"params": [x for x in group["params"] if id(x) in chosen]})


def take_gradient(parameter: Any) -> tuple[Any, Any]:
    """Removes the gradient. Gives it or zeros, and a tensor that says whether there was one."""
    grad = parameter.grad
    taken = paddle.zeros(parameter.shape, parameter.dtype) if grad is None else grad.clone()
    parameter.clear_gradient(False)
    return taken.detach(), paddle.full([], grad is not None, "bool")


def updates_all_at_once(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "_use_multi_tensor", False))


@contextmanager
def clipped_beforehand(optimizer: Any, grads: dict[int, Any]) -> Iterator[dict[int, Any]]:
    """Clips gradients, by the position of their parameter. The optimizer does not meanwhile."""
    places = [(vars(optimizer), "_grad_clip", optimizer._param_groups)]
    if _has_groups(optimizer):
        places = [(group, "grad_clip", group["params"]) for group in optimizer._param_groups]
    clips, clipped, start = [holder[key] for holder, key, _ in places], dict(grads), 0
    for clip, (_, _, members) in zip(clips, places, strict=True):
        part = {i: (x, grads[i]) for i, x in enumerate(members, start) if i in grads}
        if clip is not None and part:
            clipped.update(zip(part, [grad for _, grad in clip(list(part.values()))], strict=True))
        start += len(members)
    for holder, key, _ in places:
        holder[key] = None
    try:
        yield clipped
    finally:
        for clip, (holder, key, _) in zip(clips, places, strict=True):
            holder[key] = clip


def reduction_of(loss: Any) -> Any:
    return getattr(loss, "reduction", getattr(loss, "_reduction", None))


def class_options(loss: Any) -> tuple[int, Any]:
    """The class that a `CrossEntropyLoss` or an `NLLLoss` ignores, and the weights of classes."""
    if isinstance(loss, paddle.nn.NLLLoss):
        return loss._ignore_index, loss._weight
    return loss.ignore_index, loss.weight


def unwrapped(layer: Any) -> Any:
    return layer._layers if isinstance(layer, paddle.DataParallel) else layer


def has_sparse_gradient(layer: Any) -> bool:
    return isinstance(layer, paddle.nn.Embedding) and bool(layer._sparse)


def strategy_options(strategy: Any) -> dict[str, Any]:
    """The options of a `Strategy`, or of the dict for one, under names like `sharding.stage`."""
    if isinstance(strategy, dict):
        fields = strategy
    else:
        fields = {name.lstrip("_"): value for name, value in vars(strategy).items()}
        fields.pop("category", None)
        fields.pop("full_graph", None)  # It counts only if it was asked for.
        # The dict that it was made from also has the names that Paddle passed over.
        fields = (fields.pop("config_dict", None) or {}) | fields
    options: dict[str, Any] = {}
    for name, value in fields.items():
        if isinstance(value, dict) or type(value).__module__.startswith("paddle.distributed"):
            options |= {f"{name}.{key}": inner for key, inner in strategy_options(value).items()}
        else:
            options[name] = value
    return options
