// These tests use E2B's real JavaScript SDK. tests/e2e/test_e2b.py starts their server, and runs them with each version.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { Sandbox } from "@e2b/code-interpreter";
import * as e2b from "e2b";

// Without these, the SDK would call E2B's own service.
assert.equal(process.env.E2B_DOMAIN, "localhost");
assert.equal(process.env.E2B_API_URL, process.env.E2B_SANDBOX_URL);
assert.match(process.env.E2B_API_URL, /^http:\/\/127\.0\.0\.1:/);

const box = await Sandbox.create({ envs: { FROM_CREATE: "1" } });
after(() => box.kill());

async function until(condition) {
  for (const deadline = Date.now() + 30_000; !(await condition()); await sleep(20)) {
    assert.ok(Date.now() < deadline, "still waiting after 30 s");
  }
}

test("a sandbox is made, listed, connected to and killed", async () => {
  const metadata = { "a b&c": "é=%20+" };
  const own = await e2b.Sandbox.create({ metadata, timeoutMs: 100_000 });
  const listed = await e2b.Sandbox.list({ query: { metadata, state: ["running"] } }).nextItems();
  assert.deepEqual(
    listed.map((info) => [info.sandboxId, info.metadata]),
    [[own.sandboxId, metadata]],
  );
  const again = await e2b.Sandbox.connect(own.sandboxId);
  await again.setTimeout(2_000_000);
  assert.ok((await own.getInfo()).endAt - Date.now() > 1_900_000);
  assert.equal(await again.isRunning(), true);
  await again.kill();
  assert.deepEqual([await own.isRunning(), await e2b.Sandbox.kill(own.sandboxId)], [false, false]);
  await assert.rejects(own.getInfo(), e2b.NotFoundError);
  await assert.rejects(own.commands.run("true"), /was not found|not running/);
  await assert.rejects(own.files.read("a"), /was not found/);
  await assert.rejects(e2b.Sandbox.create({ apiKey: `e2b_${"0".repeat(40)}` }), e2b.AuthenticationError);
});

test("cells keep their state", async () => {
  const lines = [];
  await box.runCode("x = 6\nprint('é😀')", { onStdout: (message) => lines.push(message.line) });
  assert.equal(lines.join(""), "é😀\n");
  assert.deepEqual((await box.runCode("{'answer': x * 7}")).results[0].json, { answer: 42 });
  assert.equal((await box.runCode("1 / 0")).error.name, "ZeroDivisionError");
  await assert.rejects(box.runCode("import time; time.sleep(200)", { timeoutMs: 500 }), e2b.TimeoutError);
  assert.equal((await box.runCode("x")).text, "6");
});

test("contexts", async () => {
  const context = await box.createCodeContext({ language: "typescript", cwd: "/tmp" });
  assert.equal((await box.runCode("const at: string = process.cwd(); at", { context })).text, "/tmp");
  assert.ok((await box.listCodeContexts()).some(({ id }) => id === context.id));
  await box.restartCodeContext(context);
  assert.equal((await box.runCode("at", { context })).error.name, "ReferenceError");
  await box.removeCodeContext(context);
  await assert.rejects(box.runCode("1", { context }), e2b.NotFoundError);
});

test("commands", async () => {
  const done = await box.commands.run("echo $FROM_CREATE $OWN $PWD", { envs: { OWN: "2" }, cwd: "/workspace" });
  assert.deepEqual([done.stdout, done.stderr, done.exitCode], ["1 2 /workspace\n", "", 0]);
  await assert.rejects(box.commands.run("exit 3"), { exitCode: 3 });
  await assert.rejects(box.commands.run("sleep 200", { timeoutMs: 300 }), e2b.TimeoutError);
  await until(async () => (await box.commands.list()).length === 0);
});

test("background commands", async () => {
  const first = await box.commands.run("head -n 1", { background: true, stdin: true });
  await first.disconnect();
  assert.equal((await box.commands.list())[0].pid, first.pid);
  const second = await box.commands.connect(first.pid);
  await box.commands.sendStdin(first.pid, "line\n");
  assert.equal((await second.wait()).stdout, "line\n");
  const sleeper = await box.commands.run("sleep 200", { background: true });
  assert.deepEqual([await sleeper.kill(), await box.commands.kill(sleeper.pid)], [true, false]);
});

test("a terminal", async () => {
  const shown = [];
  const terminal = await box.pty.create({ cols: 80, rows: 24, onData: (bytes) => shown.push(bytes) });
  await box.pty.resize(terminal.pid, { cols: 100, rows: 30 });
  await box.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  assert.match(Buffer.concat(shown).toString(), /30 100\r\n/);
});

test("files", async () => {
  const bytes = Uint8Array.from({ length: 300_000 }, (_, at) => at);
  for (const options of [{}, { gzip: true }]) {
    assert.equal((await box.files.write("tree/bytes", bytes.buffer, options)).path, "/home/user/tree/bytes");
    assert.deepEqual(await box.files.read("tree/bytes", { format: "bytes" }), bytes);
    await box.files.remove("tree/bytes");
  }
  await box.files.write([
    { path: "tree/empty", data: "" },
    { path: 'tree/"é"', data: "é" },
  ]);
  assert.deepEqual([await box.files.read("tree/empty"), await box.files.read('tree/"é"')], ["", "é"]);
  assert.deepEqual([await box.files.makeDir("tree/inner"), await box.files.makeDir("tree/inner")], [true, false]);
  await box.files.rename('tree/"é"', "tree/inner/moved");
  assert.deepEqual(
    (await box.files.list("tree", { depth: 2 })).map(({ name, type }) => `${type} ${name}`),
    ["file empty", "dir inner", "file moved"],
  );
  assert.deepEqual([(await box.files.getInfo("tree/inner/moved")).size, await box.files.exists("absent")], [2, false]);
  await assert.rejects(box.files.read("absent"), e2b.NotFoundError);
});

test("signed links", async () => {
  const body = new FormData();
  body.append("file", new Blob(["sent"]), "linked");
  assert.equal((await fetch(await box.uploadUrl("linked"), { method: "POST", body })).status, 200);
  assert.equal(await (await fetch(await box.downloadUrl("linked", { useSignatureExpiration: 99 }))).text(), "sent");
});

test("a watch", async () => {
  const seen = [];
  await box.files.makeDir("watched/inner");
  const watch = await box.files.watchDir("watched", ({ type, name }) => seen.push(`${type} ${name}`), {
    recursive: true,
  });
  await box.files.write("watched/inner/a", "x");
  await until(() => seen.includes("write inner/a"));
  assert.equal(seen[0], "create inner/a");
  await watch.stop();
});

test("refusals name what is missing", async () => {
  await assert.rejects(box.pause(), /does not offer pausing/);
  await assert.rejects(box.createSnapshot(), /does not offer snapshots/);
  await assert.rejects(box.commands.run("id", { user: "root" }), /does not offer the user "root"/);
  await assert.rejects(box.files.read("a", { user: "root" }), /does not offer the user "root"/);
  await assert.rejects(box.runCode("1", { language: "r" }), /501/);
  await assert.rejects(Sandbox.create("unlisted"), /there is no template "unlisted"/);
});
