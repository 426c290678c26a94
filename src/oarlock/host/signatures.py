"""What each op of Paddle's programs takes and gives, from the headers in Paddle's wheel.

A program file lists an op's operands without their names, and Python cannot ask for them without
building the op, which can kill the process.
"""

import ast
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import paddle

from oarlock.host.eager import dtype_of

REQUIRED: Any = object()

_KINDS = {
    "Tensor": "tensor",
    "vector<Tensor>": "tensors",
    "IntArray": "intarray",
    "Scalar": "scalar",
    "DataType": "dtype",
    "Place": "place",
    "string": "str",
    "bool": "bool",
    "int": "i32",
    "int64_t": "i64",
    "float": "f32",
    "double": "f64",
}

# Paddle declares this op elsewhere, and in another style.
_WRITTEN_BY_HAND = {
    "expand": "void Build(&argument, Value x_, Value shape_);\n"
    "x() { return operand_source shape() { return operand_source { return result("
}


@dataclass(frozen=True)
class OpParameter:
    name: str
    kind: str  # A value of `_KINDS`, or one with "[]" after it.
    stored_as: str  # Differs from `kind` for a scalar, which a file holds as one type of number.
    default: Any


@dataclass(frozen=True)
class OpSignature:
    name: str
    parameters: tuple[OpParameter, ...]  # In the order of the eager function.
    operands: tuple[str, ...]  # The parameters that are values in a program, and not attributes.
    results: tuple[bool, ...]  # Whether each result of the eager function is a list.
    output_count: int  # A program also has, after those, the results that only gradients read.


@cache
def _header(*parts: str) -> str:
    return Path(paddle.__file__).parent.joinpath("include", "paddle", *parts).read_text("utf-8")


@cache
def _functions() -> dict[str, tuple[str, str]]:
    text = "".join(_header("phi", "api", "include", name) for name in ("api.h", "fused_api.h"))
    matches = re.findall(r"^PADDLE_API (.*?) (\w+)\((.*)\);$", text, re.MULTILINE)
    return {name: (results, parameters) for results, name, parameters in matches}


@cache
def _classes() -> dict[str, str]:
    text = _header("fluid", "pir", "dialect", "operator", "ir", "pd_op.h")
    parts = (part.partition('"') for part in text.split('name() { return "pd_op.')[1:])
    return {name: body for name, _, body in parts} | _WRITTEN_BY_HAND


def _kind(spelled: str) -> str:
    bare = re.sub(r"const |&|\w+::| ", "", spelled)
    bare = re.sub(r"^optional<(.*)>$", r"\1", bare)
    if bare in _KINDS:
        return _KINDS[bare]
    return _KINDS.get(bare.removeprefix("vector<").removesuffix(">"), "unknown") + "[]"


def _default(text: str, kind: str) -> Any:
    if kind == "place":
        return None
    if kind == "dtype":
        return dtype_of(text.rpartition(":")[2])
    if kind == "bool" or text in ("true", "false"):
        return text == "true"
    without_suffix = re.sub(r"(?<=[\d.])f\b", "", text)
    try:
        return ast.literal_eval(without_suffix.replace("{", "[").replace("}", "]"))
    except (ValueError, SyntaxError):
        return REQUIRED


def _declared(text: str) -> dict[str, tuple[str, Any]]:
    """The kind and default of each parameter in a C++ parameter list."""
    text = re.sub(r", paddle::optional<(std::tuple<)?paddle::Tensor\*.*", "", text)
    parameters = {}
    for part in filter(None, re.split(r", (?![^{]*})", text)):
        declaration, _, default = part.partition("=")
        spelled, _, name = declaration.strip().rpartition(" ")
        kind = _kind(spelled)
        absent = None if "optional" in spelled else REQUIRED
        parameters[name] = kind, _default(default.strip(), kind) if default else absent
    return parameters


@cache
def signature_of(name: str) -> OpSignature | None:
    """An op's signature, or None unless programs and eager mode both have the op, alike."""
    if name not in _functions() or name not in _classes():
        return None
    returned, listed = _functions()[name]
    body = _classes()[name]
    operands = tuple(re.findall(r"(\w+)\(\) \{ return operand_source", body))
    built = re.search(r"void Build\(.*?&argument,? ?(.*)\);", body)
    stored = _declared(built[1]) if built else {}
    declared = _declared(listed)
    if {key.removesuffix("_") for key in stored} - {"is_sorted"} != declared.keys():
        return None
    parameters = tuple(
        OpParameter(key, kind, stored.get(key, [kind])[0] if kind == "scalar" else kind, default)
        for key, (kind, default) in declared.items()
    )
    results = tuple("vector" in part for part in returned.split(","))
    return OpSignature(name, parameters, operands, results, body.count("{ return result("))
