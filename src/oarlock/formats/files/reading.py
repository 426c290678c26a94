"""Reads a saved model: all of its files, checked against each other."""

import json
import struct
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock.formats.errors import Malformed, MissingFileError, ModelFileError
from oarlock.formats.files import pdmodel, pir_json, protobuf
from oarlock.formats.files.locating import SEPARATE, WEIGHTS_SUFFIX, Location, locate
from oarlock.formats.files.program import Program, Var, declared_weights
from oarlock.formats.files.record import KEY, Layout, Record, record_of
from oarlock.formats.files.weights import WeightsFile

_LONGEST_PROBLEM = 400


@dataclass(frozen=True, eq=False)
class Method:
    path: Path
    program: Program
    text: str  # Paddle's JSON.
    stored: list[str]  # The names of the tensors in its weights file, in order.
    record: Record | None


@dataclass(frozen=True)
class Model:
    methods: dict[str, Method]
    weights: dict[str, Any]
    properties: dict[str, Any]

    @property
    def declared(self) -> dict[str, Var]:
        return declared_weights(method.program for method in self.methods.values())


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except Malformed as problem:
        raise ModelFileError(f"cannot load {path}: {_brief(str(problem))}") from None
    except RecursionError:
        raise ModelFileError(f"cannot load {path}: it is nested too deeply") from None


def _brief(text: str) -> str:
    """It may quote the file, whose names and values have any length."""
    half = _LONGEST_PROBLEM // 2
    return text if len(text) <= _LONGEST_PROBLEM else f"{text[:half]} ... {text[-half:]}"


def read_model(path: Any, model_filename: Any = None, params_filename: Any = None) -> Model:
    where = locate(path, model_filename, params_filename)
    methods = _methods(where)
    weights: dict[str, Any] = {}
    declared = declared_weights(method.program for method in methods.values())
    for name, method in methods.items():
        _read_weights(where, name, method, declared, weights)
    for method in methods.values():
        with blaming(method.path):
            for name, var in method.program.weights.items():
                if name not in weights or _type(var) != _type(declared[name]):
                    raise Malformed(f"its weight {name!r} is not among those saved with it")
    record = next(iter(methods.values())).record
    return Model(methods, weights, record.properties if record else _properties(where))


def _type(var: Var) -> tuple[Any, ...]:
    return var.dtype, var.shape


def _method(path: Path) -> Method:
    with blaming(path):
        if path.suffix != ".json":
            program, document, stored = pdmodel.decode(path.read_bytes())
            return Method(path, program, json.dumps(document), stored, None)
        document = pir_json.parse(path.read_bytes())
        record = record_of(document)
        program = pir_json.decode(document)
        return Method(path, program, json.dumps(document), sorted(program.weights), record)


def _methods(where: Location) -> dict[str, Method]:
    others = where.methods() if where.suffix else {}
    if where.main is None:
        found = _without_forward(where, others)
    else:
        found = {"forward": _method(where.main)}
    first = next(iter(found.values()))
    if first.record is None:
        for name, path in others.items():
            if _is_foreign_method(path, where):
                found[name] = _method(path)
        return found
    if where.main and "forward" not in first.record.methods[:1]:
        # The file of one method, given by its own name.
        return found
    for name in first.record.methods:
        if name not in found:
            suffix = where.suffix if name == "forward" else f".{name}{where.suffix}"
            found[name] = _method(where.named(where.prefix + suffix))
        record = found[name].record
        if record is None or record.model != first.record.model:
            raise ModelFileError(f"{found[name].path} was not saved together with {first.path}")
    return found


def _without_forward(where: Location, others: dict[str, Path]) -> dict[str, Method]:
    """What `skip_forward` saved. Only a record can tell that from a model that lost a file."""
    for name, path in others.items():
        if _has_record(path) and (method := _method(path)).record and name in method.record.methods:
            return {name: method}
    raise MissingFileError(f"{where.prefix}.json is missing from {where.folder}")


def _has_record(path: Path) -> bool:
    try:
        return KEY in pir_json.parse(path.read_bytes())
    except Malformed:
        return False


def _is_foreign_method(path: Path, where: Location) -> bool:
    """Paddle marks a method by its file's name alone, which other JSON may have too."""
    if path.suffix != ".json":
        return True
    try:
        return KEY not in pir_json.parse(path.read_bytes())
    except Malformed:
        return path.stem + WEIGHTS_SUFFIX in where.files


def _read_weights(
    where: Location, name: str, method: Method, declared: dict[str, Var], weights: dict[str, Any]
) -> None:
    """Adds the method's tensors to `weights`."""
    record, files = method.record, _weights_files(where, name, method, weights.keys())
    if files and record is not None and len(record.weights) != len(files):
        raise ModelFileError(f"{method.path} does not list its weights files properly")
    for position, (path, held) in enumerate(files):
        with blaming(path), path.open("rb") as file:
            found = WeightsFile(file)
            if record is None and len(found.entries) == len(declared) > len(held):
                held = sorted(declared)  # Paddle's `combine_params`.
            _check_types(found, held, declared, method.path)
            tensors, digest = found.read()
            if record and record.weights[position] != {"bytes": found.length, "sha256": digest}:
                raise Malformed(f"it is damaged, or was not saved together with {method.path.name}")
        for each, tensor in zip(held, tensors, strict=True):
            weights.setdefault(each, tensor)


def _weights_files(
    where: Location, name: str, method: Method, known: Set[str]
) -> list[tuple[Path, list[str]]]:
    """The files still to be read for a method, each with the names of its tensors."""
    record, names = method.record, method.stored
    own = method.path.stem + WEIGHTS_SUFFIX
    named = where.weights if name == "forward" else None
    if record is not None:
        layout = record.layout
    elif where.prefix == SEPARATE and named is None and own not in where.files:
        layout = Layout.SEPARATE
    else:
        layout = Layout.PER_METHOD
    if not names or (layout is Layout.COMBINED and known):
        return []
    if layout is Layout.SEPARATE:
        return [(where.named(each), [each]) for each in names]
    if layout is Layout.COMBINED:
        return [(where.weights or where.named(where.prefix + WEIGHTS_SUFFIX), names)]
    if record is None and own not in where.files and known >= set(names):
        return []
    return [(named or where.named(own), names)]


def _check_types(
    found: WeightsFile, names: Sequence[str], declared: dict[str, Var], program: Path
) -> None:
    if len(found.entries) != len(names):
        raise Malformed(f"it has {len(found.entries)} tensors, and {program.name} {len(names)}")
    for name, entry in zip(names, found.entries, strict=True):
        var = declared.get(name)
        if var is not None and _type(var) != (entry.dtype, entry.shape):
            raise Malformed(
                f"it has {name!r} as {entry.dtype}{list(entry.shape)},"
                f" and {program.name} as {var.dtype}{list(var.shape)}"
            )


def _properties(where: Location) -> dict[str, Any]:
    """From Paddle's `.meta` file. The numbers are those of its `property.proto`."""
    if (path := where.files.get(where.prefix + ".meta")) is None:
        return {}
    found = {}
    with blaming(path):
        for entry in map(protobuf.fields, protobuf.fields(path.read_bytes())[1]):
            try:
                floats = [x for (x,) in struct.iter_unpack("<f", b"".join(entry[3] + entry[7]))]
            except (TypeError, struct.error):
                raise Malformed("it is damaged: a float is cut short") from None
            texts = [protobuf.text([own]) for own in entry[5] + entry[9]]
            values = [*floats, *protobuf.integers(entry[4] + entry[8]), *texts]
            is_single = len(values) == 1 and (entry[3] or entry[4] or entry[5])
            found[protobuf.text(entry[1]).rpartition(".")[2]] = values[0] if is_single else values
    return found
