// QuickJS has no locale data, and its locale methods would quietly answer as the plain ones do.
"use strict";

const { define } = require("./host.js");
const { lacking, unsupported } = require("./unsupported.js");

/** The order of ASCII in Unicode's root collation. Letters come last, and their case only breaks ties. */
const ORDER = "\t\n\v\f\r _-,;:!?.'\"()[]{}@*/\\&#%`^+<=>|~$0123456789abcdefghijklmnopqrstuvwxyz";
const ORDERED = /^[\t-\r -~]*$/;

/** @param {unknown} locales */
const isDefault = (locales) => locales === undefined || locales === "en" || locales === "en-US";

/** @param {string} left @param {string} right */
function compareAscii(left, right) {
  const [a, b] = [left.toLowerCase(), right.toLowerCase()];
  for (let at = 0; at < a.length && at < b.length; at++) {
    if (a[at] !== b[at]) return Math.sign(ORDER.indexOf(a[at]) - ORDER.indexOf(b[at]));
  }
  if (a.length !== b.length) return Math.sign(a.length - b.length);
  // Lower case sorts first, and has the higher code.
  return Number(left < right) - Number(left > right);
}

function install() {
  lacking(Number.prototype, "Number's ", "toLocaleString");
  lacking(BigInt.prototype, "BigInt's ", "toLocaleString");
  lacking(Date.prototype, "Date's ", "toLocaleString toLocaleDateString toLocaleTimeString");
  define(String.prototype, {
    /** @param {unknown} other @param {unknown} locales @param {unknown} options */
    localeCompare(other, locales, options) {
      const [left, right] = [`${this}`, `${other}`];
      if (!isDefault(locales) || options !== undefined) throw unsupported("localeCompare with a locale or options");
      if (left === right) return 0;
      if (!ORDERED.test(left + right)) throw unsupported("localeCompare of text beyond ASCII");
      return compareAscii(left, right);
    },
    /** @param {unknown} locales */
    toLocaleLowerCase(locales) {
      if (!isDefault(locales)) throw unsupported("toLocaleLowerCase with a locale");
      return `${this}`.toLowerCase();
    },
    /** @param {unknown} locales */
    toLocaleUpperCase(locales) {
      if (!isDefault(locales)) throw unsupported("toLocaleUpperCase with a locale");
      return `${this}`.toUpperCase();
    },
  });
  for (const name of /** @type {const} */ (["toString", "toTimeString"])) {
    const plain = Date.prototype[name];
    define(Date.prototype, {
      /** @this {Date} */
      [name]() {
        return plain.call(this).replace(/GMT\+0000$/, "$& (Coordinated Universal Time)");
      },
    });
  }
}

module.exports = { install };
