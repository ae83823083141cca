"""The handler that prepares a set of packages for the embedded interpreter: compiles it, or tries to import it."""

import importlib
import os
import py_compile
import traceback
from importlib.util import cache_from_source
from typing import Any


def compile_modules(folder: str) -> None:
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != "tests"]
        for path in (os.path.join(parent, name) for name in files if name.endswith(".py")):
            mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
            py_compile.compile(path, cache_from_source(path), invalidation_mode=mode, quiet=2)


def find_native_failure(modules: list[str], native: list[str]) -> str | None:
    """The first of the `native` modules that keeps one of `modules` from loading."""
    for module in modules:
        try:
            importlib.import_module(module)
        except BaseException as error:
            involved: list[str] = []
            cause: BaseException | None = error
            while cause is not None:
                if isinstance(cause, ImportError):
                    involved += [
                        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(cause.__traceback__)
                    ]
                    involved.append(cause.name or "")
                cause = cause.__context__
            for name in involved:
                if name.partition(".")[0] in native:
                    return name.partition(".")[0]
    return None


def handler(task: dict[str, Any]) -> str | None:
    if "compile" in task:
        compile_modules(task["compile"])
        return None
    return find_native_failure(task["import"], task["native"])
