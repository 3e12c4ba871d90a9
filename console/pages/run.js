// One run: its steps, and its log, artifacts or receipt.

/** @import { Artifact, Page, Receipt, Run, RunEvent, Step } from "../api/types.js" */
/** @import { View } from "../router.js" */
import { get, post, query } from "../api/client.js";
import { follow, poll } from "../api/live.js";
import { receiptCards } from "../sandbox/receipt.js";
import { ask, button, download, saveJson } from "../ui/actions.js";
import { fill, h, painter } from "../ui/dom.js";
import { bytes, capital, duration, endpoint, shortId, words } from "../ui/format.js";
import { Log } from "../ui/log.js";
import {
  ago,
  badge,
  card,
  code,
  empty,
  heading,
  link,
  loading,
  muted,
  notice,
  sandboxLink,
  table,
  tabs,
  tone,
} from "../ui/parts.js";
import { origin, took } from "./runs.js";

/** @typedef {(body: HTMLElement, path: string, signal: AbortSignal) => Promise<void>} RunTab */

/** @param {{name: string, cell?: number | null}} step */
const title = ({ name, cell }) => (typeof cell === "number" ? `${name} (cell ${cell})` : name);

/** @param {Step} step */
function stepRow(step) {
  const { tests, cache, exit_code } = step;
  const notes = h(
    "span",
    "chips",
    Boolean(exit_code) && muted(`exit ${exit_code}`),
    cache && muted(`cache ${cache}`),
    tests && muted(`${tests.passed} of ${tests.total} tests passed`),
    step.blocked.map((it) => badge("blocked", `blocked ${endpoint(it)}`)),
  );
  const failures = tests?.failures.map(({ name, message }) => h("div", "", code(name), muted(" ", message)));
  return [h("strong", "", title(step)), badge(step.state), [notes, failures], duration(step.duration_ms)];
}

/** @param {Run} run */
function top(run) {
  const { id, result } = run;
  const act = () => post(`/v1/runs/${id}/cancel`);
  const cancel = () =>
    ask("Cancel this run?", h("p", "", "Its sandboxes are destroyed, and no further step runs."), {
      verb: "Cancel the run",
      kind: "danger",
      act,
    });
  const sandboxes =
    run.sandbox_ids.length > 0 && h("span", "chips", muted("Sandboxes"), run.sandbox_ids.map(sandboxLink));
  return [
    heading(
      [
        link("#/runs", "Runs"),
        muted("/"),
        code(shortId(id)),
        badge(run.state),
        badge("", run.trusted ? "trusted" : "untrusted"),
      ],
      [ago(run.created_at), took(run) && h("span", "", "· took ", took(run)), origin(run)],
      !result && button("Cancel…", cancel),
    ),
    result?.cause &&
      notice(tone(run.state), h("strong", "", capital(words(result.reason))), result.detail && `: ${result.detail}`),
    run.steps.length > 0 &&
      card("Steps", table(["Step", "State", "Notes*", "Took"], run.steps.map(stepRow)), sandboxes),
  ];
}

/** @type {RunTab} */
function logTab(body, path, signal) {
  const log = new Log();
  fill(body, h("div", "card", log.element));
  let [seen, speaker] = [0, ""];
  /**
   * Cells and services write at once, so each change of writer is named.
   * @param {string} name
   */
  const announce = (name) => {
    if (name !== speaker) log.note(name);
    speaker = name;
  };
  return follow(
    signal,
    () => `${path}/log?skip=${seen}`,
    (/** @type {RunEvent} */ event) => {
      if (event.type !== "keepalive") seen++;
      if (event.type === "note") log.note(event.text);
      if (event.type === "gap") log.note(`${bytes(event.bytes)} are left out, since the log is full.`);
      if (event.type === "step_started") announce(`step ${title(event)}`);
      if (event.type === "step_ended") log.note(`${title(event.step)} ${event.step.state}`, tone(event.step.state));
      if (event.type === "output") {
        announce(`${event.from.kind} ${title(event.from)}`);
        log.write(event.from.process_id + event.stream, event.data);
      }
      return event.type === "ended";
    },
  );
}

/** @type {RunTab} */
function artifactsTab(body, path, signal) {
  const row = (/** @type {Artifact} */ { id, name, step, size_bytes }) => [
    code(name),
    step,
    bytes(size_bytes),
    button(`Download ${name}`, () => download(`${path}/artifacts/${id}`, name), { kind: "bare", picture: "down" }),
  ];
  const none = () => empty("file", "No artifacts", ["A step keeps the files that its ", code("artifacts"), " names."]);
  const paint = painter(body, (/** @type {Artifact[]} */ all) =>
    h("div", "card", all.length ? table(["Name*", "Step", "Size", ""], all.map(row)) : none()),
  );
  return poll(signal, 3000, async () => {
    const { result } = await get(path, signal);
    /** @type {Page<Artifact>} */
    let page = { items: [], next_cursor: null };
    const all = [];
    do {
      page = await get(`${path}/artifacts${query({ limit: 1000, cursor: page.next_cursor })}`, signal);
      all.push(...page.items);
    } while (page.next_cursor);
    paint(all);
    return Boolean(result);
  });
}

/** @type {RunTab} */
async function receiptTab(body, path, signal) {
  /** @type {{run: Run, sandboxes: Receipt[]}} */
  const receipt = await get(`${path}/receipt`, signal);
  const save = button("Download", () => saveJson(receipt, `receipt-${shortId(receipt.run.id)}.json`), {
    picture: "down",
  });
  const about = muted("The whole receipt also has the run's description, key and template digest.");
  fill(
    body,
    h("div", "toolbar", about, save),
    receipt.sandboxes.flatMap((it) => receiptCards(it)),
  );
}

/** @type {Record<string, RunTab>} */
const TABS = { log: logTab, artifacts: artifactsTab, receipt: receiptTab };

/** @param {View} view */
export async function runPage({ root, id, tab, signal }) {
  const path = `/v1/runs/${id}`;
  const name = tab && Object.hasOwn(TABS, tab) ? tab : "log";
  const [head, body] = [h("div", "stack"), h("div", "stack", loading())];
  root.append(head, tabs(`#/runs/${id}`, Object.keys(TABS), name), body);
  const paint = painter(head, top);
  const watch = poll(signal, 2000, async () => {
    /** @type {Run} */
    const run = await get(path, signal);
    paint(run);
    return Boolean(run.result);
  });
  await Promise.all([watch, TABS[name](body, path, signal)]);
}
