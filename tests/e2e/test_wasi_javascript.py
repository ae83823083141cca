"""The WASI runtime's own JavaScript globals and modules must answer as Node's do."""
# ruff: noqa: E501 (one expression to a line)

import json

import pytest

# Each line is an expression, evaluated in both runtimes. A thrown error counts as its code, or else its name.
EXPRESSIONS = {
    "buffer": r"""
        ["utf8", "latin1", "ascii", "utf16le", "hex", "base64", "base64url"].map((e) => Buffer.from("añ🙂>?").toString(e))
        ["aGk", "aGk=", "a G\nk=x", "-_-_", "a", ""].map((text) => Buffer.from(text, "base64"))
        ["6869", "68zz69", "686"].map((text) => Buffer.from(text, "hex"))
        [Buffer.from("\ud800"), Buffer.from("é", "latin1"), Buffer.from("é", "UTF-16LE"), Buffer.from([256, -1])]
        Buffer.from([0x61, 0xff, 0xe2, 0x82]).toString()
        [Buffer.concat([Buffer.from("ab"), Buffer.from("cd")], 3), Buffer.alloc(5, "ab"), Buffer.alloc(2, 7)]
        [Buffer.byteLength("🙂"), Buffer.isBuffer(Buffer.alloc(1).subarray()), Buffer.isEncoding("nope")]
        ((b) => (b.slice(1)[0] = 9, [b, b.toJSON(), b.toString("hex", 1, 2), `${b}`]))(Buffer.from("abc"))
        ((b) => [b.indexOf("bc"), b.indexOf("bc", 2), b.lastIndexOf(98), b.includes("x")])(Buffer.from("abcabc"))
        ((b) => [b.write("a€€", 1), b.writeUInt16BE(258, 4), b, b.readInt8(2), b.readUInt32LE(1)])(Buffer.alloc(6))
        ((b) => [b.writeDoubleLE(1.5), b.readBigUInt64BE(), b.readFloatBE(4)])(Buffer.alloc(8))
        [Buffer.from("a").compare(Buffer.from("b")), Buffer.from("a").equals(Buffer.from("a"))]
        Buffer.alloc(1).writeUInt8(256)
        [new Buffer("aGk=", "base64"), new Buffer(2), [NaN, null, 1.5].map((at) => Buffer.from("abc").indexOf("c", at))]
        Buffer.alloc("3")
        Buffer.from(5)
        Buffer.from("a", "nope")
    """,
    "text": r"""
        [new TextEncoder().encode("é\ud800"), new TextEncoder().encodeInto("a€€", new Uint8Array(5))]
        [new TextDecoder().decode(Uint8Array.of(239, 187, 191, 97, 255)), new TextDecoder().decode()]
        ((d) => [[240, 159], [153], [130, 97]].map((b) => d.decode(Uint8Array.from(b), {stream: true})))(new TextDecoder())
        new TextDecoder("utf-8", {fatal: true}).decode(Uint8Array.of(255))
        new TextDecoder("utf-16le").decode(Uint8Array.of(255, 254, 97, 0).buffer)
        [btoa("é"), atob("6Q==")]
        atob("*")
        Array.from({length: 95}, (_, n) => String.fromCharCode(32 + n)).sort((a, b) => a.localeCompare(b)).join("")
        ["ab", "Ab", "aB", "a b", "a-b", "a", "B", "a10", "a9", ""].sort((a, b) => a.localeCompare(b))
        [String(new Date(0)), new Date(2024, 0, 1)]
    """,
    "date": r"""
        ["2024", "2024-01", "2024-02-30", "2024-01-05t10:00z", "2024-01-05T24:00", "2024-01-05T10:00:00.123456-0530", "-000001-01-01"].map(Date.parse)
        ["2024-1-5", "2024/01/05 10:00", "2024-01-05 10:00:00+01", "1/5/24", "1/5/99, 12:05:00 AM", "05.01.2024"].map(Date.parse)
        ["5-Jan-2024", "Sept. 5, 2024 1:00 PM EST", "Jan 2024", "Fri Jan 05 10:00:00 +0000 2024", `${new Date(1e12)}`, new Date(1e12).toUTCString()].map(Date.parse)
        ["", "soon", "0000-00-00", "2024-00-10", "2024-01-00", "1999-12-99", "13/01/2024", "2024-01-05T25:00", "1704448800000"].map((text) => `${new Date(text)}`)
        [new Date(new Date(5)), new Date(["2024-01-05"]), new Date({valueOf: () => 7}), new Date(null), Date().length, Date.name, Date.length]
        ((d) => [d instanceof Date, d.own, d.getTime(), new Date().constructor === Date])(new (class extends Date { own = 1; })("1970-01-02"))
    """,
    "sort": r"""
        [5, 40, 300].map((length) => Array.from({length}, (_, n) => n).sort((a, b) => (a % 7 > b % 7 ? 1 : -1)))
        [5, 40, 300].map((length) => Array.from({length}, (_, n) => n).toSorted((a, b) => (a % 7 < b % 7 ? -1 : 1)))
        [[3, 1, 2].sort((a, b) => a > b), [3, undefined, , 1].sort((a, b) => a - b), [10, 9].sort(), [].sort(Math.max)]
        [2, 1].sort("no function")
    """,
    "url": r"""
        ((u) => ["origin", "username", "host", "port", "pathname", "search", "hash"].map((k) => u[k]))(new URL(LONG))
        [new URL("../c d?é#é", "http://bücher.example:80/a/b/"), URL.canParse("x"), `${new URL("mailto:a@b")}`]
        new URL("nope")
        ((u) => (u.searchParams.append("k", "a b&é"), u.port = "x", u.hash = "h", u.pathname = "p q", u))(new URL(LONG))
        ((u) => (u.search = "?z=1&z=2", [u.searchParams.getAll("z"), u.searchParams.delete("z"), u]))(new URL(LONG))
        [...new URLSearchParams("?a=1=2&&b&c=%zz+%E2%82%AC%ff")]
        ((q) => (q.set("b", "*~!"), q.sort(), [`${q}`, q.size, q.has("a", "2"), q.get("x")]))(new URLSearchParams({b: 1, a: 2}))
        [require("url").pathToFileURL("/a b/#%"), require("url").fileURLToPath("file:///a%20b")]
    """,
    "clone": r"""
        structuredClone({d: new Date(0), m: new Map([[1, new Set([2n])]]), b: Uint8Array.of(1), a: [1, , undefined]})
        ((a) => (a.me = a, a = structuredClone(a), a.me === a))({})
        ((e) => [e instanceof RangeError, e.message, e.cause])(structuredClone(new RangeError("x", {cause: 1})))
        structuredClone(new (class { a = 1; get b() { return 2; } })())
        structuredClone({f() {}})
    """,
    "random": r"""
        /^[\da-f]{8}-[\da-f]{4}-4[\da-f]{3}-[89ab][\da-f]{3}-[\da-f]{12}$/.test(crypto.randomUUID())
        new Set(crypto.getRandomValues(new BigUint64Array(99))).size
        crypto.getRandomValues(new Float32Array(1))
        crypto.getRandomValues(new Uint8Array(65537))
        new Set(Array.from({length: 9999}, () => Math.floor(Math.random() * 10)).sort())
        [require("crypto").randomBytes(70000).length, require("crypto").randomInt(5, 6)]
    """,
    "path": r"""
        PATHS.map((each) => [path.normalize(each), path.dirname(each), path.basename(each), path.extname(each)])
        PATHS.map((each) => [path.parse(each), path.format(path.parse(each)), path.basename(each, ".gz")])
        PATHS.map((each) => [path.join(each, "..", "x"), path.resolve("/r", each), path.relative("/a/q", `/${each}`)])
        path.join(1)
    """,
    "fs": r"""
        [fs.mkdirSync("a/b", {recursive: true}) !== undefined, fs.mkdirSync("a/b", {recursive: true})]
        [fs.writeFileSync("a/x", "é"), fs.appendFileSync("a/x", Uint8Array.of(33)), fs.readFileSync("a/x", "utf8")]
        [fs.copyFileSync("a/x", "a/b/y"), fs.renameSync("a/x", "a/z"), fs.readdirSync("a", {recursive: true})]
        fs.readdirSync("a", {withFileTypes: true}).map((entry) => [entry.name, entry.isFile(), entry.isDirectory()])
        ((s) => [s.size, s.isFile(), s.mtime instanceof Date])(fs.statSync("a/z"))
        ((fd, b) => [fs.writeSync(fd, "hello"), fs.readSync(fd, b, 1, 2, 3), b, fs.closeSync(fd)])(fs.openSync("f", "w+"), Buffer.alloc(3))
        [fs.writeFileSync("big", Buffer.alloc(3e6, "abc")), fs.readFileSync("big").equals(Buffer.alloc(3e6, "abc"))]
        [fs.existsSync("a"), fs.existsSync("nope"), fs.existsSync(""), fs.statSync("nope", {throwIfNoEntry: false})]
        fs.promises.readFile("nope").catch((error) => [error.message, error.errno, error.syscall, error.path])
        new Promise((resolve) => fs.readFile("a/z", "hex", (...answer) => resolve(answer)))
        require("util").promisify(fs.readdir)("a/b")
        [fs.writeFileSync("own", "", {mode: 0o600}), fs.mkdirSync("a/own", 0o700), ["own", "a/own"].map((name) => fs.statSync(name).mode)]
        [fs.readFileSync("/dev/stdin", "utf8"), fs.statSync("own").birthtime instanceof Date]
        fs.accessSync("own", fs.constants.X_OK)
        fs.rmSync("a")
        fs.readFileSync("a")
        fs.mkdirSync("a")
        fs.rmdirSync("a")
        fs.writeFileSync("f", "", {flag: "wx"})
        fs.writeFileSync("f", {})
        [process.chdir("a"), fs.readFileSync("z"), process.chdir(".."), fs.readFileSync(0)]
        [fs.rmSync("a", {recursive: true}), fs.rmSync("a", {force: true}), fs.unlinkSync("big"), fs.readdirSync(".")]
        fs.mkdtempSync(path.join(require("os").tmpdir(), "x-")).startsWith(process.env.TMPDIR)
    """,
    "loop": r"""
        order((note) => { setTimeout(note, 90, "c"); setTimeout(note, 5, "a"); setTimeout(note, 5, "b"); })
        order((note) => { setImmediate(note, "c"); process.nextTick(note, "b"); queueMicrotask(() => note("a")); })
        order((note) => setTimeout(() => { queueMicrotask(() => note("c")); process.nextTick(note, "b"); note("a"); }))
        order((note) => { clearTimeout(+setTimeout(note, 1, "x")); let n = 0; const t = setInterval(() => { note(n); if (++n === 3) clearInterval(t); }, 1); })
        (async (start) => (await require("timers/promises").setTimeout(30), performance.now() - start >= 29))(performance.now())
        new Promise((resolve) => { process.once("unhandledRejection", resolve); Promise.reject("late"); })
        new Promise((resolve) => { process.once("uncaughtException", resolve); setTimeout(() => { throw "up"; }); })
        [process.env.N = 5, process.env.N, delete process.env.N, "N" in process.env]
        ((e, seen) => [e.once("x", (v) => seen.push(v)).emit("x", 1), e.emit("x", 2), seen])(new (require("events"))(), [])
    """,
    "format": r"""
        format("%s %d%% %i %f %j %O %c|", "a", "1.5", 2.9, "3", {a: 1}, [1], "css", "more", 5n)
        format({a: [1, "it's", {b: {c: {}, d: [1]}}], "x-y": null, [Symbol("s")]: -0}).replace(/\[(Symbol.*?)\]/, "$1").replace(/\s+/g, " ")
        format(new Map([["k", new Set([1])]]), new (class Point { x = 1; })(), Object.create(null), [], Uint8Array.of(1))
        format(function f() {}, () => {}, class A {}, /x/g, new Date(0), Buffer.from("hi"), undefined, Symbol("s"))
        [format(new TypeError("bad")).split("\n")[0], new (class extends Error {})("x").stack.split("\n")[0]]
    """,
}
PRELUDE = """
const fs = require("fs"), path = require("path"), {format} = require("util");
const LONG = "HTTPS://me:pw@Example.COM:8443/a/./b/../c?x=1&y=%20#top";
const PATHS = ["", ".", "..", "/", "a", "/a", "a/", "/a/b.tar.gz", "a//b/../../..", "/../x/", ".rc", "a.", "x/.gz"];
const order = (start) => new Promise((done, _, seen = []) => start((x) => seen.push(x) === 3 && done(seen)));
exports.handler = async () => {
  const answers = [];
  for (const each of CASES) {
    try { answers.push(await each()); } catch (e) { answers.push(`threw ${typeof e.code === "string" ? e.code : e.name}`); }
  }
  return answers;
};
"""


@pytest.mark.parametrize("topic", EXPRESSIONS)
def test_it_answers_as_node_does(handler, topic):
    expressions = [line.strip() for line in EXPRESSIONS[topic].strip().splitlines()]
    cases = ",\n".join(f"() => ({each})" for each in expressions)
    source = handler.write("cases.js", f"{PRELUDE}\nconst CASES = [{cases}];")
    node, wasi = (handler.outcome(source, "--runtime", each, "--env", "TZ=UTC") for each in ("process", "wasi"))
    assert node["ok"] and wasi["ok"], (node["error"], wasi["error"])
    assert "threw ReferenceError" not in node["output"]
    assert dict(zip(expressions, wasi["output"], strict=True)) == dict(zip(expressions, node["output"], strict=True))


def test_modules_and_packages_resolve_as_in_node(handler):
    exports = {".": {"import": "./esm.mjs", "require": "./cjs.js"}, "./parts/*": "./lib/*.js"}
    files = {
        "node_modules/dual/package.json": json.dumps({"exports": exports}),
        "node_modules/dual/esm.mjs": "export default 'esm';",
        "node_modules/dual/cjs.js": "module.exports = 'cjs';",
        "node_modules/dual/lib/a.js": "exports.part = require('@old/style');",
        "node_modules/@old/style/package.json": '{"main": "lib"}',
        "node_modules/@old/style/lib/index.js": "module.exports = require('../data');",
        "node_modules/@old/style/data.json": "[1]",
        "lib/cycle-a.cjs": "exports.early = 1; exports.seen = require('./cycle-b.cjs');",
        "lib/cycle-b.cjs": "module.exports = Object.keys(require('./cycle-a.cjs'));",
        "lib/counter.mjs": "export let count = 0; export const add = () => count++; export const at = import.meta.url;",
        "main.mjs": """
            import dual from "dual";
            import {part} from "dual/parts/a";
            import {createRequire} from "node:module";
            import {add, at, count} from "./lib/counter.mjs";
            const require = createRequire(import.meta.url);
            export async function handler() {
              add();
              const hidden = await import("dual/cjs.js").catch((error) => error.code);
              return [dual, require("dual"), part, count, at, hidden, (await import("./lib/cycle-a.cjs")).default];
            }""",
    }
    for name, text in files.items():
        handler.write(f"code/{name}", text)
    at = (handler.cwd / "code/lib/counter.mjs").as_uri()
    wanted = ["esm", "cjs", [1], 1, at, "ERR_PACKAGE_PATH_NOT_EXPORTED", {"early": 1, "seen": ["early"]}]
    for runtime in ("process", "wasi"):
        outcome = handler.outcome("code/main.mjs", "--runtime", runtime, "--read", "code")
        assert outcome["output"] == wanted, outcome["error"]
