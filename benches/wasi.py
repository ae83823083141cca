"""Fresh WebAssembly instances beside pyeryx, pydantic-monty and bare spawns, in one run.

Run it with Python 3.12 or later, after `pip install pyeryx pydantic-monty`, `cargo build --release` and
`tests/build-plugin`. The exit code is 1 if a target is missed.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BINARY = os.environ.get("HANDLER_BIN", str(ROOT / "target/release/handler"))
PLUGIN = Path(os.environ.get("HANDLER_TEST_TOOLS", ROOT / "tests/.tools")) / "plugins/invoice.wasm"
SECONDS = 2.5
# The same work as in wasi.rs.
ORDER = json.dumps({"items": [{"sku": "tea", "cents": 450, "count": 2}]})
INVOICE = {"lines": 1, "total_cents": 900}
PYTHON = """def handler(order):
    return {'lines': len(order['items']), 'total_cents': sum(i['cents'] * i['count'] for i in order['items'])}
"""
JAVASCRIPT = """const handler = ({items}) =>
    ({lines: items.length, total_cents: items.reduce((sum, i) => sum + i.cents * i.count, 0)});
"""


def median_ms(call: Callable[[], object]) -> float:
    times: list[float] = []
    call()
    started = time.perf_counter()
    while time.perf_counter() - started < SECONDS or len(times) < 20:
        begun = time.perf_counter()
        answer = call()
        times.append((time.perf_counter() - begun) * 1000)
        if answer != INVOICE:
            sys.exit(f"error: a call gave {answer!r}")
    return statistics.median(times)


def output_of(*argv: str, given: str = "") -> str:
    return subprocess.run(argv, input=given, stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT).stdout


def spawn_ms(*argv: str) -> float:
    return median_ms(lambda: json.loads(output_of(*argv, given=ORDER)))


def peers_ms() -> dict[str, float]:
    eryx, monty = importlib.import_module("eryx"), importlib.import_module("pydantic_monty")
    program = f"{PYTHON}import json\nprint(json.dumps(handler(json.loads({ORDER!r}))))"
    times = {"pyeryx": median_ms(lambda: json.loads(eryx.Sandbox().execute(program).stdout))}
    with monty.Monty() as pool:

        def call() -> object:
            with pool.checkout() as session:
                return session.feed_run(f"{PYTHON}handler(order)", inputs={"order": json.loads(ORDER)})

        return times | {"pydantic-monty": median_ms(call)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="the Python to spawn (default: this one)")
    parser.add_argument("--node", default="node", help="the Node to spawn")
    arguments = parser.parse_args()
    # The interpreters themselves, so that a launcher's time counts against nobody.
    python = output_of(arguments.python, "-c", "import sys; print(sys.executable)").strip()
    node = output_of(arguments.node, "-p", "process.execPath").strip()

    built = output_of("cargo", "build", "--release", "--workspace", "--bench", "wasi", "--message-format=json")
    steps = map(json.loads, built.splitlines())
    bench = next(step["executable"] for step in steps if step.get("executable") and step["target"]["name"] == "wasi")
    ours = {row["name"]: row for row in map(json.loads, output_of(bench, str(PLUGIN)).splitlines())}
    times = {f"fresh {name}": row["p50_ms"] for name, row in ours.items()} | peers_ms()
    times["spawn python"] = spawn_ms(
        python, "-c", f"{PYTHON}import json, sys\nprint(json.dumps(handler(json.load(sys.stdin))))"
    )
    times["spawn node"] = spawn_ms(
        node, "-e", f"{JAVASCRIPT}console.log(JSON.stringify(handler(JSON.parse(fs.readFileSync(0, 'utf8')))))"
    )
    times["handler run"] = spawn_ms(BINARY, "run", "--runtime", "wasi", "--lang", "python", "-e", PYTHON)
    for name, milliseconds in times.items():
        print(f"{name:<20}{milliseconds:>9.3f} ms")

    comparisons = [
        ("fresh python", "pyeryx", 3.5),
        ("fresh javascript", "spawn node", 100),
        ("fresh plugin", "spawn python", 300),
        ("handler run", "spawn python", 1),
    ]
    ratios = [(f"{name} against {peer}", times[peer] / times[name], target) for name, peer, target in comparisons]
    ratios += [(f"two threads against one, {name}", row["two_threads"], 1.6) for name, row in ours.items()]
    print()
    for name, ratio, target in ratios:
        print(f"{name:<40}{ratio:>8.2f}x  target {target}x  {'ok' if ratio >= target else 'MISSED'}")
    return int(any(ratio < target for _, ratio, target in ratios))


if __name__ == "__main__":
    sys.exit(main())
