// Parses a cell: a script that may also hold imports, exports, `await` and `!command` lines.
"use strict";

const { existsSync } = require("node:fs");
// The parser of Node's own console, which `--expose-internals` lets us load.
const ACORN = "internal/deps/acorn/acorn/dist/acorn";
const { Parser, getLineInfo, tokTypes } = require(ACORN);

const OPTIONS = { ecmaVersion: "latest", allowAwaitOutsideFunction: true, allowImportExportEverywhere: true };
const EXPRESSION_WORD = /^(async|await|class|delete|false|function|import|new|null|this|true|typeof|void)$/;
const NAME = /^[\p{ID_Start}_$][\p{ID_Continue}$]*/u;
// A name with one of these after it is never JavaScript.
const ARGUMENT = /^[ \t]+(?!in\b|instanceof\b)[\w"'$~@]/;

/** Whether the text after a statement's `!` is for the shell. @param {string} text @param {(name: string) => boolean} isDefined */
function isCommand(text, isDefined) {
  if (/^(\.\.?|~)\//.test(text)) return true;
  if (text[0] === "/") return existsSync(text.split(/\s/)[0]);
  const name = NAME.exec(text)?.[0];
  if (!name || EXPRESSION_WORD.test(name)) return false;
  const rest = text.slice(name.length);
  return isDefined(name) ? ARGUMENT.test(rest) : !/^([([]|\?\.|\.[\w$.]+\()/.test(rest);
}

class CellParser extends Parser {
  /** @param {any[]} given */
  parseStatement(...given) {
    return this.parseCommand() ?? super.parseStatement(...given);
  }

  parseCommand() {
    const { input, start } = this;
    if (this.type !== tokTypes.prefix || this.value !== "!" || this.currentVarScope() !== this.scopeStack[0]) return;
    if (input.slice(input.lastIndexOf("\n", start) + 1, start).trim()) return;
    const line = /** @type {string[]} */ (/^(\\\r?\n|.)*/.exec(input.slice(start + 1)))[0];
    if (!isCommand(line.trim(), (name) => this.isDefined(name))) return;
    const node = this.startNode();
    node.command = line.replaceAll("\r\n", "\n");
    this.pos = this.end = start + 1 + line.length;
    this.next();
    return this.finishNode(node, "Command");
  }

  /** @param {string} name */
  isDefined(name) {
    const hoisted = new RegExp(`\\b(var|function)[\\s*]+${name.replaceAll("$", "\\$")}(?![\\w$])`);
    /** @param {any} scope */
    const declares = (scope) => [...scope.var, ...scope.lexical].includes(name);
    return name in globalThis || this.scopeStack.some(declares) || hoisted.test(this.input);
  }
}

/** Gives the tree, and the text that its positions refer to. @param {string} code @returns {{source: string, tree: any}} */
function parseCell(code) {
  const text = code.replace(/^(\ufeff?)#!/, "$1//");
  // As in a console, braces around all of it are an object if they can be.
  if (/^(\s|\/\/.*\n)*\{/.test(text)) {
    const source = `(${text.replace(/\};\s*$/, "}")}\n)`;
    try {
      return { source, tree: CellParser.parse(source, OPTIONS) };
    } catch {
      // It is a block.
    }
  }
  try {
    return { source: text, tree: CellParser.parse(text, OPTIONS) };
  } catch (thrown) {
    const { message, pos } = /** @type {any} */ (thrown);
    if (pos === undefined) throw thrown;
    const problem = pos < text.length ? message.replace(/ \(\d+:\d+\)$/, "") : "Unexpected end of input";
    const { line } = getLineInfo(text, Math.min(pos, text.trimEnd().length));
    throw Object.assign(new SyntaxError(problem), { line });
  }
}

module.exports = { parseCell };
