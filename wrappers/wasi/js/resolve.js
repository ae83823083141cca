// Finds the file that `require` or `import` names, by Node's rules.
"use strict";

const { lookUp } = require("../../node/targets.js");
const { otherSpellings } = require("../../node/typescript.js");
const { fs } = require("./fs.js");
const { coded } = require("./host.js");
const { path } = require("./path.js");
const { process } = require("./process.js");
const { fileURLToPath } = require("./url.js");

const { readFileSync, realpathSync, statSync } = fs;
const EXTENSIONS = ["", ".js", ".json", ".node"];

/** @param {string} file */
const isFile = (file) => statSync(file, { throwIfNoEntry: false })?.isFile() ?? false;

/** @param {string} file @returns {string} */
const readSource = (file) => readFileSync(file, "utf8").replace(/^\ufeff/, "");

/** @param {string} folder */
const manifestOf = (folder) =>
  isFile(`${folder}/package.json`) ? JSON.parse(readSource(`${folder}/package.json`)) : {};

/** @param {string} folder @returns {string[]} */
const ancestors = (folder) => (folder === "/" ? [folder] : [folder, ...ancestors(path.dirname(folder))]);

/** @param {string} base */
function findFile(base) {
  const withExtension = (/** @type {string} */ stem) => EXTENSIONS.map((extension) => stem + extension).find(isFile);
  const inMain = (/** @type {unknown} */ main) =>
    typeof main === "string"
      ? (withExtension(path.join(base, main)) ?? withExtension(`${base}/${main}/index`))
      : undefined;
  return withExtension(base) ?? inMain(manifestOf(base).main) ?? withExtension(`${base}/index`);
}

/** @param {string} specifier @param {string} folder @param {string} how */
function findInPackages(specifier, folder, how) {
  const [, name, rest] = /^((?:@[^/]*\/)?[^/]*)(.*)$/s.exec(specifier) ?? [];
  const given = `${process.env.NODE_PATH ?? ""}`.split(":").filter(Boolean);
  for (const packages of [...ancestors(folder).map((each) => path.join(each, "node_modules")), ...given]) {
    const root = path.resolve(packages, name);
    const { exports } = manifestOf(root);
    if (exports) {
      const target = lookUp(Object.keys(exports)[0]?.startsWith(".") ? exports : { ".": exports }, `.${rest}`, how);
      if (target) return findFile(path.join(root, target));
      throw coded(Error, "ERR_PACKAGE_PATH_NOT_EXPORTED", `Package subpath '.${rest}' is not exported by ${name}`);
    }
    const found = findFile(root + rest);
    if (found) return found;
  }
  return undefined;
}

/** @param {string} specifier @param {string} folder @param {string} how @returns {string | undefined} */
function find(specifier, folder, how) {
  if (specifier.startsWith("file:")) return findFile(fileURLToPath(specifier));
  if (/^(\/|\.\.?(\/|$))/.test(specifier)) {
    const named = path.resolve(folder, specifier);
    // Every look at the disk is slow here, so `x.ts` comes before the unlikely `x.js.js`.
    const others = otherSpellings(named);
    return (
      (others.length === 1 ? [named, ...others].find(isFile) : undefined) ?? findFile(named) ?? others.find(isFile)
    );
  }
  if (!specifier.startsWith("#")) return findInPackages(specifier, folder, how);
  const root = ancestors(folder).find((each) => isFile(`${each}/package.json`));
  const target = root && lookUp(manifestOf(root).imports ?? {}, specifier, how);
  return root && target ? find(target, root, how) : undefined;
}

/** @param {string} specifier @param {string} importer an absolute path @param {"require" | "import"} how @returns {string} */
function resolveFile(specifier, importer, how) {
  const found = find(specifier, path.dirname(importer), how);
  if (found) return realpathSync(found);
  throw coded(
    Error,
    how === "import" ? "ERR_MODULE_NOT_FOUND" : "MODULE_NOT_FOUND",
    `Cannot find module '${specifier}'`,
  );
}

module.exports = { readSource, resolveFile };
