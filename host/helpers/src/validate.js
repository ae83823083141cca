// Checks a value against a JSON Schema, and names the first place that does not fit. It never fetches a `$ref`.

const { Validator } = library("index.js");

const MAX_VALIDATORS = 64;
const DRAFTS = { "draft-04": "4", "draft-06": "7", "draft-07": "7", "2019-09": "2019-09" };
/** The keywords whose errors only say that there are others beneath them. */
const SUMMARIES = ["$ref", "allOf", "properties", "patternProperties", "items", "prefixItems", "if"];

/** @typedef {{instanceLocation: string, keyword: string, keywordLocation: string, error: string}} Unit */

/** By the text of their schemas. @type {Map<string, any>} */
const validators = new Map();

/** @param {string} text */
function validatorFor(text) {
  if (!validators.has(text)) {
    if (validators.size >= MAX_VALIDATORS) validators.clear();
    const schema = JSON.parse(text);
    const draft = Object.entries(DRAFTS).find(([name]) => `${schema.$schema}`.includes(name))?.[1];
    validators.set(text, new Validator(schema, draft ?? "2020-12"));
  }
  return validators.get(text);
}

/** The keys and indexes that a JSON pointer stands for. @param {string} pointer @param {any} value */
function stepsOf(pointer, value) {
  let within = value;
  return pointer
    .split("/")
    .slice(1)
    .map((part) => {
      const key = decodeURIComponent(part).replaceAll("~1", "/").replaceAll("~0", "~");
      const step = Array.isArray(within) ? Number(key) : key;
      within = within?.[key];
      return step;
    });
}

/** Leaves out the choices of a union whose tag, such as `kind`, is not the value's, if another choice remains. @param {Unit[]} units */
function withoutOtherTags(units) {
  const choiceOf = (/** @type {Unit} */ unit) =>
    ["enum", "const"].includes(unit.keyword)
      ? /^(.*\/(?:any|one)Of\/)\d+\/(?=(?:\$ref\/)?properties\/[^/]+\/\w+$)/.exec(unit.keywordLocation)
      : null;
  let kept = units;
  for (const tag of units) {
    const [choice, union] = choiceOf(tag) ?? [];
    if (!choice) continue;
    const owner = tag.instanceLocation.replace(/[^/]*$/, "");
    const isIn = (/** @type {Unit} */ unit, /** @type {string} */ start) =>
      unit.keywordLocation.startsWith(start) && `${unit.instanceLocation}/`.startsWith(owner);
    const others = kept.filter((unit) => !isIn(unit, choice));
    if (others.some((unit) => isIn(unit, union) && unit.keyword !== "type")) kept = others;
  }
  return kept;
}

/** Of several choices that all failed, the one that got deepest is likeliest to be the one that was meant. @param {Unit[]} units @param {unknown} value */
function explain(units, value) {
  const depth = (/** @type {Unit} */ unit) => unit.instanceLocation.split("/").length;
  // A member that does not fit its own schema is also reported as an additional one.
  const isRepeat = (/** @type {Unit} */ unit) =>
    unit.keyword === "false" &&
    units.some((other) => other !== unit && `${other.instanceLocation}/`.startsWith(`${unit.instanceLocation}/`));
  const causes = units.filter((unit) => !SUMMARIES.includes(unit.keyword) && !isRepeat(unit));
  const deepest = (causes.length ? causes : units).reduce((best, unit) => (depth(unit) > depth(best) ? unit : best));
  const here = causes.filter((unit) => unit.instanceLocation === deepest.instanceLocation);
  const path = stepsOf(deepest.instanceLocation, value);
  const cause = here.find((unit) => !["anyOf", "oneOf", "type"].includes(unit.keyword)) ?? here.at(-1) ?? deepest;
  const missing = /^Instance does not have required property "(.*)"\.$/s.exec(cause.error)?.[1];
  if (missing !== undefined) return { path: [...path, missing], message: "it is missing" };
  if (cause.keyword === "false") return { path, message: "the handler takes no such member" };
  const types = here.flatMap((unit) => [
    /^Instance type "(\w+)" is invalid\. Expected "(.*)"\.$/.exec(unit.error) ?? [],
  ]);
  const expected = [...new Set(types.flatMap((match) => match[2]?.split('", "') ?? []))];
  if (cause.keyword === "type" && expected.length) {
    return { path, message: `expected ${expected.join(" or ")}, but got ${types.find((match) => match[1])?.[1]}` };
  }
  return { path, message: cause.error.replace(/^(Instance|String|Array) /, "it ").replace(/\.$/, "") };
}

/** Both are JSON text. Gives null for a value that fits. @param {{schema: string, value: string}} input */
exports.handler = (input) => {
  const value = JSON.parse(input.value);
  try {
    const { valid, errors } = validatorFor(input.schema).validate(value);
    return valid ? null : explain(withoutOtherTags(errors.slice(0, 1000)), value);
  } catch (error) {
    return { unusable: `${/** @type {Error} */ (error).message}`.split("\n")[0] };
  }
};
