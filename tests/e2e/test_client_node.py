"""The TypeScript client, as an installed package. The programs that use it are in tests/clients/node."""

import json
import os
import re
import shutil
import signal
import subprocess
import tarfile
import tomllib
import uuid

import pytest
import tenants
from conftest import ROOT, SYSTEM_PATH, TOOLS, children, processes_with, tool, wait_until
from manual import blocks
from serving import Server
from temporal_service import certify

NODES = ["node-oldest", "node-newest"]
TRANSPORTS = ["private", "server"]
ONE_CALL = """
const { Host } = require("handler-host");
const { SERVER_URL: url, SERVER_TOKEN: token } = process.env;
Promise.resolve(url ? Host.connect({ url, token }) : Host.start())
  .then((host) => host.call("def handler(n): return n + 1", 1, { language: "python" }))
  .then(console.log, (error) => console.log(error.hint));
"""


class App:
    """A folder outside the checkout, in which programs run with only the installed `handler` to find."""

    def __init__(self, runner):
        self.runner = runner
        runner.env["PATH"] = f"{tool('python-recent', 'python3').parent}:{tool('node-recent', 'node').parent}"
        runner.env["PATH"] += ":/usr/bin:/bin"
        runner.write("package.json", "{}")

    def start(self, *command, server=None, env=None, **options):
        address = {"SERVER_URL": server.url, "SERVER_TOKEN": server.token} if server else {}
        process = subprocess.Popen(command, **self.runner.options(env=address | (env or {}), **options))
        self.runner.started.append(process)
        return process

    def run(self, *command, **options):
        process = self.start(*command, **options)
        stdout, stderr = process.communicate(timeout=200)
        assert process.returncode == 0, stdout + stderr
        return stdout

    def install(self, *args):
        self.run("npm", "install", "--offline", "--no-audit", "--no-fund", *args)


@pytest.fixture(scope="module")
def tarballs(make_module_handler, binary):
    """The client's and the platform's."""
    folder = make_module_handler().cwd
    subprocess.run(["strip", "-o", folder / "handler", binary], check=True)
    command = [ROOT / "clients/build", "--binary", folder / "handler", "--out", folder / "dist", "node"]
    path = f"{tool('node-recent', 'node').parent}:{SYSTEM_PATH}"
    subprocess.run(command, env=os.environ | {"PATH": path}, check=True)
    client, platform = sorted((folder / "dist").iterdir())
    return client, platform


@pytest.fixture(scope="module")
def app(make_module_handler, tarballs):
    app = App(make_module_handler())
    app.install(*tarballs)
    shutil.copytree(ROOT / "tests/clients/node", app.runner.cwd, dirs_exist_ok=True)
    app.runner.write("steps/double.py", "def handler(n: int): return 2 * n")
    app.runner.mkdir("granted")
    app.runner.env["PLUGIN"] = shutil.copy(TOOLS / "plugins/invoice.wasm", app.runner.cwd)
    certify(app.runner.cwd, "authority")
    certify(app.runner.cwd, "localhost", "authority")
    return app


@pytest.fixture(scope="module")
def server(make_module_handler, app):
    steps, granted = app.runner.cwd / "steps", app.runner.cwd / "granted"
    settings = f'[grantable]\nread = ["{steps}"]\nwrite = ["{granted}"]'
    return Server(make_module_handler(), "--handlers", steps, "--allow-reuse", settings=settings)


@pytest.fixture(params=NODES)
def node(request):
    return tool(request.param, "node")


@pytest.fixture(params=TRANSPORTS)
def server_or_none(request):
    return request.getfixturevalue("server") if request.param == "server" else None


def assert_all_passed(report):
    assert re.search(r"^# pass [1-9]\d*\n# fail 0\n# cancelled 0\n# skipped 0$", report, re.M), report


def test_calls(app, node, server_or_none):
    assert_all_passed(app.run(node, "--test-reporter=tap", "calls.mjs", server=server_or_none))


def test_cells(app, node, server_or_none):
    assert_all_passed(app.run(node, "--test-reporter=tap", "cells.mjs", server=server_or_none))


def test_faults(app, node, server):
    path = f"{app.runner.cwd}/node_modules/.bin:{app.runner.env['PATH']}"
    assert_all_passed(app.run(node, "--test-reporter=tap", "faults.mjs", server=server, env={"PATH": path}))


def test_runs(app, node, handler):
    server = tenants.start(handler, "--handlers", app.runner.cwd / "steps", acme="")
    env = {"ACME_TOKEN": tenants.token_of("acme"), "SOCKET": handler.root / "socket"}
    assert_all_passed(app.run(node, "--test-reporter=tap", "runs.mjs", server=server, env=env))


def test_a_call_keeps_the_process_alive_and_an_idle_host_does_not(app, node, server_or_none):
    assert app.run(node, "-e", ONE_CALL, server=server_or_none) == "2\n"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "sigkill"])
def test_the_end_of_the_program_kills_its_calls(app, node, server_or_none, ending):
    mark = str(uuid.uuid4())
    program = app.start(node, "waits.mjs", mark, server=server_or_none, process_group=0)
    wait_until(lambda: set(processes_with(mark)) - {program.pid, *children(program.pid)})
    hosts = children(program.pid)
    assert [os.getpgid(pid) == pid for pid in hosts] == ([] if server_or_none else [True])
    # A terminal signals the whole group.
    os.killpg(program.pid, ending)
    assert program.wait(30) == -ending
    wait_until(lambda: not processes_with(mark) and not set(hosts) & set(processes_with("--private")))


def test_a_call_outlasts_the_start_of_a_drain(app, node, handler):
    server = Server(handler, listen=f"unix:{handler.root}/socket")
    server.url = server.address
    program = app.start(node, "drains.mjs", server=server, stdin=subprocess.PIPE)
    assert program.stdout.readline() == "waiting\n"
    server.process.terminate()
    assert program.communicate("\n", timeout=60) == ("finished unavailable true false\n", "")
    assert server.process.wait(60) == 0


def test_the_manifests(app, tarballs, binary):
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    cpu = {"x86_64": "x64", "aarch64": "arm64"}[os.uname().machine]
    names = ["handler-host", f"handler-host-linux-{cpu}"]
    assert [path.name for path in tarballs] == [f"{name}-{version}.tgz" for name in names]
    folders = [app.runner.cwd / "node_modules" / name for name in names]
    client, platform = (json.loads((folder / "package.json").read_text()) for folder in folders)
    assert client["optionalDependencies"] == {names[1]: version}
    assert not {"scripts", "dependencies", "private"} & {*client, *platform}
    is_dynamic = b"INTERP" in subprocess.check_output(["readelf", "--program-headers", binary])
    assert [platform["os"], platform["cpu"], platform.get("libc")] == [
        ["linux"],
        [cpu],
        ["glibc"] if is_dynamic else None,
    ]
    assert all((folder / "LICENSE").read_text() == (ROOT / "LICENSE").read_text() for folder in folders)
    with tarfile.open(tarballs[0]) as archive:
        assert all(re.fullmatch(r"package/(LICENSE|package.json|dist/.*\.(js|d\.ts))", n) for n in archive.getnames())


def test_pack_refuses_what_is_no_program(handler):
    done = subprocess.run([ROOT / "clients/node/pack", ROOT / "LICENSE", "out"], check=False, **handler.options())
    assert (done.returncode, "not a Linux program" in done.stderr) == (1, True)


def test_a_global_install_has_the_command_and_finds_its_binary(handler, tarballs):
    app, prefix = App(handler), handler.root / "prefix"
    app.install("--global", "--prefix", prefix, *tarballs)
    assert app.run("node", "-e", ONE_CALL, env={"NODE_PATH": prefix / "lib/node_modules"}) == "2\n"
    handler.binary = prefix / "bin/handler"
    assert handler("run", "--lang", "python", "-e", "def handler(n): return n + 1", input="1").stdout == "2\n"
    assert handler("--no-such-flag").returncode == 2
    assert Server(handler).stop() == 0


def test_the_client_alone_reaches_a_server_or_a_command_on_the_path(handler, tarballs, server, app):
    alone = App(handler)
    alone.install(tarballs[0])
    assert alone.run("node", "-e", ONE_CALL, server=server) == "2\n"
    assert alone.run("node", "-e", ONE_CALL).startswith("install the package handler-host-linux-")
    path = f"{app.runner.cwd}/node_modules/.bin:{handler.env['PATH']}"
    assert alone.run("node", "-e", ONE_CALL, env={"PATH": path}) == "2\n"


def test_a_consumer_compiles_against_the_declarations(app):
    shutil.copy(app.runner.cwd / "consumer.mts", app.runner.cwd / "consumer.cts")
    flags = ["--strict", "--exactOptionalPropertyTypes", "--module", "node16", "--target", "esnext"]
    flags += ["--outDir", "compiled"]
    app.run(ROOT / "node_modules/.bin/tsc", *flags, "consumer.mts", "consumer.cts")
    for program in ["compiled/consumer.mjs", "compiled/consumer.cjs"]:
        assert app.run(tool("node-newest", "node"), program) == "3 1.0\nthe host was closed\n"


@pytest.mark.parametrize("index", range(len(blocks("docs/clients/node.md", "js"))))
def test_an_example_prints_what_its_comment_says(app, server, index):
    _, text = blocks("docs/clients/node.md", "js")[index]
    (shown,) = re.findall(r"console\.log.* // (.*)", text)
    env = {"HANDLER_URL": server.url, "HANDLER_TOKEN": server.token}
    assert app.run("node", app.runner.write("example.mjs", text), env=env) == f"{shown}\n"
