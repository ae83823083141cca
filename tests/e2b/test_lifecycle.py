"""Making, finding and killing sandboxes, and what is refused."""

import os
from datetime import UTC, datetime, timedelta, timezone

import e2b
import pytest
from conftest import IS_NEWEST, until
from e2b import Sandbox, SandboxQuery, SandboxState


def seconds_left(sandbox):
    return (sandbox.get_info().end_at - datetime.now(UTC)).total_seconds()


def listed(**query):
    pages, found = Sandbox.list(SandboxQuery(**query), limit=2), []
    while pages.has_next:
        found += [info.sandbox_id for info in pages.next_items()]
    return found


def test_create_connect_and_kill():
    sandbox = Sandbox.create(metadata={"job": "7"})
    info = sandbox.get_info()
    assert (info.template_id, info.metadata, info.state) == ("base", {"job": "7"}, SandboxState.RUNNING)
    assert 240 < seconds_left(sandbox) <= 300
    sandbox.files.write("note", "kept")
    again = Sandbox.connect(sandbox.sandbox_id)
    assert again.is_running() and again.files.read("note") == "kept"
    assert (again.kill(), sandbox.kill(), sandbox.is_running()) == (True, False, False)
    for call in (sandbox.get_info, sandbox.connect, lambda: sandbox.set_timeout(9)):
        with pytest.raises(e2b.NotFoundException):
            call()
    for call in (sandbox.commands.run, sandbox.files.read, sandbox.files.list):
        with pytest.raises(e2b.TimeoutException, match="was not found"):
            call("true")


def test_timeouts():
    with Sandbox.create(timeout=1000) as sandbox:
        sandbox.connect(timeout=10)
        assert 940 < seconds_left(sandbox) <= 1000
        sandbox.connect(timeout=2000)
        assert 1940 < seconds_left(sandbox) <= 2000
        sandbox.set_timeout(10**9)
        assert 3540 < seconds_left(sandbox) <= 3600
        sandbox.set_timeout(1)
        until(lambda: not sandbox.is_running())


def test_list():
    odd = {"a b&c": "é=%20+"}
    boxes = [Sandbox.create(metadata={**odd, "n": str(n)}) for n in range(3)]
    ids = [sandbox.sandbox_id for sandbox in boxes]
    assert listed(metadata=odd) == listed(metadata=odd, state=[SandboxState.RUNNING]) == ids[::-1]
    assert listed(metadata={**odd, "n": "1"}) == [ids[1]]
    assert listed(state=[SandboxState.PAUSED]) == []
    if IS_NEWEST:
        soon = datetime.now(timezone(timedelta(hours=-3))) + timedelta(minutes=1)
        assert (listed(started_after=soon), listed(metadata=odd, template="small")) == ([], [])
        assert listed(metadata=odd, started_after=soon - timedelta(minutes=9), template="base") == ids[::-1]
    assert [sandbox.kill() for sandbox in boxes] == [True] * 3
    assert listed(metadata=odd) == []


def test_a_wrong_key():
    with pytest.raises(e2b.AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 40)


def test_templates():
    with Sandbox.create("small") as sandbox:
        assert (sandbox.commands.run("echo $KIND").stdout, sandbox.get_info().memory_mb) == ("small\n", 200)
    with pytest.raises(e2b.SandboxException, match='no template "unlisted": this key may use base, .*small'):
        Sandbox.create("unlisted")


def test_network_wishes_stay_within_the_policy():
    granted, grantable, other = os.environ["PEERS"].split()

    def reached(**wishes):
        with Sandbox.create(**wishes) as sandbox:
            attempt = "for to in $PEERS; do (: </dev/tcp/${to/://}) 2>/dev/null && echo $to; done; true"
            return sandbox.commands.run(attempt, envs={"PEERS": os.environ["PEERS"]}).stdout.split()

    assert reached() == reached(allow_internet_access=True) == [granted]
    assert reached(allow_internet_access=False) == reached(network={"deny_out": [e2b.ALL_TRAFFIC]}) == []
    assert reached(network={"allow_out": [grantable], "deny_out": [e2b.ALL_TRAFFIC]}) == [grantable]
    assert reached(network={"allow_out": [e2b.ALL_TRAFFIC]}) == [granted]
    with pytest.raises(e2b.SandboxException, match="403.*not within what the operator allows"):
        reached(network={"allow_out": [other]})
    with pytest.raises(e2b.SandboxException, match="does not offer denying single hosts"):
        reached(network={"deny_out": ["127.0.0.1"]})


@pytest.mark.parametrize(
    ("feature", "call"),
    [
        ("pausing", lambda box: box.pause()),
        ("pausing", lambda _: Sandbox.create(lifecycle={"on_timeout": "pause"})),
        ("snapshots", lambda box: box.create_snapshot()),
        ("snapshots", lambda box: box.list_snapshots().next_items()),
        ("the metrics", lambda box: box.get_metrics()),
        ("changing the network", lambda box: box.update_network({"deny_out": [e2b.ALL_TRAFFIC]})),
        ("public ports", lambda _: Sandbox.create(network={"mask_request_host": "localhost"})),
        ("the MCP gateway", lambda _: Sandbox.create(mcp={"time": {}})),
        ("volumes", lambda _: Sandbox.create(volume_mounts={"/data": "one"})),
        ("building or managing templates", lambda _: e2b.Template.exists("one")),
        ('the user "root"', lambda box: box.commands.run("id", user="root")),
        ('the user "root"', lambda box: box.files.list(".", user="root")),
        ('the user "root"', lambda box: box.files.write("a", "b", user="root")),
        ('the language "r"', lambda box: box.run_code("1", language="r")),
        ('the language "java"', lambda box: box.create_code_context(language="java")),
        ("contexts for bash", lambda box: box.create_code_context(language="bash")),
        *[("forking", lambda box: box.fork())] * IS_NEWEST,
    ],
)
def test_refusals(box, feature, call):
    with pytest.raises(e2b.SandboxException, match=f"this server does not offer {feature}"):
        call(box)
