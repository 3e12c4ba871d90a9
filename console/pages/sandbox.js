// One sandbox: its heading, what needs attention, and one of its tabs.

/** @import { Sandbox } from "../api/types.js" */
/** @import { View } from "../router.js" */
import { get, post, request } from "../api/client.js";
import { poll } from "../api/live.js";
import { onPending } from "../api/pending.js";
import { filesTab } from "../sandbox/files.js";
import { networkTab } from "../sandbox/network.js";
import { outputTab } from "../sandbox/output.js";
import { overviewTab } from "../sandbox/overview.js";
import { policyTab } from "../sandbox/policy.js";
import { receiptTab } from "../sandbox/receipt.js";
import { terminalTab } from "../sandbox/terminal.js";
import { ask, button } from "../ui/actions.js";
import { fill, h, painter } from "../ui/dom.js";
import { plural, shortId, subjectLine, words } from "../ui/format.js";
import { badge, chips, code, empty, failure, heading, link, loading, notice, tabs } from "../ui/parts.js";

/** @typedef {View & {sandbox: Sandbox, path: string}} Tab `path` is the sandbox's in the API. */

/** @type {Record<string, (tab: Tab) => Promise<void>>} */
const TABS = {
  overview: overviewTab,
  output: outputTab,
  terminal: terminalTab,
  files: filesTab,
  network: networkTab,
  policy: policyTab,
  receipt: receiptTab,
};

/**
 * The last one shown to each key, so that a change of tab does not blank the heading.
 * @type {WeakMap<object, Sandbox>}
 */
const remembered = new WeakMap();

/** @param {Sandbox} sandbox @param {(sandbox: Sandbox) => void} show */
function top({ id, state, template, labels, isolation, ended, paused_for }, show) {
  const path = `/v1/sandboxes/${id}`;
  const destroy = () =>
    ask(
      `Destroy ${shortId(id)}?`,
      h("p", "", "Its processes and files are lost. Its output, events and receipt stay readable."),
      {
        verb: "Destroy",
        kind: "danger",
        act: () =>
          request("DELETE", path)
            .then(() => get(path))
            .then(show),
      },
    );
  const emulated =
    isolation === "emulated" &&
    Object.assign(badge(isolation), { title: "QEMU's emulation is not a security boundary" });
  return [
    heading(
      [link("#/sandboxes", "Sandboxes"), h("span", "muted", "/"), code(shortId(id)), badge(state), emulated],
      [h("span", "", template), chips(labels)],
      state === "running" && button("Pause", () => post(`${path}/pause`).then(show), { picture: "pause" }),
      state === "paused" && button("Resume", () => post(`${path}/resume`).then(show), { picture: "play" }),
      !ended && button("Destroy", destroy, { picture: "trash" }),
    ),
    paused_for && notice("bad", `Paused for a violation: ${words(paused_for)}.`),
    ended &&
      ended.cause !== "user" &&
      notice("bad", `Ended by the ${ended.cause}: ${words(ended.reason)}. `, ended.detail),
  ];
}

/**
 * Opening a terminal or a directory would wake a paused sandbox, and looking must not.
 * @param {Tab} tab
 */
async function notRunning({ root, sandbox }) {
  const text = sandbox.ended
    ? "Its output, network and receipt are still here."
    : "Resume it to use its terminal and files.";
  fill(
    root,
    h("div", "card", empty("pause", sandbox.ended ? "This sandbox has ended" : "This sandbox is paused", text)),
  );
}

/** @param {View} view */
export function sandboxPage(view) {
  const { id, signal } = view;
  const path = `/v1/sandboxes/${id}`;
  const name = view.tab && Object.hasOwn(TABS, view.tab) ? view.tab : "overview";
  const [head, held, body] = [h("div", "stack"), h("div"), h("div", "", loading())];
  view.root.append(head, tabs(`#/sandboxes/${id}`, Object.keys(TABS), name), held, body);

  let opened = { key: "", controller: new AbortController() };
  const paintTop = painter(head, (/** @type {Sandbox} */ sandbox) => top(sandbox, show));
  /** @param {Sandbox} sandbox */
  function show(sandbox) {
    if (signal.aborted) return;
    remembered.set(view.identity, sandbox);
    paintTop(sandbox);
    const open = ["terminal", "files"].includes(name) && sandbox.state !== "running" ? notRunning : TABS[name];
    // Only these tabs draw the record itself. The others keep their place when it changes.
    const key = JSON.stringify([overviewTab, policyTab, receiptTab, notRunning].includes(open) ? sandbox : name);
    if (key === opened.key) return;
    opened.controller.abort();
    opened = { key, controller: new AbortController() };
    const [root, { controller }] = [h("div", "stack", loading()), opened];
    fill(body, root);
    open({ ...view, root, sandbox, path, signal: controller.signal }).catch((error) => {
      controller.abort();
      fill(root, failure(error));
    });
  }
  signal.addEventListener("abort", () => opened.controller.abort());

  const paintHeld = painter(
    held,
    (/** @type {string[]} */ lines) =>
      lines.length > 0 &&
      notice(
        "warn held",
        h("strong", "", `${plural(lines.length, "approval")} pending`),
        code(lines[0]),
        link("#/approvals", "Review →"),
      ),
  );
  onPending(signal, ({ page }) =>
    paintHeld((page?.items ?? []).filter((it) => it.sandbox_id === id).map((it) => subjectLine(it.subject))),
  );

  const last = remembered.get(view.identity);
  if (last?.id === id) paintTop(last);
  return poll(signal, 2000, async () => {
    /** @type {Sandbox} */
    const sandbox = await get(path, signal);
    show(sandbox);
    return Boolean(sandbox.ended);
  });
}
