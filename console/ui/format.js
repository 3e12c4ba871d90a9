// Puts the API's values into words.

/** @import { Command, Exit, Subject, Traffic } from "../api/types.js" */

/**
 * Ids start with the time, so it is their ends that differ.
 * @param {string} id
 */
export const shortId = (id) => id.slice(-8);

/** @param {string} name */
export const words = (name) => name.replaceAll("_", " ");

/** @param {string} text */
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** @param {number} count @param {string} noun */
export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** @param {number} count */
export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  const size = count / 1024 ** power;
  return `${Number(size.toFixed(size < 10 ? 1 : 0))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} count */
export const mebibytes = (count) => bytes(count * 2 ** 20);

/** @param {number | null | undefined} ms */
export function duration(ms) {
  if (ms === null || ms === undefined) return "";
  if (ms < 1000) return `${Math.round(ms)} ms`;
  const seconds = Math.round(ms / 1000);
  if (seconds < 60) return `${Number((ms / 1000).toFixed(seconds < 10 ? 1 : 0))} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor(seconds / 60) % 60} min`;
}

/** @param {string} time */
export function relative(time) {
  const ahead = (Date.parse(time) - Date.now()) / 1000;
  const seconds = Math.abs(ahead);
  if (seconds < 5) return "just now";
  const [size, unit] =
    seconds < 60 ? [1, "s"] : seconds < 3600 ? [60, "min"] : seconds < 86400 ? [3600, "h"] : [86400, "d"];
  const span = `${Math.floor(seconds / size)} ${unit}`;
  return ahead > 0 ? `in ${span}` : `${span} ago`;
}

/** @param {string | number} time */
export const clock = (time) => new Date(time).toTimeString().slice(0, 8);

/** @param {{host?: string, port?: number | null}} place */
export function endpoint({ host = "", port }) {
  if (!port) return host;
  return host.includes(":") ? `[${host}]:${port}` : `${host}:${port}`;
}

/** @param {string} word */
export const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

/** @param {Command} process */
export const commandLine = ({ command, argv }) => command ?? (argv ?? []).map(quoted).join(" ");

/**
 * What a request's body asks for comes before its path, which could push it from view.
 * @param {Traffic} traffic
 */
export function destination(traffic) {
  if (!traffic.method) return endpoint(traffic);
  const acts = (traffic.acts ?? []).map((act) => {
    if (act.type === "git_push") return `${act.delete ? "delete" : "push"} ${act.reference}`;
    return act.type === "graphql" ? `${act.operation} ${act.field}` : act.type;
  });
  return `${traffic.method}${acts.length ? ` (${acts.join(", ")})` : ""} ${endpoint(traffic)}${traffic.path}`;
}

/** @param {Subject} subject */
export function subjectLine(subject) {
  if (subject.type === "command") return commandLine(subject);
  if (subject.type === "policy") return "Replace the whole policy";
  return subject.host ? destination(subject) : JSON.stringify(subject);
}

/** @param {Exit | null | undefined} exit */
export function ending(exit) {
  if (!exit?.reason) return "running";
  if (exit.reason === "exited") return `exit ${exit.exit_code}`;
  return exit.reason === "signaled" ? `signal ${exit.signal}` : words(exit.reason);
}
