// Makes a call's declared packages come before any others, and loads them ahead of it.
"use strict";

const path = require("node:path");
/** @type {any} */
const Module = require("node:module");

/** The `node_modules` folder of the declared packages. @type {string | undefined} */
let declared;

/** @param {string | null | undefined} folder */
function usePackages(folder) {
  if (!folder || declared) return;
  declared = path.join(folder, "node_modules");
  const usual = Module._nodeModulePaths;
  /** A package keeps the dependencies that were installed with it. @param {string} from */
  Module._nodeModulePaths = (from) => (/\/node_modules(\/|$)/.test(from) ? usual(from) : [declared, ...usual(from)]);
}

/** The folder of the declared packages, if they include this one. @param {string} specifier */
function declaredFolder(specifier) {
  const name = /^(@[^/]+\/)?\w[^/:]*(?=\/|$)/.exec(specifier)?.[0];
  return declared && name && require("node:fs").existsSync(path.join(declared, name)) ? declared : undefined;
}

/**
 * The call's variables are not set yet, so if a package reads one, all are forgotten. A failure is left for the call.
 * @param {{folder: string, require: string[], import: string[], variables: string[]}} task
 */
async function preload(task) {
  usePackages(task.folder);
  const location = path.join(task.folder, "handler.js");
  const load = Module.createRequire(location);
  const { env, exit } = process;
  let missed = false;
  /** @template T @param {(target: object, name: string | symbol) => T} act */
  const noting = (act) => (/** @type {object} */ target, /** @type {string | symbol} */ name) => {
    missed ||= task.variables.includes(String(name));
    return act(target, name);
  };
  const watched = new Proxy(env, {
    get: noting(Reflect.get),
    has: noting(Reflect.has),
    set: (target, name, value) => Reflect.set(target, name, value),
    ownKeys(target) {
      missed = true;
      return Reflect.ownKeys(target);
    },
  });
  if (task.variables.length) process.env = watched;
  let loading = true;
  process.exit = (code) => {
    if (!loading) return exit(code);
    throw new Error("a package exited as it loaded");
  };
  for (const name of task.require) {
    try {
      load(name);
    } catch {}
  }
  for (const name of task.import)
    await require("./esm.js")
      .importFrom(location, name)
      .catch(() => {});
  loading = false;
  process.env = env;
  if (missed) for (const file of Object.keys(load.cache)) if (file.startsWith(task.folder)) delete load.cache[file];
}

module.exports = { declaredFolder, preload, usePackages };
