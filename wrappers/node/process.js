// Runs a handler or a script in this process, and notices the endings that no promise reports.
"use strict";

const { Handler } = require("./call.js");
const { writeAll } = require("./channel.js");
const { createEngine, createPlatform, requireTypeScript, useGlobalPackages } = require("./engine.js");
const { flushLogs, installLogs } = require("./logs.js");
const { parsePlainly } = require("./values.js");

/** @typedef {import("./call.js").Ending} Ending @typedef {import("./call.js").Settings} Settings */

const { Buffer, setImmediate } = globalThis;
const exit = process.exit.bind(process);
// Node's own code for a top-level await that never settles.
const UNSETTLED_EXIT_CODE = 13;

/** Where an uncaught error or an empty event loop is reported. @type {{failed(error: unknown): void, drained(): void} | undefined} */
let watcher;

function setUpProcess() {
  installLogs();
  useGlobalPackages();
  process.execArgv = [];
  Error.stackTraceLimit = 30; // the user's frame may lie beneath a library's
  process.on("uncaughtException", (error) => {
    // A listener of the user's own takes the error over, as it would in plain Node.
    if (process.listenerCount("uncaughtException") === 1) watcher?.failed(error);
  });
  process.on("beforeExit", () => watcher?.drained());
}

/** What the variables that last for one call have replaced. @type {Record<string, string | undefined>} */
const replaced = {};

/** @param {Settings} settings */
function setEnvironment({ env: variables, call_env: own }) {
  for (const name in replaced) {
    if (replaced[name] === undefined) delete process.env[name];
    else process.env[name] = replaced[name];
    delete replaced[name];
  }
  for (const name in own) {
    replaced[name] = process.env[name];
    process.env[name] = own[name];
  }
  for (const name in variables) {
    if (process.env[name] === variables[name]) continue;
    process.env[name] = variables[name];
    if (name === "NODE_PATH") useGlobalPackages();
  }
}

/** @param {string} source @param {Settings} settings @param {(request: string) => string} callHost */
function createHandler(source, settings, callHost) {
  if (settings.typescript || settings.project) {
    require("./typescript.js").useTypeScript(callHost);
    requireTypeScript();
  }
  return new Handler(source, settings.filename, createEngine(settings, source), createPlatform(callHost));
}

/** The plain style: the call ends when Node would. @param {InstanceType<typeof Handler>} handler @param {string} input @param {Settings} settings @param {(ending: Ending) => void} finish */
async function runToExit(handler, input, settings, finish) {
  /** @type {Ending | undefined} */
  let ending;
  /** @param {Ending} failure */
  const fail = (failure) => {
    ending = failure;
    const { traceback, message } = parsePlainly(failure.payload);
    flushLogs();
    writeAll(2, Buffer.from(traceback ?? `Uncaught ${message}\n`));
    exit(1);
  };
  watcher = {
    failed: (error) => fail(handler.failed(error)),
    drained() {
      if (!ending) fail(/** @type {Ending} */ (handler.stalled()));
    },
  };
  // A listener of our own could not be kept behind all of the handler's.
  const { emit } = /** @type {any} */ (process);
  /** @param {unknown[]} given */
  const emitThenFinish = (...given) => {
    const heard = emit.apply(process, given);
    if (given[0] !== "exit") return heard;
    flushLogs();
    if (ending && (ending.tag === "error" || !process.exitCode)) finish(ending);
    return heard;
  };
  Object.assign(process, { emit: emitThenFinish });
  ending = await handler.call(input, settings);
  if (ending.tag === "error") fail(ending);
}

/** Calls `finish` once, with the logs flushed. @param {InstanceType<typeof Handler>} handler @param {string} input @param {Settings} settings @param {(ending: Ending) => void} finish */
async function runCall(handler, input, settings, finish) {
  /** @param {Ending} ending */
  const end = (ending) => {
    if (watcher !== own) return;
    watcher = undefined;
    flushLogs();
    finish(ending);
  };
  const own = {
    failed: (/** @type {unknown} */ error) => end(handler.failed(error)),
    drained() {
      const ending = handler.stalled();
      if (ending) end(ending);
    },
  };
  setEnvironment(settings);
  if (settings.style === "plain" && !settings.describe) return runToExit(handler, input, settings, finish);
  watcher = own;
  // One more turn of the loop, in which a rejection that nothing handled still fails the call.
  setImmediate(end, await handler.call(input, settings));
}

/** Leaves the process to end as plain Node would. @param {InstanceType<typeof Handler>} handler @param {Settings} settings @param {(ending: Ending) => void} report */
function runScript(handler, settings, report) {
  /** @param {unknown} error */
  const failed = (error) => {
    const { traceback, message } = handler.describe(error);
    flushLogs();
    writeAll(2, Buffer.from(traceback ?? `Uncaught ${message}\n`));
    // Added last, so the script's own listeners have written their logs.
    process.on("exit", () => report(handler.failed(error)));
    exit(1);
  };
  let pending = false;
  let drained = false;
  watcher = {
    failed,
    drained() {
      drained = true;
    },
  };
  process.on("exit", () => {
    flushLogs();
    if (pending && drained) process.exitCode ??= UNSETTLED_EXIT_CODE;
  });
  setEnvironment(settings);
  /** Thrown afresh, so that the script's own `uncaughtException` listener sees it. @param {unknown} error */
  const raise = (error) => {
    pending = false;
    process.nextTick(() => {
      throw error;
    });
  };
  const topLevel = handler.runScript(settings);
  pending = topLevel !== undefined;
  topLevel?.then(() => {
    pending = false;
  }, raise);
}

module.exports = { createHandler, exit, runCall, runScript, setUpProcess };
