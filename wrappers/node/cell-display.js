// A value as a bundle of MIME types, and as JSON.
"use strict";

const { inspect, types } = require("node:util");
const { stringify } = require("./values.js");

const MAX_ITEMS = 100_000;
const MAX_DEPTH = 256;
const MAX_TEXT = 100_000;
const JUPYTER = Symbol.for("Jupyter.display");
const MIME_TYPE = /^[\w.+-]+\/[\w.+-]+$/;
const JSON_TYPE = /[/+]json$/;
const BINARY_TYPE = /^(image\/(?!svg)|audio\/|video\/|application\/pdf$)/;
const SIGNATURES = { "image/png": "89504e470d0a1a0a", "image/jpeg": "ffd8ff" };
const METHODS = {
  toHTML: "text/html",
  toSVG: "image/svg+xml",
  _repr_html_: "text/html",
  _repr_svg_: "image/svg+xml",
  _repr_markdown_: "text/markdown",
  _repr_latex_: "text/latex",
  _repr_json_: "application/json",
  _repr_javascript_: "application/javascript",
  _repr_png_: "image/png",
  _repr_jpeg_: "image/jpeg",
  _repr_pdf_: "application/pdf",
};

/** @typedef {Record<string, unknown>} Bundle */
/** @typedef {{limit: number, structured: boolean, warn: (text: string) => void}} Settings */

/** @param {ArrayBufferView} bytes */
const bufferOf = (bytes) => Buffer.from(bytes.buffer, bytes.byteOffset, bytes.byteLength);
const FORMAT = { base64: (/** @type {Uint8Array} */ bytes) => bufferOf(bytes).toString("base64") };

/** @param {string} text @param {number} length */
function cut(text, length) {
  return text.length <= length ? text : `${text.slice(0, length)}\u2026 (${text.length - length} more characters)`;
}

/** Looks at no more than MAX_ITEMS parts, and throws on a cycle. @param {unknown} whole @param {number} bytes */
function isSmall(whole, bytes) {
  let items = MAX_ITEMS;
  /** @param {any} value @param {number} depth @returns {boolean} */
  function fits(value, depth) {
    if (typeof value === "string") bytes -= value.length;
    else if (types.isUint8Array(value) || types.isAnyArrayBuffer(value)) bytes -= value.byteLength;
    else if (typeof value === "object" && value !== null && typeof value.toJSON !== "function") {
      if (depth > MAX_DEPTH) throw new RangeError("too deep");
      const isList = Array.isArray(value) || types.isTypedArray(value) || types.isSet(value) || types.isMap(value);
      const parts = types.isMap(value) ? value.values() : isList ? value : Object.values(value);
      for (const part of parts) if (--items < 0 || !fits(part, depth + 1)) return false;
    }
    return bytes >= 0;
  }
  return fits(whole, 0);
}

/** Nothing if the value has no JSON form or is too large. @param {unknown} value @param {Settings} settings */
function jsonOf(value, { limit, warn }) {
  try {
    const json = isSmall(value, limit / 4) ? stringify(value, FORMAT) : undefined;
    if (json !== undefined && Buffer.byteLength(json) <= limit / 4) return json;
    warn("The value is too large to return as JSON, so it was left out.");
  } catch {
    // Its text still shows it.
  }
  return undefined;
}

/** Data in the form that a bundle holds for its type. @param {any} data @param {unknown} type */
function encode(data, type) {
  if (typeof type !== "string" || !MIME_TYPE.test(type)) {
    throw new TypeError(`${inspect(type)} is not a MIME type, such as "text/html"`);
  }
  if (JSON_TYPE.test(type)) {
    stringify(data, FORMAT); // throws if it has no JSON form
    return data;
  }
  if (typeof data === "string") return data;
  const bytes = types.isAnyArrayBuffer(data) ? new Uint8Array(data) : data;
  if (!ArrayBuffer.isView(bytes)) throw new TypeError(`${type} data is a string or bytes, not ${typeof data}`);
  return bufferOf(bytes).toString(BINARY_TYPE.test(type) ? "base64" : "utf8");
}

/** @param {any} data @param {any} type @returns {Bundle} */
function rawBundle(data, type) {
  const encoded = encode(data, type);
  return { "text/plain": `<${type}>`, [type]: encoded };
}

/**
 * What a value offers of itself. A method that fails costs only its own part.
 * @param {any} value @param {Settings} settings @returns {Bundle | Promise<Bundle>}
 */
function offered(value, { warn }) {
  if (typeof value !== "object" || value === null) return {};
  if (types.isUint8Array(value)) {
    const start = bufferOf(value).toString("hex", 0, 8);
    const [type] = Object.entries(SIGNATURES).find(([, signature]) => start.startsWith(signature)) ?? [];
    return type ? rawBundle(value, type) : {};
  }
  /** @type {Bundle} */
  const bundle = {};
  const pending = [];
  for (const method of [...Object.keys(METHODS), "_repr_mimebundle_", JUPYTER]) {
    const type = /** @type {any} */ (METHODS)[method];
    /** @param {any} data */
    const add = (data) => {
      if (data === undefined || data === null) return;
      for (const [each, part] of type ? [[type, data]] : Object.entries(data)) bundle[each] = encode(part, each);
    };
    /** @param {any} error */
    const failed = (error) => warn(`${String(method)} failed, so its display was left out: ${error?.message}`);
    try {
      const data = method in value && typeof value[method] === "function" ? value[method]() : undefined;
      if (types.isPromise(data)) pending.push(data.then(add).catch(failed));
      else add(data);
    } catch (error) {
      failed(error);
    }
  }
  return pending.length ? Promise.all(pending).then(() => bundle) : bundle;
}

/** @param {unknown} value @param {Settings} settings */
function textOf(value, { limit, warn }) {
  const length = Math.min(MAX_TEXT, Math.floor(limit / 32));
  try {
    return cut(inspect(value, { colors: false }), length);
  } catch (error) {
    warn(`The value could not be shown: ${/** @type {any} */ (error)?.message}`);
    return `<${typeof value}>`;
  }
}

/** A promise only if the value makes a display asynchronously. @param {any} value @param {Settings} settings @returns {Bundle | Promise<Bundle>} */
function bundleOf(value, settings) {
  /** @type {Bundle} */
  const basic = { "text/plain": textOf(value, settings) };
  const isData = Array.isArray(value) || (value && [Object.prototype, null].includes(Object.getPrototypeOf(value)));
  if (settings.structured && isData && jsonOf(value, settings)) basic["application/json"] = value;
  const own = offered(value, settings);
  return types.isPromise(own)
    ? own.then((more) => ({ ...basic, .../** @type {Bundle} */ (more) }))
    : { ...basic, ...own };
}

/** The bundle's JSON, without the parts that do not fit. @param {Bundle} bundle @param {number} room @param {Settings} settings */
function writeBundle(bundle, room, { warn }) {
  const members = [];
  for (const [type, data] of Object.entries(bundle)) {
    const shown = type === "text/plain" ? cut(`${data}`, Math.floor(room / 8)) : data;
    const member = `"${type}":${stringify(shown, FORMAT)}`;
    const size = Buffer.byteLength(member) + 1;
    if (size > room) {
      warn(`A display's ${type} is too large (${size} bytes), so it was left out.`);
      continue;
    }
    members.push(member);
    room -= size;
  }
  return `{${members}}`;
}

module.exports = { FORMAT, bundleOf, cut, jsonOf, rawBundle, writeBundle };
