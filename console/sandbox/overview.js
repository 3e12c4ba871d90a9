// What a sandbox is, and what it uses now.

/** @import { Usage } from "../api/types.js" */
/** @import { Tab } from "../pages/sandbox.js" */
import { get, Problem } from "../api/client.js";
import { poll } from "../api/live.js";
import { meter } from "../ui/charts.js";
import { fill, h } from "../ui/dom.js";
import { bytes, mebibytes, plural, words } from "../ui/format.js";
import { ago, card, code, facts, link, muted, tile } from "../ui/parts.js";

/** @param {string} name @param {number} used @param {number} most */
const share = (name, used, most) => tile(name, [bytes(used), muted(` of ${bytes(most)}`)], meter(used, most));

/** @param {Tab} tab */
export async function overviewTab({ root, sandbox, path, signal }) {
  const { ended, expires_at, policy } = sandbox;
  const { mode, default: otherwise, allow = [] } = policy.egress ?? {};
  const rest = mode === "observe" ? "let through and recorded" : otherwise === "ask" ? "held for approval" : "blocked";
  const tiles = h("div", "tiles");
  const details = facts([
    ["Id", code(sandbox.id)],
    ["Template", sandbox.template],
    [
      "Size",
      `${sandbox.vcpus} vCPU, ${mebibytes(sandbox.memory_mib)} of memory, ${mebibytes(sandbox.disk_mib)} of disk`,
    ],
    [
      "Isolation",
      sandbox.isolation === "emulated" ? "Emulated, which is not a security boundary" : sandbox.isolation.toUpperCase(),
    ],
    [
      "Network",
      [link(`#/sandboxes/${sandbox.id}/policy`, plural(allow.length, "allow rule")), `; the rest is ${rest}`],
    ],
    [
      "Created",
      [
        ago(sandbox.created_at),
        muted(`, from ${sandbox.started_from === "pool" ? "the" : "a"} ${sandbox.started_from}`),
      ],
    ],
    [sandbox.on_expiry === "pause" ? "Pauses" : "Expires", !ended && expires_at && ago(expires_at)],
    ["Ended", ended && [ago(ended.at), muted(`, ${words(ended.reason)}`)]],
  ]);
  fill(root, tiles, card("Details", details));
  if (sandbox.state !== "running") return;

  fill(
    tiles,
    ["CPU", "Memory", "Disk"].map((name) => tile(name, "…", meter(0, 1))),
  );
  /** @type {Usage | undefined} */
  let before;
  await poll(signal, 2000, async () => {
    /** @type {Usage} */
    const now = await get(`${path}/metrics`, signal);
    const load =
      before && Math.max(0, now.cpu_ms - before.cpu_ms) / (Date.parse(now.at) - Date.parse(before.at)) / sandbox.vcpus;
    before = now;
    fill(
      tiles,
      tile("CPU", load === undefined ? "…" : `${Math.round(100 * Math.min(1, load))}%`, meter(load ?? 0, 1)),
      share("Memory", now.memory_used_bytes, now.memory_total_bytes),
      share("Disk", now.disk_used_bytes, now.disk_total_bytes),
    );
  }).catch((error) => {
    // It has just paused or ended.
    if (!(error instanceof Problem && error.status === 409)) throw error;
  });
}
