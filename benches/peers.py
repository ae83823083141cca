"""Other sandboxes, and ours over loopback HTTP, each making the same small Python call from this process."""

import argparse
import importlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from http_calls import BARE, SOURCES, Call, Caller, measure, over_http
from sidecar import BINARY, serve

Row = dict[str, Any]
PACE = argparse.Namespace(calls=200, pause=0.01, seconds=3, clients=2 * len(os.sched_getaffinity(0)))


def program(value: dict[str, int]) -> str:
    return f"{SOURCES['python']}\nimport json\nprint(json.dumps(handler(json.loads({json.dumps(value)!r}))))"


@contextmanager
def sandlock(python: str) -> Iterator[Call]:
    module = importlib.import_module("sandlock")
    readable = [path for path in ("/usr", "/lib", "/lib64", str(Path(python).parents[1])) if Path(path).exists()]
    command = [python, BARE["python"][0]]
    yield lambda value: json.loads(module.Sandbox(fs_readable=readable).run([*command, program(value)]).stdout)


@contextmanager
def pyeryx() -> Iterator[Call]:
    module = importlib.import_module("eryx")
    yield lambda value: json.loads(module.Sandbox().execute(program(value)).stdout)


@contextmanager
def monty() -> Iterator[Call]:
    def call(value: dict[str, int]) -> object:
        with pool.checkout() as session:
            return session.feed_run(f"{SOURCES['python']}\nhandler(value)", inputs={"value": value})

    with importlib.import_module("pydantic_monty").Monty() as pool:
        yield call


def row(name: str, caller: Caller) -> Row:
    figures = measure(caller, PACE)
    return {"name": name, "p50_ms": figures.median_ms, "p99_ms": figures.p99_ms, "calls_per_s": figures.rate}


def rows(python: str) -> list[Row]:
    peers: dict[str, Caller] = {"sandlock": partial(sandlock, python), "pyeryx": pyeryx, "pydantic-monty": monty}
    found = [row(f"python {name}", caller) for name, caller in peers.items()]
    with serve(BINARY, f"--python={python}") as server:
        for name, runtime in (("fresh", "process"), ("WASI", "wasi")):
            body = {"language": "python", "source": SOURCES["python"], "runtime": runtime}
            found.append(row(f"python {name} over HTTP", partial(over_http, server, body)))
    return found
