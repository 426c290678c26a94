"""Reads Paddle's `.meta` files, in Protocol Buffers' wire format. Its wheel lacks their schema."""

import struct
from collections import defaultdict
from typing import Any, TypeAlias

from oarlock.formats.errors import Malformed

Message: TypeAlias = defaultdict[int, list[Any]]
"""The values of a message by field number: signed integers, or else bytes."""

_FIXED_WIDTHS = {1: 8, 5: 4}


def decode(data: bytes) -> dict[str, Any]:
    """The properties by name. The numbers are those of the fields in Paddle's `property.proto`."""
    properties = {}
    for entry in map(_fields, _fields(data)[1]):
        try:
            floats = [x for (x,) in struct.iter_unpack("<f", b"".join(entry[3] + entry[7]))]
        except (TypeError, struct.error):
            raise Malformed("it is damaged: a float is cut short") from None
        texts = [_text([raw]) for raw in entry[5] + entry[9]]
        values = [*floats, *_integers(entry[4] + entry[8]), *texts]
        is_single = len(values) == 1 and (entry[3] or entry[4] or entry[5])
        properties[_text(entry[1]).rpartition(".")[2]] = values[0] if is_single else values
    return properties


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for count, byte in enumerate(data[at : at + 10]):
        number |= (byte & 127) << (7 * count)
        if byte < 128:
            return number - (number >> 63 << 64), at + count + 1
    raise Malformed("it is cut short or damaged: a number does not end")


def _fields(data: Any) -> Message:
    if not isinstance(data, bytes):
        raise Malformed("it is damaged: a number stands in the place of a message")
    message: Message = defaultdict(list)
    at = 0
    while at < len(data):
        key, at = _read_varint(data, at)
        value: Any
        if key & 7 == 0:
            value, at = _read_varint(data, at)
        else:
            width = _FIXED_WIDTHS.get(key & 7, -1)
            if key & 7 == 2:
                width, at = _read_varint(data, at)
            if not 0 <= width <= len(data) - at:
                raise Malformed("it is cut short or damaged: a field does not end")
            value, at = data[at : at + width], at + width
        message[key >> 3].append(value)
    return message


def _integers(values: list[Any]) -> list[int]:
    """The items of a repeated field, whether or not it is packed."""
    numbers = []
    for value in values:
        at = 0
        if isinstance(value, int):
            numbers.append(value)
        while isinstance(value, bytes) and at < len(value):
            number, at = _read_varint(value, at)
            numbers.append(number)
    return numbers


def _text(values: list[Any]) -> str:
    """A string field that must be there."""
    if not values or not isinstance(values[-1], bytes):
        raise Malformed("it is damaged: a name is missing")
    return values[-1].decode("utf-8", "replace")
