// JSON that keeps large integers, and refuses what JSON.stringify would quietly lose.

import { randomUUID } from "node:crypto";
import { types } from "node:util";
import { invalid } from "./outcome.js";

const MAX_DEPTH = 256;
/** No integer with fewer digits is past 2^53. */
const LONG = 16;

function typeName(value: unknown): string {
  return Object.prototype.toString.call(value).slice(8, -1);
}

/** Whether it is an object whose members are all that it holds, which a Map or a Promise is not. */
export function isRecord(value: unknown): value is Record<string, unknown> {
  return typeName(value) === "Object";
}

/** `name` is what an error calls the value. */
export function stringify(value: unknown, name: string): string {
  return (isOrdinary(value, 0) ? JSON.stringify(value) : write(value, [name])) ?? "null";
}

/** Whether JSON.stringify gets it right. Asking costs far less than a replacer would. */
function isOrdinary(value: unknown, depth: number): boolean {
  if (typeof value === "number") return Math.abs(value) <= Number.MAX_SAFE_INTEGER;
  if (typeof value !== "object") return typeof value === "string" || typeof value === "boolean" || value === undefined;
  if (value === null) return true;
  if (depth >= MAX_DEPTH) return false;
  if ("toJSON" in value) return types.isDate(value) && !Number.isNaN(value.getTime());
  if (Array.isArray(value)) {
    for (let index = 0; index < value.length; index++) if (!isOrdinary(value[index], depth + 1)) return false;
    return true;
  }
  if (Object.getPrototypeOf(value) !== Object.prototype && !isRecord(value)) return false;
  for (const key in value) if (!isOrdinary((value as Record<string, unknown>)[key], depth + 1)) return false;
  return true;
}

type Path = (string | number)[];

function refuse([name, ...steps]: Path, what: string): never {
  const place = steps.map((step) => (typeof step === "number" ? `[${step}]` : `.${step}`)).join("");
  throw invalid(`${name}${place} is ${what}, which has no JSON form`);
}

function write(given: unknown, path: Path): string | undefined {
  if (ArrayBuffer.isView(given)) refuse(path, `a ${typeName(given)}`);
  if (types.isDate(given) && Number.isNaN(given.getTime())) refuse(path, "an invalid Date");
  const convertible = typeof given === "object" && (given as { toJSON?: unknown } | null);
  const value: unknown = convertible && typeof convertible.toJSON === "function" ? convertible.toJSON() : given;

  if (typeof value === "bigint") return value.toString();
  if (typeof value === "number") {
    if (!Number.isFinite(value)) refuse(path, String(value));
    // As bare digits it would pass for an exact integer.
    return Math.abs(value) > Number.MAX_SAFE_INTEGER ? value.toExponential() : String(value);
  }
  if (value == null || typeof value === "string" || typeof value === "boolean") return JSON.stringify(value);
  if (path.length > MAX_DEPTH) refuse(path.slice(0, 1), `a cycle, or a value that is nested past ${MAX_DEPTH} levels`);

  const writeMember = (member: unknown, step: string | number) => {
    path.push(step);
    const text = write(member, path);
    path.pop();
    return text;
  };
  if (Array.isArray(value)) return `[${Array.from(value, (item, index) => writeMember(item, index) ?? "null").join()}]`;
  if (!isRecord(value)) refuse(path, `a ${typeName(value)}`);
  const members: string[] = [];
  for (const [key, member] of Object.entries(value)) {
    const text = writeMember(member, key);
    if (text !== undefined) members.push(`${JSON.stringify(key)}:${text}`);
  }
  return `{${members.join()}}`;
}

/** Parses JSON, with a bigint for each integer that a number cannot hold. */
export function parse(text: string): unknown {
  const found = largeIntegers(text);
  if (found.length === 0) return JSON.parse(text);
  // Node 18 does not show a reviver the digits, so they pass as strings, with a mark that no handler can guess.
  const mark = randomUUID();
  let marked = "";
  let copied = 0;
  for (const [start, end] of found) {
    marked += `${text.slice(copied, start)}"${mark}${text.slice(start, end)}"`;
    copied = end;
  }
  return JSON.parse(marked + text.slice(copied), (_, value) =>
    typeof value === "string" && value.startsWith(mark) ? BigInt(value.slice(mark.length)) : value,
  );
}

function isDigit(text: string, index: number): boolean {
  const code = text.charCodeAt(index);
  return code >= 48 && code <= 57;
}

function isEscaped(text: string, index: number): boolean {
  let first = index;
  while (text[first - 1] === "\\") first--;
  return (index - first) % 2 === 1;
}

/** Where each one starts and ends. A look at every sixteenth character is enough to miss none. */
function largeIntegers(text: string): [number, number][] {
  const found: [number, number][] = [];
  let quote = text.indexOf('"');
  let isInString = false;
  for (let end = LONG - 1; end < text.length; end += LONG) {
    if (!isDigit(text, end)) continue;
    let start = end;
    while (isDigit(text, start - 1)) start--;
    while (isDigit(text, end)) end++;
    if (end - start < LONG) continue;
    if (text[start - 1] === "-") start--;
    if (".eE+".includes(text[start - 1] ?? " ") || ".eE".includes(text[end] ?? " ")) continue;
    for (; quote !== -1 && quote < start; quote = text.indexOf('"', quote + 1)) {
      if (!isEscaped(text, quote)) isInString = !isInString;
    }
    if (!isInString && !Number.isSafeInteger(Number(text.slice(start, end)))) found.push([start, end]);
  }
  return found;
}
