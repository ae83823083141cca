// Dates from text. Beyond the standard's own format every engine guesses, and QuickJS guesses differently from Node.
// So the usual forms are read here, as Node reads them, and QuickJS's guess at any other is refused.
"use strict";

const { define, globals } = require("./host.js");
const { unsupported } = require("./unsupported.js");

const NativeDate = Date;
const MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split(" ");
/** Hours from UTC. @type {Record<string, number>} */
const ZONES = { z: 0, ut: 0, utc: 0, gmt: 0, edt: -4, est: -5, cdt: -5, cst: -6, mdt: -6, mst: -7, pdt: -7, pst: -8 };

/** What the standard defines, and so QuickJS can read, many times faster. */
const PLAIN = /^\d{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12]\d|3[01])(?:T(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d{3})?Z?)?$/;

const { raw } = String;
const SECONDS = raw`(?::(?<second>[0-5]\d)(?:\.(?<fraction>\d{1,9}))?)?`;
const OFFSET = raw`(?<sign>[+-])(?<hours>[01]\d|2[0-3])`;
const STANDARD = raw`(?<year>\d{4}|\+\d{6}|-(?!0{6})\d{6})(?:-(?<month>0[1-9]|1[0-2])(?:-(?<day>0[1-9]|[12]\d|3[01]))?)?`;
const STANDARD_TIME = raw`(?:t(?<hour>\d\d):(?<minute>\d\d)${SECONDS}(?:z|${OFFSET}:?(?<minutes>[0-5]\d))?)?`;
const LONG_YEAR = raw`(?<year>[1-9]\d{3})`;
const YEAR = raw`(?<year>[1-9]\d{3}|\d\d)`;
const NAME = raw`(?<name>${MONTHS.join("|")})[a-z]*`;
const DAY = raw`(?<day>0?[1-9]|[12]\d|3[01])`;
const WEEKDAY = " *(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?";
const ZONE = raw`(?:(?: +|(?=z))(?<zone>${Object.keys(ZONES).join("|")})|(?: +gmt| +utc| *)${OFFSET}(?::?(?<minutes>[0-5]\d))?)?`;
const CLOCK = raw`(?<hour>[01]?\d|2[0-4]):(?<minute>[0-5]\d)${SECONDS}(?: (?<half>am|pm)\b)?${ZONE}`;
const FORMS = [
  STANDARD + STANDARD_TIME,
  raw`${LONG_YEAR}-(?<month>\d\d)-(?<day>\d\d)${STANDARD_TIME}`,
  ...[
    raw`${LONG_YEAR}[-/.](?<month>\d\d?)[-/.](?<day>\d\d?)`,
    raw`(?<month>0?[1-9]|[12]\d|3[01])[-/.](?<day>\d\d?)[-/.]${YEAR}`,
    raw`${DAY}[ -]${NAME}(?:-|\.?,? )${YEAR}`,
    raw`${NAME}\.? +${DAY},? +${YEAR}`,
    raw`${NAME}\.?,? ${LONG_YEAR}`,
  ].map((date) => `${WEEKDAY}${date}(?:,? +${CLOCK}(?: \\([^()]*\\))?)? *`),
  `${WEEKDAY}${NAME} +${DAY} ${CLOCK} ${LONG_YEAR}`,
].map((form) => new RegExp(`^${form}$`));

/** @param {Record<string, string | undefined>} parts */
function timeOf({ name, half, zone = "z", sign = "+", fraction = "", ...digits }) {
  const number = (/** @type {string} */ part, fallback = 0) => Number(digits[part] ?? fallback);
  const century = digits.year?.length === 2 ? (number("year") < 50 ? 2000 : 1900) : 0;
  const [month, day] = [name ? MONTHS.indexOf(name) + 1 : number("month", 1), number("day", 1)];
  const [minute, second] = [number("minute"), number("second")];
  const hour = half ? (number("hour") % 12) + (half === "pm" ? 12 : 0) : number("hour");
  const withinHour = (minute * 60 + second) * 1000 + Number(fraction.padEnd(3, "0").slice(0, 3));
  const isDate = month >= 1 && month <= 12 && day >= 1 && day <= 31;
  const isTime = number("hour") <= (half ? 12 : withinHour || Number(fraction) ? 23 : 24) && minute < 60;
  if (!isDate || !isTime) return Number.NaN;
  const offset = ZONES[zone] * 60 + Number(`${sign}1`) * (number("hours") * 60 + number("minutes"));
  const midnight = new NativeDate(0).setUTCFullYear(century + number("year"), month - 1, day);
  return new NativeDate(midnight + (hour * 60 - offset) * 60_000 + withinHour).getTime();
}

/** `Date.parse`. @param {unknown} value */
function parse(value) {
  const given = `${value}`;
  if (PLAIN.test(given)) return NativeDate.parse(given);
  const text = given.toLowerCase();
  for (const form of FORMS) {
    const parts = form.exec(text)?.groups;
    if (parts) return timeOf(parts);
  }
  if (text.startsWith("0000-00-00") || Number.isNaN(NativeDate.parse(given))) return Number.NaN;
  throw unsupported(`Reading a date in the form of ${JSON.stringify(given.slice(0, 60))}`);
}

/** What the constructor makes of a single argument, but with a text already read. @param {any} value */
function argument(value) {
  if (typeof value === "string") return parse(value);
  if (Object(value) !== value || value instanceof NativeDate) return value;
  const primitive = value[Symbol.toPrimitive]?.("default") ?? value.valueOf();
  return typeof primitive === "string" || Object(primitive) === primitive ? parse(primitive) : primitive;
}

function install() {
  /** @param {unknown[]} values @returns {unknown} */
  function Replacement(...values) {
    if (!new.target) return new NativeDate().toString();
    return Reflect.construct(NativeDate, values.length === 1 ? [argument(values[0])] : values, new.target);
  }
  Object.defineProperties(Replacement, Object.getOwnPropertyDescriptors(NativeDate));
  define(Replacement, { parse });
  define(NativeDate.prototype, { constructor: Replacement });
  define(globals, { Date: Replacement });
}

module.exports = { install };
