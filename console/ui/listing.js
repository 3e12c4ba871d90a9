// A list of sandboxes or runs, whose filters and page are in the URL.

/** @import { Page } from "../api/types.js" */
/** @import { View } from "../router.js" */
/** @import { Child } from "./dom.js" */
import { get, query } from "../api/client.js";
import { poll } from "../api/live.js";
import { h, painter } from "./dom.js";
import { capital } from "./format.js";
import { choices, empty, link, loading } from "./parts.js";

/**
 * @template T
 * @param {View} view
 * @param {string} name The route's, in the console and under `/v1`.
 * @param {Record<string, string[]>} filters The states that each shows. The first is the default.
 * @param {(items: T[]) => Child} draw
 * @param {() => Child} none For when there is nothing, and no filter is the reason.
 */
export function listing({ root, parameters, signal }, name, filters, draw, none) {
  const names = Object.keys(filters);
  const show = names.find((it) => it === parameters.get("show")) ?? names[0];
  const [label, cursor] = [parameters.get("label"), parameters.get("cursor")];
  const url = (/** @type {Record<string, string | null>} */ changes) =>
    `#/${name}${query({ show, label, ...changes })}`;

  const search = h("input", {
    type: "search",
    value: label ?? "",
    placeholder: "Filter by label: name=value",
    ariaLabel: "Filter by label",
  });
  const form = h("form", { role: "search" }, search);
  form.onsubmit = (event) => {
    event.preventDefault();
    location.hash = url({ label: search.value.trim() });
  };
  const states = choices(
    "segments",
    "State",
    names.map((it) => [capital(it), url({ show: it }), it === show]),
  );
  const body = h("div", "card", loading());
  root.append(h("div", "toolbar", states, form), body);

  const paint = painter(body, (/** @type {Page<T>} */ { items, next_cursor }) => {
    const pages = [cursor && link(url({}), "← Newest"), next_cursor && link(url({ cursor: next_cursor }), "Older →")];
    if (items.length) return [draw(items), pages.some(Boolean) && h("footer", "", pages)];
    if (!label && !cursor && show === names[0]) return none();
    return empty(
      "box",
      "Nothing matches",
      `No ${name} have this state and label.`,
      link(`#/${name}`, "Clear the filters"),
    );
  });
  const path = `/v1/${name}${query({ state: filters[show], label, cursor, limit: 50 })}`;
  return poll(signal, 3000, async () => paint(await get(path, signal)));
}
