"""What a save does about the files that are there already. It deletes only its own."""

import hashlib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Literal

from oarlock.formats.errors import Malformed
from oarlock.formats.files import pir_json
from oarlock.formats.files.locating import KEPT_SUFFIX, SEPARATE, WEIGHTS_SUFFIX, ModelPaths
from oarlock.formats.files.record import KEY, Layout, Record, record_of


def retired_files(where: ModelPaths, written: Collection[str]) -> list[str]:
    """The files of earlier saves under the prefix that are not written again, programs first.

    Weights that are no longer as they were saved are someone else's.
    """
    programs, others = _replaced_forward(where, written), set()
    for path in filter(None, (where.main, *where.methods().values())):
        record = _record(where, path.name)
        if record and _prefix_of(where, path.name, record) == where.prefix:
            programs.append(path.name)
            for name, sums in zip(
                _weights_files(where, path, record), record.weights, strict=False
            ):
                if name not in written and _digest(where, name) == sums.get("sha256"):
                    others.add(name)
            if record.properties:
                others.add(where.prefix + ".meta")
    return [name for name in (*programs, *sorted(others)) if name not in written]


def check_room(where: ModelPaths, programs: Iterable[str]) -> None:
    """Raises FileExistsError if programs of these names would ruin another model, or be hidden."""
    names = list(programs)
    for name in names:
        record = _record(where, name)
        if record and (prefix := _prefix_of(where, name, record)) != where.prefix:
            raise FileExistsError(
                f"cannot write {where.folder / name}: it is a file of the model {prefix!r}."
                " Choose another name, or delete that model"
            )
    if where.prefix == SEPARATE and {SEPARATE, SEPARATE + ".pdmodel"} & where.files.keys():
        raise FileExistsError(
            f"cannot save separate parameters in {where.folder}: they would replace those of the"
            " older model there. Choose another folder"
        )
    if where.prefix + ".json" not in names:
        replaced = _replaced_forward(where, names)
        for name in (where.prefix + ".json", where.prefix + ".pdmodel"):
            if name in where.files and name not in replaced and not _record(where, name):
                raise FileExistsError(
                    f"cannot save a model without `forward` beside {where.folder / name}, which"
                    " would be loaded in its place. Choose another name, or delete that file"
                )


def is_taken_from_pdmodel(where: ModelPaths, stem: str) -> bool:
    """Whether the weights file of this stem is a `.json`'s, and no longer its `.pdmodel`'s."""
    weights, names = stem + WEIGHTS_SUFFIX, (stem + ".json", where.prefix + ".json")
    records = [record for name in names if (record := _record(where, name))]
    if stem + KEPT_SUFFIX in where.files:
        is_foreign = not records and stem + ".json" in where.files
        if is_foreign or weights not in where.files:
            return True
    listed = [sums.get("sha256") for record in records for sums in record.weights]
    return bool(listed) and _digest(where, weights) in listed


def _replaced_forward(where: ModelPaths, written: Collection[str]) -> list[str]:
    """The main program that Paddle saved, if a save writes a method of that very model."""
    main = where.prefix + ".json"
    methods = (path.name for path in where.methods().values() if path.name in written)
    is_replaced = any(writer_of(where, name) == "paddle" for name in methods)
    return [main] if is_replaced and writer_of(where, main) == "paddle" else []


def writer_of(where: ModelPaths, name: str) -> Literal["oarlock", "paddle"] | None:
    """Who wrote a JSON program. None if the file is missing, or is no such program."""
    try:
        return "oarlock" if KEY in pir_json.parse(where.files[name].read_bytes()) else "paddle"
    except (KeyError, Malformed):
        return None


def _digest(where: ModelPaths, name: str) -> str:
    if name not in where.files:
        return ""
    with where.files[name].open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _record(where: ModelPaths, name: str) -> Record | None:
    try:
        return record_of(pir_json.parse(where.files[name].read_bytes()))
    except (KeyError, Malformed):
        return None


def _prefix_of(where: ModelPaths, name: str, record: Record) -> str:
    """`m.best.json` is the method `best` of the model `m`, or the `forward` of `m.best`."""
    stem = name.removesuffix(".json")
    prefix, _, method = stem.rpartition(".")
    if not prefix or method == "forward" or method not in record.methods:
        return stem
    other = _record(where, f"{stem}.{method}.json")
    return stem if other and other.model == record.model else prefix


def _weights_files(where: ModelPaths, path: Path, record: Record) -> list[str]:
    if record.layout is Layout.SEPARATE:
        return sorted(pir_json.decode(pir_json.parse(where.source(path).read_bytes())).weights)
    return [(where.prefix if record.layout is Layout.COMBINED else path.stem) + WEIGHTS_SUFFIX]
