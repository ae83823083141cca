"""What is generated from the definitions of the flags and settings."""

import re
import subprocess

import pytest
from conftest import ROOT

MARKER = "<!-- Generated below this line: tests/run --update-docs tests/e2e/test_cli_docs.py -->\n"


@pytest.mark.parametrize("page", ["cli", "settings"])
def test_the_reference_matches_the_code(handler, request, page):
    path, tables = ROOT / f"docs/{page}.md", handler("doc-tables", page).stdout
    assert "timeout" in tables
    wanted = path.read_text().partition(MARKER)[0] + MARKER + "\n" + tables
    if request.config.getoption("--update-docs"):
        path.write_text(wanted)
    assert path.read_text() == wanted, "regenerate it: tests/run --update-docs tests/e2e/test_cli_docs.py"


def test_each_command_describes_itself_as_the_overview_does(handler):
    listed = re.findall(r"^  (\w+) +(\S.{19})", handler("--help").stdout.partition("Options:")[0], re.M)
    assert len(listed) > 3
    for command, start in listed:
        assert command == "help" or handler(command, "-h").stdout.startswith(start)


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
