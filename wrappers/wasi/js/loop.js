// The event loop. The host runs the promise jobs and then asks for one `turn`, over and over.
"use strict";

const { coded } = require("./host.js");

const now = performance.now.bind(performance);
const MAX_DELAY = 2 ** 31 - 1;

/** @type {(() => void)[]} */
let ticks = [];
/** Promises that were rejected with no handler, and their reasons. @type {Map<unknown, unknown>} */
const rejections = new Map();
/** By id. @type {Map<number, Timeout>} */
const pending = new Map();
/** The pending timers and some that were cleared, the next one last. @type {{due: number, timer: Timeout}[]} */
const queue = [];
let lastId = 0;
/** Timers count from the start of their turn, so their order depends on their delays alone. @type {number | undefined} */
let turnStart;

class Timeout {
  id = ++lastId;
  due = 0;
  keepsAlive = true;

  /** @param {unknown} callback @param {unknown[]} values @param {number} delay @param {boolean} repeats */
  constructor(callback, values, delay, repeats) {
    if (typeof callback !== "function")
      throw coded(TypeError, "ERR_INVALID_ARG_TYPE", "The callback must be a function");
    this.run = () => callback.apply(this, values);
    this.delay = delay;
    this.repeats = repeats;
    this.refresh();
  }

  refresh() {
    const time = now();
    turnStart ??= time;
    this.due = (this.delay ? turnStart : time) + this.delay;
    this.notBefore = time + this.delay;
    let [low, high] = [0, queue.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (queue[middle].due > this.due) low = middle + 1;
      else high = middle;
    }
    queue.splice(low, 0, { due: this.due, timer: this });
    pending.set(this.id, this);
    return this;
  }

  ref() {
    this.keepsAlive = true;
    return this;
  }

  unref() {
    this.keepsAlive = false;
    return this;
  }

  hasRef() {
    return this.keepsAlive;
  }

  close() {
    pending.delete(this.id);
    return this;
  }

  [Symbol.toPrimitive]() {
    return this.id;
  }
}

/** @param {any} delay */
const checked = (delay) => (delay >= 1 && delay <= MAX_DELAY ? Math.trunc(delay) : 1);
const clear = (/** @type {unknown} */ timer) => void pending.delete(Number(timer));

const timers = {
  /** @param {unknown} callback @param {unknown} [delay] @param {unknown[]} values */
  setTimeout: (callback, delay, ...values) => new Timeout(callback, values, checked(delay), false),
  /** @param {unknown} callback @param {unknown} [delay] @param {unknown[]} values */
  setInterval: (callback, delay, ...values) => new Timeout(callback, values, checked(delay), true),
  /** @param {unknown} callback @param {unknown[]} values */
  setImmediate: (callback, ...values) => new Timeout(callback, values, 0, false),
  clearTimeout: clear,
  clearInterval: clear,
  clearImmediate: clear,
};

/** @param {(...values: any[]) => void} callback @param {unknown[]} values */
function nextTick(callback, ...values) {
  ticks.push(() => callback(...values));
}

function isAlive() {
  for (const timer of pending.values()) if (timer.keepsAlive) return true;
  return false;
}

/**
 * @typedef {object} Watcher
 * @property {(error: unknown) => void} uncaught
 * @property {(reason: unknown, promise: unknown) => void} unhandled
 * @property {() => void} settled nothing can run without a timer
 * @property {() => void} drained no timer is left either
 */

/** @param {() => void} callback @param {Watcher} watcher */
function guarded(callback, watcher) {
  try {
    callback();
  } catch (error) {
    watcher.uncaught(error);
  }
}

/** @param {Watcher} watcher */
function runTicks(watcher) {
  while (ticks.length) {
    const batch = ticks;
    ticks = [];
    for (const tick of batch) guarded(tick, watcher);
  }
}

/** Does the next piece of work, or gives the milliseconds until there is some. @param {Watcher} watcher */
function turn(watcher) {
  turnStart = undefined;
  if (ticks.length) {
    runTicks(watcher);
    return 0;
  }
  if (rejections.size) {
    const [[promise, reason]] = rejections;
    rejections.delete(promise);
    guarded(() => watcher.unhandled(reason, promise), watcher);
    return 0;
  }
  watcher.settled();
  if (!isAlive()) {
    watcher.drained();
    return 0;
  }
  const { due, timer } = queue[queue.length - 1];
  const isCurrent = pending.has(timer.id) && timer.due === due;
  const wait = Number(timer.notBefore) - now();
  if (isCurrent && wait > 0) return wait;
  queue.pop();
  if (isCurrent) {
    if (timer.repeats) timer.refresh();
    else timer.close();
    guarded(timer.run, watcher);
    runTicks(watcher);
  }
  return 0;
}

module.exports = { nextTick, now, rejections, timers, turn };
