"""Runs the benchmarks, and writes each one's figures between its marks in docs/performance.md."""

import json
import math
import os
import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import peers
from peers import Row
from verdict import at_least, table

ROOT = Path(__file__).resolve().parents[1]
PAGE, CHART = ROOT / "docs/performance.md", ROOT / "docs/latency.svg"
PEERS = ("bare spawn", "bubblewrap", "sandlock", "pyeryx", "pydantic-monty")
# Ours, theirs, the figure, and how many times better ours should be.
TARGETS = [
    ("python fresh", "python bare spawn", "p50_ms", 20),
    ("node fresh", "node bare spawn", "p50_ms", 15),
    ("python fresh", "python bare spawn", "calls_per_s", 5),
    ("node fresh", "node bare spawn", "calls_per_s", 5),
    ("python reuse", "python bare spawn", "calls_per_s", 100),
    ("node reuse", "node bare spawn", "calls_per_s", 100),
    ("python fresh over HTTP", "python sandlock", "p50_ms", 20),
    ("python WASI over HTTP", "python pyeryx", "p50_ms", 2),
]


def output_of(*command: str) -> str:
    """A benchmark's output. One that misses a target exits with 1 after printing it."""
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False, cwd=ROOT)
    if done.returncode > 1 or not done.stdout:
        sys.exit(f"error: {' '.join(command)} failed")
    return done.stdout.strip()


def chart(rows: list[Row]) -> str:
    def across(milliseconds: float) -> float:
        return round(190 + 130 * math.log10(max(milliseconds, 0.05) / 0.05), 1)

    bottom = 40 + 22 * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{bottom + 24}">',
        "<style>text { font: 12px sans-serif }</style>",
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="190" y="20">Median latency of one call, on a log scale. Ours are blue.</text>',
    ]
    for mark in (0.1, 1, 10, 100):
        parts.append(f'<path d="M{across(mark)} 32V{bottom}" stroke="#ddd"/>')
        parts.append(f'<text x="{across(mark)}" y="{bottom + 16}" text-anchor="middle">{mark} ms</text>')
    for index, row in enumerate(rows):
        top, end = 40 + 22 * index, across(row["p50_ms"])
        colour = "#999" if row["name"].endswith(PEERS) else "#2563eb"
        parts.append(f'<text x="182" y="{top + 12}" text-anchor="end">{row["name"]}</text>')
        parts.append(f'<rect x="190" y="{top}" width="{end - 190:.1f}" height="16" fill="{colour}"/>')
        parts.append(f'<text x="{end + 5}" y="{top + 12}">{row["p50_ms"]:.2f}</text>')
    return "\n".join([*parts, "</svg>", ""])


def calls() -> str:
    library = output_of("cargo", "bench", "--quiet", "--workspace", "--bench", "calls")
    # The program behind any launcher, as in calls.rs.
    python = output_of("python3", "-c", "import sys; print(sys.executable)")
    named = {row["name"]: row for row in [*map(json.loads, library.splitlines()), *peers.rows(python)]}
    # Our figures over HTTP stand in other sections. Here they only give the ratios to the peers.
    rows = [row for name, row in named.items() if not name.endswith("over HTTP")]
    rows.sort(key=lambda row: (row["name"].startswith("node"), row["p50_ms"]))
    CHART.write_text(chart(rows))
    figures = []
    for row in rows:
        times = f"{row['p50_ms']:.2f}", f"{row['p99_ms']:.2f}"
        figures.append([row["name"], *times, f"{row['calls_per_s']:.0f}", f"{row['memory_bytes'] / (1 << 20):.0f}"])
    ratios = []
    for ours, theirs, figure, target in TARGETS:
        ratio = named[ours][figure] / named[theirs][figure]
        ratio, what = (1 / ratio, "latency") if figure == "p50_ms" else (ratio, "calls/s")
        ratios.append([ours, theirs, what, at_least(ratio, target)])
    head = ["Call", "Median ms", "p99 ms", "Sustained calls/s", "Memory MiB"]
    return f"{table(head, figures)}\n\n{table(['Ours', 'Against', 'Figure', 'Better by'], ratios)}"


def script(name: str) -> str:
    printed = output_of(sys.executable, f"benches/{name}.py")
    return printed if printed.startswith("|") else f"```\n{printed}\n```"


WARM_PATH = ("ordinary", "folders", "projects", "node_work", "memory")
SHARED = ("tenants", "history", "shared_soak")
KEPT = ("sessions", "cells")
SCRIPTS = (*WARM_PATH, "clients", *SHARED, "command", "http_calls", "wasi", *KEPT, "pandas_calls", "soak")
SECTIONS: dict[str, Callable[[], str]] = {"calls": calls} | {name: partial(script, name) for name in SCRIPTS}


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(SECTIONS):
        sys.exit(f"error: there is no section {unknown.pop()}\nhint: the sections are {', '.join(SECTIONS)}")
    # Handlers never see these, so bare spawns must not. NODE_EXTRA_CA_CERTS alone doubles the time that Node takes.
    for variable in [variable for variable in os.environ if variable.startswith(("NODE_", "PYTHON"))]:
        del os.environ[variable]
    for name in sys.argv[1:] or SECTIONS:
        figures = SECTIONS[name]()
        print(f"{name}\n\n{figures}\n", flush=True)
        before, _, after = re.split(rf"(?s)(?<=<!-- {name} -->\n)(.*?)(?=<!-- /{name} -->)", PAGE.read_text())
        PAGE.write_text(f"{before}{figures}\n{after}")


if __name__ == "__main__":
    main()
