"""Packages on a server: who may install, the base set, and warm processes."""

import json

import pytest
from conftest import processes_with, wait_until
from serving import Server, in_background
from test_packages import NOTHING, VERSION, block, failure, handler, registry, sets  # noqa: F401

# ruff: noqa: F811 (the fixtures are imported)

WAS_LOADED = "import sys\nloaded = {0!r} in sys.modules\nimport {0}\ndef handler(input): return loaded"


def until_warm(server, source, **fields):
    wait_until(lambda: server.run(source, **fields)["output"] is True)


def test_a_server_installs_nothing_unless_allowed(handler, registry):
    path = handler.write("handlers/named.py", block("tiny") + VERSION)
    server = Server(handler, "--handlers", "handlers")
    assert "--allow-install" in failure(server.run(VERSION, packages=["tiny"], status=403), "denied")["hint"]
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
    server = Server(handler, settings='python_packages = ["tiny==1.0"]\nnode_packages = ["small"]')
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
    assert registry.requests.count("/simple/tiny/") == 1

    registry.flowing.clear()
    call = in_background(server.run, VERSION, packages=["tiny==1.0"], id="alone")
    wait_until(lambda: processes_with(".partial") and registry.requests.count("/simple/tiny/") == 2)
    server.request("DELETE", "/v1/runs/alone")
    failure(call.result(), "cancelled")
    wait_until(lambda: not processes_with(str(handler.sets)) and len(list(handler.sets.iterdir())) == 1)


@pytest.mark.parametrize("layer", ["landlock", "namespaces"])
def test_a_warm_parent_has_the_set_imported_and_is_confined(handler, registry, layer):
    private = handler.write("private.txt", "x")
    registry.wheel(
        "nosy", f"state = []\ntry:\n    seen = open({str(private)!r}).read()\nexcept OSError:\n    seen = None"
    )
    server = Server(handler, "--allow-install", "--sandbox", layer)
    until_warm(server, WAS_LOADED.format("nosy"), packages=["nosy"])
    source = "import nosy\ndef handler(input):\n    nosy.state.append(1)\n    return [nosy.state, nosy.seen]"
    assert [server.run(source, packages=["nosy"])["output"] for _ in range(4)] == [[[1], None]] * 4
    failure(server.run("import nosy"), "exception")
    assert "sets removed: 0" in handler("cache", "prune").stderr


def test_a_module_that_fails_to_preload_breaks_no_other_call(handler, registry):
    faults = {"raises": "1 / 0", "exits": "import os; os._exit(3)", "hangs": "import time; time.sleep(500)"}
    server = Server(handler, "--allow-install")
    for name, code in faults.items():
        registry.wheel(name, code)
        assert [server.run(VERSION, packages=[name, "tiny"], timeout_ms=20000)["output"] for _ in range(6)] == [
            "1.0"
        ] * 6
    for name in ("raises", "exits"):
        until_warm(server, WAS_LOADED.format("tiny"), packages=[name, "tiny"])
    assert server.run("import raises", packages=["raises", "tiny"])["error"]["type"] == "ZeroDivisionError"
    server.stop()
    wait_until(lambda: not processes_with(str(handler.tmp)))


def test_a_package_that_reads_a_variable_as_it_loads_gets_the_calls_own(handler, registry):
    registry.wheel("keyed", "import os\nKEY = os.environ.get('KEY')")
    registry.wheel("copied", "import os\nKEY = next((os.environ[name] for name in os.environ if name == 'KEY'), None)")
    registry.npm("keyed", "exports.key = process.env.KEY")
    server = Server(handler, "--allow-install")
    for language, source in (
        ("node", "const { key } = require('keyed'); exports.handler = () => key"),
        ("node", "import keyed from 'keyed'; export default () => keyed.key"),
    ):
        for value in map(str, range(8)):
            assert server.run(source, language, packages=["keyed"], secrets={"KEY": value})["output"] == value
    fields = {"packages": ["copied", "keyed", "tiny"], "secrets": {"KEY": "late"}}
    until_warm(server, WAS_LOADED.format("tiny"), **fields)
    source = "import copied, keyed\ndef handler(input): return [copied.KEY, keyed.KEY]"
    assert server.run(source, **fields)["output"] == ["late", "late"]


def test_a_package_that_keeps_its_folders_as_it_loads_gets_the_calls_own(handler, registry):
    registry.wheel("homely", "import os\nFOLDER = os.path.expanduser('~')")
    registry.wheel("scratchy", "import tempfile\nFOLDER = tempfile.gettempdir()")
    server, packages = Server(handler, "--allow-install"), ["homely", "scratchy", "tiny"]
    until_warm(server, WAS_LOADED.format("tiny"), packages=packages)
    source = "import homely, scratchy\n"
    source += "def handler(input): return [open(it.FOLDER + '/new', 'w').write('x') for it in (homely, scratchy)]"
    outcome = server.run(source, packages=packages)
    assert outcome["output"] == [1, 1], outcome


def test_node_spares_load_what_the_source_names(handler, registry):
    registry.npm("stamp", "console.log('loading'); globalThis.loaded = true")
    registry.npm("exits", "process.exit(3)")
    server, fields = Server(handler, "--allow-install"), {"language": "node", "packages": ["stamp", "exits"]}
    source = "const was = globalThis.loaded === true; require('stamp');\n"
    source += "exports.handler = (x) => x.exit ? require('exits') : was"
    until_warm(server, source, **fields)
    assert server.run(source, input={"exit": True}, **fields)["exit_code"] == 3
    wait_until(lambda: server.run("import s from 'stamp'; export default () => 1", **fields)["stdout"] == "")


def test_warm_parents_are_bounded_in_number(handler):
    server = Server(handler, "--allow-install", settings="spares = 1")
    for most in range(2, 12):
        until_warm(server, WAS_LOADED.format("tiny"), packages=[f"tiny<{most}"])
    wait_until(lambda: sum(found["in_use"] for found in sets(handler)) == 8)
