"""The MCP tools, through the official Python client."""

import base64
import hashlib
import json
import os
import re
import subprocess

import jsonschema
import pytest
from conftest import processes_with, tool, wait_until
from mcp import MCPError
from mcp_client import over_http, over_stdio
from serving import Server
from test_exec import endings, sleeper

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
OFFICE, OPEN = "application/vnd.openxmlformats-officedocument.", "application/vnd.oasis.opendocument."
DOCX, XLSX = f"{OFFICE}wordprocessingml.document", f"{OFFICE}spreadsheetml.sheet"


@pytest.fixture(scope="module")
def runner(make_module_handler):
    runner = make_module_handler()
    runner.write(runner.root / "named/add.py", '"""Adds a and b."""\ndef handler(i): return {"sum": i["a"] + i["b"]}')
    packages = "// /// script\n// dependencies = []\n// ///\n"
    runner.write(runner.root / "named/input.js", packages + "// Echoes\n// its input.\nconst handler = input => input")
    return runner


def flags(runner):
    return ["--handlers", runner.root / "named", "--python", tool("tests", "python3")]


@pytest.fixture(scope="module")
def tools(runner):
    with over_stdio(runner, *flags(runner)) as tools:
        yield tools


@pytest.fixture(scope="module")
def server(runner):
    return Server(runner, "--workspace", runner.cwd, *flags(runner))


@pytest.fixture(scope="module", params=["stdio legacy", "stdio auto", "http legacy", "http auto"])
def each_way(request, runner, server):
    """Both transports, with the handshake of the 2025 protocols and with the newest."""
    transport, mode = request.param.split()
    with over_stdio(runner, *flags(runner), mode=mode) if transport == "stdio" else over_http(server, mode) as tools:
        yield tools


def test_the_tools_and_their_schemas(each_way):
    listed = each_way.list()
    assert set(listed) == {
        *("run_handler", "run_shell", "run_python", "run_node", "register_artifact", "list_artifacts"),
        *("run_cell", "code_execution", "input", "read_output", "env_check", "add", "handler_input"),
    }
    for found in listed.values():
        jsonschema.Draft202012Validator.check_schema(found.input_schema)
        assert all(field["description"] for field in found.input_schema["properties"].values())
    assert (
        "60 by default, and at most 300" in listed["run_shell"].input_schema["properties"]["timeout_sec"]["description"]
    )
    assert listed["add"].description.startswith("Adds a and b.\n")
    assert listed["handler_input"].description.startswith("Echoes\nits input.\n")
    assert each_way.call("add", a=1, b=2).structured_content == {"sum": 3}
    assert each_way.call("handler_input", x=[1]).structured_content == {"x": [1]}
    with pytest.raises(MCPError, match="no tool named"):
        each_way.call("../named/add")


def test_progress_and_a_cancel_that_kills(each_way, runner):
    marker, script = sleeper()
    seen, before = [], endings(runner.data).count(("cancelled", None))

    async def progress(value, _total, message):
        seen.append((value, message))

    call = each_way.start("run_shell", progress, script=script)
    wait_until(lambda: len(seen) >= 2 and seen[-1][1] == "started" and len(processes_with(marker)) == 2)
    assert seen[0][0] < seen[1][0]
    call.cancel()
    wait_until(lambda: not processes_with(marker))
    wait_until(lambda: endings(runner.data).count(("cancelled", None)) == before + 1)

    source = f"import os\ndef handler(input): os.system('sleep {marker}')"
    stubborn = {"action": "terminal", "code": f"sh -c \"trap '' INT; sleep {marker}\""}
    for name, arguments in [("run_handler", {"language": "python", "source": source}), ("code_execution", stubborn)]:
        call = each_way.start(name, **arguments)
        wait_until(lambda: processes_with(marker))
        call.cancel()
        wait_until(lambda: not processes_with(marker))


def test_a_failure_or_a_timeout_is_an_ordinary_result(tools):
    assert tools.text("run_shell", script="echo a; echo b >&2; exit 3") == "exit code: 3\noutput:\na\nb\n"
    assert "Error: no" in tools.text("run_node", script="throw new Error('no')")
    text = tools.text("run_python", script="import time\nprint('so far')\ntime.sleep(100)", timeout_sec=3)
    hint = "hint: allow more time with the argument `timeout_sec`"
    assert text == f"timeout: the script timed out after 3s\n{hint}\noutput:\nso far\n"


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("run_shell", {"script": " \n"}, "empty"),
        ("run_shell", {"command": "ls"}, "`script`"),
        ("run_python", {"script": "1", "timeout_sec": -1}, "above 0"),
        ("run_python", {"script": "1", "timeout_sec": "soon"}, "`timeout_sec` is not valid"),
        ("run_shell", {"script": "true", "packages": ["a"]}, "takes no `packages`"),
        ("run_handler", {"language": "ruby", "source": "1"}, "ruby"),
        ("code_execution", {"action": "terminal"}, "needs `code`"),
        ("code_execution", {"action": "reset", "session": "../x"}, "name of a session"),
        ("input", {}, "either"),
        ("input", {"keyboard": "y", "session": "none"}, "no session"),
        ("read_output", {"id": 999.0}, "no output 999"),
    ],
)
def test_bad_arguments_are_errors_that_a_model_can_read(tools, name, arguments, cause):
    assert cause in tools.error(name, **arguments)


def test_a_long_timeout_is_cut_to_the_cap(handler):
    handler.user_settings('timeout = "1s"\n[grantable]\nmax_timeout = "2s"')
    with over_stdio(handler) as tools:
        assert "after 1s" in tools.text("run_shell", script="sleep 100")
        assert "after 2s" in tools.text("run_shell", script="sleep 100", timeout_sec=1e300)


def test_run_handler(tools):
    source = "def handler(input):\n    print('log')\n    return {'z': 2**70, 'a': input}"
    assert tools.text("run_handler", language="python", source=source, input=None) == (
        f'{{"z":{2**70},"a":null}}\nstdout:\nlog'
    )
    assert "KeyError: 'a' (line 2)" in tools.error("add")
    assert tools.call("env_check").structured_content["ok"] is True


def test_a_result_lists_changed_files_and_shows_images(tools, runner):
    for name in ["same", "edited", "removed"]:
        runner.write(f"changes/{name}", "old")
    script = f"""cd changes; cp -p edited "$TMPDIR"; printf new >edited; touch -r "$TMPDIR/edited" edited; rm removed
        mkdir sub; echo {base64.b64encode(PNG).decode()} | base64 -d >sub/plot.png; echo text >fake.png
        ln -s /etc/passwd link.png; mkfifo pipe.png"""
    text, image = tools.call("run_shell", script=script).content
    assert 'changed: ["changes/edited","changes/fake.png","changes/sub/plot.png"]\n' in text.text
    assert (image.mime_type, base64.b64decode(image.data)) == ("image/png", PNG)
    assert tools.call("register_artifact", path="changes/sub/plot.png").content[1].data == image.data


def test_long_results_are_paged(tools):
    expected = "".join(f"{number}é\n" for number in range(20000))
    first = tools.text("run_python", script="for n in range(20000): print(f'{n}é')")
    assert len(first) <= 30_000
    assert first.endswith("19999é\n")
    page, whole = first, ""
    while note := re.search(r"\n\[… .* read_output (\{.*\}) …\]", page):
        whole += page[: note.start()]
        page = tools.text("read_output", **json.loads(note[1]))
        assert len(page) <= 30_000
    assert whole + page == f"exit code: 0\noutput:\n{expected}"


MAKE_FILES = """
import os, shutil, zipfile
import docx, openpyxl, pptx
from odf.opendocument import OpenDocumentSpreadsheet, OpenDocumentText
from PIL import Image
os.mkdir("out"); os.chdir("out")
docx.Document().save("a.docx"); openpyxl.Workbook().save("a.xlsx"); pptx.Presentation().save("a.pptx")
OpenDocumentText().save("a.odt"); OpenDocumentSpreadsheet().save("a.ods")
for name in ["a.pdf", "a.jpg", "a.gif", "a.bmp", "a.tiff"]: Image.new("RGB", (2, 2)).save(name)
with zipfile.ZipFile("a.docx") as old, zipfile.ZipFile("late.DOCX", "w") as new:
    new.writestr("padding", os.urandom(200_000))
    for name in reversed(old.namelist()): new.writestr(name, old.read(name))
with zipfile.ZipFile("zip.docx", "w") as new: new.writestr("notes.txt", "word/document.xml")
for old, new in [("a.xlsx", "sheet.docx"), ("a.docx", "bare"), ("a.pdf", "pdf.txt"), ("a.jpg", "jpeg.png")]:
    shutil.copy(old, new)
for name, data in {
    "text.docx": b"# Report", "empty.xlsx": b"", "cut.xlsx": open("a.xlsx", "rb").read()[:2000], "a.csv": b"BM,x\\n",
    "wide.csv": "é;1".encode("utf-16"), "latin.csv": "é;1".encode("cp1252"), "a.svg": b"<svg></svg>",
}.items(): open(name, "wb").write(data)
"""
# The type, whether it is text, and whether it contradicts the extension.
TYPES = {
    "a.docx": (DOCX, False, False),
    "late.DOCX": (DOCX, False, False),
    "bare": (DOCX, False, False),
    "a.xlsx": (XLSX, False, False),
    "a.pptx": (f"{OFFICE}presentationml.presentation", False, False),
    "a.odt": (f"{OPEN}text", False, False),
    "a.ods": (f"{OPEN}spreadsheet", False, False),
    "a.pdf": ("application/pdf", False, False),
    **{f"a.{end}": (f"image/{kind}", False, False) for end, kind in [("jpg", "jpeg"), ("svg", "svg+xml")]},
    **{f"a.{kind}": (f"image/{kind}", False, False) for kind in ["gif", "bmp", "tiff"]},
    **dict.fromkeys(["a.csv", "wide.csv", "latin.csv"], ("text/csv", True, False)),
    **dict.fromkeys(["zip.docx", "cut.xlsx"], ("application/zip", False, True)),
    **dict.fromkeys(["text.docx", "empty.xlsx"], ("text/plain", True, True)),
    "sheet.docx": (XLSX, False, True),
    "pdf.txt": ("application/pdf", False, True),
    "jpeg.png": ("image/jpeg", False, True),
}


def test_artifacts_get_their_real_types(tools, runner):
    made = tools.text("run_python", script=MAKE_FILES)
    assert made.startswith("exit code: 0"), made
    records = {name: tools.call("register_artifact", path=f"out/{name}").structured_content for name in TYPES}
    assert {name: (it["mime"], it["text"], bool(it["mismatch"])) for name, it in records.items()} == TYPES
    for record in records.values():
        data = (runner.cwd / record["path"]).read_bytes()
        assert (record["size"], record["sha256"]) == (len(data), hashlib.sha256(data).hexdigest())

    runner.write("out/a.csv", "longer than before")
    tools.text("register_artifact", path=str(runner.cwd / "out/a.csv"))
    with over_stdio(runner) as later:
        listed = later.call("list_artifacts").structured_content["artifacts"]
    assert [it["size"] for it in listed if it["path"] == "out/a.csv"] == [18]
    assert records["a.docx"] in listed


def test_paths_that_are_refused(tools, runner):
    outside, folder = runner.write(runner.root / "outside.txt", "secret"), runner.mkdir("bad")
    tools.text("run_shell", script="echo ok >bad/real")
    os.mkfifo(folder / "fifo")
    links = {"absolute": outside, "relative": "../../outside.txt", "up": "../..", "copies": "../.agent", "good": "real"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    causes = {
        **dict.fromkeys(["../outside.txt", "bad/../bad/real"], "`..`"),
        **dict.fromkeys([str(outside), "/dev/zero"], "outside the workspace"),
        **dict.fromkeys(["bad/absolute", "bad/relative", "bad/up/outside.txt"], "leads out"),
        **dict.fromkeys(["bad/fifo", "bad", ""], "not a regular file"),
        **dict.fromkeys([".agent/.gitignore", "bad/copies/.gitignore"], "copies"),
        "bad/missing": "No such file",
    }
    for path, cause in causes.items():
        assert cause in tools.error("register_artifact", path=path), path
    assert tools.call("register_artifact", path="./bad/good").structured_content["path"] == "bad/real"


def test_each_client_over_stdio_has_its_own_transcripts(handler):
    with over_stdio(handler) as first, over_stdio(handler) as second:
        first.call("code_execution", action="terminal", code="echo $((6 * 7))")
        second.call("code_execution", action="terminal", code="echo $((7 * 8))")
    texts = [path.read_text(errors="replace") for path in handler.data.glob("mcp-sessions/*/0/output.log")]
    assert sorted(("42\n" in text, "56\n" in text) for text in texts) == [(False, True), (True, False)]


def test_sessions(tools, runner):
    def run(code=None, action="terminal", **more):
        return tools.call(
            "code_execution", action=action, **({"code": code} if code else {}), **more
        ).structured_content

    assert run("mkdir -p shell && cd shell && export N=41")["exit_code"] == 0
    assert run("import os; int(os.environ['N']) + 1", "python")["output"] == "42\n"
    assert run("echo $PWD $N", session="other")["output"] == f"{runner.cwd}\n"
    assert run("read -p 'Name? ' name; echo hi $name")["state"] == "waiting_for_input"
    assert re.fullmatch(
        r"state: done\nexit code: 0\noutput:\n.*hi Ada\n", tools.text("input", keyboard="Ada"), re.DOTALL
    )
    assert run("sleep 100", wait_ms=1000)["state"] == "running"
    assert run("echo no", session=0)["state"] == "busy"
    assert tools.call("input", signal="INT").structured_content["exit_code"] == 130
    run(action="reset")
    assert run("echo [$N]")["output"] == "[]\n"

    gate = runner.cwd / "end-the-shell"
    run(f"sh -c 'until [ -e {gate} ]; do sleep 0.1; done; kill -KILL $0; sleep 100' $$ &")
    wait_until(lambda: processes_with(str(gate)))
    gate.touch()
    wait_until(lambda: not processes_with(str(gate)))
    assert run("echo meant for that shell")["state"] == "ended"


def test_allow_exec_false_refuses_every_tool_that_runs_code(handler, runner):
    handler.user_settings("allow_exec = false")
    server = Server(handler, "--workspace", ".", *flags(runner))
    calls = [(name, {"script": "1"}) for name in ("run_shell", "run_python", "run_node")]
    calls += [("run_handler", {"language": "node", "source": "const handler = () => 1"}), ("add", {})]
    calls += [("code_execution", {"action": "terminal", "code": "true"}), ("code_execution", {"action": "reset"})]
    calls += [("run_cell", {"code": "1"})]
    for connection in [over_stdio(handler, *flags(runner)), over_http(server)]:
        with connection as tools:
            for name, arguments in calls:
                assert tools.error(name, **arguments).startswith("denied: execution is turned off"), name


def test_a_server_that_allows_only_wasi_runs_no_script(handler):
    with over_http(Server(handler, "--workspace", ".", settings='[grantable]\nruntimes = ["wasi"]')) as tools:
        assert tools.error("run_shell", script="touch ran").startswith("denied")
        assert tools.error("code_execution", action="terminal", code="touch ran").startswith("denied")
    assert not (handler.cwd / "ran").exists()


def test_stdout_holds_only_protocol_and_a_hang_up_kills(handler):
    handler.write("handler.toml", 'read = ["/ignored-with-a-warning"]')
    process = handler.start("mcp", stdin=subprocess.PIPE)
    marker, script = sleeper()
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    noisy = {"language": "python", "source": "import os\ndef handler(input): os.write(1, b'noise')"}
    for message in [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": "run_handler", "arguments": noisy}},
        {"id": 3, "method": "tools/call", "params": {"name": "run_shell", "arguments": {"script": f"cat\n{script}"}}},
    ]:
        print(json.dumps({"jsonrpc": "2.0", **message}), file=process.stdin, flush=True)
    assert [json.loads(process.stdout.readline())["id"] for _ in range(2)] == [1, 2]
    torn = {"name": "run_shell", "arguments": {"script": "echo \ud800"}}
    print(
        json.dumps({"jsonrpc": "2.0", "id": 4, "method": "tools/call", "params": torn}), file=process.stdin, flush=True
    )
    answer = json.loads(process.stdout.readline())
    assert (answer["id"], answer["error"]["code"]) == (4, -32700)
    wait_until(lambda: processes_with(marker))
    rest, errors = process.communicate(timeout=60)
    assert all(json.loads(line)["jsonrpc"] == "2.0" for line in rest.splitlines())
    assert "warning" in errors
    assert (process.returncode, processes_with(marker), handler.leftovers()) == (0, [], [])
    assert endings(handler.data) == [("cancelled", None)]


def test_a_wide_folder_is_no_workspace_unasked(handler):
    for folder in ["/", handler.home]:
        done = handler("mcp", cwd=folder)
        assert (done.returncode, done.stdout) == (2, "")
        assert "--workspace" in done.stderr
