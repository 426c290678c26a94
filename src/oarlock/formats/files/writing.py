"""Writes a model's files, all or none."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from oarlock.formats.atomic import Replacement
from oarlock.formats.errors import Malformed
from oarlock.formats.files import pir_json, weights
from oarlock.formats.files.locating import SEPARATE, WEIGHTS_SUFFIX, Location, listing
from oarlock.formats.files.program import Program, declared_weights
from oarlock.formats.files.record import Layout, Record, digest_of, record_of, sealed
from oarlock.host.programs import serialized_properties


def write_model(
    prefix: Path,
    programs: dict[str, Program],
    tensors: dict[str, Any],
    properties: dict[str, Any],
    owner: str,
    layout: Layout,
) -> None:
    """`owner` is the name of the class that the properties belong to."""
    stem = SEPARATE if layout is Layout.SEPARATE else prefix.name
    stems = {name: stem if name == "forward" else f"{stem}.{name}" for name in programs}
    declared = declared_weights(programs.values())
    if layout is Layout.COMBINED:  # Paddle's readers take a file's names from the program.
        programs = {
            name: replace(own, weights=declared | own.weights) for name, own in programs.items()
        }
    documents = {name: pir_json.encode(program) for name, program in programs.items()}
    with Replacement(prefix.parent) as files:
        written: dict[str, dict[str, Any]] = {}

        def stored(file: str, names: list[str]) -> dict[str, Any]:
            if file not in written:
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
            files.write(stem + ".meta", [serialized_properties(qualified)])
        model = digest_of([documents, sums, properties])
        for method in reversed(programs):  # `forward` is the first, and must come last.
            record = Record(model, list(programs), layout, sums[method], properties)
            text = json.dumps(sealed(documents[method], record), separators=(",", ":"))
            files.write(stems[method] + ".json", [text.encode("ascii")])
        files.commit(list(_earlier_files(prefix.parent, stem)))


def _earlier_files(folder: Path, stem: str) -> Iterator[str]:
    """Those of the model that is replaced, which would make a mixture with the new."""
    yield from (stem + suffix for suffix in (".json", ".pdmodel"))
    where = Location(folder, stem, ".json", listing(folder), None)
    for method, path in where.methods().items():
        try:
            record = record_of(pir_json.parse(path.read_bytes()))
        except Malformed:
            continue
        # Another model may go by such a name. Its record then has no such method.
        if record is not None and method in record.methods:
            yield from (path.name, path.stem + WEIGHTS_SUFFIX)
    yield from (stem + suffix for suffix in (WEIGHTS_SUFFIX, WEIGHTS_SUFFIX + ".info", ".meta"))


def file_safe(name: str) -> str:
    """A weight's name may become that of a file."""
    return re.sub(r"[^\w.@-]|^\.|^(?=__model__)|^$", "_", name)
