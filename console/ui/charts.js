// Charts. They stretch with their cards, so their text is outside the drawing.

/** @import { Bucket } from "../api/metrics.js" */
import { h, svg } from "./dom.js";
import { clock, duration } from "./format.js";

/** @typedef {{name: string, values: number[]}} Line */

/**
 * Counts over time, in steps. A line breaks where no sample was taken for `gapMs`.
 * @param {number[]} times
 * @param {Line[]} lines
 * @param {number} gapMs
 */
export function lineChart(times, lines, gapMs) {
  const end = times[times.length - 1];
  const start = Math.min(times[0], end - 60000);
  const top = 2 * Math.ceil((Math.max(1, ...lines.flatMap((line) => line.values)) + 0.5) / 2);
  const x = (/** @type {number} */ index) => (100 * (times[index] - start)) / (end - start);
  const y = (/** @type {number} */ value) => 100 - (100 * value) / top;
  const paths = lines.map(({ values }, series) => {
    const joined = (/** @type {number} */ index) => index > 0 && times[index] - times[index - 1] < gapMs;
    const line = values.map((value, at) => (joined(at) ? `H${x(at)}V${y(value)}` : `M${x(at)} ${y(value)}h0`));
    const area = values.map((_, at) => (joined(at) ? `M${x(at - 1)} 100V${y(values[at - 1])}H${x(at)}V100z` : ""));
    return svg(
      "g",
      { class: `series-${series % 4}` },
      svg("path", { class: "area", d: area.join("") }),
      svg("path", { class: "line", d: line.join("") }),
    );
  });
  const grid = svg("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" });
  const legend = lines.map(({ name, values }, series) =>
    h("span", `key series-${series % 4}`, name, h("strong", "", values.at(-1))),
  );
  return h(
    "figure",
    "chart",
    h(
      "div",
      "y-axis",
      [top, top / 2, 0].map((value) => h("span", "", value)),
    ),
    svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" }, grid, paths),
    h(
      "div",
      "x-axis",
      [start, (start + end) / 2, end].map((time) => h("span", "", clock(time))),
    ),
    h("figcaption", "", legend),
  );
}

/** @param {Bucket[]} buckets @param {number} index */
export const bucketName = (buckets, index) =>
  buckets[index].bound === Infinity ? `> ${duration(buckets[index - 1].bound)}` : `≤ ${duration(buckets[index].bound)}`;

/** @param {Bucket[]} buckets */
export function histogram(buckets) {
  const top = Math.max(...buckets.map(({ count }) => count));
  const names = buckets.map(({ count }, index) => `${bucketName(buckets, index)}: ${count}`);
  const columns = buckets.map(({ bound, count }, index) => {
    const bar = h("div", "bar", count > 0 && h("span", "", count));
    bar.style.height = count ? `max(3px, ${(100 * count) / top}%)` : "0";
    return h(
      "div",
      { title: names[index] },
      bar,
      index % 3 === 0 && bound < Infinity && h("small", "", duration(bound)),
    );
  });
  const ariaLabel = names.filter((_, index) => buckets[index].count).join(", ");
  return h("div", { className: "histogram", role: "img", ariaLabel }, columns);
}

/** @param {number} used @param {number} most */
export function meter(used, most, isFullBad = true) {
  const share = most ? Math.min(1, used / most) : 1;
  const level = h("div", isFullBad && share > 0.9 ? "bad" : "");
  level.style.width = `${100 * share}%`;
  return h("div", "meter", level);
}

/**
 * Marks on a line from `start` to `end`.
 * @param {{at: number, tone: string}[]} marks
 * @param {number} start
 * @param {number} end
 */
export function lane(marks, start, end) {
  const place = (/** @type {number} */ at) => Math.round((100 * (at - start)) / Math.max(1, end - start));
  const distinct = new Map(marks.map((mark) => [`${place(mark.at)} ${mark.tone}`, mark]));
  const ticks = [...distinct.values()].map(({ at, tone }) => {
    const tick = h("span", { className: tone, title: clock(at) });
    tick.style.left = `${place(at)}%`;
    return tick;
  });
  return h("div", { className: "lane", ariaHidden: "true" }, ticks);
}
