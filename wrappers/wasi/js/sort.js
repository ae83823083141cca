// Sorting with a comparator. Common ones, such as `a > b ? 1 : -1`, never answer 0, which leaves the order of ties to the
// engine. Node only ever asks whether a later item goes before an earlier one, so this does the same.
"use strict";

const { define } = require("./host.js");

const { sort: nativeSort, toSorted: nativeToSorted } = /** @type {any} */ (Array.prototype);

/** A merge sort, which may give back `items` itself. @param {unknown[]} items @param {(a: any, b: any) => number} compare */
function merged(items, compare) {
  const count = items.length;
  let [from, to] = [items, items.slice()];
  for (let width = 1; width < count; width *= 2) {
    for (let at = 0; at < count; ) {
      const middle = Math.min(at + width, count);
      const end = Math.min(middle + width, count);
      let left = at;
      let right = middle;
      while (left < middle && right < end)
        to[at++] = compare(from[right], from[left]) < 0 ? from[right++] : from[left++];
      while (left < middle) to[at++] = from[left++];
      while (right < end) to[at++] = from[right++];
    }
    [from, to] = [to, from];
  }
  return from;
}

/** @param {unknown[]} array @param {any} compare */
function sortInPlace(array, compare) {
  // `undefined` and holes go last, unseen by the comparator.
  const items = Array.prototype.includes.call(array, undefined) ? [] : [...array];
  if (!items.length) return nativeSort.call(array, compare);
  const sorted = merged(items, compare);
  for (let at = 0; at < sorted.length; at++) array[at] = sorted[at];
  return array;
}

function install() {
  define(Array.prototype, {
    /** @this {unknown} @param {unknown} compare */
    sort(compare) {
      const isOurs = typeof compare === "function" && Array.isArray(this);
      return isOurs ? sortInPlace(this, compare) : nativeSort.call(this, compare);
    },
    /** @this {ArrayLike<unknown>} @param {unknown} compare */
    toSorted(compare) {
      const isOurs = typeof compare === "function" && Array.isArray(this);
      return isOurs ? sortInPlace([...this], compare) : nativeToSorted.call(this, compare);
    },
  });
}

module.exports = { install };
