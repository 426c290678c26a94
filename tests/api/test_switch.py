"""`install` and `uninstall`, and code that was written for `paddle.jit`."""

import subprocess
import sys
import warnings

import paddle
import pytest
from harness.comparing import assert_close
from paddle import nn
from paddle.jit.dy2static.program_translator import ProgramTranslator
from paddle.static import InputSpec

import oarlock

X = paddle.to_tensor([[1.0, -2.0, 3.0], [0.5, 0.25, -1.0]])
SPEC = [InputSpec([None, 3], name="x")]
PADDLES, PADDLES_SAVE = paddle.jit.to_static, paddle.jit.save


@pytest.fixture
def switch():
    oarlock.install()
    yield
    oarlock.enable_to_static(True)
    oarlock.uninstall()


@pytest.fixture(params=["without the switch", "with the switch"])
def either_way(request):
    if request.param == "with the switch":
        request.getfixturevalue("switch")


def close(got, expected):
    assert_close(got, expected, 1e-5, 1e-6)


def breaks_of(function, *args):
    return [cause.name for cause in oarlock.explain(function, *args).breaks]


def names_of_paddle_jit():
    modules = [x for path, x in sys.modules.items() if f"{path}.".startswith("paddle.jit.")]
    owners = [*modules, ProgramTranslator, paddle.jit.api.StaticFunction]
    return {(owner, name): id(value) for owner in owners for name, value in vars(owner).items()}


def test_importing_oarlock_changes_nothing_in_paddle():
    script = """if True:
        import sys, paddle
        def names():
            owners = [x for path, x in sys.modules.items() if f"{path}.".startswith("paddle.")]
            owners += [paddle.nn.Layer, paddle.Tensor, paddle.jit.api.StaticFunction]
            return {(id(x), name): value for x in owners for name, value in vars(x).items()}
        before = names()
        import oarlock
        after = names()
        assert all(after[key] is value for key, value in before.items())
        assert paddle.jit.api.ProgramTranslator._instance is None

        oarlock.install()
        paddle.jit.enable_to_static(False)
        assert not paddle.jit.api.ProgramTranslator().enable_to_static
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_route_leads_to_oarlock_until_uninstall():
    before = names_of_paddle_jit()
    oarlock.install()
    oarlock.install()
    try:
        from paddle.jit import to_static
        from paddle.jit.api import load, save
        from paddle.jit.dy2static.program_translator import StaticFunction, enable_to_static
        from paddle.jit.translated_layer import TranslatedLayer

        for public in (to_static, load, save, StaticFunction, enable_to_static, TranslatedLayer):
            assert public is getattr(oarlock, public.__name__)
        for name in paddle.jit.__all__:
            assert getattr(paddle.jit, name) is getattr(oarlock, name)
        for name in oarlock.marker.__all__:
            assert getattr(paddle.jit.marker, name) is getattr(oarlock.marker, name)
        compiled = paddle.jit.to_static(lambda x: x + 1)
    finally:
        oarlock.uninstall()
    oarlock.uninstall()
    assert names_of_paddle_jit() == before
    close(compiled(X), X + 1)
    assert compiled.get_traced_count() == 1
    close(paddle.jit.to_static(nn.ReLU(), full_graph=True)(X), X.clip(0))


def test_the_high_level_model_saves_through_oarlock(switch, tmp_path):
    net = nn.Sequential(nn.Linear(3, 2), nn.Dropout())
    paddle.Model(net, SPEC).save(str(tmp_path / "model"), training=False)
    assert paddle.in_dynamic_mode()
    assert '"oarlock"' in (tmp_path / "model.json").read_text()
    loaded = paddle.jit.load(str(tmp_path / "model"))
    assert isinstance(loaded, paddle.jit.TranslatedLayer)
    close(loaded(X), net[0](X))


def test_a_save_that_was_imported_too_early_says_so(switch, tmp_path):
    with pytest.raises(RuntimeError, match="install first"):
        PADDLES_SAVE(nn.ReLU(), str(tmp_path / "model"), SPEC)


def test_a_wrong_spec_only_warns_where_paddle_would_ignore_it(switch):
    spec = [InputSpec([None, 7])]
    with pytest.warns(UserWarning, match="InputSpec says"):
        close(paddle.jit.to_static(lambda x: x * 2, spec)(X), X * 2)
    with pytest.raises(ValueError, match="InputSpec says"):
        paddle.jit.to_static(lambda x: x * 2, spec, full_graph=True)(X)


def test_the_program_translator_turns_compiling_off_and_on(either_way):
    compiled = oarlock.to_static(lambda x: x + 1)
    ProgramTranslator().enable(False)
    try:
        close(compiled(X), X + 1)
        assert compiled.get_traced_count() == 0
    finally:
        ProgramTranslator().enable(True)
    close(compiled(X), X + 1)
    assert compiled.get_traced_count() == 1


def test_under_the_switch_there_is_one_flag(switch):
    paddle.jit.enable_to_static(False)
    assert ProgramTranslator().enable_to_static is False
    ProgramTranslator.get_instance().enable(True)
    compiled = paddle.jit.to_static(lambda x: x + 1)
    compiled(X)
    assert compiled.get_traced_count() == 1


def decorated_by_paddle(full_graph):
    @PADDLES(full_graph=full_graph)
    def flip(x):
        return x if x.sum() > 0 else -x

    with warnings.catch_warnings(action="ignore"):  # That its default mode ignores specs.

        class Net(nn.Linear):
            @PADDLES(input_spec=SPEC, full_graph=full_graph)
            def forward(self, x):
                return self.shifted(flip(x)) @ self.weight

            @PADDLES(input_spec=SPEC, full_graph=full_graph)
            def shifted(self, x):
                return x + 1

            @PADDLES(property=True, full_graph=full_graph)
            def width(self):
                return 3

    return Net(3, 3)


@pytest.mark.filterwarnings("ignore:full_graph=False")
@pytest.mark.parametrize("full_graph", [False, True])
@pytest.mark.parametrize("is_switched", [False, True])
def test_what_paddle_has_decorated_compiles_and_saves(request, tmp_path, full_graph, is_switched):
    net, patched = decorated_by_paddle(full_graph), PADDLES(nn.Tanh(), full_graph=full_graph)
    if is_switched:
        request.getfixturevalue("switch")
    expected = (X + 1) @ net.weight

    whole = oarlock.to_static(lambda x: patched(net(x)), full_graph=True)
    for x in (X, -X):
        close(whole(x), expected.tanh())
    assert whole.get_traced_count() == 1

    oarlock.save(net, tmp_path / "model")
    loaded = oarlock.load(tmp_path / "model")
    close(loaded(-X[:1]), expected[:1])
    close(loaded.shifted(X), X + 1)
    assert loaded.width == 3

    oarlock.to_static(net, full_graph=True)
    assert type(net.forward).__name__.endswith("StaticFunction")
    assert net.forward.inputs[0].shape == [-1, 3]
    close(net(X), expected)


@pytest.mark.filterwarnings("ignore:full_graph=False")
def test_the_switch_also_runs_what_paddle_decorated_before_it(request, caplog):
    net = decorated_by_paddle(full_graph=False)
    request.getfixturevalue("switch")
    oarlock.set_verbosity(1)
    try:
        for x in (X, -X):
            close(net(x), (X + 1) @ net.weight)
    finally:
        oarlock.set_verbosity(0)
    assert [record.name for record in caplog.records] == ["oarlock"]


def test_force_dynamic_of_paddle_is_a_break(either_way):
    @paddle.jit.marker.force_dynamic
    def double(x):
        return x * 2

    @paddle.jit.marker.force_dynamic
    class Halve(nn.Layer):
        def forward(self, x):
            return x / 2

    halve = Halve()
    assert breaks_of(lambda x: halve(double(x + 1)) + 1, X) == ["force-dynamic"] * 2


def test_not_to_static_of_paddle_is_recorded_or_called_whole(either_way):
    @paddle.jit.not_to_static
    def square(x):
        return x * x

    @paddle.jit.not_to_static
    def total(x):
        return float(x.numpy().sum()) + float(x.numpy().max())

    assert breaks_of(lambda x: square(x) + 1, X) == []
    assert len(breaks_of(lambda x: x * total(x), X)) == 1


def test_dynamic_dims_of_paddle_are_symbolic_at_once(either_way):
    compiled, x = oarlock.to_static(lambda x: x.sum(0)), paddle.ones([4, 3])
    paddle.jit.marker.dynamic_dims(x, 0)
    compiled(x)
    close(compiled(paddle.ones([6, 3])), paddle.full([3], 6.0))
    assert compiled.get_traced_count() == 1


def test_a_program_tells_which_inputs_its_outputs_need(tmp_path):
    def detect(batch):
        return {"boxes": batch["image"] / batch["scale"], "count": batch["image"].sum()}

    specs = {name: InputSpec([None, 3], name=name) for name in ("image", "size", "scale")}
    compiled = oarlock.to_static(detect, [specs])
    program, outputs = compiled.main_program, compiled.outputs
    block = program.clone()._prune(targets=outputs).global_block()
    assert block.var("scale").shape == [-1, 3]
    with pytest.raises(ValueError, match="size"):
        block.var("size")
    assert [x.name for x in program._prune(outputs[1]).inputs] == ["image"]

    oarlock.save(compiled, tmp_path / "model", [{x.name: specs[x.name] for x in block.inputs}])
    close(oarlock.load(tmp_path / "model")(X * 2, X)[0], paddle.full([2, 3], 2.0))


def test_a_path_may_reshape_its_own_tensor_in_place():
    def pick(x):  # As PaddleNLP's sampling does.
        return paddle.unsqueeze_(x.max(-1), -1) if x.sum() > 0 else x[:, :1]

    compiled = oarlock.to_static(pick, full_graph=True)
    for x in (X, -X):
        close(compiled(x), pick(x))


def test_a_saved_loop_grows_a_cache_in_step_with_its_mask(tmp_path):
    def decode(cache, steps):  # As PaddleNLP's Llama does, whose mask is one longer than its cache.
        mask = paddle.concat([cache, cache[:1]])
        while steps > 0:
            cache = paddle.concat([cache, cache[-1:]]) + mask
            mask, steps = paddle.concat([mask, mask[:1]]), steps - 1
        return cache

    oarlock.save(decode, tmp_path / "model", [InputSpec([None]), InputSpec([], "int64")])
    steps = paddle.to_tensor(3)
    close(oarlock.load(tmp_path / "model")(X[0], steps), decode(X[0], steps))
