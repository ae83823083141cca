"""The files under deploy/ pass their validators, and the server works under the restrictions that they ask for."""

import errno
import json
import re
import shutil
import subprocess

import deployments
import kubernetes_validate
import pytest
from conftest import ROOT, TOOLS, tool, wait_until
from deployments import DEPLOY, LANDLOCK, PAGE, TOKEN, Deployed, Machine, default_profile, manifest, refusing
from serving import ECHO, in_background
from sessions import Session

ALL = {"files", "network", "kill_tree", "memory", "hidden"}
# Each deployment, and its row in the page's table of layers.
ROWS = {"docker_run": "the default seccomp profile", "sidecar": "the default seccomp profile", "unit": "the unit"}
SOURCES = {"python": ECHO, "node": "exports.handler = (input) => input"}


def row(name):
    """The layers and the protections that the page claims."""
    layers, protections = re.search(rf"^\| {name} \|(.*?)\|(.*?)\|", (ROOT / PAGE).read_text(), re.M).groups()
    return set(re.findall("landlock|namespaces", layers.lower())), set(re.findall(r"`(\w+)`", protections))


def changed(name, old, new):
    text = (DEPLOY / name).read_text()
    assert old in text
    return text.replace(old, new, 1)


@pytest.fixture(scope="module")
def engines(make_module_handler, shared_cache):
    """A copy of what `handler warm` builds, which an ordinary user owns."""
    done = make_module_handler()("warm", timeout=280)
    assert done.returncode == 0, done.stderr
    owner = make_module_handler("user")
    folder = owner.mkdir("engines")
    for language in ("python", "javascript"):
        for engine in (shared_cache / "handler/wasi").glob(f"{language}-*.cwasm"):
            owner.own(shutil.copy(engine, folder))
    return folder


@pytest.fixture
def machine(make_handler, engines):
    return lambda deployment: Machine(make_handler("user"), deployment, engines)


@pytest.fixture
def deploy(machine, request):
    def start(deployment):
        server = Deployed(machine(deployment))
        request.addfinalizer(server.close)
        return server

    return start


def lint_dockerfile(text, folder):
    linter = TOOLS / "npm/node_modules/.bin/dockerfile-utils"
    assert linter.exists(), "tests/install must install dockerfile-utils, from tests/npm-packages.txt"
    (folder / "Dockerfile").write_text(text)
    command = [tool("node-recent", "node"), linter, "lint", "--json", folder / "Dockerfile"]
    return json.loads(subprocess.run(command, capture_output=True, check=False).stdout)


def test_the_dockerfile_is_valid(tmp_path):
    assert lint_dockerfile((DEPLOY / "Dockerfile").read_text(), tmp_path) == []
    for old, new in [("\nUSER", "\nUSR"), ("--interval=30s", "--interval=often")]:
        [problem] = lint_dockerfile(changed("Dockerfile", old, new), tmp_path)
        assert new.strip().rpartition("=")[2] in problem["message"]


def test_the_image_is_built_with_the_projects_rust_and_named_for_its_version():
    version, rust = re.findall(r'^(?:rust-)?version = "(.*)"', (ROOT / "Cargo.toml").read_text(), re.M)
    assert f"FROM rust:{rust}-" in (DEPLOY / "Dockerfile").read_text()
    for path in (DEPLOY / "Dockerfile", DEPLOY / "sidecar.yaml", ROOT / PAGE):
        assert set(re.findall(r"handler:(\d[\d.]*)", path.read_text())) == {version}


def test_the_unit_is_valid_and_hardened(machine):
    # Its programs are in place there.
    deployment = deployments.docker()
    deployment.writable.append("/run")
    installed = machine(deployment)

    def analyze(text, *arguments):
        installed.runner.write(installed.outside("/tmp") / "handler.service", text)
        done = installed.run("systemd-analyze", *arguments, "/tmp/handler.service")
        return done.returncode, done.stderr

    # The threshold is an exposure of 3.5, on a scale that ends at 10.
    text, security = (DEPLOY / "handler.service").read_text(), ["security", "--offline=true", "--threshold=35"]
    assert analyze(text, "verify") == analyze(text, *security) == (0, "")
    assert "ProtectHom'" in analyze(changed("handler.service", "ProtectHome=", "ProtectHom="), "verify")[1]
    assert "absent" in analyze(changed("handler.service", "bin/handler serve", "bin/absent"), "verify")[1]
    assert analyze(changed("handler.service", "CapabilityBoundingSet=\n", ""), *security)[0] == 1


def test_the_unit_has_what_the_tests_imitate_and_nothing_that_it_says_is_left_out():
    given = deployments.directives()
    expected = {"User": "handler", "NoNewPrivileges": "yes", "CapabilityBoundingSet": "", "KillMode": "mixed"}
    expected |= {"ProtectSystem": "strict", "PrivateTmp": "yes", "ProtectProc": "invisible", "RestrictSUIDSGID": "yes"}
    assert {name: " ".join(given[name]) for name in expected} == expected
    comment = (DEPLOY / "handler.service").read_text().partition("# Left out on purpose")[2].partition("[Install]")[0]
    left_out = set(re.findall(r"\b(?:[A-Z]+[a-z]+){2,}\b", comment))
    assert "MemoryDenyWriteExecute" in left_out and not left_out & set(given)


@pytest.mark.parametrize("choose", [min, max])
def test_the_manifest_is_valid(choose):
    versions = [version for version in kubernetes_validate.utils.all_versions() if int(version.split(".")[1]) >= 29]
    version, broken = choose(versions), manifest()
    kubernetes_validate.validate(manifest(), version, strict=True)
    broken["spec"]["template"]["spec"]["initContainers"][0]["securityContext"]["readOnlyRoot"] = True
    with pytest.raises(kubernetes_validate.ValidationError, match="readOnlyRoot"):
        kubernetes_validate.validate(broken, version, strict=True)


def test_the_pod_meets_the_restricted_standard():
    template = manifest()["spec"]["template"]
    pod = template["spec"]
    assert "annotations" not in template["metadata"] and not [name for name in pod if name.startswith("host")]
    assert pod["securityContext"] == {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    assert pod["automountServiceAccountToken"] is False
    assert all(set(volume) == {"name", "emptyDir"} for volume in pod["volumes"])
    for container in pod["initContainers"] + pod["containers"]:
        context = container["securityContext"]
        assert context.pop("runAsUser") > 0 and context.pop("runAsGroup") > 0 and "ports" not in container
        dropped = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        assert context == dropped | {"readOnlyRootFilesystem": True}
        assert "memory" in container["resources"]["limits"] and "cpu" in container["resources"]["requests"]
        [token] = [variable for variable in container["env"] if variable["name"] == "HANDLER_TOKEN"]
        assert "value" not in token and "secretKeyRef" in token["valueFrom"]


def test_each_allows_more_time_than_the_drain_and_holds_no_token():
    for name, spare in {"docker": 3, "docker_run": 15, "sidecar": 15, "unit": 15}.items():
        deployment = getattr(deployments, name)()
        assert deployment.stop_seconds >= int(deployment.env["HANDLER_SERVE_DRAIN_TIMEOUT"].removesuffix("s")) + spare
        assert deployment.env.get("HANDLER_TOKEN") == (None if name in ("docker", "unit") else TOKEN)


# It also shows that a program in the scratch folder runs.
LOOK_AROUND = """
import shutil, subprocess
def handler(input):
    subprocess.run([shutil.copy("/bin/true", "./true")], check=True)
    try:
        return open(input).read()
    except OSError as error:
        return type(error).__name__
"""
# Long enough to be compiled to machine code.
HOT_LOOP = "exports.handler = () => { let sum = 0; for (let i = 0; i < 2e7; i++) sum += i & 3; return sum }"


@pytest.mark.parametrize("name", ROWS)
def test_calls_work_with_the_layers_that_the_page_claims(deploy, name):
    server, (layers, protections) = deploy(getattr(deployments, name)()), row(ROWS[name])
    status = server.status(server.pid)
    assert (int(status["CapEff"], 16), int(status["CapBnd"], 16), status["NoNewPrivs"]) == (0, 0, "1")
    assert "Read-only file system" in server.machine.run("mkdir", "/new").stderr

    [sandbox] = [check for check in server.get("/v1/check").json["checks"] if check["name"] == "sandbox"]
    assert set(re.findall("(?:^|; )(landlock|namespaces)", sandbox["detail"].lower())) == layers, sandbox
    assert ("no pidfd_getfd" in sandbox["detail"]) == (name != "unit") and "listener" not in sandbox["detail"]
    for language, source in SOURCES.items():
        for runtime, expected in (("process", protections), ("wasi", ALL)):
            outcome = server.run(source, language, runtime=runtime, input=7)
            assert (outcome["output"], set(outcome["protections"])) == (7, expected), outcome
        wait_until(lambda: server.run(source, language)["usage"]["start"] == "warm")  # noqa: B023

    refusal = "FileNotFoundError" if "hidden" in protections else "PermissionError"
    state_file = server.machine.env["HANDLER_SERVE_DATA"] + "/server.json"
    assert server.run(LOOK_AROUND, input=state_file)["output"] == refusal
    assert server.run(HOT_LOOP, "node")["output"] == 30_000_000
    greedy = server.run("import time\ndef handler(_): held = b'x' * (200 << 20); time.sleep(60)", memory_bytes=64 << 20)
    assert greedy["error"]["kind"] == "memory_limit"
    assert Session(server).run("echo $((6 * 7))").strip() == "42"
    assert [line for line in server.logs() if line["level"] != "INFO"] == []


@pytest.mark.parametrize("name", ["docker", "sidecar", "unit"])
def test_the_probes_pass_until_sigterm_which_drains_a_call(deploy, name):
    deployment = getattr(deployments, name)()
    deployment.env["HANDLER_WRITE"] = "/tmp/shared"
    server = deploy(deployment)
    machine, shared = server.machine, server.machine.outside("/tmp/shared")
    for probe in deployment.probes:
        done = machine.run(*probe)
        assert (done.returncode, done.stdout, done.stderr) == (0, "", "")

    source = "import os, time\ndef handler(_):\n    os.mkdir('/tmp/shared/running')\n"
    source += "    while os.path.exists('/tmp/shared/running'): time.sleep(0.01)\n    return 'finished'"
    call = in_background(server.run, source)
    wait_until((shared / "running").exists)
    server.terminate()
    server.wait_for_log("draining", calls=1)
    (shared / "running").rmdir()
    assert call.result()["output"] == "finished" and server.process.wait(60) == 0

    for probe in deployment.probes:
        done = machine.run(*probe, "--wait", "0.2")
        assert done.returncode == 1 and "cannot reach the server" in done.stderr


def test_the_unit_reloads_and_says_when_it_could_not(deploy):
    deployment, reload = deployments.unit(), deployments.directives()["ExecReload"]
    deployment.env["XDG_CONFIG_HOME"] = "/tmp"
    server = deploy(deployment)
    machine, settings = server.machine, server.machine.outside("/tmp") / "handler/handler.toml"
    machine.runner.write(settings, "env = { MODE = 'new' }")
    assert machine.run(*reload).returncode == 0
    machine.runner.write(settings, "colour = 1")
    done = machine.run(*reload)
    assert done.returncode == 1 and "colour" in done.stderr
    assert server.run("import os\ndef handler(_): return os.environ['MODE']")["output"] == "new"


def test_the_page_mounts_volumes_only_on_folders_that_the_images_user_owns():
    [owned] = re.findall(r"install -d -o handler -g handler (.*) \\", (DEPLOY / "Dockerfile").read_text())
    assert set(re.findall(r"--volume [\w-]+:([\w/]+)", (ROOT / PAGE).read_text())) == set(owned.split())


def test_the_probe_waits_for_a_server_and_never_shows_the_token(handler):
    env = {"HANDLER_SERVE_DATA": handler.data, "HANDLER_TOKEN": TOKEN}

    def probe(*arguments, **changes):
        done = subprocess.run([DEPLOY / "handler-probe", *arguments], check=False, **handler.options(env | changes))
        return done.returncode, done.stderr

    assert "FileNotFoundError" in probe("/healthz")[1]
    waiting = in_background(probe, "--wait", "60", "/v1/runs")
    handler.start("serve", "--listen", f"unix:{handler.root}/socket", env=env)
    assert waiting.result() == (0, "")
    for token, reason in [("hush-hush", "answered 401"), ("hush\nhush", "control character")]:
        code, said = probe("/v1/runs", HANDLER_TOKEN=token)
        assert code == 1 and reason in said and "hush" not in said
    code, said = probe("/healthz", HANDLER_SERVE_DATA=None)
    assert code == 2 and "set HANDLER_SERVE_DATA" in said


@pytest.mark.parametrize("name", ["an older profile", "gVisor"])
def test_with_no_layer_the_probe_fails_and_only_wasi_runs(deploy, name):
    deployment = deployments.sidecar()
    if name == "gVisor":
        deployment.filters, deployment.mounts = [refusing(errno.ENOSYS, [*LANDLOCK, "mount_setattr"])], []
    else:
        deployment.filters = [*default_profile(), refusing(errno.EPERM, LANDLOCK)]
    server = deploy(deployment)
    assert (set(), {server.run(status=503)["error"]["kind"]}) == row(name)
    assert "answered 503" in server.machine.run(*deployment.probes[0]).stderr

    deployment.env["HANDLER_RUNTIME"] = "wasi"
    server = deploy(deployment)
    assert set(server.run()["protections"]) == ALL
    assert server.machine.run(*deployment.probes[0]).returncode == 0


def test_a_container_without_a_profile_still_lacks_namespaces(machine):
    deployment = deployments.docker()
    deployment.filters = []
    report = json.loads(machine(deployment).run("handler", "check", "python", "--json").stdout)
    assert set(report["protections"]) == ALL - {"hidden"}


@pytest.mark.parametrize("covered", ["/proc/sys", "/proc/kmsg", "/proc/sys/kernel/hostname"])
def test_the_unit_fails_to_start_if_part_of_proc_is_covered(deploy, covered):
    """As ProtectKernelTunables, ProtectKernelLogs and ProtectHostname would cover it."""
    deployment = deployments.unit()
    deployment.mounts += ["--ro-bind", covered, covered]
    done = deploy(deployment).machine.run(*deployment.probes[0])
    assert done.returncode == 1 and "answered 503" in done.stderr and "needs the namespaces layer" in done.stderr


def test_the_unit_fails_to_start_with_restricted_namespaces(deploy):
    deployment = deployments.unit()
    deployment.filters.insert(0, deployments.only_namespaces(["user", "mnt", "pid", "ipc", "net"]))
    done = deploy(deployment).machine.run(*deployment.probes[0])
    assert done.returncode == 1 and "cannot join the call's namespaces" in done.stderr
