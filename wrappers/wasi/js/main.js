// The JavaScript wrapper in WebAssembly. This runs once, before the snapshot; `start` runs once in each copy of it.
"use strict";

const { Handler } = require("../../node/call.js");
const { useTypeScript } = require("../../node/typescript.js");
const { parsePlainly } = require("../../node/values.js");
const { installGlobals } = require("./builtins.js");
const { codec } = require("./encoding.js");
const { fs } = require("./fs.js");
const { OWN_FILE, globals, log, natives } = require("./host.js");
const { inspect } = require("./inspect.js");
const { now, rejections, turn } = require("./loop.js");
const { createEngine, exportsOf, load, resolve } = require("./modules.js");
const { path } = require("./path.js");
const { prepareExit, process, setWorkingDir } = require("./process.js");
const { hintFor } = require("./unsupported.js");

/** @typedef {import("../../node/call.js").Ending} Ending */

// Node's own code for a top-level await that never settles.
const UNSETTLED_EXIT_CODE = 13;
const { exit } = process;

/** @type {import("../../node/call.js").Platform} */
const platform = {
  callHost: (request) => natives.exchange("call", request),
  now,
  base64: codec("base64").decode,
  ownFile: OWN_FILE,
  inspect,
  absolute: path.resolve,
  exists: fs.existsSync,
};

class WasiHandler extends Handler {
  /** @param {unknown} error */
  describe(error) {
    const failure = super.describe(error);
    const hint = failure.hint || failure.remedy ? undefined : hintFor(error);
    return hint ? { ...failure, hint, remedy: "use_process" } : failure;
  }
}

/** The host ends the call here. @param {WasiHandler} handler @param {Ending} ending */
function finish(handler, { tag, payload }) {
  const warnings = handler.warningsFrame();
  if (warnings) natives.exchange("warnings", warnings);
  natives.exchange(tag, payload);
}

/** Ends as plain Node does on an uncaught error. @param {WasiHandler} handler @param {Ending} failure */
function crash(handler, failure) {
  const { traceback, message } = parsePlainly(failure.payload);
  log("stderr", traceback ?? `Uncaught ${message}\n`);
  prepareExit(1);
  finish(handler, failure);
}

/** How the call under way reacts to its event loop. @type {{failed(error: unknown): void, settled(): void, drained(): void}} */
let call;

/** @param {WasiHandler} handler @param {string} input @param {import("../../node/call.js").Settings} settings */
function runCall(handler, input, settings) {
  /** @type {Ending | undefined} */
  let ending;
  call = {
    failed: (error) => finish(handler, handler.failed(error)),
    // Not before this, so that a rejection that nothing handled still fails the call.
    settled: () => ending && finish(handler, ending),
    drained() {
      ending = handler.stalled();
    },
  };
  (async () => {
    ending = await handler.call(input, settings);
  })();
}

/** The plain style: the call ends when Node would. @param {WasiHandler} handler @param {string} input @param {import("../../node/call.js").Settings} settings */
function runToExit(handler, input, settings) {
  /** @type {Ending | undefined} */
  let ending;
  let warned = false;
  call = {
    failed: (error) => crash(handler, handler.failed(error)),
    settled: () => ending?.tag === "error" && crash(handler, ending),
    drained() {
      ending ??= handler.stalled();
      if (!ending || ending.tag === "error") return;
      if (warned) return prepareExit(undefined) ? exit(undefined) : finish(handler, ending);
      warned = true;
      process.emit("beforeExit", process.exitCode ?? 0);
    },
  };
  (async () => {
    ending = await handler.call(input, settings);
  })();
}

/** Ends as plain Node would. @param {WasiHandler} handler @param {import("../../node/call.js").Settings} settings */
function runScript(handler, settings) {
  let pending = true;
  let warned = false;
  call = {
    failed: (error) => crash(handler, handler.failed(error)),
    settled() {},
    drained() {
      if (warned) exit(pending ? (process.exitCode ?? UNSETTLED_EXIT_CODE) : undefined);
      warned = true;
      process.emit("beforeExit", process.exitCode ?? 0);
    },
  };
  (async () => {
    try {
      await handler.runScript(settings);
    } catch (error) {
      watcher.uncaught(error);
    }
    pending = false;
  })();
}

/** @type {import("./loop.js").Watcher} */
const watcher = {
  uncaught(error) {
    try {
      // A listener of the user's own takes the error over, as it would in Node.
      if (process.emit("uncaughtException", error, "uncaughtException")) return;
    } catch (another) {
      call.failed(another);
    }
    call.failed(error);
  },
  unhandled(reason, promise) {
    if (!process.emit("unhandledRejection", reason, promise)) watcher.uncaught(reason);
  },
  settled: () => call.settled(),
  drained: () => call.drained(),
};

/** @type {Record<string, (...values: any[]) => unknown>} */
const operations = {
  start(run, workingDir, source, input) {
    const settings = JSON.parse(run);
    setWorkingDir(workingDir || "/");
    Object.assign(process.env, settings.env);
    if (settings.typescript || settings.project) useTypeScript(platform.callHost);
    const handler = new WasiHandler(source, settings.filename, createEngine(settings), platform);
    if (settings.script) runScript(handler, settings);
    else (settings.style === "plain" && !settings.describe ? runToExit : runCall)(handler, input, settings);
  },
  turn: () => turn(watcher),
  uncaught: watcher.uncaught,
  rejected: (promise, reason) => void rejections.set(promise, reason),
  handled: (promise) => void rejections.delete(promise),
  resolve,
  load,
  exportsOf,
};

installGlobals();
// Into the snapshot.
require("../../node/errors.js");
require("../../node/typed.js");
Object.defineProperty(globals, "__handlerDispatch", {
  value: (/** @type {string} */ operation, /** @type {unknown[]} */ ...values) => operations[operation](...values),
});
