"""Paths, damaged files, interrupted saves, and the files of earlier releases."""

import itertools
import json
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import paddle
import pytest
from harness.comparing import same
from paddle import nn
from paddle.static import InputSpec
from programs import data
from readers import arrays, with_paddle_inference

import oarlock
from oarlock.formats.files.record import FORMAT_VERSION

pytestmark = pytest.mark.filterwarnings("ignore")

MODELS = Path(__file__).with_name("models")
SPEC = [InputSpec([None, 3], name="x")]
X = data(2, 3)


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(3, 3), nn.Linear(3, 2)

    def forward(self, x):
        return self.head(self.body(x).tanh() * 0.5)


class TwoMethods(Net):
    @oarlock.to_static(input_spec=SPEC)
    def score(self, x):
        return self.body(x).sum()


def outputs(model):
    """On eager kernels, which is quick."""
    methods = [getattr(model, name) for name in ("forward", "score") if hasattr(model, name)]
    return arrays([getattr(f, "dygraph_function", f)(paddle.to_tensor(X)) for f in methods])


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def net(tmp_path):
    net = Net()
    oarlock.save(net, tmp_path / "model", SPEC)
    return net


@pytest.fixture
def unsealed(net, tmp_path):
    """Rewrites the program as another tool's file, after a change to its list of ops."""

    def rewrite(change=lambda ops: None):
        document = json.loads((tmp_path / "model.json").read_text())
        document.pop("oarlock", None)
        change(document["program"]["regions"][0]["blocks"][0]["ops"])
        (tmp_path / "model.json").write_text(json.dumps(document))
        return tmp_path / "model"

    return rewrite


@pytest.mark.parametrize("folder", sorted(MODELS.glob("*/")), ids=lambda path: path.name)
def test_saved_models_of_every_version_load(folder):
    model, known = oarlock.load(folder), np.load(folder / "expected.npz")
    for i in range(len(known) // 2):
        same(arrays(model(known[f"x{i}"])), [known[f"y{i}"]])


def test_there_is_a_saved_model_of_each_format_version():
    for version in range(1, FORMAT_VERSION + 1):
        document = json.loads((MODELS / f"format_{version}" / "model.json").read_text())
        assert document["oarlock"]["format"] == version


def test_paths_as_people_give_them(tmp_path):
    net, folder = Net(), tmp_path / "我的 模型 v1.2"
    oarlock.save(net, folder / "模型 1.0.json", SPEC)
    (folder / "vocab.json").write_text("{}")
    prefix = str(folder / "模型 1.0")
    for path in (folder, f"{folder}/", prefix, prefix + ".json", Path(prefix + ".pdiparams")):
        same(outputs(oarlock.load(path)), outputs(net))


def test_files_may_be_named_within_a_folder(net, tmp_path):
    (tmp_path / "model.pdiparams").rename(tmp_path / "weights.bin")
    oarlock.save(Net(), tmp_path / "other", SPEC)
    with pytest.raises(ValueError, match=r"several models.*model, other"):
        oarlock.load(tmp_path)
    loaded = oarlock.load(tmp_path, model_filename="model.json", params_filename="weights.bin")
    same(outputs(loaded), outputs(net))


def test_a_folder_is_no_prefix_to_save_under(tmp_path):
    with pytest.raises(ValueError, match="file prefix"):
        oarlock.save(Net(), f"{tmp_path}/", SPEC)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_program_that_an_editor_rewrote_loads_the_same(net, tmp_path, encoding):
    file = tmp_path / "model.json"
    whole = json.loads(file.read_text(), parse_float=lambda x: json.loads(x.removesuffix(".0")))
    file.write_text(json.dumps(whole, indent=2, sort_keys=True), encoding, newline="\r\n")
    same(outputs(oarlock.load(file)), outputs(net))


def test_weights_cut_in_the_last_tensor_are_refused_whoever_wrote_them(unsealed, tmp_path):
    weights = tmp_path / "model.pdiparams"
    os.truncate(weights, weights.stat().st_size - 4)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"model\.pdiparams.*cut short"):
            oarlock.load(tmp_path / "model")
        unsealed()


def test_swapped_weights_are_refused(net, tmp_path):
    oarlock.save(Net(), tmp_path / "other", SPEC)
    shutil.copy(tmp_path / "other.pdiparams", tmp_path / "model.pdiparams")
    with pytest.raises(ValueError, match=r"model\.pdiparams.*not saved together"):
        oarlock.load(tmp_path / "model")


def test_weights_of_other_shapes_are_refused_without_a_checksum(unsealed, tmp_path):
    oarlock.save(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), tmp_path / "other", SPEC)
    shutil.copy(tmp_path / "other.pdiparams", tmp_path / "model.pdiparams")
    with pytest.raises(ValueError, match=r"model\.pdiparams.*float32\["):
        oarlock.load(unsealed())


@pytest.mark.parametrize("name", ["model.json", "model.score.json", "model.score.pdiparams"])
def test_missing_file_of_a_method_is_named(tmp_path, name):
    oarlock.save(TwoMethods(), tmp_path / "model", SPEC)
    (tmp_path / name).unlink()
    with pytest.raises(FileNotFoundError, match=name):
        oarlock.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [('"format":1', '"format":2', "oarlock format 2"), ('"D":0.5', '"D":0.6', "checksum")],
)
def test_newer_or_changed_program_is_refused(net, tmp_path, old, new, named):
    file = tmp_path / "model.json"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(ValueError, match=rf"model\.json.*{named}"):
        oarlock.load(file)


def test_newer_format_of_paddles_is_refused(unsealed, tmp_path):
    file = unsealed().with_suffix(".json")
    file.write_text(file.read_text().replace('"version": 4', '"version": 5'))
    with pytest.raises(ValueError, match="version 5 of Paddle's format"):
        oarlock.load(file)


def test_size_beyond_the_file_is_refused_before_it_is_allocated(unsealed, tmp_path):
    description = b"\x08\x05" + (b"\x10" + b"\xff" * 4 + b"\x07") * 2
    header = struct.pack("<IQIi", 0, 0, 0, len(description))
    (tmp_path / "model.pdiparams").write_bytes(header + description + bytes(64))
    with pytest.raises(ValueError, match="cut short"):
        oarlock.load(unsealed())


def test_nesting_has_a_limit(unsealed, tmp_path):
    def nest(ops):
        inner = []
        for _ in range(65):
            arms = [{"blocks": [{"args": [], "ops": body}]} for body in (inner, [])]
            inner = [{"#": "1.if", "A": [], "I": [{"%": 1}], "O": [], "regions": arms}]
        ops += inner

    with pytest.raises(ValueError, match="limit of 64"):
        oarlock.load(unsealed(nest))
    (tmp_path / "model.json").write_text("[" * 100_000)
    with pytest.raises(ValueError, match="nested too deeply"):
        oarlock.load(tmp_path / "model")


def test_unknown_op_is_refused_by_name(unsealed):
    def rename(ops):
        next(op for op in ops if op["#"] == "1.tanh")["#"] = "1.save_combine"

    with pytest.raises(ValueError, match=r"model\.json.*'save_combine'"):
        oarlock.load(unsealed(rename))


def test_names_in_a_file_are_neither_code_nor_paths(net, unsealed, tmp_path):
    def rename_input(ops):
        next(op for op in ops if op["#"] == "1.data")["A"][0]["AT"]["D"] = "x):\n  1 / 0 #'\""

    same(outputs(oarlock.load(unsealed(rename_input))), outputs(net))
    folder = tmp_path / "separate"
    oarlock.save(nn.Linear(3, 2, bias_attr=False), folder / "model", SPEC, separate_parameters=True)
    document = json.loads((folder / "__model__.json").read_text())
    weight = document["program"]["regions"][0]["blocks"][0]["ops"][0]["A"]
    (folder / weight[3]).rename(tmp_path / "outside")
    del document["oarlock"]
    weight[3] = "../outside"
    (folder / "__model__.json").write_text(json.dumps(document))
    with pytest.raises(FileNotFoundError, match="outside"):
        oarlock.load(folder)


def damaged(original, random):
    at, kind = int(random.integers(len(original))), random.integers(5)
    count = int(random.integers(1, 9))
    return [
        original[:at],
        original[:at] + bytes([original[at] ^ 1 << count - 1]) + original[at + 1 :],
        original[:at] + original[at + count :],
        original[:at] + random.bytes(count) + original[at:],
        original[:at] + random.bytes(count) + original[at + count :],
    ][kind]


def test_damaged_files_give_the_right_result_or_an_error_that_names_them(tmp_path):
    net, random = TwoMethods(), np.random.default_rng(0)
    oarlock.save(net, tmp_path / "model", SPEC)
    expected, files = outputs(net), sorted(contents(tmp_path).items())
    for _ in range(600):
        name, original = files[random.integers(len(files))]
        (tmp_path / name).write_bytes(damaged(original, random))
        try:
            loaded = oarlock.load(tmp_path / "model")
        except ValueError as error:
            assert name in str(error)
        else:
            same(outputs(loaded), expected, 0)
        (tmp_path / name).write_bytes(original)


def test_damaged_program_without_a_checksum_loads_or_is_refused(tmp_path):
    shutil.copytree(MODELS / "paddle_3.0", tmp_path, dirs_exist_ok=True)
    file, random = tmp_path / "model.json", np.random.default_rng(1)
    original = file.read_bytes()
    for _ in range(300):
        file.write_bytes(damaged(original, random))
        try:
            oarlock.load(file)
        except ValueError as error:
            assert "model.json" in str(error)


def test_cut_pdmodel_is_refused(tmp_path):
    shutil.copytree(MODELS / "paddle_2.6", tmp_path, dirs_exist_ok=True)
    os.truncate(tmp_path / "model.pdmodel", 1000)
    with pytest.raises(ValueError, match=r"model\.pdmodel.*cut short"):
        oarlock.load(tmp_path)


def failing_rename(step, failure):
    real, calls = os.replace, iter(range(1000))
    return lambda *paths: failure() if next(calls) == step else real(*paths)


RENAMES = 8  # Four files go, and four come.


@pytest.mark.parametrize("step", range(RENAMES))
def test_exception_in_any_rename_leaves_the_old_model(tmp_path, monkeypatch, step):
    def interrupt():
        raise KeyboardInterrupt

    oarlock.save(TwoMethods(), tmp_path / "model", SPEC)
    before = contents(tmp_path)
    monkeypatch.setattr(os, "replace", failing_rename(step, interrupt))
    with pytest.raises(KeyboardInterrupt):
        oarlock.save(TwoMethods(), tmp_path / "model", SPEC)
    assert contents(tmp_path) == before


def test_save_takes_away_the_rest_of_the_model_that_it_replaces(tmp_path):
    oarlock.save(TwoMethods(), tmp_path / "model", SPEC)
    oarlock.save(TwoMethods(), tmp_path / "model.best", SPEC)
    others = {name for name in contents(tmp_path) if ".best." in name}
    oarlock.save(net := Net(), tmp_path / "model", SPEC)
    assert contents(tmp_path).keys() == {*others, "model.json", "model.pdiparams"}
    same(with_paddle_inference(tmp_path / "model")(X), outputs(net))


def test_save_leaves_a_file_that_was_changed_after_it_wrote_it(tmp_path):
    oarlock.save(TwoMethods(), tmp_path / "model", SPEC)
    (tmp_path / "model.score.pdiparams").write_bytes(b"mine")
    oarlock.save(Net(), tmp_path / "model", SPEC)
    assert contents(tmp_path)["model.score.pdiparams"] == b"mine"


def test_save_does_not_write_over_another_model(tmp_path):
    for first, second in itertools.permutations([(Net(), "m.score"), (TwoMethods(), "m")]):
        folder = tmp_path / first[1]
        oarlock.save(first[0], folder / first[1], SPEC)
        before = contents(folder)
        with pytest.raises(FileExistsError, match=r"m\.score\.json"):
            oarlock.save(second[0], folder / second[1], SPEC)
        assert contents(folder) == before


def test_a_model_without_forward_is_not_saved_where_it_would_be_hidden(tmp_path):
    shutil.copytree(MODELS / "paddle_3.0", tmp_path, dirs_exist_ok=True)
    with pytest.raises(FileExistsError, match=r"model\.json"):
        oarlock.save(TwoMethods(), tmp_path / "model", SPEC, skip_forward=True)


def test_a_model_without_forward_replaces_paddles_save_of_its_methods(tmp_path):
    shutil.copytree(MODELS / "paddle_3.0", tmp_path, dirs_exist_ok=True)
    for suffix in (".json", ".pdiparams"):
        shutil.copy(tmp_path / f"model{suffix}", tmp_path / f"model.score{suffix}")
    before = contents(tmp_path).keys()
    for _ in range(2):
        oarlock.save(net := TwoMethods(), tmp_path / "model", SPEC, skip_forward=True)
        score = oarlock.load(tmp_path / "model").score.dygraph_function(paddle.to_tensor(X))
        same(arrays(score), outputs(net)[1:])
        assert contents(tmp_path).keys() == before - {"model.json"}


def test_save_deletes_a_link_and_not_the_file_that_it_leads_to(tmp_path, net):
    before, folder = contents(tmp_path), tmp_path / "variant"
    folder.mkdir()
    shutil.copy(tmp_path / "model.json", folder)
    (folder / "model.pdiparams").symlink_to("../model.pdiparams")
    oarlock.save(nn.ReLU(), folder / "model", SPEC)
    assert os.listdir(folder) == ["model.json"]
    shutil.rmtree(folder)
    assert contents(tmp_path) == before


def test_separate_weights_are_not_saved_among_those_of_an_older_model(tmp_path):
    shutil.copy(MODELS / "paddle_2.6" / "model.pdmodel", tmp_path / "__model__")
    with pytest.raises(FileExistsError, match="older model"):
        oarlock.save(Net(), tmp_path / "model", SPEC, separate_parameters=True)


def test_a_pdmodel_keeps_its_weights_beside_a_new_model(tmp_path):
    shutil.copytree(MODELS / "paddle_2.6", tmp_path, dirs_exist_ok=True)
    before, known = contents(tmp_path), np.load(tmp_path / "expected.npz")
    with pytest.warns(UserWarning, match=r"model\.pdmodel\.weights"):
        oarlock.save(Net(), tmp_path / "model", SPEC)
    oarlock.save(net := Net(), tmp_path / "model", SPEC)
    before["model.pdmodel.weights"] = before.pop("model.pdiparams")
    assert contents(tmp_path).items() >= before.items()
    for loaded in (oarlock.load(tmp_path), paddle.jit.load(str(tmp_path / "model"))):
        same(arrays(loaded(paddle.to_tensor(X))), outputs(net))
    old = oarlock.load(tmp_path / "model.pdmodel")
    same(arrays(old(known["x0"])), [known["y0"]])


FOREIGN = {
    "m.onnx": ("ONNX", lambda path: oarlock.export_onnx(Net(), path, SPEC)),
    "m.pdparams": ("pickle", lambda path: paddle.save(Net().state_dict(), str(path))),
    "m.safetensors": ("safetensors", lambda path: path.write_bytes(struct.pack("<Q", 2) + b"{}")),
    "m.npz": ("ZIP", lambda path: np.savez(path, x=X)),
    "m.tar": ("archive", lambda path: shutil.make_archive(path.with_suffix(""), "tar", MODELS)),
    "m.json": ("LFS", lambda path: path.write_text("version https://git-lfs.github.com/spec/v1")),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_a_file_of_another_format_is_called_unsupported(tmp_path, name):
    kind, write = FOREIGN[name]
    write(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name}: .*{kind}.*unsupported"):
        oarlock.load(tmp_path / name)


def test_a_prefix_or_folder_with_only_another_format_says_so(tmp_path):
    paddle.save(Net().state_dict(), str(tmp_path / "m.pdparams"))
    for path in (tmp_path, tmp_path / "m"):
        with pytest.raises(FileNotFoundError, match=r"m\.pdparams has an unsupported format"):
            oarlock.load(path)
