"""Mends the places where WASI's C library would quietly answer differently from Linux's."""

from __future__ import annotations

import builtins
import functools
import io
import locale
import os
import re
import stat
import threading
import time
from collections.abc import Callable
from typing import Any

_libc_open: Any = io.open
_libc_makedirs, _libc_sleep, _libc_strftime = os.makedirs, time.sleep, time.strftime
_libc_set_locale: Callable[[int, str | None], str] = vars(locale)["_setlocale"]

_DIRECTIVE = re.compile(r"%([-_0^#]*)(\d*)([EO]?)(.?)", re.DOTALL)
_KNOWN = frozenset("aAbBcCdDeFgGhHIjmMnprRsStTuUVwWxXyYzZ%")
_NUMERIC = frozenset("CdegGHIjklmMsSuUVwWyY")
_BORROWED = {"k": "H", "l": "I", "P": "p"}
_slept_ns = 0


class _Appending(io.FileIO):
    """A file in mode `a+`. A descriptor that appends cannot seek here, so a second one does the writing."""

    _writer: io.FileIO | None = None

    def __init__(self, file: Any) -> None:
        self._writer = io.FileIO(file, "a")
        super().__init__(file, "a+", opener=lambda path, flags: os.open(path, flags & ~os.O_APPEND))

    def write(self, data: Any) -> int:
        assert self._writer is not None
        count = self._writer.write(data)
        self.seek(0, os.SEEK_END)
        return count

    def close(self) -> None:
        super().close()
        if self._writer is not None:
            self._writer.close()


def _open(
    file: Any,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Any = None,
) -> Any:
    opened = _libc_open(file, mode, buffering, encoding, errors, newline, closefd, opener)
    if "a" not in mode or "+" not in mode or isinstance(file, int) or opener is not None:
        return opened
    opened.close()  # it has checked the arguments
    raw = _Appending(os.fspath(file))
    if "b" in mode:
        return io.BufferedRandom(raw) if buffering else raw
    text = io.TextIOWrapper(io.BufferedRandom(raw), encoding, errors, newline, buffering == 1)
    vars(text)["mode"] = mode
    return text


def _with_permissions(look: Callable[..., os.stat_result]) -> Callable[..., os.stat_result]:
    """WASI reports none, so an archive would hold files that nobody may read."""

    def looked(*arguments: Any, **options: Any) -> os.stat_result:
        reduced: Any = look(*arguments, **options).__reduce__()
        (kind, *fields), named = reduced[1]
        return os.stat_result((kind | (0o755 if stat.S_ISDIR(kind) else 0o644), *fields), named)

    return looked


def _makedirs(name: Any, mode: int = 0o777, exist_ok: bool = False) -> None:
    """The folders above a grant cannot be seen, and must not be made."""
    if not (exist_ok and os.path.isdir(name)):
        _libc_makedirs(name, mode, exist_ok)


def _strftime(pattern: str, *moment: Any) -> str:
    """The C library gives an empty text for a pattern with any of GNU's directives or flags."""
    moment = moment or (time.localtime(),)

    def expand(match: re.Match[str]) -> str:
        flags, width, _, letter = match.groups()
        if _BORROWED.get(letter, letter) not in _KNOWN:
            return match[0]
        text = _libc_strftime(f"%{_BORROWED.get(letter, letter)}", *moment)
        padding = "".join(flag for flag in flags if flag in "-_0")[-1:]
        if letter in _NUMERIC and (padding or width or letter in _BORROWED):
            fill = {"_": " ", "-": " ", "0": "0"}.get(padding, " " if letter in "ekls" else "0")
            return str(int(text)).rjust(max(int(width or 0), 0 if padding == "-" else len(text)), fill)
        if letter == "P" or ("#" in flags and letter in "pZ"):
            text = text.lower()
        elif "^" in flags or ("#" in flags and letter in "aAbBh"):
            text = text.upper()
        return text.rjust(int(width or 0), "0" if padding == "0" else " ")

    return _DIRECTIVE.sub(expand, pattern)


def _set_locale(category: int, name: str | None = None) -> str:
    """The C library accepts any name, and then formats as the C locale does."""
    if name and name.partition(".")[0] not in ("C", "POSIX"):
        raise locale.Error("unsupported locale setting")
    return _libc_set_locale(category, name)


def _sleep(seconds: float, /) -> None:
    global _slept_ns
    started = time.monotonic_ns()
    _libc_sleep(seconds)
    _slept_ns += time.monotonic_ns() - started


def _awake_ns() -> int:
    """The emulated processor clock would count from the boot, and through sleeps."""
    return time.monotonic_ns() - _slept_ns


def _wait(condition: threading.Condition, timeout: float | None = None) -> bool:
    """A lock here never waits, and there is no other thread to notify."""
    if timeout is None:
        raise RuntimeError("the wait could never end: wasi does not support threads")
    time.sleep(max(timeout, 0))
    return False


def _replace(module: Any, name: str, function: Callable[..., Any]) -> None:
    """Like the built-in that it stands for, the function does not become a method when a class holds it."""
    original = getattr(module, name)
    replacement: Any = staticmethod(functools.wraps(original)(function))
    setattr(module, name, replacement)
    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in abilities:
            abilities.add(replacement)


def install() -> None:
    """Call it before other modules are imported, as some keep these functions under names of their own."""
    _replace(builtins, "open", _open)
    vars(io)["open"] = open
    for name in ("stat", "lstat", "fstat"):
        _replace(os, name, _with_permissions(getattr(os, name)))
    vars(os)["makedirs"] = _makedirs
    _replace(time, "strftime", _strftime)
    _replace(time, "sleep", _sleep)
    for clock in ("process_time", "thread_time"):
        vars(time).update({clock: staticmethod(lambda: _awake_ns() / 1e9), f"{clock}_ns": staticmethod(_awake_ns)})
    vars(locale)["_setlocale"] = _set_locale
    threading.Condition.wait = _wait  # type: ignore[method-assign, assignment]
