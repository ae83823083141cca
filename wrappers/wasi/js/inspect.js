// Values as text for the logs, in the manner of Node's `util.inspect` and `util.format`.
"use strict";

const { Buffer } = require("./buffer.js");

const CUSTOM = Symbol.for("nodejs.util.inspect.custom");
const LINE_WIDTH = 76;
const MAX_ITEMS = 100;

/** @param {string} text */
function quote(text) {
  const mark = ["'", '"', "`"].find((each) => !text.includes(each)) ?? "'";
  const escaped = JSON.stringify(text).slice(1, -1).replaceAll('\\"', '"');
  return mark + escaped.replaceAll(mark, `\\${mark}`) + mark;
}

/** @param {string | symbol} key */
const showKey = (key) => (typeof key === "symbol" ? `[${String(key)}]` : /^[A-Za-z_]\w*$/.test(key) ? key : quote(key));

/** @param {any} value */
function showPrimitive(value) {
  if (typeof value === "string") return quote(value);
  return typeof value === "bigint" ? `${value}n` : Object.is(value, -0) ? "-0" : String(value);
}

/** The text of an object that needs no braces unless it has properties. @param {any} value @returns {string | undefined} */
function showWhole(value) {
  if (typeof value === "function") {
    if (/^class\b/.test(Function.prototype.toString.call(value))) return `[class ${value.name || "(anonymous)"}]`;
    return `[${value.constructor?.name ?? "Function"}${value.name ? `: ${value.name}` : " (anonymous)"}]`;
  }
  if (value instanceof Error) return value.stack?.includes(value.message) ? value.stack.trimEnd() : String(value);
  if (value instanceof Date) return Number.isNaN(value.getTime()) ? "Invalid Date" : value.toISOString();
  return value instanceof RegExp ? String(value) : undefined;
}

/** @param {any} value @param {number} depth @param {unknown[]} ancestors @returns {string} */
function show(value, depth, ancestors) {
  if ((typeof value !== "object" && typeof value !== "function") || value === null) return showPrimitive(value);
  if (ancestors.includes(value)) return "[Circular]";
  const inner = (/** @type {unknown} */ member) => show(member, depth - 1, [...ancestors, value]);
  if (typeof value[CUSTOM] === "function") {
    const custom = value[CUSTOM](depth, { depth }, inspect);
    if (custom !== value) return typeof custom === "string" ? custom : inner(custom);
  }
  if (value instanceof Buffer) {
    const more = value.length > 50 ? ` ... ${value.length - 50} more bytes` : "";
    return `<Buffer ${value.toString("hex", 0, 50).replace(/..\B/g, "$& ")}${more}>`;
  }
  const name = Object.getPrototypeOf(value) ? `${value.constructor?.name ?? "Object"}` : "[Object: null prototype]";
  const isList = Array.isArray(value) || (ArrayBuffer.isView(value) && !(value instanceof DataView));
  const size = isList
    ? /** @type {any} */ (value).length
    : value instanceof Map || value instanceof Set
      ? value.size
      : -1;
  const whole = showWhole(value);
  const keys = isList ? [] : Reflect.ownKeys(value).filter((key) => ({}).propertyIsEnumerable.call(value, key));
  if (value instanceof Error && "cause" in value && !keys.includes("cause")) keys.push("cause");
  if (whole !== undefined && !keys.length) return whole;
  if (depth < 0 && (size > 0 || keys.length)) return `[${name}]`;

  const parts = [];
  for (const item of size > 0 ? value : []) {
    if (parts.length === MAX_ITEMS) break;
    parts.push(value instanceof Map ? `${inner(item[0])} => ${inner(item[1])}` : inner(item));
  }
  if (size > MAX_ITEMS) parts.push(`... ${size - MAX_ITEMS} more item${size > MAX_ITEMS + 1 ? "s" : ""}`);
  for (const key of keys) {
    const { get, set, value: member } = Object.getOwnPropertyDescriptor(value, key) ?? {};
    const accessor = [get && "Getter", set && "Setter"].filter(Boolean).join("/");
    parts.push(`${showKey(key)}: ${accessor ? `[${accessor}]` : inner(member)}`);
  }
  const label = whole ?? (name === "Object" || name === "Array" ? "" : size >= 0 ? `${name}(${size})` : name);
  const [open, close] = [`${label && `${label} `}${isList ? "[" : "{"}`, isList ? "]" : "}"];
  const line = parts.length ? `${open} ${parts.join(", ")} ${close}` : open + close;
  if (line.length + 2 * ancestors.length <= LINE_WIDTH && !line.includes("\n")) return line;
  return `${open}\n  ${parts.join(",\n").replaceAll("\n", "\n  ")}\n${close}`;
}

/** @param {unknown} value @param {any} [options] @param {number | null} [oldStyleDepth] */
function inspect(value, options, oldStyleDepth = 2) {
  return show(value, (options?.depth === undefined ? oldStyleDepth : options.depth) ?? Infinity, []);
}
inspect.custom = CUSTOM;

/** @type {Record<string, (value: any) => string>} */
const SPECIFIERS = {
  s(value) {
    if (typeof value !== "object" || value === null) return typeof value === "string" ? value : showPrimitive(value);
    const hasOwnText = typeof value.toString === "function" && !`${value.toString}`.includes("[native code]");
    return hasOwnText ? String(value) : inspect(value, { depth: 0 });
  },
  d: (value) => showPrimitive(typeof value === "bigint" ? value : Number(value)),
  i: (value) => showPrimitive(typeof value === "bigint" ? value : Number.parseInt(value, 10)),
  f: (value) => showPrimitive(Number.parseFloat(value)),
  j: (value) => JSON.stringify(value),
  o: (value) => inspect(value, { depth: 4 }),
  O: (value) => inspect(value),
  c: () => "",
};

/** @param {unknown[]} values */
function format(...values) {
  const rest = values.slice(1);
  /** @param {string} match @param {string} letter */
  const fill = (match, letter) => (letter === "%" ? "%" : rest.length ? SPECIFIERS[letter](rest.shift()) : match);
  const [first] = values;
  const all = typeof first === "string" && rest.length ? [first.replace(/%([sdifjoOc%])/g, fill), ...rest] : values;
  return all.map((value) => (typeof value === "string" ? value : inspect(value))).join(" ");
}

module.exports = { format, inspect };
