"""Readies a folder of installed packages for calls, and describes them."""

from __future__ import annotations

import compileall
import csv
import glob
import os
import py_compile
import re
import shutil
import sysconfig
from collections.abc import Iterator
from email.parser import HeaderParser
from typing import Any, NamedTuple

from install_tools import fail, normalize, step

# Folders that wheels ship by mistake, or that are of no use to a call.
NOT_FOR_IMPORT = frozenset(("benchmarks", "bin", "conftest", "doc", "docs", "examples", "setup", "test", "tests"))
# For a Python that runs with no wrapper, as a script or a child does. It then gives way to any other of its name.
SITE_HOOK = """import os, site, sys
_own = os.path.dirname(__file__)
site._handler_packages = os.path.dirname(_own)
site.addsitedir(site._handler_packages)
sys.path[:] = [entry for entry in sys.path if entry != _own]
_this = sys.modules.pop(__name__)
try:
    import sitecustomize
except ModuleNotFoundError as error:
    sys.modules[__name__] = _this
    if error.name != __name__:
        raise
"""


class Distribution(NamedTuple):
    name: str
    version: str
    files: list[str]


def distributions(folder: str) -> Iterator[Distribution]:
    for info in sorted(glob.glob(os.path.join(glob.escape(folder), "*.dist-info"))):
        with open(f"{info}/METADATA", encoding="utf-8", errors="replace") as file:
            metadata = HeaderParser().parse(file)
        name = normalize(metadata["Name"])
        if os.path.exists(f"{info}/direct_url.json"):
            fail(f"a package needs {name} from a URL or a path, and only a registry's packages are accepted")
        with open(f"{info}/RECORD", encoding="utf-8", errors="replace", newline="") as file:
            yield Distribution(name, metadata["Version"], [row[0] for row in csv.reader(file) if row])


def add_missing(source: str, folder: str) -> None:
    """Moves over the packages that the folder lacks, and leaves every file of those that it has as it is."""
    present = {each.name for each in distributions(folder)}
    for each in list(distributions(source)):
        for name in [] if each.name in present else map(os.path.normpath, each.files):
            old, new = os.path.join(source, name), os.path.join(folder, name)
            if not name.startswith(("/", "..")) and os.path.isfile(old) and not os.path.lexists(new):
                os.makedirs(os.path.dirname(new), exist_ok=True)
                os.rename(old, new)


def remove_backports(folder: str) -> None:
    """The folder comes before the standard library, which an old backport such as `typing` would then hide."""
    standard = {name.removesuffix(".py") for name in os.listdir(sysconfig.get_path("stdlib"))} - {"site-packages"}
    for entry in list(os.scandir(folder)):
        if entry.name.removesuffix(".py") in standard:
            (shutil.rmtree if entry.is_dir() else os.remove)(entry.path)


def add_site_hook(folder: str) -> None:
    if glob.glob(os.path.join(glob.escape(folder), "*.pth")):
        os.mkdir(f"{folder}/.site")
        with open(f"{folder}/.site/sitecustomize.py", "w", encoding="utf-8") as file:
            file.write(SITE_HOOK)


def describe(folder: str, requested: set[str]) -> dict[str, Any]:
    resolved: dict[str, str] = {}
    native: dict[str, list[str]] = {}
    modules: set[str] = set()
    for name, version, files in distributions(folder):
        code = [path for path in files if path.endswith((".py", ".so"))]
        tops = {top for path in code if (top := path.partition("/")[0].partition(".")[0]).isidentifier()}
        resolved[name] = version
        if any(path.endswith(".so") for path in code):
            native[name] = sorted(tops)
        if name in requested:
            modules.update(top for top in tops - NOT_FOR_IMPORT if not top.startswith("_"))
    return {"resolved": resolved, "native": native, "modules": sorted(modules)}


def compile_modules(folder: str) -> None:
    """Calls cannot write here, so each would otherwise compile what it imports."""
    step("compiling")
    # The files never change, and their times may, as in a container's layers.
    mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
    tests = re.compile(re.escape(folder) + "/.*/tests/")
    compileall.compile_dir(folder, rx=tests, quiet=2, force=True, invalidation_mode=mode)
