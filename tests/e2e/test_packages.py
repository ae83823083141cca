"""Declaring, installing, caching and pruning packages, against a registry of the test's own."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import LAYERS, ROOT, SYSTEM_PATH, processes_with, tool, wait_until
from registry import Registry

VERSION = "import tiny\ndef handler(input): return tiny.VERSION"
NOTHING = "def handler(input): return 1"


def block(*dependencies, sign="#"):
    return f"{sign} /// script\n{sign} dependencies = {json.dumps(dependencies)}\n{sign} ///\n"


@pytest.fixture
def registry():
    registry = Registry()
    registry.wheel("tiny")
    yield registry
    registry.close()


@pytest.fixture
def handler(make_handler, registry):
    return registry.attach(make_handler())


@pytest.fixture(params=["uv", "pip"])
def each_installer(request, make_handler, registry):
    runner = registry.attach(make_handler(), request.param)
    runner.installer = request.param
    return runner


def sets(handler):
    return json.loads(handler("cache", "list", "--json").stdout)


def failure(outcome, kind):
    assert outcome["error"] and outcome["error"]["kind"] == kind, outcome
    return outcome["error"]


def test_a_set_is_installed_once_and_recorded(each_installer, registry, python):
    handler = each_installer
    registry.wheel("outer", "import tiny", version="2.0", needs=["tiny"])
    path = handler.write("h.py", block("Outer >= 1") + "import outer\ndef handler(input): return outer.tiny.VERSION")
    first = handler("run", path, "--python", python)
    assert first.stdout == '"1.0"\n', first.stderr
    assert f"note: installing outer>=1: with {handler.installer}" in first.stderr
    asked = len(registry.requests)
    again = handler("run", "--lang", "python", "-e", VERSION, "--with", "outer>=1", "--python", python)
    assert (again.stdout, again.stderr, len(registry.requests)) == ('"1.0"\n', "", asked)
    [found] = sets(handler)
    assert (found["requested"], found["resolved"]) == (["outer>=1"], {"outer": "2.0", "tiny": "1.0"})
    assert (found["installer"], found["in_use"]) == (handler.installer, False)
    assert [path.name for path in handler.sets.iterdir()] == [found["id"]]
    assert json.loads((handler.sets / found["id"] / "record.json").read_text())["version"] == 1
    assert list(handler.sets.glob("*/files/tiny/__pycache__/*.pyc"))
    assert "outer 2.0, tiny 1.0" in handler("cache", "list").stdout
    wait_until(lambda: not handler.leftovers())


@pytest.mark.parametrize(
    ("for_uv", "installer"),
    [('index-strategy = "first-index"', "pip"), ('[[index]]\nurl = "URL"\ndefault = true', "uv")],
)
def test_pip_is_used_where_only_it_knows_the_registry(handler, registry, for_uv, installer):
    url = f"{registry.url}/simple"
    handler.write(handler.home / ".config/uv/uv.toml", for_uv.replace("URL", url))
    handler.write(handler.home / ".config/pip/pip.conf", f"[global]\nindex-url = {url}")
    env = {"UV_DEFAULT_INDEX": None, "PIP_INDEX_URL": None, "UV_INDEX_OTHER_USERNAME": "me"}
    assert handler.python(VERSION, "--with", "tiny", env=env)["output"] == "1.0"
    assert sets(handler)[0]["installer"] == installer


def test_npm_obeys_the_machines_own_settings(handler, registry, node):
    registry.npm("lodash.zip", "exports.from = 'here'")
    handler.write("prefix/etc/npmrc", f"registry={registry.url}/npm/")
    env = {"npm_config_registry": None, "npm_config_prefix": handler.cwd / "prefix"}
    source = "exports.handler = () => require('lodash.zip').from"
    assert handler.node(source, "--with", "lodash.zip", "--node", node, env=env)["output"] == "here"


def test_npm_can_be_told_that_a_registry_keeps_its_tarballs_elsewhere(handler, registry):
    registry.npm("tiny", "exports.x = 1")
    dist = registry.packuments["tiny"]["versions"]["1.0.0"]["dist"]
    dist["tarball"] = dist["tarball"].replace("/npm/", "/")
    env = {"npm_config_allow_remote": "all", "PATH": SYSTEM_PATH}
    assert handler.node("exports.handler = () => require('tiny').x", "--with", "tiny", env=env)["output"] == 1
    registry.npm("by-url", dependencies={"x": dist["tarball"]})
    assert "from a URL" in failure(handler.node("1", "--with", "by-url", env=env), "dependency")["message"]


def test_installers_need_no_writable_home(make_handler, registry):
    handler = registry.attach(make_handler("user"))
    registry.npm("tiny", "exports.x = 1")
    programs = handler.mkdir("programs")
    shutil.copy(tool("uv", "uv"), programs)
    handler.home.chmod(0o555)
    env = {
        "XDG_CACHE_HOME": None,
        "HANDLER_CACHE_DIR": handler.sets.parent,
        "PATH": f"{programs}:{handler.env['PATH']}",
    }
    assert handler.python(VERSION, "--with", "tiny", env=env)["output"] == "1.0"
    assert handler.node("exports.handler = () => require('tiny').x", "--with", "tiny", env=env)["output"] == 1
    assert {found["installer"] for found in sets(handler)} == {"uv", "npm"}


def test_a_cache_that_no_search_path_can_name_is_refused(handler):
    assert "`:`" in failure(handler.python(VERSION, "--with", "tiny", "--cache-dir", "a:b"), "unavailable")["message"]


def test_an_ordinary_user_installs_and_prunes(make_handler, registry):
    handler = registry.attach(make_handler("user"), "pip")
    assert handler.python(VERSION, "--with", "tiny")["output"] == "1.0"
    assert handler("cache", "prune").returncode == 0
    assert list(handler.sets.iterdir()) == []


def test_the_request_beats_the_source_which_beats_the_base_set(handler, registry):
    for version in ("2.0", "3.0", "4.0"):
        registry.wheel("tiny", version=version)
    handler.user_settings('python_packages = ["tiny==1.0"]')
    assert handler.python(VERSION)["output"] == "1.0"
    assert handler.python(block("tiny") + VERSION)["output"] == "1.0"
    assert handler.python(block("tiny==2.0") + VERSION)["output"] == "2.0"
    assert handler.python(block("tiny==2.0") + VERSION, "--with", "tiny==3.0")["output"] == "3.0"


@pytest.mark.parametrize(
    "header",
    [
        '#!/usr/bin/env python\r\n# /// script\r\n# dependencies = [\r\n#\r\n#   "tiny", # why\r\n# ]\r\n# ///\r\n',
        '\ufeff# /// script\n# requires-python = ">=3.9"\n# dependencies = ["tiny"]\n# [tool.x]\n# ///\n# more\n',
        block("tiny (>=1, <2)", "absent; python_version < '3'") + "# /// other\n# x\n# ///\n",
    ],
)
def test_forms_of_the_block(handler, header):
    assert handler.outcome(handler.write("h.py", header + VERSION))["output"] == "1.0"


@pytest.mark.parametrize(
    ("header", "said", "line"),
    [
        ('# /// script\n# dependencies = ["tiny"]\n', "does not end with `# ///`", 1),
        ('\n# /// script\n# x = 1\n# dependencies = ["tiny" "b"]\n# ///\n', "is not valid", 4),
        ('# /// script\n# dependencies = "tiny"\n# ///\n', "is not valid", 2),
        (block("a") + "\n" + block("b"), "comes twice", 5),
        ('# /// script\n# [tool.uv.sources]\n# tiny = { path = "." }\n# ///\n', "tool.uv.sources", 1),
    ],
)
def test_a_bad_block_is_explained(handler, header, said, line):
    error = failure(handler.python(header + NOTHING), "invalid_request")
    assert said in error["message"] and error["line"] == line


def test_a_mention_of_the_block_is_no_block(handler):
    assert handler.python('x = "# /// script"\n    # /// script\n' + NOTHING)["ok"]
    assert not handler.sets.exists()


def test_only_names_and_versions_are_taken(handler, registry):
    url = registry.url
    both = ["", "-r x", "--pre", ".", "./tiny", "/tmp/tiny", f"{url}/files/x", f"git+{url}/x", "tiny\nother", "tïny"]
    python = [f"tiny @ {url}/x.whl", "tiny.whl", "tiny==1.tar.gz", "tiny --pre", "tiny==${HOME}", "tiny[../x]", "tiny;"]
    node = [
        "a/b",
        "a@npm:b",
        "a@file:.",
        "a@.",
        "a@~/x",
        "a@b/c",
        f"a@{url}/a.tgz",
        "a.tgz",
        "a@a.tgz",
        "@a/../b",
        "a@",
    ]
    for language, sign, texts in (("python", "#", both + python), ("node", "//", both + node)):
        for text in texts:
            outcome = handler.outcome("--lang", language, "-e", block(text, sign=sign) + "1")
            assert "is not the name of a package" in failure(outcome, "invalid_request")["message"], text
    failure(handler.python(NOTHING, "--with=--pre"), "invalid_request")
    assert registry.requests == []


def test_a_failure_has_the_installers_reason_and_leaves_nothing(each_installer, registry):
    handler, private = each_installer, registry.url.replace("//", "//me:hunter2@") + "/simple"
    env = {name: private for name in ("PIP_INDEX_URL", "UV_DEFAULT_INDEX") if name in handler.env}
    done = handler("run", "--json", "--lang", "python", "-e", NOTHING, "--with", "tiny==7", env=env)
    error = failure(json.loads(done.stdout), "dependency")
    assert error["message"].count("tiny==7") >= 2 and not error["retryable"] and done.returncode == 1
    assert "hunter2" not in done.stdout + done.stderr
    assert list(handler.sets.iterdir()) == []
    registry.wheel("tiny", version="7")
    assert handler.python(VERSION, "--with", "tiny==7")["output"] == "7"


def test_installing_runs_no_python_packages_code(each_installer, registry):
    handler, mark = each_installer, each_installer.root / "ran"
    code = f"import os; os.mkdir({str(mark)!r})"
    registry.wheel("eager", code, files={"eager.pth": code, "sitecustomize.py": code, "typing.py": "raise SystemExit"})
    assert handler("cache", "add", handler.write("h.py", block("eager") + NOTHING)).returncode == 0
    assert not list(handler.sets.glob("*/files/typing.py"))
    registry.wheel("by-url", needs=[f"built @ {registry.source_package('built', code)}"])
    registry.wheel("wheel-by-url", needs=[f"other @ {registry.wheel('other')}"])
    for name in ("built", "by-url", "wheel-by-url"):
        failure(handler.python(NOTHING, "--with", name), "dependency")
    assert not mark.exists()


def test_installing_runs_no_npm_packages_code(handler, registry, node):
    mark = handler.root / "ran"
    scripts = dict.fromkeys(["preinstall", "install", "postinstall", "prepare"], f"touch {mark}")
    registry.npm("eager", scripts=scripts, dependencies={"renamed": "npm:plain@1"})
    url = registry.npm("plain")
    assert handler.node("exports.handler = () => 1", "--with", "eager", "--node", node)["ok"]
    folder = handler.write("repository/package.json", json.dumps({"name": "x", "version": "1.0.0", "scripts": scripts}))
    git = ["git", "-C", folder.parent, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "x"]):
        subprocess.run([*git, *command], check=True)
    for name, where in (
        ("by-git", f"git+file://{folder.parent}"),
        ("by-path", f"file:{folder.parent}"),
        ("by-url", url),
    ):
        registry.npm(name, dependencies={"x": where})
        failure(handler.node("exports.handler = () => 1", "--with", name, "--node", node), "dependency")
    assert not mark.exists()


def test_files_in_the_current_folder_do_not_steer_an_installer(handler, registry):
    registry.npm("tiny")
    for folder in (handler.cwd, handler.tmp):
        handler.write(folder / "uv.toml", "not toml")
        handler.write(folder / ".npmrc", "before=1999-01-01\noffline=true")
        handler.write(folder / "package.json", "{}")
    assert handler.python(VERSION, "--with", "tiny")["ok"]
    assert handler.node("exports.handler = () => require('tiny')", "--with", "tiny")["ok"]


def test_node_finds_declared_packages_first_in_every_form(handler, registry, node):
    registry.npm("tiny", "exports.version = 1")
    registry.npm("tiny", "exports.version = 2", version="2.0.0")
    registry.npm("@scope/esm", "import tiny from 'tiny'; export const inner = tiny.version", type="module")
    handler.write("node_modules/tiny/index.js", "exports.version = 'beside'")
    header = block("tiny@^1", "@scope/esm", sign="//")
    sources = {
        "a.js": "exports.handler = async () => [require('tiny').version, (await import('@scope/esm')).inner]",
        "b.mjs": "import t from 'tiny'; import { inner } from '@scope/esm'; export default () => [t.version, inner]",
    }
    for name, source in sources.items():
        for flags in (["--sandbox", "landlock"], ["--sandbox", "namespaces"], ["--read", "."], ["--runtime", "wasi"]):
            outcome = handler.outcome(handler.write(name, header + source), "--node", node, *flags)
            assert outcome["output"] == [1, 1], (name, flags, outcome)
    error = failure(handler.node("1", "--with", "absent", "--node", node), "dependency")
    assert "404" in error["message"]


WRITE = """
import os, subprocess, sys, tiny
def handler(input):
    folder = os.path.dirname(tiny.__file__)
    try:
        os.chmod(tiny.__file__, 0o666)  # under WASI it neither fails nor does anything
    except OSError:
        pass
    attempts = [lambda: open(tiny.__file__, "a"),
                lambda: open(folder + "/new.py", "w"), lambda: os.remove(tiny.__file__),
                lambda: open(folder + "/../../record.json").read()]
    allowed = []
    for index, attempt in enumerate(attempts):
        try:
            attempt()
            allowed.append(index)
        except OSError:
            pass
    return [allowed, sys.platform == "wasi" or subprocess.run([sys.executable, "-c", "import tiny"]).returncode == 0]
"""


def test_a_set_is_read_only(handler):
    cases = [["--sandbox", layer] for layer in LAYERS] + [["--runtime", "wasi"]]
    cases.append(["--sandbox", "namespaces", "--write", handler.root / "cache", "--env", "PYTHONPATH=/nowhere"])
    for flags in cases:
        outcome = handler.python(WRITE, "--with", "tiny", *flags)
        assert outcome["output"] == [[], True], (flags, outcome)
    assert {path.stat().st_mode & 0o222 for path in handler.sets.glob("*/files/tiny/__init__.py")} == {0}


def test_a_cache_that_others_can_write_is_refused(handler):
    assert handler.python(VERSION, "--with", "tiny")["ok"]
    handler.sets.chmod(0o777)
    assert "other users" in failure(handler.python(VERSION, "--with", "tiny"), "unavailable")["message"]


def test_a_damaged_set_is_installed_again(handler):
    assert handler.python(VERSION, "--with", "tiny")["ok"]
    next(handler.sets.glob("*/record.json")).write_text("{")
    assert handler.python(VERSION, "--with", "tiny")["ok"]


def start(handler, source=VERSION, *flags):
    return handler.start("run", "--json", "--lang", "python", "-e", source, "--with", "tiny", *flags)


def test_simultaneous_commands_share_an_install_outside_their_time_limit(handler, registry):
    registry.flowing.clear()
    first = start(handler)
    wait_until(registry.downloads)
    second = start(handler, VERSION, "--timeout", "3s")
    assert "waiting for another process" in second.stderr.readline()
    assert handler("cache", "prune").returncode == 0
    with pytest.raises(subprocess.TimeoutExpired):
        second.wait(3.2)
    registry.flowing.set()
    assert [json.loads(each.stdout.read())["output"] for each in (first, second)] == ["1.0", "1.0"]
    # An install asks twice, the second time for newer versions.
    assert registry.requests.count("/simple/tiny/") == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_cancel_kills_the_installer(each_installer, registry, number):
    handler = each_installer
    registry.flowing.clear()
    process = start(handler)
    wait_until(registry.downloads)
    assert processes_with(str(handler.sets))
    process.send_signal(number)
    process.wait(30)
    wait_until(lambda: not processes_with(str(handler.sets)))
    if number == signal.SIGINT:
        failure(json.loads(process.stdout.read()), "cancelled")
    else:
        assert sets(handler) == [] and handler("cache", "prune").returncode == 0
    assert list(handler.sets.iterdir()) == []


def test_an_install_has_its_own_deadline(handler, registry):
    registry.flowing.clear()
    error = failure(handler.python(VERSION, "--with", "tiny", env={"HANDLER_INSTALL_TIMEOUT": "1s"}), "dependency")
    assert "longer than 1s" in error["message"] and "install_timeout" in error["hint"]
    assert not processes_with(str(handler.sets)) and list(handler.sets.iterdir()) == []


def test_pruning_spares_what_is_in_use_or_recent(handler, registry):
    registry.wheel("other")
    assert handler.python(NOTHING, "--with", "other")["ok"]
    source = "import os, time\ndef handler(input):\n    open('signals/started', 'w').close()\n"
    source += "    while not os.path.exists('signals/go'): time.sleep(0.02)\n    import tiny\n    return tiny.VERSION"
    signals = handler.mkdir("signals")
    running = start(handler, source, "--workspace", ".")
    wait_until((signals / "started").exists)
    assert "sets removed: 0" in handler("cache", "prune", "--older-than", "1h").stderr
    assert "sets removed: 1" in handler("cache", "prune").stderr
    assert [(found["requested"], found["in_use"]) for found in sets(handler)] == [(["tiny"], True)]
    (signals / "go").touch()
    assert json.loads(running.communicate()[0])["output"] == "1.0"
    assert "sets removed: 1" in handler("cache", "prune").stderr
    assert list(handler.sets.iterdir()) == []


@pytest.mark.parametrize("runtime", ["process", "wasi"])
def test_a_missing_import_shows_the_lines_to_add(handler, registry, runtime):
    registry.wheel("pyyaml", files={"yaml.py": ""})
    registry.npm("@scope/thing", "exports.x = 1", exports={"./part": "./index.js"})
    for language, source in (
        ("python", "import yaml\n" + NOTHING),
        ("node", "exports.handler = () => require('@scope/thing/part').x"),
        ("node", "import thing from '@scope/thing/part'; export default () => thing.x"),
    ):
        flags = ["--runtime", runtime, "--lang", language, "-e"]
        lines = failure(handler.outcome(*flags, source), "exception")["hint"].split("\n", 1)[1]
        assert handler.outcome(*flags, f"{lines}\n{source}")["output"] == 1
    hint = handler.python(block() + "import PIL.Image", "--runtime", runtime)["error"]["hint"]
    assert 'add "pillow" to the source' in hint
    for source in ("import json.absent", "from json import absent"):
        assert "--with" not in (handler.python(source, "--runtime", runtime)["error"]["hint"] or "")


def test_wasi_compiles_pure_packages_and_refuses_native_ones(handler, registry):
    optional = "try:\n    from . import fast\nexcept ImportError:\n    pass"
    files = {"optional/fast.cpython-39-x86_64-linux-gnu.so": "", "optional/broken.py": "print 1"}
    registry.wheel("optional", f"{optional}\nLARGE = {'x' * 100_000!r}", files=files)
    registry.wheel("native", "from . import core", files={"native/core.abi3.so": ""})
    registry.wheel("on-native", "import native", needs=["native"])
    # The engine's bytecode is not that of the Python that installs.
    wasi = ["--runtime", "wasi", "--python", tool("python-oldest", "python3")]
    source = "import optional\ndef handler(input): return [optional.VERSION, len(optional.LARGE)]"
    assert handler.python(NOTHING, "--with", "optional", *wasi)["ok"]
    # Only the bytecode can now give the answer.
    module = next(handler.sets.glob("*/files/optional/__init__.py"))
    module.unlink()
    module.touch()
    assert handler.python(source, "--with", "optional", *wasi)["output"] == ["1.0", 100_000]
    for source in ("import optional.fast", "from optional import fast"):
        error = failure(handler.python(source, "--with", "optional", *wasi), "exception")
        assert "optional has native code" in error["hint"]
    for name in ("native", "on-native"):
        error = failure(handler.python(NOTHING, "--with", name, *wasi), "dependency")
        assert error["message"].startswith("native needs native code") and "--runtime process" in error["hint"]


def test_wasi_gets_the_versions_for_its_own_python(each_installer, registry):
    registry.wheel("tiny", version="2.0", python=">=3.14")
    for runtime, version in (("wasi", "2.0"), ("process", "1.0")):
        flags = ["--with", "tiny", "--runtime", runtime, "--python", tool("python-oldest", "python3")]
        assert each_installer.python(VERSION, *flags)["output"] == version


@pytest.mark.parametrize("runtime", ["process", "wasi"])
def test_a_wheels_path_files_apply_in_each_call(handler, registry, runtime):
    files = {"hooked.pth": "inner\nimport os; os.environ['HOOKED'] = os.environ.get('HOOKED', '') + 'x'\n"}
    registry.wheel("hooked", files={**files, "inner/deep.py": ""})
    source = block("hooked") + "import deep, hooked, os\ndef handler(input): return os.environ['HOOKED']"
    done = handler("run", handler.write("h.py", source), "--lines", "-j1", "--runtime", runtime, input="1\n" * 6)
    assert done.stdout == '"x"\n' * 6, done.stderr


def test_a_wheels_path_files_apply_to_scripts_and_children(handler, registry):
    registry.wheel("hooked", files={"hooked.pth": "inner\n", "inner/deep.py": ""})
    source = (
        block("hooked")
        + "import deep, subprocess, sys\nsubprocess.run([sys.executable, '-c', 'import deep'], check=True)"
    )
    done = handler("exec", handler.write("s.py", source))
    assert done.returncode == 0, done.stderr
    assert handler.python(source + "\n" + NOTHING)["output"] == 1


def test_a_wasi_set_is_chosen_for_the_embedded_python(each_installer, registry):
    registry.wheel("revived", files={"cgi.py": "KEPT = True", "typing.py": "raise ImportError"})
    registry.wheel("web", needs=['revived; python_version >= "3.13"', 'absent; python_version < "3.13"'])
    source = block("web") + "import cgi, typing\ndef handler(input): return cgi.KEPT"
    outcome = each_installer.python(source, "--runtime", "wasi", "--python", tool("python-oldest", "python3"))
    assert outcome["output"] is True, outcome
    assert not list(each_installer.sets.glob("*/files/typing.py"))


def test_pip_may_ask_musls_loader_for_its_version_and_nothing_more(handler):
    [loader] = Path("/lib").glob("ld-musl-*.so.1")
    handler.write("pip/__main__.py", "import subprocess, sys\nsubprocess.run(sys.argv[1:])")
    handler.write("pip/__init__.py", "")

    def as_pip(*command):
        installer = [sys.executable, ROOT / "wrappers/python/install_tools.py"]
        return subprocess.run(
            [*installer, *command], check=False, **handler.options({"PYTHONPATH": handler.cwd})
        ).stderr

    assert "Version" in as_pip(loader)
    assert "PermissionError" in as_pip(loader, "/bin/true")


def test_a_skipped_install_script_is_named(handler, registry):
    code = "require('./build/native.node')"
    registry.npm("built", code, scripts={"install": "make"}, hasInstallScript=True)
    error = handler.node("exports.handler = () => require('built')", "--with", "built")["error"]
    assert "the install script of built was skipped" in error["hint"]
