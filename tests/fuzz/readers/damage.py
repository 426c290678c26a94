"""From a seed to a damaged copy of a model."""

import contextlib
import hashlib
import json
import struct
from random import Random
from typing import NamedTuple

from fuzz.readers import binaries, documents
from fuzz.readers.models import Model
from oarlock.formats.files.record import KEY, digest_of

# What a change raises if the file, perhaps damaged already, has nothing for it to work on.
_UNSUITED = (
    *(LookupError, TypeError, ValueError, AttributeError, StopIteration),
    *(RecursionError, OverflowError, struct.error),
)


class Case(NamedTuple):
    model: Model
    files: dict[str, bytes]
    notes: list[str]


def case_of(seed, models):
    random = Random(seed)
    model = random.choice(models)
    files, notes, count = dict(model.files), [], random.choice([1, 1, 1, 1, 2, 3])
    (checksums,) = random.choices(["removed", "renewed", "kept"], [12, 7, 1])
    if checksums == "removed":
        _edit_programs(files, lambda document: document.pop(KEY, None))
    for _ in range(20):
        if len(notes) < count:
            with contextlib.suppress(*_UNSUITED):
                notes.append(_damage(files, random))
    if checksums == "renewed":
        renewed = {_sum(old)["sha256"]: _sum(files.get(x, b"")) for x, old in model.files.items()}
        _edit_programs(files, lambda document: _reseal(document, renewed))
    return Case(model, files, [*notes, f"checksums {checksums}"])


def _damage(files, random):
    names = sorted(files)
    (name,) = random.choices(names, [6 if x.endswith((".json", ".pdmodel")) else 1 for x in names])
    chance = random.random()
    if chance < 0.02:
        return _among_files(files, name, random)
    if chance < 0.15:
        change = binaries.any_bytes
    elif name.endswith(".json"):
        change = _structure
    else:
        change = binaries.message if name.endswith((".pdmodel", ".meta")) else binaries.weights
    files[name], note = change(files[name], random)
    return f"{name}: {note}"


def _among_files(files, name, random):
    stem = name.partition(".")[0]
    endings = [".json", ".pdmodel", ".meta", ".eval.json", ".score.pdiparams", ""]
    other = random.choice([*sorted(files), *(stem + ending for ending in endings)])
    match kind := random.choice(["lost", "empty", "copied to", "swapped with"]):
        case "lost":
            del files[name]
        case "empty":
            files[name] = b""
        case "copied to":
            files[other] = files[name]
        case "swapped with":
            files[name], files[other] = files[other], files[name]
    return f"{name}: {kind} {other if ' ' in kind else ''}"


def _structure(data, random):
    document = json.loads(data)
    (change,) = random.choices(list(documents.CHANGES), list(documents.CHANGES.values()))
    note = change(document, random)
    return json.dumps(document).encode(), note


def _edit_programs(files, edit):
    for name in [name for name in files if name.endswith(".json")]:
        with contextlib.suppress(*_UNSUITED):
            document = json.loads(files[name])
            edit(document)
            files[name] = json.dumps(document).encode()


def _sum(data):
    return {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def _reseal(document, renewed):
    record = document[KEY]
    with contextlib.suppress(*_UNSUITED):
        record["weights"] = [renewed[entry["sha256"]] for entry in record["weights"]]
    record.pop("sha256", None)
    record["sha256"] = digest_of(document)
