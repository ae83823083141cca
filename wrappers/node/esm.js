// ES modules for a source that may have no file. The handler and the ES modules beside it are linked here, so they
// share live bindings and need no package.json. Built-ins, packages and CommonJS go through Node's own loader.
"use strict";

const { existsSync, readFileSync, realpathSync, statSync } = require("node:fs");
const path = require("node:path");
const { fileURLToPath, pathToFileURL } = require("node:url");
const { types } = require("node:util");
/** @type {any} */
const vm = require("node:vm");
const { COMMONJS_PARAMETERS, Module, mappedPath } = require("./engine.js");
const { quietly } = require("./logs.js");
const { declaredFolder, noteUse } = require("./packages.js");
const { defaultImport, guessesImports, isTypeScript, otherSpellings, transpile } = require("./typescript.js");

/** Modules by path, or nothing for a file that Node loads. @type {Map<string, any>} */
const neighbours = new Map();
/** @type {WeakMap<object, string>} */
const locations = new WeakMap();
/** @type {Map<string, (specifier: string, options?: object) => Promise<any>>} */
const importers = new Map();
/** Two graphs that share a module cannot be linked at once. @type {Promise<unknown>} */
let linking = Promise.resolve();

noteUse("import");

/** Node adds a module syntax error's position to its stack only as it passes out of a script. @param {unknown} error */
function throwWithPosition(error) {
  vm.runInNewContext("throw error", { error }, { filename: __filename });
}

/** Node's own `import()`, as a file at `location` would call it. @param {string} location @param {string} specifier @param {object} [attributes] */
function nativeImport(location, specifier, attributes) {
  let importer = importers.get(location);
  if (!importer) {
    const shim = new Module(location);
    const code = "module.exports = (specifier, options) => import(specifier, options)";
    shim._compile(`${code}\n//# sourceURL=${encodeURI(__filename)}`, location, "commonjs");
    importer = /** @type {(specifier: string) => Promise<any>} */ (shim.exports);
    importers.set(location, importer);
  }
  return importer(specifier, { with: { ...attributes }, assert: { ...attributes } });
}

/** Unlike `require`, Node's `import` does not look among the global packages. @param {string} location @param {string} specifier @param {object} [attributes] */
async function importPackage(location, specifier, attributes) {
  // The importer takes a name of its own, so that Node never mistakes it for the user's file.
  const beside = (/** @type {string} */ file) => path.join(path.dirname(file), path.basename(__filename));
  const declared = declaredFolder(specifier);
  if (declared) {
    noteUse(`import:${specifier}`);
    return nativeImport(beside(declared), specifier, attributes);
  }
  try {
    return await nativeImport(beside(location), specifier, attributes);
  } catch (thrown) {
    const error = /** @type {any} */ (thrown);
    const name = /^Cannot find package '([^']+)'/.exec(error?.message)?.[1];
    if (error?.code === "ERR_MODULE_NOT_FOUND") error.message = error.message.replace(beside(location), location);
    if (!name || !specifier.startsWith(name)) throw error;
    const folder = Module.globalPaths.find((/** @type {string} */ each) => existsSync(path.join(each, name)));
    if (!folder) throw error;
    if (path.basename(folder) === "node_modules") return nativeImport(beside(folder), specifier, attributes);
    const file = Module.createRequire(location).resolve(specifier);
    return nativeImport(beside(location), pathToFileURL(file).href, attributes);
  }
}

/** As `importPackage`, but a file of a package may lack its extension, as in `lodash/get`. @param {string} location @param {string} specifier @param {object} [attributes] */
async function importLoosely(location, specifier, attributes) {
  try {
    return await importPackage(location, specifier, attributes);
  } catch (error) {
    const stem = `/node_modules/${specifier}`;
    if (!guessesImports() || !`${/** @type {any} */ (error)?.message}`.includes(`${stem}' `)) throw error;
    const file = Module.createRequire(location).resolve(specifier);
    // A warm process can load it ahead only by its package's name.
    const whole = file.includes(stem) ? specifier + file.split(stem).at(-1) : pathToFileURL(file).href;
    return importPackage(location, whole, attributes);
  }
}

/** @param {string} code @param {string} identifier @param {string} location @param {boolean} isMain */
function createModule(code, identifier, location, isMain) {
  const url = pathToFileURL(location).href;
  const options = {
    identifier,
    /** @param {object} meta */
    initializeImportMeta(meta) {
      /** @param {string} specifier */
      const resolve = (specifier) => {
        if (/^(\.{0,2}\/|\w+:)/.test(specifier)) return new URL(specifier, url).href;
        const found = Module.createRequire(location).resolve(specifier);
        return path.isAbsolute(found) ? pathToFileURL(found).href : `node:${found}`;
      };
      Object.assign(meta, { url, filename: location, dirname: path.dirname(location), main: isMain, resolve });
    },
    /** @type {(specifier: string, referrer: unknown, attributes: object) => unknown} */
    importModuleDynamically: (specifier, _, attributes) => importFrom(location, specifier, attributes),
  };
  try {
    const created = quietly(() => new vm.SourceTextModule(code, options));
    locations.set(created, location);
    neighbours.set(location, created);
    return created;
  } catch (error) {
    throwWithPosition(error);
  }
}

/** @param {string} code @param {string} file */
function isModuleSyntax(code, file) {
  if (/\.m[jt]s$/.test(file)) return true;
  try {
    vm.compileFunction(code, COMMONJS_PARAMETERS);
    return false;
  } catch {
    return true;
  }
}

/** @param {string} file */
const isFile = (file) => existsSync(file) && statSync(file).isFile();

/** The file that a relative or mapped specifier names, or else the one that it means in TypeScript. @param {string} location @param {string} specifier */
function locate(location, specifier) {
  const mapped = guessesImports() ? mappedPath(specifier, location, "import") : undefined;
  if (!mapped && (!/^(\.{0,2}\/|\.\.?$|file:)/.test(specifier) || /[?#]/.test(specifier))) return undefined;
  const named = mapped ?? path.resolve(fileURLToPath(new URL(specifier, pathToFileURL(location))));
  return neighbours.has(named) ? named : [named, ...otherSpellings(named)].find(isFile);
}

/** The ES module in a file, if it holds one. @param {string | undefined} found */
function findNeighbour(found) {
  if (!found || neighbours.has(found)) return found && neighbours.get(found);
  if (!/\.m?js$/.test(found) && !(isTypeScript(found) && !found.endsWith(".cts"))) return undefined;
  const file = realpathSync(found);
  if (!neighbours.has(file)) {
    const text = readFileSync(file, "utf8").replace(/^\ufeff/, "");
    const code = isTypeScript(file) ? transpile(text, file, false) : text;
    neighbours.set(file, isModuleSyntax(code, file) ? createModule(code, file, file, false) : undefined);
  }
  return neighbours.get(file);
}

/** What is no ES module beside the handler. @param {string} location @param {string} specifier @param {string | undefined} file @param {any} [attributes] @returns {Promise<any>} */
async function importOther(location, specifier, file, attributes) {
  const isLenient = isTypeScript(location);
  if (file && (isTypeScript(file) || (isLenient && file.endsWith(".json")))) {
    const exported = Module.createRequire(location)(file);
    return { ...(Array.isArray(exported) ? {} : exported), default: defaultImport(exported, location, readFileSync) };
  }
  const isRespelled = file && path.basename(file) !== path.basename(decodeURI(specifier));
  const namespace = await importLoosely(location, isRespelled ? pathToFileURL(file).href : specifier, attributes);
  // tsc lets code import any member of a CommonJS module by name, where Node knows only those that it can see.
  const isCommonJs = isLenient && !Module.isBuiltin(specifier) && Object(namespace.default) === namespace.default;
  const hidden = isCommonJs ? Object.entries(Object.getOwnPropertyDescriptors(namespace.default)) : [];
  const added = hidden.filter(([name, found]) => found.enumerable && "value" in found && !(name in namespace));
  const chosen = isCommonJs ? defaultImport(namespace.default, location, readFileSync) : namespace.default;
  return added.length || chosen !== namespace.default
    ? { ...Object.fromEntries(added.map(([name, { value }]) => [name, value])), ...namespace, default: chosen }
    : namespace;
}

/** @param {string} specifier @param {object} referrer @param {{attributes?: object, assert?: object}} extra */
async function link(specifier, referrer, extra) {
  const location = /** @type {string} */ (locations.get(referrer));
  const file = locate(location, specifier);
  const neighbour = findNeighbour(file);
  if (neighbour) return neighbour;
  return moduleOf(await importOther(location, specifier, file, extra.attributes ?? extra.assert));
}

/** @param {Record<string, unknown>} namespace */
function moduleOf(namespace) {
  const names = Object.keys(namespace);
  const copy = quietly(
    () =>
      new vm.SyntheticModule(names, () => {
        for (const name of names) copy.setExport(name, namespace[name]);
      }),
  );
  return copy;
}

/** @param {any} entry */
async function evaluate(entry) {
  const linked = linking.then(() => entry.status === "unlinked" && entry.link(link));
  linking = linked.catch(() => {});
  try {
    await linked;
  } catch (error) {
    throw error instanceof SyntaxError ? throwWithPosition(error) : error;
  }
  await entry.evaluate();
  return entry.namespace;
}

/** `import(specifier)` in the file at `location`. @param {string} location @param {string} specifier @param {object} [attributes] */
async function importFrom(location, specifier, attributes) {
  const file = locate(location, specifier);
  const neighbour = findNeighbour(file);
  if (neighbour) return evaluate(neighbour);
  const namespace = await importOther(location, specifier, file, attributes);
  return types.isModuleNamespaceObject(namespace) ? namespace : evaluate(moduleOf(namespace));
}

/** @param {string} code @param {string} filename @param {string} location @param {boolean} isMain */
function compileEntry(code, filename, location, isMain) {
  const entry = createModule(code, filename, location, isMain);
  return () => evaluate(entry);
}

/** Lets a file that failed be read and linked afresh, once it is mended or its packages are installed. */
function forgetFailures() {
  for (const [file, found] of neighbours) if (found?.status === "errored") neighbours.delete(file);
}

module.exports = { compileEntry, forgetFailures, importFrom };
