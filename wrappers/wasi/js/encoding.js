// Text to bytes and back: Node's encodings, `TextEncoder` and `TextDecoder`.
"use strict";

const { bytesOf, coded, natives, wellFormed } = require("./host.js");
const { unsupported } = require("./unsupported.js");

/** @type {any} QuickJS has the base64 and hex methods. */
const Bytes = Uint8Array;
const { toBase64, toHex } = Bytes.prototype;
const ARGUMENTS_AT_ONCE = 8192;

/** @param {Uint8Array | Uint16Array} codes */
function fromCodes(codes) {
  let text = "";
  for (let at = 0; at < codes.length; at += ARGUMENTS_AT_ONCE) {
    text += String.fromCharCode(...codes.subarray(at, at + ARGUMENTS_AT_ONCE));
  }
  return text;
}

/** @param {string} text @param {Uint8Array | Uint16Array} codes */
function toCodes(text, codes) {
  for (let at = 0; at < text.length; at++) codes[at] = text.charCodeAt(at);
  return new Uint8Array(codes.buffer);
}

/** Node takes either alphabet, skips other characters and stops at the padding. @param {string} text */
function fromBase64(text) {
  const digits = text
    .split("=", 1)[0]
    .replaceAll("-", "+")
    .replaceAll("_", "/")
    .replace(/[^A-Za-z0-9+/]/g, "");
  return Bytes.fromBase64(digits.length % 4 === 1 ? digits.slice(0, -1) : digits);
}

/** @param {string} text */
function fromHex(text) {
  const end = text.search(/[^0-9a-f]|$/i);
  return Bytes.fromHex(text.slice(0, end - (end % 2)));
}

/** @typedef {{encode(text: string): Uint8Array, decode(bytes: Uint8Array): string}} Codec */

/** @type {Codec} */
const utf8 = { encode: (text) => natives.encode(wellFormed(text)), decode: (bytes) => natives.decode(bytes) };
/** @type {Codec} */
const latin1 = { encode: (text) => toCodes(text, new Uint8Array(text.length)), decode: fromCodes };
/** @type {Codec} */
const utf16le = {
  encode: (text) => toCodes(text, new Uint16Array(text.length)),
  decode: (bytes) => fromCodes(new Uint16Array(new Uint8Array(bytes).buffer, 0, bytes.length >> 1)),
};

/** @type {Map<string, Codec>} */
const CODECS = new Map(
  Object.entries({
    utf8,
    latin1,
    binary: latin1,
    utf16le,
    ucs2: utf16le,
    ascii: { ...latin1, decode: (/** @type {Uint8Array} */ bytes) => fromCodes(bytes.map((byte) => byte & 0x7f)) },
    hex: { encode: fromHex, decode: (/** @type {Uint8Array} */ bytes) => toHex.call(bytes) },
    base64: { encode: fromBase64, decode: (/** @type {Uint8Array} */ bytes) => toBase64.call(bytes) },
    base64url: {
      encode: fromBase64,
      decode: (/** @type {Uint8Array} */ bytes) => toBase64.call(bytes, { alphabet: "base64url", omitPadding: true }),
    },
  }),
);

/** @param {unknown} name */
const findCodec = (name) => CODECS.get(`${name}`.toLowerCase().replace("-", ""));

/** @param {unknown} [name] */
function codec(name) {
  const found = name ? findCodec(name) : utf8;
  if (!found) throw coded(TypeError, "ERR_UNKNOWN_ENCODING", `Unknown encoding: ${name}`);
  return found;
}

/** The length of `bytes` without a last character that is cut short. @param {Uint8Array} bytes */
function wholeCharacters(bytes) {
  for (let at = bytes.length - 1; at >= 0 && at >= bytes.length - 3; at--) {
    if ((bytes[at] & 0xc0) === 0x80) continue;
    return Math.clz32(~bytes[at] << 24) > bytes.length - at ? at : bytes.length;
  }
  return bytes.length;
}

class TextEncoder {
  get encoding() {
    return "utf-8";
  }

  encode(text = "") {
    return utf8.encode(text);
  }

  /** @param {string} text @param {Uint8Array} target */
  encodeInto(text, target) {
    const fitting = utf8.encode(text).subarray(0, target.length);
    const bytes = fitting.subarray(0, wholeCharacters(fitting));
    target.set(bytes);
    return { read: utf8.decode(bytes).length, written: bytes.length };
  }
}

class TextDecoder {
  /** @type {Uint8Array} */
  #held = new Uint8Array();
  #begun = false;

  constructor(label = "utf-8", { fatal = false, ignoreBOM = false } = {}) {
    const name = /^utf-?(8|16(le)?)$/.exec(`${label}`.trim().toLowerCase())?.[1];
    if (!name) throw unsupported(`TextDecoder for ${label}`);
    this.encoding = name === "8" ? "utf-8" : "utf-16le";
    this.fatal = Boolean(fatal);
    this.ignoreBOM = Boolean(ignoreBOM);
  }

  /** @param {ArrayBufferView | ArrayBuffer} data */
  decode(data = new Uint8Array(), { stream = false } = {}) {
    let bytes = bytesOf(data);
    if (this.#held.length) bytes = new Uint8Array([...this.#held, ...bytes]);
    const end = stream ? this.#whole(bytes) : bytes.length;
    this.#held = bytes.slice(end);
    bytes = bytes.subarray(0, end);
    let text = wellFormed(codec(this.encoding).decode(bytes));
    if (this.encoding !== "utf-8" && bytes.length % 2) text += "\ufffd";
    if (this.fatal && text.includes("\ufffd") && toHex.call(codec(this.encoding).encode(text)) !== toHex.call(bytes)) {
      const message = `The encoded data was not valid for encoding ${this.encoding}`;
      throw coded(TypeError, "ERR_ENCODING_INVALID_ENCODED_DATA", message);
    }
    const isStart = !this.#begun;
    this.#begun = stream && (this.#begun || text !== "");
    return isStart && !this.ignoreBOM && text[0] === "\ufeff" ? text.slice(1) : text;
  }

  /** @param {Uint8Array} bytes */
  #whole(bytes) {
    if (this.encoding === "utf-8") return wholeCharacters(bytes);
    const even = bytes.length & ~1;
    return (bytes[even - 1] & 0xfc) === 0xd8 ? even - 2 : even;
  }
}

module.exports = { TextDecoder, TextEncoder, codec, findCodec, wholeCharacters };
