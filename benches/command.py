"""`handler run` beside a bare spawn of the same interpreter: a small call, echoes, `--lines`, and the time to kill."""

import json
import os
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from http_calls import BARE, SOURCES, interpreter
from sidecar import BINARY, peak_memory

ECHO = {"python": "def handler(input): return input", "node": "function handler(input) { return input }"}
MIB = 1 << 20
# Twenty descendants, each double-forked into a session of its own and deaf to TERM.
BROOD = """
import os, signal, time
def handler(input):
    pipe = os.open(input, os.O_WRONLY)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for _ in range(20):
        if os.fork() == 0:
            os.setsid()
            os._exit(0) if os.fork() else time.sleep(60)
        os.wait()
    os.write(pipe, b".")
    time.sleep(60)
"""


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
    return peak_memory(status)


def lines_per_second(language: str, count: int, given: Path, *flags: str) -> float:
    given.write_text('{"a":1,"b":2}\n' * count)
    command = [str(BINARY), "run", "--lines", *flags, "--lang", language, "-e", SOURCES[language]]
    return count / run(command, given) * 1000


def time_to_kill(mode: str, ending: signal.Signals, folder: str) -> float:
    """Milliseconds from a signal to the command until a pipe that all its descendants hold has closed."""
    pipe = Path(folder, "pipe")
    os.mkfifo(pipe)
    command = [str(BINARY), "run", f"--sandbox={mode}", "--write", folder, "--input", json.dumps(str(pipe))]
    with (
        subprocess.Popen([*command, "--lang", "python", "-e", BROOD], stderr=subprocess.DEVNULL) as process,
        pipe.open("rb", buffering=0) as held,
    ):
        held.read(1)
        started = time.perf_counter()
        process.send_signal(ending)
        if not select.select([held], [], [], 10)[0]:
            sys.exit(f"a descendant outlived {ending.name} under --sandbox {mode}")
        elapsed = time.perf_counter() - started
    pipe.unlink()
    return elapsed * 1000


def print_lines(given: Path) -> None:
    print("\n| `--lines` | Lines/s, fresh | Lines/s, `--reuse` |\n|---|---|---|")
    for language, count in (("python", 3000), ("node", 150)):
        fresh, reused = lines_per_second(language, count, given), lines_per_second(language, 50_000, given, "--reuse")
        print(f"| {language} | {fresh:.0f} | {reused:.0f} |")


def print_kills(folder: str) -> None:
    print("\n| `--sandbox` | Ms to kill on Ctrl-C | On the host's `SIGKILL` | Target |\n|---|---|---|---|")
    for mode in ("auto", "landlock", "namespaces", "off"):
        worst = [max(time_to_kill(mode, end, folder) for _ in range(10)) for end in (signal.SIGINT, signal.SIGKILL)]
        print(f"| {mode} | {worst[0]:.1f} | {worst[1]:.1f} | 100 |")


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
        print_lines(given)
        print_kills(folder)


if __name__ == "__main__":
    main()
