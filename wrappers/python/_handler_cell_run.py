"""Compiles a cell and runs it in `__main__`."""

from __future__ import annotations

import _ast
import builtins
import sys

from _handler_cell_imports import load
from _handler_load import ORIGINAL_BUILTINS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

__builtins__ = ORIGINAL_BUILTINS
_FUTURE_FLAGS = 0x400000 | 0x1000000  # the two features that are still optional
COROUTINE_FLAG = 0x80
_NEED_A_LOOP = frozenset(("create_task", "ensure_future", "get_running_loop"))
_START_A_LOOP = frozenset(("run", "run_until_complete", "run_forever"))

main_module = type(sys)("__main__")
namespace = vars(main_module)
namespace["__builtins__"] = builtins
_FIRST_NAMES = dict(namespace)
sources: dict[str, list[str]] = {}
_linecaches: list[Any] = []
_flags = _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT


def reset_namespace() -> None:
    namespace.clear()
    namespace.update(_FIRST_NAMES)


def remember_sources(linecache: Any, *filenames: str) -> None:
    """With no modification time, an entry is never checked against a file."""
    if hasattr(linecache, "cache"):
        _linecaches[:] = [linecache]
        for filename in filenames or sources:
            linecache.cache[filename] = (0, None, sources[filename], filename)


def _remember(source: str, filename: str) -> None:
    sources[filename] = [line + "\n" for line in source.removesuffix("\n").split("\n")]
    for linecache in _linecaches:
        remember_sources(linecache, filename)


def parse(source: str, filename: str, mode: str = "exec") -> Any:
    return compile(source, filename, mode, _flags | _ast.PyCF_ONLY_AST, dont_inherit=True)


def _compile(tree: Any, filename: str, mode: str) -> CodeType:
    global _flags
    code: CodeType = compile(tree, filename, mode, _flags, dont_inherit=True)
    _flags |= code.co_flags & _FUTURE_FLAGS
    return code


def _gives_value(tree: Any, source: str) -> bool:
    if not tree.body or type(last := tree.body[-1]) is not _ast.Expr:
        return False
    line: str = source.split("\n")[last.end_lineno - 1]  # type: ignore[operator]
    return not line.encode()[last.end_col_offset :].lstrip().startswith(b";")


def _needs_loop(codes: list[CodeType]) -> bool:
    """A cell that starts a task need not await anything."""
    if any(code.co_flags & COROUTINE_FLAG for code in codes):
        return True
    names = {name for code in codes for name in code.co_names}
    return bool(names & _NEED_A_LOOP) and not names & _START_A_LOOP and ("asyncio" in names or "asyncio" in sys.modules)


def run_python(tree: Any, source: str, filename: str) -> object:
    if "IPython" in source:
        load("_handler_cell_libraries").redirect_imports(tree)
    last = tree.body.pop() if _gives_value(tree, source) else None
    codes = [_compile(tree, filename, "exec")] if tree.body else []
    if last is not None:
        codes.append(_compile(_ast.Expression(last.value), filename, "eval"))
    if _needs_loop(codes):
        return load("_handler_cell_loop").run_on_loop(codes, namespace)
    value = None
    for code in codes:
        value = eval(code, namespace)
    return value


def run_source(source: str, filename: str) -> object:
    """Give the value of the last expression, or None."""
    source = source.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    _remember(source, filename)
    namespace.pop("__warningregistry__", None)  # it knows lines by their number alone
    try:
        tree = parse(source, filename)
    except SyntaxError:
        tree = None
    if tree is not None:
        return run_python(tree, source, filename)
    # Commands, magics and an indented cell are never valid Python, so valid Python is never rewritten.
    source = load("_handler_cell_syntax").dedent(source)
    _remember(source, filename)
    return load("_handler_cell_magics").run_cell(source, filename)
