// Samples of the daemon's Prometheus metrics. The daemon keeps no history, so this begins at sign-in.

import { request, unreachable } from "./client.js";
import { poll } from "./live.js";

export const SAMPLE_MS = 5000;
const MOST_SAMPLES = 180;
const CHARTED =
  /^blastwall_((?:pool_idle|sandboxes|queued|creates_total|host_|operation_seconds_bucket)\w*)(?:\{(.*)\})? (\S+)$/gm;

/** @typedef {{name: string, labels: Record<string, string>, value: number}} Series */
/** @typedef {{at: number, series: Series[]}} Sample */
/** @typedef {{bound: number, count: number}} Bucket What took more than the bound before, and at most this one. */

/**
 * Oldest first.
 * @type {Sample[]}
 */
export const samples = [];

/** Fires `change` after each sample. */
export const sampled = new EventTarget();

/** @param {string} text @returns {Series[]} */
function parse(text) {
  return [...text.matchAll(CHARTED)].map(([, name, labels = "", value]) => ({
    name,
    labels: Object.fromEntries([...labels.matchAll(/(\w+)="([^"]*)"/g)].map((pair) => pair.slice(1))),
    value: Number(value),
  }));
}

/** @param {AbortSignal} signal */
export function sampleMetrics(signal) {
  signal.addEventListener("abort", () => samples.splice(0));
  return poll(signal, SAMPLE_MS, async () => {
    const response = await request("GET", "/metrics", { signal });
    const text = await response.text().catch(() => Promise.reject(unreachable()));
    samples.push({ at: Date.now(), series: parse(text) });
    samples.splice(0, samples.length - MOST_SAMPLES);
    sampled.dispatchEvent(new Event("change"));
  });
}

/** @param {Sample} sample @param {string} name @param {Record<string, string>} [labels] */
export const select = (sample, name, labels = {}) =>
  sample.series.filter(
    (it) => it.name === name && Object.entries(labels).every(([key, text]) => it.labels[key] === text),
  );

/** @param {Sample} sample @param {string} name @param {Record<string, string>} [labels] */
export const total = (sample, name, labels) => select(sample, name, labels).reduce((sum, it) => sum + it.value, 0);

/**
 * An operation's times since the daemon started, in milliseconds.
 * @param {Sample} sample
 * @param {string} operation
 * @returns {Bucket[]}
 */
export function latencies(sample, operation) {
  return select(sample, "operation_seconds_bucket", { operation }).map(({ labels, value }, index, all) => ({
    bound: labels.le === "+Inf" ? Infinity : 1000 * Number(labels.le),
    count: value - (all[index - 1]?.value ?? 0),
  }));
}

/**
 * The index of the bucket that holds this quantile.
 * @param {Bucket[]} buckets
 * @param {number} share
 */
export function quantile(buckets, share) {
  let left = share * buckets.reduce((sum, { count }) => sum + count, 0);
  return buckets.findIndex(({ count }) => {
    left -= count;
    return left <= 0;
  });
}
