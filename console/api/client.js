// Requests to the REST API. The key goes only into a header, and only to this origin.

import { actingAs, key, signOut } from "./session.js";

/** An error of the API's, or with `status` 0 the lack of any answer. */
export class Problem extends Error {
  /** @param {{status: number, code: string, detail: string, hint?: string | null}} problem */
  constructor({ status, code, detail, hint }) {
    super(detail);
    this.status = status;
    this.code = code;
    this.hint = hint;
  }
}

/**
 * Whether the same request may succeed later.
 * @param {unknown} error
 */
export const isPassing = (error) =>
  error instanceof Problem && (error.status === 0 || error.status === 429 || error.status >= 500);

export const unreachable = () => new Problem({ status: 0, code: "unreachable", detail: "the daemon does not answer" });

/** @typedef {{body?: object, signal?: AbortSignal, trying?: string}} Options `trying` is a key that is not kept yet. */

/** @param {string} method @param {string} path @param {Options} [options] */
export async function request(method, path, { body, signal, trying } = {}) {
  const used = trying ?? key();
  const headers = new Headers({ Authorization: `Bearer ${used}` });
  const tenant = actingAs();
  if (tenant) headers.set("Blastwall-Tenant", tenant);
  const isJson = body && !(body instanceof Blob);
  if (isJson) headers.set("Content-Type", "application/json");
  const sent = isJson ? JSON.stringify(body) : /** @type {Blob | undefined} */ (body);
  const response = await fetch(path, {
    method,
    headers,
    body: sent,
    signal,
    cache: "no-store",
    redirect: "error",
  }).catch(() => Promise.reject(signal?.aborted ? signal.reason : unreachable()));
  if (response.ok) return response;
  const { status } = response;
  if (status === 401 && !trying && used === key()) signOut("Your key has expired or was revoked.");
  // A proxy in front of the daemon has errors of its own.
  const problem = await response.json().catch(() => ({}));
  throw new Problem({ code: "unknown", detail: `the answer was HTTP ${status}`, ...problem, status });
}

/** @param {string} method @param {string} path @param {Options} options */
async function json(method, path, options) {
  const response = await request(method, path, options);
  const value = await response.json().catch(() => Promise.reject(unreachable()));
  options.signal?.throwIfAborted();
  return value;
}

/** @param {string} path @param {AbortSignal} [signal] */
export const get = (path, signal) => json("GET", path, { signal });

/** @param {string} path @param {object} [body] */
export const post = (path, body = {}) => json("POST", path, { body });

/**
 * A query, without the empty values.
 * @param {Record<string, string | number | null | undefined | string[]>} values
 */
export function query(values) {
  const pairs = Object.entries(values).flatMap(([name, value]) =>
    [value].flat().flatMap((one) => (one || one === 0 ? [`${name}=${encodeURIComponent(one)}`] : [])),
  );
  return pairs.length ? `?${pairs.join("&")}` : "";
}

/**
 * A URL that works once without the key, for a WebSocket or a download.
 * @param {string} path
 */
export async function ticketed(path) {
  const { ticket } = await post("/v1/tickets");
  return new URL(`${path}${path.includes("?") ? "&" : "?"}ticket=${ticket}`, location.origin);
}
