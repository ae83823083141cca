// `console`.
"use strict";

const { log } = require("./host.js");
const { format, inspect } = require("./inspect.js");

let indent = "";
/** @type {Map<string, number>} */
const counts = new Map();
/** @type {Map<string, number>} */
const timers = new Map();

/** @param {"stdout" | "stderr"} stream */
const printer =
  (stream) =>
  (/** @type {unknown[]} */ ...values) => {
    const text = format(...values);
    log(stream, `${indent ? text.replace(/^/gm, indent) : text}\n`);
  };
const [out, error] = [printer("stdout"), printer("stderr")];

/** @param {unknown[]} label */
function group(...label) {
  if (label.length) out(...label);
  indent += "  ";
}

/** @param {string} label @param {unknown[]} values */
function timeLog(label = "default", ...values) {
  const started = timers.get(label);
  if (started !== undefined) out("%s: %sms", label, (performance.now() - started).toFixed(3), ...values);
}

const console = {
  log: out,
  info: out,
  debug: out,
  table: (/** @type {unknown} */ rows) => out(rows),
  warn: error,
  error,
  dir: (/** @type {unknown} */ value, /** @type {unknown} */ options) => out(inspect(value, options)),
  trace: (/** @type {unknown[]} */ ...values) =>
    error(`${new Error(format(...values)).stack}`.replace("Error", "Trace")),
  /** @param {unknown} holds @param {unknown[]} values */
  assert(holds, ...values) {
    if (!holds) error(values.length ? `Assertion failed: ${format(...values)}` : "Assertion failed");
  },
  count(label = "default") {
    counts.set(label, (counts.get(label) ?? 0) + 1);
    out(`${label}: ${counts.get(label)}`);
  },
  countReset: (label = "default") => void counts.delete(label),
  group,
  groupCollapsed: group,
  groupEnd() {
    indent = indent.slice(2);
  },
  time: (label = "default") => void timers.set(label, performance.now()),
  timeLog,
  timeEnd(label = "default") {
    timeLog(label);
    timers.delete(label);
  },
  clear() {},
};

module.exports = { console };
