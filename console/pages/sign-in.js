// Asks for a key, and keeps it only if the daemon knows it.

import { Problem, request } from "../api/client.js";
import { signIn } from "../api/session.js";
import { busy, field } from "../ui/actions.js";
import { fill, h } from "../ui/dom.js";
import { code, explain, notice } from "../ui/parts.js";

/** @param {string} key */
async function check(key) {
  const invalid = new Error("that key is not valid");
  if (!/^[!-~]+$/.test(key)) throw invalid;
  await request("GET", "/v1/approvals?limit=1", { trying: key }).catch((error) => {
    if (error instanceof Problem && error.status === 401) throw invalid;
    if (!(error instanceof Problem && error.code === "scope_missing")) throw error;
  });
}

/** @param {HTMLElement} app @param {string} [why] */
export function signInPage(app, why) {
  const input = h("input", { type: "password", required: true, autocomplete: "off", spellcheck: false });
  const problem = h("div", { role: "alert" }, why && notice("warn", why));
  const submit = h("button", "primary", "Sign in");
  const form = h(
    "form",
    "card stack",
    h("img", { src: "/console/logo.svg", alt: "" }),
    h("h1", "", "Sign in to Blastwall"),
    !isSecureContext && notice("warn", "This connection is not encrypted, so others on the network can read your key."),
    field("API key", input),
    problem,
    submit,
    h(
      "p",
      "muted",
      "The first key is in ",
      code("admin.key"),
      " in the daemon's state directory. Your key stays in this tab until you sign out or close it.",
    ),
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    const key = input.value.trim();
    busy(
      submit,
      () => check(key).then(() => signIn(key)),
      (error) => fill(problem, notice("bad", explain(error))),
    );
  };
  document.title = "Sign in · Blastwall";
  fill(app, h("main", "sign-in", form));
  input.focus();
}
