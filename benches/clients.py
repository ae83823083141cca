"""Calls through the Python client: fresh ones beside two peers, and reused ones beside the Rust library."""

import asyncio
import json
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import peers
from handler_host import AsyncHost, Host
from timing import Call, Caller, Pace, in_turns, options, timed
from verdict import at_most, finish, table, verdict
from workloads import DATACLASS, EMPTY

# Gives the milliseconds and the result of a call for each input.
Turn = Callable[[str, list[Any]], list[tuple[float, Any]]]

AGAINST_MONTY, ADDED_MS = 1.5, 0.3
ROUNDS, CALLS, WARM_UP_CALLS = 5, 500, 60
ASKING = """
import time
def handler(input, context):
    started = time.perf_counter()
    assert context.call("same", input) == input
    return (time.perf_counter() - started) * 1000
"""


def same(value: object) -> object:
    return value


async def same_async(value: object) -> object:
    return value


def fresh_calls(host: Host) -> str:
    def ours(source: str) -> Caller:
        call: Call = partial(host.call, source)
        for number in range(WARM_UP_CALLS):
            timed(call, number)
        return lambda: nullcontext(call)

    callers: dict[str, Caller] = {"pydantic-monty": peers.monty, "pyeryx": peers.pyeryx}
    callers |= {workload.title: ours(workload.source) for workload in (EMPTY["python"], DATACLASS)}
    figures = in_turns(callers, Pace(rounds=5, gentle=0.8, sustained=0.4))
    rows = []
    for name, found in figures.items():
        ratio = found.median_ms / figures["pydantic-monty"].median_ms
        target = AGAINST_MONTY if name == EMPTY["python"].title else None
        rows.append([name, f"{found.median_ms:.2f}", f"{found.rate:.0f}", at_most(ratio, target)])
    return table(["Fresh call", "Median ms", "Sustained calls/s", "Against Monty's time"], rows)


@contextmanager
def library(python: str) -> Iterator[Turn]:
    def turn(source: str, inputs: list[Any]) -> list[tuple[float, Any]]:
        assert program.stdin and program.stdout
        print(json.dumps({"python": python, "source": source, "inputs": inputs}), file=program.stdin, flush=True)
        return [(time_ms, result) for time_ms, result in json.loads(program.stdout.readline())]

    command = ["cargo", "bench", "--quiet", "--workspace", "--bench", "reuse"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as program:
        yield turn


def blocking_turn(host: Host, source: str, inputs: list[Any]) -> list[tuple[float, Any]]:
    rows = []
    for value in inputs:
        started = time.perf_counter()
        result = host.call(source, value, reuse="bench", functions={"same": same})
        rows.append(((time.perf_counter() - started) * 1000, result))
    return rows


async def asyncio_turn(host: AsyncHost, source: str, inputs: list[Any]) -> list[tuple[float, Any]]:
    rows = []
    for value in inputs:
        started = time.perf_counter()
        result = await host.call(source, value, reuse="bench", functions={"same": same_async})
        rows.append(((time.perf_counter() - started) * 1000, result))
    return rows


def reused_calls(turns: dict[str, Turn]) -> str:
    inputs = [{"a": number, "b": 1} for number in range(CALLS)]
    calls: dict[str, list[float]] = {name: [] for name in turns}
    trips: dict[str, list[float]] = {name: [] for name in turns}
    for _ in range(ROUNDS):
        for name, turn in turns.items():
            times, results = zip(*turn(EMPTY["python"].source, inputs), strict=True)
            if list(results) != [{"sum": number + 1} for number in range(CALLS)]:
                raise SystemExit(f"a wrong answer from {name}")
            calls[name] += times[WARM_UP_CALLS:]
            trips[name] += [result for _, result in turn(ASKING, inputs)][WARM_UP_CALLS:]

    def cells(times: dict[str, list[float]], name: str) -> list[str]:
        own = statistics.median(times[name])
        added = own - statistics.median(times["Rust library"])
        judged = f"{added:.2f} ({verdict(f'at most {ADDED_MS}', added <= ADDED_MS)})"
        return [f"{own:.2f}", "" if name == "Rust library" else judged]

    rows = [
        [name, *cells(calls, name), f"{1000 / statistics.mean(calls[name]):.0f}", *cells(trips, name)] for name in turns
    ]
    return table(["Reused call", "Median ms", "Added ms", "Calls/s", "Host function, ms", "Added ms"], rows)


def main() -> None:
    args = options(__doc__).parse_args()
    # The program behind any launcher, as in calls.rs.
    python = subprocess.check_output(["python3", "-c", "import sys; print(sys.executable)"], text=True).strip()
    flags = [f"--python={python}"]
    with Host(binary=args.binary, args=flags) as host, asyncio.Runner() as loop, library(python) as rust:
        other = AsyncHost(binary=args.binary, args=flags)
        turns: dict[str, Turn] = {
            "Rust library": rust,
            "`Host`": partial(blocking_turn, host),
            "`AsyncHost`": lambda source, inputs: loop.run(asyncio_turn(other, source, inputs)),
        }
        reused = reused_calls(turns)
        loop.run(other.close())
        fresh = fresh_calls(host)
    finish(fresh, reused)


if __name__ == "__main__":
    main()
