"""What gets no gradient in eager gets none: no op before it runs, and no hook is called."""

import functools
import itertools

import paddle
import pytest
from harness.comparing import same
from harness.twins import check_native, leaf
from paddle import nn

import oarlock


def apart(u, v, w, count):
    return (u * w, v * 2) if count > 1 else (u * 3, v * w)


def swapped(u, v, w, count):
    for _ in range(count):
        u, v = v * w, u.sin()
    return u, v


def related_on_one_path(u, v, w, count):
    if count > 1:
        first = u * w
        second = first.sin() * v
    else:
        first, second = u.sin() * w, u * v
    return first, second


def pyramid(u, v, w, count):
    low, high = u * w, v.sin()
    top = high.tanh()
    return low, high, top * 2, top * low


def watch(tensors):
    """The hooks would fail on None, and zeros would show in the list."""
    seen = [[] for _ in tensors]
    for x, grads in zip(tensors, seen, strict=True):
        x.register_hook(lambda grad, grads=grads: grads.append(grad * 1))
    return seen


@pytest.mark.parametrize("f", [apart, swapped, related_on_one_path, pyramid])
def test_only_what_a_result_depends_on_goes_backward(f):
    def story(run, count, used):
        leaves = [leaf(3, seed=seed) for seed in range(3)]
        u, v = leaves[0].exp(), leaves[1].exp()
        results = run(u, v, leaves[2], paddle.to_tensor(count))
        seen = watch([u, v, leaves[2], *results])
        sum(results[i].sum() for i in used).backward()
        return [x.grad for x in leaves], seen

    compiled = oarlock.to_static(f, full_graph=True)
    for count, used in itertools.product([1, 2], [[0], [-1], [-2], [0, -1]]):
        same(story(compiled, count, used), story(f, count, used))
    check_native(compiled)


def test_an_unused_input_puts_no_nan_into_what_it_shares_with_a_used_one():
    def story(run):
        x = paddle.to_tensor([0.0, 1.0], stop_gradient=False)
        first, _ = run(x * 2, x.sqrt(), leaf(2), paddle.to_tensor(2))
        return paddle.grad(first, x)

    same(story(oarlock.to_static(apart, full_graph=True)), story(apart))


@pytest.mark.parametrize("has_branch", [False, True])
def test_a_hook_that_is_put_on_a_parameter_after_compiling(has_branch):
    left, right = nn.Linear(3, 1), nn.Linear(3, 1)

    def heads(x):
        trunk = x.tanh()
        if has_branch and x.sum() > 0:
            return left(-trunk), right(-trunk)
        return left(trunk), right(trunk)

    compiled = oarlock.to_static(heads, full_graph=True)
    compiled(leaf(1, 3))
    seen = watch([left.bias, right.bias])
    compiled(leaf(1, 3))[0].backward()
    assert list(map(len, seen)) == [1, 0] and right.bias.grad is None
    check_native(compiled)


@functools.cache
def compiled_once(f):
    return oarlock.to_static(f, full_graph=True)


def separable(x, w, z):
    return paddle.tanh(x * w) + paddle.tanh(z + 1)


@pytest.mark.parametrize("order", [2, 3])
def test_a_derivative_does_not_reach_an_input_that_it_does_not_depend_on(order):
    def story(run):
        x, w, z = (leaf(3, seed=seed) for seed in range(3))
        y = run(x, w.exp(), z.exp())
        for _ in range(order - 1):
            (y,) = paddle.grad(y, x, create_graph=True)
        y.sum().backward()
        return x.grad, w.grad, z.grad

    same(story(compiled_once(separable)), story(separable))
    check_native(compiled_once(separable))


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_second_derivative_is_zeros_after_the_ops_that_make_it_so(is_inside):
    def f(x, u, v, w):
        y = (x + u).abs() * w + (x + v) * 2 + x / w
        return paddle.grad(y, x, create_graph=True)[0] if is_inside else y

    def story(run):
        leaves = [leaf(3, seed=seed) for seed in range(4)]
        y = run(*leaves)
        slope = y if is_inside else paddle.grad(y, leaves[0], create_graph=True)[0]
        slope.sum().backward()
        return [x.grad for x in leaves]

    same(story(compiled := oarlock.to_static(f, full_graph=True)), story(f))
    check_native(compiled)
