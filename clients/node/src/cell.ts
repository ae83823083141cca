import { Callbacks } from "./callbacks.js";
import type { Answer, Listener } from "./connection.js";
import type { Interpreters } from "./interpreters.js";
import { stringify } from "./json.js";
import { camelCased } from "./names.js";
import { refuseUnknown, wireFields } from "./options.js";
import { type CallError, Failure, HandlerError, invalid, type Outcome, readOutcome } from "./outcome.js";
import { type Cancellable, functionNames, type HostFunction, type Log } from "./request.js";

/** One thing that a cell showed. */
export interface Display {
  /** Each form that it has, by MIME type. Images and PDFs are in base64. */
  forms: Record<string, unknown>;
  /** The plain form. */
  text: string;
  /** The bytes of a PNG file, if it has that form. */
  png: Uint8Array | null;
}

/** The whole of a cell, however it ended. */
export interface CellReply<Value = unknown> {
  /** It is `ended` if the session is gone. */
  state: "done" | "ended";
  /** The last expression as JSON, if it has such a form. */
  value: Value | null;
  /** The last expression as a person would see it. */
  text: string | null;
  /** What the cell showed, and last its last expression if that has a form other than plain text. */
  displays: Display[];
  stdout: string;
  stderr: string;
  error: CallError | null;
  /** Whether the variables of earlier cells are gone. */
  stateLost: boolean;
  /** Whether output or displays were left out for their size. */
  truncated: boolean;
  warnings: string[];
  refusedHosts: string[];
}

export interface CellOptions extends Cancellable {
  /** The default is `node`, which shares its variables with `typescript`. */
  language?: "python" | "node" | "typescript" | undefined;
  /** Each is a global in the cell. Several calls may be open at once. */
  functions?: Record<string, HostFunction> | undefined;
  /** They are added to the session first. */
  packages?: readonly string[] | undefined;
  /** Variables for this cell only. */
  env?: Record<string, string> | undefined;
  /** How long the cell may run before it is interrupted. */
  timeoutMs?: number | undefined;
  /** Gets the output as it is written. If it throws or rejects, the cell is interrupted and rejects with that error. */
  onLog?: ((log: Log) => unknown) | undefined;
  /** As `onLog`, for each display. */
  onDisplay?: ((display: Display) => unknown) | undefined;
}

/**
 * Sends a `cell` frame.
 * @internal
 */
export type SendCell = (json: string, signal?: AbortSignal, listener?: Listener) => Promise<Answer>;

const FIELDS = ["language", "packages", "env", "timeoutMs"];

/** @internal */
export async function runCell(
  send: SendCell,
  interpreters: Interpreters,
  session: string,
  code: string,
  options: CellOptions,
): Promise<CellReply> {
  refuseUnknown(options, [...FIELDS, "functions", "onLog", "onDisplay", "signal"]);
  const { functions, onLog, onDisplay, signal } = options;
  if (typeof code !== "string") throw invalid("a cell's code must be a string");
  for (const [name, callback] of Object.entries({ onLog, onDisplay })) {
    if (callback != null && typeof callback !== "function") throw invalid(`${name} must be a function`);
  }
  const cell = { ...wireFields(options, FIELDS), code, language: options.language ?? "node" };
  const frame = { session, cell, functions: functionNames(functions ?? {}), logs: Boolean(onLog || onDisplay) };
  const callbacks = new Callbacks(options, onDisplay && ((forms) => onDisplay(readDisplay(forms))));
  try {
    const { tag, value } = await send(stringify(frame, "request"), signal, callbacks);
    if (tag === "outcome") return refused(readOutcome(value), signal);
    const { body, instance } = value as { body: unknown; instance?: string };
    const reply = camelCased<CellReply>(body);
    reply.displays = reply.displays.map(readDisplay);
    interpreters.note(session, cell.language, instance, reply, !callbacks.hasThrown);
    return reply;
  } catch (error) {
    if (error instanceof Failure) return refused(error.outcome(), signal);
    throw error;
  } finally {
    await callbacks.finish();
  }
}

/** An abort gives a reply however early it comes, so that the caller has one case to handle. */
function refused(outcome: Outcome, signal?: AbortSignal): CellReply {
  if (outcome.ok) throw new Failure("internal", "the host answered a cell as it would a call", { started: true });
  const { error, started } = outcome;
  if (error.message.includes('does not know the frame "cell"')) {
    const hint = "upgrade the host to this client's version";
    throw new Failure("unavailable", `the host is too old to run cells: ${error.message}`, { hint });
  }
  if (started || error.kind !== "cancelled" || !signal?.aborted) throw new HandlerError(outcome);
  const nothing = { value: null, text: null, displays: [], stdout: "", stderr: "", warnings: [], refusedHosts: [] };
  return { state: "done", ...nothing, error, stateLost: false, truncated: false };
}

function readDisplay(sent: unknown): Display {
  const forms = sent as Record<string, unknown>;
  const { "text/plain": text, "image/png": png } = forms;
  return {
    forms,
    text: typeof text === "string" ? text : "",
    png: typeof png === "string" ? Buffer.from(png, "base64") : null,
  };
}
