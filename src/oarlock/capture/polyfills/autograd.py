"""PyLayers and their kin. Their backward is traced right after their forward, into a block.

All but `static_pylayer` is only ever traced: a break within makes the whole call a real one.
"""

from typing import Any

import paddle
from paddle.autograd import PyLayer, PyLayerContext


class TracedPyLayerContext(PyLayerContext):
    container: Any = None
    non_differentiable: Any = ()
    not_inplace_tensors: Any = ()
    materialize_grads = True
    grad_in_dtype_consistent = True


def _traced(*_: Any) -> Any:
    """A step for which the tracer has a rule."""
    raise NotImplementedError


def open_application(outputs: Any, arguments: Any, marks: Any, fills_zeros: Any) -> Any:
    return _traced()


def open_backward(application: Any) -> Any:
    """The gradients to trace the next backward with, or None if no case is left."""
    return _traced()


def close_backward(application: Any, grads: Any) -> Any:
    return _traced()


def close_application(application: Any, is_pylayer: bool) -> Any:
    return _traced()


def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    context = TracedPyLayerContext()
    with paddle.no_grad():
        result = cls.forward(context, *args, **kwargs)
    is_many = isinstance(result, (tuple, list))
    application = open_application(
        tuple(result) if is_many else (result,),
        (cls, *args, *kwargs.values()),
        (tuple(context.non_differentiable), tuple(context.not_inplace_tensors)),
        context.materialize_grads,
    )
    if application is None:
        return result
    while (grads := open_backward(application)) is not None:
        close_backward(application, backward(cls, context, grads))
    outputs = close_application(application, cls is not _Pair)
    if not is_many:
        return outputs[0]
    return list(outputs) if isinstance(result, list) else outputs


def backward(cls: Any, context: Any, grads: Any) -> Any:
    return cls.backward(context, *grads)


def register_hook(tensor: Any, hook: Any, is_heeded: bool) -> None:
    application = open_application((tensor,), (hook, tensor), ((), ()), True)
    if application is not None:
        (grad,) = open_backward(application)
        changed = hook(grad)
        close_backward(application, changed if is_heeded and changed is not None else grad)
        close_application(application, not is_heeded)


def open_recompute() -> Any:
    return _traced()


def close_recompute(watch: Any, repeats_draws: bool) -> Any:
    return _traced()


def recompute(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    repeats_draws = bool(kwargs.pop("preserve_rng_state", True))
    is_taped = paddle.is_grad_enabled()
    if kwargs.pop("use_reentrant", True):
        kwargs.pop("offload_indices", None)
        is_taped = is_taped and _any_needs_gradient((*args, *kwargs.values()))
    watch = open_recompute()
    with paddle.set_grad_enabled(is_taped):
        result = function(*args, **kwargs)
    if is_taped:
        close_recompute(watch, repeats_draws)
    return result


def _any_needs_gradient(items: Any) -> bool:
    for item in items:
        if isinstance(item, (tuple, list)) and _any_needs_gradient(item):
            return True
        if isinstance(item, paddle.Tensor) and not item.stop_gradient:
            return True
    return False


class _Pair(PyLayer):
    @staticmethod
    def forward(ctx: Any, forward_fn: Any, backward_fn: Any, *inputs: Any) -> Any:
        ctx.backward_fn, ctx.stops = backward_fn, [x.stop_gradient for x in inputs]
        result = forward_fn(*inputs)
        # An input that is handed back would count as written in place.
        if isinstance(result, (tuple, list)):
            return [x.clone() for x in result]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        given = ctx.backward_fn(*grads)
        pairs = zip(given if isinstance(given, (tuple, list)) else [given], ctx.stops, strict=True)
        return tuple([None if stops else grad for grad, stops in pairs])


def static_pylayer(forward_fn: Any, inputs: Any, backward_fn: Any = None, name: Any = None) -> Any:
    if backward_fn is None:
        if _any_needs_gradient(inputs):
            raise ValueError("without a `backward_fn`, no input may need a gradient")
        return forward_fn(*inputs)
    outputs = _Pair.apply(forward_fn, backward_fn, *inputs)
    return outputs[0] if isinstance(outputs, list) and len(outputs) == 1 else outputs
