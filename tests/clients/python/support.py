"""What the tests of the installed client share. They need only the standard library, and write to their cwd."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from pathlib import Path

BINARY = Path(sys.executable).with_name("handler")
TOKEN = "a-token-for-the-python-client"
ECHO = "def handler(input): return input"
ASK = """def handler(input, context):
    try:
        return context.call("f", input)
    except context.HostFunctionError as error:
        return str(error)
"""
# Starts a process with the input on its command line, and then waits.
TREE = """import subprocess, time
def handler(marker):
    subprocess.Popen(["sh", "-c", "echo started; sleep 200; :", marker])
    time.sleep(200)
"""


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline, "still waiting"
        time.sleep(0.01)
    return value


def new_marker():
    return f"marker-{uuid.uuid4()}"


def alive(marker):
    count = 0
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            count += marker.encode() in path.read_bytes()
    return count


def children(pid="self"):
    """With the zombies."""
    found = set()
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found.update(map(int, path.read_text().split()))
    return found


def has_ended(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    return True


def folder(files=()):
    root = Path(tempfile.mkdtemp(dir=Path.cwd()))
    for name, contents in dict(files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return root


def in_thread(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


@contextlib.contextmanager
def server(*args, listen="127.0.0.1:0", data=None):
    """Gives the process and its address."""
    log = folder() / "log"
    with log.open("w") as sink:
        command = [BINARY, "serve", "--listen", listen, "--data", data or log.parent / "data", *args]
        process = subprocess.Popen(command, stderr=sink, env={**os.environ, "HANDLER_TOKEN": TOKEN})

    def address():
        assert process.poll() is None, log.read_text()
        lines = log.read_text().split("\n")[:-1]
        return next((json.loads(line)["address"] for line in lines if '"listening"' in line), None)

    try:
        yield process, wait_until(address)
    finally:
        process.terminate()
        process.wait()


@contextlib.contextmanager
def listener(serve):
    """Gives a port on loopback, whose connections `serve` gets."""

    def one(stream):
        with stream, contextlib.suppress(OSError):
            serve(stream)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                in_thread(one, listening.accept()[0])

    with socket.create_server(("127.0.0.1", 0)) as listening:
        thread = in_thread(accept)
        try:
            yield listening.getsockname()[1]
        finally:
            listening.shutdown(socket.SHUT_RDWR)
            thread.join()
