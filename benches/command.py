"""One `handler run` beside a bare spawn of the same interpreter: a small call, and echoes of 3 and 32 MiB."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from http_calls import BARE, SOURCES, interpreter
from sidecar import BINARY

ECHO = {"python": "def handler(input): return input", "node": "function handler(input) { return input }"}
MIB = 1 << 20


def run(command: list[str], given: Path) -> float:
    with given.open("rb") as stdin:
        started = time.perf_counter()
        done = subprocess.run(command, stdin=stdin, stdout=subprocess.PIPE, check=True)
    elapsed = time.perf_counter() - started
    if len(done.stdout) < given.stat().st_size // 2:
        sys.exit(f"a wrong answer: {done.stdout[:100]!r}")
    return elapsed * 1000


def host_memory(command: list[str], given: Path) -> int:
    """The command's own peak, read while it waits to write its result."""
    with given.open("rb") as stdin, subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        os.read(process.stdout.fileno(), 1)
        status = Path(f"/proc/{process.pid}/status").read_text()
        process.stdout.read()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def main() -> None:
    print("| Call | Bare ms | `handler run` ms | Ratio | Target | Host memory |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        given = Path(folder, "input.json")
        for language, name in (("python", "python3"), ("node", "node")):
            program, (flag, bare_source) = interpreter(language, name), BARE[language]
            for mib, rounds, target in ((0, 60, "1.3×"), (3, 9, ""), (32, 7, "1.5×, and 4× in memory")):
                source = ECHO[language] if mib else SOURCES[language]
                given.write_text(json.dumps({"text": "x" * mib * MIB} if mib else {"a": 1, "b": 2}))
                bare = [program, flag, bare_source.replace(SOURCES[language], source)]
                ours = [str(BINARY), "run", f"--{language}={program}", "--lang", language, "-e", source]
                # They take turns, so that a drift in the machine's speed touches both.
                times = [(run(bare, given), run(ours, given)) for _ in range(rounds + 1)][1:]
                bare_ms, our_ms = (statistics.median(column) for column in zip(*times, strict=True))
                memory = f"{host_memory(ours, given) / (mib * MIB):.1f}× the input" if mib == 32 else ""
                call = f"{language}, {f'{mib} MiB echo' if mib else 'small'}"
                print(f"| {call} | {bare_ms:.1f} | {our_ms:.1f} | {our_ms / bare_ms:.2f}× | {target} | {memory} |")


if __name__ == "__main__":
    main()
