// The core of Node's `EventEmitter`.
"use strict";

const { define } = require("./host.js");
const { lacking } = require("./unsupported.js");

/** @typedef {((...values: any[]) => unknown) & {listener?: Listener}} Listener */

/** Kept apart, as old code calls `EventEmitter.call(this)` late or never. @type {WeakMap<object, Map<unknown, Listener[]>>} */
const tables = new WeakMap();

/** @param {object} emitter */
function tableOf(emitter) {
  const table = tables.get(emitter) ?? new Map();
  tables.set(emitter, table);
  return /** @type {Map<unknown, Listener[]>} */ (table);
}

/** @param {object} emitter @param {unknown} name */
const listenersOf = (emitter, name) => tableOf(emitter).get(name) ?? [];

/** A list is replaced and never changed, so an `emit` under way keeps its own. @param {object} emitter @param {unknown} name @param {Listener[]} listeners */
function replace(emitter, name, listeners) {
  if (listeners.length) tableOf(emitter).set(name, listeners);
  else tableOf(emitter).delete(name);
  return emitter;
}

/** @param {any} emitter @param {unknown} name @param {Listener} listener */
function oneTime(emitter, name, listener) {
  /** @type {Listener} */
  const wrapper = (...values) => listener.apply(emitter.off(name, wrapper), values);
  return Object.assign(wrapper, { listener });
}

/** @type {any} */
const EventEmitter = function EventEmitter() {};

/** @type {Record<string, (this: any, name: any, ...values: any[]) => unknown>} */
const methods = {
  on(name, listener) {
    return replace(this, name, [...listenersOf(this, name), listener]);
  },
  prependListener(name, listener) {
    return replace(this, name, [listener, ...listenersOf(this, name)]);
  },
  once(name, listener) {
    return this.on(name, oneTime(this, name, listener));
  },
  prependOnceListener(name, listener) {
    return this.prependListener(name, oneTime(this, name, listener));
  },
  off(name, listener) {
    const listeners = [...listenersOf(this, name)].reverse();
    const at = listeners.findIndex((each) => each === listener || each.listener === listener);
    return replace(this, name, listeners.filter((_, index) => index !== at).reverse());
  },
  removeAllListeners(name) {
    if (name === undefined) tables.delete(this);
    return replace(this, name, []);
  },
  emit(name, ...values) {
    const listeners = listenersOf(this, name);
    if (name === "error" && !listeners.length) throw values[0];
    for (const listener of listeners) listener.apply(this, values);
    return listeners.length > 0;
  },
  listeners(name) {
    return listenersOf(this, name).map((each) => each.listener ?? each);
  },
  listenerCount(name) {
    return listenersOf(this, name).length;
  },
  eventNames() {
    return [...tableOf(this).keys()];
  },
  setMaxListeners() {
    return this;
  },
};
define(EventEmitter.prototype, { ...methods, addListener: methods.on, removeListener: methods.off });

lacking(EventEmitter.prototype, "EventEmitter's ", "getMaxListeners rawListeners");

lacking(EventEmitter, "events.", "getEventListeners listenerCount on setMaxListeners");
EventEmitter.EventEmitter = EventEmitter;
EventEmitter.defaultMaxListeners = 10;
/** @param {any} emitter @param {unknown} name */
EventEmitter.once = (emitter, name) =>
  new Promise((resolve, reject) => {
    if (name !== "error") emitter.once("error", reject);
    emitter.once(name, (/** @type {unknown[]} */ ...values) => {
      emitter.off("error", reject);
      resolve(values);
    });
  });

module.exports = { EventEmitter };
