// The list of sandboxes, and the dialog that makes one.

/** @import { Page, Sandbox } from "../api/types.js" */
/** @import { View } from "../router.js" */
import { get, post } from "../api/client.js";
import { ask, button, field, select } from "../ui/actions.js";
import { h } from "../ui/dom.js";
import { mebibytes, words } from "../ui/format.js";
import { listing } from "../ui/listing.js";
import { ago, badge, chips, empty, heading, muted, sandboxLink, table } from "../ui/parts.js";

const FILTERS = { live: ["starting", "running", "pausing", "paused", "resuming"], ended: ["ended"], all: [] };
const NETWORKS = [
  ["", "The tenant's default"],
  ["deny", "Only the hosts below"],
  ["ask", "The hosts below, and ask about others"],
];

/** @param {HTMLInputElement} input */
const items = (input) => input.value.split(/[\s,]+/).filter(Boolean);

async function create() {
  /** @type {Page<{name: string, state: string}>} */
  const templates = await get("/v1/templates");
  const names = new Set(["base", ...templates.items.filter(({ state }) => state === "ready").map(({ name }) => name)]);
  const template = select([...names].map((name) => [name, name]));
  const life = select([
    ["", "The default"],
    ["3600", "1 hour"],
    ["28800", "8 hours"],
  ]);
  const network = select(NETWORKS);
  const hosts = h("input", { placeholder: "example.com, *.example.org", disabled: true });
  network.onchange = () => {
    hosts.disabled = !network.value;
  };
  const labels = h("input", { placeholder: "team=search, task=triage" });
  const act = async () => {
    const { id } = await post("/v1/sandboxes", {
      template: template.value,
      ttl_seconds: Number(life.value) || undefined,
      labels: Object.fromEntries(items(labels).map((pair) => [pair.split("=")[0], pair.split("=").slice(1).join("=")])),
      policy: network.value ? { egress: { default: network.value, allow: items(hosts) } } : undefined,
    });
    location.hash = `#/sandboxes/${id}`;
  };
  const fields = [
    h("div", "pair", field("Template", template), field("Lifetime", life)),
    field("Network", network),
    field("Allowed hosts", hosts),
    field("Labels", labels),
  ];
  ask("New sandbox", fields, { verb: "Create", act });
}

/** @param {Sandbox} sandbox */
const row = (sandbox) => [
  sandboxLink(sandbox.id),
  badge(sandbox.state),
  sandbox.template,
  chips(sandbox.labels),
  muted(`${sandbox.vcpus} vCPU, ${mebibytes(sandbox.memory_mib)}`),
  ago(sandbox.created_at),
  sandbox.ended
    ? muted(words(sandbox.ended.reason))
    : sandbox.expires_at
      ? ago(sandbox.expires_at)
      : muted("no deadline"),
];

/** @param {View} view */
export function sandboxesPage(view) {
  const add = button("New sandbox", create, { kind: "primary", picture: "plus" });
  view.root.append(heading("Sandboxes", "Each is a microVM of its own, and reaches only what its policy allows.", add));
  const draw = (/** @type {Sandbox[]} */ all) =>
    table(["Sandbox", "State", "Template", "Labels*", "Size", "Created", "Ends"], all.map(row));
  const none = () =>
    empty(
      "box",
      "No sandbox is live",
      "Make one here, or from a shell:",
      h("pre", "block", "blastwall run -- python3 -c 'print(6 * 7)'"),
    );
  return listing(view, "sandboxes", FILTERS, draw, none);
}
