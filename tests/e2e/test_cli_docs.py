"""What is generated from the definitions of the flags and settings."""

import contextlib
import re
import subprocess
import textwrap

import pytest
from conftest import ROOT
from manual import Reader, steps
from registry import machines_own_registries
from serving import ECHO, SLEEP, Server
from temporal_service import Service
from test_agent import model  # noqa: F401

MARKER = "<!-- Generated below this line: tests/run --update-docs tests/e2e/test_cli_docs.py -->\n"
# Every command with a help page, and something that its examples must print.
EXAMPLES = {
    "": "42\n",
    "run": "2\n2\n3\n42\n",
    "exec": "42\n",
    "describe": "input_schema",
    "check": '"ok":true',
    "serve": '"output":42',
    "runs": "done: ok",
    "runs list": '"id":"order-42"',
    "runs show": "result   42",
    "runs cancel": "",
    "session": "test\n",
    "session exec": "/out'\n",
    "session cell": "4.0\n42\n",
    "session input": "Hello, Ada",
    "session output": "finished",
    "session start": "while sleep 1",
    "session reset": "",
    "session attach": "build",
    "session log": "earlier",
    "session list": "build",
    "session stop": "",
    "worker": "",
    "mcp": "",
    "agent": "counted",
    "warm": "",
    "cache": "PACKAGES",
    "cache list": "PACKAGES",
    "cache prune": "",
    "cache add": "",
    "wrapper": "42",
    "completions": "",
    "man": "--input-file",
}


@pytest.mark.parametrize("page", ["cli", "settings"])
def test_the_reference_matches_the_code(handler, request, page):
    path, tables = ROOT / f"docs/{page}.md", handler("doc-tables", page).stdout
    assert "timeout" in tables
    wanted = path.read_text().partition(MARKER)[0] + MARKER + "\n" + tables
    if request.config.getoption("--update-docs"):
        path.write_text(wanted)
    assert path.read_text() == wanted, "regenerate it: tests/run --update-docs tests/e2e/test_cli_docs.py"


def commands_below(handler, *words):
    """Each command's words, and the start of its line in its parent's help."""
    listing = handler(*words, "--help").stdout.partition("\nCommands:\n")[2].partition("\n\n")[0]
    for name, start in re.findall(r"^  (\w+) +(\S.{19})", listing, re.M):
        if name != "help":
            yield [*words, name], start
            yield from commands_below(handler, *words, name)


def test_each_command_describes_itself_as_the_overview_does(handler):
    listed = list(commands_below(handler))
    assert {"", *(" ".join(words) for words, _ in listed)} == set(EXAMPLES)
    for words, start in listed:
        assert handler(*words, "-h").stdout.startswith(start)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("command", EXAMPLES)
def test_each_help_opens_with_examples_that_work(handler, request, command):
    opening = handler(*command.split(), "--help").stdout.partition("\nUsage:")[0]
    examples = textwrap.dedent(opening.partition("\nExamples:\n")[2])
    assert f"handler {command}" in examples
    with contextlib.ExitStack() as stack:
        reader = Reader(handler)
        if command == "worker":
            service = stack.enter_context(contextlib.closing(Service(handler)))
            reader.stand_in("localhost:7233", service.address.rpartition(":")[2])
        stack.callback(reader.close)
        if command.startswith("session"):
            reader.start("handler serve", '"probed"')
            reader.run("handler session exec build 'echo earlier'")
            # These two return before their commands end, as their help says.
            reader.swaps[r".*(read -p|--wait 1s).*"] = r"\g<0>; test $? = 124"
            # It needs someone at a terminal, as test_session_cli.py has.
            reader.swaps["^handler session attach build$"] = "true"
        elif command.startswith("runs"):
            server = Server(handler)
            for id, source in ("order-42", ECHO), ("order-43", SLEEP):
                body = {"id": id, "language": "python", "source": source, "labels": {"flow": "billing"}}
                assert server.request("POST", "/v1/runs", body | {"input": 42 if source == ECHO else {}}).status == 202
            assert server.get("/v1/runs/order-42?wait_ms=60000").json["ok"]
        elif command == "agent":
            scripted = request.getfixturevalue("model")
            scripted.replies = ["DONE\ncounted"]
            reader.stand_in(r"127\.0\.0\.1:8080", scripted.server_port)
        elif command in ("mcp", "cache add"):
            handler.env |= machines_own_registries() | {"HOME": handler.home}
            handler.mkdir(handler.home / "project")
            reader.swaps["^handler mcp .*"] = r"\g<0> </dev/null"
        elif command in ("cache", "cache prune"):
            # The usual cache is shared with other tests.
            handler.env["XDG_CACHE_HOME"] = str(handler.mkdir("own-cache"))
        for step in steps(handler.write("examples.md", f"```sh\n{examples}```\n")):
            reader.type(step)
    assert EXAMPLES[command] in "".join(reader.printed.values())


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("run --max-o", "--max-output"), ("serve --runtime w", "wasi"), ("session exec --allow", "--allow-running")],
)
def test_bash_completes_flags_and_their_values(handler, typed, offered):
    words = ["handler", *typed.split()]
    ask = f"COMP_WORDS=(handler {typed}); COMP_CWORD={len(words) - 1}; _handler handler {words[-1]} {words[-2]}"
    script = f'{handler("completions", "bash").stdout}\n{ask}; echo "${{COMPREPLY[@]}}"'
    assert subprocess.run(["bash"], input=script, capture_output=True, text=True, check=True).stdout == f"{offered}\n"


@pytest.mark.parametrize("shell", ["bash", "fish", "zsh"])
def test_completions_have_nested_flags_and_no_hidden_command(handler, shell):
    script = handler("completions", shell).stdout
    assert "allow-running" in script and "doc-tables" not in script


def test_each_page_that_the_manual_names_is_there_and_renders(handler):
    assert handler("man", "--dir", "new/man1").returncode == 0
    pages = {path.name: path.read_text() for path in (handler.cwd / "new/man1").iterdir()}
    named = re.findall(r"^(handler\\-[\w\\-]+)\(1\)", "".join(pages.values()), re.M)
    assert set(pages) == {name.replace("\\", "") + ".1" for name in ["handler", *named]}
    assert pages["handler.1"] == handler("man").stdout
    assert pages["handler-session-exec.1"] == handler("man", "session", "exec").stdout
    assert r"\-\-input\-file" in pages["handler-run.1"]
    shown = subprocess.run(
        ["man", "--warnings", "-l", *pages], check=True, **handler.options(cwd=handler.cwd / "new/man1")
    )
    assert shown.stderr == "" and "EXIT STATUS" in shown.stdout
    assert handler("man", "nothing").returncode == 2
    assert "cannot write the manual into" in handler("man", "--dir", "new/man1/handler.1").stderr
