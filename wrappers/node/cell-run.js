// One cell, from the host's `run` to our `done`.
"use strict";

const { types } = require("node:util");
const vm = require("node:vm");
const { FORMAT, bundleOf, cut, jsonOf, writeBundle } = require("./cell-display.js");
const { describeError, sources } = require("./cell-errors.js");
const interrupts = require("./cell-interrupts.js");
const modules = require("./cell-modules.js");
const { parseCell } = require("./cell-parse.js");
const { LINK, rewriteCell } = require("./cell-rewrite.js");
const { Scope } = require("./cell-scope.js");
const { stringify } = require("./values.js");

const { Interrupted, interruptibly } = interrupts;
const { clearInterval, setImmediate, setInterval } = globalThis;
const POLL_MS = 20;
// How many polls in a row must find nothing left to wait for.
const HANGING_POLLS = 10;
const MAX_WARNINGS = 8;

/** @typedef {{code: string, count: number, env?: Record<string, string>, functions?: string[], structured?: boolean, limit: number}} Request */

/** Counts the timers, sockets, children and requests that are open. */
const countResources = () => /** @type {any} */ (process).getActiveResourcesInfo().length;

/** The cell that began last. @type {Cell | undefined} */
let latest;

class Cell {
  /** @param {Request} request @param {InstanceType<typeof import("./cell-channel.js").Host>} host */
  constructor(request, host) {
    this.request = request;
    this.host = host;
    this.file = `<cell-${request.count}>`;
    this.scope = new Scope();
    this.isOver = false;
    /** @type {Set<string>} */
    this.warnings = new Set();
    /** @type {import("./cell-display.js").Settings} */
    this.settings = {
      limit: request.limit,
      structured: Boolean(request.structured),
      warn: (text) => this.warnings.size < MAX_WARNINGS && this.warnings.add(cut(text, 200)),
    };
    /** @type {Set<import("node:child_process").ChildProcess>} */
    this.children = new Set();
    /** The line of the top-level pause that the cell is in. @type {number | undefined} */
    this.pausedAt = undefined;
    /** @type {{error: unknown, line: number} | undefined} */
    this.rejected = undefined;
    /** An uncaught error, which may have been all that could end the cell. @type {{error: unknown, polls: number} | undefined} */
    this.suspect = undefined;
    /** What `done` will say, from the cell's end until it is sent. @type {string | undefined} */
    this.members = undefined;
    this.resources = countResources();
    this.poller = setInterval(() => this.poll(), POLL_MS).unref();
    latest = this;
  }

  start() {
    interrupts.beginCell();
    try {
      this.setEnvironment();
      modules.refreshPackages();
      const { body, resumes } = this.compile();
      const running = interruptibly(() => {
        this.host.send(`{"started":${this.request.count}}`);
        return body(this.link());
      });
      this.conclude(running).catch((error) => this.fail(error));
      if (resumes || countResources() > this.resources)
        interrupts.watchCallbacks(() => latest?.fail(new Interrupted()));
    } catch (error) {
      this.fail(error);
    }
  }

  setEnvironment() {
    for (const [name, value] of Object.entries(this.request.env ?? {})) {
      const before = process.env[name];
      process.env[name] = value;
      this.scope.undo.push(() => {
        if (before === undefined) delete process.env[name];
        else process.env[name] = before;
      });
    }
  }

  compile() {
    sources.set(this.file, this.request.code);
    try {
      const { body, names, resumes, isStrict } = rewriteCell(parseCell(this.request.code));
      const head = `async (${LINK}) => {${isStrict ? '"use strict";' : ""}${this.scope.open(names)}`;
      const script = new vm.Script(`${head}\n${body}\n}`, { filename: this.file, lineOffset: -1 });
      return { body: script.runInThisContext(), resumes };
    } catch (error) {
      this.rejected = { error, line: /** @type {any} */ (error).line };
      const body = () => Promise.reject(error);
      return { body, resumes: false };
    }
  }

  /** What the rewritten code calls. */
  link() {
    /** @type {object | undefined} */
    let meta;
    return {
      scope: this.scope,
      import: modules.importModule,
      importNames: modules.importNames,
      shell: (/** @type {string} */ command) => modules.runCommand(command, this.children),
      wait: this.wait.bind(this),
      get meta() {
        meta ??= modules.importMeta();
        return meta;
      },
    };
  }

  /** A top-level pause, from which a cell that is over never returns. @param {number | undefined} line @param {unknown} awaited */
  async wait(line, awaited) {
    this.pausedAt = line;
    try {
      return await awaited;
    } catch (error) {
      if (line) this.rejected = { error, line };
      throw error;
    } finally {
      if (!this.isOver && interrupts.isInterrupted()) this.fail(new Interrupted());
      this.pausedAt = undefined;
      if (this.isOver) await new Promise(() => {});
    }
  }

  /** @param {Promise<[number, unknown] | undefined>} running */
  async conclude(running) {
    const [line, last] = (await running) ?? [];
    const value = await this.wait(line, last);
    if (value === undefined) return this.end("");
    const { settings } = this;
    const made = interruptibly(() => bundleOf(value, settings));
    const bundle = types.isPromise(made) ? await this.wait(undefined, made) : made;
    const members = interruptibly(() => {
      const json = settings.structured ? undefined : jsonOf(value, settings);
      const result = writeBundle(/** @type {any} */ (bundle), settings.limit * 0.7, settings);
      return `${json === undefined ? "" : `"value":${json},`}"result":${result}`;
    });
    this.end(members);
  }

  poll() {
    if (interrupts.isInterrupted()) return this.fail(new Interrupted());
    const { suspect } = this;
    if (!suspect) return;
    suspect.polls = countResources() > this.resources ? 0 : suspect.polls + 1;
    if (suspect.polls >= HANGING_POLLS) this.fail(suspect.error);
  }

  /** Prints an error that nothing caught. @param {unknown} error */
  uncaught(error) {
    const { traceback, line } = describeError(error, this.file);
    process.stderr.write(traceback.startsWith("Uncaught") ? traceback : `Uncaught ${traceback}`);
    if (line || !traceback.includes("<cell-")) this.suspect ??= { error, polls: 0 };
  }

  /** @param {unknown} thrown */
  fail(thrown) {
    if (this.isOver) return void this.finish();
    const interrupted = thrown instanceof Interrupted;
    const knownLine = this.rejected && this.rejected.error === thrown ? this.rejected.line : this.pausedAt;
    const error = describeError(thrown, this.file, knownLine);
    const { limit } = this.settings;
    // JSON may take six bytes for one character.
    if (Buffer.byteLength(stringify(error.message, FORMAT)) > limit * 0.7) {
      const fitsCut = Buffer.byteLength(stringify(cut(error.message, limit / 4), FORMAT)) <= limit * 0.7;
      error.message = cut(error.message, Math.floor(fitsCut ? limit / 4 : limit / 10));
    }
    error.traceback = cut(error.traceback, Math.floor(limit / 32));
    error.type = cut(error.type, 200);
    this.end(`"error":${stringify(error, FORMAT)}${interrupted ? ',"interrupted":true' : ""}`);
  }

  /** @param {string} members of the `done` message */
  end(members) {
    if (this.isOver) return;
    this.members = members;
    this.isOver = true;
    // One more turn of the loop, in which the cell's unhandled rejections are printed.
    setImmediate(() => this.finish());
  }

  finish() {
    if (this.members === undefined || !interrupts.endCell()) return;
    const { members, warnings } = this;
    this.members = undefined;
    clearInterval(this.poller);
    for (const child of this.children) child.kill("SIGKILL");
    this.children.clear();
    this.scope.close();
    const warned = warnings.size ? `"warnings":${stringify([...warnings], FORMAT)}` : "";
    const json = `{"done":{${[members, warned].filter(Boolean)}}}`;
    this.host.send(this.host.fits(json) ? json : `{"done":{${members}}}`);
  }
}

module.exports = { Cell };
