"""What oarlock adds to a program file: the format's version, and checksums.

It stands under a key of its own at the top of the JSON, which Paddle's readers pass over.
docs/reference/format.md specifies it. Files of every earlier version must stay readable.
"""

import enum
import hashlib
import json
import math
from dataclasses import asdict, dataclass
from typing import Any

from oarlock.formats.errors import Malformed

FORMAT_VERSION = 1
KEY = "oarlock"


class Layout(enum.StrEnum):
    """How the weights are spread over files."""

    PER_METHOD = "per-method"
    COMBINED = "combined"
    SEPARATE = "separate"


@dataclass(frozen=True)
class Record:
    model: str  # The same in all the programs of one save, and in those of no other model.
    methods: list[str]
    layout: Layout
    weights: list[dict[str, Any]]  # `bytes` and `sha256` of each file that this program reads.
    properties: dict[str, Any]


def digest_of(document: Any) -> str:
    """A checksum of the meaning of JSON, so that it survives any editor's way of writing it."""

    def number(text: str) -> float:
        value = float(text)
        return int(value) if math.isfinite(value) and value.is_integer() else value

    plain = json.loads(json.dumps(document), parse_float=number, parse_int=number)
    text = json.dumps(plain, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode("ascii")).hexdigest()


def sealed(document: dict[str, Any], record: Record) -> dict[str, Any]:
    entry = {"format": FORMAT_VERSION, **asdict(record)}
    return {KEY: {**entry, "sha256": digest_of({KEY: entry, **document})}, **document}


def record_of(document: dict[str, Any]) -> Record | None:
    """A file's record, or None if another tool wrote it. Raises Malformed if it was changed."""
    if KEY not in document:
        return None
    entry = dict(document[KEY]) if isinstance(document[KEY], dict) else {}
    version, digest = entry.get("format"), entry.pop("sha256", None)
    if isinstance(version, int | float) and version > FORMAT_VERSION:
        raise Malformed(
            f"it has oarlock format {version}, and this release reads up to format"
            f" {FORMAT_VERSION}. Upgrade oarlock"
        )
    if digest != digest_of({**document, KEY: entry}):
        raise Malformed(
            f'it does not match its checksum. If it was edited on purpose, remove its "{KEY}" entry'
        )
    match entry:
        case {
            "model": str(model),
            "methods": list(methods),
            "layout": str(layout),
            "weights": list(weights),
            "properties": dict(properties),
        } if (
            layout in list(Layout)
            and all(isinstance(name, str) for name in methods)
            and all(isinstance(entry, dict) for entry in weights)
        ):
            return Record(model, methods, Layout(layout), weights, properties)
    raise Malformed(f'its "{KEY}" entry is not well-formed')
