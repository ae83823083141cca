"""Builds a wheel from a source archive, as PEP 517 says. It runs in a sandbox, as the package's own code does here.

The argument is the task as JSON. It leaves `out/answer.json`, which lists what the build `needs` beyond what was
provided, or else is empty and has the wheel beside it.
"""

from __future__ import annotations

import importlib
import json
import os
import shutil
import site
import sys
from typing import Any, NoReturn

LEGACY_NEEDS = ["setuptools>=40.8.0"]
LEGACY_BACKEND = "setuptools.build_meta:__legacy__"


def unpack(archive: str) -> str:
    shutil.unpack_archive(archive, "source")
    entries = [entry.path for entry in os.scandir("source")]
    return os.path.abspath(entries[0] if len(entries) == 1 and os.path.isdir(entries[0]) else "source")


def read_build_system(pip: list[str]) -> dict[str, Any]:
    """Before 3.11, only pip has a parser of TOML."""
    if not os.path.exists("pyproject.toml"):
        return {}
    path, sys.path = sys.path, sys.path + pip
    parser = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "pip._vendor.tomli")
    sys.path = path
    with open("pyproject.toml", encoding="utf-8") as file:
        return dict(parser.loads(file.read()).get("build-system", {}))


def load_backend(system: dict[str, Any]) -> Any:
    sys.path[:0] = map(os.path.abspath, system.get("backend-path", []))
    module, _, attributes = system.get("build-backend", LEGACY_BACKEND).partition(":")
    backend = importlib.import_module(module)
    for attribute in filter(None, attributes.split(".")):
        backend = getattr(backend, attribute)
    return backend


def main() -> None:
    task, out = json.loads(sys.argv[1]), os.path.abspath("out")
    if not sys.flags.no_site:
        # The build sees only the packages that it asks for.
        path = os.pathsep.join([os.path.join(task["tools"], "bin"), os.environ["PATH"]])
        env = {**os.environ, "PYTHONPATH": task["tools"], "PATH": path}
        os.execve(sys.executable, [sys.executable, "-S", "-B", *sys.argv], env)

    def answer(**members: Any) -> NoReturn:
        with open(os.path.join(out, "answer.json"), "w", encoding="utf-8") as file:
            json.dump(members, file)
        sys.exit(0)

    def ask_for(needs: list[str]) -> None:
        if missing := [need for need in needs if need not in task["provided"]]:
            answer(needs=missing)

    os.mkdir(out)
    os.chdir(unpack(task["archive"]))
    system = read_build_system(task["pip"])
    ask_for([*system.get("requires", []), *([] if "build-backend" in system else LEGACY_NEEDS)])
    site.addsitedir(task["tools"])
    backend = load_backend(system)
    ask_for(getattr(backend, "get_requires_for_build_wheel", list)())
    backend.build_wheel(out)
    answer()


if __name__ == "__main__":
    main()
