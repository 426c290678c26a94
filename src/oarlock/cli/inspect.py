"""`oarlock inspect`."""

import json
import math
from collections import Counter
from typing import Any

from oarlock.formats.files.program import Var, walk
from oarlock.formats.files.reading import Method, read_model


def inspect(model: str, as_json: bool) -> str:
    saved = read_model(model)
    weights = saved.declared
    first = next(iter(saved.methods.values()))
    summary = {
        "format": "json" if first.path.suffix == ".json" else "pdmodel",
        "checksums": first.record is not None,
        "methods": {name: _method(method) for name, method in saved.methods.items()},
        "weights": [
            {**_tensor(name, var), "trainable": not var.stop_gradient}
            for name, var in sorted(weights.items())
        ],
        "weight_bytes": sum(math.prod(x.shape) * x.dtype.itemsize for x in weights.values()),
        "properties": saved.properties,
    }
    return json.dumps(summary, indent=2) if as_json else _text(summary)


def _tensor(name: str, var: Var) -> dict[str, Any]:
    shape = [None if size < 0 else size for size in var.shape]
    return {"name": name, "dtype": var.dtype.value, "shape": shape}


def _method(method: Method) -> dict[str, Any]:
    program = method.program
    return {
        "file": str(method.path),
        "inputs": [_tensor(*pair) for pair in program.inputs.items()],
        "outputs": [_tensor(*pair) for pair in program.outputs],
        "ops": dict(Counter(op.name for op in walk(program.operations)).most_common()),
    }


def _text(summary: dict[str, Any]) -> str:
    lines = []

    def table(title: str, rows: list[tuple[str, Any]]) -> None:
        width = max((len(name) for name, _ in rows), default=0)
        lines.extend([title, *(f"  {name:{width}}  {text}" for name, text in rows)])

    def tensors(title: str, listed: list[dict[str, Any]]) -> None:
        table(title, [(x["name"], f"{x['dtype']}{x['shape']}") for x in listed])

    for name, method in summary["methods"].items():
        lines.append(f"Method {name}, in {method['file']}")
        tensors("Inputs", method["inputs"])
        tensors("Outputs", method["outputs"])
        table(f"Ops: {sum(method['ops'].values())}", list(method["ops"].items()))
        lines.append("")
    if summary["properties"]:
        table("Properties", [(name, repr(x)) for name, x in summary["properties"].items()])
    checked = "checksums match" if summary["checksums"] else "no checksums"
    size = f"{summary['weight_bytes']:,} bytes"
    tensors(f"Weights: {len(summary['weights'])} tensors, {size}, {checked}", summary["weights"])
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)
