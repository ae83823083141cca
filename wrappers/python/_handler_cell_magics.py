"""The few of IPython's magics that cells have, and the way in for any cell that is not plain Python."""

from __future__ import annotations

import builtins
import os
import shlex
import subprocess
import sys
import time

import _handler_cell_shell as shell
from _handler_cell_functions import keep_offer
from _handler_cell_run import namespace, parse, reset_namespace, run_python
from _handler_cell_syntax import MAGICS, dedent, rewrite

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

setattr(builtins, MAGICS, sys.modules[__name__])
_earlier_folder: list[str] = []


class UsageError(Exception):
    """A magic is unknown, or was given the wrong arguments."""

    __module__ = "builtins"  # tracebacks then print the bare name


class Timer:
    def __init__(self) -> None:
        self._cpu, self._wall = time.process_time(), time.perf_counter()

    def stop(self, value: object = None) -> object:
        cpu, wall = time.process_time() - self._cpu, time.perf_counter() - self._wall
        print(f"CPU times: total: {_duration(cpu)}\nWall time: {_duration(wall)}")
        return value

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.stop()


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3f} ms"


def _change_folder(text: str) -> None:
    words = [word for word in shlex.split(text) if word != "-q"]
    if words == ["-"] and not _earlier_folder:
        raise UsageError("%cd - has no earlier folder to go back to")
    target = _earlier_folder[0] if words == ["-"] else os.path.expanduser(" ".join(words) or "~")
    try:
        here = [os.getcwd()]
    except FileNotFoundError:
        here = []
    os.chdir(target)
    _earlier_folder[:] = here
    if "-q" not in text.split():
        print(os.getcwd())


def _environment(text: str) -> object:
    if not text:
        return dict(os.environ)
    name, separator, value = text.partition("=" if "=" in text.split(" ")[0] or " = " in text else " ")
    if separator:
        os.environ[name.strip()] = value.strip()
        print(f"env: {name.strip()}={value.strip()}")
        return None
    if name not in os.environ:
        raise UsageError(f"the environment has no variable named {name}")
    return os.environ[name]


def _reset(text: str) -> None:
    if text not in ("", "-f", "-s", "-sf", "-f -s"):
        raise UsageError(f"%reset deletes all variables, and does not take {text}")
    reset_namespace()
    keep_offer(namespace)


def _pip(text: str) -> None:
    shell.run(f"pip {text}")


def _write_file(text: str, body: str) -> None:
    words = shlex.split(text)
    names = [word for word in words if word not in ("-a", "--append")]
    if len(names) != 1:
        raise UsageError("%%writefile takes the name of one file, and -a to append")
    path, appends = os.path.expanduser(names[0]), names != words
    action = "Writing" if not os.path.exists(path) else "Appending to" if appends else "Overwriting"
    with open(path, "a" if appends else "w", encoding="utf-8") as file:
        file.write(body if body.endswith("\n") or not body else body + "\n")
    print(action, names[0])


def _script(program: str, text: str, body: str) -> None:
    words = shlex.split(text)
    raises = "--no-raise-error" not in words
    words = [word for word in words if word != "--no-raise-error"]
    if words and words[0] != "-s":
        raise UsageError(f"%%{program} takes only --no-raise-error and -s with arguments, not {words[0]}")
    code, _ = shell.run(body, shell=program, arguments=words[1:])
    if code and raises:
        raise subprocess.CalledProcessError(code, f"%%{program}")


_LINE_MAGICS: dict[str, Callable[[str], object]] = {
    "%cd": _change_folder,
    "%config": lambda _: None,
    "%env": _environment,
    "%matplotlib": lambda _: None,
    "%pip": _pip,
    "%pwd": lambda _: os.getcwd(),
    "%reset": _reset,
}
_CELL_MAGICS: dict[str, Callable[[str, str], None]] = {
    "%%bash": lambda text, body: _script("bash", text, body),
    "%%sh": lambda text, body: _script("sh", text, body),
    "%%writefile": _write_file,
}


def _unknown(name: str) -> UsageError:
    if name in _CELL_MAGICS or name == "%%time":
        return UsageError(f"{name} must be on the first line of its cell")
    known = ", ".join([*_LINE_MAGICS, "%time", *_CELL_MAGICS, "%%time"])
    return UsageError(f"the magic {name} is not supported. Cells have {known} and !command.")


def command(text: str, capture: bool) -> shell.Lines | None:
    _, output = shell.run(shell.expand(text, sys._getframe(1)), capture)
    return shell.Lines(output.splitlines()) if capture else None


def line(name: str, text: str) -> object:
    if name not in _LINE_MAGICS:
        raise _unknown(name)
    return _LINE_MAGICS[name](shell.expand(text, sys._getframe(1)))


def cell(name: str, text: str, body: str) -> None:
    if name not in _CELL_MAGICS:
        raise _unknown(name)
    _CELL_MAGICS[name](shell.expand(text, sys._getframe(1)), body)


def run_cell(source: str, filename: str) -> object:
    code = source.lstrip()
    if code.startswith("%%"):
        padding = "\n" * source.count("\n", 0, len(source) - len(code))
        header, _, body = code.partition("\n")
        name, _, text = header.strip().partition(" ")
        if name == "%%time":
            with Timer():
                return run_cell(f"{padding}\n{dedent(body)}", filename)
        python = f"{padding}{MAGICS}.cell({name!r}, {text.strip()!r}, {body!r})"
    else:
        python = rewrite(source)
    return run_python(parse(python, filename), python, filename)
