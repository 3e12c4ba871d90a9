// The host's pool and latency, for an operator; and for anyone, the tenant's use of its quota.

/** @import { Sample } from "../api/metrics.js" */
/** @import { Tenant } from "../api/types.js" */
/** @import { View } from "../router.js" */
import { get } from "../api/client.js";
import { poll } from "../api/live.js";
import { latencies, quantile, SAMPLE_MS, sampled, samples, select, total } from "../api/metrics.js";
import { bucketName, histogram, lineChart, meter } from "../ui/charts.js";
import { fill, h, painter } from "../ui/dom.js";
import { bytes, mebibytes } from "../ui/format.js";
import { card, code, empty, heading, loading, muted, tile } from "../ui/parts.js";

const OPERATIONS = {
  create_sandbox: "Create",
  exec: "Exec",
  pause: "Pause",
  resume: "Resume",
  create_snapshot: "Snapshot",
  fork: "Fork",
  roll_back: "Rollback",
};

/** @type {[string, string, (count: number) => string][]} */
const QUOTAS = [
  ["sandboxes", "Running sandboxes", String],
  ["vcpus", "vCPUs", String],
  ["memory_mib", "Memory", mebibytes],
  ["storage_mib", "Storage", mebibytes],
];

/** @param {[string, string, Record<string, string>][]} lines Each a name, a metric and its labels. */
const overTime = (lines) =>
  lineChart(
    samples.map(({ at }) => at),
    lines.map(([name, metric, labels]) => ({ name, values: samples.map((sample) => total(sample, metric, labels)) })),
    4 * SAMPLE_MS,
  );

/** @param {Sample} now @param {string} name @param {string} metric */
function room(now, name, metric) {
  const [all, free] = [total(now, metric, { kind: "total" }), total(now, metric, { kind: "available" })];
  return tile(name, [bytes(all - free), muted(` of ${bytes(all)}`)], meter(all - free, all));
}

/** @param {Sample} now */
function latencyCards(now) {
  const cards = Object.entries(OPERATIONS).flatMap(([operation, name]) => {
    const buckets = latencies(now, operation);
    if (!buckets.some(({ count }) => count)) return [];
    const figures = [50, 95].map((share) =>
      h("span", "", muted(`p${share} `), bucketName(buckets, quantile(buckets, share / 100))),
    );
    return card(`${name} latency`, histogram(buckets), figures);
  });
  return cards.length
    ? cards
    : card("Latency", empty("chart", "Nothing is timed yet", "Creates, commands, pauses and forks show here."));
}

/** @param {Sample} now */
function host(now) {
  const [creates, warm] = [total(now, "creates_total"), total(now, "creates_total", { started_from: "pool" })];
  const templates = select(now, "pool_idle").map(({ labels }) => labels.template);
  const pool = templates.length
    ? overTime(templates.map((template) => [template, "pool_idle", { template }]))
    : empty("box", "No pool is configured", [
        "A ",
        code("[pool.base]"),
        " table in the configuration keeps machines warm.",
      ]);
  const sandboxes = overTime([
    ["running", "sandboxes", { state: "running" }],
    ["paused", "sandboxes", { state: "paused" }],
    ["queued", "queued", {}],
  ]);
  return [
    h(
      "div",
      "tiles",
      tile("Creates served by the pool", [warm, muted(` of ${creates}`)], meter(warm, creates || 1, false)),
      room(now, "Host memory", "host_memory_bytes"),
      room(now, "Host disk", "host_disk_bytes"),
    ),
    h("div", "pair", card("Warm machines in the pool", pool), card("Sandboxes", sandboxes), latencyCards(now)),
  ];
}

/** @param {Tenant} tenant */
function quota({ name, quota, used }) {
  const tiles = QUOTAS.map(([key, title, show]) => {
    const most = quota[key];
    if (typeof most !== "number") return tile(title, [show(used[key]), muted(" no limit")]);
    return tile(title, [show(used[key]), muted(` of ${show(most)}`)], meter(used[key], most));
  });
  return [h("h2", "", `Quota of ${name}`), h("div", "tiles", tiles)];
}

/** @param {View} view */
export async function metricsPage({ root, signal, identity }) {
  const [charts, use] = [h("div", "stack", loading()), h("div", "stack")];
  root.append(
    heading(
      "Metrics",
      "Lines cover the last 15 minutes of this tab. Counts and latencies are since the daemon started.",
    ),
    charts,
    use,
  );
  const { tenant, tenants } = await identity;
  if (tenants) {
    const draw = () => samples.length && fill(charts, host(samples[samples.length - 1]));
    sampled.addEventListener("change", draw, { signal });
    draw();
  } else {
    const why = [
      "The pool and latency are the whole host's, so they take a key with the ",
      code("operator"),
      " scope.",
    ];
    fill(charts, h("div", "card", empty("chart", "Charts are for operators", why)));
  }
  const paint = painter(use, quota);
  if (tenant) await poll(signal, SAMPLE_MS, async () => paint(await get("/v1/tenant", signal)));
}
