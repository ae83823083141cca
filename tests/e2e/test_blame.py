"""An error names who is at fault, says whether the call began, and a refusal changes nothing."""

import json
import os
import subprocess

import pytest
from conftest import LAYERS, processes_with, wait_until
from mcp_client import over_stdio
from registry import Registry
from serving import SLEEP, Server

ECHO = {"python": "def handler(input): return input", "node": "const handler = (input) => input"}
RUNTIMES = ["process", "wasi"]


def assert_overloaded(outcome, mentions, started):
    error = outcome["error"]
    assert error and (error["kind"], error["retryable"], outcome["started"]) == ("overloaded", True, started), outcome
    assert mentions in error["message"].lower() and error["hint"]


def with_disk(runner, folder, options):
    """Has the binary see a small file system there, in a mount namespace of its own."""
    script = f'mount -t tmpfs -o {options},mode=700 small "$0" && exec "$@"'
    runner.prefix = [*runner.prefix, "unshare", "--mount", "sh", "-c", script, str(folder)]


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_full_disk_under_the_scratch_folder(make_handler, runtime):
    runner = make_handler("root")
    with_disk(runner, runner.tmp, "size=1m")
    flags = ["--runtime", runtime, "--file"]
    assert runner.python(ECHO["python"], *flags, runner.write("small", bytes(1000)))["ok"]
    outcome = runner.python(ECHO["python"], *flags, runner.write("large", bytes(2 << 20)))
    assert_overloaded(outcome, "no space left", started=False)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_disk_with_no_room_for_a_scratch_folder(make_handler, runtime):
    runner = make_handler("root")
    with_disk(runner, runner.tmp, "nr_inodes=2")
    outcome = runner.python(ECHO["python"], "--runtime", runtime, "--file", runner.write("small", "a"))
    assert_overloaded(outcome, "no space left", started=False)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_full_disk_under_the_output_folder_leaves_no_part_of_a_file(make_handler, runtime):
    runner = make_handler("root")
    script = 'mount -t tmpfs -o size=1m small out && "$@"; ls out >&2'
    runner.prefix += ["unshare", "--mount", "sh", "-c", script, "sh"]
    runner.mkdir("out")
    source = "def handler(input):\n    for name, size in ('a', 1), ('b', 2 << 20): open(name, 'wb').write(bytes(size))"
    done = runner("run", "--json", "--lang", "python", "-e", source, "--runtime", runtime, "--out", "out")
    assert_overloaded(json.loads(done.stdout), "no space left", started=True)
    assert done.stderr.splitlines()[-1:] == ["a"]


@pytest.mark.parametrize("flag", ["--write", "--out"])
def test_a_disk_with_no_room_for_a_new_folder(make_handler, flag):
    runner = make_handler("root")
    with_disk(runner, runner.mkdir("disk"), "nr_inodes=1")
    assert_overloaded(runner.python(ECHO["python"], flag, "disk/new"), "no space left", started=False)


@pytest.mark.parametrize("options", ["size=1m", "nr_inodes=1"])
@pytest.mark.parametrize("installer", ["uv", "pip", "npm"])
def test_a_full_disk_under_the_cache_of_packages(make_handler, request, installer, options):
    registry, padding = Registry(), "\n" * (2 << 20)
    request.addfinalizer(registry.close)
    registry.wheel("large", padding)
    registry.npm("large", padding)
    runner, language = registry.attach(make_handler("root"), installer), "node" if installer == "npm" else "python"
    with_disk(runner, runner.mkdir(runner.sets), options)
    outcome = runner.outcome("--lang", language, "-e", ECHO[language], "--with", "large")
    assert_overloaded(outcome, "no space left", started=False)


def test_the_hosts_limit_on_file_sizes_is_an_error_and_no_crash(handler):
    handler.prefix = ["prlimit", f"--fsize={8 << 20}"]
    outcome = handler.python(ECHO["python"], "--file", handler.write("large", bytes(9 << 20)))
    assert (outcome["error"]["kind"], "ulimit -f" in outcome["error"]["hint"]) == ("unavailable", True)


def limit_processes(runner, count):
    """In a user namespace of its own, only the binary's processes count against the limit."""
    runner.prefix = ["unshare", "--map-current-user", "prlimit", f"--nproc={count}:"]


def under_each_limit(runner, *args, **options):
    """Raises the limit on processes from 1 until the call succeeds, and gives the outcomes before that."""
    failures = []
    for count in range(1, 40):
        limit_processes(runner, count)
        done = runner("run", "--json", "--timeout", "100s", *args, timeout=60, **options)
        assert "panicked" not in done.stderr, (count, done.stderr)
        outcome = json.loads(done.stdout)
        if outcome["ok"]:
            return failures
        assert (outcome["error"]["kind"], done.returncode) == ("overloaded", 3), (count, outcome)
        assert outcome["error"]["retryable"] and "ulimit" in outcome["error"]["hint"], (count, outcome)
        failures.append(outcome)
    pytest.fail(f"no limit was enough: {failures[-1]}")


@pytest.mark.parametrize("layer", [*LAYERS, "off"])
@pytest.mark.parametrize("language", ECHO)
def test_running_out_of_processes(make_handler, language, layer):
    runner, call = make_handler("user"), ("--lang", language, "-e", ECHO[language], "--sandbox", layer)
    assert runner.outcome(*call)["ok"]
    failures = under_each_limit(runner, *call)
    assert len(failures) > 4 and not any(outcome["started"] for outcome in failures)


def test_running_out_of_processes_as_the_interpreter_is_first_examined(make_handler):
    runner = make_handler("user")
    assert under_each_limit(runner, "--lang", "node", "-e", ECHO["node"], env={"XDG_CACHE_HOME": runner.home / "new"})


def test_node_aborting_for_want_of_its_pool_of_threads(make_handler):
    source = "const handler = async () => (await require('fs/promises').stat('.')).isDirectory()"
    runner = make_handler("user")
    assert runner.node(source)["output"] is True
    assert runner.node("const handler = () => process.abort()")["error"]["kind"] == "exited"
    assert under_each_limit(runner, "--lang", "node", "-e", source)[-1]["started"]


@pytest.mark.parametrize("count", range(1, 7))
def test_no_command_panics_for_want_of_a_thread(make_handler, count):
    runner = make_handler("user")
    limit_processes(runner, count)
    lines = runner("run", "--lines", "--json", "--lang", "python", "-e", ECHO["python"], input="1\n", timeout=60)
    assert (json.loads(lines.stdout)["error"]["kind"], "panicked" in lines.stderr) == ("overloaded", False)
    # Its log and its two workers take three threads.
    if count < 4:
        serve = runner("serve", "--listen", "127.0.0.1:0", env={"TOKIO_WORKER_THREADS": 2}, timeout=60)
        assert (serve.returncode, "panicked" in serve.stderr) == (3, False)
        assert "run out of processes" in serve.stderr


def test_a_node_that_was_refused_a_thread_is_given_up_after_the_shortage_too(make_handler):
    runner, call = make_handler("user"), ("--lang", "node", "-e", ECHO["node"])
    assert runner.outcome(*call)["ok"]

    def limit_at_which_it_aborts():
        outcomes = enumerate(under_each_limit(runner, *call), 1)
        return next((count for count, outcome in outcomes if "uv_thread_create" in outcome["stderr"]), None)

    # Node aborts loudly with no thread at all, and waits in silence with one more. The host's own threads vary by one
    # from run to run, so a sweep can step over that limit.
    limit_processes(runner, wait_until(limit_at_which_it_aborts, 120) + 1)
    process = runner.start("run", "--json", "--timeout", "100s", *call)
    wait_until(lambda: process.poll() is not None or processes_with(str(runner.tmp)))
    subprocess.run(["prlimit", f"--pid={process.pid}", "--nproc=100:"], check=False, **runner.options())
    assert_overloaded(json.loads(process.communicate(timeout=60)[0]), "the interpreter", started=False)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_started_says_whether_code_ran(handler, runtime):
    for source, flags in [
        (ECHO["python"], []),
        ("1 / 0", []),
        ("import os\nos._exit(3)", []),
        (SLEEP, ["--timeout=3s"]),
    ]:
        outcome = handler.python(source, "--runtime", runtime, *flags)
        assert outcome["started"] and 0 <= outcome["usage"]["queue_ms"] <= outcome["usage"]["wall_ms"], outcome
    refused = handler.python(ECHO["python"], "--runtime", runtime, "--read", "missing")
    assert (refused["started"], refused["usage"]["queue_ms"]) == (False, None)


def test_an_interpreter_that_never_reads_its_call_has_not_started(handler):
    died = handler.node(ECHO["node"], "--env", "NODE_OPTIONS=--no-such-flag")
    assert (died["error"]["kind"], died["started"]) == ("exited", False)
    slow = handler.write("site/sitecustomize.py", "import time\ntime.sleep(200)").parent
    late = handler.python(ECHO["python"], "--read", slow, "--env", f"PYTHONPATH={slow}", "--timeout", "1s")
    assert (late["error"]["kind"], late["started"]) == ("timeout", False)
    assert "before the handler could start" in late["error"]["message"]


@pytest.mark.parametrize(
    "flags",
    [
        ["--read", "missing"],
        ["--workspace", "missing"],
        ["--file", "missing"],
        ["--write", "a.txt/inner"],
        ["--read", "/proc"],
        ["--write", "../home/.config/handler/inner"],
        ["--python", "/no/such/python"],
        ["--sandbox", "landlock", "--require", "hidden"],
        ["--runtime", "wasi", "--read", "/proc"],
        ["--runtime", "wasi", "--env", "TZ=Asia/Tokyo"],
    ],
    ids=" ".join,
)
def test_a_refused_call_makes_no_folder(handler, flags):
    handler.write("a.txt", "")
    outcome = handler.python(ECHO["python"], "--write", "new/write", "--out", "new/out", *flags)
    assert outcome["error"]["kind"] in {"invalid_request", "denied", "unavailable"} and not outcome["started"]
    assert not (handler.cwd / "new").exists() and not (handler.config / "inner").exists()


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_folder_that_is_to_be_made_can_be_named_again(handler, runtime):
    flags = ["--write", "new/write", "--out", "out", "--workspace", "new", "--read", "out", "--runtime", runtime]
    assert handler.python("import os\ndef handler(input): return os.listdir()", *flags)["output"] == ["write"]
    assert (handler.cwd / "out").is_dir()


def test_a_server_makes_no_folder_for_a_call_that_never_starts(handler):
    jobs, grants = handler.mkdir("jobs"), {"write": [str(handler.cwd / "jobs/new")]}
    server = Server(handler, settings="concurrency = 1", env={"HANDLER_GRANTABLE_WRITE": handler.root})
    assert server.run()["ok"]
    server.run(grants={"write": [*grants["write"], str(handler.data / "inner")]}, status=403)
    server.sleeper("running")
    assert server.run(grants=grants, timeout_ms=200)["error"]["kind"] == "timeout"
    assert not any(jobs.iterdir()) and not (handler.data / "inner").exists()
    server.request("DELETE", "/v1/runs/running")
    assert server.run(grants=grants)["ok"] and (jobs / "new").is_dir()


@pytest.mark.parametrize(
    "refused", [["--read", "/proc"], ["--sandbox", "landlock", "--require", "hidden"]], ids=" ".join
)
def test_a_refused_script_makes_no_folder(handler, refused):
    new, script = handler.root / "new", handler.write("a.sh", "true")
    assert handler("exec", script, "--write", new, *refused).returncode != 0
    assert not new.exists()
    assert handler("exec", script, "--write", new).returncode == 0 and new.is_dir()


ODD_NAMES = [b"a\xfe", b"a\xff", rb"a\xFF"]
MAKE_ODD_FILES = f"for name in {ODD_NAMES}:\n    with open(name, 'wb') as file: file.write(name)\n"


def test_file_names_that_are_not_utf8_stay_apart(handler):
    outcome = handler.python(MAKE_ODD_FILES + ECHO["python"], "--out", "out")
    assert {file["path"]: file["size"] for file in outcome["files"]} == {r"a\xFE": 2, r"a\xFF~": 2, r"a\xFF": 5}
    assert ["2 files are not UTF-8" in warning for warning in outcome["warnings"]] == [True]
    assert sorted(os.listdir(bytes(handler.cwd / "out"))) == sorted(ODD_NAMES)


def test_a_scripts_file_names_that_are_not_utf8_stay_apart(handler):
    with over_stdio(handler, "--workspace", ".") as tools:
        text = tools.text("run_python", script=MAKE_ODD_FILES)
    listed = json.loads(text.split("files created or changed: ")[1].splitlines()[0])
    assert sorted(listed) == [r"a\xFE", r"a\xFF", r"a\xFF~"] and "2 files are not UTF-8" in text
