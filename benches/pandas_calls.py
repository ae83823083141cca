"""A pandas call in a fresh fork of a warm parent, over HTTP, beside spawning Python and importing pandas.

Both sides use the same interpreter and the same installed files, in turns. Exits 1 below the target.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from sidecar import BINARY, Client, serve

TARGET = 30
PACKAGES = ["pandas>=2"]
SOURCE = """
import pandas
def handler(input):
    return int(pandas.DataFrame(input)["n"].sum())
"""
INPUT = {"n": list(range(100))}
WHERE = """
import os, sys
def handler(input):
    warm = "pandas" in sys.modules
    version = warm and f"pandas {sys.modules['pandas'].__version__}, Python {sys.version.split()[0]}"
    return {"python": sys.executable, "path": os.environ["PYTHONPATH"], "warm": warm, "version": version}
"""


def milliseconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    result = call()
    elapsed = time.perf_counter() - started
    if result != sum(INPUT["n"]):
        raise SystemExit(f"wrong result: {result}")
    return elapsed * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=BINARY)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    # The server gets a settings folder of its own, and so would not know the user's registry.
    packages = [f"--with={name}" for name in PACKAGES]
    install = [options.binary, "run", "--lang", "python", "-e", WHERE, "--input", "{}", *packages]
    subprocess.run(install, check=True, stdout=subprocess.DEVNULL)
    with serve(options.binary, "--allow-install") as server:
        client = Client(server)

        def run(source: str) -> object:
            outcome = client.run({"language": "python", "source": source, "input": INPUT, "packages": PACKAGES})
            return outcome["output"] if outcome["ok"] else sys.exit(json.dumps(outcome["error"]))

        for _ in range(300):
            where = run(WHERE)
            if isinstance(where, dict) and where["warm"]:
                break
            time.sleep(0.1)
        else:
            raise SystemExit("the warm parent did not import pandas")
        command = [where["python"], "-c", f"{SOURCE}print(handler({INPUT}))"]
        env = {**os.environ, "PYTHONPATH": where["path"]}
        spawned: list[float] = []
        forked: list[float] = []
        for _ in range(options.rounds):
            spawned.append(milliseconds(lambda: int(subprocess.check_output(command, env=env))))
            forked += [milliseconds(lambda: run(SOURCE)) for _ in range(20)]
    plain, ours = statistics.median(spawned), statistics.median(forked)
    target = f"{TARGET}×" + ("" if plain / ours >= TARGET else ", missed")
    print("| Call | Spawn and import ms | Fresh fork over HTTP ms | Better by | Target |\n|---|---|---|---|---|")
    print(f"| sum a column ({where['version']}) | {plain:.0f} | {ours:.1f} | {plain / ours:.1f}× | {target} |")
    sys.exit(plain / ours < TARGET)


if __name__ == "__main__":
    main()
