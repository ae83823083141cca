"""The caller's functions, as a cell sees them."""

from __future__ import annotations

from _handler_cell_channel import channel, encode
from _handler_cell_process import flush_streams
from _handler_context import HostFunctionError
from _handler_load import ORIGINAL_BUILTINS
from _handler_values import InvalidOutput

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

__builtins__ = ORIGINAL_BUILTINS


class Context:
    HostFunctionError = HostFunctionError

    def __repr__(self) -> str:
        return "Context()"

    def call(self, name: str, value: object = None) -> Any:
        """Call one of the caller's functions and wait for its answer."""
        if not isinstance(name, str):
            raise TypeError(f"a host function's name is a str, not {type(name).__name__}")
        try:
            data = encode(value)
        except InvalidOutput as error:
            raise TypeError(error.explain(f"the value for {name!r}")) from None
        flush_streams()
        reply = channel.call(encode(name), data)
        if reply.get("error") is not None:
            raise HostFunctionError(reply["error"])
        return reply.get("output")


_context = Context()
_offered: dict[str, object] = {}


def _function(name: str) -> Callable[..., Any]:
    def function(*positional: object, **named: object) -> Any:
        if positional and named:
            raise TypeError(f"{name}() takes positional arguments or keyword arguments, but not both")
        return _context.call(name, positional[0] if len(positional) == 1 else list(positional) or named or None)

    function.__name__ = function.__qualname__ = name
    return function


def offer_functions(names: list[str], namespace: dict[str, Any]) -> None:
    namespace.setdefault("context", _context)
    for name in names:
        if name.isidentifier() and name not in namespace:
            _offered[name] = namespace[name] = _function(name)


def withdraw_functions(namespace: dict[str, Any]) -> None:
    while _offered:
        name, function = _offered.popitem()
        if namespace.get(name) is function:
            del namespace[name]


def keep_offer(namespace: dict[str, Any]) -> None:
    """After the namespace has been cleared."""
    namespace.update(_offered, context=_context)
