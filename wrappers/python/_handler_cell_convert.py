"""A handler's conversion to JSON, made safe for a value that lives on: it is bounded, and consumes nothing."""

from __future__ import annotations

from _handler_cell_values import MAX_INTEGER_BITS, MAX_ITEMS, TooLarge
from _handler_convert import Converter, _is
from _handler_values import InvalidOutput

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def count_items(value: Any) -> int:
    """How many items one step of the conversion would make."""
    if _is(value, "pandas", "DataFrame") or _is(value, "polars", "DataFrame") or _is(value, "numpy", "ndarray"):
        count = 1
        for length in value.shape:
            count *= max(length, 1)
        return count
    if _is(value, "pyarrow", "Table", "RecordBatch"):
        return int(value.num_rows * max(value.num_columns, 1))
    is_column = (
        _is(value, "pandas", "Series", "Index")
        or _is(value, "pandas.api.extensions", "ExtensionArray")
        or _is(value, "polars", "Series")
        or _is(value, "pyarrow", "Array", "ChunkedArray")
    )
    return len(value) if is_column or isinstance(value, (list, tuple, dict, set, frozenset)) else 0


class _BoundedConverter(Converter):
    def __init__(self, room: int, nan_null: bool, warnings: list[str]) -> None:
        super().__init__(nan_null, "handler", warnings)
        self._room = room
        # Rows count as well as the items in them.
        self._items = MAX_ITEMS * 2

    def convert(self, original: Any) -> Any:
        self._items -= 1
        if isinstance(original, (str, bytes, bytearray, memoryview)):
            self._room -= len(original)
        if self._items < 0 or self._room < 0 or (type(original) is int and original.bit_length() > MAX_INTEGER_BITS):
            raise TooLarge
        return super().convert(original)

    def _step(self, value: Any) -> Any:
        if hasattr(type(value), "__next__"):
            raise InvalidOutput("is an iterator")
        if count_items(value) > MAX_ITEMS:
            raise TooLarge
        return super()._step(value)


def convert(value: object, room: int, nan_null: bool, warnings: list[str]) -> object:
    return _BoundedConverter(room, nan_null, warnings).convert(value)
