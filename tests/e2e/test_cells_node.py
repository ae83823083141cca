"""The language of Node cells, on the oldest and the newest Node."""

import base64
import json

import pytest
from conftest import tool, wait_until
from serving import Server
from sessions import Session

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\nrest").decode()


class Cells:
    """The Node interpreter of one session."""

    def __init__(self, server):
        self.session = Session(server)

    def post(self, **fields):
        return self.session.call("POST", "/cells", {"language": "node", "wait_ms": 60_000, **fields})

    def ended(self, **fields):
        reply = self.post(**fields)
        assert (reply["state"], reply["state_lost"]) == ("done", False), reply
        return reply

    def run(self, code, **fields):
        reply = self.ended(code=code, **fields)
        assert reply["error"] is None, reply
        return reply

    def value(self, code, **fields):
        return self.run(code, **fields)["value"]

    def error(self, code):
        reply = self.ended(code=code)
        assert reply["error"] and reply["error"]["kind"] == "exception", reply
        return reply["error"]

    def interrupt(self, code):
        """Interrupts a cell once it has printed `started`."""
        printed = self.post(code=code, wait_ms=0)["stdout"]
        wait_until(lambda: "started" in printed or "started" in self.post(wait_ms=50)["stdout"])
        reply = self.ended(interrupt=True)
        assert reply["error"] and reply["error"]["kind"] == "cancelled", reply
        return reply

    def write(self, name, text):
        self.run(f"require('fs').writeFileSync({json.dumps(name)}, {json.dumps(text)})")


@pytest.fixture(scope="module", params=["node-oldest", "node-newest"])
def cells(request, make_module_handler):
    server = Server(make_module_handler(), "--node", tool(request.param, "node"))
    cells = Cells(server)
    cells.session.start()
    cells.run("const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms)), kept = 7")
    yield cells
    server.stop()


def test_declarations_last(cells):
    cells.run("let a = 1, unset\nconst {b, c: [d = 3, ...e]} = {b: 2, c: [, 4]}\nfor (var i = 0; i < 5; i++);")
    cells.run("const six = hoisted()\nfunction hoisted() { return 6 }\nclass Box { get() { return a } }")
    assert cells.value("[a, b, d, e, i, six, new Box().get(), typeof unset]") == [1, 2, 3, [4], 5, 6, 1, "undefined"]
    assert cells.value("{ let inner = 1 }\ntypeof inner") == "undefined"


def test_a_name_can_be_declared_again_in_any_way(cells):
    cells.run("function again() { return 0 }\nfunction read() { return again }")
    for number, keyword in enumerate(["const", "let", "var", "const", "const"]):
        assert cells.value(f"{keyword} again = {number}; read()") == number
    assert cells.value("class again {}; read() === again") is True
    assert cells.value("function again() { return 9 }; read()()") == 9
    assert cells.value("again = 10; read()") == 10


def test_a_constant_cannot_be_assigned(cells):
    assert cells.error("kept = 8")["message"] == "Assignment to constant variable."
    assert cells.value("kept") == 7


def test_a_failed_declaration_changes_nothing(cells):
    cells.error("const fresh = JSON.parse('{')")
    cells.error("const kept = JSON.parse('{')")
    assert cells.value("[typeof fresh, kept]") == ["undefined", 7]
    assert cells.value("const fresh = 1; fresh") == 1


def test_a_library_may_look_for_the_global_that_it_is_about_to_become(cells):
    for name, code in (("$", "const $ = require('./$.cjs'); $"), ("_", "import _ from './_.cjs'; _")):
        cells.write(f"{name}.cjs", f"module.exports = [typeof {name}, typeof globalThis.{name}]")
        assert cells.value(code) == ["undefined", "undefined"]
    assert cells.error("const early = early + 1")["message"] == "Cannot access 'early' before initialization"


def test_a_cell_is_the_main_module(cells):
    assert cells.value("require.main === module") is True


def test_a_built_in_name_is_replaced_only_for_cells(cells):
    cells.run("import { setInterval } from 'timers/promises'; const Buffer = 5")
    assert cells.value("[Buffer, typeof globalThis.Buffer, setInterval === globalThis.setInterval]") == [
        5,
        "function",
        False,
    ]
    cells.run("const { Buffer, setInterval } = globalThis")


@pytest.mark.parametrize(
    ("code", "value", "text"),
    [
        ("1 + 1; // two", 2, "2"),
        ("{a: 1}", {"a": 1}, "{ a: 1 }"),
        ("Promise.resolve('x')", "x", "'x'"),
        ("2n ** 64n", 2**64, f"{2**64}n"),
        ("new Map([['k', 1]])", {"k": 1}, "Map(1) { 'k' => 1 }"),
        ("let nothing = 1", None, None),
        ("() => 1", None, "[Function (anonymous)]"),
        ("\ufeffconst crlf = 1\r\ncrlf\r\n", 1, "1"),
        ("'use strict'; (function () { return this === undefined })()", True, "true"),
        ("await(1) + await await 2", 3, "3"),
        ("export const one = 1; export function two() { return 2 }\nexport {}; export default one + two()", 3, "3"),
        ("`\nimport x from 'y'\n!ls\n` /*\nimport 'z'\n*/ .length", 23, "23"),
    ],
)
def test_the_last_expression_is_the_value(cells, code, value, text):
    reply = cells.run(code)
    assert (reply["value"], reply["text"]) == (value, text)


def test_showing_a_value_neither_consumes_it_nor_copies_a_large_one(cells):
    cells.run("const numbers = (function* () { yield 1 })(); numbers")
    assert cells.value("[...numbers]") == [1]
    assert "Circular" in cells.run("const ring = {}; ring.ring = ring")["text"]
    reply = cells.run("new Array(200_000).fill(0)")
    assert reply["value"] is None
    assert "more items" in reply["text"]
    assert "too large" in str(reply["warnings"])


def test_declarations_after_await_last(cells):
    cells.run("const later = await sleep(1).then(() => 1); let sum = 0\nfor await (var each of [1, 2]) sum += each")
    assert cells.value("[later, sum, each]") == [1, 3, 2]


def test_imports(cells):
    cells.write("own.mjs", "export default 1; export const named = 2; globalThis.loaded = true")
    cells.write("own.cjs", "module.exports = Object.fromEntries([['hidden', 3]])")
    cells.run("import './own.mjs'\nimport first, {\n  named as second,\n} from './own.mjs'\nimport * as os from 'os'")
    cells.run("import { hidden } from './own.cjs'")
    assert cells.value("[loaded, first, second, hidden, os.EOL]") == [True, 1, 2, 3, "\n"]
    assert cells.value("[(await import('./own.mjs')).named, require('./own.cjs').hidden]") == [2, 3]
    assert cells.value("import.meta.dirname === process.cwd() && import.meta.url.startsWith('file:')") is True
    assert cells.error("import {\n  join,\n} from 'path'\nnull.x")["line"] == 4
    error = cells.error("\nimport { absent } from './own.mjs'")
    assert (error["type"], error["line"]) == ("SyntaxError", 2)
    assert "'absent'" in error["message"]


def test_a_module_that_failed_is_read_again(cells):
    cells.write("mended.mjs", "export { part } from './part.mjs'")
    assert "part.mjs" in cells.error("import { part } from './mended.mjs'")["message"]
    cells.write("part.mjs", "export const part = 1")
    assert cells.value("import { part } from './mended.mjs'; part") == 1


def test_a_traceback_shows_the_lines_of_each_cell(cells):
    cells.run("function fails() {\n  throw new RangeError('far')\n}")
    error = cells.error("const before = 1\n\nfails()")
    assert (error["type"], error["message"], error["line"]) == ("RangeError", "far", 3)
    assert [line.strip() for line in error["traceback"].splitlines()[2::2]] == [
        "throw new RangeError('far')",
        "fails()",
    ]
    assert "cell.cjs" not in error["traceback"]
    assert cells.value("before") == 1


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("1\nlet = = 2", "SyntaxError"),
        ("1\nsleep(1,\n", "SyntaxError"),
        ("1\nawait require('fs').promises.readFile('absent')", "Error"),
        ("await 1\nrequire('fs').promises.readFile('absent')", "Error"),
        ("1\nrequire('absent')", "Error"),
        ("1\nimport 'absent'", "Error"),
        ("1\nprocess.exit(3)", "ProcessExit"),
        ("await new Promise(() =>\n  setTimeout(() => process.exit()))", "ProcessExit"),
        ("await new Promise(() =>\n  setTimeout(() => null.x))", "TypeError"),
    ],
)
def test_an_error_names_its_line_and_keeps_the_state(cells, code, kind):
    error = cells.error(code)
    assert (error["type"], error["line"]) == (kind, 2)
    assert code.splitlines()[1].strip() in error["traceback"]
    assert cells.value("kept") == 7


def test_background_errors_are_printed(cells):
    reply = cells.run("setTimeout(() => { throw new Error('timer') }); Promise.reject('promise'); await sleep(400); 1")
    assert reply["value"] == 1
    assert "Uncaught Error: timer" in reply["stderr"]
    assert "Uncaught promise" in reply["stderr"]


def test_timers_run_between_cells(cells):
    cells.run("let ticks = 0; const ticker = setInterval(() => ticks++, 1)")
    wait_until(lambda: cells.value("ticks") > 20)
    cells.run("clearInterval(ticker)")


@pytest.mark.parametrize(
    "code",
    [
        "console.log('started'); for (;;);",
        "console.log('started'); await new Promise(() => {})",
        "await sleep(1); console.log('started'); for (;;);",
        "await new Promise(() => setTimeout(() => { console.log('started'); for (;;); }))",
        "!echo started; sleep 100\nconsole.log('went on')",
    ],
)
def test_an_interrupt_keeps_the_state(cells, code):
    assert "went on" not in cells.interrupt(code)["stdout"]
    assert cells.run("await sleep(1); console.log(kept)")["stdout"] == "7\n"


def test_an_interrupted_cell_does_not_go_on(cells):
    cells.interrupt("let release, step = 1; console.log('started'); await new Promise((r) => release = r); step = 2")
    assert cells.value("release(); await sleep(50); step") == 1


def test_output_is_whole_and_in_order(cells):
    reply = cells.run("for (let n = 0; n < 5000; n++) console.log(n); console.error('aside')")
    assert (reply["stdout"], reply["stderr"]) == ("".join(f"{n}\n" for n in range(5000)), "aside\n")


def test_variables_of_one_cell_are_restored(cells):
    assert cells.run("!echo $ONCE", env={"ONCE": "here"})["stdout"] == "here\n"
    assert cells.value("'ONCE' in process.env") is False


@pytest.mark.parametrize(
    ("code", "kind", "data"),
    [
        ("display({a: 1})", "text/plain", "{ a: 1 }"),
        ("display('<b>x</b>', 'text/html')", "text/html", "<b>x</b>"),
        ("display(Buffer.from('<svg/>'), 'image/svg+xml')", "image/svg+xml", "<svg/>"),
        (f"Buffer.from('{PNG}', 'base64')", "image/png", PNG),
        ("({_repr_html_: () => '<i>'})", "text/html", "<i>"),
        ("display({toSVG: () => '<svg/>'})", "image/svg+xml", "<svg/>"),
        ("({[Symbol.for('Jupyter.display')]: async () => ({'application/json': [1]})})", "application/json", [1]),
    ],
)
def test_displays(cells, code, kind, data):
    [bundle] = cells.run(code)["displays"]
    assert bundle[kind] == data
    assert "text/plain" in bundle


def test_bad_displays_are_explained(cells):
    assert "not a MIME type" in cells.error("display('x', 'html')")["message"]
    assert "_repr_html_ failed" in str(cells.run("({_repr_html_() { throw new Error('no') }})")["warnings"])


def test_commands(cells):
    reply = cells.run("!echo hi > note\n!ls note\nif (kept) {\n  !cat \\\n    note\n}\n!exit 3\n!/bin/echo it\\'s\n1")
    assert (reply["stdout"], reply["value"]) == ("note\nhi\nit's\n", 1)
    assert "note" in cells.run("!ls")["stdout"]
    assert "note" in cells.run("!ls -la")["stdout"]
    assert cells.run("const printf = 1\n!printf shell")["stdout"] == "shell"


@pytest.mark.parametrize(
    "code",
    [
        "let done = false\n!done",
        "!kept === false",
        "!function () {}()",
        "true &&\n!globalThis.absent",
        "!!kept",
        "!/x/.test('y')",
        "!(1 > 2)",
    ],
)
def test_the_operator_is_not_a_command(cells, code):
    assert cells.value(code) is True
