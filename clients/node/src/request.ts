import { realpathSync } from "node:fs";
import { resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { types } from "node:util";
import { isRecord, stringify } from "./json.js";
import { base64, entriesOf, refuseUnknown, wireFields } from "./options.js";
import { invalid } from "./outcome.js";
import { readProject } from "./project.js";

/** Source text, a file or folder, or one of the host's named handlers. */
export type Handler = string | URL | { path: string | URL } | { name: string };

/** A function that a handler reaches with `context.call(name, input)`. The signal fires when that call ends. */
// biome-ignore lint/suspicious/noExplicitAny: a function declares the input that it expects.
export type HostFunction = (input: any, context: { signal: AbortSignal }) => unknown;

/** A piece of a call's log. It need not be a whole line. */
export interface Log {
  stream: "stdout" | "stderr";
  text: string;
}

export interface Grants {
  read?: readonly (string | URL)[] | undefined;
  write?: readonly (string | URL)[] | undefined;
  /** Each is `HOST[:PORT]`, `public` or `any`. */
  net?: readonly string[] | undefined;
}

export interface Cancellable {
  signal?: AbortSignal | undefined;
}

export interface CallOptions extends Cancellable {
  /** Source text is `node` by default, and a file goes by its extension. */
  language?: "python" | "node" | "typescript" | "shell" | "wasm" | (string & {}) | undefined;
  functions?: Record<string, HostFunction> | undefined;
  /** Gets the logs as they are written. If it throws or rejects, the call is cancelled and rejects with that error. */
  onLog?: ((log: Log) => unknown) | undefined;
  /** Unique among the host's calls in flight. */
  id?: string | undefined;
  runtime?: "process" | "wasi" | undefined;
  /** The calling convention. */
  style?: "handler" | "plain" | "lambda" | "named" | undefined;
  /** The function to call. */
  entry?: string | undefined;
  /** Checks the input against the handler's schema, and builds its annotated type. */
  typed?: boolean | undefined;
  /** The text of files beside the handler, by relative path. */
  modules?: Record<string, string> | undefined;
  timeoutMs?: number | undefined;
  /** The limit on the processor time of the call's threads and processes together. */
  cpuMs?: number | undefined;
  /** The time to clean up after a cancel or a timeout. */
  graceMs?: number | undefined;
  memoryBytes?: number | undefined;
  /** Fails the call if its result is not an object. */
  requireObject?: boolean | undefined;
  /** What NaN and infinity in the result become. */
  nan?: "error" | "null" | undefined;
  packages?: readonly string[] | undefined;
  /** Lets packages run their build and install scripts. */
  build?: boolean | undefined;
  /** In place of the host's own grants. */
  grants?: Grants | undefined;
  /** An existing folder, which is writable and the working directory. */
  workspace?: string | URL | undefined;
  env?: Record<string, string> | undefined;
  /** Environment variables whose values are masked in logs and errors. */
  secrets?: Record<string, string> | undefined;
  /** Files for the scratch folder, by name. A string is written as UTF-8. */
  files?: Record<string, Uint8Array | string> | undefined;
  /** Whether the outcome's files have their `data`. The default is true. */
  returnFiles?: boolean | undefined;
  /** Calls with the same key, source and policy may share a process. */
  reuse?: string | undefined;
  /** Your own tags, for the call's log line, span and history. */
  labels?: Record<string, string> | undefined;
  /** The W3C Trace Context that makes the call part of your trace. */
  traceparent?: string | undefined;
  tracestate?: string | undefined;
}

const FIELDS: (keyof CallOptions)[] = [
  "language",
  "functions",
  "id",
  "runtime",
  "style",
  "entry",
  "typed",
  "modules",
  "timeoutMs",
  "cpuMs",
  "graceMs",
  "memoryBytes",
  "requireObject",
  "nan",
  "packages",
  "build",
  "grants",
  "workspace",
  "env",
  "secrets",
  "files",
  "returnFiles",
  "reuse",
  "labels",
  "traceparent",
  "tracestate",
];
const OPTIONS = [...FIELDS, "onLog", "signal"];

/**
 * Gives the JSON of a frame or a request from that of an input.
 * @internal
 */
export type Template = (input: string | undefined) => string;

/** @internal */
export function encodeInput(input: unknown): string | undefined {
  return input === undefined ? undefined : stringify(input, "input");
}

/**
 * Encodes all of a request but its input, so that a map does so only once.
 * @internal
 */
export async function prepare(handler: Handler, options: CallOptions, isPrivate: boolean): Promise<Template> {
  const request = fieldsOf(options, isPrivate);
  const path = await addHandler(request, handler, isPrivate);
  const head = `{${options.onLog ? '"logs":true,' : ""}${path ? `"path":${JSON.stringify(path)},` : ""}`;
  const body = withInput(request);
  return (input) => `${head}"request":${body(input)}}`;
}

/**
 * Gives the `request` frame that submits a run. Its route takes no path, even on a private host.
 * @internal
 */
export async function submission(
  handler: Handler,
  input: unknown,
  options: CallOptions,
  isPrivate: boolean,
): Promise<string> {
  const encoded = encodeInput(input);
  const { functions, ...request } = fieldsOf(options, isPrivate);
  if (options.onLog || (Array.isArray(functions) && functions.length > 0)) {
    throw invalid("a submitted run outlives its connection, so it takes neither functions nor onLog");
  }
  await addHandler(request, handler, false);
  return `{"method":"POST","path":"/v1/runs","body":${withInput(request)(encoded)}}`;
}

/** Gives the handler's path instead, if the host is to read that itself. */
async function addHandler(
  request: Record<string, unknown>,
  handler: Handler,
  sendsPath: boolean,
): Promise<string | undefined> {
  if (typeof handler === "string") {
    request.source = handler;
    request.language ??= "node";
  } else if (isRecord(handler) && "name" in handler && !("path" in handler)) {
    request.handler = handler.name;
  } else if (sendsPath) {
    return locate(handler);
  } else {
    const project = await readProject(locate(handler), request.language as string | undefined);
    if (project.modules && request.modules) throw invalid("a handler that is a folder takes no modules");
    Object.assign(request, project);
  }
  return undefined;
}

function withInput(request: Record<string, unknown>): Template {
  const fields = stringify(request, "options").slice(1, -1);
  return (input) => `{${fields}${input === undefined ? "" : `${fields && ","}"input":${input}`}}`;
}

function locate(handler: Handler): string {
  if (handler instanceof URL) return absolute(handler, "the handler");
  if (isRecord(handler) && "path" in handler && !("name" in handler)) return absolute(handler.path, "path");
  throw invalid("a handler is a string of source, a file URL, { path } or { name }");
}

function fieldsOf(options: CallOptions, isPrivate: boolean): Record<string, unknown> {
  refuseUnknown(options, OPTIONS);
  const { functions, files, grants, workspace, onLog } = options;
  const fields = wireFields(options, FIELDS);
  // A server's paths are not relative to our folder, and it refuses those that are not absolute.
  const place = isPrivate ? absolute : pathOf;
  if (onLog != null && typeof onLog !== "function") throw invalid("onLog must be a function");
  if (functions != null) fields.functions = functionNames(functions);
  if (files != null) {
    const encoded = entriesOf(files, "files").map(([name, data]) => [name, base64(data, `the file ${name}`)]);
    fields.files = Object.fromEntries(encoded);
  }
  if (workspace != null) fields.workspace = place(workspace, "workspace");
  if (grants != null) {
    const places = (kind: "read" | "write") => {
      const paths = grants[kind] ?? [];
      if (!Array.isArray(paths)) throw invalid(`grants.${kind} must be an array`);
      return paths.map((path) => place(path, `each of grants.${kind}`));
    };
    if (!isRecord(grants)) throw invalid("grants must be a plain object");
    fields.grants = { ...grants, read: places("read"), write: places("write") };
  }
  return fields;
}

function pathOf(path: string | URL, what: string): string {
  if (path instanceof URL && path.protocol === "file:" && !path.host) return fileURLToPath(path);
  // An empty one is most likely a variable that was not set, and must not stand for the whole working directory.
  if (typeof path === "string" && path !== "") return path;
  throw invalid(`${what} must be a path or a file URL`);
}

/** The host takes no `..` in a grant. What one means depends on links, so the file system resolves it. */
function absolute(given: string | URL, what: string): string {
  const parts = pathOf(given, what).split("/");
  const climbed = parts.lastIndexOf("..") + 1;
  try {
    if (climbed === 0) return resolve(parts.join("/"));
    return resolve(realpathSync.native(parts.slice(0, climbed).join("/")), ...parts.slice(climbed));
  } catch (error) {
    throw invalid(`cannot find ${given}: ${(error as Error).message}`);
  }
}

/** @internal */
export function functionNames(functions: Record<string, HostFunction>): string[] {
  const inherited = Object.getPrototypeOf(functions);
  // A class's methods would be missing, and to offer them all would offer its private ones too.
  if (inherited && Object.getPrototypeOf(inherited)) {
    const hint = "list each method, as in { price: (sku) => shop.price(sku) }";
    throw invalid("functions must be a plain object or a module, and not an instance of a class", hint);
  }
  const own = types.isModuleNamespaceObject(functions) ? { ...functions } : functions;
  return entriesOf(own, "functions").map(([name, value]) => {
    if (typeof value !== "function") throw invalid(`functions.${name} must be a function`);
    return name;
  });
}
