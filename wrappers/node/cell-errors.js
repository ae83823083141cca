// Describes what a cell threw, with the source lines of this cell and earlier ones.
"use strict";

const { inspect } = require("node:util");
const { cut } = require("./cell-display.js");
const { LINE_BREAK } = require("./cell-rewrite.js");
const { causes, framesOf, isError, syntaxHeading, typeOf } = require("./errors.js");

const MAX_LINE = 500;
const MAX_MESSAGE = 4000;
const MAX_TRACEBACK = 32000;
const POSITION = /(<cell-\d+>):(\d+)(:\d+)?/;
/** @type {any} */
const ORIGIN = { ownFile: __filename };

/** Each cell's code by its file name. @type {Map<string, string>} */
const sources = new Map();

/** A frame in a cell gains its source line, and loses its column, which rewriting has moved. @param {string} frame */
function withSource(frame) {
  const [position, file, line] = POSITION.exec(frame) ?? [];
  const text = file && sources.get(file)?.split(LINE_BREAK)[Number(line) - 1];
  if (!position || text === undefined) return frame;
  return `${frame.replace(position, `${file}:${line}`)}\n      ${cut(text.trim(), MAX_LINE)}`;
}

/** @param {any} error @returns {string[]} */
function userFrames(error) {
  const heading = error.name === "SyntaxError" && syntaxHeading(error);
  const frames = framesOf(error, ORIGIN).filter((frame) => !/node:(vm|internal\/(vm|modules|deps\/acorn))/.test(frame));
  return heading && !heading[1].startsWith("node:") ? [`    at ${heading[1]}:${heading[2]}`, ...frames] : frames;
}

/**
 * @param {any} thrown @param {string} file the running cell's
 * @param {number} [knownLine] where the cell was, for an error whose stack does not say
 * @returns {{type: string, message: string, line?: number, traceback: string}}
 */
function describeError(thrown, file, knownLine) {
  const known = knownLine ? [`    at ${file}:${knownLine}`] : [];
  try {
    if (!isError(thrown)) {
      const message = typeof thrown === "string" ? thrown : inspect(thrown);
      const traceback = [`Uncaught ${cut(message, MAX_MESSAGE)}`, ...known.map(withSource), ""].join("\n");
      return { type: "Error", message, line: knownLine, traceback };
    }
    const chain = causes(thrown);
    const stacks = chain.map(userFrames);
    const own = stacks[0].map((frame) => POSITION.exec(frame)).find((found) => found?.[1] === file);
    if (!own) stacks[0].push(...known);
    const parts = chain.map((each, i) =>
      [`${typeOf(each)}: ${cut(`${each.message}`, MAX_MESSAGE)}`, ...stacks[i].map(withSource)].join("\n"),
    );
    const traceback = `${cut(parts.join("\nCaused by: "), MAX_TRACEBACK)}\n`;
    return { type: typeOf(thrown), message: `${thrown.message}`, line: own ? Number(own[2]) : knownLine, traceback };
  } catch {
    const message = "the error's text could not be made";
    return { type: "Error", message, line: knownLine, traceback: `Error: ${message}\n` };
  }
}

module.exports = { describeError, sources };
