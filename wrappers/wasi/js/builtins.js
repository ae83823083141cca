// The built-in modules by name, and the globals.
"use strict";

const { Buffer } = require("./buffer.js");
const { structuredClone } = require("./clone.js");
const { console } = require("./console.js");
const { crypto, random, webcrypto } = require("./crypto.js");
const date = require("./date.js");
const { TextDecoder, TextEncoder } = require("./encoding.js");
const { EventEmitter } = require("./events.js");
const { fs } = require("./fs.js");
const { OWN_FILE, coded, define, globals } = require("./host.js");
const { format, inspect } = require("./inspect.js");
const locale = require("./locale.js");
const { now, timers } = require("./loop.js");
const { path } = require("./path.js");
const { process, setWorkingDir } = require("./process.js");
const sort = require("./sort.js");
const { lacking, unsupported } = require("./unsupported.js");
const url = require("./url.js");

const NODE_ONLY = new Set(
  `assert async_hooks child_process cluster constants dgram diagnostics_channel dns domain http http2 https inspector net
  punycode querystring readline repl stream string_decoder tls tty v8 vm wasi worker_threads zlib`.split(/\s+/),
);

const timerPromises = lacking(
  {
    /** @param {unknown} delay @param {unknown} value */
    setTimeout: (delay, value) => new Promise((resolve) => timers.setTimeout(resolve, delay, value)),
    setImmediate: (/** @type {unknown} */ value) => new Promise((resolve) => timers.setImmediate(resolve, value)),
  },
  "timers/promises' ",
  "setInterval",
);

/** @param {any} original */
function promisify(original) {
  /** @this {unknown} @param {unknown[]} values */
  function promised(...values) {
    return new Promise((resolve, reject) => {
      /** @type {(error: unknown, value: unknown) => void} */
      const callback = (error, value) => (error ? reject(error) : resolve(value));
      original.call(this, ...values, callback);
    });
  }
  return original[promisify.custom] ?? promised;
}
promisify.custom = Symbol.for("nodejs.util.promisify.custom");
Object.assign(timers.setTimeout, { [promisify.custom]: timerPromises.setTimeout });
Object.assign(timers.setImmediate, { [promisify.custom]: timerPromises.setImmediate });

const util = {
  TextDecoder,
  TextEncoder,
  deprecate: (/** @type {unknown} */ original) => original,
  format,
  /** @param {any} child @param {any} parent */
  inherits: (child, parent) => void Object.setPrototypeOf(child.prototype, parent.prototype),
  inspect,
  promisify,
  types: lacking(
    {},
    "util.types.",
    `isAnyArrayBuffer isArrayBuffer isArrayBufferView isAsyncFunction isBoxedPrimitive isDataView isDate
    isGeneratorFunction isMap isNativeError isPromise isProxy isRegExp isSet isTypedArray isUint8Array`,
  ),
};
const os = {
  EOL: "\n",
  devNull: "/dev/null",
  endianness: () => "LE",
  homedir: () => process.env.HOME ?? "/",
  tmpdir: () => process.env.TMPDIR ?? "/tmp",
};

// QuickJS's own has the time of the boot as its origin.
const performance = {
  now,
  get timeOrigin() {
    return Date.now() - now();
  },
};
lacking(
  performance,
  "performance.",
  "clearMarks clearMeasures getEntries getEntriesByName getEntriesByType mark measure",
);

/** @type {Map<string, any>} */
const modules = new Map(
  Object.entries({
    buffer: lacking({ Buffer, atob, btoa }, "buffer.", "Blob File isAscii isUtf8 transcode"),
    console,
    crypto,
    events: EventEmitter,
    fs,
    "fs/promises": fs.promises,
    os: lacking(
      os,
      "os.",
      `arch availableParallelism cpus freemem hostname loadavg machine networkInterfaces platform release totalmem type
      uptime userInfo version`,
    ),
    path,
    "path/posix": path,
    perf_hooks: lacking({ performance }, "perf_hooks.", "PerformanceObserver createHistogram monitorEventLoopDelay"),
    process,
    timers,
    "timers/promises": timerPromises,
    url: lacking({ ...url }, "url.", "Url domainToASCII domainToUnicode format parse resolve urlToHttpOptions"),
    util: lacking(
      util,
      "util.",
      `MIMEType callbackify debuglog formatWithOptions getSystemErrorName isArray isDeepStrictEqual parseArgs parseEnv
      stripVTControlCharacters styleText toUSVString`,
    ),
  }),
);

/** The name of the built-in module that a specifier stands for, if it stands for one. @param {string} specifier */
function builtinName(specifier) {
  const name = specifier.replace(/^node:/, "");
  if (modules.has(name)) return name;
  if (name !== specifier || NODE_ONLY.has(name.split("/")[0])) throw unsupported(`The module '${specifier}'`);
  return undefined;
}

/** @param {string} folder */
process.chdir = (folder) => {
  if (!fs.statSync(folder).isDirectory()) throw coded(Error, "ENOTDIR", `ENOTDIR: not a directory, chdir '${folder}'`);
  setWorkingDir(path.resolve(folder));
};

/** As in Node, a stack starts with its error's text. @param {Error} error @param {any[]} sites */
function prepareStackTrace(error, sites) {
  let stack = Error.prototype.toString.call(error);
  for (const site of sites) {
    const file = site.getFileName();
    const name = site.getFunctionName();
    if (!file || site.isNative()) continue;
    const place = `${file}:${site.getLineNumber()}:${site.getColumnNumber()}`;
    // The wrapper's own frames only say that a file was being written, which a hint is made from.
    if (file !== OWN_FILE || /^(write|append)File$/.test(name))
      stack += `\n    at ${name ? `${name} (${place})` : place}`;
  }
  return stack;
}

function installGlobals() {
  const { URL, URLSearchParams } = url;
  define(globals, { Buffer, TextDecoder, TextEncoder, URL, URLSearchParams, console, process, structuredClone });
  define(globals, { ...timers, crypto: webcrypto, global: globals, performance });
  define(Math, { random });
  Object.assign(Error, { prepareStackTrace, stackTraceLimit: 30 });
  for (const name of "$1 $2 $3 $4 $5 $6 $7 $8 $9 lastMatch lastParen leftContext rightContext input".split(" ")) {
    Object.defineProperty(RegExp, name, {
      get: lacking(/** @type {any} */ ({}), "RegExp.", name)[name],
      configurable: true,
    });
  }
  for (const part of [locale, date, sort]) part.install();
}

module.exports = { builtinName, installGlobals, modules };
