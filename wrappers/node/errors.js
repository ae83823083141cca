// Describes a failure as the fields of an `error` frame, for both runtimes.
"use strict";

const { RetryableError } = require("./context.js");
const { LoadError } = require("./load.js");
const { hintFor } = require("./typescript.js");
const { InvalidOutput, stringify } = require("./values.js");

const MAX_TEXT = 32000;
const MAX_CAUSES = 64;
const WRITING_CALL =
  /^(mkdir|mkdtemp|rmdir|rm|unlink|rename|link|symlink|copyfile|cp|write|f?truncate|[fl]?ch(mod|own)|[fl]?utime)/;
const WRITING_CODE =
  /\b(writeFile|appendFile|createWriteStream|WriteStream)|\bopen(Sync)?\(.*,\s*["'`](r\+|[wa][xs]?\+?)["'`]/;
const NETWORK_CALL = /^(connect|getaddrinfo|getnameinfo|listen|bind|send|query)/;
const IP_ADDRESS = /^([\d.]+$|[\da-f]*:)/i;

/**
 * @typedef {object} Origin
 * @property {string} source
 * @property {string} filename
 * @property {string[]} warnings
 * @property {(bytes: Uint8Array) => string} base64
 * @property {string} ownFile what stack traces call the wrapper
 * @property {(value: unknown) => string} inspect shows a thrown value that is no Error
 * @property {(path: string) => string} absolute
 * @property {(path: string) => boolean} exists
 * @property {(path: string) => boolean} [readable]
 */

/**
 * @typedef {object} Failure
 * @property {string} kind
 * @property {string} message
 * @property {string} [type]
 * @property {number} [line]
 * @property {string} [traceback]
 * @property {string} [hint]
 * @property {string} [remedy]
 * @property {string} [missing_module]
 * @property {object} [os_error]
 * @property {boolean} [retryable]
 * @property {string} [data] as JSON text
 */

/** @param {string} text */
function clip(text) {
  const half = MAX_TEXT / 2;
  return text.length <= MAX_TEXT ? text : `${text.slice(0, half)}\n[\u2026 cut \u2026]\n${text.slice(-half)}`;
}

/** @param {any} value */
function isError(value) {
  return value instanceof Error || (typeof value?.message === "string" && typeof value.stack === "string");
}

/** A subclass that sets no `name` still goes by its own. @param {any} error @returns {string} */
function typeOf(error) {
  return `${(error.name === "Error" && error.constructor?.name) || error.name || "Error"}`;
}

/** The error and those behind it, nearest first. @param {any} error @returns {any[]} */
function causes(error) {
  const found = [error];
  for (const each of found) {
    for (const other of [each.cause, ...(Array.isArray(each.errors) ? each.errors : [])]) {
      if (isError(other) && found.length < MAX_CAUSES && !found.includes(other)) found.push(other);
    }
  }
  return found;
}

/** The stack's frames, without ours and the engine's own that led to the user's code. @param {any} error @param {Origin} origin */
function framesOf(error, origin) {
  const stack = `${error.stack ?? ""}`;
  const ours = [`${origin.ownFile}:`, `${encodeURI(origin.ownFile)}:`];
  // A message may quote another program's stack.
  const frames = (error.message.includes?.("\n") ? stack.replace(error.message, "") : stack)
    .split("\n")
    .filter((line) => /^\s+at /.test(line) && !ours.some((file) => line.includes(file)));
  while (frames.length && /[( ]node:|\((<anonymous>|native)\)$/.test(frames[frames.length - 1])) frames.pop();
  return frames;
}

/** Where V8 says that a syntax error lies: a `file:line` heading, the line's text and a caret. @param {any} error */
function syntaxHeading(error) {
  return /^(.+):(\d+)\n.*\n(?:[ \t^]*\n)?\n?(?=\w*Error)/.exec(`${error.stack}`);
}

/** The innermost line of the user's own file. @param {any} error @param {Origin} origin */
function lineOf(error, origin) {
  const heading = syntaxHeading(error);
  if (heading?.[1] === origin.filename) return Number(heading[2]);
  for (const frame of framesOf(error, origin)) {
    for (const lead of ["(", "at ", "async "]) {
      const [, after] = frame.split(`${lead}${origin.filename}:`);
      if (after) return Number.parseInt(after, 10) || undefined;
    }
  }
  return undefined;
}

/** @param {any} error @param {string} statement @param {Origin} origin */
function systemError(error, statement, origin) {
  const { code, syscall } = error;
  if (typeof code !== "string" || !/^E(AI_)?[A-Z0-9]+$/.test(code)) return undefined;
  if (NETWORK_CALL.test(`${syscall}`)) {
    const host = error.hostname ?? error.address;
    const found = { code, network: true, ...(syscall === "listen" && { listen: true }) };
    if (typeof host !== "string") return found;
    // A Unix socket's path stands where an IP address would.
    if (!error.hostname && !(error.port > 0) && !IP_ADDRESS.test(host)) return { ...found, unix: true };
    const address = error.port > 0 ? `${host.includes(":") ? `[${host}]` : host}:${error.port}` : host;
    return { ...found, address };
  }
  if (typeof error.path !== "string") return syscall ? { code } : undefined;
  // A program that was looked up on PATH has no path to speak of.
  if (`${syscall}`.startsWith("spawn") && !error.path.includes("/")) return { code, program: true };
  let path = origin.absolute(error.path);
  if (typeof error.dest === "string") {
    const own = `${origin.absolute(".")}/`;
    const target = origin.absolute(error.dest);
    const blamesSource = !origin.exists(path) || (target.startsWith(own) && !path.startsWith(own));
    if (blamesSource && syscall === "copyfile") return { code, path, write: false };
    if (!blamesSource || syscall === "symlink") path = target;
  }
  // The error does not record whether an `open` was for writing, so that is read from the code around it.
  const write =
    code === "EROFS" ||
    WRITING_CALL.test(`${syscall}`) ||
    (syscall === "open" &&
      ((code === "EACCES" && (!origin.exists(path) || Boolean(origin.readable?.(path)))) ||
        WRITING_CODE.test(`${error.stack}\n${statement}`)));
  return { code, path, write, folder: syscall === "mkdir" || undefined };
}

/** @param {any} error @param {Origin} origin @param {Failure} failure */
function addDetails(error, origin, failure) {
  const chain = causes(error);
  const lines = origin.source.split(/\r\n|[\n\r\u2028\u2029]/);
  const line = chain.map((each) => lineOf(each, origin)).find(Boolean);
  failure.line = line && Math.min(line, lines.length);
  const statement = failure.line ? lines[failure.line - 1] : "";
  const parts = chain.map((each) => [`${typeOf(each)}: ${each.message}`, ...framesOf(each, origin)].join("\n"));
  const quoted = failure.line ? `${origin.filename}:${failure.line}\n${statement.slice(0, 500)}\n\n` : "";
  const heading = error.name === "SyntaxError" ? syntaxHeading(error) : null;
  const lead = heading && heading[1] !== origin.filename && heading[1].startsWith("/") ? heading[0] : quoted;
  failure.traceback = clip(`${lead}${parts.join("\nCaused by: ")}\n`);
  for (const each of chain) {
    failure.os_error ??= systemError(each, statement, origin);
    if (each.code === "MODULE_NOT_FOUND" || each.code === "ERR_MODULE_NOT_FOUND") {
      failure.missing_module ??= /Cannot find (?:module|package) '([^']+)'/.exec(each.message)?.[1];
    }
  }
}

/** @param {any} error @param {Origin} origin */
function dataOf(error, origin) {
  try {
    return error.data === undefined || typeof error.data === "function" ? undefined : stringify(error.data, origin);
  } catch (problem) {
    const why =
      problem instanceof InvalidOutput ? problem.explain("the error's data") : "the error's data could not be read";
    return void origin.warnings.push(`${why}, so the data was left out.`);
  }
}

/** @param {any} thrown @param {Origin} origin @returns {Failure} */
function describe(thrown, origin) {
  /** @type {Failure} */
  const failure = { kind: "exception", message: "the error's text could not be made" };
  try {
    if (thrown instanceof InvalidOutput) {
      return { kind: "invalid_output", message: clip(thrown.explain("the result")), ...thrown.advice };
    }
    let error = thrown;
    if (thrown instanceof LoadError) {
      if (!thrown.cause) return { kind: "load", message: thrown.message, hint: thrown.hint };
      failure.kind = "load";
      error = thrown.cause;
    }
    if (isError(error)) {
      failure.type = typeOf(error);
      failure.message = clip(`${error.message}`);
      failure.hint = hintFor(failure.message);
      failure.retryable = error instanceof RetryableError;
      failure.data = dataOf(error, origin);
      addDetails(error, origin, failure);
    } else {
      failure.message = clip(typeof error === "string" ? error : origin.inspect(error));
      failure.hint = "throw an Error to get its line and a traceback";
    }
  } catch {
    // An error with odd properties keeps the fields read so far.
  }
  return failure;
}

module.exports = { causes, describe, framesOf, isError, syntaxHeading, typeOf };
