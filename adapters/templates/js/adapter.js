// An Assent adapter that posts each phase of a step to an HTTP service.

// Unlike `fetch`, `send` distinguishes a request that was not sent from one whose reply was lost.
import { send } from "assent:adapter/http@1.1.0";

/** @import { Failure } from "assent:adapter/http@1.1.0" */
/** @import { Call, Description, Outcome, Phase, Resolution } from "assent:adapter/types@1.1.0" */
/** @typedef {{ status: number, body: string, summary: string }} Reply */

export const participant = {
  /** @type {(settings: string) => Description} */
  describe(settings) {
    const { url } = JSON.parse(settings);
    const isValid = isHttpUrl(url);
    return {
      problems: isValid ? [] : ['set `url` to an address such as "http://127.0.0.1:9001"'],
      operations: [
        {
          modes: ["two-phase", "saga", "pivot", "deferred"],
          // No phase is declared idempotent, so the host calls `resolve` before it repeats
          // one. `assent adapter test` checks these declarations against the service.
          idempotent: [],
        },
      ],
      needs: { urls: isValid ? [url] : [], secrets: [], cache: false },
      reusable: false,
    };
  },

  /** @param {Call} call */
  prepare: (call) => performPhase(call, "prepare"),

  /** @param {Call} call */
  commit: (call) => performPhase(call, "commit"),

  /** @param {Call} call */
  compensate: (call) => performPhase(call, "compensate"),

  /**
   * Asks the service whether `phase` was applied. Replace this with its own lookup API.
   * @type {(call: Call, phase: Phase) => Resolution}
   */
  resolve(call, phase) {
    const reply = sendRequest(call, "GET", `${phase}/status`, "");
    if ("tag" in reply) return { tag: "retry", val: { reason: reply.val } };
    const { status, body, summary } = reply;
    const statusReply = status === 200 ? parseJson(body) : undefined;
    if (statusReply?.applied === true) return { tag: "applied", val: extractOutput(body) };
    if (statusReply?.applied === false) return { tag: "not-applied" };
    if ([401, 403, 429, 500, 502, 503, 504].includes(status)) {
      return { tag: "retry", val: { reason: summary } };
    }
    // A 404 may mean that the route is missing, so it is not proof of `not-applied`.
    return { tag: "cannot-tell", val: summary };
  },
};

/**
 * Posts the input of `call` for `phase`, and converts the reply to an outcome.
 * @type {(call: Call, phase: Phase) => Outcome}
 */
function performPhase(call, phase) {
  if ([".", ".."].includes(call.operation)) {
    return { tag: "refused", val: `the operation "${call.operation}" cannot be a path segment` };
  }
  // Sent as text, because `JSON.parse` would round long numbers and turn 10.50 into 10.5.
  const reply = sendRequest(call, "POST", phase, call.input);
  if ("tag" in reply) {
    return reply.tag === "not-sent"
      ? { tag: "retry", val: { reason: reply.val } }
      : { tag: "unknown", val: reply.val };
  }
  const { status, body, summary } = reply;
  // A 202 is not finished, and a 207 may list failures.
  if (status >= 200 && status < 300 && ![202, 207].includes(status) && !reportsFailure(body)) {
    return { tag: "applied", val: toOutput(body) };
  }
  if ([409, 422].includes(status)) return { tag: "refused", val: summary };
  if ([401, 403, 404, 425, 429].includes(status)) return { tag: "retry", val: { reason: summary } };
  // Even a 503 may come from a proxy that has already forwarded the request.
  return { tag: "unknown", val: summary };
}

/**
 * Sends `content` to `{url}/{operation}/{path}`.
 * @type {(call: Call, method: string, path: string, content: string) => Reply | Failure}
 */
function sendRequest(call, method, path, content) {
  const base = (call.endpointUrl ?? JSON.parse(call.settings).url).replace(/\/+$/, "");
  try {
    const { status, body: bytes } = send({
      method,
      url: [base, call.operation, path].filter(Boolean).join("/"),
      headers: [
        method === "GET" ? ["Cache-Control", "no-cache"] : ["Content-Type", "application/json"],
        ["Idempotency-Key", call.idempotencyKey],
        ["traceparent", call.traceparent],
      ],
      body: new TextEncoder().encode(content),
      http2: false,
    });
    const body = new TextDecoder().decode(bytes).trim();
    return { status, body, summary: `HTTP ${status}: ${body}` };
  } catch (error) {
    const { payload } = /** @type {{ payload?: Failure }} */ (error);
    return payload ?? { tag: "maybe-sent", val: String(error) };
  }
}

/**
 * Whether `body` contradicts a success status. Adapt this to the service's own conventions.
 * @type {(body: string) => boolean}
 */
function reportsFailure(body) {
  // Markup is a sign-on page or a SOAP fault, and U+FFFD replaces bytes that are not UTF-8.
  if (body.startsWith("<") || body.includes("\uFFFD")) return true;
  const { error, errors, success, code, msg } = parseJson(body) ?? {};
  /** @type {(value: unknown) => boolean} */
  const isSet = (value) => Boolean(value instanceof Object ? Object.keys(value).length : value);
  const hasErrorCode = msg !== undefined && ![0, 200].includes(Number(code ?? 0));
  return isSet(error) || isSet(errors) || success === false || hasErrorCode;
}

/**
 * Returns `body` if it is JSON, or else as a JSON string. An empty `body` gives `null`.
 * @type {(body: string) => string}
 */
function toOutput(body) {
  return parseJson(body) === undefined ? JSON.stringify(body || null) : body;
}

/**
 * Returns the `output` member of a status reply, with the digits of its numbers unchanged.
 * @type {(body: string) => string}
 */
function extractOutput(body) {
  /** @type {(key: string, value: unknown, context?: { source?: string }) => unknown} */
  const keepDigits = (_key, value, context) =>
    typeof value === "number" ? /** @type {any} */ (JSON).rawJSON(context?.source) : value;
  return JSON.stringify(JSON.parse(body, keepDigits).output ?? null);
}

/**
 * Parses `text`, or returns `undefined` if it is not JSON.
 * @type {(text: string) => any}
 */
function parseJson(text) {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

/** @param {unknown} url */
function isHttpUrl(url) {
  try {
    return typeof url === "string" && ["http:", "https:"].includes(new URL(url).protocol);
  } catch {
    return false;
  }
}
