"""Stored runs, the history and Lambda's events on a server that has tenants."""

import re

import pytest
from conftest import wait_until
from connection import Connection
from serving import ECHO, SLEEP, Server
from tenants import seen_by, start, table
from test_runs import EVENT, MARK, Marks, done, ids, kill, show, submit

ONE_SLOT = "concurrency = 1"


@pytest.fixture(scope="module")
def server(make_module_handler):
    runner = make_module_handler()
    runner.write("handlers/echo.py", ECHO)
    runner.write("handlers/sleep.py", SLEEP)
    return start(
        runner, "--handlers", "handlers", top="concurrency = 4\n[serve]\nrecord_calls = true", a=ONE_SLOT, b=""
    )


@pytest.fixture
def a(server):
    return seen_by(server, "a")


@pytest.fixture
def b(server):
    return seen_by(server, "b")


def cancel(server, id, query=""):
    return server.request("DELETE", f"/v1/runs/{id}{query}").status


def send_event(server, name, input):
    response = server.request("POST", f"/2015-03-31/functions/{name}/invocations", input, EVENT)
    assert response.status == 202, response.raw
    return response.getheader("X-Amzn-RequestId")


def owners(server, query):
    return sorted(run["tenant"] or "" for run in server.get(f"/v1/runs?state=all&{query}").json["runs"])


def test_the_same_id_is_another_run_for_each(server, a, b):
    callers = {None: server, "a": a, "b": b}
    for name, caller in callers.items():
        submit(caller, "same", input=[name], labels={"test": "same"})
    for name, caller in callers.items():
        run = done(caller, "same")
        assert (run["tenant"], run["outcome"]["output"]) == (name, [name])
    assert submit(a, "same", input=["a"], labels={"test": "same"})["state"] == "done"
    assert submit(a, "same", input=["b"], labels={"test": "same"}, status=400)["error"]["type"] == "IdInUse"
    assert [owners(caller, "label=test=same") for caller in (a, b, server)] == [["a"], ["b"], ["", "a", "b"]]
    assert [owners(server, f"label=test=same&tenant={name}") for name in ("", "b")] == [[""], ["b"]]
    assert show(server, "same", tenant="b").json["outcome"]["output"] == ["b"]


@pytest.mark.parametrize("api", ["http", "lambda"])
def test_only_its_tenant_and_the_operator_see_or_cancel_a_run(server, a, b, api):
    def begin(id):
        return send_event(a, "sleep", {}) if api == "lambda" else submit(a, id, handler="sleep")["id"]

    running = begin("running")
    wait_until(lambda: running in ids(a, "running"))
    queued = begin("queued")
    connection = Connection.to(b)
    for id, state in [(running, "running"), (queued, "queued")]:
        assert [show(b, id, wait_ms=60_000).status, cancel(b, id)] == [404, 404]
        assert connection.request(1, "GET", f"/v1/runs/{id}")["status"] == 404
        assert connection.request(2, "DELETE", f"/v1/runs/{id}")["status"] == 404
        assert ids(b, state) == ids(b, handler="sleep") == list(b.runs()) == []
        # The operator has ids of its own, so it must name the tenant.
        assert [show(server, id).status, cancel(server, id)] == [404, 404]
        assert ids(a, state) == ids(server, state) == [id]
        assert server.runs()[id]["tenant"] == "a"
    assert [cancel(server, queued, "?tenant=a"), cancel(a, running)] == [204, 204]
    for id in (running, queued):
        run = done(a, id)
        assert (run["tenant"], run["api"], run["error_kind"]) == ("a", api, "cancelled")
        assert show(b, id).status == 404 and id not in ids(b, "done")


@pytest.mark.parametrize("name", ["a", "b", ""])
def test_a_tenant_cannot_name_a_tenant(b, name):
    assert b.get(f"/v1/runs?state=all&tenant={name}").status == 403
    assert [show(b, "same", tenant=name).status, cancel(b, "same", f"?tenant={name}")] == [403, 403]
    assert b.get(f"/v1/runs?tenant={name}").json == {"runs": []}


def test_recorded_calls_and_cursors_stay_with_their_tenant(server, a, b):
    for id in ("first", "second"):
        a.run(id=id, labels={"test": "recorded"})
    wait_until(lambda: owners(server, "label=test=recorded") == ["a", "a"])
    cursor = a.get("/v1/runs?state=done&label=test=recorded&limit=1").json["next"]
    assert ids(a, label="test=recorded", cursor=cursor) == ["first"]
    assert b.get(f"/v1/runs?state=all&label=test=recorded&cursor={cursor}").json == {"runs": [], "next": None}
    assert [show(a, "first").status, show(b, "first").status] == [200, 404]


def test_logs_and_metrics_name_the_tenant(server, b):
    submit(b, "logged", "function handler() {}", language="python")
    event = send_event(b, "echo", {})
    assert server.wait_for_log("call", id="logged")["tenant"] == "b"
    assert server.wait_for_log("call", id=event)["tenant"] == "b"
    submit(b, "unknown", handler="absent", status=400)
    assert server.wait_for_log("refused", id="unknown")["tenant"] == "b"
    server.run(id="own")
    assert "tenant" not in server.wait_for_log("call", id="own")
    series = re.findall(r"^(\w+)\{(.*)\} [1-9]", server.get("/metrics").raw.decode(), re.MULTILINE)
    for metric, labels in [
        ("handler_calls_total", {'api="lambda"', 'outcome="ok"'}),
        ("handler_calls_total", {'api="http"', 'outcome="load"'}),
        ("handler_refused_requests_total", {'status="400"'}),
    ]:
        assert any(name == metric and {*labels, 'tenant="b"'} <= set(found.split(",")) for name, found in series)


def test_a_revoked_tokens_stored_run_does_not_start(handler):
    marks = Marks(handler)
    handler.write("handlers/mark.py", MARK)
    server = start(handler, "--write", marks.folder, "--handlers", "handlers", a=ONE_SLOT)
    old, new = seen_by(server, "a"), seen_by(server, "a", "the-new-token")
    marks.hold(old, "running")
    submit(old, "queued", MARK, input=marks.input("queued"))
    event = send_event(old, "mark", marks.input("event"))
    table(handler, "a", token=new.token)
    assert server.request("POST", "/v1/reload").status == 200
    assert show(old, "queued").status == 401
    marks.release.touch()
    assert done(new, "running")["ok"]
    for id in ("queued", event):
        run = done(new, id)
        assert (run["error_kind"], run["outcome"]["started"]) == ("denied", False)
    assert marks.seen() == ["running"]


def test_after_a_restart_a_run_goes_on_as_its_tenant_unless_that_is_gone(handler):
    marks = Marks(handler)
    server = start(handler, "--write", marks.folder, top=ONE_SLOT, a="", b="")
    marks.hold(server, "running")
    for name in "ab":
        source = MARK.replace('return input["name"]', 'return os.environ["WHO"]')
        submit(seen_by(server, name), "queued", source, input=marks.input(name))
    kill(server)
    settings = "[profiles.p]\nenv = { WHO = 'own profile' }\n" + table(handler, "b", "profile = 'p'")
    server = Server(handler, "--write", marks.folder, settings=settings)
    assert done(seen_by(server, "b"), "queued")["outcome"]["output"] == "own profile"
    gone = show(server, "queued", tenant="a", wait_ms=60_000).json
    assert (gone["error_kind"], gone["outcome"]["started"]) == ("denied", False)
    assert marks.seen() == ["running", "b"]
