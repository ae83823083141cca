"""What cells find that a plain Python lacks: some built-ins, and changes to libraries as they are imported."""

from __future__ import annotations

import builtins
import sys

from _handler_cell_display import display
from _handler_cell_imports import load, with_standard_library
from _handler_cell_run import remember_sources
from _handler_load import ORIGINAL_BUILTINS, _search_first, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

__builtins__ = ORIGINAL_BUILTINS
_real_input = input
# Spawned workers get the sandbox's semaphores, but none of the cells' code.
_WORKER_PROGRAM = (b"", "<cell>", "__main__")
# A library's module, and the module and function of ours that adapt it.
_ADAPTERS = {
    "matplotlib.figure": ("_handler_cell_figures", "adapt_figure"),
    "matplotlib.pyplot": ("_handler_cell_figures", "adapt_pyplot"),
    "pandas": ("_handler_cell_libraries", "adapt_pandas"),
    "PIL.Image": ("_handler_cell_libraries", "adapt_pillow"),
    "plotly.io._renderers": ("_handler_cell_libraries", "adapt_plotly"),
    "IPython.core.display": ("_handler_cell_libraries", "adapt_ipython"),
    "IPython.core.display_functions": ("_handler_cell_libraries", "adapt_ipython"),
}


def _input(prompt: object = "", /) -> str:
    """Read a line from a `sys.stdin` that the cell has set. There is no other to read from."""
    if sys.stdin is sys.__stdin__:
        raise EOFError("input() cannot be answered, as a cell has no standard input. Put the value in the code.")
    return _real_input(prompt)


def _adapt_pools(multiprocessing: Any) -> None:
    if hasattr(multiprocessing, "context"):  # and so is not the user's own module
        # Only a fork has the functions that cells define. Python 3.14 has another default.
        multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")
        with_standard_library(lambda: load("_handler_pools").adapt(*_WORKER_PROGRAM))


def _adapter(module: str, function: str) -> Callable[[Any], None]:
    return lambda library: getattr(load(module), function)(library)


def install_hooks() -> None:
    _search_first("")
    for names in (vars(builtins), ORIGINAL_BUILTINS):
        names.update(display=display, input=_input)
    when_imported("linecache", remember_sources)
    when_imported("multiprocessing", _adapt_pools)
    for name in ("joblib.externals.loky.backend.spawn", "loky.backend.spawn"):
        when_imported(name, lambda spawn: load("_handler_pools").adapt_loky(spawn, *_WORKER_PROGRAM))
    for name, adapter in _ADAPTERS.items():
        when_imported(name, _adapter(*adapter))
