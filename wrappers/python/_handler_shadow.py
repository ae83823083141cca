"""Lets a user's module win over one of the same name that was loaded before the call, as it would on a cold start."""

from __future__ import annotations

import os
import sys

from _handler_load import MODULE_NAME, ORIGINAL_BUILTINS, stems_in
from _handler_origins import find_on_path, spec_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

__builtins__ = ORIGINAL_BUILTINS
# The top-level modules that were loaded early, and the folders that they were looked for in.
_early: set[str] = set()
_searched: list[str] = []


def _names_in(folder: str) -> set[str]:
    try:
        return _early.intersection(stems_in(folder))
    except (OSError, ValueError):
        return set(_early) if os.path.exists(folder) or ".zip/" in folder else set()  # an archive


def _is_imported(name: str) -> bool:
    """Whether the source has already imported it, in which case a cold start would keep it too."""
    module = sys.modules[name]
    programs = (sys.modules.get(program) for program in (MODULE_NAME, "__main__"))
    return any(value is module for program in programs for value in list(getattr(program, "__dict__", {}).values()))


def _give_way(path: Iterable[object]) -> None:
    folders = list(dict.fromkeys(entry for entry in path if isinstance(entry, str)))
    is_same_order = [folder for folder in folders if folder in _searched] == _searched
    changed = [folder for folder in folders if not is_same_order or folder not in _searched]
    for name in {name for folder in changed for name in _names_in(folder)}:
        loaded = spec_of(sys.modules.get(name))
        if loaded is None or not loaded.has_location:
            continue  # built in or frozen, and so found before any folder
        found = find_on_path(name, folders)
        if found is not None and found.has_location and found.origin != loaded.origin and not _is_imported(name):
            _early.discard(name)
            for each in [each for each in sys.modules if each == name or each.startswith(f"{name}.")]:
                del sys.modules[each]


def _noticing(change: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: list[str], *arguments: Any) -> Any:
        result = change(self, *arguments)
        if self is sys.path:
            _give_way(self)
        return result

    return method


class _SearchPath(list[str]):
    """`sys.path`, as a list that notices changes. An import that finds its module loaded runs no hook of ours."""

    append = _noticing(list.append)
    extend = _noticing(list.extend)
    insert = _noticing(list.insert)
    reverse = _noticing(list.reverse)
    __iadd__ = _noticing(list.__iadd__)
    __setitem__ = _noticing(list.__setitem__)

    def __radd__(self, first: object) -> Any:
        """`[folder] + sys.path` is taken to be the next `sys.path`."""
        if not isinstance(first, list):
            return NotImplemented
        joined = _SearchPath([*first, *self])
        _give_way(joined)
        return joined

    def __del__(self) -> None:
        """Runs when `sys.path` is bound to another list."""
        if isinstance(getattr(sys, "path", None), list):
            _give_way(sys.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def protect(names: Iterable[str]) -> None:
    """Have these modules give way from now on."""
    _early.update(name for name in names if "." not in name)
    if _early:
        _searched[:] = dict.fromkeys(sys.path)
        if type(sys.path) is list:
            sys.path = _SearchPath(sys.path)
