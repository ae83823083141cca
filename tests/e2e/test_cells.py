"""Cells in a session: their life, their sandbox, their limits, their packages, and who may run them."""

import json
import uuid

import pytest
from conftest import descendants, processes_with, wait_until
from serving import Server, events, in_background
from sessions import Session
from tenants import seen_by, start
from test_exec import audit
from test_packages import registry  # noqa: F401

# ruff: noqa: F811 (the fixture is imported)

SLEEP = "import time\nprint('started')\ntime.sleep(200)"
DEAF = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\n" + SLEEP
SECRET = "hunter2-hunter2"


class Cells(Session):
    def post(self, status=200, **fields):
        return self.call("POST", "/cells", {"wait_ms": 60_000, **fields}, status)

    def cell(self, code, **fields):
        reply = self.post(code=code, **fields)
        assert (reply["state"], reply["error"], reply["state_lost"]) == ("done", None, False), reply
        return reply

    def value(self, code, **fields):
        return self.cell(code, **fields)["value"]

    def begin_cell(self, code, **fields):
        replies = [self.post(code=code, wait_ms=0, **fields)]
        wait_until(lambda: "started" in replies[-1]["stdout"] or replies.append(self.post(wait_ms=50, **fields)))
        assert replies[-1]["state"] == "running"


@pytest.fixture(scope="module", params=["root-auto", "user-auto", "user-landlock", "root-namespaces"])
def confined(request, make_module_handler):
    user, mode = request.param.split("-")
    runner = make_module_handler(user)
    runner.private = runner.write(runner.root / "private/file", "private")
    runner.granted = runner.write(runner.root / "granted/file", "granted")
    server = Server(runner, "--sandbox", mode, "--read", runner.granted.parent, "--memory", "200MiB")
    server.mode = mode
    return server


@pytest.fixture(scope="module")
def server(make_module_handler):
    settings = "concurrency = 2\n[sessions]\nmax_text = 2000\nmax = 100"
    return Server(
        make_module_handler(), "--secret", "KEY", "--max-output", "1MiB", env={"KEY": SECRET}, settings=settings
    )


@pytest.fixture
def cells(server):
    cells = Cells(server)
    yield cells
    server.request("DELETE", cells.path)


def test_the_interpreters_and_the_shell_share_files_and_processes(confined):
    cells, other = Cells(confined), Cells(confined)
    pid = cells.run("echo shell > note; sleep 300 & echo $!").split()[-1]
    assert cells.value(f"open('note', 'a').write('python'); import os; os.kill({pid}, 0); 1") == 1
    assert cells.value("require('fs').readFileSync('note', 'utf8')", language="node") == "shell\npython"
    assert cells.value("os.environ['HOME']") == cells.run("echo $HOME").strip()
    cells.cell(f"os.kill({pid}, 9)")
    assert cells.exec(f"wait {pid}")["exit_code"] == 137
    assert other.post(code=f"open({cells.value('os.getcwd()')!r} + '/note')")["error"]["kind"] == "exception"
    assert other.post(code="os")["error"]["type"] == "NameError"


def test_they_share_a_loopback(cells):
    listen = "import socket\ns = socket.create_server(('127.0.0.1', 8123))"
    cells.cell(listen)
    cells.run("echo hello > /dev/tcp/127.0.0.1/8123")
    assert cells.value("s.accept()[0].recv(99).decode()") == "hello\n"
    Cells(cells.server).cell(listen)


def test_a_cell_is_confined_as_the_shell_is(confined):
    cells, runner = Cells(confined), confined.runner
    assert cells.value(f"open({str(runner.granted)!r}).read()") == "granted"
    port = confined.address.rpartition(":")[2]
    for code in (
        f"open({str(runner.private)!r})",
        f"open({str(runner.granted)!r}, 'w')",
        f"import socket; socket.create_connection(('127.0.0.1', {port}))",
        f"import os; os.kill({confined.process.pid}, 0)",
        # The process that started the interpreter runs the host's own program.
        "import os; os.chmod(f'/proc/{os.getppid()}/exe', 0o777)",
    ):
        assert cells.post(code=code)["error"]["type"].endswith("Error"), code
    cells.cell("def kind(fd):\n    try: return stat.filemode(os.fstat(fd).st_mode)[0]\n    except OSError: return ''")
    # It has pipes and its own socket, and none of the supervisor's folders or sockets.
    assert cells.value("import stat\n''.join(map(kind, range(256))).replace('p', '')") == "s"


@pytest.mark.parametrize(
    ("language", "hog"),
    [
        ("python", "held = []\nwhile True: held.append(bytearray(b'x') * 4_000_000)"),
        ("node", "const held = []; for (;;) held.push(Buffer.alloc(4e6, 1))"),
        ("node", "const held = []; for (;;) held.push({ at: held.length })"),
    ],
    ids=["python", "node-buffers", "node-heap"],
)
def test_past_the_memory_limit_only_the_interpreter_is_replaced(confined, language, hog):
    cells = Cells(confined)
    cells.run("mark=kept")
    cells.cell("x = 1", language=language)
    reply = cells.post(code=hog, language=language)
    assert (reply["state"], reply["error"]["kind"], reply["state_lost"]) == ("done", "memory_limit", True), reply
    assert "200.0 MiB" in reply["error"]["message"] and "gone" in reply["error"]["message"]
    assert cells.post(code="x", language=language)["error"]["type"] in ("NameError", "ReferenceError")
    assert cells.run("echo $mark") == "kept\n"
    cells.stop()


def test_a_child_that_is_killed_for_its_memory_is_not_passed_over(handler):
    cells = Cells(Server(handler, "--memory", "100MiB"))
    reply = cells.cell("!python3 -c 'import time; held = b\"x\" * 300_000_000; time.sleep(30)' | cat")
    assert "was killed" in reply["warnings"][0] and "memory" in reply["warnings"][0]
    assert cells.cell("1")["warnings"] == []


def test_memory_that_no_large_process_holds_still_ends_the_session(handler):
    cells = Cells(Server(handler, "--memory", "100MiB"))
    cells.cell("1")
    assert cells.exec("head -c 1G /dev/zero > /tmp/fill; sleep 30")["state"] == "ended"


def test_the_released_actions_keep_no_variables_and_see_no_cells(cells):
    cells.cell("x = 1")
    cells.run("y = 2", "python")
    assert "NameError" in cells.run("y", "python", exit_code=1) and "NameError" in cells.run("x", "python", exit_code=1)
    assert cells.post(code="y")["error"]["type"] == "NameError"


def test_a_long_cell_is_waited_for_and_refuses_another(cells):
    cells.post(404, wait_ms=0)
    cells.begin_cell(
        "import os, time\nprint('started')\nwhile not os.path.exists('go'): time.sleep(0.01)\nprint('end')\n7"
    )
    assert cells.post(code="1")["state"] == "busy"
    assert cells.value("2", language="node") == 2
    cells.run("touch go")
    reply = cells.post()
    assert (reply["state"], reply["stdout"], reply["value"], reply["text"]) == ("done", "end\n", 7, "7")
    assert cells.post() == {**reply, "stdout": ""}


def test_an_interrupt_and_a_time_limit_keep_the_state(confined):
    cells = Cells(confined)
    cells.cell("x = 1")
    cells.begin_cell(SLEEP)
    reply = cells.post(interrupt=True)
    assert (reply["error"]["kind"], reply["error"]["line"], reply["state_lost"]) == ("cancelled", 3, False)
    reply = cells.post(code=SLEEP, timeout_ms=300)
    assert (reply["error"]["kind"], reply["state_lost"]) == ("timeout", False)
    assert cells.value("x") == 1


def test_a_cell_that_will_not_stop_loses_its_interpreter_and_its_children(cells):
    marker = uuid.uuid4().hex
    cells.begin_cell(
        f"import subprocess\nx = subprocess.Popen(['sh', '-c', 'trap \"\" INT; sleep 300', '{marker}'])\n{DEAF}"
    )
    assert processes_with(marker)
    reply = cells.post(interrupt=True)
    assert (reply["error"]["kind"], reply["state_lost"]) == ("cancelled", True) and "gone" in reply["error"]["message"]
    wait_until(lambda: not processes_with(marker))
    assert cells.value("'x' in dir()") is False


def test_a_loss_that_nobody_heard_of_is_told_to_the_next_cell(cells):
    connection = cells.server.send("POST", f"{cells.path}/cells", {"code": DEAF}, {"Accept": "text/event-stream"})
    response = connection.getresponse()
    assert next(events(response))[0] == "stdout"
    response.close()
    connection.close()
    reply = wait_until(lambda: (reply := cells.post(code="1"))["state"] != "busy" and reply)
    assert (reply["value"], reply["state_lost"]) == (1, True)
    assert cells.value("2") == 2


def test_an_interpreter_that_dies_is_reported_once(cells):
    reply = cells.post(code="import os\nprint('last words')\nos._exit(3)")
    assert (reply["error"]["kind"], reply["state_lost"], reply["stdout"]) == ("exited", True, "last words\n")
    assert "code 3" in reply["error"]["message"]
    pid = cells.value("import os; os.getpid()")
    cells.run(f"kill -9 {pid}; while kill -0 {pid} 2>/dev/null; do sleep 0.01; done; sleep 0.2")
    reply = cells.post(code="5")
    assert (reply["value"], reply["state_lost"]) == (5, True) and "signal 9" in reply["warnings"][0]
    assert cells.value("6") == 6


@pytest.mark.parametrize("noise", ["b'nonsense\\n'", "b'x' * 2_000_000"])
def test_a_forged_message_is_an_error(cells, noise):
    write = "import os, stat\nfor fd in range(3, 256):\n"
    write += f"    try: stat.S_ISSOCK(os.fstat(fd).st_mode) and os.write(fd, {noise})"
    reply = cells.post(code=write + "\n    except OSError: pass")
    assert (reply["error"]["kind"], reply["state_lost"], reply["value"]) == ("invalid_output", True, None)
    assert cells.value("1") == 1


def test_a_session_that_ends_says_so_and_the_next_cell_starts_anew(cells):
    cells.cell("x = 1")
    cells.run("(sleep 0.1; kill -9 $$) &")
    wait_until(
        lambda: any(
            it["name"] == cells.name and it["state"] == "done"
            for it in cells.server.get("/v1/sessions").json["sessions"]
        )
    )
    reply = cells.post(code="open('never', 'w')")
    assert (reply["state"], reply["state_lost"], reply["error"]["kind"]) == ("ended", True, "exited")
    cells.begin_cell(SLEEP)
    waiting = in_background(cells.post)
    cells.stop()
    assert waiting.result()["state_lost"]
    assert cells.value("'x' in dir()") is False


def test_stopping_leaves_no_process_or_file(handler):
    server = Server(handler, "--sandbox", "landlock", settings="spares = 0")
    server.wait_for_log("probed")
    cells, marker = Cells(server), uuid.uuid4().hex
    cells.cell(f"import subprocess\nsubprocess.Popen(['sh', '-c', 'sleep 300; :', '{marker}'], start_new_session=True)")
    cells.cell(f"require('fs').writeFileSync('{marker}', '')", language="node")
    home = next(handler.tmp.rglob(marker)).parents[2]
    assert set(processes_with(marker)) < set(descendants(server.process.pid)) and processes_with(marker)
    cells.stop()
    wait_until(lambda: not processes_with(marker) and not processes_with(str(home)) and not home.exists())


def test_output_is_streamed_and_hanging_up_interrupts(cells):
    cells.cell("x = 1")
    headers = {"Accept": "text/event-stream"}
    connection = cells.server.send("POST", f"{cells.path}/cells", {"code": SLEEP}, headers)
    response = connection.getresponse()
    assert next(events(response)) == ("stdout", {"text": "started\n"})
    assert [run["kind"] for run in cells.server.runs().values()] == ["cell"]
    response.close()
    connection.close()
    # A streamed cell waits for its turn.
    connection = cells.server.send("POST", f"{cells.path}/cells", {"code": "print('a')\ndisplay(2)\nx"}, headers)
    *before, (name, reply) = events(connection.getresponse())
    assert before == [("stdout", {"text": "a\n"}), ("display", {"text/plain": "2"})]
    assert (name, reply["value"], reply["stdout"]) == ("reply", 1, "a\n")


def test_a_streamed_cell_is_the_last_cell_for_other_callers(cells):
    cells.cell("'old answer'")
    connection = cells.server.send("POST", f"{cells.path}/cells", {"code": SLEEP}, {"Accept": "text/event-stream"})
    stream = events(connection.getresponse())
    assert next(stream)[0] == "stdout" and cells.post(wait_ms=0)["state"] == "running"
    reply = cells.post(interrupt=True)
    assert (reply["error"]["kind"], reply["value"]) == ("cancelled", None)
    assert list(stream)[-1][1]["stdout"] == "started\n"


def test_the_first_cell_after_the_shell_has_gone_says_that_the_state_is_lost(cells):
    for end in (lambda: cells.exec("exit"), lambda: cells.exec(None, "reset")):
        cells.cell("x = 1")
        end()
        reply = cells.post(code="'x' in dir()")
        assert (reply["value"], reply["state_lost"]) == (False, True) and "gone" in reply["warnings"][0]
    assert cells.value("1") == cells.value("1", language="node") == 1


def test_output_and_displays_are_bounded(cells):
    reply = cells.cell("print('first'); print('é' * 3_000_000); print('last')")
    assert reply["truncated"] and len(reply["stdout"].encode()) < 2100 and "\ufffd" not in reply["stdout"]
    assert (
        reply["stdout"].startswith("first\n") and reply["stdout"].endswith("last\n") and "left out" in reply["stdout"]
    )
    reply = cells.cell(
        "class Big:\n    _repr_html_ = lambda self: 'x' * 100_000\nfor _ in range(50): display(Big())\n1"
    )
    assert reply["truncated"] and 0 < len(reply["displays"]) < 11 and reply["value"] == 1
    assert not cells.cell("print('small')")["truncated"]


def test_what_is_printed_between_cells_comes_with_the_next(cells):
    later = "until [ -e go ]; do sleep 0.01; done; echo late; touch said"
    cells.cell(f"import subprocess\nsubprocess.Popen({later!r}, shell=True);")
    cells.run("touch go; until [ -e said ]; do sleep 0.01; done")
    assert cells.cell("print('now')")["stdout"] == "late\nnow\n"


def test_secrets_are_masked_everywhere(cells):
    code = "import os, sys\nkey = os.environ['KEY']\n"
    split = "for letter in key: print(letter, end='', flush=True)\nprint(key, file=sys.stderr)\n"
    shown = "class Page:\n    _repr_html_ = lambda self: key\ndisplay(Page())\n{key: [key, key.encode(), len(key)]}"
    reply = cells.cell(code + split + shown)
    assert (reply["stdout"], reply["stderr"], reply["value"]) == ("***", "***\n", {"***": ["***", "***", len(SECRET)]})
    failed = cells.post(code=f"raise ValueError({SECRET!r})")
    assert failed["error"]["message"] == "***" and reply["displays"][0]["text/html"] == "***"
    lines = [line for line in audit(cells.server.runner.data) if line.get("session") == cells.name]
    assert [(line["event"], line["language"]) for line in lines] == [("cell", "python")] * 2
    assert SECRET not in json.dumps([reply, failed, lines])


def test_cells_take_slots_and_can_be_cancelled_by_id(server):
    first, second, third = (Cells(server) for _ in range(3))
    third.cell("1")
    first.begin_cell(SLEEP)
    second.begin_cell(SLEEP)
    assert third.post(code="3", wait_ms=100)["state"] == "running"
    running = [id for id, run in server.runs().items() if not run["queued"]]
    assert len(running) == 2 and len(server.runs()) == 3
    assert [server.request("DELETE", f"/v1/runs/{id}").status for id in running] == [204, 204]
    assert third.post()["value"] == 3
    assert first.post()["error"]["kind"] == second.post()["error"]["kind"] == "cancelled"


def test_typescript_shares_the_node_interpreter(cells):
    typed = "import { sep } from 'node:path'\nenum Size { S = 3 }\nconst size: number = Size.S"
    cells.cell(typed, language="typescript")
    assert cells.value("sep + size", language="node") == "/3"
    error = cells.post(code="1\nconst x: = 1", language="ts")["error"]
    assert (error["type"], error["line"]) == ("SyntaxError", 2)


def test_code_as_people_save_it_and_large_integers(cells):
    assert cells.value('\ufeffx = """a\r\nb"""\r\n\r\n[x, 2**80]\r\n') == ["a\nb", 2**80]
    assert cells.value("import os; os.environ['A']", env={"A": "1"}) == "1"
    assert cells.value("'A' in os.environ") is False


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"code": "1", "language": "shell"}, "cannot be in shell"),
        ({"code": "1", "language": "cobol"}, "cobol"),
        ({"code": "1", "env": {"A=B": ""}}, "A=B"),
        ({"code": "1", "timeout_ms": 0}, "above 0"),
        ({"code": "1", "interrupt": True}, "interrupt"),
        ({"packages": ["x"]}, "need `code`"),
        ({"source": "1"}, "source"),
    ],
)
def test_a_bad_request_starts_nothing(cells, fields, words):
    assert words in cells.post(400, **fields)["error"]["message"]
    cells.call("GET", status=404)


def test_a_running_cell_keeps_its_session_from_expiring(handler):
    cells = Cells(Server(handler, settings="[sessions]\nidle_timeout = '500ms'"))
    assert cells.value("import time; time.sleep(1.5); 1") == 1
    wait_until(lambda: cells.server.get("/v1/sessions").json["sessions"][0]["state"] == "done")


def test_cells_belong_to_a_tenant_and_have_its_time_limit(handler):
    top = "[profiles.short]\ntimeout = '1s'"
    server = start(handler, top=top, a="may = ['sessions']\nprofile = 'short'", b="may = ['sessions']", c="")
    a, b, c = (Cells(seen_by(server, name), "same") for name in "abc")
    a.cell("x = 1")
    assert b.value("'x' in dir()") is False
    c.post(403, code="1")
    assert a.post(code=SLEEP, timeout_ms=100_000)["error"]["kind"] == "timeout"
    b.begin_cell(SLEEP)
    assert a.server.runs() == {} and a.post(interrupt=True)["error"]["kind"] == "timeout"
    assert b.post(wait_ms=0)["state"] == "running"
    b.post(interrupt=True)


def test_cells_get_the_base_packages_and_no_others_unless_allowed(make_handler, registry):
    registry.npm("small", "exports.x = 7")
    registry.wheel("other")
    server = Server(registry.attach(make_handler()), settings='python_packages = ["tiny"]\nnode_packages = ["small"]')
    # The first session starts before they are cached, and the second after.
    for cells in (Cells(server), Cells(server)):
        assert cells.value("import tiny; tiny.VERSION") == "1.0"
        assert cells.value("require('small').x", language="node") == 7
    assert "Successfully installed tiny==1.0" in cells.cell("!pip install tiny")["stdout"]
    reply = cells.cell("!pip install other\n_exit_code")
    assert reply["value"] == 1 and "does not install packages" in reply["stderr"]
    assert "`python_packages` setting" in reply["stderr"] and "::" not in reply["stderr"]
    assert cells.post(code="1", packages=["other"])["error"]["kind"] == "denied"
    assert cells.post(code="import other")["error"]["hint"] is None
    assert not any("other" in str(request) for request in registry.requests)


@pytest.mark.parametrize("mode", ["auto", "landlock"])
def test_packages_are_added_without_losing_the_state(make_handler, registry, mode):
    for name in ("second", "third", "fourth"):
        registry.wheel(name)
    registry.wheel("tiny", version="2.0")
    registry.npm("small", "exports.x = 7")
    server = Server(registry.attach(make_handler()), "--allow-install", "--sandbox", mode)
    cells, other = Cells(server), Cells(server)
    assert "!pip install tiny" in cells.post(code="x = 1\nimport tiny")["error"]["hint"]
    assert cells.value("!pip install -q 'tiny<2' 2>&1 | tail -1\nimport tiny\n[x, tiny.VERSION]") == [1, "1.0"]
    cells.cell("import os\nfirst_copy = os.path.realpath(tiny.__file__)")
    assert cells.value("import second; os.path.exists(first_copy)", packages=["second"]) is True
    cells.cell("open('needs.txt', 'wb').write('\\ufeffthird  # why\\r\\n\\r\\nfourth==1.0\\r\\n'.encode())")
    assert cells.value("%pip install -qr needs.txt\nimport third, fourth, second\nx") == 1
    assert cells.cell("!pip --no-cache-dir -q install second")["stdout"] == "Successfully installed second==1.0\n"
    assert cells.cell("!pip --version")["stdout"].startswith("pip ")
    assert cells.cell("!python -c 'import tiny; print(tiny.VERSION)'")["stdout"] == "1.0\n"
    assert cells.value("let y = 1\n!npm install small\nrequire('small').x + y", language="node") == 8

    cells.run(": > empty.txt")
    wrong = {"nowhere": "nowhere", "-i http://localhost:1 tiny": "-i", "./here": "./here", "-r empty.txt": "name a"}
    for line, words in wrong.items():
        reply = cells.cell(f"!pip install {line}\n_exit_code")
        assert reply["value"] == 1 and words in reply["stderr"], reply
    assert cells.value("import importlib; importlib.reload(third).VERSION") == "1.0"
    assert cells.post(code="import os; os.chmod(tiny.__file__, 0o777)")["error"]["kind"] == "exception"
    assert other.post(code="import tiny")["error"]["type"] == "ModuleNotFoundError"
    assert other.post(code=f"open({cells.value('os.path.realpath(tiny.__file__)')!r})")["error"]["kind"] == "exception"


@pytest.mark.parametrize("mode", ["auto", "landlock"])
def test_the_shell_has_the_cells_packages_and_a_virtual_environment_does_not(make_handler, registry, mode):
    registry.npm("small", "exports.x = 7")
    cells = Cells(Server(registry.attach(make_handler()), "--allow-install", "--sandbox", mode))
    assert "packages" not in cells.run("set -u; echo ${PYTHONPATH-} ${NODE_PATH-}")
    cells.cell("!pip install tiny\n!npm install small")
    show = "python3 -c 'import tiny; print(tiny.VERSION)'"
    assert cells.run(f"""{show}; node -p 'require("small").x'""").split() == ["1.0", "7"]
    assert cells.run("import tiny; tiny.VERSION", "python").strip() == "'1.0'"

    cells.run("python3 -m venv --without-pip own")
    cells.run("""echo 'VERSION = "own"' >$(echo own/lib/*/site-packages)/tiny.py""")
    assert cells.cell(f"!own/bin/{show}")["stdout"] == "own\n"
    assert cells.run(f". own/bin/activate; {show}").strip() == "own"
