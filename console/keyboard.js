// Shortcuts. They only move about: none approves, denies or destroys anything.

import { ask } from "./ui/actions.js";
import { h } from "./ui/dom.js";
import { switchTheme } from "./ui/theme.js";

const PLACES = new Map([
  ["s", "sandboxes"],
  ["r", "runs"],
  ["a", "approvals"],
  ["m", "metrics"],
]);
const HELP = [
  ...[...PLACES].map(([key, place]) => [`g ${key}`, `Go to ${place}`]),
  ["j k", "Next and previous row"],
  ["[ ]", "Previous and next tab"],
  ["/", "Filter, or type a command"],
  ["t", "Switch theme"],
  ["Ctrl+]", "Leave the terminal"],
  ["?", "This list"],
];

export function showKeys() {
  const rows = HELP.map(([keys, does]) => [
    h(
      "dt",
      "",
      keys.split(" ").map((key) => h("kbd", "", key)),
    ),
    h("dd", "", does),
  ]);
  ask("Keyboard shortcuts", h("dl", "facts", rows));
}

/** @param {string} selector */
const all = (selector) => [...document.querySelectorAll(selector)].filter((it) => it instanceof HTMLElement);

/** @param {number} by */
function moveRow(by) {
  const rows = all("main tbody tr").flatMap((row) => row.querySelector("a") ?? []);
  const at = rows.findIndex((row) => row.closest("tr")?.contains(document.activeElement));
  rows[Math.max(0, at + by)]?.focus();
}

/** @param {number} by */
function moveTab(by) {
  const tabs = all(".tabs a");
  tabs.at((tabs.findIndex((tab) => tab.ariaCurrent) + by) % tabs.length)?.click();
}

/** @type {Map<string, () => unknown>} */
const KEYS = new Map([
  ["j", () => moveRow(1)],
  ["k", () => moveRow(-1)],
  ["]", () => moveTab(1)],
  ["[", () => moveTab(-1)],
  ["/", () => all("main form input")[0]?.focus()],
  ["t", switchTheme],
  ["?", showKeys],
]);

/** @param {AbortSignal} signal */
export function listenForKeys(signal) {
  let previous = "";
  const press = (/** @type {KeyboardEvent} */ event) => {
    const { key, target } = event;
    const typing = target instanceof Element && target.closest("input, textarea, select, dialog");
    if (typing || event.metaKey || ((event.ctrlKey || event.altKey) && !event.getModifierState("AltGraph"))) return;
    const place = previous === "g" && PLACES.get(key);
    previous = key;
    if (place) location.hash = `#/${place}`;
    else if (KEYS.has(key)) KEYS.get(key)?.();
    else return;
    event.preventDefault();
  };
  addEventListener("keydown", press, { signal });
}
