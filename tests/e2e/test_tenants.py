"""What each tenant may do on each route, and that nothing crosses between tenants."""

import json
import uuid

import pytest
from botocore.exceptions import ClientError
from conftest import wait_until
from connection import Connection
from mcp_client import over_http
from serving import ECHO, SLEEP, Server, in_background
from tenants import seen_by, start, table, token_of
from test_lambda import client as lambda_client
from test_packages import registry  # noqa: F401

WHO = "import os\ndef handler(input): return [os.environ.get('WHO'), os.environ.get('BOOKS')]"
COUNT = "seen = []\ndef handler(input):\n    seen.append(input)\n    return seen"
EVERYTHING = "may = ['inline', 'handlers', 'scripts', 'sessions']"


@pytest.fixture(scope="module")
def server(make_module_handler):
    runner = make_module_handler()
    for name, source in {"who": WHO, "books": WHO, "sleep": SLEEP}.items():
        runner.write(f"handlers/{name}.py", source)
    for name in ("a", "b", "common"):
        runner.write(f"{name}/file", name)
    top = f"""
workspace = '{runner.mkdir("operator")}'
[grantable]
read = ['{runner.cwd}/common']
[profiles.a]
env = {{ WHO = 'a' }}
[profiles.b]
env = {{ WHO = 'b' }}
[profiles.books]
env = {{ BOOKS = 'open' }}
[handlers.books]
profile = 'books'
"""
    tenants = {
        "a": f"profile = 'a'\n{EVERYTHING}\ngrantable.write = ['{runner.cwd}/a']",
        "b": f"profile = 'b'\n{EVERYTHING}\ngrantable.write = ['{runner.cwd}/b']",
        "usual": "",
        "narrow": "profile = 'b'\nmay = ['handlers']\nhandlers = ['books']",
        "coder": "may = ['inline']",
    }
    return start(runner, "--handlers", "handlers", "--allow-reuse", top=top, **tenants)


@pytest.fixture
def a(server):
    return seen_by(server, "a")


@pytest.fixture
def b(server):
    return seen_by(server, "b")


def by_http(caller, name):
    outcome = caller.request("POST", f"/v1/handlers/{name}").json
    return outcome["output"] or outcome["error"]["kind"]


def by_connection(caller, name):
    connection = Connection.to(caller)
    connection.send("run", 1, {"request": {"handler": name}})
    outcome = connection.expect("outcome", 1)
    connection.close()
    return outcome["output"] or outcome["error"]["kind"]


def by_lambda(caller, name):
    try:
        reply = lambda_client(caller, aws_access_key_id=caller.name).invoke(FunctionName=name)
    except ClientError as error:
        return "denied" if error.response["ResponseMetadata"]["HTTPStatusCode"] == 403 else error.response
    return json.loads(reply["Payload"].read())


def by_mcp(caller, name):
    with over_http(caller) as tools:
        return json.loads(tools.text(name)) if name in tools.list() else "denied"


def dify(caller, code):
    headers = {"Authorization": None, "X-Api-Key": caller.token}
    return caller.request("POST", "/v1/sandbox/run", {"language": "python3", "code": code}, headers).json


def shell(caller, name, code):
    return caller.request("POST", f"/v1/sessions/{name}/exec", {"action": "terminal", "code": code})


@pytest.mark.parametrize("call", [by_http, by_connection, by_lambda, by_mcp])
def test_each_route_applies_the_tenants_profile_and_its_list_of_handlers(server, call):
    expected = {
        ("a", "who"): ["a", None],
        ("b", "who"): ["b", None],
        ("a", "books"): "denied",
        ("narrow", "books"): ["b", "open"],
        ("narrow", "who"): "denied",
        ("coder", "who"): "denied",
    }
    assert {(tenant, name): call(seen_by(server, tenant), name) for tenant, name in expected} == expected


def test_lists_of_handlers_show_only_those_that_the_tenant_may_run(server):
    for name, expected in [("usual", ["sleep", "who"]), ("narrow", ["books"]), ("coder", [])]:
        caller = seen_by(server, name)
        assert [each["name"] for each in caller.get("/v1/handlers").json["handlers"]] == expected
        functions = lambda_client(caller, aws_access_key_id=name).list_functions()["Functions"]
        assert [each["FunctionName"] for each in functions] == expected


def test_a_signature_must_be_that_of_the_tenant_that_it_names(a):
    for key_id in ("b", "anybody"):
        with pytest.raises(ClientError, match="signature does not match"):
            lambda_client(a, aws_access_key_id=key_id).invoke(FunctionName="who")


def test_inline_code_runs_under_the_tenants_profile_or_not_at_all(server, a):
    narrow, program = seen_by(server, "narrow"), "import os; print(os.environ['WHO'])"
    assert (a.run(WHO)["output"], dify(a, program)["data"]["stdout"]) == (["a", None], "a\n")
    assert narrow.run(WHO, status=403)["started"] is False
    assert "may not send its own code" in dify(narrow, program)["message"]
    assert Connection.to(narrow).run(1, WHO)["error"]["kind"] == "denied"
    with over_http(narrow) as tools:
        assert "run_handler" not in tools.list()
        assert "denied" in tools.error("run_handler", language="python", source=WHO)


@pytest.mark.parametrize(
    "wish",
    [
        {"modules": {"os.py": ""}},
        {"entry": "other"},
        {"env": {"A": "b"}},
        {"secrets": {"A": "b"}},
        {"packages": ["six"]},
    ],
    ids=lambda wish: next(iter(wish)),
)
def test_a_tenant_without_inline_code_cannot_slip_any_into_a_handler(handler, wish):
    handler.write("handlers/who.py", WHO)
    caller = seen_by(start(handler, "--handlers", "handlers", t="may = ['handlers']\ngrantable.install = true"), "t")
    assert caller.request("POST", "/v1/run", {"handler": "who"}).json["ok"]
    assert caller.request("POST", "/v1/run", {"handler": "who", **wish}).status == 403


def test_a_tenant_is_granted_only_its_own_roots(server, a):
    read, root = "def handler(path): return open(path).read()", server.runner.cwd
    assert a.run(read, input=f"{root}/a/file", grants={"read": [f"{root}/a"]})["output"] == "a"
    for name in ("b", "common", "operator"):
        a.run(grants={"read": [f"{root}/{name}"]}, status=403)
        a.run(workspace=f"{root}/{name}", status=403)
    assert not a.run(read, input=f"{root}/b/file")["ok"]
    assert "operator" not in a.run("import os\ndef handler(_): return os.getcwd()")["output"]


def test_scripts_and_sessions_need_permission(server):
    usual = seen_by(server, "usual")
    assert shell(usual, "s", "true").status == 403
    assert usual.request("POST", "/v1/sessions/s/lines", {"text": "a"}).status == 403
    with over_http(usual) as tools:
        assert not {"run_shell", "run_cell", "code_execution", "list_artifacts"} & tools.list().keys()
        assert "denied" in tools.error("run_shell", script="true")
        assert "denied" in tools.error("list_artifacts")
        assert "denied" in tools.error("run_cell", code="1")
        assert "denied" in tools.error("code_execution", action="terminal", code="true")


def test_the_operators_routes_are_closed_to_a_tenant(server, a):
    assert (a.get("/metrics").status, a.request("POST", "/v1/reload").status) == (403, 403)
    assert Connection.to(a).request(1, "POST", "/v1/reload")["status"] == 403
    assert (server.get("/metrics").status, server.request("POST", "/v1/reload").status) == (200, 200)


def test_ids_are_a_tenants_own(server, a, b):
    id = uuid.uuid4().hex
    first = a.sleeper(id)
    assert (b.runs(), b.request("DELETE", f"/v1/runs/{id}").status) == ({}, 404)
    assert Connection.to(b).request(1, "DELETE", f"/v1/runs/{id}")["status"] == 404
    assert (b.run(id=id)["ok"], server.run(id=id)["ok"], a.run(id=id, status=400)["ok"]) == (True, True, False)
    assert server.runs()[id]["tenant"] == "a" and not first.done()
    assert a.request("DELETE", f"/v1/runs/{id}").status == 204
    assert first.result()["error"]["kind"] == "cancelled"


def test_a_call_from_any_route_is_in_its_own_tenants_list_alone(server, a, b):
    with over_http(a) as tools:
        calls = [
            in_background(dify, a, "import time; time.sleep(200)"),
            in_background(lambda_client(a, aws_access_key_id="a").invoke, FunctionName="sleep"),
            tools.start("sleep"),
            tools.start("run_shell", script="sleep 200"),
        ]
        wait_until(lambda: len(a.runs()) == len(calls))
        assert b.runs() == {}
        for id in a.runs():
            assert [caller.request("DELETE", f"/v1/runs/{id}").status for caller in (b, a)] == [404, 204]
        wait_until(lambda: all(call.done() for call in calls))


def test_a_reused_process_serves_one_tenant(server):
    # These two have the same policy, so only their names keep them apart.
    usual, coder = seen_by(server, "usual"), seen_by(server, "coder")
    seen = [caller.run(COUNT, input=caller.name, reuse="same")["output"] for caller in (usual, coder, usual)]
    assert seen == [["usual"], ["coder"], ["usual", "usual"]]


def test_sessions_and_their_transcripts_are_a_tenants_own(server, a, b):
    assert shell(a, "shared", "KEPT=hunter2; echo $WHO-$KEPT").json["output"].strip() == "a-hunter2"
    for other in (b, server):
        assert "shared" not in other.get("/v1/sessions").raw.decode()
        for method, path in [("GET", ""), ("GET", "/lines"), ("DELETE", "")]:
            assert other.request(method, f"/v1/sessions/shared{path}").status == 404
        assert other.request("POST", "/v1/sessions/shared/input", {"data": "exit\n"}).status == 404
    with over_http(b) as tools:
        assert "[b-]" in tools.text("code_execution", action="terminal", session="shared", code='echo "[$WHO-$KEPT]"')
    assert "hunter2" not in b.get("/v1/sessions/shared/lines").raw.decode()
    assert shell(a, "shared", "echo $KEPT").json["output"].strip() == "hunter2"


def test_workspaces_artifacts_and_long_results_are_a_tenants_own(server, a, b):
    with over_http(a) as ours, over_http(b) as theirs:
        folder = ours.text("run_shell", script="echo hunter2 > report.txt; pwd").split()[-1]
        uri = json.loads(ours.text("register_artifact", path="report.txt"))["uri"]
        assert "read_output" in ours.text("run_shell", script="seq 100000")
        assert (ours.read(uri).text, theirs.resources()) == ("hunter2\n", [])
        assert "hunter2" not in theirs.text("run_shell", script=f"cat report.txt {folder}/report.txt")
        assert json.loads(theirs.text("list_artifacts"))["artifacts"] == []
        with pytest.raises(Exception, match="no artifact"):
            theirs.read(uri)
        assert ours.text("read_output", id=1) and theirs.error("read_output", id=1)
    assert list((server.runner.data / "tenants/a/workspaces").rglob("script.sh"))


def test_an_mcp_session_id_opens_nothing_for_another_tenant(a, b):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    headers = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
    begun = a.request("POST", "/mcp", {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}, headers)
    headers["Mcp-Session-Id"] = begun.getheader("Mcp-Session-Id")
    ping = {"jsonrpc": "2.0", "id": 2, "method": "ping"}
    assert [caller.request("POST", "/mcp", ping, headers).status for caller in (b, a)] == [404, 200]


def test_a_tenant_has_only_the_packages_on_its_list(handler, registry):  # noqa: F811
    registry.wheel("private")
    registry.wheel("tiny", version="2.0")
    lists = {"a": "['private']", "b": "['tiny<2']"}
    tenants = {name: f"{EVERYTHING}\ngrantable.packages = {names}" for name, names in lists.items()}
    server = start(registry.attach(handler), "--allow-install", none="", **tenants)
    a, b, none = (seen_by(server, name) for name in ("a", "b", "none"))
    assert a.run("import private\n" + ECHO, packages=["private"])["ok"]
    assert b.run("import tiny\ndef handler(_): return tiny.VERSION", packages=["tiny"])["output"] == "1.0"
    block = '# /// script\n# dependencies = ["private"]\n# ///\n'
    hashed = {"requirements.txt": f"tiny==1.0 --hash=sha256:{'0' * 64}"}
    for caller in (b, none):
        caller.run(packages=["private"], status=403)
        caller.run(packages=["tiny==2.0"], status=403)
        caller.run(block + ECHO, status=403)
        caller.run(modules={"requirements.txt": "private"}, status=403)
        caller.run(modules=hashed, status=403)
        assert dify(caller, block + "import private")["code"] != 0
    with over_http(b) as tools:
        assert "denied" in tools.error("run_python", script="import private", packages=["private"])
        assert "denied" in tools.error("run_handler", language="python", source=ECHO, packages=["private"])


def test_a_tenant_keeps_to_its_caps_and_leaves_the_rest_to_others(handler):
    server = start(handler, top="concurrency = 2", a="concurrency = 1\nqueue = 1", b="")
    a, b = seen_by(server, "a"), seen_by(server, "b")
    a.sleeper("first")
    wait_until(lambda: not a.runs()["first"]["queued"])
    a.sleeper("second")
    assert a.run(status=429)["started"] is False
    assert b.run()["ok"] and a.runs()["second"]["queued"]
    metrics = server.get("/metrics").raw.decode()
    assert all(f'handler_calls_in_flight{{state="{state}",tenant="a"}} 1' in metrics for state in ("running", "queued"))


def test_waiting_calls_are_taken_in_turn_and_a_full_queue_shuts_nobody_out(handler):
    server = start(handler, top="concurrency = 1\nqueue = 5", a="", b="")
    a, b = seen_by(server, "a"), seen_by(server, "b")
    a.sleeper("holder")
    wait_until(lambda: not a.runs()["holder"]["queued"])
    order = ["a1", "a2", "a3", "a4", "a5", "b1", "b2", "b3"]
    calls = [{"a": a, "b": b}[id[0]].sleeper(id, input={"seconds": 0.05}) for id in order]
    a.run(status=429)
    b.run(status=429)
    a.request("DELETE", "/v1/runs/holder")
    assert all(call.result()["ok"] for call in calls)
    server.wait_for_log("call", id="a5")
    ended = [line["id"] for line in server.logs("call") if line["id"] in order]
    assert ended == ["b1", "a1", "b2", "a2", "b3", "a3", "a4", "a5"]


@pytest.mark.parametrize(
    ("tables", "flags", "message"),
    [
        (lambda runner: "[tenants.a]", [], "exactly one of token_env and token_file"),
        (lambda runner: "[tenants.a]\ntoken_env = 'ABSENT'", [], "line 2: tenants.a.token_env: ABSENT is not set"),
        (lambda runner: table(runner, "a", "profile = 'absent'"), [], "line 3: tenants.a.profile"),
        (lambda runner: "[profiles.p]\nqueue = 1\n" + table(runner, "a", "profile = 'p'"), [], "sets queue"),
        (lambda runner: table(runner, "a", "may = ['all']"), [], "line 3 column"),
        (lambda runner: table(runner, "a") + table(runner, "b", token=token_of("a")), [], "also that of a"),
        (lambda runner: table(runner, "a", token="operators"), [], "also that of the operator"),
        (lambda runner: "[tenants.'../a']\ntoken_env = 'OWN'", [], "cannot be the name of a tenant"),
        (lambda runner: table(runner, "a", f"grantable.read = ['{runner.root}/tokens']"), [], "could read this file"),
        (lambda runner: "[tenants.a]\ntoken_env = 'OWN'", ["--inherit-env"], "a tenant's token"),
    ],
)
def test_settings_that_would_mix_tenants_up_stop_the_start(handler, tables, flags, message):
    handler.user_settings(tables(handler))
    env = {"HANDLER_TOKEN": "operators", "OWN": token_of("own")}
    done = handler("serve", "--listen", "127.0.0.1:0", *flags, env=env, timeout=30)
    assert done.returncode == 2 and message in done.stderr and token_of("own") not in done.stderr


def test_a_token_may_come_from_a_variable_or_a_file_as_windows_saves_it(handler):
    settings = "[tenants.a]\ntoken_env = 'OWN'\n" + table(handler, "b", token=f"\ufeff{token_of('b')}\r")
    server = Server(handler, settings=settings, env={"OWN": token_of("a")})
    assert all(seen_by(server, name).run()["ok"] for name in "ab")
    seen_by(server, "c").run(status=401)


def test_the_start_warns_of_a_folder_that_tenants_share(handler):
    shared = f"grantable.write = ['{handler.mkdir('jobs')}']"
    assert start(handler, a=shared, b=shared).logs("two tenants can write to the same folder")


def test_a_tenant_gets_no_more_time_than_its_profile_and_stores_none_of_its_secrets(handler):
    settings = "[profiles.p]\ntimeout = '20s'\nsecret = ['KEY']\n" + table(handler, "a", "profile = 'p'")
    a = seen_by(Server(handler, settings=settings, env={"KEY": "hunter2-hunter2"}), "a")
    source = "import os\ndef handler(_, context): return [context.get_remaining_time_in_millis(), os.environ['KEY']]"
    a.request("POST", "/v1/runs", {"id": "r", "language": "python", "source": source, "timeout_ms": 200_000})
    left, key = a.get("/v1/runs/r?wait_ms=30000").json["outcome"]["output"]
    assert left <= 20_000 and key == "***"
    assert not any(b"hunter2" in file.read_bytes() for file in handler.data.glob("runs.db*"))


def test_a_tenant_that_announces_large_bodies_leaves_room_for_others(handler):
    server = start(handler, top="[serve]\nmax_body = '1MiB'\nmax_total_body = '4MiB'", a="", b="")
    headers = {"Content-Length": "1000000", "Expect": "100-continue"}
    held, answers = [], []
    for _ in range(5):
        held.append(seen_by(server, "a").send("POST", "/v1/run", b"", headers))
        answers.append(held[-1].sock.recv(12)[-3:])
    assert answers == [b"100", b"100", b"429", b"429", b"429"]
    assert seen_by(server, "b").run(input="a" * 900_000)["ok"]
