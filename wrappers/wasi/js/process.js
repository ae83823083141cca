// `process`.
"use strict";

const { toBytes } = require("./buffer.js");
const { EventEmitter } = require("./events.js");
const { log, natives } = require("./host.js");
const { nextTick, now } = require("./loop.js");
const { lacking, unsupported } = require("./unsupported.js");

let exiting = false;
let workingDir = "/";

/** @param {"stdout" | "stderr"} name @param {number} fd */
function createStream(name, fd) {
  /** @param {unknown} data @param {unknown[]} rest an encoding, a callback, or both */
  const write = (data, ...rest) => {
    const encoding = rest.find((each) => typeof each === "string");
    log(name, typeof data === "string" && !encoding ? data : toBytes(data, encoding));
    const callback = rest.at(-1);
    if (typeof callback === "function") nextTick(() => callback());
    return true;
  };
  return lacking(
    Object.assign(new EventEmitter(), { fd, write, writable: true }),
    `process.${name}.`,
    "cork end uncork",
  );
}

/** @param {[number, number]} [since] */
function hrtime([seconds, nanoseconds] = [0, 0]) {
  const elapsed = Math.round(now() * 1e6) - seconds * 1e9 - nanoseconds;
  return [Math.floor(elapsed / 1e9), elapsed % 1e9];
}
hrtime.bigint = () => BigInt(Math.round(now() * 1e6));

/** Runs the `exit` listeners, once, and gives the status. @param {unknown} [code] */
function prepareExit(code) {
  if (code !== undefined) process.exitCode = code;
  if (!exiting) {
    exiting = true;
    process.emit("exit", Number(process.exitCode ?? 0));
  }
  return Number(process.exitCode) & 0xff;
}

/** Node turns whatever is stored into text, and follows a change of zone. @param {object} variables @param {string | symbol} name @param {unknown} value */
function setVariable(variables, name, value) {
  if (name === "TZ" && !/^:*(Etc\/)*((UTC|GMT)0?)?$/.test(`${value}`)) throw unsupported("A time zone other than UTC");
  return Reflect.set(variables, name, `${value}`);
}

const process = Object.assign(new EventEmitter(), {
  env: new Proxy({}, { set: setVariable }),
  argv: ["handler"],
  execArgv: [],
  exitCode: undefined,
  platform: "wasi",
  arch: "wasm32",
  pid: 1,
  version: "",
  versions: {},
  stdout: createStream("stdout", 1),
  stderr: createStream("stderr", 2),
  stdin: lacking({ fd: 0 }, "process.stdin.", "on once pipe read resume setEncoding"),
  nextTick,
  hrtime,
  uptime: () => now() / 1000,
  cwd: () => workingDir,
  exit: (/** @type {unknown} */ code) => natives.exchange("exit", `${prepareExit(code)}`),
  emitWarning: (/** @type {any} */ warning) => log("stderr", `Warning: ${warning?.message ?? warning}\n`),
  [Symbol.toStringTag]: "process",
});
lacking(
  process,
  "process.",
  "abort binding cpuUsage dlopen getBuiltinModule getegid geteuid getgid getuid loadEnvFile kill memoryUsage resourceUsage umask",
);

/** @param {string} folder */
function setWorkingDir(folder) {
  workingDir = folder;
}

module.exports = { prepareExit, process, setWorkingDir };
