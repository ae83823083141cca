// Turns SIGINT into the end of a cell, and never of the process.
//
// Node's SIGINT watchdog stays on throughout. It stops a script that was run with `breakOnSigint`, and otherwise
// leaves a flag, which a waiting cell polls. If nothing takes the flag, the main thread is stuck in a callback, and
// a worker stops that callback through the inspector, within the process and with no port.
"use strict";

const vm = require("node:vm");
const { quietly } = require("./logs.js");

const watchdog = quietly(() => /** @type {any} */ (process).binding("contextify"));
const STATES = { idle: 0, running: 1, stopping: 2 };
const state = new Int32Array(new SharedArrayBuffer(4));
const ENTRY = Symbol.for("handler.cell");
const enter = new vm.Script('this[Symbol.for("handler.cell")]()', { filename: __filename });
let hasWorker = false;

class Interrupted extends Error {
  constructor() {
    super("the cell was interrupted");
  }
}
Interrupted.prototype.name = "Interrupted";

function catchInterrupts() {
  watchdog.startSigintWatchdog();
  // A SIGINT listener would take the signal from the watchdog, and its removal would leave the signal fatal.
  for (const listener of process.listeners(/** @type {any} */ ("newListener"))) {
    process.off("newListener", listener);
    process.on(
      "newListener",
      (name, ...rest) => name === "SIGINT" || Reflect.apply(listener, process, [name, ...rest]),
    );
  }
}

/** Whether the running cell has an interrupt that it has not acted on. @returns {boolean} */
function isInterrupted() {
  return Atomics.load(state, 0) !== STATES.idle && watchdog.watchdogHasPendingSigint();
}

function beginCell() {
  // A stop clears the flag.
  watchdog.startSigintWatchdog();
  watchdog.stopSigintWatchdog();
  Atomics.store(state, 0, STATES.running);
  Atomics.notify(state, 0);
}

/** False if the worker is about to stop this thread, in which case the cell ends when it has. */
function endCell() {
  return Atomics.compareExchange(state, 0, STATES.running, STATES.idle) !== STATES.stopping;
}

/** Runs a function that an interrupt stops wherever it is. @template T @param {() => T} action @returns {T} */
function interruptibly(action) {
  Object.defineProperty(globalThis, ENTRY, { value: action, configurable: true });
  try {
    return enter.runInThisContext({ breakOnSigint: true, displayErrors: false });
  } catch (error) {
    throw /** @type {any} */ (error)?.code === "ERR_SCRIPT_EXECUTION_INTERRUPTED" ? new Interrupted() : error;
  } finally {
    Reflect.deleteProperty(globalThis, ENTRY);
  }
}

/** The whole of the worker, which sees nothing else of this file. */
async function watchMainThread() {
  const { parentPort, workerData } = require("node:worker_threads");
  const { state, STATES } = workerData;
  const { watchdogHasPendingSigint } = /** @type {any} */ (process).binding("contextify");
  const sleeper = new Int32Array(new SharedArrayBuffer(4));
  setInterval(() => {}, 2 ** 30); // waiting for the inspector does not keep a worker alive
  for (let ignored = 0; ; ) {
    if (Atomics.wait(state, 0, STATES.idle) === "ok") ignored = 0;
    Atomics.wait(sleeper, 0, 0, 100);
    ignored = watchdogHasPendingSigint() ? ignored + 1 : 0;
    if (ignored < 4) continue;
    const session = new (require("node:inspector").Session)();
    if (Atomics.compareExchange(state, 0, STATES.running, STATES.stopping) !== STATES.running) continue;
    session.connectToMainThread();
    await new Promise((resolve) => session.post("Runtime.terminateExecution", resolve));
    session.disconnect();
    parentPort?.postMessage("stopped");
    Atomics.wait(state, 0, STATES.stopping);
    ignored = 0;
  }
}

/** Starts the worker, once. It costs time and memory, so it waits for a cell that has callbacks. @param {() => void} stopped */
function watchCallbacks(stopped) {
  if (hasWorker) return;
  hasWorker = true;
  /** @param {Error} error */
  const warn = (error) => process.emitWarning(`a loop in a callback cannot be interrupted: ${error.message}`);
  try {
    const { Worker } = require("node:worker_threads");
    const options = { eval: true, workerData: { state, STATES }, env: {}, stdout: true, stderr: true };
    const worker = new Worker(`(${watchMainThread})()`, options);
    worker.on("error", warn).on("message", () => {
      Atomics.store(state, 0, STATES.idle);
      Atomics.notify(state, 0);
      stopped();
    });
    worker.unref();
  } catch (error) {
    warn(/** @type {Error} */ (error));
  }
}

module.exports = { Interrupted, beginCell, catchInterrupts, endCell, interruptibly, isInterrupted, watchCallbacks };
