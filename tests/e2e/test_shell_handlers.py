"""Handlers that are shell scripts."""

import json
import uuid

import pytest
from conftest import LAYERS, processes_with, wait_until
from projects import failure, lay_out, output
from serving import Server


def shell(runner, source, *flags, **options):
    return runner.outcome("--lang", "shell", "-e", source, *flags, **options)


@pytest.mark.parametrize("layer", [*LAYERS, "off"])
def test_json_comes_on_stdin_and_goes_on_stdout(handler_as_each_user, layer):
    source = 'echo log >/dev/stderr; printf \'{\\n  "got": %s\\n}\\n\' "$(cat /dev/stdin)" >/dev/stdout'
    outcome = shell(handler_as_each_user, source, "--input", "[12345678901234567890123]", "--sandbox", layer)
    assert (output(outcome), outcome["stdout"], outcome["stderr"]) == ({"got": [12345678901234567890123]}, "", "log\n")
    wait_until(lambda: not handler_as_each_user.leftovers())


def test_a_large_input_and_source_pass_whole(handler):
    path = handler.write("h.sh", f"# {'it is long ' * 100_000}\ncat")
    value = {"text": "é'" * 2_000_000}
    assert output(handler.outcome(path, input=json.dumps(value))) == value
    assert output(shell(handler, "echo 1", input=json.dumps(value))) == 1


@pytest.mark.parametrize(
    ("source", "shown"),
    [("echo starting; echo 1", '"starting\\n1"'), ("echo 1; echo 2", '"1\\n2"'), ("true", "printed nothing")],
)
def test_anything_but_one_json_value_is_invalid_output(handler, source, shown):
    assert shown in failure(shell(handler, source), "invalid_output")["message"]


def test_the_start_of_a_wrong_output_is_short_and_holds_no_secret(handler):
    source = 'printf "%0190d$KEY%01000d" 0 0'
    error = failure(shell(handler, source, "--secret", "KEY", env={"KEY": "hunter2-hunter2-hunter2"}), "invalid_output")
    assert "hunter" not in error["message"] and "***" in error["message"] and len(error["message"]) < 300


def test_a_failure_is_never_a_result(handler):
    outcome = shell(handler, "echo 1; exit 3")
    assert "code 3" in failure(outcome, "exited")["message"]
    assert (outcome["exit_code"], outcome["stdout"], outcome["output"]) == (3, "1\n", None)
    assert failure(shell(handler, "echo 1; kill -9 $$"), "exited")


def test_limits_hold_and_nothing_is_left(handler):
    marker = f"held-{uuid.uuid4()}"
    assert failure(shell(handler, "yes", "--max-output", "1MiB"), "output_limit")
    assert failure(shell(handler, "echo 1; sleep 60", "--timeout", "500ms"), "timeout")
    assert output(shell(handler, f"setsid sh -c 'sleep 60; :' {marker} & echo 1")) == 1
    wait_until(lambda: not processes_with(marker))


def test_it_is_confined_and_cannot_grow_its_input(handler):
    private = handler.write("private.json", "1")
    assert failure(shell(handler, f"cat {private}"), "exited")
    assert output(shell(handler, f"cat {private}", "--read", private)) == 1
    assert output(shell(handler, "echo more >>/dev/stdin; echo $?")) == 1


def test_variables_stay_text(handler):
    value = 'it\'s $(touch pwned) `x` "q" \\ \n end'
    outcome = shell(handler, 'printf %s "$V" >v.txt; echo 1', "--env", f"V={value}", "--out", "out")
    assert [file["path"] for file in outcome["files"]] == ["v.txt"]
    assert (handler.cwd / "out/v.txt").read_text() == value
    assert "a;b" in failure(shell(handler, "echo 1", "--env", "a;b=1"), "invalid_request")["message"]


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_folder_finds_its_own_files_however_it_is_saved(handler, saved):
    source = '#!/bin/bash\n. "$(dirname "${BASH_SOURCE[0]}")/lib.sh"\nif true; then\n  show "$(dirname "$0")"\nfi\n'
    files = {"handler.sh": saved(source), "lib.sh": 'show() { cat "$1/data.json"; }', "data.json": "[1]"}
    assert output(handler.outcome(lay_out(handler, files))) == [1]


def test_what_a_shell_cannot_do_is_refused(handler):
    assert "--runtime process" in failure(shell(handler, "cat", "--runtime", "wasi"), "invalid_request")["hint"]
    for flags in (["--entry", "main"], ["--typed"], ["--with", "six"], ["--style", "named"]):
        assert failure(shell(handler, "cat", *flags), "invalid_request")


def test_a_server_keeps_processes_ready_and_shares_nothing_between_calls(handler):
    server = Server(handler, "--allow-reuse")
    source = '. "$(dirname "$0")/lib.sh"; echo "[$N, $(cat), $(ls | wc -l), ${V:-0}]"; touch made'
    for number in range(6):
        fields = {"modules": {"lib.sh": f"N={number}"}, "input": number, "env": {"V": "7"} if number == 3 else {}}
        outcome = server.run(source, "bash", reuse="same", **fields)
        assert output(outcome) == [number, number, 0, 7 if number == 3 else 0]
    wait_until(lambda: server.run("cat", "shell")["usage"]["start"] == "warm")
    assert server.get("/v1/check?language=shell").json["ok"]
