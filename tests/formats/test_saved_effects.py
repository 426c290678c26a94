"""What a call leaves behind is saved, does not matter to later calls, or is refused."""

import paddle
import pytest
from harness.comparing import same
from paddle import nn
from paddle.static import InputSpec
from programs import data
from readers import arrays, survives, with_onnx_runtime, with_paddle_jit

import oarlock

pytestmark = pytest.mark.filterwarnings("ignore")

SPEC = [InputSpec([2, 3])]


class Stateful(nn.Layer):
    def __init__(self, step):
        super().__init__()
        self.step, self.calls, self.is_new, self.table, self.log = step, 0, True, None, []
        self.pair = paddle.zeros([2, 3]), paddle.ones([2, 3])
        self.window = [paddle.zeros([2, 3]), paddle.ones([2, 3])]
        self.start = self.state = paddle.zeros([2, 3])

    def forward(self, x):
        return self.step(self, x)


def counts_for_nothing(self, x):
    self.calls += 1
    self.log.append(x.mean())
    for row in range(int((x > 0).sum()) % 2):
        x = x + x[row]
    return x * 2


def builds_a_table_once(self, x):
    if self.table is None:
        self.table = paddle.arange(3.0)
    return x + self.table


def replaces_a_pair(self, x):
    first, second = self.pair
    self.pair = first + x, second + first
    return second + x


def slides_a_window(self, x):
    self.window.append(x)
    return self.window.pop(0) + self.window[0] * 2


@pytest.mark.parametrize(
    "step", [counts_for_nothing, builds_a_table_once, replaces_a_pair, slides_a_window]
)
def test_later_calls_agree(step, tmp_path):
    oarlock.save(layer := Stateful(step), tmp_path / "model", SPEC)
    run = with_paddle_jit(tmp_path / "model")
    for x in (data(2, 3, seed=seed) for seed in range(4)):
        same(run(x), arrays(layer(paddle.to_tensor(x))))


def scales_by_a_counter(self, x):
    self.calls += 1
    return x * self.calls


def warms_up(self, x):
    self.calls += 1
    return x * 2 if self.calls > 10 else x


def treats_the_first_call_apart(self, x):
    was_new, self.is_new = self.is_new, False
    return x + 1 if was_new else x * 2


def keeps_the_first_input(self, x):
    self.table = x if self.table is None else self.table
    return x - self.table


def draws_once(self, x):
    self.table = paddle.randn([3]) if self.table is None else self.table
    return x + self.table


def grows_a_list(self, x):
    self.log.append(x)
    return x * len(self.log)


def replaces_one_of_two_names(self, x):
    self.state = self.state + x
    return self.state + self.start


@pytest.mark.parametrize(
    "step",
    [
        scales_by_a_counter,
        warms_up,
        treats_the_first_call_apart,
        keeps_the_first_input,
        draws_once,
        grows_a_list,
        replaces_one_of_two_names,
    ],
)
def test_state_that_no_file_can_keep_is_refused(step, tmp_path):
    with pytest.raises(oarlock.ConversionError, match=f"in {step.__name__}: a call changes"):
        oarlock.save(Stateful(step), tmp_path / "model", SPEC)


class TwoMethods(Stateful):
    def __init__(self, step, other_step):
        super().__init__(step)
        self.other_step = other_step

    @oarlock.to_static(input_spec=[InputSpec([None, 3])])
    def other(self, x):
        return self.other_step(self, x)


def lowers_a_flag(self, x):
    self.is_new = False
    return x + 1


def reads_the_flag(self, x):
    return x * 2 if self.is_new else x


def reads_the_counter(self, x):
    return x * 2 if self.calls > 10 else x


def reads_the_pair(self, x):
    return x.sum() + self.pair[0]


@pytest.mark.parametrize(
    "steps",
    [
        (lowers_a_flag, reads_the_flag),
        (reads_the_flag, lowers_a_flag),
        (counts_for_nothing, reads_the_counter),
    ],
)
def test_state_that_one_method_leaves_for_another_is_refused(steps, tmp_path):
    with pytest.raises(oarlock.ConversionError, match="a call changes"):
        oarlock.save(TwoMethods(*steps), tmp_path / "model", SPEC)


@pytest.mark.parametrize(
    "steps",
    [
        (builds_a_table_once, builds_a_table_once),
        (counts_for_nothing, reads_the_flag),
        (replaces_a_pair, reads_the_pair),
    ],
)
def test_methods_that_take_turns_agree(steps, tmp_path):
    oarlock.save(layer := TwoMethods(*steps), tmp_path / "model", SPEC)
    loaded, x = paddle.jit.load(str(tmp_path / "model")), paddle.ones([2, 3])
    for _ in range(2):
        same(arrays([loaded(x), loaded.other(x)]), arrays([layer(x), steps[1](layer, x)]))


def remember(x, cache):
    cache["keys"][1:].add_(x[:1])
    return x * 2


@pytest.mark.parametrize("load", [oarlock.load, paddle.jit.load])
def test_a_write_reaches_the_argument(load, tmp_path):
    oarlock.save(remember, tmp_path / "model", [*SPEC, {"keys": InputSpec([None, 3])}])
    x, keys, expected = paddle.ones([2, 3]), paddle.ones([3, 3]), paddle.ones([3, 3])
    load(str(tmp_path / "model"))(x, keys)
    remember(x, {"keys": expected})
    assert keys.tolist() == expected.tolist()


@pytest.mark.parametrize("load", [oarlock.load, paddle.jit.load])
def test_a_cache_takes_what_weights_computed(load, tmp_path):
    project = nn.Linear(3, 3)

    def step(x, cache):
        cache[:, 0] = project(x)
        return cache.sum(1)

    oarlock.save(step, tmp_path / "model", [*SPEC, InputSpec([2, None, 3])])
    x, cache, expected = paddle.ones([2, 3]), paddle.ones([2, 5, 3]), paddle.ones([2, 5, 3])
    got = load(str(tmp_path / "model"))(x, cache)
    same(arrays([got, cache]), arrays([step(x, expected), expected]))


def test_a_written_argument_is_not_also_another(tmp_path):
    oarlock.save(remember, tmp_path / "model", [*SPEC, {"keys": SPEC[0]}])
    loaded, x = oarlock.load(tmp_path / "model"), paddle.ones([2, 3])
    report = oarlock.explain(loaded.forward, x, x.clone())
    assert (len(report.graphs), len(report.breaks)) == (1, 0)
    with pytest.raises(ValueError, match="no other input may be that tensor"):
        loaded(x, x)
    assert x.sum() == 6


def test_onnx_takes_a_write_to_an_argument_only_if_it_is_returned(tmp_path):
    with pytest.raises(oarlock.ConversionError, match=r"in remember: the argument .* is written"):
        oarlock.export_onnx(remember, tmp_path / "model", [*SPEC, {"keys": InputSpec([None, 3])}])

    def mark(x):
        x[0] = 1.0
        return x

    survives(mark, SPEC, [(data(2, 3),)], tmp_path, [with_onnx_runtime])
