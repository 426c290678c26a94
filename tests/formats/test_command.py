"""The `oarlock` command."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness.comparing import same
from readers import with_onnx_runtime, with_paddle_inference

from oarlock.cli import convert
from oarlock.cli.main import main

MODEL = Path(__file__).with_name("models") / "paddle_3.0"


def run(capsys, *arguments):
    status = main([str(argument) for argument in arguments])
    return status, *capsys.readouterr()


def test_inspect(capsys):
    status, text, _ = run(capsys, "inspect", MODEL)
    assert status == 0
    assert all(word in text for word in ("float32[None, 2, None, None]", "conv2d", "Weights"))
    summary = json.loads(run(capsys, "inspect", MODEL, "--json")[1])
    forward = summary["methods"]["forward"]
    assert forward["inputs"] == [{"name": "x", "dtype": "float32", "shape": [None, 2, None, None]}]
    assert (forward["ops"]["conv2d"], len(forward["outputs"]), len(summary["weights"])) == (1, 1, 8)


@pytest.mark.parametrize(
    ("suffix", "reader"), [(".json", with_paddle_inference), (".onnx", with_onnx_runtime)]
)
def test_convert(capsys, tmp_path, suffix, reader):
    status, text, _ = run(capsys, "convert", MODEL, tmp_path / f"out{suffix}")
    assert (status, "within" in text) == (0, True)
    known = np.load(MODEL / "expected.npz")
    same(reader(tmp_path / "out")(known["x0"]), [known["y0"]])


def test_conversion_that_differs_is_not_written(capsys, tmp_path, monkeypatch):
    real = convert.save
    monkeypatch.setattr(
        convert, "save", lambda model, path: real(lambda x: model(x) + 1, path, model._input_spec())
    )
    status, _, error = run(capsys, "convert", MODEL, tmp_path / "out.json")
    assert (status, "differs" in error, list(tmp_path.iterdir())) == (1, True, [])


def test_bench():
    """In a process of its own, since Paddle's oneDNN can fail after other tests' models."""
    options = ["--seconds=0.01", "--shape=x=2,2,5,6", "--json"]
    command = [sys.executable, "-m", "oarlock", "bench", MODEL, *options]
    report = json.loads(subprocess.check_output(command))
    assert report["inputs"] == {"x": [2, 2, 5, 6]}
    assert report["seconds"].keys() >= {"oarlock", "paddle_inference"}


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["convert", MODEL, "out.txt"], ".json or .onnx"),
        (["convert", MODEL, MODEL / "model.json"], "would replace"),
        (["bench", MODEL, "--shape", "image=1,2"], "no input 'image'"),
        (["bench", MODEL, "--shape", "x=1,2"], "input `x`"),
    ],
)
def test_errors_are_one_line(capsys, arguments, named):
    status, text, error = run(capsys, *arguments)
    assert (status, text, error.count("\n"), named in error) == (1, "", 1, True)


def test_module_prints_nothing_but_the_error(tmp_path):
    command = [sys.executable, "-m", "oarlock", "inspect", tmp_path / "absent"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "absent" in done.stderr
