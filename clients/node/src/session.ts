import { type CellOptions, type CellReply, runCell, type SendCell } from "./cell.js";
import type { Interpreters } from "./interpreters.js";
import { camelCased } from "./names.js";
import { base64, refuseUnknown, wireFields } from "./options.js";
import { raise } from "./outcome.js";
import type { Cancellable } from "./request.js";

export interface SessionStatus {
  name: string;
  state: "init" | "running" | "done";
  /** It grows with each change. */
  version: number;
  busy: boolean;
  confined: boolean;
  protections: string[];
  /** The `seq` that the next input should have. */
  nextSeq: number;
  command?: string | null;
  ssh?: string | null;
  mirror?: string | null;
  exitCode?: number | null;
  reason?: string | null;
  transcriptError?: string | null;
  auditError?: string | null;
}

export interface SessionReply {
  state: "done" | "running" | "waiting_for_input" | "busy" | "ended";
  /** What the terminal has shown since the last reply. */
  output: string;
  exitCode: number | null;
  truncated: boolean;
  reason: string | null;
  refusedHosts: string[];
}

export interface SessionLines {
  lines: string[];
  offset: number;
  total: number;
}

/** Text or bytes to type, a signal for the foreground job, or a new size for the terminal. */
export type SessionInput =
  | { data: string | Uint8Array; seq?: number | undefined }
  | { signal: string; seq?: number | undefined }
  | { resize: { cols: number; rows: number }; seq?: number | undefined };

/**
 * Calls one of the host's routes, and gives its JSON.
 * @internal
 */
export type Ask = (method: string, path: string, body: unknown, signal?: AbortSignal) => Promise<unknown>;

/** A shell and interpreters that keep their state. A signal interrupts a cell, but ends only the wait for a command. */
export class Session {
  readonly name: string;
  readonly #ask: Ask;
  readonly #sendCell: SendCell;
  readonly #interpreters: Interpreters;

  /** @internal */
  constructor(name: string, ask: Ask, sendCell: SendCell, interpreters: Interpreters) {
    this.name = name;
    this.#ask = ask;
    this.#sendCell = sendCell;
    this.#interpreters = interpreters;
  }

  /** Starts it, unless it exists. `exec` does that too. */
  start(
    options: Cancellable & {
      command?: string | undefined;
      ssh?: string | undefined;
      mirror?: string | undefined;
      force?: boolean | undefined;
    } = {},
  ): Promise<SessionStatus> {
    return this.#send("PUT", "", options, ["command", "ssh", "mirror", "force"]);
  }

  /** Runs shell text, or with `action`, Python or JavaScript. */
  exec(
    code: string,
    options: Cancellable & {
      action?: "terminal" | "python" | "nodejs" | undefined;
      waitMs?: number | undefined;
      allowRunning?: boolean | undefined;
    } = {},
  ): Promise<SessionReply> {
    return this.#send("POST", "/exec", options, ["action", "waitMs", "allowRunning"], { action: "terminal", code });
  }

  /** Runs a cell to its end. One that fails or is interrupted says so in its reply, and only a refusal rejects. */
  cell<Value = unknown>(code: string, options: CellOptions = {}): Promise<CellReply<Value>> {
    const reply = runCell(this.#sendCell, this.#interpreters, this.name, code, options);
    return reply.catch(raise) as Promise<CellReply<Value>>;
  }

  /** Waits for the running command, and gives what is new. */
  output(options: Cancellable & { waitMs?: number | undefined } = {}): Promise<SessionReply> {
    return this.#send("POST", "/exec", options, ["waitMs"], { action: "output" });
  }

  /** Replaces the shell with a new one. */
  reset(options: Cancellable = {}): Promise<SessionReply> {
    return this.#send("POST", "/exec", options, [], { action: "reset" });
  }

  /** A string or bytes alone stand for `{ data }`. */
  input(input: string | Uint8Array | SessionInput, options: Cancellable = {}): Promise<SessionStatus> {
    const body: Record<string, unknown> =
      typeof input === "string" || ArrayBuffer.isView(input) ? { data: input } : { ...input };
    if (ArrayBuffer.isView(body.data)) {
      body.data_base64 = base64(body.data as Uint8Array, "data");
      body.data = undefined;
    }
    return this.#send("POST", "/input", options, [], body);
  }

  /** Reads the transcript. A negative offset counts from its end. */
  lines(
    options: Cancellable & { offset?: number | undefined; limit?: number | undefined } = {},
  ): Promise<SessionLines> {
    return this.#send("GET", "/lines", options, ["offset", "limit"]);
  }

  status(options: Cancellable = {}): Promise<SessionStatus> {
    return this.#send("GET", "", options, []);
  }

  /** Ends the shell and all of its processes. */
  stop(options: Cancellable = {}): Promise<SessionStatus> {
    this.#interpreters.forget(this.name);
    return this.#send("DELETE", "", options, []);
  }

  /** Sends the options in `names`, as the query of a GET or else in the body. */
  async #send<Result>(
    method: string,
    route: string,
    options: Cancellable,
    names: string[],
    fixed = {},
  ): Promise<Result> {
    try {
      refuseUnknown(options, [...names, "signal"]);
      const fields = { ...fixed, ...wireFields(options, names) };
      const hasBody = method === "POST" || method === "PUT";
      const query = hasBody ? "" : String(new URLSearchParams(fields as Record<string, string>));
      const path = `/v1/sessions/${encodeURIComponent(this.name)}${route}${query && `?${query}`}`;
      return camelCased(await this.#ask(method, path, hasBody ? fields : undefined, options.signal));
    } catch (error) {
      raise(error);
    }
  }
}
