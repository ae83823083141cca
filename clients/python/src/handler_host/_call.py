"""The life of a call, a cell or a request, apart from how its caller waits."""

from __future__ import annotations

import inspect
import re
from collections.abc import Awaitable, Coroutine
from typing import Any, Callable, NamedTuple

from . import _json
from ._cells import CellRequest, Display, explain_refusal
from ._client import Client
from ._connection import Event, Work
from ._outcome import HandlerError, Log, Outcome, failed, parse_outcome
from ._request import Request, encode
from ._routes import Route

# How long a cancelled call's caller waits to hear that it has ended, on top of `grace_ms`.
CANCEL_SECONDS = 2


class Question(NamedTuple):
    """A call of a host function. A cell's has a number, as several may be open."""

    function: Callable[[Any], Any]
    input: Any
    number: int | None


class Call(Work):
    def __init__(self, request: Request, input: Any, deliver: Callable[[Event], object]) -> None:
        super().__init__(deliver)
        self._request = request
        # At once, as the caller of `map` may change the input while the call waits for its turn.
        self._payload: bytes | HandlerError
        try:
            self._payload = request.encode(input)
        except HandlerError as error:
            self._payload = error

    @property
    def seconds_to_end(self) -> float:
        """How long to wait for `ended` after a cancel."""
        grace_ms = self._request.grace_ms
        return CANCEL_SECONDS + (grace_ms / 1000 if isinstance(grace_ms, int) else 0) if self.connection else 0

    def begin(self, client: Client) -> None:
        payload, self._payload = self._payload, b""
        if isinstance(payload, HandlerError):
            return self.fail(payload)
        try:
            client.begin(self, self._request.tag, payload)
        except HandlerError as error:
            self.fail(error)

    def finish(self, event: Event) -> None:
        if self.is_cancelled and isinstance(self._request, CellRequest) and not isinstance(event, Outcome):
            self._request.note_unread(event[1])
        super().finish(event)

    def handle(self, event: Event) -> Outcome | Question | Awaitable[object] | None:
        """Gives the outcome, a question to answer, or what an async callback has left to await."""
        if isinstance(event, Outcome) or event[0] == "outcome":
            outcome = explain_refusal(_outcome(event))
            outcome.id = outcome.id or self._request.id
            return outcome
        tag, payload = event
        cell = self._request if isinstance(self._request, CellRequest) else None
        if cell and tag == "response":
            return cell.read_response(payload)
        if self.is_cancelled:
            return None
        pending = None
        if tag == "call" and not self.ended.done():
            try:
                asked = _json.decode(payload)
                return Question(self._request.functions[asked["name"]], asked["input"], asked.get("number"))
            except (ValueError, KeyError) as error:
                # The input may be what cannot be read. The number follows it.
                numbered = re.search(rb',"number":([0-9]+)}$', payload[-40:])
                self.reply_error(error, int(numbered[1]) if numbered else None)
        elif tag in ("stdout", "stderr") and self._request.on_log is not None:
            log = Log(_json.decode(payload))
            log.stream = "stdout" if tag == "stdout" else "stderr"
            pending = self._request.on_log(log)
        elif tag == "display" and cell and cell.on_display is not None:
            pending = cell.on_display(Display(_json.decode(payload)))
        return pending if inspect.isawaitable(pending) else None

    def answer(self, question: Question) -> Coroutine[Any, Any, None] | None:
        """Calls the function and replies. For an async function, the coroutine that this gives does the rest."""
        try:
            result = question.function(question.input)
        except Exception as error:
            self.reply_error(error, question.number)
            return None
        if inspect.isawaitable(result):
            return self._answer_later(result, question.number)
        self._reply_output(result, question.number)
        return None

    async def _answer_later(self, pending: Awaitable[Any], number: int | None) -> None:
        try:
            result = await pending
        except Exception as error:
            self.reply_error(error, number)
        else:
            self._reply_output(result, number)

    def _reply_output(self, result: Any, number: int | None) -> None:
        try:
            payload = _json.encode({"output": result})
        except Exception as why:
            return self.reply_error(ValueError(f"the function's result is not JSON: {why}"), number)
        assert self.connection
        if len(payload) > self.connection.max_length:
            message = f"the function's result is longer than the host's {self.connection.max_length:,} bytes"
            return self.reply_error(ValueError(message), number)
        self.connection.reply(self, payload, number)

    def reply_error(self, error: BaseException, number: int | None) -> None:
        text = type(error).__name__
        try:
            text += f": {error}" if str(error) else ""
        except Exception:
            text += ": its message cannot be shown"
        assert self.connection
        self.connection.reply(self, _json.encode({"error": text.encode(errors="backslashreplace").decode()}), number)


class Query(Work):
    """A request to one of the host's other routes."""

    def begin(self, client: Client, route: Route) -> None:
        client.begin(self, "request", encode(route))

    def handle(self, event: Event) -> dict[str, Any] | None:
        """Gives the response's body once it has come, or raises HandlerError."""
        if isinstance(event, Outcome) or event[0] == "outcome":
            raise HandlerError(_outcome(event))
        if event[0] != "response":
            return None
        try:
            response = _json.decode(event[1])
        except ValueError as why:
            # A stored outcome holds whatever its handler chose.
            raise failed("invalid_output", f"cannot read the response: {why}", started=True) from None
        status, body = response["status"], response.get("body") or {}
        if status >= 400 and "started" in body:
            raise HandlerError(parse_outcome(body))
        # A check that fails has its report, with this status.
        if status >= 400 and not (status == 503 and "ok" in body):
            raise failed("internal", f"the host answered with status {status}", started=True)
        return body


def _outcome(event: Event) -> Outcome:
    if isinstance(event, Outcome):
        return event
    try:
        return parse_outcome(_json.decode(event[1]))
    except (ValueError, TypeError, AttributeError) as why:
        return failed("invalid_output", f"cannot read the outcome: {why}", started=True).outcome
