"""However a call ends, no process or folder of it is left."""

import json
import signal
import subprocess
import uuid

import pytest
from conftest import processes_with, wait_until
from sandboxes import BOTH, LANDLOCK, NAMESPACES, OFF, fixture_over

sandbox = fixture_over([BOTH, NAMESPACES, LANDLOCK, OFF])

# Starts a plain child, one in its own session, a double-forked one and one that ignores TERM, each with the marker in
# its command line. It then waits for a file, so that the test sees them alive first.
BROOD = """
import os, subprocess, sys, time
def handler(input):
    marker, go = input
    nap = ["sh", "-c", "sleep 300; :", marker]
    subprocess.Popen(nap)
    subprocess.Popen(nap, start_new_session=True)
    subprocess.run(["setsid", "--fork", *nap])
    subprocess.Popen(["sh", "-c", "trap '' TERM HUP; sleep 300; :", marker], start_new_session=True)
    os.makedirs("closed/inner")
    os.chmod("closed", 0)
    while not os.path.exists(go):
        time.sleep(0.01)
    if open(go).read() == "exit":
        os._exit(3)
"""


@pytest.mark.parametrize("ending", ["return", "exit", "interrupt", "host-killed"])
def test_every_descendant_dies(sandbox, ending):
    handler, marker = sandbox.handler, uuid.uuid4().hex
    shared = handler.mkdir("shared")
    process = handler.start(*sandbox.arguments(BROOD, "--read", shared), stdin=subprocess.PIPE, env=sandbox.env())
    process.stdin.write(json.dumps([marker, str(shared / "go")]) + "\n")
    process.stdin.close()
    wait_until(lambda: len(processes_with(marker)) >= 4)
    if ending in ("return", "exit"):
        handler.write("shared/partial", ending).rename(shared / "go")
    else:
        process.send_signal(signal.SIGINT if ending == "interrupt" else signal.SIGKILL)
    assert process.wait(30) == {"return": 0, "exit": 1, "interrupt": 130, "host-killed": -9}[ending]
    if ending == "host-killed":
        wait_until(lambda: not processes_with(marker) and not any(handler.tmp.iterdir()))
    # The command waits for its supervisor, whose children all have the scratch root in their command lines.
    assert processes_with(marker) == processes_with(str(handler.tmp)) == []
    assert list(handler.tmp.iterdir()) == []


def test_a_timeout_kills_processes_that_keep_forking_away(sandbox):
    source = """
import os, time
def handler(input):
    log = os.open(input, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    if os.fork() == 0:
        for _ in range(20000):
            os.setsid()
            os.write(log, b".")
            if os.fork():
                break
        os._exit(0)
    time.sleep(300)
"""
    log = sandbox.handler.mkdir("shared") / "log"
    outcome = sandbox.outcome(source, "--write", log.parent, "--timeout", "1s", given=str(log))
    assert outcome["error"]["kind"] == "timeout", outcome
    assert processes_with(str(sandbox.handler.tmp)) == []
    assert 0 < log.stat().st_size < 20000


def test_a_scratch_folder_of_any_depth_is_removed_without_following_links(handler_as_each_user):
    precious = handler_as_each_user.write("precious/f", "kept")
    source = f"""
import os
def handler(input):
    os.chdir(os.environ["TMPDIR"])
    os.symlink({str(precious.parent)!r}, "link")
    for _ in range(3000):
        os.mkdir("deep")
        os.chdir("deep")
"""
    outcome = handler_as_each_user.python(source)
    assert outcome["ok"] or outcome["error"]["type"] == "ScratchLimit", outcome
    assert list(handler_as_each_user.tmp.iterdir()) == []
    assert precious.read_text() == "kept"
