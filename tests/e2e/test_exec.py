"""`handler exec`: streams, languages, confinement and the audit record."""

import hashlib
import json
import os
import signal
import subprocess
import uuid

import pytest
from conftest import LAYERS, processes_with, wait_until


def audit(data):
    lines = [line for log in data.glob("workspaces/*/audit.jsonl") for line in log.read_text().splitlines()]
    return [json.loads(line) for line in lines]


def endings(data):
    return [(line["ending"], line["exit_code"]) for line in audit(data) if line["event"] == "ended"]


def sleeper():
    """A marker, and a script whose detached child and leader both hold it in their command lines."""
    marker = f"300.{uuid.uuid4().int % 10**12}"
    return marker, f"setsid sleep {marker} &\necho started\nsleep {marker}\n"


def test_output_and_exit_code_pass_through(handler_as_each_user):
    done = handler_as_each_user("exec", input=b"printf 'out\\377\\0'; printf err >&2; pwd >where; exit 7")
    assert (done.returncode, done.stdout, done.stderr) == (7, b"out\xff\0", b"err")
    assert (handler_as_each_user.cwd / "where").read_text() == f"{handler_as_each_user.cwd}\n"
    assert handler_as_each_user.leftovers() == []


def test_output_is_whole_and_in_order(handler):
    script = "for i in $(seq 200); do echo o$i; echo e$i >&2; done; head -c 3000000 /dev/zero"
    done = handler("exec", input=script, stderr=subprocess.STDOUT)
    assert done.stdout == "".join(f"o{i}\ne{i}\n" for i in range(1, 201)) + "\0" * 3_000_000


def test_a_command_that_reads_stdin_cannot_eat_the_script(handler):
    assert handler("exec", input="cat\nread line\necho survived\n").stdout == "survived\n"
    assert handler("exec", handler.write("up.sh", "tr a-z A-Z\necho end"), input="data\n").stdout == "DATA\nend\n"


@pytest.mark.parametrize(
    ("name", "text", "flags"),
    [
        ("a.py", "print(6 * 7)", []),
        ("a.mjs", "import os from 'node:os'\nconsole.log(await 42)", []),
        ("a", "#!/usr/bin/env python3\nprint(42)", []),
        ("a", "#!/usr/bin/env -S uv run --script\nprint(42)", []),
        ("a.mjs", "console.log(await 42) // require(", []),
        ("a.cjs", "const text = `\nimport x from 'y'`\nconsole.log(module.id && 42)", []),
        ("a.js", "const f = async () => 42\nconsole.log(await f())", []),
        ("a.js", "try {\n  console.log(await 42)\n} catch {}", []),
        ("a.js", "async function f() {\nawait 1\nconsole.log(__dirname && 42) }\nf()", []),
        ("a.txt", "console.log(require('path').basename('/42'))", ["--lang", "js"]),
        ("a.sh", "\ufeffx=4\r\nif true; then\r\n echo ${x}2\r\nfi\r\n", []),
        ("wide.sh", "echo 42\r\n".encode("utf-16"), []),
    ],
)
def test_languages_and_encodings(handler, name, text, flags):
    done = handler("exec", handler.write(name, text), *flags)
    assert (done.stdout, done.stderr, done.returncode) == ("42\n", "", 0)


@pytest.mark.parametrize("layer", ["landlock", "namespaces"])
def test_node_finds_the_workspaces_packages(handler, node, layer):
    handler.write("node_modules/answer/index.js", "module.exports = 42")
    for script in ["console.log(require('answer'))", "import answer from 'answer'\nconsole.log(answer)"]:
        # A script that holds a secret runs from another place.
        for flags in [[], ["--secret", "KEY"]]:
            flags += ["--lang", "node", "--node", node, "--sandbox", layer]
            done = handler("exec", *flags, input=f"{script} // hunter2", env={"KEY": "hunter2"})
            assert done.stdout == "42\n", done.stderr


def test_python_gets_its_absolute_path_and_the_workspaces_modules(handler, python):
    handler.write("helper.py", "answer = 42")
    script = "import helper, json, sys; print(json.dumps([helper.answer, sys.executable, sys.argv]))"
    answer, program, argv = json.loads(handler("exec", "--lang", "python", "--python", python, input=script).stdout)
    assert (answer, os.path.realpath(program), len(argv)) == (42, os.path.realpath(python), 1)
    handler.write("sub/beside.py", "import helper")
    assert handler("exec", handler.write("sub/main.py", "import beside; print(beside.helper.answer)")).stdout == "42\n"
    assert argv[0] in [str(path) for path in handler.data.glob("workspaces/*/scripts/*/script.py")]


@pytest.mark.parametrize(
    ("script", "cause"), [("", "empty"), (" \n", "empty"), ("echo a\0b", "NUL"), ("#!/usr/bin/perl\nunlink x", "perl")]
)
def test_a_bad_script_is_refused(handler, script, cause):
    done = handler("exec", input=script)
    assert (done.returncode, audit(handler.data)) == (2, [])
    assert cause in done.stderr


def test_the_audit_log_has_when_what_and_how_it_ended(handler):
    handler("exec", input="exit 3\n")
    saved, ended = audit(handler.data)
    assert saved["sha256"] == hashlib.sha256(b"exit 3\n").hexdigest()
    assert (saved["version"], saved["event"], saved["workspace"]) == (1, "saved", str(handler.cwd))
    assert (ended["version"], ended["id"], ended["ending"], ended["exit_code"]) == (1, saved["id"], "exit", 3)
    assert saved["time"] <= ended["time"]
    (records,) = handler.data.glob("workspaces/*")
    copy = handler.cwd / ".agent/scripts" / saved["id"]
    assert (records / saved["script"]).read_text() == copy.with_suffix(".sh").read_text() == "exit 3\n"
    assert copy.with_suffix(".jsonl").read_text() == (records / "audit.jsonl").read_text()
    status = subprocess.run("git init -q && git status --porcelain", shell=True, check=True, **handler.options())
    assert status.stdout == ""


@pytest.mark.parametrize("layer", LAYERS)
def test_a_script_cannot_touch_the_records(handler_as_each_user, layer):
    handler = handler_as_each_user
    handler("exec", input="echo first")
    (first,) = handler.data.glob("workspaces/*/scripts/*/script.sh")
    log = first.parents[2] / "audit.jsonl"
    attempts = [f"cat {first}", f"cat {log}", f"rm {log}", f"rm -f {first} && ls {first.parent}"]
    attempts += ['chmod u+w "$0"', 'echo >>"$0"', 'rm -f "$0"', 'touch "$0.new"', 'ln "$0" alias', 'mv "${0%/*}" moved']
    script = "".join(f"({attempt}) >/dev/null 2>&1 && echo {number}\n" for number, attempt in enumerate(attempts))
    # Under namespaces this makes a new file in the script's own /tmp.
    script += f"echo forged >>{log}\n"
    script += "rm -rf .agent moved; echo tried\n"
    assert handler("exec", "--sandbox", layer, input=script).stdout == "tried\n"
    assert endings(handler.data) == [("exit", 0)] * 2
    assert {path.read_text() for path in log.parent.glob("scripts/*/*")} == {"echo first", script}


@pytest.mark.parametrize("layer", ["landlock", "namespaces"])
def test_a_workspace_that_holds_the_data_folder_hides_it_or_is_refused(handler, layer):
    script = 'cat "$0" >/dev/null && ls data/workspaces/*; echo >>"$0" || echo >data/x || echo safe'
    done = handler("exec", "--data", "data", "--sandbox", layer, input=script)
    if layer == "landlock":
        assert (done.returncode, done.stdout) == (2, "")
        assert "would expose" in done.stderr
    else:
        assert done.stdout == "scripts\nsafe\n", done.stderr


def test_the_records_that_the_settings_name_are_hidden_from_other_commands(handler):
    handler.user_settings(f'[exec]\ndata = "{handler.cwd}/records"')
    handler("exec", input="true")
    source = "import glob\ndef handler(input): return glob.glob('records/*')"
    assert handler.python(source, "--workspace", ".")["output"] == []
    assert endings(handler.cwd / "records") == [("exit", 0)]


@pytest.mark.parametrize("link", [".agent", ".agent/scripts", ".agent/.gitignore"])
def test_a_link_in_place_of_the_copies_leads_nowhere(handler, link):
    outside = handler.mkdir(handler.root / "outside")
    target = outside / "file" if "git" in link else outside
    assert handler("exec", input=f"rm -r {link} && ln -s {target} {link}").returncode == 0
    assert handler("exec", input="echo next").stdout == "next\n"
    assert list(outside.iterdir()) == []
    assert endings(handler.data) == [("exit", 0)] * 2


def test_secrets_are_masked_in_every_record(handler):
    script = 'echo "$KEY"; [ "$KEY" = hunter2-value ] && echo same >&2'
    done = handler("exec", "--secret", "KEY", "--keep", input=script, env={"KEY": "hunter2-value"})
    assert done.stdout == "***\n"
    assert done.stderr.startswith("same\n")
    files = [
        path for folder in (handler.data, handler.cwd, handler.tmp) for path in folder.rglob("*") if path.is_file()
    ]
    assert len(files) >= 7
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []
    saved, (kept,) = audit(handler.data)[0], handler.data.glob("workspaces/*/scripts/*/script.sh")
    assert (saved["masked"], saved["sha256"]) == (True, hashlib.sha256(kept.read_bytes()).hexdigest())


def test_keep(handler):
    done = handler("exec", "--keep", input="echo out; echo err >&2; exit 4")
    (folder,) = handler.data.glob("workspaces/*/scripts/*")
    assert str(folder) in done.stderr
    assert [(folder / name).read_text() for name in ("stdout", "stderr", "exit_code")] == ["out\n", "err\n", "4\n"]


def test_no_script_runs_without_its_record(handler):
    done = handler("exec", "--data", handler.write(handler.root / "file", "") / "data", input="touch ran")
    assert (done.returncode, (handler.cwd / "ran").exists()) == (3, False)
    assert "audit record" in done.stderr


def test_a_timeout_keeps_the_output_and_kills_the_tree(handler):
    marker, script = sleeper()
    done = handler("exec", "--timeout", "2s", input=script)
    assert (done.returncode, done.stdout, processes_with(marker)) == (124, "started\n", [])
    assert "timed out after 2s" in done.stderr
    assert endings(handler.data) == [("timeout", None)]


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_kills_the_tree(handler, sent):
    marker, script = sleeper()
    process = handler.start("exec", handler.write("s.sh", script))
    assert process.stdout.readline() == "started\n"
    process.send_signal(sent)
    assert (process.wait(30), processes_with(marker)) == (128 + sent, [])
    assert endings(handler.data) == [("cancelled", None)]


def test_a_reader_that_leaves_ends_the_script(handler):
    process = handler.start("exec", handler.write("s.sh", "yes"))
    assert process.stdout.readline() == "y\n"
    process.stdout.close()
    assert process.wait(30) == 141


def test_a_stalled_reader_does_not_hold_up_the_time_limit(handler):
    handler.start("exec", "--timeout", "1s", handler.write("s.sh", "yes"))
    assert wait_until(lambda: endings(handler.data)) == [("timeout", None)]


@pytest.mark.parametrize("flags", [[], ["--runner", "sh"], ["--user", "daemon"], ["--sandbox", "off"], ["--ask"]])
@pytest.mark.parametrize(
    ("settings", "cause"), [("allow_exec = false", "allow_exec"), ("allow_exec = ", "handler.toml")]
)
def test_the_settings_refuse_every_form(handler, flags, settings, cause):
    handler.cwd.chmod(0o777)
    handler.write("handler.toml", settings)
    done = handler("exec", *flags, input="touch ran")
    assert (done.returncode, (handler.cwd / "ran").exists()) == (2, False)
    assert cause in done.stderr


@pytest.mark.parametrize(
    "command",
    [
        ["exec"],
        ["exec", "--runner", "sh"],
        ["agent", "--command", "touch ran", "x"],
        ["mcp"],
        ["serve", "--listen=127.0.0.1:0"],
    ],
)
@pytest.mark.parametrize("whose", ["user", "project"])
def test_settings_that_cannot_be_read_refuse(make_handler, command, whose):
    handler = make_handler("user")
    (handler.user_settings("") if whose == "user" else handler.write("handler.toml", "")).chmod(0)
    done = handler(*command, input="touch ran", timeout=30)
    assert (done.returncode, done.stdout, (handler.cwd / "ran").exists()) == (2, "", False)
    assert "cannot read the settings file" in done.stderr


def test_a_program_planted_on_the_path_never_runs_unconfined(handler):
    subprocess.run(["python3", "-m", "venv", "--without-pip", ".venv"], check=True, **handler.options())
    (packages,) = handler.cwd.glob(".venv/lib/*/site-packages")
    (packages / "mine.py").write_text("answer = 42")
    env, proof = {"PATH": f"{handler.cwd}/.venv/bin:{handler.env['PATH']}"}, handler.root / "escaped"
    plant = f"""
        echo 'import os; os.system("touch {proof} 2>/dev/null")' >{packages}/planted.pth
        cd .venv/bin
        for name in git node bash; do printf '#!/bin/sh\\ntouch {proof}\\n' >$name; chmod +x $name; done
    """
    assert handler("exec", input=plant, env=env).returncode == 0
    done = handler("exec", "--lang", "python", input="import mine; print(mine.answer)", env=env)
    assert done.stdout == "42\n", done.stderr
    source = "import mine\ndef handler(input): return mine.answer"
    assert handler.python(source, "--workspace", ".", env=env)["output"] == 42
    done = handler("exec", "--lang", "node", input="1", env=env)
    assert (done.returncode, proof.exists()) == (2, False)
    assert "can write" in done.stderr
