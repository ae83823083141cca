// Checks for what a caller without types can get wrong. An option that was passed over could be a limit.

import { isRecord } from "./json.js";
import { snakeCase } from "./names.js";
import { invalid } from "./outcome.js";

const AMOUNTS = ["timeoutMs", "cpuMs", "graceMs", "waitMs", "memoryBytes"];
const TEXTS = ["id", "reuse"];
const TEXTS_BY_NAME = ["env", "secrets", "labels", "modules"];

export function entriesOf<Value>(record: Record<string, Value>, what: string): [string, Value][] {
  if (!isRecord(record)) throw invalid(`${what} must be a plain object`);
  return Object.entries(record);
}

export function refuseUnknown(options: object, known: readonly string[]): void {
  for (const [name] of entriesOf(options as Record<string, unknown>, "the options")) {
    if (!known.includes(name)) throw invalid(`there is no option named ${name}`, `use ${known.join(", ")}`);
  }
}

/** The options that are set and are among `names`, under their names on the wire. */
export function wireFields(options: object, names: readonly string[]): Record<string, unknown> {
  const given = Object.entries(options).filter(([name, value]) => value !== undefined && names.includes(name));
  return Object.fromEntries(given.map(([name, value]) => [snakeCase(name), checked(name, value)]));
}

/** The host would refuse these mistakes too, but by their place in JSON that the caller never sees. */
function checked(name: string, value: unknown): unknown {
  if (value === null) return value;
  if (AMOUNTS.includes(name)) {
    if (typeof value !== "number" || !(value >= 0 && value <= Number.MAX_SAFE_INTEGER)) {
      throw invalid(`${name} must be a finite number that is not negative`);
    }
    // One that was computed often has a fraction.
    return Math.ceil(value);
  }
  if (TEXTS.includes(name) && typeof value !== "string") throw invalid(`${name} must be a string`);
  if (TEXTS_BY_NAME.includes(name)) {
    for (const [key, text] of entriesOf(value as Record<string, unknown>, name)) {
      if (text !== undefined && typeof text !== "string") throw invalid(`${name}.${key} must be a string`);
    }
  }
  return value;
}

export function base64(contents: Uint8Array | string, what: string): string {
  if (typeof contents === "string") return Buffer.from(contents).toString("base64");
  if (!ArrayBuffer.isView(contents)) throw invalid(`${what} must be a string or a Uint8Array`);
  return Buffer.from(contents.buffer, contents.byteOffset, contents.byteLength).toString("base64");
}
