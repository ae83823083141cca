// Works out a source's form, runs it and finds its handler, for both runtimes.
"use strict";

/**
 * What a runtime supplies to run code under the handler's file name. Each `compile` throws on a syntax error and runs nothing.
 * @typedef {object} Engine
 * @property {(code: string) => () => any} compileCommonJs compiles a function body that sees `module`, `exports` and `require`
 * @property {(code: string) => () => Promise<any>} compileModule compiles an ES module; running it gives its namespace
 * @property {{exports: any}} module the `module` that CommonJS code sees
 */

/** @typedef {(...values: any[]) => unknown} HandlerFunction */

const LOCAL_HANDLER = 'typeof handler === "undefined" ? undefined : handler';
const LOCAL_EXPORT = "__localHandler";
const DEFINE_HINT = "define `function handler(input)`, or export one";

/** The source does not compile (see `cause`), or has no handler. */
class LoadError extends Error {
  /** @param {string} message @param {{hint?: string, cause?: unknown}} details */
  constructor(message, { hint, cause }) {
    super(message);
    this.hint = hint;
    this.cause = cause;
  }
}

/**
 * Compiles a source as the first form that fits: CommonJS, CommonJS with top-level await, or an ES module.
 * Text is only ever added after the last line or within the first, so line numbers hold.
 * @param {string} source @param {string} filename @param {Engine} engine
 * @returns {{isAsync: boolean, isModule: boolean, run: () => any}}
 */
function compile(source, filename, engine) {
  const text = source.startsWith("#!") ? `//${source.slice(2)}` : source;
  const local = `\n;return ${LOCAL_HANDLER}`;
  const forms = {
    commonJs: (/** @type {string} */ tail = local) => engine.compileCommonJs(text + tail),
    awaiting: (/** @type {string} */ tail = local) =>
      engine.compileCommonJs(`return (async () => {${text}${tail}\n})()`),
    module: (/** @type {string} */ tail = `\n;export const ${LOCAL_EXPORT} = () => ${LOCAL_HANDLER}`) =>
      engine.compileModule(text + tail),
  };
  const order = [forms.commonJs, forms.awaiting, forms.module];
  if (filename.endsWith(".mjs")) order.unshift(forms.module);
  let failure;
  for (const form of order) {
    if (form === forms.awaiting && !text.includes("await")) continue;
    try {
      return { run: form(), isAsync: form !== forms.commonJs, isModule: form === forms.module };
    } catch (error) {
      failure = error;
    }
  }
  // The error worth reporting is that of the intended form, without our additions.
  const meantAsModule = /^\s*(import\s*[\w{*"']|export[\s{*])|\bimport\.meta\b|\bawait\b/m.test(text);
  try {
    (meantAsModule ? forms.module : forms.commonJs)("");
  } catch (error) {
    failure = error;
  }
  throw new LoadError("the source does not compile", { cause: failure });
}

/** @param {any} exported @param {unknown} local @param {string} source @returns {HandlerFunction} */
function findHandler(exported, local, source) {
  for (const owner of [exported, exported?.default]) {
    if (typeof owner?.handler === "function") return owner.handler.bind(owner);
  }
  const found = [exported, local, exported?.default].find((each) => typeof each === "function");
  if (found) return found;
  const named = exported?.handler ?? local;
  if (named !== undefined) {
    throw new LoadError(`\`handler\` is of type ${typeof named}, not a function`, { hint: DEFINE_HINT });
  }
  const declared = source.matchAll(
    /^(?:async +)?function[ *]+([\w$]+)|^(?:const|let|var) +([\w$]+) *= *(?:async\b|function\b|\(.*\) *=>|[\w$]+ *=>)/gm,
  );
  const names = new Set([
    ...Object.keys(exported ?? {}).filter((name) => name !== LOCAL_EXPORT && typeof exported[name] === "function"),
    ...Array.from(declared, (match) => match[1] ?? match[2]),
  ]);
  const others = [...names].slice(0, 10).map((name) => `\`${name}\``);
  throw new LoadError(
    `the source defines no function named \`handler\`${others.length ? `, only ${others.join(", ")}` : ""}`,
    {
      hint: others.length ? "rename the entry point to `handler`" : DEFINE_HINT,
    },
  );
}

/** Runs a source and gives its handler. @param {string} source @param {string} filename @param {Engine} engine */
async function loadHandler(source, filename, engine) {
  const { run, isAsync, isModule } = compile(source, filename, engine);
  const value = isAsync ? await run() : run();
  return isModule
    ? findHandler(value, value[LOCAL_EXPORT](), source)
    : findHandler(engine.module.exports, value, source);
}

/** Runs a source as a whole program. @param {string} source @param {string} filename @param {Engine} engine @returns {Promise<unknown> | undefined} the end of its top level, if that can await */
function runScript(source, filename, engine) {
  const { run, isAsync } = compile(source, filename, engine);
  const value = run();
  return isAsync ? value : undefined;
}

module.exports = { LoadError, loadHandler, runScript };
