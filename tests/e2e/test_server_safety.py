"""The token, and the bounds that a request cannot widen."""

import json
import os

import pytest
from conftest import LAYERS, wait_until
from serving import ECHO, SLEEP, Server, in_background

READ = "def handler(path): return open(path).read()"
ENVIRONMENT = "import os\ndef handler(input): return dict(os.environ)"
SETTINGS = """
[grantable]
read = ["~/grantable"]
max_timeout = "100s"

[profiles.billing]
read = ["~/books"]
env = { LEDGER = "main" }

[handlers.bill]
profile = "billing"
"""


@pytest.fixture(scope="module")
def server(make_module_handler):
    runner = make_module_handler()
    for name in ["granted", "grantable", "books", "outside"]:
        runner.write(runner.home / name / "file", name)
    (runner.home / "granted/link").symlink_to(runner.home / "outside")
    runner.write("handlers/bill.py", READ)
    runner.write("handlers/read.py", READ)
    flags = ["--handlers", "handlers", "--read", runner.home / "granted"]
    return Server(runner, *flags, settings=SETTINGS, env={"HOST_ONLY": "of-the-host"})


def test_every_route_but_liveness_needs_the_token(server):
    paths = server.get("/openapi.json").json["paths"]
    routes = [(method.upper(), path.replace("{", "").replace("}", "")) for path in paths for method in paths[path]]
    routes.remove(("GET", "/healthz"))
    assert ("POST", "/v1/run") in routes
    routes += [
        ("POST", "/v1/sandbox/run"),
        ("GET", "/v1/sandbox/dependencies"),
        ("GET", "/2015-03-31/functions/"),
        ("GET", "/2015-03-31/functions/read"),
        ("POST", "//2015-03-31/functions/read/invocations"),
        ("GET", "/v1/sessions"),
        ("GET", "/nowhere"),
    ]
    token = server.token
    for wrong in [None, "Bearer ", f"Bearer {token[:-1]}", f"Bearer {token}0", f"Basic {token}", token]:
        for method, path in routes:
            refusal = 403 if "/functions/" in path else 401
            assert server.request(method, path, headers={"Authorization": wrong}).status == refusal, (path, wrong)
    assert server.request("GET", "/v1/runs", headers={"Authorization": f"bearer {token}"}).status == 200
    assert server.request("GET", "/healthz", headers={"Authorization": None}).status == 200


def test_named_grants_replace_the_servers_and_stay_within_them(server):
    granted, grantable = (str(server.runner.home / name / "file") for name in ["granted", "grantable"])
    assert server.run(READ, input=granted)["output"] == "granted"
    assert server.run(READ, input=granted, grants={})["ok"] is False
    assert server.run(READ, input=grantable)["ok"] is False
    assert server.run(READ, input=grantable, grants={"read": [grantable]})["output"] == "grantable"


@pytest.mark.parametrize(
    ("kind", "wanted"),
    [
        ("read", "{home}/outside"),
        ("read", "{home}/granted/../outside"),
        ("read", "{home}/granted/link"),
        ("read", "{home}/granted/link/file"),
        ("read", "{home}/books"),
        ("read", "granted"),
        ("write", "{home}/granted"),
        ("net", "any"),
    ],
)
def test_a_wider_grant_is_403(server, kind, wanted):
    outcome = server.run(grants={kind: [wanted.format(home=server.runner.home)]}, id="wide", status=403)
    assert (outcome["error"]["kind"], outcome["id"]) == ("denied", "wide")


def test_reuse_needs_the_operators_consent(server):
    assert "serve.allow_reuse" in server.run(reuse="key", status=403)["error"]["hint"]


def test_a_longer_timeout_is_cut_to_the_cap(server):
    source = "def handler(input, context): return context.get_remaining_time_in_millis()"
    assert 60_000 < server.run(source, timeout_ms=10**12)["output"] <= 100_000


def test_a_request_cannot_name_a_host_variable(server):
    assert server.run(ENVIRONMENT, env={"A": "$HOST_ONLY"})["output"]["A"] == "$HOST_ONLY"
    for field in ["env", "secrets"]:
        server.run(ENVIRONMENT, status=400, **{field: ["HOST_ONLY"]})
        server.run(ENVIRONMENT, status=400, **{field: {"HOST_ONLY": None}})
        assert "of-the-host" not in json.dumps(server.run(ENVIRONMENT, **{field: {"HOST_ONLY": ""}}))


def test_a_profile_is_its_handlers_alone(server):
    books = str(server.runner.home / "books/file")
    assert server.request("POST", "/v1/handlers/bill", json.dumps(books)).json["output"] == "books"
    assert server.request("POST", "/v1/handlers/read", json.dumps(books)).json["ok"] is False
    assert server.run(READ, input=books)["ok"] is False
    for field in ["env", "secrets"]:
        assert server.request("POST", "/v1/run", {"handler": "bill", field: {"PATH": "."}}).status == 403
        assert server.request("POST", "/v1/run", {"handler": "read", field: {"PATH": "."}}).status == 200


def test_a_handlers_name_cannot_leave_the_folder(server):
    folder, outside = server.runner.cwd / "handlers", server.runner.write("outside.py", ECHO)
    server.runner.write("handlers/.hidden.py", ECHO)
    server.runner.write("handlers/..data/inside.py", ECHO)
    (folder / "inside.py").symlink_to("..data/inside.py")
    (folder / "relative.py").symlink_to("../outside.py")
    (folder / "absolute.py").symlink_to(outside)
    os.mkfifo(folder / "pipe.py")
    assert server.request("POST", "/v1/handlers/inside").json["ok"]
    for name in ["../outside", str(outside)[:-3], "relative", "absolute", ".hidden", "pipe", "read\0", "r" * 300]:
        assert server.request("POST", "/v1/run", {"handler": name}).status == 400, name
        assert server.request("POST", f"/v1/handlers/{name.replace('/', '%2F').replace(chr(0), '%00')}").status == 404
    assert [handler["name"] for handler in server.get("/v1/handlers").json["handlers"]] == ["bill", "inside", "read"]


@pytest.mark.parametrize("sandbox", LAYERS)
def test_a_handler_cannot_read_the_token_file_though_its_folder_is_granted(handler, sandbox):
    beside = handler.write("shared/beside", "readable")
    server = Server(handler, "--data", "shared/data", "--read", "shared", "--sandbox", sandbox)
    state = handler.cwd / "shared/data/server.json"
    assert server.token in state.read_text()

    def read(path, grant):
        body = {"language": "python", "source": READ, "input": str(path), "grants": {"read": [str(grant)]}}
        return server.request("POST", "/v1/run", body).json

    assert read(beside, beside)["output"] == "readable"
    for grant in [state, state.parent, beside.parent]:
        assert read(state, grant)["ok"] is False


@pytest.mark.parametrize("sandbox", LAYERS)
def test_a_given_token_stays_out_of_an_inherited_environment(handler, sandbox):
    server = Server(handler, "--inherit-env", "--sandbox", sandbox, token="the-token", env={"PASSED": "on"})
    variables = server.run(ENVIRONMENT)["output"]
    assert variables["PASSED"] == "on" and "the-token" not in json.dumps(variables)
    assert "the-token" not in json.dumps(server.run(READ, input="/proc/self/environ"))
    assert "the-token" not in json.dumps(server.run(READ, input=f"/proc/{server.process.pid}/environ"))


@pytest.mark.parametrize("flag", ["--env", "--secret"])
def test_the_server_will_not_pass_its_token_on(handler, flag):
    done = handler("serve", "--listen", "127.0.0.1:0", flag, "HANDLER_TOKEN", env={"HANDLER_TOKEN": "the-token"})
    assert (done.returncode, "HANDLER_TOKEN" in done.stderr, "the-token" in done.stderr) == (2, True, False)


@pytest.mark.parametrize("flags", [["--inherit-env"], ["--env", "KEY"], ["--secret", "KEY"]])
@pytest.mark.parametrize("prefix", ["", "Bearer "])
def test_nor_under_another_name_or_within_a_value(handler, flags, prefix):
    token = "0123456789abcdef" * 2
    done = handler("serve", "--listen", "127.0.0.1:0", *flags, env={"HANDLER_TOKEN": token, "KEY": prefix + token})
    assert (done.returncode, "variable KEY" in done.stderr, token in done.stderr) == (2, True, False)


def test_a_variable_that_is_not_passed_on_may_hold_the_token(handler):
    server = Server(handler, token="the-token", env={"AWS_SECRET_ACCESS_KEY": "the-token"})
    assert "the-token" not in json.dumps(server.run(ENVIRONMENT)["output"])


@pytest.mark.parametrize("sandbox", LAYERS)
def test_a_call_cannot_read_another_calls_files(handler, sandbox):
    server = Server(handler, "--sandbox", sandbox)
    in_background(server.run, SLEEP, files={"theirs": "c2VjcmV0"}, id="other")
    path = wait_until(lambda: next(handler.tmp.rglob("theirs"), None))
    assert server.run(READ, input="mine", files={"mine": "c2VjcmV0"})["output"] == "secret"
    assert server.run(READ, input=str(path))["error"]["kind"] == "exception"
    assert server.request("DELETE", "/v1/runs/other").status == 204


def test_allow_exec_false_refuses_every_protocol(handler):
    handler.write("handlers/echo.py", ECHO)
    server = Server(handler, "--handlers", "handlers", settings="allow_exec = false")
    server.run(status=403)
    assert server.request("POST", "/2015-03-31/functions/echo/invocations").status == 403
    dify = server.request("POST", "/v1/sandbox/run", {"language": "python3", "code": "print(1)"}).json
    assert dify["code"] == -500 and "allow_exec" in dify["message"]


def test_a_refusal_that_leaves_the_body_unread_says_that_the_connection_closes(handler):
    server = Server(handler)
    refused = server.request("POST", "/v1/run", {"source": ""}, {"Authorization": "Bearer wrong"})
    assert (refused.status, refused.getheader("Connection")) == (401, "close")
    for kept in (server.request("POST", "/v1/run", {"source": 1}), server.request("GET", "/healthz")):
        assert kept.getheader("Connection") is None
