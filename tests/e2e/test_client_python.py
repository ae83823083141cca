"""The Python client, as an installed package. The tests in tests/clients/python run inside its environments."""

import os
import platform
import re
import runpy
import struct
import subprocess
import sys
import tomllib
import zipfile

import pytest
from conftest import ROOT, TOOLS, tool
from manual import blocks
from registry import machines_own_registries
from serving import Server
from temporal_service import certify

SOURCE = ROOT / "clients/python"
INNER = ROOT / "tests/clients/python"
VERSION = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
FIRST_CALL = "import handler_host as h; print(h.Host().call('def handler(n): return n + 1', 1))"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), **{"capture_output": True, "text": True, **options}, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def inside(runner, *command, **options):
    return run(*command, **runner.options(**options), capture_output=False)


def pip_install(base, python, *args, env=None):
    command = [base, "-m", "pip", "--python", python, "install", "--no-index", "--no-compile", *args]
    run(*command, env={**os.environ, **(env or {})})


def new_environment(folder, name, wheel):
    base = tool(name, "python3")
    run(base, "-m", "venv", "--without-pip", folder)
    pip_install(base, folder / "bin/python", wheel)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def home(make_module_handler):
    return make_module_handler()


@pytest.fixture(scope="module")
def wheels(home):
    """The wheel with the binary, and the one without."""
    run("strip", "-o", home.cwd / "stripped", home.binary)
    before = set(SOURCE.rglob("*"))
    path = f"{os.path.dirname(sys.executable)}:{home.env['PATH']}"
    build = [ROOT / "clients/build", "--binary", home.cwd / "stripped", "--out", home.cwd / "dist", "python"]
    run(*build, env={**os.environ, "PATH": path})
    assert set(SOURCE.rglob("*")) == before
    [with_binary], [without] = (list(home.cwd.glob(f"dist/*{end}.whl")) for end in (platform.machine(), "-any"))
    return with_binary, without


@pytest.fixture(scope="module")
def oldest(home, wheels):
    return new_environment(home.cwd / "oldest", "python-oldest", wheels[0])


@pytest.fixture(scope="module")
def newest(home, wheels):
    return new_environment(home.cwd / "newest", "python-newest", wheels[0])


@pytest.mark.parametrize("environment", ["oldest", "newest"])
@pytest.mark.parametrize("module", sorted(path.stem for path in INNER.glob("test_*.py")))
def test_inside_an_environment(handler, request, environment, module):
    for name, authority in [("authority", None), ("localhost", "authority")]:
        certify(handler.cwd, name, authority)
    env = {"PYTHONPATH": INNER, "PLUGIN": TOOLS / "plugins/invoice.wasm"}
    python = request.getfixturevalue(environment)
    done = inside(handler, python, "-B", "-W", "error::ResourceWarning", "-m", "unittest", module, env=env)
    # Nothing else, such as a warning or the exception of a thread.
    assert re.fullmatch(r"\.+\n-+\nRan \d+ tests in \S+\n\nOK\n", done.stderr), done.stderr


def test_the_wheels_say_what_they_are(home, wheels):
    is_static = "INTERP" not in run("readelf", "--program-headers", home.binary).stdout
    assert ("manylinux" in wheels[0].name, "musllinux" in wheels[0].name) == (is_static, is_static)
    for wheel, scripts in zip(wheels, [[f"handler_host-{VERSION}.data/scripts/handler"], []], strict=True):
        assert wheel.name.startswith(f"handler_host-{VERSION}-py3-none-")
        with zipfile.ZipFile(wheel) as archive:
            about = f"handler_host-{VERSION}.dist-info"
            assert [name for name in archive.namelist() if ".data/" in name] == scripts
            assert "handler_host/py.typed" in archive.namelist()
            assert archive.read(f"{about}/licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()
            assert b"Requires-Dist" not in archive.read(f"{about}/METADATA")


def test_the_tag_is_read_from_the_binary(tmp_path):
    platform_tag = runpy.run_path(SOURCE / "platform_tag.py")["platform_tag"]

    def tag(machine, segment, start=b"\x7fELF\x02\x01"):
        (tmp_path / "elf").write_bytes(struct.pack("<18sH12xQ14xHH6xI52x", start, machine, 64, 56, 1, segment))
        return platform_tag(tmp_path / "elf")

    assert tag(183, 1) == "manylinux_2_17_aarch64.manylinux2014_aarch64.musllinux_1_1_aarch64"
    assert tag(62, 3) == "linux_x86_64"
    with pytest.raises(SystemExit, match="neither x86_64 nor aarch64"):
        tag(243, 1)
    with pytest.raises(SystemExit, match="not a 64-bit Linux program"):
        tag(62, 1, b"#!/bin/sh")


def test_the_command_is_installed(handler, oldest):
    assert VERSION in inside(handler, oldest.parent / "handler", "--version").stdout


@pytest.mark.parametrize("variable", ["PYTHONUSERBASE", "PYTHONPATH"])
def test_the_binary_is_found_outside_a_virtual_environment(handler, wheels, variable):
    python, env = tool("python-oldest", "python3"), {variable: str(handler.cwd / "packages")}
    place = ["--target", env[variable]] if variable == "PYTHONPATH" else ["--user"]
    pip_install(python, python, *place, wheels[0], env=env)
    assert inside(handler, python, "-c", FIRST_CALL, env=env).stdout == "2\n"


def test_the_wheel_without_a_binary_uses_a_server_or_the_path(handler, wheels):
    python, server = new_environment(handler.cwd / "venv", "python-oldest", wheels[1]), Server(handler)
    remote = FIRST_CALL.replace("Host()", "Host(*input().split())")
    assert inside(handler, python, "-c", remote, input=f"{server.url} {server.token}").stdout == "2\n"
    missing = "import handler_host as h; e = h.Host().run('').error; print(e.retryable, e.message)"
    assert re.match("False .* neither in this package nor on PATH", inside(handler, python, "-c", missing).stdout)
    (handler.mkdir("bin") / "handler").symlink_to(handler.binary)
    env = {"PATH": f"{handler.cwd}/bin:{handler.env['PATH']}"}
    assert inside(handler, python, "-c", FIRST_CALL, env=env).stdout == "2\n"


def test_the_examples_print_what_their_comments_say(handler, oldest):
    examples = [text for page in ("README.md", "docs/clients/python.md") for _, text in blocks(page, "python")]
    assert examples
    for text in examples:
        done = inside(handler, oldest, handler.write("example.py", text))
        assert (done.stdout.splitlines(), done.stderr) == (re.findall(r"\)  # (.*)", text), "")


@pytest.mark.timeout(900)
def test_the_analysis_example_draws_a_chart(handler, oldest):
    handler.env |= machines_own_registries()
    program, sales = ROOT / "examples/analysis/analyse.py", (ROOT / "examples/sales/sales.csv").read_text()
    handler.write("sales.csv", sales.replace("\n", "\r\n").encode("utf-8-sig"))
    done = inside(handler, oldest, program, "sales.csv", "chart.png")
    assert done.stdout == "7 orders\n'Zürich': 2433.10\n'North': 906.50\n'South': 581.50\nsaved chart.png\n"
    chart = (handler.cwd / "chart.png").read_bytes()
    assert chart.startswith(b"\x89PNG") and min(struct.unpack(">II", chart[16:24])) > 200

    handler.write("sales.csv", sales.replace("18.50", ""))
    failed = subprocess.run([oldest, program, "sales.csv", "other.png"], check=False, **handler.options())
    assert (failed.returncode, failed.stdout) == (1, "") and failed.stderr.startswith("ValueError")
