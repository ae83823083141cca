"""One call of a handler, from input JSON to the frame that ends it, for both runtimes.

A runtime makes a `Handler` for a source and calls `Handler.call` for each input.
"""

from __future__ import annotations

import sys
from _io import BufferedRandom, BufferedWriter, TextIOWrapper
from time import monotonic

from _handler_context import Context
from _handler_load import (
    MODULE_NAME,
    ORIGINAL_BUILTINS,
    Function,
    LoadError,
    create_module,
    find_handler,
    import_standard,
    set_environment,
    use_handlers_builtins,
    use_original_builtins,
    without_neighbours,
)
from _handler_values import InvalidOutput, dump, parse

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable
    from types import ModuleType
    from typing import Any

__builtins__ = ORIGINAL_BUILTINS
_HAS_VARARGS = 0x04
_DICT_AS_OBJECT = "'dict' object has no attribute"
_BUFFERED_FILES = frozenset((BufferedRandom, BufferedWriter, TextIOWrapper))


def flush_files(module: ModuleType | None) -> None:
    """Flush the logs and the module's open files, as the process may never reach a normal exit."""
    files: list[Any] = [getattr(sys, name, None) for name in ("stdout", "stderr", "__stdout__", "__stderr__")]
    if module is not None:
        files += [value for value in list(vars(module).values()) if type(value) in _BUFFERED_FILES]
    for file in files:
        try:  # noqa: SIM105 (contextlib is slow to import)
            file.flush()
        except Exception:
            pass  # closed, or not a file


def describe_failure(error: BaseException, filename: str, code_file: str, warnings: list[str]) -> dict[str, Any]:
    """The fields of an `error` frame. `code_file` is the name that the source was compiled under, if it was."""
    try:
        errors = import_standard("_handler_errors")
        fields: dict[str, Any] = without_neighbours(lambda: errors.describe(error, code_file or filename, warnings))
        if code_file and fields.get("traceback"):
            fields["traceback"] = fields["traceback"].replace(code_file, filename)
    except BaseException:  # the handler broke the standard library, or left no memory or descriptors
        kinds: dict[type, str] = {InvalidOutput: "invalid_output", LoadError: "load"}
        message = " ".join(argument for argument in error.args if type(argument) is str)
        return {"kind": kinds.get(type(error), "exception"), "type": type(error).__name__, "message": message[:1000]}
    return fields


def report_uncaught(error: BaseException, fields: dict[str, Any]) -> None:
    """Print a failure as the interpreter would."""
    try:
        if sys.excepthook is sys.__excepthook__ or isinstance(error, (LoadError, InvalidOutput)):
            sys.stderr.write(fields.get("traceback") or f"{fields.get('type', 'Error')}: {fields['message']}\n")
        else:
            sys.excepthook(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
    except BaseException:
        pass  # the frame still carries the error


def end_interpreter() -> None:
    """Wait for threads and run exit hooks, as Python does when a program ends."""
    if "threading" in sys.modules:
        sys.modules["threading"]._shutdown()
    if "atexit" in sys.modules:
        sys.modules["atexit"]._run_exitfuncs()


class Handler:
    """A source, loaded by its first call and kept for later ones.

    `call_host` takes the payload of a `call` frame and gives that of its `reply`.
    `new_loop` makes the event loop for an async handler, by default asyncio's own.
    `warnings` holds those of the last call, and `awaited` is what an async handler returned.
    """

    def __init__(
        self, source: bytes, call_host: Callable[[bytes], bytes], new_loop: Callable[[], Any] | None = None
    ) -> None:
        self._source = source
        self._call_host = call_host
        self._new_loop = new_loop
        self._loop: Any = None
        self._module: ModuleType | None = None
        self._function: Callable[..., Any] | None = None
        self._style = "handler"
        self._parameters = 1
        self._parameter_warnings: list[str] = []
        self._variables: dict[str, str] = {}
        self._code_file = ""
        self._typed: Any = None
        self.warnings: list[str] = []
        self.awaited: object = None

    def call(self, input_json: bytes, settings: dict[str, Any]) -> tuple[str, bytes]:
        """Give the tag and payload of the frame that ends the call. Only `SystemExit` passes through."""
        self.warnings = []
        is_plain = settings.get("style") == "plain" and not settings.get("describe")
        try:
            value = self._invoke(input_json, settings)
            return "result", dump(value, settings.get("nan_null", False), self._style, self.warnings)
        except BaseException as error:
            use_original_builtins()
            if isinstance(error, SystemExit):
                raise
            fields = describe_failure(error, settings["filename"], self._code_file, self.warnings)
            if self._function and not settings.get("typed") and fields["message"].startswith(_DICT_AS_OBJECT):
                fields["hint"] = _hint_for_unbuilt_input(self._function)
            if is_plain:
                report_uncaught(error, fields)
            return "error", dump(fields)
        finally:
            if is_plain:
                end_interpreter()
            flush_files(self._module)

    def _invoke(self, input_json: bytes, settings: dict[str, Any]) -> object:
        deadline = monotonic() + (settings.get("timeout_ms") or 0) / 1000
        variables = settings.get("env")
        if variables and variables != self._variables:
            if self._module is not None:
                use_original_builtins()
            set_environment(variables)
            self._variables = variables
        arguments = [parse(input_json)]
        function = self._function or self._load(settings)
        if settings.get("describe"):
            return import_standard("_handler_typed").describe(function, self._style, self.warnings)
        if settings.get("typed"):
            self._typed = self._typed or import_standard("_handler_typed").TypedInput(function, self._style)
            context = Context(settings, deadline, self._call_host)
            arguments = [self._typed.build(arguments[0], context.call, self.warnings)]
        self.warnings += self._parameter_warnings
        named = {}
        if self._style == "named":
            context = Context(settings, deadline, self._call_host)
            arguments, named = import_standard("_handler_arguments").by_name(
                function, *arguments, context, self.warnings
            )
        elif self._parameters == 2:
            arguments.append(Context(settings, deadline, self._call_host))
        elif self._parameters == 0:
            arguments.clear()
        use_handlers_builtins()
        value = function(*arguments, **named)
        return self._wait_for(value) if hasattr(type(value), "__await__") else value

    def _load(self, settings: dict[str, Any]) -> Callable[..., Any]:
        self._module, code = create_module(self._source, settings, MODULE_NAME)
        self._code_file = code.co_filename
        use_handlers_builtins()
        exec(code, self._module.__dict__)
        function, self._style = find_handler(self._module, settings.get("style"), settings.get("entry"))
        if self._style == "lambda":
            self._parameters = 2
        elif self._style == "handler":
            self._parameters = _count_parameters(function, self._parameter_warnings)
        self._function = function
        return function

    def _wait_for(self, awaitable: Awaitable[object]) -> object:
        # One loop serves every call, so clients made in one still work in the next. Leftover tasks are not awaited.
        if self._loop is None or self._loop.is_closed():
            asyncio = import_standard("asyncio")
            self._loop = self._new_loop() if self._new_loop else _default_loop(asyncio)
            asyncio.set_event_loop(self._loop)
        use_handlers_builtins()
        self.awaited = awaitable
        return self._loop.run_until_complete(awaitable)


def _hint_for_unbuilt_input(function: Any) -> Any:
    try:
        return import_standard("_handler_typed").hint_for_unbuilt_input(function)
    except BaseException:
        return None  # the failure itself must still be told


def _count_parameters(function: Any, warnings: list[str]) -> int:
    """How many of the input and the context a handler takes. The usual shapes need no further module."""
    is_simple = type(function) is Function and not function.__code__.co_flags & _HAS_VARARGS
    count: int
    if is_simple and (function.__code__.co_argcount < 2 or not function.__defaults__):
        count = min(function.__code__.co_argcount, 2)
    else:
        count = import_standard("_handler_arguments").count(function, is_simple, warnings)
    return count


def _default_loop(asyncio: Any) -> Any:
    if sys.version_info < (3, 10):  # there, a lock or queue made at load time is bound to the implicit loop
        try:
            if not asyncio.get_event_loop().is_closed():
                return asyncio.get_event_loop()
        except RuntimeError:
            pass
    return asyncio.new_event_loop()


def exit_code(request: SystemExit) -> int:
    """The status that the interpreter would give for `sys.exit(...)`, with its message printed likewise."""
    if request.code is None:
        return 0
    if isinstance(request.code, int):
        return request.code & 0xFF
    print(request.code, file=sys.stderr)
    return 1
