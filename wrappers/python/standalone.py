#!/usr/bin/env python3
"""Runs one Python handler: JSON on stdin, JSON on stdout, logs on stderr. Made by `handler wrapper python`.

    echo '{"source": "def handler(input): return input", "input": 1}' | python3 wrapper.py
    echo '{"n": 1}' | python3 wrapper.py my_handler.py

A failure prints {"error": {"kind", "message", ...}} and exits 1, or 2 for a bad request.
Nothing here confines the handler or limits its time.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

SOURCES: dict[str, str] = {}

# The modules go here.


class EmbeddedModules:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in SOURCES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(SOURCES[module.__name__], f"{module.__name__}.py", "exec"), vars(module))


if __name__ == "__main__":
    if sys.path and sys.path[0] in ("", os.path.dirname(os.path.realpath(sys.argv[0]))):
        del sys.path[0]  # files beside the wrapper are not the handler's modules
    sys.meta_path.insert(0, EmbeddedModules())
    __import__("_handler_standalone").main()
