import { readdirSync, readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { Host } from "handler-host";

export const { SERVER_URL: url, SERVER_TOKEN: token } = process.env;
export const ECHO = "def handler(input): return input";
/** Starts a child whose command line holds the input, says so, and waits. */
export const TREE = `
import subprocess
def handler(mark):
    child = subprocess.Popen(["sh", "-c", "sleep 200; :", mark])
    print("started", flush=True)
    child.wait()
`;

export const python = (options) => ({ language: "python", ...options });
export const open = (args = []) => (url ? Host.connect({ url, token }) : Host.start({ args }));

export function isRunning(mark) {
  return readdirSync("/proc").some((name) => {
    try {
      return readFileSync(`/proc/${name}/cmdline`, "latin1").includes(mark);
    } catch {
      return false;
    }
  });
}

export async function until(condition) {
  while (!(await condition())) await sleep(10);
}

/** A promise with its own `resolve`. */
export function latch() {
  let resolve;
  const promise = new Promise((given) => {
    resolve = given;
  });
  return Object.assign(promise, { resolve });
}

export async function collect(iterable) {
  const items = [];
  for await (const item of iterable) items.push(item);
  return items;
}
