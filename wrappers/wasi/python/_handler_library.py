"""Keeps the standard library inside the snapshot, so that an engine is one file and an import opens none."""

from __future__ import annotations

import os
import sys
import zlib
from collections.abc import Iterable, Sequence
from importlib.abc import SourceLoader
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from types import ModuleType

from _handler_load import stems_in

# These need a screen, a terminal or another process.
_LEFT_OUT = frozenset(("antigravity", "curses", "ensurepip", "idlelib", "tkinter", "turtle", "turtledemo", "venv"))


class Library(SourceLoader):
    """Finds and loads the modules that `folder` held at boot."""

    def __init__(self, folder: str) -> None:
        self._paths: dict[str, str] = {}
        self._sources: dict[str, bytes] = {}
        self._shadowed: set[str] = set()
        self._add(folder, "")

    def _add(self, folder: str, package: str) -> None:
        for entry in list(os.scandir(folder)):
            stem, extension = os.path.splitext(entry.name)
            if package + stem in _LEFT_OUT:
                continue
            if entry.is_dir():
                self._add(entry.path, f"{package}{entry.name}.")
            elif extension == ".py":
                self._paths[package[:-1] if stem == "__init__" else package + stem] = entry.path
                with open(entry.path, "rb") as file:
                    self._sources[entry.path] = zlib.compress(file.read(), 1)

    def give_way_to(self, folders: Iterable[str], keep: frozenset[str]) -> None:
        """Let the user's modules hide those of the same name, as they would had ours not been imported already."""
        for folder in folders:
            try:
                names = set(stems_in(folder))
            except OSError:
                continue
            for name in (names & self._paths.keys()) - keep:
                spec = PathFinder.find_spec(name, [folder])
                if spec is not None and spec.origin is not None:
                    self._shadowed.add(name)
        if self._shadowed:
            for name in [name for name in sys.modules if name.partition(".")[0] in self._shadowed]:
                del sys.modules[name]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._paths:
            return None
        if name.partition(".")[0] in self._shadowed and PathFinder.find_spec(name, path):
            return None
        return spec_from_file_location(name, self._paths[name], loader=self)

    def get_filename(self, fullname: str) -> str:
        if fullname not in self._paths:
            raise ImportError(f"{fullname} is not in the standard library", name=fullname)
        return self._paths[fullname]

    def get_data(self, path: str) -> bytes:
        if path not in self._sources:
            raise FileNotFoundError(path)
        return zlib.decompress(self._sources[path])

    def install(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        sys.path.clear()
        sys.path_importer_cache.clear()
        # Tracebacks ask a module's loader for its lines.
        for name, module in sys.modules.items():
            if name in self._paths and module.__spec__ is not None and module.__spec__.has_location:
                module.__loader__ = module.__spec__.loader = self
