"""The little of Protocol Buffers' wire format that Paddle's files need."""

from collections import defaultdict
from typing import Any, TypeAlias

from oarlock.formats.errors import Malformed

Message: TypeAlias = defaultdict[int, list[Any]]
"""The values of a message by field number: signed integers, or else bytes."""

_FIXED_WIDTHS = {1: 8, 5: 4}


def varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 128:
        encoded.append(number & 127 | 128)
        number >>= 7
    return bytes([*encoded, number])


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for count, byte in enumerate(data[at : at + 10]):
        number |= (byte & 127) << (7 * count)
        if byte < 128:
            return number - (number >> 63 << 64), at + count + 1
    raise Malformed("it is cut short or damaged: a number does not end")


def fields(data: Any) -> Message:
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


def integers(values: list[Any]) -> list[int]:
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


def text(values: list[Any]) -> str:
    """A string field that must be there."""
    if not values or not isinstance(values[-1], bytes):
        raise Malformed("it is damaged: a name is missing")
    return values[-1].decode("utf-8", "replace")
