"""Keeps the interpreter's imports apart from the user's modules, and lets cells see packages that came later."""

from __future__ import annotations

import os
import sys

from _handler_load import ORIGINAL_BUILTINS, use_handlers_builtins, use_original_builtins

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

__builtins__ = ORIGINAL_BUILTINS
_LIBRARY = os.path.dirname(os.__file__)
_OWN_PATH = [entry for entry in sys.path if entry.startswith(_LIBRARY) and "-packages" not in entry[len(_LIBRARY) :]]
_OWN_PATH.append(os.path.dirname(__file__))
_standard_names: set[str] = set()
_loaded: dict[str, Any] = {}
# Each folder of packages, and which folder its link led to when we last looked.
_packages: dict[str, tuple[int, int] | None] = {
    os.path.abspath(folder): None for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder
}


def _with_parts(tops: set[str]) -> list[str]:
    return [name for name in list(sys.modules) if name.partition(".")[0] in tops] if tops else []


def _is_users(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return isinstance(file, str) and not file.startswith(_LIBRARY)


def with_standard_library(work: Callable[[], Any]) -> Any:
    """Run code of ours, which must get the real `token` or `random` even if the user has imported their own."""
    if not _standard_names:
        _standard_names.update(name.partition(".")[0] for name in os.listdir(_LIBRARY))
    path, before = sys.path, _standard_names.intersection(sys.modules)
    users = set(filter(_is_users, before))
    hidden = {name: sys.modules[name] for name in _with_parts(users)}
    try:
        use_original_builtins()
        for name in hidden:
            del sys.modules[name]
        sys.path = _OWN_PATH + path
        return work()
    finally:
        sys.path = path
        new = _standard_names.intersection(sys.modules) - before
        for name in _with_parts(users | {name for name in new if os.path.exists(f"{name}.py")}):
            del sys.modules[name]
        sys.modules.update(hidden)
        use_handlers_builtins()


def load(name: str) -> Any:
    """A module of ours or of the standard library, imported when it is first needed."""
    if name not in _loaded:
        _loaded[name] = with_standard_library(lambda: __import__(name))
    return _loaded[name]


def refresh_packages() -> None:
    """Forget failed look-ups. `importlib.invalidate_caches` would import `importlib.metadata`, which is slow."""
    for entry, finder in list(sys.path_importer_cache.items()):
        if finder is None or not entry.startswith("/"):
            sys.path_importer_cache.pop(entry, None)
        elif hasattr(finder, "_path_mtime") and hasattr(finder, "invalidate_caches"):
            finder.invalidate_caches()
    for folder, known in _packages.items():
        try:
            status = os.stat(folder)
        except OSError:
            continue
        if known != (status.st_dev, status.st_ino):
            _packages[folder] = (status.st_dev, status.st_ino)
            _take_up(folder, is_first=known is None)


def _take_up(folder: str, is_first: bool) -> None:
    namespace_path = getattr(sys.modules.get("_frozen_importlib_external"), "_NamespacePath", None)
    if not is_first or "importlib.metadata" in sys.modules:
        with_standard_library(load("importlib").invalidate_caches)
    elif namespace_path is not None and hasattr(namespace_path, "_epoch"):
        namespace_path._epoch += 1
    site = sys.modules["site"]
    # Python reads `.pth` files only in `site-packages`. The first set's `sitecustomize` may have read these.
    if os.path.isdir(folder) and not (is_first and vars(site).get("_handler_packages") == folder):
        site.addsitedir(folder)
