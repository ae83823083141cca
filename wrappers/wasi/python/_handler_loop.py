"""An asyncio event loop with timers only: asyncio's own needs a socket pair, which WASI cannot make."""

from __future__ import annotations

import asyncio
import time
from typing import Any, NoReturn


class _Sleeper:
    """Stands in for the selector."""

    def select(self, timeout: float | None) -> list[object]:
        if timeout is None:
            raise RuntimeError("the handler waits for something that can never happen: nothing is left to run")
        if timeout > 0:
            time.sleep(timeout)
        return []


class TimerLoop(asyncio.BaseEventLoop):
    _selector = _Sleeper()

    def _process_events(self, events: list[object]) -> None:
        pass

    def _write_to_self(self) -> None:
        pass  # there is no other thread to be woken from

    async def _make_subprocess_transport(self, *arguments: object, **options: object) -> NoReturn:
        raise NotImplementedError("wasi does not support processes")

    def add_signal_handler(self, *arguments: object, **options: object) -> NoReturn:
        raise NotImplementedError("wasi does not support signals")

    async def getaddrinfo(self, *arguments: object, **options: object) -> NoReturn:
        raise NotImplementedError("wasi does not support the network")


def install() -> None:
    """Make it the loop of `asyncio.run` and `asyncio.new_event_loop`."""
    module: Any = asyncio
    module.unix_events._DefaultEventLoopPolicy._loop_factory = TimerLoop
    module.EventLoop = TimerLoop
