// A handler's second argument, for both runtimes.
"use strict";

const { InvalidOutput, parse, stringify } = require("./values.js");

class HostFunctionError extends Error {}
HostFunctionError.prototype.name = "HostFunctionError";

/** The same call may succeed if it is made again. */
class RetryableError extends Error {
  /** @param {string} [message] @param {{cause?: unknown, data?: unknown}} [options] */
  constructor(message, options) {
    super(message, options);
    this.data = options?.data;
  }
}
RetryableError.prototype.name = "RetryableError";

/** @param {import("./call.js").Settings} settings @param {import("./call.js").Platform} platform */
function createContext(settings, platform) {
  const deadline = platform.now() + Number(settings.timeout_ms ?? 0);
  const remainingMs = () => Math.max(0, Math.floor(deadline - platform.now()));
  const functionName = settings.name || "handler";
  return {
    id: settings.id,
    labels: settings.labels ?? {},
    traceparent: settings.traceparent ?? null,
    tracestate: settings.tracestate ?? null,
    remainingMs,
    /** Calls a host function and waits for its answer. @param {string} name @param {unknown} [value] */
    call(name, value) {
      if (typeof name !== "string") throw new TypeError(`a host function's name is a string, not ${typeof name}`);
      const format = { nanNull: settings.nan_null, base64: platform.base64 };
      let input;
      try {
        input = stringify(value, format);
      } catch (error) {
        throw error instanceof InvalidOutput ? new TypeError(error.explain(`the value for '${name}'`)) : error;
      }
      const reply = parse(platform.callHost(`{"name":${stringify(name, format)},"input":${input}}`));
      if (typeof reply.error === "string") throw new HostFunctionError(reply.error);
      return reply.output ?? null;
    },
    RetryableError,
    clientContext: settings.client_context ? JSON.parse(settings.client_context) : undefined,
    awsRequestId: settings.id,
    functionName,
    functionVersion: "$LATEST",
    invokedFunctionArn: `arn:aws:lambda:local:000000000000:function:${functionName}`,
    memoryLimitInMB: `${Math.floor(Number(settings.memory_bytes ?? 0) / 2 ** 20)}`,
    logGroupName: `/aws/lambda/${functionName}`,
    logStreamName: settings.id,
    callbackWaitsForEmptyEventLoop: false,
    getRemainingTimeInMillis: remainingMs,
  };
}

module.exports = { RetryableError, createContext };
