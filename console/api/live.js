// Keeps a view current, by polling or by following a stream, until its signal is aborted.
//
// A hidden tab follows nothing: a browser has only six connections to the daemon for all its tabs.

import { isPassing, request, unreachable } from "./client.js";

const RETRY_MS = 3000;

/**
 * The polls and streams whose last attempt failed.
 * @type {Map<object, unknown>}
 */
const failing = new Map();

/** Fires `change` when `trouble()` may have. */
export const health = new EventTarget();

/** Why some view is out of date, if one is. */
export const trouble = () => failing.values().next().value;

/** @param {object} who @param {unknown} [error] */
function report(who, error) {
  if (error) failing.set(who, error);
  else if (!failing.delete(who)) return;
  health.dispatchEvent(new Event("change"));
}

/**
 * Ends early if the signal is aborted.
 * @param {number} ms
 * @param {AbortSignal} signal
 * @returns {Promise<void>}
 */
export function wait(ms, signal) {
  return new Promise((resolve) => {
    const done = () => {
      clearTimeout(timer);
      signal.removeEventListener("abort", done);
      resolve();
    };
    const timer = setTimeout(done, signal.aborted ? 0 : ms);
    signal.addEventListener("abort", done);
  });
}

/** @param {AbortSignal} signal */
async function shown(signal) {
  while (document.hidden && !signal.aborted) await wait(500, signal);
}

/**
 * Calls `step` until it returns true. Rejects with the first error that trying again would not mend.
 * @param {AbortSignal} signal
 * @param {number} ms
 * @param {() => Promise<unknown>} step
 */
export async function poll(signal, ms, step, { whileHidden = false } = {}) {
  try {
    while (!signal.aborted) {
      try {
        if ((await step()) === true) return;
        report(step);
      } catch (error) {
        if (signal.aborted) return;
        if (!isPassing(error)) throw error;
        report(step, error);
      }
      await wait(failing.has(step) ? Math.max(ms, RETRY_MS) : ms, signal);
      if (!whileHidden) await shown(signal);
    }
  } finally {
    report(step);
  }
}

/**
 * Gives each line of an NDJSON stream to `take`, until that returns true. `path` says where to go on after a cut.
 * @template T
 * @param {AbortSignal} signal
 * @param {() => string} path
 * @param {(event: T) => unknown} take
 */
export function follow(signal, path, take) {
  const attempt = async () => {
    const cut = new AbortController();
    document.addEventListener("visibilitychange", () => cut.abort(), { signal: cut.signal });
    signal.addEventListener("abort", () => cut.abort(), { signal: cut.signal });
    try {
      const response = await request("GET", path(), { signal: cut.signal });
      report(attempt);
      for await (const line of lines(response)) if (take(JSON.parse(line)) === true) return true;
    } catch (error) {
      if (!cut.signal.aborted) throw error;
    } finally {
      cut.abort();
    }
    return false;
  };
  return poll(signal, 500, attempt);
}

/** @param {Response} response */
async function* lines(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (reader) {
    const { done, value } = await reader.read().catch(() => Promise.reject(unreachable()));
    if (done) return;
    const parts = (rest + value).split("\n");
    rest = parts.pop() ?? "";
    yield* parts.filter(Boolean);
  }
}
