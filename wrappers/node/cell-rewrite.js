// Turns a cell into the body of an async function, line for line. Its declarations become assignments to globals.
"use strict";

const { stringify } = JSON;

/** What the rewritten code calls its link to the interpreter. */
const LINK = "$cell$";
const LINE_BREAK = /\r\n|[\n\r\u2028\u2029]/g;
const OWN_SCOPE = /^(Function(Declaration|Expression)|ArrowFunctionExpression|StaticBlock)$/;

/** @typedef {"var" | "let" | "const" | "function"} Kind */

/** The names that a pattern binds. @param {any} node @returns {string[]} */
function namesIn(node) {
  if (!node) return [];
  if (node.type === "Identifier") return [node.name];
  return (node.properties ?? node.elements ?? [node.value ?? node.left ?? node.argument]).flatMap(namesIn);
}

class Rewriter {
  /** @param {string} source */
  constructor(source) {
    this.source = source;
    /** @type {{start: number, end: number, text: string}[]} */
    this.edits = [];
    /** @type {Map<string, Kind>} */
    this.names = new Map();
    this.counted = { position: 0, line: 1 };
    /** Whether any of the user's code may run after the cell's first pause. */
    this.resumes = false;
  }

  /** @param {number} start @param {number} end @param {string} text */
  replace(start, end, text) {
    this.edits.push({ start, end, text: text + "\n".repeat(this.breaks(start, end)) });
  }

  /** @param {number} position @param {string} text */
  insert(position, text) {
    this.replace(position, position, text);
  }

  /** @param {number} start @param {number} end */
  breaks(start, end) {
    return this.source.slice(start, end).match(LINE_BREAK)?.length ?? 0;
  }

  /** @param {any} node */
  lineOf({ start }) {
    const { position, line } = start < this.counted.position ? { position: 0, line: 1 } : this.counted;
    this.counted = { position: start, line: line + this.breaks(position, start) };
    return this.counted.line;
  }

  /** Ends a statement with `text` and one semicolon. @param {any} node @param {string} text */
  close(node, text) {
    this.replace(this.source[node.end - 1] === ";" ? node.end - 1 : node.end, node.end, `${text};`);
  }

  /** @param {any} node @param {string} promise */
  awaited(node, promise) {
    return `await ${LINK}.wait(${this.lineOf(node)}, ${promise})`;
  }

  /** @param {string} name @param {Kind} kind */
  declare(name, kind) {
    if (this.names.get(name) !== "function") this.names.set(name, kind);
  }

  /** A statement at the top of the cell. @param {any} node @param {boolean} isLast */
  statement(node, isLast) {
    if (node.type === "ImportDeclaration" || node.source) return this.import(node);
    if (node.type.startsWith("Export")) return this.export(node, isLast);
    if (node.type === "VariableDeclaration" && !node.kind.includes("using")) return this.variables(node);
    if (node.type === "FunctionDeclaration") this.declare(node.id.name, "function");
    if (node.type === "ClassDeclaration") {
      this.declare(node.id.name, "let");
      this.insert(node.start, `${node.id.name} = `);
      this.visit(node, false);
      return this.insert(node.end, ";");
    }
    if (node.type !== "ExpressionStatement" || !isLast) return this.visit(node, false);
    this.insert(node.start, `return [${this.lineOf(node)}, (`);
    this.visit(node, false);
    this.close(node, ")]");
  }

  /** @param {any} node */
  import(node) {
    const specifiers = node.type === "ImportDeclaration" ? node.specifiers : [];
    const wanted = [];
    const targets = [];
    for (const { type, imported, local } of specifiers) {
      this.declare(local.name, "const");
      wanted.push(type === "ImportNamespaceSpecifier" ? null : (imported?.name ?? imported?.value ?? "default"));
      targets.push(local.name);
    }
    const attributes = Object.fromEntries(
      (node.attributes ?? []).map((/** @type {any} */ { key, value }) => [key.name ?? key.value, value.value]),
    );
    const loading = `${LINK}.importNames(...${stringify([node.source.value, attributes, wanted])})`;
    this.replace(node.start, node.end, `void ([${targets}] = ${this.awaited(node, loading)});`);
    this.resumes = true;
  }

  /** @param {any} node @param {boolean} isLast @returns {void} */
  export(node, isLast) {
    const { declaration } = node;
    if (!declaration) return this.replace(node.start, node.end, ";");
    if (declaration.type === "VariableDeclaration" || (declaration.type.endsWith("Declaration") && declaration.id)) {
      this.replace(node.start, declaration.start, ";");
      return this.statement(declaration, false);
    }
    const keywords = /** @type {string[]} */ (/^export.*?default/s.exec(this.source.slice(node.start)))[0];
    this.replace(node.start, node.start + keywords.length, `${isLast ? "return" : "void"} [${this.lineOf(node)}, (`);
    this.visit(declaration, false);
    this.close(node, ")]");
  }

  /** @param {any} node @param {any} [parent] */
  variables(node, parent) {
    const isTarget = parent?.left === node;
    this.replace(node.start, node.start + node.kind.length, isTarget ? "" : "void (");
    for (const each of node.declarations) {
      for (const name of namesIn(each.id)) this.declare(name, node.kind);
      this.visit(each, false);
      if (!each.init && node.kind === "let") this.insert(each.end, " = void 0");
    }
    if (parent?.init === node) this.insert(node.end, ")");
    else if (!isTarget) this.close(node, ")");
  }

  /** @param {any} node @param {boolean} inFunction @param {any} [parent] @returns {void} */
  visit(node, inFunction, parent) {
    const { type, start, end } = node;
    if (type === "VariableDeclaration" && node.kind === "var" && !inFunction) return this.variables(node, parent);
    if (type === "MetaProperty" && node.meta.name === "import") return this.replace(start, end, `${LINK}.meta`);
    if (type === "Command") {
      return this.replace(start, end, `${this.awaited(node, `${LINK}.shell(${stringify(node.command)})`)};`);
    }
    if (type === "ImportExpression") this.insert(start, `${LINK}.`);
    if (type === "AwaitExpression" || node.await || node.property?.name === "then") this.resumes = true;
    // These pauses are where an interrupted cell is kept from going on.
    const pauses = type === "AwaitExpression" && !inFunction;
    if (pauses) this.insert(start + "await".length, ` ${LINK}.wait(${this.lineOf(node)}, `);
    for (const key in node) {
      const loops = key === "body" && node.await && !inFunction;
      if (loops) this.insert(node.body.start, `{ ${this.awaited(node, "0")}; `);
      for (const child of Array.isArray(node[key]) ? node[key] : [node[key]]) {
        if (typeof child?.type === "string") this.visit(child, inFunction || OWN_SCOPE.test(type), node);
      }
      if (loops) this.insert(end, "}");
    }
    if (pauses) this.insert(end, ")");
  }

  text() {
    let text = "";
    let copied = 0;
    for (const edit of this.edits.sort((a, b) => a.start - b.start || a.end - b.end)) {
      text += this.source.slice(copied, edit.start) + edit.text;
      copied = edit.end;
    }
    return text + this.source.slice(copied);
  }
}

/** If the cell ends in an expression, the body returns its line and its value. @param {{source: string, tree: any}} parsed */
function rewriteCell({ source, tree }) {
  const rewriter = new Rewriter(source);
  /** @type {any[]} */
  const statements = tree.body.filter((/** @type {any} */ node) => node.type !== "EmptyStatement");
  for (const node of statements) rewriter.statement(node, node === statements.at(-1));
  const isStrict = statements.some((node) => node.directive === "use strict");
  return { body: rewriter.text(), names: rewriter.names, resumes: rewriter.resumes, isStrict };
}

module.exports = { LINE_BREAK, LINK, rewriteCell };
