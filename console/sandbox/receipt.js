// The sum of what a sandbox did.

/** @import { Receipt } from "../api/types.js" */
/** @import { Tab } from "../pages/sandbox.js" */
/** @import { Child } from "../ui/dom.js" */
import { get } from "../api/client.js";
import { button, saveJson } from "../ui/actions.js";
import { fill, h } from "../ui/dom.js";
import { bytes, clock, commandLine, duration, endpoint, shortId, subjectLine, words } from "../ui/format.js";
import { ago, badge, card, code, exitBadge, facts, link, muted, table, tile } from "../ui/parts.js";
import { transferred, verdicts } from "./network.js";

/** @param {string} title @param {string[]} columns @param {Child[][]} rows */
const section = (title, columns, rows) => rows.length > 0 && card([title, muted(rows.length)], table(columns, rows));

/** @param {Receipt} receipt @param {Child[]} actions */
export function receiptCards(receipt, ...actions) {
  const { sandbox_id, ended, peaks } = receipt;
  const omitted = Object.entries(receipt.omitted).flatMap(([name, count]) => (count ? `${count} ${name}` : []));
  const summary = facts([
    ["Sandbox", link(`#/sandboxes/${sandbox_id}`, code(sandbox_id))],
    ["Template", `${receipt.template} (${receipt.isolation})`],
    ["Image digest", receipt.image_digest && code(receipt.image_digest)],
    ["Ended", ended && [ago(ended.at), muted(`, ${words(ended.reason)}, by the ${ended.cause}`)]],
    ["Policy changes", receipt.policy_changes],
    ["Left out", omitted.join(", ")],
  ]);
  const life = (ended ? Date.parse(ended.at) : Date.now()) - Date.parse(receipt.created_at);
  const commands = receipt.commands.map((it) => [
    muted(code(clock(it.at))),
    code(commandLine(it)),
    it.outcome === "blocked" ? badge("blocked") : exitBadge(it),
    duration(it.duration_ms),
  ]);
  return [
    card(["Receipt", badge(ended ? "done" : "pending", ended ? "final" : "so far")], summary, ...actions),
    h(
      "div",
      "tiles",
      tile("Lifetime", duration(life)),
      tile("CPU time", duration(peaks.cpu_ms)),
      tile("Peak memory", bytes(peaks.memory_bytes)),
      tile("Peak disk", bytes(peaks.disk_bytes)),
    ),
    section(
      "Violations",
      ["Kind", "Detail*", "Reaction"],
      receipt.violations.map((it) => [badge("violation", words(it.kind)), it.detail, it.reaction]),
    ),
    section(
      "Hosts",
      ["Host*", "Verdicts", "Data"],
      receipt.hosts.map((it) => [code(endpoint(it)), verdicts(it), transferred(it)]),
    ),
    section(
      "Secrets",
      ["Secret", "Sent to*", "Uses"],
      receipt.secrets.map((it) => [code(it.secret), code(it.host), it.uses]),
    ),
    section(
      "Approvals",
      ["Subject*", "State"],
      receipt.approvals.map((it) => [code(subjectLine(it.subject)), badge(it.state)]),
    ),
    section("Commands", ["Time", "Command*", "Ending", "Took"], commands),
  ];
}

/** @param {Tab} tab */
export async function receiptTab({ root, id, path, signal }) {
  /** @type {Receipt} */
  const receipt = await get(`${path}/receipt`, signal);
  fill(
    root,
    receiptCards(
      receipt,
      button("Download", () => saveJson(receipt, `receipt-${shortId(id)}.json`), { picture: "down" }),
    ),
  );
}
