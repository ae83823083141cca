// Checks for what a caller without types can get wrong. An option that was passed over could be a limit.

import { isRecord } from "./json.js";
import { snakeCase } from "./names.js";
import { invalid } from "./outcome.js";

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
  return Object.fromEntries(given.map(([name, value]) => [snakeCase(name), value]));
}

export function base64(contents: Uint8Array | string, what: string): string {
  if (typeof contents === "string") return Buffer.from(contents).toString("base64");
  if (!ArrayBuffer.isView(contents)) throw invalid(`${what} must be a string or a Uint8Array`);
  return Buffer.from(contents.buffer, contents.byteOffset, contents.byteLength).toString("base64");
}
