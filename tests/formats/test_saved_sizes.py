"""A saved model agrees with eager at every size, 0 included, or is refused with the line."""

import collections

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.static import InputSpec
from programs import data
from readers import (
    PADDLE_READERS,
    survives,
    with_onnx_runtime,
    with_paddle_inference,
    with_paddle_jit,
)

import oarlock
from oarlock.formats.files.program import walk
from oarlock.formats.files.reading import read_model

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = [InputSpec([None, 4])]
ENGINES = with_paddle_inference, with_onnx_runtime


def op_counts(path):
    operations = read_model(path).methods["forward"].program.operations
    return collections.Counter(operation.name for operation in walk(operations))


def checks_for_no_rows(x):
    nothing = paddle.zeros([4])
    return (
        nothing if not len(x) else x.max(0),
        x.mean(0) if x.numel() > 0 else nothing,
        x.sum(0) / max(len(x), 1),
        x.sum(0) * (100 // len(x)) if x.shape[0] else nothing,
        F.cosine_similarity(x, x + 1, axis=0),
    )


def arms_for_long_inputs(x):
    count = len(x)
    return (
        x[:100] if count >= 100 else paddle.concat([x, paddle.zeros([100 - count, 4])]),
        x.topk(100, axis=0)[0] if count > 100 else x,
        x + paddle.ones([5, 4]) if count == 5 else x,
        (x[1:] if count % 2 else x).reshape([-1, 8]),
    )


def bounds_of_either_sign(x):
    picked, steps = x[x[:, 0] > 0], paddle.arange(2, len(x))
    counted = picked[: len(picked) - 2], paddle.ones(steps.shape)
    return *counted, x[: len(x) - 2], x[len(x) - 3 :], x[1:] - x[:-1], x - x[:1], x.roll(1, 0)


def loops(x):
    total = paddle.zeros([4])
    for row in x:
        total = total * 0.5 + row
    while len(x) > 0:
        x = x[1:]
        x = x[x[:, 0] > -1]
    return total, x


def writes_to_slices(x):
    x = x * 2
    x[:-2] = 0.0
    x[2:] = x[2:] * 3 + 1
    return x


@pytest.mark.parametrize(
    "model",
    [checks_for_no_rows, arms_for_long_inputs, bounds_of_either_sign, loops, writes_to_slices],
)
def test_agrees_at_every_size(model, tmp_path):
    calls = [(data(count, 4),) for count in (0, 5, 1, 0, 2, 100, 101)]
    survives(model, ROWS, calls, tmp_path, ENGINES)


def test_an_arm_that_needs_two_long_inputs(tmp_path):
    def late_row(x, y):
        is_long = len(x) > 100 or len(y) > 100
        return paddle.concat([x, y])[100] if is_long else x[len(x) - 5]

    calls = [(data(a, 4), data(b, 4)) for a, b in [(101, 3), (3, 101), (3, 0), (9, 0)]]
    survives(late_row, ROWS * 2, calls, tmp_path, ENGINES)


def late_rows(x, y):
    total = paddle.zeros([4])
    for row in x[50_000:]:
        total = total + row
    return total


@pytest.mark.parametrize(
    ("model", "counts"),
    [
        (late_rows, (50_002, 1)),
        (lambda x, y: x + y if len(x) > 1000 else x, (1001, 1001)),
        (lambda x, y: x[50:] + y * 2 if len(x) > 1000 else x, (1001, 951)),
        (lambda x, y: y.topk(2500, axis=0)[0] if len(x) > 1000 else x, (1001, 2500)),
    ],
    ids=["unmet_test", "equal_before", "recent_equation", "growth"],
)
def test_an_arm_whose_kernel_refuses_its_first_hints(model, counts, tmp_path):
    calls = [(data(a, 4), data(b, 4)) for a, b in [counts, (3, 2)]]
    survives(model, ROWS * 2, calls, tmp_path, [with_paddle_jit])


def test_a_reshape_keeps_the_sizes_beside_an_empty_axis(tmp_path):
    def heads(x):
        return x.reshape([*x.shape[:2], 2, 2]).sum(0), x.flatten(1)

    calls = [(data(*sizes, 4),) for sizes in [(0, 3), (3, 0), (2, 5)]]
    survives(heads, [InputSpec([None, None, 4])], calls, tmp_path, ENGINES)


@pytest.mark.parametrize("is_called", [False, True])
def test_an_example_gives_the_sizes_that_no_made_up_one_fits(is_called, tmp_path):
    weeks = oarlock.to_static(lambda x: x.reshape([-1, 7, 9]).sum(1), [InputSpec([None])])
    example, other = paddle.to_tensor(data(63)), paddle.to_tensor(data(126))
    if is_called:
        weeks(example)
    oarlock.save(weeks, tmp_path / "model", None if is_called else [example])
    expected = weeks.dygraph_function(other)
    np.testing.assert_allclose(oarlock.load(tmp_path / "model")(other), expected, atol=1e-5)


def test_a_kernel_that_needs_many_picked_elements(tmp_path):
    calls = [(data(count, 4),) for count in (20, 50)]
    survives(lambda x: x[x > 0].topk(5)[0], ROWS, calls, tmp_path, ENGINES)


def test_a_write_to_an_argument_does_not_hide_a_later_error(tmp_path):
    def model(x):
        x[0] = 0
        return x + paddle.ones([7])

    with pytest.raises(ValueError, match="Broadcast"):
        oarlock.save(model, tmp_path / "model", ROWS)


def test_a_loop_that_must_run_to_give_a_tensor_asserts_that(tmp_path):
    def last_state(x):
        state = None
        for row in x:
            state = row if state is None else state * 0.5 + row
        return state

    path = survives(last_state, ROWS, [(data(1, 4),), (data(3, 4),)], tmp_path, [with_paddle_jit])
    with pytest.raises(ValueError, match="not empty"):
        oarlock.load(path)(paddle.zeros([0, 4]))


class GrowsItsTable(nn.Layer):
    length = 0

    def forward(self, x):
        if x.shape[0] > self.length:
            self.length = max(2 * x.shape[0], 16)
            self.table = paddle.arange(self.length).astype("float32")
        return x * self.table[: x.shape[0], None]


def test_a_table_that_any_row_fills(tmp_path):
    oarlock.save(layer := GrowsItsTable(), tmp_path / "model", ROWS)
    run = with_paddle_jit(tmp_path / "model")
    for x in (data(rows, 4) for rows in (3, 40, 1)):
        np.testing.assert_allclose(run(x)[0], layer(paddle.to_tensor(x)).numpy())


def test_a_cell_over_a_free_length_is_one_loop(tmp_path):
    oarlock.save(nn.RNN(nn.SimpleRNNCell(3, 4)), tmp_path / "model", [InputSpec([None, None, 3])])
    assert op_counts(tmp_path / "model")["while"] == 1


def test_a_last_squeeze_and_the_smaller_of_two_sizes(tmp_path):
    linear = nn.Linear(100, 2)

    def summary(x):
        return F.sigmoid(linear(x[:, None].squeeze())), paddle.ones(paddle.linalg.svd(x)[1].shape)

    calls = [(data(count, 100),) for count in (1, 3, 130)]
    survives(summary, [InputSpec([None, 100])], calls, tmp_path, PADDLE_READERS)


def test_the_size_of_a_pooling_that_pads_and_rounds_up(tmp_path):
    def model(x):
        pooled = F.max_pool2d(x, 1, 5, "SAME", ceil_mode=True)
        return paddle.arange(pooled.shape[2] * 10 + pooled.shape[3])

    calls = [(data(1, 1, side, side + 1),) for side in (1, 4, 6, 10)]
    survives(model, [InputSpec([1, 1, None, None])], calls, tmp_path, [with_paddle_jit])


def write_to_a_view_or_a_copy(x):
    x = x * 2
    flat = x.T.reshape([-1])
    flat[0] = 9
    return x, flat


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x if len(x) else None,
        lambda x: x.squeeze().sum(0),
        lambda x: x + paddle.ones([7]) if len(x) > 1000 else x,
        write_to_a_view_or_a_copy,
    ],
    ids=["none", "squeeze", "faulty_arm", "view"],
)
def test_what_no_file_can_do_at_some_size_is_refused(model, tmp_path):
    with pytest.raises(oarlock.ConversionError, match=r"test_saved_sizes\.py:\d+"):
        oarlock.save(model, tmp_path / "model", ROWS)


def test_an_ordinary_model_has_no_branch_or_assertion(tmp_path):
    convolve = nn.Conv2D(3, 4, 3, 2, 1)

    def head(x):
        y = F.interpolate(convolve(x), scale_factor=1.5).std(1, keepdim=True)
        return y.reshape([x.shape[0], -1]), x[:, :, 1:] - x[:, :, :-1], x.logsumexp(2)

    oarlock.save(head, tmp_path / "model", [InputSpec([None, 3, None, None])])
    counts = op_counts(tmp_path / "model")
    assert (counts["if"], counts["assert"], counts["nearest_interp"]) == (0, 0, 1)


def test_onednn_runs_a_branch_on_images(tmp_path):
    convolve = nn.Conv2D(8, 8, 3, padding=1)

    def twice(x):
        return convolve(convolve(x) if x.shape[2] > 8 else x * 2)

    oarlock.save(twice, tmp_path / "m", [InputSpec([None, 8, None, None])])
    config = paddle.inference.Config(f"{tmp_path}/m.json", f"{tmp_path}/m.pdiparams")
    config.enable_onednn()
    predictor = paddle.inference.create_predictor(config)
    for x in map(paddle.to_tensor, (data(1, 8, 4, 4), data(2, 8, 12, 9))):
        np.testing.assert_allclose(predictor.run([x])[0], twice(x), atol=1e-4)
