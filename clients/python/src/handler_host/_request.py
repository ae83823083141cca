"""Turns a handler and its options into a `run` frame, or into the body of a submitted run."""

from __future__ import annotations

import base64
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Literal, TypedDict, Union

from . import _json, _sources
from ._outcome import Log, invalid


@dataclass(frozen=True)
class Named:
    """One of the host's named handlers."""

    name: str


StrPath = Union[str, os.PathLike[str]]
# Source text, the bytes of a plugin, a file or folder, or a name.
Handler = Union[str, bytes, os.PathLike[str], Named]
# Keeps an input that was left out apart from None.
NO_INPUT: Any = ...


class Grants(TypedDict, total=False):
    """What a call may read, write and connect to."""

    read: Sequence[StrPath]
    write: Sequence[StrPath]
    net: Sequence[str]


# Spelled with Union, so that Python 3.9 can evaluate the hints.
# ruff: noqa: UP007
class Options(TypedDict, total=False):
    """The keyword arguments of a call. All but `on_log` are fields of a request. None leaves one out."""

    language: Union[str, None]
    id: Union[str, None]
    runtime: Union[Literal["process", "wasi"], None]
    style: Union[str, None]
    entry: Union[str, None]
    typed: Union[bool, None]
    modules: Union[Mapping[str, str], None]
    timeout_ms: Union[float, None]
    cpu_ms: Union[float, None]
    grace_ms: Union[float, None]
    memory_bytes: Union[float, None]
    require_object: Union[bool, None]
    nan: Union[Literal["error", "null"], None]
    packages: Union[Sequence[str], None]
    build: Union[bool, None]
    grants: Union[Grants, None]
    workspace: Union[StrPath, None]
    env: Union[Mapping[str, str], None]
    secrets: Union[Mapping[str, str], None]
    files: Union[Mapping[str, Union[bytes, str]], None]
    return_files: Union[bool, None]
    reuse: Union[str, None]
    labels: Union[Mapping[str, str], None]
    traceparent: Union[str, None]
    tracestate: Union[str, None]
    functions: Union[Mapping[str, Callable[[Any], Any]], None]
    on_log: Union[Callable[[Log], object], None]


class Request:
    """All of a call but its input, so that `map` prepares it once.

    Arguments of the wrong name or shape raise TypeError. What depends on data raises HandlerError.
    """

    tag = "run"

    def __init__(self, handler: Handler, options: Options, is_private: bool, *, is_submitted: bool = False) -> None:
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        fields: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        self.on_log: Callable[[Log], object] | None = fields.pop("on_log", None)
        if self.on_log is not None and not callable(self.on_log):
            raise TypeError("on_log must be callable")
        self.functions: dict[str, Callable[[Any], Any]] = {}
        if "functions" in fields:
            self.functions = _mapping("functions", fields["functions"], callable, "functions")
            fields["functions"] = list(self.functions)
        if is_submitted and (fields.pop("functions", None) or self.on_log is not None):
            raise TypeError("a submitted run outlives its connection, so it takes neither functions nor on_log")
        _convert(fields, is_private)
        self._fields = fields
        self._frame: dict[str, Any] = {"logs": self.on_log is not None}
        self._handler, self._sends_path = handler, is_private and not is_submitted
        self._is_loaded = False
        self.id: str = fields.get("id", "")
        self.grace_ms: Any = fields.get("grace_ms")

    @property
    def must_read_files(self) -> bool:
        return not (self._is_loaded or self._sends_path) and isinstance(self._handler, os.PathLike)

    def load(self) -> None:
        """Adds the handler itself."""
        if self._is_loaded:
            return
        handler, fields = self._handler, self._fields
        if isinstance(handler, str):
            fields["source"] = handler
            fields.setdefault("language", "python")
        elif isinstance(handler, Named):
            fields["handler"] = handler.name
        elif isinstance(handler, bytes):
            fields.update(_sources.from_bytes(handler, fields.get("language", "wasm"), "the source"))
        elif not isinstance(handler, os.PathLike):
            raise TypeError(f"a handler is a str, bytes, a path or Named, not {type(handler).__name__}")
        elif self._sends_path:
            self._frame["path"] = _absolute(handler)
        else:
            fields.update(_sources.from_path(Path(handler), fields.get("language"), "modules" in fields))
        self._is_loaded = True

    def body(self, input: Any) -> dict[str, Any]:
        self.load()
        return self._fields if input is NO_INPUT else {**self._fields, "input": input}

    def encode(self, input: Any) -> bytes:
        # First, as it may add a path to the frame.
        body = self.body(input)
        return encode({**self._frame, "request": body})


def encode(frame: dict[str, Any]) -> bytes:
    try:
        return _json.encode(frame)
    except ValueError as why:
        raise invalid(f"the request cannot be written as JSON: {why}") from None


def as_list(name: str, items: Any) -> list[Any]:
    # The characters of "/data" would grant "/".
    if isinstance(items, (str, bytes, os.PathLike)):
        raise TypeError(f"{name} must be a list, not a single value")
    return list(items)


def whole(name: str, amount: float | None) -> int | None:
    """Rounds a time or a size up, as one that was computed is often a float."""
    if amount is None:
        return None
    if isinstance(amount, bool) or not isinstance(amount, (int, float)):
        raise TypeError(f"{name} must be a number, not {type(amount).__name__}")
    if not 0 <= amount < 2**64:
        raise invalid(f"{name} is {amount}, which is {'negative' if amount < 0 else 'out of range'}")
    return math.ceil(amount)


def _mapping(name: str, given: Any, fits: Callable[[Any], bool], values: str) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not all(isinstance(key, str) and fits(given[key]) for key in given):
        raise TypeError(f"{name} must map names to {values}")
    return dict(given)


def _absolute(path: StrPath) -> str:
    text = os.fspath(path)
    # An empty path is a mistake, and must not grant the current folder.
    if not text or (os.path.isabs(text) and ".." not in text):
        return text
    try:
        parts = Path(text).absolute().parts
    except OSError as why:
        raise invalid(f"cannot make {text} absolute: {why.strerror}") from None
    # The host takes no `..`, whose meaning depends on the links before it. Later links keep their names.
    end = max((index + 1 for index, part in enumerate(parts) if part == ".."), default=1)
    return os.path.join(os.path.realpath(Path(*parts[:end])), *parts[end:])


def _convert(fields: dict[str, Any], is_private: bool) -> None:
    """Gives each field the form that it has in JSON."""

    def path(given: StrPath) -> str:
        return _absolute(given) if is_private else os.fspath(given)

    for name in ("timeout_ms", "cpu_ms", "grace_ms", "memory_bytes"):
        if name in fields:
            fields[name] = whole(name, fields[name])
    for name in ("id", "reuse"):
        if not isinstance(fields.get(name, ""), str):
            raise TypeError(f"{name} must be a str, not {type(fields[name]).__name__}")
    for name in ("env", "secrets", "modules", "labels"):
        if name in fields:
            fields[name] = _mapping(name, fields[name], lambda value: isinstance(value, str), "str")
    if "packages" in fields:
        fields["packages"] = as_list("packages", fields["packages"])
    if "workspace" in fields:
        fields["workspace"] = path(fields["workspace"])
    if "grants" in fields:
        grants = _mapping("grants", fields["grants"], lambda value: value is not None, "lists")
        lists = {kind: as_list(f"grants[{kind!r}]", items) for kind, items in grants.items()}
        fields["grants"] = {kind: items if kind == "net" else list(map(path, items)) for kind, items in lists.items()}
    if "files" in fields:
        kinds = (bytes, bytearray, memoryview, str)
        files = _mapping("files", fields["files"], lambda value: isinstance(value, kinds), "bytes or str")
        fields["files"] = {name: _base64(name, contents) for name, contents in files.items()}


def _base64(name: str, contents: bytes | str) -> str:
    try:
        return base64.b64encode(contents.encode() if isinstance(contents, str) else contents).decode()
    except UnicodeEncodeError:
        raise invalid(f"the file {name!r} holds half of a surrogate pair") from None
