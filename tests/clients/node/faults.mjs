// Hosts that die, refuse or misbehave. The proxies and stand-ins here listen on loopback.

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import fs from "node:fs";
import net from "node:net";
import { test } from "node:test";
import { setImmediate as nextTurn } from "node:timers/promises";
import tls from "node:tls";
import { Host } from "handler-host";
import { ECHO, isRunning, latch, python, TREE, token, until, url } from "./support.mjs";

const UPGRADED = "HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: handler/1\r\n\r\n";
const frame = (tag, id, value) => `${tag} ${id} ${Buffer.byteLength(JSON.stringify(value))}\n${JSON.stringify(value)}`;
const hello = (protocol = 1) => UPGRADED + frame("hello", 0, { protocol, version: "9.0.0", max_length: 999, more: 1 });
const outcome = (id, output) => frame("outcome", id, { ok: true, output, files: [], usage: {}, more: 1 });
const summary = ({ error, started }) => [error.kind, error.retryable, started];

async function listen(t, server, address = { host: "127.0.0.1", port: 0 }) {
  server.on("connection", (socket) => socket.on("error", () => {}).unref());
  await once(server.listen(address), "listening");
  t.after(() => void server.close());
  return server.address().port;
}

/** A host on a server that answers the upgrade with `greeting`, and passes on what comes after it. */
async function standIn(t, greeting, onData = () => {}) {
  const server = net.createServer({ noDelay: true }, (socket) =>
    socket.once("data", () => socket.on("data", (data) => onData(socket, String(data))).write(greeting)),
  );
  return Host.connect({ url: `http://127.0.0.1:${await listen(t, server)}`, token });
}

/** Passes a connection on to the real server, without the path's prefix. */
function forward(socket) {
  socket.once("data", (head) => {
    const behind = net.connect(new URL(url).port, "127.0.0.1").unref();
    behind.on("error", () => socket.destroy()).write(String(head).replace("GET /prefix/", "GET /"));
    socket.on("close", () => behind.destroy());
    socket.pipe(behind).pipe(socket);
  });
}

function script(text) {
  const path = `./${randomUUID()}`;
  fs.writeFileSync(path, `#!/bin/sh\n${text}\n`, { mode: 0o755 });
  return path;
}

test("a private host that cannot start says why", async () => {
  const tooOld = script(`echo "error: unexpected argument '--private' found" >&2; exit 2`);
  for (const [options, expected] of [
    [{ binary: "./missing" }, { message: /missing/, hint: /install/ }],
    [{ args: ["--no-such-flag"] }, { message: /unexpected argument '--no-such-flag'/ }],
    [{ binary: tooOld }, { message: /too old/ }],
  ]) {
    await assert.rejects(Host.start(options), { kind: "unavailable", retryable: false, ...expected });
  }
});

test("a private host that dies is replaced", async () => {
  const host = await Host.start({ binary: script('echo $$ > host.pid; exec handler "$@"') });
  const isLost = async (name) => (await host.session(name).cell("1", python())).stateLost;
  assert.deepEqual([await isLost("kept"), await isLost("stopped")], [false, false]);
  await host.session("stopped").stop();
  const mark = randomUUID();
  const running = host.run(TREE, mark, python());
  await until(() => isRunning(mark));
  process.kill(Number(fs.readFileSync("host.pid")), "SIGKILL");
  assert.deepEqual(summary(await running), ["unavailable", true, true]);
  assert.match((await running).error.message, /SIGKILL/);
  assert.equal(await host.call(ECHO, 1, python()), 1);
  assert.deepEqual([await isLost("kept"), await isLost("kept"), await isLost("stopped")], [true, false, false]);
  await until(() => !isRunning(mark));
  await host.close();
  assert.ok(!fs.existsSync(`/proc/${Number(fs.readFileSync("host.pid"))}`));
});

test("a bad address or token is refused without being shown", async () => {
  for (const wrong of ["localhost:1", "unix:", "http://me:hidden@localhost", "http://localhost/?hidden", undefined]) {
    assert.throws(() => Host.connect({ url: wrong, token }), { message: /^url must(?!.*hidden)/ });
  }
  assert.throws(() => Host.connect({ url, token: "hidden\r\nA: b" }), { message: /^token must(?!.*hidden)/s });
  assert.deepEqual(summary(await Host.connect({ url, token: "wrong" }).run(ECHO)), ["denied", false, false]);
});

test("a server that is down, or is lost, is tried again by the next call", async (t) => {
  const path = `${randomUUID()}.sock`;
  const host = Host.connect({ url: `unix:${path}`, token });
  assert.deepEqual(summary(await host.run(ECHO)), ["unavailable", true, false]);
  const proxy = net.createServer(forward);
  await listen(t, proxy, { path });
  const [mark, accepted] = [randomUUID(), once(proxy, "connection")];
  const running = host.run(TREE, mark, python());
  await until(() => isRunning(mark));
  (await accepted)[0].destroy();
  assert.deepEqual(summary(await running), ["unavailable", true, true]);
  assert.equal(await host.call(ECHO, 1, python()), 1);
  await host.close();
  await until(() => !isRunning(mark));
});

test("a refused connection is retryable", async (t) => {
  const server = net.createServer();
  const host = Host.connect({ url: `http://127.0.0.1:${await listen(t, server)}`, token });
  await once(server.close(), "close");
  assert.deepEqual(summary(await host.run(ECHO)), ["unavailable", true, false]);
});

test("TLS works behind a prefix, and checks the certificate", async (t) => {
  const [key, cert, ca] = ["localhost.key", "localhost.pem", "authority.pem"].map((n) => fs.readFileSync(n, "utf8"));
  const port = await listen(t, tls.createServer({ key, cert }, forward));
  const host = Host.connect({ url: `https://localhost:${port}/prefix/`, token, ca });
  assert.equal(await host.call(ECHO, 1, python()), 1);
  await host.close();
  for (const options of [{ url: `https://localhost:${port}` }, { url: `https://127.0.0.1:${port}`, ca }]) {
    await assert.rejects(Host.connect({ ...options, token }).call(ECHO), { retryable: false, message: /certificate/ });
  }
});

test("a host of another version, or something else, says so", async (t) => {
  for (const [greeting, retryable, message] of [
    ["HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n", false, /too old/],
    ["HTTP/1.1 502 Bad Gateway\r\nContent-Length: 4\r\n\r\noops", true, /status 502$/],
    [hello(2), false, /version 9.0.0, speaks protocol 2/],
    [`${UPGRADED}<html>\n`, false, /not a frame/],
  ]) {
    const host = await standIn(t, greeting);
    const failed = await host.run(ECHO);
    assert.deepEqual(summary(failed), ["unavailable", retryable, false]);
    assert.match(failed.error.message, message);
  }
});

test("frames may be unknown, and may arrive a byte at a time", async (t) => {
  const host = await standIn(t, hello(), async (socket) => {
    for (const byte of Buffer.from(`ping 0 0\n${frame("news", 1, {})}${outcome(7, 0)}${outcome(1, "é")}`)) {
      socket.write(Buffer.of(byte));
      await nextTurn();
    }
  });
  assert.equal(await host.call(ECHO), "é");
});

test("a request or a result past the host's limit is not sent", async (t) => {
  const host = await standIn(t, hello(), (socket, data) =>
    socket.write(data.startsWith("run") ? frame("call", 2, { name: "f", input: 1 }) : outcome(2, data)),
  );
  const long = "é".repeat(600);
  await assert.rejects(host.call(ECHO, long), { kind: "invalid_request", message: /the host takes 999/ });
  assert.match(await host.call(ECHO, 1, { functions: { f: () => long } }), /^reply 2 \d+\n{"error":"the result is/);
});

test("new work takes a new connection while the old one drains", async (t) => {
  const [sockets, draining] = [[], latch()];
  const host = await standIn(t, hello(), (socket) => {
    socket.write(sockets.push(socket) === 1 ? `draining 0 0\n${frame("stdout", 1, "a")}` : outcome(1, "new"));
  });
  const old = host.call(ECHO, 1, { onLog: draining.resolve });
  await draining;
  assert.equal(await host.call(ECHO), "new");
  sockets[0].ref().write(outcome(1, "old"));
  assert.deepEqual(await Promise.all([old, once(sockets[0], "end")]), ["old", []]);
});

test("a minute of silence counts as a lost connection", async (t) => {
  const [asked, logged] = [latch(), latch()];
  const host = await standIn(t, hello(), asked.resolve);
  const timers = t.mock.method(globalThis, "setInterval");
  const running = host.run(ECHO, 1, { onLog: logged.resolve });
  const socket = await asked;
  const [tick, interval] = timers.mock.calls[0].arguments;
  const pass = (seconds) => Array.from({ length: (seconds * 1000) / interval }, tick);
  pass(55);
  socket.write(`ping 0 0\n${frame("stdout", 1, "a")}`);
  await logged;
  pass(55);
  assert.equal(await Promise.race([running, nextTurn()]), undefined);
  pass(10);
  assert.deepEqual(summary(await running), ["unavailable", true, true]);
});

test("an abort ends the wait for a server that does not answer", async (t) => {
  const host = await standIn(t, "");
  assert.deepEqual(summary(await host.run(ECHO, 1, { signal: AbortSignal.timeout(20) })), ["cancelled", false, false]);
});

test("a host without cells says so", async (t) => {
  const error = { kind: "invalid_request", message: 'this host, version 0.1.0, does not know the frame "cell"' };
  const refusal = frame("outcome", 1, { ok: false, started: false, error, files: [], usage: {} });
  const host = await standIn(t, hello(), (socket) => socket.write(refusal));
  await assert.rejects(host.session("a").cell("1"), { kind: "unavailable", message: /too old/, hint: /upgrade/ });
});
