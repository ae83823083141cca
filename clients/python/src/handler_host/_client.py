"""What `Host` and `AsyncHost` share: their arguments, and the choice of a connection for each piece of work."""

from __future__ import annotations

import atexit
import os
import ssl
import threading
import weakref
from collections.abc import Sequence

from ._cells import Interpreters
from ._connection import Connection, Work, join_all
from ._outcome import failed
from ._private import PrivateHost
from ._request import Options, StrPath
from ._server import Server

DEFAULT_CONCURRENCY = 8
# The length of a host's queue, by default.
MAX_CONCURRENCY = 1024
# For each call in flight, `map` takes this many inputs ahead, so that one slow call does not leave the others idle.
LOOK_AHEAD = 4


class Client:
    def __init__(self, target: PrivateHost | Server) -> None:
        self.target = target
        self.is_private = isinstance(target, PrivateHost)
        self._is_closed = False
        self.interpreters = Interpreters()
        self.reset()
        _clients.add(self)
        if self.is_private:
            self._open(Connection(target))

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._current: Connection | None = None
        # With those that are draining or ending.
        self._connections: list[Connection] = []

    def check_open(self) -> None:
        if self._is_closed:
            raise failed("unavailable", "the host was closed")

    def begin(self, work: Work, tag: str, payload: bytes) -> None:
        with self._lock:
            self.check_open()
            if not (self._current and self._current.begin(work, tag, payload)):
                # The work goes first, so that it learns of a failure to connect.
                connection = Connection(self.target)
                connection.begin(work, tag, payload)
                self._open(connection)

    def _open(self, connection: Connection) -> None:
        self._connections = [*(each for each in self._connections if each.is_alive), connection]
        connection.open()
        self._current = connection

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for connection in self._connections:
            connection.close()

    def join(self) -> None:
        for connection in self._connections:
            connection.join()


class BaseHost:
    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        ssl_context: ssl.SSLContext | None = None,
        args: Sequence[StrPath] = (),
        binary: StrPath | None = None,
    ) -> None:
        """Starts a private host, or uses the server at `url`. A failure to do so is the outcome of the next call.

        `args` are more flags for a private host's `handler serve`, and `binary` is the program to run.
        """
        if url is None and (token is not None or ssl_context is not None):
            raise ValueError("token and ssl_context need a url")
        if url is not None and (args or binary is not None):
            raise ValueError("args and binary are for a private host, which has no url")
        self._client = Client(PrivateHost(binary, args) if url is None else Server(url, token, ssl_context))
        weakref.finalize(self, self._client.close)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._client.target}>"


def check_map(concurrency: int, options: Options) -> None:
    if not 1 <= concurrency <= MAX_CONCURRENCY:
        raise ValueError(f"concurrency must be from 1 to {MAX_CONCURRENCY}")
    if options.get("id") is not None:
        raise TypeError("map takes no id, as each call needs its own")


_clients: weakref.WeakSet[Client] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """Reaps the private hosts, as the process that would inherit them may never do so."""
    for client in list(_clients):
        client.close()
    join_all()


def _reset_all() -> None:
    for client in _clients:
        client.reset()


os.register_at_fork(after_in_child=_reset_all)
