"""`handler session`."""

import json
import os
import pty
import select
import signal
import termios

import pytest
from conftest import wait_until
from serving import Server
from sessions import Session


@pytest.fixture
def server(handler):
    return Server(handler)


def test_commands_from_a_script(handler, server):
    def session(*args, code=0, **options):
        done = handler("session", *args, **options)
        assert done.returncode == code, done.stderr
        return done

    assert session("exec", "1", "export N=6; echo one; (exit 9)", code=9).stdout == "one\n"
    assert session("exec", "1", "--lang", "python", input="import os\nint(os.environ['N']) * 7").stdout == "42\n"
    asked = session("exec", "1", "read -rp 'Name? ' name; echo hi $name", code=124)
    assert asked.stdout == "Name? " and "waiting for input" in asked.stderr
    assert "is busy" in session("exec", "1", "true", code=3).stderr
    assert session("list").stdout.split("\n")[1].split() == ["1", "running", "(busy)", "local", "yes", "(shell)"]
    session("input", "1", "Ada")
    assert session("output", "1").stdout == "Ada\nhi Ada\n"
    session("log", "1", "--append", "a note")
    assert session("log", "1").stdout == "one\n42\nName? Ada\nhi Ada\na note\n"
    assert session("log", "1", "--offset", "-2", "--limit", "1").stdout == "hi Ada\n"
    session("input", "1", "--resize", "70x20")
    assert json.loads(session("exec", "1", "stty size", "--json").stdout)["output"] == "20 70\n"
    assert "still running" in session("exec", "1", "sleep 100", "--wait", "100ms", code=124).stderr
    session("reset", "1")
    assert session("exec", "1", input="\ufeffif true; then\r\necho é\r\nfi\r\n".encode()).stdout == "é\n".encode()
    session("log", "1", "--clear")
    session("exec", "1", "seq 250000 ${N-}")
    assert session("log", "1").stdout.split() == [str(number) for number in range(1, 250_001)]
    assert json.loads(session("stop", "1", "--json").stdout)["state"] == "done"
    session("start", "job", "echo built; exit 3")
    assert session("output", "job", code=3).stdout == "built\n"
    assert "cannot be the name" in session("exec", "a/b?c", "true", code=2).stderr
    assert "needs a terminal" in session("attach", "1", code=2).stderr


def test_without_a_server(handler):
    done = handler("session", "list")
    assert done.returncode == 3 and "handler serve" in done.stderr


def test_attach(handler, server):
    session = Session(server)
    session.run("kept=6; echo earlier")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    before, shown = termios.tcgetattr(theirs), bytearray()

    def expect(text):
        def seen():
            while select.select([ours], [], [], 0)[0]:
                shown.extend(os.read(ours, 65536))
            return text.encode() in shown

        wait_until(seen)

    def attach():
        shown.clear()
        process = handler.start("session", "attach", session.name, stdin=theirs, stdout=theirs, stderr=theirs)
        wait_until(lambda: termios.tcgetattr(theirs) != before)
        return process

    process = attach()
    expect("earlier")
    os.write(ours, rb"printf '\e]52;c;eA==\a'; echo $((kept * 7)); stty size" + b"\r")
    expect("42\r\n24 100")
    assert b"\x1b]52" not in shown
    termios.tcsetwinsize(theirs, (30, 90))
    process.send_signal(signal.SIGWINCH)
    wait_until(lambda: "30 90" in session.exec("stty size")["output"])
    expect("30 90")
    os.write(ours, b"\x1d")
    assert process.wait(30) == 0 and termios.tcgetattr(theirs) == before
    assert session.run("echo $kept").endswith("6\n")

    process = attach()
    os.write(ours, b"exit 7\r")
    assert process.wait(30) == 7 and termios.tcgetattr(theirs) == before
    os.close(ours)
    os.close(theirs)
