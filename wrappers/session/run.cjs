// Runs the code on descriptor 3 as Node's own console would, and prints the value of its last expression.
"use strict";

const fs = require("node:fs");
const { createRequire } = require("node:module");
const path = require("node:path");
const { pathToFileURL } = require("node:url");
const util = require("node:util");
const vm = require("node:vm");

const FILE = "[code]";
const source = fs.readFileSync(3, "utf8");
fs.closeSync(3);
const filename = path.join(process.cwd(), FILE);

/** @param {unknown} value */
function show(value) {
  if (value !== undefined) console.log(typeof value === "string" ? value : util.inspect(value, { depth: 4 }));
}

/** @param {unknown} error */
function fail(error) {
  if (error instanceof Error && error.stack) {
    const ours = (/** @type {string} */ line) =>
      /^\s+at /.test(line) && (line.includes(__filename) || /\bnode:|new Promise/.test(line));
    error.stack = error.stack
      .split("\n")
      .filter((line) => !ours(line))
      .join("\n");
  }
  // Node would put an error that has no frames in brackets.
  console.error(error instanceof SyntaxError && !/^\s+at /m.test(error.stack ?? "") ? error.stack : error);
  process.exit(1);
}

/**
 * The code with its last statement, if that is an expression, passed to `call`. Only a parser knows where that
 * statement starts, so this tries each place where one may, from the end, and asks `parses`.
 * @param {string} call
 * @param {(text: string) => boolean} parses
 * @returns {string}
 */
function withLastValue(call, parses) {
  const text = source.replace(/(?:;[ \t]*(?:\/\/.*)?)?\s*$/, "");
  const starts = [0, ...Array.from(text.matchAll(/[;\r\n]/g), (found) => found.index + 1)];
  for (const start of starts.reverse().slice(0, 200)) {
    const [before, last] = [text.slice(0, start), text.slice(start)];
    // These would continue the statement before them, or are declarations and blocks.
    const continues = /^\s*[-+([`/]/.test(last) && !/(?:^|;)\s*$/.test(before);
    if (continues || /^\s*(?:\{|class\b|(?:async\s+)?function\b)/.test(last)) continue;
    const changed = `${before};${call}((${last}\n))`;
    // A `const` cannot be the body of an `if` or a loop, nor follow an operator.
    if (parses(changed) && parses(`${before} const __last = 0`)) return changed;
  }
  return source;
}

/** @param {string} text */
const asAsync = (text) => new vm.Script(`(async () => {\n${text}\n})`, { ...options, lineOffset: -1 });

/** @param {string} text */
function parsesAsAsync(text) {
  try {
    asAsync(text);
    return true;
  } catch {
    return false;
  }
}

/** Static imports need a real module, which only a new process can place in the current folder. */
function runAsModule() {
  const declarations =
    /^[ \t]*import\s*(?:[\w$*{][^;'"`]*?from\s*)?(["'])[^"'\n]+\1[ \t]*;?|^[ \t]*export\s+(?:default\s+)?/gm;
  const blank = (/** @type {string} */ text) => text.replace(declarations, "").replaceAll("import.meta", "meta");
  const prelude = `globalThis.require = (await import("node:module")).createRequire(${JSON.stringify(filename)});`;
  const text = withLastValue(
    "(async (value) => { if ((value = await value) !== undefined) console.log(value); })",
    (text) => parsesAsAsync(blank(text)),
  );
  const { register } = require("node:module");
  const url = pathToFileURL(filename).href;
  const hooks = `
    let main;
    export const initialize = (data) => { main = data; };
    export const resolve = (name, context, next) => name === main.url ? { url: name, shortCircuit: true } : next(name, context);
    export const load = (url, context, next) =>
      url === main.url ? { format: "module", source: main.source, shortCircuit: true } : next(url, context);`;
  register(`data:text/javascript,${encodeURIComponent(hooks)}`, { data: { url, source: prelude + text } });
  return import(url).then(() => undefined);
}

/** @type {vm.ScriptOptions} */
const options = { filename };

/** @returns {unknown} */
function run() {
  // `import()` in a plain script would need an experimental option.
  const needsModule = /\bimport\s*\(/.test(source);
  /** @type {vm.Script} */
  let script;
  try {
    script = new vm.Script(source, options);
  } catch (error) {
    if (needsModule || /^\s*(?:import|export)\b|\bimport\.meta\b/m.test(source)) return runAsModule();
    if (!/\bawait\b/.test(source)) throw error;
    return asAsync(withLastValue("return ", parsesAsAsync)).runInThisContext()();
  }
  return needsModule ? runAsModule() : script.runInThisContext();
}

const main = { exports: {} };
const names = { module: main, exports: main.exports, __filename: filename, __dirname: process.cwd() };
Object.assign(globalThis, names, { require: Object.assign(createRequire(filename), { main }) });
process.argv.length = 1;
// The code that Node itself gives to a top-level await that never settles.
let settled = false;
process.on("beforeExit", () => {
  if (!settled) process.exitCode ||= 13;
});
new Promise((resolve) => resolve(run())).then((value) => {
  settled = true;
  show(value);
}, fail);
