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


def test_bash_completes_a_flag(handler):
    script = handler("completions", "bash").stdout
    ask = 'COMP_WORDS=(handler run --max-o); COMP_CWORD=2; _handler handler --max-o run; echo "${COMPREPLY[@]}"'
    done = subprocess.run(["bash"], input=f"{script}\n{ask}", capture_output=True, text=True, check=True)
    assert done.stdout == "--max-output\n"


def test_each_command_has_a_manual_page(handler):
    overview = handler("man").stdout
    assert ".TH handler 1" in overview
    assert r"\-\-input\-file" in handler("man", "run").stdout
    for command in re.findall(r"^handler\\-(\w+)\(1\)", overview, re.M):
        assert f".TH handler-{command} 1" in handler("man", command).stdout
    assert handler("man", "nothing").returncode == 2
