"""Reads a saved model: all of its files, checked against each other."""

import json
import tempfile
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock.formats.atomic import committed_files
from oarlock.formats.errors import Malformed, MissingFileError, ModelFileError
from oarlock.formats.files import pdmodel, pir_json, properties
from oarlock.formats.files.foreign import refuse_other_formats
from oarlock.formats.files.locating import (
    KEPT_SUFFIX,
    SEPARATE,
    WEIGHTS_SUFFIX,
    ModelPaths,
    as_path,
    locate,
    without_suffix,
)
from oarlock.formats.files.program import PaddleProgram, Var, declared_weights
from oarlock.formats.files.reader_process import run_in_subprocess
from oarlock.formats.files.record import Layout, Record, record_of
from oarlock.formats.files.replacing import is_taken_from_pdmodel, writer_of
from oarlock.formats.files.weights import WeightsFile
from oarlock.host import files as host

_LONGEST_PROBLEM = 400
_MOST_READS = 1000


@dataclass(frozen=True, eq=False)
class Method:
    path: Path
    program: PaddleProgram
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
    """The text, shortened. It may quote the file, whose names and values have any length."""
    half = _LONGEST_PROBLEM // 2
    return text if len(text) <= _LONGEST_PROBLEM else f"{text[:half]} ... {text[-half:]}"


def read_model(path: Any, model_filename: Any = None, params_filename: Any = None) -> Model:
    """Reads a model without a lock, and again if a save has moved the files meanwhile."""
    given = as_path(path)
    if model_filename is not None and given.is_dir():
        given /= as_path(model_filename, "model_filename")
    for _ in range(_MOST_READS):
        before = _identities(given)
        try:
            where = locate(path, model_filename, params_filename)
            model = _read(where)
        except (ModelFileError, FileNotFoundError):
            if _identities(given) == before:
                raise
            continue
        if all(method.record for method in model.methods.values()):
            return model  # Its checksums show that it is of one save.
        changed = {name for name, _ in before ^ _identities(given)}
        if not any(name.startswith(where.prefix) or name in model.weights for name in changed):
            return model
    raise ModelFileError(f"cannot load {given}: its files keep changing")


def _identities(path: Path) -> set[tuple[str, Any]]:
    """The names of the files that may be a model's, each with what a rename changes."""
    starts = {path.parent: "" if SEPARATE in path.name else without_suffix(path.name), path: ""}
    identities = set()
    for folder, start in starts.items():
        with suppress(OSError):
            for name, source in committed_files(folder).items():
                if name.startswith(start):
                    status = source.stat()
                    # The number of a deleted file is used again. Logs are written all the time.
                    changed = status.st_ctime_ns if name.endswith(".json") else 0
                    identities.add((name, (source, status.st_ino, changed)))
    return identities


def _read(where: ModelPaths) -> Model:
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


def _method(where: ModelPaths, path: Path) -> Method:
    with blaming(path):
        refuse_other_formats(source := where.source(path))
        if path.suffix != ".json":
            program, document, stored = pdmodel.decode(source.read_bytes())
            return Method(path, program, json.dumps(document), stored, None)
        document = pir_json.parse(source.read_bytes())
        record = record_of(document)
        program = pir_json.decode(document)
        return Method(path, program, json.dumps(document), sorted(program.weights), record)


def _methods(where: ModelPaths) -> dict[str, Method]:
    others = where.methods() if where.suffix else {}
    if where.main is None:
        methods = _without_forward(where, others)
    else:
        methods = {"forward": _method(where, where.main)}
    first = next(iter(methods.values()))
    if first.record is None:
        for name, path in others.items():
            if _is_foreign_method(path, where):
                methods[name] = _method(where, path)
        return methods
    if where.main and "forward" not in first.record.methods[:1]:
        # The file of one method, given by its own name.
        return methods
    for name in first.record.methods:
        if name not in methods:
            suffix = where.suffix if name == "forward" else f".{name}{where.suffix}"
            methods[name] = _method(where, where.named(where.prefix + suffix))
        record = methods[name].record
        if record is None or record.model != first.record.model:
            raise ModelFileError(f"{methods[name].path} was not saved together with {first.path}")
    return methods


def _without_forward(where: ModelPaths, others: dict[str, Path]) -> dict[str, Method]:
    """What `skip_forward` saved. Only a record can tell that from a model that lost a file."""
    for name, path in others.items():
        method = _method(where, path) if writer_of(where, path.name) == "oarlock" else None
        if method and method.record and name in method.record.methods:
            return {name: method}
    raise MissingFileError(f"{where.prefix}.json is missing from {where.folder}")


def _is_foreign_method(path: Path, where: ModelPaths) -> bool:
    """Whether Paddle saved this as a method. Only its name marks it, which other JSON may have."""
    writer = writer_of(where, path.name) if path.suffix == ".json" else "paddle"
    return writer == "paddle" if writer else path.stem + WEIGHTS_SUFFIX in where.files


def _read_weights(
    where: ModelPaths, name: str, method: Method, declared: dict[str, Var], weights: dict[str, Any]
) -> None:
    """Adds the method's tensors to `weights`."""
    record, files = method.record, _weights_files(where, name, method, weights.keys())
    if files and record is not None and len(record.weights) != len(files):
        raise ModelFileError(f"{method.path} does not list its weights files properly")
    for position, (path, held) in enumerate(files):
        with blaming(path), where.source(path).open("rb") as file:
            refuse_other_formats(where.source(path))
            saved = WeightsFile(file)
            if record is None and len(saved.entries) == len(declared) > len(held):
                held = sorted(declared)  # Paddle's `combine_params`.
            _check_types(saved, held, declared, method.path)
            tensors, digest = saved.read()
            if record and record.weights[position] != {"bytes": saved.length, "sha256": digest}:
                raise Malformed(f"it is damaged, or was not saved together with {method.path.name}")
        for each, tensor in zip(held, tensors, strict=True):
            weights.setdefault(each, tensor)


def _weights_files(
    where: ModelPaths, name: str, method: Method, known: Set[str]
) -> list[tuple[Path, list[str]]]:
    """The files still to be read for a method, each with the names of its tensors."""
    record, names = method.record, method.stored
    filename = method.path.stem + WEIGHTS_SUFFIX
    named = where.weights if name == "forward" else None
    if record is not None:
        layout = record.layout
    elif where.prefix == SEPARATE and named is None and filename not in where.files:
        layout = Layout.SEPARATE
    else:
        layout = Layout.PER_METHOD
    if not names or (layout is Layout.COMBINED and known):
        return []
    if layout is Layout.SEPARATE:
        return [(where.named(each), [each]) for each in names]
    if layout is Layout.COMBINED:
        return [(where.weights or where.named(where.prefix + WEIGHTS_SUFFIX), names)]
    if record is None and filename not in where.files and known >= set(names):
        return []
    is_old = method.path.suffix == ".pdmodel"
    if named is None and is_old and is_taken_from_pdmodel(where, method.path.stem):
        if (kept := method.path.stem + KEPT_SUFFIX) not in where.files:
            raise ModelFileError(
                f"cannot load {method.path}: {filename} was saved with {where.prefix}.json, and not"
                " with it. Name its weights file with `params_filename`"
            )
        filename = kept
    return [(named or where.named(filename), names)]


def _check_types(
    saved: WeightsFile, names: Sequence[str], declared: dict[str, Var], program: Path
) -> None:
    if len(saved.entries) != len(names):
        raise Malformed(f"it has {len(saved.entries)} tensors, and {program.name} {len(names)}")
    for name, entry in zip(names, saved.entries, strict=True):
        var = declared.get(name)
        if var is not None and _type(var) != (entry.dtype, entry.shape):
            raise Malformed(
                f"it has {name!r} as {entry.dtype}{list(entry.shape)},"
                f" and {program.name} as {var.dtype}{list(var.shape)}"
            )


def _properties(where: ModelPaths) -> dict[str, Any]:
    path = where.folder / (where.prefix + ".meta")
    if path.name not in where.files:
        return {}
    with blaming(path):
        return properties.decode(where.source(path).read_bytes())


def static_program(method: Method) -> Any:
    """A `paddle.static.Program`. Without a checksum, another process tries the file first."""
    with tempfile.TemporaryDirectory() as folder, blaming(method.path):
        path = Path(folder, "program.json")
        path.write_text(method.text, "ascii")
        if method.record is None:
            run_in_subprocess(host.try_paddle_program, path, failure="Paddle cannot read it")
        return host.paddle_program(str(path))
