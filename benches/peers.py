"""Other sandboxes, and ours over loopback HTTP, each making the same small Python call from this process."""

import argparse
import importlib
import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from http_calls import BARE, SOURCES, Call, Caller, measure, over_http
from sidecar import BINARY, Client, peak_memory, serve

Row = dict[str, Any]
INPUT = {"a": 1, "b": 2}
PACE = argparse.Namespace(calls=200, pause=0.02, seconds=3, clients=2 * len(os.sched_getaffinity(0)))


def program(value: dict[str, int]) -> str:
    return f"{SOURCES['python']}\nimport json\nprint(json.dumps(handler(json.loads({json.dumps(value)!r}))))"


def in_sandlock(python: str, code: str, *granted: str) -> str:
    readable = [path for path in ("/usr", "/lib", "/lib64", str(Path(python).parents[1])) if Path(path).exists()]
    sandbox = importlib.import_module("sandlock").Sandbox(fs_readable=[*readable, *granted])
    return str(sandbox.run([python, BARE["python"][0], code]).stdout.decode())


@contextmanager
def sandlock(python: str) -> Iterator[Call]:
    yield lambda value: json.loads(in_sandlock(python, program(value)))


def sandlock_memory(python: str) -> int:
    return peak_memory(in_sandlock(python, f"{program(INPUT)}\nprint(open('/proc/self/status').read())", "/proc"))


@contextmanager
def pyeryx() -> Iterator[Call]:
    module = importlib.import_module("eryx")
    yield lambda value: json.loads(module.Sandbox().execute(program(value)).stdout)


def pyeryx_memory() -> int:
    return int(importlib.import_module("eryx").Sandbox().execute(program(INPUT)).peak_memory_bytes)


@contextmanager
def monty() -> Iterator[Call]:
    def call(value: dict[str, int]) -> object:
        with pool.checkout() as session:
            return session.feed_run(f"{SOURCES['python']}\nhandler(value)", inputs={"value": value})

    with importlib.import_module("pydantic_monty").Monty() as pool:
        yield call


def monty_memory() -> int:
    with importlib.import_module("pydantic_monty").Monty() as pool, pool.checkout() as session:
        session.feed_run(f"{SOURCES['python']}\nhandler(value)", inputs={"value": INPUT})
        return peak_memory(Path(f"/proc/{session.worker_pid}/status").read_text())


def row(name: str, caller: Caller, memory: int) -> Row:
    figures = measure(caller, PACE)
    times = {"p50_ms": figures.median_ms, "p99_ms": figures.p99_ms}
    return {"name": f"python {name}", **times, "calls_per_s": figures.rate, "memory_bytes": memory}


def rows(python: str) -> list[Row]:
    found = [
        row("sandlock", partial(sandlock, python), sandlock_memory(python)),
        row("pyeryx", pyeryx, pyeryx_memory()),
        row("pydantic-monty", monty, monty_memory()),
    ]
    with serve(BINARY, f"--python={python}") as server:
        for name, runtime in (("fresh", "process"), ("WASI", "wasi")):
            body = {"language": "python", "source": SOURCES["python"], "runtime": runtime}
            with closing(Client(server)) as client:
                memory = client.run({**body, "input": INPUT})["usage"]["peak_memory_bytes"]
            found.append(row(f"{name} over HTTP", partial(over_http, server, body), memory))
    return found
