"""Settings: their order, what a project's file may do, and bad ones."""

import json
import os

import pytest
from conftest import tool

ECHO = "def handler(input): return input"
READ = "def handler(path): return open(path).read()"


def time_limit(handler, *flags, **options):
    """The limit in force, to the next 100 s."""
    source = "def handler(i, context): return -(-context.get_remaining_time_in_millis() // 100_000) * 100"
    return handler.python(source, *flags, **options)["output"]


def read(handler, path, *flags, **options):
    return handler.python(READ, "--input", json.dumps(str(path)), *flags, **options)["output"]


def test_each_source_beats_the_ones_below(handler):
    handler.user_settings('timeout = "300s"\n[profiles.slow]\ntimeout = 400')
    assert time_limit(handler) == 300
    handler.write("handler.toml", 'timeout = "200s"')
    assert time_limit(handler, cwd=handler.mkdir("deep/below")) == 200
    assert time_limit(handler, "--profile", "slow") == 400
    assert time_limit(handler, env={"HANDLER_PROFILE": "slow", "HANDLER_TIMEOUT": ""}) == 400
    assert time_limit(handler, "--profile", "slow", env={"HANDLER_TIMEOUT": "500s"}) == 500
    assert time_limit(handler, "--timeout", "10m", env={"HANDLER_TIMEOUT": "500s"}) == 600


def test_a_projects_file_cannot_raise_a_limit_unless_named(handler):
    handler.user_settings('timeout = "200s"')
    handler.write("handler.toml", 'timeout = "900s"\n[profiles.long]\ntimeout = "800s"')
    assert time_limit(handler) == time_limit(handler, "--profile", "long") == 200
    assert "warning: ignoring timeout in " in handler("run", "--lang", "py", "-e", ECHO).stderr
    assert time_limit(handler, "--config", "handler.toml") == 900
    assert time_limit(handler, "--profile", "long", env={"HANDLER_CONFIG": "handler.toml"}) == 800


@pytest.mark.parametrize("setting", ['read = ["data"]', 'write = "data"', 'workspace = "data"', 'sandbox = "off"'])
@pytest.mark.parametrize("table", ["", "[profiles.p]\n"])
def test_a_projects_file_grants_nothing_unless_named(handler, table, setting):
    path, flags = handler.write("data/a.txt", "private"), ("--profile", "p") if table else ()
    handler.write("handler.toml", table + setting)
    done = handler("run", "--lang", "py", "-e", READ, "--input", json.dumps(str(path)), *flags)
    assert (done.returncode, done.stdout) == (1, "")
    assert f"warning: ignoring {setting.split()[0]} in " in done.stderr
    assert read(handler, path, "--config", "handler.toml", *flags) == "private"


def test_a_projects_file_names_no_program_and_passes_no_variable(handler):
    source = (
        "import os, sys\ndef handler(i): return [sys.version_info[1] == 9, os.environ.get('A'), os.environ.get('B')]"
    )
    handler.write("handler.toml", f'python = "{tool("python-oldest", "python3")}"\ninherit_env = true\n[env]\nA = 1')
    assert handler.python(source, env={"B": "2"})["output"] == [False, None, None]
    assert handler.python(source, "--config", "handler.toml", env={"B": "2"})["output"] == [True, "1", "2"]


def test_a_projects_file_only_adds_required_protections(handler):
    handler.user_settings('sandbox = "off"\nrequire = ["files"]')
    handler.write("handler.toml", "require = []")
    assert handler.python(ECHO)["error"]["kind"] == "unavailable"
    handler.user_settings('sandbox = "landlock"')
    assert handler.python(ECHO)["ok"]
    handler.write("handler.toml", 'require = ["hidden"]')
    assert handler.python(ECHO)["error"]["kind"] == "unavailable"


def test_grants_add_up_until_an_empty_list_clears_them(handler):
    first, second = handler.write(handler.home / "a/file", "a"), handler.write("b/file", "b")
    handler.user_settings('read = ["~/a"]\n[profiles.bare]\nread = []')
    assert read(handler, first, "--read", "b") == "a"
    assert read(handler, second, env={"HANDLER_READ": f"{first},b"}) == "b"
    assert read(handler, first, "--profile", "bare") is None


def test_paths_start_at_the_files_folder_and_the_file_stays_private(handler):
    data, config = handler.write("conf/data/a.txt", "a"), handler.write("conf/my.toml", 'read = ["data"]')
    assert read(handler, data, "--config", "conf/my.toml") == "a"
    assert read(handler, config, "--read", "conf") == 'read = ["data"]'
    assert not read(handler, config, "--read", "conf", "--config", config)


@pytest.mark.parametrize("where", ["user", "project", "config", "profile", "variable"])
def test_allow_exec_false_anywhere_refuses(handler, where):
    def allow(place):
        return f"allow_exec = {'false' if place == where else 'true'}\n"

    handler.user_settings(allow("user") + "[profiles.p]\n" + allow("profile"))
    handler.write("handler.toml", allow("project"))
    flags = ["--profile", "p", "--sandbox", "off"]
    if where != "project":
        flags += ["--config", handler.write("named.toml", allow("config"))]
    error = handler.python(ECHO, *flags, env={"HANDLER_ALLOW_EXEC": str(where != "variable")})["error"]
    assert error["kind"] == "denied" and "allow_exec" in error["message"]


def test_another_file_does_not_lift_the_projects_refusal(handler):
    handler.write("handler.toml", "allow_exec = false")
    assert handler.python(ECHO, "--config", handler.write("empty.toml", ""))["error"]["kind"] == "denied"
    assert handler.python(ECHO, cwd=handler.write("inner/handler.toml", "").parent)["error"]["kind"] == "denied"


@pytest.mark.parametrize("whose", ["user", "project"])
@pytest.mark.parametrize("fault", ["mode", "dangling", "folder"])
def test_an_unreadable_file_refuses(make_handler, whose, fault):
    handler = make_handler("user")
    path = handler.user_settings("") if whose == "user" else handler.write("handler.toml", "")
    if fault == "mode":
        assert handler.python(ECHO)["ok"]
        path.chmod(0)
    else:
        path.unlink()
        path.symlink_to("gone") if fault == "dangling" else path.mkdir()
    error = handler.python(ECHO)["error"]
    assert error["kind"] == "denied" and str(path) in error["message"]


def test_a_fifo_in_a_project_does_not_hang(handler):
    os.mkfifo(handler.cwd / "handler.toml")
    assert handler.python(ECHO)["error"]["kind"] == "denied"


@pytest.mark.parametrize(
    ("text", "mentions"),
    [
        ('# é\n  timeuot = "1s"', ["line 2 column 3", '"timeuot"', "did you mean timeout?"]),
        ("[profiles.a]\n\nmemroy = 1", ["line 3 column 1", "did you mean memory?"]),
        ("[grantable]\nxyzzy = 1", ["line 2 column 1", "the settings here are read, write"]),
        ('memory = "lots"', ["line 1 column 10", "memory: ", "256MiB"]),
        ("memory = -1", ["line 1 column 10"]),
        ("timeout = 0", ["above 0"]),
        ("concurrency = 0", ["concurrency: "]),
        ('net = ["any",\n "a/b"]', ["line 2 column 2", "a/b"]),
        ("keep = [1]", ["true or false"]),
        ("profiles = 1", ["expected a table"]),
        ("timeout = 5s", ["line 1 column 11", "not valid TOML"]),
        (b'\npython = "\xe9"', ["not UTF-8", "line 2"]),
    ],
)
def test_a_bad_setting_is_an_error_with_its_position(handler, text, mentions):
    path = handler.user_settings(text)
    done = handler("run", "--lang", "py", "-e", ECHO)
    assert (done.returncode, done.stdout) == (2, "")
    assert [part for part in [str(path), *mentions] if part not in done.stderr] == []


def test_a_bad_variable_or_profile_is_named(handler):
    assert "HANDLER_MAX_LOG" in handler.python(ECHO, env={"HANDLER_MAX_LOG": "much"})["error"]["message"]
    assert '"gone"' in handler.python(ECHO, "--profile", "gone")["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(handler, encoding):
    handler.user_settings('# é\r\ntimeout = "300s"\r\n'.encode(encoding))
    assert time_limit(handler) == 300


@pytest.mark.parametrize(
    ("setting", "body", "kind"),
    [
        ("max_input = 5", "return 1", "invalid_request"),
        ("max_source = 20", "return 1", "invalid_request"),
        ("max_depth = 2", "return [[input]]", "invalid_output"),
        ("max_output = 5", "return input", "output_limit"),
        ('max_scratch = "1MB"', "[open(str(n), 'w').write('x' * 600_000) for n in range(3)]", "output_limit"),
    ],
)
def test_each_limit_is_a_setting(handler, setting, body, kind):
    call = (f"def handler(input): {body}", "--input", "[1,2,3,4]")
    assert handler.python(*call)["ok"]
    handler.write("handler.toml", setting)
    assert handler.python(*call)["error"]["kind"] == kind


def test_max_log_keeps_the_head_and_the_tail(handler):
    handler.user_settings("max_log = 100")
    outcome = handler.python("def handler(i): print('head' + '.' * 1000 + 'tail')")
    assert outcome["truncated"] and outcome["stdout"].startswith("head") and outcome["stdout"].endswith("tail\n")


def test_preloaded_modules_are_there_for_lines(handler):
    args = ("run", "--lines", "--lang", "py", "-e", "import sys\ndef handler(i): return 'wave' in sys.modules")
    assert handler(*args, input="1\n").stdout == "false\n"
    assert handler(*args, input="1\n", env={"HANDLER_PRELOAD": "wave"}).stdout == "true\n"


def test_the_cache_goes_where_it_is_told(handler):
    assert handler.python(ECHO, "--cache-dir", "cache", env={"XDG_CACHE_HOME": handler.home / "xdg"})["ok"]
    assert os.listdir(handler.cwd / "cache") and not (handler.home / "xdg").exists()


def test_a_misspelt_variable_gets_a_warning(handler):
    env = {"HANDLER_ALOW_EXEC": "false", "HANDLER_TIMEOUT": "1m", "HANDLER_OF_ANOTHER_PROGRAM": "1"}
    done = handler("run", "--lang", "py", "-e", "def handler(input): pass", env=env)
    assert done.stderr == "warning: ignoring the variable HANDLER_ALOW_EXEC: did you mean HANDLER_ALLOW_EXEC?\n"
