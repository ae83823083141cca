import { onAbort } from "./abort.js";
import { cancelled } from "./outcome.js";

/** How many results may wait behind a slow one, for each that may be running. */
const AHEAD = 8;

/** Runs up to `concurrency` inputs at once, and yields the results in order. It leaves none running. */
export async function* inOrder<Result>(
  inputs: Iterable<unknown> | AsyncIterable<unknown>,
  concurrency: number,
  signal: AbortSignal | undefined,
  run: (input: unknown, signal: AbortSignal) => Promise<Result>,
): AsyncGenerator<Result, void, undefined> {
  const stop = new AbortController();
  const results: Promise<Result>[] = [];
  const waiting: (() => void)[] = [];
  const change = () => new Promise<void>((resolve) => waiting.push(resolve));
  const notify = () => {
    for (const wake of waiting.splice(0)) wake();
  };
  const halt = () => {
    stop.abort();
    notify();
  };
  let running = 0;
  let isFed = false;

  // Apart from the loop below, so that inputs which are slow to come hold back no result.
  async function feed(): Promise<void> {
    const ended = () => {
      running--;
      notify();
    };
    for await (const input of inputs) {
      if (stop.signal.aborted) return;
      running++;
      const result = run(input, stop.signal);
      result.then(ended, ended);
      results.push(result);
      notify();
      while (!stop.signal.aborted && (running >= concurrency || results.length >= concurrency * AHEAD)) await change();
      if (stop.signal.aborted) return;
    }
  }

  const throwIfAborted = () => {
    if (signal?.aborted) throw cancelled("the map was cancelled");
  };
  throwIfAborted();
  const stopWatching = onAbort(signal, halt);
  const fed = feed().finally(() => {
    isFed = true;
    notify();
  });
  // An error from the inputs is thrown below, after the results that came before it.
  fed.catch(() => {});
  try {
    while (results.length > 0 || !isFed) {
      throwIfAborted();
      if (results.length === 0) {
        await change();
        continue;
      }
      const result = await results[0];
      throwIfAborted();
      results.shift();
      notify();
      yield result;
    }
    throwIfAborted();
    await fed;
  } finally {
    stopWatching();
    halt();
    await Promise.allSettled(results);
  }
}
