import type { Socket } from "node:net";
import { onAbort } from "./abort.js";
import { FrameReader } from "./frames.js";
import { parse } from "./json.js";
import { cancelled, Failure, invalid } from "./outcome.js";

export const PROTOCOL = 1;
const SILENCE_MS = 60_000;
/** Silence is counted in ticks, so that a program which was itself paused reads what has come before it gives up. */
const TICK_MS = 5_000;

/** The way to one host: a child process, or a socket to a server. */
export interface Link {
  /** Rejects with a `Failure`. */
  socket: Promise<Socket>;
  /** Whether the host sends pings, so that silence means that it has gone. */
  isPinged: boolean;
  /** Resolves once nothing of it is left. */
  close(): Promise<void>;
  /** Why it broke, given what the connection saw. It is asked after `close`. */
  explain(seen: string, wasGreeted: boolean): Failure;
}

/** What a piece of work can do while it is in flight. */
export interface Control {
  cancel(): void;
  /** Answers a host function. Throws if the reply is too long. */
  reply(json: string, number?: number): void;
}

/** A call of a host function. A cell's has a number, as several may be open. */
export interface Question {
  name: string;
  input: unknown;
  number?: number;
}

/** The tag of the frame that starts a piece of work. */
export type WorkTag = "run" | "cell" | "request";

export interface Listener {
  onLog(stream: "stdout" | "stderr", text: string, control: Control): void;
  onDisplay(forms: unknown, control: Control): void;
  onCall(question: Question, control: Control): void;
}

/** The last frame of a piece of work. */
export interface Answer {
  tag: "outcome" | "response";
  value: unknown;
}

interface Work {
  /** Its first frame, until that is sent. */
  unsent?: { tag: string; json: string };
  isCancelled: boolean;
  listener?: Listener;
  control: Control;
  settle(result: Answer | Failure): void;
}

/** One connection and its work. It keeps the process alive only while it has some, and is never opened again. */
export class Connection {
  /** Resolves at the host's greeting, or with the reason why none came. */
  readonly opened: Promise<Failure | undefined>;
  readonly #link: Link;
  readonly #onClosed: () => void;
  readonly #works = new Map<number, Work>();
  readonly #ticker: NodeJS.Timeout;
  #onOpened!: (failure?: Failure) => void;
  #socket?: Socket;
  #closing?: Promise<void>;
  #isGreeted = false;
  #isDraining = false;
  #maxLength = 0;
  #lastId = 0;
  #silentMs = 0;

  constructor(link: Link, onClosed: () => void) {
    this.#link = link;
    this.#onClosed = onClosed;
    this.opened = new Promise((resolve) => {
      this.#onOpened = resolve;
    });
    this.#ticker = setInterval(() => {
      if (this.#silentMs >= SILENCE_MS) this.#lose(`it said nothing for ${SILENCE_MS / 1000} s`);
      this.#silentMs += TICK_MS;
    }, TICK_MS).unref();
    link.socket.then(
      (socket) => this.#listen(socket),
      (failure: Failure) => this.#end(() => failure),
    );
  }

  get takesWork(): boolean {
    return !this.#closing && !this.#isDraining;
  }

  /** Rejects with a `Failure` if the host gives no answer. */
  submit(tag: WorkTag, json: string, signal?: AbortSignal, listener?: Listener): Promise<Answer> {
    return new Promise((resolve, reject) => {
      const id = ++this.#lastId;
      const cancel = () => this.#cancel(id);
      const stopWatching = onAbort(signal, cancel);
      const reply = (text: string, number?: number) => {
        if (this.#works.has(id)) this.#send(number === undefined ? "reply" : `reply:${number}`, id, text);
      };
      const settle = (result: Answer | Failure) => {
        stopWatching();
        this.#works.delete(id);
        if (result instanceof Failure) reject(result);
        else resolve(result);
        if (this.#works.size === 0) this.#rest();
      };
      const work = { unsent: { tag, json }, isCancelled: false, listener, control: { cancel, reply }, settle };
      this.#works.set(id, work);
      this.#socket?.ref();
      if (this.#isGreeted) this.#start(id, work);
    });
  }

  close(): Promise<void> {
    return this.#end(() => cancelled("the host was closed"));
  }

  #listen(socket: Socket): void {
    this.#socket = socket;
    const reader = new FrameReader((tag, id, payload) => this.#receive(tag, id, payload));
    socket.on("error", (error) => this.#lose(error.message));
    for (const event of ["end", "close"]) socket.on(event, () => this.#lose("it closed the connection"));
    socket.on("data", (chunk: Buffer) => {
      this.#silentMs = 0;
      try {
        reader.push(chunk);
      } catch (error) {
        this.#end(() => new Failure("unavailable", `cannot understand the host: ${(error as Error).message}`));
      }
    });
  }

  #receive(tag: string, id: number, payload: Buffer): void {
    if (this.#closing) return;
    const read = <Value>() => parse(payload.toString()) as Value;
    const work = this.#works.get(id);
    switch (tag) {
      case "outcome":
      case "response":
        work?.settle({ tag, value: read() });
        break;
      case "stdout":
      case "stderr":
        work?.listener?.onLog(tag, read(), work.control);
        break;
      case "display":
        work?.listener?.onDisplay(read(), work.control);
        break;
      case "call":
        work?.listener?.onCall(read(), work.control);
        break;
      case "hello":
        this.#greet(read());
        break;
      case "draining":
        this.#isDraining = true;
        if (this.#works.size === 0) this.#rest();
        break;
      case "error":
        this.#lose(read<{ message: string }>().message);
        break;
    }
  }

  #greet(hello: { protocol: number; version: string; max_length: number }): void {
    if (hello.protocol !== PROTOCOL) {
      const theirs = `the host, version ${hello.version}, speaks protocol ${hello.protocol}`;
      const hint = "use a client and a host of the same version";
      this.#end(() => new Failure("unavailable", `${theirs}, and this client speaks protocol ${PROTOCOL}`, { hint }));
      return;
    }
    this.#isGreeted = true;
    this.#maxLength = hello.max_length;
    if (!this.#link.isPinged) clearInterval(this.#ticker);
    this.#onOpened();
    if (this.#works.size === 0) this.#rest();
    for (const [id, work] of this.#works) this.#start(id, work);
  }

  #start(id: number, work: Work): void {
    if (!work.unsent) return;
    try {
      this.#send(work.unsent.tag, id, work.unsent.json);
      work.unsent = undefined;
    } catch (error) {
      if (!(error instanceof Failure)) throw error;
      work.settle(error);
    }
  }

  #send(tag: string, id: number, json: string): void {
    const length = Buffer.byteLength(json);
    if (length > this.#maxLength) {
      const message = `the ${tag.startsWith("reply") ? "result" : "request"} is ${length} bytes long`;
      throw invalid(`${message}, and the host takes ${this.#maxLength}`, "send less, or raise serve.max_body");
    }
    if (!this.#closing) this.#socket?.write(`${tag} ${id} ${length}\n${json}`);
  }

  #cancel(id: number): void {
    const work = this.#works.get(id);
    if (!work || work.isCancelled) return;
    work.isCancelled = true;
    if (work.unsent) work.settle(cancelled("the call was cancelled"));
    else this.#send("cancel", id, "");
  }

  /** No work is left, so nothing here may keep the process alive. */
  #rest(): void {
    if (this.#isGreeted && !this.#isDraining) this.#socket?.unref();
    else this.close();
  }

  #lose(seen: string): void {
    this.#end(() => this.#link.explain(seen, this.#isGreeted));
  }

  #end(why: () => Failure): Promise<void> {
    clearInterval(this.#ticker);
    this.#closing ??= this.#link.close().then(() => {
      const { kind, message, details } = why();
      this.#onOpened(new Failure(kind, message, details));
      for (const work of this.#works.values()) {
        const started = !work.unsent;
        // Work that was cancelled must not look worth another try.
        if (work.isCancelled) work.settle(cancelled("the call was cancelled", started));
        else work.settle(new Failure(kind, message, { ...details, started }));
      }
      this.#onClosed();
    });
    return this.#closing;
  }
}
