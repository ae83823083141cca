// What the shared code needs from Node: compiling under the handler's name, and `require`.
"use strict";

const fs = require("node:fs");
const path = require("node:path");
const vm = require("node:vm");

// Asking for `node:module` and `node:buffer` would load more than is needed here.
/** @type {any} */
const Module = process.mainModule?.constructor ?? require("node:module");
const { Buffer } = globalThis;
const { compileFunction } = vm;
const { uptime } = process;
const COMMONJS_PARAMETERS = ["exports", "require", "module", "__filename", "__dirname"];

/** Lets `require` find what `npm install --global` installed, after the folders of NODE_PATH. */
function useGlobalPackages() {
  const prefix = path.resolve(process.execPath, "../..");
  const prefixes = prefix === "/usr" ? ["/usr/local", prefix] : [prefix];
  const given = process.env.NODE_PATH;
  process.env.NODE_PATH = [given, ...prefixes.map((each) => `${each}/lib/node_modules`)].filter(Boolean).join(":");
  Module._initPaths();
  if (given === undefined) delete process.env.NODE_PATH;
  else process.env.NODE_PATH = given;
}

/** Saves a source that has no file within reach, unless it may look for other files from there. @param {string} source @param {string} location */
function copySource(source, location) {
  if (/(dirname|join|resolve|parse)\(\s*__filename/.test(source)) return location;
  try {
    const copy = path.join(fs.mkdtempSync(`${process.env.TMPDIR}/source-`), path.basename(location));
    fs.writeFileSync(copy, source);
    return copy;
  } catch {
    return location; // the source may never open it
  }
}

/** The path that a name such as `#lib/x.js` stands for, by the `imports` of the nearest package.json. @param {string} name @param {string} from @param {"require" | "import"} how @returns {string | undefined} */
function mappedPath(name, from, how) {
  const folder = path.dirname(from);
  if (!name.startsWith("#") || folder === from) return undefined;
  const manifest = path.join(folder, "package.json");
  if (!fs.existsSync(manifest)) return mappedPath(name, folder, how);
  const { imports } = JSON.parse(fs.readFileSync(manifest, "utf8").replace(/^\ufeff/, ""));
  const target = require("./targets.js").lookUp(imports ?? {}, name, how);
  return target?.startsWith("./") ? path.join(folder, target) : undefined;
}

/** Lets `require` load TypeScript, and find it by the name that it would have as JavaScript. */
function requireTypeScript() {
  const { otherSpellings, transpile } = require("./typescript.js");
  for (const extension of [".ts", ".cts", ".mts"]) {
    Module._extensions[extension] = (/** @type {any} */ module, /** @type {string} */ file) =>
      module._compile(transpile(fs.readFileSync(file, "utf8"), file, true), file, "commonjs");
  }
  const { _resolveFilename: resolve } = Module;
  /** @param {string} name @param {any[]} rest */
  Module._resolveFilename = function (name, ...rest) {
    const from = rest[0]?.filename;
    const isPath = /^\.{0,2}\/.*\.[mc]?js$/.test(name);
    const named = from && (isPath ? path.resolve(path.dirname(from), name) : mappedPath(name, from, "require"));
    const meant = named && !fs.existsSync(named) ? otherSpellings(named).find(fs.existsSync) : undefined;
    return resolve.call(this, meant ?? name, ...rest);
  };
}

/** @param {import("./call.js").Settings} settings @param {string} source @returns {import("./load.js").Engine} */
function createEngine({ filename, module_dir: folder, script, packages, copy_source: needsCopy }, source) {
  if (packages) require("./packages.js").usePackages(packages);
  const location = folder ? path.join(folder, path.basename(filename)) : path.resolve(filename);
  const module = new Module(script ? "." : location);
  module.filename = location;
  module.paths = Module._nodeModulePaths(path.dirname(location));
  if (script) process.mainModule = module;
  process.argv = [process.execPath, location];
  const ownFile = needsCopy ? copySource(source, location) : location;
  const moduleRequire = Module.createRequire(location);
  return {
    module,
    require: moduleRequire,
    compileCommonJs(code) {
      /** @type {any} */
      const options = {
        filename,
        /** @type {(specifier: string, referrer: unknown, attributes: object) => unknown} */
        importModuleDynamically: (specifier, _, attributes) =>
          require("./esm.js").importFrom(location, specifier, attributes),
      };
      // Older versions of Node crash in `import()` once the function has been collected.
      const body = compileFunction(code, COMMONJS_PARAMETERS, options);
      Object.defineProperty(module, Symbol("body"), { value: body });
      return () => body.call(module.exports, module.exports, moduleRequire, module, ownFile, path.dirname(location));
    },
    compileModule: (code) => require("./esm.js").compileEntry(code, filename, location, Boolean(script)),
  };
}

/** Tried for real, as `access` knows nothing of Landlock. @param {string} file */
function readable(file) {
  try {
    fs.closeSync(fs.openSync(file, fs.constants.O_RDONLY | fs.constants.O_NONBLOCK));
    return true;
  } catch {
    return false;
  }
}

/** @param {(request: string) => string} callHost @returns {import("./call.js").Platform} */
function createPlatform(callHost) {
  return {
    callHost,
    now: () => uptime() * 1000,
    base64: (bytes) => Buffer.from(bytes.buffer, bytes.byteOffset, bytes.byteLength).toString("base64"),
    ownFile: __filename,
    inspect: (value) => require("node:util").inspect(value),
    absolute: (relative) => path.resolve(relative),
    exists: fs.existsSync,
    readable,
  };
}

module.exports = {
  COMMONJS_PARAMETERS,
  Module,
  createEngine,
  createPlatform,
  mappedPath,
  requireTypeScript,
  useGlobalPackages,
};
