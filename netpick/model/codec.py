"""Encodes records as JSON and decodes them. Decoding validates every type, since peers and files are untrusted.

The `json` module handles the text, because msgspec rejects the surrogate escapes that names and variables may hold.
"""

import json

import msgspec

# No count, throughput or duration comes near this, and sums and products of smaller numbers stay finite.
_MAX_MAGNITUDE = 2**53


class DecodeError(ValueError):
    """The data is not the JSON form of the expected type."""


def encode(value: object, indent: int | None = None) -> bytes:
    """Return `value` as JSON, on one line unless `indent` is given."""
    separators = (",", ": " if indent else ":")
    return json.dumps(msgspec.to_builtins(value), indent=indent, separators=separators).encode()


def decode[T](expected_type: type[T], data: bytes | str) -> T:
    """Parse the JSON in `data` as `expected_type`, or raise DecodeError."""
    return convert_document(expected_type, parse_json(data))


def parse_json(data: bytes | str) -> object:
    """Parse `data` into dicts, lists and scalars, or raise DecodeError."""
    try:
        return json.loads(data, parse_int=_parse_number, parse_float=_parse_number, parse_constant=_parse_number)
    except (ValueError, RecursionError) as error:
        raise DecodeError(str(error)) from None


def convert_document[T](expected_type: type[T], document: object) -> T:
    """Convert a result of `parse_json` to `expected_type`, or raise DecodeError."""
    try:
        return msgspec.convert(document, expected_type)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise DecodeError(str(error)) from None


def _parse_number(text: str) -> int | float:
    number = int(text) if text.removeprefix("-").isdecimal() else float(text)
    if not -_MAX_MAGNITUDE < number < _MAX_MAGNITUDE:
        raise ValueError(f"the number {text:.40} is out of range")
    return number
