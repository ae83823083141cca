import { type ChildProcess, spawn } from "node:child_process";
import type { Socket } from "node:net";
import type { Link } from "./connection.js";
import { refuseUnknown } from "./options.js";
import { Failure, invalid } from "./outcome.js";

export interface StartOptions {
  /** More flags for `handler serve`, such as `["--handlers", "steps"]`. */
  args?: readonly string[] | undefined;
  /** The `handler` command. By default it is the one that came with the package, or else the one on PATH. */
  binary?: string | undefined;
}

/** Node's pipes are socket pairs, but we may only write to a child's stdin. So the shell moves another one there. */
const MOVE_SOCKET = 'exec "$0" "$@" <&3 3<&-';
const NOT_FOUND = 127;
const MAX_STDERR = 8192;
const EXIT_MS = 10_000;
/** How long its stderr may stay open after it has exited, as its children may hold that too. */
const STDERR_MS = 250;

function packagedBinary(): string | undefined {
  try {
    return require.resolve(`handler-host-${process.platform}-${process.arch}/bin/handler`);
  } catch {
    return undefined;
  }
}

/**
 * Gives a function that starts the host, each time in the same folder.
 * @internal
 */
export function privateHost(options: StartOptions): () => Link {
  refuseUnknown(options, ["args", "binary"]);
  const { args = [], binary = packagedBinary() ?? "handler" } = options;
  if (!Array.isArray(args)) throw invalid("args must be an array of strings");
  if (process.platform !== "linux") {
    throw new Failure("unavailable", "a private host needs Linux", { hint: "use Host.connect, with a server's URL" });
  }
  const [flags, cwd] = [[...args], process.cwd()];
  return () => new PrivateHost(binary, flags, cwd);
}

class PrivateHost implements Link {
  readonly isPinged = false;
  readonly socket: Promise<Socket>;
  readonly #binary: string;
  #child?: ChildProcess;
  #ended?: Promise<void>;
  #stderr = "";

  constructor(binary: string, args: string[], cwd: string) {
    this.#binary = binary;
    this.socket = this.#spawn(args, cwd).catch((error: NodeJS.ErrnoException) => {
      const retryable = ["EAGAIN", "EMFILE", "ENFILE", "ENOMEM"].includes(error.code ?? "");
      throw new Failure("unavailable", `cannot start ${binary} in ${cwd}: ${error.message}`, { retryable });
    });
  }

  async #spawn(args: string[], cwd: string): Promise<Socket> {
    const command = ["-c", MOVE_SOCKET, this.#binary, "serve", "--private", ...args];
    const child = spawn("/bin/sh", command, { cwd, detached: true, stdio: ["ignore", "ignore", "pipe", "pipe"] });
    const failed = new Promise<never>((_, reject) => child.on("error", reject));
    if (child.pid === undefined) return failed;
    // From here on only a kill can fail, and `close` goes by the exit.
    failed.catch(() => {});
    this.#child = child;
    const stderr = child.stderr as Socket;
    stderr.setEncoding("utf8").on("error", () => {});
    stderr.on("data", (text: string) => {
      this.#stderr = (this.#stderr + text).slice(-MAX_STDERR);
    });
    this.#ended = new Promise((resolve) => {
      child.on("close", () => resolve());
      child.on("exit", () => setTimeout(() => stderr.destroy(), STDERR_MS).unref());
    });
    stderr.unref();
    child.unref();
    return child.stdio[3] as Socket;
  }

  async close(): Promise<void> {
    const child = this.#child;
    if (!child) return;
    child.stdio[3]?.destroy();
    // The timer also keeps the process alive for the wait.
    const timer = setInterval(() => child.kill("SIGKILL"), EXIT_MS);
    await this.#ended;
    clearInterval(timer);
  }

  explain(seen: string, wasGreeted: boolean): Failure {
    const { exitCode, signalCode } = this.#child ?? {};
    const ending = signalCode ? `it was killed by ${signalCode}` : exitCode ? `it exited with code ${exitCode}` : seen;
    const why = [ending, this.#stderr.trim()].filter(Boolean).join(": ");
    if (wasGreeted) return new Failure("unavailable", `the private host has ended, as ${why}`, { retryable: true });
    if (this.#stderr.includes("unexpected argument '--private'")) {
      const hint = "upgrade it, or install the binary that comes with this client";
      return new Failure("unavailable", `${this.#binary} is too old to be a private host: it lacks --private`, {
        hint,
      });
    }
    const install = `install the package handler-host-linux-${process.arch}, put handler on PATH, or set binary`;
    const details = { hint: exitCode === NOT_FOUND ? install : null, retryable: Boolean(signalCode) };
    return new Failure("unavailable", `cannot start ${this.#binary}, as ${why}`, details);
  }
}
