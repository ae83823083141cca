// Installs packages into a folder with npm, and describes them. None of their code runs here.
// The argument is a file with the task as JSON. Lines that start with `handler-step` are progress; the others explain
// a failure.
"use strict";

const childProcess = require("node:child_process");
const fs = require("node:fs");
const os = require("node:os");
const path = require("node:path");

const NO_INSTALLER = 69;
const WRONG_HASH = 71;
/** Takes requests for builds. */
const HOST = 3;
const OPTIONS = `--ignore-scripts --no-bin-links --no-audit --no-fund --no-update-notifier --no-progress --no-color
  --no-global --no-workspaces --no-dry-run --no-package-lock-only --package-lock --lockfile-version=3
  --loglevel=error`.split(/\s+/);
const CHATTER = /A complete log of this run|^npm (error|ERR!)( \d+)?\s*$/;

/** @param {string} reason @returns {never} */
function fail(reason, code = 1) {
  fs.writeSync(1, `${reason}\n`);
  process.exit(code);
}

/** npm runs git, and the `prepare` script of a dependency from git or a folder, even under --ignore-scripts. */
function refusePrograms() {
  const refuse = () => {
    throw new Error("a dependency comes from git or a folder, and only a registry's packages are accepted");
  };
  Object.assign(childProcess.ChildProcess.prototype, { spawn: refuse });
  Object.assign(childProcess, { spawnSync: refuse, execSync: refuse, execFileSync: refuse });
}

/** npm fails where it cannot keep its downloads, as with a container's read-only home. */
function cacheOptions() {
  try {
    const usual = path.join(os.homedir(), ".npm");
    fs.accessSync(fs.existsSync(usual) ? usual : os.homedir(), fs.constants.W_OK);
    return [];
  } catch {
    return process.env.npm_config_cache || process.env.NPM_CONFIG_CACHE ? [] : ["--cache", `${os.tmpdir()}/npm`];
  }
}

/** @param {string} folder @param {...string} command */
function runNpm(folder, ...command) {
  const env = {
    ...process.env,
    PATH: `${path.dirname(process.execPath)}:${process.env.PATH}`,
    NODE_OPTIONS: `${process.env.NODE_OPTIONS ?? ""} --require ${JSON.stringify(__filename)}`,
    // A recent npm then does not even fetch these.
    npm_config_allow_git: "none",
    npm_config_allow_remote: process.env.npm_config_allow_remote || "none",
    npm_config_allow_file: "none",
    npm_config_allow_directory: "none",
  };
  // With --prefix, npm would look for the machine's settings in the folder too, and so miss its registry.
  const args = [...command, ...OPTIONS, ...cacheOptions()];
  const npm = childProcess.spawnSync("npm", args, { cwd: folder, env, encoding: "utf8" });
  if (npm.error && "code" in npm.error && npm.error.code === "ENOENT") fail("there is no npm on PATH", NO_INSTALLER);
  const lines = `${npm.error?.message ?? npm.stderr}`.split("\n").filter((line) => line && !CHATTER.test(line));
  // npm cannot tell such a registry's tarball from a dependency by URL, which is refused later either way.
  if (lines.some((line) => line.includes("EALLOWREMOTE"))) {
    lines.push("if your registry keeps its tarballs at another address, set npm_config_allow_remote=all");
  }
  const usage = lines.findIndex((line) => line.includes("Clean install a project"));
  const reason = lines.slice(0, usage < 0 ? 20 : Math.min(usage, 20)).join("\n");
  if (npm.status !== 0) fail(reason, reason.includes("EINTEGRITY") ? WRONG_HASH : 1);
  return npm.stdout;
}

/** npm leaves out an optional package whose hash is wrong, and succeeds. @param {string} folder @param {object} locked */
function checkLeftOut(folder, locked) {
  for (const [location, { name, version, integrity, os: systems, cpu }] of Object.entries(locked)) {
    const fits = (systems?.includes(process.platform) ?? true) && (cpu?.includes(process.arch) ?? true);
    if (!fits || !integrity?.startsWith("sha512-") || fs.existsSync(path.join(folder, location))) continue;
    const wanted = `${name ?? location.replace(/^.*node_modules\//, "")}@${version}`;
    const found = runNpm(folder, "view", wanted, "dist.integrity").trim();
    if (found.startsWith("sha512-") && !integrity.includes(found)) {
      fail(`the integrity of ${wanted} is ${found} in the registry, and not ${integrity}`, WRONG_HASH);
    }
  }
}

/** @param {string} folder */
function describe(folder) {
  const lock = path.join(folder, "package-lock.json");
  const { "": _, ...packages } = JSON.parse(fs.readFileSync(lock, "utf8")).packages;
  // They hold the registry's address, which may hold a password.
  for (const file of [lock, path.join(folder, "node_modules/.package-lock.json")]) fs.rmSync(file, { force: true });
  /** @type {Record<string, string>} */
  const versions = {};
  /** @type {string[]} */
  const skipped = [];
  for (const [location, entry] of Object.entries(packages)) {
    const name = location.replace(/^node_modules\//, "").replaceAll("/node_modules/", " > ");
    const needs = { ...entry.peerDependencies, ...entry.optionalDependencies, ...entry.dependencies };
    for (const [needed, range] of Object.entries(needs)) {
      const isElsewhere = /[:/]|^\.|\.(tgz|tar|tar\.gz)$/i.test(range.replace(/^npm:(@[^/]+\/)?/, ""));
      if (isElsewhere && !entry.inBundle && !packages[`${location}/node_modules/${needed}`]?.inBundle) {
        fail(`${name} needs ${needed} from a URL or a path, and only a registry's packages are accepted`);
      }
    }
    if (entry.link) fail(`${name} is a link to a folder, and only a registry's packages are accepted`);
    if (!fs.existsSync(path.join(folder, location))) continue;
    versions[name] = entry.version ?? "";
    if (entry.hasInstallScript) skipped.push(location.replace(/^.*node_modules\//, ""));
  }
  return { resolved: versions, skipped_scripts: skipped };
}

/** Has the host run the install scripts on a copy, in a sandbox. It does not answer if they fail. @param {Task} task @param {string[]} names */
function build({ folder, work }, names) {
  const out = path.join(work, "built");
  const what = [...new Set(names)].slice(0, 10).join(", ");
  fs.writeSync(HOST, `${JSON.stringify({ what, task: { folder }, read: [folder], out })}\n`);
  if (fs.readSync(HOST, Buffer.alloc(1)) === 0) fail("the build was not run");
  fs.rmSync(path.join(folder, "node_modules"), { recursive: true });
  fs.renameSync(out, path.join(folder, "node_modules"));
}

/** @typedef {Record<string, string>} Ranges */
/** What a `package.json` and its lock file ask for, cut down to names, versions and hashes. @typedef {{dependencies: Ranges, optional: string[], overrides: object, packages: object | null}} Lock */
/** @typedef {{folder: string, work: string, report: string, requirements: [string, string][], lock: Lock | null, build: boolean}} Task */

/** @param {Task} task @param {Ranges} wanted */
function writeManifest({ folder, lock }, wanted) {
  const only = (/** @type {boolean} */ optional) =>
    Object.fromEntries(Object.entries(wanted).filter(([name]) => Boolean(lock?.optional.includes(name)) === optional));
  const manifest = { dependencies: only(false), optionalDependencies: only(true) };
  const whole = { private: true, ...manifest, overrides: lock?.overrides };
  fs.writeFileSync(path.join(folder, "package.json"), JSON.stringify(whole));
  return manifest;
}

/**
 * The lock has settled every peer, though perhaps under `--legacy-peer-deps` or `--force`, which it does not record.
 * So npm is told only of the peers that it has, and of no ranges for them.
 * @param {Record<string, any>} packages
 */
function withSettledPeers(packages) {
  /** @param {string} from @param {string} name @returns {boolean} */
  const isFound = (from, name) =>
    path.join(from, "node_modules", name) in packages || (from !== "." && isFound(path.dirname(from), name));
  const settled = Object.entries(packages).map(([location, entry]) => {
    const peers = Object.keys(entry.peerDependencies).filter((name) => isFound(location, name));
    return [location, { ...entry, peerDependencies: Object.fromEntries(peers.map((name) => [name, "*"])) }];
  });
  return Object.fromEntries(settled);
}

function main() {
  /** @type {Task} */
  const task = JSON.parse(fs.readFileSync(process.argv[2], "utf8"));
  const { folder, lock } = task;
  const wanted = Object.fromEntries(task.requirements.map(([name, detail]) => [name, detail.slice(1) || "*"]));
  fs.writeSync(1, "handler-step with npm\n");
  if (lock?.packages) {
    // `npm ci` refuses a lock file that does not match, where `npm install` would choose other versions.
    const packages = { "": writeManifest(task, lock.dependencies), ...withSettledPeers(lock.packages) };
    fs.writeFileSync(path.join(folder, "package-lock.json"), JSON.stringify({ lockfileVersion: 3, packages }));
    runNpm(folder, "ci");
    checkLeftOut(folder, lock.packages);
  }
  const isLocked = (/** @type {string} */ name) => lock?.packages && (lock.dependencies[name] || "*") === wanted[name];
  if (!Object.keys(wanted).every((name) => lock && name in lock.dependencies && isLocked(name))) {
    writeManifest(task, wanted);
    runNpm(folder, "install");
  }
  const contents = { installer: "npm", ...describe(folder), modules: Object.keys(wanted) };
  if (task.build && contents.skipped_scripts.length) build(task, contents.skipped_scripts.splice(0));
  fs.writeFileSync(task.report, JSON.stringify(contents));
}

if (require.main === module) main();
else refusePrograms();
