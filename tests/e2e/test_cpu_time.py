"""`--cpu-time`. Each limit is far from what the code needs, so no case depends on the machine's speed."""

import json

import pytest
from conftest import LAYERS
from serving import Server

TOOLS = """
import os, signal, threading, time
def burn(seconds):
    began = time.thread_time()
    while time.thread_time() - began < seconds: pass
def child(work):
    if (pid := os.fork()) == 0:
        work()
        os._exit(0)
    return pid
def until_gone(start):
    ours, theirs = os.pipe()
    start()
    os.close(theirs)
    os.read(ours, 1)
def in_thread():
    thread = threading.Thread(target=burn, args=[0.08])
    thread.start()
    thread.join()
def unwaited():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    until_gone(lambda: child(lambda: burn(0.08)))
STEPS = {
    "threads": in_thread,
    "children": lambda: os.waitpid(child(lambda: burn(0.08)), 0),
    "orphans": lambda: until_gone(lambda: os.waitpid(child(lambda: child(lambda: burn(0.08))), 0)),
    "unwaited": unwaited,
}
"""
# No thread or process comes near the limit by itself, and only one is busy at a time.
IN_STEPS = TOOLS + "def handler(input):\n    for _ in range(input['steps']): STEPS[input['way']]()"
BURN = TOOLS + "def handler(seconds): burn(seconds)"
SPIN = {"python": "def handler(input):\n    while True: pass", "node": "exports.handler = () => { for (;;); }"}


def assert_stopped(outcome, limit):
    error = outcome["error"]
    assert error and (error["kind"], error["type"]) == ("timeout", "CpuLimit"), outcome
    assert f"its {limit} of processor time" in error["message"] and "waiting does not" in error["hint"]


@pytest.mark.parametrize("mode", [*LAYERS, "off"])
def test_the_whole_tree_counts(handler, mode):
    flags = ["--sandbox", mode, "--cpu-time", "200ms"]
    inputs = [{"way": "orphans", "steps": 1}]
    inputs += [{"way": way, "steps": 40} for way in ("threads", "children", "orphans", "unwaited")]
    lines = "".join(json.dumps(each) + "\n" for each in inputs)
    done = handler("run", "--json", "--lines", "--jobs", "1", "--lang", "python", "-e", IN_STEPS, *flags, input=lines)
    control, *forked = map(json.loads, done.stdout.splitlines())
    assert control["ok"] and len(forked) == 4, done
    started = handler.python(IN_STEPS, *flags, "--input", json.dumps(inputs[3]))
    for outcome in [*forked, started]:
        assert_stopped(outcome, "200ms")
    assert "--cpu-time" in started["error"]["hint"]


@pytest.mark.parametrize("runtime", ["process", "wasi"])
@pytest.mark.parametrize("language", SPIN)
def test_a_loop_is_stopped_and_a_sleep_is_not(handler, runtime, language):
    sleep = {
        "python": "import time\ndef handler(input): time.sleep(0.6)",
        "node": "exports.handler = () => new Promise((done) => setTimeout(done, 600))",
    }
    run, flags = getattr(handler, language), ["--runtime", runtime, "--cpu-time", "400ms"]
    assert_stopped(run(SPIN[language], *flags, timeout=600), "400ms")
    assert run(sleep[language], *flags)["ok"]


def test_a_request_lowers_the_limit_and_never_raises_it(handler):
    server = Server(handler, "--cpu-time", "300ms")
    assert_stopped(server.run(SPIN["python"], cpu_ms=50), "50ms")
    assert_stopped(server.run(SPIN["python"], cpu_ms=2**64 - 1), "300ms")
    assert "cpu_ms must be above 0" in server.run(cpu_ms=0, status=400)["error"]["message"]
    assert server.run(cpu_ms=123)["usage"]["start"] == "warm"


def test_a_call_pays_for_no_parent_earlier_call_or_helper(handler):
    slow = handler.write("modules/slow.py", TOOLS + "burn(0.4)")
    flags = ["--allow-reuse", "--read", slow.parent, "--env", f"PYTHONPATH={slow.parent}"]
    server = Server(handler, *flags, settings='preload = ["slow"]')
    outcomes = [server.run(BURN, input=0.06, cpu_ms=200, reuse="key") for _ in range(6)]
    assert all(outcome["ok"] for outcome in outcomes), outcomes
    assert outcomes[-1]["usage"]["start"] == "reused"
    assert_stopped(server.run(BURN, input=30, cpu_ms=200, reuse="key"), "200ms")
    # Only the transpiler sees the types, and it needs far longer than the limit for them.
    types = "".join(f"type T{number} = {{ a: string; b: Array<number> }};\n" for number in range(20_000))
    outcome = server.run(types + "export const handler = (): number => 1;", "typescript", cpu_ms=100)
    assert outcome["output"] == 1, outcome


def test_a_projects_file_can_only_lower_it(handler):
    handler.user_settings('[profiles.brief]\ncpu_time = "100ms"')
    handler.write("handler.toml", 'cpu_time = "150ms"')
    assert_stopped(handler.python(SPIN["python"]), "150ms")
    assert_stopped(handler.python(SPIN["python"], "--profile", "brief"), "100ms")
    handler.user_settings('cpu_time = "50ms"')
    done = handler("run", "--json", "--lang", "python", "-e", SPIN["python"])
    assert_stopped(json.loads(done.stdout), "50ms")
    assert "ignoring cpu_time" in done.stderr
    refused = handler("run", "--lang", "python", "-e", SPIN["python"], "--cpu-time", "0")
    assert refused.returncode == 2 and "above 0" in refused.stderr


def test_a_script_has_the_limit_and_a_session_has_not(handler):
    done = handler("exec", handler.write("spin.sh", "while :; do /bin/true; done"), "--cpu-time", "200ms")
    assert done.returncode == 124 and "its 200ms of processor time" in done.stderr and "--cpu-time" in done.stderr
    Server(handler, "--cpu-time", "200ms")
    done = handler("session", "exec", "1", "--lang", "python", input=TOOLS + "burn(0.4)\n6 * 7")
    assert done.stdout == "42\n", done
