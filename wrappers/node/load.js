// Works out a source's form, runs it and finds its handler, for both runtimes.
"use strict";

/**
 * What a runtime supplies to run code under the handler's file name. Each `compile` throws on a syntax error and runs nothing.
 * @typedef {object} Engine
 * @property {(code: string) => () => any} compileCommonJs compiles a function body that sees `module`, `exports` and `require`
 * @property {(code: string) => () => Promise<any>} compileModule compiles an ES module; running it gives its namespace
 * @property {(name: string) => any} require the `require` that CommonJS code sees
 * @property {{exports: any, require: (name: string) => unknown}} module the `module` that CommonJS code sees
 */

/** @typedef {"handler" | "plain" | "lambda" | "named"} Style */
/** The function to call, with its `this` and all that its source exports. @typedef {{fn: Function, owner: unknown, style: Style, name: string, exported: any}} Entry */

/** An expression that gives these variables of a source, where it has them. @param {string[]} names */
const localsOf = (names) =>
  `({${names.map((name) => `${name}: typeof ${name} === "undefined" ? undefined : ${name}`)}})`;
const LOCALS = localsOf(["handler", "lambda_handler", "main"]);
/** A source can export a function under one of these names, but cannot declare it. */
const NOT_LOCAL = `arguments await break case catch class const continue debugger default delete do else enum eval export
  exports extends false finally for function if implements import in instanceof interface let module new null package
  private protected public require return static super switch this throw true try typeof var void while with yield`;
const LOCAL_EXPORT = "__localHandler";
/** The name that a style prefers to `handler`. @type {Record<string, string | undefined>} */
const OWN_NAMES = { lambda: "lambda_handler", named: "main" };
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
 * @param {string} source @param {string} filename @param {Engine} engine @param {string} [locals]
 * @returns {{isAsync: boolean, isModule: boolean, run: () => any}}
 */
function compile(source, filename, engine, locals = LOCALS) {
  const text = source.startsWith("#!") ? `//${source.slice(2)}` : source;
  const local = `\n;return ${locals}`;
  const forms = {
    commonJs: (/** @type {string} */ tail = local) => engine.compileCommonJs(text + tail),
    // In a scope of its own, a source may declare `module` or another of CommonJS's names.
    nested: (/** @type {string} */ tail = local) => engine.compileCommonJs(`return (() => {${text}${tail}\n})()`),
    awaiting: (/** @type {string} */ tail = local) =>
      engine.compileCommonJs(`return (async () => {${text}${tail}\n})()`),
    module: (/** @type {string} */ tail = `\n;export const ${LOCAL_EXPORT} = () => ${locals}`) =>
      engine.compileModule(text + tail),
  };
  const order = [forms.commonJs, forms.nested, forms.awaiting, forms.module];
  if (filename.endsWith(".mjs") || filename.endsWith(".mts")) order.unshift(forms.module);
  let failure;
  for (const form of order) {
    if (form === forms.awaiting && !text.includes("await")) continue;
    if (
      form === forms.nested &&
      !/'(module|exports|require|__filename|__dirname)'|redefinition|redeclaration/.test(`${failure}`)
    )
      continue;
    try {
      return {
        run: form(),
        isAsync: form !== forms.commonJs && form !== forms.nested,
        isModule: form === forms.module,
      };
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

/** @param {any} exported @param {Record<string, unknown> | undefined} locals @param {string} source @param {import("./call.js").Settings} settings @returns {Entry} */
function findHandler(exported, locals, source, { style, entry, filename }) {
  const asMember = (/** @type {string} */ name) =>
    [exported, exported?.default].map((owner) => [owner?.[name], owner, name]);
  const byName = (/** @type {string | undefined} */ name) =>
    name ? [...asMember(name), [locals?.[name], undefined, name]] : [];
  const first = (/** @type {any[][]} */ candidates, /** @type {Style} */ as) => {
    const [fn, owner, name = "handler"] = candidates.find(([each]) => typeof each === "function") ?? [];
    return typeof fn === "function" ? { fn, owner, style: as, name, exported } : undefined;
  };
  if (entry) {
    // Neither a global nor a method that every object has is the source's own.
    const inherited = [Object.prototype, Function.prototype].map((owner) =>
      Object.getOwnPropertyDescriptor(owner, entry),
    );
    const builtIn = [Reflect.get(globalThis, entry), ...inherited.map((found) => found?.value)];
    const own = byName(entry).filter(([fn]) => !builtIn.includes(fn));
    const chosen = first(own, style ?? (entry === OWN_NAMES.lambda ? "lambda" : "handler"));
    if (chosen) return chosen;
    const others = functionsOf(exported, source);
    const missing = `${filename.split("/").at(-1)} defines no function named \`${entry}\``;
    throw new LoadError(others ? `${missing}, only ${others}` : missing, {
      hint: others ? "name one of those as the entry" : `define \`function ${entry}(input)\`, or export one`,
    });
  }
  const usual = [...asMember("handler"), [exported], [locals?.handler], [exported?.default]];
  const named = exported?.handler ?? locals?.handler;
  const found =
    first([...byName(OWN_NAMES[`${style}`]), ...usual], style ?? "handler") ??
    (style || named !== undefined ? undefined : first(byName(OWN_NAMES.lambda), "lambda"));
  if (found) return found;
  if (named !== undefined) {
    throw new LoadError(`\`handler\` is of type ${typeof named}, not a function`, { hint: DEFINE_HINT });
  }
  const others = functionsOf(exported, source);
  const own = OWN_NAMES[`${style}`];
  const missing = `the source defines no function named ${own ? `\`${own}\` or ` : ""}\`handler\``;
  throw new LoadError(others ? `${missing}, only ${others}` : missing, {
    hint: others ? "rename the entry point to `handler`" : DEFINE_HINT,
  });
}

/** The names of a source's functions, as a list in words. @param {any} exported @param {string} source */
function functionsOf(exported, source) {
  const declared = source.matchAll(
    /^(?:async +)?function[ *]+([\w$]+)|^(?:const|let|var) +([\w$]+) *= *(?:async\b|function\b|\(.*\) *=>|[\w$]+ *=>)/gm,
  );
  const names = new Set([
    ...Object.keys(exported ?? {}).filter((name) => name !== LOCAL_EXPORT && typeof exported[name] === "function"),
    ...Array.from(declared, (match) => match[1] ?? match[2]),
  ]);
  return Array.from(names, (name) => `\`${name}\``)
    .slice(0, 10)
    .join(", ");
}

/** Runs a source and gives its handler. @param {string} source @param {string} filename @param {Engine} engine @param {import("./call.js").Settings} settings */
async function loadHandler(source, filename, engine, settings) {
  const { entry } = settings;
  const locals = entry ? localsOf(NOT_LOCAL.split(/\s+/).includes(entry) ? [] : [entry]) : LOCALS;
  const { run, isAsync, isModule } = compile(source, filename, engine, locals);
  const value = isAsync ? await run() : run();
  return isModule
    ? findHandler(value, value[LOCAL_EXPORT](), source, settings)
    : findHandler(engine.module.exports, value, source, settings);
}

/** Runs a source as a whole program. @param {string} source @param {string} filename @param {Engine} engine @returns {Promise<unknown> | undefined} the end of its top level, if that can await */
function runScript(source, filename, engine) {
  const { run, isAsync } = compile(source, filename, engine);
  const value = run();
  return isAsync ? value : undefined;
}

module.exports = { LoadError, loadHandler, runScript };
