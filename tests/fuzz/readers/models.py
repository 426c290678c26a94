"""The sound models that the fuzzer damages."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import paddle
from formats.programs import CASES, data
from paddle import nn
from paddle.static import InputSpec

import oarlock

OLD_MODELS = Path(__file__).parents[2] / "formats" / "models"
LAYOUTS = {
    "per_method": {},
    "combined": {"combine_params": True},
    "separate": {"separate_parameters": True},
}
_SPEC = [InputSpec([None, 3], name="x")]


class Model(NamedTuple):
    name: str
    files: dict[str, bytes]
    inputs: tuple[np.ndarray, ...]


class _Methods(nn.Layer):
    """It has a file of every kind, and carries a buffer from call to call."""

    def __init__(self):
        super().__init__()
        self.body, self.table = nn.Linear(3, 2), nn.Embedding(2, 3)
        self.register_buffer("total", paddle.zeros([2]))

    def forward(self, x):
        self.total += self.body(x).sum(0)
        return self.table(self.body(x).argmax(1)), self.total * 2

    @oarlock.to_static(input_spec=_SPEC)
    def score(self, x):
        return self.body(x).tanh()

    @oarlock.to_static(property=True)
    def labels(self):
        return ["cat", "dog"]

    @oarlock.to_static(property=True)
    def threshold(self):
        return 0.5


def names():
    old = sorted(
        folder.name for folder in OLD_MODELS.glob("*/") if (folder / "expected.npz").exists()
    )
    return [*LAYOUTS, *old, *(case.name for case in CASES)]


def model_named(name):
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        if name in LAYOUTS:
            return Model(name, saved(_Methods(), _SPEC, **LAYOUTS[name]), (data(2, 3),))
        for case in CASES:
            if case.name == name:
                return Model(name, saved(case.make(), case.spec), case.calls[0])
    files = _files_in(OLD_MODELS / name)
    del files["expected.npz"]
    return Model(name, files, (np.load(OLD_MODELS / name / "expected.npz")["x0"],))


def saved(layer, spec, **configs):
    """The contents of its files, by name."""
    with tempfile.TemporaryDirectory() as folder:
        oarlock.save(layer, Path(folder, "model"), spec, **configs)
        return _files_in(Path(folder))


def _files_in(folder):
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
