// Modules in TypeScript, for both runtimes. The host transpiles each, and remembers it by its text.
"use strict";

const { parse, stringify } = JSON;
const ENDINGS = [".js", ".ts", ".json", "/index.js", "/index.ts"];

/** Set once the call may have such modules. @type {((request: string) => string) | undefined} */
let askHost;

/** @param {(request: string) => string} callHost */
function useTypeScript(callHost) {
  askHost = callHost;
}

/** Whether imports are found as tsc or a bundler finds them, where Node's own rules find nothing. */
const guessesImports = () => askHost !== undefined;

/** @param {string} file */
const isTypeScript = (file) => askHost !== undefined && /\.[mc]?ts$/.test(file);

/** What a path that names no file may mean, as it would to tsc or a bundler. @param {string} file @returns {string[]} */
function otherSpellings(file) {
  if (!askHost) return [];
  const typed = file.replace(/\.([mc]?)js$/, ".$1ts");
  return typed === file ? ENDINGS.map((ending) => file + ending) : [typed];
}

/** @param {string} text @param {string} file @param {boolean} commonjs whether `require` loads it @returns {string} */
function transpile(text, file, commonjs) {
  const input = { text, commonjs: commonjs || file.endsWith(".cts") };
  const reply = parse(/** @type {Function} */ (askHost)(stringify({ name: "handler:transpile", input })));
  if (typeof reply.error === "string") throw new Error(reply.error);
  const { code, message, line, hint } = reply.output;
  if (typeof code === "string") return code;
  const error = new SyntaxError(`${file}:${line}: ${message}${hint ? `; ${hint}` : ""}`);
  const quoted = `${file}:${line}\n${(text.split(/\r\n?|\n/)[line - 1] ?? "").slice(0, 500)}\n\n`;
  throw Object.assign(error, { stack: `${quoted}SyntaxError: ${error.message}\n${error.stack}` });
}

/**
 * The default import of a CommonJS module. As for esbuild, it is Node's own for a file that says it is an ES module, and
 * otherwise the default export of the source that the module was compiled from.
 * @param {any} exported @param {string} importer @param {(file: string, encoding: "utf8") => string} read
 */
function defaultImport(exported, importer, read) {
  if (!isTypeScript(importer) || importer.endsWith(".mts") || !exported?.__esModule || !("default" in exported)) {
    return exported;
  }
  for (let folder = importer; folder.includes("/"); ) {
    folder = folder.slice(0, folder.lastIndexOf("/"));
    try {
      return /"type"\s*:\s*"module"/.test(read(`${folder}/package.json`, "utf8")) ? exported : exported.default;
    } catch {}
  }
  return exported.default;
}

/** Advice for a failure that only a compiler of the whole project would have avoided. @param {string} message */
function hintFor(message) {
  if (askHost && /does not provide an export named|^Could not find export/.test(message)) {
    return "if that name is a type, pass it on with `export type { … }`";
  }
  if (askHost && /^Cannot find (package|module) '[@~]\//.test(message)) {
    return "the `paths` of tsconfig.json are not read, so import it by a relative path";
  }
  return undefined;
}

module.exports = { defaultImport, guessesImports, hintFor, isTypeScript, otherSpellings, transpile, useTypeScript };
