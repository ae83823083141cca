"""Packages that need a build or an install script, and the sandbox that those run in."""

import json
import signal
import subprocess
import uuid

import pytest
from conftest import processes_with, tool, wait_until
from serving import Server
from test_manifests import WRONG_HASH, elsewhere, node_project, npm_lock, output, project, refusal  # noqa: F401
from test_packages import NOTHING, VERSION, each_installer, failure, handler, registry, sets  # noqa: F401

# ruff: noqa: F811 (the fixtures are imported)

FOUND = "import built\ndef handler(input): return built.FOUND"
NODE_FOUND = "exports.handler = () => require('built')"


def publish(registry, language, script):
    """Publishes `built`, whose build runs a shell script. Gives the arguments of a call that returns its output."""
    if language == "python":
        registry.sdist(
            "built", f"import subprocess\nFOUND = subprocess.check_output({script!r}, shell=True, text=True)"
        )
    else:
        code = "module.exports = require('fs').readFileSync(__dirname + '/found', 'utf8')"
        registry.npm("built", code, files={"build.sh": script}, scripts={"install": "sh build.sh > found"})
    return ["--lang", language, "-e", FOUND if language == "python" else NODE_FOUND, "--with", "built"]


@pytest.fixture(params=["python", "node"])
def language(request):
    return request.param


def test_a_source_package_is_built_once_and_only_if_asked(each_installer, registry):
    handler = each_installer
    call = publish(registry, "python", "echo made")
    assert "--build" in failure(handler.outcome(*call), "dependency")["hint"]
    assert list(handler.sets.iterdir()) == []
    assert output(handler.outcome(*call, "--build")) == "made\n"
    asked = len(registry.requests)
    assert output(handler.outcome(*call, "--build")) == "made\n" and len(registry.requests) == asked
    assert "--build" not in (failure(handler.python(NOTHING, "--with", "absent"), "dependency")["hint"] or "")
    wait_until(lambda: not handler.leftovers())


def test_a_build_has_what_it_asks_for_and_the_set_does_not(handler, registry, python):
    registry.wheel("asked", version="3.0")
    registry.sdist("tool", version="2.0")
    registry.wheel("unasked")
    code = "import tool, asked, importlib.util as u\nFOUND = [tool.VERSION, asked.VERSION, u.find_spec('unasked')]"
    registry.sdist("built", code, needs=["tiny"], build_needs=["tool"], asks=["asked"])
    outcome = handler.python(FOUND, "--with", "unasked", "--with", "built", "--build", "--python", python)
    assert output(outcome) == ["2.0", "3.0", None]
    assert sets(handler)[0]["resolved"] == {"built": "1.0", "tiny": "1.0", "unasked": "1.0"}


def test_a_build_takes_its_needs_from_the_registry_alone(handler, registry, elsewhere):
    wheel = elsewhere.wheel("other")
    registry.sdist("by-url", build_needs=[f"other @ {wheel}"])
    registry.sdist("by-option", asks=[f"--index-url={elsewhere.url}/simple"])
    registry.sdist("by-source", needs=[f"more @ {elsewhere.sdist('more')}"])
    for name in ("by-url", "by-option", "by-source"):
        message = refusal(handler, "--lang", "python", "-e", NOTHING, "--with", name, "--build")
        assert "only a registry's packages" in message, name
    assert elsewhere.requests == []


def test_a_sources_hash_is_checked_before_it_is_built(handler, registry):
    registry.sdist("built", "FOUND = 7")
    folder = project(handler, {"requirements.txt": f"built==1.0 --hash={WRONG_HASH}"}, FOUND)
    done = handler("run", "--json", folder, "--build")
    assert "hash" in failure(json.loads(done.stdout), "dependency")["hint"] and "building" not in done.stderr
    assert list(handler.sets.iterdir()) == []
    project(handler, {"requirements.txt": f"built==1.0 --hash={registry.hash('built')}"}, FOUND)
    done = handler("run", folder, "--build")
    assert done.stdout == "7\n" and "building built-1.0.tar.gz" in done.stderr


def test_a_hashed_source_names_the_flag(each_installer, registry):
    registry.sdist("built")
    folder = project(each_installer, {"requirements.txt": f"built==1.0 --hash={registry.hash('built')}"}, FOUND)
    assert "--build" in failure(each_installer.outcome(folder), "dependency")["hint"]


def test_a_hashed_source_may_also_be_what_another_is_built_with(handler, registry):
    registry.sdist("tool")
    registry.sdist("built", "import tool\nFOUND = tool.VERSION", build_needs=["tool"])
    text = "".join(f"{name}==1.0 --hash={registry.hash(name)}\n" for name in ("built", "tool"))
    assert output(handler.outcome(project(handler, {"requirements.txt": text}, FOUND), "--build")) == "1.0"


def test_an_install_script_runs_only_if_asked(handler, registry, node):
    call = [*publish(registry, "node", "echo made"), "--node", node]
    assert "--build" in failure(handler.outcome(*call), "exception")["hint"]
    assert output(handler.outcome(*call, "--build")) == "made\n"
    failure(handler.outcome(*call), "exception")


def test_a_locked_packages_script_runs_with_its_dependencys_programs(handler, registry, elsewhere):
    program = {"cli.js": "#!/usr/bin/env node\nconsole.log('made')"}
    registry.npm("tool", files=program, bin={"tool": "cli.js"})
    code = "module.exports = require('fs').readFileSync(__dirname + '/found', 'utf8')"
    registry.npm("built", code, dependencies={"tool": "1"}, scripts={"postinstall": "tool > found"})
    manifest = {"dependencies": {"built": "1"}, "scripts": {"install": "exit 1"}}
    folder = node_project(handler, npm_lock(handler, registry, elsewhere, manifest), NODE_FOUND)
    assert output(handler.outcome(folder, "--build")) == "made\n"


def test_a_failed_build_says_why_and_leaves_nothing(handler, registry, language):
    message = refusal(handler, *publish(registry, language, "echo 'no compiler' >&2; exit 3"), "--build")
    assert "the build of built" in message and "no compiler" in message
    wait_until(lambda: not handler.leftovers())


@pytest.mark.parametrize("sandbox", ["landlock", "namespaces", "off"])
def test_a_build_reaches_nothing_of_the_hosts(handler, registry, language, sandbox):
    assert handler.python(VERSION, "--with", "tiny")["ok"]
    [other] = handler.sets.glob("*/files/tiny/__init__.py")
    places = {"set": other, "home": handler.write(handler.home / ".netrc", ""), "granted": handler.write("data", "")}
    script = "env | grep -q hunter2 && echo variable\n"
    ours = f"$(grep -ls {handler.root} /proc/[0-9]*/cmdline | sed s/cmdline/environ/)"
    script += f"grep -qs hunter2 /dev/null {ours} && echo process\n"
    for name, path in places.items():
        script += f"cat {path} >/dev/null 2>&1 && echo read-{name}\n"
        script += f"touch {path}.new 2>/dev/null && echo write-{name}\n"
    script += "echo end"
    env = {"PRIVATE": "hunter2", "npm_config_token": "hunter2", "HANDLER_SANDBOX": sandbox}
    env["PIP_INDEX_URL"] = registry.url.replace("//", "//me:hunter2@") + "/simple"
    grants = ["--write", handler.cwd, "--env", "PRIVATE"]
    assert output(handler.outcome(*publish(registry, language, script), "--build", *grants, env=env)) == "end\n"
    unconfined = subprocess.run(script, shell=True, check=True, **handler.options(env)).stdout.split()
    assert len(unconfined) == 2 + 2 * len(places) + 1


def test_a_build_cannot_read_the_settings_beside_its_interpreter(handler, registry):
    environment = handler.root / "environment"
    subprocess.run([tool("python-recent", "python3"), "-m", "venv", "--without-pip", environment], check=True)
    private = registry.url.replace("//", "//me:hunter2@")
    settings = handler.write(environment / "pip.conf", f"[global]\nindex-url = {private}/simple")
    call = publish(registry, "python", f"cat {settings} 2>/dev/null; echo end")
    env = {"PIP_INDEX_URL": None, "UV_DEFAULT_INDEX": None, "PATH": f"{environment}/bin:{handler.env['PATH']}"}
    assert output(handler.outcome(*call, "--build", env=env)) == "end\n"


def test_a_build_cannot_read_the_settings_within_a_version_manager(handler, registry):
    manager = handler.mkdir(handler.home / ".pyenv/shims").parent
    places = [handler.write(manager / "versions/3.12" / name, "hunter2\n") for name in ("pip.conf", "etc/npmrc")]
    program = handler.write(manager / "versions/3.12/bin/tool", "readable\n")
    call = publish(registry, "python", f"cat {places[0]} {places[1]} 2>/dev/null; cat {program}")
    env = {"PATH": f"{handler.env['PATH']}:{manager}/shims"}
    assert output(handler.outcome(*call, "--build", env=env)) == "readable\n"


def test_links_that_a_script_leaves_bring_nothing_into_the_set(handler, registry):
    secret = handler.write("private/secret", "hunter2")
    script = f"ln -s {secret} file; ln -s {secret.parent} folder; mkfifo fifo; ln -s build.sh inner"
    assert handler.outcome(*publish(registry, "node", script), "--build")["ok"]
    [package] = handler.sets.glob("*/files/node_modules/built")
    assert {path.name for path in package.iterdir()} == {"build.sh", "found", "index.js", "inner", "package.json"}
    assert (package / "inner").read_text() == script and not (package / "inner").is_symlink()


def test_a_build_connects_only_to_what_build_net_names(handler, registry, elsewhere):
    url = elsewhere.serve("part", b"fetched")
    registry.sdist("built", f"import urllib.request\nFOUND = urllib.request.urlopen({url!r}).read().decode()")
    call, host = [FOUND, "--with", "built", "--build"], elsewhere.url.removeprefix("http://")
    assert "build_net" in failure(handler.python(*call, "--net", host), "dependency")["hint"]
    handler.user_settings(f'build_net = ["{registry.url.removeprefix("http://")}"]')
    assert host in failure(handler.python(*call), "dependency")["hint"]
    assert elsewhere.requests == []
    handler.user_settings(f'build_net = ["{host}"]')
    assert output(handler.python(*call)) == "fetched"


@pytest.mark.parametrize(
    ("language", "ending"),
    [("python", "deadline"), ("python", signal.SIGINT), ("node", signal.SIGINT), ("python", signal.SIGKILL)],
)
def test_a_build_is_killed_with_all_that_it_started(handler, registry, language, ending):
    marker = f"600.{uuid.uuid4().int % 10**12}"
    call = publish(registry, language, f"seconds={marker}; setsid sleep ${{seconds}}1 & sleep 600")
    env = {"HANDLER_INSTALL_TIMEOUT": "6s" if ending == "deadline" else None}
    process = handler.start("run", "--json", *call, "--build", env=env)
    wait_until(lambda: processes_with(f"{marker}1"))
    if ending != "deadline":
        process.send_signal(ending)
    said = process.communicate(timeout=30)[0]
    if ending == signal.SIGKILL:
        wait_until(lambda: not processes_with(marker) and not processes_with(str(handler.sets)))
        assert sets(handler) == [] and handler("cache", "prune").returncode == 0
    elif ending == "deadline":
        assert "install_timeout" in failure(json.loads(said), "dependency")["hint"]
    else:
        failure(json.loads(said), "cancelled")
    assert not processes_with(marker) and list(handler.sets.iterdir()) == []


def test_wasi_builds_nothing(handler, registry):
    call = publish(registry, "python", "echo made")
    assert "WASI" in failure(handler.outcome(*call, "--build", "--runtime", "wasi"), "dependency")["hint"]


def test_a_server_builds_only_if_its_operator_allows(handler, registry):
    registry.sdist("built", "FOUND = 7")
    closed = Server(handler, "--allow-install")
    error = failure(closed.run(FOUND, packages=["built"], build=True, status=403), "denied")
    assert "grantable.build" in error["hint"] and registry.requests == []
    only_builds = Server(handler, "--allow-build", "--data", "second")
    failure(only_builds.run(FOUND, packages=["built"], build=True, status=403), "denied")
    allowing = Server(handler, "--allow-install", "--allow-build", "--data", "third")
    assert "build" in failure(allowing.run(FOUND, packages=["built"]), "dependency")["hint"]
    assert output(allowing.run(FOUND, packages=["built"], build=True)) == 7
    failure(closed.run(FOUND, packages=["built"]), "dependency")


def test_a_named_folder_is_served_from_what_was_built_ahead(handler, registry):
    registry.sdist("built", "FOUND = 7")
    folder = handler.write("handlers/named/handler.py", FOUND).parent
    handler.write(folder / "requirements.txt", "built")
    assert "--build" in handler("cache", "add", folder).stderr
    assert handler("cache", "add", folder, "--build").returncode == 0
    assert output(Server(handler, "--handlers", "handlers").request("POST", "/v1/handlers/named", {}).json) == 7


def test_an_older_version_that_spares_a_build_gets_a_warning(each_installer, registry):
    handler = each_installer
    registry.sdist("built")
    registry.wheel("tiny", version="2.0", needs=["built"])
    for _ in ("installed", "cached"):
        outcome = handler.python(VERSION, "--with", "tiny")
        [warning] = outcome["warnings"]
        assert output(outcome) == "1.0" and "tiny 1.0" in warning and "2.0" in warning and "--build" in warning
    for flags, version in ((["--with", "tiny", "--build"], "2.0"), (["--with", "tiny<2"], "1.0")):
        outcome = handler.python(VERSION, *flags)
        assert (output(outcome), outcome["warnings"]) == (version, [])


def test_the_warning_names_the_version_that_a_build_would_give(each_installer, registry):
    for version in ("2.0", "3.0"):
        registry.sdist("tiny", version=version)
    [warning] = each_installer.python(VERSION, "--with", "tiny<3")["warnings"]
    assert "tiny 1.0" in warning and "2.0" in warning


def test_a_wheel_that_the_users_own_pip_built_hides_no_need_for_a_build(make_handler, registry):
    handler = registry.attach(make_handler(), "pip")
    call, python = publish(registry, "python", "echo made"), tool("python-recent", "python3")
    env = {"PIP_CACHE_DIR": handler.root / "pip-cache"}
    subprocess.run([python, "-m", "pip", "wheel", "built"], check=True, **handler.options(env))
    assert list(env["PIP_CACHE_DIR"].rglob("built-*.whl"))
    assert "--build" in failure(handler.outcome(*call, "--python", python, env=env), "dependency")["hint"]
