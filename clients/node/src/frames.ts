const MAX_HEADER = 256;
const NOTHING = Buffer.alloc(0);

/** Cuts a stream into frames. It copies a byte once at most, however many pieces a frame arrives in. */
export class FrameReader {
  readonly #onFrame: (tag: string, id: number, payload: Buffer) => void;
  #header = "";
  #unfinished?: { tag: string; id: number; payload: Buffer; filled: number };

  constructor(onFrame: (tag: string, id: number, payload: Buffer) => void) {
    this.#onFrame = onFrame;
  }

  /** Throws if the stream does not hold frames. */
  push(chunk: Buffer): void {
    let rest = chunk;
    while (rest.length > 0) rest = this.#unfinished ? this.#fill(this.#unfinished, rest) : this.#begin(rest);
  }

  #begin(bytes: Buffer): Buffer {
    const end = bytes.indexOf("\n");
    this.#header += bytes.toString("latin1", 0, end === -1 ? bytes.length : end);
    if (end === -1 && this.#header.length <= MAX_HEADER) return NOTHING;
    const header = this.#header.length <= MAX_HEADER && /^(\S+) (\d+) (\d+)$/.exec(this.#header);
    if (!header) throw new Error("it sent something that is not a frame");
    this.#header = "";
    const [tag, id, length] = [header[1], Number(header[2]), Number(header[3])];
    const rest = bytes.subarray(end + 1);
    if (rest.length < length) {
      this.#unfinished = { tag, id, payload: Buffer.allocUnsafe(length), filled: 0 };
      return rest;
    }
    this.#onFrame(tag, id, rest.subarray(0, length));
    return rest.subarray(length);
  }

  #fill(frame: { tag: string; id: number; payload: Buffer; filled: number }, bytes: Buffer): Buffer {
    const copied = bytes.copy(frame.payload, frame.filled);
    frame.filled += copied;
    if (frame.filled === frame.payload.length) {
      this.#unfinished = undefined;
      this.#onFrame(frame.tag, frame.id, frame.payload);
    }
    return bytes.subarray(copied);
  }
}
