"""What only a remote session has: logging in, host keys and a connection to lose."""

import subprocess
import uuid

import pytest
from conftest import processes_with, wait_until
from serving import Server
from sessions import PASSWORD, Relay, Session, Sshd, keygen


@pytest.fixture(scope="module")
def sshd():
    sshd = Sshd()
    yield sshd
    sshd.close()


@pytest.fixture
def relay(sshd):
    relay = Relay(sshd.port)
    yield relay
    relay.close()


def test_each_way_to_log_in(handler, sshd):
    locked, rsa, socket = handler.root / "locked", handler.root / "rsa", handler.root / "agent"
    sshd.authorized.write_text(sshd.authorized.read_text() + keygen(locked, "ecdsa", "phrase") + keygen(rsa, "rsa"))
    keygen(handler.root / "stranger")
    handler.started.append(subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL))
    wait_until(socket.exists)
    env = {"SSH_AUTH_SOCK": socket, "RIGHT": PASSWORD, "WRONG": "guess", "PHRASE": "phrase"}
    subprocess.run(["ssh-add", "-q", handler.root / "stranger", rsa], check=True, **handler.options(env))
    working = {
        "locked": {"key": locked, "passphrase_env": "PHRASE"},
        "agent": {"key": None},
        "password": {"key": None, "password_env": "RIGHT"},
    }
    failing = {
        "the key was refused": {"key": handler.root / "stranger"},
        "cannot use the key": {"key": locked, "passphrase_env": "WRONG"},
        "only through an agent": {"key": rsa},
        "the password was refused": {"key": None, "password_env": "WRONG"},
    }
    settings = "".join(sshd.settings(f'"{name}"', **changes) for name, changes in (working | failing).items())
    server = Server(handler, settings=settings, env=env)
    for target in working:
        session = Session(server, ssh=target)
        status = session.start()
        assert (status["confined"], status["protections"]) == (False, [])
        assert session.run("echo $USER $FROM_PROFILE ${SSH_AUTH_SOCK-none}") == "tester yes none\n"
    for cause in failing:
        # The message starts with the target's name, which here is the cause too.
        assert Session(server, ssh=cause).start(503)["error"]["message"].count(cause) == 2


def test_host_keys(handler, sshd):
    name, (ours, other_kind) = f"[127.0.0.1]:{sshd.port}", sshd.host_keys.values()
    files = {
        "plain": (f"# note\n\nelsewhere,{name} {ours}", None),
        "hashed": (f"{name} {ours}", None),
        "ecdsa": (f"{name} {other_kind}", None),
        "unknown": (f"127.0.0.1 {ours}", "is not in"),
        "negated": (f"*,!{name} {ours}", "is not in"),
        "changed": (f"{name} {keygen(handler.root / 'impostor')}", "has changed"),
        "revoked": (f"{name} {ours}@revoked * {ours}", "is revoked"),
    }
    settings = "".join(sshd.settings(name, known_hosts=handler.write(name, text)) for name, (text, _) in files.items())
    subprocess.run(["ssh-keygen", "-H", "-f", handler.cwd / "hashed"], check=True, capture_output=True)
    assert (handler.cwd / "hashed").read_text().startswith("|1|")
    server = Server(handler, settings=settings)
    for target, (_, cause) in files.items():
        answer = Session(server, ssh=target).start(403 if cause else 200)
        assert cause in answer["error"]["message"] if cause else answer["state"] == "running"


def test_a_changed_target_replaces_the_session(handler, sshd):
    session = Session(Server(handler, settings=sshd.settings()))
    session.run("here=1")
    assert session.start(ssh="box")["ssh"] == "box"
    assert session.run("echo ${here-gone} $USER") == "gone tester\n"


def test_a_lost_connection_is_ended_and_leaves_nothing_behind(handler, sshd, relay):
    session = Session(Server(handler, settings=sshd.settings(port=relay.port)), ssh="box")
    session.start()
    marker, folder = f"6{uuid.uuid4().int % 10**9}", session.run("echo $__handler_folder").strip()
    session.begin(f"nohup sleep {marker} >/dev/null 2>&1 & echo started; sleep 100")
    wait_until(lambda: processes_with(f"sleep\0{marker}"))
    relay.cut()
    reply = session.output()
    assert (reply["state"], reply["exit_code"], reply["reason"]) == ("ended", None, "the connection was lost")
    wait_until(lambda: not processes_with(f"sleep\0{marker}"))
    assert session.run(f"while [[ -d {folder} ]]; do sleep 0.1; done; echo $USER") == "tester\n"


def test_the_cli_runs_nothing_in_a_new_shell_before_it_has_told_of_the_loss(handler, sshd, relay):
    server = Server(handler, settings=sshd.settings(port=relay.port))
    command = ["session", "exec", "far", "--ssh", "box"]
    assert handler(*command, "kept=yes").returncode == 0
    assert handler(*command, "echo $kept $USER").stdout == "yes tester\n"
    relay.cut()
    wait_until(lambda: server.get("/v1/sessions").json["sessions"][0]["state"] == "done")
    told = handler(*command, "echo ran")
    assert (told.returncode, told.stdout) == (3, "") and "the connection was lost" in told.stderr
    assert handler(*command, "echo ${kept-fresh} $USER").stdout == "fresh tester\n"


def test_keepalives_notice_a_silent_connection(handler, sshd, relay):
    session = Session(Server(handler, settings=sshd.settings(port=relay.port, keepalive="1s")), ssh="box")
    session.start()
    relay.flowing.clear()
    assert session.wait_until_done()["reason"] == "the connection was lost"


def test_a_cancel_in_mid_send_runs_nothing_and_blocks_nobody(handler, sshd, relay):
    server = Server(handler, settings=sshd.settings(port=relay.port))
    session = Session(server, ssh="box")
    session.start()
    relay.flowing.clear()
    code = "touch ~/half\n" + "# padding\n" * 400_000
    connection = server.send("POST", session.path + "/exec", {"action": "terminal", "code": code})
    assert relay.holding.wait(30)
    assert Session(server).run("echo free") == "free\n"
    connection.close()
    assert "cancelled while it was being sent" in session.wait_until_done()["reason"]
    relay.flowing.set()
    assert session.run("sleep 1; ls ~/half 2>/dev/null", exit_code=2) == ""


def test_a_target_that_does_not_answer(handler, sshd, relay):
    relay.flowing.clear()
    session = Session(Server(handler, settings=sshd.settings(port=relay.port, connect_timeout="500ms")), ssh="box")
    assert "no answer within 500ms" in session.start(503)["error"]["message"]
    session.call("POST", "/exec", {"action": "terminal", "code": "echo never local"}, 503)


def test_incomplete_settings_stop_the_server(handler, sshd):
    for changes, cause in [({"user": None}, "needs a host and a user"), ({"password_env": "UNSET"}, "is not set")]:
        handler.user_settings(sshd.settings(**changes))
        done = handler("serve", "--listen", "127.0.0.1:0")
        assert done.returncode == 2 and cause in done.stderr
