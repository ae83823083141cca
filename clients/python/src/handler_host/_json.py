"""JSON that keeps long integers, without lifting the interpreter's limit on digits for the rest of the program."""

from __future__ import annotations

import decimal
import json
import os
import re
from typing import Any

# Python's limit cannot be set below this.
SAFE_DIGITS = 640
SAFE_BITS = 2000
# The time to parse grows faster than the length, and a handler chooses the length.
MAX_DIGITS = 1_000_000

_write = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def encode(value: Any) -> bytes:
    """Raises ValueError for whatever JSON cannot hold."""
    try:
        try:
            text = _write(value)
        except ValueError as why:
            if "integer string conversion" not in str(why):
                raise
            text = _write_with_long_integers(value)
        return text.encode()
    except UnicodeEncodeError:
        raise ValueError("a string holds half of a surrogate pair") from None
    except RecursionError:
        raise ValueError("a value is nested too deeply") from None
    except TypeError as why:
        raise ValueError(str(why)) from None


def _write_with_long_integers(value: Any) -> str:
    mark = os.urandom(16).hex()

    def marked(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: marked(member) for key, member in item.items()}
        if isinstance(item, (list, tuple)):
            return [marked(member) for member in item]
        if isinstance(item, int) and item.bit_length() > SAFE_BITS:
            return f"{mark}{decimal.Decimal(item)}"
        return item

    return re.sub(f'"{mark}(-?[0-9]+)"', r"\1", _write(marked(value)))


def _integer(text: str) -> int:
    if len(text) <= SAFE_DIGITS:
        return int(text)
    if text.startswith("-"):
        return -_integer(text[1:])
    if len(text) > MAX_DIGITS:
        raise ValueError(f"an integer has more than {MAX_DIGITS:,} digits")
    half = len(text) // 2
    scale: int = 10**half
    return _integer(text[:-half]) * scale + _integer(text[-half:])


_read = json.JSONDecoder().decode
_read_long_integers = json.JSONDecoder(parse_int=_integer).decode


def decode(payload: bytes | bytearray) -> Any:
    """Raises ValueError for whatever cannot be read."""
    text = payload.decode()
    try:
        try:
            return _read(text)
        except ValueError:
            return _read_long_integers(text)
    except RecursionError:
        raise ValueError("a value is nested too deeply") from None
