// Compiled against the package's declarations, and then run.

import { HandlerError, Host, type Outcome } from "handler-host";

const source = "export const handler = (input, context) => context.call('price', input.sku)";
const price = (sku: string) => sku.length;
const { signal } = new AbortController();

export function forward(host: Host, step: { timeoutMs?: number; signal?: AbortSignal }): Promise<unknown> {
  const { timeoutMs, signal } = step;
  return Promise.all([host.run(source, {}, { timeoutMs, signal }), host.session("a").output({ waitMs: timeoutMs })]);
}

async function main(): Promise<Host> {
  await using host = await Host.start();
  const total: number = await host.call<number>(
    source,
    { sku: "A-1" },
    { language: "node", functions: { price }, signal },
  );
  const outcome: Outcome<number> = await host.run(source, { sku: "A" }, { functions: { price } });
  console.log(total, outcome.ok ? outcome.output.toFixed(1) : outcome.error.message);
  const { value, displays } = await host.session("a").cell<number>("price('A')", { functions: { price }, signal });
  if (value?.toFixed() !== "1" || displays.some(({ png }) => png?.length)) throw new Error("the cell went wrong");
  // @ts-expect-error: options are in camelCase.
  await host.run(source, {}, { timeout_ms: 1 });
  // @ts-expect-error: a handler has a path or a name.
  await host.run({ file: "a.py" });
  return host;
}

main()
  .then((host) => host.call(source))
  .catch((error) => console.log(error instanceof HandlerError && error.outcome.error.message));
