"""What Python cells can do: values, errors, awaiting, interrupts, displays, commands and magics."""

import base64
import itertools
import struct

import pytest
from conftest import tool, wait_until
from registry import machines_own_registries
from serving import Server

NAMES = (f"python{number}" for number in itertools.count())
PLOT = "import matplotlib.pyplot as plt\nfig, ax = plt.subplots(figsize=(2, 1))\nax.plot([1, 2])\n"


class Cells:
    def __init__(self, server):
        self.server, self.path = server, f"/v1/sessions/{next(NAMES)}"

    def post(self, **fields):
        body = {"language": "python", "wait_ms": 60_000, **fields}
        response = self.server.request("POST", f"{self.path}/cells", body)
        assert response.status == 200, response.raw[:2000]
        assert not response.json["state_lost"], response.json
        return response.json

    def run(self, code, **fields):
        reply = self.post(code=code, **fields)
        assert (reply["state"], reply["error"]) == ("done", None), reply
        return reply

    def value(self, code, **fields):
        return self.run(code, **fields)["value"]

    def output(self, code):
        return self.run(code)["stdout"]

    def error(self, code):
        reply = self.post(code=code)
        assert reply["state"] == "done" and reply["error"]["kind"] == "exception", reply
        assert "_handler_" not in reply["error"]["traceback"]
        return reply["error"]

    def forms(self, code):
        """Each display, without its plain text."""
        displays = self.run(code)["displays"]
        assert all(isinstance(bundle.pop("text/plain"), str) for bundle in displays)
        return displays

    def pictures(self, code):
        """The width and height of each display, which must be a PNG and nothing else."""
        reply = self.run(code)
        assert reply["stderr"] == "" and all(set(each) == {"text/plain", "image/png"} for each in reply["displays"])
        files = [base64.b64decode(bundle["image/png"], validate=True) for bundle in reply["displays"]]
        assert all(file.startswith(b"\x89PNG") for file in files)
        return [struct.unpack(">II", file[16:24]) for file in files]

    def interrupt(self, code):
        """Interrupts a cell once it has printed `started`."""
        replies = [self.post(code=code, wait_ms=0)]
        wait_until(lambda: "started" in "".join(r["stdout"] for r in replies) or replies.append(self.post(wait_ms=50)))
        assert replies[-1]["state"] == "running", replies
        return self.post(interrupt=True)

    def install(self, *packages):
        reply = self.post(code="pass", packages=packages)
        while reply["state"] == "running":
            reply = self.post()
        assert (reply["state"], reply["error"]) == ("done", None), reply
        return self

    def close(self):
        self.server.request("DELETE", self.path)


@pytest.fixture(scope="module", params=["python-oldest", "python-newest"])
def server(request, make_module_handler):
    server = Server(make_module_handler(), "--python", tool(request.param, "python3"))
    yield server
    server.stop()


@pytest.fixture
def cells(server):
    cells = Cells(server)
    yield cells
    cells.close()


@pytest.fixture(scope="module")
def installing_server(make_module_handler):
    runner = make_module_handler()
    runner.env |= machines_own_registries()
    server = Server(runner, "--allow-install")
    yield server
    server.stop()


@pytest.fixture(scope="module")
def charts(installing_server):
    cells = Cells(installing_server).install("matplotlib")
    cells.run("import matplotlib.pyplot")  # it may say that it is listing the fonts
    return cells


def test_the_last_expression_is_the_value(cells):
    reply = cells.run("x = 20\nprint('hi')\n{'a': (x + 1, 2**70)}")
    assert (reply["value"], reply["stdout"], reply["displays"]) == ({"a": [21, 2**70]}, "hi\n", [])
    assert reply["text"] == "{'a': (21, 1180591620717411303424)}"
    for code in ("", "# nothing", "None", "y = 1", "x;", "('é', x) ;  # quiet", "if x:\n    x"):
        assert cells.run(code)["text"] is None, code
    assert cells.value("_['a'][0]") == 21
    assert cells.value("x  # a;") == 20
    assert cells.value("\ufeffa = '''1\r\n2'''\r\na\r\n") == "1\n2"
    assert cells.value("\n    if x:\n        x += 1\n    x") == 21
    assert cells.value("import datetime\n{datetime.date(2020, 1, 2)}") == ["2020-01-02"]
    assert cells.value("'a\\ud800'") == "a\ufffd"


def test_showing_a_value_neither_consumes_it_nor_grows_with_it(cells):
    assert cells.run("g = (n for n in range(3))\n[g]")["value"] is None
    assert cells.value("list(g)") == [0, 1, 2]
    assert cells.run("a = []\na.append(a)\na")["text"] == "[[...]]"
    for code in ("list(range(10**6))", "[[[0] * 1000] * 1000] * 1000", "{'a': set(range(10**6))}", "1 << 10**7"):
        reply = cells.run(code)
        assert reply["value"] is None and 0 < len(reply["text"]) <= 100_000
        assert "left out" in str(reply["warnings"])
    assert cells.run("[10**5000, print]")["text"] == f"[1{'0' * 5000}, <built-in function print>]"


def test_cells_are_a_real_main_module(cells):
    cells.run("from __future__ import annotations\nimport dataclasses, inspect, multiprocessing, pickle")
    cells.run("@dataclasses.dataclass\nclass Point:\n    x: NotDefined\ndef double(n):\n    return 2 * n")
    assert cells.value("[__name__, pickle.loads(pickle.dumps(Point(1)))]") == ["__main__", {"x": 1}]
    assert cells.value("inspect.getsource(double)") == "def double(n):\n    return 2 * n\n"
    assert cells.value("with multiprocessing.Pool(2) as pool:\n    out = pool.map(double, [1, 2])\nout") == [2, 4]


def test_a_plain_cell_imports_nothing_slow(cells):
    cells.run("print(1 + 1)\n[1]")
    loaded = cells.value("import sys\nlist(sys.modules)")
    assert not {"ast", "asyncio", "json", "subprocess", "threading", "traceback", "typing"} & set(loaded)


def test_the_users_modules_are_found_and_break_nothing(cells):
    names = "json, random, token, traceback, selectors, shlex"
    cells.run(f"for name in {names.split(', ')}:\n    with open(name + '.py', 'w') as file: file.write('mine = 1')")
    assert cells.value("import token, selectors\ntoken.mine + selectors.mine") == 2
    assert "1 / 0" in cells.error("1 / 0")["traceback"]
    assert cells.output("!echo a") == "a\n"
    assert cells.value("async def f(): return 1\nawait f()") == 1
    assert cells.value(f"import {names}\n[module.mine for module in ({names})]") == [1] * 6


def test_a_traceback_has_the_lines_of_each_cell(cells):
    cells.run("def fail():\n    raise ValueError('no ' * 20000)")
    error = cells.error("kept = 1\n!true \\\n  a\nfail()")
    assert (error["type"], error["message"], error["line"]) == ("ValueError", "no " * 20000, 4)
    assert error["traceback"].startswith('Traceback (most recent call last):\n  File "<cell-2>", line 4, in <module>\n')
    assert "    fail()\n" in error["traceback"] and "    raise ValueError('no ' * 20000)\n" in error["traceback"]
    trace = cells.error("try:\n    {}['a']\nexcept KeyError as error:\n    raise OSError('b') from error")["traceback"]
    assert "KeyError: 'a'" in trace and trace.endswith("OSError: b\n")
    if cells.value("import sys\nsys.version_info >= (3, 11)"):
        assert "KeyError: 'inner'" in cells.error("raise ExceptionGroup('all', [KeyError('inner')])")["traceback"]
    for code in ("kept = 2\nif kept", "kept = 2\nreturn kept", "kept = 2\n(yield)"):
        error = cells.error(code)
        assert (error["type"], error["line"]) == ("SyntaxError", 2) and code.split("\n")[1] in error["traceback"]
    assert cells.value("kept") == 1


def test_no_error_loses_the_state(cells):
    cells.run("kept = 1\nclass Odd(BaseException):\n    def __str__(self): raise SystemExit")
    for code, kind in {
        "exit()": "SystemExit",
        "raise SystemExit(3)": "SystemExit",
        "raise KeyboardInterrupt": "KeyboardInterrupt",
        "raise Odd": "Odd",
        "def f(): f()\nf()": "RecursionError",
        "bytearray(1 << 60)": "MemoryError",
    }.items():
        assert cells.error(code)["type"] == kind
    assert "no standard input" in cells.error("input('name? ')")["message"]
    assert cells.value("import io, sys\nsys.stdin = io.StringIO('typed')\ninput()") == "typed"
    reply = cells.run("class Broken:\n    def __repr__(self): raise OSError('why')\nBroken()")
    assert "Broken object" in reply["text"] and "OSError: why" in str(reply["warnings"])
    assert cells.value("kept") == 1


def test_a_cell_cannot_spoil_the_next(cells):
    cells.run("import builtins, io, os, signal, sys")
    for code in (
        "sys.stdout.close()",
        "sys.stdout = io.StringIO()",
        "sys.stdout = io.TextIOWrapper(sys.stdout.buffer)",
        "sys.stdout = io.TextIOWrapper(sys.stdout.detach())",
        "del sys.stdout",
        "os.close(1)",
        "builtins.len = builtins.isinstance = None",
    ):
        cells.run(code)
        assert cells.output("print('é', end='')") == "é", code


def test_a_fork_ends_with_its_cell(cells):
    reply = cells.run("import os\npid = os.fork()\nos.waitpid(pid, 0)[1] if pid else display('child')")
    assert (reply["value"], reply["stdout"], reply["displays"]) == (0, "'child'\n", [])
    assert cells.value("pid > 0") is True


def test_cells_await_on_one_loop(cells):
    cells.run("import asyncio, decimal\nasync def count():\n    yield 1\n    yield 2")
    assert cells.value("queue = asyncio.Queue()\nasync with asyncio.Lock(): pass\n[n async for n in count()]") == [1, 2]
    cells.run("task = asyncio.create_task(queue.get())")
    assert cells.value("asyncio.run(asyncio.sleep(0, 'own loop'))") == "own loop"
    assert cells.value("await queue.put(5)\ndecimal.setcontext(decimal.Context(3))\nawait task") == 5
    assert cells.value("decimal.Decimal(1) / 3") == "0.333"
    error = cells.error("await asyncio.sleep(0)\nexit(2)")
    assert (error["type"], error["line"]) == ("SystemExit", 2) and "base_events" not in error["traceback"]
    assert cells.run("pending = asyncio.sleep(0, 7)\npending")["text"].startswith("<coroutine")
    assert cells.value("await pending") == 7


def test_an_interrupt_stops_the_cell_and_keeps_the_state(cells):
    cells.run("import asyncio, signal, time\nkept = []\nasync def spin():\n    print('started')\n    while True: pass")
    cells.run("signal.signal(signal.SIGINT, signal.SIG_DFL)\nsignal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])")
    for code in (
        "print('started')\nwhile True: pass",
        "print('started')\ntime.sleep(200)",
        "try:\n    asyncio.get_running_loop().call_soon(print, 'started')\n    await asyncio.sleep(200)\n"
        "finally:\n    kept.append(1)",
        "await spin()",
        "await asyncio.gather(spin(), asyncio.sleep(200))",
        "asyncio.run(spin())",
        "!echo started; sleep 200\nkept.append(2)",
    ):
        error = cells.interrupt(code)["error"]
        assert (error["kind"], error["type"]) == ("cancelled", "KeyboardInterrupt"), code
        assert cells.value("await asyncio.sleep(0.001, 'next')") == "next"
    assert cells.value("kept") == [1]


def test_objects_display_themselves(cells):
    cells.run("def having(**methods): return type('T', (), {k: lambda s, v=v, **_: v for k, v in methods.items()})")
    for method, data, kind, sent in (
        ("html", "<b>é</b>", "text/html", "<b>é</b>"),
        ("markdown", "# a", "text/markdown", "# a"),
        ("svg", b"<svg/>", "image/svg+xml", "<svg/>"),
        ("png", (b"abc", {"width": 1}), "image/png", "YWJj"),
        ("jpeg", "YWJj", "image/jpeg", "YWJj"),
        ("latex", "$a$", "text/latex", "$a$"),
        ("json", {"a": [1]}, "application/json", {"a": [1]}),
        ("javascript", "f()", "application/javascript", "f()"),
        ("pdf", b"abc", "application/pdf", "YWJj"),
        ("mimebundle", ({"text/csv": "a,b"}, {}), "text/csv", "a,b"),
    ):
        assert cells.forms(f"having(_repr_{method}_={data!r})()") == [{kind: sent}]
    assert cells.run("display(1, 'a')")["displays"] == [{"text/plain": "1"}, {"text/plain": "'a'"}]
    assert cells.forms("display({'text/html': 'a'}, raw=True)") == [{"text/html": "a"}]
    own = "class Own:\n    def _ipython_display_(self): display(having(_repr_html_='a')())\nOwn()"
    assert cells.forms(own) == [{"text/html": "a"}]
    catch_all = "class Any:\n    def __getattr__(self, name): return lambda **_: 'a'\nAny()"
    for code in ("having(_repr_html_='a')", "having(_repr_html_=None)()", catch_all):
        assert cells.forms(code) == []
    reply = cells.run("class Bad:\n    def _repr_html_(self): 1 / 0\nBad()")
    assert "Bad object" in reply["text"] and "_repr_html_ failed with ZeroDivisionError" in str(reply["warnings"])


def uses_ipython_display(cells):
    code = "from IPython.display import display, HTML, Image, Markdown\ndisplay(HTML('<p>'), Markdown('*a*'))\n"
    forms = cells.forms(code + r"Image(b'\x89PNG\r\n\x1a\n')")
    assert forms == [{"text/html": "<p>"}, {"text/markdown": "*a*"}, {"image/png": "iVBORw0KGgo="}]
    assert cells.forms("from IPython import display as d\nd.display(d.JSON([1]))") == [{"application/json": [1]}]


def test_ipython_display_works_without_ipython_and_no_library_can_find_it(cells):
    uses_ipython_display(cells)
    assert cells.value("import importlib.util\nimportlib.util.find_spec('IPython') is None") is True
    assert "needs the package ipython" in cells.error("from IPython.display import Audio")["message"]


@pytest.mark.timeout(900)
def test_the_real_ipython_displays_here(installing_server):
    cells = Cells(installing_server).install("ipython")
    uses_ipython_display(cells)
    assert cells.value("HTML.__module__") == "IPython.core.display"


@pytest.mark.timeout(900)
def test_a_figure_is_shown_once(charts):
    for ending in ("", "plt.show()", "fig.show()", "fig", "display(fig)", "fig.show()\nfig.savefig('a.png')"):
        assert len(charts.pictures(PLOT + ending)) == 1, ending
        assert charts.value("plt.get_fignums()") == []
    assert len(charts.pictures("fig")) == 1
    assert len(charts.pictures(f"import matplotlib\nmatplotlib.use('Agg')\n{PLOT}plt.show()\n{PLOT}")) == 2
    assert len(charts.pictures(PLOT + "fig.show()\nax.set_title('changed')")) == 2
    assert charts.pictures(PLOT + "plt.close()\nplt.figure();") == []
    assert charts.error(PLOT + "ax.set_title('$^$')")["type"] == "ValueError"
    assert charts.pictures("pass") == []


@pytest.mark.timeout(900)
def test_a_table_shows_as_many_columns_as_in_a_notebook(installing_server):
    cells = Cells(installing_server).install("pandas")
    reply = cells.run("import pandas\ntable = pandas.DataFrame({f'column_{n}': [n] for n in range(20)})\ntable")
    assert all(f"column_{n} " in reply["text"].replace("\n", " ") for n in range(20)), reply["text"]


def test_pillow_images_are_shown(charts):
    code = "from PIL import Image\nImage.new('CMYK', (3, 2)).show()\nImage.new('RGB', (5, 4))"
    assert charts.pictures(code) == [(3, 2), (5, 4)]


def test_command_lines_run_in_bash(cells):
    assert cells.output("print(1, end='')\nfor n in (2, 3):\n    !echo {n * 2} \\\n  $n\nprint(4)") == "14 2\n6 3\n4\n"
    reply = cells.run("!echo ${BASH_VERSION:+bash} >&2; exit 3\n_exit_code")
    assert (reply["stderr"], reply["value"]) == ("bash\n", 3)
    assert cells.value("lines = !printf 'a\\nb\\n'\n[lines, lines.s]") == [["a", "b"], "a b"]
    assert cells.output("def f(name):\n    !echo $name.txt '$name' {{a}} {n:02}\nf('b')") == "b.txt $name {a} 03\n"
    assert cells.output("!A=b; echo $A c | awk '{print $2, $1}'") == "c b\n"
    assert cells.output("""!echo '{"a": {"b": 1}}'""") == '{"a": {"b": 1}}\n'
    code = "!true\ntext = '''\n!a # it's\n'''\n[text, (n\n!= 3), (n\n%n), n != 2]"
    assert cells.value(code) == ["\n!a # it's\n", False, 0, True]
    assert cells.value("!echo 'a = 5' > made.py\nimport made\nmade.a") == 5


def test_other_ways_to_say_pip_install_reach_the_same_pip(cells):
    cells.run("!mkdir shims; printf '#!/bin/sh\\necho pip \"$@\"' > shims/pip; chmod +x shims/pip")
    cells.run("import os, sys\nos.environ['HANDLER_CELL_BIN'] = os.path.abspath('shims')")
    for start in ("!pip", "%pip", "pip", "!python -m pip", "!true && python3 -m pip", "!{sys.executable} -m pip"):
        assert cells.output(f"{start} install a") == "pip install a\n", start
    assert cells.output("!uv pip install 'a; uv pip install b'") == "pip install a; uv pip install b\n"


def test_magics(cells):
    cells.run("%matplotlib inline\n%config InlineBackend.figure_format = 'svg'\n!mkdir 'a b'\nhome = %pwd\nn = 2")
    assert cells.value("%cd 'a b'\n%pwd") == cells.value("home") + "/a b"
    assert cells.output("%%writefile f.txt\n  !a {n}\n") == "Writing f.txt\n"
    cells.run("%%writefile -a f.txt\nb")
    assert cells.output("\n%%bash\ncat f.txt\necho {n}") == "  !a {n}\nb\n{n}\n"
    assert cells.error("%%sh\nexit 4")["type"] == "CalledProcessError"
    assert cells.value("%env NAME=a={n}\n%env NAME") == "a=2"
    for code in ("%time n + 1  # sum", "%time m = n + 1\nm", "%%time\nimport asyncio\nawait asyncio.sleep(0, 3)"):
        reply = cells.run(code)
        assert reply["value"] == 3 and "Wall time: " in reply["stdout"]
    assert cells.error("%%time\npass\n1 / 0")["line"] == 3
    for code, name in (("pass\n%timeit n", "%timeit"), ("\n%%sql\nselect 1", "%%sql"), ("pass\n%%time", "%%time")):
        error = cells.error(code)
        assert (error["type"], error["line"]) == ("UsageError", 2) and f"{name} " in error["message"]
    assert cells.error("%reset -f\nn")["type"] == "NameError"
