"""Runs an async function for the blocking form."""

from __future__ import annotations

import asyncio
import contextlib
import selectors
import threading
import weakref
from collections.abc import Awaitable
from typing import Callable

from . import _threads, _waits
from ._connection import Work

_local = threading.local()


class _ThreadLoop:
    """Lasts as long as its thread, as a function may keep a connection or a lock that belongs to the loop."""

    def __init__(self) -> None:
        # Unlike epoll, poll has no state in the kernel for a forked child to disturb.
        self.loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        _waits.keep_waking(self.loop)
        weakref.finalize(self, _quietly, self.loop.close)


def _quietly(action: Callable[..., object], *args: object) -> None:
    """Ignores a loop's complaint that it is closed or running."""
    with contextlib.suppress(RuntimeError):
        action(*args)


def complete(pending: Awaitable[object], ends_with: Work | None = None) -> None:
    """Waits for `pending`, which is cancelled if the work ends first."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        # As in a notebook. A thread cannot run two loops.
        return _waits.result(_threads.submit(complete, pending, ends_with))
    if not hasattr(_local, "own"):
        _local.own = _ThreadLoop()
    loop = _local.own.loop
    task = asyncio.ensure_future(pending, loop=loop)
    if ends_with:
        ends_with.on_end = lambda: _quietly(loop.call_soon_threadsafe, task.cancel)
        if ends_with.ended.done():
            loop.call_soon(task.cancel)
    try:
        loop.run_until_complete(task)
    except asyncio.CancelledError:
        if not (ends_with and ends_with.ended.done()):
            raise
    finally:
        if ends_with:
            ends_with.on_end = None
        if not task.done():
            # After Ctrl-C. The call goes first, as the function may take its time to clean up.
            if ends_with:
                ends_with.cancel()
            task.cancel()
            loop.run_until_complete(asyncio.wait([task]))
