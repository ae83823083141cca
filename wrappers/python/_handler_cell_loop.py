"""Runs the cells that await, all on one event loop. It stands still while no such cell runs."""

from __future__ import annotations

import asyncio
import contextvars

from _handler_cell_process import interrupts
from _handler_cell_run import COROUTINE_FLAG

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

_loop = asyncio.new_event_loop()


class _AwaitingCell:
    def __init__(self, codes: list[CodeType], namespace: dict[str, Any]) -> None:
        self.value: object = None
        self.error: BaseException | None = None
        self.variables = contextvars.Context()
        self.was_cancelled = False
        self.task = _loop.create_task(self._run(codes, namespace), name="cell")
        self.task.add_done_callback(lambda _: _loop.stop())

    async def _run(self, codes: list[CodeType], namespace: dict[str, Any]) -> None:
        try:
            for code in codes:
                result = eval(code, namespace)
                self.value = await result if code.co_flags & COROUTINE_FLAG else result
        except BaseException as error:
            self.error = error
        self.variables = contextvars.copy_context()

    def cancel(self) -> bool:
        """Code that is running, rather than waiting, must be stopped by an exception. So must one that held out."""
        if self.was_cancelled or asyncio.current_task(_loop) is not None:
            return False
        self.was_cancelled = True
        _loop.call_soon_threadsafe(self.task.cancel)
        return True

    def wait(self) -> None:
        while not self.task.done():  # an earlier cell's `stop` may still be due
            _loop.run_forever()


def run_on_loop(codes: list[CodeType], namespace: dict[str, Any]) -> object:
    global _loop
    if _loop.is_closed():
        _loop = asyncio.new_event_loop()
    asyncio.set_event_loop(_loop)
    cell = _AwaitingCell(codes, namespace)
    try:
        interrupts.cancel = cell.cancel
        cell.wait()
    except BaseException:  # an interrupt or an exit in another task
        cell.was_cancelled = True
        cell.task.cancel()
        cell.wait()
        raise
    finally:
        interrupts.cancel = None
        # The task had a copy, and such settings as decimal's precision must last.
        for variable, value in cell.variables.items():
            variable.set(value)
    if cell.was_cancelled and (cell.task.cancelled() or isinstance(cell.error, asyncio.CancelledError)):
        raise KeyboardInterrupt().with_traceback(cell.error.__traceback__ if cell.error else None)
    if cell.error is not None:
        raise cell.error
    return cell.value
