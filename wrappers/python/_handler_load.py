"""Loads a source as a real module and finds its handler, for both runtimes."""

from __future__ import annotations

import builtins
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import CodeType, ModuleType
    from typing import Any

_builtins = vars(builtins)
# The modules that every call runs take these as their own. Looking for replaced ones instead would write to, and
# so copy, every page of a fork that holds a built-in.
ORIGINAL_BUILTINS: Any = dict(_builtins)
__builtins__ = ORIGINAL_BUILTINS
_replaced_builtins: dict[str, object] = {}

# A fixed name, since a file's own stem may be that of a module it imports.
MODULE_NAME = "__handler__"
Function = type(lambda: None)
# The names that each style looks for, in order.
_ENTRY_POINTS = {
    None: ("handler", "lambda_handler"),
    "lambda": ("lambda_handler", "handler"),
    "named": ("main", "handler"),
}
_WARNING_LEVEL = 30
_user_folders: list[str] = []
_first_path = list(sys.path)
# The names in a folder, joined by `/`, if the host has listed it.
_listings: dict[str, str] = {}


class LoadError(Exception):
    """The source does not compile (see `__cause__`), or has no handler."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.hint = hint


class _ImportWatcher:
    """A finder that runs a callback once a module has loaded, so that a call pays only for what it imports."""

    def __init__(self) -> None:
        self.callbacks: dict[str, Callable[[Any], None]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.callbacks:
            return None
        specs = (
            each.find_spec(name, path) for each in sys.meta_path if each is not self and hasattr(each, "find_spec")
        )
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        callbacks = self.callbacks

        class Notifier:
            def __getattr__(self, attribute: str) -> Any:
                return getattr(loader, attribute)

            def exec_module(self, module: Any) -> None:
                module.__loader__ = module.__spec__.loader = loader
                loader.exec_module(module)
                if name in callbacks:
                    callbacks.pop(name)(module)

        spec.loader = Notifier()  # type: ignore[assignment]
        return spec


_watcher = _ImportWatcher()


def when_imported(name: str, callback: Callable[[Any], None]) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
        return
    _watcher.callbacks[name] = callback
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


def use_original_builtins() -> None:
    """Set aside any built-ins that the handler replaced, before the standard library runs for us."""
    if _builtins != ORIGINAL_BUILTINS:
        for name, original in ORIGINAL_BUILTINS.items():
            if _builtins.get(name, original) is not original:
                _replaced_builtins[name] = _builtins[name]
        _builtins.update(ORIGINAL_BUILTINS)


def use_handlers_builtins() -> None:
    if _replaced_builtins:
        _builtins.update(_replaced_builtins)
        _replaced_builtins.clear()


def without_neighbours(work: Callable[[], Any]) -> Any:
    """Run code of ours, whose imports must not depend on files beside the handler or on its changes to `sys.path`."""
    path = sys.path
    sys.path = [entry for entry in dict.fromkeys(path + _first_path) if entry not in _user_folders]
    try:
        return work()
    finally:
        sys.path = path


def import_standard(name: str) -> Any:
    """Give a module that is about to run for us."""
    use_original_builtins()
    return sys.modules.get(name) or without_neighbours(lambda: __import__(name))


def _search_first(folder: str) -> None:
    if folder not in sys.path:
        sys.path.insert(0, folder)
        _user_folders.append(folder)


def _search_last(folder: str) -> None:
    if folder not in sys.path and os.path.isdir(folder):
        # In last place it hides no module that is loaded, so a path that watches for that need not list it.
        list.append(sys.path, folder)
        _user_folders.append(folder)


def stems_in(folder: str) -> list[str]:
    """The names in a folder, without their extensions."""
    if folder in _listings:
        return _listings[folder].split("/")
    return [name.partition(".")[0] for name in os.listdir(folder or ".")]


def note_listing(settings: dict[str, Any]) -> None:
    if "folder_names" in settings:
        _listings[settings["module_dir"]] = settings["folder_names"]


def set_environment(variables: dict[str, str]) -> None:
    """Set variables, and act on those that the interpreter only reads as it starts."""
    os.environ.update(variables)
    if "TZ" in variables and hasattr(time, "tzset"):
        time.tzset()
    for folder in reversed(variables.get("PYTHONPATH", "").split(os.pathsep)):
        if folder:
            _search_first(os.path.abspath(folder))


def create_module(source: bytes, settings: dict[str, Any], name: str) -> tuple[ModuleType, CodeType]:
    """Compile the source and register an empty module for it to run in."""
    filename = own_file = settings["filename"]
    if settings.get("copy_source"):
        filename, own_file = import_standard("_handler_files").copy_source(source, filename)

    def let_loggers_decide(logging: Any) -> None:
        # With no handler set up, Python drops all below WARNING, whatever level a logger was given.
        if getattr(logging, "lastResort", None):
            is_program = name == "__main__" or settings.get("style") == "plain"
            logging.lastResort.level = _WARNING_LEVEL if is_program else 0

    def remember_lines(linecache: Any) -> None:
        # The file itself may be out of reach. With no modification time, the entry is never checked against it.
        if hasattr(linecache, "cache"):
            lines = [line.decode() + "\n" for line in source.splitlines()]
            linecache.cache[filename] = (len(source), None, lines, filename)

    when_imported("linecache", remember_lines)
    when_imported("logging", let_loggers_decide)
    try:
        code = compile(source.decode(), filename, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, OverflowError) as error:
        if isinstance(error, SyntaxError):
            error.filename = settings["filename"]
        raise LoadError(str(error)) from error
    if settings.get("path_files"):
        import_standard("_handler_files").apply_path_files(settings["packages"])
    folder = settings.get("module_dir")
    if folder and settings.get("project"):
        own_file = os.path.join(folder, os.path.basename(filename))
        import_standard("_handler_folder").search_without_listing(folder)
        note_listing(settings)
        _search_last(os.path.join(folder, "src"))  # as an editable install of the project would have it
    if folder:
        _search_first(folder)
    sys.argv = [own_file]
    sys.dont_write_bytecode = True  # a __pycache__ would count among the call's files
    module = sys.modules[name] = type(sys)(name)
    if name == "__main__" and "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = module  # the name that `multiprocessing`, loaded early, gave to our own program
    vars(module).update(__file__=own_file, __builtins__=sys.modules["builtins"])
    if folder and name == MODULE_NAME:
        import_standard("_handler_folder").make_package(folder, module)
        if settings.get("project") and os.path.basename(own_file) == "handler.py":
            sys.modules["handler"] = module  # a neighbour's `import handler` would otherwise run it again
    return module, code


def find_handler(module: ModuleType, style: str | None, entry: str | None) -> tuple[Callable[..., Any], str]:
    """Give the function to call, and its style."""
    names, wanted = vars(module), (entry,) if entry else _ENTRY_POINTS.get(style, ("handler",))
    hint = f"define `def {entry or 'handler'}(input):`"
    for name in wanted:
        if callable(names.get(name)):
            return names[name], style or ("lambda" if name == "lambda_handler" else "handler")
        if name in names:
            raise LoadError(f"`{name}` is of type {type(names[name]).__name__}, not a function", hint)
    functions = [
        f"`{name}`" for name, value in names.items() if type(value) is Function and value.__module__ == module.__name__
    ]
    owner = os.path.basename(names.get("__file__") or "the source") if entry else "the source"
    missing = f"{owner} defines no function named `" + "` or `".join(wanted if style else wanted[:1]) + "`"
    if not functions:
        raise LoadError(missing, hint)
    hint = (
        "name one of those as the entry" if entry else f"rename the entry point, or add `handler = {functions[-1][1:]}"
    )
    raise LoadError(f"{missing}, only {', '.join(functions[:10])}", hint)
