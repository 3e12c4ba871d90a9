// The list of runs.

/** @import { Run } from "../api/types.js" */
/** @import { View } from "../router.js" */
import { h } from "../ui/dom.js";
import { duration, shortId } from "../ui/format.js";
import { listing } from "../ui/listing.js";
import { ago, badge, chips, code, empty, heading, link, muted, table } from "../ui/parts.js";

const FILTERS = { all: [], active: ["queued", "running"], failed: ["failed", "errored"] };

/** @param {Run} run */
export const origin = ({ source: { repository, ref, commit }, labels }) =>
  h(
    "span",
    "chips",
    repository && h("span", "", repository),
    ref && code(ref),
    commit && muted(code(commit.slice(0, 10))),
    chips(labels),
  );

/** @param {Run} run */
export const took = ({ started_at, ended_at }) =>
  started_at && ended_at && duration(Date.parse(ended_at) - Date.parse(started_at));

/** @param {Run} run */
const row = (run) => [
  link(`#/runs/${run.id}`, code(shortId(run.id))),
  badge(run.state),
  origin(run),
  muted(`${run.steps.filter(({ state }) => state === "passed").length} of ${run.steps.length} passed`),
  ago(run.created_at),
  took(run),
];

/** @param {View} view */
export function runsPage(view) {
  view.root.append(
    heading("Runs", "A run takes a source tree through its steps, and keeps the log, artifacts and a receipt."),
  );
  const draw = (/** @type {Run[]} */ runs) =>
    table(["Run", "State", "Source*", "Steps", "Created", "Took"], runs.map(row));
  const none = () =>
    empty(
      "play",
      "No runs yet",
      ["Start one in a directory that has a ", code("blastwall.toml"), ":"],
      h("pre", "block", "blastwall ci"),
    );
  return listing(view, "runs", FILTERS, draw, none);
}
