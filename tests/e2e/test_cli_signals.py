"""How `handler run` stops: signals, and readers that leave or stall."""

import json
import os
import signal
import subprocess
import uuid
from pathlib import Path

import pytest
from conftest import processes_with, wait_until

SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
STUBBORN = """
import os, subprocess, time
def handler(input):
    print("started")
    marker = os.environ["A"] + os.environ["B"]
    subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 600; :", marker], start_new_session=True)
    time.sleep(600)
"""


def start_stubborn(handler, *flags, **options):
    """Starts a call, and waits for its child, which alone has the returned marker in its command line."""
    halves = uuid.uuid4().hex, uuid.uuid4().hex
    variables = ("--env", f"A={halves[0]}", "--env", f"B={halves[1]}")
    process = handler.start("run", handler.write("a.py", STUBBORN), *variables, *flags, **options)
    wait_until(lambda: processes_with("".join(halves)))
    return process, "".join(halves)


def catches(process, number):
    mask = Path(f"/proc/{process.pid}/status").read_text().split("SigCgt:")[1].split()[0]
    return int(mask, 16) >> (number - 1) & 1


@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_cancels_and_leaves_nothing(handler, number):
    handler.prefix += ["/usr/bin/env", "--default-signal=HUP"]
    process, marker = start_stubborn(handler, "--json")
    process.send_signal(number)
    outcome = json.loads(process.communicate(timeout=30)[0])
    assert (process.returncode, outcome["error"]["kind"], outcome["stdout"]) == (128 + number, "cancelled", "started\n")
    assert (processes_with(marker), handler.leftovers()) == ([], [])


def test_ctrl_c_reaches_the_whole_group_and_still_reads_as_cancelled(handler):
    process, marker = start_stubborn(handler, "--sandbox", "off", process_group=0)
    os.killpg(process.pid, signal.SIGINT)
    assert "cancelled" in process.communicate(timeout=30)[1]
    assert (process.returncode, processes_with(marker), handler.leftovers()) == (130, [], [])


def test_a_signal_stops_lines(handler):
    process, marker = start_stubborn(handler, "--lines", "--input-file", handler.write("in.jsonl", "1\n" * 100))
    process.terminate()
    assert (process.communicate(timeout=30)[0], process.returncode) == ("", 143)
    assert (processes_with(marker), handler.leftovers()) == ([], [])


def test_a_signal_while_waiting_for_input_gives_an_outcome(handler):
    process = handler.start("run", handler.write("a.py", STUBBORN), "--json", stdin=subprocess.PIPE)
    wait_until(lambda: catches(process, signal.SIGTERM))
    process.terminate()
    assert (process.wait(30), json.loads(process.stdout.read())["error"]["kind"]) == (143, "cancelled")


def test_an_ignored_hangup_stays_ignored(handler):
    handler.prefix += ["/usr/bin/env", "--ignore-signal=HUP"]
    process, _ = start_stubborn(handler)
    assert catches(process, signal.SIGTERM) and not catches(process, signal.SIGHUP)


@pytest.mark.parametrize("flags", [(), ("--json",), ("--lines",)])
def test_a_closed_stdout_ends_quietly(handler, flags):
    process = handler.start("run", "--lang", "py", "-e", "def handler(i): return i", *flags, stdin=subprocess.PIPE)
    process.stdout.close()
    process.stdin.write("1\n")
    process.stdin.close()
    assert (process.wait(60), process.stderr.read(), handler.leftovers()) == (141, "", [])


def test_a_full_disk_is_an_error(handler):
    with open("/dev/full", "w") as full:
        done = handler("run", "--lang", "py", "-e", "def handler(i): return i", stdout=full)
    assert done.returncode == 3 and "cannot write to stdout" in done.stderr


@pytest.mark.parametrize("body", ["return 'x' * 500_000", "print('x' * 500_000); time.sleep(600)"])
def test_a_stalled_reader_does_not_make_the_command_deaf(handler, body):
    process = handler.start(
        "run", "--lang", "py", "-e", f"import time\ndef handler(i): {body}", stderr=subprocess.STDOUT
    )
    assert process.stdout.read(1)
    process.terminate()
    assert (process.wait(30), handler.leftovers()) == (143, [])
