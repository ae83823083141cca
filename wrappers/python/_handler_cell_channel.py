"""The cell interpreter's messages, as lines of JSON on descriptor 3.

A signal handler may raise between any two steps here. So each read and write is recorded by the same C call that makes
it, and whoever comes next finishes what was begun.
"""

from __future__ import annotations

import _thread
import os
from os import _exit, getpid, read, write

from _handler_context import HostFunctionError
from _handler_load import ORIGINAL_BUILTINS, use_handlers_builtins
from _handler_values import dump, parse

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

__builtins__ = ORIGINAL_BUILTINS
_DESCRIPTOR = 3
_READ_BYTES = 65536
_MAX_WARNINGS = 20
_RUN = 0  # stands where a call's id would
_RLock: Any = vars(_thread)["RLock"]


class _Cell:
    """What the host asked of the latest cell."""

    def __init__(self) -> None:
        self.is_running = self.is_structured = False
        self.limit = 0
        self.warnings: list[str] = []

    def begin(self, request: dict[str, Any]) -> None:
        self.limit, self.is_structured = request["limit"], bool(request.get("structured"))
        self.warnings = []
        self.is_running = True

    def warn(self, text: str) -> None:
        if len(self.warnings) < _MAX_WARNINGS and text not in self.warnings:
            self.warnings.append(text)


def encode(value: object, nan_null: bool = False) -> bytes:
    try:
        return dump(value, nan_null)
    finally:
        use_handlers_builtins()


def fit_text(text: str, room: int) -> bytes:
    """The JSON of a text, without its middle if it would take more than `room` bytes."""
    kept = min(len(text), room)
    while True:
        half = kept // 2
        data = encode(text if kept == len(text) else f"{text[:half]}\n[… cut …]\n{text[len(text) - half :]}")
        if len(data) <= room or not kept:
            return data
        kept = kept * room // len(data) * 15 // 16


class _Channel:
    def __init__(self) -> None:
        self.pid = getpid()
        self._is_open = True
        self._ids = iter(range(1, 2**53))
        self._writing, self._reading = _RLock(), _RLock()
        # Each message, with the sizes of the writes that it has had.
        self._outbox: list[tuple[bytes, list[int]]] = []
        self._chunks: list[bytes] = []
        self._inbox: dict[int, Any] = {}
        # A lock for each waiting thread, which is released to make it look again.
        self._bells: dict[int, Any] = {}
        os.set_inheritable(_DESCRIPTOR, False)
        os.register_at_fork(after_in_child=self._leave)

    def _leave(self) -> None:
        if self._is_open:  # in a fork's fork, the number may be another file's
            self._is_open = False
            os.close(_DESCRIPTOR)

    def send(self, message: bytes) -> None:
        with self._writing:
            self._outbox.append((message + b"\n", []))
            while self._outbox:
                data, written = self._outbox[0]
                if rest := memoryview(data)[sum(written) :]:
                    written.extend(map(write, (_DESCRIPTOR,), (rest,)))
                else:
                    del self._outbox[0]

    def next_run(self) -> dict[str, Any]:
        return self._wait(_RUN, None)

    def call(self, name: bytes, value: bytes) -> dict[str, Any]:
        """Send a call, whose parts are JSON, and wait for its reply."""
        if getpid() != self.pid:
            raise HostFunctionError("host functions can only be called from the interpreter's own process")
        key = next(self._ids)
        message = b'{"call":{"id":%d,"name":%b,"input":%b}}' % (key, name, value)
        if len(message) >= cell.limit:
            raise HostFunctionError(f"the call has {len(message)} bytes, and the limit is {cell.limit}")
        return self._wait(key, message)

    def _wait(self, key: int, message: bytes | None) -> dict[str, Any]:
        """One of the waiting threads reads for all. A thread of our own would make every `fork` unsafe."""
        bell = _thread.allocate_lock()
        try:
            self._bells[key] = bell
            if message is not None:
                self.send(message)
            while key not in self._inbox:
                if self._reading.acquire(False):
                    if key not in self._inbox:
                        self._read()
                    self._stop_reading()
                else:
                    bell.acquire(timeout=1)
            answer: dict[str, Any] = self._inbox.pop(key)
            return answer
        finally:
            self._stop_reading()
            self._bells.pop(key, None)
            if key != _RUN:
                self._inbox.pop(key, None)

    def _stop_reading(self) -> None:
        if self._reading._is_owned():
            self._reading.release()
            for bell in list(self._bells.values()):
                try:  # noqa: SIM105 (contextlib is slow to import)
                    bell.release()
                except RuntimeError:
                    pass  # it has been rung already

    def _read(self) -> None:
        chunks = self._chunks
        try:
            if not chunks or b"\n" not in chunks[-1]:
                chunks.extend(map(read, (_DESCRIPTOR,), (_READ_BYTES,)))
                if not chunks[-1]:
                    _exit(0)
                if b"\n" not in chunks[-1]:
                    return
            *lines, rest = b"".join(chunks).split(b"\n")
            for message in map(parse, lines):
                if "run" in message:
                    self._inbox[_RUN] = message["run"]
                elif message["reply"]["id"] in self._bells:
                    self._inbox[message["reply"]["id"]] = message["reply"]
            chunks[:] = [rest]
        except (OSError, MemoryError, RecursionError) as error:
            # Between cells, trying again would fail again. An error with no number is a signal handler's.
            if not cell.is_running and getattr(error, "errno", True):
                _exit(70)
            raise


cell = _Cell()
channel = _Channel()
