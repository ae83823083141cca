"""Manifests, lock files and hashes, and the cache's size limit, against a registry of the test's own."""

import json
import subprocess

import pytest
from conftest import tool, wait_until
from registry import Registry
from serving import Server
from test_packages import NOTHING, VERSION, block, each_installer, failure, handler, registry, sets  # noqa: F401

# ruff: noqa: F811 (the fixtures are imported)

WRONG_HASH = "sha256:" + "0" * 64
NODE_VERSION = "exports.handler = () => require('tiny').version"


@pytest.fixture
def elsewhere():
    """Another registry, which manifests name and nothing may ask."""
    other = Registry()
    yield other
    other.close()


def project(handler, files, source=VERSION, name="handler.py"):
    """Makes a folder with just these files and a handler."""
    for old in handler.mkdir("project").iterdir():
        old.unlink()
    for path, contents in {name: source, **files}.items():
        handler.write(f"project/{path}", json.dumps(contents) if isinstance(contents, dict) else contents)
    return handler.cwd / "project"


def node_project(handler, files, source=NODE_VERSION):
    return project(handler, files, source, "handler.js")


def pyproject(*dependencies, more=""):
    return f'[project]\nname = "project"\nversion = "0.1"\ndependencies = {json.dumps(dependencies)}\n{more}'


def output(outcome):
    assert outcome["ok"], outcome["error"]
    return outcome["output"]


def refusal(handler, *args, **options):
    """The message of a `dependency` error that has left the cache as it was."""
    before = set(handler.sets.glob("*"))
    error = failure(handler.outcome(*args, **options), "dependency")
    assert set(handler.sets.glob("*")) == before
    return error["message"]


def uv_lock(handler, registry, elsewhere, text):
    """What `uv lock` writes, with every address leading elsewhere."""
    folder = handler.write("locking/pyproject.toml", text).parent
    command = [tool("uv", "uv"), "lock", "--no-cache", "--default-index", f"{registry.url}/simple"]
    subprocess.run(command, check=True, **handler.options(cwd=folder))
    lock = (folder / "uv.lock").read_text()
    assert registry.hash("tiny") in lock
    return {"pyproject.toml": text, "uv.lock": lock.replace(registry.url, elsewhere.url)}


def npm_lock(handler, registry, elsewhere, manifest, *flags):
    """What `npm install` writes, with every address leading elsewhere."""
    folder = handler.write("locking/package.json", json.dumps(manifest)).parent
    command = ["npm", "install", "--package-lock-only", "--ignore-scripts", "--no-audit", "--no-update-notifier"]
    subprocess.run([*command, *flags, "--cache", "cache"], check=True, **handler.options(cwd=folder))
    lock = (folder / "package-lock.json").read_text()
    assert registry.url in lock
    return {"package.json": manifest, "package-lock.json": json.loads(lock.replace(registry.url, elsewhere.url))}


def publish_tiny(registry, *versions):
    for version in versions:
        registry.npm("tiny", f"exports.version = {version!r}", version=version)


def test_requirements_are_installed_once_and_an_edit_takes_effect(each_installer, registry):
    handler = each_installer
    registry.wheel("tiny", version="2.0")
    text = "# pinned\n\n--prefer-binary\nTiny \\\n  ==1.0  # why\nabsent ; python_version < '3'\n"
    folder = project(handler, {"requirements.txt": text})
    assert output(handler.outcome(folder)) == "1.0"
    asked = len(registry.requests)
    assert output(handler.outcome(folder)) == "1.0" and len(registry.requests) == asked
    assert [found["installer"] for found in sets(handler)] == [handler.installer]
    assert output(handler.outcome(project(handler, {"requirements.txt": "tiny>1"}))) == "2.0"


def test_a_file_run_by_itself_takes_no_manifest(handler):
    folder = project(handler, {"requirements.txt": "tiny"})
    assert "tiny" in failure(handler.outcome(folder / "handler.py"), "exception")["message"]
    assert output(handler.outcome(folder)) == "1.0"


def test_hashes_in_requirements_are_checked(each_installer, registry):
    handler = each_installer
    registry.wheel("outer", needs=["tiny"])
    outer = f"outer==1.0 \\\n    --hash={registry.hash('outer')}\n    # via -r requirements.in\n"
    tiny = f"tiny==1.0 --hash={WRONG_HASH}"
    for text, said in (
        (outer + tiny, WRONG_HASH.removeprefix("sha256:")),
        (outer, "tiny"),
        (outer + "tiny==1.0", "line 4, has no hash"),
        ("--require-hashes\ntiny==1.0", "line 2, has no hash"),
        ("tiny==1.0 --hash=md5:00", "line 1, has a hash"),
    ):
        message = refusal(handler, project(handler, {"requirements.txt": text}))
        assert "requirements.txt" in message and said in message, text
    right = f"{outer}{tiny} --hash {registry.hash('tiny')}"
    assert output(handler.outcome(project(handler, {"requirements.txt": right}))) == "1.0"
    # Neither the set nor the installer's own downloads vouch for the same versions under another hash.
    refusal(handler, project(handler, {"requirements.txt": outer + tiny}))


def test_requirements_cannot_choose_where_packages_come_from(handler, registry, elsewhere):
    wheel, index = elsewhere.wheel("tiny"), elsewhere.url.replace("//", "//me:hunter2@") + "/simple"
    options = [f"--index-url {index}", f"-i{index}", f"--extra-index-url={index}", f"-f {index}", "--no-index"]
    options += ["-r other.txt", "-c other.txt", "-e .", "--no-binary :all:", f"--prefer-binary -i {index}"]
    places = [wheel, f"tiny @ {wheel}", "./tiny", f"git+{index}", f"tiny -i {index}", "tiny==${VERSION}"]
    for line in options + places:
        message = refusal(handler, project(handler, {"requirements.txt": f"tiny\n{line}\n", "other.txt": "tiny"}))
        assert message.startswith("requirements.txt, line 2,") and "hunter2" not in message, line
    assert registry.requests == elsewhere.requests == []


def test_the_line_that_uv_exports_for_the_project_has_a_hint(handler):
    error = failure(handler.outcome(project(handler, {"requirements.txt": "-e .\ntiny\n"})), "dependency")
    assert "--no-emit-project" in error["hint"]


def test_a_pyproject_gives_its_dependencies_and_grants_nothing(handler):
    secret = handler.write("secret", "x")
    more = '[project.optional-dependencies]\nx = ["absent"]\n[dependency-groups]\ndev = ["absent"]\n'
    more += f'[tool.handler]\nentry = "other"\nread = ["{secret}"]\n'
    source = f"import os, tiny\ndef other(input): return [tiny.VERSION, os.popen('cat {secret}').read()]"
    folder = project(handler, {"pyproject.toml": pyproject("tiny>=1", more=more), "poetry.lock": ""}, source)
    outcome = handler.outcome(folder)
    assert output(outcome) == ["1.0", ""]
    assert "ignored: read" in outcome["warnings"][0] and "poetry.lock is not read" in outcome["warnings"][1]
    assert output(handler.outcome(folder, "--read", secret)) == ["1.0", "x"]


def test_a_bad_python_manifest_is_named(handler, registry, elsewhere):
    for name, text, said in (
        ("pyproject.toml", '[project]\ndependencies = ["a" "b"]', "line 2"),
        ("pyproject.toml", '[project]\ndependencies = "tiny"', "line 2"),
        ("pyproject.toml", pyproject("tiny", f"other @ {elsewhere.wheel('other')}"), "dependency 2"),
        ("pyproject.toml", pyproject("tiny", more='[tool.uv.sources]\ntiny = { path = "." }'), "tool.uv.sources"),
        ("pyproject.toml", pyproject("tiny", more=f'[[tool.uv.index]]\nurl = "{elsewhere.url}"'), "tool.uv.index"),
        ("pyproject.toml", '[project]\ndynamic = ["dependencies"]', "does not list its packages"),
        ("pyproject.toml", '[tool.poetry.dependencies]\ntiny = "^1"', "does not list its packages"),
        ("uv.lock", "version = 1", "has no pyproject.toml"),
    ):
        message = refusal(handler, project(handler, {name: text}))
        assert message.startswith(name) and said in message, text
    assert registry.requests == elsewhere.requests == []


def test_a_uv_lock_gives_versions_and_hashes_alone(each_installer, registry, elsewhere):
    handler = each_installer
    for name in ("speedup", "for-windows", "linter"):
        registry.wheel(name)
    registry.wheel("outer", needs=["tiny", "for-windows; sys_platform == 'win32'"])
    text = pyproject("outer", "speedup; sys_platform == 'linux'", more='[dependency-groups]\ndev = ["linter"]')
    files = uv_lock(handler, registry, elsewhere, text)
    registry.wheel("tiny", version="2.0")
    wrong = {**files, "uv.lock": files["uv.lock"].replace(registry.hash("tiny"), WRONG_HASH)}
    assert "uv.lock" in refusal(handler, project(handler, wrong))
    assert output(handler.outcome(project(handler, files))) == "1.0"
    assert sets(handler)[0]["resolved"] == {"outer": "1.0", "speedup": "1.0", "tiny": "1.0"}
    assert output(handler.outcome(project(handler, {"pyproject.toml": text}))) == "2.0"
    assert elsewhere.requests == []


def test_a_uv_lock_keeps_the_overrides_that_it_was_made_with(each_installer, registry, elsewhere):
    registry.wheel("outer", needs=["tiny>=2"])
    text = pyproject("outer>=1", more='[tool.uv]\noverride-dependencies = ["tiny==1.0"]')
    files = uv_lock(each_installer, registry, elsewhere, text)
    assert output(each_installer.outcome(project(each_installer, files))) == "1.0"


def test_a_uv_lock_that_is_stale_or_names_a_place_is_refused(handler, registry, elsewhere):
    files = uv_lock(handler, registry, elsewhere, pyproject("tiny"))
    registry.wheel("tiny", version="2.0")
    lock, source = files["uv.lock"], f'registry = "{elsewhere.url}/simple"'
    for change, said in (
        ({"pyproject.toml": pyproject("tiny", "other")}, "lacks other"),
        ({"pyproject.toml": pyproject("tiny>=2")}, "lacks tiny>=2"),
        ({"uv.lock": lock.replace(source, f'git = "{elsewhere.url}/tiny"')}, "takes tiny from a path"),
        ({"uv.lock": lock.replace(source, 'directory = "tiny"')}, "takes tiny from a path"),
        ({"uv.lock": lock.replace('version = "1.0"', 'version = "1.0\\n--pre"')}, "not valid for tiny"),
        ({"uv.lock": lock.replace("version = 1\n", "version = 2\n")}, "version 2"),
        ({"uv.lock": "<<<<<<< HEAD\n" + lock}, "line 1"),
    ):
        message = refusal(handler, project(handler, files | change))
        assert "uv.lock" in message and said in message, change
    assert output(handler.outcome(project(handler, files))) == "1.0"
    assert elsewhere.requests == []


def test_other_packages_join_a_lock_and_keep_to_its_versions(each_installer, registry):
    handler = each_installer
    registry.wheel("tiny", version="2.0")
    registry.wheel("outer", needs=["tiny"])
    registry.wheel("base")
    handler.user_settings('python_packages = ["base", "tiny==2.0"]')
    folder = project(handler, {"requirements.txt": f"tiny==1.0 --hash={registry.hash('tiny')}"})
    assert output(handler.outcome(folder, "--with", "outer")) == "1.0"
    assert sets(handler)[0]["resolved"] == {"base": "1.0", "outer": "1.0", "tiny": "1.0"}
    assert "tiny" in refusal(handler, folder, "--with", "tiny==2.0")


def test_the_request_and_the_source_beat_a_manifest_which_beats_the_base_set(handler, registry):
    for version in ("2.0", "3.0", "4.0"):
        registry.wheel("tiny", version=version)
    handler.user_settings('python_packages = ["tiny==1.0"]')
    files = {"requirements.txt": "tiny==2.0"}
    assert output(handler.outcome(project(handler, files))) == "2.0"
    assert output(handler.outcome(project(handler, files), "--with", "tiny==4.0")) == "4.0"
    assert output(handler.outcome(project(handler, files, block("tiny==3.0") + VERSION))) == "3.0"


def test_a_package_json_gives_its_dependencies_and_runs_no_script(handler, registry, elsewhere):
    publish_tiny(registry, "1.0.0", "1.1.0", "2.0.0")
    registry.npm("outer", "exports.inner = require('tiny').version", dependencies={"tiny": "^1"})
    mark = handler.root / "ran"
    manifest = {
        "dependencies": {"outer": ""},
        "optionalDependencies": {"absent": "1"},
        "devDependencies": {"linter": "file:.."},
        "overrides": {"tiny": "1.0.0"},
        "scripts": dict.fromkeys(["preinstall", "postinstall", "prepare"], f"touch {mark}"),
    }
    files = {"package.json": manifest, ".npmrc": f"registry={elsewhere.url}/npm/"}
    source = "exports.handler = () => require('outer').inner"
    assert output(handler.outcome(node_project(handler, files, source))) == "1.0.0"
    del manifest["overrides"]
    assert output(handler.outcome(node_project(handler, files, source))) == "1.1.0"
    assert not mark.exists() and elsewhere.requests == []


def test_a_bad_package_json_is_named(handler, registry, elsewhere):
    url = elsewhere.npm("tiny")
    manifests = ["{", "[]", {"dependencies": ["tiny"]}, {"dependencies": {"tiny@1": "1"}}]
    for place in (url, "file:..", "../x", "user/repository", f"git+{url}", "workspace:*"):
        manifests += [{key: {"tiny": place}} for key in ("dependencies", "optionalDependencies")]
        manifests.append({"dependencies": {"outer": "1"}, "overrides": {"outer": {"tiny": place}}})
    for manifest in manifests:
        assert refusal(handler, node_project(handler, {"package.json": manifest})).startswith("package.json"), manifest
    assert registry.requests == elsewhere.requests == []


@pytest.mark.parametrize("flag", ["--legacy-peer-deps", "--force"])
def test_a_package_lock_whose_peers_were_overruled_is_kept(handler, registry, elsewhere, node, flag):
    publish_tiny(registry, "1.0.0", "2.0.0")
    registry.npm("other")
    registry.npm("plugin", "exports.host = require('tiny').version", peerDependencies={"tiny": "^1", "other": "^1"})
    files = npm_lock(handler, registry, elsewhere, {"dependencies": {"tiny": "^2", "plugin": "^1"}}, flag)
    folder = node_project(handler, files, "exports.handler = () => require('plugin').host")
    assert output(handler.outcome(folder, "--node", node)) == "2.0.0"
    locked = {location.removeprefix("node_modules/") for location in files["package-lock.json"]["packages"] if location}
    assert set(sets(handler)[0]["resolved"]) == locked


def test_an_override_may_refer_to_a_dev_dependency(handler, registry):
    publish_tiny(registry, "1.0.0", "2.0.0")
    registry.npm("outer", "exports.inner = require('tiny').version", dependencies={"tiny": "^2"})
    manifest = {"dependencies": {"outer": "^1"}, "devDependencies": {"tiny": "^1"}, "overrides": {"tiny": "$tiny"}}
    folder = node_project(handler, {"package.json": manifest}, "exports.handler = () => require('outer').inner")
    assert output(handler.outcome(folder)) == "1.0.0"


def test_a_file_of_a_declared_package_needs_no_extension_in_a_folder(handler, registry):
    registry.npm("tiny", files={"get.js": "module.exports = 1"})
    source = 'import get from "tiny/get";\nexport const handler = () => get;'
    folder = node_project(handler, {"package.json": {"dependencies": {"tiny": "^1"}}}, source)
    assert output(handler.outcome(folder)) == 1
    error = handler.outcome(folder / "handler.js", "--with", "tiny")["error"]
    assert "tiny/get.js" in error["message"] and error["hint"] is None


def test_a_package_lock_gives_versions_and_hashes_alone(handler, registry, elsewhere, node):
    publish_tiny(registry, "1.0.0", "2.0.0")
    registry.npm("@scope/outer", "exports.inner = require('tiny').version", dependencies={"tiny": "^2"})
    registry.npm("linter")
    manifest = {"dependencies": {"tiny": "^1", "@scope/outer": "^1"}, "devDependencies": {"linter": "^1"}}
    files = npm_lock(handler, registry, elsewhere, manifest)
    publish_tiny(registry, "1.1.0", "2.1.0")
    source = "exports.handler = () => [require('tiny').version, require('@scope/outer').inner]"
    assert output(handler.outcome(node_project(handler, files, source), "--node", node)) == ["1.0.0", "2.0.0"]
    assert "linter" not in sets(handler)[0]["resolved"]
    registry.npm("other")
    outcome = handler.outcome(node_project(handler, files, source), "--node", node, "--with", "other")
    assert output(outcome) == ["1.0.0", "2.0.0"] and "other" in sets(handler)[0]["resolved"]
    unlocked = node_project(handler, {"package.json": manifest}, source)
    assert output(handler.outcome(unlocked, "--node", node)) == ["1.1.0", "2.1.0"]
    assert elsewhere.requests == []


@pytest.mark.parametrize("kind", ["dependencies", "optionalDependencies"])
def test_a_package_that_changed_since_it_was_locked_is_refused(handler, registry, elsewhere, node, kind):
    publish_tiny(registry, "1.0.0")
    folder = node_project(handler, npm_lock(handler, registry, elsewhere, {kind: {"tiny": "^1"}}))
    registry.npm("tiny", "exports.version = 'changed'")
    message = refusal(handler, folder, "--node", node)
    assert "package-lock.json" in message and "integrity" in message.lower()


def test_a_package_lock_that_is_stale_or_names_a_place_is_refused(handler, registry, elsewhere, node):
    publish_tiny(registry, "1.0.0", "2.0.0")
    files = npm_lock(handler, registry, elsewhere, {"dependencies": {"tiny": "^1"}})
    entry, url = files["package-lock.json"]["packages"]["node_modules/tiny"], elsewhere.npm("other")

    def locked(location="node_modules/tiny", **keys):
        return {"package-lock.json": {"packages": {"node_modules/tiny": entry, location: entry | keys}}}

    for change in (
        {"package.json": {"dependencies": {"tiny": "^1", "other": "1"}}},
        {"package.json": {"dependencies": {"tiny": "^2"}}},
        {"package-lock.json": {"lockfileVersion": 1, "dependencies": {}}},
        locked(resolved="file:../tiny.tgz"),
        locked(resolved=f"git+{url}"),
        locked(link=True),
        locked(version=url),
        locked(dependencies={"other": url}),
        locked("node_modules/../../escaped"),
    ):
        assert "package-lock.json" in refusal(handler, node_project(handler, files | change), "--node", node), change
    assert elsewhere.requests == []


def test_a_manifest_rules_out_an_interpreter_and_a_block_only_warns(handler):
    old = ["--python", tool("python-oldest", "python3")]
    folder = project(handler, {"pyproject.toml": pyproject(more='requires-python = ">=3.11"')}, NOTHING)
    assert output(handler.outcome(folder)) == 1
    message = refusal(handler, folder, *old)
    assert "pyproject.toml" in message and ">=3.11" in message and "Python 3.9" in message
    source = '# /// script\n# requires-python = ">=3.11"\n# ///\n' + NOTHING
    outcome = handler.python(source, *old)
    [warning] = outcome["warnings"]
    assert outcome["ok"] and ">=3.11" in warning and "Python 3.9" in warning
    assert handler.python(source)["warnings"] == []
    folder = project(handler, {"pyproject.toml": pyproject(more='requires-python = "<3.10"')}, NOTHING)
    assert output(handler.outcome(folder, *old)) == 1
    assert "<3.10" in refusal(handler, folder, *old, "--runtime", "wasi")


def test_engines_rules_out_a_node(handler):
    folder = node_project(handler, {"package.json": {"engines": {"node": "^22 || >=24"}}}, "exports.handler = () => 1")
    assert output(handler.outcome(folder)) == 1
    message = refusal(handler, folder, "--node", tool("node-oldest", "node"))
    assert "package.json" in message and "^22 || >=24" in message


def test_a_byte_order_mark_and_crlf_change_nothing(handler, registry, elsewhere):
    publish_tiny(registry, "1.0.0")
    for make, files, version in (
        (project, {"requirements.txt": f"tiny==1.0 \\\n  --hash={registry.hash('tiny')}\n"}, "1.0"),
        (project, uv_lock(handler, registry, elsewhere, pyproject("tiny")), "1.0"),
        (node_project, npm_lock(handler, registry, elsewhere, {"dependencies": {"tiny": "1"}}), "1.0.0"),
    ):
        texts = {name: json.dumps(it, indent=2) if isinstance(it, dict) else it for name, it in files.items()}
        assert output(handler.outcome(make(handler, texts))) == version
        asked = len(registry.requests)
        # PowerShell redirects `pip freeze` in UTF-16. Node itself cannot read such a package.json.
        for encoding in ["utf-8-sig"] + ["utf-16"] * (make is project):
            saved = {name: text.replace("\n", "\r\n").encode(encoding) for name, text in texts.items()}
            assert output(handler.outcome(make(handler, saved))) == version
        assert len(registry.requests) == asked


def test_wasi_takes_manifests_and_checks_hashes(each_installer, registry, elsewhere):
    handler, wasi = each_installer, ["--runtime", "wasi"]
    files = uv_lock(handler, registry, elsewhere, pyproject("tiny"))
    registry.wheel("tiny", version="2.0")
    assert output(handler.outcome(project(handler, files), *wasi)) == "1.0"
    refusal(handler, project(handler, {"requirements.txt": f"tiny==1.0 --hash={WRONG_HASH}"}), *wasi)


def test_wasi_takes_a_package_lock(handler, registry, elsewhere):
    publish_tiny(registry, "1.0.0")
    folder = node_project(handler, npm_lock(handler, registry, elsewhere, {"dependencies": {"tiny": "^1"}}))
    publish_tiny(registry, "1.1.0")
    assert output(handler.outcome(folder, "--runtime", "wasi")) == "1.0.0"


def test_a_caller_sends_a_manifest_among_its_modules(handler, registry):
    publish_tiny(registry, "1.0.0")
    plain, hashed = {"requirements.txt": "tiny"}, {"requirements.txt": f"tiny==1.0 --hash={registry.hash('tiny')}"}
    closed, allowing = Server(handler), Server(handler, "--allow-install", "--data", "other")
    for modules in (plain, hashed):
        assert output(allowing.run(VERSION, modules=modules)) == "1.0"
        # The cache is open to the operator's own handlers alone.
        assert "requirements.txt" in failure(closed.run(VERSION, modules=modules, status=403), "denied")["message"]
    assert output(allowing.run(NODE_VERSION, "node", modules={"package.json": '{"dependencies": {"tiny": "1"}}'}))
    error = failure(allowing.run(VERSION, modules={"requirements.txt": "-e ."}), "dependency")
    assert error["message"].startswith("requirements.txt, line 1,")


def test_a_named_folder_is_served_from_what_was_installed_ahead(handler, registry):
    folder = handler.write("handlers/named/handler.py", VERSION).parent
    handler.write(folder / "requirements.txt", f"tiny==1.0 --hash={registry.hash('tiny')}")
    server = Server(handler, "--handlers", "handlers")

    def call():
        return server.request("POST", "/v1/handlers/named", {}).json

    assert "cache add" in failure(call(), "denied")["hint"] and registry.requests == []
    added = handler("cache", "add", folder)
    assert added.returncode == 0, added.stderr
    assert output(call()) == "1.0"
    handler.write(folder / "requirements.txt", f"tiny==1.0 --hash={WRONG_HASH}")
    failure(call(), "denied")


def test_the_cache_drops_the_least_recently_used_sets(handler, registry):
    for name in "abcd":
        registry.wheel(name, files={f"{name}/data": "x" * 100_000})

    def use(name, limit=None):
        assert handler.python(NOTHING, "--with", name, env={"HANDLER_MAX_CACHE": limit})["ok"]
        return "".join(sorted(found["requested"][0] for found in sets(handler)))

    assert [use(name) for name in "abca"] == ["a", "ab", "abc", "abc"]
    assert use("d", "250KB") == "ad"
    # The set that a call needs stays, though it is too large.
    assert use("b", "1KB") == "b"
    assert len(list(handler.sets.iterdir())) == 1


def test_the_caches_limit_spares_a_set_in_use(handler, registry):
    for name in ("second", "third"):
        registry.wheel(name)
    handler.user_settings('max_cache = "1KB"')
    source = "import os, time\ndef handler(input):\n    open('started', 'w').close()\n"
    source += "    while not os.path.exists('go'): time.sleep(0.02)\n    import tiny\n    return tiny.VERSION"
    running = handler.start("run", "--lang", "python", "-e", source, "--with", "tiny", "--workspace", ".")
    wait_until((handler.cwd / "started").exists)
    assert handler.python(NOTHING, "--with", "second")["ok"]
    (handler.cwd / "go").touch()
    assert running.communicate()[0] == '"1.0"\n'
    assert handler.python(NOTHING, "--with", "third")["ok"]
    assert [found["requested"] for found in sets(handler)] == [["third"]]
