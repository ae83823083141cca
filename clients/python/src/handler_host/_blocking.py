"""The blocking form."""

from __future__ import annotations

import asyncio
import concurrent.futures
import queue
import time
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from . import _loops, _runs, _threads, _waits
from ._call import Call, Query, Question
from ._cells import CellOptions, CellReply, CellRequest
from ._client import DEFAULT_CONCURRENCY, LOOK_AHEAD, BaseHost, check_map
from ._connection import Event
from ._outcome import HandlerError, Outcome, build
from ._request import NO_INPUT, Handler, Options, Request
from ._routes import Route, SessionReply, SessionRoutes, get
from ._runs import Filters, RunRecord, Submitted

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class _BlockingCall(Call):
    def __init__(self, request: Request, input: Any) -> None:
        # By way of its module, in which gevent may replace it after this one was imported.
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        super().__init__(request, input, self.events.put)


class Host(BaseHost):
    """A private host, or a server by URL and token. Threads may share it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the calls in flight, and waits for a private host to exit."""
        self._client.close()
        self._client.join()

    def run(self, handler: Handler, input: Any = NO_INPUT, **options: Unpack[Options]) -> Outcome:
        """Gives the call's outcome, however it ends. `functions` and `on_log` run in this thread."""
        try:
            request = Request(handler, options, self._client.is_private)
        except HandlerError as error:
            return error.outcome
        return self._run(_BlockingCall(request, input))

    def call(self, handler: Handler, input: Any = NO_INPUT, **options: Unpack[Options]) -> Any:
        """Gives the handler's result, or raises `HandlerError`."""
        return self.run(handler, input, **options).result()

    def map(
        self,
        handler: Handler,
        inputs: Iterable[Any],
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        **options: Unpack[Options],
    ) -> Generator[Outcome, None, None]:
        """Yields an outcome for each input, in order. Closing the generator cancels the calls in flight.

        Each call is made by a thread of its own, unless `concurrency` is 1.
        """
        check_map(concurrency, options)
        try:
            request = Request(handler, options, self._client.is_private)
        except HandlerError as error:
            outcome = error.outcome
            return (outcome for _ in inputs)
        calls = self._calls(request, inputs)
        return (self._run(call) for call in calls) if concurrency == 1 else self._run_all(calls, concurrency)

    def submit(self, handler: Handler, input: Any = NO_INPUT, **options: Unpack[Options]) -> Submitted:
        """Has the server store a run, which outlives this connection. A refusal raises `HandlerError`."""
        request = Request(handler, options, self._client.is_private, is_submitted=True)
        return build(Submitted, self._ask(_runs.submit(request.body(input))))

    def get_run(self, id: str, *, tenant: str | None = None, wait_ms: float | None = None) -> RunRecord:
        """A run's record, with its outcome once it is done. It waits up to `wait_ms` for that."""
        return _runs.parse_record(self._ask(_runs.show(id, tenant, wait_ms)))

    def wait(self, id: str, *, tenant: str | None = None) -> Outcome:
        """A submitted run's outcome, however it ends. It keeps asking through errors that are retryable."""
        wait = _runs.Wait(id, tenant)
        while True:
            try:
                if outcome := wait.outcome_in(self._ask(wait.route)):
                    return outcome
            except HandlerError as error:
                if not error.retryable:
                    raise
            time.sleep(wait.next_pause())

    def cancel(self, id: str, *, tenant: str | None = None) -> bool:
        """Cancels a run. Gives False if none with this id is queued or running."""
        try:
            self._ask(_runs.cancel(id, tenant))
        except HandlerError as error:
            if _runs.is_not_found(error):
                return False
            raise
        return True

    def history(self, **filters: Unpack[Filters]) -> Generator[RunRecord, None, None]:
        """Yields the records that match every filter, newest first. It asks for each page as you reach it."""
        pages = _runs.Pages(filters)
        while pages.route:
            yield from pages.records_in(self._ask(pages.route))

    def check(self, *languages: str, runtime: str | None = None) -> dict[str, Any]:
        """The report of `handler check`. Its `ok` says whether the host can run these languages."""
        return self._ask(get("/v1/check", language=languages, runtime=runtime))

    def handlers(self) -> list[dict[str, Any]]:
        """The host's named handlers, with their descriptions and schemas."""
        return list(self._ask(get("/v1/handlers"))["handlers"])

    def session(self, name: str) -> Session:
        """The session with this name. It starts with its first command."""
        return Session(self, name)

    def sessions(self) -> list[dict[str, Any]]:
        """The status of every session."""
        return list(self._ask(get("/v1/sessions"))["sessions"])

    def _run(self, call: _BlockingCall) -> Outcome:
        try:
            call.begin(self._client)
            while not isinstance(step := call.handle(_waits.take(call.events)), Outcome):
                if isinstance(step, Question):
                    _answer(call, step)
                elif step is not None:
                    _loops.complete(step)
            return step
        except BaseException:
            _cancel([call])
            raise

    def _calls(self, request: Request, inputs: Iterable[Any]) -> Generator[_BlockingCall, None, None]:
        for input in inputs:
            # Every further input would fail too, and there may be no end to them.
            self._client.check_open()
            yield _BlockingCall(request, input)

    def _run_all(self, calls: Iterable[_BlockingCall], concurrency: int) -> Generator[Outcome, None, None]:
        waiting: queue.SimpleQueue[tuple[_BlockingCall, Future[Outcome]] | None] = queue.SimpleQueue()
        window: deque[tuple[_BlockingCall, Future[Outcome]]] = deque()

        def work() -> None:
            while job := waiting.get():
                _threads.settle(job[1], self._run, job[0])

        def oldest() -> Outcome:
            outcome = _waits.result(window[0][1])
            window.popleft()
            return outcome

        failures: list[Exception] = []

        def until_failure() -> Generator[_BlockingCall, None, None]:
            try:
                yield from calls
            except Exception as error:
                failures.append(error)

        try:
            for count, call in enumerate(until_failure()):
                window.append((call, Future()))
                waiting.put(window[-1])
                if count < concurrency:
                    _threads.submit(work)
                while window and (len(window) >= concurrency * LOOK_AHEAD or window[0][1].done()):
                    yield oldest()
            while window:
                yield oldest()
            if failures:
                raise failures.pop()
        finally:
            for _ in range(concurrency):
                waiting.put(None)
            _cancel([call for call, future in window if not future.cancel()])

    def _ask(self, route: Route) -> dict[str, Any]:
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        query = Query(events.put)
        try:
            query.begin(self._client, route)
            while (body := query.handle(_waits.take(events))) is None:
                pass
            return body
        finally:
            query.cancel()


def _answer(call: Call, question: Question) -> None:
    try:
        if pending := call.answer(question):
            _loops.complete(pending, ends_with=call)
    except asyncio.CancelledError as error:
        call.reply_error(error, question.number)


def _cancel(calls: list[_BlockingCall]) -> None:
    """Also waits a little for them to end, as the caller may be about to remove their folders."""
    for call in calls:
        call.cancel()
    concurrent.futures.wait([call.ended for call in calls], max((call.seconds_to_end for call in calls), default=0))


class Session:
    """A shell and interpreters that keep their state. A request that is refused raises `HandlerError`."""

    def __init__(self, host: Host, name: str) -> None:
        self.name = name
        self._host, self._ask, self._routes = host, host._ask, SessionRoutes(name)

    def start(
        self, command: str | None = None, *, ssh: str | None = None, mirror: str | None = None, force: bool = False
    ) -> dict[str, Any]:
        """Starts the session, or keeps the one that exists. Gives its status."""
        return self._ask(self._routes.start(command, ssh, mirror, force))

    def exec(
        self, code: str, *, action: str = "terminal", wait_ms: float | None = None, allow_running: bool = False
    ) -> SessionReply:
        """Runs shell text, or code with the action `python` or `nodejs`."""
        return build(SessionReply, self._ask(self._routes.exec(action, code, wait_ms, allow_running)))

    def cell(self, code: str, **options: Unpack[CellOptions]) -> CellReply:
        """Runs a cell to its end, in Python by default. `functions` and the callbacks run in this thread."""
        request = CellRequest(self.name, code, options, self._host._client.interpreters)
        reply: CellReply = (self._host._run(_BlockingCall(request, NO_INPUT))).result()
        return reply

    def output(self, *, wait_ms: float | None = None) -> SessionReply:
        """Waits for the running command, and gives what is new."""
        return build(SessionReply, self._ask(self._routes.exec("output", None, wait_ms)))

    def reset(self) -> SessionReply:
        """Replaces the shell with a new one."""
        return build(SessionReply, self._ask(self._routes.exec("reset", None, None)))

    def input(
        self,
        data: str | bytes | None = None,
        *,
        signal: str | None = None,
        resize: tuple[int, int] | None = None,
        seq: int | None = None,
    ) -> dict[str, Any]:
        """Types, sends a signal, or sets the columns and rows. Gives the status."""
        return self._ask(self._routes.input(data, signal, resize, seq))

    def lines(self, offset: int = 0, limit: int | None = None) -> dict[str, Any]:
        """A part of the transcript, as `lines`, `offset` and `total`."""
        return self._ask(self._routes.lines(offset, limit))

    def append(self, text: str) -> None:
        """Adds text to the transcript."""
        self._ask(self._routes.append(text))

    def clear(self) -> None:
        """Clears the transcript."""
        self._ask(self._routes.clear())

    def status(self) -> dict[str, Any]:
        return self._ask(self._routes.status())

    def stop(self) -> dict[str, Any]:
        """Ends the shell and all that it started. Gives the status."""
        self._host._client.interpreters.forget(self.name)
        return self._ask(self._routes.stop())
