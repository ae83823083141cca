// Compiles and links CommonJS and ES modules: the `Engine` of the shared code, and QuickJS's module loader.
"use strict";

const { defaultImport, isTypeScript, transpile } = require("../../node/typescript.js");
const { builtinName, modules } = require("./builtins.js");
const { OWN_FILE, coded, natives } = require("./host.js");
const { path } = require("./path.js");
const { process } = require("./process.js");
const { readSource, resolveFile } = require("./resolve.js");
const { lacking, unsupported } = require("./unsupported.js");
const { fileURLToPath, pathToFileURL } = require("./url.js");

const { stringify } = JSON;
/** What every import leads to while a module's syntax is checked. */
const NOTHING = "<nothing>";
const BUILTIN = "node:";

/** CommonJS modules by path. @type {Record<string, any>} */
const cache = Object.create(null);
/** The handler's own source goes by its `filename`, which need not be where it imports from. */
const entry = {
  filename: "",
  location: "",
  isScript: false,
  moduleSource: /** @type {string | undefined} */ (undefined),
};
let checking = false;

/** @param {string} code @param {string} filename */
const compileBody = (code, filename) =>
  natives.evaluate(`(function (exports, require, module, __filename, __dirname) {${code}\n})`, filename);

/** @param {string} code */
const withoutHashbang = (code) => (code.startsWith("#!") ? `//${code.slice(2)}` : code);

/** @param {string} location */
function createModule(location) {
  const module = { id: location, filename: location, path: path.dirname(location), exports: {}, loaded: false };
  return Object.assign(module, { require: createRequire(location) });
}

/** @param {any} body @param {ReturnType<typeof createModule>} module */
const runBody = (body, module) =>
  body.call(module.exports, module.exports, module.require, module, module.filename, module.path);

/** Gives the compiled body, or nothing for an ES module. @param {string} file @param {string} code */
function compileIfCommonJs(file, code) {
  if (file.endsWith(".mjs")) return undefined;
  try {
    return compileBody(code, file);
  } catch (error) {
    if (file.endsWith(".cjs") || !/^\s*(import|export)\b|\b(export\s*[{*]|import\.meta)/m.test(code)) throw error;
    return undefined;
  }
}

/** Runs a CommonJS or JSON file, once. Gives nothing for an ES module. @param {string} file */
function loadFile(file) {
  if (file in cache) return cache[file];
  if (file.endsWith(".node")) throw unsupported(`The native module ${file}`);
  const module = createModule(file);
  const code = isTypeScript(file) ? transpile(readSource(file), file, true) : withoutHashbang(readSource(file));
  const body = file.endsWith(".json")
    ? () => Object.assign(module, { exports: JSON.parse(code) })
    : compileIfCommonJs(file, code);
  if (!body) return undefined;
  cache[file] = module;
  try {
    runBody(body, module);
  } catch (error) {
    delete cache[file];
    throw error;
  }
  return Object.assign(module, { loaded: true });
}

/** @param {string} location @returns {any} */
function createRequire(location) {
  /** @param {string} specifier */
  const resolve = (specifier) => (builtinName(specifier) ? specifier : resolveFile(specifier, location, "require"));
  /** @param {string} specifier */
  function require(specifier) {
    const builtin = builtinName(specifier);
    if (builtin) return modules.get(builtin);
    const module = loadFile(resolve(specifier));
    if (!module) throw coded(Error, "ERR_REQUIRE_ESM", `'${specifier}' is an ES module: load it with import()`);
    return module.exports;
  }
  return Object.assign(require, { resolve, cache, main: process.mainModule });
}

const moduleApi = {
  createRequire: (/** @type {unknown} */ from) =>
    createRequire(/^file:/.test(`${from}`) ? fileURLToPath(from) : `${from}`),
};
modules.set("module", lacking(moduleApi, "module.", "register"));

/** The name by which QuickJS is to know an import. @param {string} importer @param {string} specifier */
function resolve(importer, specifier) {
  if (checking) return NOTHING;
  if (importer === OWN_FILE) return specifier;
  const builtin = builtinName(specifier);
  if (builtin) return BUILTIN + builtin;
  const file = resolveFile(specifier, importer === entry.filename ? entry.location : importer, "import");
  return file === entry.location && entry.moduleSource !== undefined ? entry.filename : file;
}

/** The value that `load` made a module of. @param {string} name */
const exportsOf = (name) => (name.startsWith(BUILTIN) ? modules.get(name.slice(BUILTIN.length)) : cache[name].exports);

/** @param {string} code @param {string} location */
function withImportMeta(code, location) {
  if (!code.includes("import.meta")) return code;
  const main = entry.isScript && location === entry.location;
  const meta = { url: `${pathToFileURL(location)}`, filename: location, dirname: path.dirname(location), main };
  return `Object.assign(import.meta, ${stringify(meta)});${code}`;
}

/** The source of the ES module with a name from `resolve`. @param {string} name */
function load(name) {
  if (name === NOTHING) return "export {};";
  if (name === entry.filename && entry.moduleSource !== undefined)
    return withImportMeta(entry.moduleSource, entry.location);
  if (isTypeScript(name) && !name.endsWith(".cts")) {
    const code = transpile(readSource(name), name, false);
    if (name.endsWith(".mts") || !compileIfCommonJs(name, code)) return withImportMeta(code, name);
  }
  if (!name.startsWith(BUILTIN) && !loadFile(name)) return withImportMeta(withoutHashbang(readSource(name)), name);
  const value = exportsOf(name) ?? {};
  const all = name.startsWith(BUILTIN)
    ? Object.getOwnPropertyNames(value)
    : Object.keys(name.endsWith(".json") && (!isTypeScript(entry.filename) || Array.isArray(value)) ? {} : value);
  const keys = all.filter((key) => key !== "default").map((key) => stringify(key));
  const named = keys.map((key, at) => `const m${at} = all[${key}]; export {m${at} as ${key}};`);
  const chosen = defaultImport(value, entry.location, readSource) === value ? "all" : "all.default";
  return `const all = __handlerDispatch("exportsOf", ${stringify(name)}); export default ${chosen}; ${named.join(" ")}`;
}

/** Throws the module's syntax error, if it has one. @param {string} code @param {string} filename */
function checkModule(code, filename) {
  checking = true;
  try {
    // QuickJS keeps a module that compiles, so only one that does not is tried under its own name.
    natives.checkModule(code, "<checked>");
  } catch {
    natives.checkModule(code, filename);
  } finally {
    checking = false;
  }
}

/** @param {import("../../node/call.js").Settings} settings @returns {import("../../node/load.js").Engine} */
function createEngine({ filename, module_dir: folder, script }) {
  const location = folder ? path.join(folder, path.basename(filename)) : path.resolve(filename);
  Object.assign(entry, { filename, location, isScript: Boolean(script) });
  const module = createModule(location);
  if (script) process.mainModule = module.require.main = module;
  process.argv.push(location);
  return {
    module,
    require: module.require,
    compileCommonJs(code) {
      const body = compileBody(code, filename);
      return () => runBody(body, module);
    },
    compileModule(code) {
      checkModule(code, filename);
      return () => {
        entry.moduleSource = code;
        return import(filename);
      };
    },
  };
}

module.exports = { createEngine, exportsOf, load, resolve };
