"""A value as JSON and as text, at a cost that does not grow with the value."""

from __future__ import annotations

import gc

from _handler_cell_channel import cell, encode
from _handler_cell_imports import load
from _handler_load import ORIGINAL_BUILTINS
from _handler_values import MAX_DEPTH, with_long_integers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

__builtins__ = ORIGINAL_BUILTINS
MAX_ITEMS = 100_000
MAX_TEXT = 100_000
# Writing an integer in decimal takes quadratic time.
MAX_INTEGER_BITS = 200_000
_SHOWN_ITEMS = 1000
_BRACKETS: dict[type, Any] = {list: "[]", tuple: "()", dict: "{}", set: "{}", frozenset: ("frozenset({", "})")}
_PLAIN = frozenset((str, int, float, bool, type(None), list, tuple, dict))


class TooLarge(Exception):
    pass


def _check_size(value: object, room: int) -> bool:
    """Raise `TooLarge`, going by the built-in containers alone. Say whether the value has only JSON's own types."""
    level: list[Any] = [value]
    items, is_plain = 0, True
    for _ in range(MAX_DEPTH):
        kinds = set(map(type, level))
        is_plain = is_plain and kinds <= _PLAIN
        if str in kinds or bytes in kinds:
            room -= sum([len(item) for item in level if type(item) is str or type(item) is bytes])
        bits = max([item.bit_length() for item in level if type(item) is int]) if int in kinds else 0
        containers = [] if kinds.isdisjoint(_BRACKETS) else [item for item in level if type(item) in _BRACKETS]
        items += sum(map(len, containers))
        if items > MAX_ITEMS or room < 0 or bits > MAX_INTEGER_BITS:
            raise TooLarge
        if not containers:
            return is_plain
        level = gc.get_referents(*containers)
    return False


def json_of(value: object, what: str, nan_null: bool = False) -> bytes | None:
    """None if it has no JSON form, or, with a warning, if it is too large."""
    room = cell.limit // 4
    warnings: list[str] = []
    try:
        if not _check_size(value, room):
            value = load("_handler_cell_convert").convert(value, room, nan_null, warnings)
        data = encode(value, nan_null)
        if len(data) > room:
            raise TooLarge
    except TooLarge:
        cell.warn(f"{what} was left out, as it has more than {MAX_ITEMS:,} items or {room:,} bytes of JSON.")
        return None
    except Exception:
        return None
    for warning in warnings:
        cell.warn(warning)
    return data


def _pieces(value: Any, ancestors: tuple[int, ...]) -> Iterator[str]:
    """As `repr`, with only the start of whatever is long."""
    kind = type(value)
    if kind is int and value.bit_length() > MAX_INTEGER_BITS:
        yield f"<an int of {value.bit_length():,} bits>"
    elif kind in (str, bytes) and len(value) > MAX_TEXT // 2:
        yield f"{value[: MAX_TEXT // 2]!r}... ({len(value):,} in all)"
    elif kind not in _BRACKETS or not value:
        yield repr(value)
    elif id(value) in ancestors or len(ancestors) > 50:
        yield "...".join(_BRACKETS[kind])
    else:
        ancestors += (id(value),)
        yield _BRACKETS[kind][0]
        for place, item in zip(range(_SHOWN_ITEMS), value):
            yield ", " if place else ""
            yield from _pieces(item, ancestors)
            if kind is dict:
                yield ": "
                yield from _pieces(value[item], ancestors)
        if len(value) > _SHOWN_ITEMS:
            yield f", ... ({len(value):,} in all)"
        yield ",)" if kind is tuple and len(value) == 1 else _BRACKETS[kind][1]


def _text(value: object) -> str:
    try:
        _check_size(value, MAX_TEXT)
    except TooLarge:
        pass
    else:
        return repr(value)
    text = ""
    for piece in _pieces(value, ()):
        text += piece
        if len(text) > MAX_TEXT:
            return text[: MAX_TEXT - 3] + "..."
    return text


def text_of(value: object) -> str:
    try:
        try:
            return _text(value)
        except ValueError as error:
            if "integer string conversion" not in str(error):
                raise
            text: str = with_long_integers(lambda: _text(value))
            return text
    except Exception as error:
        warn_of_failure(value, "__repr__", error)
        return object.__repr__(value)


def warn_of_failure(value: object, method: str, error: Exception) -> None:
    try:
        reason = f"{type(error).__name__}: {error}"
    except Exception:
        reason = type(error).__name__
    cell.warn(f"{type(value).__name__}.{method} failed with {reason[:500]}")
