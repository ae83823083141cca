// Reads the `exports` and `imports` tables of a package.json, for both runtimes.
"use strict";

/** Applies the conditions of an `exports` or `imports` target. @param {any} target @param {string} how @returns {string | undefined} */
function choose(target, how) {
  if (typeof target !== "object" || target === null) return target ?? undefined;
  const applies = (/** @type {string} */ key) => Array.isArray(target) || [how, "node", "default"].includes(key);
  const choices = Object.keys(target).filter(applies);
  return choices.map((key) => choose(target[key], how)).find(Boolean);
}

/** @param {Record<string, unknown>} table @param {string} name @param {string} how */
function lookUp(table, name, how) {
  if (Object.hasOwn(table, name)) return choose(table[name], how);
  const patterns = Object.keys(table).filter((key) => key.includes("*"));
  for (const pattern of patterns.sort((a, b) => b.indexOf("*") - a.indexOf("*") || b.length - a.length)) {
    const [before, after] = pattern.split("*");
    if (name.length >= pattern.length && name.startsWith(before) && name.endsWith(after)) {
      return choose(table[pattern], how)?.replaceAll("*", name.slice(before.length, name.length - after.length));
    }
  }
  return undefined;
}

module.exports = { lookUp };
