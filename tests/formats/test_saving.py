"""The options of `save` and `export_onnx`, and the Layer that `load` gives."""

import collections
import copy

import numpy as np
import onnx
import paddle
import pytest
from harness.comparing import same
from paddle import nn
from paddle.static import InputSpec
from programs import ROWS, data
from readers import (
    PADDLE_READERS,
    READERS,
    arrays,
    survives,
    with_onnx_runtime,
    with_paddle_inference,
)

import oarlock
from oarlock.formats.to_onnx import model as onnx_model

pytestmark = pytest.mark.filterwarnings("ignore")

SPEC = [InputSpec([None, 3], name="x")]
X = paddle.to_tensor(data(2, 3))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def same_results(got, expected):
    same(arrays(got), arrays(expected))


def op_names(loaded):
    return [op.name().removeprefix("pd_op.") for op in loaded.program().global_block().ops]


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))


class Heads(nn.Layer):
    def __init__(self):
        super().__init__()
        self.shared, self.head = nn.Linear(3, 3), nn.Linear(3, 1)

    @oarlock.to_static(input_spec=SPEC)
    def forward(self, x):
        return self.shared(x)

    @oarlock.to_static(input_spec=SPEC)
    def score(self, x):
        return self.head(self.shared(x))

    @oarlock.to_static(property=True)
    def labels(self):
        return ["猫", "dog"]

    @oarlock.to_static(property=True)
    def threshold(self):
        return 0.1


def pair(inputs):
    return {"sum": inputs["b"] + inputs["a"], "double": inputs["b"] * 2}


PAIR_SPEC = [{"b": InputSpec([None, 3], name="b"), "a": InputSpec([3], name="a")}]


def test_high_level_ops_are_kept(path):
    net = nn.Sequential(nn.Conv2D(3, 4, 3), nn.BatchNorm2D(4), nn.GELU(), nn.Linear(4, 2))
    oarlock.save(net, path, [InputSpec([None, 3, None, 6])])
    assert {"conv2d", "batch_norm_", "gelu", "matmul"} <= set(op_names(oarlock.load(path)))


@pytest.mark.parametrize("configs", [{}, {"combine_params": True}, {"separate_parameters": True}])
def test_methods_and_properties_in_every_layout(tmp_path, path, configs):
    net = Heads()
    oarlock.save(net, path, clip_extra=False, **configs)
    loaded = oarlock.load(tmp_path)
    oarlock.save(loaded, tmp_path / "again" / "model")
    models = [loaded, oarlock.load(tmp_path / "again")]
    for model in models:
        assert (model.labels, model.threshold, len(model.parameters())) == (["猫", "dog"], 0.1, 4)
    if "separate_parameters" not in configs:
        models.append(paddle.jit.load(str(path)))
        same(with_paddle_inference(path)(X.numpy()), arrays(net(X)))
    for model in models:
        same_results([model(X), model.score(X)], [net(X), net.score(X)])


def test_methods_and_properties_that_paddle_saved(path):
    class Theirs(nn.Linear):
        @paddle.jit.to_static(input_spec=SPEC, full_graph=True)
        def forward(self, x):
            return x @ self.weight

        @paddle.jit.to_static(input_spec=SPEC, full_graph=True)
        def shifted(self, x):
            return x + self.bias

        @paddle.jit.to_static(property=True, full_graph=True)
        def sizes(self):
            return [3, -1]

    net = Theirs(3, 3)
    paddle.jit.save(net, str(path), combine_params=True)
    loaded = oarlock.load(path)
    same_results([loaded(X), loaded.shifted(X)], [X @ net.weight, X + net.bias])
    assert loaded.sizes == [3, -1]


def test_skip_forward(path):
    oarlock.save(net := Heads(), path, skip_forward=True)
    loaded = oarlock.load(path)
    same_results(loaded.score(X), net.score(X))
    with pytest.raises(NotImplementedError, match="only score"):
        loaded(X)


def test_dicts_are_flattened_in_the_order_of_their_keys(path):
    oarlock.save(pair, path, PAIR_SPEC)
    same_results(oarlock.load(path)(X[0], X), [X * 2, X + X[0]])


def test_outputs_and_inputs_can_be_pruned(path):
    compiled = oarlock.to_static(pair, PAIR_SPEC)
    for spec, configs in [
        (None, {"output_spec": [0], "input_names_after_prune": ["b"]}),
        ([{"b": PAIR_SPEC[0]["b"]}], {"output_spec": compiled.outputs[1:]}),
    ]:
        oarlock.save(compiled, path, spec, **configs)
        same_results(oarlock.load(path)(X), X * 2)
    with pytest.raises(ValueError, match="'a' cannot be left out"):
        oarlock.save(compiled, path, input_names_after_prune=["b"])
    with pytest.raises(ValueError, match="output_spec takes positions below 2"):
        oarlock.save(compiled, path, output_spec=[2])


def test_skip_prune_program_keeps_what_the_outputs_do_not_need(path):
    first, second = nn.Linear(3, 1), nn.Linear(3, 1)
    for skips, count in [(False, 2), (True, 4)]:
        configs = {"output_spec": [0], "skip_prune_program": skips}
        oarlock.save(lambda x: (first(x), second(x)), path, SPEC, **configs)
        assert len(oarlock.load(path).parameters()) == count
        same(with_paddle_inference(path)(X.numpy()), arrays(first(X)))


@pytest.mark.parametrize("configs", [{}, {"with_hook": True}])
def test_hooks_are_saved(path, configs):
    net = mlp()
    net.register_forward_pre_hook(lambda layer, args: (args[0] * 2,))
    net.register_forward_post_hook(lambda layer, args, result: -result)
    oarlock.save(net, path, SPEC, **configs)
    same_results(oarlock.load(path)(X), net(X))


def test_bad_arguments_are_named(path):
    with pytest.raises(ValueError, match="'combine'"):
        oarlock.save(mlp(), path, SPEC, combine=True)
    with pytest.raises(ValueError, match="input_spec"):
        oarlock.save(mlp(), path)
    with pytest.raises(TypeError, match="not dict"):
        oarlock.save(dict(mlp().state_dict()), path, SPEC)
    with pytest.raises(ValueError, match="'filename'"):
        oarlock.load(path, filename="model.json")
    with pytest.raises(ValueError, match="opset_version must be from 13"):
        oarlock.export_onnx(mlp(), path, SPEC, opset_version=9)
    assert not list(path.parent.iterdir())


def test_many_free_axes_do_not_fill_the_memory(path, monkeypatch):
    zeros = paddle.zeros

    def small_zeros(shape, *args):
        assert np.prod(shape) < 10**9
        return zeros(shape, *args)

    monkeypatch.setattr(paddle, "zeros", small_zeros)
    with pytest.raises(oarlock.ConversionError):
        oarlock.save(lambda x: x.numpy(), path, [InputSpec([None] * 6, "bool")])


def test_save_leaves_the_layer_as_it_was(path):
    net = nn.Sequential(mlp(), nn.BatchNorm1D(3))
    net[0].eval()
    names, before = set(vars(net)), arrays(net.state_dict())
    oarlock.save(net, path, SPEC)
    assert (set(vars(net)), net.training, net[0].training) == (names, True, False)
    same(arrays(net.state_dict()), before, 0)


def test_free_size_is_not_frozen_in_silence(path):
    def lookup(x):
        return x * {4: 1.0}.get(str(x.shape[0]), 2.0)

    line = lookup.__code__.co_firstlineno + 1
    with pytest.raises(oarlock.ConversionError, match=rf"test_saving\.py:{line}"):
        oarlock.save(lookup, path, SPEC)


def test_example_tensors_do_not_fix_a_size_that_the_decorator_left_free(path):
    oarlock.save(oarlock.to_static(mlp(), SPEC), path, [X])
    assert oarlock.load(path)(data(7, 3)).shape == [7, 3]


def test_assertions_and_assumed_sizes_are_checked_by_every_reader(tmp_path):
    def checked(x, y):
        assert x.sum() < 100
        return (x + y).sum() / y.shape[0]

    x = data(2, 3)
    path = survives(checked, [InputSpec([None, 3]), InputSpec([None, 3])], [(x, x)], tmp_path)
    for run in (reader(path) for reader in READERS):
        for call in [(x + 100, x), (x, data(1, 3))]:
            with pytest.raises(Exception, match=r"(?i)assert|needs|raises"):
                run(*call)


def test_state_is_kept_between_calls(path):
    class Counter(nn.Layer):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", paddle.zeros([3]))
            self.register_buffer("calls", paddle.zeros([]))

        def forward(self, x):
            before = self.total * 1
            self.total.add_(x.sum(0))
            self.calls = self.calls + 1
            return before / self.calls

    oarlock.save(net := Counter(), path, SPEC)
    expected = [arrays(net(X)) for _ in range(3)]
    for run in (reader(path) for reader in PADDLE_READERS):
        for want in expected:
            same(run(X.numpy()), want)
    with pytest.raises(oarlock.ConversionError, match="keeps no state"):
        oarlock.export_onnx(net, path, SPEC)


def test_gradient_inside_the_model_is_saved(tmp_path):
    def slope(x):
        x = x.detach()
        x.stop_gradient = False
        return paddle.grad(paddle.tanh(x * x).sum(), x)[0]

    survives(slope, SPEC, ROWS, tmp_path)


def test_old_detection_functions_are_saved_as_todays_ops(tmp_path):
    def crop(image):
        boxes, counts = paddle.to_tensor([[0.0, 1, 4, 5]]), paddle.to_tensor([1], "int32")
        options = "pooled_height", 2, "pooled_width", 2, "spatial_scale", 1.0, "aligned", True
        return paddle._legacy_C_ops.roi_align(image, boxes, counts, *options, "sampling_ratio", 2)

    path = survives(crop, [InputSpec([1, 2, None, None])], [(data(1, 2, 7, 8),)], tmp_path)
    assert "roi_align" in op_names(oarlock.load(path))


def test_old_functions_keep_the_order_of_their_results(tmp_path):
    def distribute(boxes, counts):
        options = "min_level", 2, "max_level", 3, "refer_level", 3, "refer_scale", 20
        distributed = paddle._legacy_C_ops.distribute_fpn_proposals(
            boxes, counts, 2, 2, *options, "pixel_offset", False
        )
        return distributed, paddle._legacy_C_ops.argsort(boxes[:, 2], "axis", 0, "descending", True)

    spec = [InputSpec([None, 4]), InputSpec([None], "int32")]
    call = np.float32([[0, 0, 30, 30], [0, 0, 5, 5], [1, 1, 40, 40]]), np.int32([2, 1])
    survives(distribute, spec, [call], tmp_path, PADDLE_READERS)


def test_old_anchors_are_saved_by_their_formula(tmp_path):
    def anchors(features):
        options = "anchor_sizes", [32.0, 64.0], "aspect_ratios", [0.5, 1.0, 3.0], "offset", 0.5
        options += "variances", [0.1, 0.1, 0.2, 0.2], "stride", [16.0, 8.0]
        return paddle._legacy_C_ops.anchor_generator(features, *options)

    calls = [(data(1, 2, 3, 5),), (data(2, 2, 1, 2),)]
    survives(anchors, [InputSpec([None, 2, None, None])], calls, tmp_path)


def test_images_are_traced_larger_than_their_strides(tmp_path):
    def pyramid(image):
        fine = nn.functional.max_pool2d(image, 3, 16, 1)
        return fine * nn.functional.upsample(nn.functional.max_pool2d(fine, 1, 2), scale_factor=2)

    calls = [(data(1, 1, 64, 128),), (data(2, 1, 160, 32),)]
    survives(pyramid, [InputSpec([None, 1, None, None])], calls, tmp_path, PADDLE_READERS)


def test_a_named_generator_is_left_out(tmp_path):
    generators, dropout = paddle.distributed.fleet.meta_parallel.RNGStatesTracker(), nn.Dropout()
    generators.add("global_seed", 3)
    dropout.eval()

    def embed(x):
        with generators.rng_state("global_seed"):
            return dropout(x * 2)

    survives(embed, SPEC, ROWS, tmp_path, PADDLE_READERS)


def test_loaded_model_is_one_native_graph(path):
    oarlock.save(mlp(), path, SPEC)
    loaded = oarlock.load(path)
    assert loaded(X).stop_gradient
    (compilation,) = loaded.forward._engine.compilations
    assert compilation.program.llvm_ir and not compilation.program.host_calls


def test_loaded_model_refuses_inputs_that_it_was_not_saved_for(path):
    oarlock.save(mlp(), path, SPEC)
    loaded = oarlock.load(path)
    for wrong in (data(2, 4), data(3), data(2, 3, dtype="float64")):
        with pytest.raises(ValueError, match="input `x`"):
            loaded(wrong)
    with pytest.raises(TypeError, match=r"takes 1 inputs \(x\)"):
        loaded(X, X)


def test_loaded_model_sees_new_weights(path):
    oarlock.save(mlp(), path, SPEC)
    loaded = oarlock.load(path)
    twin, before = copy.deepcopy(loaded), loaded(X)
    loaded.set_state_dict({key: x * 0 for key, x in loaded.state_dict().items()})
    same_results([loaded(X), twin(X)], [before * 0, before])


class Guarded(nn.Layer):
    """Gradients must stop where the code stopped them."""

    def __init__(self):
        super().__init__()
        self.frozen, self.hidden, self.open = nn.Linear(3, 3), nn.Linear(3, 3), nn.GRU(3, 3)
        self.frozen.weight.stop_gradient = True

    def forward(self, x):
        with paddle.no_grad():
            scale = self.hidden(x)
        y = self.open(self.frozen(x)[None])[0][0]
        return y * scale + y.detach() * y + x.detach() * x


@pytest.mark.parametrize("compiles", [False, True])
def test_loaded_model_trains_as_a_sublayer_and_saves_within_its_parent(path, compiles):
    def gradients(model):
        x = paddle.to_tensor(X, stop_gradient=False)
        model.train()
        model(x).square().sum().backward()
        found = [x.grad, *(weight.grad for weight in model.parameters() if weight.grad is not None)]
        found = sorted(float(grad.square().sum()) for grad in found)
        model.clear_gradients(set_to_zero=False)
        return found

    net, head = Guarded(), nn.Linear(3, 1)
    oarlock.save(net, path, SPEC)
    parent = nn.Sequential(oarlock.load(path), head)
    expected = pytest.approx(gradients(nn.Sequential(net, head)), rel=1e-3)
    assert gradients(oarlock.to_static(parent, full_graph=True) if compiles else parent) == expected
    parent.eval()
    oarlock.save(parent, path, SPEC)
    assert gradients(oarlock.load(path)) == expected


def test_onnx_has_if_loop_and_named_axes(path):
    def halve(x):
        while x.abs().max() > 1:
            x = x / 2
        return x.exp() if x.sum() > 0 else x.tanh()

    oarlock.export_onnx(halve, path, SPEC)
    graph = onnx.load(path.with_suffix(".onnx")).graph
    assert all(f'op_type: "{kind}"' in str(graph) for kind in ("If", "Loop"))
    for described in (*graph.input, *graph.output):
        assert [x.dim_param or x.dim_value for x in described.type.tensor_type.shape.dim] == [
            "x_0",
            3,
        ]


@pytest.mark.parametrize("opset", [13, 17, 21])
def test_onnx_opsets(path, opset):
    net = nn.Sequential(mlp(), nn.LayerNorm(3), nn.GELU(), nn.LogSoftmax())
    oarlock.export_onnx(net, path, SPEC, opset_version=opset)
    assert onnx.load(path.with_suffix(".onnx")).opset_import[0].version == opset
    same(with_onnx_runtime(path)(X.numpy()), arrays(net(X)))


def test_op_without_an_onnx_form_is_named_with_its_line(path):
    def factor(x):
        return paddle.linalg.cholesky(x.T @ x)

    line = factor.__code__.co_firstlineno + 1
    with pytest.raises(oarlock.ConversionError, match=rf"test_saving\.py:{line}.*`cholesky`"):
        oarlock.export_onnx(factor, path, SPEC)


def test_onnx_weights_too_large_for_one_file_go_beside_it(path, monkeypatch):
    monkeypatch.setattr(onnx_model, "MOST_INLINE_BYTES", 10)
    oarlock.export_onnx(net := mlp(), path, SPEC)
    assert path.with_suffix(".onnx.data").exists()
    same(with_onnx_runtime(path)(X.numpy()), arrays(net(X)))


Pair = collections.namedtuple("Pair", "a b")


@pytest.mark.parametrize("source", ["specs", "examples", "a call"])
@pytest.mark.parametrize("nest", [Pair, collections.OrderedDict])
def test_inputs_in_a_named_tuple_or_an_ordered_dict(nest, source, path):
    @oarlock.to_static(full_graph=True)
    def difference(x):
        return x.a - x.b if nest is Pair else x["a"] - x["b"]

    argument = nest(b=X, a=X * 3)
    difference(argument)
    specs = nest(b=InputSpec([None, 3]), a=InputSpec([None, 3]))
    oarlock.save(difference, path, {"specs": [specs], "examples": [argument]}.get(source))
    same_results(oarlock.load(path)(X, X * 5), X * -4)


@pytest.mark.parametrize("item", [X, SPEC[0]])
def test_inputs_in_another_kind_of_dict_are_not_saved_as_weights(item, path):
    with pytest.raises(TypeError, match="nested in a defaultdict"):
        oarlock.save(lambda x: x["a"] * 2, path, [collections.defaultdict(None, a=item)])
