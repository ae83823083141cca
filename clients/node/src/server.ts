import * as http from "node:http";
import * as https from "node:https";
import type { Socket } from "node:net";
import { resolve } from "node:path";
import { urlToHttpOptions } from "node:url";
import { type Link, PROTOCOL } from "./connection.js";
import { refuseUnknown } from "./options.js";
import { type CallError, Failure, invalid } from "./outcome.js";

export interface ConnectOptions {
  /** An `http://` or `https://` URL, with the path prefix of a proxy if there is one, or `unix:PATH`. */
  url: string | URL;
  token: string;
  /** The authorities that may sign an `https://` server's certificate, as PEM text, in place of the usual ones. */
  ca?: string | undefined;
}

const ROUTE = "/v1/connect";
const MAX_REFUSAL = 65_536;
const PASSING_ERRORS = /^E(CONNREFUSED|CONNRESET|NOENT|PIPE|TIMEDOUT|HOSTUNREACH|NETUNREACH|AGAIN|AI_AGAIN|MFILE)$/;
const PASSING_STATUSES = [408, 429, 502, 503, 504];

function addressOf(url: string): https.RequestOptions {
  if (/^unix:./.test(url)) return { socketPath: resolve(url.slice("unix:".length)), path: ROUTE };
  // The errors do not quote it, as it may hold a password.
  const wrong = invalid("url must start with http://, https:// or unix:, and have no user, query or fragment");
  let parsed: URL;
  try {
    parsed = new URL(url);
  } catch {
    throw wrong;
  }
  if (!/^https?:$/.test(parsed.protocol) || parsed.username || parsed.password || parsed.search || parsed.hash) {
    throw wrong;
  }
  const { protocol, hostname, port } = urlToHttpOptions(parsed);
  return { protocol, hostname, port, path: parsed.pathname.replace(/\/+$/, "") + ROUTE };
}

/**
 * Gives a function that connects to the server.
 * @internal
 */
export function server(options: ConnectOptions): () => Link {
  refuseUnknown(options, ["url", "token", "ca"]);
  const { token, ca } = options;
  const url = String(options.url);
  if (typeof token !== "string" || !/^[ -~]+$/.test(token)) {
    throw invalid("token must be a string of printable ASCII, with no line end");
  }
  const headers = { Authorization: `Bearer ${token}`, Connection: "upgrade", Upgrade: `handler/${PROTOCOL}` };
  // Without autoSelectFamily, Node 18 tries only the first address of `localhost`.
  const request = { ...addressOf(url), headers, ca, agent: false, autoSelectFamily: true };
  return () => connect(url, request);
}

function connect(url: string, options: https.RequestOptions): Link {
  let request: http.ClientRequest | undefined;
  let upgraded: Socket | undefined;
  const socket = new Promise<Socket>((resolve, reject) => {
    request = (options.protocol === "https:" ? https : http).request(options);
    request.on("error", reject);
    request.on("response", (response) => refusal(url, response).then(reject, reject));
    request.on("upgrade", (_, stream: Socket, head) => {
      upgraded = stream.setNoDelay();
      if (head.length > 0) stream.unshift(head);
      resolve(stream);
    });
    request.end();
  }).catch((error: NodeJS.ErrnoException) => {
    if (error instanceof Failure) throw error;
    const retryable = PASSING_ERRORS.test(error.code ?? "");
    throw new Failure("unavailable", `cannot connect to ${url}: ${error.message || error.code}`, { retryable });
  });
  return {
    socket,
    isPinged: true,
    async close() {
      (upgraded ?? request)?.destroy();
    },
    explain(seen, wasGreeted) {
      const what = wasGreeted ? "lost the connection" : "cannot connect";
      return new Failure("unavailable", `${what} to ${url}: ${seen}`, { retryable: true });
    },
  };
}

async function refusal(url: string, response: http.IncomingMessage): Promise<Failure> {
  const status = response.statusCode ?? 0;
  if (status === 404) {
    const hint = "upgrade the server, or check the URL's path";
    return new Failure("unavailable", `${url} has no ${ROUTE}, so it may be too old for this client`, { hint });
  }
  const error = await errorIn(response);
  if (error) return new Failure(error.kind, error.message, { hint: error.hint, retryable: error.retryable });
  // A proxy's page is not quoted, as it may repeat the request's headers.
  const kind = status === 401 || status === 403 ? "denied" : "unavailable";
  const hint = "check the URL, and that any proxy in between passes on upgrades";
  const details = { hint, retryable: PASSING_STATUSES.includes(status) };
  return new Failure(kind, `cannot connect to ${url}: it answered with status ${status}`, details);
}

/** The error in a response's body, if that is an outcome. */
async function errorIn(response: http.IncomingMessage): Promise<CallError | undefined> {
  try {
    let body = "";
    for await (const text of response.setEncoding("utf8")) {
      body += text;
      if (body.length > MAX_REFUSAL) return undefined;
    }
    const { error } = JSON.parse(body);
    return typeof error.kind === "string" && typeof error.message === "string" ? error : undefined;
  } catch {
    return undefined;
  }
}
