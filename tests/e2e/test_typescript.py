"""Handlers and modules in TypeScript, on every supported Node and under WASI."""

import pytest
from projects import NODES, failure, flags_for, lay_out, output
from serving import Server

SYNTAX = """import type { Order } from "./absent.js";
import { type Line, basename } from "node:path";
enum Size { Small = 1, Large }
const enum Colour { Red = "red" }
declare namespace Ambient { const absent: number }
namespace Shapes { export type Id = string; export interface Box { size: Size } }
abstract class Base<T> { abstract value(): T }
class Parcel extends Base<number> {
  constructor(private readonly count: number, public size: Size = Size.Large) { super(); }
  value(): number { return this.count * this.size; }
}
export async function handler(input: Order & { n: number }) {
  return [new Parcel(<number>input.n!).value(), Colour.Red, Size[1], basename("/a/b")] satisfies unknown[];
}
"""
PROJECT = {
    "handler.ts": """import { twice } from "./lib/twice.js";
import { plus } from "./lib";
import { Kind, unusedType } from "./lib/kinds";
import built from "./built.js";
import legacy from "./legacy.cjs";
import rates, { vat } from "./rates.json";
import { readFileSync } from "fs";
export const handler = async (input: { n: number }): Promise<unusedType> => {
  const { late } = await import("./late.mjs");
  const note = readFileSync(`${__dirname}/note.txt`, "utf8");
  return [twice(input.n), plus(1), Kind.B, built, legacy.name, rates.vat, vat, late, note, require("./old").age];
};
""",
    "lib/twice.ts": "export const twice = (n: number): number => n * 2;",
    "lib/index.ts": 'import { twice } from "./twice.ts"; export const plus = (n: number) => twice(n) + 1;',
    "lib/kinds.ts": "export enum Kind { A, B }\nexport type unusedType = unknown[];",
    "built.js": 'export default "js";',
    "built.ts": 'export default "ts";',
    "legacy.cts": 'export const name: string = "cts";',
    "late.mts": 'export const late: string = "mts";',
    "old.ts": 'import { twice } from "./lib/twice.js"; export const age: number = twice(4);',
    "rates.json": '{"vat": 0.25}',
    "note.txt": "hello",
}


def typescript(runner, source, *flags, **options):
    return runner.outcome("--lang", "ts", "-e", source, *flags, **options)


@pytest.fixture
def own_cache(handler):
    """A runner whose cache holds nothing that an earlier run transpiled."""
    handler.env["XDG_CACHE_HOME"] = str(handler.mkdir(handler.root / "cache"))
    return handler, handler.root / "cache/handler/typescript-1"


@pytest.mark.parametrize("interpreter", NODES)
def test_types_are_removed_and_enums_and_parameter_properties_work(handler, interpreter):
    outcome = typescript(handler, SYNTAX, "--input", '{"n": 3}', *flags_for(interpreter))
    assert (output(outcome), outcome["stderr"]) == ([6, "red", "Small", "b"], "")


@pytest.mark.parametrize("interpreter", NODES)
def test_modules_import_as_they_do_for_tsc_and_bundlers(handler, interpreter):
    outcome = handler.outcome(lay_out(handler, PROJECT), "--input", '{"n": 2}', *flags_for(interpreter))
    assert (output(outcome), outcome["stderr"]) == ([4, 3, 1, "js", "cts", 0.25, 0.25, "mts", "hello", 8], "")


@pytest.mark.parametrize("interpreter", NODES)
def test_a_packages_file_and_a_json_file_need_no_extension(handler, interpreter):
    files = {
        "handler.ts": 'import get from "p/get";\nimport { all } from "p/fp";\nimport rates from "./rates";\n'
        "export const handler = () => [get(), all, rates];",
        "node_modules/p/package.json": "{}",
        "node_modules/p/get.js": "module.exports = () => 1;",
        "node_modules/p/fp/index.js": "exports.all = 2;",
        "rates.json": "[3]",
    }
    assert output(handler.outcome(lay_out(handler, files), *flags_for(interpreter))) == [1, 2, [3]]


@pytest.mark.parametrize("interpreter", NODES)
def test_the_imports_of_package_json_lead_to_typescript(handler, interpreter):
    files = {
        "package.json": '{"imports": {"#lib/*": "./src/lib/*", "#kinds": {"import": "./src/kinds.ts"}}}',
        "handler.ts": 'import { n } from "#lib/n.js";\nexport const handler = () => [n, require("#lib/old.js").age];',
        "src/lib/n.ts": 'import { Kind } from "#kinds";\nexport const n: number = Kind.B;',
        "src/lib/old.ts": "export const age: number = 2;",
        "src/kinds.ts": "export enum Kind { A, B }",
    }
    assert output(handler.outcome(lay_out(handler, files), *flags_for(interpreter))) == [1, 2]


def test_an_alias_of_the_projects_code_is_not_taken_for_a_package(handler):
    files = {"handler.ts": 'export { handler } from "@lib/run";', "src/lib/run.ts": "export const handler = () => 1;"}
    hint = handler.outcome(lay_out(handler, files))["error"]["hint"]
    assert "tsconfig.json" in hint and "--with" not in hint


@pytest.mark.parametrize("interpreter", NODES)
def test_an_error_has_the_lines_of_the_users_own_files(handler, interpreter):
    files = {
        "handler.ts": 'import { f } from "./f.js";\r\ntype A = {\r\n  n: 1;\r\n};\r\n'
        "export const handler = (a: A) => f(a);",
        "f.ts": '\ufeffenum E {\n  A,\n}\nexport function f(_: unknown): never {\n  throw new RangeError("no");\n}',
    }
    error = failure(handler.outcome(lay_out(handler, files), *flags_for(interpreter)), "exception")
    assert (error["type"], error["line"]) == ("RangeError", 5)
    assert "export const handler = (a: A) => f(a);" in error["traceback"] and "app/f.ts:5" in error["traceback"]


@pytest.mark.parametrize("interpreter", ["node-recent", "wasi"])
def test_a_syntax_error_names_its_file_and_line(handler, interpreter):
    outcome = typescript(handler, "const a: number = 1;\nconst b: = 2;", *flags_for(interpreter))
    error = failure(outcome, "load")
    assert (error["type"], error["line"], outcome["started"]) == ("SyntaxError", 2, False)
    files = {"handler.ts": 'import "./bad.js"; export const handler = () => 1;', "bad.ts": "\n\nlet a: = 1;"}
    error = handler.outcome(lay_out(handler, files), *flags_for(interpreter))["error"]
    assert error["type"] == "SyntaxError" and "app/bad.ts:3" in error["message"]


def test_a_namespace_that_holds_code_is_refused_and_not_dropped(handler):
    source = "let n = 1;\nnamespace A.B {\n  export const set = (n = 2);\n}\nexport const handler = () => n;"
    error = failure(typescript(handler, source), "load")
    assert "namespace" in error["message"] and error["line"] == 3


HABITS = {
    "a field uses a parameter property": (
        "class A { y = this.p * 2; constructor(private p: number) {} }\nexport const handler = () => new A(2).y;",
        4,
    ),
    "a definite field keeps what the base set": (
        "class A { constructor() { Object.assign(this, { x: 1 }); } }\nclass B extends A { x!: number; }\n"
        "export const handler = () => new B().x;",
        1,
    ),
    "a private field sees an earlier one": (
        "class A { y = 2; #z = this.y; constructor(private p: number) {} z() { return this.#z; } }\n"
        "export const handler = () => new A(1).z();",
        2,
    ),
    "a guard for the command line": (
        'export const handler = () => 1;\nif (require.main === module) throw new Error("ran as a program");',
        1,
    ),
    "imports beside module.exports": (
        'import { sep } from "node:path";\nmodule.exports = { handler: () => sep };',
        "/",
    ),
    "import equals in a module": ('import path = require("node:path");\nexport const handler = () => path.sep;', "/"),
    "import equals beside export equals": (
        'import path = require("node:path");\nexport = { handler: () => path.sep + typeof __dirname };',
        "/string",
    ),
    "an enum's texts are not mapped back": (
        'const C = "c";\nenum E { A = "a", B = `b`, Same = A, D = C, N = 1 + 1 }\nexport const handler = () => E;',
        {"A": "a", "B": "b", "Same": "a", "D": "c", "N": 2, "2": "N"},
    ),
    "a comment names require": (
        '// we use it as require does\nexport const handler = () => require("node:path").sep;',
        "/",
    ),
    "a template holds an import": (
        'const t = `\nimport x from "y"`;\nexports.handler = () => require && t.length;',
        18,
    ),
}


@pytest.mark.parametrize("interpreter", ["node-oldest", "wasi"])
@pytest.mark.parametrize("habit", HABITS)
def test_code_that_was_written_for_tsc_gives_what_tsc_would(handler, interpreter, habit):
    source, expected = HABITS[habit]
    assert output(typescript(handler, source, *flags_for(interpreter))) == expected


@pytest.mark.parametrize("interpreter", ["node-oldest", "node-newest", "wasi"])
@pytest.mark.parametrize(("manifest", "expected"), [("{}", 1), ('{"type": "module"}', {"default": 1})])
def test_the_default_import_of_a_compiled_package_follows_the_projects_type(handler, interpreter, manifest, expected):
    files = {
        "package.json": manifest,
        "handler.ts": 'import x from "p";\nexport const handler = () => x;',
        "node_modules/p/index.js": 'Object.defineProperty(exports, "__esModule", {value: true}); exports.default = 1;',
    }
    assert output(handler.outcome(lay_out(handler, files), *flags_for(interpreter))) == expected


@pytest.mark.parametrize("interpreter", ["node-recent", "wasi"])
@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ('export { T } from "./a.js";', "export type"),
        ('import { a } from "@/a"; a;', "tsconfig.json"),
        ("const d = (c: unknown) => c;\n@d class A {}", "tsc"),
    ],
)
def test_what_needs_the_whole_compiler_says_so(handler, interpreter, source, advice):
    files = {"handler.ts": source + "\nexport const handler = () => 1;", "a.ts": "export interface T {}\nexport let a;"}
    assert advice in handler.outcome(lay_out(handler, files), *flags_for(interpreter))["error"]["hint"]


@pytest.mark.parametrize("name", ["h.cts", "h.mts", "h.TS"])
def test_each_extension_runs(handler, name):
    path = handler.write(name, 'import { sep } from "node:path";\nexport default (_: unknown): string => sep;')
    assert output(handler.outcome(path)) == "/"


def test_javascript_in_a_folder_imports_typescript(handler):
    files = {"handler.js": 'const { n } = require("./n.js"); exports.handler = () => n;', "n.ts": "export enum n { A }"}
    assert output(handler.outcome(lay_out(handler, files))) == {"0": "A", "A": 0}


def test_the_cache_goes_by_content_and_outlives_the_process(own_cache):
    handler, cache = own_cache
    source = "export const handler = (): number => 1;"
    assert output(typescript(handler, source)) == 1
    [entry] = cache.iterdir()
    written = entry.stat().st_ino
    assert output(handler.outcome(handler.write("other.ts", source))) == 1
    assert [path.stat().st_ino for path in cache.iterdir()] == [written]
    assert output(typescript(handler, source.replace("1", "2"))) == 2
    # A torn file is transpiled again.
    entry.write_bytes(entry.read_bytes().replace(b"1;", b"3;"))
    assert output(typescript(handler, source)) == 1


def test_a_cache_that_others_can_write_to_is_not_used(own_cache):
    handler, cache = own_cache
    entries = []
    for number in (1, 2):
        typescript(handler, f"export const handler = (): number => {number};")
        entries += set(cache.iterdir()) - set(entries)
    entries[0].write_bytes(entries[1].read_bytes())
    source = "export const handler = (): number => 1;"
    assert output(typescript(handler, source)) == 2
    cache.chmod(0o777)
    assert output(typescript(handler, source)) == 1


def test_hostile_text_is_stopped_and_the_server_goes_on(handler):
    server = Server(handler, settings="concurrency = 1")
    error = failure(server.run("const a = " + "(" * 200_000, "typescript"), "load")
    assert "cannot transpile" in error["message"]
    # Each level makes the parser try both an arrow function and an expression.
    slow = "let a = " + "(b = " * 60 + "1" + ")" * 60 + "; export const handler = () => 1"
    modules = {"slow.ts": slow.replace("(b = ", "async <T>(b = ")}
    outcome = server.run('import "./slow.js"', "typescript", modules=modules, timeout_ms=1500)
    assert failure(outcome, "timeout") and outcome["usage"]["wall_ms"] < 15_000
    assert output(server.run("export const handler = (): number => 1", "ts")) == 1


def test_typescript_is_on_the_warm_path_and_counted_as_itself(handler):
    server = Server(handler)
    starts = [server.run("export const handler = (): number => 1", "ts")["usage"]["start"] for _ in range(5)]
    assert starts[-1] == "warm"
    assert server.wait_for_log("call")["language"] == "typescript"
    assert [check["ok"] for check in server.get("/v1/check?language=ts").json["checks"]] == [True] * 3
