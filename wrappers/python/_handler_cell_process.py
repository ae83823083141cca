"""The parts of the process that a cell may change, and the interpreter must get back: signals, streams, variables."""

from __future__ import annotations

import io
import os
import sys
import time

from _handler_load import ORIGINAL_BUILTINS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

__builtins__ = ORIGINAL_BUILTINS
_signal: Any = __import__("_signal")
_LEAST_RECURSION_LIMIT = 200


def interruptible(work: Callable[[], object]) -> None:
    """An interrupt counts only while this is on the stack. Unlike a flag, that cannot be left set."""
    work()


class _Interrupts:
    def __init__(self) -> None:
        self.seen = False
        # Stops the cell in a gentler way than raising, and says whether it could.
        self.cancel: Callable[[], bool] | None = None
        self._handler = self._on_signal
        self._pid = os.getpid()

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        while frame is not None and frame.f_code is not interruptible.__code__:
            frame = frame.f_back
        if os.getpid() != self._pid:
            raise KeyboardInterrupt
        if frame is not None:
            self.seen = True
            if self.cancel is None or not self.cancel():
                raise KeyboardInterrupt

    def take_back(self) -> None:
        if _signal.signal(_signal.SIGINT, self._handler) is not self._handler:
            self.seen = True  # the cell's own handler may have had one
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, (_signal.SIGINT,))
        if sys.getrecursionlimit() < _LEAST_RECURSION_LIMIT:
            sys.setrecursionlimit(_LEAST_RECURSION_LIMIT)


class _Stream:
    def __init__(self, name: str, descriptor: int) -> None:
        self._name, self._descriptor, self._spare = name, descriptor, os.dup(descriptor)
        self.file: Any = getattr(sys, name)
        self.file.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True, write_through=False)
        self._wrappers: list[object] = []

    def _is_usable(self) -> bool:
        try:
            return not self.file.closed
        except ValueError:  # detached
            return False

    def restore(self) -> None:
        os.dup2(self._spare, self._descriptor)
        if not self._is_usable():
            self.file = open(self._descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
            setattr(sys, f"__{self._name}__", self.file)
        current = getattr(sys, self._name, None)
        if current is not self.file:
            if type(current) is io.TextIOWrapper and current.buffer is self.file.buffer:
                self._wrappers.append(current)  # it would close our buffer as it went
            setattr(sys, self._name, self.file)


interrupts = _Interrupts()
_streams = (_Stream("stdout", 1), _Stream("stderr", 2))
_c_library: list[Any] = []


def restore_streams() -> None:
    for stream in _streams:
        stream.restore()


def flush_streams() -> None:
    for file in (getattr(sys, "stdout", None), getattr(sys, "stderr", None), _streams[0].file, _streams[1].file):
        try:  # noqa: SIM105 (contextlib is slow to import)
            file.flush()  # type: ignore[union-attr]
        except Exception:
            pass  # closed, or not a file
    # Native code has a buffer of its own, which is within reach once something has loaded ctypes.
    if not _c_library and hasattr(sys.modules.get("ctypes"), "cdll"):
        _c_library.append(sys.modules["ctypes"].CDLL(None))
    if _c_library:
        _c_library[0].fflush(None)


class Variables:
    """Environment variables that last for one cell."""

    def __init__(self, values: dict[str, str]) -> None:
        self._values = values
        self._replaced: dict[str, str | None] = {}

    def apply(self) -> None:
        self._replaced = {name: os.environ.get(name) for name in self._values}
        self._set(dict(self._values))

    def restore(self) -> None:
        self._set(self._replaced)

    @staticmethod
    def _set(values: dict[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if "TZ" in values:
            time.tzset()
