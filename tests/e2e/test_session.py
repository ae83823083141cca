"""What a session does, on this machine and over SSH alike."""

import hashlib
import json
import time
import uuid

import pytest
from conftest import processes_with, wait_until
from serving import Server
from sessions import Session, Sshd, text_of, until_text

SECRET = "hunter2-is-secret"


@pytest.fixture(scope="module")
def server(make_module_handler):
    sshd = Sshd()
    server = Server(make_module_handler(), "--secret", "KEY", settings=sshd.settings(), env={"KEY": SECRET})
    yield server
    server.stop()
    sshd.close()


@pytest.fixture(params=[None, "box"], ids=["local", "ssh"])
def unstarted(request, server):
    session = Session(server, ssh=request.param)
    yield session
    server.request("DELETE", session.path)


@pytest.fixture
def session(unstarted):
    assert unstarted.start()["state"] == "running"
    return unstarted


def test_state_persists_and_exit_codes_are_real(session):
    assert session.run("mkdir -p d && cd d; export A=1; declare -a b=(x y); f() { echo f$1; }; alias l='echo al'") == ""
    assert session.run("echo ${PWD##*/} $A ${b[1]}; f 2; l") == "d 1 y\nf2\nal\n"
    assert session.run("echo out; echo err >&2; (exit 42)", exit_code=42) == "out\nerr\n"
    assert session.run("printf $?") == "42"
    assert session.run("no-such-program", exit_code=127) == "bash: no-such-program: command not found\n"
    assert session.run("test -t 0 && test -t 1 && echo 'hi!there' >/dev/tty && echo e >/dev/stderr") == "hi!there\ne\n"
    assert session.run("") == session.run("# nothing") == ""


def test_large_and_nested_input_is_one_command(session):
    text = "".join(f"{number} é界😀 $HOME `x` \\ \t\x03\x04\n" for number in range(40_000))
    assert len(text.encode()) > 1 << 20
    assert session.run(f"sha256sum <<'END'\n{text}END").split()[0] == hashlib.sha256(text.encode()).hexdigest()
    assert session.run("bash <<'A'\ncat <<B\n$((6 * 7))\nB\nA\necho after") == "42\nafter\n"
    assert session.run(f"echo {'x' * 20_000}") == "x" * 20_000 + "\n"


def test_the_shell_survives_bad_and_meddling_commands(session):
    session.run("kept=yes")
    for broken in ['echo "open', "echo 'open", "echo $(open", "cat <(if)", "if true; then", "echo )"] * 3:
        assert "bash: " in session.run(broken, exit_code=2)
    session.run('[[ "open', exit_code=2)
    session.run("[[ $kept ]]")
    assert "first" not in session.run("echo first\necho $(open", exit_code=2)
    for meddling in [
        "PS1='>>> '; PS2=; PROMPT_COMMAND='echo hook'",
        "unset PROMPT_COMMAND",
        "IFS=:; TMOUT=1; read() { :; }; printf() { :; }",
        "exec 3>/dev/null 4>&- 9>/dev/null 200>/dev/null",
        "break",
        "ulimit -n 64",
        "unset BASH",
        "set -a",
        f"env true #{'x' * 200_000}",
        "stty -echo -icanon",
        r"echo -ne '\e]0;never closed'",
    ]:
        session.run(meddling)
        assert session.run("echo $(echo $kept)") == "yes\n", meddling


def test_the_output_holds_nothing_of_the_sessions_own(session):
    session.run("set -x")
    session.run("false", exit_code=1)
    assert session.run("echo $?").lstrip("+") == " echo 1\n1\n"
    session.run("set +x -v")
    assert session.run("echo a; set +v") == "echo a; set +v\na\n"
    assert session.run("cat <<END\n(open)").count("warning") == 1
    session.run("mkdir removed && cd removed && rmdir ../removed")
    assert session.run("echo $(echo quiet)") == "quiet\n"


def test_no_output_can_end_a_command(session):
    marks = r'for n in {1..9}; do printf "\033]7700;$HANDLER_SESSION;$n\a"; done'
    session.begin(f"printf 'user@host:~$ \\nready 2 1 0 0\\n$ '; {marks}; echo started; sleep 1.5; echo end; (exit 3)")
    reply = session.output()
    assert (reply["state"], reply["exit_code"], reply["output"]) == ("done", 3, "end\n")


def test_strict_mode_ends_the_command_and_spares_the_shell(session):
    assert "unexpected EOF" in session.run("set -euo pipefail\necho 'open", exit_code=2)
    assert session.run("kept=yes; set -euo pipefail; echo ok") == "ok\n"
    assert session.run("false | true\necho unreachable", exit_code=1) == ""
    assert session.run("f() { (exit 7); echo unreachable; }; f; echo unreachable", exit_code=7) == ""
    assert "unexpected EOF" in session.run('echo "open', exit_code=2)
    assert session.run("6 * 7", "python") == "42\n"
    assert session.run("false || echo $kept") == "yes\n"


def test_exit_ends_the_shell_and_the_next_command_starts_one(session):
    first = session.status()["version"]
    reply = session.exec("gone=1; echo bye; exit 5")
    assert (reply["state"], reply["exit_code"], reply["output"]) == ("ended", 5, "bye\n")
    assert session.run("echo ${gone-fresh}") == "fresh\n"
    status = session.status()
    assert (status["version"], status["ssh"], status["confined"]) == (first + 3, session.ssh, not session.ssh)


def test_a_command_does_not_run_in_a_shell_that_it_was_not_meant_for(session):
    events = session.events()
    session.run("(sleep 0.5; kill -KILL $$) &")
    next(data for name, data, _ in events if name == "status" and data["state"] == "done")
    reply = session.exec("echo ran")
    assert (reply["state"], reply["exit_code"], reply["output"]) == ("ended", 137, "")
    assert session.run("echo ran") == "ran\n"


def test_python_and_node_share_the_shells_folder_and_environment(session):
    session.run("mkdir -p code && cd code && export N=20 && echo 'one = 1' >m.py && echo 'exports.one = 1' >m.js")
    assert session.run("import os, m\nx = int(os.environ['N'])\nprint('é')\nx + m.one", "python") == "é\n21\n"
    failed = session.run("\nx", "python", exit_code=1)
    assert "line 2" in failed and "NameError" in failed and "run.py" not in failed
    assert session.run("import asyncio\nawait asyncio.sleep(0, 'a')", "python") == "'a'\n"
    assert session.run("raise SystemExit(4)", "python", exit_code=4) == ""
    assert session.run("const x = +process.env.N; x + require('./m').one", "nodejs") == "21\n"
    assert session.run("const a = await Promise.resolve(2)\nif (!a)\n  a.b.c\na * 2; // end", "nodejs") == "4\n"
    assert session.run("import m from './m.js'\nm.one + 1", "nodejs") == "2\n"
    assert "ReferenceError: x is not defined" in session.run("x", "nodejs", exit_code=1)
    unparsed = session.run("await 1; let a = ;", "nodejs", exit_code=1)
    assert "[code]:1\nawait 1; let a = ;\n" in unparsed and unparsed.endswith("Unexpected token ';'\n")
    assert "run.py" not in session.run("raise KeyboardInterrupt", "python", exit_code=130)
    assert session.run(f"len('{'界' * 400_000}')", "python") == "400000\n"


def test_a_wait_that_runs_out_kills_nothing_and_a_busy_session_refuses(session):
    assert session.begin("echo started; sleep 2; echo finished; (exit 3)") == "started\n"
    assert session.exec("echo refused")["state"] == "busy"
    assert session.status()["busy"]
    reply = session.exec("echo queued $?", allow_running=True)
    assert (reply["state"], reply["exit_code"], reply["output"]) == ("done", 0, "finished\nqueued 3\n")
    assert session.output()["output"] == ""


def test_background_output_is_neither_lost_nor_in_the_way(session):
    seen = session.run("for n in {1..200}; do echo bg$n; sleep 0.001; done &")
    seen += "".join(session.run(f"echo fg{number}") for number in range(30))
    lines = session.read_until("bg200\n", seen).split()
    assert [line for line in lines if line.startswith("bg")] == [f"bg{number}" for number in range(1, 201)]
    assert [line for line in lines if line.startswith("fg")] == [f"fg{number}" for number in range(30)]


@pytest.mark.parametrize(
    ("action", "code"),
    [
        ("terminal", "read -r name; echo got $name"),
        ("terminal", "read -rs -t 100 -p 'Password: ' name </dev/tty; echo got $name"),
        ("python", "print('got', input('Name? '))"),
        ("nodejs", "process.stdin.once('data', (line) => { console.log(`got ${line}`); process.exit() }); void 0"),
    ],
    ids=["read", "select", "python", "epoll"],
)
def test_a_question_is_reported_and_answered(session, action, code):
    assert session.exec(code, action)["state"] == "waiting_for_input"
    session.input(data="Ada\n")
    reply = session.output()
    assert (reply["state"], reply["exit_code"]) == ("done", 0)
    assert reply["output"].rstrip().endswith("got Ada")


@pytest.mark.parametrize("mode", ["icanon", "-icanon"])
def test_a_long_answer_arrives_whole(session, mode):
    session.begin(f"stty -echo {mode}; echo started; head -1 | sha256sum")
    line = "é1" * 10_000 + "\n"
    for start in range(0, len(line), 1500):
        session.input(data=line[start : start + 1500])
    assert session.read_until("-").split()[0] == hashlib.sha256(line.encode()).hexdigest()


def test_work_that_looks_like_a_question_is_none(session):
    assert session.run("printf 'Continue? [y/N] '; sleep 2.5 | cat") == "Continue? [y/N] "


def test_allow_running_answers_a_question(session):
    assert session.exec("read -r a; read -r b; echo $a+$b")["state"] == "waiting_for_input"
    assert session.exec("one", allow_running=True)["state"] == "waiting_for_input"
    # Long enough for the host to stop looking for a question, as it does while a model thinks.
    time.sleep(5.5)
    assert session.exec("two", wait_ms=20_000, allow_running=True)["output"] == "two\none+two\n"


def test_pagers(session):
    assert session.run("seq 500 | $PAGER | tail -1; seq 500 | $GIT_PAGER").endswith("499\n500\n")
    reply = session.exec("seq 500 | less")
    assert reply["state"] == "waiting_for_input"
    assert reply["output"].split() == [*map(str, range(1, 50)), ":"]
    session.input(data="q")
    assert session.output()["exit_code"] == 0


def test_signals_reach_the_job_and_not_the_shell(session):
    session.run("kept=yes")
    for given, code in [({"signal": "SIGINT"}, 130), ({"data": "\x03"}, 130), ({"signal": 9}, 137)]:
        session.begin("sh -c 'echo started; exec sleep 100'")
        session.input(**given)
        assert session.output()["exit_code"] == code
    session.begin("echo started; while :; do :; done; echo unreachable")
    session.input(signal="int")
    assert "unreachable" not in session.run("true")
    session.input(signal="KILL")
    assert session.run("echo $kept") == "yes\n"


def test_a_signal_passes_and_discards_input_that_the_job_does_not_read(session):
    session.begin("stty -echo; sh -c 'echo started; exec sleep 100'")
    for _ in range(3):
        session.input(data=f"leaked=yes #{'x' * 987}\n" * 800)
    session.input(signal="INT")
    assert session.output()["exit_code"] == 130
    assert session.run("echo ${leaked-no}").endswith("no\n")


def test_ctrl_c_at_any_moment_leaves_the_shell_usable(session):
    for number in range(12):
        if number % 3 == 0:
            session.exec("sleep 100", wait_ms=0)
        elif number % 3 == 1:
            session.input(data="echo never")
        session.input(data="\x03")
        assert session.output()["state"] == "done"
        assert session.run(f"echo {number}").endswith(f"{number}\n")


def test_resize(session):
    session.input(resize={"cols": 91, "rows": 17})
    assert session.run("stty size") == "17 91\n"
    assert "1 to 1000" in session.input(400, resize={"cols": 0, "rows": 17})["error"]["message"]


def test_typed_lines_and_commands_share_the_shell(session):
    session.input(data="typed=1; echo a$typed\necho b$typed; (exit 4)\n")
    session.read_until("b1\n")
    assert session.output()["exit_code"] == 4
    session.input(data="half a line")
    session.read_until("half a line")
    assert session.run("echo $typed").lstrip() == "1\n"
    session.input(data="sh -c 'echo s$0; exec sleep 100' tarted\n")
    session.read_until("started")
    assert session.exec("echo refused")["state"] == "busy"
    session.input(signal="INT")
    assert session.run("echo $typed").endswith("1\n")


def test_numbered_input_is_applied_in_order_and_once(session):
    session.begin("stty -echo; echo started; read -r line; echo $line")
    for number in [*range(257, 1, -1), 5]:
        assert session.input(data=f"{number} ", seq=number)["next_seq"] == 1
    assert "overflows" in session.input(429, data="x", seq=258)["error"]["message"]
    assert session.input(data="1 ", seq=1)["next_seq"] == 258
    session.input(data="again ", seq=1)
    session.input(data_base64="w6kK", seq=258)
    assert session.read_until("\n").split() == [*map(str, range(1, 258)), "é"]


def test_text_is_what_a_person_would_see(session):
    assert session.run(r"printf '\e[1;31mred\e[0m\n10%%\r50%%\r100%%\n\e]0;title\a'") == "red\n100%\n"
    assert session.run(r"printf '\xf0\x9f'; sleep 0.3; printf '\x98\x80 \xff'") == "😀 \ufffd"
    reply = session.exec("seq 1000000")
    assert reply["truncated"] and 999_000 < len(reply["output"]) <= 1_000_000
    assert reply["output"].startswith("1\n2\n") and reply["output"].endswith("999999\n1000000\n")
    assert session.lines(500_002, 2) == {"lines": ["500000", "500001"], "offset": 500_002, "total": 1_000_003}


def test_secrets_are_masked_everywhere(session):
    events = session.events()
    code = f"printf {SECRET[:5]}; sleep 0.3; echo {SECRET[5:]}; printf '{SECRET[:5]}\\e[1m{SECRET[5:]}\\nhunt'"
    assert session.run(code) == "***\n***\nhunt"
    assert session.lines()["lines"] == ["***", "***", "hunt"]
    assert SECRET not in text_of(until_text(events, "\nhunt"))
    assert session.run('echo "${KEY-unset}"') == ("unset\n" if session.ssh else "***\n")
    session.run(f"(sleep 1.5; printf {SECRET[:5]}; sleep 0.3; echo {SECRET[5:]} late) &")
    session.input(data="")
    session.read_until("late")
    stored = (session.server.runner.data / "sessions" / session.name / "output.log").read_text()
    assert "*** late" in stored and SECRET not in stored


def test_a_given_command_runs_once(unstarted):
    session, events = unstarted, unstarted.events()
    command = "read -r word; echo ran $word; exit 6"
    started = session.start(command=command)
    assert session.start(command=command)["version"] == started["version"]
    assert session.exec("echo refused")["state"] == "busy"
    session.input(data="once\n")
    reply = session.output()
    assert (reply["state"], reply["exit_code"]) == ("done", 6)
    done = session.start(command=command)
    assert (done["state"], done["exit_code"], done["version"]) == ("done", 6, 3)
    statuses = (data for name, data, _ in events if name == "status")
    assert [next(statuses)["state"] for _ in range(3)] == ["init", "running", "done"]

    assert session.start(command=command, force=True)["state"] == "running"
    session.start(command="echo other; false")
    assert session.wait_until_done()["exit_code"] == 1
    assert [next(statuses)["version"] for _ in range(6)] == [4, 5, 6, 7, 8, 9]
    assert [line for line in session.lines()["lines"] if line.startswith(("ran", "other"))] == ["ran once", "other"]


def test_stop_asks_first_and_then_kills_the_whole_tree(session):
    marker = f"9{uuid.uuid4().int % 10**9}"
    session.run(f"setsid -f sleep {marker}; (trap '' TERM HUP; exec sleep {marker}) &")
    session.run("(trap 'sleep 0.3; echo background tidied; exit' TERM; while :; do sleep 0.1; done) &")
    session.begin(
        "sh -c 'trap \"sleep 0.3; echo foreground tidied; exit\" TERM; echo started; while :; do sleep .1; done'"
    )
    wait_until(lambda: len(processes_with(f"sleep\0{marker}")) == 2)
    began = time.monotonic()
    status = session.stop()
    assert time.monotonic() - began < 30
    assert (status["state"], status["reason"]) == ("done", "it was stopped")
    assert processes_with(f"sleep\0{marker}") == []
    assert {"background tidied", "foreground tidied"} <= set(session.lines()["lines"])


def test_reset_starts_afresh_and_keeps_the_transcript(session):
    marker = f"8{uuid.uuid4().int % 10**9}"
    session.begin(f"old=1; echo started; sleep {marker}")
    assert session.exec(None, "reset")["state"] == "done"
    assert processes_with(f"sleep\0{marker}") == []
    assert session.run("echo ${old-fresh}") == "fresh\n"
    lines = session.lines()["lines"]
    assert (lines[0], lines[-1], session.status()["ssh"]) == ("started", "fresh", session.ssh)


def test_json_lines_are_events_and_an_overlong_one_loses_only_itself(session):
    events = session.events()
    session.run(
        """echo '{"n": 12345678901234567890}'; echo '[1]'; echo '{broken'; printf '{"split":'; sleep 0.2; echo ' 1}'
        for size in 2000000 1000000; do printf '{"long": "%0*d"}\\n' $size 0; done
        printf '\\e[1m{"coloured": true}\\e[0m\\n'; echo end"""
    )
    values = [data for name, data, _ in until_text(events, "end\r\n") if name == "json"]
    expected = [{"n": 12345678901234567890}, {"split": 1}, {"long": "0" * 1_000_000}, {"coloured": True}]
    assert json.dumps(values) == json.dumps(expected)
