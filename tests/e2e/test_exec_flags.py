"""`handler exec` with arguments, --ask, --user and --runner, and as the runner of a shell agent."""

import os
import pty
import pwd
import re
import select
import shutil
import signal
import subprocess

import pytest
from conftest import LAYERS, ROOT, SYSTEM_PATH, processes_with, wait_until
from test_exec import audit, endings, sleeper

PROMPT = "[y]es, [n]o, [q]uit: "
PRINT_ARGUMENTS = {
    "s.sh": 'printf "%s|" "$@"',
    "s.py": "import sys\nfor argument in sys.argv[1:]: print(argument, end='|')",
    "s.js": "for (const argument of process.argv.slice(2)) process.stdout.write(argument + '|')",
}
# What ssa sets with `ulimit -f 98`.
SMALL_FILES = 50_176


class Terminal:
    """A program with a controlling terminal, which is none of its standard streams."""

    def __init__(self, handler, command, typed_ahead=b"", **options):
        self.ours, self.theirs = pty.openpty()
        os.write(self.ours, typed_ahead)
        if handler.account:
            os.fchown(self.theirs, handler.account.pw_uid, -1)
        # The first terminal that a session's leader opens becomes its controlling one.
        command = ["/bin/sh", "-c", ': <>"$0" && exec "$@"', os.ttyname(self.theirs), *command]
        self.process = subprocess.Popen(command, **handler.options(start_new_session=True, **options))
        handler.started.append(self.process)

    def answer(self, keys):
        """Types at the next prompt, and gives what came before it."""
        shown = b""
        while not shown.endswith(PROMPT.encode()):
            assert select.select([self.ours], [], [], 60)[0], shown
            shown += os.read(self.ours, 65536)
        os.write(self.ours, keys)
        return shown.decode()

    def finish(self, seconds=60):
        stdout, stderr = self.process.communicate(timeout=seconds)
        os.close(self.ours)
        os.close(self.theirs)
        return self.process.returncode, stdout, stderr


def ask(handler, script, *flags, **options):
    with handler.write(handler.root / "script", script).open() as stdin:
        return Terminal(handler, handler.command("exec", "--ask", *flags), stdin=stdin, **options)


@pytest.mark.parametrize(
    ("keys", "code", "ending"),
    [(b"y\n", 5, "exit"), (b"No\n", 2, "denied"), (b"q\n", 130, "cancelled"), (b"\4", 130, "cancelled"),
     (b"\3", 130, "cancelled")],
)  # fmt: skip
def test_ask(handler, keys, code, ending):
    terminal = ask(handler, "touch ran; exit 5", typed_ahead=b"y\n")
    assert "touch ran; exit 5" in terminal.answer(b"\n")
    terminal.answer(keys)
    assert terminal.finish()[:2] == (code, "")
    assert (handler.cwd / "ran").exists() == (ending == "exit")
    assert endings(handler.data)[0][0] == ending


def test_ask_shows_what_could_hide_a_command(handler):
    terminal = ask(handler, "rm x #\recho hi\x1b[2K\x08\u202e\u200b\x9b\u00a0 né東 'a' \\\nlast")
    shown = terminal.answer(b"n\n")
    assert "1 | rm x #\\u000decho hi\\u001b[2K\\u0008\\u202e\\u200b\\u009b\\u00a0 né東 'a' \\\r\n   2 | last" in shown
    assert "2-line shell script" in shown
    terminal.finish()


def test_ask_refuses_without_a_terminal(handler):
    done = handler("exec", "--ask", handler.write("s.sh", "touch ran"), input="y\n", start_new_session=True)
    assert (done.returncode, (handler.cwd / "ran").exists()) == (2, False)
    assert "needs a terminal" in done.stderr


def executable(handler, name, text):
    path = handler.write(handler.root / name, text)
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("name", PRINT_ARGUMENTS)
def test_arguments_reach_the_script_as_they_are(handler, name):
    arguments = ["a b", "", "--help", "--", "-e", "$(touch ran) *", "é\n東"]
    done = handler("exec", handler.write(name, PRINT_ARGUMENTS[name]), "--timeout", "1m", "--", *arguments)
    assert (done.returncode, done.stdout) == (0, "|".join(arguments) + "|"), done.stderr
    assert audit(handler.data)[0]["args"] == arguments


def test_the_file_may_be_stdin_or_follow_the_dashes(handler):
    script = PRINT_ARGUMENTS["s.sh"]
    handler.write("-s.sh", script)
    assert handler("exec", "--", "-s.sh").stdout == "|"
    assert handler("exec", "--", "-s.sh", "a").stdout == "a|"
    assert handler("exec", "-", "--", os.fsdecode(b"\xff"), input=script.encode()).stdout == b"\xff|"
    done = handler("exec", "--", "a", input=script)
    assert done.returncode == 2
    assert "handler exec - -- ARG" in done.stderr


def test_arguments_are_shown_for_approval_and_masked_on_record(handler):
    terminal = ask(handler, "true", "--secret", "KEY", "-", "--", "a b\x1b[2K", "hunter22", env={"KEY": "hunter22"})
    assert r'with the arguments ["a b\u{1b}[2K", ' in terminal.answer(b"y\n")
    assert terminal.finish()[0] == 0
    assert audit(handler.data)[0]["args"][1] == "***"


def test_arguments_that_cannot_be_passed_are_refused(handler):
    script = handler.write("s.sh", "echo $#")
    assert handler("exec", script, "--", *["x" * 1000] * 130).stdout == "130\n"
    for words, cause in [(["--", *["x" * 1000] * 131], "128.0 KiB"), (["--runner", "sh", "--", "a"], "a runner")]:
        done = handler("exec", script, *words)
        assert (done.returncode, done.stdout) == (2, "")
        assert cause in done.stderr


def test_a_runner_gets_the_script_on_stdin(handler):
    runner = executable(handler, "runner", '#!/bin/sh\necho "$# $PWD $HANDLER_SCRIPT_LANG $OWN $KEY"; cat; exit 9')
    env = {"OWN": "inherited", "KEY": "hunter2"}
    done = handler("exec", "--runner", runner, "--lang", "py", "--secret", "KEY", input="print(1)", env=env)
    assert (done.returncode, done.stdout) == (9, f"0 {handler.cwd} python inherited ***\nprint(1)")
    assert audit(handler.data)[0]["runner"] == str(runner)
    assert handler("exec", "--runner", "no-such-program", input="true").returncode == 3


def test_a_runner_can_be_a_real_sandbox(handler):
    runner = executable(handler, "runner", "#!/bin/sh\nexec bwrap --ro-bind / / --unshare-all sh -s")
    assert handler("exec", "--runner", runner, input="touch x 2>/dev/null || echo read-only").stdout == "read-only\n"


def test_a_runner_may_clean_up_at_a_timeout_and_is_then_killed(handler):
    marker, script = sleeper()
    script = f"trap '' HUP; trap 'echo cleaning' TERM\n{script}while :; do sleep {marker}; done"
    done = handler("exec", "--runner", "bash", "--timeout", "2s", input=script)
    assert (done.returncode, done.stdout, processes_with(marker)) == (124, "started\ncleaning\n", [])


@pytest.fixture(params=["root", "sudo"])
def caller(request, make_handler):
    """A runner that may become `daemon`: root, or `nobody` under a rule of sudo's that only its own mounts show."""
    if os.geteuid() != 0:
        pytest.fail("these cases need root")
    handler = make_handler("user" if request.param == "sudo" else "root")
    if handler.account:
        rules = handler.root / "sudoers"
        rules.write_text(f"nobody ALL=(daemon) NOPASSWD: {handler.binary} exec-for-caller\nDefaults !fqdn, use_pty\n")
        rules.chmod(0o440)
        user = f"--reuid {handler.account.pw_uid} --regid {handler.account.pw_gid} --clear-groups"
        enter = f'mount --bind {rules} /etc/sudoers && exec setpriv {user} "$@"'
        handler.prefix, handler.account = [shutil.which("unshare"), "--mount", "sh", "-c", enter, "sh"], None
    handler.env["PATH"] = SYSTEM_PATH
    handler.root.chmod(0o755)
    handler.cwd.chmod(0o777)
    return handler


def test_user(caller):
    script = caller.write("s.sh", 'touch made; echo "$KEY $A"; wc -c; echo err >&2; exit 6')
    flags = ["--user", "daemon", "--keep", "--secret", "KEY", "--env", "A=1"]
    done = caller("exec", script, *flags, input="x" * 300_000, env={"KEY": "hunter2"})
    assert (done.returncode, done.stdout, done.stderr[:4]) == (6, "*** 1\n300000\n", "err\n"), done.stderr
    assert (caller.cwd / "made").stat().st_uid == pwd.getpwnam("daemon").pw_uid
    assert (audit(caller.data)[0]["note"], endings(caller.data)) == ("as the user daemon", [("exit", 6)])
    assert next(caller.data.glob("workspaces/*/scripts/*/stdout")).read_text() == done.stdout

    public = caller.write(caller.root / "public", "text")
    assert caller("exec", "--user", "daemon", input=f"cat {public}").returncode == 1
    assert caller("exec", "--user", "daemon", "--read", public, input=f"cat {public}").stdout == "text"
    assert caller("exec", "--user", "daemon", "--timeout", "1s", input="sleep 100").returncode == 124
    spin = caller("exec", "--user", "daemon", "--cpu-time", "100ms", input="while :; do :; done")
    assert "100ms of processor time" in spin.stderr
    proxied = caller("exec", "--user", "daemon", "--net", "any", input="true", env={"HANDLER_PROXY": "http://[::1]:1"})
    assert "bypass the proxy" in proxied.stderr


def test_another_users_script_gets_its_arguments(caller):
    done = caller("exec", "--user", "daemon", "-", "--", "a b", "c", input=PRINT_ARGUMENTS["s.sh"])
    assert done.stdout == "a b|c|", done.stderr


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_a_cancel_kills_another_users_script(caller, sent):
    marker, script = sleeper()
    # Input that the script never reads must not stand in the cancel's way.
    with open("/dev/zero") as endless:
        process = caller.start("exec", "--user", "daemon", caller.write("s.sh", script), stdin=endless)
    assert process.stdout.readline() == "started\n"
    wait_until(lambda: len(processes_with(marker)) == 2)
    process.send_signal(sent)
    process.wait(30)
    if sent == signal.SIGINT:
        assert (process.returncode, processes_with(marker), endings(caller.data)) == (130, [], [("cancelled", None)])
    wait_until(lambda: not processes_with(marker))


def test_the_flags_combine(caller):
    terminal = ask(caller, "id -un", "--user", "daemon", "--runner", "/bin/sh", "--keep")
    assert "as daemon through /bin/sh?" in terminal.answer(b"y\n")
    assert terminal.finish()[:2] == (0, "daemon\n")
    assert next(caller.data.glob("workspaces/*/scripts/*/stdout")).read_text() == "daemon\n"


@pytest.mark.parametrize(
    ("name", "code", "cause"),
    [("root", 2, "as root"), ("0", 2, "as root"), ("me", 2, "as you"), ("-x", 2, "no user"), ("daemon", 3, "sudo")],
)
def test_users_that_are_refused(make_handler, name, code, cause):
    handler = make_handler("user")
    name = (handler.account or pwd.getpwuid(os.geteuid())).pw_name if name == "me" else name
    done = handler("exec", f"--user={name}", input="touch ran")
    assert (done.returncode, (handler.cwd / "ran").exists()) == (code, False)
    assert cause in done.stderr


def under_ssa(handler, call):
    """Starts a parent that follows ssa's protocol, and makes this call of the documented runner."""
    text = re.search(r"```sh\n(#!/bin/sh\n[^`]*SSA_PID[^`]*)```", (ROOT / "docs/agents.md").read_text())[1]
    env = {"PATH": f"{handler.binary.parent}:{SYSTEM_PATH}", "RUNNER": executable(handler, "runner", text)}
    handler.write("script", "echo out; echo err >&2; exit 3")
    return Terminal(handler, ["sh", "-c", f"trap 'echo aborted; exit' USR1\n{call}\necho code $?"], env=env)


@pytest.mark.parametrize(("keys", "expected"), [(b"y\n", "out\nerr\ncode 3\n"), (b"q\n", "aborted\n")])
def test_the_documented_runner_for_ssa(handler, keys, expected):
    terminal = under_ssa(handler, 'export SSA_PID=$$; (ulimit -f 98; cat script | "$RUNNER" 2>&1)')
    terminal.answer(keys)
    assert terminal.finish()[1].endswith(expected)


def test_the_documented_runner_leaves_the_asking_to_a_later_ssa(handler):
    assert under_ssa(handler, '"$RUNNER" <script 2>&1').finish()[1] == "out\nerr\ncode 3\n"


def limit_files(handler):
    handler.prefix += [shutil.which("prlimit"), f"--fsize={SMALL_FILES}"]


@pytest.mark.parametrize("layers", LAYERS)
def test_a_small_limit_on_files_leaves_a_script_confined(handler_as_each_user, layers):
    handler = handler_as_each_user
    outside = handler.write(handler.root / "outside", "text")
    script = f"cat {outside} || echo hidden; head -c 60000 /dev/zero >big; wc -c <big"
    assert handler("exec", "--sandbox", layers, input=script).stdout == "hidden\n60000\n"
    limit_files(handler)
    done = handler("exec", "--sandbox", layers, input=script)
    assert done.stdout == f"hidden\n{SMALL_FILES}\n", done.stderr
    usual, limited = [line["protections"] for line in audit(handler.data) if line["event"] == "ended"]
    assert limited == usual
    assert handler.leftovers() == []


@pytest.mark.parametrize("name", PRINT_ARGUMENTS)
def test_every_language_runs_under_a_small_limit_on_files_with_an_empty_cache(handler, name):
    limit_files(handler)
    # The grants alone make the supervisor's set-up larger than the limit.
    grants = [f"--read={handler.mkdir(handler.root / ('x' * 240 + str(number)))}" for number in range(250)]
    script = handler.write(name, PRINT_ARGUMENTS[name])
    done = handler("exec", script, *grants, "--", "a", env={"XDG_CACHE_HOME": handler.root / "cache"})
    assert (done.returncode, done.stdout) == (0, "a|"), done.stderr


def test_a_script_that_is_too_large_to_record_does_not_run(handler):
    limit_files(handler)
    done = handler("exec", input=f"touch ran #{'x' * SMALL_FILES}")
    assert (done.returncode, (handler.cwd / "ran").exists()) == (3, False)
    assert "File too large" in done.stderr


def test_a_host_that_is_killed_under_a_small_limit_on_files_leaves_nothing(handler):
    limit_files(handler)
    marker, script = sleeper()
    process = handler.start("exec", handler.write("s.sh", script))
    wait_until(lambda: len(processes_with(marker)) == 2)
    process.kill()
    wait_until(lambda: not processes_with(marker) and not any(handler.tmp.iterdir()))
