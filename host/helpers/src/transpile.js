// Turns TypeScript into JavaScript that has each statement on the line where it was.

const { transform } = library("index.js");
const { parse } = library("parser/index.js");
const { IdentifierRole, isDeclaration } = library("parser/tokenizer/index.js");
const { TokenType } = library("parser/tokenizer/types.js");

const ACCESSES = [IdentifierRole.Access, IdentifierRole.ObjectShorthand];
const PARAMETER_MODIFIERS = [TokenType._public, TokenType._protected, TokenType._private, TokenType._readonly];
const VALUE_KEYWORDS = ["const", "let", "var", "function", "class", "enum", "async", "abstract"];
/** What a module lacks, and code that was written for tsc's CommonJS output expects. */
const COMMONJS_NAMES = {
  __dirname: "const __dirname = import.meta.dirname;",
  __filename: "const __filename = import.meta.filename;",
  require:
    'import { createRequire as __makeRequire } from "node:module"; const require = __makeRequire(import.meta.url);',
};

/** @typedef {{message: string, line: number, hint?: string}} Problem */
/** @typedef {{word: string, start: number, type: number, isType: boolean, identifierRole: number | null}} Token */

/** @param {string} text @param {Token} token */
const lineOf = (text, token) => text.slice(0, token.start).split("\n").length;

/** Sucrase takes every namespace for types, and would drop its code without a word. @param {string} text @param {Token[]} tokens @returns {Problem | undefined} */
function findNamespaceWithCode(text, tokens) {
  const word = (/** @type {number} */ at) => tokens[at]?.word ?? "";
  /** For each open brace, whether the code within runs: true in a namespace, and false where it is only declared. @type {(boolean | undefined)[]} */
  const blocks = [];
  /** @type {boolean | undefined} */
  let next;
  for (let at = 0; at < tokens.length; at++) {
    const opensNamespace = ["namespace", "module"].includes(word(at)) && ["{", "."].includes(word(at + 2));
    if (opensNamespace && tokens[at].isType) next = word(at - 1) !== "declare" && !blocks.includes(false);
    else if (word(at) === "declare" && ["module", "global"].includes(word(at + 1))) next = false;
    else if (word(at) === "{" || word(at) === "${") {
      blocks.push(next);
      next = undefined;
    } else if (word(at) === "}") blocks.pop();
    else if (blocks.at(-1) && VALUE_KEYWORDS.includes(word(at)) && word(at - 1) !== "declare") {
      const line = lineOf(text, tokens[at]);
      return { message: "a namespace that holds code is not supported", line, hint: "move the code to a module" };
    }
  }
  return undefined;
}

/** The tokens of a text, each with its word. @param {string} text @returns {Token[]} */
function tokensOf(text) {
  const { tokens } = parse(text, false, true, false);
  return tokens.map((/** @type {any} */ token) => Object.assign(token, { word: text.slice(token.start, token.end) }));
}

/** Whether `import x =` starts here, which is no import of an ES module. @param {Token[]} tokens @param {number} at */
const isImportEquals = (tokens, at) => tokens[at]?.type === TokenType._import && tokens[at + 2]?.word === "=";

/** Whether the code uses a variable that it does not declare. @param {Token[]} tokens @param {string} name */
function lacks(tokens, name) {
  const uses = tokens.filter((token, at) => token.word === name && !token.isType && tokens[at - 1]?.word !== "typeof");
  const isAccess = (/** @type {Token} */ token) => ACCESSES.includes(token.identifierRole);
  const isImported = tokens.some(({ word }, at) => word === name && isImportEquals(tokens, at - 3));
  return (isImported || uses.some(isAccess)) && !uses.some((token) => isDeclaration(token));
}

/** @param {Token[]} tokens */
const isModule = (tokens) =>
  tokens.some(
    ({ type }, at) =>
      type === TokenType._export ||
      (type === TokenType._import && !["(", "."].includes(tokens[at + 1]?.word) && !isImportEquals(tokens, at)),
  );

/** @param {Token[]} tokens */
const assignsExports = (tokens) =>
  tokens.some(({ type, isType }, at) => type === TokenType._export && !isType && tokens[at + 1]?.word === "=");

/** @param {Token[]} tokens */
const usesImportMeta = (tokens) => tokens.some(({ word }, at) => word === "import" && tokens[at + 2]?.word === "meta");

/**
 * Before ES2022, tsc set fields in the constructor, after its parameter properties, and left out those with no value.
 * Code that shows these signs may count on that. Private names would be set too early then.
 * @param {Token[]} tokens
 */
function needsAssignedFields(tokens) {
  const isSign = (/** @type {Token} */ { word, type }, /** @type {number} */ at) =>
    (word === "!" && tokens[at + 1]?.word === ":") ||
    (PARAMETER_MODIFIERS.includes(type) && ["(", ","].includes(tokens[at - 1]?.word));
  return tokens.some(isSign) && !tokens.some(({ word }) => word === "#");
}

/** Sucrase takes every member of an enum that is no plain text for a number, and so maps its value back to its name. @param {string} code */
const withoutReversedTexts = (code) =>
  code.replace(
    /; ([\w$]+)\[\1\["([\w$]+)"\] = \2\] = "\2";/g,
    '; $1["$2"] = $2; if (typeof $2 !== "string") $1[$2] = "$2";',
  );

/** @param {string} text @param {boolean} mustBeCommonJs @param {boolean} isCell @returns {{code: string} | Problem} */
function transpile(text, mustBeCommonJs, isCell) {
  const tokens = tokensOf(text);
  const decorator = tokens.find(({ word }) => word === "@");
  if (decorator) {
    const hint = "compile the project with tsc, and run the JavaScript";
    return { message: "decorators are not supported", line: lineOf(text, decorator), hint };
  }
  const usesExports = assignsExports(tokens) || ["module", "exports"].some((name) => lacks(tokens, name));
  const isForCommonJs = usesExports && !usesImportMeta(tokens);
  const commonjs = mustBeCommonJs || (isForCommonJs && !isCell);
  const { code } = transform(text, {
    transforms: commonjs ? ["typescript", "imports"] : ["typescript"],
    disableESTransforms: !needsAssignedFields(tokens),
    preserveDynamicImport: true,
    // A later cell may use them.
    keepUnusedImports: isCell,
  });
  const names = commonjs || isCell || !isModule(tokens) ? [] : Object.entries(COMMONJS_NAMES);
  const added = names.flatMap(([name, declaration]) => (lacks(tokens, name) ? declaration : []));
  const hasEnum = tokens.some(({ type }) => type === TokenType._enum);
  return (
    findNamespaceWithCode(text, tokens) ?? { code: added.join(" ") + (hasEnum ? withoutReversedTexts(code) : code) }
  );
}

/** @param {{text: string, commonjs: boolean, isCell?: boolean}} input @returns {{code: string} | Problem} */
exports.handler = (input) => {
  const text = input.text
    .replace(/^\ufeff/, "")
    .replace(/^#!/, "//")
    .replace(/\r\n?/g, "\n");
  try {
    return transpile(text, input.commonjs, input.isCell ?? false);
  } catch (thrown) {
    const { message, loc } = /** @type {Error & {loc?: {line: number}}} */ (thrown);
    if (!loc) throw thrown;
    return { message: message.replace(/ \(\d+:\d+\)$/, ""), line: loc.line };
  }
};
