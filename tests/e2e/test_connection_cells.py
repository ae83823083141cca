"""The `cell` frame of the connection protocol."""

import uuid

import pytest
import tenants
from connection import Connection
from serving import Server
from test_reload import reload

SLEEP = "import time\nkept = 6\nprint('started', flush=True)\ntime.sleep(200)"
SETTLE = """from concurrent.futures import ThreadPoolExecutor
pool = ThreadPoolExecutor(3)
[str(call.exception() or call.result()) for call in [pool.submit(f, n) for n in (1, 2, 3)]]
"""
THREADS = "import threading, time\nfor _ in range({}): threading.Thread(target=f, daemon=True).start()\n"


class Cells:
    def __init__(self, connection, name=None):
        self.connection, self.name, self.id = connection, name or uuid.uuid4().hex, 0

    def start(self, code, logs=False, functions=("f",), **fields):
        self.id += 1
        frame = {"session": self.name, "cell": {"code": code, **fields}, "functions": functions, "logs": logs}
        self.send("cell", frame)

    def send(self, tag, value=None):
        self.connection.send(tag, self.id, value)

    def expect(self, tag):
        return self.connection.expect(tag, self.id)

    def reply(self):
        while (frame := self.connection.receive())[0] in ("stdout", "draining"):
            pass
        assert frame[:2] == ("response", self.id) and frame[2]["status"] == 200, frame
        return frame[2]["body"]

    def run(self, code, **fields):
        self.start(code, **fields)
        return self.reply()

    def refusal(self, code, **fields):
        self.start(code, **fields)
        outcome = self.expect("outcome")
        assert not outcome["started"]
        return outcome["error"]


@pytest.fixture(scope="module")
def server(make_module_handler):
    return Server(make_module_handler(), settings="[serve]\nmax_body = '1MiB'\nmax_total_body = '1MiB'")


@pytest.fixture
def cells(server):
    cells = Cells(Connection.to(server))
    yield cells
    cells.connection.close()
    server.request("DELETE", f"/v1/sessions/{cells.name}")


def test_output_is_streamed_only_if_asked_and_the_session_is_that_of_http(server, cells):
    code = "import os\nos.write(1, b'a')\nos.write(2, b'b')\ndisplay(1)\nn = 2 ** 70\nn"
    cells.start(code, logs=True)
    assert {cells.connection.receive() for _ in range(2)} == {("stdout", 1, "a"), ("stderr", 1, "b")}
    assert cells.expect("display") == {"text/plain": "1"}
    reply = cells.expect("response")["body"]
    assert (reply["value"], reply["stdout"], reply["displays"]) == (2**70, "a", [{"text/plain": "1"}])
    cells.start(code)
    assert cells.expect("response")["body"] == reply
    assert server.request("POST", f"/v1/sessions/{cells.name}/cells", {"code": "n"}).json["value"] == 2**70


def test_cells_that_are_sent_together_run_in_that_order(cells):
    cells.start("seen = []")
    for n in range(12):
        cells.start(f"seen.append({n})")
    cells.start("seen")
    replies = {id: value for _, id, value in (cells.connection.receive() for _ in range(cells.id))}
    assert replies[cells.id]["body"]["value"] == list(range(12))


def test_replies_come_in_any_order_and_a_bad_one_fails_its_own_call(cells):
    cells.start(SETTLE)
    numbers = {call["input"]: call["number"] for call in [cells.expect("call") for _ in range(3)]}
    for input, reply in [(3, {"output": 30}), (1, {"output": "a" * 2**20}), (2, b"{")]:
        cells.send(f"reply:{numbers[input]}", reply)
    first, second, third = cells.reply()["value"]
    assert ("past the limit" in first, "not valid" in second, third) == (True, True, "30")


def test_a_reply_without_its_number_breaks_the_protocol(cells):
    cells.start("f()")
    cells.expect("call")
    cells.send("reply", {"output": 1})
    assert "reply:NUMBER" in cells.connection.expect("error", 0)["message"]


def test_a_late_reply_reaches_no_later_call(cells):
    cells.start("kept = 6\nf()")
    late = cells.expect("call")["number"]
    cells.send("cancel")
    reply = cells.reply()
    assert (reply["error"]["kind"], reply["state_lost"]) == ("cancelled", False)
    cells.start("kept * f()")
    number = cells.expect("call")["number"]
    cells.connection.send(f"reply:{late}", cells.id - 1, {"output": 0})
    cells.send(f"reply:{number}", {"output": 7})
    assert cells.reply()["value"] == 42


def test_a_cancel_keeps_the_state_with_more_calls_than_may_be_open(cells):
    # It prints once the calls have backed up, which must not hold up its output.
    cells.start(THREADS.format(260) + "time.sleep(1)\n" + SLEEP, logs=True)
    tags = []
    while tags.count("call") < 256 or "stdout" not in tags:
        tags.append(cells.connection.receive()[0])
    cells.send("cancel")
    while (frame := cells.connection.receive())[0] != "response":
        pass
    assert (frame[2]["body"]["error"]["kind"], frame[2]["body"]["state_lost"]) == ("cancelled", False)
    assert cells.run("kept")["value"] == 6


def test_closing_the_connection_interrupts_the_cell(server, cells):
    cells.start(SLEEP, logs=True)
    cells.expect("stdout")
    cells.connection.close()
    cells.connection = Connection.to(server)
    assert cells.run("kept")["value"] == 6


def test_a_functions_input_counts_in_the_budget(server, cells):
    holder = Cells(Connection.to(server))
    holder.start("f() #" + "a" * 900_000)
    number = holder.expect("call")["number"]
    assert "too many large bodies" in cells.run("f('a' * 900_000)")["error"]["message"]
    holder.send(f"reply:{number}", {"output": 1})
    assert holder.reply()["value"] == 1
    holder.connection.close()


def test_replies_that_a_cell_does_not_read_stay_in_the_budget(handler):
    server = Server(handler, settings="[serve]\nmax_body = '2MiB'\nmax_total_body = '8MiB'")
    cells = Cells(Connection.to(server))
    cells.start(THREADS.format(20) + "f('last')\nimport os\nos.system('kill -STOP $PPID; echo stopped')", logs=True)
    calls = sorted((cells.expect("call") for _ in range(21)), key=lambda call: call["input"] == "last")
    cells.send(f"reply:{calls.pop()['number']}", {"output": None})
    assert cells.connection.receive()[0] == "stdout"
    for number in [call["number"] for call in calls]:
        cells.send(f"reply:{number}", {"output": "a" * 1_000_000})
    assert cells.refusal("#" * 1_900_000)["kind"] == "overloaded"


def test_refusals(cells):
    for fields, words in [({"wait_ms": 1}, "wait_ms"), ({"interrupt": True}, "interrupt"), ({"colour": 1}, "colour")]:
        assert words in cells.refusal("1", **fields)["message"]
    assert "needs `code`" in cells.refusal(None)["message"]
    assert "1024" in cells.refusal("1", functions=[f"f{n}" for n in range(1025)])["message"]


def test_a_drain_lets_a_cell_finish(handler):
    server = Server(handler)
    cells = Cells(Connection.to(server))
    cells.start("f() + 1")
    number = cells.expect("call")["number"]
    server.process.terminate()
    cells.connection.expect("draining", 0)
    cells.send(f"reply:{number}", {"output": 5})
    assert cells.reply()["value"] == 6
    cells.connection.close()
    assert server.process.wait(60) == 0


def test_tenants_reloads_and_revocation(handler):
    may = "may = ['sessions']"
    server = tenants.start(handler, a=may, b=may, c="")
    a, b, c = (Cells(Connection.to(tenants.seen_by(server, name)), "same") for name in "abc")
    assert c.refusal("1")["kind"] == "denied"
    a.start(SLEEP, logs=True)
    a.expect("stdout")
    assert b.run("kept")["error"]["type"] == "NameError"

    new_token = "another-token-0123456789abcdef"
    tables = [("a", may, new_token), ("b", "", None), ("c", may, None)]
    reload(server, "".join(tenants.table(handler, *table) for table in tables))
    assert a.reply()["error"]["kind"] == "cancelled"
    assert a.connection.receive() in (None, ("draining", 0, None))
    assert b.refusal("1")["kind"] == "denied"
    assert c.run("1")["value"] == 1


def test_the_settings_cap_a_private_hosts_time_limit(handler):
    handler.user_settings("timeout = '1s'\n[grantable]\nmax_timeout = '1s'")
    cells = Cells(Connection.private(handler))
    for fields in [{}, {"timeout_ms": 100_000}]:
        assert "longer than 1s" in cells.run(SLEEP, **fields)["error"]["message"]
