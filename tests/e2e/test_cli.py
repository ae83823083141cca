"""`handler run` for one call: input, output, errors and exit codes."""

import json
import os
import subprocess

import pytest

ECHO = ("--lang", "python", "-e", "def handler(input): return input")
FIELDS = ["id", "ok", "output", "error", "started", "warnings", "stdout", "stderr", "truncated", "exit_code"]
FIELDS += ["runtime", "files", "usage", "protections"]


def test_the_result_goes_to_stdout_and_the_logs_to_stderr(handler):
    handler.write(
        "a.py", "import sys\ndef handler(i):\n print('out')\n sys.stderr.write('err\\n')\n return {'b': 1, 'a': i}"
    )
    done = handler("run", "a.py", "--input", "-5")
    assert (done.returncode, done.stdout) == (0, '{"b":1,"a":-5}\n')
    # The two streams are separate pipes, so either may be read first.
    assert sorted(done.stderr.splitlines(keepends=True)) == ["err\n", "out\n"]
    assert handler("run", "--lang", "python", "-e", "def handler(i): print('open', end='')").stderr == "open\n"


def test_logs_arrive_while_the_call_runs(handler):
    process = handler.start("run", "--lang", "py", "-e", "import time\ndef handler(i): print('up'); time.sleep(600)")
    assert process.stderr.readline() == "up\n"
    assert process.poll() is None


def test_a_pipeline_keeps_digits_and_key_order(handler):
    first = handler.start("run", *ECHO, "--input", '{"z": 9007199254740993, "a": "é"}')
    done = handler("run", "--lang", "JavaScript", "-e", "const handler = (i) => [i]", stdin=first.stdout)
    assert done.stdout == '[{"z":9007199254740993,"a":"é"}]\n'


def test_a_failure_upstream_fails_the_pipeline(handler):
    first = handler.start("run", "--lang", "py", "-e", "def handler(i): 1 / 0")
    done = handler("run", *ECHO, stdin=first.stdout)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("error: the input is empty: there is nothing in stdin\nhint: ")


def test_dev_null_and_a_terminal_are_no_input(handler):
    assert handler("run", *ECHO).stdout == "{}\n"
    assert handler.on_terminal("run", *ECHO, streams=["stdin", "stdout"])[1] == "{}\r\n"


def test_an_input_flag_leaves_stdin_alone(handler):
    process = handler.start("run", *ECHO, "--input", "null", stdin=subprocess.PIPE)
    assert (process.wait(60), process.stdout.read()) == (0, "null\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
def test_input_and_source_as_windows_saves_them(handler, encoding):
    mark = "\ufeff" if "16" in encoding else ""
    data = f'{mark}{{\r\n "city": "Zürich 🙂"\r\n}}\r\n'.encode(encoding)
    source = handler.write("a.py", f"{mark}def handler(i):\r\n    return i['city'] + 'é'\r\n".encode(encoding))
    assert handler.outcome(source, "--input-file", handler.write("in.json", data))["output"] == "Zürich 🙂é"
    assert handler.outcome(source, "--input-file", "-", input=data)["output"] == "Zürich 🙂é"


def test_streams_that_the_parent_left_non_blocking(handler):
    (in_read, in_write), (out_read, out_write) = os.pipe(), os.pipe()
    os.set_blocking(in_read, False)
    os.set_blocking(out_write, False)
    handler.start("run", *ECHO, stdin=in_read, stdout=out_write)
    os.close(in_read)
    os.close(out_write)
    text = json.dumps("x" * 2_000_000) + "\n"
    with open(in_write, "w") as stdin:
        stdin.write(text)
    with open(out_read) as stdout:
        assert stdout.read() == text


def python(body):
    return ("--lang", "python", "-e", f"import os, time\ndef handler(input): {body}")


@pytest.mark.parametrize(
    ("args", "kind", "code", "mentions"),
    [
        (python("return ("), "load", 1, "SyntaxError"),
        (python("return input['sku']"), "exception", 1, "sku"),
        (python("return [float('nan')]"), "invalid_output", 1, "--nan null"),
        ((*python("return [1]"), "--require-object"), "invalid_output", 1, "object"),
        (python("os._exit(7)"), "exited", 1, "7"),
        ((*python("return 'x' * 2000"), "--max-output", "1KB"), "output_limit", 1, "limit"),
        ((*python("x = b'x' * 300_000_000; time.sleep(50)"), "--memory", "64MiB"), "memory_limit", 1, "memory"),
        ((*python("time.sleep(600)"), "--timeout", "0.3s"), "timeout", 124, "--timeout"),
        ((*ECHO, "--python", "/no/python"), "unavailable", 3, "/no/python"),
        ((*ECHO, "--input", '{"a":\n1,}'), "invalid_request", 2, "line 2 column 3"),
        ((*ECHO, "--input", "1\n2"), "invalid_request", 2, "--lines"),
        ((*ECHO, "--input", "a.txt"), "invalid_request", 2, "--input-file"),
        ((*ECHO, "--input", "[" * 300 + "]" * 300), "invalid_request", 2, "256"),
        ((*ECHO, "--input-file", "gone.json"), "invalid_request", 2, "gone.json"),
        ((*ECHO, "--input-file", "."), "invalid_request", 2, "directory"),
        ((*ECHO, "--secret", "UNSET"), "invalid_request", 2, "UNSET"),
        (("gone.py",), "invalid_request", 2, "gone.py"),
        (("a.txt",), "invalid_request", 2, "--lang"),
        (("--lang", "python", "-e", " "), "invalid_request", 2, "empty"),
        (("--lang", "cobol", "-e", "x"), "invalid_request", 2, "cobol"),
        (("-e", "x"), "invalid_request", 2, "--lang"),
        ((), "invalid_request", 2, "FILE"),
        ((*ECHO, "--timeoot", "1s"), "invalid_request", 2, "--timeout"),
        ((*ECHO, "--timeout", "soon"), "invalid_request", 2, "1.5s"),
        ((*ECHO, "--timeout", "1e300"), "invalid_request", 2, "1e300"),
        ((*ECHO, "--memory", "lots"), "invalid_request", 2, "256MiB"),
        ((*ECHO, "--net", "https://example.com/"), "invalid_request", 2, "not a URL"),
        ((*ECHO, "--require", "files,magic"), "invalid_request", 2, "magic"),
        ((*ECHO, "--reuse"), "invalid_request", 2, "--lines"),
    ],
    ids=lambda value: str(value[-1] if isinstance(value, tuple) and value else value)[-24:],
)
def test_each_failure_has_its_code_with_and_without_json(handler, args, kind, code, mentions):
    handler.write("a.txt", "text")
    plain, as_json = handler("run", *args), handler("run", *args, "--json")
    assert (plain.returncode, plain.stdout, as_json.returncode) == (code, "", code)
    assert "error: " in plain.stderr and mentions in plain.stderr
    outcome = json.loads(as_json.stdout)
    assert list(outcome) == FIELDS
    assert (outcome["ok"], outcome["error"]["kind"]) == (False, kind)
    assert mentions in json.dumps(outcome["error"])


def test_an_endless_input_is_refused(handler):
    error = handler.outcome(*ECHO, "--input-file", "/dev/zero", env={"HANDLER_MAX_INPUT": "1MB"})["error"]
    assert (error["kind"], error["type"]) == ("invalid_request", "TooLarge")


def test_nan_becomes_null_on_request(handler):
    assert handler("run", *python("return [float('inf')]"), "--nan", "null").stdout == "[null]\n"


def test_an_exception_shows_its_traceback_then_the_error(handler):
    done = handler("run", handler.write("order.py", "def handler(input):\n    return input['sku']\n"))
    assert 'order.py", line 2' in done.stderr
    assert done.stderr.endswith("error: KeyError: 'sku' (line 2)\n")


def test_a_handler_cannot_drive_the_terminal(handler):
    text = r"'a\x1b]0;title\x07\x9b2J\u202eb'"
    for body in [f"print({text})", f"return {text}", f"raise ValueError({text})"]:
        _, shown = handler.on_terminal("run", *python(body))
        assert r"a\u001b]0;title\u0007\u009b2J\u202eb" in shown
        assert not set(shown) & set("\x1b\x07\x9b\u202e")
    assert handler("run", *python(f"print({text})")).stderr == "a\x1b]0;title\x07\x9b2J\u202eb\n"


def test_variables_and_secrets(handler):
    source = "import os\ndef handler(i): print(os.environ['KEY']); return [os.environ.get(n) for n in 'ABC']"
    env = {"B": "ours", "C": "hidden", "KEY": "s3cret-value"}
    outcome = handler.python(source, "--env", "A=x=1,2", "--env", "B", "--secret", "KEY", env=env)
    assert outcome["output"] == ["x=1,2", "ours", None]
    assert outcome["stdout"].strip() and "s3cret-value" not in outcome["stdout"]
    assert handler.python(source, "--inherit-env", env=env)["output"] == [None, "ours", "hidden"]


def test_a_secret_with_its_value_is_refused_and_not_repeated(handler):
    done = handler("run", *ECHO, "--secret", "KEY=s3cret-value")
    assert done.returncode == 2
    assert "--secret KEY" in done.stderr and "s3cret-value" not in done.stderr


def test_a_large_echo_takes_at_most_four_times_its_size(handler):
    text = json.dumps({"s": "x" * (32 << 20)})
    process = handler.start("run", *ECHO, "--input-file", handler.write("big.json", text))
    start = process.stdout.read(1)
    assert handler.peak_memory(process) <= 4 * len(text)
    assert start + process.stdout.read() == text.replace(" ", "") + "\n"


def test_a_plugin_has_no_wrapper(handler):
    done = handler("wrapper", "wasm")
    assert (done.returncode, done.stdout) == (2, "")
