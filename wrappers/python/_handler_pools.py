"""Makes `multiprocessing` work for a source that has no file, and inside the sandbox.

Spawned workers are sent this module's code, so it imports none of our others.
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
        return exec, (_WORKER_START, {"path": sys.path, "code": marshal.dumps(_OWN_CODE), "program": self._program})


def adapt(source: bytes, filename: str, name: str) -> None:
    """Call this once `multiprocessing` is imported. `name` is the module that the source runs as."""
    from multiprocessing import spawn

    original = spawn.get_preparation_data

    def get_preparation_data(process_name: str) -> dict[str, Any]:
        data = {key: value for key, value in original(process_name).items() if not key.startswith("init_main_")}
        return {**data, "source": _WorkerStart(source, filename, name)}

    spawn.get_preparation_data = get_preparation_data  # type: ignore[assignment]
    _replace_semaphores_if_refused()
    _avoid_fork_server_if_refused()


def start_worker(source: bytes, filename: str, name: str) -> None:
    import linecache

    adapt(source, filename, name)
    sys.argv = [filename]
    sys.dont_write_bytecode = True
    linecache.cache[filename] = (len(source), None, [line.decode() + "\n" for line in source.splitlines()], filename)
    module = type(sys)("__mp_main__" if name == "__main__" else name)
    module.__file__ = filename
    sys.modules[name] = sys.modules[module.__name__] = module
    exec(compile(source.decode(), filename, "exec", dont_inherit=True), vars(module))


def _avoid_fork_server_if_refused() -> None:
    if sys.version_info >= (3, 14):  # the default there is a server on a Unix socket
        import multiprocessing
        import socket

        try:
            socket.socket(socket.AF_UNIX).close()
        except OSError:
            default: Any = multiprocessing.context._default_context
            default._default_context = multiprocessing.get_context("fork")


def _replace_semaphores_if_refused() -> None:
    """Named semaphores live in /dev/shm, which is shared with the host's programs and so may be out of reach."""
    try:
        native: Any = __import__("_multiprocessing")
        native.SemLock(1, 1, 1, f"/handler-{os.urandom(8).hex()}", True)
    except (ImportError, AttributeError):
        return
    except OSError:
        try:
            native.SemLock = _mapped_semaphore_type(native.SemLock)
        except ImportError:
            return  # without ctypes, making a lock reports the refusal itself
        from multiprocessing import heap

        heap.Arena._dir_candidates = []  # type: ignore[attr-defined]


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

        def __init__(self, kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> None:
            path = None
            if not unlink:
                descriptor, path = tempfile.mkstemp(prefix="semaphore-")
                os.ftruncate(descriptor, _SEMAPHORE_BYTES)
                os.close(descriptor)
                Finalize(self, os.unlink, (path,))
            if libc.sem_init(ctypes.c_void_p(self._attach(path, kind, maxvalue)), 1, value):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

        @classmethod
        def _rebuild(cls, handle: str, kind: int, maxvalue: int, name: None) -> MappedSemLock:
            lock = cls.__new__(cls)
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
