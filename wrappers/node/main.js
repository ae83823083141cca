// The Node wrapper in a process: serves the frames of docs/wrapper-protocol.md on descriptors 3 and 4.
// Node marks inherited descriptors close-on-exec as it starts.
"use strict";

const { Buffer } = require("node:buffer");
const { Channel, readSome, writeAll } = require("./channel.js");
const { muteLogs } = require("./logs.js");
const { createHandler, runCall, runScript, setUpProcess } = require("./process.js");

const REQUESTS = 3;
const ANSWERS = 4;
const PACKAGES = "--packages=";
const { parse } = JSON;
const { setImmediate } = globalThis;
// Without running the handler's `exit` listeners, which could write after its result.
const quit = /** @type {(code: number) => never} */ (/** @type {any} */ (process).reallyExit.bind(process));

/**
 * Serves calls until the stream ends. Between calls the event loop stands still, so leftover timers do not run.
 * @param {InstanceType<typeof Channel>} channel @param {() => void} ended
 */
function serve(channel, ended) {
  /** @type {ReturnType<typeof createHandler>} */
  let handler;
  /** @param {string} request */
  const callHost = (request) => {
    channel.send("call", request);
    return channel.receive()?.payload ?? quit(0);
  };
  /** @param {import("./call.js").Ending} ending */
  const send = ({ tag, payload }) => channel.send(tag, payload);
  /** @param {import("./call.js").Ending} ending */
  const finish = (ending) => {
    send(ending);
    // A failure may be reported from inside one of Node's own handlers, which has to return first.
    if (ending.tag === "error") setImmediate(next);
    else next();
  };
  function next() {
    let source;
    let input = "{}";
    let frame = channel.receive();
    for (; frame && frame.tag !== "run"; frame = channel.receive()) {
      if (frame.tag === "source") source = frame.payload;
      else if (frame.tag === "input") input = frame.payload;
    }
    if (!frame) return ended();
    const settings = parse(frame.payload);
    if (source !== undefined) handler = createHandler(source, settings, callHost);
    if (settings.script) runScript(handler, settings, send);
    else runCall(handler, input, settings, finish);
  }
  next();
}

/** Serves one small call, so that Node has loaded and compiled what a real one uses. @param {() => void} done */
function rehearse(done) {
  const frames = {
    source:
      'exports.handler = (input) => { console.log("%s", "a", input); return {a: [input.a[0] + 1], b: require("path").sep}; };',
    input: '{"a": [1, "b", true, null]}',
    run: '{"id": "", "filename": "rehearsal.js", "timeout_ms": 1, "env": {}}',
  };
  const text = Object.entries(frames).map(([tag, payload]) => `${tag} ${payload.length}\n${payload}`);
  let unread = Buffer.from(text.join(""));
  /** @param {Buffer} bytes @param {number} offset */
  const read = (bytes, offset) => {
    const count = unread.copy(bytes, offset);
    unread = unread.subarray(count);
    return count;
  };
  muteLogs(true);
  serve(new Channel(read, () => require("node:fs").writeSync(ANSWERS, Buffer.alloc(0), 0, 0)), () => {
    muteLogs(false);
    done();
  });
}

function main() {
  const channel = new Channel(
    (bytes, offset) => readSome(REQUESTS, bytes, offset),
    (bytes) => writeAll(ANSWERS, bytes),
  );
  const start = () => serve(channel, () => quit(0));
  setUpProcess();
  const packages = process.argv.find((argument) => argument.startsWith(PACKAGES));
  if (packages) {
    muteLogs(true);
    const loading = require("./packages.js").preload(parse(packages.slice(PACKAGES.length)));
    loading.then(() => setImmediate(rehearse, start));
  } else if (process.argv.includes("--warm")) rehearse(start);
  else setImmediate(start); // outside Node's loading of this file, so that a script's errors are plain uncaught ones
}

main();
