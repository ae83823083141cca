"""Sends a server many mixed calls at once: good, raising, timing out, cancelled, hung up on and out of memory.

The exit code is 1 unless each caller gets its own right answer, and memory, descriptors, processes and scratch
folders end where they were after the first fifth of the calls.
"""

import argparse
import json
import os
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from sidecar import BINARY, Client, Sidecar, serve

SOURCES = {
    "python": """
import time
def handler(input):
    print(input["id"], flush=True)
    if input["act"] == "raise":
        raise ValueError(input["id"])
    hoard = [b"x" * (16 << 20)] if input["act"] == "hold" else []
    while input["act"] == "hoard":
        hoard.append(b"x" * (16 << 20))
        time.sleep(0.001)
    if input["act"] != "answer":
        time.sleep(1 if input["act"] == "hold" else 100)
    return input["id"]
""",
    "node": """
async function handler({ id, act }) {
  const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
  console.log(id);
  if (act === "raise") throw new Error(id);
  const hoard = act === "hold" ? [new Uint8Array(16 << 20).fill(1)] : [];
  for (; act === "hoard"; await sleep(1)) hoard.push(new Uint8Array(16 << 20).fill(1));
  if (act !== "answer") await sleep(act === "hold" ? 1000 : 100000);
  return id;
}
""",
}
# A client hangs up on a stream of events once it has begun, and gives up on a plain call after a moment.
ACTS = {"answer": 70, "raise": 14, "time out": 4, "cancel": 4, "hang up": 2, "give up": 2, "hoard": 4}
FAILURES = {"raise": "exception", "time out": "timeout", "cancel": "cancelled", "hoard": "memory_limit"}
# Language, runtime and reuse key. A fresh Node process costs the most, so it gets the fewest calls.
PLACES = {
    ("python", "process", None): 50,
    ("python", "process", "soak"): 15,
    ("python", "wasi", None): 15,
    ("node", "process", None): 5,
    ("node", "process", "soak"): 5,
    ("node", "wasi", None): 10,
}
# What the allocators may keep in hand. Over 40,000 calls it hides a leak of under a kilobyte each.
MEMORY_SLACK_KIB = 32 << 10

Case = tuple[str, str, tuple[str, str, str | None]]


def call(server: Sidecar, client: Client, case: Case) -> str | None:
    """Makes one call, and says what was wrong with its outcome."""
    id, act, (language, runtime, reuse) = case
    body: dict[str, object] = {"id": id, "language": language, "source": SOURCES[language], "runtime": runtime}
    body |= {"input": {"id": id, "act": act}, "reuse": reuse, "timeout_ms": 100 if act == "time out" else None}
    if act == "give up":
        with closing(Client(server)) as impatient:
            impatient.connection.timeout = 0.05
            with suppress(TimeoutError):
                return f"{case}: {impatient.run(body)}"
        return None
    if act in ("cancel", "hang up"):
        with closing(Client(server)) as listener, listener.send("POST", "/v1/run", body, "text/event-stream") as events:
            events.readline()
            if act == "hang up":
                return None if events.status == 200 else f"{case}: status {events.status}"
            client.send("DELETE", f"/v1/runs/{id}").read()
            outcome = json.loads(events.read().rpartition(b"data: ")[2])
    else:
        outcome = client.run(body)
    error = outcome["error"] or {}
    # A call may time out or be cancelled before its line is complete.
    own_log = outcome["stdout"] == f"{id}\n" or act in ("time out", "cancel") and id.startswith(outcome["stdout"])
    right = (outcome["id"], error.get("kind"), outcome["output"]) == (id, FAILURES.get(act), None if error else id)
    return None if right and own_log and (act != "raise" or error["message"] == id) else f"{case}: {outcome}"


def drive(server: Sidecar, cases: list[Case], clients: int) -> list[str]:
    waiting = iter(cases)

    def work(_: int) -> list[str]:
        with closing(Client(server)) as client:
            return [wrong for case in waiting if (wrong := call(server, client, case))]

    with ThreadPoolExecutor(clients) as pool:
        return [wrong for found in pool.map(work, range(clients)) for wrong in found]


def tree(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [pid, *(below for path in lists for child in path.read_text().split() for below in tree(int(child)))]


def anonymous_kib(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("RssAnon:"))


def at_rest(server: Sidecar) -> dict[str, int]:
    """What the server and its descendants hold, once the counts have stood still for a second."""
    # A failure retires a reusable process, and how many there are depends on how the last calls overlapped.
    while reusable(server):
        for place in [place for place in PLACES if place[2]]:
            drive(server, [("retire", "raise", place)], 1)
    history: list[dict[str, int]] = []
    while len(history) < 10 or any(counts != history[-1] for counts in history[-10:]):
        time.sleep(0.1)
        with suppress(FileNotFoundError, ProcessLookupError):
            processes = tree(server.pid)
            memory = {
                "server KiB": anonymous_kib(server.pid),
                "descendants KiB": sum(map(anonymous_kib, processes[1:])),
            }
            descriptors = len(os.listdir(f"/proc/{server.pid}/fd"))
            scratch = sum(1 for _ in server.scratch.rglob("*"))
            history.append({"descriptors": descriptors, "processes": len(processes), "scratch entries": scratch})
        if len(history) > 600:
            raise SystemExit(f"the server never came to rest: {history[-10:]}")
    return history[-1] | memory


def reusable(server: Sidecar) -> bool:
    with closing(Client(server)) as client:
        return b"\nhandler_reusable_processes 0\n" not in client.send("GET", "/metrics").read()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=BINARY)
    parser.add_argument("--calls", type=int, default=50_000)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    draw = random.Random(args.seed)
    acts = draw.choices(list(ACTS), list(ACTS.values()), k=args.calls)
    places = draw.choices(list(PLACES), list(PLACES.values()), k=args.calls)
    cases = [(f"call-{number}", act, place) for number, (act, place) in enumerate(zip(acts, places, strict=True))]
    started = time.monotonic()
    with serve(args.binary, "--memory", "128MiB") as server:
        wrong = drive(server, [(f"warm-{number}", "answer", place) for number, place in enumerate(PLACES)], 1)
        # WASI keeps some memory for each instance that has run at once, so reach that peak before measuring.
        peak = 2 * args.clients
        for place in [place for place in PLACES if place[1] == "wasi"]:
            wrong += drive(server, [(f"peak-{number}", "hold", place) for number in range(peak)], peak)
        wrong += drive(server, cases[: args.calls // 5], args.clients)
        before = at_rest(server)
        wrong += drive(server, cases[args.calls // 5 :], args.clients)
        after = at_rest(server)

    print(f"{args.calls} calls in {time.monotonic() - started:.0f} s: {dict(Counter(acts))}")
    print(f"{len(wrong)} wrong answers", *wrong[:10], sep="\n")
    grown = [name for name in before if after[name] > before[name] + (MEMORY_SLACK_KIB if "KiB" in name else 0)]
    for name in before:
        print(f"{name}: {before[name]} then {after[name]}{', which is not flat' if name in grown else ''}")
    return int(bool(wrong or grown))


if __name__ == "__main__":
    sys.exit(main())
