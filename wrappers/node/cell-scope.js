// The variables that last between cells. They are properties of the global object, with two exceptions:
// - A function stays a binding of its cell too, so that it is hoisted. A later cell's change is copied to it.
// - A name of Node's own, such as `setTimeout`, is handed from cell to cell, so that libraries keep the real one.
"use strict";

const { LINK } = require("./cell-rewrite.js");

const { defineProperty, getOwnPropertyDescriptor } = Object;
const BUILT_IN = new Set(Object.getOwnPropertyNames(globalThis));
/** @type {any} */
const globals = globalThis;

/** Reads each built-in name that a cell has declared. @type {Map<string, () => unknown>} */
const shadows = new Map();
/** Sets the bindings of the cells that declared a function of each name. @type {Map<string, ((value: unknown) => void)[]>} */
const copies = new Map();
/** The globals that we provide, as opposed to the user's. @type {WeakSet<object>} */
const provided = new WeakSet();

/** @param {string} name @param {PropertyDescriptor} descriptor */
function put(name, descriptor) {
  defineProperty(globals, name, { configurable: true, enumerable: true, ...descriptor });
}

/** @param {string} name @param {unknown} value */
function updateCopies(name, value) {
  for (const set of copies.get(name) ?? []) set(value);
}

/** @param {Function} callee */
function isCalledByCell(callee) {
  const trace = { stack: "" };
  Error.captureStackTrace(trace, callee);
  return /^.*\n.*<cell-\d+>/.test(trace.stack);
}

function refuseAssignment() {
  throw new TypeError("Assignment to constant variable.");
}

/** @param {string} name @param {unknown} value @param {boolean} [isConstant] */
function define(name, value, isConstant) {
  updateCopies(name, value);
  if (isConstant) put(name, { get: () => value, set: refuseAssignment });
  else if (copies.has(name)) put(name, { get: () => value, set: (next) => define(name, next) });
  else put(name, { value, writable: true });
}

/** Adds a global that a caller's function may hide. @param {string} name @param {object} value */
function provide(name, value) {
  provided.add(value);
  define(name, value);
}

/** One cell's view of the variables. */
class Scope {
  constructor() {
    /** @type {(() => void)[]} */
    this.undo = [];
    /** The caller's functions that have a built-in name. @type {Map<string, unknown>} */
    this.lent = new Map();
  }

  /** Sets a global until the cell ends, unless the cell replaces it. @param {string} name @param {PropertyDescriptor} descriptor */
  putForNow(name, descriptor) {
    const before = getOwnPropertyDescriptor(globals, name);
    this.undo.push(() => {
      const now = getOwnPropertyDescriptor(globals, name);
      if (now?.value !== descriptor.value || now?.get !== descriptor.get) return;
      if (before) put(name, before);
      else delete globals[name];
    });
    put(name, descriptor);
  }

  /** Offers one of the caller's functions. @param {string} name @param {Function} value */
  lend(name, value) {
    const found = getOwnPropertyDescriptor(globals, name);
    if (!BUILT_IN.has(name)) {
      if (!found || provided.has(found.value)) this.putForNow(name, { value, writable: true });
    } else if (name !== "eval" && !shadows.has(name)) this.lent.set(name, value);
  }

  /** Until its declaration has run, a name keeps its earlier value. @param {string} name @param {boolean} isConstant */
  expect(name, isConstant) {
    const before = getOwnPropertyDescriptor(globals, name);
    const get = () => {
      // A library may look for a global of its own name as it loads, as lodash does for `_`.
      if (!before && isCalledByCell(get)) throw new ReferenceError(`Cannot access '${name}' before initialization`);
      return before?.get ? before.get() : before?.value;
    };
    this.putForNow(name, { get, set: (value) => define(name, value, isConstant) });
  }

  /** Readies the names that the cell declares, and gives the code that goes before it. @param {Map<string, import("./cell-rewrite.js").Kind>} names */
  open(names) {
    let code = "";
    for (const name of new Set([...names.keys(), ...shadows.keys(), ...this.lent.keys()])) {
      const kind = names.get(name);
      const share = `${LINK}.scope.share("${name}", () => ${name}, (${LINK}) => { ${name} = ${LINK} });`;
      if (kind === "function") code += share;
      else if (BUILT_IN.has(name)) {
        code += `var ${name} = ${LINK}.scope.inherit("${name}");${kind || shadows.has(name) ? share : ""}`;
      } else if (kind === "var") define(name, globals[name]);
      else this.expect(name, kind === "const");
    }
    return code;
  }

  /** @param {string} name */
  inherit(name) {
    const read = shadows.get(name);
    return read ? read() : (this.lent.get(name) ?? globals[name]);
  }

  /** Shows later cells a binding of this one. @param {string} name @param {() => unknown} get @param {(value: unknown) => void} set */
  share(name, get, set) {
    if (BUILT_IN.has(name)) return void shadows.set(name, get);
    updateCopies(name, get());
    copies.set(name, [...(copies.get(name) ?? []), set]);
    put(name, { get, set: (value) => updateCopies(name, value) });
  }

  close() {
    while (this.undo.length) this.undo.pop()?.();
  }
}

module.exports = { Scope, provide };
