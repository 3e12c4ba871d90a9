// The approvals that wait for an answer, which several parts of the page show.

/** @import { Approval, Page } from "./types.js" */
import { get } from "./client.js";
import { poll } from "./live.js";

const changes = new EventTarget();

/** @typedef {{page?: Page<Approval>, error?: unknown}} Pending */
/** @type {Pending} */
let latest = {};

/** @param {Pending} pending */
function publish(pending) {
  latest = pending;
  changes.dispatchEvent(new Event("change"));
}

/**
 * Also in a hidden tab, whose title has the count.
 * @param {AbortSignal} signal
 */
export function watchPending(signal) {
  latest = {};
  const step = async () => publish({ page: await get("/v1/approvals?state=pending", signal) });
  poll(signal, 2000, step, { whileHidden: true }).catch((error) => publish({ error }));
}

/**
 * Calls `show` now, and after each poll.
 * @param {AbortSignal} signal
 * @param {(pending: Pending) => void} show
 */
export function onPending(signal, show) {
  changes.addEventListener("change", () => show(latest), { signal });
  show(latest);
}
