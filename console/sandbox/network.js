// Where a sandbox went and where it was stopped: by host, and event by event.
//
// The counts are the receipt's, which also covers events that a flood pushed out.

/** @import { Host, NetworkEvent, Page, Receipt } from "../api/types.js" */
/** @import { Tab } from "../pages/sandbox.js" */
import { get, query } from "../api/client.js";
import { poll } from "../api/live.js";
import { lane } from "../ui/charts.js";
import { fill, h } from "../ui/dom.js";
import { bytes, clock, destination, endpoint, words } from "../ui/format.js";
import { badge, card, choices, code, empty, muted, table, tile, tone } from "../ui/parts.js";

const TYPES = "lookup,connection,connection_closed,request,secret_used,violation,dropped";
const MOST_EVENTS = 2000;
const MOST_ROWS = 200;
const MOST_HOSTS = 50;
const OUTCOMES = /** @type {const} */ (["allowed", "observed", "blocked"]);

/** @type {Record<string, string>} */
const REASONS = {
  not_allowed: "No rule allows it",
  denied: "A rule denies it",
  above_ceiling: "Outside the key's or the tenant's ceiling",
  private_address: "It leads to a private address",
  name_mismatch: "It named another host than it connected to",
  malformed: "It is malformed",
  not_approved: "It was not approved",
};

/** @param {Host} host */
export const verdicts = (host) =>
  h(
    "span",
    "chips",
    OUTCOMES.map((it) => host[it] > 0 && badge(it, `${host[it]} ${it}`)),
  );

/** @param {Host} host */
export const transferred = ({ sent_bytes, received_bytes }) =>
  sent_bytes + received_bytes > 0 && muted(`↑ ${bytes(sent_bytes)}  ↓ ${bytes(received_bytes)}`);

/** @param {NetworkEvent} event */
const isStopped = ({ outcome, type }) => outcome === "blocked" || type === "violation" || type === "dropped";

/** @param {NetworkEvent} event */
function eventRow(event) {
  const { type, reason, rule } = event;
  const time = muted(code(clock(event.at)));
  if (type === "violation") return [time, badge(type), words(event.kind ?? ""), event.detail, ""];
  if (type === "dropped") return [time, badge(type), "", `${event.count} events past the limit were not kept`, ""];
  const kind = type === "lookup" ? "DNS" : type === "connection" ? event.protocol?.toUpperCase() : "HTTP";
  const why = [
    reason && (REASONS[reason] ?? words(reason)),
    rule && (reason ? ": " : "By the rule "),
    rule && code(rule),
    event.secret && code(event.secret),
  ];
  return [time, badge(event.outcome ?? type), muted(kind), code(destination(event)), h("div", "muted why", why)];
}

/** @param {Host[]} hosts @param {NetworkEvent[]} events */
function hostsCard(hosts, events) {
  const times = events.map(({ at }) => Date.parse(at));
  const [start, end] = [Math.min(...times), Math.max(...times)];
  const marks = (/** @type {Host} */ host) =>
    events.flatMap((it, index) =>
      it.outcome && endpoint(it) === endpoint(host) ? { at: times[index], tone: tone(it.outcome) } : [],
    );
  const attempts = (/** @type {Host} */ host) => host.allowed + host.observed + host.blocked;
  const shown = hosts.toSorted((a, b) => attempts(b) - attempts(a)).slice(0, MOST_HOSTS);
  const rows = shown.map((host) => [
    h("code", "host", endpoint(host)),
    verdicts(host),
    lane(marks(host), start, end),
    transferred(host),
  ]);
  const more =
    hosts.length > shown.length && h("footer", "muted", `The receipt has ${hosts.length - shown.length} more.`);
  const span = times.length ? `${clock(start)} to ${clock(end)}` : "";
  return card("Hosts", [table(["Host", "Verdicts", `${span}*`, "Data"], rows), more]);
}

/** @param {Tab} tab @param {Host[]} hosts @param {NetworkEvent[]} events */
function draw({ id, parameters }, hosts, events) {
  if (!hosts.length && !events.length) {
    return h(
      "div",
      "card",
      empty("globe", "No traffic yet", "Connections, requests and blocked lookups show here as they happen."),
    );
  }
  const onlyBlocked = parameters.get("show") === "blocked";
  const base = `#/sandboxes/${id}/network`;
  const filter = choices("segments", "Outcome", [
    ["All", base, !onlyBlocked],
    ["Blocked", `${base}?show=blocked`, onlyBlocked],
  ]);
  const wanted = events.filter((event) => !onlyBlocked || isStopped(event));
  const rows = wanted.slice(-MOST_ROWS).reverse().map(eventRow);
  const timeline = [
    rows.length
      ? table(["Time", "Outcome", "Kind", "Destination*", "Why"], rows)
      : empty("shield", "Nothing was blocked", ""),
    wanted.length > rows.length &&
      h("footer", "muted", `These are the last ${MOST_ROWS}. `, code("blastwall events"), " has them all."),
  ];
  const sum = (/** @type {Exclude<keyof Host, "host" | "port">} */ name) =>
    hosts.reduce((total, host) => total + host[name], 0);
  const tiles = [
    tile("Allowed", h("span", "good", sum("allowed"))),
    sum("observed") > 0 && tile("Only observed", h("span", "warn", sum("observed"))),
    tile("Blocked", h("span", "bad", sum("blocked"))),
    tile("Sent", bytes(sum("sent_bytes"))),
    tile("Received", bytes(sum("received_bytes"))),
  ];
  return [h("div", "tiles", tiles), hostsCard(hosts, events), card("Timeline", timeline, filter)];
}

/** @param {Tab} tab */
export function networkTab(tab) {
  const { root, path, signal } = tab;
  /** @type {NetworkEvent[]} */
  let events = [];
  let cursor = "";
  /**
   * The cursor when the page was last drawn.
   * @type {string | undefined}
   */
  let drawn;
  return poll(signal, 2000, async () => {
    for (let more = true; more; ) {
      /** @type {Page<NetworkEvent>} */
      const page = await get(`${path}/events${query({ type: TYPES, cursor, limit: 1000 })}`, signal);
      events = [...events, ...page.items.filter(({ type }) => type !== "connection_closed")].slice(-MOST_EVENTS);
      cursor = page.items.at(-1)?.id ?? cursor;
      more = Boolean(page.next_cursor);
    }
    if (cursor === drawn) return;
    /** @type {Receipt} */
    const { hosts } = await get(`${path}/receipt`, signal);
    fill(root, draw(tab, hosts, events));
    drawn = cursor;
  });
}
