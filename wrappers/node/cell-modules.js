// What a cell reaches outside itself: modules, from the current folder and the packages, and the shell.
"use strict";

const { existsSync, realpathSync } = require("node:fs");
const path = require("node:path");
const { Module, useGlobalPackages } = require("./engine.js");

const INTERRUPTED_EXIT_CODE = 130;
const { NODE_PATH = "" } = process.env;
/** @type {string | undefined} */
let packageFolders;
/** @type {typeof import("./esm.js") | undefined} */
let esm;

/** The file that a cell would be, for what is relative to it. */
const here = () => path.resolve("cell.js");

/** Looks for packages where the host's link leads now. Node would remember the link's first target. */
function refreshPackages() {
  esm?.forgetFailures();
  const folders = NODE_PATH.split(":")
    .filter(existsSync)
    .map((folder) => realpathSync.native(folder))
    .join(":");
  if (folders === packageFolders) return;
  const given = process.env.NODE_PATH;
  process.env.NODE_PATH = folders;
  useGlobalPackages();
  if (given === undefined) delete process.env.NODE_PATH;
  else process.env.NODE_PATH = given;
  packageFolders = folders;
}

/** A `require` that follows `process.chdir()`. */
function createRequire() {
  const current = () => Module.createRequire(here());
  /** @param {string} name @param {object} [options] */
  const resolve = (name, options) => current().resolve(name, options);
  const { cache, extensions } = current();
  return Object.assign((/** @type {string} */ name) => current()(name), { resolve, cache, extensions });
}

/** @param {unknown} specifier @param {{with?: object, assert?: object}} [options] */
async function importModule(specifier, options) {
  esm ??= require("./esm.js");
  return esm.importFrom(here(), `${specifier}`, options?.with ?? options?.assert);
}

/** The exports that an `import` statement names. @param {string} specifier @param {object} attributes @param {(string | null)[]} names null for the namespace */
async function importNames(specifier, attributes, names) {
  const namespace = await importModule(specifier, { with: attributes });
  return names.map((name) => {
    if (name === null) return namespace;
    if (name in namespace) return namespace[name];
    // Node sees only some of a CommonJS module's exports.
    if (Object.hasOwn(Object(namespace.default), name)) return namespace.default[name];
    throw new SyntaxError(`The requested module '${specifier}' does not provide an export named '${name}'`);
  });
}

function importMeta() {
  const filename = here();
  return { url: require("node:url").pathToFileURL(filename).href, filename, dirname: path.dirname(filename) };
}

/** Runs beside the event loop, so that a command can reach a server of an earlier cell. @param {string} command @param {Set<import("node:child_process").ChildProcess>} children */
async function runCommand(command, children) {
  const { spawn } = require("node:child_process");
  const PATH = [process.env.HANDLER_CELL_BIN, process.env.PATH].filter(Boolean).join(":") || undefined;
  /** @param {string} shell */
  const run = (shell) =>
    new Promise((resolve, reject) => {
      const child = spawn(shell, ["-c", command], { stdio: "inherit", env: { ...process.env, PATH } });
      children.add(child);
      child.on("error", reject).on("exit", (code, signal) => {
        // The command may be quicker to act on an interrupt than our watchdog.
        if (signal === "SIGINT" || code === INTERRUPTED_EXIT_CODE) setTimeout(resolve, 100);
        else resolve(undefined);
      });
    });
  await run("bash").catch((error) => (error.code === "ENOENT" ? run("/bin/sh") : Promise.reject(error)));
  refreshPackages();
}

module.exports = { createRequire, here, importMeta, importModule, importNames, refreshPackages, runCommand };
