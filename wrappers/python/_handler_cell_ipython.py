"""The common parts of `IPython.display`, for cells that import it where IPython is not installed."""

from __future__ import annotations

import os
import sys

from _handler_cell_display import display
from _handler_cell_libraries import clear_output
from _handler_values import parse

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

__all__ = ["HTML", "JSON", "SVG", "Image", "Javascript", "Latex", "Markdown", "Math", "clear_output", "display"]
_module = sys.modules[__name__]
_SIGNATURES = {b"\x89PNG": "image/png", b"\xff\xd8": "image/jpeg", b"GIF8": "image/gif", b"RIFF": "image/webp"}


class _Shown:
    """The data, or the name of a file that holds it."""

    _kind = ""

    def __init__(self, data: Any = None, url: str | None = None, filename: Any = None, **_: object) -> None:
        if url is not None or (isinstance(data, str) and self._kind == "" and "://" in data):
            raise ValueError(f"{type(self).__name__} needs the package ipython to show a URL")
        if isinstance(data, os.PathLike) or (isinstance(data, str) and (not self._kind or os.path.isfile(data))):
            filename = data
        if filename is not None:
            with open(filename, "rb") as file:
                data = file.read()
        self.data = data

    def __repr__(self) -> str:
        return f"<IPython.core.display.{type(self).__name__} object>"

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        return {self._kind: self.data}


class HTML(_Shown):
    _kind = "text/html"


class Markdown(_Shown):
    _kind = "text/markdown"


class Latex(_Shown):
    _kind = "text/latex"


class SVG(_Shown):
    _kind = "image/svg+xml"


class Javascript(_Shown):
    _kind = "application/javascript"


class Math(Latex):
    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        return {self._kind: f"$\\displaystyle {self.data.strip('$')}$"}


class JSON(_Shown):
    _kind = "application/json"

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        data = self.data.encode() if isinstance(self.data, str) else self.data
        return {self._kind: parse(data) if isinstance(data, bytes) else data}


class Image(_Shown):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        start = bytes(self.data[:4]) if isinstance(self.data, (bytes, bytearray, memoryview)) else b""
        self._kind = next((kind for mark, kind in _SIGNATURES.items() if start.startswith(mark)), "")
        if not self._kind:
            raise ValueError("Image takes a PNG, JPEG, GIF or WebP picture, as bytes or as the name of a file")


def __getattr__(name: str) -> NoReturn:
    if name.startswith("_"):
        raise AttributeError(name)
    raise ModuleNotFoundError(f"IPython.display.{name} needs the package ipython", name="IPython")
