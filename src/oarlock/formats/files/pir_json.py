"""Paddle's `.json` program files."""

import itertools
import json
import math
from collections import ChainMap
from numbers import Number
from typing import Any

from oarlock.formats.errors import Malformed
from oarlock.formats.files.program import (
    CURRENT,
    Operation,
    PaddleProgram,
    Region,
    Var,
    nesting_problem,
)
from oarlock.formats.files.record import KEY
from oarlock.graph import MOST_AXES, DType

PIR_VERSION = 4
_RELEASES = {1: (3, 0), 2: (3, 1), 3: (3, 2)}  # Development builds write 0.

_DIALECTS = {"0": "builtin.", "1": "", "2": "cf."}
_TYPE_NAMES = {
    DType.BOOL: "bool",
    DType.UINT8: "ui8",
    DType.INT8: "i8",
    DType.INT16: "i16",
    DType.INT32: "i32",
    DType.INT64: "i64",
    DType.FLOAT16: "f16",
    DType.BFLOAT16: "bf16",
    DType.FLOAT32: "f32",
    DType.FLOAT64: "f64",
    DType.COMPLEX64: "c64",
    DType.COMPLEX128: "c128",
}
_DTYPES = {f"0.t_{name}": dtype for dtype, name in _TYPE_NAMES.items()}
_NO_DTYPE = "Undefined(ALL_DTYPE)"
# Paddle writes the first spelling of NaN, and reads only the second.
_NOT_FINITE = {"NaN": math.nan, "NAN": math.nan, "INF": math.inf, "-INF": -math.inf}
_NUMBERS = {"bool": bool, "i32": int, "i64": int, "index": int, "f32": float, "f64": float}


def encode(program: PaddleProgram) -> dict[str, Any]:
    header = {"magic": "pir", "trainable": True, "version": PIR_VERSION}
    return {"base_code": header, "program": _Encoder().program(program)}


def parse(text: bytes) -> dict[str, Any]:
    try:
        document = json.loads(text)  # It knows a BOM, and UTF-16.
    except RecursionError:
        raise Malformed("it is nested too deeply") from None
    except ValueError as error:
        raise Malformed(f"it is cut short, or is not JSON ({error})") from None
    if not isinstance(document, dict) or not {"base_code", KEY} & document.keys():
        raise Malformed("it is not a Paddle program")
    return document


def decode(document: Any) -> PaddleProgram:
    """The program in a document. Raises Malformed if it is not well-formed."""
    try:
        header = document["base_code"]
        if header["magic"] != "pir":
            raise Malformed("it is not a Paddle program")
        if header["version"] > PIR_VERSION:
            raise Malformed(
                f"it has version {header['version']} of Paddle's format,"
                f" and this release reads up to version {PIR_VERSION}"
            )
        program = _Decoder().program(document["program"])
        program.release = _RELEASES.get(header["version"], CURRENT)
    except RecursionError:
        raise Malformed("it is nested too deeply") from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        detail = f"{type(error).__name__}: {error}"[:200]
        raise Malformed(f"it is not a well-formed Paddle program ({detail})") from None
    if problem := nesting_problem(program.operations):
        raise Malformed(problem)
    return program


def _encoded_type(var: Var) -> dict[str, Any]:
    if var.kind == "vector":
        return {"#": "0.t_vec", "D": [_encoded_type(item) for item in var.items]}
    described = [{"#": f"0.t_{_TYPE_NAMES[var.dtype]}"}, list(var.shape), "NCHW"]
    if var.kind == "array":
        return {"#": "1.t_dense_tensor_array", "D": described}
    return {"#": "0.t_dtensor", "D": [*described, [], 0]}


def _encoded_attribute(kind: str, value: Any) -> dict[str, Any]:
    if kind.endswith("[]"):
        return {"#": "0.a_array", "D": [_encoded_attribute(kind[:-2], item) for item in value]}
    if kind == "intarray":
        return {"#": "1.a_intarray", "D": [int(item) for item in value]}
    if kind == "dtype":
        return {"#": "1.a_dtype", "D": _NO_DTYPE if value is None else value.value}
    if kind == "place":  # Any device, or else the CPU.
        return {"#": "1.a_place", "D": [int(value == "cpu"), 0, ""]}
    if kind == "str":
        return {"#": "0.a_str", "D": value}
    number = _NUMBERS[kind](value)
    if not math.isfinite(number):
        word = "NAN" if math.isnan(number) else "INF" if number > 0 else "-INF"
        return {"#": f"0.a_{kind}", "VD": word}
    return {"#": f"0.a_{kind}", "D": number}


def _named(name: str, kind: str, value: Any) -> dict[str, Any]:
    return {"AT": _encoded_attribute(kind, value), "N": name}


class _Encoder:
    def __init__(self) -> None:
        self.ids: dict[Var | None, int] = {None: 0}
        self.results, self.params = itertools.count(1), itertools.count(-1, -1)
        self.regions = itertools.count()

    def program(self, program: PaddleProgram) -> dict[str, Any]:
        number = next(self.regions)
        ops = [self.weight(name, var) for name, var in program.weights.items()]
        for name, var in program.inputs.items():
            attrs: dict[str, Any] = {
                "name": name,
                "shape": var.shape,
                "dtype": var.dtype,
                "place": None,
            }
            kinds = {"name": "str", "shape": "intarray", "dtype": "dtype", "place": "place"}
            ops.append(self.operation(Operation("data", [], [var], attrs, kinds)))
        ops += map(self.operation, program.operations)
        for column, (name, var) in enumerate(program.outputs):
            fetched = Var(var.dtype, var.shape, stop_gradient=var.stop_gradient)
            attrs, kinds = {"name": name, "col": column}, {"name": "str", "col": "i32"}
            ops.append(self.operation(Operation("fetch", [var], [fetched], attrs, kinds)))
            ops[-1]["OA"].insert(0, _named("persistable", "bool[]", [True]))
        return {"regions": [self.wrapped(number, [], ops)]}

    def wrapped(self, number: int, args: list[Any], ops: list[Any]) -> dict[str, Any]:
        block = {"#": f"block_{number}", "args": args, "ops": ops}
        return {"#": f"region_{number}", "blocks": [block]}

    def result(self, var: Var) -> dict[str, Any]:
        self.ids[var] = next(self.results)
        return {"%": self.ids[var], "TT": _encoded_type(var)}

    def weight(self, name: str, var: Var) -> dict[str, Any]:
        flags = [1, int(var.stop_gradient), int(not var.stop_gradient)]
        return {
            "#": "p",
            "A": [0, 1, 1, name],
            "DA": [],
            "O": self.result(var),
            "OA": flags,
            "QA": [],
        }

    def operation(self, operation: Operation) -> dict[str, Any]:
        dialect, _, name = operation.name.rpartition(".")
        stops = [var.stop_gradient for var in operation.outputs]
        encoded = {
            "#": {"builtin": "0.", "": "1.", "cf": "2."}[dialect] + name,
            "A": [_named(key, operation.kinds[key], x) for key, x in operation.attrs.items()],
            "I": [{"%": self.ids[var]} for var in operation.inputs],
            "O": [self.result(var) for var in operation.outputs],
            "OA": [_named("stop_gradient", "bool[]", stops)] if stops else [],
        }
        if operation.regions:
            encoded["regions"] = [self.region(region) for region in operation.regions]
        return encoded

    def region(self, region: Region) -> dict[str, Any]:
        number = next(self.regions)
        self.ids.update((var, next(self.params)) for var in region.params)
        args = [{"#": self.ids[var], "TT": _encoded_type(var)} for var in region.params]
        last = Operation("cf.yield", list(region.results), [])
        return self.wrapped(number, args, [self.operation(x) for x in (*region.operations, last)])


def _checked(value: Any, kind: type) -> Any:
    """The value as a `kind`. An editor may write 1.0 as 1, or the other way round."""
    if type(value) is int and kind is int and abs(value) > 2**64:
        raise ValueError("an integer has more than 64 bits")
    if type(value) is kind:
        return value
    if kind is not str and type(value) in (int, float) and (kind is float or value == int(value)):
        return kind(value)
    raise TypeError(f"{value!r} is no {kind.__name__}")


def _decoded_type(described: Any) -> Var:
    name = described["#"]
    if name == "0.t_vec":
        return Var(kind="vector", items=tuple(map(_decoded_type, described["D"])))
    if name not in ("0.t_dtensor", "1.t_dense_tensor_array"):
        return Var(kind="other")
    dtype, shape = described["D"][:2]
    if dtype["#"] not in _DTYPES:
        return Var(kind="other")
    if len(shape) > MOST_AXES:
        raise ValueError(f"a tensor has {len(shape)} axes")
    sizes = tuple(max(_checked(size, int), -1) for size in shape)
    return Var(_DTYPES[dtype["#"]], sizes, "tensor" if name == "0.t_dtensor" else "array")


def _decoded_attribute(encoded: Any) -> Any:
    kind = encoded["#"].partition(".a_")[2]
    if "VD" in encoded:
        return _NOT_FINITE[encoded["VD"]]
    if kind in _NUMBERS or kind == "str":
        return _checked(encoded["D"], _NUMBERS.get(kind, str))
    if kind == "array":
        items = [_decoded_attribute(item) for item in encoded["D"]]
        is_flat = any(all(isinstance(x, cls) for x in items) for cls in (Number, str))
        return items if is_flat else None  # No op that we run reads any other list.
    if kind == "intarray":
        return [_checked(item, int) for item in encoded["D"]]
    if kind in ("c64", "c128"):
        return complex(*(_checked(part, float) for part in encoded["D"]))
    if kind == "dtype":
        return None if encoded["D"] == _NO_DTYPE else DType(encoded["D"])
    if kind == "scalar":
        dtype, value = encoded["D"][:2]
        return _checked(value, bool if dtype == "bool" else int if "int" in dtype else float)
    return None


def _decoded_attributes(listed: Any) -> dict[str, Any]:
    return {
        _checked(item["N"], str): _decoded_attribute(item["AT"])
        for item in listed
        if item["N"] != "op_callstack"
    }


class _Decoder:
    def __init__(self) -> None:
        self.vars: ChainMap[int, Var] = ChainMap()
        self.decoded = PaddleProgram()

    def program(self, encoded: Any) -> PaddleProgram:
        (region,) = encoded["regions"]
        (block,) = region["blocks"]
        program = self.decoded
        inputs: list[tuple[int, str, Var]] = []
        outputs: list[tuple[int, str, Var]] = []
        for operation in self.operations(block):
            if operation.name not in ("data", "feed", "fetch"):
                program.operations.append(operation)
                continue
            name, is_output = _checked(operation.attrs["name"], str), operation.name == "fetch"
            var = (operation.inputs if is_output else operation.outputs)[0]
            column = _checked(operation.attrs.get("col", 0), int)
            (outputs if is_output else inputs).append((column, name, self.tensor(var, repr(name))))
        program.inputs = {name: var for _, name, var in sorted(inputs, key=lambda x: x[0])}
        program.outputs = [(name, var) for _, name, var in sorted(outputs, key=lambda x: x[0])]
        return program

    def tensor(self, var: Var | None, what: str) -> Var:
        if var is None or var.kind != "tensor":
            raise Malformed(f"{what} is not a dense tensor of a supported dtype")
        return var

    def define(self, number: Any, described: Any) -> Var:
        var = _decoded_type(described)
        if number != 0:  # An optional result that is left out.
            if number in self.vars:
                raise ValueError(f"value {number} is defined twice")
            self.vars[number] = var
        return var

    def operations(self, block: Any) -> list[Operation]:
        return [decoded for op in block["ops"] if (decoded := self.operation(op)) is not None]

    def weight(self, encoded: Any) -> Operation | None:
        name = _checked(encoded["A"][3], str)
        name.encode()  # JSON can hold half of a surrogate pair, and a tensor's name cannot.
        var = self.tensor(self.define(encoded["O"]["%"], encoded["O"]["TT"]), f"weight {name!r}")
        is_stored, var.stop_gradient = map(bool, encoded.get("OA", [1, 1])[:2])
        if not is_stored:  # Scratch memory, such as the state of an RNN's dropout.
            return Operation("builtin.scratch", [], [var])
        self.vars[encoded["O"]["%"]] = self.decoded.weights.setdefault(name, var)
        return None

    def operation(self, encoded: Any) -> Operation | None:
        if encoded["#"] == "p":
            return self.weight(encoded)
        dialect, _, name = encoded["#"].partition(".")
        name = _DIALECTS.get(dialect, f"{dialect}.") + name
        inputs = [self.vars[x["%"]] if x["%"] != 0 else None for x in encoded["I"]]
        regions = [self.region(region) for region in encoded.get("regions", ())]
        outputs = [self.define(x["%"], x["TT"]) for x in encoded["O"]]
        stops = _decoded_attributes(encoded.get("OA", ())).get("stop_gradient", ())
        for var, stop in zip(outputs, [*stops, *[False] * len(outputs)], strict=False):
            var.stop_gradient = bool(stop)
        return Operation(name, inputs, outputs, _decoded_attributes(encoded["A"]), {}, regions)

    def region(self, encoded: Any) -> Region:
        if not encoded["blocks"]:
            return Region()
        (block,) = encoded["blocks"]
        self.vars = self.vars.new_child()
        params = [self.define(arg["#"], arg["TT"]) for arg in block["args"]]
        region = Region(params, self.operations(block))
        for var in params:
            var.stop_gradient = False
        if region.operations and region.operations[-1].name == "cf.yield":
            results = region.operations.pop().inputs
            region.results = [var or Var(kind="other") for var in results]
        self.vars = self.vars.parents
        return region
