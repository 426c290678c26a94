"""What eager Paddle gives for a model, and how closely another engine has to agree."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle
from models import Model
from paddle import Tensor, nn

Values = dict[str, np.ndarray]
TOLERANCE = 1e-3  # of the largest value in the eager tensor
GRAD_TOLERANCE = 1e-2  # of the eager gradient's norm: one flipped ReLU moves single entries a lot
CALLS = ((0, 0), (1, 0), (0, 1))  # (variant, seed) of each eval call


class Mismatch(Exception):
    pass


def arguments(model: Model, variant: int, seed: int = 0) -> list[Tensor]:
    arrays = model.inputs(variant, np.random.default_rng([variant, seed]))
    return [paddle.to_tensor(a, stop_gradient=not model.differentiates) for a in arrays]


def build(model: Model) -> nn.Layer:
    """Random weights that behave like trained ones: none constant, norms fitted, no dropout."""
    paddle.seed(0)
    np.random.seed(0)
    rng = np.random.default_rng(0)
    layer = model.build()
    for parameter in layer.parameters():
        value = parameter.numpy()
        if not parameter.stop_gradient and value.size and value.min() == value.max():
            parameter.set_value((value + rng.normal(0, 0.05, value.shape)).astype(value.dtype))
    layer.eval()
    for sublayer in layer.sublayers():
        if isinstance(sublayer, (nn.Dropout, nn.Dropout2D)):
            sublayer.p = 0.0
    norms = [
        (sublayer, sublayer._momentum)
        for sublayer in layer.sublayers()
        if hasattr(sublayer, "_momentum")
    ]
    if norms:
        for norm, _ in norms:
            norm.training, norm._momentum = True, 0.0
        with paddle.no_grad():
            layer(*arguments(model, 0, seed=2))
        for norm, momentum in norms:
            norm.training, norm._momentum = False, momentum
            norm._variance.set_value(norm._variance + 0.1 * norm._variance.mean())
    return layer


def tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (dict, list, tuple)):
        # A saved model flattens a dict in the order of its keys.
        for item in [value[key] for key in sorted(value)] if isinstance(value, dict) else value:
            yield from tensors(item)


def numbers(result: Any) -> Values:
    return {f"output {index}": np.array(y.numpy()) for index, y in enumerate(tensors(result))}


def infer(model: Model, run: Callable[..., Any], variant: int, seed: int = 0) -> Values:
    with paddle.set_grad_enabled(model.differentiates):
        return numbers(run(*arguments(model, variant, seed)))


def train_step(model: Model, layer: nn.Layer, run: Callable[..., Any], step: int = 0) -> Values:
    if step:  # A fixed update, since an optimizer's would let rounding in the gradients grow.
        layer.clear_gradients()
        with paddle.no_grad():
            for p in layer.parameters():
                if not p.stop_gradient:
                    p.scale_(0.9)
    result = run(*arguments(model, 0, step))
    rng = np.random.default_rng(0)
    outputs = [y for y in tensors(result) if not y.stop_gradient]
    if not outputs:
        raise Mismatch("no output has a gradient")
    sum(
        (y * paddle.to_tensor(np.asarray(rng.standard_normal(y.shape), "float32"))).sum()
        for y in outputs
    ).backward()
    values = numbers(result)
    for name, p in layer.named_parameters():
        if p.stop_gradient:
            values[f"statistic {name}"] = np.array(p.numpy())
        else:
            values[f"grad {name}"] = (
                np.zeros(p.shape, "float32") if p.grad is None else np.array(p.grad.numpy())
            )
    return values


def compare(want: Values, got: Values, label: str, twin: Values | None = None) -> None:
    """A gradient may also be twice as far off as it is in `twin`, another of eager's answers."""
    if want.keys() != got.keys():
        raise Mismatch(f"{label}: {sorted(want.keys() ^ got.keys())[:3]} on one side only")
    # The scale for gradients that are zero in theory, as of a bias before batch norm.
    noise = 1e-3 * max(
        (np.linalg.norm(a) for name, a in want.items() if name.startswith("grad")), default=0
    )
    for name, a in want.items():
        b = got[name]
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            raise Mismatch(
                f"{label}, {name}: {b.dtype}{list(b.shape)}, eager {a.dtype}{list(a.shape)}"
            )
        if a.dtype.kind != "f":
            error, limit = float(np.mean(a != b)) if a.size else 0.0, 0.0
        elif name.startswith("grad"):
            scale = max(np.linalg.norm(a), noise)
            error, limit = np.linalg.norm(a - b) / scale, GRAD_TOLERANCE
            limit = max(limit, 2 * np.linalg.norm(a - twin[name]) / scale) if twin else limit
        else:
            error, limit = (
                np.abs(a - b).max(initial=0) / max(np.abs(a).max(initial=0), 1e-4),
                TOLERANCE,
            )
        if not error <= limit:
            raise Mismatch(f"{label}, {name}: relative error {error:.2g}")


def require_substance(values: Values, prefix: str) -> None:
    arrays = [a for name, a in values.items() if name.startswith(prefix)]
    if not all(np.isfinite(a).all() for a in arrays) or not any(
        np.abs(a).max(initial=0) > 1e-4 for a in arrays
    ):
        raise Mismatch(f"vacuous: {prefix}s are zero or not finite")


def trainable(model: Model) -> nn.Layer:
    layer = build(model)
    layer.train()
    return layer


def eager_outputs(model: Model) -> list[Values]:
    layer = build(model)
    wants = [infer(model, layer, *call) for call in CALLS]
    for want in wants:
        require_substance(want, "output")
    return wants


def eager_steps(model: Model) -> list[Values]:
    layer = trainable(model)
    wants = [train_step(model, layer, layer, step) for step in (0, 1)]
    for want in wants:
        require_substance(want, "grad")
    return wants


def nudged(model: Model) -> Model:
    """The model with its float inputs moved by about one rounding."""

    def inputs(variant: int, rng: np.random.Generator) -> list[np.ndarray]:
        noise = np.random.default_rng(1)
        return [
            (a * noise.normal(1, 2e-7, a.shape)).astype(a.dtype) if a.dtype.kind == "f" else a
            for a in model.inputs(variant, rng)
        ]

    return dataclasses.replace(model, inputs=inputs)


def input_spec(model: Model) -> list[paddle.static.InputSpec]:
    return [
        paddle.static.InputSpec(
            [m if m == n else None for m, n in zip(a.shape, b.shape, strict=True)],
            a.dtype,
            stop_gradient=a.stop_gradient,
        )
        for a, b in zip(arguments(model, 0), arguments(model, 1), strict=True)
    ]
