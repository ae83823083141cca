import { randomUUID } from "node:crypto";
import { camelCased } from "./names.js";

/** A newer host may add kinds. */
export type ErrorKind =
  | "load"
  | "exception"
  | "invalid_output"
  | "exited"
  | "memory_limit"
  | "output_limit"
  | "dependency"
  | "timeout"
  | "cancelled"
  | "invalid_request"
  | "denied"
  | "unavailable"
  | "overloaded"
  | "internal"
  | (string & {});

/** Why a call failed. */
export interface CallError {
  kind: ErrorKind;
  /** The class of the handler's exception. */
  type: string | null;
  message: string;
  /** The line in the handler's source. */
  line: number | null;
  traceback: string | null;
  hint: string | null;
  /** Whether the same request may succeed later. The outcome's `started` says whether that could repeat work. */
  retryable: boolean;
  data: unknown;
}

/** A file that a call made. */
export interface OutputFile {
  path: string;
  size: number;
  sha256: string;
  mime: string;
  /** Whether the contents are text. */
  text: boolean;
  /** The contents, unless `returnFiles` was false. */
  data: Uint8Array | null;
}

/** What a call cost. A figure that was not measured is `null`. */
export interface Usage {
  wallMs: number | null;
  queueMs: number | null;
  cpuMs: number | null;
  peakMemoryBytes: number | null;
  start: "cold" | "warm" | "reused" | null;
}

interface Report {
  id: string;
  /** Whether any of the handler's code may have run. */
  started: boolean;
  warnings: string[];
  stdout: string;
  stderr: string;
  /** Whether the middle of a log was left out. */
  truncated: boolean;
  exitCode: number | null;
  runtime: string;
  files: OutputFile[];
  usage: Usage;
  protections: string[];
  refusedHosts: string[];
  /** Where the scratch folder is, if the host keeps it. */
  kept?: string;
}

type Failed = Report & { ok: false; output: null; error: CallError };

/** All that is known about a call that has ended. */
export type Outcome<Output = unknown> = (Report & { ok: true; output: Output; error: null }) | Failed;

/** A call that failed, or a request that was refused. */
export class HandlerError extends Error {
  readonly kind: ErrorKind;
  readonly line: number | null;
  readonly hint: string | null;
  readonly retryable: boolean;
  declare readonly outcome: Failed;

  constructor(outcome: Failed) {
    const { kind, type, message, line, hint, retryable } = outcome.error;
    super(type ? `${type}: ${message}` : message);
    this.kind = kind;
    this.line = line;
    this.hint = hint;
    this.retryable = retryable;
    // Not enumerable, so that logging the error does not print the call's logs and files.
    Object.defineProperty(this, "outcome", { value: outcome });
  }
}
HandlerError.prototype.name = "HandlerError";

/**
 * An error that the client found by itself. Callers see it only as an outcome or as a `HandlerError`.
 * @internal
 */
export class Failure extends Error {
  constructor(
    readonly kind: ErrorKind,
    message: string,
    readonly details: { hint?: string | null; retryable?: boolean; started?: boolean } = {},
  ) {
    super(message);
  }

  outcome(request: { id?: string; runtime?: string } = {}): Failed {
    const { kind, message } = this;
    const { hint = null, retryable = false, started = false } = this.details;
    return {
      id: request.id ?? randomUUID(),
      ok: false,
      output: null,
      error: { kind, type: null, message, line: null, traceback: null, hint, retryable, data: null },
      started,
      warnings: [],
      stdout: "",
      stderr: "",
      truncated: false,
      exitCode: null,
      runtime: request.runtime ?? "process",
      files: [],
      usage: { wallMs: null, queueMs: null, cpuMs: null, peakMemoryBytes: null, start: null },
      protections: [],
      refusedHosts: [],
    };
  }
}

/** @internal */
export function invalid(message: string, hint?: string): Failure {
  return new Failure("invalid_request", message, { hint });
}

/** @internal */
export function cancelled(message: string, started = false): Failure {
  return new Failure("cancelled", message, { started });
}

/**
 * Throws a `Failure` as a `HandlerError`, and anything else as it is.
 * @internal
 */
export function raise(error: unknown): never {
  throw error instanceof Failure ? new HandlerError(error.outcome()) : error;
}

/**
 * An outcome from its wire form. What the handler made keeps its own names.
 * @internal
 */
export function readOutcome(sent: unknown): Outcome {
  const outcome = camelCased<Outcome>(sent);
  outcome.usage = camelCased(outcome.usage);
  outcome.refusedHosts ??= [];
  for (const file of outcome.files) {
    const encoded: unknown = file.data;
    file.data = typeof encoded === "string" ? Buffer.from(encoded, "base64") : null;
  }
  return outcome;
}
