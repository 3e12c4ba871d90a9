// Line icons, on a grid of 16.

import { svg } from "./dom.js";

const PATHS = {
  box: "M8 1.5l5.5 3v7l-5.5 3-5.5-3v-7zM2.5 4.5l5.5 3 5.5-3M8 7.5v7",
  play: "M4.5 2.5v11l8.5-5.5z",
  pause: "M5.5 3v10M10.5 3v10",
  shield: "M8 1.5l5.5 2v4c0 3.5-2.5 5.8-5.5 7-3-1.2-5.5-3.5-5.5-7v-4zM5.7 8l1.7 1.7 3-3.4",
  chart: "M2 2v12h12M5 10l2.5-3.5 2.5 2 3.5-4.5",
  terminal: "M3 4l4 4-4 4M8.5 12.5H13",
  folder: "M1.5 3h4.5l1.5 2h7v8h-13z",
  file: "M3.5 1.5h6l3 3v10h-9zM9 1.5V5h3.5",
  globe: "M8 1.5a6.5 6.5 0 100 13 6.5 6.5 0 000-13zM1.5 8h13M8 1.5c-3.5 3.5-3.5 9.5 0 13 3.5-3.5 3.5-9.5 0-13",
  plus: "M8 3v10M3 8h10",
  down: "M8 2v8.5M4.5 7L8 10.5 11.5 7M3 13.5h10",
  up: "M8 10.5V2M4.5 5.5L8 2l3.5 3.5M3 13.5h10",
  trash: "M2.5 4h11M6 4V2h4v2M4 4l.5 10h7L12 4",
  alert: "M8 2l6.5 11.5h-13zM8 6.5v3M8 11.5v.1",
  moon: "M13.5 9.5a6 6 0 11-7-7 5 5 0 007 7z",
  keys: "M1.5 4h13v8h-13zM4.5 6.7h.1M8 6.7h.1M11.4 6.7h.1M5 9.5h6",
  leave: "M6.5 2.5h-4v11h4M6.5 8H14M11 5l3 3-3 3",
};

/** @typedef {keyof typeof PATHS} Icon */

/** @param {Icon} name */
export const icon = (name) =>
  svg("svg", { class: "icon", viewBox: "0 0 16 16", "aria-hidden": "true" }, svg("path", { d: PATHS[name] }));
