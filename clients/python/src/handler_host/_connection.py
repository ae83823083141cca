"""One connection to a host, with the thread that opens it and reads from it.

Both forms of the client use it. No method waits for the host, and the thread runs none of the user's code, so neither
a slow function nor a busy event loop keeps a connection from being read.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
import select
import socket
import ssl
import threading
import time
from concurrent.futures import Future
from typing import Callable, Union

from . import _json
from ._outcome import HandlerError, Outcome, failed, invalid
from ._private import HostProcess, PrivateHost
from ._server import Server
from ._wire import Inbox, Outbox

PROTOCOL = 1
SILENCE_SECONDS = 60
LAST_FRAMES = ("outcome", "response")

# A frame's tag and JSON, or an outcome that the client has made in place of the last frame.
Event = Union[tuple[str, bytearray], Outcome]


class Work:
    """A `run`, a `cell` or a `request`. Any thread may call `deliver`, which must not block."""

    def __init__(self, deliver: Callable[[Event], object]) -> None:
        self.deliver = deliver
        self.number = 0
        self.connection: Connection | None = None
        self.is_sent = self.is_cancelled = False
        self.ended: Future[None] = Future()
        # So that a waiter which gives up cannot cancel it.
        self.ended.set_running_or_notify_cancel()
        self.on_end: Callable[[], object] | None = None

    def finish(self, event: Event) -> None:
        self.ended.set_result(None)
        self.deliver(event)
        if on_end := self.on_end:
            on_end()

    def fail(self, error: HandlerError) -> None:
        self.finish(copy.deepcopy(error.outcome))

    def cancel(self) -> None:
        was_cancelled, self.is_cancelled = self.is_cancelled, True
        if self.connection and not was_cancelled:
            self.connection.cancel(self)


class Connection:
    def __init__(self, target: PrivateHost | Server) -> None:
        self._target = target
        # Reentrant, as the collector may close a forgotten host from any thread at any time.
        self._lock = threading.RLock()
        self._numbers = itertools.count(1)
        self._work: dict[int, Work] = {}
        # Work that waits for the hello.
        self._held: dict[int, tuple[str, bytes]] = {}
        self._outbox = Outbox()
        self._stream: socket.socket | None = None
        self._process: HostProcess | None = None
        self._bell: tuple[socket.socket, ...] = ()
        self._thread = threading.Thread(target=self._serve, name="handler-host", daemon=True)
        self._is_ready = self._is_closed = False
        self._takes_work = True
        self.max_length = 0

    def open(self) -> None:
        _open.add(self)
        try:
            self._thread.start()
        except RuntimeError as why:
            self._end(failed("overloaded", f"cannot start a thread: {why}", retryable=True))
            _open.discard(self)

    @property
    def is_alive(self) -> bool:
        return self in _open

    def begin(self, work: Work, tag: str, payload: bytes) -> bool:
        """Gives False if this connection takes no more work."""
        with self._lock:
            if not self._takes_work:
                return False
            work.number = next(self._numbers)
            work.connection = self
            self._work[work.number] = work
            if self._is_ready or work.is_cancelled:
                self._admit(work, tag, payload)
            else:
                self._held[work.number] = tag, payload
            return True

    def reply(self, work: Work, payload: bytes, number: int | None) -> None:
        with self._lock:
            if work.number in self._work and not work.is_cancelled:
                self._send("reply" if number is None else f"reply:{number}", work.number, payload)

    def cancel(self, work: Work) -> None:
        with self._lock:
            if work.number not in self._work:
                return
            if self._is_ready:
                self._send("cancel", work.number, b"")
            # It is held, or KeyboardInterrupt struck on its way out, so there may be no last frame to wait for.
            if not work.is_sent:
                self._held.pop(work.number, None)
                self._work.pop(work.number).fail(failed("cancelled", "the call was cancelled"))

    def close(self) -> None:
        self._end(failed("cancelled", "the host was closed", started=self._is_ready))
        self._ring()

    def join(self) -> None:
        """Waits until a closed connection's private host has exited."""
        if self._is_closed and isinstance(self._target, PrivateHost) and self._thread.is_alive():
            self._thread.join()

    def disown(self) -> None:
        """For a forked child, which must neither use the parent's socket nor shut it down."""
        self._lock = threading.RLock()
        self._close_sockets()
        if self._process:
            self._process.disown()
        self._end(failed("unavailable", "the call belongs to the process that this one was forked from", started=True))

    def _admit(self, work: Work, tag: str, payload: bytes) -> None:
        if work.is_cancelled:
            error = failed("cancelled", "the call was cancelled")
        elif len(payload) > self.max_length:
            message = f"the request is {len(payload):,} bytes long, and the host takes {self.max_length:,}"
            error = invalid(message, "send less, or raise the host's `serve.max_body`")
        else:
            self._send(tag, work.number, payload)
            work.is_sent = True
            return
        self._work.pop(work.number).fail(error)

    def _send(self, tag: str, number: int, payload: bytes) -> None:
        try:
            self._outbox.add(tag, number, payload)
            # Sending from here saves waking the thread, but two threads cannot share a TLS socket.
            if self._stream and not isinstance(self._stream, ssl.SSLSocket):
                # The thread meets the same error, and reports it.
                with contextlib.suppress(OSError):
                    self._outbox.flush(self._stream)
        finally:
            if self._outbox:
                self._ring()

    def _ring(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._bell:
                self._bell[1].send(b".")

    def _end(self, error: HandlerError) -> None:
        with self._lock:
            self._takes_work, self._is_closed = False, True
            ending, self._work, self._held = self._work, {}, {}
        for work in ending.values():
            work.fail(error)

    def _close_sockets(self) -> None:
        with self._lock:
            for each in filter(None, [self._stream, *self._bell]):
                each.close()
            self._stream, self._bell, self._outbox = None, (), Outbox()

    def _serve(self) -> None:
        error = None
        try:
            self._stream, self._process = self._target.open()
            self._exchange(self._stream)
        except HandlerError as refusal:
            error = refusal
        except (OSError, EOFError) as why:
            # A private host's exit says more than its socket does.
            error = None if self._process else self._lost(why)
        except Exception as why:
            # Whatever it is, nobody may be left waiting.
            error = self._lost(why)
        with self._lock:
            self._takes_work = False
            if self._stream:
                # A forked child may hold a copy, so closing ours would not be enough.
                with contextlib.suppress(OSError):
                    self._stream.shutdown(socket.SHUT_RDWR)
            self._close_sockets()
        if error:
            self._end(error)
        if self._process:
            self._end(self._process.reap(self._is_ready))
        _open.discard(self)

    def _lost(self, why: object) -> HandlerError:
        message = f"the connection to the host ({self._target}) was lost: {why}"
        return failed("unavailable", message, retryable=True, started=self._is_ready)

    def _exchange(self, stream: socket.socket) -> None:
        bell = socket.socketpair()
        for each in (stream, *bell):
            each.setblocking(False)
        self._bell = bell
        inbox, poller, heard = Inbox(), select.poll(), time.monotonic()
        poller.register(bell[0], select.POLLIN)
        # The hello may have come in the same TLS record as the HTTP headers, and then `poll` would not see it.
        for frame in inbox.read(stream):
            self._receive(*frame)
        while not self._is_closed:
            poller.register(stream, select.POLLIN | (select.POLLOUT if self._outbox else 0))
            may_be_silent = self._is_ready and self._process
            left = heard + SILENCE_SECONDS - time.monotonic()
            events = dict(poller.poll(None if may_be_silent else max(left, 0) * 1000))
            if bell[0].fileno() in events:
                bell[0].recv(4096)
            if events.get(stream.fileno(), 0) & ~select.POLLOUT:
                heard = time.monotonic()
                for frame in inbox.read(stream):
                    self._receive(*frame)
            elif left <= 0 and not may_be_silent:
                raise self._lost(f"it was silent for {SILENCE_SECONDS} s")
            if self._outbox:
                # After a failed send, the frames that have already arrived still count. Reading finds the end.
                with self._lock, contextlib.suppress(ConnectionError):
                    self._outbox.flush(stream)

    def _receive(self, tag: str, number: int, payload: bytearray) -> None:
        if tag in LAST_FRAMES:
            with self._lock:
                work = self._work.pop(number, None)
            if work:
                work.finish((tag, payload))
        elif work := self._work.get(number):
            work.deliver((tag, payload))
        elif tag == "hello":
            self._greet(payload)
        elif tag == "draining":
            self._takes_work = False
        elif tag == "error" and number == 0:
            raise self._lost(_json.decode(payload).get("message"))

    def _greet(self, payload: bytearray) -> None:
        hello = _json.decode(payload)
        if hello.get("protocol") != PROTOCOL:
            theirs = f"the host, version {hello.get('version')}, speaks protocol {hello.get('protocol')}"
            hint = "install the same version of the client and the host"
            raise failed("unavailable", f"{theirs}, and this client speaks protocol {PROTOCOL}", hint=hint)
        with self._lock:
            self.max_length, self._is_ready = int(hello["max_length"]), True
            held, self._held = self._held, {}
            for number, frame in held.items():
                self._admit(self._work[number], *frame)


_open: set[Connection] = set()


def join_all() -> None:
    for connection in list(_open):
        connection.join()


def _disown_all() -> None:
    while _open:
        _open.pop().disown()


os.register_at_fork(after_in_child=_disown_all)
