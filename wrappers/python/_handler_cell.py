"""The Python cell interpreter: runs the cells that come on descriptor 3, one at a time, in one `__main__`."""

from __future__ import annotations

import sys

if __name__ == "__main__" and sys.path and __file__.startswith(sys.path[0]):
    sys.path.append(sys.path.pop(0))  # our folder goes last, behind the user's modules

import os

from _handler_cell_channel import cell, channel, encode, fit_text
from _handler_cell_display import bundle_of, encode_bundle
from _handler_cell_functions import offer_functions, withdraw_functions
from _handler_cell_hooks import install_hooks
from _handler_cell_imports import load, refresh_packages
from _handler_cell_process import Variables, flush_streams, interruptible, interrupts, restore_streams
from _handler_cell_run import main_module, namespace, run_source
from _handler_cell_values import json_of
from _handler_load import ORIGINAL_BUILTINS, use_handlers_builtins

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

__builtins__ = ORIGINAL_BUILTINS
_MAX_TRACEBACK_BYTES = 64_000
# This module must outlive its place in `sys.modules`.
_entry = sys.modules[__name__]


class _Run:
    """One cell, from its `run` to its `done`."""

    last_value: object = None

    def __init__(self, request: dict[str, Any]) -> None:
        self._request = request
        self._filename = f"<cell-{request['count']}>"
        self._variables = Variables(request.get("env") or {})
        self._members: dict[str, bytes] = {}
        self._error: BaseException | None = None

    def serve(self) -> None:
        cell.begin(self._request)
        interrupts.seen = False
        self._attempt(self._execute)
        if os.getpid() != channel.pid:  # a fork that ran on to the cell's end
            self._end_fork()
        if "_handler_cell_figures" in sys.modules:
            self._attempt(self._show_figures)
        if self._error is not None:
            self._members = self._describe(self._error)
        self._attempt(self._clean_up, can_interrupt=False)
        if cell.warnings:
            warnings = cell.warnings[:]
            room = min(1000, cell.limit // 16 // len(warnings))
            self._members["warnings"] = b"[%b]" % b",".join(fit_text(each, room) for each in warnings)
        cell.is_running = False
        members = b",".join(b'"%b":%b' % (name.encode(), data) for name, data in self._members.items())
        channel.send(b'{"done":{%b}}' % members)

    def _attempt(self, step: Any, can_interrupt: bool = True) -> None:
        """The first step that fails gives the cell's error."""
        try:
            try:
                interruptible(step) if can_interrupt else step()
            finally:
                interrupts.take_back()
        except BaseException as error:
            if self._error is None:
                self._error = error

    def _execute(self) -> None:
        channel.send(b'{"started":%d}' % self._request["count"])
        restore_streams()
        use_handlers_builtins()
        refresh_packages()
        self._variables.apply()
        offer_functions(self._request.get("functions") or [], namespace)
        value = run_source(self._request["code"], self._filename)
        if value is not None and os.getpid() == channel.pid:
            self._keep(value)

    def _keep(self, value: object) -> None:
        current = namespace.get("_")
        if current is _Run.last_value or not callable(current):  # as gettext's `_` is
            namespace["_"] = _Run.last_value = value
        bundle = bundle_of(value)
        if not cell.is_structured and (data := json_of(value, "the value")) is not None:
            self._members["value"] = data
        if bundle is not None:
            self._members["result"] = encode_bundle(bundle, cell.limit * 7 // 8 - len(self._members.get("value", "")))

    def _show_figures(self) -> None:
        load("_handler_cell_figures").end_cell(draw=not isinstance(self._error, KeyboardInterrupt))

    def _describe(self, error: BaseException) -> dict[str, bytes]:
        name = type(error).__name__
        fields: dict[str, Any] = {"message": "<the exception's text could not be made>"}

        def read_message() -> None:
            fields["message"] = str(error)

        self._attempt(read_message)
        self._attempt(lambda: load("_handler_cell_errors").trace(error, self._filename, fields))
        trace = fields.get("traceback") or f"{name}: {fields['message'][:1000]}\n"
        described = b'{"type":%b,"message":%b,"traceback":%b%b}' % (
            fit_text(name, 200),
            fit_text(fields["message"], cell.limit * 5 // 8),
            fit_text(trace, min(_MAX_TRACEBACK_BYTES, cell.limit // 8)),
            b',"line":%b' % encode(fields["line"]) if fields.get("line") else b"",
        )
        was_interrupted = isinstance(error, KeyboardInterrupt) and interrupts.seen
        return {"error": described, "interrupted": b"true"} if was_interrupted else {"error": described}

    def _clean_up(self) -> None:
        self._error = None  # its frames may hold much memory
        self._variables.restore()
        withdraw_functions(namespace)
        flush_streams()
        restore_streams()

    def _end_fork(self) -> NoReturn:
        flush_streams()
        if isinstance(self._error, SystemExit) and isinstance(self._error.code, (int, type(None))):
            os._exit((self._error.code or 0) & 255)
        os._exit(int(self._error is not None))


def main() -> NoReturn:
    interrupts.take_back()
    sys.modules["__main__"] = main_module
    sys.argv = [""]
    install_hooks()
    while True:
        try:
            request = channel.next_run()
        except BaseException as error:  # from a signal handler that an earlier cell left behind
            os.write(2, f"{type(error).__name__} was raised while no cell ran\n".encode(errors="replace"))
        else:
            _Run(request).serve()


if __name__ == "__main__":
    try:
        main()
    except BaseException as failure:
        os.write(2, f"handler: the cell interpreter failed: {failure!r}\n".encode(errors="replace"))
    finally:
        os._exit(70)  # without waiting for the cells' threads
