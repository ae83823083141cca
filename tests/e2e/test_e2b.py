"""Runs the tests of tests/e2b, which use E2B's real SDKs, with the oldest supported versions and the newest."""

import contextlib
import re
import shutil
import socket
import subprocess

import pytest
from conftest import ROOT, TOOLS, tool
from serving import Server

SECRET = "a-secret-of-the-operators"
SETTINGS = """
net = ["{0}"]
secret = ["A_SECRET"]
[grantable]
net = ["{1}"]
[serve]
max_body = "4MiB"
[e2b]
templates = ["small"]
max_timeout = "1h"
[profiles.small]
memory = "200MiB"
env = ["KIND=small"]
[profiles.unlisted]
env = ["KIND=unlisted"]
"""


@pytest.fixture(scope="module")
def server(make_module_handler):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        peers = [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]
        server = Server(make_module_handler(), settings=SETTINGS.format(*peers), env={"A_SECRET": SECRET})
        server.peers = " ".join(peers)
        yield server


def run(server, age, *command, cwd):
    pinned = re.search(rf"e2b-{age} pip e2b==(\S+)", (ROOT / "tests/e2b-packages.txt").read_text())[1]
    env = {
        "E2B_DOMAIN": "localhost",
        "E2B_API_URL": server.url,
        "E2B_SANDBOX_URL": server.url,
        # Only the older SDKs insist on the prefix.
        "E2B_API_KEY": ("e2b_" if age == "oldest" else "") + server.token,
        "SDK_AGE": age,
        "SDK_VERSION": pinned,
        "PEERS": server.peers,
        "A_SECRET": SECRET,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        # The SDKs write times in the local zone.
        "TZ": "XYZ-5:30",
    }
    done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=280, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert SECRET not in server.log_file.read_text()
    return done.stdout


@pytest.mark.parametrize("age", ["oldest", "newest"])
def test_python(server, age, tmp_path):
    folder = shutil.copytree(ROOT / "tests/e2b", tmp_path / "suite")
    said = run(server, age, tool(f"e2b-{age}", "python"), "-m", "pytest", "-q", "--tb=short", cwd=folder)
    assert re.search(r"^\d\d passed(, \d+ warnings?)? in", said, re.M), said


@pytest.mark.parametrize("age", ["oldest", "newest"])
def test_javascript(server, age, tmp_path):
    shutil.copy(ROOT / "tests/e2b/sdk.mjs", tmp_path)
    (tmp_path / "node_modules").symlink_to(TOOLS / f"e2b-{age}/node_modules")
    # The SDK leaves a timer of a minute behind each request that fails.
    flags = ["--test-reporter=tap", "--test-force-exit"]
    said = run(server, age, tool("node-recent", "node"), *flags, "sdk.mjs", cwd=tmp_path)
    assert re.search(r"^# pass \d\d\n# fail 0\n# cancelled 0\n# skipped 0$", said, re.M), said
