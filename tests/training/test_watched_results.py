"""Whoever watches a result sees all of its gradient, and what gets none in eager gets none."""

import numpy as np
import paddle
import pytest
from harness.comparing import same
from harness.twins import check_native, leaf, report
from paddle import nn

import oarlock


def held_to_eager(f, story, *cases, **counts):
    compiled = oarlock.to_static(f, full_graph=True)
    for case in cases:
        same(story(compiled, case), story(f, case))
    check_native(compiled, **counts)
    return compiled


def recurrence(x, w, count):
    cell, state, outputs = x * 0.5, x * 2, []
    for _ in range(count):
        cell = cell * 0.9 + paddle.tanh(state @ w)
        state = paddle.sin(cell) * x
        outputs.append(state)
    return paddle.stack(outputs), state, cell


def either_way(x, w, count):
    if count > 1:
        cell = x @ w
        state = cell.sin()
        output = state * cell
    else:
        cell, state = x.tanh(), x @ w
        output = x * state
    return output, state, cell


def before_the_block(x, w, count):
    early = x @ w
    cell = early if count > 1 else x * 3
    return early.sin() * cell, cell.tanh(), cell


def by_hooks(f, count):
    x, w, seen = leaf(2, 3), leaf(3, 3, seed=1), []
    output, state, cell = f(x, w, paddle.to_tensor(count))
    state.register_hook(lambda grad: grad.clip(-0.7, 0.7))
    cell.retain_grads()
    for _ in range(2):
        (output.square().sum() + cell.sum()).backward(retain_graph=True)
        seen += [x.grad.clone(), w.grad.clone(), cell.grad.clone()]
    return seen


def by_grad(f, count):
    x, w = leaf(2, 3), leaf(3, 3, seed=1)
    output, state, cell = f(x, w, paddle.to_tensor(count))
    loss = output.square().sum() + state.sum()
    found = [paddle.grad(loss, wanted, retain_graph=True) for wanted in (state, [state, x], w)]
    return found, paddle.grad(loss + cell.sum(), cell)


def by_a_hook_on_a_dropped_result(f, count):
    x, w = leaf(2, 3), leaf(3, 3, seed=1)
    output, *others = f(x, w, paddle.to_tensor(count))
    others.pop().register_hook(lambda grad: grad * 3)
    del others
    output.sum().backward()
    return x.grad, w.grad


@pytest.mark.parametrize("f", [recurrence, either_way, before_the_block])
def test_a_result_of_a_block_sees_the_gradient_from_within_it(f):
    def story(run, count):
        return [way(run, count) for way in (by_hooks, by_grad, by_a_hook_on_a_dropped_result)]

    held_to_eager(f, story, 1, 3)


def test_unwatched_results_go_backward_natively(monkeypatch):
    def story(f, count):
        x, w = leaf(2, 3), leaf(3, 3, seed=1)
        output, state, _ = f(x, w, paddle.to_tensor(count))
        (slope,) = paddle.grad(output.sum(), x, create_graph=True)
        (slope.square().sum() + state.sum()).backward()
        return x.grad, w.grad

    monkeypatch.delattr(oarlock.runtime.output_dependencies, "replay")
    held_to_eager(either_way, story, 1, 3)


def test_a_watched_result_that_cannot_be_computed_again_is_an_error():
    def noisy(x, w, count):
        return recurrence(x + paddle.rand(x.shape), w, count)

    with pytest.raises(RuntimeError, match="draws random numbers"):
        by_hooks(oarlock.to_static(noisy), 2)
    output, state, _ = oarlock.to_static(either_way)(leaf(2, 3), leaf(3, 3), paddle.to_tensor(2))
    with pytest.raises(RuntimeError, match="`create_graph` is set"):
        paddle.grad(output, state, create_graph=True)


def test_results_whose_order_the_path_decides():
    def f(x, w, count):
        if count > 1:
            cell = x @ w
            state = cell.sin()
        else:
            state = x @ w
            cell = state.sin()
        return state * cell, state, cell

    held_to_eager(f, by_hooks, 1, 3)


def test_an_input_that_matters_only_to_an_unused_result_passes_nothing_on():
    def heads(x, extra, w):
        trunk = paddle.tanh(x @ w)
        return trunk.sin(), trunk * extra

    def story(f, used):
        x, early, w, calls = leaf(2, 3), leaf(3), leaf(3, 3), []
        early.register_hook(lambda grad: calls.append(grad is None))
        f(x * 2, early.exp(), w)[used].sum().backward()
        return x.grad, early.grad, w.grad, calls

    held_to_eager(heads, story, 0, 1)


def test_heads_that_differ_only_in_plain_parameters_are_one_node():
    class Heads(nn.Layer):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Linear(3, 1), nn.Linear(3, 1)

        def forward(self, x):
            trunk = x.tanh()
            return self.left(trunk), self.right(trunk)

    for has_hook in (False, True):
        layer, calls = Heads(), []
        if has_hook:
            layer.right.bias.register_hook(calls.append)
        oarlock.to_static(layer)(leaf(2, 3) * 2)[0].backward()
        assert layer.right.weight.grad is None and not calls
        assert len(report(layer).graphs[0].backward) == (3 if has_hook else 1)


def test_no_gradient_passes_from_one_compiled_call_to_another():
    def first(x, w):
        return x * w

    def second(a, b, count):
        for _ in range(count):
            a, b = a.sin(), b * 2
        return a * 2, b * 3

    def story(wrap):
        x, w = leaf(3), leaf(3, seed=1)
        wrap(second)(x, wrap(first)(x, w), paddle.to_tensor(2))[0].backward()
        return x.grad, w.grad

    same(story(oarlock.to_static), story(lambda f: f))
    same(story(lambda f: f if f is first else oarlock.to_static(f)), story(lambda f: f))


def test_the_path_and_the_used_results_together_decide_what_gets_a_gradient():
    def f(x, w, flag):
        trunk = x.tanh()
        if flag:
            first, second = trunk * w, paddle.ones([3])
        else:
            first, second = trunk * 2, trunk * w
        return first, second

    def story(run, flag):
        x, w = leaf(3), leaf(3, seed=1)
        first, second = run(x, w, paddle.to_tensor(flag))
        first.backward()
        return x.grad, w.grad, second.stop_gradient

    held_to_eager(f, story, True, False)


@pytest.mark.parametrize("is_inside", [False, True])
def test_second_order_gives_nothing_to_a_parameter_that_the_path_does_not_use(is_inside):
    def f(x, left, right, flag):
        early = paddle.sin(x * right)
        y = paddle.tanh(x * left) if flag else early
        return paddle.grad(y, x, create_graph=True)[0] if is_inside else y

    def story(run, flag):
        inputs = [leaf(3, seed=seed) for seed in range(3)]
        y = run(*inputs, paddle.to_tensor(np.array(flag)))
        slope = y if is_inside else paddle.grad(y, inputs[0], create_graph=True)[0]
        slope.square().sum().backward()
        return [x.grad for x in inputs]

    held_to_eager(f, story, True, False)


def test_grad_within_the_call_by_an_input_that_a_derivative_lacks():
    def f(x, shift):
        (slope,) = paddle.grad(x.sin() + shift, x, create_graph=True)
        return paddle.grad(slope, [x, shift], allow_unused=True)

    same(oarlock.to_static(f)(leaf(3), leaf(3)), f(leaf(3), leaf(3)))


def test_two_results_that_are_one_tensor_on_some_paths():
    def f(x, count):
        last = best = x * 2
        for _ in range(count):
            last = last.sin()
            if x.sum() > 0:
                best = last
        return last, best

    def story(run, sign):
        x = leaf(3)
        last, best = run(x.abs() * sign, paddle.to_tensor(2))
        last.register_hook(lambda grad: grad * 5)
        (best + last).backward()
        return x.grad, last is best

    held_to_eager(f, story, 1, -1)


def test_an_item_of_a_list_that_the_loop_went_on_from_cannot_be_watched():
    def f(x, count):
        states, outputs = [], []
        for _ in range(count):
            x = x.sin()
            states.append(x)
            outputs.append(x * 2)
        return states, outputs

    def story(run, watched):
        x = leaf(3)
        lists = run(x, paddle.to_tensor(3))
        lists[watched][1].register_hook(lambda grad: grad * 5)
        sum(lists[0] + lists[1]).backward()
        return x.grad

    compiled = held_to_eager(f, story, 1)
    with pytest.raises(RuntimeError, match="watches an item of a list"):
        story(compiled, 0)


def test_higher_orders_that_only_paddles_tape_has_name_the_way_out():
    def growing(x):
        while x.sum() < 1:
            x = paddle.concat([x, x[:1].exp()])
        return x * x

    def story(f):
        x = leaf(3)
        return paddle.grad(paddle.grad(f(x), x, create_graph=True), x)

    for f in (growing, lambda x: paddle.acos(x * 0.1) * x):
        with pytest.raises(RuntimeError, match='backend="paddle"'):
            story(oarlock.to_static(f))
        same(story(oarlock.to_static(f, backend="paddle")), story(f))


@pytest.mark.parametrize("used", range(4))
@pytest.mark.parametrize("breaks", [0, 1])
@pytest.mark.parametrize("backend", [None, "paddle"])
def test_views_of_views_keep_their_memory_and_their_gradients(used, breaks, backend):
    def views(x):
        base = x * 2
        wide = base.unsqueeze(0)
        part = wide[:, 1:]
        chain = base, wide, part, part.transpose([0, 2, 1])
        y = chain[used] * 3
        if breaks:
            y.numpy()
        return y + 1, *chain

    def story(f):
        y, *chain = f(leaf(3, 2))
        loss = y.sum() + (chain[-1] * 5).sum()
        found = [paddle.grad(loss, link, retain_graph=True)[0] for link in chain]
        with paddle.no_grad():
            chain[0].scale_(7.0)
        return found, chain

    compiled = oarlock.to_static(views, backend=backend)
    same(story(compiled), story(views))
    found = report(compiled)
    assert (len(found.graphs), len(found.breaks)) == (1 + breaks, breaks)
    if backend is None:
        check_native(compiled, graphs=1 + breaks, breaks=breaks)


@pytest.mark.parametrize("backend", ["native", "paddle"])
def test_paddle_grad_by_a_hooked_tensor_gives_what_the_hook_returns(backend):
    def f(x):
        hidden = x.sin()
        hidden.register_hook(lambda grad: grad * 2)
        y = hidden * hidden
        return paddle.grad(y, hidden, retain_graph=True) + paddle.grad(y, [hidden, x])

    same(oarlock.to_static(f, backend=backend, full_graph=True)(leaf(3)), f(leaf(3)))


@pytest.mark.parametrize("backend", ["native", "paddle"])
def test_hooks_from_within_the_call_run_before_those_of_the_caller(backend):
    def f(x):
        hidden = x * 4
        hidden.register_hook(lambda grad: grad.clip(-1, 1) * x)
        hidden.register_hook(lambda grad: grad + 1)
        inner = hidden * hidden
        inner.register_hook(lambda grad: grad * 2)
        return hidden, inner.sum()

    def story(run):
        hidden, loss = run(x := leaf(3))
        asked = paddle.grad(loss, hidden, retain_graph=True)
        hidden.retain_grads()
        hidden.register_hook(lambda grad: grad * 3)
        loss.backward()
        return asked, hidden.grad, x.grad

    compiled = oarlock.to_static(f, backend=backend, full_graph=True)
    same(story(compiled), story(f))
    if backend == "native":
        check_native(compiled)


@pytest.mark.parametrize("backend", ["native", "paddle"])
@pytest.mark.parametrize("where", ["caller", "result", "intermediate"])
def test_a_second_derivative_passes_through_the_hook_of_a_saved_result(backend, where):
    def f(x):
        hidden = x.tanh()
        if where != "caller":
            hidden.register_hook(lambda grad: grad * 0.5)
            hidden.register_hook(lambda grad: grad + 1)
        return None if where == "intermediate" else hidden, hidden * hidden

    def story(run):
        hidden, y = run(x := leaf(3))
        if where == "caller":
            hidden.register_hook(lambda grad: grad * 0.5)
        (slope,) = paddle.grad(y.sum(), x, create_graph=True)
        slope.square().sum().backward()
        return slope, x.grad

    compiled = oarlock.to_static(f, backend=backend, full_graph=True)
    same(story(compiled), story(f))
    if backend == "native":
        check_native(compiled)


@pytest.mark.parametrize("backend", ["native", "paddle"])
def test_a_second_derivative_within_the_call_passes_through_a_hook(backend):
    def f(x):
        hidden = x.tanh()
        hidden.register_hook(lambda grad: grad * 0.5)
        (slope,) = paddle.grad(hidden * hidden, x, create_graph=True)
        return paddle.grad(slope.square(), x)

    same(oarlock.to_static(f, backend=backend, full_graph=True)(leaf(3)), f(leaf(3)))


def test_a_second_derivative_refuses_to_miss_the_hook_of_a_dropped_result():
    y = oarlock.to_static(lambda x: x.tanh(), full_graph=True)(x := leaf(3))
    y.register_hook(lambda grad: grad * 0.5)
    y = y.sum()
    (slope,) = paddle.grad(y, x, create_graph=True)
    with pytest.raises(RuntimeError, match="no variable holds"):
        slope.sum().backward()


def hooked_in_a_branch(x, count):
    if count > 1:
        hidden = x * 4
        hidden.register_hook(lambda grad: grad.clip(-1, 1))
        hidden.register_hook(lambda grad: grad * 3)
    else:
        hidden = x * 2
    return hidden, (hidden * hidden).sum()


def hooked_in_a_loop(x, count):
    hidden, total = x * 2, x.sum()
    for _ in range(count):
        hidden = paddle.sin(hidden) * x
        hidden.register_hook(lambda grad: grad.clip(-0.1, 0.1))
        total = total + hidden.sum()
    return hidden, total


def hooked_and_differentiated(x, count):
    hidden = x * count.astype("float32")
    hidden.register_hook(lambda grad: grad.clip(-1, 1))
    loss = (hidden * hidden).sum()
    return hidden, loss + paddle.grad(loss, x, retain_graph=True)[0].sum()


@pytest.mark.parametrize("backend", ["native", "paddle"])
@pytest.mark.parametrize("f", [hooked_in_a_branch, hooked_in_a_loop, hooked_and_differentiated])
def test_a_tensor_whose_hook_stays_in_the_graph_trains_but_cannot_be_watched(backend, f):
    def story(run, is_watched=False):
        hidden, loss = run(x := leaf(3), paddle.to_tensor(2))
        if is_watched:
            hidden.retain_grads()
        (loss + hidden.sum()).backward()
        return x.grad

    compiled = oarlock.to_static(f, backend=backend, full_graph=True)
    same(story(compiled), story(f))
    with pytest.raises(RuntimeError, match=r"its compiled hook from .*test_watched_results.py:"):
        story(compiled, is_watched=True)
