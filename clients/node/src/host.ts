/// <reference lib="esnext.disposable" preserve="true" />

import { Callbacks } from "./callbacks.js";
import { type Answer, Connection, type Link, type Listener, type WorkTag } from "./connection.js";
import { Interpreters } from "./interpreters.js";
import { isRecord, stringify } from "./json.js";
import { inOrder } from "./map.js";
import { camelCased } from "./names.js";
import { refuseUnknown } from "./options.js";
import { cancelled, Failure, HandlerError, invalid, type Outcome, raise, readOutcome } from "./outcome.js";
import { privateHost, type StartOptions } from "./private-host.js";
import {
  type CallOptions,
  type Cancellable,
  encodeInput,
  type Handler,
  prepare,
  submission,
  type Template,
} from "./request.js";
import {
  type HistoryOptions,
  type RunOptions,
  type RunRecord,
  Runs,
  type SubmitOptions,
  type Submitted,
} from "./runs.js";
import { type ConnectOptions, server } from "./server.js";
import { Session, type SessionStatus } from "./session.js";

export interface MapOptions extends Omit<CallOptions, "id"> {
  /** How many calls may be in flight, from 1 to 1,024. The default is 8. */
  concurrency?: number | undefined;
}

export interface CheckOptions extends Cancellable {
  /** The languages to check, in place of the host's usual ones. */
  language?: string | readonly string[] | undefined;
  runtime?: "process" | "wasi" | undefined;
}

export interface CheckReport {
  ok: boolean;
  checks: { name: string; ok: boolean; detail: string; hint?: string | null }[];
  protections: string[];
}

export interface NamedHandler {
  name: string;
  language: string;
  description?: string | null;
  inputSchema?: unknown;
  outputSchema?: unknown;
}

/** Half of the fewest slots that a host has by default, so that each call's host function can make a call too. */
const CONCURRENCY = 8;
/** The default length of the host's queue. */
const MAX_CONCURRENCY = 1024;

/** Runs handlers, on a private host or on a server. Any number of calls may share it. */
export class Host {
  readonly #open: () => Link;
  readonly #isPrivate: boolean;
  /** The newest one, and any that are still finishing. */
  readonly #connections = new Set<Connection>();
  readonly #runs = new Runs(this.#ask.bind(this));
  readonly #interpreters = new Interpreters();
  #newest?: Connection;
  #isClosed = false;

  private constructor(open: () => Link, isPrivate: boolean) {
    this.#open = open;
    this.#isPrivate = isPrivate;
  }

  /** Starts a private host, which ends with this process. Rejects with a `HandlerError` if it cannot start. */
  static async start(options: StartOptions = {}): Promise<Host> {
    try {
      const host = new Host(privateHost(options), true);
      const failure = await host.#connection().opened;
      if (failure) throw failure;
      return host;
    } catch (error) {
      raise(error);
    }
  }

  /** Uses a server. The first call opens the connection, so the server need not be up yet. */
  static connect(options: ConnectOptions): Host {
    try {
      return new Host(server(options), false);
    } catch (error) {
      raise(error);
    }
  }

  /** Gives the handler's result, or rejects with a `HandlerError`. */
  async call<Output = unknown>(handler: Handler, input?: unknown, options: CallOptions = {}): Promise<Output> {
    const outcome = await this.run<Output>(handler, input, options);
    if (!outcome.ok) throw new HandlerError(outcome);
    return outcome.output;
  }

  /** Gives the outcome, however the call ends. It rejects only with what your own code threw, as in `onLog`. */
  run<Output = unknown>(handler: Handler, input?: unknown, options: CallOptions = {}): Promise<Outcome<Output>> {
    return this.#run(() => prepare(handler, options, this.#isPrivate), input, options);
  }

  /** Runs several inputs at once, and yields their outcomes in order. Leaving early cancels the rest. */
  async *map<Output = unknown>(
    handler: Handler,
    inputs: Iterable<unknown> | AsyncIterable<unknown>,
    options: MapOptions = {},
  ): AsyncGenerator<Outcome<Output>, void, undefined> {
    try {
      const { concurrency = CONCURRENCY, ...shared } = options;
      if (!Number.isInteger(concurrency) || concurrency < 1 || concurrency > MAX_CONCURRENCY) {
        throw invalid(`concurrency must be a whole number from 1 to ${MAX_CONCURRENCY}`);
      }
      if ((shared as CallOptions).id != null) throw invalid("a map takes no id, as each of its calls needs its own");
      const template = await prepare(handler, shared, this.#isPrivate);
      yield* inOrder(inputs, concurrency, shared.signal, (input, signal) => {
        // Every further input would fail too, and there may be no end to them.
        if (this.#isClosed) throw cancelled("the host was closed");
        return this.#run<Output>(() => template, input, { ...shared, signal });
      });
    } catch (error) {
      raise(error);
    }
  }

  /** Has the server store a run, which outlives this connection. A refusal rejects with a `HandlerError`. */
  async submit(handler: Handler, input?: unknown, options: SubmitOptions = {}): Promise<Submitted> {
    try {
      const frame = await submission(handler, input, options, this.#isPrivate);
      return (await this.#request(frame, "POST /v1/runs", options.signal)) as Submitted;
    } catch (error) {
      raise(error);
    }
  }

  /** A run's record, with its outcome once it is done. */
  getRun<Output = unknown>(id: string, options: RunOptions = {}): Promise<RunRecord<Output>> {
    return this.#runs.get<Output>(id, options).catch(raise);
  }

  /** A submitted run's outcome. It keeps asking through errors that are retryable. A signal ends only the wait. */
  wait<Output = unknown>(id: string, options: RunOptions = {}): Promise<Outcome<Output>> {
    return this.#runs.wait<Output>(id, options).catch(raise);
  }

  /** Cancels a run. Gives false if none with this id is queued or running. */
  cancel(id: string, options: RunOptions = {}): Promise<boolean> {
    return this.#runs.cancel(id, options).catch(raise);
  }

  /** Yields the records that match every filter, newest first. It asks for each page as you reach it. */
  async *history(options: HistoryOptions = {}): AsyncGenerator<RunRecord, void, undefined> {
    try {
      yield* this.#runs.history(options);
    } catch (error) {
      raise(error);
    }
  }

  /** Tries the host's interpreters and sandbox. A check that fails is in the report, and is not thrown. */
  async check(options: CheckOptions = {}): Promise<CheckReport> {
    const { language = [], runtime, ...rest } = options;
    const query = new URLSearchParams(runtime ? { runtime } : {});
    for (const name of [language].flat()) query.append("language", name);
    return this.#get(`/v1/check?${query}`, rest);
  }

  /** The handlers that the host serves by name. */
  async handlers(options: Cancellable = {}): Promise<NamedHandler[]> {
    const { handlers } = await this.#get<{ handlers: unknown[] }>("/v1/handlers", options);
    return handlers.map(camelCased<NamedHandler>);
  }

  /** The session of this name, whether or not it has started. */
  session(name: string): Session {
    if (typeof name !== "string" || name === "") raise(invalid("a session needs a name"));
    return new Session(name, this.#ask.bind(this), this.#send.bind(this, "cell"), this.#interpreters);
  }

  async sessions(options: Cancellable = {}): Promise<SessionStatus[]> {
    const { sessions } = await this.#get<{ sessions: unknown[] }>("/v1/sessions", options);
    return sessions.map(camelCased<SessionStatus>);
  }

  /** Cancels the calls in flight. A private host has exited, with its sessions, by the time this resolves. */
  async close(): Promise<void> {
    this.#isClosed = true;
    await Promise.all(Array.from(this.#connections, (connection) => connection.close()));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  #connection(): Connection {
    if (this.#newest?.takesWork) return this.#newest;
    const connection = new Connection(this.#open(), () => this.#connections.delete(connection));
    this.#connections.add(connection);
    this.#newest = connection;
    return connection;
  }

  #send(tag: WorkTag, json: string, signal?: AbortSignal, listener?: Listener): Promise<Answer> {
    if (signal?.aborted) throw cancelled("the call was cancelled");
    if (this.#isClosed) throw new Failure("unavailable", "the host was closed");
    return this.#connection().submit(tag, json, signal, listener);
  }

  async #run<Output>(
    getTemplate: () => Template | Promise<Template>,
    input: unknown,
    options: CallOptions,
  ): Promise<Outcome<Output>> {
    let callbacks: Callbacks | undefined;
    try {
      // Before any wait, as the caller may go on to change the input.
      const encoded = encodeInput(input);
      const template = await getTemplate();
      if (options.functions || options.onLog) callbacks = new Callbacks(options);
      const { value } = await this.#send("run", template(encoded), options.signal, callbacks);
      return readOutcome(value) as Outcome<Output>;
    } catch (error) {
      if (error instanceof Failure) return error.outcome(options ?? {});
      throw error;
    } finally {
      if (callbacks) await callbacks.finish();
    }
  }

  async #get<Result>(path: string, options: Cancellable): Promise<Result> {
    try {
      refuseUnknown(options, ["signal"]);
      return (await this.#ask("GET", path, undefined, options.signal)) as Result;
    } catch (error) {
      raise(error);
    }
  }

  async #ask(method: string, path: string, sent: unknown, signal?: AbortSignal): Promise<unknown> {
    return this.#request(stringify({ method, path, body: sent }, "request"), `${method} ${path}`, signal);
  }

  async #request(frame: string, route: string, signal?: AbortSignal): Promise<unknown> {
    const { tag, value } = await this.#send("request", frame, signal);
    const { status, body } =
      tag === "response" ? (value as { status: number; body: unknown }) : { status: 500, body: value };
    // A report of failed checks comes with 503.
    if (status < 300 || (isRecord(body) && "checks" in body)) return body;
    const outcome = isRecord(body) && isRecord(body.error) && readOutcome(body);
    if (outcome && !outcome.ok) throw new HandlerError(outcome);
    throw new Failure("internal", `the host answered ${route} with status ${status}`, { started: true });
  }
}
