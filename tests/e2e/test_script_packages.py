"""Packages, allowed hosts and secrets for scripts: through `exec`, `agent` and the MCP tools."""

import json
import pwd
import signal
import subprocess
from pathlib import Path

import pytest
from conftest import LAYERS, wait_until
from mcp_client import over_http, over_stdio
from serving import Server
from test_agent import fence, model  # noqa: F401
from test_exec import audit, endings
from test_exec_flags import ask, caller  # noqa: F401
from test_network import make_site  # noqa: F401
from test_packages import block, handler, registry, sets  # noqa: F401

# ruff: noqa: F811 (the fixtures are imported)

TINY = "import tiny; print(tiny.VERSION)"
SECRET = "hunter2-value"


def test_a_python_script_gets_its_packages_and_cannot_change_them(handler, registry):
    registry.wheel("other")
    handler.write("tiny.py", "VERSION = 'of the workspace'")
    script = handler.write("s.py", f"{block('tiny')}import other\n{TINY}\nopen(tiny.__file__ + 'x', 'w')")
    for layer in LAYERS:
        done = handler("exec", script, "--with", "other", "--sandbox", layer)
        assert (done.stdout, done.returncode) == ("1.0\n", 1), done.stderr
        assert "__init__.pyx" in done.stderr
    assert len(sets(handler)) == 1
    saved, ended = audit(handler.data)[:2]
    assert (saved["with"], ended["packages"]) == (["other"], ["other==1.0", "tiny==1.0"])


def test_a_node_script_gets_its_packages_and_then_the_workspaces(handler, registry, node):
    registry.npm("small", "module.exports = require('@deep/er')", dependencies={"@deep/er": "*"})
    registry.npm("@deep/er", "module.exports = 'declared'")
    for name in ["small", "own"]:
        handler.write(f"node_modules/{name}/index.js", "module.exports = 'local'")
    scripts = ["console.log(require('small'), require('own'))"]
    scripts += ["import a from 'small'\nimport b from 'own'\nconsole.log(a, b)"]
    for script in scripts:
        for flags in [["--sandbox", "landlock"], ["--sandbox", "namespaces"], ["--secret", "KEY"]]:
            text = f"{block('small', sign='//')}{script} // {SECRET}"
            done = handler("exec", "--lang", "node", "--node", node, *flags, input=text, env={"KEY": SECRET})
            assert done.stdout == "declared local\n", done.stderr
    assert audit(handler.data)[1]["packages"] == ["@deep/er@1.0.0", "small@1.0.0"]


def test_a_shell_script_gets_both_kinds_and_its_text_declares_none(handler, registry):
    registry.npm("small", "module.exports = 7")
    handler.user_settings('python_packages = ["tiny"]')
    script = f"python3 <<'E'\n{block('absent')}{TINY}\nE\nnode -p 'require(\"small\")'"
    done = handler("exec", "--with", "npm:small", input=script)
    assert done.stdout == "1.0\n7\n", done.stderr
    handler.user_settings('node_packages = ["small"]')
    assert handler("exec", "--node", "/no/node", input="echo ran").stdout == "ran\n"


@pytest.mark.parametrize(
    ("flags", "env", "code", "cause"),
    [
        (["--with", "absent"], {}, 1, "cannot install absent"),
        (["--with", "./tiny"], {}, 2, "not the name of a package"),
        (["--with", "tiny"], {"HANDLER_GRANTABLE_INSTALL": "false"}, 2, "does not install"),
        (["--with", "tiny", "--runner", "sh"], {}, 2, "its own interpreter"),
        (["--net", "api.localhost", "--runner", "sh"], {}, 3, "run it with no runner"),
    ],
)
def test_nothing_runs_without_what_it_asked_for(handler, flags, env, code, cause):
    done = handler("exec", *flags, input="touch ran", env=env)
    assert (done.returncode, (handler.cwd / "ran").exists()) == (code, False)
    assert cause in done.stderr
    assert endings(handler.data) == ([("dependency", None)] if code == 1 else [])


@pytest.mark.parametrize(
    ("name", "script", "hint"),
    [
        ("a.py", "import docx_absent", '# dependencies = ["docx-absent"]'),
        ("a.js", "require('absent/part')", '// dependencies = ["absent"]'),
        ("a.mjs", "import '@scope/absent'", '// dependencies = ["@scope/absent"]'),
        ("a.js", "require('./absent')", None),
    ],
)
def test_a_failed_import_gets_a_hint(handler, node, name, script, hint):
    done = handler("exec", handler.write(name, script), "--node", node)
    assert done.returncode == 1
    assert hint in done.stderr if hint else "note:" not in done.stderr


def test_installing_waits_for_approval_is_outside_the_time_limit_and_can_be_cancelled(handler, registry):
    terminal = ask(handler, TINY, "--lang", "py", "--with", "tiny")
    assert "with tiny?" in terminal.answer(b"n\n")
    assert (terminal.finish()[0], registry.requests) == (2, [])

    registry.flowing.clear()
    process = handler.start("exec", handler.write("s.py", block("tiny") + TINY), "--timeout", "1ms")
    wait_until(registry.downloads)
    assert process.poll() is None
    process.send_signal(signal.SIGINT)
    assert (process.wait(30), list(handler.sets.iterdir())) == (130, [])
    assert endings(handler.data) == [("denied", None), ("cancelled", None)]


def test_another_user_gets_a_copy_of_the_callers_packages(caller, registry):
    registry.npm("small", "module.exports = 7")
    registry.wheel("large", files={"large/data": "x" * 300_000})
    registry.attach(caller, "pip")
    subprocess.run(["chown", "-R", f"--reference={caller.home}", caller.root / "cache"], check=True)
    source = "import os, sys, large\nfolder = large.__path__[0]\n"
    source += "print(os.getuid(), os.path.getsize(folder + '/data'), sys.stdin.read(), folder)"
    done = caller("exec", caller.write("s.py", block("large") + source), "--user", "daemon", input="in")
    *said, folder = done.stdout.split() or [done.stderr]
    assert said == [str(pwd.getpwnam("daemon").pw_uid), "300000", "in"], done.stderr
    assert not Path(folder).parents[1].exists()
    assert audit(caller.data)[1]["packages"] == ["large==1.0"]
    script = caller.write("s.mjs", "import n from 'small'\nconsole.log(n)")
    done = caller("exec", script, "--with", "small", "--user", "daemon")
    assert done.stdout == "7\n", done.stderr


def test_an_agent_installs_what_its_user_names_and_no_more_unless_allowed(handler, registry, model):
    registry.wheel("other")
    other = fence(block("other") + "import other; print('got it')", "python")
    model.replies = [fence(f"python3 -c '{TINY}'"), other, "DONE"]
    assert handler(*model.flags, "--with", "tiny", "x").returncode == 0
    assert "Python has these packages: tiny. You cannot" in model.seen[0]["messages"][0]["content"]
    assert model.told(1) == "exit code: 0\noutput:\n1.0\n"
    assert model.told(2).startswith("Nothing ran: this host does not install")
    assert not any("other" in path for path in registry.requests)

    model.seen.clear()
    model.replies = [fence("import absent", "py"), fence(block("absent") + "1", "py"), other, "DONE"]
    assert handler(*model.flags, "--allow-install", "x").returncode == 0
    assert '# dependencies = ["absent"]' in model.told(1)
    assert model.told(2).startswith("Nothing ran: cannot install absent")
    assert model.told(3) == "exit code: 0\noutput:\ngot it\n"

    model.seen.clear()
    assert (handler(*model.flags, "--with", "absent", "x").returncode, model.seen) == (1, [])


def connect(handler, transport, *flags):
    if transport == "stdio":
        return over_stdio(handler, *flags)
    return over_http(Server(handler, "--workspace", ".", *flags))


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_the_tools_install_only_where_that_is_allowed(handler, registry, transport):
    registry.wheel("other")
    registry.npm("small", "module.exports = 7")
    source = "import other\ndef handler(input): return other.VERSION"
    calls = [
        ("run_python", {"script": block("other") + "import other; print(other.VERSION)"}, "1.0\n"),
        ("run_python", {"script": "import other; print(other.VERSION)", "packages": ["other"]}, "1.0\n"),
        ("run_node", {"script": "import n from 'small'\nconsole.log(n)", "packages": ["small"]}, "7\n"),
        ("run_handler", {"language": "python", "source": source, "packages": ["other"]}, '"1.0"'),
    ]
    with connect(handler, transport, "--allow-install") as tools:
        assert "packages" in tools.list()["run_node"].input_schema["properties"]
        for name, arguments, expected in calls:
            assert tools.text(name, **arguments).endswith(expected)
        assert tools.error("run_python", script="1", packages=["absent"]).startswith("dependency")
    for process in handler.started:
        process.terminate()
        process.wait(60)

    # That they are now in the cache makes no difference.
    handler.user_settings("" if transport == "stdio" else 'python_packages = ["tiny"]')
    with connect(handler, transport, *(["--with", "tiny"] if transport == "stdio" else [])) as tools:
        wait_until(lambda: ["tiny"] in [found["requested"] for found in sets(handler)])
        listed = tools.list()["run_python"]
        assert "packages" not in listed.input_schema["properties"]
        assert "Python has these packages: tiny." in listed.description
        assert tools.text("run_python", script=TINY).endswith("1.0\n")
        for name, arguments, _ in calls:
            assert "`grantable.install` setting" in tools.error(name, **arguments)


def fetching(site):
    """Python that gets one granted page, is refused another, and lets the secret slip in pieces."""
    return f"""import os, sys, time, urllib.request
print(urllib.request.urlopen({site.url()!r}).read().decode())
for piece in os.environ['KEY']: print(piece, end='', flush=True); time.sleep(0.002)
print()
open(os.environ['KEY'] + '.txt', 'w').close()
try: urllib.request.urlopen({site.url("other.localhost")!r})
except OSError: pass
try: urllib.request.urlopen('http://' + os.environ['KEY'] + '.localhost:{site.port}')
except OSError: pass
"""


def assert_named_and_masked(text, handler):
    assert "hello\n***\n" in text, text
    assert "other.localhost" in text
    records = [path for folder in (handler.data, handler.cwd / ".agent") for path in folder.rglob("*")]
    assert SECRET.encode() not in text.encode() + b"".join(path.read_bytes() for path in records if path.is_file())
    assert audit(handler.data)[1]["refused_hosts"] == ["other.localhost", "***.localhost"]


FLAGS = ["--net", "api.localhost", "--secret", "KEY", "--keep"]


@pytest.mark.parametrize("layer", ["landlock", "namespaces"])
def test_hosts_and_secrets_in_exec(handler, make_site, layer):
    site = make_site()
    done = handler("exec", handler.write("s.py", fetching(site)), *FLAGS, "--sandbox", layer, env={"KEY": SECRET})
    assert_named_and_masked(done.stdout + done.stderr, handler)
    assert ("--net other.localhost" in done.stderr, site.connections) == (True, 1)


def test_hosts_and_secrets_for_another_user(caller, make_site):
    script = caller.write("s.py", fetching(make_site()))
    done = caller("exec", script, *FLAGS, "--user", "daemon", env={"KEY": SECRET})
    assert_named_and_masked(done.stdout + done.stderr, caller)


def test_hosts_and_secrets_in_the_agent(handler, make_site, model):
    model.replies = [fence(fetching(make_site()), "python"), "DONE"]
    done = handler(*model.flags, *FLAGS, "x", env={"KEY": SECRET})
    assert "Network access: api.localhost." in model.seen[0]["messages"][0]["content"]
    assert_named_and_masked(model.told(1), handler)
    assert SECRET not in done.stderr + json.dumps(model.seen)


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_hosts_and_secrets_in_the_tools(handler, make_site, transport):
    script, handler.env["KEY"] = fetching(make_site()), SECRET
    with connect(handler, transport, *FLAGS) as tools:
        assert_named_and_masked(tools.text("run_python", script=script), handler)
        for ending in ["pass", "raise ValueError(os.environ['KEY'])"]:
            result = tools.call("run_handler", language="python", source=f"{script}def handler(input): {ending}")
            assert_named_and_masked(result.content[0].text + "\n", handler)
        assert_named_and_masked(tools.text("code_execution", action="python", code=script), handler)
