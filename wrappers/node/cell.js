// The interpreter that keeps a session's Node cells. It serves the host on descriptor 3.
"use strict";

const { types } = require("node:util");
const { Host, writeLogsDirectly } = require("./cell-channel.js");
const { FORMAT, bundleOf, rawBundle, writeBundle } = require("./cell-display.js");
const { Interrupted, catchInterrupts } = require("./cell-interrupts.js");
const { createRequire, here } = require("./cell-modules.js");
const { Cell } = require("./cell-run.js");
const { provide } = require("./cell-scope.js");
const { createContext } = require("./context.js");

const IDENTIFIER = /^[\p{ID_Start}_$][\p{ID_Continue}$]*$/u;
// What a `display` message takes besides its bundle.
const ENVELOPE_BYTES = 32;

class ProcessExit extends Error {}
ProcessExit.prototype.name = "ProcessExit";

/** The running cell, or else the last one. @type {InstanceType<typeof Cell>} */
let cell;

catchInterrupts();
writeLogsDirectly();
const host = new Host(run);
const platform = { ...FORMAT, now: () => 0, callHost: (/** @type {string} */ request) => host.call(request) };
const { call, RetryableError } = createContext(/** @type {any} */ ({}), /** @type {any} */ (platform));

/** @param {import("./cell-run.js").Request} request */
function run(request) {
  host.limit = request.limit;
  cell = new Cell(request, host);
  for (const name of (request.functions ?? []).filter((each) => IDENTIFIER.test(each))) {
    cell.scope.lend(name, (/** @type {unknown[]} */ ...given) => call(name, given.length > 1 ? given : given[0]));
  }
  cell.start();
}

/** Shows a value, or raw data of a MIME type. @param {unknown} value @param {unknown} [type] @returns {Promise<void> | void} */
function display(value, type) {
  const { settings } = cell;
  /** @param {any} bundle */
  const send = (bundle) => host.send(`{"display":${writeBundle(bundle, settings.limit - ENVELOPE_BYTES, settings)}}`);
  // `list.forEach(display)` passes an index.
  if (type !== undefined && typeof type !== "number") return send(rawBundle(value, type));
  const bundle = typeof value === "string" ? { "text/plain": value } : bundleOf(value, settings);
  return types.isPromise(bundle) ? bundle.then(send) : send(bundle);
}

/** @param {unknown} error */
function uncaught(error) {
  const endsCell = error instanceof ProcessExit || error instanceof Interrupted;
  if (endsCell && !cell.isOver) cell.fail(error);
  else cell.uncaught(error);
}

process.on("uncaughtException", uncaught);
process.on("unhandledRejection", uncaught);
process.exit = (code) => {
  throw new ProcessExit(`process.exit(${code ?? ""}) was called`);
};
process.execArgv = [];
process.argv = [process.execPath];
Error.stackTraceLimit = 30; // the user's frame may lie beneath a library's

const exported = {};
const main = { exports: exported };
provide("require", Object.assign(createRequire(), { main }));
provide("module", main);
provide("exports", exported);
provide("display", display);
provide("context", { call, RetryableError });
Object.assign(globalThis, { __filename: here(), __dirname: process.cwd() });
