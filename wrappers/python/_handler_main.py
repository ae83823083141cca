"""The Python wrapper in a process: serves the frames of docs/wrapper-protocol.md on descriptors 3 and 4."""

from __future__ import annotations

import sys

if __name__ == "__main__" and sys.path and __file__.startswith(sys.path[0]):
    sys.path.append(sys.path.pop(0))  # our folder goes last, behind the user's modules

import io
import os
from _thread import allocate_lock
from os import _exit, getpid, write

from _handler_call import Handler, HostFunctionError, exit_code, flush_files
from _handler_load import MODULE_NAME, reseed, when_imported, without_neighbours
from _handler_values import parse

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, BinaryIO, NoReturn

_REQUESTS, _ANSWERS = 3, 4
_ONE_WRITE_BYTES = 65536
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
        self._pid = getpid()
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

    def receive_call(self) -> dict[bytes, bytes]:
        frames: dict[bytes, bytes] = {}
        with self._turn:
            while b"run" not in frames:
                tag, payload = self.receive()
                frames[tag] = payload
        return frames

    def _send(self, tag: str, payload: bytes) -> None:
        header = b"%b %d\n" % (tag.encode(), len(payload))
        if len(payload) < _ONE_WRITE_BYTES:
            self._write(header + payload)
        else:
            self._write(header)
            self._write(payload)

    def finish(self, tag: str, payload: bytes) -> None:
        if getpid() != self._pid:  # a fork that ran on past the handler's end
            _exit(int(tag == "error"))
        with self._turn:
            self._send(tag, payload)

    def call_host(self, request: bytes) -> bytes:
        if getpid() != self._pid:
            raise HostFunctionError("host functions can only be called from the handler's own process")
        with self._turn:
            self._send("call", request)
            return self.receive()[1]


def support_pools(source: bytes, filename: str, name: str) -> None:
    def adapt() -> None:
        __import__("_handler_pools").adapt(source, filename, name)

    when_imported("multiprocessing", lambda _: without_neighbours(adapt))


def configure_logs() -> None:
    streams: tuple[Any, ...] = (sys.stdout, sys.stderr)
    for stream in streams:
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", write_through=True)


def _rehearse() -> None:
    """Run a small call, so that the pages a real one touches are already this process's own."""
    frames = b"".join(b"%b %d\n%b" % (tag, len(payload), payload) for tag, payload in _REHEARSAL)
    channel = _Channel(io.BufferedReader(io.BytesIO(frames)), lambda _: None)
    call = channel.receive_call()
    channel.finish(*Handler(call[b"source"], channel.call_host).call(call[b"input"], parse(call[b"run"])))
    sys.modules.pop(MODULE_NAME, None)


def prepare() -> None:
    """Load and warm what calls need, once, in a parent that will fork them."""
    for name in ("_handler_convert", "_handler_errors", "_handler_pools", "_handler_script", "json"):
        __import__(name)
    folder = os.path.dirname(__file__)
    if folder in sys.path:
        sys.path.remove(folder)
        sys.path.append(folder)
    configure_logs()
    for _ in range(16):  # enough for the interpreter to specialise our bytecode, which writes to it
        _rehearse()


def _run_script(channel: _Channel, source: bytes, settings: dict[str, Any]) -> NoReturn:
    from _handler_script import run_script

    support_pools(source, settings["filename"], "__main__")
    pid = getpid()
    status, failure = run_script(source, settings)
    if failure is not None and getpid() == pid:
        channel.finish("error", failure)
    _exit(status)


def _serve_calls(channel: _Channel) -> NoReturn:
    handler = None
    while True:
        frames = channel.receive_call()
        settings = parse(frames[b"run"])
        if settings.get("script"):
            _run_script(channel, frames[b"source"], settings)
        if handler is None or b"source" in frames:
            support_pools(frames[b"source"], settings["filename"], MODULE_NAME)
            handler = Handler(frames[b"source"], channel.call_host)
        channel.finish(*handler.call(frames.pop(b"input", b"{}"), settings))


def serve(warm: bool = False, idle: bool = False) -> NoReturn:
    """Serve calls until the stream ends. `warm` says that this is a fork of a parent that called `prepare`,
    and `idle` that no call is waiting yet."""
    status = 70
    try:
        os.set_inheritable(_REQUESTS, False)
        os.set_inheritable(_ANSWERS, False)
        requests = open(_REQUESTS, "rb", closefd=False)  # noqa: SIM115 (open for the life of the process)
        channel = _Channel(requests, lambda data: write_all(_ANSWERS, data))
        if warm:
            reseed()
        else:
            configure_logs()
        if idle:
            _rehearse()
        _serve_calls(channel)
    except SystemExit as request:
        status = exit_code(request)
        flush_files(None)
    except BaseException as error:
        write(2, f"handler: the wrapper failed: {error!r}\n".encode(errors="replace"))
    finally:
        _exit(status)


if __name__ == "__main__":
    serve()
