// Shows the page that the URL's fragment names: #/SECTION, or #/SECTION/ID/TAB, and a query.
//
// Anyone can send a user such a link, so opening one changes nothing, and only an id gets into an API path.

/** @import { Identity } from "./shell.js" */
import { approvalsPage } from "./pages/approvals.js";
import { metricsPage } from "./pages/metrics.js";
import { runPage } from "./pages/run.js";
import { runsPage } from "./pages/runs.js";
import { sandboxPage } from "./pages/sandbox.js";
import { sandboxesPage } from "./pages/sandboxes.js";
import { fill, h } from "./ui/dom.js";
import { empty, failure, link } from "./ui/parts.js";

/**
 * @typedef {object} View
 * @property {HTMLElement} root To draw in. If the page's promise is rejected, the error takes its place.
 * @property {AbortSignal} signal Aborted when the user leaves.
 * @property {URLSearchParams} parameters
 * @property {string} id
 * @property {string | undefined} tab
 * @property {Promise<Identity>} identity
 */

/** @type {Map<string, (view: View) => Promise<void>>} */
const PAGES = new Map([
  ["sandboxes", sandboxesPage],
  ["sandboxes/ID", sandboxPage],
  ["runs", runsPage],
  ["runs/ID", runPage],
  ["approvals", approvalsPage],
  ["metrics", metricsPage],
]);

/** @param {View} view */
async function noPage({ root }) {
  fill(
    root,
    h("div", "card", empty("alert", "Not found", "The console has no such page.", link("#/", "Go to the sandboxes"))),
  );
}

/**
 * @param {HTMLElement} main
 * @param {Promise<Identity>} identity
 * @param {AbortSignal} until
 * @param {(section: string) => void} arrived
 */
export function route(main, identity, until, arrived) {
  let current = new AbortController();
  const show = () => {
    current.abort();
    document.querySelector("dialog")?.close();
    const mine = new AbortController();
    current = mine;
    const [path, search] = location.hash.replace(/^#\/?/, "").split("?");
    const [section, id = "", tab] = (path || "sandboxes").split("/");
    const page = PAGES.get(id ? `${section}/${/^[0-9a-f]{32}$/.test(id) ? "ID" : ""}` : section) ?? noPage;
    const root = h("div", "stack");
    page({ root, id, tab, identity, signal: mine.signal, parameters: new URLSearchParams(search) }).catch((error) => {
      mine.abort();
      fill(root, root.querySelector(".heading"), failure(error));
    });
    fill(main, root);
    if (document.activeElement === document.body) main.focus({ preventScroll: true });
    scrollTo(0, 0);
    arrived(section);
  };
  addEventListener("hashchange", show, { signal: until });
  until.addEventListener("abort", () => current.abort());
  show();
}
