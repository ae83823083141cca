"""What a call gives back."""

from __future__ import annotations

import base64
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

T = TypeVar("T")


class Log(str):
    """A piece of a call's log, which need not be a whole line."""

    stream: Literal["stdout", "stderr"]


@dataclass
class Failure:
    """Why a call failed."""

    kind: str
    message: str
    type: str | None = None
    line: int | None = None
    traceback: str | None = None
    hint: str | None = None
    retryable: bool = False
    data: Any = None


@dataclass
class File:
    """A file that the call made. `data` is None with `return_files=False`."""

    path: str
    size: int
    sha256: str
    mime: str
    text: bool
    data: bytes | None = field(default=None, repr=False)


@dataclass
class Usage:
    """What the call cost. A figure that was not measured is None."""

    wall_ms: float = 0.0
    queue_ms: float = 0.0
    cpu_ms: float | None = None
    peak_memory_bytes: int | None = None
    start: str | None = None


@dataclass
class Outcome:
    """The whole of a call, however it ended."""

    ok: bool
    started: bool
    id: str = ""
    output: Any = None
    error: Failure | None = None
    warnings: list[str] = field(default_factory=list)
    stdout: str = ""
    stderr: str = ""
    truncated: bool = False
    exit_code: int | None = None
    runtime: str | None = None
    files: list[File] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    protections: list[str] = field(default_factory=list)
    kept: str | None = None
    refused_hosts: list[str] = field(default_factory=list)

    def result(self) -> Any:
        """Gives the handler's result, or raises `HandlerError`."""
        if not self.ok:
            raise HandlerError(self)
        return self.output


class HandlerError(Exception):
    """A call or a request has failed."""

    def __init__(self, outcome: Outcome) -> None:
        # An exception is unpickled from its arguments.
        super().__init__(outcome)
        self._failure = outcome.error or Failure("internal", "the host gave no reason")
        self.outcome = outcome
        self.kind = self._failure.kind
        self.message = self._failure.message
        self.line = self._failure.line
        self.hint = self._failure.hint
        self.retryable = self._failure.retryable

    def __str__(self) -> str:
        line = f" (line {self.line})" if self.line else ""
        hint = f"\nhint: {self.hint}" if self.hint else ""
        return f"{self._failure.type or self.kind}: {self.message}{line}{hint}"

    def __repr__(self) -> str:
        return f"HandlerError(kind={self.kind!r}, message={self.message!r})"


def failed(
    kind: str, message: str, *, hint: str | None = None, retryable: bool = False, started: bool = False
) -> HandlerError:
    """A failure that the client has found by itself."""
    error = Failure(kind, message, hint=hint, retryable=retryable)
    return HandlerError(Outcome(ok=False, started=started, error=error))


def invalid(message: str, hint: str | None = None) -> HandlerError:
    return failed("invalid_request", message, hint=hint)


def build(cls: type[T], members: dict[str, Any]) -> T:
    """Makes a dataclass, and ignores the members that a newer host has added."""
    known = vars(cls)["__dataclass_fields__"]
    return cls(**{name: value for name, value in members.items() if name in known})


def parse_outcome(members: dict[str, Any]) -> Outcome:
    error, files = members.get("error"), members.get("files", [])
    for file in files:
        if file.get("data") is not None:
            file["data"] = base64.b64decode(file["data"])
    members["error"] = error and build(Failure, error)
    members["files"] = [build(File, file) for file in files]
    members["usage"] = build(Usage, members.get("usage", {}))
    return build(Outcome, members)
