"""A page of the history from 1,000,000 records beside one from 1,000, and an ordinary call with and without a record.

The records are written straight into the store of a stopped server. Exits with 1 if a target is missed.
"""

import argparse
import json
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import workloads
from sidecar import Client, Sidecar, serve
from timing import Pace, add_pace, in_turns, interpreter_flags, learn, options, over_http, pace_of
from verdict import at_most, finish, table

TARGET = 1.5
FORMAT_VERSION = 1
FEW, PAGE = 1000, 100
MICROSECONDS_APART = 1000
# Each filter fills a page from the small history too. `{middle}` is the time of the record in the middle.
FILTERS = {
    "None": "",
    "Handler": "&handler=h1",
    "A label on 1 in 3": "&label=flow=f1",
    "A label on the oldest 100": "&label=batch=first",
    "Handler and label": "&handler=h1&label=flow=f1",
    "Tenant": "&tenant=t1",
    "Time": "&until={middle}",
}


def fill(data: Path, count: int, start: int) -> None:
    def records() -> Iterator[tuple[int, str, str, dict[str, str]]]:
        for number in range(count):
            labels = {"flow": f"f{number % 3}"} | ({"batch": "first"} if number < PAGE else {})
            yield start + number * MICROSECONDS_APART, f"t{number % 5}", f"h{number % 2}", labels

    def tags() -> Iterator[tuple[str, int, str]]:
        for created, tenant, handler, labels in records():
            yield f"handler {handler}", created, tenant
            yield from ((f"label {key}={value}", created, tenant) for key, value in labels.items())

    with closing(sqlite3.connect(data / "runs.db")) as db, db:
        if db.execute("PRAGMA user_version").fetchone() != (FORMAT_VERSION,):
            raise SystemExit("the store has another format than the one that this benchmark writes")
        db.executemany(
            "INSERT INTO runs VALUES (:time, :tenant, 'run-' || :time, 0, 'http', :handler, 'python', '', :labels,"
            " NULL, :time, :time, NULL, 500, NULL, NULL)",
            (
                {"time": created, "tenant": tenant, "handler": handler, "labels": json.dumps(labels)}
                for created, tenant, handler, labels in records()
            ),
        )
        db.executemany("INSERT INTO tags VALUES (?, ?, ?)", tags())
        db.execute("INSERT INTO sizes SELECT tenant, sum(size) FROM runs GROUP BY tenant")


def with_history(stack: ExitStack, binary: Path, count: int) -> tuple[Sidecar, str]:
    """A server with this many records, and the time of the one in the middle."""
    data = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
    with serve(binary, data=data):
        pass
    start = time.time_ns() // 1000 - count * MICROSECONDS_APART
    fill(data, count, start)
    middle = datetime.fromtimestamp((start + count // 2 * MICROSECONDS_APART) / 1e6, UTC)
    return stack.enter_context(serve(binary, data=data, serve_history_max_size="100GiB")), f"{middle:%FT%T.%fZ}"


def page_ms(client: Client, query: str) -> float:
    started = time.perf_counter()
    answer = client.send("GET", f"/v1/runs?state=done&limit={PAGE}{query}").read()
    elapsed = time.perf_counter() - started
    if len(json.loads(answer).get("runs", [])) != PAGE:
        raise SystemExit(f"the page for {query!r} is not full: {answer[:200]!r}")
    return elapsed * 1000


def pages(args: argparse.Namespace) -> str:
    rows = []
    with ExitStack() as stack:
        servers = [with_history(stack, args.binary, count) for count in (FEW, args.records)]
        sides = [(stack.enter_context(closing(Client(server))), middle) for server, middle in servers]
        for title, query in FILTERS.items():
            turns = [[page_ms(client, query.format(middle=at)) for client, at in sides] for _ in range(args.pages)]
            few, many = (statistics.median(times) for times in zip(*turns, strict=True))
            rows.append([title, f"{few:.2f}", f"{many:.2f}", at_most(many / few, TARGET)])
    return table(["Filter", f"{FEW:,} records, ms", f"{args.records:,} records, ms", "Ratio"], rows)


def calls(args: argparse.Namespace) -> str:
    workload, flags = workloads.EMPTY["python"], interpreter_flags(args)
    with serve(args.binary, *flags) as off, serve(args.binary, *flags, serve_record_calls="true") as on:
        sides = {"off": off, "on": on}
        for server in sides.values():
            learn(server, workload, workload.request)
        callers = {name: partial(over_http, server, workload.request) for name, server in sides.items()}
        figures = in_turns(callers, pace_of(args))
        with closing(Client(on)) as client:
            if not json.loads(client.send("GET", "/v1/runs?state=done").read())["runs"]:
                raise SystemExit("no call was recorded")
    rows = [[name, f"{side.median_ms:.2f}", f"{side.p99_ms:.2f}", f"{side.rate:.0f}"] for name, side in figures.items()]
    return table(["`record_calls`", "Median ms", "p99 ms", "Sustained calls/s"], rows)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--records", type=int, default=1_000_000, help="the size of the large history")
    parser.add_argument("--pages", type=int, default=100, help="how often each page is read")
    add_pace(parser, Pace())
    args = parser.parse_args()
    finish(pages(args), calls(args))


if __name__ == "__main__":
    main()
