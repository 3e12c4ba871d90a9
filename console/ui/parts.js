// The pieces that pages are made of.

/** @import { Exit, Labels } from "../api/types.js" */
/** @import { Child } from "./dom.js" */
/** @import { Icon } from "./icons.js" */
import { Problem } from "../api/client.js";
import { h } from "./dom.js";
import { capital, ending, relative, shortId, words } from "./format.js";
import { icon } from "./icons.js";

const TONES = {
  good: ["running", "allowed", "approved", "passed"],
  bad: ["blocked", "denied", "failed", "errored", "violation"],
  warn: ["pending", "observed", "paused", "pausing", "queued", "emulated", "dropped"],
};

/** @param {string} state */
export const tone = (state) => Object.entries(TONES).find(([, states]) => states.includes(state))?.[0] ?? "plain";

/** @param {string} state @param {string} [text] */
export const badge = (state, text = words(state)) => h("span", `badge ${tone(state)}`, text);

/** @param {Exit | null | undefined} exit */
export const exitBadge = (exit) =>
  badge(!exit?.reason ? "running" : exit.exit_code === 0 ? "done" : "failed", ending(exit));

/** @param {Child[]} text */
export const code = (...text) => h("code", "", ...text);

/** @param {Child[]} text */
export const muted = (...text) => h("span", "muted", ...text);

/** @param {object} value */
export const jsonBlock = (value) => h("pre", "block", JSON.stringify(value, null, 2));

/** @param {string} href @param {Child[]} text */
export const link = (href, ...text) => h("a", { href }, ...text);

/** @param {string} id */
export const sandboxLink = (id) => link(`#/sandboxes/${id}`, code(shortId(id)));

/**
 * A time such as "2 min ago", which `refreshTimes` keeps true.
 * @param {string} time
 */
export const ago = (time) => h("time", { dateTime: time, title: new Date(time).toLocaleString() }, relative(time));

export function refreshTimes() {
  for (const time of document.querySelectorAll("time")) {
    const text = relative(time.dateTime);
    if (time.textContent !== text) time.textContent = text;
  }
}

/** @param {Labels} labels */
export const chips = (labels) =>
  h(
    "span",
    "chips",
    Object.entries(labels).map(([name, value]) => h("span", "chip", muted(name, value && "="), value)),
  );

/** @param {Child} title @param {Child} about @param {Child[]} actions */
export const heading = (title, about, ...actions) =>
  h("header", "heading", h("div", "", h("h1", "", title), h("div", "about", about)), h("div", "actions", ...actions));

/** @param {Child} title @param {Child} body @param {Child[]} actions */
export const card = (title, body, ...actions) =>
  h("section", "card", title && h("header", "", h("h2", "", title), h("div", "actions", ...actions)), body);

/** @param {string} name @param {Child} value @param {Child} [more] */
export const tile = (name, value, more) => h("div", "card tile", muted(name), h("strong", "", value), more);

/**
 * Leaves out those with no value.
 * @param {[string, Child][]} pairs
 */
export const facts = (pairs) =>
  h(
    "dl",
    "facts",
    pairs.map(([name, value]) => (value || value === 0) && [h("dt", "", name), h("dd", "", value)]),
  );

/**
 * A column whose name ends in `*` takes the spare width.
 * @param {string[]} columns
 * @param {Child[][]} rows
 */
export function table(columns, rows) {
  const kind = (/** @type {number} */ index) => (columns[index].endsWith("*") ? "wide" : "");
  const head = h(
    "tr",
    "",
    columns.map((name, index) => h("th", kind(index), name.replace("*", ""))),
  );
  const body = rows.map((cells) =>
    h(
      "tr",
      "",
      cells.map((cell, index) => h("td", kind(index), cell)),
    ),
  );
  return h("div", "scrolls", h("table", "", h("thead", "", head), h("tbody", "", body)));
}

/**
 * Links, of which one is where the user is.
 * @param {string} kind
 * @param {string} name
 * @param {[string, string, boolean][]} items Text, URL and whether it is current.
 */
export const choices = (kind, name, items) =>
  h(
    "nav",
    { className: kind, ariaLabel: name },
    items.map(([text, href, current]) => h("a", { href, ariaCurrent: current ? "page" : null }, text)),
  );

/** @param {string} base @param {string[]} names @param {string} current */
export const tabs = (base, names, current) =>
  choices(
    "tabs",
    "Sections",
    names.map((name) => [capital(name), `${base}/${name}`, name === current]),
  );

/**
 * @param {Icon} picture
 * @param {string} title
 * @param {Child} text
 * @param {Child[]} more
 */
export const empty = (picture, title, text, ...more) =>
  h("div", "empty", icon(picture), h("h3", "", title), h("p", "", text), ...more);

export const loading = () => h("p", "loading", "Loading…");

/** @param {string} kind @param {Child[]} text */
export const notice = (kind, ...text) => h("div", `notice ${kind}`, icon("alert"), h("div", "", ...text));

/** @param {unknown} error */
export function explain(error) {
  const hint = error instanceof Problem && error.hint;
  return [error instanceof Error ? error.message : String(error), hint]
    .flatMap((it) => (it ? `${capital(it)}.` : []))
    .join(" ");
}

/**
 * Takes the place of what could not be loaded.
 * @param {unknown} error
 */
export function failure(error) {
  const status = error instanceof Problem ? error.status : 0;
  const title = { 403: "This key may not see that", 404: "Not found" }[status] ?? "That did not load";
  const again = h("button", { onclick: () => dispatchEvent(new Event("hashchange")) }, "Try again");
  return h("div", { className: "card", role: "alert" }, empty("alert", title, explain(error), status !== 403 && again));
}
