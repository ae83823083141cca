"""Handlers as teams keep them, each beside its plainer twin, in turns. Exits with 1 if a target is missed."""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sidecar import serve
from timing import Caller, Pace, add_pace, in_turns, interpreter_flags, options, over_http, pace_of, spawning, timed
from verdict import at_most, finish, table

TYPESCRIPT_TARGET = 1.2
# As much as two runs of one handler differ.
NO_SLOWER = 1.05
WARM_UP_CALLS = 60

PYTHON = {
    "handler.py": "import csv, datetime, decimal, re\nfrom rules import add\nfrom .shape import answer\n"
    "def handler(input): return answer(add(input['a'], input['b']))\n",
    "rules.py": "def add(a, b): return a + b\n",
    "shape.py": "def answer(total): return {'sum': total}\n",
}
# What stands between angle quotes is only in the TypeScript.
SCRIPT = {
    "handler": "import { add } from './rules.js';\nimport { answer } from './shape.js';\n"
    "«interface Pair { a: number; b: number }»\n"
    "export const handler = ({ a, b }«: Pair») => answer(add(a, b));\n",
    "rules": "export const add = (a«: number», b«: number») => a + b;\n",
    "shape": "export const answer = (sum«: number») => ({ sum });\n",
}
ALONE = "export const handler = ({ a, b }«: { a: number; b: number }») => ({ sum: a + b });\n"
DATACLASS = """from dataclasses import dataclass
@dataclass
class Pair:
    a: int
    b: int
def handler(pair: Pair):
    pair = Pair(**pair) if isinstance(pair, dict) else pair
    return {"sum": pair.a + pair.b}
"""


class Pair(NamedTuple):
    title: str
    plain: dict[str, object]
    other: dict[str, object]
    target: float | None


def as_language(text: str, extension: str) -> str:
    pieces = text.replace("»", "«").split("«")
    return "".join(pieces if extension == "ts" else pieces[::2])


def lay_out(root: Path) -> None:
    def folder(name: str, files: dict[str, str], count: int) -> None:
        (root / name).mkdir()
        extension = next(iter(files)).partition(".")[2]
        unused = {f"unused{number}.{extension}": "" for number in range(count - len(files))}
        for file, text in (files | unused).items():
            (root / name / file).write_text(text)

    for count in (10, 2000):
        folder(f"py{count}", PYTHON, count)
        for extension in ("js", "ts"):
            files = {f"{stem}.{extension}": as_language(text, extension) for stem, text in SCRIPT.items()}
            folder(f"{extension}{count}", files, count)
    for extension in ("js", "ts"):
        (root / f"alone_{extension}.{extension}").write_text(as_language(ALONE, extension))
    (root / "pair.py").write_text(DATACLASS)


def pairs() -> list[Pair]:
    found = []
    for runtime, where in (("process", ""), ("wasi", ", WASI")):
        twins = [
            ("TypeScript file", "alone_js", "alone_ts", TYPESCRIPT_TARGET),
            ("TypeScript folder", "js10", "ts10", TYPESCRIPT_TARGET),
            ("2,000 files, Python", "py10", "py2000", NO_SLOWER),
            ("2,000 files, TypeScript", "ts10", "ts2000", NO_SLOWER),
        ]
        for title, plain, other, target in twins:
            requests: list[dict[str, object]] = [{"handler": name, "runtime": runtime} for name in (plain, other)]
            found.append(Pair(title + where, requests[0], requests[1], target))
        untyped: dict[str, object] = {"handler": "pair", "runtime": runtime}
        found.append(Pair(f"Typed dataclass{where}", untyped, {**untyped, "typed": True}, None))
    return found


def row(
    title: str, callers: dict[str, Caller], target: float | None, args: argparse.Namespace, calls: int
) -> list[str]:
    for caller in callers.values():
        with caller() as call:
            for number in range(calls):
                timed(call, number)
    plain, other = in_turns(callers, pace_of(args)).values()
    times = f"{plain.median_ms:.2f}", f"{other.median_ms:.2f}", at_most(other.median_ms / plain.median_ms, target)
    return [title, *times, f"{plain.rate:.0f}", f"{other.rate:.0f}"]


def main() -> None:
    parser = options(__doc__)
    add_pace(parser, Pace(gentle=0.4, sustained=0.25))
    args, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory(prefix="bench-") as root:
        lay_out(Path(root))
        with serve(args.binary, f"--handlers={root}", *interpreter_flags(args)) as server:
            for title, plain, other, target in pairs():
                callers: dict[str, Caller] = {
                    name: partial(over_http, server, body.copy) for name, body in (("plain", plain), ("other", other))
                }
                rows.append(row(title, callers, target, args, WARM_UP_CALLS))
        command = [str(args.binary), "run", *interpreter_flags(args)]
        runs: dict[str, Caller] = {
            name: partial(spawning, [*command, f"{root}/{name}"], dict(os.environ)) for name in ("js10", "ts10")
        }
        rows.append(row("TypeScript folder, `handler run`", runs, TYPESCRIPT_TARGET, args, 1))
    finish(table(["Handler", "Twin ms", "Its ms", "Ratio", "Twin calls/s", "Its calls/s"], rows))


if __name__ == "__main__":
    main()
