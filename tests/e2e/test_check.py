"""`handler check`."""

import json
import subprocess

import pytest
from conftest import LAYERS

ECHO = "def handler(input): return input"


def check(handler, *args, **options):
    done = handler("check", "--json", *args, **options)
    report = json.loads(done.stdout)
    assert list(report) == ["ok", "checks", "protections"]
    assert done.returncode == (0 if report["ok"] else 3)
    return report, {entry["name"]: entry for entry in report["checks"]}


@pytest.mark.parametrize("layer", LAYERS)
def test_it_promises_the_protections_that_a_call_gets(handler_as_each_user, layer):
    report, checks = check(handler_as_each_user, "--sandbox", layer)
    assert report["ok"], report
    assert {"temp_dir", "python", "node", "sandbox"} <= set(checks)
    assert report["protections"] == handler_as_each_user.python(ECHO, "--sandbox", layer)["protections"]


def test_it_gives_the_interpreters_version(handler, python):
    version = subprocess.check_output([python, "--version"], text=True).split()[1]
    _, checks = check(handler, "PY", "--python", python)
    assert version in checks["python"]["detail"] and "node" not in checks


def test_a_bare_sidecar_gets_every_cause_and_fix_at_once(handler):
    bare = dict.fromkeys(handler.env) | {"PATH": "", "TMPDIR": "/no/such/folder"}
    _, checks = check(handler, env=bare)
    for name in ["temp_dir", "python", "node"]:
        assert not checks[name]["ok"] and checks[name]["hint"]
    assert "/no/such/folder" in checks["temp_dir"]["detail"]
    shown = handler("check", env=bare).stdout
    assert shown.count("FAIL") >= 3 and shown.count("hint: ") >= 3


@pytest.mark.parametrize(
    ("env", "works"),
    [
        ({"HOME": None, "XDG_CACHE_HOME": None, "XDG_CONFIG_HOME": None, "XDG_DATA_HOME": None}, True),
        ({"XDG_CACHE_HOME": "/proc/no-cache"}, True),
        ({"TMPDIR": "/no/such/folder"}, False),
        ({"PATH": ""}, False),
        ({"HANDLER_PYTHON": "/bin/false"}, False),
        ({"HANDLER_SANDBOX": "landlock", "HANDLER_LANDLOCK_ABI": "0"}, False),
        ({"HANDLER_SANDBOX": "off", "HANDLER_REQUIRE": "files"}, False),
        ({"HANDLER_CONFIG": "gone.toml"}, False),
        ({"HANDLER_ALLOW_EXEC": "false"}, False),
    ],
    ids=str,
)
def test_it_agrees_with_a_real_call(handler, env, works):
    assert check(handler, "python", env=env)[0]["ok"] == handler.python(ECHO, env=env)["ok"] == works


def test_an_unknown_language_is_a_usage_error(handler):
    done = handler("check", "python", "cobol")
    assert (done.returncode, done.stdout) == (2, "")
    assert "cobol" in done.stderr
