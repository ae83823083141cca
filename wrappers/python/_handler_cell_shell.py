"""Runs the commands of `!` lines."""

from __future__ import annotations

import os
import re
import subprocess
import sys

from _handler_cell_imports import refresh_packages
from _handler_cell_process import flush_streams
from _handler_cell_run import namespace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_FIELD = re.compile(r"\{\{|\}\}|\$\{[^{}]*\}|\{[^{}]*\}|\$\$(?=\w)|\$[^\W\d]\w*(?:\.\w+)*")
# Quoted text comes second, so that it is passed over.
_INSTALL = re.compile(
    rf"""(?P<before>(?:^|[;&|(\n])\s*)(?:(?:python3?|(["']?){re.escape(sys.executable)}\2)\s+-m\s+pip|uv\s+pip)"""
    r"""(?=(?:\s+-\S+)*\s+install\b)|'[^']*'|"[^"]*\""""
)


class Lines(list[str]):
    """A command's output, with IPython's short names for its other forms."""

    @property
    def s(self) -> str:
        return " ".join(self)

    @property
    def n(self) -> str:
        return "\n".join(self)

    @property
    def l(self) -> list[str]:  # noqa: E743
        return list(self)


def _variable(field: str, names: dict[str, Any]) -> str:
    name, *parts = field[1:].split(".")
    if name not in names:
        return field  # the shell's own
    value = names[name]
    while parts and not callable(getattr(value, parts[0], len)):  # the rest may be a file's extension
        value = getattr(value, parts.pop(0))
    return ".".join([str(value), *parts])


def expand(text: str, frame: FrameType) -> str:
    """Fill in `{expression}` and `$name`. As in IPython, the text stays as it is if an expression fails."""
    names = {**frame.f_globals, **frame.f_locals}

    def fill(match: re.Match[str]) -> str:
        field = match[0]
        if field in ("{{", "}}", "$$"):
            return field[0]
        # These are the shell's, find's, a regular expression's and awk's.
        if field.startswith("${") or re.fullmatch(r"\{([\d,]*|print)\}", field):
            return field
        if field[0] == "$":
            is_quoted = text.count("'", match.end()) % 2
            return field if is_quoted else _variable(field, names)
        if re.match(r'\{\s*"[^"]*"\s*:', field):
            raise ValueError("this is JSON")
        quote = "'''" if '"' in field else '"""'
        return str(eval(f"f{quote}{field}{quote}", names))

    try:
        return _FIELD.sub(fill, text)
    except Exception:
        return text


def run(script: str, capture: bool = False, shell: str = "bash", arguments: list[str] | None = None) -> tuple[int, str]:
    """Give the exit code, and the output if it was captured."""
    variables = dict(os.environ)
    folders = variables.get("PATH", os.defpath).split(os.pathsep)
    if shims := variables.get("HANDLER_CELL_BIN"):
        variables["PATH"] = os.pathsep.join([shims, *folders])
        script = _INSTALL.sub(lambda match: match[0] if match["before"] is None else f"{match['before']}pip", script)
    programs = (os.path.join(folder, shell) for folder in (*folders, "/bin"))
    program = next((path for path in programs if os.access(path, os.X_OK)), "/bin/sh")
    streams: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} if capture else {}
    flush_streams()
    try:
        command = [shell, "-c", script, shell, *(arguments or ())]
        done = subprocess.run(command, executable=program, env=variables, check=False, **streams)
    except KeyboardInterrupt:
        raise KeyboardInterrupt from None  # without the frames of `subprocess`
    finally:
        refresh_packages()
    namespace["_exit_code"] = done.returncode
    return done.returncode, (done.stdout or b"").decode(errors="replace")
