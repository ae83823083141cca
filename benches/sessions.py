"""Measures sessions over HTTP, each figure beside its baseline in the same run. Exits 1 if a target is missed."""

import argparse
import contextlib
import json
import os
import pty
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sidecar import BINARY, Client, Sidecar, serve

MIB = 1 << 20


def ask(client: Client, method: str, path: str, body: object = None) -> Any:
    response = client.send(method, f"/v1/sessions/{path}", body)
    answer = json.loads(response.read())
    if response.status != 200:
        raise SystemExit(f"{path}: {answer}")
    return answer


def run(client: Client, name: str, code: str) -> None:
    reply = ask(client, "POST", f"{name}/exec", {"action": "terminal", "code": code, "wait_ms": 3_600_000})
    if (reply["state"], reply["exit_code"]) != ("done", 0):
        raise SystemExit(f"{code}: {reply['state']}, {reply['output'][-500:]}")


def medians(rounds: int, *actions: Callable[[], object]) -> list[float]:
    """The median seconds of each action. They take turns, so that a change in load affects all alike."""
    times: list[list[float]] = [[] for _ in actions]
    for _ in range(rounds):
        for action, taken in zip(actions, times, strict=True):
            began = time.perf_counter()
            action()
            taken.append(time.perf_counter() - began)
    return [statistics.median(taken) for taken in times]


def flood(size: int, width: int) -> str:
    return f"yes {'x' * (width - 1)} | head -c {size}"


def read_bare_terminal(code: str) -> None:
    master, slave = pty.openpty()
    with subprocess.Popen(["bash", "-c", code], stdin=slave, stdout=slave, stderr=slave):
        os.close(slave)
        # Linux reports the end of a terminal as an error.
        with contextlib.suppress(OSError):
            while os.read(master, 65536):
                pass
    os.close(master)


def peak_memory(server: Sidecar) -> float:
    return int(Path(f"/proc/{server.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def report(name: str, figures: str, ratio: float, target: str, met: bool) -> bool:
    print(f"{name:<26} {figures:<52} {ratio:5.2f}x  {target}: {'met' if met else 'MISSED'}", flush=True)
    return met


def round_trip(client: Client, rounds: int) -> bool:
    bash = shutil.which("bash") or "/bin/bash"
    run(client, "trip", "true")
    ours, spawn = medians(
        rounds,
        lambda: run(client, "trip", "true"),
        lambda: os.waitpid(os.posix_spawn(bash, [bash, "-c", "true"], {}), 0),
    )
    figures = f"{ours * 1e3:.2f} ms; bash -c true {spawn * 1e3:.2f} ms"
    return report("round trip of `true`", figures, ours / spawn, "under 2x", ours < 2 * spawn)


def throughput(client: Client, size: int, width: int) -> bool:
    code = flood(size, width)
    run(client, "flood", "true")
    ours, bare = medians(3, lambda: run(client, "flood", code), lambda: read_bare_terminal(code))
    ask(client, "DELETE", "flood/lines")
    figures = f"{size / MIB / ours:.0f} MiB/s; a bare read loop {size / MIB / bare:.0f} MiB/s"
    return report(f"output, {width}-byte lines", figures, bare / ours, "at least 0.5x", bare / ours >= 0.5)


def line_reads(client: Client, size: int, rounds: int) -> bool:
    def reader(name: str, size: int) -> Callable[[], None]:
        run(client, name, flood(size, 100))
        # Stopped, so that each read also opens the transcript.
        ask(client, "DELETE", name)
        offsets = (number * 7_919_311 % (size // 100 - 100) for number in range(rounds))

        def read() -> None:
            if ask(client, "GET", f"{name}/lines?offset={next(offsets)}&limit=100")["lines"] != ["x" * 99] * 100:
                raise SystemExit("the lines are wrong")

        return read

    large, small = medians(rounds, reader("large", size), reader("small", MIB))
    figures = f"{large * 1e3:.2f} ms from {size // MIB} MiB; {small * 1e3:.2f} ms from 1 MiB"
    return report("reading 100 lines", figures, large / small, "under 1.5x", large < 1.5 * small)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=BINARY)
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--flood-mib", type=int, default=128, help="the output that is timed")
    parser.add_argument("--transcript-mib", type=int, default=1024, help="the large transcript, written to TMPDIR")
    args = parser.parse_args()
    with serve(args.binary) as server:
        # A connection for each part, as the server closes one that idles while a baseline runs.
        met = [round_trip(Client(server), args.rounds)]
        before = peak_memory(server)
        met.append(throughput(Client(server), args.flood_mib * MIB, 100))
        met.append(throughput(Client(server), args.flood_mib * MIB // 16, 2))
        met.append(line_reads(Client(server), args.transcript_mib * MIB, args.rounds))
        print(f"the server's peak memory: {before:.0f} MiB before the output, {peak_memory(server):.0f} MiB after")
    raise SystemExit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
