import type { CellReply } from "./cell.js";

const LOST_UNSEEN =
  "an earlier cell was interrupted and did not stop, so the variables of the cells before it are gone.";
const LOST_WITH_HOST = "the host is not the one that ran the earlier cells, so their variables are gone.";
const MAX_INTERPRETERS = 4096;

/**
 * Remembers where each interpreter's last cell ran, as a new host knows nothing of what an old one has lost.
 * @internal
 */
export class Interpreters {
  /** The host's instance, and a loss that is still to be told. */
  readonly #last = new Map<string, { instance?: string; loss?: string }>();

  /** Adds a loss to the reply, or keeps it for the next one if nobody reads this. */
  note(session: string, language: string, instance: string | undefined, reply: CellReply, isRead: boolean): void {
    const key = keyOf(session, language);
    const before = this.#last.get(key) ?? { instance };
    let loss = before.instance === instance ? before.loss : LOST_WITH_HOST;
    if (reply.stateLost) loss = isRead ? undefined : LOST_UNSEEN;
    this.#last.delete(key);
    this.#last.set(key, { instance, loss: isRead ? undefined : loss });
    if (this.#last.size > MAX_INTERPRETERS) this.#last.delete(this.#last.keys().next().value as string);
    if (!loss) return;
    reply.stateLost = true;
    reply.warnings.push(loss);
  }

  forget(session: string): void {
    for (const language of ["python", "node"]) this.#last.delete(keyOf(session, language));
  }
}

/** Every other language runs in Node. */
function keyOf(session: string, language: string): string {
  return `${/^py/i.test(language) ? "python" : "node"} ${session}`;
}
