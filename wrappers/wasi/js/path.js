// Node's `path`, for POSIX.
"use strict";

const { coded } = require("./host.js");
const { process } = require("./process.js");
const { lacking } = require("./unsupported.js");

/** @param {unknown} text @returns {string} */
function checked(text) {
  if (typeof text === "string") return text;
  throw coded(TypeError, "ERR_INVALID_ARG_TYPE", `The "path" argument must be of type string. Received ${typeof text}`);
}

/** @param {string} text */
const isAbsolute = (text) => checked(text).startsWith("/");

/** The names along a path, without `.` and with every `..` applied that can be. @param {string} text */
function names(text) {
  /** @type {string[]} */
  const kept = [];
  for (const name of text.split("/")) {
    if (name === ".." && kept.length && kept.at(-1) !== "..") kept.pop();
    else if (name && name !== "." && !(name === ".." && isAbsolute(text))) kept.push(name);
  }
  return kept;
}

/** @param {string} text */
function normalize(text) {
  const root = isAbsolute(text) ? "/" : "";
  const body = names(text).join("/") || (root ? "" : ".");
  return root + body + (body && text.endsWith("/") ? "/" : "");
}

/** @param {string[]} parts */
const join = (...parts) => normalize(parts.map(checked).filter(Boolean).join("/"));

/** @param {string[]} parts */
function resolve(...parts) {
  const whole = parts.reduce((base, part) => (isAbsolute(part) ? part : `${base}/${part}`), process.cwd());
  return `/${names(whole).join("/")}`;
}

/** @param {string} from @param {string} to */
function relative(from, to) {
  const [start, end] = [names(resolve(from)), names(resolve(to))];
  let shared = 0;
  while (shared < start.length && start[shared] === end[shared]) shared++;
  return [...start.slice(shared).fill(".."), ...end.slice(shared)].join("/");
}

/** @param {string} text */
function parse(text) {
  const root = isAbsolute(text) ? "/" : "";
  const trimmed = text.replace(/\/+$/, "");
  const slash = trimmed.lastIndexOf("/");
  const base = trimmed.slice(slash + 1);
  const dot = base === ".." ? -1 : base.lastIndexOf(".");
  const ext = dot > 0 ? base.slice(dot) : "";
  return {
    root,
    dir: slash > 0 ? trimmed.slice(0, slash) : root,
    base,
    ext,
    name: base.slice(0, base.length - ext.length),
  };
}

/** @param {Partial<ReturnType<typeof parse>>} parts */
function format({ root = "", dir, base, name = "", ext = "" }) {
  const file = base || name + (ext && !ext.startsWith(".") ? "." : "") + ext;
  return dir && dir !== root ? `${dir}/${file}` : root + file;
}

/** @param {string} text */
function basename(text, suffix = "") {
  const { base } = parse(text);
  if (suffix === text) return "";
  return suffix && base !== suffix && base.endsWith(suffix) ? base.slice(0, -suffix.length) : base;
}

const path = {
  sep: "/",
  delimiter: ":",
  basename,
  dirname: (/** @type {string} */ text) => parse(text).dir || ".",
  extname: (/** @type {string} */ text) => parse(text).ext,
  format,
  isAbsolute,
  join,
  normalize,
  parse,
  relative,
  resolve,
  toNamespacedPath: (/** @type {string} */ text) => text,
};

const functions = Object.entries(path).flatMap(([name, value]) => (typeof value === "function" ? name : []));
const win32 = lacking({ sep: "\\", delimiter: ";" }, "path.win32.", functions.join(" "));

module.exports = { path: Object.assign(lacking(path, "path.", "matchesGlob"), { posix: path, win32 }) };
