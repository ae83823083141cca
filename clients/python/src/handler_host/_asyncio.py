"""The asyncio form. Its methods do what those of the blocking form do."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Iterable
from typing import TYPE_CHECKING, Any

from . import _runs, _threads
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


class _Events(asyncio.Queue[Event]):
    """Carries events from any thread to the running loop."""

    def __init__(self) -> None:
        super().__init__()
        self._home = asyncio.get_running_loop()

    def deliver(self, event: Event) -> None:
        # The loop may have closed, and then nobody is waiting.
        with contextlib.suppress(RuntimeError):
            self._home.call_soon_threadsafe(self.put_nowait, event)


class _AsyncCall(Call):
    def __init__(self, request: Request, input: Any) -> None:
        self.events = _Events()
        super().__init__(request, input, self.events.deliver)


class AsyncHost(BaseHost):
    """A private host, or a server by URL and token. Tasks may share it, even those of different event loops."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Cancels the calls in flight, and waits for a private host to exit."""
        self._client.close()
        await asyncio.wrap_future(_threads.submit(self._client.join))

    async def run(self, handler: Handler, input: Any = NO_INPUT, **options: Unpack[Options]) -> Outcome:
        """Gives the call's outcome, however it ends. Those `functions` that are not async run in threads."""
        try:
            request = await self._prepare(handler, options)
        except HandlerError as error:
            return error.outcome
        return await self._run(_AsyncCall(request, input))

    async def call(self, handler: Handler, input: Any = NO_INPUT, **options: Unpack[Options]) -> Any:
        """Gives the handler's result, or raises `HandlerError`."""
        return (await self.run(handler, input, **options)).result()

    async def map(
        self,
        handler: Handler,
        inputs: Iterable[Any] | AsyncIterable[Any],
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        **options: Unpack[Options],
    ) -> AsyncGenerator[Outcome, None]:
        """Yields an outcome for each input, in order. Closing the generator cancels the calls in flight."""
        check_map(concurrency, options)
        try:
            request = await self._prepare(handler, options)
        except HandlerError as error:
            async for _ in _each(inputs):
                yield error.outcome
            return
        slots = asyncio.Semaphore(concurrency)
        window: deque[asyncio.Task[Outcome]] = deque()
        has_room, has_changed = asyncio.Event(), asyncio.Event()

        async def run(call: _AsyncCall) -> Outcome:
            async with slots:
                return await self._run(call)

        async def feed() -> None:
            async for input in _each(inputs):
                # Every further input would fail too, and there may be no end to them.
                self._client.check_open()
                window.append(asyncio.create_task(run(_AsyncCall(request, input))))
                has_changed.set()
                while len(window) >= concurrency * LOOK_AHEAD:
                    has_room.clear()
                    await has_room.wait()

        # A task of its own, so that inputs which are slow to come hold back no outcome.
        feeding = asyncio.create_task(feed())
        feeding.add_done_callback(lambda _: has_changed.set())
        try:
            while window or not feeding.done():
                if not window:
                    has_changed.clear()
                    await has_changed.wait()
                    continue
                # Not by awaiting the task, as a cancel would then reach it alone, and give its slot to the next call.
                if not window[0].done():
                    await asyncio.wait([window[0]])
                yield window.popleft().result()
                has_room.set()
            # An exception from the inputs follows the outcomes that came before it.
            feeding.result()
        finally:
            for task in (feeding, *window):
                task.cancel()
            await asyncio.gather(feeding, *window, return_exceptions=True)

    async def submit(self, handler: Handler, input: Any = NO_INPUT, **options: Unpack[Options]) -> Submitted:
        """Has the server store a run, which outlives this connection. A refusal raises `HandlerError`."""
        request = await self._prepare(handler, options, is_submitted=True)
        return build(Submitted, await self._ask(_runs.submit(request.body(input))))

    async def get_run(self, id: str, *, tenant: str | None = None, wait_ms: float | None = None) -> RunRecord:
        """A run's record, with its outcome once it is done. It waits up to `wait_ms` for that."""
        return _runs.parse_record(await self._ask(_runs.show(id, tenant, wait_ms)))

    async def wait(self, id: str, *, tenant: str | None = None) -> Outcome:
        """A submitted run's outcome, however it ends. It keeps asking through errors that are retryable."""
        wait = _runs.Wait(id, tenant)
        while True:
            try:
                if outcome := wait.outcome_in(await self._ask(wait.route)):
                    return outcome
            except HandlerError as error:
                if not error.retryable:
                    raise
            await asyncio.sleep(wait.next_pause())

    async def cancel(self, id: str, *, tenant: str | None = None) -> bool:
        """Cancels a run. Gives False if none with this id is queued or running."""
        try:
            await self._ask(_runs.cancel(id, tenant))
        except HandlerError as error:
            if _runs.is_not_found(error):
                return False
            raise
        return True

    async def history(self, **filters: Unpack[Filters]) -> AsyncGenerator[RunRecord, None]:
        """Yields the records that match every filter, newest first. It asks for each page as you reach it."""
        pages = _runs.Pages(filters)
        while pages.route:
            for record in pages.records_in(await self._ask(pages.route)):
                yield record

    async def check(self, *languages: str, runtime: str | None = None) -> dict[str, Any]:
        """The report of `handler check`. Its `ok` says whether the host can run these languages."""
        return await self._ask(get("/v1/check", language=languages, runtime=runtime))

    async def handlers(self) -> list[dict[str, Any]]:
        """The host's named handlers, with their descriptions and schemas."""
        return list((await self._ask(get("/v1/handlers")))["handlers"])

    def session(self, name: str) -> AsyncSession:
        """The session with this name. It starts with its first command."""
        return AsyncSession(self, name)

    async def sessions(self) -> list[dict[str, Any]]:
        """The status of every session."""
        return list((await self._ask(get("/v1/sessions")))["sessions"])

    async def _prepare(self, handler: Handler, options: Options, *, is_submitted: bool = False) -> Request:
        request = Request(handler, options, self._client.is_private, is_submitted=is_submitted)
        if request.must_read_files:
            await asyncio.wrap_future(_threads.submit(request.load))
        return request

    async def _run(self, call: _AsyncCall) -> Outcome:
        answering: set[asyncio.Task[None]] = set()
        try:
            call.begin(self._client)
            while not isinstance(step := call.handle(await call.events.get()), Outcome):
                if isinstance(step, Question):
                    answering.add(task := asyncio.create_task(_answer(call, step)))
                    task.add_done_callback(answering.discard)
                elif step is not None:
                    await step
            return step
        except BaseException as error:
            call.cancel()
            if not isinstance(error, GeneratorExit):
                # The caller may be about to remove the call's folders.
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(asyncio.wrap_future(call.ended), call.seconds_to_end)
            raise
        finally:
            for task in answering:
                task.cancel()

    async def _ask(self, route: Route) -> dict[str, Any]:
        events = _Events()
        query = Query(events.deliver)
        try:
            query.begin(self._client, route)
            while (body := query.handle(await events.get())) is None:
                pass
            return body
        finally:
            query.cancel()


async def _answer(call: Call, question: Question) -> None:
    try:
        if inspect.iscoroutinefunction(question.function):
            pending = call.answer(question)
        else:
            pending = await asyncio.wrap_future(_threads.submit(call.answer, question))
        if pending:
            await pending
    except (Exception, asyncio.CancelledError) as error:
        # The function has cancelled itself, or no thread could start. A call that has ended sends no reply.
        call.reply_error(error, question.number)


async def _each(inputs: Iterable[Any] | AsyncIterable[Any]) -> AsyncGenerator[Any, None]:
    if isinstance(inputs, AsyncIterable):
        async for input in inputs:
            yield input
    else:
        for input in inputs:
            yield input


class AsyncSession:
    """A shell and interpreters that keep their state. A request that is refused raises `HandlerError`."""

    def __init__(self, host: AsyncHost, name: str) -> None:
        self.name = name
        self._host, self._ask, self._routes = host, host._ask, SessionRoutes(name)

    async def start(
        self, command: str | None = None, *, ssh: str | None = None, mirror: str | None = None, force: bool = False
    ) -> dict[str, Any]:
        """Starts the session, or keeps the one that exists. Gives its status."""
        return await self._ask(self._routes.start(command, ssh, mirror, force))

    async def exec(
        self, code: str, *, action: str = "terminal", wait_ms: float | None = None, allow_running: bool = False
    ) -> SessionReply:
        """Runs shell text, or code with the action `python` or `nodejs`."""
        return build(SessionReply, await self._ask(self._routes.exec(action, code, wait_ms, allow_running)))

    async def cell(self, code: str, **options: Unpack[CellOptions]) -> CellReply:
        """Runs a cell to its end, in Python by default. Cancelling the task interrupts it, and keeps the variables."""
        request = CellRequest(self.name, code, options, self._host._client.interpreters)
        reply: CellReply = (await self._host._run(_AsyncCall(request, NO_INPUT))).result()
        return reply

    async def output(self, *, wait_ms: float | None = None) -> SessionReply:
        """Waits for the running command, and gives what is new."""
        return build(SessionReply, await self._ask(self._routes.exec("output", None, wait_ms)))

    async def reset(self) -> SessionReply:
        """Replaces the shell with a new one."""
        return build(SessionReply, await self._ask(self._routes.exec("reset", None, None)))

    async def input(
        self,
        data: str | bytes | None = None,
        *,
        signal: str | None = None,
        resize: tuple[int, int] | None = None,
        seq: int | None = None,
    ) -> dict[str, Any]:
        """Types, sends a signal, or sets the columns and rows. Gives the status."""
        return await self._ask(self._routes.input(data, signal, resize, seq))

    async def lines(self, offset: int = 0, limit: int | None = None) -> dict[str, Any]:
        """A part of the transcript, as `lines`, `offset` and `total`."""
        return await self._ask(self._routes.lines(offset, limit))

    async def append(self, text: str) -> None:
        """Adds text to the transcript."""
        await self._ask(self._routes.append(text))

    async def clear(self) -> None:
        """Clears the transcript."""
        await self._ask(self._routes.clear())

    async def status(self) -> dict[str, Any]:
        return await self._ask(self._routes.status())

    async def stop(self) -> dict[str, Any]:
        """Ends the shell and all that it started. Gives the status."""
        self._host._client.interpreters.forget(self.name)
        return await self._ask(self._routes.stop())
