"""Makes `multiprocessing` and loky work for a source that has no file, and inside the sandbox.

Spawned workers are sent this module's code, so it imports none of our others as it loads.
"""

from __future__ import annotations

import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_OWN_CODE = sys._getframe().f_code
_SEMAPHORE_BYTES = 256
# A socket's path has at most 107 bytes, of which `multiprocessing` takes 32.
_LONGEST_SOCKET_FOLDER = 75
_TICKET_BYTES = 16
_WORKER_START = """
import marshal, sys
sys.path[:] = path
pools = sys.modules["_handler_pools"] = type(sys)("_handler_pools")
exec(marshal.loads(code), vars(pools))
pools.start_worker(*program)
"""


class _WorkerStart:
    """Unpickling this, the first thing that a spawned worker does, loads the source there."""

    def __init__(self, *program: object) -> None:
        self._program = program

    def __reduce__(self) -> tuple[Any, ...]:
        # The folder of the handler's relative imports, if it has made any.
        program = (next(iter(getattr(sys.modules.get("__app__"), "__path__", ())), None), *self._program)
        return exec, (_WORKER_START, {"path": sys.path, "code": marshal.dumps(_OWN_CODE), "program": program})


def adapt(source: bytes, filename: str, name: str) -> None:
    """Call this once `multiprocessing` is imported. `name` is the module that the source runs as."""
    from multiprocessing import spawn

    original = spawn.get_preparation_data

    def get_preparation_data(process_name: str) -> dict[str, Any]:
        data = {key: value for key, value in original(process_name).items() if not key.startswith("init_main_")}
        return {**data, "source": _WorkerStart(source, filename, name)}

    spawn.get_preparation_data = get_preparation_data  # type: ignore[assignment]
    adapt_to_sandbox()


def adapt_to_sandbox() -> None:
    """Replace what the sandbox refuses. Call this once `multiprocessing` is imported."""
    if adapt_semaphores():
        _replace_shared_memory()
    if _are_sockets_refused():
        _replace_sockets()


def adapt_loky(spawn: Any, source: bytes, filename: str, name: str) -> None:
    """loky, which joblib runs on, has a `spawn` module of its own."""
    original = spawn.get_preparation_data

    def get_preparation_data(*args: Any, **kwargs: Any) -> dict[str, Any]:
        return {**original(*args, **kwargs), "source": _WorkerStart(source, filename, name, True)}

    spawn.get_preparation_data = get_preparation_data


def adapt_semaphores() -> bool:
    """Replace them if the sandbox refuses the usual ones, and say whether it does."""
    if getattr(getattr(sys.modules.get("_multiprocessing"), "SemLock", None), "is_mapped", False):
        return True
    refused = _is_shared_memory_refused()
    if refused:
        _replace_semaphores()
    return refused


class _SourceFinder:
    """Lets a worker import the source. loky's do so only when they are sent one of its functions."""

    def __init__(self, source: bytes, module: Any) -> None:
        self._source, self._module = source, module

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        from importlib.util import spec_from_loader

        return spec_from_loader(name, self) if name == self._module.__name__ else None  # type: ignore[arg-type]

    def create_module(self, spec: object) -> Any:
        return self._module

    def exec_module(self, module: Any) -> None:
        if module.__package__:
            module.__spec__ = None  # it would name another package
        _run_source(self._source, module)


def start_worker(folder: str | None, source: bytes, filename: str, name: str, on_demand: bool = False) -> None:
    adapt(source, filename, name)
    sys.argv = [filename]
    sys.dont_write_bytecode = True
    module = type(sys)("__mp_main__" if name == "__main__" and not on_demand else name)
    module.__file__ = filename
    if folder:
        __import__("_handler_folder").make_package(folder, module)
    if on_demand:
        sys.meta_path.append(_SourceFinder(source, module))
        return
    sys.modules[name] = sys.modules[module.__name__] = module
    _run_source(source, module)


def _run_source(source: bytes, module: Any) -> None:
    import linecache

    filename = module.__file__
    linecache.cache[filename] = (len(source), None, [line.decode() + "\n" for line in source.splitlines()], filename)
    exec(compile(source.decode(), filename, "exec", dont_inherit=True), vars(module))


def _are_sockets_refused() -> bool:
    import socket

    def opens(kind: int) -> bool:
        try:
            socket.socket(socket.AF_UNIX, kind).close()
        except OSError:
            return False
        return True

    if len(os.environb.get(b"TMPDIR", b"")) > _LONGEST_SOCKET_FOLDER or not opens(socket.SOCK_STREAM):
        return True
    if opens(socket.SOCK_DGRAM):
        return False
    # With host grants, streams work only under a path in the call's own folders. Older Pythons prefer abstract names.
    __import__("multiprocessing.util").util.abstract_sockets_supported = False
    path = os.path.join(__import__("tempfile").gettempdir(), f"trial-{os.urandom(8).hex()}")
    try:
        with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
            server.bind(path)
            try:
                server.listen()
                client.connect(path)
            finally:
                os.unlink(path)
    except OSError:
        return True
    return False


def _replace_sockets() -> None:
    """Connect a `Manager` and its clients by pairs of named pipes."""
    import multiprocessing
    import select
    from multiprocessing.util import Finalize

    connection: Any = __import__("multiprocessing.connection").connection
    socket_listener, socket_client = connection.SocketListener, connection.SocketClient

    def open_pipe(path: str, mode: int) -> int:
        descriptor = os.open(path, mode | os.O_NONBLOCK)  # never waits for the other end
        os.set_blocking(descriptor, True)
        return descriptor

    class PipePair(connection.Connection):  # type: ignore[misc]
        def __init__(self, reader: int, writer: int) -> None:
            super().__init__(reader)
            self._writer = connection.Connection(writer, readable=False)
            self._send_bytes = self._writer._send_bytes

        def _close(self) -> None:
            self._writer.close()
            super()._close()

    class PipeListener:
        """Each client writes to the pipe at `address` a ticket, which names the two pipes that it has made."""

        _last_accepted = None

        def __init__(self, address: str) -> None:
            os.mkfifo(address, 0o600)
            self._address, self._door = address, open(address, "r+b", buffering=0)  # noqa: SIM115 (see `close`)
            self._unlink = Finalize(self, os.unlink, (address,), exitpriority=0)

        def accept(self) -> PipePair:
            stem = f"{self._address}-{self._door.read(_TICKET_BYTES).hex()}"
            writer = open_pipe(f"{stem}-down", os.O_WRONLY)
            pair = PipePair(open_pipe(f"{stem}-up", os.O_RDONLY), writer)
            os.write(writer, b"!")
            return pair

        def close(self) -> None:
            self._door.close()
            self._unlink()

    def listen(address: Any, family: str, backlog: int = 1) -> Any:
        return PipeListener(address) if family == "AF_UNIX" else socket_listener(address, family, backlog)

    def connect(address: Any) -> Any:
        if not isinstance(address, str):
            return socket_client(address)
        ticket = os.urandom(_TICKET_BYTES)
        up, down = (f"{address}-{ticket.hex()}-{way}" for way in ("up", "down"))
        with open(open_pipe(address, os.O_WRONLY), "wb", buffering=0) as door:
            os.mkfifo(up, 0o600)
            os.mkfifo(down, 0o600)
            with open(up, "r+b", buffering=0):  # stands in for the listener until that has opened its end
                pair = PipePair(open_pipe(down, os.O_RDONLY), open_pipe(up, os.O_WRONLY))
                door.write(ticket)
                waiting = select.poll()
                waiting.register(pair, select.POLLIN)
                waiting.register(door, 0)  # wakes if the listener has gone
                accepted = pair.fileno() in dict(waiting.poll()) and os.read(pair.fileno(), 1)
        os.unlink(up)
        os.unlink(down)
        if not accepted:
            raise ConnectionRefusedError(f"nothing listens at {address}")
        return pair

    connection.SocketListener, connection.SocketClient = listen, connect
    if sys.version_info >= (3, 14):  # the default there is a server on a Unix socket
        default: Any = multiprocessing.context._default_context
        default._default_context = multiprocessing.get_context("fork")


def _is_shared_memory_refused() -> bool:
    """Named semaphores and segments live in /dev/shm, which the host's programs share, so it may be out of reach."""
    try:
        __import__("_multiprocessing").SemLock(1, 1, 1, f"/handler-{os.urandom(8).hex()}", True)
    except (ImportError, AttributeError):
        return False
    except OSError:
        return True
    return False


def _replace_shared_memory() -> None:
    """Keep the segments in the call's temporary folder."""
    from multiprocessing import heap

    heap.Arena._dir_candidates = []  # type: ignore[attr-defined]
    try:
        native: Any = __import__("_posixshmem")
    except ImportError:
        return
    stem = os.path.join(__import__("tempfile").gettempdir(), "segment-")
    native.shm_open = lambda name, flags, mode=0o777: os.open(stem + name.lstrip("/"), flags, mode)
    native.shm_unlink = lambda name: os.unlink(stem + name.lstrip("/"))


def _replace_semaphores() -> None:
    native: Any = __import__("_multiprocessing")
    try:
        native.SemLock = _mapped_semaphore_type(native.SemLock)
    except ImportError:
        return  # without ctypes, making a lock reports the refusal itself


def _mapped_semaphore_type(native: Any) -> type:
    """A `SemLock` over an unnamed semaphore in shared memory: a temporary file, if spawned workers need it."""
    import ctypes
    import mmap
    import tempfile
    from multiprocessing.util import Finalize

    libc = ctypes.CDLL(None, use_errno=True)
    # A SemLock ends with sem_close, which only glibc refuses safely for an unnamed semaphore.
    immortal: list[object] | None = None if hasattr(libc, "gnu_get_libc_version") else []

    class MappedSemLock:
        """Wraps the native type, which Python 3.9 cannot subclass safely."""

        SEM_VALUE_MAX = native.SEM_VALUE_MAX
        is_mapped = True

        def __init__(self, kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> None:
            # loky needs a name. With one, `multiprocessing` would start a process just to unlink it.
            self.name = name if name.startswith("/loky-") else None
            path = None
            if not unlink:
                descriptor, path = tempfile.mkstemp(prefix="semaphore-")
                os.ftruncate(descriptor, _SEMAPHORE_BYTES)
                os.close(descriptor)
                Finalize(self, os.unlink, (path,))
            if libc.sem_init(ctypes.c_void_p(self._attach(path, kind, maxvalue)), 1, value):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

        @classmethod
        def _rebuild(cls, handle: str, kind: int, maxvalue: int, name: str | None) -> MappedSemLock:
            lock = cls.__new__(cls)
            lock.name = name
            lock._attach(handle, kind, maxvalue)
            return lock

        def _attach(self, path: str | None, kind: int, maxvalue: int) -> int:
            self.handle = path  # what pickling sends to `_rebuild` in a worker
            if path is None:
                self._memory = mmap.mmap(-1, _SEMAPHORE_BYTES)
            else:
                with open(path, "r+b") as file:
                    self._memory = mmap.mmap(file.fileno(), _SEMAPHORE_BYTES)
            address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
            self._lock = native._rebuild(address, kind, maxvalue, None)
            if immortal is not None:
                immortal.append(self._lock)
            return address

        def __getattr__(self, name: str) -> Any:
            return getattr(self._lock, name)

        # Callers keep these two bound, and must thereby keep the memory mapped.
        def acquire(self, *args: Any, **kwargs: Any) -> Any:
            return self._lock.acquire(*args, **kwargs)

        def release(self) -> None:
            self._lock.release()

    return MappedSemLock
