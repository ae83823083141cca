"""Commands and terminals."""

import e2b
import pytest
from conftest import IS_NEWEST, until


def pids(box):
    return [process.pid for process in box.commands.list()]


def test_run(box):
    done = box.commands.run("echo $FROM_CREATE $OWN $PWD $HOME; echo é >&2", envs={"OWN": "2"}, cwd="/tmp", user="user")
    assert (done.stdout, done.stderr, done.exit_code) == ("1 2 /tmp /home/user\n", "é\n", 0)
    assert box.commands.run("echo $A_SECRET").stdout == "***\n"
    assert box.commands.run("seq 300000").stdout == "".join(f"{n}\n" for n in range(1, 300001))
    with pytest.raises(e2b.CommandExitException) as failed:
        box.commands.run("echo out; exit 3")
    assert (failed.value.exit_code, failed.value.stdout) == (3, "out\n")
    with pytest.raises(e2b.InvalidArgumentException, match="/absent"):
        box.commands.run("true", cwd="/absent")


def test_no_character_is_split(box):
    # The oldest SDK decodes each piece of the output by itself.
    box.files.write("text", "é東🙂" * 50_000)
    assert set(box.commands.run("cat text").stdout) == set("é東🙂")
    assert set("".join(box.run_code("cat text", language="bash").logs.stdout)) == set("é東🙂")
    assert box.commands.run("head -c 4 text").stdout == "é\N{REPLACEMENT CHARACTER}"


def test_the_users_own_profile_is_read(box):
    box.files.write(".profile", "export GREETING=hello")
    assert box.commands.run("echo $GREETING; rm .profile").stdout == "hello\n"


def test_commands_cells_and_files_share_the_sandbox(box):
    box.run_code("open('/workspace/shared', 'w').write('one')")
    assert box.commands.run("cat /workspace/shared").stdout == box.files.read("/workspace/shared") == "one"
    server = box.commands.run("python3 -m http.server 8000 -b 127.0.0.1 -d /workspace", background=True)
    fetch = "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/shared').read().decode()"
    assert until(lambda: box.run_code(fetch).text) == "one"
    assert server.kill()


def test_a_background_command_outlives_its_stream(box):
    text = "read; head -c 20000000 /dev/zero; touch drained; read; read word; echo $word"
    first = box.commands.run(text, background=True, stdin=True)
    first.disconnect()
    box.commands.send_stdin(first.pid, "\n")
    until(lambda: box.files.exists("drained"))
    [listed] = [process for process in box.commands.list() if process.pid == first.pid]
    assert (listed.cmd, listed.args) == ("/bin/bash", ["-l", "-c", text])
    listeners = [box.commands.connect(first.pid) for _ in range(2)]
    box.commands.send_stdin(first.pid, "\nhello\n")
    assert [listener.wait().stdout.lstrip("\0") for listener in listeners] == ["hello\n"] * 2
    assert first.pid not in pids(box)
    with pytest.raises(e2b.NotFoundException):
        box.commands.connect(first.pid)


def test_kill(box):
    running = box.commands.run("sleep 200", background=True)
    assert (running.kill(), running.pid in pids(box), box.commands.kill(running.pid)) == (True, False, False)
    with pytest.raises(e2b.CommandExitException) as killed:
        running.wait()
    assert killed.value.exit_code == -1


def test_the_time_limit_kills_a_command(box):
    running = box.commands.run("sleep 200", background=True, timeout=1)
    with pytest.raises(e2b.TimeoutException):
        running.wait()
    until(lambda: running.pid not in pids(box))


def test_stdin(box):
    assert box.commands.run("cat").stdout == ""
    running = box.commands.run("cat" if IS_NEWEST else "head -n 1", background=True, stdin=True)
    box.commands.send_stdin(running.pid, "one\n")
    if IS_NEWEST:
        box.commands.stream_input(running.pid, ["two", b"\n"])
        running.close_stdin()
    assert running.wait().stdout == "one\n" + "two\n" * IS_NEWEST


def test_terminal(box):
    terminal, shown = box.pty.create(e2b.PtySize(rows=24, cols=80)), []
    box.pty.resize(terminal.pid, e2b.PtySize(rows=30, cols=100))
    terminal.disconnect()
    terminal = box.pty.connect(terminal.pid)
    box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    assert terminal.wait(on_pty=shown.append).exit_code == 0
    assert b"30 100\r\n" in b"".join(shown)
    assert box.pty.kill(box.pty.create(e2b.PtySize(rows=24, cols=80)).pid)
