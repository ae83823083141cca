import { invalid } from "./outcome.js";

const watchers = new WeakMap<AbortSignal, Set<() => void>>();

function notify(this: AbortSignal): void {
  for (const watcher of watchers.get(this) ?? []) watcher();
}

/**
 * Calls `watcher` on an abort, until the returned function is called. All the calls that share a signal share one
 * listener, as Node warns of a leak at the eleventh.
 */
export function onAbort(signal: AbortSignal | undefined, watcher: () => void): () => void {
  if (signal == null) return () => {};
  if (typeof signal.addEventListener !== "function") throw invalid("signal must be an AbortSignal");
  const all = watchers.get(signal) ?? new Set();
  watchers.set(signal, all);
  if (all.size === 0) signal.addEventListener("abort", notify);
  all.add(watcher);
  return () => {
    all.delete(watcher);
    if (all.size === 0) signal.removeEventListener("abort", notify);
  };
}
