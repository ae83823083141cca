// Describes this interpreter to the host: a mark, then a line of JSON.
"use strict";

const fs = require("fs");
const path = require("path");

const OLDEST = 18;
// What lies beside an installation's code and is no user's data.
const PREFIX_PARTS = ["bin", "lib", "ssl", "share/icu"];

if (Number.parseInt(process.versions.node, 10) < OLDEST) {
  console.error(`Node ${process.versions.node} is too old: the oldest supported is ${OLDEST}`);
  process.exit(1);
}
const folder = path.dirname(process.execPath);
const installation = path.basename(folder) === "bin" ? PREFIX_PARTS.map((part) => path.join(folder, "..", part)) : [];
const libraries = fs.readFileSync("/proc/self/maps", "utf8").match(/\/.*\.so[.\d]*$/gm) || [];
const readable = new Set([...installation, ...libraries.map((library) => path.dirname(library))]);
const facts = {
  program: process.execPath,
  version: `Node ${process.versions.node}`,
  readable: [...readable].filter((entry) => fs.existsSync(entry)),
};
console.log(`\nhandler-probe ${JSON.stringify(facts)}`);
