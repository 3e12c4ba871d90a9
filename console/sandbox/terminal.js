// Starts a shell, or joins a terminal that is running. Leaving the tab leaves the process running.

/** @import { Page, Process } from "../api/types.js" */
/** @import { Tab } from "../pages/sandbox.js" */
import { get, post } from "../api/client.js";
import { button } from "../ui/actions.js";
import { fill, h } from "../ui/dom.js";
import { commandLine } from "../ui/format.js";
import { ago, badge, card, code, empty, explain, muted, table } from "../ui/parts.js";
import { attach } from "./attach.js";

const SHELL = `exec "\${SHELL:-sh}"`;

/**
 * The process that this page last joined in each sandbox, so that a look at another tab does not lose it.
 * @type {Map<string, string>}
 */
const joined = new Map();

/** @param {Tab} tab @param {Process} process */
async function join(tab, process) {
  const { openTerminal } = await import("../ui/xterm.js");
  if (tab.signal.aborted) return;
  joined.set(tab.id, process.id);
  const here = new AbortController();
  tab.signal.addEventListener("abort", () => here.abort());
  const [screen, status] = [h("div"), h("span", { role: "status" })];
  const leave = button("Detach", () => {
    joined.delete(tab.id);
    here.abort();
    return terminalTab(tab);
  });
  const hint = muted(h("kbd", "", "Ctrl+]"), " leaves the terminal");
  fill(tab.root, card([code(commandLine(process)), status], h("div", "screen", screen), hint, leave));

  const terminal = openTerminal(screen, here.signal);
  terminal.attachCustomKeyEventHandler((event) => {
    if (!(event.ctrlKey && event.key === "]")) return true;
    leave.focus();
    return false;
  });
  terminal.focus();
  const tell = (/** @type {string} */ state, /** @type {string} */ text) => fill(status, badge(state, text));
  attach(terminal, `${tab.path}/processes/${process.id}`, process.stdout_bytes, here.signal, tell).catch((error) =>
    tell("failed", explain(error)),
  );
}

/** @param {Tab} tab @returns {Promise<void>} */
export async function terminalTab(tab) {
  /** @type {Page<Process>} */
  const page = await get(`${tab.path}/processes?limit=1000`, tab.signal);
  const running = page.items.filter(({ pty, exit }) => pty && !exit);
  const last = running.find(({ id }) => id === joined.get(tab.id));
  if (last) return join(tab, last);

  const start = async () =>
    join(tab, {
      ...(await post(`${tab.path}/processes`, { command: SHELL, pty: { cols: 80, rows: 24 } })),
      stdout_bytes: 0,
    });
  const open = button("Open a terminal", start, { kind: "primary", picture: "terminal" });
  const rejoin = (/** @type {Process} */ { id }) => get(`${tab.path}/processes/${id}`).then((now) => join(tab, now));
  const rows = running.map((it) => [
    code(commandLine(it)),
    it.user,
    ago(it.started_at),
    button("Attach", () => rejoin(it)),
  ]);
  fill(
    tab.root,
    h(
      "div",
      "card",
      empty(
        "terminal",
        "A shell in this sandbox",
        "It has the sandbox's policy, and runs on if you leave this page.",
        open,
      ),
    ),
    rows.length > 0 && card("Running terminals", table(["Command*", "User", "Started", ""], rows)),
  );
}
