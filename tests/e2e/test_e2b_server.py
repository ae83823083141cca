"""What keeps E2B sandboxes apart from each other and from the machine, and what ends them."""

import base64
import os
import uuid
from pathlib import Path

import pytest
from conftest import descendants, processes_with, wait_until
from e2b_wire import STREAM, Box, api, framed, listed, messages
from serving import Server, in_background
from tenants import seen_by, start, table, token_of
from test_packages import registry  # noqa: F401

SESSIONS = "may = ['sessions']\n"
PROFILES = """
[profiles.own]
env = ['WHO=a', 'KIND=plain']
[profiles.big]
env = ['KIND=big']
[grantable]
max_memory = '9GiB'
"""


@pytest.fixture(scope="module")
def server(make_module_handler):
    a = f"{SESSIONS}profile = 'own'\ntemplates = ['big']"
    return start(make_module_handler(), top=PROFILES, a=a, b=SESSIONS, c="")


@pytest.fixture(scope="module")
def landlocked(make_module_handler):
    return Server(make_module_handler("user"), "--sandbox", "landlock")


@pytest.fixture(params=["server", "landlocked"])
def each_layer(request):
    return request.getfixturevalue(request.param)


def reload(server, settings):
    server.runner.user_settings(settings)
    return server.request("POST", "/v1/reload")


def occupy(box):
    """Leaves a file and a detached process in a sandbox. Gives a function that finds what is left of them."""
    marker = uuid.uuid4().hex
    assert box.write(marker, b"x").status == 200
    box.run(f"setsid bash -c 'sleep 200; : {marker}' >/dev/null 2>&1 &")

    def left():
        return processes_with(marker), [at for at, _, names in os.walk(box.server.runner.root) if marker in names]

    wait_until(lambda: all(left()))
    return left


def test_each_sandbox_has_its_own_folders(server):
    one, other = Box(server), Box(server)
    paths = [f"{folder}/{uuid.uuid4()}" for folder in ("/home/user", "/workspace", "/tmp")]
    assert one.run("".join(f"printf x >{path}; " for path in paths)) == ""
    assert [(one.read(path).raw, other.read(path).status, os.path.exists(path)) for path in paths] == [
        (b"x", 404, False)
    ] * 3


def test_landlock_alone(landlocked):
    one, other = Box(landlocked), Box(landlocked)
    [written] = one.write("/home/user/note", b"mine").json
    assert written["path"] == one.run("printf $HOME/note") != "/home/user/note"
    assert (one.run("cat note"), one.execute("open('note').read()")["result"]["text"]) == ("mine", "mine")
    assert (other.read("/home/user/note").status, other.read(written["path"]).status) == (404, 403)
    assert "Permission denied" in other.run(f"cat {written['path']}")
    assert one.write("/workspace/a", b"x").status == 200
    assert one.write(landlocked.runner.tmp / "a", b"x").status == 403
    assert one.run("touch $TMPDIR/a && echo fine") == "fine\n"


def test_a_login_shell_keeps_the_path(each_layer):
    box = Box(each_layer)
    assert box.run("printf %s $PATH") == box.execute("import os; os.environ['PATH']")["result"]["text"]


def test_a_terminal_starts_without_complaints(each_layer):
    box, process = Box(each_layer), {"cmd": "/bin/bash", "args": ["-i", "-l"], "envs": {"PS1": "ready>"}}
    request = {"process": process, "pty": {"size": {"cols": 80, "rows": 24}}, "tag": "shell"}
    events = box.stream("/process.Process/Start", request)
    next(events)
    assert base64.b64decode(next(events)["event"]["data"]["pty"]).startswith((b"\x1b[?2004h", b"ready>"))
    kill = {"process": {"tag": "shell"}, "signal": "SIGNAL_SIGKILL"}
    assert [box.request("POST", "/process.Process/SendSignal", kill).status for _ in range(2)] == [200, 404]


def test_a_link_does_not_lead_out(each_layer):
    box, runner = Box(each_layer), each_layer.runner
    outside = runner.write(runner.root / "outside/file", "the host's").parent
    assert box.run(f"mkdir inside; printf own >inside/file; ln -s inside good; ln -s {outside} bad") == ""

    def attempts(link):
        watched = next(box.stream("/filesystem.Filesystem/WatchDir", {"path": link}))
        answers = [box.read(f"{link}/file"), box.write(f"{link}/file", b"new"), box.write(f"{link}/more", b"new")]
        answers += [box.files(method, path=link) for method in ("ListDir", "CreateWatcher")]
        answers += [
            box.files("MakeDir", path=f"{link}/made"),
            box.files("Move", source=f"{link}/file", destination="m"),
        ]
        return ["start" in watched, *(answer.status == 200 for answer in answers)]

    assert (attempts("bad"), attempts("good")) == ([False] * 8, [True] * 8)
    box.files("Remove", path="bad/file")
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"file": "the host's"}


def test_tokens_open_only_their_own_sandbox(server):
    one, other = Box(server), Box(server)
    access, traffic = one.ticket["envdAccessToken"], one.ticket["trafficAccessToken"]
    routes = [("GET", "/health"), ("GET", "/files?path=a"), ("POST", "/process.Process/List"), ("POST", "/execute")]
    for box, token in [(other, access), (other, traffic), (one, server.token), (one, None)]:
        shown = {"X-Access-Token": token, "E2B-Traffic-Access-Token": token, "X-API-Key": server.token}
        assert {box.request(*route, **shown).status for route in [*routes, ("GET", "/contexts")]} == {401}
    only_traffic = {"X-Access-Token": None, "E2B-Traffic-Access-Token": traffic}
    assert {one.request(*route, **only_traffic).status for route in routes} == {401}
    assert one.request("GET", "/contexts", **only_traffic).json == []
    for token in (access, traffic):
        stranger = seen_by(server, "nobody", token)
        assert (api(stranger, "GET", "/v2/sandboxes").status, stranger.get("/v1/runs").status) == (401, 401)
    assert [one.request("GET", path).status for path in ("/v1/runs", "/metrics", "/v2/sandboxes")] == [501, 501, 401]
    assert b"public ports" in one.request("GET", "/health", **{"E2b-Sandbox-Port": "8000"}).raw
    assert access not in server.log_file.read_text() + api(server, "GET", "/v2/sandboxes").raw.decode()


def test_only_its_token_tells_a_dead_sandbox_from_an_unknown_one(server):
    box = Box(server)
    assert box.kill() == 204
    assert "was not found, because it has ended: it was killed" in box.request("GET", "/health").json["message"]
    dead = box.request("GET", "/health", **{"X-Access-Token": "wrong"})
    unknown = box.request("GET", "/health", **{"E2b-Sandbox-Id": "other"})
    assert (dead.status, dead.raw) == (unknown.status, unknown.raw) and dead.status == 502
    assert server.request("GET", "/health", headers={"Authorization": None}).json == "ok"


def test_a_sandbox_that_a_limit_has_ended_names_it(handler):
    box = Box(Server(handler, settings="max_scratch = '8MiB'"))
    *_, last = box.start("for name in 1 2 3 4; do head -c 4M /dev/zero > $name; done; sleep 30")
    assert "scratch space" in last["error"]["message"]
    assert "scratch space" in box.request("GET", "/health").json["message"]


def test_a_stream_is_not_silent_for_the_whole_of_its_time_limit(server):
    *before, last = Box(server).start("sleep 200", **{"Connect-Timeout-Ms": "3000"})
    assert "keepalive" in before[0]["event"] and last["error"]["code"] == "deadline_exceeded"


def test_tenants(server):
    a, b, c = (seen_by(server, name) for name in "abc")
    plain, big = Box(a), Box(a, templateID="big")
    assert [box.run("echo $WHO $KIND") for box in (plain, big)] == ["a plain\n", "a big\n"]
    assert (listed(a), listed(b), plain.id in listed(server)) == ([big.id, plain.id], [], False)
    calls = [("GET", ""), ("POST", "/connect"), ("POST", "/timeout"), ("DELETE", "")]
    for other in (b, server):
        assert api(other, "POST", "/sandboxes", {"templateID": "big"}).status == 404
        assert {api(other, verb, f"/sandboxes/{plain.id}{end}", {"timeout": 0}).status for verb, end in calls} == {404}
    refused = api(c, "POST", "/sandboxes", {})
    assert refused.json == {"code": 403, "message": "this caller may not use sessions"}
    assert plain.is_running()


def test_memory_is_capped(server):
    asked = [(server, 100), (server, 10**6), (seen_by(server, "b"), 10**6)]
    assert [Box(caller, memoryMB=size).ticket["memoryMB"] for caller, size in asked] == [100, 9216, 8192]
    error = Box(server, memoryMB=100).execute("x = b'x' * (400 << 20)\nimport time; time.sleep(30)")["error"]
    assert error["name"] == "MemoryLimit" and "earlier cells are gone" in error["value"]


def test_a_retried_create_makes_one_sandbox(server):
    key, b = {"Idempotency-Key": "once"}, seen_by(server, "b")
    first, second, others = (api(caller, "POST", "/v2/sandboxes", {}, **key).json for caller in (server, server, b))
    assert first["sandboxID"] == second["sandboxID"] != others["sandboxID"]
    assert api(server, "POST", "/v2/sandboxes", {"timeout": 9}, **key).status == 409
    api(b, "DELETE", f"/sandboxes/{others['sandboxID']}")


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "not valid"),
        ({"timeout": -1}, 400, "not valid: timeout: "),
        ({"memoryMB": 0}, 400, "memoryMB"),
        ({"metadata": {"a": "x" * 40_000}}, 400, "metadata is larger"),
        ({"envVars": {"A": "x" * 200_000}}, 400, "envVars is larger"),
        ({"envVars": {"A=B": ""}}, 400, "A=B"),
        ({"network": {"allowOut": ["127.0.0.0/8"]}}, 400, "not a URL or a range"),
        ({"network": {"rules": {"localhost": [{}]}}}, 501, "network.rules"),
        ({"somethingNew": True}, 501, "somethingNew"),
    ],
)
def test_bad_wishes(server, body, status, words):
    refused = api(server, "POST", "/v2/sandboxes", body)
    assert (refused.status, refused.json["code"]) == (status, status) and words in refused.json["message"]


def test_bad_streams(server):
    box = Box(server)
    for method in ("Start", "StreamInput"):
        for body in (framed({})[:-1], b"\1" + framed({})[1:], framed([]), b"\0\xff\xff\xff\xff"):
            response = server.send("POST", f"/process.Process/{method}", body, box.headers | STREAM).getresponse()
            assert [each["error"]["code"] for each in messages(response)] == ["invalid_argument"]
    assert next(box.start("sleep 200", **{"Keepalive-Ping-Interval": "1"})) == {"event": {"keepalive": {}}}
    assert [box.files("CreateWatcher", path=".").status for _ in range(33)] == [200] * 32 + [429]
    assert box.kill() == 204


def test_a_watch_that_has_lost_changes_fails(server):
    box, most = Box(server), int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    watcher = box.files("CreateWatcher", path="/tmp").json
    code = f"import os\nfor _ in range({most}): os.mkdir('/tmp/a'); os.rmdir('/tmp/a')"
    assert "error" not in box.execute(code)
    assert "went unread" in wait_until(lambda: box.files("GetWatcherEvents", **watcher).json.get("message"))


def test_no_body_is_read_before_the_token(server):
    wrong = Box(server).headers | {"X-Access-Token": "wrong", "Content-Length": "1000000"}
    assert server.request("POST", "/files?path=a", headers=wrong).status == 401


def test_a_cell_that_will_not_stop_is_reported_to_the_next(server):
    box = Box(server)
    code = "import signal, time\nsignal.signal(2, signal.SIG_IGN)\nprint('deaf', flush=True)\ntime.sleep(200)"
    connection = server.send("POST", "/execute", {"code": code}, box.headers)
    response = connection.getresponse()
    next(line for line in response if b"deaf" in line)
    response.close()
    connection.close()
    error = box.execute("time")["error"]
    assert error["name"] == "NameError" and "earlier cells are gone" in error["traceback"]


def test_a_loss_is_told_until_a_client_has_heard_of_it(server):
    box = Box(server)
    pid = box.execute("import os; os.getpid()")["result"]["text"]
    box.run(f"kill -9 {pid}; while kill -0 {pid} 2>/dev/null; do sleep 0.01; done; sleep 0.2")
    connection = server.send("POST", "/execute", {"code": "import time; print('begun'); time.sleep(200)"}, box.headers)
    response = connection.getresponse()
    next(line for line in response if b"begun" in line)
    response.close()
    connection.close()
    assert box.execute("1")["error"]["name"] == "StateLost"
    assert "error" not in box.execute("2")


def test_commands_run_without_base_packages_that_cannot_be_installed(make_handler, registry):  # noqa: F811
    box = Box(Server(registry.attach(make_handler()), settings='python_packages = ["late"]'))
    assert box.run("echo fine") == "fine\n"
    assert "the base packages for python are missing" in box.run("python -c 'import late'")
    assert "late" in box.execute("1")["error"]["value"]
    registry.wheel("late")
    assert box.execute("import late; late.VERSION")["result"]["text"] == "1.0"
    assert box.run("python -c 'import late; print(late.VERSION)'; false") == "1.0\n"


def test_logs_and_metrics(server):
    box = Box(seen_by(server, "b"))
    box.execute("1 / 0")
    box.run("true")
    box.kill()
    assert server.wait_for_log("sandbox started", sandbox=box.id, tenant="b")["template"] == "base"
    assert server.wait_for_log("sandbox ended", sandbox=box.id)["reason"] == "it was killed"
    calls = [line for line in server.logs("call") if line.get("labels") == {"sandbox": box.id}]
    assert [(line["language"], line["outcome"]) for line in calls] == [("python", "exception"), ("shell", "ok")]
    metrics = server.get("/metrics").raw.decode()
    assert 'handler_calls_total{api="e2b",language="python",outcome="exception",tenant="b"} 1' in metrics
    alive = sum(len(listed(caller)) for caller in (server, seen_by(server, "a"), seen_by(server, "b")))
    assert f"handler_e2b_sandboxes {alive}\n" in metrics


@pytest.mark.parametrize("ending", ["kill", "expiry"])
def test_an_ending_leaves_nothing(each_layer, ending):
    box = Box(each_layer)
    left, events = occupy(box), box.start("sleep 200")
    if ending == "kill":
        assert box.kill() == 204
    else:
        assert api(each_layer, "POST", f"/sandboxes/{box.id}/timeout", {"timeout": 1}).status == 204
        assert each_layer.wait_for_log("sandbox ended", sandbox=box.id)["reason"] == "its time ran out"
    assert (left(), box.is_running(), box.id in listed(each_layer)) == (([], []), False, False)
    assert [each["error"]["code"] for each in events] == ["unavailable"]


def test_reloads(handler):
    server = start(handler, top="[sessions]\nmax = 1", a=SESSIONS, b=SESSIONS, c=SESSIONS, d=SESSIONS)
    kept, revoked, removed, suspended = (Box(seen_by(server, name)) for name in "abcd")
    assert api(kept.server, "POST", "/sandboxes", {}).status == 429
    kept.execute("x = 5")
    leftovers = [occupy(box) for box in (revoked, removed)]
    tables = table(handler, "a", SESSIONS) + table(handler, "b", SESSIONS, "a-new-token") + table(handler, "d")
    assert reload(server, tables).status == 200
    assert [box.is_running() for box in (kept, revoked, removed)] == [True, False, False]
    wait_until(lambda: [left() for left in leftovers] == [([], [])] * 2)
    assert (kept.execute("x")["result"]["text"], listed(kept.server)) == ("5", [kept.id])
    assert listed(seen_by(server, "b", "a-new-token")) == []
    assert suspended.request("POST", "/execute", {"code": "1"}).status == suspended.read("a").status == 403
    assert api(suspended.server, "POST", f"/sandboxes/{suspended.id}/timeout", {"timeout": 999}).status == 403
    assert suspended.kill() == 204


def test_no_template_may_reach_a_token(handler):
    server = start(handler, a="")
    for profile, words in [
        (f"read = ['{handler.root}/tokens']", "calls could read this file"),
        (f"env = ['KEY=e2b_{token_of('a')}']", "a tenant's token"),
        (f"env = ['KEY={server.token}']", "the server's token"),
        ("concurrency = 2", "applies only to a whole server"),
    ]:
        settings = f"[profiles.t]\n{profile}\n" + table(handler, "a")
        assert reload(server, settings).status == 200
        for listing in ("templates = ['t']", "[e2b]\ntemplates = ['t']"):
            assert words in reload(server, settings + listing).json["error"]["message"]
    assert b"no profile named" in reload(server, "[e2b]\ntemplates = ['t']").raw
    assert b"also that of the operator" in reload(server, table(handler, "a", token=f"e2b_{server.token}")).raw


def test_a_drain_does_not_wait_for_streams(handler):
    server = Server(handler, settings="[serve]\ndrain_timeout = '200s'\nclient_timeout = '200s'")
    box = Box(server)
    left, command = occupy(box), box.start("sleep 200")
    watch = box.stream("/filesystem.Filesystem/WatchDir", {"path": "/workspace"})
    assert next(watch) == {"start": {}}
    cell = in_background(box.execute, "open('begun', 'w'); import time; time.sleep(200)")
    wait_until(lambda: box.read("begun").status == 200)
    unfinished = server.send("POST", "/process.Process/StreamInput", None, box.headers | {"Content-Length": "99"})
    unread = box.start("while head -c 100000 /dev/zero; do echo >>sent; done")
    # It stops once every buffer on the way is full.
    box.run("until [ -s sent ] && cmp -s sent before; do cp sent before; sleep 0.5; done")
    assert server.stop() == 0
    unfinished.close()
    unread.close()
    assert [each["error"]["code"] for each in (*command, *watch)] == ["unavailable"] * 2
    assert "the sandbox has ended" in cell.result()["error"]["value"]
    assert left() == ([], [])


def test_a_killed_server_leaves_nothing(handler):
    server = Server(handler)
    left, processes = occupy(Box(server, templateID="code-interpreter-v1")), descendants(server.process.pid)
    server.process.kill()
    wait_until(lambda: left() == ([], []) and not set(processes) & set(processes_with("/")))
