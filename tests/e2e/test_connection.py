"""The connection protocol, on a private host and on a server."""

import signal
import socket
import subprocess
import sys
import time
import uuid

import pytest
from conftest import processes_with, wait_until
from connection import Connection
from serving import ECHO, SLEEP, Server

ASK = "def handler(input, context):\n    print('asking')\n    return context.call('f', input)"
SPAWN = """
import subprocess, time
def handler(marker):
    subprocess.Popen(["sh", "-c", "sleep 200; :", marker])
    print("started")
    time.sleep(200)
"""


@pytest.fixture(scope="module")
def server(make_module_handler):
    return Server(make_module_handler(), settings="[serve]\nmax_body = '1MiB'")


@pytest.fixture(params=["private", "server"])
def connection(request, server):
    connection = Connection.private(server.runner) if request.param == "private" else Connection.to(server)
    yield connection
    connection.close()


def spawn(connection, id):
    marker = f"marker-{uuid.uuid4()}"
    connection.start(id, SPAWN, logs=True, input=marker)
    assert connection.expect("stdout", id).startswith("started")
    wait_until(lambda: processes_with(marker))
    return marker


def ending(connection, id):
    while (frame := connection.receive())[0] == "stdout":
        pass
    assert frame[:2] == ("outcome", id)
    return frame[2]


@pytest.mark.parametrize("runtime", ["process", "wasi"])
def test_a_function_is_answered_while_other_calls_go_on(connection, runtime):
    assert (connection.hello["protocol"], connection.hello["max_length"]) == (1, 1 << 20)
    connection.start(1, ASK, input=2**80, functions=["f"], runtime=runtime)
    assert connection.expect("call", 1) == {"name": "f", "input": 2**80}
    assert connection.run(2, ECHO, input=None)["ok"]
    connection.send("reply", 1, {"output": [-(2**70)]})
    assert connection.expect("outcome", 1)["output"] == [-(2**70)]


@pytest.mark.parametrize(
    ("reply", "message"),
    [({"error": "no such price"}, "no such price"), (b"{", "not valid"), ({"output": "a" * 2**20}, "past the limit")],
    ids=["error", "malformed", "large"],
)
def test_a_reply_that_is_no_result_is_raised_in_the_handler(connection, reply, message):
    connection.start(1, ASK, functions=["f"])
    connection.expect("call", 1)
    connection.send("reply", 1, reply)
    error = connection.expect("outcome", 1)["error"]
    assert error["kind"] == "exception" and message in error["message"]


def test_a_function_belongs_to_its_own_call_and_a_late_reply_is_ignored(connection):
    connection.start(1, ASK, functions=["f"], timeout_ms=2000)
    connection.expect("call", 1)
    assert connection.expect("outcome", 1)["error"]["kind"] == "timeout"
    connection.send("reply", 1, {"output": 1})
    assert "not granted" in connection.run(2, ASK)["error"]["message"]


def test_a_cancel_kills_the_tree_and_gives_the_outcome(connection):
    marker = spawn(connection, 1)
    connection.send("cancel", 1)
    outcome = ending(connection, 1)
    assert (outcome["error"]["kind"], outcome["stdout"]) == ("cancelled", "started\n")
    wait_until(lambda: not processes_with(marker))


def test_closing_the_connection_kills_its_calls(connection):
    marker = spawn(connection, 1)
    connection.close()
    wait_until(lambda: not processes_with(marker))


def test_bad_work_fails_alone(connection):
    for id, (tag, payload, message) in enumerate(
        [
            ("run", b"[", "not valid"),
            ("run", {"request": {"colour": 1}}, "colour"),
            ("run", {"request": {"timeout_ms": 2.5}}, "request.timeout_ms: invalid type"),
            ("run", b'{"request": {}} {}', "trailing characters"),
            ("cell", {"session": "a", "cell": {"code": 1}}, "cell.code: invalid type"),
            ("run", {"request": {"source": "a" * 2**20}}, "past the limit"),
            ("dance", None, "dance"),
            ("request", {"method": "GET", "path": "/metrics"}, "/v1/"),
        ],
        1,
    ):
        connection.send(tag, id, payload)
        outcome = connection.expect("outcome", id)
        assert (outcome["error"]["kind"], outcome["started"]) == ("invalid_request", False)
        assert message in outcome["error"]["message"]
    assert connection.run(9, ECHO, input=1)["output"] == 1


@pytest.mark.parametrize("bytes", [b"GET / HTTP/1.1\r\n", b"run 1 0\n"], ids=["no frame", "an id in use"])
def test_a_broken_protocol_closes_the_connection_with_the_reason(connection, bytes):
    connection.start(1, SLEEP)
    connection.stream.sendall(bytes)
    assert connection.expect("error", 0)["kind"] == "invalid_request"
    assert connection.receive() is None


def test_a_request_reaches_the_other_routes(connection):
    name = uuid.uuid4().hex
    reply = connection.request(1, "POST", f"/v1/sessions/{name}/exec", {"action": "terminal", "code": "echo $((6*7))"})
    assert reply["status"] == 200 and "42" in reply["body"]["output"]
    connection.send("request", 2, {"method": "GET", "path": f"/v1/sessions/{name}/events"})
    assert "JSON" in connection.expect("outcome", 2)["error"]["message"]
    assert connection.request(3, "DELETE", f"/v1/sessions/{name}")["status"] == 200
    assert connection.request(4, "GET", "/v1/nothing")["status"] == 404


def test_a_server_holds_a_connection_to_its_token_and_its_ceiling(server):
    upgrade = {"Connection": "upgrade", "Upgrade": "handler/1"}
    assert server.request("GET", "/v1/connect", headers={**upgrade, "Authorization": "Bearer no"}).status == 401
    assert "proxy" in server.get("/v1/connect").json["error"]["hint"]
    newer = server.request("GET", "/v1/connect", headers={**upgrade, "Upgrade": "handler/2"})
    assert "speaks only handler/1" in newer.json["error"]["message"]
    assert "/v1/connect" in server.run(functions=["f"], status=400)["error"]["hint"]

    connection, path = Connection.to(server), server.runner.write("own.py", ECHO)
    connection.send("run", 1, {"request": {}, "path": str(path)})
    assert connection.expect("outcome", 1)["error"]["kind"] == "denied"
    for id, wish in enumerate([{"grants": {"read": [str(path)]}}, {"reuse": "a"}, {"build": True}], 2):
        assert connection.run(id, ECHO, **wish)["error"]["kind"] == "denied"


def test_a_drain_finishes_a_connections_calls_and_refuses_new_ones(handler):
    server = Server(handler)
    connection = Connection.to(server)
    connection.start(1, ASK, functions=["f"])
    connection.expect("call", 1)
    server.process.terminate()
    connection.expect("draining", 0)
    refused = connection.run(2, ECHO)
    assert (refused["error"]["retryable"], refused["started"]) == (True, False)
    connection.send("reply", 1, {"output": 5})
    assert connection.expect("outcome", 1)["output"] == 5
    assert connection.receive() is None
    connection.close()
    assert server.process.wait(60) == 0


def test_a_late_frame_costs_a_slow_reader_no_outcome_at_a_drain(handler):
    server = Server(handler)
    connection = Connection.to(server)
    connection.start(1, "def handler(input, context): return context.call('f', 1) * 1_000_000", functions=["f"])
    connection.expect("call", 1)
    server.process.terminate()
    connection.expect("draining", 0)
    connection.send("reply", 1, {"output": "a"})
    server.wait_for_log("call")
    time.sleep(0.5)
    connection.start(2, ECHO)
    assert len(connection.expect("outcome", 1)["output"]) == 1_000_000


def test_frames_count_in_the_budget_once_and_a_stalled_one_not_for_long(handler):
    server = Server(handler, settings="[serve]\nmax_body = '1MiB'\nmax_total_body = '1MiB'\nclient_timeout = '2s'")
    stalled, connection, large = Connection.to(server), Connection.to(server), "a" * 700_000
    stalled.stream.sendall(b"run 1 1000000\n{")
    assert "slowly" in stalled.expect("error", 0)["message"]
    assert connection.request(1, "POST", "/v1/sessions/a/lines", {"text": large})["status"] == 200
    connection.start(2, ASK, input=large, functions=["f"])
    connection.send("reply", 2, {"output": connection.expect("call", 2)["input"]})
    assert connection.expect("outcome", 2)["output"] == large
    for id in range(10, 40):
        connection.start(id, SLEEP, input={"padding": "a" * 60_000})
    assert connection.receive()[2]["error"]["kind"] == "overloaded"


def test_many_calls_that_wait_for_functions_leave_a_private_host_slots(handler):
    connection = Connection.private(handler)
    for id in range(1, 21):
        connection.start(id, ASK, functions=["f"])
    assert {connection.receive()[0] for _ in range(20)} == {"call"}
    assert connection.run(21, ECHO)["ok"]


def test_a_client_that_stops_reading_is_dropped(handler):
    server = Server(handler, settings="[serve]\nclient_timeout = '1s'")
    connection = Connection.to(server)
    marker = spawn(connection, 1)
    connection.start(2, "def handler(input): return 'a' * 30_000_000")
    wait_until(lambda: not processes_with(marker), 60)


def test_a_private_hosts_caller_chooses_the_grants_and_gets_no_others(handler):
    connection, secret = Connection.private(handler), handler.write("private/secret", "hunter2")
    read = "def handler(path): return open(path).read()"
    assert connection.run(1, read, input=str(secret))["error"]["kind"] == "exception"
    assert connection.run(2, read, input=str(secret), grants={"read": [str(secret.parent)]})["output"] == "hunter2"
    assert connection.run(3, read, input=str(secret))["error"]["kind"] == "exception"
    assert connection.run(4, read, input="secret", workspace=str(secret.parent), reuse="a")["output"] == "hunter2"
    handler.write("step/rate.py", "RATE = 3")
    folder = handler.write("step/handler.py", "from rate import RATE\ndef handler(n): return n * RATE").parent
    connection.send("run", 5, {"request": {"input": 2}, "path": str(folder)})
    assert connection.expect("outcome", 5)["output"] == 6
    connection.close()
    assert connection.process.wait(30) == 0
    assert not list(handler.home.rglob("server.json"))


def test_the_settings_still_bound_a_private_host(handler):
    handler.user_settings("[grantable]\nread = []\nwrite = []")
    outcome = Connection.private(handler).run(1, ECHO, grants={"read": [str(handler.cwd)]})
    assert outcome["error"]["kind"] == "denied"


def test_a_private_host_ends_with_its_parent_though_the_socket_stays_open(handler):
    program = """
import subprocess, sys, time
subprocess.Popen([sys.argv[1], "serve", "--private"])
time.sleep(200)
"""
    ours, theirs = socket.socketpair()
    parent = subprocess.Popen([sys.executable, "-c", program, handler.binary], **handler.options(stdin=theirs))
    handler.started.append(parent)
    theirs.close()
    connection = Connection(ours)
    connection.expect("hello", 0)
    marker = spawn(connection, 1)
    parent.send_signal(signal.SIGKILL)
    wait_until(lambda: not processes_with(marker))
    while connection.receive():
        pass


def test_private_needs_a_socket(handler):
    done = handler("serve", "--private")
    assert done.returncode == 2 and "Unix socket" in done.stderr
