// Node's `Buffer`.
"use strict";

const { codec, findCodec, wholeCharacters } = require("./encoding.js");
const { bytesOf, coded, define } = require("./host.js");
const { lacking } = require("./unsupported.js");

const RUN = 4096;

/** @type {any} The constructor takes a length or memory, as typed arrays' own methods expect, or a text, as old code does. */
const Buffer = class Buffer extends Uint8Array {
  /** @param {any} value @param {any} [encodingOrOffset] @param {number} [length] */
  constructor(value, encodingOrOffset, length) {
    super(typeof value === "string" ? codec(encodingOrOffset).encode(value) : value, encodingOrOffset, length);
  }
};

/** @param {Uint8Array} bytes */
const wrap = (bytes) => new Buffer(bytes.buffer, bytes.byteOffset, bytes.length);

/** @param {any} value @param {unknown} [encoding] @returns {Uint8Array} */
const toBytes = (value, encoding) => (typeof value === "string" ? codec(encoding).encode(value) : bytesOf(value));

/** @param {unknown} size */
function zeros(size) {
  if (typeof size === "number") return new Buffer(size);
  throw coded(TypeError, "ERR_INVALID_ARG_TYPE", 'The "size" argument must be of type number');
}

/** @param {Uint8Array} a @param {Uint8Array} b */
function compare(a, b) {
  // As text, the engine compares long runs many times faster than a loop can.
  const run = (/** @type {Uint8Array} */ bytes) => codec("base64").decode(bytes.subarray(at, at + RUN));
  let at = 0;
  while (at + RUN < Math.min(a.length, b.length) && run(a) === run(b)) at += RUN;
  for (; at < a.length && at < b.length; at++) if (a[at] !== b[at]) return Math.sign(a[at] - b[at]);
  return Math.sign(a.length - b.length);
}

/** @param {Uint8Array} bytes @param {"indexOf" | "lastIndexOf"} method @param {any} value @param {any} [start] @param {unknown} [encoding] */
function search(bytes, method, value, start, encoding) {
  if (typeof start === "string") [start, encoding] = [undefined, start];
  const needle = typeof value === "number" ? Uint8Array.of(value) : toBytes(value, encoding);
  const step = method === "indexOf" ? 1 : -1;
  const last = bytes.length - needle.length;
  const offset = Math.trunc(start);
  let at = Number.isNaN(offset) ? (step > 0 ? 0 : last) : offset < 0 ? bytes.length + offset : offset;
  for (at = step > 0 ? Math.max(at, 0) : Math.min(at, last); at >= 0 && at <= last; at += step) {
    if (!needle.length || (bytes[at] === needle[0] && !compare(bytes.subarray(at, at + needle.length), needle)))
      return at;
  }
  return needle.length ? -1 : Math.min(Math.max(at, 0), bytes.length);
}

Object.assign(Buffer, {
  /** @param {any} value @param {any} [encodingOrOffset] @param {number} [length] */
  from(value, encodingOrOffset, length) {
    if (typeof value === "string") return wrap(codec(encodingOrOffset).encode(value));
    if (value instanceof ArrayBuffer || value instanceof SharedArrayBuffer) {
      return new Buffer(value, encodingOrOffset, length);
    }
    if (value instanceof String) return Buffer.from(`${value}`, encodingOrOffset);
    if (value?.type === "Buffer" && Array.isArray(value.data)) return new Buffer(value.data);
    if (typeof value === "object" && value?.length !== undefined) return new Buffer(value);
    const message = "The first argument must be a string, a Buffer, an ArrayBuffer or an array-like object";
    throw coded(TypeError, "ERR_INVALID_ARG_TYPE", message);
  },
  /** @param {number} size @param {unknown} [fill] @param {unknown} [encoding] */
  alloc: (size, fill, encoding) => (fill ? zeros(size).fill(fill, 0, size, encoding) : zeros(size)),
  allocUnsafe: zeros,
  allocUnsafeSlow: zeros,
  byteLength: (/** @type {unknown} */ value, /** @type {unknown} */ encoding) => toBytes(value, encoding).length,
  isBuffer: (/** @type {unknown} */ value) => value instanceof Buffer,
  isEncoding: (/** @type {unknown} */ name) => typeof name === "string" && findCodec(name) !== undefined,
  compare,
  /** @param {Uint8Array[]} parts */
  concat(parts, length = parts.reduce((sum, part) => sum + part.length, 0)) {
    const whole = new Buffer(length);
    let at = 0;
    for (const part of parts) at += Buffer.prototype.copy.call(bytesOf(part), whole, at);
    return whole;
  },
});

/** @type {Record<string, (this: Uint8Array, ...values: any[]) => unknown>} */
const methods = {
  /** @this {Uint8Array} @param {unknown} [encoding] */
  toString(encoding, start = 0, end = Infinity) {
    return codec(encoding).decode(bytesOf(this).subarray(Math.max(start, 0), Math.max(end, 0)));
  },
  toJSON() {
    return { type: "Buffer", data: Array.from(this) };
  },
  slice(start, end) {
    return this.subarray(start, end);
  },
  equals(other) {
    return compare(this, bytesOf(other)) === 0;
  },
  compare(other, otherStart, otherEnd, start, end) {
    return compare(this.subarray(start, end), other.subarray(otherStart, otherEnd));
  },
  copy(target, at = 0, start = 0, end = Infinity) {
    const part = this.subarray(start, end).subarray(0, Math.max(target.length - at, 0));
    if (part.length) target.set(part, at);
    return part.length;
  },
  write(text, ...rest) {
    const encoding = rest.find((each) => typeof each === "string");
    const [at = 0, length = this.length] = rest.filter((each) => typeof each !== "string");
    let bytes = toBytes(text, encoding).subarray(0, Math.min(length, this.length - at));
    if (codec(encoding) === codec("utf8")) bytes = bytes.subarray(0, wholeCharacters(bytes));
    this.set(bytes, at);
    return bytes.length;
  },
  fill(value, ...rest) {
    const encoding = rest.find((each) => typeof each === "string");
    const [start = 0, end = this.length] = rest.filter((each) => typeof each !== "string");
    const pattern = typeof value === "string" || ArrayBuffer.isView(value) ? toBytes(value, encoding) : [value];
    const part = bytesOf(this).subarray(start, end);
    part.set(pattern.length ? pattern.slice(0, part.length) : [0].slice(0, part.length));
    for (let done = pattern.length || 1; done < part.length; done *= 2) part.copyWithin(done, 0, done);
    return this;
  },
  indexOf(value, start, encoding) {
    return search(bytesOf(this), "indexOf", value, start, encoding);
  },
  lastIndexOf(value, start, encoding) {
    return search(bytesOf(this), "lastIndexOf", value, start, encoding);
  },
  includes(value, start, encoding) {
    return search(bytesOf(this), "indexOf", value, start, encoding) >= 0;
  },
};
methods.toLocaleString = methods.toString;

/** @param {Uint8Array} bytes @param {number} at @param {number} size @returns {any} */
function viewAt(bytes, at, size) {
  if (!Number.isInteger(at) || at < 0 || at + size > bytes.length) {
    throw coded(RangeError, "ERR_OUT_OF_RANGE", `The value of "offset" is out of range. Received ${at}`);
  }
  return new DataView(bytes.buffer, bytes.byteOffset + at, size);
}

// Node's name for each kind of number, and DataView's.
for (const kind of "Int8 Uint8 Int16 Uint16 Int32 Uint32 BigInt64 BigUint64 Float32 Float64".split(" ")) {
  const size = Number(/\d+/.exec(kind)) / 8;
  const name = { Float32: "Float", Float64: "Double" }[kind] ?? kind;
  for (const order of size === 1 ? [""] : ["LE", "BE"]) {
    for (const spelling of [name, name.replace("Uint", "UInt")]) {
      methods[`read${spelling}${order}`] = function (at = 0) {
        return viewAt(this, at, size)[`get${kind}`](0, order === "LE");
      };
      methods[`write${spelling}${order}`] = function (value, at = 0) {
        const limit = 2n ** BigInt(size * 8 - (kind.includes("Uint") ? 0 : 1));
        if (name === kind && (value >= limit || value < (kind.includes("Uint") ? 0 : -limit))) {
          throw coded(RangeError, "ERR_OUT_OF_RANGE", `The value of "value" is out of range. Received ${value}`);
        }
        viewAt(this, at, size)[`set${kind}`](0, value, order === "LE");
        return at + size;
      };
    }
  }
}
define(Buffer.prototype, methods);
const rare = `readIntBE readIntLE readUIntBE readUIntLE writeIntBE writeIntLE writeUIntBE writeUIntLE swap16 swap32 swap64`;
lacking(Buffer.prototype, "Buffer's ", `${rare} ${rare.replaceAll("UInt", "Uint")}`);
lacking(Buffer, "Buffer.", "copyBytesFrom");

module.exports = { Buffer, toBytes, wrap };
