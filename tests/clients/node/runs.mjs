// Submitted runs, the history, and the fields for a shared server. The server has the tenant `acme`.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs";
import { test } from "node:test";
import { Host } from "handler-host";
import { collect, ECHO, open, python, token, until, url } from "./support.mjs";

const ODD = "a/b?c=d&e+f%2F#g";
const SLEEP = "import time\ndef handler(input): time.sleep(200)";
const host = open();
const refused = (message) => ({ name: "HandlerError", kind: "invalid_request", message });

test("labels and the trace reach the handler", async () => {
  const source = "def handler(input, context): return [context.labels, context.traceparent, context.tracestate]";
  const traceparent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
  const fields = { labels: { aB_c: "é" }, traceparent, tracestate: "a=b" };
  assert.deepEqual(await host.call(source, null, python(fields)), Object.values(fields));
});

test("the processor time is limited", async () => {
  assert.equal((await host.run("while True: pass", null, python({ cpuMs: 50 }))).error.type, "CpuLimit");
});

test("a run outlives its connection", async () => {
  const first = open();
  const options = python({ id: ODD, labels: { a_b: "c" } });
  assert.deepEqual(await first.submit(ECHO, 10n ** 30n, options), { id: ODD, state: "queued" });
  await first.close();
  const outcome = await host.wait(ODD);
  assert.deepEqual([outcome.output, typeof outcome.usage.wallMs], [10n ** 30n, "number"]);
  const record = await host.getRun(ODD);
  assert.deepEqual([record.errorKind, record.labels, record.outcome], [null, options.labels, outcome]);
  assert.ok(record.createdAt.getTime() <= record.endedAt.getTime());
  await assert.rejects(host.submit(ECHO, 1, options), refused(/IdInUse/));
});

test("what is refused", async () => {
  await assert.rejects(host.submit(ECHO, 1, { functions: { f() {} } }), refused(/neither functions nor onLog/));
  await assert.rejects(host.submit(ECHO, 1, { onLog() {} }), refused(/neither functions nor onLog/));
  await assert.rejects(host.wait("missing"), refused(/no stored run/));
  await assert.rejects(host.cancel(""), refused(/not empty/));
  await assert.rejects(host.getRun("\ud800"), refused(/surrogate/));
  await assert.rejects(host.history({ label: "a=b" }).next(), refused(/no option named label/));
  await assert.rejects(host.history({ labels: { "a=b": "c" } }).next(), refused(/holds a `=`/));
  await assert.rejects(host.history({ since: new Date("never") }).next(), refused(/since is an invalid Date/));
});

test("the history is filtered and paged", async () => {
  const labels = { "odd &key": `${ODD} é` };
  const ids = [];
  for (const n of [1, 2, 3]) ids.unshift((await host.submit({ name: "double" }, n, { labels })).id);
  const listed = async (filters) => (await collect(host.history({ labels, ...filters }))).map(({ id }) => id);
  assert.deepEqual(await listed({ pageSize: 2, handler: "double", tenant: "", since: new Date(0) }), ids);
  for (const filters of [{ handler: "other" }, { tenant: "acme" }, { until: new Date(0) }]) {
    assert.deepEqual(await listed(filters), []);
  }
  const controller = new AbortController();
  const records = host.history({ labels, pageSize: 1, signal: controller.signal });
  await records.next();
  controller.abort();
  await assert.rejects(records.next(), { kind: "cancelled" });
});

test("a tenant has runs of its own", async () => {
  const acme = Host.connect({ url, token: process.env.ACME_TOKEN });
  const { id } = await acme.submit(SLEEP, null, python());
  assert.deepEqual(
    (await collect(acme.history())).map((record) => [record.id, record.tenant]),
    [[id, "acme"]],
  );
  await assert.rejects(acme.wait(id, { signal: AbortSignal.timeout(50) }), { kind: "cancelled" });
  await assert.rejects(acme.cancel(id, { tenant: "" }), { kind: "denied" });
  assert.deepEqual([await host.cancel(id), await host.cancel(id, { tenant: "acme" })], [false, true]);
  assert.equal((await acme.wait(id)).error.kind, "cancelled");
});

test("the client reads a path for a private host too", async () => {
  const own = await Host.start({ args: ["--data", fs.mkdtempSync("data-")] });
  assert.equal((await own.wait((await own.submit({ path: "steps/double.py" }, 4)).id)).output, 8);
  await own.close();
});

test("a wait outlasts a restart", async (t) => {
  const data = fs.mkdtempSync("data-");
  const address = `unix:${process.env.SOCKET}`;
  const serve = () => {
    const args = ["serve", "--listen", address, "--data", data];
    const child = spawn("node_modules/.bin/handler", args, {
      env: { ...process.env, HANDLER_TOKEN: token },
      stdio: "ignore",
    });
    const exited = once(child, "exit");
    const stop = (signal) => {
      child.kill(signal);
      return exited;
    };
    t.after(() => stop("SIGTERM"));
    return stop;
  };
  const stop = serve();
  const own = Host.connect({ url: address, token });
  await until(() => own.handlers().catch(() => false));
  const { id } = await own.submit(SLEEP, null, python());
  const waiting = own.wait(id);
  await until(async () => (await own.getRun(id)).state === "running");
  await stop("SIGKILL");
  serve();
  assert.equal((await waiting).error.type, "Interrupted");
});
