// What surrounds every page: navigation, the tenant, and word of a daemon that does not answer.

/** @import { Page, Tenant } from "./api/types.js" */
/** @import { Icon } from "./ui/icons.js" */
import { get } from "./api/client.js";
import { health, poll, trouble } from "./api/live.js";
import { sampleMetrics } from "./api/metrics.js";
import { onPending, watchPending } from "./api/pending.js";
import { actAs, actingAs, signOut } from "./api/session.js";
import { listenForKeys, showKeys } from "./keyboard.js";
import { route } from "./router.js";
import { button, field, select, toast } from "./ui/actions.js";
import { fill, h, painter } from "./ui/dom.js";
import { capital } from "./ui/format.js";
import { icon } from "./ui/icons.js";
import { explain, muted, notice } from "./ui/parts.js";
import { switchTheme } from "./ui/theme.js";

/** @typedef {{tenant?: string, tenants?: string[]}} Identity Only an operator knows `tenants`. */

/** @type {[string, Icon][]} */
const SECTIONS = [
  ["sandboxes", "box"],
  ["runs", "play"],
  ["approvals", "shield"],
  ["metrics", "chart"],
];

/**
 * The API does not tell a key its scopes, so this finds out by asking.
 * @param {AbortSignal} signal
 */
async function identify(signal) {
  /** @type {Identity} */
  const identity = {};
  const step = async () => {
    identity.tenant = (await get("/v1/tenant", signal)).name;
    if (identity.tenant !== "default" && !actingAs()) return true;
    /** @type {Page<Tenant>} */
    const page = await get("/v1/tenants?limit=1000", signal);
    identity.tenants = page.items.map(({ name }) => name).sort();
    return true;
  };
  // A refusal is an answer too, unless it is that the chosen tenant is gone.
  await poll(signal, 0, step).catch(() => actingAs() && actAs(null));
  return identity;
}

/** @param {Identity} identity */
function tenantPicker({ tenant, tenants }) {
  if (!tenants || tenants.length < 2) return tenant && h("div", "field", muted("Tenant"), h("strong", "", tenant));
  const picker = select(tenants.map((name) => [name, name]));
  picker.value = tenant ?? "";
  picker.onchange = () => {
    history.replaceState(null, "", location.hash.split(/[/?]/, 2).join("/") || "#/");
    actAs(picker.value);
  };
  return field("Tenant", picker);
}

/** @param {HTMLElement} app @param {AbortSignal} signal */
export function showShell(app, signal) {
  const count = h("span", "count");
  const links = SECTIONS.map(([name, picture]) =>
    h("a", { href: `#/${name}` }, icon(picture), capital(name), name === "approvals" && count),
  );
  const [tenant, banner, main] = [
    h("div", "tenant"),
    h("div", { className: "banner", role: "status" }),
    h("main", { tabIndex: -1 }),
  ];
  const tools = [
    button("Switch theme", switchTheme, { kind: "bare", picture: "moon" }),
    button("Keyboard shortcuts", showKeys, { kind: "bare", picture: "keys" }),
    button("Sign out", () => signOut(), { kind: "bare", picture: "leave" }),
  ];
  const brand = h("div", "brand", h("img", { src: "/console/logo.svg", alt: "" }), "Blastwall");
  const side = h("aside", "", brand, h("nav", { ariaLabel: "Main" }, links), tenant, h("div", "tools", tools));
  fill(
    app,
    h(
      "div",
      "shell",
      button("Skip to the page", () => main.focus(), { kind: "skip" }),
      side,
      h("div", "page", banner, main),
    ),
  );

  const warn = painter(
    banner,
    (/** @type {string} */ why) => why && notice("bad", why, " This page may be out of date. Trying again…"),
  );
  health.addEventListener("change", () => warn(trouble() ? explain(trouble()) : ""), { signal });

  let section = "";
  const entitle = () => {
    document.title = `${count.textContent && `(${count.textContent}) `}${section && `${capital(section)} · `}Blastwall`;
  };
  watchPending(signal);
  onPending(signal, ({ page }) => {
    count.textContent = page?.items.length ? `${page.items.length}${page.next_cursor ? "+" : ""}` : "";
    entitle();
  });

  const identity = identify(signal);
  identity.then((found) => {
    fill(tenant, tenantPicker(found));
    if (found.tenants) sampleMetrics(signal).catch((error) => toast(explain(error), "bad"));
  });
  listenForKeys(signal);
  route(main, identity, signal, (name) => {
    section = SECTIONS.some(([known]) => known === name) ? name : "";
    for (const it of links) it.ariaCurrent = it.hash === `#/${name}` ? "page" : null;
    entitle();
  });
}
