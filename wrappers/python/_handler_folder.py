"""The folder that a handler lies in: a package for its relative imports, and searched without being listed."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

PACKAGE = "__app__"
_machinery: Any = sys.modules["_frozen_importlib"]
_external: Any = sys.modules["_frozen_importlib_external"]


class _Package:
    """Finds the package at its first use, and gives the running handler to a module that imports it from there."""

    def __init__(self, folder: str, handler: ModuleType) -> None:
        self.folder, self._handler = folder, handler
        self._own_name = f"{PACKAGE}.{os.path.splitext(os.path.basename(str(handler.__file__)))[0]}"

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        spec: Any = None
        if name == PACKAGE:
            first = os.path.join(self.folder, "__init__.py")
            spec = _external.spec_from_file_location(name, first) if os.path.isfile(first) else None
            spec = spec or _machinery.ModuleSpec(name, None)
            spec.submodule_search_locations = [self.folder]
        # An `__init__.py` that imports the handler expects all of it, and so gets a copy of its own.
        elif name == self._own_name and not getattr(sys.modules[PACKAGE].__spec__, "_initializing", False):
            spec = _machinery.ModuleSpec(name, self)
        return spec  # type: ignore[no-any-return]

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self._own_name] = self._handler


def make_package(folder: str, handler: ModuleType) -> None:
    """Let the handler import its neighbours as `from . import helpers`."""
    handler.__package__ = PACKAGE
    sys.meta_path.insert(0, _Package(folder, handler))


class _Entries:
    """Stands in for a finder's list of a folder, which takes longer to make than a small call does."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def __contains__(self, name: str) -> bool:
        return os.access(f"{self._folder}/{name}", os.F_OK)


def search_without_listing(root: str) -> None:
    def finder_for(folder: str) -> Any:
        if not f"{folder}/".startswith(f"{root}/") or not os.path.isdir(folder):
            raise ImportError(folder)
        finder = _external.FileFinder(folder, *_external._get_supported_file_loaders())
        finder._path_cache, finder._fill_cache = _Entries(folder), lambda: None
        return finder

    sys.path_hooks.insert(0, finder_for)
