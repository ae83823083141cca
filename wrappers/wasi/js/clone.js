// `structuredClone`.
"use strict";

const { globals } = require("./host.js");
const { URL } = require("./url.js");

const ERROR_TYPES = ["EvalError", "RangeError", "ReferenceError", "SyntaxError", "TypeError", "URIError"];
const UNCLONEABLE = [Promise, WeakMap, WeakSet, WeakRef, Symbol, URL];

/** An object of the same kind. A container is still empty. @param {any} value @param {(value: any) => any} copy */
function shell(value, copy) {
  if (Array.isArray(value)) return new Array(value.length);
  if (value instanceof Date) return new Date(value.getTime());
  if (value instanceof RegExp) return new RegExp(value.source, value.flags);
  if (value instanceof Map) return new Map();
  if (value instanceof Set) return new Set();
  if (value instanceof ArrayBuffer) return value.slice(0);
  if (value instanceof DataView) return new DataView(copy(value.buffer), value.byteOffset, value.byteLength);
  if (ArrayBuffer.isView(value)) {
    const view = /** @type {Uint8Array} */ (value);
    return new globals[view[Symbol.toStringTag]](copy(view.buffer), view.byteOffset, view.length);
  }
  if (value instanceof Error) {
    const error = new globals[ERROR_TYPES.includes(value.name) ? value.name : "Error"](value.message);
    return Object.defineProperty(error, "stack", { value: value.stack, writable: true, configurable: true });
  }
  if ([Boolean, Number, String, BigInt].some((Type) => value instanceof Type)) return Object(value.valueOf());
  return {};
}

/** @param {unknown} original @param {{transfer?: any[]}} [options] */
function structuredClone(original, options) {
  const copies = new Map();
  /** @param {any} value @returns {any} */
  function copy(value) {
    if (typeof value === "function" || typeof value === "symbol" || UNCLONEABLE.some((Type) => value instanceof Type)) {
      throw new globals.DOMException(`${String(value)} could not be cloned.`, "DataCloneError");
    }
    if (typeof value !== "object" || value === null) return value;
    if (copies.has(value)) return copies.get(value);
    const made = shell(value, copy);
    copies.set(value, made);
    if (made instanceof Map) for (const [key, member] of value) made.set(copy(key), copy(member));
    else if (made instanceof Set) for (const member of value) made.add(copy(member));
    else if (made instanceof Error && "cause" in value)
      Object.defineProperty(made, "cause", { value: copy(value.cause) });
    else if (Array.isArray(made) || Object.getPrototypeOf(made) === Object.prototype) {
      for (const key of Object.keys(value)) {
        // Assigning would treat a key of `__proto__` specially.
        Object.defineProperty(made, key, {
          value: copy(value[key]),
          writable: true,
          enumerable: true,
          configurable: true,
        });
      }
    }
    return made;
  }
  const result = copy(original);
  for (const buffer of options?.transfer ?? []) buffer.transfer();
  return result;
}

module.exports = { structuredClone };
