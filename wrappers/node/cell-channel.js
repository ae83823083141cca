// Lines of JSON to and from the host, and the cell's output. An interrupt can stop this code between any two steps.
"use strict";

const { readSync } = require("node:fs");
const { Socket } = require("node:net");
const { Interrupted, isInterrupted } = require("./cell-interrupts.js");
const { writeAll } = require("./channel.js");
const { installLogs } = require("./logs.js");
const { parsePlainly } = require("./values.js");

const HOST = 3;
const NEWLINE = 10;
const LONGEST_NAP_MS = 5;
const { Buffer, setImmediate } = globalThis;
const { nextTick } = process;
// Without running `exit` listeners, or waiting for the worker.
const quit = /** @type {(code: number) => never} */ (/** @type {any} */ (process).reallyExit.bind(process));

/** Makes stdout and stderr write at once and keep no state, as a stream that is stopped in a write never recovers. */
function writeLogsDirectly() {
  installLogs();
  /** Counted, since each `console.log` brings the same callback. @type {Map<Function, number>} */
  const owed = new Map();
  const callBack = () => {
    const due = [...owed];
    owed.clear();
    for (const [done, times] of due) for (let i = 0; i < times; i++) done(null);
  };
  for (const stream of [process.stdout, process.stderr]) {
    const { fd } = stream;
    /** @param {any} chunk @param {any} [encoding] @param {any} [callback] */
    stream.write = (chunk, encoding, callback) => {
      const done = typeof encoding === "function" ? encoding : callback;
      if (typeof chunk === "string") writeAll(fd, Buffer.from(chunk, done === encoding ? undefined : encoding));
      else if (chunk instanceof Uint8Array) writeAll(fd, chunk);
      else throw new TypeError(`a stream takes a string or bytes, not ${typeof chunk}`);
      if (typeof done !== "function") return true;
      if (!owed.size) nextTick(callBack);
      owed.set(done, (owed.get(done) ?? 0) + 1);
      return true;
    };
  }
}

class Host {
  /** @param {(request: any) => void} run */
  constructor(run) {
    this.run = run;
    /** The most bytes in one message. */
    this.limit = Infinity;
    this.calls = 0;
    /** The start of a line. @type {Buffer[]} */
    this.pieces = [];
    /** The latest reply. @type {{id: number, line: string} | undefined} */
    this.reply = undefined;
    this.buffer = Buffer.allocUnsafeSlow(65536);
    const onread = { buffer: this.buffer, callback: (/** @type {number} */ count) => this.take(count) };
    const socket = new Socket(/** @type {any} */ ({ fd: HOST, readable: true, writable: false, onread }));
    socket.on("end", () => quit(0)).on("error", () => quit(0));
    this.handle = /** @type {any} */ (socket)._handle;
  }

  /** @param {number} count bytes that have arrived in the buffer */
  take(count) {
    let rest = Buffer.from(this.buffer.subarray(0, count));
    for (let end = rest.indexOf(NEWLINE); end >= 0; end = rest.indexOf(NEWLINE)) {
      const line = Buffer.concat([...this.pieces.splice(0), rest.subarray(0, end)]).toString();
      rest = rest.subarray(end + 1);
      this.receive(line);
    }
    if (rest.length) this.pieces.push(rest);
  }

  /** @param {string} line @returns {void} */
  receive(line) {
    let message;
    try {
      message = parsePlainly(line);
    } catch {
      // An interrupt has lost a part of a reply, and the next cell may follow what is left of it.
      const start = line.lastIndexOf('{"run":{');
      return start > 0 ? this.receive(line.slice(start)) : undefined;
    }
    if (message?.run) setImmediate(this.run, message.run);
    else if (message?.reply?.id === this.calls) this.reply = { id: this.calls, line };
  }

  /** @param {string} json */
  fits(json) {
    return Buffer.byteLength(json) < this.limit;
  }

  /** One blocking write, which an interrupt cannot tear. @param {string} json */
  send(json) {
    const bytes = Buffer.from(`${json}\n`);
    this.handle.setBlocking(true);
    try {
      writeAll(HOST, bytes);
    } catch {
      quit(0);
    }
    this.handle.setBlocking(false);
  }

  /** Calls a function of the caller's and waits. @param {string} request an object with `name` and `input` @returns {string} the reply's object */
  call(request) {
    const id = ++this.calls;
    const json = `{"call":{"id":${id},${request.slice(1)}}`;
    if (!this.fits(json)) throw new RangeError(`a function's input is limited to ${this.limit} bytes`);
    this.send(json);
    const sleeper = new Int32Array(new SharedArrayBuffer(4));
    // A blocking read would not notice an interrupt.
    for (let nap = 0.05; this.reply?.id !== id; ) {
      if (isInterrupted()) throw new Interrupted();
      if (this.readNow()) continue;
      Atomics.wait(sleeper, 0, 0, nap);
      nap = Math.min(nap * 1.25, LONGEST_NAP_MS);
    }
    const { line } = this.reply;
    this.reply = undefined;
    return line.slice(line.indexOf(":") + 1, line.lastIndexOf("}"));
  }

  readNow() {
    try {
      this.take(readSync(HOST, this.buffer) || quit(0));
      return true;
    } catch (error) {
      if (!["EAGAIN", "EINTR"].includes(/** @type {any} */ (error).code)) throw error;
      return false;
    }
  }
}

module.exports = { Host, writeLogsDirectly };
