// The key, and the tenant that an operator acts as. Both last as long as the browser's tab.

const KEY = "blastwall.key";
const TENANT = "blastwall.tenant";

/** Fires `change` when the console must start again, with a `detail` that says why, if anything does. */
export const session = new EventTarget();

export const key = () => sessionStorage.getItem(KEY);
export const actingAs = () => sessionStorage.getItem(TENANT);

/** @param {string} [detail] */
const announce = (detail) => session.dispatchEvent(new CustomEvent("change", { detail }));

/** @param {string} value */
export function signIn(value) {
  sessionStorage.setItem(KEY, value);
  announce();
}

/** @param {string} [why] */
export function signOut(why) {
  sessionStorage.removeItem(KEY);
  sessionStorage.removeItem(TENANT);
  announce(why);
}

/** @param {string | null} tenant */
export function actAs(tenant) {
  if (tenant) sessionStorage.setItem(TENANT, tenant);
  else sessionStorage.removeItem(TENANT);
  announce();
}
