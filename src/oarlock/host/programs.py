"""The parts of a model's files that only Paddle's core can read or write."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import paddle
from paddle.base import core


def serialized_properties(values: Mapping[str, Any]) -> bytes:
    """The contents of a `.meta` file."""
    meta = core.Property()
    for name, value in values.items():
        is_list = isinstance(value, list)
        first = (value or [0])[0] if is_list else value
        kind = "string" if isinstance(first, str) else type(first + 0).__name__  # A bool is an int.
        getattr(meta, f"set_{kind}{'s' * is_list}")(name, value)
    return meta.serialize_to_string()


def paddle_program(path: str) -> Any:
    """A `paddle.static.Program` from a `.json` file."""
    program = paddle.static.Program()
    core.deserialize_pir_program(path, program)
    return program


def try_paddle_program(path: str) -> None:
    """Paddle may abort the process when it reads a bad program, prints it or lets go of it."""
    str(paddle_program(path))


def translate_legacy_program(source: str, target: str) -> None:
    """Writes the `.json` for a `.pdmodel`. Paddle's translator may abort the process."""
    program = core.ProgramDesc(Path(source).read_bytes())
    for block in map(program.block, range(program.num_blocks())):
        for op in map(block.op, range(block.op_size())):
            _modernize(op)
    program.flush()
    core.serialize_pir_program(core.pir.translate_to_pir(program), target, True, False, True)


def _modernize(op: Any) -> None:
    """Replaces the first versions of ops, which the translator has lost, where that is exact."""
    given = {name for name in op.input_names() if op.input(name)}
    if op.type() in ("nearest_interp", "bilinear_interp") and "Scale" not in given:
        scale = op.attr("scale") if op.has_attr("scale") else 0.0
        if float(scale).is_integer():
            op.set_type(f"{op.type()}_v2")
            op.remove_attr("scale")
            op._set_float32s_attr("scale", [scale] * 2 if scale > 0 else [])
    elif op.type() == "expand" and given == {"X"}:
        op.set_type("tile")
        op._set_attr("repeat_times", op.attr("expand_times"))
    elif op.type() == "flatten2" and op.attr("axis") == 1:
        op.set_type("flatten_contiguous_range")
        op._set_attr("start_axis", 1)
        op._set_attr("stop_axis", -1)
    elif op.type() == "top_k":
        op.set_type("top_k_v2")
        for name, value in (("axis", -1), ("largest", True), ("sorted", True)):
            op._set_attr(name, value)
