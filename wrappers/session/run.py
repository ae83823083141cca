"""Runs the code on descriptor 3 as a script, and prints the value of its last expression."""

import ast
import linecache
import sys
import types

FILE = "<code>"
ALLOW_AWAIT = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
COROUTINE = 0x80


def compile_parts(source: str) -> "list[types.CodeType]":
    """The statements, and then the last expression if there is one."""
    tree = ast.parse(source, FILE)
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, ast.Expr):
        return [compile(tree, FILE, "exec", ALLOW_AWAIT)]
    tree.body.pop()
    return [compile(tree, FILE, "exec", ALLOW_AWAIT), compile(ast.Expression(last.value), FILE, "eval", ALLOW_AWAIT)]


async def run_async(parts: "list[types.CodeType]", scope: "dict[str, object]") -> object:
    value = None
    for part in parts:
        value = eval(part, scope)
        if part.co_flags & COROUTINE:
            value = await value
    return value


def run(source: str, scope: "dict[str, object]") -> object:
    parts = compile_parts(source)
    if any(part.co_flags & COROUTINE for part in parts):
        import asyncio

        return asyncio.run(run_async(parts, scope))
    value = None
    for part in parts:
        value = eval(part, scope)
    return value


def report(error: BaseException) -> None:
    """Prints a traceback that starts at the user's code."""
    import traceback

    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != FILE:
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)


def main() -> None:
    with open(3, encoding="utf-8-sig") as file:
        source = file.read()
    linecache.cache[FILE] = (len(source), None, source.splitlines(keepends=True), FILE)
    # Modules in the current folder import, and classes pickle, as they do for `python -c`.
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = ""
    sys.argv = ["-c"]
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        value = run(source, vars(module))
        if value is not None:
            print(repr(value))
    except (Exception, KeyboardInterrupt) as error:
        report(error)
        sys.exit(1 if isinstance(error, Exception) else 130)


main()
