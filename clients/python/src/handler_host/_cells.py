"""A `cell` frame, and what a cell gives back."""

from __future__ import annotations

import base64
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Callable, TypedDict, Union

from . import _json
from ._outcome import Failure, HandlerError, Log, Outcome, build, failed
from ._request import Request, encode

# The host kills an interpreter 3 s after an interrupt that it ignores.
PATIENCE_MS = 4000
LOST_UNSEEN = "an earlier cell was interrupted and did not stop, so the variables of the cells before it are gone."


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
    timeout_ms: Union[int, None]
    packages: Union[Sequence[str], None]
    env: Union[Mapping[str, str], None]
    functions: Union[Mapping[str, Callable[[Any], Any]], None]
    on_log: Union[Callable[[Log], object], None]
    on_display: Union[Callable[[Display], object], None]


class CellRequest(Request):
    """A cell travels as a call does, with its reply as the output.

    `lost` holds the host's interpreters that were lost to a cell whose reply nobody read.
    """

    tag = "cell"

    def __init__(self, session: str, code: str, options: CellOptions, lost: set[tuple[str, bool]]) -> None:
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
        self._lost = lost
        # Every other language runs in Node.
        self._interpreter = session, str(self._fields.get("language", "python")).lower().startswith("py")

    def encode(self, input: Any) -> bytes:
        return encode(self._frame)

    def read_response(self, payload: bytearray) -> Outcome:
        try:
            reply = _parse(payload)
        except (ValueError, TypeError, KeyError) as why:
            return failed("invalid_output", f"cannot read the cell's reply: {why}", started=True).outcome
        with contextlib.suppress(KeyError):
            self._lost.remove(self._interpreter)
            reply.state_lost = True
            reply.warnings.append(LOST_UNSEEN)
        return Outcome(ok=True, started=True, output=reply)

    def note_unread(self, payload: bytearray) -> None:
        """Has the next cell tell of a loss, as a caller who has cancelled gets no reply."""
        with contextlib.suppress(ValueError, TypeError, KeyError):
            if _parse(payload).state_lost:
                self._lost.add(self._interpreter)


def explain_refusal(outcome: Outcome) -> Outcome:
    if outcome.error and 'does not know the frame "cell"' in outcome.error.message:
        message = f"the host is too old to run cells: {outcome.error.message}"
        return failed("unavailable", message, hint="upgrade the host to this client's version").outcome
    return outcome


def _parse(payload: bytearray) -> CellReply:
    members = _json.decode(payload)["body"]
    members["error"] = members["error"] and build(Failure, members["error"])
    members["displays"] = [Display(each) for each in members["displays"]]
    return build(CellReply, members)
