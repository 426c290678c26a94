"""The updates of optimizers. Each gives the new contents of its arguments, in their order."""

from collections.abc import Sequence
from typing import Any

from oarlock.graph import Shape, Value
from oarlock.ops import primitives as p
from oarlock.ops.formulas.arguments import as_constant, as_number, as_setting
from oarlock.ops.formulas.idioms import flat
from oarlock.ops.registry import SAFE_IF_FITTING, Options, define, formula, only_if


def _alike(param: Value, *others: Value | None) -> bool:
    return param.dtype.is_float and all(x is None or x.type == param.type for x in others)


@formula("sgd_", safety=SAFE_IF_FITTING, is_versioned=False)
def sgd(param: Value, rate: Value, grad: Value, master: Value | None, _: bool) -> Value:
    only_if(master is None and _alike(param, grad))
    return param - as_number(rate, param.dtype) * grad


@formula("momentum_", safety=SAFE_IF_FITTING, is_versioned=False)
def momentum(
    param: Value,
    grad: Value,
    velocity: Value,
    rate: Value,
    master: Value | None,
    mu: Any,
    use_nesterov: bool,
    regularization: str,
    decay: Any,
    multi_precision: bool,
    rescale: Any,  # The kernel for the CPU ignores it.
) -> tuple[Value, Value]:
    only_if(master is None and _alike(param, grad, velocity))
    rate, mu = as_number(rate, param.dtype), as_setting(mu, param.dtype)
    if regularization == "l2_decay":
        grad = param * as_setting(decay, param.dtype) + grad
    velocity = velocity * mu + grad
    return param - (grad + velocity * mu if use_nesterov else velocity) * rate, velocity


@formula("adam_", safety=SAFE_IF_FITTING, is_versioned=False)
def adam(
    param: Value,
    grad: Value,
    rate: Value,
    mean: Value,
    square: Value,
    peak: Value | None,
    power1: Value,
    power2: Value,
    master: Value | None,
    skip: Value | None,
    beta1: Any,
    beta2: Any,
    epsilon: Any,
    lazy_mode: bool,
    rows_for_threads: int,
    multi_precision: bool,
    shares_powers: bool,
    amsgrad: bool,
) -> list[Value]:
    dtype = param.dtype
    only_if(master is None and skip is None and not shares_powers and amsgrad == (peak is not None))
    only_if(_alike(param, grad, mean, square, peak) and power1.dtype is power2.dtype is dtype)
    beta1, beta2, epsilon = (as_number(x, dtype) for x in (beta1, beta2, epsilon))
    correction = p.sqrt(1 - as_number(power2, dtype))
    rate = as_number(rate, dtype) * (correction / (1 - as_number(power1, dtype)))
    moments = [beta1 * mean + (1 - beta1) * grad, beta2 * square + (1 - beta2) * grad * grad]
    if peak is not None:
        moments.append(p.select(moments[1] < peak, peak, moments[1]))
    param = param - rate * (moments[0] / (p.sqrt(moments[-1]) + epsilon * correction))
    return [param, *moments, beta1 * power1, beta2 * power2]


@formula("adamw_", safety=SAFE_IF_FITTING, is_versioned=False)
def adamw(param: Value, grad: Value, rate: Value, options: Options) -> list[Value]:
    ratio, decay, with_decay = map(vars(options).pop, ("lr_ratio", "coeff", "with_decay"))
    if as_constant(with_decay):
        dtype = param.dtype
        scaled = as_number(rate, dtype) * as_setting(ratio, dtype) * as_setting(decay, dtype)
        param = param - scaled * param
    return adam(param, grad, rate, *vars(options).values())


@formula("merged_momentum_", safety=SAFE_IF_FITTING, is_versioned=False)
def merged_momentum(*arguments: Any) -> list[Any]:
    *lists, masters, mu, nesterov, methods, decays, _, rescale = arguments
    only_if(not masters and len({*map(len, (*lists, methods, decays))}) == 1)
    updates = [
        momentum(param, grad, velocity, rate, None, mu, nesterov, method, decay, False, rescale)
        for param, grad, velocity, rate, method, decay in zip(*lists, methods, decays, strict=True)
    ]
    return list(zip(*updates, strict=True))


@formula("merged_adam_", safety=SAFE_IF_FITTING, is_versioned=False)
def merged_adam(*arguments: Any) -> list[Any]:
    *lists, masters, beta1, beta2, epsilon, multi_precision, shares_powers, amsgrad = arguments
    lists = [column or [None] * len(lists[0]) for column in lists]
    only_if(not masters and len({*map(len, lists)}) == 1)
    settings: Any = (beta1, beta2, epsilon, False, 0, multi_precision, shares_powers, amsgrad)
    absent: Any = (None, None)  # The master weights, and the flag that skips a step.
    updates = [adam(*operands, *absent, *settings) for operands in zip(*lists, strict=True)]
    return list(zip(*updates, strict=True))


@formula("clip_by_norm", safety=SAFE_IF_FITTING)
def clip_by_norm(x: Value, most: Any) -> Value:
    only_if(x.dtype.is_float)
    most, line = as_setting(most, x.dtype), flat(x)
    norm = p.reshape(p.sqrt(p.reduce_sum(line * line, [0])), ())
    return x * p.select(norm <= most, 1, most / norm)


def _state_fits(shapes: Sequence[Shape]) -> bool:
    """Whether an update may go through a parameter and its state element by element."""
    first = shapes[0]
    return 0 not in first and shapes[1] == first and {*shapes} <= {first, (1,), ()}


define("rmsprop_", "adagrad_", "lamb_", is_safe_at=_state_fits, is_versioned=False)
define("adadelta_", "adamax_", "nadam_", "radam_", is_safe_at=_state_fits)
