"""Measures cells and E2B sandboxes beside ipykernel, driven by jupyter_client. Exits 1 if a target is missed."""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from holdings import at_rest, describe, tree
from sessions import medians
from sidecar import BINARY, Client, Sidecar, serve
from verdict import at_least, at_most, finish, table, verdict

FIRST_CELL = "import json, re\nprices = json.loads('[3, 4, 5]')\nsum(prices)"
LATER_CELL = "print(len(prices))\nsum(price * 2 for price in prices) // 2"
ANSWER = "12"


class Sandbox:
    """An E2B sandbox, through the same requests as the SDKs make."""

    def __init__(self, client: Client, server: Sidecar) -> None:
        self.client, self.key = client, {"X-API-Key": server.token}
        body = {"templateID": "code-interpreter-v1", "timeout": 3600}
        ticket = json.loads(self.ask("POST", "/v2/sandboxes", body, self.key))
        self.id = ticket["sandboxID"]
        self.headers = {"E2b-Sandbox-Id": self.id, "E2b-Sandbox-Port": "49999"}
        self.headers["X-Access-Token"] = ticket["envdAccessToken"]
        self.headers["E2B-Traffic-Access-Token"] = ticket["trafficAccessToken"]

    def ask(self, method: str, path: str, body: object, headers: dict[str, str]) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        self.client.connection.request(method, path, data, {"Content-Type": "application/json", **headers})
        response = self.client.connection.getresponse()
        if response.status >= 300:
            raise SystemExit(f"{path}: {response.status} {response.read()!r}")
        return response.read()

    def run(self, code: str) -> None:
        lines = [json.loads(line) for line in self.ask("POST", "/execute", {"code": code}, self.headers).splitlines()]
        if [line["text"] for line in lines if line["type"] == "result"] != [ANSWER]:
            raise SystemExit(f"wrong answer: {lines}")

    def close(self) -> None:
        self.ask("DELETE", f"/sandboxes/{self.id}", None, self.key)


class Session:
    def __init__(self, client: Client) -> None:
        self.client, self.path = client, f"/v1/sessions/bench{time.monotonic_ns()}"

    def run(self, code: str) -> None:
        reply = json.loads(self.client.send("POST", f"{self.path}/cells", {"code": code}).read())
        if reply.get("text") != ANSWER:
            raise SystemExit(f"wrong answer: {reply}")

    def close(self) -> None:
        self.client.send("DELETE", self.path).read()


class Kernel:
    def __init__(self) -> None:
        start = importlib.import_module("jupyter_client.manager").start_new_kernel
        self.manager, self.client = start(stderr=subprocess.DEVNULL)

    def run(self, code: str) -> None:
        messages: list[Any] = []
        self.client.execute_interactive(code, output_hook=messages.append, timeout=60)
        if [it["content"]["data"]["text/plain"] for it in messages if it["msg_type"] == "execute_result"] != [ANSWER]:
            raise SystemExit(f"wrong answer: {messages}")

    def close(self) -> None:
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


Kept = Sandbox | Session | Kernel


def started(make: Callable[[], Kept]) -> Kept:
    kept = make()
    kept.run(FIRST_CELL)
    return kept


def start_times(makers: list[Callable[[], Kept]], rounds: int) -> list[float]:
    times: list[list[float]] = [[] for _ in makers]
    for _ in range(rounds):
        for make, taken in zip(makers, times, strict=True):
            began = time.perf_counter()
            with closing(started(make)):
                taken.append(time.perf_counter() - began)
            time.sleep(0.1)
    return [statistics.median(taken) for taken in times]


def idle_mib(make: Callable[[], Kept], count: int) -> float:
    """What each of several adds to the proportional set size of all our descendants, the server included."""

    def total() -> int:
        time.sleep(3)
        return sum(describe(pid).proportional_kib for pid in tree(os.getpid())[1:])

    before = total()
    kept = [started(make) for _ in range(count)]
    added = total() - before
    for each in kept:
        each.close()
    return added / count / 1024


def comparison(server: Sidecar, rounds: int) -> str:
    with closing(Client(server)) as client:
        makers: list[Callable[[], Kept]] = [Kernel, lambda: Sandbox(client, server), lambda: Session(client)]
        starts = start_times(makers, rounds)
        kept = [started(make) for make in makers]
        trips = medians(500, *(partial(each.run, LATER_CELL) for each in kept))
        for each in kept:
            each.close()
        memory = []
        for make in makers:
            # The server closes a connection that is idle for long. This one opens again by itself.
            client.close()
            memory.append(idle_mib(make, 8))
    rows = []
    for index, name in enumerate(["ipykernel", "E2B sandbox", "Session"]):
        start, trip, mib = starts[index], trips[index], memory[index]
        ratios = [at_least(starts[0] / start, 10), at_most(trip / trips[0], 1), at_most(mib / memory[0], 1)]
        ratios = ratios if index else [""] * 3
        figures = [f"{start * 1000:.0f}", ratios[0], f"{trip * 1000:.2f}", f"{1 / trip:.0f}", ratios[1]]
        rows.append([name, *figures, f"{mib:.1f}", ratios[2]])
    head = ["", "Start and first cell, ms", "Sooner by", "Round trip, ms", "Cells/s", "Against ipykernel"]
    return table([*head, "Idle MiB", "Against ipykernel"], rows)


def processor_seconds(pid: int) -> float:
    lines = (path.read_text() for each in tree(pid) for path in Path(f"/proc/{each}/task").glob("*/schedstat"))
    return sum(int(line.split()[0]) for line in lines) / 1e9


def crowd(server: Sidecar, count: int) -> list[str]:
    with closing(Client(server)) as client:
        began = time.perf_counter()
        kept = [started(lambda: Sandbox(client, server)) for _ in range(count)]
        taken = time.perf_counter() - began
        time.sleep(3)
        before = processor_seconds(server.pid)
        time.sleep(5)
        share = (processor_seconds(server.pid) - before) / 5
        mib = sum(describe(pid).proportional_kib for pid in tree(server.pid)) / 1024
        trip = statistics.median(medians(1, *(partial(each.run, LATER_CELL) for each in kept)))
        for each in kept:
            each.close()
    found = f"{mib:.0f} MiB with the server; {share:.0%} of one core while idle; a cell takes {trip * 1000:.1f} ms"
    return [f"{count} sandboxes alive at once", f"{taken:.1f}", found]


def churn(server: Sidecar, count: int) -> list[str]:
    def some(number: int) -> None:
        with closing(Client(server)) as client:
            for _ in range(number):
                started(lambda: Sandbox(client, server)).close()

    before, began = at_rest(server), time.perf_counter()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(some, [count // 4] * 4))
    taken, after = time.perf_counter() - began, at_rest(server)
    [old, *_], [new, *_] = before.processes.values(), after.processes.values()
    left = len(after.processes) - len(before.processes), after.scratch_entries - before.scratch_entries
    found = f"left: {left[0]} processes, {left[1]} files and {new.descriptors - old.descriptors} descriptors"
    found = verdict(found, max(*left, new.descriptors - old.descriptors) <= 0)
    found += f"; the server's memory went from {old.anonymous_kib / 1024:.0f} to {new.anonymous_kib / 1024:.0f} MiB"
    return [f"{count:,} created, used and killed, four at a time", f"{taken:.1f}", found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=BINARY)
    parser.add_argument("--rounds", type=int, default=15, help="starts of each kind")
    parser.add_argument("--alive", type=int, default=100)
    parser.add_argument("--killed", type=int, default=1000)
    args = parser.parse_args()
    # The same Python on both sides.
    with serve(args.binary, f"--python={sys.executable}", sessions_max=args.alive) as server:
        compared = comparison(server, args.rounds)
        rows = [crowd(server, args.alive), churn(server, args.killed)]
    finish(compared, table(["Sandboxes", "Seconds", "Result"], rows))


if __name__ == "__main__":
    main()
