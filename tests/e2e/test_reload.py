"""Applying new settings to a running server."""

import json
import signal
import socket
import threading

import pytest
from conftest import wait_until
from connection import Connection
from mcp_client import over_http
from serving import ECHO, SLEEP, Server, events, in_background
from tenants import seen_by, start, table
from test_tenants import EVERYTHING, WHO, shell

WAITING = "def handler(input, context): return context.call('f', 1)"


def reload(server, settings, status=200):
    server.runner.user_settings(settings)
    response = server.request("POST", "/v1/reload")
    assert response.status == status, response.raw
    return response.json


def with_profile(runner, who):
    return f"[profiles.p]\nenv = {{ WHO = '{who}' }}\n" + table(runner, "a", f"profile = 'p'\n{EVERYTHING}")


@pytest.mark.parametrize("way", ["route", "signal"])
def test_a_server_gains_tenants_and_loses_them(handler, way):
    server = Server(handler)
    a = seen_by(server, "a")
    for count, (settings, status) in enumerate([(table(handler, "a"), 200), ("", 401)], 1):
        if way == "route":
            assert reload(server, settings) == {"tenants": 2 - count, "needs_restart": []}
        else:
            handler.user_settings(settings)
            server.process.send_signal(signal.SIGUSR1)
        wait_until(lambda count=count: len(server.logs("reloaded")) == count)
        a.run(status=status)


def test_a_new_profile_reaches_open_connections_and_keeps_sessions_and_workspaces(handler):
    server = Server(handler, settings=with_profile(handler, "old"))
    a = seen_by(server, "a")
    connection = Connection.to(a)
    shell(a, "kept", "KEPT=1")
    with over_http(a, mode="legacy") as tools:
        tools.text("run_shell", script="echo saved > file")
        reload(server, with_profile(handler, "new"))
        assert a.run(WHO)["output"] == connection.run(1, WHO)["output"] == ["new", None]
        assert tools.text("run_shell", script="echo $WHO $(cat file)").endswith("new saved\n")
    assert shell(a, "kept", "echo $WHO$KEPT").json["output"].strip() == "old1"
    assert shell(a, "later", "echo $WHO").json["output"].strip() == "new"


def test_reloads_drop_no_call(handler):
    server, stop = start(handler, a=""), threading.Event()
    a = seen_by(server, "a")
    sleeper = a.sleeper("long", input={"seconds": 1})

    def call_on():
        count = 0
        while not stop.is_set():
            count += a.run(input=1)["output"]
        return count

    callers = [in_background(call_on) for _ in range(2)]
    while not sleeper.done():
        assert server.request("POST", "/v1/reload").status == 200
    stop.set()
    assert sleeper.result()["ok"] and all(caller.result() for caller in callers)


def test_a_revoked_token_stops_at_once_and_its_queued_calls_do_not_start(handler):
    lines = f"concurrency = 1\n{EVERYTHING}"
    server = start(handler, a=lines)
    old, new = seen_by(server, "a"), seen_by(server, "a", "the-new-token")
    shell(old, "kept", "KEPT=1")
    stream = old.send("GET", "/v1/sessions/kept/events").getresponse()
    connection = Connection.to(old)
    connection.start(1, WAITING, functions=["f"])
    connection.expect("call", 1)
    queued = old.sleeper("queued")
    # The call above came through settings that are now two reloads old.
    reload(server, table(handler, "a", lines))
    reload(server, table(handler, "a", lines, token=new.token))

    old.run(status=401)
    with pytest.raises(AssertionError, match="revoked"):
        queued.result()
    assert all(name == "status" for name, _ in events(stream))
    connection.expect("draining", 0)
    assert connection.run(2, ECHO)["error"]["kind"] == "denied"
    assert connection.request(3, "GET", "/v1/sessions")["status"] == 401
    connection.send("reply", 1, {"output": 7})
    assert connection.expect("outcome", 1)["output"] == 7
    assert new.run()["ok"] and shell(new, "kept", "echo $KEPT").json["output"].strip() == "1"


def test_the_sessions_of_a_tenant_that_is_removed_stop(handler):
    server = start(handler, a=EVERYTHING)
    shell(seen_by(server, "a"), "kept", "true")
    reload(server, "")
    wait_until(lambda: "the host shut down" in "".join(it.read_text() for it in handler.data.rglob("kept/*.json")))


def test_allow_exec_stops_new_and_queued_work_and_comes_back(handler):
    server = Server(handler, settings="concurrency = 1")
    shell(server, "kept", "true")
    running = server.sleeper("running")
    wait_until(lambda: not server.runs()["running"]["queued"])
    queued = in_background(server.run, id="queued", status=403)
    wait_until(lambda: "queued" in server.runs())
    reload(server, "concurrency = 1\nallow_exec = false")
    assert "allow_exec" in server.run(status=403)["error"]["message"]
    assert shell(server, "kept", "true").status == 403
    assert server.request("POST", "/v1/sessions/kept/input", {"data": "true\n"}).status == 403
    assert not running.done()
    server.request("DELETE", "/v1/runs/running")
    assert queued.result()["started"] is False
    reload(server, "concurrency = 1")
    assert server.run()["ok"]


@pytest.mark.parametrize(
    ("ending", "message"),
    [("queue = 'many'", "line 5 column 9"), ("profile = 'absent'", "line 5: tenants.b.profile"), ("[", "line 5")],
)
def test_a_bad_file_is_refused_whole_with_its_line(handler, ending, message):
    server = start(handler, a="")
    refused = reload(server, "allow_exec = false\n\n" + table(handler, "b", ending), status=400)
    assert message in refused["error"]["message"] and "handler.toml" in refused["error"]["message"]
    assert message in server.wait_for_log("cannot reload, so the settings stay")["cause"]
    assert seen_by(server, "a").run()["ok"]
    seen_by(server, "b").run(status=401)


def test_settings_that_need_a_restart_are_named(handler):
    server = Server(handler)
    settings = "concurrency = 3\ntimeout = '7s'\n[serve]\nmax_body = '1MiB'\nallow_reuse = true"
    for _ in range(2):
        assert reload(server, settings)["needs_restart"] == ["concurrency", "serve.max_body"]
    remaining = "def handler(_, context): return context.get_remaining_time_in_millis()"
    assert 1000 < server.run(remaining, reuse="a")["output"] <= 7000
    assert "concurrency" in json.dumps(server.wait_for_log("reloaded"))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/sessions/s/exec", {"action": "terminal", "code": "true"}),
        ("/v1/runs", {"language": "python", "source": ECHO}),
    ],
)
def test_a_request_that_was_begun_with_a_token_cannot_be_finished_once_that_is_revoked(handler, path, body):
    server, body = start(handler, a=EVERYTHING), json.dumps(body).encode()
    headers = {"Content-Length": str(len(body)), "Expect": "100-continue"}
    begun = seen_by(server, "a").send("POST", path, body[:-1], headers)
    # The server asks for the body once it has accepted the token.
    assert b" 100 " in begun.sock.recv(100, socket.MSG_PEEK)
    reload(server, table(handler, "a", EVERYTHING, token="the-new-token"))
    begun.send(body[-1:])
    assert begun.getresponse().status == 401


def test_a_stored_run_does_not_start_under_a_token_that_changed_while_the_server_was_down(handler):
    server = start(handler, a="concurrency = 1")
    a = seen_by(server, "a")
    for id in ("running", "queued"):
        assert a.request("POST", "/v1/runs", {"id": id, "language": "python", "source": SLEEP}).status == 202
        wait_until(lambda: a.get("/v1/runs/running").json["state"] == "running")
    server.process.kill()
    server.process.wait()
    again = seen_by(Server(handler, settings=table(handler, "a", token="the-new-token")), "a", "the-new-token")
    outcome = again.get("/v1/runs/queued?wait_ms=30000").json["outcome"]
    assert (outcome["error"]["kind"], outcome["started"]) == ("denied", False)
