"""Changes to bytes, to messages of Protocol Buffers, and to the headers of weights."""

import math
import struct

from fuzz.readers.documents import SIZES
from oarlock.formats.files.weights import DTYPE_CODES

_NUMBER, _BYTES = 0, 2  # Wire types.
_FIXED_WIDTHS = {1: 8, 5: 4}
_HEADER = struct.Struct("<IQIi")  # A version, levels of LoD, a version, the description's length.
_ITEM_SIZES = {code: dtype.itemsize for dtype, code in DTYPE_CODES.items()}


def any_bytes(data, random):
    at, count = random.randrange(len(data)), random.choice([1, 1, 2, 4, 8, 64])
    head, tail, source = data[:at], data[at + count :], random.randrange(len(data))
    changes = {
        "cut": head,
        "a bit flipped": head + bytes([data[at] ^ 1 << random.randrange(8)]) + data[at + 1 :],
        "bytes lost": head + tail,
        "bytes added": head + random.randbytes(count) + data[at:],
        "noise": head + random.randbytes(count) + tail,
        "bytes filled": head + random.choice([b"\0", b"\xff", b"9"]) * count + tail,
        "bytes copied": head + data[source : source + count] + tail,
        "brackets": head + b"[" * 10_000 + tail,
    }
    name = random.choice(list(changes))
    return changes[name], f"{name} at {at}"


def _varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _number_at(data, at):
    end = next(i for i in range(at, at + 10) if data[i] < 128) + 1
    return sum((byte & 127) << 7 * i for i, byte in enumerate(data[at:end])), end


def _fields(data):
    """Each as its number, its wire type and its value. Raises for what is no message."""
    fields, at = [], 0
    while at < len(data):
        key, at = _number_at(data, at)
        if key & 7 == _NUMBER:
            value, at = _number_at(data, at)
        else:
            width, at = _number_at(data, at) if key & 7 == _BYTES else (_FIXED_WIDTHS[key & 7], at)
            value, at = data[at : at + width], at + width
        fields.append((key >> 3, key & 7, value))
    if at > len(data):
        raise ValueError("the last field does not end")
    return fields


def _encoded(number, wire, value):
    length = _varint(len(value)) if wire == _BYTES else b""
    return _varint(number << 3 | wire) + (_varint(value) if wire == _NUMBER else length + value)


def message(data, random):
    """Changes one field, at any depth. Larger fields are likelier, since they hold more."""
    fields = _fields(data)
    sizes = [len(_encoded(*field)) for field in fields]
    (at,) = random.choices(range(len(fields)), sizes)
    number, wire, value = fields[at]
    if wire == _BYTES and random.random() < 0.9:
        try:
            inner, note = message(value, random)
        except (LookupError, ValueError, StopIteration):
            inner, note = any_bytes(value, random)
        changed = [(number, wire, inner)]
    elif wire == _NUMBER and random.random() < 0.7:
        changed, note = [(number, wire, random.choice([value + 1, *SIZES]))], "another number"
    else:
        note, changed = random.choice(
            [
                ("lost", []),
                ("repeated", [fields[at]] * random.choice([2, 50])),
                ("a number", [(number, _NUMBER, random.choice(SIZES))]),
                ("bytes", [(number, _BYTES, random.choice([b"", b"\x05", b"__class__", data]))]),
                ("a float", [(number, 5, struct.pack("<f", random.choice([math.nan, 0, -1e30])))]),
                ("another field", [(random.randrange(12), wire, value)]),
                ("another's value", [(number, *random.choice(fields)[1:])]),
            ]
        )
    fields[at : at + 1] = changed
    return b"".join(_encoded(*field) for field in fields), f"field {number}[{at}] {note}"


def _tensors(data):
    """Each as its header's numbers, its description and its elements."""
    tensors, at = [], 0
    while at < len(data):
        *numbers, length = _HEADER.unpack_from(data, at)
        description = data[at + _HEADER.size : at + _HEADER.size + length]
        code, *shape = (value for _, _, value in _fields(description))
        start = at + _HEADER.size + length
        at = start + math.prod(shape) * _ITEM_SIZES[code]
        tensors.append((numbers, description, data[start:at]))
    return tensors


def weights(data, random):
    tensors = _tensors(data)
    at = random.randrange(len(tensors))
    numbers, description, elements = tensors[at]
    match kind := random.choice(["described", "described", "numbered", "moved", "emptied"]):
        case "described":
            tensors[at] = numbers, message(description, random)[0], elements
        case "numbered":
            numbers[random.randrange(3)] = random.choice(SIZES) % 2**32
        case "moved":
            moved = [tensors.pop(at)] * random.randrange(3)
            tensors[:0] = moved
        case "emptied":  # No elements, so that any other size fits the file.
            sizes = [0, *random.choices(SIZES, k=random.randrange(10))]
            shape = b"".join(_encoded(2, _NUMBER, size) for size in sizes)
            tensors[at] = numbers, description[:2] + shape, b""
    pieces = (
        _HEADER.pack(*head, len(description)) + description + rest
        for head, description, rest in tensors
    )
    return b"".join(pieces), f"tensor {at} {kind}"
