"""The Go client: its own tests, programs in a module outside the checkout, and the Go example."""

import json
import os
import random
import signal
import subprocess

import pytest
from conftest import ROOT, TOOLS, children, processes_with, tool, wait_until
from manual import blocks

MODULE = ROOT / "clients/go"
# Executes each line of its stdin as a handler, and prints what came of it.
ENGINE = """
package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"os"
	"os/signal"

	"handler.invalid/handlerhost"
	"handler.invalid/handlerhost/scriptwrap"
)

func main() {
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
		output, _, code, err := scriptwrap.Execute(ctx, scriptwrap.LanguagePython, lines.Text(), nil)
		stop()
		var failed *handlerhost.Error
		errors.As(err, &failed)
		cancelled := errors.Is(err, context.Canceled)
		json.NewEncoder(os.Stdout).Encode(map[string]any{
			"output": output, "code": code, "error": failed, "cancelled": cancelled,
		})
	}
}
"""


def with_binary(runner):
    (runner.mkdir("bin") / "handler").symlink_to(runner.binary)
    runner.env["PATH"] = f"{runner.cwd}/bin:{runner.env['PATH']}"
    return runner


def run(runner, *command, **options):
    done = subprocess.run(command, check=False, **runner.options(**options))
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def go(runner, *args, **options):
    env = {"GOTOOLCHAIN": "local", "GOPROXY": "off", "GOCACHE": TOOLS / "cache/go-build"}
    return run(runner, tool("go", "go"), *args, env=env, **options)


@pytest.fixture(scope="module")
def programs(make_module_handler):
    """A module that is set up as the docs say, with their program and the engine built."""
    runner = make_module_handler()
    (_, requirement), (_, program), *_ = blocks("docs/clients/go.md")
    (runner.root / "handler").symlink_to(ROOT)
    runner.write("go.mod", f"module outside\n\ngo 1.21\n\n{requirement}")
    runner.write("documented/main.go", program)
    runner.write("engine/main.go", ENGINE)
    go(runner, "build", "-buildvcs=false", "-o", "built/", "./...")
    return runner.cwd / "built"


class Engine:
    def __init__(self, runner, programs, **env):
        options = with_binary(runner).options(env=env, stdin=subprocess.PIPE, stderr=None, process_group=0)
        self.process = subprocess.Popen([programs / "engine"], **options)
        runner.started.append(self.process)

    def send(self, expression):
        print(f"import os, subprocess; handler = lambda _: {expression}", file=self.process.stdin, flush=True)

    def answer(self):
        return json.loads(self.process.stdout.readline())

    def execute(self, expression):
        self.send(expression)
        return self.answer()

    def sleep(self):
        """Starts a call with a child process, and gives the text that marks that child."""
        marker = f"200.{random.getrandbits(60)}"
        self.send(f"subprocess.run(['sleep', '{marker}'])")
        wait_until(lambda: processes_with(marker))
        return marker

    def host(self):
        (pid,) = children(self.process.pid)
        return pid


def test_the_modules_own_tests_pass(handler):
    printed = go(with_binary(handler), "test", "-count=1", "-timeout=4m", "-v", "./...", cwd=MODULE)
    assert printed.count("\nok ") == 2 and "--- PASS: TestCalls/server/" in printed and "--- SKIP" not in printed


def test_the_documented_program_runs(handler, programs):
    assert run(with_binary(handler), programs / "documented") == "18\n"
    assert handler.leftovers() == []


def test_the_example_runs(handler):
    assert go(with_binary(handler), "run", ROOT / "examples/go/main.go") == '{"sum":3}\n'


def test_the_host_and_its_calls_die_with_a_killed_engine(handler, programs):
    engine = Engine(handler, programs)
    marker, host = engine.sleep(), engine.host()
    engine.process.kill()
    wait_until(lambda: not processes_with(marker) and host not in processes_with("--private"))


def test_an_engine_keeps_one_host_through_ctrl_c_and_replaces_a_dead_one(handler, programs):
    engine = Engine(handler, programs)
    marker, host = engine.sleep(), engine.host()
    os.killpg(engine.process.pid, signal.SIGINT)
    assert engine.answer()["cancelled"]
    wait_until(lambda: not processes_with(marker))
    assert (engine.execute("1")["output"], engine.host()) == (1, host)

    engine.sleep()
    os.kill(host, signal.SIGKILL)
    lost = engine.answer()
    assert (lost["code"], lost["error"]["kind"], lost["error"]["retryable"]) == (-1, "unavailable", True)
    assert engine.execute("2")["output"] == 2 and engine.host() != host


def test_an_engine_grants_through_variables_and_settings(handler, programs):
    first, second, third = (handler.write(f"{name}/data", name) for name in ("first", "second", "third"))
    handler.user_settings(f"read = ['{first}']")
    engine = Engine(handler, programs, HANDLER_READ=second, HANDLER_INHERIT_ENV="true", MODE="test")
    read = engine.execute(f"[open('{first}').read(), open('{second}').read(), os.environ['MODE']]")
    assert read["output"] == ["first", "second", "test"]
    assert engine.execute(f"open('{third}').read()")["code"] == 1
