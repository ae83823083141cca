// Runs packages' install scripts on a copy of their folder. It runs in a sandbox, as the packages' own code does here.
// The argument is the task as JSON. It leaves their `node_modules` as `out`.
"use strict";

const { spawnSync } = require("node:child_process");
const fs = require("node:fs");
const path = require("node:path");

const OPTIONS = ["--offline", "--foreground-scripts", "--no-audit", "--no-update-notifier", "--no-color"];
const CHATTER = /^npm (error|ERR!) (A complete log|\s*\/.*_logs)/;

/** @type {{folder: string}} */
const { folder } = JSON.parse(process.argv[2]);
fs.cpSync(folder, "project", { recursive: true });

// With the headers that came with Node, node-gyp has nothing to download.
const prefix = path.resolve(process.execPath, "../..");
const headers = fs.existsSync(path.join(prefix, "include/node/node.h")) ? { npm_config_nodedir: prefix } : {};
const env = { ...process.env, ...headers, JOBS: "max", npm_config_loglevel: "error" };
const npm = spawnSync("sh", ["-c", 'exec npm rebuild "$@" 2>&1', "sh", ...OPTIONS], {
  cwd: "project",
  env,
  encoding: "utf8",
  maxBuffer: 1 << 30,
});
if (npm.status !== 0) {
  const lines = `${npm.error?.message ?? npm.stdout}`.split("\n").filter((line) => !CHATTER.test(line));
  // node-gyp ends with a stack and its own versions, which would crowd out the compiler's words.
  fs.writeSync(
    1,
    `${lines
      .filter((line) => !/^gyp ERR! (stack\s+at |System|cwd|node|command)/.test(line))
      .slice(-100)
      .join("\n")}\n`,
  );
  process.exit(1);
}
fs.rmSync("project/node_modules/.bin", { recursive: true, force: true });
fs.renameSync("project/node_modules", "out");
