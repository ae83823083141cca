"""Packages on a server: who may install, the base set, and warm processes."""

import json

import pytest
from conftest import processes_with, wait_until
from serving import Server, WarmServer, in_background
from test_packages import NOTHING, VERSION, block, failure, handler, registry, sets  # noqa: F401

# ruff: noqa: F811 (the fixtures are imported)

WAS_LOADED = "import sys\nloaded = {0!r} in sys.modules\nimport {0}\ndef handler(input): return loaded"


def until_warm(server, source, **fields):
    def is_warm():
        outcome = server.run(source, **fields)
        assert outcome["ok"], outcome
        return outcome["output"] is True

    wait_until(is_warm)


def test_a_server_installs_nothing_unless_allowed(handler, registry):
    path = handler.write("handlers/named.py", block("tiny") + VERSION)
    server = Server(handler, "--handlers", "handlers")
    assert "grantable.install" in failure(server.run(VERSION, packages=["tiny"], status=403), "denied")["hint"]
    failure(server.run(block("tiny") + VERSION, status=403), "denied")
    assert "cache add" in failure(server.request("POST", "/v1/handlers/named", {}).json, "denied")["hint"]
    assert registry.requests == []
    assert handler("cache", "add", path).returncode == 0
    assert server.request("POST", "/v1/handlers/named", {}).json["output"] == "1.0"
    # The cache is open to the operator's own handlers alone.
    failure(server.run(block("tiny") + VERSION, status=403), "denied")
    assert server.request("POST", "/v1/run", {"handler": "named", "packages": ["tiny"]}).status == 403


def test_a_request_on_the_command_line_installs_unless_forbidden(handler):
    body = json.dumps({"language": "python", "source": VERSION, "packages": ["tiny"]})
    assert handler.outcome("--request", "-", input=body)["output"] == "1.0"
    failure(handler.outcome("--request", "-", input=body, env={"HANDLER_GRANTABLE_INSTALL": "false"}), "denied")


def test_a_handler_with_a_profile_takes_no_callers_packages(handler):
    handler.write("handlers/named.py", NOTHING)
    settings = '[profiles.own]\ntimeout = "9s"\n[handlers.named]\nprofile = "own"'
    server = Server(handler, "--handlers", "handlers", "--allow-install", settings=settings)
    assert server.request("POST", "/v1/run", {"handler": "named", "packages": ["tiny"]}).status == 403


def test_the_base_set_serves_every_call_and_dify(handler, registry):
    registry.npm("small", "exports.x = 7")
    server = WarmServer(handler, settings='python_packages = ["tiny==1.0"]\nnode_packages = ["small"]')
    assert len(sets(handler)) == 2
    assert server.run(VERSION)["output"] == server.run(VERSION, packages=["Tiny"])["output"] == "1.0"
    assert server.run("exports.handler = () => require('small').x", "node")["output"] == 7
    failure(server.run(VERSION, packages=["tiny==2"], status=403), "denied")
    program = {"language": "python3", "code": "import tiny; print(tiny.VERSION)"}
    assert server.request("POST", "/v1/sandbox/run", program).json["data"]["stdout"] == "1.0\n"
    for language, name, version in (("python3", "tiny", "1.0"), ("nodejs", "small", "1.0.0")):
        listed = server.get(f"/v1/sandbox/dependencies?language={language}").json["data"]["dependencies"]
        assert {"name": name, "version": version} in listed


def test_calls_share_an_install_that_lives_while_any_waits(handler, registry):
    server = Server(handler, "--allow-install")
    registry.flowing.clear()
    calls = [in_background(server.run, VERSION, packages=["tiny"], id=f"call{index}") for index in range(4)]
    wait_until(lambda: registry.downloads() and len(server.runs()) == 4)
    assert server.run(NOTHING)["ok"]
    for index in (0, 1):
        server.request("DELETE", f"/v1/runs/call{index}")
        failure(calls[index].result(), "cancelled")
    registry.flowing.set()
    assert [call.result()["output"] for call in calls[2:]] == ["1.0", "1.0"]
    # An install asks twice, the second time for newer versions.
    assert registry.requests.count("/simple/tiny/") == 2

    registry.flowing.clear()
    call = in_background(server.run, VERSION, packages=["tiny==1.0"], id="alone")
    wait_until(lambda: processes_with(".partial") and registry.requests.count("/simple/tiny/") == 2)
    server.request("DELETE", "/v1/runs/alone")
    failure(call.result(), "cancelled")
    # The warm parent of the first set names its folder too.
    wait_until(lambda: not set(processes_with(str(handler.sets))) & set(processes_with(".partial")))
    wait_until(lambda: len(list(handler.sets.iterdir())) == 1)


@pytest.mark.parametrize("layer", ["landlock", "namespaces"])
def test_a_package_is_imported_ahead_confined_and_only_for_sources_that_import_it(handler, registry, layer):
    private = handler.write("private.txt", "x")
    registry.wheel(
        "nosy", f"state = []\ntry:\n    seen = open({str(private)!r}).read()\nexcept OSError:\n    seen = None"
    )
    server = Server(handler, "--allow-install", "--sandbox", layer)
    until_warm(server, WAS_LOADED.format("nosy"), packages=["nosy"])
    source = "import nosy\ndef handler(input):\n    nosy.state.append(1)\n    return [nosy.state, nosy.seen]"
    assert [server.run(source, packages=["nosy"])["output"] for _ in range(4)] == [[[1], None]] * 4
    other = "import sys\ndef handler(input): return input in sys.modules"
    assert [server.run(other, input="nosy", packages=["nosy"])["output"] for _ in range(4)] == [False] * 4
    failure(server.run("import nosy"), "exception")
    assert "sets removed: 0" in handler("cache", "prune").stderr


@pytest.mark.parametrize("fault", ["1 / 0", "os._exit(3)", "time.sleep(500)"], ids=["raises", "exits", "hangs"])
def test_a_package_that_fails_when_imported_ahead_breaks_no_call(handler, registry, fault):
    # It loads within a call, so that the host learns it.
    mark = handler.mkdir("marks") / "ahead"
    code = f"import os, sys, time\nif not hasattr(sys, 'calling'):\n    open({str(mark)!r}, 'w').close()\n    {fault}"
    registry.wheel("faulty", code)
    server = Server(handler, "--allow-install", "--write", mark.parent)
    fields = {"packages": ["faulty", "tiny"], "timeout_ms": 20000}

    def call():
        outcome = server.run(f"import sys\nsys.calling = True\nimport faulty\n{VERSION}", **fields)
        assert outcome["output"] == "1.0", outcome

    wait_until(lambda: call() or mark.exists())
    for _ in range(6):
        call()
        assert server.run(VERSION, **fields)["output"] == "1.0"
    server.stop()
    wait_until(lambda: not processes_with(str(handler.root)))


def test_a_package_that_cannot_load_fails_only_the_calls_that_import_it(handler, registry):
    registry.wheel("raises", "1 / 0")
    registry.wheel("exits", "import os; os._exit(3)")
    server, packages = Server(handler, "--allow-install"), ["exits", "raises", "tiny"]
    for _ in range(4):
        assert server.run("import tiny, raises", packages=packages)["error"]["type"] == "ZeroDivisionError"
        assert server.run("import tiny, exits", packages=packages)["exit_code"] == 3
    until_warm(server, WAS_LOADED.format("tiny"), packages=packages)


@pytest.mark.parametrize(
    "reading",
    ["os.environ.get('KEY')", "next((os.environ[name] for name in os.environ if name == 'KEY'), None)"],
    ids=["by-name", "by-listing"],
)
def test_a_package_that_reads_a_variable_as_it_loads_gets_the_calls_own(handler, registry, reading):
    registry.wheel("keyed", f"import os\nKEY = {reading}")
    server = Server(handler, "--allow-install")
    source = "import sys\nloaded = 'keyed' in sys.modules\nimport keyed\ndef handler(input): return keyed.KEY or loaded"
    for value in map(str, range(4)):
        until_warm(server, source, packages=["keyed"])
        assert server.run(source, packages=["keyed"], secrets={"KEY": value})["output"] == value


@pytest.mark.parametrize(
    "load", ["const keyed = require('keyed'); exports.handler =", "import keyed from 'keyed'; export default"]
)
def test_a_node_package_that_reads_a_variable_as_it_loads_gets_the_calls_own(handler, registry, load):
    registry.npm("keyed", "exports.key = process.env.KEY; console.log('loading')")
    server, fields = Server(handler, "--allow-install"), {"language": "node", "packages": ["keyed"]}
    source = f"{load} () => keyed.key ?? null"
    for value in map(str, range(4)):
        wait_until(lambda: server.run(source, **fields)["stdout"] == "")
        assert server.run(source, secrets={"KEY": value}, **fields)["output"] == value


def test_a_package_that_keeps_its_folders_as_it_loads_gets_the_calls_own(handler, registry):
    registry.wheel("homely", "import os\nFOLDER = os.path.expanduser('~')")
    registry.wheel("scratchy", "import tempfile\nFOLDER = tempfile.gettempdir()")
    server = Server(handler, "--allow-install")
    source = """
import os, sys
loaded = {"homely", "scratchy"} <= sys.modules.keys()
import homely, scratchy
def handler(input):
    assert [homely.FOLDER, scratchy.FOLDER] == [os.environ["HOME"], os.environ["TMPDIR"]]
    for package in (homely, scratchy):
        open(f"{package.FOLDER}/{package.__name__}", "x").close()
    return loaded
"""
    for _ in range(4):
        until_warm(server, source, packages=["homely", "scratchy"])


def test_node_spares_load_what_the_source_names(handler, registry):
    registry.npm("stamp", "console.log('loading'); globalThis.loaded = true")
    registry.npm("exits", "process.exit(3)")
    server, fields = Server(handler, "--allow-install"), {"language": "node", "packages": ["stamp", "exits"]}
    source = "const was = globalThis.loaded === true; require('stamp');\n"
    source += "exports.handler = (x) => x.exit ? require('exits') : was"
    until_warm(server, source, **fields)
    assert server.run(source, input={"exit": True}, **fields)["exit_code"] == 3
    wait_until(lambda: server.run("import s from 'stamp'; export default () => 1", **fields)["stdout"] == "")


def test_pools_with_packages_are_bounded_in_number(handler):
    server = Server(handler, "--allow-install", settings="spares = 1")
    for most in range(2, 12):
        until_warm(server, WAS_LOADED.format("tiny"), packages=[f"tiny<{most}"])
    wait_until(lambda: sum(found["in_use"] for found in sets(handler)) == 8)
