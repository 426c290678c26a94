"""Native dropout draws eager's masks, and leaves the generator where eager does."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from harness.comparing import same
from harness.twins import check_native, data, leaf, report, tensors_in, weighted
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.static import InputSpec

import oarlock
from oarlock.host import abi, eager
from oarlock.runtime import dropout_masks

DRAWS = ["dropout_masks"]


def seeded_run(function, calls):
    paddle.seed(3)
    seen = []
    for call in calls:
        arguments = [leaf(*x) if isinstance(x, tuple) else x for x in call]
        outputs = tensors_in(function(*arguments))
        weighted(outputs).backward()
        seen += [outputs, [x.grad for x in tensors_in(arguments) if not x.stop_gradient]]
    return [*seen, paddle.rand([3])]


def agree(function, *calls, host_calls=DRAWS, graphs=1, **options):
    compiled = oarlock.to_static(lambda *xs: function(*xs), full_graph=True, **options)
    same(seeded_run(compiled, calls), seeded_run(function, calls), 1e-5)
    check_native(compiled, graphs=graphs, host_calls=host_calls)
    return compiled


def test_this_build_of_paddle_gets_the_vector_code():
    assert dropout_masks._chosen_fill() is not dropout_masks._fill_eagerly


@pytest.mark.parametrize("rate", [0, 1e-30, 0.1, 0.5, 0.999, 1])
def test_the_bits_are_eagers_at_every_count(rate):
    counts = [0, 1, 63, 64, 65, 311, 312, 313, 4095, 4096, 4097, 10_000]
    paddle.seed(1)
    masks = dropout_masks.DRAW_MASKS.function(*((count, rate) for count in counts))
    following = paddle.rand([2])
    paddle.seed(1)
    for count, words in zip(counts, masks, strict=True):
        bits = np.unpackbits(words.numpy().view("uint8"), bitorder="little")
        assert bits[:count].tolist() == eager.dropout_mask(count, rate).tolist()
        assert not bits[count:].any()
    same(following, paddle.rand([2]), 0)


def test_another_layout_of_the_generator_draws_by_paddles_kernel(monkeypatch):
    monkeypatch.setattr(abi, "SEED", 0)
    monkeypatch.setattr(abi.GENERATOR, "is_present", None)
    monkeypatch.setattr(dropout_masks, "_chosen_fill", dropout_masks._chosen_fill.__wrapped__)
    assert dropout_masks._chosen_fill() is dropout_masks._fill_eagerly
    agree(lambda x: F.dropout(x, 0.3), [(5, 67)])


def test_an_encoder_draws_all_its_masks_in_one_call():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(24, 2, 40, dropout=0.2), 2)
    compiled = agree(encoder, [(2, 19, 24)], [(2, 19, 24)])
    assert len(report(compiled).graphs[0].host_calls) == 1


def test_draws_keep_their_order_among_branches_loops_and_other_random_ops():
    def f(x, count):
        F.dropout(x, 0.5)
        masks = [F.dropout(x, 0.25) + paddle.rand([1]), F.dropout(x, 0.25)]
        for _ in range(count):
            masks.append(F.dropout(x, 0.25) if x.abs().sum() > 0 else x)
        return F.dropout(paddle.stack(masks), 0.5)

    calls = [[(70,), paddle.to_tensor(count)] for count in (2, 0)]
    agree(f, *calls, host_calls=[*DRAWS, "uniform"])


def test_sizes_rates_and_layouts_that_vary():
    def f(x, rate):
        return F.dropout(x.T, rate).T + F.dropout(x[x.sum(1) > 0], 0.5).sum()

    calls = [[(rows, 37), rate] for rows, rate in ((9, 0.3), (20, 0.6), (33, 0.1))]
    agree(f, *calls, graphs=2, input_spec=[InputSpec([None, 37])])


def test_the_limits_and_the_mode_without_upscaling():
    def f(x):
        return F.dropout(x, 1.0), F.dropout(x, 0.5, mode="downscale_in_infer")

    agree(f, [(64,)])


def test_a_dropped_nan_is_zero_and_a_dropped_infinite_gradient_is_nan():
    def run(function):
        paddle.seed(0)
        x = paddle.to_tensor([np.nan] * 40, stop_gradient=False)
        y = function(x)
        return [y, *paddle.grad(y, x, paddle.full([40], np.inf))]

    same(run(oarlock.to_static(F.dropout, full_graph=True)), run(F.dropout))


@pytest.mark.parametrize(("kind", "layers"), [(nn.LSTM, 3), (nn.GRU, 2), (nn.SimpleRNN, 1)])
def test_dropout_between_recurrent_layers(kind, layers):
    layer = kind(4, 6, layers, "bidirect", dropout=0.5)
    agree(layer, [(3, 5, 4)], host_calls=DRAWS * (layers > 1))


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_recompute_repeats_its_masks_unless_told_not_to(use_reentrant):
    def f(x, rate, repeats):
        options = {"use_reentrant": use_reentrant, "preserve_rng_state": repeats}
        return recompute(lambda y: F.dropout(y, rate).tanh(), x * 2, **options) + x

    agree(f, [(70,), 0.5, True])
    agree(f, [(70,), 0, False], host_calls=[])
    compiled, calls = oarlock.to_static(f), [[(70,), 0.5, False]]
    same(seeded_run(compiled, calls), seeded_run(f, calls), 1e-5)
    assert [cause.name for cause in report(compiled).breaks] == ["autograd-state"]


@pytest.mark.parametrize("backend", ["native", "paddle"])
def test_a_graph_that_fails_takes_back_its_draws(backend):
    def run(function):
        paddle.seed(0)
        return [function(paddle.to_tensor(data(4))), paddle.rand([2])]

    def checked(x):
        noisy = F.dropout(x) + paddle.rand([4])
        try:
            return paddle.linalg.cholesky(paddle.diag(noisy - 9))
        except Exception:
            return noisy

    compiled = oarlock.to_static(checked, backend=backend)
    same(run(compiled), run(checked))
    assert [cause.name for cause in report(compiled).breaks] == ["graph-failed"]
