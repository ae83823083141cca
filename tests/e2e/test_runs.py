"""Submitted runs, their store, the history and `handler runs`."""

import contextlib
import json
import sqlite3
import stat
from pathlib import Path
from urllib.parse import quote, urlencode

import jsonschema
import pytest
from conftest import wait_until
from connection import Connection
from serving import ECHO, SLEEP, Server, in_background

ONE_SLOT = "concurrency = 1\n"
EVENT = {"X-Amz-Invocation-Type": "Event"}
# Leaves a line for each time that it runs, and then waits for a file if it is told to.
MARK = """
import os, time
def handler(input):
    with open(input["marks"], "a") as marks: marks.write(input["name"] + "\\n")
    while "until" in input and not os.path.exists(input["until"]): time.sleep(0.01)
    return input["name"] * input.get("times", 1)
"""
LEAK = """
import os
def handler(input):
    print(key := os.environ["KEY"])
    with open("key", "w") as file: file.write(key)
    return [key]
"""


def submit(server, id, source=ECHO, status=202, **fields):
    code = {} if "handler" in fields else {"language": "python", "source": source}
    response = server.request("POST", "/v1/runs", {"id": id, **code, **fields})
    assert response.status == status, response.raw[:2000]
    return response.json


def show(server, id, **query):
    return server.get(f"/v1/runs/{quote(id, safe='')}?{urlencode(query)}")


def done(server, id):
    run = show(server, id, wait_ms=60_000).json
    assert run.get("state") == "done", run
    return run


def ids(server, state="all", **query):
    return [run["id"] for run in server.get(f"/v1/runs?{urlencode({'state': state, **query}, True)}").json["runs"]]


def kill(server):
    server.process.kill()
    server.process.wait()


def interruption(run):
    error = run["outcome"]["error"]
    assert (error["kind"], error["type"], error["retryable"]) == ("unavailable", "Interrupted", True), error
    return run["outcome"]["started"]


class Marks:
    """Which runs have run, and how often."""

    def __init__(self, runner):
        self.folder = runner.mkdir("marks")
        self.file, self.release = self.folder / "marks", self.folder / "release"

    def input(self, name, held=False, **more):
        return {"marks": str(self.file), "name": name, **({"until": str(self.release)} if held else {}), **more}

    def hold(self, server, id, **more):
        submit(server, id, MARK, input=self.input(id, held=True, **more))
        wait_until(lambda: id in self.seen())

    def seen(self):
        return self.file.read_text().split() if self.file.exists() else []


@pytest.fixture(scope="module")
def server(make_module_handler):
    runner = make_module_handler()
    runner.write("handlers/echo.py", ECHO)
    return Server(runner, "--handlers", "handlers", "--write", runner.mkdir("marks"))


def test_a_run_is_polled_to_its_outcome(server):
    source = "def handler(input):\n    print('hi')\n    return input"
    assert submit(server, "flow/1", source, input=2**80, labels={"a": "b"}) == {"id": "flow/1", "state": "queued"}
    run = done(server, "flow/1")
    assert (run["outcome"]["output"], run["outcome"]["stdout"], run["outcome"]["id"]) == (2**80, "hi\n", "flow/1")
    assert (run["ok"], run["error_kind"], run["labels"], run["tenant"]) == (True, None, {"a": "b"}, None)
    assert run["created_at"] <= run["started_at"] <= run["ended_at"]
    assert server.wait_for_log("call", id="flow/1")["outcome"] == "ok"
    failed = done(server, submit(server, None, "def handler(input): 1 / 0")["id"])
    assert (failed["ok"], failed["error_kind"], failed["outcome"]["error"]["line"]) == (False, "exception", 1)
    assert show(server, "flow/1", tenant="other").status == 404
    components = server.get("/openapi.json").json["components"]
    samples = [("RunWithOutcome", run), ("Runs", server.get("/v1/runs?state=all").json), ("Runs", {"runs": []})]
    for name, sample in samples:
        jsonschema.validate(sample, {"$ref": f"#/components/schemas/{name}", "components": components})
    assert {stat.S_IMODE(path.stat().st_mode) for path in server.runner.data.glob("runs.db*")} == {0o600}


def test_the_same_id_and_body_start_nothing_new(server):
    marks = Marks(server.runner)
    fields = {"input": marks.input("once"), "env": {"A": "1", "B": "2"}}
    for racer in [in_background(submit, server, "once", MARK, **fields) for _ in range(8)]:
        racer.result()
    done(server, "once")
    assert submit(server, "once", MARK, env={"B": "2", "A": "1"}, nan=None, input=fields["input"])["state"] == "done"
    assert submit(server, "once", MARK, status=400, input=marks.input("twice"))["error"]["type"] == "IdInUse"
    assert marks.seen() == ["once"]


@pytest.mark.parametrize(
    ("fields", "status"),
    [({"handler": "nobody"}, 400), ({"grants": {"read": ["/etc"]}}, 403), ({"source": " "}, 400), ({"typo": 1}, 400)],
)
def test_a_refused_run_is_not_stored(server, fields, status):
    assert not submit(server, "refused", status=status, **fields)["started"]
    assert show(server, "refused").status == 404


def test_a_wait_ends_at_its_time_and_a_cancel_ends_the_run(server):
    submit(server, "long", SLEEP)
    wait_until(lambda: show(server, "long").json["state"] == "running")
    assert show(server, "long", wait_ms=50).json["outcome"] is None
    assert "long" in server.runs() and ids(server, "running") == ["long"] and ids(server, "queued") == []
    assert server.runner("runs", "show", "long").returncode == 124
    assert server.runner("runs", "cancel", "long").returncode == 0
    assert done(server, "long")["error_kind"] == "cancelled"
    assert server.request("DELETE", "/v1/runs/long").status == 404


def test_the_history_is_filtered_and_paged(server):
    names = [f"h{number}" for number in range(6)]
    for number, name in enumerate(names):
        named = {"handler": "echo"} if number % 3 == 0 else {}
        submit(server, name, labels={"test": "history", "odd": f"={number % 2}"}, **named)
        done(server, name)
    ours = {"label": "test=history"}
    assert ids(server, "done", **ours) == names[::-1]
    assert ids(server, label=["test=history", "odd==1"]) == ["h5", "h3", "h1"]
    assert ids(server, label="odd==1", handler="echo", tenant="") == ["h3"]
    assert ids(server, label="odd==2") == ids(server, tenant="other") == ids(server, "queued", **ours) == []
    since, until = (show(server, name).json["created_at"] for name in ("h2", "h4"))
    assert ids(server, since=since, until=until) == ["h3", "h2"]
    first = server.get("/v1/runs?state=done&label=test=history&limit=3").json
    second = server.get(f"/v1/runs?state=done&label=test=history&limit=3&cursor={first['next']}").json
    assert ([run["id"] for run in first["runs"] + second["runs"]], second["next"]) == (names[::-1], None)
    assert server.get("/v1/runs?handler=echo").json == {"runs": []}


@pytest.mark.parametrize("query", ["label=a", "since=yesterday", "limit=0", "cursor=x", "state=done", "colour=red"])
def test_a_bad_filter_is_named(server, query):
    response = server.get(f"/v1/runs?state=all&{query}")
    assert response.status == 400 and query.partition("=")[0] in response.json["error"]["message"]


def test_the_command_lists_and_shows(server):
    command = server.runner
    submit(server, "c&1", input=[1], labels={"test": "command"})
    submit(server, "c2", "def handler(input):\n    print('\\x1b[2J')\n    raise KeyError", labels={"test": "command"})
    good, bad = (command("runs", "show", id, "--wait", "60s") for id in ("c&1", "c2"))
    assert (good.returncode, good.stdout.splitlines()[-1]) == (0, "result   [1]")
    assert bad.returncode == 1 and "KeyError" in bad.stderr and "\\u001b[2J" in bad.stderr
    listed = command("runs", "list", "--label", "test=command", "--since", "1h").stdout.splitlines()
    assert [line.split()[:3] for line in listed[1:]] == [["c2", "done:", "exception"], ["c&1", "done:", "ok"]]
    page = json.loads(command("runs", "list", "--label", "test=command", "--limit", "1", "--json").stdout)
    assert [run["id"] for run in page["runs"]] == ["c2"] and page["next"]
    assert command("runs", "show", "nobody").returncode == 2


@pytest.mark.parametrize(
    ("result", "stored"),
    [
        ("f'key {key}'", "key ***"),
        ("{key: 1}", {"***": 1}),
        ("[b'key ' + key.encode(), b'other']", ["***", "b3RoZXI="]),
        ("[int(key)]", "***"),
        ("['é\\u2028', b'other', 2**70]", ["é\u2028", "b3RoZXI=", 2**70]),
    ],
)
def test_a_stored_result_is_masked_only_if_it_holds_a_secret(server, result, stored):
    source = f"import os\ndef handler(input):\n    key = os.environ['KEY']\n    return {result}"
    outcome = done(server, submit(server, None, source, secrets={"KEY": "8675309142"})["id"])["outcome"]
    assert (outcome["output"], len(outcome["warnings"])) == (stored, int("key" in result))


def test_after_a_kill_each_run_goes_on_or_ends_and_none_runs_twice(handler):
    marks, secret = Marks(handler), "hunter2-is-the-password"
    handler.write("handlers/mark.py", MARK)
    handler.write("handlers/gone.py", MARK)
    flags = ["--handlers", "handlers", "--write", marks.folder]
    first = Server(handler, *flags, settings=ONE_SLOT + "queue = 6")
    submit(first, "finished", LEAK, secrets={"KEY": secret})
    finished = done(first, "finished")
    assert [finished["outcome"][name] for name in ("output", "stdout", "files")] == [["***"], "***\n", []]
    assert len(finished["outcome"]["warnings"]) == 2
    marks.hold(first, "cut")
    for id in "a", "b", "cancelled":
        submit(first, id, MARK, input=marks.input(id))
    submit(first, "secret", MARK, input=marks.input("secret"), secrets={"KEY": secret})
    submit(first, "gone", handler="gone", input=marks.input("gone"))
    event = first.request("POST", "/2015-03-31/functions/mark/invocations", marks.input("event"), EVENT)
    submit(first, "full", status=429)
    assert first.request("DELETE", "/v1/runs/cancelled").status == 204
    kill(first)
    assert not any(secret.encode() in path.read_bytes() for path in handler.data.iterdir() if path.is_file())
    (handler.cwd / "handlers/gone.py").unlink()

    # It has no room for the runs that wait.
    second = Server(handler, *flags, settings=ONE_SLOT + "queue = 0")
    assert interruption(show(second, "cut").json) is True
    assert interruption(done(second, "secret")) is False
    assert [done(second, id)["outcome"]["output"] for id in ("a", "b")] == ["a", "b"]
    resumed = done(second, event.getheader("X-Amzn-RequestId"))
    assert (resumed["api"], resumed["outcome"]["output"]) == ("lambda", "event")
    assert [done(second, id)["error_kind"] for id in ("cancelled", "gone")] == ["cancelled", "invalid_request"]
    assert (done(second, "finished"), show(second, "full").status) == (finished, 404)
    assert submit(second, "cut", MARK, input=marks.input("cut", held=True))["state"] == "done"
    # Nothing that is stored depends on a secret's value.
    assert submit(second, "finished", LEAK, secrets={"KEY": "another"})["state"] == "done"
    assert marks.seen() == ["cut", "a", "b", "event"]


@pytest.mark.parametrize("finishes", [True, False])
def test_a_drain_is_for_running_runs_and_leaves_the_rest_queued(handler, finishes):
    marks = Marks(handler)
    first = Server(handler, "--write", marks.folder, settings=ONE_SLOT + "[serve]\ndrain_timeout = '200s'")
    marks.hold(first, "running")
    submit(first, "queued", MARK, input=marks.input("queued"))
    waiting = first.send("GET", "/v1/runs/queued?wait_ms=60000")
    assert ids(first, "queued") == ["queued"]
    first.process.terminate()
    assert json.load(waiting.getresponse())["state"] == "queued"
    first.wait_for_log("left queued", id="queued")
    if finishes:
        marks.release.touch()
    else:
        first.process.terminate()
    assert (first.process.wait(30), marks.seen()) == (0, ["running"])
    second = Server(handler, "--write", marks.folder)
    assert done(second, "running")["ok"] if finishes else interruption(done(second, "running"))
    assert done(second, "queued")["ok"] and marks.seen() == ["running", "queued"]


def test_time_in_the_queue_is_free_and_other_calls_are_recorded_on_request(handler):
    marks = Marks(handler)
    server = Server(handler, "--write", marks.folder, settings=ONE_SLOT + "[serve]\nrecord_calls = true")
    marks.hold(server, "first")
    submit(server, "patient", timeout_ms=2000)
    wait_until(lambda: server.runs()["patient"]["elapsed_ms"] > 2000)
    marks.release.touch()
    assert done(server, "patient")["ok"]
    server.run("def handler(input): raise KeyError(input)", id="patient", input="never-on-disk")
    connection = server.send("POST", "/v1/run", {"id": "hung-up", "language": "python", "source": SLEEP})
    wait_until(lambda: "hung-up" in server.runs())
    connection.close()
    wait_until(lambda: ids(server) == ["hung-up", "patient", "patient", "first"])
    recorded = show(server, "hung-up").json
    assert (recorded["submitted"], recorded["error_kind"], recorded["outcome"]) == (False, "cancelled", None)
    assert done(server, "patient")["ok"]
    assert submit(server, "hung-up")["state"] == "queued"
    assert not any(b"never-on-disk" in path.read_bytes() for path in handler.data.glob("runs.db*"))


def test_other_calls_are_not_recorded_by_default(server):
    server.run(id="ordinary")
    done(server, submit(server, None)["id"])
    assert show(server, "ordinary").status == 404


def test_the_history_is_bounded_by_size_and_age(handler):
    server = Server(handler, settings="[serve]\nhistory_max_size = '1MiB'")
    submit(server, "live", SLEEP)
    for number in range(5):
        submit(server, f"r{number}", "def handler(n): return 'x' * n", input=300_000)
        assert done(server, f"r{number}")["ok"]
    wait_until(lambda: ids(server) == ["r4", "r3", "r2", "live"])
    submit(server, "huge", "def handler(n): return 'x' * n", input=600_000)
    assert done(server, "huge")["error_kind"] == "output_limit"
    kill(server)
    server = Server(handler, settings="[serve]\nhistory_max_age = '300ms'")
    wait_until(lambda: ids(server) == [])
    submit(server, "r4", SLEEP)
    submit(server, "brief")
    wait_until(lambda: ids(server) == ["r4"])
    kill(server)
    with contextlib.closing(sqlite3.connect(handler.data / "runs.db")) as db:
        left = "SELECT (SELECT count(*) FROM outcomes), (SELECT count(*) FROM tags), (SELECT sum(size) FROM sizes)"
        assert db.execute(left).fetchone() == (0, 1, 0)


def test_an_outcome_that_is_read_back_counts_in_the_budget(handler):
    server = Server(handler, settings="[serve]\nmax_body = '1MiB'\nmax_total_body = '1MiB'")
    submit(server, "large", "def handler(n): return 'x' * n", input=700_000)
    wait_until(lambda: show(server, "large").json.get("state") == "done")
    submit(server, "holder", SLEEP, input={"padding": "x" * 700_000})
    assert show(server, "large").status == 429
    server.request("DELETE", "/v1/runs/holder")
    wait_until(lambda: show(server, "large").status == 200)


@pytest.mark.parametrize("cause", ["another server", "version 2", "not a database"])
def test_a_server_without_the_store_says_why_and_keeps_events_in_memory(handler, cause):
    handler.write("handlers/echo.py", ECHO)
    path = handler.mkdir(handler.data) / "runs.db"
    if cause == "another server":
        Server(handler)
    elif cause == "version 2":
        with contextlib.closing(sqlite3.connect(path)) as db:
            db.execute("PRAGMA user_version = 2")
    else:
        path.write_text("somebody else's file, which is long enough to have a header" * 10)
    before = handler.own(path).read_bytes()
    server = Server(handler, "--handlers", "handlers", token="given")
    assert cause in submit(server, "a", status=503)["error"]["message"]
    assert (show(server, "a").status, server.get("/v1/runs?state=done").status, server.runs()) == (503, 503, {})
    event = server.request("POST", "/2015-03-31/functions/echo/invocations", {}, EVENT)
    assert server.wait_for_log("call", id=event.getheader("X-Amzn-RequestId"))["outcome"] == "ok"
    assert path.read_bytes() == before


@pytest.mark.parametrize(("flags", "status"), [([], 503), (["--data", "data"], 202)])
def test_a_private_host_has_a_store_only_with_a_data_folder(handler, flags, status):
    with contextlib.closing(Connection.private(handler, *flags)) as connection:
        body = {"language": "python", "source": ECHO}
        connection.send("request", 1, {"method": "POST", "path": "/v1/runs", "body": body})
        assert connection.expect("response", 1)["status"] == status
    assert len(list(handler.root.rglob("runs.db"))) == bool(flags)


def test_a_full_disk_refuses_new_runs_and_loses_no_old_one(make_handler):
    runner = make_handler("root")
    marks, data, plain = Marks(runner), runner.mkdir("data"), runner.prefix
    script = 'mount -t tmpfs -o size=16m,mode=700 small "$0" && exec "$@"'
    runner.prefix = [*plain, "unshare", "--mount", "sh", "-c", script, str(data)]
    server = Server(runner, "--data", data, "--write", marks.folder, settings=ONE_SLOT, token="given")
    disk = Path(f"/proc/{server.process.pid}/root{data}")
    submit(server, "old", input=1)
    done(server, "old")
    marks.hold(server, "running", times=50_000)
    submit(server, "queued", MARK, input=marks.input("queued"))
    submit(server, "unwanted")
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(16 << 20))
    assert "disk is full" in submit(server, "new", status=429)["error"]["message"]
    marks.release.touch()
    assert done(server, "running")["outcome"]["output"] == "running" * 50_000
    assert "disk is full" in server.wait_for_log("cannot store a start, so the run stays queued", id="queued")["cause"]
    assert (done(server, "old")["outcome"]["output"], show(server, "new").status) == (1, 404)
    assert (show(server, "queued").json["state"], marks.seen()) == ("queued", ["running"])
    assert server.run()["ok"]
    assert server.request("DELETE", "/v1/runs/unwanted").status == 429
    cancelled = in_background(done, server, "unwanted")

    # What a kill would leave now.
    for path in disk.glob("runs.db*"):
        runner.write(f"copy/{path.name}", path.read_bytes())
    (disk / "filler").unlink()
    assert done(server, "queued")["ok"] and marks.seen() == ["running", "queued"]
    assert cancelled.result()["error_kind"] == "cancelled"
    wait_until(lambda: ids(server, "done") == ["unwanted", "queued", "running", "old"])
    server.wait_for_log("call", id="queued")
    assert [line["outcome"] for line in server.logs("call") if line["id"] in ("queued", "new")] == ["ok"]
    submit(server, "new")
    runner.prefix = plain
    assert interruption(done(Server(runner, "--data", "copy"), "running")) is True
