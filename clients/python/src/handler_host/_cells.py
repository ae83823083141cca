"""A `cell` frame, and what a cell gives back."""

from __future__ import annotations

import base64
import contextlib
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Callable, TypedDict, Union

from . import _json
from ._outcome import Failure, HandlerError, Log, Outcome, build, failed
from ._request import Request, encode

# The host kills an interpreter 3 s after an interrupt that it ignores.
PATIENCE_MS = 4000
LOST_UNSEEN = "an earlier cell was interrupted and did not stop, so the variables of the cells before it are gone."
LOST_WITH_HOST = "the host is not the one that ran the earlier cells, so their variables are gone."
MAX_INTERPRETERS = 4096


class Display(dict[str, Any]):
    """One thing that a cell showed, in each form that it has, by MIME type. Images and PDFs are in base64."""

    @property
    def text(self) -> str:
        """The plain form."""
        return str(self.get("text/plain", ""))

    @property
    def png(self) -> bytes | None:
        """The bytes of a PNG file, if it has that form."""
        encoded = self.get("image/png")
        return None if encoded is None else base64.b64decode(encoded)

    def __repr__(self) -> str:
        return f"<Display {', '.join(self)}>"


@dataclass
class CellReply:
    """The whole of a cell, however it ended."""

    state: str
    value: Any = None
    text: str | None = None
    displays: list[Display] = field(default_factory=list)
    stdout: str = ""
    stderr: str = ""
    error: Failure | None = None
    state_lost: bool = False
    truncated: bool = False
    warnings: list[str] = field(default_factory=list)
    refused_hosts: list[str] = field(default_factory=list)

    def result(self) -> Any:
        """Gives the cell's value, or raises `HandlerError`."""
        if self.error:
            raise HandlerError(build(Outcome, {**vars(self), "ok": False, "started": True}))
        return self.value


# Spelled with Union, so that Python 3.9 can evaluate the hints.
# ruff: noqa: UP007
class CellOptions(TypedDict, total=False):
    """The keyword arguments of a cell. None leaves one out."""

    language: Union[str, None]
    timeout_ms: Union[float, None]
    packages: Union[Sequence[str], None]
    env: Union[Mapping[str, str], None]
    functions: Union[Mapping[str, Callable[[Any], Any]], None]
    on_log: Union[Callable[[Log], object], None]
    on_display: Union[Callable[[Display], object], None]


class Interpreters:
    """Remembers where each interpreter's last cell ran, as a new host knows nothing of what an old one has lost."""

    def __init__(self) -> None:
        # The host's instance and a loss that is still to be told, by the session's name and whether it is Python's.
        self._last: OrderedDict[tuple[str, bool], tuple[str | None, str | None]] = OrderedDict()

    def note(self, key: tuple[str, bool], instance: str | None, reply: CellReply, *, is_read: bool) -> None:
        """Adds a loss to the reply, or keeps it for the next one if nobody reads this."""
        before, loss = self._last.pop(key, (instance, None))
        if before != instance:
            loss = LOST_WITH_HOST
        if reply.state_lost:
            loss = None if is_read else LOST_UNSEEN
        self._last[key] = instance, None if is_read else loss
        if len(self._last) > MAX_INTERPRETERS:
            self._last.popitem(last=False)
        if loss:
            reply.state_lost = True
            reply.warnings.append(loss)

    def forget(self, session: str) -> None:
        for is_python in (False, True):
            self._last.pop((session, is_python), None)


class CellRequest(Request):
    """A cell travels as a call does, with its reply as the output."""

    tag = "cell"

    def __init__(self, session: str, code: str, options: CellOptions, interpreters: Interpreters) -> None:
        if unknown := options.keys() - CellOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        if not isinstance(code, str):
            raise TypeError(f"a cell's code is a str, not {type(code).__name__}")
        shared: Any = dict(options)
        self.on_display: Callable[[Display], object] | None = shared.pop("on_display", None)
        if self.on_display is not None and not callable(self.on_display):
            raise TypeError("on_display must be callable")
        super().__init__(code, shared, is_private=False)
        self.grace_ms = PATIENCE_MS
        self._fields.pop("functions", None)
        self._frame = {
            "session": session,
            "cell": {"code": code, **self._fields},
            "functions": list(self.functions),
            "logs": self.on_log is not None or self.on_display is not None,
        }
        self._interpreters = interpreters
        # Every other language runs in Node.
        self._interpreter = session, str(self._fields.get("language", "python")).lower().startswith("py")

    def encode(self, input: Any) -> bytes:
        return encode(self._frame)

    def read_response(self, payload: bytearray) -> Outcome:
        try:
            reply = self._read(payload, is_read=True)
        except (ValueError, TypeError, KeyError) as why:
            return failed("invalid_output", f"cannot read the cell's reply: {why}", started=True).outcome
        return Outcome(ok=True, started=True, output=reply)

    def note_unread(self, payload: bytearray) -> None:
        """Has the next cell tell of a loss, as a caller who has cancelled gets no reply."""
        with contextlib.suppress(ValueError, TypeError, KeyError):
            self._read(payload, is_read=False)

    def _read(self, payload: bytearray, *, is_read: bool) -> CellReply:
        response = _json.decode(payload)
        reply = _parse(response["body"])
        self._interpreters.note(self._interpreter, response.get("instance"), reply, is_read=is_read)
        return reply


def explain_refusal(outcome: Outcome) -> Outcome:
    if outcome.error and 'does not know the frame "cell"' in outcome.error.message:
        message = f"the host is too old to run cells: {outcome.error.message}"
        return failed("unavailable", message, hint="upgrade the host to this client's version").outcome
    return outcome


def _parse(members: dict[str, Any]) -> CellReply:
    members["error"] = members["error"] and build(Failure, members["error"])
    members["displays"] = [Display(each) for each in members["displays"]]
    return build(CellReply, members)
