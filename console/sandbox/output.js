// A sandbox's commands, and the output of one of them as it is written.

/** @import { OutputEvent, Page, Process } from "../api/types.js" */
/** @import { Tab } from "../pages/sandbox.js" */
import { get, post, query, request } from "../api/client.js";
import { follow, poll } from "../api/live.js";
import { busy, button } from "../ui/actions.js";
import { fill, h, painter } from "../ui/dom.js";
import { bytes, commandLine, duration, ending, endpoint, words } from "../ui/format.js";
import { Log } from "../ui/log.js";
import { ago, card, code, empty, exitBadge, failure, muted } from "../ui/parts.js";

const TAIL_BYTES = 256 * 1024;

/** @param {HTMLElement} pane @param {string} path @param {AbortSignal} signal */
async function showOutput(pane, path, signal) {
  /** @type {Process} */
  const process = await get(path, signal);
  const log = new Log();
  const stop = button("Kill", () => request("POST", `${path}/signal`, { body: { signal: "SIGKILL" } }));
  fill(pane, card(code(commandLine(process)), log.element, !process.exit && stop));
  const offsets = {
    stdout: Math.max(0, process.stdout_bytes - TAIL_BYTES),
    stderr: Math.max(0, process.stderr_bytes - TAIL_BYTES),
  };
  if (offsets.stdout + offsets.stderr) log.note(`The first ${bytes(offsets.stdout + offsets.stderr)} are not shown.`);
  const from = () => `${path}/output${query({ stdout_offset: offsets.stdout, stderr_offset: offsets.stderr })}`;
  await follow(signal, from, (/** @type {OutputEvent} */ event) => {
    if (event.type === "stdout" || event.type === "stderr") {
      offsets[event.type] = event.offset + log.write(event.type, event.data);
    } else if (event.type === "gap") {
      offsets[event.stream] = event.to;
      log.note(`${bytes(event.to - event.from)} of ${event.stream} are no longer kept.`);
    } else if (event.type === "exit") {
      for (const it of event.blocked) log.note(`Blocked ${endpoint(it)}: ${words(it.reason)}`, "bad");
      log.note(
        `${ending(event)} after ${duration(event.duration_ms)}${event.error ? `: ${event.error}` : ""}`,
        event.exit_code === 0 ? "good" : "bad",
      );
      stop.remove();
    }
    return event.type === "exit";
  });
}

/** @param {Tab} tab */
export function outputTab({ root, sandbox, path, signal }) {
  const [list, pane] = [h("div", "card picker"), h("div")];
  /** @type {Page<Process>} */
  let page = { items: [], next_cursor: null };
  let chosen = { id: "", controller: new AbortController() };
  signal.addEventListener("abort", () => chosen.controller.abort());

  const paint = painter(list, (/** @type {unknown} */ _) => [
    page.items.map((it) =>
      h(
        "button",
        { onclick: () => choose(it.id), ariaPressed: String(it.id === chosen.id), name: it.id },
        code(commandLine(it).slice(0, 200)),
        h("span", "", exitBadge(it.exit), muted(ago(it.started_at))),
      ),
    ),
    page.next_cursor && h("footer", "muted", "Older commands are in the receipt."),
  ]);
  const repaint = () => paint([chosen.id, page.items.map(({ id, exit }) => [id, exit])]);
  /** @param {string} id */
  function choose(id) {
    chosen.controller.abort();
    const controller = new AbortController();
    chosen = { id, controller };
    repaint();
    showOutput(pane, `${path}/processes/${id}`, controller.signal).catch(
      (error) => controller.signal.aborted || fill(pane, failure(error)),
    );
  }

  const line = h("input", {
    className: "mono",
    required: true,
    placeholder: "Run a command",
    ariaLabel: "Command",
    spellcheck: false,
  });
  const run = h("button", "", "Run");
  const form = h("form", "toolbar", line, run);
  form.onsubmit = (event) => {
    event.preventDefault();
    busy(run, async () => {
      /** @type {Process} */
      const process = await post(`${path}/processes`, { command: line.value });
      line.value = "";
      page.items = [process, ...page.items.filter(({ id }) => id !== process.id)];
      if (!signal.aborted) choose(process.id);
    });
  };
  fill(root, !sandbox.ended && form, h("div", "split", list, pane));

  return poll(signal, 2000, async () => {
    page = await get(`${path}/processes`, signal);
    if (chosen.id) repaint();
    else if (page.items.length) choose(page.items[0].id);
    else if (!pane.firstChild)
      fill(
        pane,
        h(
          "div",
          "card",
          empty("terminal", "No command has run", "Commands show here as they start, whichever client starts them."),
        ),
      );
  });
}
