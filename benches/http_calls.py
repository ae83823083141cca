"""Calls over loopback HTTP beside a bare spawn of the same interpreter for each call, in one run.

The figures include this Python client's own cost on the same cores. The exit code is 1 if a target is missed.
The table is printed only once it is whole, so a run that fails publishes nothing.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sidecar import BINARY, Client, Sidecar, serve

SOURCES = {
    "python": "def handler(input): return {'sum': input['a'] + input['b']}",
    "node": "function handler(input) { return {sum: input.a + input.b} }",
}
BARE = {
    "python": ["-c", SOURCES["python"] + "\nimport json, sys\nprint(json.dumps(handler(json.load(sys.stdin))))"],
    "node": ["-e", SOURCES["node"] + "\nconsole.log(JSON.stringify(handler(JSON.parse(fs.readFileSync(0, 'utf8')))))"],
}
MODES: dict[str, dict[str, str]] = {"fresh": {}, "wasi": {"runtime": "wasi"}, "reuse": {"reuse": "bench"}}
# A gentle pace leaves time for the next spare to start.
LEAST_PAUSES = {("node", "fresh"): 0.25}
LATENCY_TARGETS = {("python", "fresh"): 10, ("node", "fresh"): 10}
RATE_TARGETS = {
    ("python", "fresh"): 5,
    ("python", "wasi"): 10,
    ("node", "wasi"): 10,
    ("python", "reuse"): 25,
    ("node", "reuse"): 25,
}

Call = Callable[[dict[str, int]], object]
Caller = Callable[[], AbstractContextManager[Call]]


@dataclass(frozen=True)
class Figures:
    median_ms: float
    p99_ms: float
    rate: float
    loaded_p99_ms: float


@contextmanager
def bare(command: list[str]) -> Iterator[Call]:
    def call(value: dict[str, int]) -> object:
        done = subprocess.run(command, input=json.dumps(value).encode(), stdout=subprocess.PIPE, check=True)
        return json.loads(done.stdout)

    yield call


@contextmanager
def over_http(server: Sidecar, body: dict[str, str]) -> Iterator[Call]:
    def call(value: dict[str, int]) -> object:
        outcome = client.run({**body, "input": value})
        return outcome["error"] or outcome["output"]

    with closing(Client(server)) as client:
        yield call


def timed(call: Call, number: int) -> float:
    started = time.perf_counter()
    answer = call({"a": number, "b": 1})
    elapsed = time.perf_counter() - started
    if answer != {"sum": number + 1}:
        raise SystemExit(f"a wrong answer: {answer}")
    return elapsed * 1000


def p99(times: list[float]) -> float:
    return statistics.quantiles(times, n=100, method="inclusive")[-1]


def measure(caller: Caller, args: argparse.Namespace, least_pause: float = 0) -> Figures:
    gentle = []
    with caller() as call:
        for number in range(-5, args.calls):
            time.sleep(max(args.pause, least_pause))
            gentle.append(timed(call, number))
    del gentle[:5]

    def sustain(_: int) -> list[float]:
        times: list[float] = []
        with caller() as call:
            while time.perf_counter() < started + args.seconds:
                times.append(timed(call, len(times)))
        return times

    started = time.perf_counter()
    with ThreadPoolExecutor(args.clients) as pool:
        loaded = [took for times in pool.map(sustain, range(args.clients)) for took in times]
    return Figures(statistics.median(gentle), p99(gentle), len(loaded) / (time.perf_counter() - started), p99(loaded))


def interpreter(language: str, program: str) -> str:
    """The program behind any pyenv or nvm launcher, whose own cost would flatter the server."""
    ask = ["-c", "import sys; print(sys.executable)"] if language == "python" else ["-p", "process.execPath"]
    return subprocess.run([program, *ask], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def ratio(value: float, target: int | None) -> str:
    return f"{value:.1f}×" + ("" if target is None else f" (target {target}×{'' if value >= target else ', missed'})")


def row(name: str, figures: Figures, latency: str, rate: str) -> str:
    gentle = f"{figures.median_ms:.2f} | {figures.p99_ms:.2f} | {latency}"
    return f"| {name} | {gentle} | {figures.rate:.0f} | {figures.loaded_p99_ms:.2f} | {rate} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=BINARY)
    parser.add_argument("--python", default="python3")
    parser.add_argument("--node", default="node")
    parser.add_argument("--languages", nargs="+", choices=SOURCES, default=list(SOURCES))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--calls", type=int, default=100, help="calls at a gentle pace, for each row")
    parser.add_argument("--pause", type=float, default=0.02, help="seconds between those calls")
    parser.add_argument("--seconds", type=float, default=5, help="length of each sustained run")
    parser.add_argument("--clients", type=int, default=2 * len(os.sched_getaffinity(0)), help="its client threads")
    args = parser.parse_args()

    programs = {language: interpreter(language, getattr(args, language)) for language in args.languages}
    lines = [
        f"{len(os.sched_getaffinity(0))} cores, {args.clients} client threads, {', '.join(programs.values())}\n",
        "| Call | Median ms | p99 ms | Lower by | Sustained calls/s | Sustained p99 ms | Higher by |",
        "|---|---|---|---|---|---|---|",
    ]
    with serve(args.binary, *(f"--{language}={program}" for language, program in programs.items())) as server:
        for language, program in programs.items():
            base = measure(partial(bare, [program, *BARE[language]]), args)
            lines.append(row(f"{language}, bare spawn", base, "", ""))
            for mode in args.modes:
                body = {"language": language, "source": SOURCES[language], **MODES[mode]}
                ours = measure(partial(over_http, server, body), args, LEAST_PAUSES.get((language, mode), 0))
                latency = ratio(base.median_ms / ours.median_ms, LATENCY_TARGETS.get((language, mode)))
                rate = ratio(ours.rate / base.rate, RATE_TARGETS.get((language, mode)))
                lines.append(row(f"{language}, {mode}", ours, latency, rate))
    print(*lines, sep="\n")
    return int(any("missed" in line for line in lines))


if __name__ == "__main__":
    sys.exit(main())
