"""One tenant's latency while another floods the server, and the cost of a call with 200 tenants against 2."""

import argparse
import dataclasses
import itertools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from multiprocessing.synchronize import Event
from pathlib import Path

from sidecar import LeanClient, Sidecar, serve
from timing import Call, Caller, Pace, in_turns, interpreter_flags, learn, options, over_http, timed
from verdict import at_most, finish, table
from workloads import IMPORTS

FLOODED_TARGET = 3
# As much as two runs of one handler differ.
NO_DEARER = 1.05
ROUNDS, CALLS, PAUSE, FLOODERS = 4, 150, 0.01, 64


def as_tenant(server: Sidecar, number: int) -> Sidecar:
    return dataclasses.replace(server, token=f"token-of-tenant-{number}")


@contextmanager
def shared(args: argparse.Namespace, tenants: int, cap: int | None = None) -> Iterator[Sidecar]:
    """Each tenant has a profile with a variable of its own. The first may hold `cap` slots."""
    with tempfile.TemporaryDirectory(prefix="bench-") as root:
        settings = ""
        for number in range(tenants):
            Path(root, str(number)).write_text(f"token-of-tenant-{number}")
            settings += f"[profiles.p{number}]\nenv = {{ TENANT = '{number}' }}\n"
            settings += f"[tenants.t{number}]\ntoken_file = '{number}'\nprofile = 'p{number}'\n"
            settings += f"concurrency = {cap}\n" if cap and number == 0 else ""
        Path(root, "handler.toml").write_text(settings)
        with serve(args.binary, f"--config={root}/handler.toml", *interpreter_flags(args)) as server:
            learn(as_tenant(server, 1), IMPORTS, IMPORTS.request)
            yield server


def flood(server: Sidecar, stop: Event) -> None:
    def call_on(_: int) -> None:
        with over_http(server, IMPORTS.request) as call:
            while not stop.is_set():
                timed(call, 1)

    with ThreadPoolExecutor(FLOODERS) as pool:
        list(pool.map(call_on, range(FLOODERS)))


def gentle(server: Sidecar) -> list[float]:
    times = []
    with over_http(server, IMPORTS.request) as call:
        for number in range(CALLS):
            time.sleep(PAUSE)
            times.append(timed(call, number))
    return times


def flooded(args: argparse.Namespace, cap: int) -> list[str]:
    idle, busy = list[float](), list[float]()
    with shared(args, 2, cap) as server:
        for _ in range(ROUNDS):
            idle += gentle(as_tenant(server, 1))
            # In a process of its own, or its threads would hold up the one that measures.
            stop = multiprocessing.Event()
            flooder = multiprocessing.Process(target=flood, args=(as_tenant(server, 0), stop))
            flooder.start()
            time.sleep(0.3)
            busy += gentle(as_tenant(server, 1))
            stop.set()
            flooder.join()
            if flooder.exitcode:
                raise SystemExit("the flood failed")
    medians = [f"{statistics.median(times):.2f}" for times in (idle, busy)]
    quiet, loud = (statistics.quantiles(times, n=100, method="inclusive")[-1] for times in (idle, busy))
    return [str(cap), *medians, f"{quiet:.2f}", f"{loud:.2f}", at_most(loud / quiet, FLOODED_TARGET)]


@contextmanager
def each_in_turn(server: Sidecar, tenants: int) -> Iterator[Call]:
    def call(value: dict[str, int]) -> object:
        client.head = next(heads)
        outcome = client.run({**IMPORTS.request(), "input": value})
        return outcome["error"] or outcome["output"]

    with closing(LeanClient(server)) as client:
        tokens = [as_tenant(server, number).token.encode() for number in range(tenants)]
        heads = itertools.cycle([client.head.replace(server.token.encode(), token) for token in tokens])
        yield call


def many(args: argparse.Namespace) -> str:
    with ExitStack() as stack:
        callers: dict[str, Caller] = {
            str(count): partial(each_in_turn, stack.enter_context(shared(args, count)), count) for count in (2, 200)
        }
        figures = in_turns(callers, Pace(rounds=6, gentle=1.2, pause=PAUSE, sustained=0.6))
    rows = []
    for count, found in figures.items():
        ratio = at_most(found.median_ms / figures["2"].median_ms, NO_DEARER) if count != "2" else ""
        rows.append([count, f"{found.median_ms:.2f}", f"{found.rate:.0f}", ratio])
    return table(["Tenants", "Median ms", "Sustained calls/s", "Against 2"], rows)


def main() -> None:
    args = options(__doc__).parse_args()
    head = ["The flood's slots", "Median ms, idle", "flooded", "p99 ms, idle", "flooded", "p99 against idle"]
    finish(table(head, [flooded(args, cap) for cap in (1, 2, 8)]), many(args))


if __name__ == "__main__":
    main()
