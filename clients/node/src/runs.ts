// Submitted runs and the history.

import { types } from "node:util";
import { onAbort } from "./abort.js";
import { camelCased } from "./names.js";
import { entriesOf, refuseUnknown } from "./options.js";
import { type ErrorKind, Failure, HandlerError, invalid, type Outcome, readOutcome } from "./outcome.js";
import type { CallOptions, Cancellable } from "./request.js";
import type { Ask } from "./session.js";

export type RunState = "queued" | "running" | "done";

export type SubmitOptions = Omit<CallOptions, "functions" | "onLog">;

/** A run that the server has stored. */
export interface Submitted {
  id: string;
  state: RunState;
}

/** What the server knows of a run. */
export interface RunRecord<Output = unknown> {
  id: string;
  state: RunState;
  /** It is `null` for the operator's runs. */
  tenant: string | null;
  /** The protocol that it came by. */
  api: string;
  /** It is false for another call that the server recorded. */
  submitted: boolean;
  handler: string | null;
  language: string;
  labels: Record<string, string>;
  createdAt: Date;
  startedAt: Date | null;
  endedAt: Date | null;
  ok: boolean | null;
  errorKind: ErrorKind | null;
  /** It is `null` until a submitted run is done, and in the history. */
  outcome: Outcome<Output> | null;
}

export interface RunOptions extends Cancellable {
  /** For the operator alone: the name of a tenant, or "" for the operator's own runs. */
  tenant?: string | undefined;
}

export interface HistoryOptions extends RunOptions {
  /** The default is `all`. */
  state?: RunState | "all" | undefined;
  handler?: string | undefined;
  labels?: Record<string, string> | undefined;
  /** Keeps the runs that were created at or after this time. Text is in UTC, as in `2026-03-01T09:30:00Z`. */
  since?: Date | string | undefined;
  /** Keeps the runs that were created before this time. */
  until?: Date | string | undefined;
  /** How many records to ask for at a time. */
  pageSize?: number | undefined;
}

const POLL_MS = 30_000;
const FIRST_PAUSE_MS = 50;
const LONGEST_PAUSE_MS = 1000;
const RUN_OPTIONS = ["tenant", "signal"];
const HISTORY_OPTIONS = ["state", "handler", "labels", "since", "until", "pageSize", ...RUN_OPTIONS];

/** @internal */
export class Runs {
  readonly #ask: Ask;

  constructor(ask: Ask) {
    this.#ask = ask;
  }

  async get<Output>(id: string, options: RunOptions, waitMs?: number): Promise<RunRecord<Output>> {
    const record = await this.#ask("GET", pathOf(id, options, waitMs), undefined, options.signal);
    return readRecord(record) as RunRecord<Output>;
  }

  async wait<Output>(id: string, options: RunOptions): Promise<Outcome<Output>> {
    for (let pauseMs = FIRST_PAUSE_MS; ; pauseMs = Math.min(2 * pauseMs, LONGEST_PAUSE_MS)) {
      const asked = performance.now();
      try {
        const { state, outcome } = await this.get<Output>(id, options, POLL_MS);
        if (outcome) return outcome;
        if (state === "done") {
          throw invalid(`the call ${JSON.stringify(id)} was not submitted, so the server has not kept its outcome`);
        }
      } catch (error) {
        if (!isRetryable(error)) throw error;
      }
      // This spaces out the polls that end at once, as when the server is stopping or down.
      await pause(asked + pauseMs - performance.now(), options.signal);
    }
  }

  async cancel(id: string, options: RunOptions): Promise<boolean> {
    try {
      await this.#ask("DELETE", pathOf(id, options), undefined, options.signal);
      return true;
    } catch (error) {
      if (error instanceof HandlerError && error.outcome.error.type === "NotFound") return false;
      throw error;
    }
  }

  async *history(options: HistoryOptions): AsyncGenerator<RunRecord, void, undefined> {
    refuseUnknown(options, HISTORY_OPTIONS);
    const { state, handler, labels, since, until, tenant, pageSize, signal } = options;
    const filters = [
      ...parameters({ state: state ?? "all", handler, since, until, tenant, limit: pageSize }),
      ...entriesOf(labels ?? {}, "labels").map(label),
    ];
    let cursor: string | null = null;
    do {
      const path: string = `/v1/runs?${[...filters, ...parameters({ cursor })].join("&")}`;
      const page = (await this.#ask("GET", path, undefined, signal)) as { runs: unknown[]; next?: string | null };
      // An older server ignores the filters, and lists its calls in flight.
      if (page.next === undefined) throw invalid("the server is too old to keep a history", "upgrade the server");
      yield* page.runs.map(readRecord);
      cursor = page.next;
    } while (cursor !== null);
  }
}

function pathOf(id: string, options: RunOptions, waitMs?: number): string {
  refuseUnknown(options, RUN_OPTIONS);
  if (typeof id !== "string" || id === "") throw invalid("a run's id must be a string that is not empty");
  return `/v1/runs/${encode(id, "the id")}?${parameters({ tenant: options.tenant, wait_ms: waitMs }).join("&")}`;
}

function parameters(query: Record<string, unknown>): string[] {
  return Object.entries(query).flatMap(([name, value]) => (value == null ? [] : `${name}=${encode(value, name)}`));
}

function label([key, value]: [string, string]): string {
  if (typeof value !== "string") throw invalid(`labels.${key} must be a string`);
  // The server would split it there, and match another label.
  if (key.includes("=")) throw invalid(`the label's key ${JSON.stringify(key)} holds a \`=\``);
  return `label=${encode(`${key}=${value}`, "a label")}`;
}

function encode(value: unknown, what: string): string {
  try {
    return encodeURIComponent(types.isDate(value) ? value.toISOString() : String(value));
  } catch {
    throw invalid(`${what} ${types.isDate(value) ? "is an invalid Date" : "holds half of a surrogate pair"}`);
  }
}

function readRecord(sent: unknown): RunRecord {
  const record = camelCased<RunRecord>(sent);
  record.createdAt = new Date(record.createdAt);
  record.startedAt &&= new Date(record.startedAt);
  record.endedAt &&= new Date(record.endedAt);
  record.outcome = record.outcome ? readOutcome(record.outcome) : null;
  return record;
}

function isRetryable(error: unknown): boolean {
  return error instanceof Failure ? error.details.retryable === true : error instanceof HandlerError && error.retryable;
}

/** An abort ends it early, and the next request reports that. */
function pause(ms: number, signal?: AbortSignal): Promise<void> {
  return new Promise((resolve) => {
    if (ms <= 0 || signal?.aborted) return resolve();
    const end = () => {
      clearTimeout(timer);
      stopWatching();
      resolve();
    };
    const stopWatching = onAbort(signal, end);
    const timer = setTimeout(end, ms);
  });
}
