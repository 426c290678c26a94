"""`oarlock convert`."""

import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import paddle

from oarlock.api.saving.translated_layer import TranslatedLayer, load
from oarlock.api.saving.writers import export_onnx, save
from oarlock.cli.samples import Shapes, arrays, largest_difference, sample
from oarlock.formats.files.locating import as_path


def convert(model: str, out: str, opset: int, checks: bool, shapes: Shapes) -> str:
    """Converts a model. A trial in a temporary folder is checked, so a failure leaves OUT alone."""
    target = as_path(out, "OUT")
    if target.suffix not in (".json", ".onnx"):
        raise ValueError(f"OUT must end in .json or .onnx, and {out} does not")
    is_onnx = target.suffix == ".onnx"
    if is_onnx and checks and importlib.util.find_spec("onnxruntime") is None:
        raise ImportError("the check needs ONNX Runtime: pip install 'oarlock[onnx]'")
    source = load(model)
    source_files = {method.path.with_suffix(".json").resolve() for method in source._saved.values()}
    if target.resolve() in source_files:
        raise ValueError(f"{out} would replace the files of the source, so choose another name")

    def write(path: Path) -> None:
        export_onnx(source, path, opset_version=opset) if is_onnx else save(source, path)

    verdict = "It was not checked."
    if checks:
        with tempfile.TemporaryDirectory() as folder:
            trial = Path(folder, target.name)
            write(trial)
            methods = ["forward"] if is_onnx else list(source._saved)
            gap = max(_difference(source, method, trial, shapes) for method in methods)
        verdict = f"On sample input it is within {gap:.2g} of the source."
    write(target)
    return f"Wrote {target}. {verdict}"


def _difference(source: TranslatedLayer, method: str, path: Path, shapes: Shapes) -> float:
    feed, expected = sample(source, method, shapes)
    got: Any
    if path.suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        got = session.run(None, feed)
    else:
        run = getattr(load(path), method).dygraph_function
        paddle.seed(0)
        got = arrays(run(*map(paddle.to_tensor, feed.values())))
    return largest_difference(got, expected, "the converted model")
