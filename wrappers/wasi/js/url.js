// `URL` and `URLSearchParams`. The host does the parsing of URLs.
"use strict";

const { codec } = require("./encoding.js");
const { coded, natives, wellFormed } = require("./host.js");
const { inspect } = require("./inspect.js");
const { path } = require("./path.js");

const { parse, stringify } = JSON;
const PARTS = "href origin protocol username password host hostname port pathname search hash".split(" ");

/** @param {string} text */
function decodeField(text) {
  const escapes = (/** @type {string} */ run) => codec("utf8").decode(codec("hex").encode(run.replaceAll("%", "")));
  return text.replaceAll("+", " ").replace(/(%[0-9a-f]{2})+/gi, escapes);
}

/** @param {string} text */
function encodeField(text) {
  const escaped = (/** @type {string} */ mark) => `%${mark.charCodeAt(0).toString(16).toUpperCase()}`;
  return encodeURIComponent(text)
    .replace(/[!'()~]/g, escaped)
    .replaceAll("%20", "+");
}

/** @param {string} query @returns {string[][]} */
function parseQuery(query) {
  const fields = query.replace(/^\?/, "").split("&").filter(Boolean);
  return fields.map((field) => field.split("=")).map(([name, ...value]) => [name, value.join("=")].map(decodeField));
}

/** Ties a query to its URL, and gives the way to refill it. @type {(query: URLSearchParams, changed: (text: string) => void) => (text: string) => void} */
let attach;

class URLSearchParams {
  /** @type {string[][]} */
  #fields;
  /** @type {((text: string) => void) | undefined} */
  #changed;

  static {
    attach = (query, changed) => {
      query.#changed = changed;
      return (text) => {
        query.#fields = parseQuery(text);
      };
    };
  }

  /** @param {any} fields */
  constructor(fields = "") {
    if (typeof fields !== "object" || fields === null) this.#fields = parseQuery(wellFormed(fields));
    else {
      const pairs = Symbol.iterator in fields ? [...fields] : Object.entries(fields);
      this.#fields = pairs.map((pair) => Array.from(pair, wellFormed));
    }
    if (this.#fields.some((pair) => pair.length !== 2)) {
      throw coded(TypeError, "ERR_INVALID_TUPLE", "Each query pair must be an iterable [name, value] tuple");
    }
  }

  /** @param {string[][]} fields */
  #replace(fields) {
    this.#fields = fields;
    this.#changed?.(this.toString());
  }

  /** @param {unknown} name @param {unknown} [value] */
  #matching(name, value) {
    return (/** @type {string[]} */ field) =>
      field[0] === wellFormed(name) && (value === undefined || field[1] === wellFormed(value));
  }

  get size() {
    return this.#fields.length;
  }

  /** @param {unknown} name @param {unknown} value */
  append(name, value) {
    this.#fields.push([wellFormed(name), wellFormed(value)]);
    this.#replace(this.#fields);
  }

  /** @param {unknown} name @param {unknown} [value] */
  delete(name, value) {
    this.#replace(this.#fields.filter((field) => !this.#matching(name, value)(field)));
  }

  /** @param {unknown} name */
  get(name) {
    return this.getAll(name)[0] ?? null;
  }

  /** @param {unknown} name */
  getAll(name) {
    return this.#fields.filter(this.#matching(name)).map((field) => field[1]);
  }

  /** @param {unknown} name @param {unknown} [value] */
  has(name, value) {
    return this.#fields.some(this.#matching(name, value));
  }

  /** @param {unknown} name @param {unknown} value */
  set(name, value) {
    const first = this.#fields.find(this.#matching(name));
    if (!first) return this.append(name, value);
    first[1] = wellFormed(value);
    this.#replace(this.#fields.filter((field) => field === first || field[0] !== first[0]));
  }

  sort() {
    this.#replace(this.#fields.sort(([a], [b]) => Number(a > b) - Number(a < b)));
  }

  *entries() {
    for (let at = 0; at < this.#fields.length; at++) yield [...this.#fields[at]];
  }

  *keys() {
    for (const [name] of this) yield name;
  }

  *values() {
    for (const [, value] of this) yield value;
  }

  /** @param {(value: string, name: string, query: unknown) => void} callback @param {unknown} [self] */
  forEach(callback, self) {
    for (const [name, value] of this) callback.call(self, value, name, this);
  }

  toString() {
    return this.#fields.map((field) => field.map(encodeField).join("=")).join("&");
  }

  [Symbol.iterator]() {
    return this.entries();
  }

  get [Symbol.toStringTag]() {
    return "URLSearchParams";
  }

  [inspect.custom]() {
    return `URLSearchParams { ${this.#fields.map((field) => field.map((text) => inspect(text)).join(" => ")).join(", ")} }`;
  }
}

/** @param {unknown} href @param {unknown} [base] @param {string[]} [set] @returns {Record<string, string> | null} */
const ask = (href, base, set) =>
  parse(natives.url(stringify({ href: wellFormed(href), base: base === undefined ? null : wellFormed(base), set })));

/** @param {unknown} href @param {unknown} [base] */
function partsOf(href, base) {
  const parts = ask(href, base);
  if (!parts) throw Object.assign(coded(TypeError, "ERR_INVALID_URL", "Invalid URL"), { input: `${href}` });
  return parts;
}

class URL {
  #parts;
  #query = new URLSearchParams();
  #refill = attach(this.#query, (text) => this.#set("search", text));

  static {
    for (const part of PARTS) {
      Object.defineProperty(URL.prototype, part, {
        enumerable: true,
        get() {
          return this.#parts[part];
        },
        set(value) {
          this.#set(part, value);
          this.#refill(this.#parts.search);
        },
      });
    }
  }

  /** @param {unknown} href @param {unknown} [base] */
  constructor(href, base) {
    this.#parts = partsOf(href, base);
    this.#refill(this.#parts.search);
  }

  /** @param {unknown} href @param {unknown} [base] */
  static canParse(href, base) {
    return ask(href, base) !== null;
  }

  /** @param {unknown} href @param {unknown} [base] */
  static parse(href, base) {
    return URL.canParse(href, base) ? new URL(href, base) : null;
  }

  /** @param {string} part @param {unknown} value */
  #set(part, value) {
    this.#parts = part === "href" ? partsOf(value) : (ask(this, undefined, [part, wellFormed(value)]) ?? this.#parts);
  }

  get searchParams() {
    return this.#query;
  }

  toString() {
    return this.#parts.href;
  }

  toJSON() {
    return this.#parts.href;
  }

  get [Symbol.toStringTag]() {
    return "URL";
  }

  [inspect.custom]() {
    return `URL ${inspect(Object.fromEntries(PARTS.map((part) => [part, this.#parts[part]])))}`;
  }
}

/** @param {unknown} url */
function fileURLToPath(url) {
  const { protocol, pathname } = partsOf(url);
  if (protocol !== "file:") throw coded(TypeError, "ERR_INVALID_URL_SCHEME", "The URL must be of scheme file");
  return decodeURIComponent(pathname);
}

/** @param {string} file */
function pathToFileURL(file) {
  const absolute = path.resolve(file).replace(/(?<!\/)$/, file.endsWith("/") ? "/" : "");
  return new URL(`file://${absolute.replace(/[%\\?#\t\n\r ]/g, encodeURIComponent)}`);
}

module.exports = { URL, URLSearchParams, fileURLToPath, pathToFileURL };
