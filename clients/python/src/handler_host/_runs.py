"""Submitted runs and the history, apart from how their caller waits."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any, Literal, TypedDict, Union
from urllib.parse import quote, urlencode

from ._outcome import HandlerError, Outcome, build, invalid, parse_outcome
from ._request import whole
from ._routes import Route

POLL_MS = 30_000
FIRST_PAUSE_SECONDS = 0.05
LONGEST_PAUSE_SECONDS = 1.0


@dataclass
class Submitted:
    """A run that the server has stored."""

    id: str
    state: str


@dataclass
class RunRecord:
    """What the server knows of a run. `outcome` is None until a submitted run is done, and in the history."""

    id: str
    state: str
    api: str
    submitted: bool
    created_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None
    tenant: str | None = None
    handler: str | None = None
    language: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    ok: bool | None = None
    error_kind: str | None = None
    outcome: Outcome | None = None


# Spelled with Union, so that Python 3.9 can evaluate the hints.
# ruff: noqa: UP007
class Filters(TypedDict, total=False):
    """The keyword arguments of `history`. None leaves one out."""

    state: Union[Literal["queued", "running", "done", "all"], None]
    handler: Union[str, None]
    labels: Union[Mapping[str, str], None]
    since: Union[datetime, str, None]
    until: Union[datetime, str, None]
    tenant: Union[str, None]
    page_size: Union[int, None]


def submit(body: dict[str, Any]) -> Route:
    return {"method": "POST", "path": "/v1/runs", "body": body}


def show(id: str, tenant: str | None, wait_ms: float | None) -> Route:
    return _route("GET", id, {"tenant": tenant, "wait_ms": whole("wait_ms", wait_ms)})


def cancel(id: str, tenant: str | None) -> Route:
    return _route("DELETE", id, {"tenant": tenant})


def is_not_found(error: HandlerError) -> bool:
    return error.outcome.error is not None and error.outcome.error.type == "NotFound"


def _route(method: str, id: str, query: dict[str, Any]) -> Route:
    if not isinstance(id, str):
        raise TypeError(f"a run's id is a str, not {type(id).__name__}")
    if not id:
        raise invalid("the run's id is empty")
    return {"method": method, "path": _path(id, query)}


def _path(id: str | None, query: dict[str, Any]) -> str:
    given = {name: value for name, value in query.items() if value is not None}
    try:
        tail = "" if id is None else "/" + quote(id, safe="")
        return f"/v1/runs{tail}?{urlencode(given, doseq=True, quote_via=quote)}"
    except UnicodeEncodeError:
        raise invalid("an id or a filter holds half of a surrogate pair") from None


def parse_record(members: dict[str, Any]) -> RunRecord:
    for name in ("created_at", "started_at", "ended_at"):
        if text := members.get(name):
            # Before Python 3.11, it does not take a Z.
            members[name] = datetime.fromisoformat(text.replace("Z", "+00:00"))
    if outcome := members.get("outcome"):
        members["outcome"] = parse_outcome(outcome)
    return build(RunRecord, members)


class Wait:
    """The long polls for one run's outcome."""

    def __init__(self, id: str, tenant: str | None) -> None:
        self.route = show(id, tenant, POLL_MS)
        self._pause = FIRST_PAUSE_SECONDS
        self._asked = time.monotonic()

    def outcome_in(self, body: dict[str, Any]) -> Outcome | None:
        record = parse_record(body)
        if record.state == "done" and record.outcome is None:
            raise invalid(f"the call {record.id!r} was not submitted, so the server has not kept its outcome")
        return record.outcome

    def next_pause(self) -> float:
        """Spaces out the polls that end at once, as when the server is stopping or down."""
        now = time.monotonic()
        self._asked = max(now, self._asked + self._pause)
        self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)
        return self._asked - now


class Pages:
    """A walk through the history. `route` asks for the next page, and is None after the last."""

    def __init__(self, filters: Filters) -> None:
        if unknown := filters.keys() - Filters.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        self._query = {
            "state": filters.get("state") or "all",
            "handler": filters.get("handler"),
            "label": [_label(*pair) for pair in (filters.get("labels") or {}).items()],
            "since": _time(filters.get("since")),
            "until": _time(filters.get("until")),
            "tenant": filters.get("tenant"),
            "limit": filters.get("page_size"),
        }
        self.route: Route | None = self._page(None)

    def records_in(self, body: dict[str, Any]) -> list[RunRecord]:
        # An older server ignores the filters, and lists its calls in flight.
        if "next" not in body:
            raise invalid("the server is too old to keep a history", "upgrade the server")
        self.route = None if body["next"] is None else self._page(body["next"])
        return [parse_record(each) for each in body["runs"]]

    def _page(self, cursor: str | None) -> Route:
        return {"method": "GET", "path": _path(None, {**self._query, "cursor": cursor})}


def _label(key: str, value: str) -> str:
    if not (isinstance(key, str) and isinstance(value, str)):
        raise TypeError("labels must map names to str")
    # The server would split it there, and match another label.
    if "=" in key:
        raise invalid(f"the label's key {key!r} holds a `=`")
    return f"{key}={value}"


def _time(given: datetime | str | None) -> str | None:
    if isinstance(given, datetime):
        return given.astimezone(timezone.utc).isoformat().replace("+00:00", "Z")
    return given
