import { AsyncResource } from "node:async_hooks";
import { inspect, types } from "node:util";
import type { Control, Listener, Question } from "./connection.js";
import { stringify } from "./json.js";
import { Failure } from "./outcome.js";
import type { CallOptions, HostFunction } from "./request.js";

/** The caller's code that one call or cell runs: its host functions, and what gets its logs and displays. */
export class Callbacks implements Listener {
  readonly #functions: Record<string, HostFunction>;
  readonly #onLog: CallOptions["onLog"];
  readonly #onDisplay?: (forms: unknown) => unknown;
  /** They see the AsyncLocalStorage of their own call, and not that of whichever call opened the socket. */
  readonly #scope = new AsyncResource("handler-host");
  readonly #unfinishedLogs = new Set<Promise<unknown>>();
  #ended?: AbortController;
  #thrown?: { error: unknown };

  constructor({ functions, onLog }: CallOptions, onDisplay?: (forms: unknown) => unknown) {
    this.#functions = functions ?? {};
    this.#onLog = onLog;
    this.#onDisplay = onDisplay;
  }

  /** Whether `finish` will throw, so that the caller gets no result. */
  get hasThrown(): boolean {
    return this.#thrown !== undefined;
  }

  onLog(stream: "stdout" | "stderr", text: string, control: Control): void {
    this.#tell(this.#onLog, { stream, text }, control);
  }

  onDisplay(forms: unknown, control: Control): void {
    this.#tell(this.#onDisplay, forms, control);
  }

  #tell<Value>(callback: ((value: Value) => unknown) | undefined, value: Value, control: Control): void {
    if (this.#thrown || !callback) return;
    const fail = (error: unknown) => {
      this.#thrown ??= { error };
      control.cancel();
    };
    try {
      const result = this.#scope.runInAsyncScope(callback, undefined, value);
      if (!isThenable(result)) return;
      const logged: Promise<unknown> = Promise.resolve(result).then(() => this.#unfinishedLogs.delete(logged), fail);
      this.#unfinishedLogs.add(logged);
    } catch (error) {
      fail(error);
    }
  }

  onCall(question: Question, control: Control): void {
    this.#scope.runInAsyncScope(this.#answer, this, question, control).catch(control.cancel);
  }

  async #answer({ name, input, number }: Question, control: Control): Promise<void> {
    try {
      // The name comes from the other side, so it must not reach what the object inherits.
      if (!Object.hasOwn(this.#functions, name)) throw new ReferenceError(`there is no function named ${name}`);
      this.#ended ??= new AbortController();
      const output = await this.#functions[name](input, { signal: this.#ended.signal });
      control.reply(`{"output":${stringify(output, "result")}}`, number);
    } catch (error) {
      // By way of UTF-8, as the host takes no half of a surrogate pair.
      control.reply(JSON.stringify({ error: Buffer.from(describe(error)).toString() }), number);
    }
  }

  /** Tells the functions that the call has ended, waits for the other callbacks, and throws what one threw. */
  async finish(): Promise<void> {
    this.#ended?.abort();
    await Promise.all(this.#unfinishedLogs);
    if (this.#thrown) throw this.#thrown.error;
  }
}

function isThenable(value: unknown): value is PromiseLike<unknown> {
  return typeof (value as PromiseLike<unknown> | undefined)?.then === "function";
}

function describe(error: unknown): string {
  if (error instanceof Failure) return error.message;
  if (error instanceof Error || types.isNativeError(error)) {
    // A subclass that sets no name of its own would pass for a plain Error.
    return `${(error.name === "Error" && error.constructor.name) || error.name}: ${error.message}`;
  }
  const message = (error as { message?: unknown } | null | undefined)?.message;
  if (typeof message === "string") return message;
  // An object's members may be secrets, and the handler is not trusted with them.
  return typeof error === "string" ? error : `the function threw ${inspect(error, { depth: -1 })}`;
}
