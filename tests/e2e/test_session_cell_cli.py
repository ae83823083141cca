"""`handler session cell`."""

import json
import signal
import uuid

import pytest
from conftest import wait_until
from registry import Registry
from serving import Server

SLEEP = "import time\nkept = 6\nprint('started', flush=True)\ntime.sleep(200)"
RICH = """class Rich:
    def _repr_png_(self): return b"\\x89PNG"
    def _repr_html_(self): return "<b>é</b>"
    def __repr__(self): return "rich"
print("before")
display(Rich())
Rich()
"""


@pytest.fixture(scope="module")
def server(make_module_handler):
    registry = Registry()
    registry.wheel("rates", "RATE = 3")
    yield Server(registry.attach(make_module_handler()), "--allow-install")
    registry.close()


@pytest.fixture
def cell(server):
    name = uuid.uuid4().hex

    def run(*args, code=0, **options):
        done = server.runner("session", "cell", name, *args, **options)
        assert done.returncode == code, done.stderr
        return done

    run.words, run.path = ["session", "cell", name], f"/v1/sessions/{name}"
    yield run
    server.request("DELETE", run.path)


def test_values_output_and_errors(cell):
    done = cell(input="\ufeffimport sys\r\nn = 2 ** 70\r\nprint('a', end='')\r\nprint('b', file=sys.stderr)\r\n'c'")
    assert (done.stdout, done.stderr) == ("a\n'c'\n", "b\n")
    failed = cell("n\n{}['sku']", code=1)
    assert "{}['sku']" in failed.stderr and failed.stderr.endswith("error: KeyError: 'sku' (line 2)\n")
    reply = json.loads(cell("print('in the JSON')\nn", "--json").stdout)
    assert (reply["value"], reply["stdout"]) == (2**70, "in the JSON\n")
    assert cell("--lang", "typescript", "const n: number = 6; n * 7").stdout == "42\n"
    assert cell("--with", "rates", "import rates\nrates.RATE * n").stdout == f"{3 * 2**70}\n"
    assert "longer than 200ms" in cell(SLEEP, "--timeout", "200ms", code=124).stderr
    assert "warning: the state is lost" in cell("import os\nos._exit(0)", code=1).stderr
    assert "there is no code" in cell(code=2).stderr


@pytest.mark.parametrize("flags", [[], ["--wait", "1m"]], ids=["streamed", "waited"])
def test_rich_displays_are_saved_or_named(cell, tmp_path, flags):
    done = cell(RICH, *flags)
    assert done.stdout == "before\nrich\nrich\n"
    assert done.stderr == "note: displays were left out (image/png, text/html); save them with --out DIR\n"
    (tmp_path / "display-1.png").write_text("mine")
    assert cell(RICH, "--out", tmp_path, *flags).stderr.count("note: saved") == 4
    png, html = b"\x89PNG", "<b>é</b>".encode()
    saved = {"1.png": b"mine", "2.png": png, "3.html": html, "4.png": png, "5.html": html}
    assert {path.name.removeprefix("display-"): path.read_bytes() for path in tmp_path.iterdir()} == saved
    assert "--out" in cell("ran = 1", "--out", tmp_path / "display-1.png", code=2).stderr
    assert "NameError" in cell("ran", code=1).stderr


def test_no_control_sequence_reaches_a_terminal(server, cell):
    code = """import sys
class Loud:
    def __repr__(self): return "\\x1b[1m"
print("\\x1b[2m"); print("\\x1b[3m", file=sys.stderr); display(Loud())
"""
    _, shown = server.runner.on_terminal(*cell.words, code + "Loud()")
    assert "\x1b" not in shown and shown.count("\\u001b[") == 4
    _, shown = server.runner.on_terminal(*cell.words, "raise ValueError(Loud())")
    assert "\x1b" not in shown and "\\u001b[1m" in shown


def test_ctrl_c_interrupts_the_cell_and_keeps_the_state(server, cell):
    process = server.runner.start(*cell.words, SLEEP)
    assert process.stdout.readline() == "started\n"
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate(timeout=60)[1] and process.returncode == 130

    process = server.runner.start(*cell.words, "kept += 1\nopen('started', 'w')\ntime.sleep(200)", "--wait", "3m")
    ask = {"action": "terminal", "code": "test -e started"}
    wait_until(lambda: server.request("POST", f"{cell.path}/exec", ask).json["exit_code"] == 0)
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate(timeout=60)[1] and process.returncode == 130
    assert cell("kept").stdout == "7\n"


def test_a_reader_that_leaves_interrupts_the_cell(server, cell):
    process = server.runner.start(*cell.words, "import time\nkept = 6\nwhile True: print(1); time.sleep(0.01)")
    process.stdout.readline()
    process.stdout.close()
    assert process.wait(60) == 141
    assert cell("kept").stdout.endswith("6\n")


def test_a_cell_can_be_left_running(cell):
    assert "has had no cell" in cell("--resume", code=2).stderr
    first = cell(SLEEP, "--wait", "10ms", code=124)
    assert "--resume" in first.stderr
    printed = [first.stdout]
    wait_until(
        lambda: "started" in "".join(printed) or printed.append(cell("--resume", "--wait", "50ms", code=124).stdout)
    )
    assert "is busy" in cell("1", "--wait", "1s", code=3).stderr
    cell("--interrupt")
    assert cell("time.sleep(1); kept", "--wait", "1ms", code=124).stdout == ""
    assert cell("--resume").stdout == "6\n"
