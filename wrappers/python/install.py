"""Installs packages into a folder, with uv or pip, and describes them. None of their code runs here.

The argument is a file with the task as JSON. Lines that start with `handler-step` are progress; the others explain a
failure.
"""

from __future__ import annotations

import json
import re
import sys
from typing import Any

from install_builds import Builder
from install_contents import add_missing, add_site_hook, compile_modules, describe, remove_backports
from install_tools import Installer, Order, Pin, choose_installer, step

MAX_PASSED_OVER = 10


def install(installer: Installer, folder: str, requirements: list[str], lock: dict[str, Any]) -> None:
    """An installer checks the hashes of all packages or of none, so those that have hashes go first, and alone."""
    pins = [Pin(**pin) for pin in lock.get("pins", [])]
    hashed = [pin for pin in pins if pin.hashes]
    if pins and hashed == pins:
        requirements = [each for each in requirements if each not in lock["settled"]]
    rest = Order(requirements, [pin.name + re.sub(r"^\[.*?\]", "", pin.detail) for pin in pins])
    if not hashed:
        return installer.install(rest, folder)
    installer.install(Order(pins=hashed, with_dependencies=not lock["complete"]), folder)
    if requirements:
        others = installer.new_folder()
        installer.install(rest, others)
        add_missing(others, folder)
    return None


def passed_over(installer: Installer, folder: str, requirements: list[str], chosen: dict[str, str]) -> dict[str, str]:
    """The newest version of each package that is older only because nothing may be built."""
    pinned = {match[1] for each in requirements if (match := re.match(r"([\w.-]+)(\[.*\])?==[^*,]+$", each))}
    if chosen.keys() <= pinned:
        return {}
    newer = [(name, version) for name, version in installer.newest(folder).items() if name in chosen.keys() - pinned]
    found = {}
    for name, version in newer[:MAX_PASSED_OVER]:
        others = [f"{other}=={its}" for other, its in chosen.items() if other != name]
        said = installer.needs_build(Order([*requirements, f"{name}>{chosen[name]}"], others))
        if said is not None:
            # The requirements may rule the newest out.
            tried = re.findall(rf"\b{name.replace('-', '[-_.]')}(?:-|==)(\d+(?:\.\d+)*)", said, re.IGNORECASE)
            is_newest = not tried or any(version.startswith(each) for each in tried)
            found[name] = version if is_newest else max(tried, key=lambda text: [*map(int, text.split("."))])
    return found


def main() -> None:
    with open(sys.argv[1], encoding="utf-8") as file:
        task = json.load(file)
    folder, other_python, lock = task["folder"], task["wasi_python"], task["lock"] or {}
    requirements = [name + detail for name, detail in task["requirements"]]
    installer = Builder(task["work"]) if task["build"] else choose_installer(task["work"], other_python)
    step(f"with {installer.name}")
    install(installer, folder, requirements, lock)
    if not other_python:  # the embedded interpreter has another standard library, and does this itself
        remove_backports(folder)
        add_site_hook(folder)
    requested = {name for name, _ in task["requirements"]} or {pin["name"] for pin in lock["pins"]}
    contents = describe(folder, requested)
    if not task["build"] and not lock:
        contents["passed_over"] = passed_over(installer, folder, requirements, contents["resolved"])
    if not other_python:
        compile_modules(folder)
    with open(task["report"], "w", encoding="utf-8") as file:
        json.dump({"installer": installer.name, **contents}, file)


if __name__ == "__main__":
    main()
