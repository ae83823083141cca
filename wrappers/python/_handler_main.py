"""The Python wrapper in a process: serves the frames of docs/wrapper-protocol.md on descriptors 3 to 5."""

from __future__ import annotations

import sys

if __name__ == "__main__" and sys.path and __file__.startswith(sys.path[0]):
    sys.path.append(sys.path.pop(0))  # our folder goes last, behind the user's modules

import io
import os
from _thread import allocate_lock
from os import _exit, getpid, write

from _handler_call import Handler, exit_code, flush_files
from _handler_context import HostFunctionError
from _handler_load import (
    MODULE_NAME,
    ORIGINAL_BUILTINS,
    import_standard,
    use_original_builtins,
    when_imported,
    without_neighbours,
)
from _handler_values import dump, parse

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, BinaryIO, NoReturn

__builtins__ = ORIGINAL_BUILTINS
_REQUESTS, _ANSWERS, _STACKS = 3, 4, 5
_ONE_WRITE_BYTES = 65536
_MAX_IMPORTS_BYTES = 128 * 1024
REHEARSALS = 16  # enough for the interpreter to specialise bytecode, which writes to it
_REHEARSAL = (
    (
        b"source",
        b"import os\ndef handler(input, context):\n    print(end='')\n"
        b"    return {'a': [x * 2 for x in input['a']], 'b': f'{input[\"b\"]}!', 'c': len(input) + 0.5}\n",
    ),
    (b"input", b'{"a": [1, 2.5], "b": "text", "c": [true, null]}'),
    (b"run", b'{"id": "", "name": "", "filename": "<rehearsal>", "timeout_ms": 1, "env": {}, "nan_null": false}'),
)


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[write(descriptor, rest) :]


class _Channel:
    def __init__(self, requests: BinaryIO, write_answer: Callable[[bytes], None]) -> None:
        self._requests = requests
        self._write = write_answer
        self.pid = getpid()
        self._turn = allocate_lock()

    def receive(self) -> tuple[bytes, bytes]:
        """The next frame. The process ends with the stream."""
        header = self._requests.readline()
        if not header.endswith(b"\n"):
            _exit(0)
        tag, length = header.split()
        payload = self._requests.read(int(length))
        if len(payload) < int(length):
            _exit(0)
        return tag, payload

    def receive_request(self) -> dict[bytes, bytes]:
        """The frames up to a `run` or a `prepare`."""
        frames: dict[bytes, bytes] = {}
        with self._turn:
            while b"run" not in frames and b"prepare" not in frames:
                tag, payload = self.receive()
                frames[tag] = payload
        return frames

    def _send(self, tag: str, payload: bytes, earlier: bytes = b"") -> None:
        header = b"%b%b %d\n" % (earlier, tag.encode(), len(payload))
        if len(payload) < _ONE_WRITE_BYTES:
            self._write(header + payload)
        else:
            self._write(header)
            self._write(payload)

    def finish(self, tag: str, payload: bytes, imports: bytes | None = None, warnings: list[str] | None = None) -> None:
        if getpid() != self.pid:  # a fork that ran on past the handler's end
            _exit(int(tag == "error"))
        with self._turn:
            if warnings:
                self._send("warnings", dump([each[:1000] for each in dict.fromkeys(warnings)][:20]))
            self._send(tag, payload, b"imports %d\n%b" % (len(imports), imports) if imports else b"")

    def call_host(self, request: bytes) -> bytes:
        if getpid() != self.pid:
            raise HostFunctionError("host functions can only be called from the handler's own process")
        with self._turn:
            self._send("call", request)
            return self.receive()[1]


def support_pools(source: bytes, filename: str, name: str) -> None:
    def adapt() -> None:
        __import__("_handler_pools").adapt(source, filename, name)

    def adapt_loky(spawn: Any) -> None:
        import_standard("_handler_pools").adapt_loky(spawn, source, filename, name)

    when_imported("multiprocessing", lambda _: without_neighbours(adapt))
    for module in ("joblib.externals.loky.backend.spawn", "loky.backend.spawn"):
        when_imported(module, adapt_loky)


def support_early_pools() -> None:
    """For packages that load before the source is known. joblib tests for semaphores as it loads, and keeps them."""

    def adapt() -> None:
        __import__("_handler_pools").adapt_semaphores()

    when_imported("multiprocessing", lambda _: without_neighbours(adapt))


def configure_logs() -> None:
    streams: tuple[Any, ...] = (sys.stdout, sys.stderr)
    for stream in streams:
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", write_through=True)


def _rehearse() -> None:
    """Run a small call, so that the pages a real one touches are already this process's own."""
    frames = b"".join(b"%b %d\n%b" % (tag, len(payload), payload) for tag, payload in _REHEARSAL)
    channel = _Channel(io.BufferedReader(io.BytesIO(frames)), lambda _: None)
    call = channel.receive_request()
    channel.finish(*Handler(call[b"source"], channel.call_host).call(call[b"input"], parse(call[b"run"])))
    sys.modules.pop(MODULE_NAME, None)


def _rehearse_loop(asyncio: Any) -> None:
    for _ in range(REHEARSALS):
        loop = asyncio.SelectorEventLoop()
        # With a name, the task takes no number from those of a call's tasks.
        loop.run_until_complete(asyncio.Task(asyncio.sleep(0), loop=loop, name="rehearsal"))
        loop.close()


class Wrapper:
    """Serves one process's calls. A parent makes it before it forks, and gives it the forker's `narrow`.

    `before_call` is run once, when the first call has come.
    """

    def __init__(self, narrow: Callable[[], int] | None, before_call: list[Callable[[], None]]) -> None:
        requests = open(_REQUESTS, "rb", closefd=False)  # noqa: SIM115 (open for the life of the process)
        self._channel = _Channel(requests, lambda data: write_all(_ANSWERS, data))
        self._narrow = narrow
        self._before_call = before_call
        self._known_modules: set[str] = set()
        self._module_count = 0
        self._replaced: dict[str, str | None] = {}
        self._handler: Handler | None = None
        self._give_stack_on_signal()

    def _give_stack_on_signal(self) -> None:
        """The host asks just before a timeout. `faulthandler` answers even from within native code."""
        try:
            faulthandler, signal = __import__("faulthandler"), __import__("_signal")
        except ImportError:
            return
        signal.signal(signal.SIGURG, self._write_awaits)
        faulthandler.register(signal.SIGURG, _STACKS, all_threads=False, chain=True)

    def _write_awaits(self, *_: object) -> None:
        """A handler that is suspended is on no stack."""
        step: Any = self._handler and self._handler.awaited
        frames = []
        while getattr(step, "cr_frame", None) and not step.cr_running:
            code = step.cr_frame.f_code
            frames.append(f'  File "{code.co_filename}", line {step.cr_frame.f_lineno} in {code.co_name}\n')
            step = step.cr_await
        if frames:
            write(_STACKS, "".join(["Stack (most recent call first):\n", *frames[:-100:-1]]).encode(errors="replace"))

    def warm_up(self) -> None:
        """Once, in a parent."""
        for _ in range(REHEARSALS):
            _rehearse()
        if "asyncio" in sys.modules:
            _rehearse_loop(sys.modules["asyncio"])
        self._note_modules()

    def serve(self) -> NoReturn:
        """Serve calls until the stream ends."""
        status = 70
        try:
            self._channel.pid = getpid()
            self._serve_calls()
        except SystemExit as request:
            status = exit_code(request)
            flush_files(None)
        except BaseException as error:
            write(2, f"handler: the wrapper failed: {error!r}\n".encode(errors="replace"))
        finally:
            _exit(status)

    def _serve_calls(self) -> NoReturn:
        channel, handler = self._channel, None
        while True:
            frames = channel.receive_request()
            if b"prepare" in frames:
                channel.finish("ready", dump(self._prepare(parse(frames[b"prepare"]))))
                continue
            if handler is None and self._narrow is not None and (code := self._narrow()):
                raise OSError(code, f"cannot confine the call to its own folders: {os.strerror(code)}")
            settings = parse(frames[b"run"])
            if settings.get("cwd"):
                os.chdir(settings["cwd"])
            while self._before_call:
                self._before_call.pop()()
            if self._replaced or "call_env" in settings:
                self._set_call_variables(settings.get("call_env", {}))
            if settings.get("script"):
                self._run_script(frames[b"source"], settings)
            self._start_learning(settings)
            if handler is None or b"source" in frames:
                support_pools(frames[b"source"], settings["filename"], MODULE_NAME)
                handler = self._handler = Handler(frames[b"source"], channel.call_host)
            tag, payload = handler.call(frames.pop(b"input", b"{}"), settings)
            channel.finish(tag, payload, self._new_imports(settings), handler.warnings)

    def _set_call_variables(self, variables: dict[str, str]) -> None:
        """These last for one call, so what the last call's replaced comes back first."""
        if self._handler is not None:
            use_original_builtins()
        for name, value in self._replaced.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        self._replaced = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)

    def _prepare(self, task: dict[str, Any]) -> dict[str, Any]:
        ready: dict[str, Any] = {}
        if task.get("import"):
            renewals = __import__("_handler_fresh").before_call
            support_early_pools()
            if task.get("path_files"):
                __import__("_handler_files").apply_path_files(task["packages"])
            ready = __import__("_handler_ahead").import_ahead(task["import"], task.get("packages"))
            self._before_call = renewals()
            self._note_modules()
        if task.get("rehearse"):
            _rehearse()
        return ready

    def _run_script(self, source: bytes, settings: dict[str, Any]) -> NoReturn:
        from _handler_script import run_script

        self._start_learning(settings)
        support_pools(source, settings["filename"], "__main__")
        status, failure = run_script(source, settings)
        if getpid() == self._channel.pid:
            imports = self._new_imports(settings)
            if failure is not None:
                self._channel.finish("error", failure, imports)
            elif imports:
                self._channel.finish("imports", imports)
        _exit(status)

    def _count_modules(self) -> int:
        """Without the source's own, so that only an import changes it."""
        return len(sys.modules) - (MODULE_NAME in sys.modules) - ("__main__" in sys.modules)

    def _note_modules(self) -> None:
        self._known_modules, self._module_count = set(sys.modules), self._count_modules()

    def _start_learning(self, settings: dict[str, Any]) -> None:
        if settings.get("learn") and not self._module_count:
            self._note_modules()

    def _new_imports(self, settings: dict[str, Any]) -> bytes | None:
        """The payload of an `imports` frame, if the host wants one and there is something to tell."""
        try:
            if not settings.get("learn") or self._count_modules() == self._module_count:
                return None
            new = [name for name in list(sys.modules) if name not in self._known_modules]
            origins = import_standard("_handler_origins").Origins(settings.get("packages"))
            names = origins.worth_reporting(new)
            self._known_modules.update(new)
            self._module_count = self._count_modules()
            while len(payload := dump(names)) > _MAX_IMPORTS_BYTES:
                del names[: len(names) // 4]  # a package comes after its parts
            return payload if names else None
        except Exception:
            return None  # the handler broke what this needs, which must not cost it its result


def main() -> NoReturn:
    for descriptor in (_REQUESTS, _ANSWERS, _STACKS):
        os.set_inheritable(descriptor, False)
    configure_logs()
    Wrapper(None, []).serve()


if __name__ == "__main__":
    main()
