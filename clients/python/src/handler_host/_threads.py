"""Threads for the user's functions.

An executor will not do: its bound lets slow functions hold up others, and its threads delay the interpreter's exit.
"""

from __future__ import annotations

import contextvars
import os
import queue
import threading
from concurrent.futures import Future
from functools import partial
from typing import Any, Callable, TypeVar

T = TypeVar("T")
IDLE_SECONDS = 5

# The mailbox of each thread that has nothing to do.
_idle: list[queue.SimpleQueue[Callable[[], None]]] = []
os.register_at_fork(after_in_child=_idle.clear)


def submit(function: Callable[..., T], *args: Any) -> Future[T]:
    """Starts the function at once, with the caller's context variables."""
    future: Future[T] = Future()
    try:
        mailbox = _idle.pop()
    except IndexError:
        mailbox = queue.SimpleQueue()
        threading.Thread(target=_work, args=[mailbox], name="handler-host-worker", daemon=True).start()
    mailbox.put(partial(contextvars.copy_context().run, settle, future, function, *args))
    return future


def settle(future: Future[T], function: Callable[..., T], *args: Any) -> None:
    """Gives the future the function's result or exception, unless it has been cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)


def _work(mailbox: queue.SimpleQueue[Callable[[], None]]) -> None:
    while True:
        try:
            mailbox.get(timeout=IDLE_SECONDS)()
        except queue.Empty:
            try:
                return _idle.remove(mailbox)
            except ValueError:
                # Somebody has just taken this thread, and its job is on the way.
                continue
        _idle.append(mailbox)
