// What holds for both a private host and a server. The working directory has `steps` and `granted`.

import assert from "node:assert/strict";
import { AsyncLocalStorage } from "node:async_hooks";
import { randomBytes, randomUUID } from "node:crypto";
import { getEventListeners, once } from "node:events";
import fs from "node:fs";
import { createRequire } from "node:module";
import { dirname, resolve } from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { inspect } from "node:util";
import { HandlerError, Host } from "handler-host";
import { collect, ECHO, isRunning, latch, open, python, TREE, token, until, url } from "./support.mjs";

const ASK = `
def handler(input, context):
    try:
        return context.call("f", input)
    except Exception as error:
        return f"raised {error}"
`;
const host = await open(["--handlers", "steps"]);
const echo = (input) => host.call(ECHO, input, python());
const ask = (f, input = null) => host.call(ASK, input, python({ functions: { f } }));
const refused = (message) => ({ kind: "invalid_request", message });

process.on("warning", assert.ifError);

function folder(files) {
  const root = fs.mkdtempSync("project-");
  for (const [name, contents] of Object.entries(files)) {
    fs.mkdirSync(dirname(`${root}/${name}`), { recursive: true });
    fs.writeFileSync(`${root}/${name}`, contents);
  }
  return root;
}

test("require and import give the same classes", () => {
  assert.deepEqual({ ...createRequire(import.meta.url)("handler-host") }, { Host, HandlerError });
});

test("source is Node's by default, and no input is not null", async () => {
  assert.equal(await host.call("const handler = ({ a }) => a + 1", { a: 1 }), 2);
  assert.deepEqual([await echo(undefined), await echo(null)], [{}, null]);
});

test("a failure is an outcome for run, and an error for call", async () => {
  const source = "def handler(input):\n    print('before')\n    return input['sku']";
  const outcome = await host.run(source, {}, python({ id: "mine" }));
  assert.deepEqual([outcome.id, outcome.ok, outcome.exitCode, outcome.stdout], ["mine", false, 1, "before\n"]);
  assert.ok(outcome.usage.wallMs > 0);
  const error = await host.call(source, {}, python()).catch((thrown) => thrown);
  assert.ok(error instanceof HandlerError);
  assert.deepEqual([error.kind, error.line, error.retryable], ["exception", 3, false]);
  assert.deepEqual([String(error), error.outcome.stdout], ["HandlerError: KeyError: 'sku'", "before\n"]);
  if (token) assert.ok(!inspect([host, host.session("s"), error], { depth: 9, showHidden: true }).includes(token));
});

test("large integers survive, and nothing else changes", async () => {
  const big = [2n ** 53n, 2n ** 53n + 1n, -(2n ** 63n), 10n ** 40n];
  const strings = ["12345678901234567890", 'a":12345678901234567890,', "\\", '\\"', " -12345678901234567890 "];
  const floats = [2 ** 53 - 1, 1 - 2 ** 53, 0.1 + 0.2, 1234567890123456.5, 1e20, 2 ** 60, -1.5e300, 1e-7];
  const value = { strings, big, floats, "12345678901234567890": 1, ["__proto__"]: { snake_case: big[1] } };
  assert.deepEqual(await echo(value), value);
  assert.deepEqual(await ask((input) => input, value), value);
  assert.equal(await host.call("def handler(n): return n + 1", 2n ** 64n, python()), 2n ** 64n + 1n);
  const shifted = Array.from({ length: 40 }, (_, length) => ["x".repeat(length), 2n ** 53n + 1n]);
  assert.deepEqual(await echo(shifted), shifted);
  const date = new Date(0);
  assert.deepEqual(await echo({ n: 1n, date, no: undefined, holes: [undefined] }), {
    n: 1,
    date: date.toJSON(),
    holes: [null],
  });
});

test("what JSON would lose is refused", async () => {
  await assert.rejects(echo({ rows: [{ price: NaN }] }), refused(/^input.rows\[0\].price is NaN/));
  const cycle = {};
  cycle.left = cycle.right = cycle;
  const lossy = [-Infinity, new Map(), new Set(), Buffer.alloc(1), new Date(NaN), Promise.resolve(), echo, cycle];
  for (const value of lossy) await assert.rejects(echo([value]), refused(/no JSON form/));
});

test("a mistake in the options is named", async () => {
  for (const [options, message] of [
    [{ timeout: 5 }, /no option named timeout/],
    [{ files: new Map() }, /files must be a plain object/],
    [{ files: { a: 1 } }, /the file a must be/],
    [{ functions: { f: 1 } }, /functions.f must be a function/],
    [{ functions: new (class Shop {})() }, /not an instance of a class/],
    [{ timeoutMs: -1 }, /^timeoutMs must be/],
    [{ memoryBytes: "256MiB" }, /^memoryBytes must be/],
    [{ id: 42 }, /^id must be a string/],
    [{ labels: { attempt: 1 } }, /^labels.attempt must be a string/],
    [{ grants: { write: [""] } }, /grants.write must be a path/],
    [{ grants: { read: "/" } }, /grants.read must be an array/],
    [{ grants: { network: [] } }, /network/],
    [{ signal: new AbortController() }, /AbortSignal/],
    [{ language: "cobol" }, /cobol/],
  ]) {
    await assert.rejects(host.call(ECHO, {}, options), refused(message));
  }
  await assert.rejects(host.call({ file: "a.py" }), refused(/a handler is/));
  await assert.rejects(host.call(new URL("http://localhost/a.py")), refused(/file URL/));
  await assert.rejects(host.call({ path: "missing.py" }), refused(/missing.py/));
});

test("a computed limit is rounded up, and a module's exports may be the functions", async () => {
  const functions = await import("data:text/javascript,export const f = (n) => n + 1");
  assert.equal(await host.call(ASK, 1, python({ functions, timeoutMs: 60_000.25, cpuMs: undefined })), 2);
  assert.equal((await host.run(TREE, randomUUID(), python({ timeoutMs: 0.2 }))).error.kind, "timeout");
});

test("every field reaches the host", async () => {
  const source = `
import os, rates
def main(n: int):
    print(os.environ["KEY"])
    open("made.txt", "w").write(os.environ["MODE"])
    return {"vat": rates.VAT * n, "nan": float("nan"), "read": os.listdir(os.environ["STEPS"])}
`;
  const place = (path) => (url ? resolve(path) : path);
  const options = {
    runtime: "process",
    style: "handler",
    entry: "main",
    typed: true,
    modules: { "rates.py": "VAT = 2" },
    timeoutMs: 60_000,
    graceMs: 10,
    memoryBytes: 300 << 20,
    requireObject: true,
    nan: "null",
    packages: [],
    build: false,
    grants: { read: [place("steps")], net: [] },
    workspace: place("steps/../granted"),
    env: { MODE: "test", STEPS: resolve("steps") },
    secrets: { KEY: "a-secret-value" },
    returnFiles: false,
    reuse: "key",
  };
  const outcome = await host.run(source, 2, python(options));
  assert.deepEqual(outcome.output, { vat: 4, nan: null, read: ["double.py"] }, inspect(outcome));
  assert.ok(outcome.stdout && !outcome.stdout.includes("a-secret-value"));
  assert.equal(fs.readFileSync("granted/made.txt", "utf8"), "test");
});

test("files and large values go both ways", async () => {
  const source = "import shutil\ndef handler(input):\n    shutil.copy('in.bin', 'out.bin')\n    return input";
  const [bytes, text] = [randomBytes(1 << 20).subarray(3), "é😀".repeat(1 << 20)];
  const { output, files } = await host.run(source, text, python({ files: { "in.bin": bytes } }));
  assert.ok(output === text && files.length === 1 && bytes.equals(files[0].data));
});

test("files, folders and named handlers run", async () => {
  const path = folder({
    "handler.py": "from lib.rates import VAT\ndef handler(net): return net * VAT",
    "handler.js": "const handler = () => 'node'",
    "lib/rates.py": "VAT = 3",
  });
  assert.equal(await host.call({ path }, 2, python()), 6);
  assert.equal(await host.call(pathToFileURL(`${path}/handler.js`)), "node");
  await assert.rejects(host.call({ path }), refused(/could be handler/));
  await assert.rejects(host.call({ path: `${path}/lib` }), refused(/has no handler/));
  await assert.rejects(host.call({ path }, 2, python({ modules: { "a.py": "" } })), refused(/modules/));
  assert.deepEqual(await host.call({ path: process.env.PLUGIN }, { items: [] }), { lines: 0, total_cents: 0 });
  assert.equal(await host.call({ name: "double" }, 4), 8);
  const [listed] = await host.handlers();
  assert.deepEqual([listed.name, listed.inputSchema.type], ["double", "integer"]);
});

if (url) {
  test("a server gets only a folder's own text", async () => {
    const binary = Buffer.from([0xff, 0xfe]);
    const path = folder({
      "handler.py": "import os\ndef handler(_): return sorted(os.listdir(os.path.dirname(__file__)))",
      "data.txt": "1",
      ".env": "KEY=1",
      "__pycache__/a.pyc": binary,
      "node_modules/a/a.node": binary,
      "env/pyvenv.cfg": "",
    });
    fs.symlinkSync("data.txt", `${path}/alias.txt`);
    assert.deepEqual(await host.call({ path }), ["alias.txt", "data.txt", "handler.py"]);
    for (const [make, message] of [
      [(name) => fs.writeFileSync(name, binary), /odd is not UTF-8 text/],
      [(name) => fs.symlinkSync(resolve("steps/double.py"), name), /odd is a link that leads out/],
      [(name) => fs.symlinkSync(".", name), /odd is a link to a folder that holds it/],
    ]) {
      make(`${path}/odd`);
      await assert.rejects(host.call({ path }), refused(message));
      fs.unlinkSync(`${path}/odd`);
    }
  });
}

test("a function's error, or its bad result, reaches the handler", async () => {
  class OutOfStock extends Error {}
  const fail = (error) => () => {
    throw error;
  };
  assert.match(await ask(fail(new OutOfStock("none left \ud800"))), /^raised .*OutOfStock: none left/);
  assert.match(await ask(() => Promise.reject(new RangeError("far"))), /^raised .*RangeError: far/);
  assert.doesNotMatch(await ask(fail({ key: "hidden" })), /hidden/);
  assert.match(await ask(() => ({ a: NaN })), /^raised .*result.a is NaN/);
  assert.equal(await ask(() => {}), null);
});

test("a slow function holds up no call, and may make one", async () => {
  const [entered, released] = [latch(), latch()];
  const slow = ask(() => {
    entered.resolve();
    return released;
  });
  await entered;
  assert.equal(await ask((n) => echo(n + 1), 1), 2);
  released.resolve("late");
  assert.equal(await slow, "late");
});

test("a function has its call's context, and hears of its end", async () => {
  const [storage, controller, heard] = [new AsyncLocalStorage(), new AbortController(), latch()];
  const f = async (_, { signal }) => {
    const store = storage.getStore();
    controller.abort();
    await once(signal, "abort");
    heard.resolve(store);
  };
  const options = python({ functions: { f }, signal: controller.signal });
  await assert.rejects(
    storage.run("mine", () => host.call(ASK, null, options)),
    { kind: "cancelled" },
  );
  assert.equal(await heard, "mine");
});

test("logs are live, and an abort kills the tree", async () => {
  const [mark, controller, started] = [randomUUID(), new AbortController(), latch()];
  const running = host.run(TREE, mark, python({ signal: controller.signal, onLog: started.resolve }));
  assert.equal((await started).stream, "stdout");
  await until(() => isRunning(mark));
  controller.abort();
  const outcome = await running;
  assert.deepEqual([outcome.error.kind, outcome.started, isRunning(mark)], ["cancelled", true, false]);
  const late = await host.run(TREE, mark, python({ signal: controller.signal, id: "late" }));
  assert.deepEqual([late.id, late.error.kind, late.started], ["late", "cancelled", false]);
});

test("an error from onLog cancels the call and is thrown", async () => {
  const [mark, error] = [randomUUID(), new Error("the disk is full")];
  for (const onLog of [() => assert.fail(error), () => Promise.reject(error)]) {
    await assert.rejects(host.run(TREE, mark, python({ onLog })), (thrown) => thrown === error);
    assert.ok(!isRunning(mark));
  }
});

test("calls that share a signal leave no listener", async () => {
  const { signal } = new AbortController();
  await Promise.all(Array.from({ length: 12 }, (_, n) => host.call(ECHO, n, python({ signal }))));
  await collect(host.map(ECHO, [1], python({ signal })));
  assert.deepEqual(getEventListeners(signal, "abort"), []);
});

test("map keeps its order and its bound", async () => {
  const [lastBegan, seen] = [latch(), { now: 0, most: 0 }];
  const f = async (n) => {
    seen.most = Math.max(seen.most, ++seen.now);
    if (n === 5) lastBegan.resolve();
    await (n === 0 ? lastBegan : echo(n));
    seen.now--;
    return n;
  };
  const outcomes = await collect(host.map(ASK, [0, 1, 2, NaN, 4, 5], python({ functions: { f }, concurrency: 2 })));
  const results = outcomes.map((outcome) => outcome.output ?? outcome.error.kind);
  assert.deepEqual([results, seen.most], [[0, 1, 2, "invalid_request", 4, 5], 2]);
  await assert.rejects(collect(host.map(ECHO, [], { concurrency: 0 })), refused(/concurrency/));
});

test("map yields while its inputs wait, and passes on their error", async () => {
  const yielded = latch();
  async function* inputs() {
    yield 1;
    throw new RangeError(`after ${await yielded}`);
  }
  await assert.rejects(async () => {
    for await (const { output } of host.map(ECHO, inputs(), python())) yielded.resolve(output);
  }, /after 1/);
});

test("leaving or aborting a map kills its calls and ends its inputs", async () => {
  for (const how of ["break", "abort"]) {
    const [mark, controller, closed] = [randomUUID(), new AbortController(), latch()];
    function* inputs() {
      try {
        yield NaN;
        for (;;) yield mark;
      } finally {
        closed.resolve();
      }
    }
    const outcomes = host.map(TREE, inputs(), python({ concurrency: 2, signal: controller.signal }));
    await outcomes.next();
    await until(() => isRunning(mark));
    if (how === "break") await outcomes.return();
    else await Promise.all([assert.rejects(outcomes.next(), { kind: "cancelled" }), controller.abort()]);
    await closed;
    assert.ok(!isRunning(mark));
  }
  await assert.rejects(collect(host.map(ECHO, [1], { signal: AbortSignal.abort() })), { kind: "cancelled" });
});

test("check reports, and refuses an unknown language", async () => {
  const report = await host.check({ language: ["python"], runtime: "process" });
  assert.ok(report.ok && report.checks.length > 0, inspect(report));
  await assert.rejects(host.check({ language: "x&runtime=y" }), refused(/x&runtime=y/));
});

test("a session keeps its state", async () => {
  const shell = host.session(randomUUID());
  assert.equal((await shell.start()).name, shell.name);
  assert.equal((await shell.exec("export A=7; (exit 3)")).exitCode, 3);
  assert.match((await shell.exec("import os; int(os.environ['A']) * 6", { action: "python" })).output, /42/);
  await shell.exec("read -r line; echo got-$line", { waitMs: 50 });
  await shell.input("a");
  await shell.input(Buffer.from("b\n"));
  assert.match((await shell.output()).output, /got-ab/);
  assert.match((await shell.lines({ offset: -5, limit: 5 })).lines.join(), /got-ab/);
  assert.ok((await host.sessions()).some(({ name, nextSeq }) => name === shell.name && nextSeq === 1));
  await shell.exec("sleep 200", { waitMs: 50 });
  await assert.rejects(shell.output({ signal: AbortSignal.timeout(50) }), { kind: "cancelled" });
  assert.equal((await shell.status()).busy, true);
  await shell.reset();
  assert.match((await shell.exec("echo [$A]")).output, /\[\]/);
  assert.equal((await shell.stop()).state, "done");
  await assert.rejects(host.session("../runs?").status(), refused(/name/));
  await assert.rejects(shell.exec("true", { wait: 1 }), refused(/no option named wait/));
});

test("closing cancels what is in flight, and is final", async () => {
  const mark = randomUUID();
  const running = host.run(TREE, mark, python());
  await until(() => isRunning(mark));
  await Promise.all([host.close(), host[Symbol.asyncDispose]()]);
  assert.equal((await running).error.kind, "cancelled");
  if (url) await until(() => !isRunning(mark));
  assert.ok(!isRunning(mark));
  await assert.rejects(echo(1), { kind: "unavailable", retryable: false, message: /closed/ });
});
