"""Attention is computed in blocks, forward and backward, and agrees with eager."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import oarlock
from oarlock.graph import TensorType, sizes
from oarlock.schedule.target import Thresholds


def randn(*shape, seed=0):
    values = np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")
    return paddle.to_tensor(values, stop_gradient=False)


def scores(q, k):
    return paddle.matmul(q, k, transpose_y=True) * q.shape[-1] ** -0.5


def plain(q, k, v):
    return F.softmax(scores(q, k)) @ v


def causal(q, k, v):
    is_seen = paddle.arange(q.shape[-2]).unsqueeze(1) >= paddle.arange(k.shape[-2])
    return F.softmax(paddle.where(is_seen, scores(q, k), -1e4)) @ v


def biased_by_head(q, k, v):
    bias = k.sum(-1).unsqueeze(-2)
    return F.softmax(scores(q, k) + bias.detach()) @ v


def regrouped(q, k, v):
    flat = q.flatten(0, 1) @ k.flatten(0, 1).transpose([0, 2, 1])
    return F.softmax(flat.reshape([*q.shape[:-1], k.shape[-2]]) / 3) @ v


def late_division(q, k, v):
    weights = paddle.exp(scores(q, k) / 2)
    total = weights.sum(-1, keepdim=True)
    return total.log() + weights @ v / total


def only_program(function):
    (compilation,) = function._engine.compilations
    return compilation.program


def largest(program):
    values = [x for node in program.lowered.body.walk() for x in node.outputs if x.node.inputs]
    made = [x for x in values if isinstance(x.type, TensorType) and x.node.op.name != "broadcast"]
    return max(sizes.hint(sizes.product(x.shape)) for x in made if x.dtype.is_float)


def agree(function, compiled, *inputs):
    results = [run(*inputs) for run in (function, compiled)]
    seed = randn(*results[0].shape)
    want, got = ([y, *paddle.grad(y, inputs, seed)] for y in results)
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("function", [plain, causal, biased_by_head, regrouped, late_division])
def test_no_pass_holds_all_the_scores(function):
    inputs = [randn(2, 2, rows, 8, seed=seed) for seed, rows in enumerate((401, 700, 700))]
    compiled = oarlock.to_static(function, full_graph=True)
    agree(function, compiled, *inputs)
    forward = only_program(compiled)
    for program in (forward, *forward.backward()):
        assert not program.host_calls
        assert largest(program) <= 4 * Thresholds.attention_block < 2 * 2 * 401 * 700


def test_blocks_of_several_short_heads():
    inputs = [randn(5, 7, 120, 8, seed=seed) for seed in range(3)]
    agree(plain, oarlock.to_static(plain, full_graph=True), *inputs)


def test_free_sizes_share_one_compilation():
    spec = paddle.static.InputSpec([None, 2, None, 8])
    compiled = oarlock.to_static(plain, [spec] * 3, full_graph=True)
    for batch, rows, keys in [(3, 500, 600), (2, 9, 70), (7, 131, 190), (2, 333, 1001)]:
        inputs = [randn(batch, 2, n, 8, seed=seed) for seed, n in enumerate((rows, keys, keys))]
        agree(plain, compiled, *inputs)
    assert any(node.op.name == "loop" for node in only_program(compiled).lowered.body.nodes)


def test_scores_that_are_a_result_or_meet_their_transpose_stay_whole():
    def function(q, k):
        logits = scores(q, k)
        return F.softmax(logits + logits.transpose([0, 2, 1])) @ k + scores(k, q)[:, :, :8]

    agree(
        function,
        oarlock.to_static(function, full_graph=True),
        randn(2, 400, 8),
        randn(2, 400, 8, seed=1),
    )


def test_dropout_in_a_layer_uses_one_mask_both_ways():
    paddle.seed(0)
    layer = oarlock.to_static(nn.MultiHeadAttention(16, 2, dropout=0.5), full_graph=True)
    q, v = randn(1, 600, 16), randn(1, 600, 16, seed=1)
    layer.v_proj.bias.set_value(paddle.zeros([16]))
    y = layer(q, q, v)
    (slope,) = paddle.grad(y.sum(), v)
    # The result is linear in the values, whatever the mask.
    np.testing.assert_allclose((slope * v).sum().item(), y.sum().item(), rtol=1e-3)
    assert largest(only_program(layer.forward)) <= Thresholds.attention_block
