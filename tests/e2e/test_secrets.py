"""A secret reaches the handler, and is masked wherever the host repeats what the handler said."""

import json
from urllib.parse import quote, quote_plus

import pytest
from conftest import processes_with
from serving import Server, events

VALUE = "s3cret/välue+with 'odd\" \\ends="
FLAGS, ENV = ["--secret", "KEY"], {"KEY": VALUE}
RUNTIMES = pytest.mark.parametrize("runtime", ["process", "wasi"])
IN_PIECES = """
import os, sys, time
def handler(input):
    for byte in b"<" + os.environ["KEY"].encode() + b">":
        for stream in (sys.stdout, sys.stderr):
            stream.buffer.write(bytes([byte]))
            stream.buffer.flush()
        time.sleep(0.002)
    return os.environ["KEY"]
"""


@RUNTIMES
def test_a_value_split_across_reads_is_masked_in_logs_but_not_in_the_result(handler, runtime):
    outcome = handler.python(IN_PIECES, *FLAGS, "--runtime", runtime, env=ENV)
    assert (outcome["stdout"], outcome["stderr"], outcome["output"]) == ("<***>", "<***>", VALUE)


def test_streamed_logs_are_masked(handler):
    done = handler("run", "--lang", "python", "-e", IN_PIECES, *FLAGS, env=ENV)
    assert sorted(done.stderr) == sorted("<***>" * 2 + "\n")
    server = Server(handler)
    _, response = server.stream(IN_PIECES, secrets=ENV)
    streamed = [data for name, data in events(response) if name == "stdout"]
    assert "".join(data if isinstance(data, str) else data["text"] for data in streamed) == "<***>"
    server.run("import os\nraise ValueError(os.environ['KEY'])", secrets=ENV)
    server.stop()
    assert "s3cret" not in server.log_file.read_text()


@RUNTIMES
@pytest.mark.parametrize(
    ("language", "source"),
    [
        ("python", "import os\ndef handler(input): raise ValueError(os.environ['KEY'])"),
        ("python", "import os\ndef handler(input): return {}[os.environ['KEY']]"),
        ("python", "import os\ndef handler(input): open('/' + os.environ['KEY'])"),
        ("python", "import os\ndef handler(input): open('/' + os.environ['KEY'], 'w')"),
        ("python", "import os, shlex\nprint(shlex.quote(os.environ['KEY']))"),
        ("python", "import os\ndef handler(input): return {os.environ['KEY']: object()}"),
        ("python", "import os, json\nprint(os.environ, json.dumps(dict(os.environ)), os.environ['KEY'].encode())"),
        ("node", "exports.handler = () => { throw new Error(process.env.KEY) }"),
        ("node", "console.log({key: process.env.KEY}, JSON.stringify(process.env))"),
        ("node", "console.log(encodeURIComponent(process.env.KEY), String(new URLSearchParams({a: process.env.KEY})))"),
    ],
)
def test_errors_and_usual_spellings_are_masked(handler, runtime, language, source):
    outcome = json.dumps(handler.outcome("--lang", language, "-e", source, *FLAGS, "--runtime", runtime, env=ENV))
    assert "***" in outcome and "s3cret" not in outcome


def test_a_value_in_a_url_is_masked(handler):
    spellings = [quote(VALUE), quote(VALUE, safe=""), quote_plus(VALUE)]
    outcome = handler.python("def handler(input): print(*input)", *FLAGS, "--input", json.dumps(spellings), env=ENV)
    assert outcome["stdout"] == "*** *** ***\n"


def test_a_value_of_many_lines_is_masked_where_it_is_printed_line_by_line(handler):
    key = "".join(f"s3cret line {index} {'x' * 50}\n" for index in range(3))
    outcome = handler.node("console.log({key: process.env.KEY})", *FLAGS, env={"KEY": key})
    assert outcome["stdout"].count("***") == 3 and "s3cret" not in outcome["stdout"]


def test_a_callers_secrets_are_bounded(handler):
    body = {"language": "python", "source": "def handler(input): print('a' * 1000000)", "secrets": {"A": "a" * 65536}}
    assert handler.outcome("--request", "-", input=json.dumps(body))["stdout"] == "***\n"
    body["secrets"]["B"] = "b"
    assert "64 KiB" in handler.outcome("--request", "-", input=json.dumps(body))["error"]["message"]


def test_a_cut_leaves_no_part_of_a_value(handler):
    source = "import os\ndef handler(input):\n    print(os.environ['KEY'] * 200)\n"
    source += "    raise ValueError(os.environ['KEY'] * 20000)"
    outcome = handler.python(source, *FLAGS, "--max-log", "101", env={"KEY": "zqzq-jjjj-zqz"})
    assert outcome["truncated"] and not {"z", "q", "j"} & set(outcome["stdout"] + outcome["error"]["message"])


def test_a_timeout_keeps_the_logs_masked(handler):
    source = "import os, time\nprint(os.environ['KEY'], 's3', end='')\ntime.sleep(60)"
    outcome = handler.python(source, *FLAGS, "--timeout", "3s", env=ENV)
    assert (outcome["error"]["kind"], outcome["stdout"]) == ("timeout", "*** s3")


def test_a_refused_host_is_masked(handler):
    source = "import os, socket\ndef handler(input): socket.getaddrinfo(os.environ['KEY'] + '.localhost', 80)"
    outcome = handler.python(source, *FLAGS, "--net", "api.localhost", env={"KEY": "S3cret"})
    assert outcome["refused_hosts"] == ["***.localhost"] and "s3cret" not in json.dumps(outcome)


def test_a_value_is_in_no_command_line_and_no_later_call(handler):
    server = Server(handler)
    call = server.sleeper("held", secrets={"KEY": "s3cret-of-one-call"})
    assert processes_with("s3cret-of-one-call") == [] and "s3cret" not in json.dumps(server.runs())
    server.request("DELETE", "/v1/runs/held")
    call.result()
    for _ in range(6):
        assert server.run("import os\ndef handler(input): return os.environ.get('KEY', 'unset')")["output"] == "unset"


def test_a_sessions_output_and_transcript_are_masked(handler):
    server = Server(handler, *FLAGS, env=ENV)
    code = 'printf "<%s" "${KEY:0:4}"; sleep 0.1; printf "%s>\\n" "${KEY:4}"'
    ran = server.request("POST", "/v1/sessions/one/exec", {"action": "terminal", "code": code}).json
    assert "<***>" in ran["output"], ran
    assert "<***>" in server.get("/v1/sessions/one/lines").raw.decode()
    server.stop()
    kept = b"".join(path.read_bytes() for path in handler.data.rglob("*") if path.is_file())
    assert b"<***>" in kept and b"s3cret" not in kept


def test_a_secret_that_is_not_set_is_an_error(handler):
    assert "KEY is not set" in handler.python("1", *FLAGS)["error"]["message"]
