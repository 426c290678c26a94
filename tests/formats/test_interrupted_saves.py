"""A save is a transaction: across a kill, beside other saves, and for a load that it overlaps."""

import contextlib
import os
import shutil
import threading

import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

import oarlock
from oarlock.api.saving import writers
from oarlock.formats.files import reading

SPEC = [InputSpec([None, 2], name="x")]
X = paddle.ones([1, 2])


class Plain(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(2, 2)

    def forward(self, x):
        return self.body(x)


class Methods(Plain):
    @oarlock.to_static(input_spec=SPEC)
    def score(self, x):
        return self.body(x).sum()

    @oarlock.to_static(property=True)
    def version(self):
        return 3


def prepared(net, **configs):
    """A function that saves the Layer under a prefix, and does not trace it again."""
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writers, "write_model", lambda _, *rest: calls.append(rest))
        oarlock.save(net, "unused", SPEC, **configs)
    return lambda prefix: writers.write_model(prefix, *calls[0])


def summary(path):
    """What `load` finds, or None if there is no model."""
    try:
        model = reading.read_model(path)
    except FileNotFoundError:
        return None
    return (
        sorted(model.methods),
        model.properties,
        {k: x.tolist() for k, x in model.weights.items()},
    )


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def states_during(action, folder, copies):
    """Copies of the folder, as a kill before each change to it would leave it."""
    states, is_copying = [], []

    def watched(real):
        def change(*args, **kwargs):
            if not is_copying:
                is_copying.append(True)
                if not states or tree(states[-1]) != tree(folder):
                    states.append(shutil.copytree(folder, copies / str(len(states)), symlinks=True))
                is_copying.clear()
            return real(*args, **kwargs)

        return change

    with pytest.MonkeyPatch.context() as patch:
        for name in ("open", "mkdir", "replace", "unlink", "rmdir", "fsync"):
            patch.setattr(os, name, watched(getattr(os, name)))
        action()
    return states


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


SEPARATE = {"separate_parameters": True}
CHANGES = {
    "first": (None, {}, Methods, {}),
    "more methods": (Plain, {}, Methods, {}),
    "fewer methods": (Methods, {}, Plain, {}),
    "combined": (Methods, {}, Methods, {"combine_params": True}),
    "separate": (Methods, SEPARATE, Methods, SEPARATE),
    "without forward": (Methods, {}, Methods, {"skip_forward": True}),
    "with forward again": (Methods, {"skip_forward": True}, Plain, {}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_kill_at_any_point_leaves_the_old_model_or_the_new(tmp_path, change):
    old, old_configs, new, new_configs = CHANGES[change]
    folder, name = tmp_path / "saved", "" if new_configs is SEPARATE else "m"
    folder.mkdir()
    if old:
        prepared(old(), **old_configs)(folder / "m")
    before, save, save_next = (
        summary(folder / name),
        prepared(new(), **new_configs),
        prepared(Plain(), **(new_configs if new_configs is SEPARATE else {})),
    )
    states = states_during(lambda: save(folder / "m"), folder, tmp_path / "states")
    after, seen = summary(folder / name), [summary(state / name) for state in states]
    count = seen.count(before)
    assert seen == [before] * count + [after] * (len(seen) - count) and 5 < count < len(seen)
    save_next(tmp_path / "alone" / "m")
    for state in states:
        save_next(state / "m")
        assert tree(state) == tree(tmp_path / "alone")
        assert summary(state / name) == summary(tmp_path / "alone" / name)


def test_a_kill_while_the_next_save_recovers_loses_nothing(tmp_path):
    folder, save = tmp_path / "saved", prepared(Methods())
    prepared(Plain())(folder / "m")
    before = summary(folder / "m")
    states = states_during(lambda: save(folder / "m"), folder, tmp_path / "first")
    last = [state for state in states if not (state / "m.json").exists()][-1]
    states = states_during(lambda: save(last / "m"), last, tmp_path / "second")
    assert all(summary(state / "m") in (before, summary(last / "m")) for state in states)


def test_a_kill_in_a_save_through_links_leaves_a_model_at_both_ends(tmp_path):
    root, save = tmp_path / "root", prepared(Plain())
    prepared(Plain())(root / "volume" / "run")
    for suffix in (".json", ".pdiparams"):
        (root / f"m{suffix}").symlink_to(f"volume/run{suffix}")
    before, files = summary(root / "m"), tree(root)
    for state in states_during(lambda: save(root / "m"), root, tmp_path / "states"):
        assert (
            summary(state / "m") == summary(state / "volume/run") in (before, summary(root / "m"))
        )
        save(state / "volume" / "run")
        assert tree(state) == files and (state / "m.json").is_symlink()


def test_what_paddle_saves_after_a_kill_is_what_loads(tmp_path):
    folder, save, net = tmp_path / "saved", prepared(Plain()), Plain()
    save(folder / "m")
    states = states_during(lambda: save(folder / "m"), folder, tmp_path / "states")
    state = next(state for state in states if not (state / "m.json").exists())
    paddle.jit.save(net, str(state / "m"), SPEC)
    assert oarlock.load(state / "m")(X).tolist() == net(X).tolist()


@pytest.mark.parametrize("is_sealed", [True, False])
def test_a_save_between_the_reads_of_a_load_gives_no_mixture(tmp_path, monkeypatch, is_sealed):
    with paddle.utils.unique_name.guard():
        (oarlock.save if is_sealed else paddle.jit.save)(Plain(), str(tmp_path / "m"), SPEC)
    with paddle.utils.unique_name.guard():
        saves, read = [prepared(Methods())], reading._read_weights

    def late(*args):
        while saves:
            saves.pop()(tmp_path / "m")
        read(*args)

    monkeypatch.setattr(reading, "_read_weights", late)
    assert summary(tmp_path / "m") == summary(tmp_path / "m")


def test_threads_and_processes_save_and_load_at_once(tmp_path):
    path, models, errors = tmp_path / "m", [], []
    saves = [prepared(net) for net in (Plain(), Methods(), Methods())]
    for save in saves:
        save(path)
        models.append(summary(path))

    def repeat(action):
        try:
            for _ in range(25):
                action()
        except Exception as error:
            errors.append(error)

    def check():
        assert summary(path) in models

    if (child := os.fork()) == 0:
        with contextlib.suppress(BaseException):
            repeat(lambda: saves[2](path))
        os._exit(len(errors))
    actions = (lambda: saves[0](path), lambda: saves[1](path), check, check)
    threads = [threading.Thread(target=repeat, args=[action]) for action in actions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert os.waitpid(child, 0)[1] == 0 and not errors
    check()
    assert not [name for name in tree(tmp_path) if name.startswith(".")]


def test_a_load_changes_nothing_in_its_folder(tmp_path):
    prepared(Plain())(tmp_path / "m")
    os.utime(tmp_path, (0, 0))
    assert summary(tmp_path / "m") and tmp_path.stat().st_mtime == 0


@pytest.mark.parametrize("name", ["m.json", "m.pdiparams", "m.onnx"])
def test_a_file_keeps_its_mode_and_its_link(tmp_path, name):
    target = tmp_path / "volume" / "file"
    target.parent.mkdir()
    target.touch()
    target.chmod(0o640)
    (tmp_path / name).symlink_to(target)
    (oarlock.export_onnx if name == "m.onnx" else oarlock.save)(Plain(), tmp_path / "m", SPEC)
    assert (tmp_path / name).is_symlink() and tree(target.parent) == ["file"]
    assert target.stat().st_size and target.stat().st_mode & 0o777 == 0o640
