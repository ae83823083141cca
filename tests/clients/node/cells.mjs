// Cells, on a private host or a server.

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { test } from "node:test";
import { latch, open, python } from "./support.mjs";

const session = (await open()).session(randomUUID());

test("the state lasts through an error, and large integers survive", async () => {
  await session.cell("const n = 2n ** 70n");
  const { state, error, stateLost } = await session.cell("1\nthrow new RangeError('no')");
  assert.deepEqual([state, error.type, error.line, stateLost], ["done", "RangeError", 2, false]);
  const reply = await session.cell("[n + 1n, process.env.WHO as string]", {
    language: "typescript",
    env: { WHO: "me" },
  });
  assert.deepEqual(reply.value, [2n ** 70n + 1n, "me"]);
  const big = await session.cell("f(2 ** 80) + 1", python({ functions: { f: (value) => -value } }));
  assert.equal(big.value, 1n - 2n ** 80n);
});

test("logs and displays come in order", async () => {
  const code = "class P:\n    def _repr_png_(self): return b'\\x89PNG'\nprint('out')\ndisplay(7)\nP()";
  const seen = [];
  const onLog = ({ text }) => seen.push(...text);
  const { displays } = await session.cell(code, python({ onLog, onDisplay: (display) => seen.push(display) }));
  assert.deepEqual(seen, [..."out\n", ...displays]);
  assert.deepEqual(displays[0], { forms: { "text/plain": "7" }, text: "7", png: null });
  assert.deepEqual([...displays[1].png], [0x89, 0x50, 0x4e, 0x47]);
});

test("calls are open at once, and each gets its own answer or exception", async () => {
  const last = latch();
  const f = async (n) => {
    if (n === 3) last.resolve();
    else await last;
    if (n === 2) throw new TypeError("not two");
    return 10 * n;
  };
  const code = `from concurrent.futures import ThreadPoolExecutor
pool = ThreadPoolExecutor(3)
[str(call.exception() or call.result()) for call in [pool.submit(f, n) for n in (1, 2, 3)]]`;
  const { value, error } = await session.cell(code, python({ functions: { f }, timeoutMs: 60_000 }));
  assert.equal(error, null);
  assert.deepEqual([value[0], value[2]], ["10", "30"]);
  assert.match(value[1], /TypeError: not two/);
});

test("an abort interrupts the cell, tells its function, and keeps the state", async () => {
  const controller = new AbortController();
  let told;
  const f = (_, { signal }) => {
    told = once(signal, "abort");
    controller.abort();
    return told;
  };
  const options = { functions: { f }, signal: controller.signal };
  const reply = await session.cell("let kept = 6; console.log('so far'); await f(); kept = 0", options);
  assert.deepEqual([reply.error.kind, reply.stdout, reply.stateLost], ["cancelled", "so far\n", false]);
  await told;
  assert.equal((await session.cell("kept = 0", options)).error.kind, "cancelled");
  assert.equal((await session.cell("kept")).value, 6);
});

test("a callback that throws interrupts the cell", async () => {
  const thrown = new Error("enough");
  const onDisplay = () => Promise.reject(thrown);
  await assert.rejects(session.cell("import time\ndisplay(1)\ntime.sleep(200)", python({ onDisplay })), thrown);
  assert.equal((await session.cell("time.sleep(200)", python({ timeoutMs: 200 }))).error.kind, "timeout");
});

test("a loss that a callback's error hid is told by the next cell", async () => {
  const code =
    "import signal, time\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\nprint(1, flush=True)\ntime.sleep(200)";
  await assert.rejects(session.cell(code, python({ onLog: () => assert.fail("enough") })), /enough/);
  for (const stateLost of [true, false]) assert.equal((await session.cell("1", python())).stateLost, stateLost);
});

test("a refusal rejects", async () => {
  for (const [options, message] of [
    [{ language: "shell" }, /cannot be in shell/],
    [{ timeout: 1 }, /no option named timeout/],
    [{ onDisplay: 1 }, /onDisplay must be a function/],
    [{ functions: { f: 1 } }, /functions.f must be a function/],
  ]) {
    await assert.rejects(session.cell("1", options), { name: "HandlerError", kind: "invalid_request", message });
  }
});
