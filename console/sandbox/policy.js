// A sandbox's policy, beside the narrowest one that allows what it has done.

/** @import { Policy } from "../api/types.js" */
/** @import { Tab } from "../pages/sandbox.js" */
import { get, request } from "../api/client.js";
import { ask, button, saveJson, toast } from "../ui/actions.js";
import { fill, h } from "../ui/dom.js";
import { plural } from "../ui/format.js";
import { card, code, jsonBlock } from "../ui/parts.js";

/** @param {Policy} policy */
const allowed = (policy) =>
  (policy.egress?.allow ?? []).map((rule) => (typeof rule === "string" ? rule : JSON.stringify(rule)));

/** @param {Tab} tab */
export async function policyTab({ root, sandbox, path, signal }) {
  /** @type {Policy} */
  const suggested = await get(`${path}/suggested-policy`, signal);
  const had = new Set(allowed(sandbox.policy));
  const added = allowed(suggested).filter((rule) => !had.has(rule));
  const enforces = sandbox.policy.egress?.mode === "observe";
  const changes = () => [
    enforces && h("li", "", "Enforces the policy, where it now only observes"),
    added.map((rule) => h("li", "", "Allows ", code(rule))),
  ];

  // What is applied is what was shown, even if the guest has gone to other hosts since.
  const act = () => request("PUT", `${path}/policy`, { body: suggested }).then(() => toast("The policy was replaced."));
  const warning = "The guest chose these destinations. Apply them only if you trust each one.";
  const apply = () =>
    ask("Apply the suggested policy?", [h("p", "", warning), h("ul", "changes", changes())], { verb: "Apply", act });
  const differs = enforces || added.length > 0;
  const summary = differs
    ? h("ul", "changes", changes())
    : h(
        "p",
        "muted",
        "The policy already allows all that was let through. To learn what a workload needs, run it with ",
        code('mode = "observe"'),
        " or ",
        code('default = "ask"'),
        ".",
      );
  const save = button("Download", () => saveJson(suggested, "policy.json"), { picture: "down" });
  fill(
    root,
    card(
      differs ? `Suggestion: ${plural(added.length, "new rule")}` : "Nothing to suggest",
      h("div", "padded", summary),
      differs && !sandbox.ended && button("Apply…", apply, { kind: "primary" }),
    ),
    h(
      "div",
      "pair",
      card("Current policy", jsonBlock(sandbox.policy)),
      card("Suggested policy", jsonBlock(suggested), save),
    ),
  );
}
