"""Waits that Ctrl-C always ends.

Python handles a signal between two steps of the main thread. One that comes just before that thread sleeps, or that
the kernel gives to another thread, does not wake it. So these waits wake now and then.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import queue
from typing import TypeVar

T = TypeVar("T")
WAKE_SECONDS = 0.25


def take(items: queue.SimpleQueue[T]) -> T:
    while True:
        try:
            return items.get(timeout=WAKE_SECONDS)
        except queue.Empty:
            continue


def result(future: concurrent.futures.Future[T]) -> T:
    while not future.done():
        concurrent.futures.wait([future], WAKE_SECONDS)
    return future.result()


def keep_waking(loop: asyncio.AbstractEventLoop) -> None:
    loop.call_later(WAKE_SECONDS, keep_waking, loop)
