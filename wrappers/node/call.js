// One call of a handler, from input JSON to the frame that ends it, for both runtimes.
// A runtime makes a `Handler` for a source and calls `call` for each input.
"use strict";

const { createContext } = require("./context.js");
const { loadHandler, runScript } = require("./load.js");
const { styles } = require("./styles.js");
const { parse, parsePlainly, stringify, stringifyPlainly } = require("./values.js");

/**
 * The `run` frame.
 * @typedef {object} Settings
 * @property {string} filename
 * @property {string} [id]
 * @property {string | null} [name]
 * @property {string | null} [module_dir]
 * @property {string | null} [packages]
 * @property {string | null} [cwd]
 * @property {boolean} [learn]
 * @property {boolean} [script]
 * @property {Record<string, string>} [env]
 * @property {Record<string, string>} [call_env]
 * @property {Record<string, string>} [labels]
 * @property {string} [traceparent]
 * @property {string} [tracestate]
 * @property {number} [timeout_ms]
 * @property {number | null} [memory_bytes]
 * @property {boolean} [nan_null]
 * @property {import("./load.js").Style | null} [style]
 * @property {string | null} [client_context]
 * @property {string[]} [imported]
 * @property {boolean} [copy_source]
 * @property {string} [entry]
 * @property {boolean} [typed]
 * @property {boolean} [describe]
 * @property {boolean} [project]
 * @property {boolean} [typescript]
 */

/**
 * What a runtime supplies, beside the `Engine`.
 * @typedef {object} Platform
 * @property {(request: string) => string} callHost takes the payload of a `call` frame and gives that of its `reply`
 * @property {() => number} now milliseconds on a steady clock
 * @property {(bytes: Uint8Array) => string} base64
 * @property {string} ownFile what stack traces call the wrapper
 * @property {(value: unknown) => string} inspect
 * @property {(path: string) => string} absolute
 * @property {(path: string) => boolean} exists
 * @property {(path: string) => boolean} [readable]
 */

/** @typedef {{tag: "result" | "error", payload: string}} Ending */

/** The styles that use the language's own JSON functions. @param {unknown} style */
const hasPlainValues = (style) => style === "plain" || style === "lambda";

/** A source, loaded by its first call and kept for later ones. */
class Handler {
  /** @param {string} source @param {string} filename @param {import("./load.js").Engine} engine @param {Platform} platform */
  constructor(source, filename, engine, platform) {
    this.source = source;
    this.filename = filename;
    this.engine = engine;
    this.platform = platform;
    /** @type {import("./load.js").Entry | undefined} */
    this.loaded = undefined;
    /** @type {import("./styles.js").Call | undefined} */
    this.current = undefined;
    /** Those of the last call. @type {string[]} */
    this.warnings = [];
  }

  /** Never rejects. @param {string} inputJson @param {Settings} settings @returns {Promise<Ending>} */
  async call(inputJson, settings) {
    this.warnings = [];
    try {
      const context = createContext(settings, this.platform);
      const read = (/** @type {unknown} */ style) => (hasPlainValues(style) ? parsePlainly : parse)(inputJson);
      // Before the source loads, as a large integer replaces JSON.stringify.
      const expected = this.loaded?.style ?? settings.style;
      let input = read(expected);
      this.loaded ??= await loadHandler(this.source, this.filename, this.engine, settings);
      const { loaded: entry, source, warnings } = this;
      if (hasPlainValues(entry.style) !== hasPlainValues(expected)) input = read(entry.style);
      if (settings.describe) {
        const found = require("./typed.js").describe(entry, source, this.engine.require, warnings);
        return { tag: "result", payload: stringify(found, this.platform) };
      }
      if (settings.typed) input = await require("./typed.js").check(entry, input, context.call, warnings);
      this.current = { entry, source, input, context, warnings, whenIdle: undefined };
      const value = await styles[entry.style](this.current);
      const write = hasPlainValues(entry.style) ? stringifyPlainly : stringify;
      return { tag: "result", payload: write(value, { nanNull: settings.nan_null, base64: this.platform.base64 }) };
    } catch (error) {
      return this.failed(error);
    } finally {
      this.current = undefined;
    }
  }

  /** Runs the source as a whole program. Give what it throws or rejects with to `describe`. @param {Settings} settings */
  runScript(settings) {
    for (const name of settings.imported ?? []) Reflect.set(globalThis, name, this.engine.module.require(name));
    return runScript(this.source, this.filename, this.engine);
  }

  /** @param {unknown} error */
  describe(error) {
    const { platform, source, filename, warnings } = this;
    return require("./errors.js").describe(error, { ...platform, source, filename, warnings });
  }

  /** The ending for an error, such as one that nothing caught. @param {unknown} error @returns {Ending} */
  failed(error) {
    return { tag: "error", payload: stringify(this.describe(error), this.platform) };
  }

  /** The payload of a `warnings` frame, if there are any. */
  warningsFrame() {
    return this.warnings.length ? stringify([...new Set(this.warnings)], this.platform) : undefined;
  }

  /** For a call that is pending while the event loop is empty. Gives none if it now goes on. @returns {Ending | undefined} */
  stalled() {
    const resume = this.current?.whenIdle;
    if (this.current && resume) {
      this.current.whenIdle = undefined;
      return void resume();
    }
    const failure = {
      kind: "exception",
      message: `${this.loaded ? "the handler's promise" : "a top-level await"} can never settle: nothing is left to run`,
      hint: "check that every path resolves or rejects the promise",
    };
    return { tag: "error", payload: stringify(failure, this.platform) };
  }
}

module.exports = { Handler };
