// Describes a handler by the schemas that it exports, and checks its input against one, for both runtimes.
"use strict";

const { LoadError } = require("./load.js");
const { parametersOf } = require("./parameters.js");

/** @typedef {import("./load.js").Entry} Entry */

const NAMES = { input: ["inputSchema", "input_schema"], output: ["outputSchema", "output_schema"] };
/** A JSON Schema that says anything has one of these at its top. */
const KEYWORDS = "$ref $schema allOf anyOf const enum items not oneOf properties required type".split(" ");

/** The function's own property comes first, so that a file can have several entries. @param {Entry} entry @param {string[]} names @returns {any} */
function exportedAs({ fn, exported }, names) {
  const values = [fn, exported, exported?.default].flatMap((owner) => names.map((name) => owner?.[name]));
  return values.find((value) => value !== undefined && value !== null);
}

/** A schema that checks values by itself, as zod's and those of every Standard Schema library do. @param {any} schema */
const checksItself = (schema) => Boolean(schema["~standard"]) || typeof schema.safeParseAsync === "function";

/** @param {Entry} entry */
function schemaOfParameters({ fn }) {
  const parameters = parametersOf(fn);
  if (!parameters || parameters.some((each) => each.isRest || !each.name)) return undefined;
  const members = parameters.filter(({ name, fallback }) => fallback || !["context", "ctx"].includes(name));
  const properties = Object.fromEntries(members.map(({ name }) => [name, {}]));
  const required = members.filter(({ fallback }) => !fallback).map(({ name }) => name);
  return { type: "object", properties, required, additionalProperties: false };
}

/** @param {any} value */
function isSchema(value) {
  if (checksItself(value)) return true;
  if (typeof value !== "object" || ![Object.prototype, null].includes(Object.getPrototypeOf(value))) return false;
  // An object of zod schemas would pass for a JSON Schema that allows anything.
  const isBareShape = Object.values(value).some((member) => member && checksItself(member));
  return !isBareShape && (Object.keys(value).length === 0 || KEYWORDS.some((keyword) => keyword in value));
}

/** @param {Entry} entry @param {"input" | "output"} side */
function schemaOf(entry, side) {
  const schema = exportedAs(entry, NAMES[side]);
  if (schema !== undefined && !isSchema(schema)) {
    const message = `the exported ${side} schema is neither a JSON Schema nor a Standard Schema, such as zod's`;
    throw new LoadError(message, { hint: 'write `z.object({ … })`, or `{ type: "object", properties: { … } }`' });
  }
  if (schema !== undefined || side === "output") return schema;
  // Programs use this name for other things too.
  const other = exportedAs(entry, ["schema"]);
  if (other !== undefined && isSchema(other)) return other;
  return entry.style === "named" ? schemaOfParameters(entry) : undefined;
}

/** @param {any} schema @param {"input" | "output"} side @param {(name: string) => any} load the handler's own `require` */
function toJsonSchema(schema, side, load) {
  if (!checksItself(schema)) return schema;
  const options = { io: side, unrepresentable: "any" };
  const standard = schema["~standard"]?.jsonSchema;
  if (standard) return standard[side]({ target: "draft-2020-12", libraryOptions: options });
  if (schema._zod) return load("zod/v4/core").toJSONSchema(schema, options);
  if (!schema._def) throw new Error("its library gives no JSON Schema");
  try {
    return load("zod-to-json-schema").zodToJsonSchema(schema);
  } catch {
    throw new Error("zod 3 needs the package zod-to-json-schema for that");
  }
}

/** The comment before the function's declaration, without its tags. @param {string} source @param {string} name */
function commentOf(source, name) {
  const declaration =
    "(export\\s+(default\\s+)?)?(async\\s+)?(function[\\s*]+|(const|let|var)\\s+|(module\\.)?exports\\.)";
  const named = source.search(new RegExp(`^[ \\t]*${declaration}${name.replaceAll("$", "\\$")}(?![\\w$])`, "m"));
  const start = named < 0 && name === "handler" ? source.search(/^(export default|module\.exports =) /m) : named;
  const before = source.slice(0, Math.max(start, 0)).trimEnd();
  const opening = before.endsWith("*/") ? before.lastIndexOf("/**") : -1;
  const comment = before.slice(opening + 3, -2);
  if (opening < 0 || comment.includes("*/")) return "";
  return comment
    .replace(/^[ \t]*\*? ?/gm, "")
    .split(/(?:^|\s)@\w/)[0]
    .replaceAll("\r", "")
    .trim();
}

/** @param {Entry} entry @param {string} source @param {(name: string) => any} load @param {string[]} warnings */
function describe(entry, source, load, warnings) {
  const described = (/** @type {"input" | "output"} */ side) => {
    try {
      const schema = schemaOf(entry, side);
      return schema ? JSON.parse(JSON.stringify(toJsonSchema(schema, side, load))) : null;
    } catch (error) {
      warnings.push(`the ${side} schema cannot be described: ${/** @type {Error} */ (error).message}.`);
      return null;
    }
  };
  const given = exportedAs(entry, ["description"]);
  const description = (typeof given === "string" ? given : commentOf(source, entry.name)) || null;
  return { description, input_schema: described("input"), output_schema: described("output") };
}

/** zod keeps the issues of a union's choices within one issue. The deepest is likeliest to be of the choice that was meant. @param {any} issue @returns {{path: any[], message: string}} */
function deepest(issue) {
  const own = { path: Array.from(issue?.path ?? []), message: `${issue?.message}` };
  const choices = issue?.code === "invalid_union" && Array.isArray(issue.errors) ? issue.errors : [];
  return choices
    .map((/** @type {any[]} */ issues) => deepest(issues[0]))
    .map((/** @type {any} */ { path, message }) => ({ path: [...own.path, ...path], message }))
    .reduce(
      (/** @type {any} */ best, /** @type {any} */ each) => (each.path.length > best.path.length ? each : best),
      own,
    );
}

/** Gives the input as its schema makes it. The host ends the call if it does not fit. @param {Entry} entry @param {unknown} input @param {(name: string, value: unknown) => unknown} callHost @param {string[]} warnings */
async function check(entry, input, callHost, warnings) {
  const schema = schemaOf(entry, "input");
  if (!schema) {
    warnings.push("the input was not checked, as the handler exports no `inputSchema`.");
    return input;
  }
  if (!checksItself(schema)) {
    callHost("handler:check", JSON.parse(JSON.stringify(schema)));
    return input;
  }
  const result = await (schema["~standard"] ? schema["~standard"].validate(input) : schema.safeParseAsync(input));
  const issues = result.issues ?? result.error?.issues;
  if (!issues) return schema["~standard"] ? result.value : result.data;
  const issue = deepest(issues[0]);
  const steps = issue.path.map((step) => step?.key ?? step);
  const path = steps.map((step) => (typeof step === "number" ? step : String(step)));
  return callHost("handler:refuse", { path, message: issue.message });
}

module.exports = { check, describe };
