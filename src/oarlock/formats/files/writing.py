"""Writes a model's files, all or none."""

import json
import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from oarlock.formats.atomic import Replacement, committed_files
from oarlock.formats.files import pir_json, weights
from oarlock.formats.files.locating import KEPT_SUFFIX, SEPARATE, WEIGHTS_SUFFIX, ModelPaths
from oarlock.formats.files.program import PaddleProgram, declared_weights
from oarlock.formats.files.record import Layout, Record, digest_of, sealed
from oarlock.formats.files.replacing import check_room, is_taken_from_pdmodel, retired_files
from oarlock.host.files import serialized_properties

_CHUNK = 2**22


def write_model(
    prefix: Path,
    programs: dict[str, PaddleProgram],
    tensors: dict[str, Any],
    properties: dict[str, Any],
    owner: str,
    layout: Layout,
) -> None:
    """Writes the files. `owner` is the name of the class that the properties belong to."""
    stem = SEPARATE if layout is Layout.SEPARATE else prefix.name
    stems = {name: stem if name == "forward" else f"{stem}.{name}" for name in programs}
    declared = declared_weights(programs.values())
    if layout is Layout.COMBINED:  # Paddle's readers take a file's names from the program.
        programs = {name: replace(p, weights=declared | p.weights) for name, p in programs.items()}
    documents = {name: pir_json.encode(program) for name, program in programs.items()}
    with Replacement(prefix.parent, stem + ".json") as files:
        where = ModelPaths(prefix.parent, stem, ".json", committed_files(prefix.parent), None)
        check_room(where, [name + ".json" for name in stems.values()])
        written: dict[str, dict[str, Any]] = {}

        def stored(file: str, names: list[str]) -> dict[str, Any]:
            if file not in written:
                _keep_pdmodel_weights(files, where, file)
                pairs = ((declared[name].dtype, tensors[name]) for name in names)
                written[file] = files.write(file, weights.encoded(pairs))
            return written[file]

        sums = {}
        for method, program in programs.items():
            names = sorted(program.weights)
            if layout is Layout.SEPARATE:
                sums[method] = [stored(name, [name]) for name in names]
            else:
                file = (stem if layout is Layout.COMBINED else stems[method]) + WEIGHTS_SUFFIX
                sums[method] = [stored(file, names)] if names else []
        if properties:
            qualified = {f"{owner}.{name}": value for name, value in properties.items()}
            written[stem + ".meta"] = files.write(
                stem + ".meta", [serialized_properties(qualified)]
            )
        model = digest_of([documents, sums, properties])
        for method in reversed(programs):  # `forward` is the first, and must come last.
            record = Record(model, list(programs), layout, sums[method], properties)
            text = json.dumps(sealed(documents[method], record), separators=(",", ":"))
            file = stems[method] + ".json"
            written[file] = files.write(file, [text.encode("ascii")])
        files.commit(retired_files(where, written))


def _keep_pdmodel_weights(files: Replacement, where: ModelPaths, name: str) -> None:
    """Copies a `.pdmodel`'s weights aside, since a `.json` of its prefix takes their file name."""
    stem = name.removesuffix(WEIGHTS_SUFFIX)
    if {name, stem + ".pdmodel"} <= where.files.keys() and not is_taken_from_pdmodel(where, stem):
        with where.files[name].open("rb") as old:
            files.write(stem + KEPT_SUFFIX, iter(lambda: old.read(_CHUNK), b""), where.files[name])
        warnings.warn(
            f"{where.folder / name} held the weights of {stem}.pdmodel. They are kept in"
            f" {stem}{KEPT_SUFFIX}, which `oarlock.load` finds and other readers must be given",
            stacklevel=5,
        )


def file_safe(name: str) -> str:
    """A weight's name, made safe as the name of a file."""
    return re.sub(r"[^\w.@-]|^\.|^(?=__model__)|^$", "_", name)
