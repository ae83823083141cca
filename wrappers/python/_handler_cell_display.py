"""Turns objects into bundles, which map MIME types to data, by IPython's conventions."""

from __future__ import annotations

import os
import sys

from _handler_cell_channel import cell, channel, encode, fit_text
from _handler_cell_imports import load
from _handler_cell_process import flush_streams
from _handler_cell_values import MAX_TEXT, json_of, text_of, warn_of_failure
from _handler_load import ORIGINAL_BUILTINS
from _handler_values import InvalidOutput

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection
    from typing import Any

__builtins__ = ORIGINAL_BUILTINS
_METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "text/latex": "_repr_latex_",
    "application/json": "_repr_json_",
    "application/javascript": "_repr_javascript_",
    "application/pdf": "_repr_pdf_",
}
_BUILT_IN = frozenset((str, int, float, bool, bytes, list, tuple, dict, set, type(None)))


class Encoded(bytes):
    """Data that is JSON already."""


def is_instance(value: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and issubclass(type(value), kind)


def _has_own_methods(value: object) -> bool:
    """A class has only its instances' methods, and a mock or a proxy claims to have any."""
    if type(value) in _BUILT_IN or issubclass(type(value), type):
        return False
    try:
        return not hasattr(value, "_handler_no_such_method_")
    except Exception:
        return False


def _ask(value: object, name: str, **arguments: object) -> Any:
    """What a method gives, without any metadata. None if it is missing or fails."""
    try:
        method = getattr(value, name, None)
        data = method(**arguments) if callable(method) else None
    except NotImplementedError:
        return None
    except Exception as error:
        warn_of_failure(value, name, error)
        return None
    return data[0] if isinstance(data, tuple) and len(data) == 2 else data


def _rich_forms(value: Any) -> dict[str, Any] | None:
    if is_instance(value, "matplotlib.figure", "Figure"):
        return dict(load("_handler_cell_figures").forms_of(value))
    if "PIL.Image" in sys.modules or "plotly" in sys.modules:
        known: dict[str, Any] | None = load("_handler_cell_libraries").forms_of(value)
        if known is not None:
            return known
    if callable(getattr(value, "_ipython_display_", None)):
        value._ipython_display_()
        return None
    given = _ask(value, "_repr_mimebundle_", include=None, exclude=None)
    forms = dict(given) if isinstance(given, dict) else {}
    for kind, method in _METHODS.items():
        if kind not in forms:
            forms[kind] = _ask(value, method)
    return forms


def bundle_of(value: object) -> dict[str, Any] | None:
    """None if the object has displayed itself."""
    bundle = _rich_forms(value) if _has_own_methods(value) else {}
    if bundle is None:
        return None
    if not isinstance(bundle.get("text/plain"), str):
        bundle["text/plain"] = text_of(value)
    if cell.is_structured:
        if issubclass(type(value), (dict, list)) and bundle.get("application/json") is None:
            add_json(bundle, "application/json", value)
        elif is_instance(value, "pandas", "DataFrame") or is_instance(value, "polars", "DataFrame"):
            load("_handler_cell_libraries").add_columns(bundle, value)
    return bundle


def add_json(bundle: dict[str, Any], kind: str, value: object) -> None:
    if (data := json_of(value, f"the {kind} form", nan_null=True)) is not None:
        bundle[kind] = Encoded(data)


def _encode_form(kind: str, data: object) -> bytes:
    if isinstance(data, Encoded):
        return data
    if kind.endswith(("/json", "+json")):
        return encode(data, nan_null=True)
    is_text = kind.startswith("text/") or kind.endswith(("+xml", "/javascript"))
    if isinstance(data, (bytes, bytearray, memoryview)):
        return encode(bytes(data).decode(errors="replace") if is_text else data)  # bytes become base64
    if not isinstance(data, str):
        raise InvalidOutput(f"is of type {type(data).__name__}, not text or bytes")
    return encode(data if is_text else data.replace("\n", ""))


def encode_bundle(bundle: dict[str, Any], room: int) -> bytes:
    """Leave out the largest forms until the rest fit in `room` bytes."""
    members: dict[str, bytes] = {}
    for kind, data in bundle.items():
        if data is not None and isinstance(kind, str) and kind != "text/plain":
            try:
                members[kind] = b"%b:%b" % (encode(kind), _encode_form(kind, data))
            except InvalidOutput as error:
                cell.warn(error.explain(f"a display's {kind}") + ", so it was left out.")
    plain = b'"text/plain":' + fit_text(bundle["text/plain"], min(MAX_TEXT * 2, room // 4))
    while members and len(plain) + sum(len(member) + 1 for member in members.values()) + 2 > room:
        kind = max(members, key=lambda kind: len(members[kind]))
        cell.warn(f"a display's {kind} was left out, as its {len(members.pop(kind)):,} bytes pass the limit.")
    return b"{%b}" % b",".join([plain, *members.values()])


def publish(bundle: dict[str, Any]) -> None:
    if not isinstance(bundle.get("text/plain"), str):
        bundle = {**bundle, "text/plain": f"<{', '.join(map(str, bundle))}>"}
    if os.getpid() != channel.pid or not cell.is_running:
        print(bundle["text/plain"])
        return
    data = encode_bundle(bundle, cell.limit - 32)
    flush_streams()
    channel.send(b'{"display":%b}' % data)


class DisplayHandle:
    """What has been sent cannot change, so an update is one more display."""

    def __init__(self, display_id: object) -> None:
        self.display_id = display_id

    def display(self, value: object, **options: Any) -> None:
        display(value, **options)

    update = display


def display(
    *values: Any,
    raw: bool = False,
    include: Collection[str] | None = None,
    exclude: Collection[str] | None = None,
    display_id: object = None,
    **_: object,
) -> DisplayHandle | None:
    """Show each value in all the forms that it has. With `raw`, each is a bundle already."""
    for value in values:
        if raw and not isinstance(value, dict):
            raise TypeError(f"with raw=True, display() takes dicts of MIME types, not {type(value).__name__}")
        bundle = value if raw else bundle_of(value)
        if bundle is not None:
            wanted = [kind for kind in bundle if (not include or kind in include) and kind not in (exclude or ())]
            publish({kind: bundle[kind] for kind in bundle if kind in wanted or kind == "text/plain"})
    return DisplayHandle(display_id) if display_id else None
