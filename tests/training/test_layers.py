"""The layers and losses that people train with run natively both ways."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from harness.twins import agree, check_native, data, leaf, report, weighted
from paddle import nn
from paddle.vision import models
from workloads import WORKLOADS, Loss

import oarlock
from oarlock.ops.formulas import op_def

LOGITS, LABELS = data(6, 4), np.array([0, 3, -100, 1, 1, 2])
SHARES = np.abs(data(6, 4, seed=1)).clip(0.05, 0.95)


def test_losses():
    def f(x, labels, shares):
        shares, weight = shares.detach(), paddle.arange(1.0, 5.0)
        return paddle.stack(
            [
                F.cross_entropy(x, labels),
                F.cross_entropy(x, labels, weight),
                F.cross_entropy(x, labels.clip(0), label_smoothing=0.1),
                F.cross_entropy(x, F.softmax(shares), soft_label=True),
                F.nll_loss(F.log_softmax(x), labels),
                F.binary_cross_entropy(F.sigmoid(x), shares),
                F.binary_cross_entropy_with_logits(x, shares, pos_weight=weight),
                F.kl_div(F.log_softmax(x), shares),
                F.mse_loss(x, shares),
                F.l1_loss(x, shares),
                F.smooth_l1_loss(x, shares),
                F.sigmoid_focal_loss(x, shares),
                F.cosine_similarity(x, shares).mean(),
            ]
        )

    agree(lambda: f, (LOGITS, LABELS, SHARES))


def test_the_soft_label_of_a_host_call_gets_no_gradient_rather_than_zeros():
    def f(x, shares):
        return F.cross_entropy(F.softmax(x), shares * 1, soft_label=True, use_softmax=False)

    kernel = "cross_entropy_with_softmax"
    agree(lambda: f, (LOGITS, SHARES), host_calls=[kernel, f"{kernel}_grad"])


def frozen_layer_norm():
    layer = nn.LayerNorm(4)
    layer.weight.set_value(data(4, seed=1))
    layer.weight.stop_gradient = True
    return layer


def batch_norm_in_eval():
    return nn.BatchNorm1D(3, use_global_stats=False).eval()


def reversed_from_a_state():
    layer, state = nn.GRU(4, 2, direction="bidirect"), paddle.to_tensor(data(2, 2, 2, seed=1))
    return lambda x: layer(x, state, paddle.to_tensor([2, 1]))[0]


@pytest.mark.parametrize("make", [frozen_layer_norm, batch_norm_in_eval, reversed_from_a_state])
def test_a_gradient_that_eager_gets_wrong_agrees_with_its_finite_differences(make):
    layer, x, step = make(), leaf(2, 3, 4), paddle.to_tensor(data(2, 3, 4, seed=2)) * 0.01
    compiled = oarlock.to_static(lambda x: layer(x), full_graph=True)
    weighted([compiled(x)]).backward()
    rise = weighted([layer(x + step)]) - weighted([layer(x - step)])
    assert (x.grad * step).sum().item() == pytest.approx(rise.item() / 2, rel=0.01)
    check_native(compiled)


def test_embedding_with_repeats_and_padding():
    agree(lambda: nn.Embedding(5, 3, padding_idx=1), (np.array([[0, 4, 4], [1, 0, 2]]),))


def test_a_sparse_embedding_keeps_its_sparse_gradient():
    layer = oarlock.to_static(nn.Embedding(5, 3, sparse=True))
    layer(paddle.to_tensor([0, 4])).backward()
    assert layer.weight.grad.is_selected_rows()


def test_attention():
    x, mask = data(2, 8, 8), np.tril(np.ones((8, 8), bool))
    agree(lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu"), (x, mask))


def test_scaled_dot_product_attention():
    def f(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    f(*[paddle.ones([1, 1, 1, 1])] * 3)  # Its first call sets Paddle's own tables up.
    agree(lambda: f, tuple(data(2, 5, 2, 4, seed=seed) for seed in range(3)))


@pytest.mark.parametrize(
    ("layer", "options", "lengths"),
    [
        (nn.LSTM, {"num_layers": 2}, None),
        (nn.LSTM, {"direction": "bidirect"}, np.array([5, 2, 3])),
        (nn.GRU, {"direction": "bidirect", "time_major": True}, None),
        (nn.GRU, {}, np.array([1, 5, 3])),
        (nn.SimpleRNN, {"activation": "relu"}, None),
    ],
)
def test_recurrent_layers(layer, options, lengths):
    agree(lambda: layer(4, 6, **options), (data(3, 5, 4), None, lengths))


def test_one_graph_serves_sequences_of_any_length():
    calls = [(data(n - 1, n, 4), data(1, n - 1, 6)) for n in (3, 4, 7)]
    agree(lambda: nn.GRU(4, 6), *calls, graphs=2)


def test_batch_norm_updates_its_statistics_once_a_call():
    def make():
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm2D(4, momentum=0.5), nn.ReLU())

    agree(make, (data(2, 4, 2, 3),), (data(2, 4, 2, 3, seed=1) + 1,))


@pytest.mark.parametrize(
    ("kernel", "make", "shape"),
    [
        ("conv2d", lambda: nn.Conv2D(2, 3, 2, 2, 1), (2, 2, 5, 4)),
        ("conv3d", lambda: nn.Conv3D(2, 3, 2), (1, 2, 3, 3, 3)),
        ("conv2d_transpose", lambda: nn.Conv2DTranspose(2, 3, 2, 2), (2, 2, 3, 3)),
        ("conv3d_transpose", lambda: nn.Conv3DTranspose(2, 3, 2), (1, 2, 2, 2, 2)),
        ("pool2d", lambda: nn.MaxPool2D(2), (2, 2, 4, 4)),
        ("pool3d", lambda: nn.AvgPool3D(2), (1, 2, 4, 4, 2)),
    ],
)
def test_paddles_gradient_kernel_serves_where_no_formula_does(monkeypatch, kernel, make, shape):
    monkeypatch.setattr(op_def(kernel), "formula", None)
    agree(make, (data(*shape),), host_calls=[kernel, f"{kernel}_grad"])


@pytest.mark.parametrize("name", ["train_mlp", "train_recurrent", "train_poisson"])
def test_a_workload_is_one_graph_each_way(name):
    _, (x,) = WORKLOADS[name]()
    compiled = agree(lambda: WORKLOADS[name]()[0], (x.numpy()[:12],))
    assert len(report(compiled).graphs[0].backward) == 1


def small_encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 32, 0.0, "gelu"), 2)


def small_resnet():
    """The stem, a block that strides and the head of `resnet18`."""
    whole = models.resnet18(num_classes=3)
    stem = [whole.conv1, whole.bn1, whole.relu, whole.maxpool]
    return nn.Sequential(*stem, whole.layer2[0], whole.avgpool, nn.Flatten(), nn.Linear(128, 3))


@pytest.mark.parametrize(
    ("make", "shape"), [(small_encoder, (2, 8, 16)), (small_resnet, (2, 3, 16, 16))]
)
def test_the_architecture_of_a_large_workload_is_one_graph_each_way(make, shape):
    compiled = agree(lambda: Loss(make()), (data(*shape),), tolerance=1e-3)
    assert len(report(compiled).graphs[0].backward) == 1
