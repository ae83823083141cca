"""A local session's sandbox, toolchains and limits, and the routes' refusals."""

import os
import shutil
import subprocess
import time
import uuid
from pathlib import Path

import pytest
from conftest import LAYERS, processes_with, wait_until
from serving import Server, in_background
from sessions import Session

PROJECT = {
    "Cargo.toml": '[package]\nname = "demo"\nversion = "0.1.0"\nedition = "2021"\n',
    "src/lib.rs": "pub fn answer() -> u8 { 41 }\n#[test] fn works() { assert_eq!(answer(), 42) }\n",
    "package.json": '{"name": "demo", "scripts": {"build": "cp a.js built.js", "test": "node built.js"}}',
    "a.js": "console.log('npm says', 6 * 7)",
    "serve.js": "require('http').createServer((_, r) => r.end('served')).listen(8080, () => console.log('up'))",
    ".gitignore": "target\nbuilt.js\n",
}


@pytest.mark.parametrize("layer", ["auto", "landlock"])
def test_work_in_a_checkout(handler, layer):
    for name, text in PROJECT.items():
        handler.write(name, text)
    handler.write(
        handler.home / ".gitconfig", '[user]\nname = Ada \\"L\\" King\nemail = ada@example.com\n[x]\ntoken = t'
    )
    subprocess.run(["git", "init", "-q"], check=True, **handler.options())
    cargo = shutil.which("cargo")
    assert cargo, "cargo is not on PATH"
    env = {"PATH": f"{Path(cargo).parent}:{handler.env['PATH']}"}
    env["RUSTUP_HOME"] = os.environ.get("RUSTUP_HOME", Path.home() / ".rustup")
    session = Session(Server(handler, "--workspace", handler.cwd, "--sandbox", layer, env=env))

    assert session.run("pwd") == f"{handler.cwd}\n"
    assert "1 passed" in session.run("sed -i s/41/42/ src/lib.rs && cargo build && cargo test --lib")
    assert "npm says 42" in session.run("npm run build && npm test")
    if layer == "auto":
        session.read_until("up", session.run("node serve.js &"))
        assert session.run("await (await fetch('http://127.0.0.1:8080')).text()", "nodejs") == "served\n"
    session.run("git add -A && git commit -qm fix && ! git config x.token")
    log = subprocess.run(["git", "log", "--format=%an %ae %s"], check=True, **handler.options())
    assert log.stdout == 'Ada "L" King ada@example.com fix\n'
    assert session.run("git config user.name Local && git config user.name") == "Local\n"


@pytest.mark.parametrize("layer", LAYERS)
def test_toolchains_are_readable_and_nothing_beside_them(handler_as_each_user, layer):
    handler = handler_as_each_user
    home, workspace = handler.home, handler.mkdir("workspace")
    for program in [".cargo/bin/cargo", "bin/mine", ".local/share/pipx/tool/bin/tool"]:
        handler.write(home / program, "#!/bin/sh\necho ran").chmod(0o755)
    handler.mkdir(home / ".local/bin").joinpath("tool").symlink_to(home / ".local/share/pipx/tool/bin/tool")
    names = [".cargo/credentials.toml", ".npmrc", ".ssh/id", "lib/notes", ".local/share/keyrings/login"]
    private = [handler.write(home / name, "private") for name in names]
    (workspace / "bin").symlink_to(home / ".ssh")
    path = f"{home}/.cargo/bin:{home}/bin:{home}/.local/bin:{home}:{workspace}/bin:{handler.env['PATH']}"
    server = Server(
        handler, "--sandbox", layer, "--workspace", workspace, env={"PATH": path, "OTHER": "x", "USER": "ada"}
    )
    session = Session(server)

    assert session.run("cargo; mine; tool; echo ${OTHER-unset} $USER >/dev/tty") == "ran\nran\nran\nunset ada\n"
    for file in [*private, handler.data / "sessions" / session.name / "output.log"]:
        assert file.exists()
        session.run(f"cat {file}", exit_code=1)
    session.run(f"touch {home}/bin/new", exit_code=1)
    assert {"files", "network", "kill_tree"} <= set(session.status()["protections"])
    assert session.exec("head -1")["state"] == "waiting_for_input"
    session.input(signal="TERM")
    assert session.output()["exit_code"] == 143


def test_an_activated_environment_is_used_by_the_python_action(handler):
    session = Session(Server(handler))
    session.run("python3 -m venv --without-pip env && . env/bin/activate")
    assert session.run("import sys; sys.prefix.endswith('/env')", "python") == "True\n"


def test_the_deadline_does_not_apply_and_the_memory_limit_does(handler):
    session = Session(Server(handler, "--timeout", "500ms", "--memory", "128MiB"))
    assert session.run("sleep 1; echo alive") == "alive\n"
    reply = session.exec("import time; held = b'x' * (600 << 20); time.sleep(50)", "python")
    assert reply["state"] == "ended" and reply["reason"].startswith("memory_limit")


def test_each_configured_wait(handler):
    settings = '[sessions]\nrun_first_output = "1s"\nrun_between_outputs = "2s"\nrun_total = "3s"\noutput_total = "1s"'
    server = Server(handler, settings=settings)
    codes = {1: "sleep 100", 2: "echo a; sleep 100", 3: "while sleep 0.1; do echo a; done"}

    def timed(code):
        session = Session(server)
        session.start()
        began = time.monotonic()
        return session.exec(code, wait_ms=None)["state"], time.monotonic() - began, session.output(None)["state"]

    for least, future in [(least, in_background(timed, code)) for least, code in codes.items()]:
        state, took, later = future.result()
        assert (state, later) == ("running", "running") and least <= took < 14


def test_sessions_are_capped_and_expire_when_idle(handler):
    server = Server(handler, settings='[sessions]\nmax = 3\nidle_timeout = "2s"')
    working, asking, idle, extra = (Session(server) for _ in range(4))
    working.begin("echo started; sleep 100")
    held = [asking.events(), idle.events()]
    asking.begin("echo started; read -r")
    idle.start()
    assert extra.start(429)["error"]["kind"] == "overloaded"
    for events in held:
        next(events)
        events.close()
    assert idle.wait_until_done()["reason"] == asking.wait_until_done()["reason"] == "it was idle for 2s"
    assert working.status()["state"] == extra.start()["state"] == "running"


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_nothing_outlives_the_server(handler, how):
    session, marker = Session(Server(handler)), f"7{uuid.uuid4().int % 10**9}"
    session.run(f"setsid -f sleep {marker}")
    events = session.events()
    wait_until(lambda: processes_with(f"sleep\0{marker}"))
    getattr(session.server.process, how)()
    session.server.process.wait(60)
    wait_until(lambda: not processes_with(f"sleep\0{marker}") and not handler.leftovers())
    if how == "terminate":
        assert list(events)[-1][1]["reason"] == "the host shut down"


@pytest.mark.parametrize("settings", ["allow_exec = false", "sessions.max = 0", 'grantable.runtimes = ["wasi"]'])
def test_settings_can_refuse_sessions(handler, settings):
    session = Session(Server(handler, settings=settings))
    assert session.start(403)["error"]["kind"] == "denied"
    for action in ["terminal", "reset"]:
        session.call("POST", "/exec", {"action": action, "code": ""}, 403)


def test_bad_requests_are_refused_with_their_cause(handler):
    server = Server(handler)
    for method, path, body, status, cause in [
        ("PUT", "..%2Fx", {}, 400, "cannot be the name"),
        ("GET", "%2E%2E/lines", None, 400, "cannot be the name"),
        ("PUT", "a", {"mirror": "../x"}, 400, "cannot be the name"),
        ("PUT", "a", {"ssh": "elsewhere"}, 400, "no SSH target"),
        ("PUT", "a", {"comand": "x"}, 400, "unknown field `comand`"),
        ("PUT", "a", {"force": "yes"}, 400, "force: invalid type"),
        ("PUT", "a", [], 400, "JSON object"),
        ("POST", "a/exec", {"action": "ruby"}, 400, "unknown variant `ruby`"),
        ("POST", "a/exec", {"action": "terminal"}, 400, "needs `code`"),
        ("POST", "a/exec", {"action": "terminal", "code": "a\0b"}, 400, "NUL"),
        ("POST", "a/exec", {"action": "terminal", "code": "#" * (5 << 20)}, 400, "longer than"),
        ("POST", "a/input", {"data": "x", "signal": "INT"}, 400, "exactly one"),
        ("POST", "a/input", {"signal": "NOPE"}, 400, "unknown signal"),
        ("POST", "a/input", {"data": "x"}, 404, "no session"),
        ("GET", "a/lines?limit=x", None, 400, "limit"),
        ("GET", "a/events?after=x", None, 400, "after"),
        ("GET", "a/lines", None, 404, "no session"),
        ("GET", "a", None, 404, "no session"),
        ("DELETE", "a", None, 404, "no session"),
    ]:
        response = server.request(method, f"/v1/sessions/{path}", body)
        assert response.status == status and cause in response.json["error"]["message"], (path, response.raw)
    assert server.get("/v1/sessions").json == {"sessions": []}
    assert server.request("GET", "/v1/sessions", headers={"Authorization": None}).status == 401
    assert not (handler.data / "sessions").exists()
