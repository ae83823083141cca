"""Runs the commands of the README and of every page of the docs.

A page whose commands name a file or another machine has a scene here. It makes those, yields, and checks the results.
"""

import contextlib
import json
import re
import shutil
import sys
import tomllib

import pytest
from conftest import ROOT, TOOLS
from manual import PAGES, Reader, blocks, steps
from registry import machines_own_registries
from serving import ECHO
from sessions import Sshd
from temporal_service import Front, Service, certify
from test_agent import model  # noqa: F401

pytestmark = pytest.mark.timeout(900)
# The commands that are not typed in here, and the script or test that does what they do.
ELSEWHERE = {
    r"^cargo install ": "tests/ship",
    r"^cargo rustc |^install -D target/|^image/handler ": "tests/ship",
    r"^clients/build$|^(pip|npm) install .*target/dist": "tests/ship",
    r"^tests/run$": "tests/run",
    r"^fuzz/run ": "fuzz/run",
    r"^rustup target add |^cargo build .* wasm32-wasip2$": "tests/build-plugin",
    r"^temporal server start-dev$": "tests/e2e/temporal_service.py::Service",
    r"^handler session attach ": "tests/e2e/test_session_cli.py::test_attach",
    r"(?s)^#!.*SSA_PID": "tests/e2e/test_exec_flags.py::test_the_documented_runner_for_ssa",
}
SCENES = {}


def scene(page):
    def register(function):
        SCENES[f"docs/{page}.md"] = contextlib.contextmanager(function)
        return function

    return register


def typed(page):
    return [step for step in steps(page) if not any(re.search(pattern, step.command) for pattern in ELSEWHERE)]


@pytest.mark.parametrize("page", [page for page in PAGES if typed(page)])
def test_the_commands_of_a_page_work(handler, request, page):
    reader = Reader(handler)
    request.addfinalizer(reader.close)
    with SCENES[page](reader, handler, request) if page in SCENES else contextlib.nullcontext():
        for step in typed(page):
            reader.type(step)


def test_no_command_is_passed_over_unseen():
    commands = [step.command for page in PAGES for step in steps(page)]
    for pattern, place in ELSEWHERE.items():
        path, _, name = place.partition("::")
        assert name in (ROOT / path).read_text()
        assert any(re.search(pattern, command) for command in commands), f"no page has {pattern}"
    assert [page for page in SCENES if not typed(page)] == []
    for page in PAGES:
        for language, text in blocks(page):
            has_commands = language in ("bash", "shell") or re.search(r"^(\$ |handler \w|cargo \w|curl )", text, re.M)
            assert language in ("sh", "console") or not has_commands, f"{page} has commands outside an sh block"


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "toml")])
def test_the_settings_of_a_page_are_accepted(handler, page):
    for _, text in blocks(page, "toml"):
        is_a_crates = "dependencies" in tomllib.loads(text)
        done = handler("cache", "list", "--config", handler.write("shown.toml", text))
        assert done.returncode == (2 if is_a_crates else 0), done.stderr


def write(handler, files):
    for name, text in files.items():
        handler.write(name, text)


@scene("cli")
def cli(reader, handler, _):
    files = {"total.py": "def handler(input): return sum(input['items'])", "fetch.py": "def handler(_): return 5"}
    files |= {"format.js": "const handler = (n) => `${n} rows`", "enrich.py": ECHO, "orders.jsonl": "1\n2\n"}
    write(handler, files | {"alert.js": "const handler = (n) => n > 6", "events.jsonl": "7\n"})
    handler.mkdir(handler.home / ".local/share/bash-completion/completions")
    yield
    assert [reader.output_of(words) for words in ("total.py", "--lang node", "format.js")] == [
        "3\n",
        "2\n",
        '"5 rows"\n',
    ]
    assert (handler.cwd / "enriched.jsonl").read_text() == "1\n2\n"
    assert (handler.cwd / "run.log").read_text() == "true\n"
    assert "--input-file" in reader.output_of("man -l")


@scene("install")
def install(reader, handler, _):
    yield
    assert "--task-queue" in reader.run("man -M ~/.local/share/man handler-worker")[0]
    assert (handler.home / ".zfunc/_handler").read_text().startswith("#compdef handler")


@scene("handlers")
def handlers(reader, handler, _):
    handler.write("total.js", blocks("docs/handlers.md", "js")[0][1])
    yield
    assert json.loads(reader.output_of("python3 wrapper.py")) == 42
    assert json.loads(reader.output_of("node wrapper.cjs")) == {"total": 0}


@scene("settings")
def settings(reader, handler, _):
    handler.user_settings(reader.adapt(blocks("docs/settings.md", "toml")[0][1]))
    handler.mkdir(handler.home / "data")
    reader.run("python3 -m venv --without-pip ~/venvs/reports")
    handler.env["API_KEY"] = "a-key-of-the-readers"
    source = "import sys\ndef handler(_, context): return [sys.prefix, context.get_remaining_time_in_millis()]"
    handler.write("report.py", source)
    yield
    prefix, time_left = json.loads(reader.output_of("report.py"))
    assert prefix == str(handler.home / "venvs/reports") and time_left > 200_000


@scene("network")
def network(reader, handler, _):
    handler.write("fetch.py", "import os\ndef handler(_): return 'API_KEY' in os.environ")
    yield
    assert reader.output_of("fetch.py") == "true\n"


@scene("wasi")
def wasi(reader, *_):
    yield
    assert reader.output_of("--runtime wasi") == "2\n"


@scene("plugins")
def plugins(reader, handler, _):
    shutil.copy(TOOLS / "plugins/invoice.wasm", handler.mkdir("target/wasm32-wasip2/release") / "my_plugin.wasm")
    # The example plugin stands in for the page's, and takes another input.
    reader.swaps["--input '.*'"] = """--input '{"items": []}'"""
    yield
    assert json.loads(reader.output_of("my_plugin.wasm")) == {"lines": 0, "total_cents": 0}


@scene("packages")
def packages(_, handler, __):
    handler.env |= machines_own_registries()
    yield
    assert all((handler.cwd / name).read_bytes().startswith(b"PK") for name in ("out/sales.xlsx", "sales.xlsx"))


@scene("http")
def http(reader, *_):
    yield
    assert json.loads(reader.output_of("curl"))["output"] == 2


@scene("sessions")
def sessions(reader, handler, _):
    handler.mkdir("app")
    reader.swaps["'cargo test'"] = "pwd"
    with contextlib.closing(Sshd()) as sshd:
        handler.user_settings(sshd.settings("build"))
        yield
    assert reader.output_of("cargo test") == f"{handler.cwd}/app\n"
    assert reader.output_of("--lang python") == "'test'\n"
    assert reader.output_of("--ssh").startswith("Linux ")


@scene("agents")
def agents(reader, handler, request):
    scripted = request.getfixturevalue("model")
    scripted.replies = ["DONE\ncharted"]
    reader.stand_in(r"127\.0\.0\.1:8080", scripted.server_port)
    handler.env["API_TOKEN"] = "a-token-of-the-readers"
    write(handler, {"a.csv": "1\n2\n", "report.py": "import sys; print(42, *sys.argv[1:])", "task.txt": "Count."})
    handler.write("my-model", "#!/bin/sh\ngrep -q Count. && printf 'DONE\\ncounted\\n'").chmod(0o755)
    yield
    assert (handler.cwd / "counts.txt").read_text() == "2 a.csv\n"
    assert (reader.output_of("report.py --with"), reader.output_of("--year")) == ("42\n", "42 --year 2025 a.csv\n")
    assert "charted" in reader.output_of("--url") and "counted" in reader.output_of("--command")
    assert reader.run("echo 'cat a.csv' | handler exec --runner ./script")[0] == "1\n2\n"


@scene("engines/dify")
def dify(reader, handler, _):
    handler.env |= machines_own_registries()
    yield
    handler.write("node.json", json.dumps({"language": "python3", "code": "import jinja2, requests; print(1)"}))
    ask = 'curl -s "$CODE_EXECUTION_ENDPOINT/v1/sandbox/run" -H "X-Api-Key: $CODE_EXECUTION_API_KEY" -d @node.json'
    assert json.loads(reader.run(ask)[0])["data"] == {"stdout": "1\n", "stderr": "", "error": "", "exit_code": 0}


@scene("engines/e2b")
def e2b(reader, handler, _):
    yield
    assert handler.env["E2B_DOMAIN"] == "localhost" and handler.env["E2B_API_URL"] == handler.env["E2B_SANDBOX_URL"]
    handler.write("client.py", blocks("docs/engines/e2b.md", "python")[0][1])
    assert reader.run(f"{TOOLS}/e2b-newest/bin/python client.py")[0] == "7\n2 prices.txt\n\n"


@scene("engines/aws-sdks")
@scene("engines/kestra")
@scene("engines/n8n")
def lambda_clients(reader, handler, _):
    handler.write("handlers/resize.py", ECHO)
    yield
    handler.write("client.py", reader.adapt(blocks("docs/engines/aws-sdks.md", "python")[0][1]))
    assert reader.run(reader.adapt(f"HANDLER_TOKEN=… {sys.executable} client.py"))[0] == "None {'width': 640}\n"


@scene("engines/temporal")
def temporal(reader, handler, _):
    for name, authority in [("authority", None), ("localhost", "authority"), ("worker", "authority")]:
        certify(handler.cwd, name, authority)
    handler.env["SSL_CERT_FILE"] = shutil.copy(handler.cwd / "authority.pem", handler.cwd / "ca.pem")
    with contextlib.ExitStack() as stack:
        service = stack.enter_context(contextlib.closing(Service(handler)))
        keyed, mutual = (
            stack.enter_context(contextlib.closing(Front(service, handler.cwd, **demand)))
            for demand in ({"api_key": "a-secret-of-the-readers"}, {"wants_certificate": True})
        )
        stack.callback(reader.close)
        # The example's own test makes all 1,000 calls.
        reader.swaps[r"^python (\S+)"] = rf"{sys.executable} -B \1 --temporal localhost:7233 --count 6"
        reader.stand_in("localhost:7233", service.address.rpartition(":")[2])
        reader.stand_in(r"temporal\.example\.com:7233", keyed.port, "localhost")
        reader.stand_in(r"10\.0\.0\.5:7233", mutual.port)
        reader.swaps |= {r"temporal\.internal": "localhost", "billing": "other"}
        yield
    assert [json.loads(line)["steps"] for line in reader.output_of("fan_out.py").splitlines()] == [0, 1, 7, 2, 5, 8]
    assert all(mean > 0 for mean in json.loads(reader.output_of("jq")).values())
