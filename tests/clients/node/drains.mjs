// Makes a call whose host function waits for a line on stdin, and prints how that call and a later one ended.

import { once } from "node:events";
import { ECHO, open, python, until } from "./support.mjs";

const host = await open();
async function wait() {
  console.log("waiting");
  await once(process.stdin, "data");
  await until(async () => /cannot connect/.test((await host.run(ECHO, 1, python())).error?.message));
  return "finished";
}
const output = await host.call(
  "def handler(_, context): return context.call('wait', 0)",
  0,
  python({ functions: { wait } }),
);
const { error, started } = await host.run(ECHO, 1, python());
console.log(output, error.kind, error.retryable, started);
