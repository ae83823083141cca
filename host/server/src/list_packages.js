// The handler behind Dify's list of dependencies: the operator's base packages.
"use strict";

const { existsSync, readFileSync } = require("node:fs");

exports.handler = () => {
  const folder = process.env.NODE_PATH?.split(":").at(-1);
  /** @param {string} name */
  const manifest = (name) => JSON.parse(readFileSync(`${folder}/${name}/package.json`, "utf8"));
  const names = folder && existsSync(`${folder}/../package.json`) ? Object.keys(manifest("..").dependencies ?? {}) : [];
  return { dependencies: names.map((name) => ({ name, version: manifest(name).version })) };
};
