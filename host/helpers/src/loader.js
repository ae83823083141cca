// A `require` for the files of a library that the build script has joined into one source.
"use strict";

/** @param {Record<string, (module: object, exports: object, require: (name: string) => unknown) => void>} files */
module.exports = (files) => {
  /** @type {Map<string, {exports: object}>} */
  const loaded = new Map();
  // Sucrase's check of its options is left out, as the options are always the same.
  const leftOut = { validateOptions() {} };

  /** @param {string} from @param {string} specifier @returns {unknown} */
  function load(from, specifier) {
    const parts = from.split("/").slice(0, -1);
    for (const part of specifier.split("/")) {
      if (part === "..") parts.pop();
      else if (part !== "." && part !== "") parts.push(part);
    }
    const stem = parts.join("/");
    const name = [stem, `${stem}.js`, [...parts, "index.js"].join("/")].find((each) => Object.hasOwn(files, each));
    if (name === undefined) return leftOut;
    if (!loaded.has(name)) {
      const file = { exports: {} };
      loaded.set(name, file);
      files[name](file, file.exports, (inner) => load(name, inner));
    }
    return loaded.get(name)?.exports;
  }

  return (/** @type {string} */ name) => load("", name);
};
