// What waits for an answer, and what was answered lately.
//
// A guest decides when its questions come and go. So new ones are added at the end, and a settled
// one keeps its place: no other "Approve" can slide under the pointer.

/** @import { Approval, Page } from "../api/types.js" */
/** @import { View } from "../router.js" */
import { get, post } from "../api/client.js";
import { poll } from "../api/live.js";
import { button, select } from "../ui/actions.js";
import { fill, h, painter } from "../ui/dom.js";
import { capital, quoted, subjectLine } from "../ui/format.js";
import {
  ago,
  badge,
  card,
  code,
  empty,
  facts,
  heading,
  jsonBlock,
  loading,
  muted,
  notice,
  sandboxLink,
  table,
} from "../ui/parts.js";

const MOST_CARDS = 100;
const LASTS = [
  ["once", "Once"],
  ["period", "For 10 minutes"],
  ["life", "For the sandbox's life"],
];
const PERIOD_SECONDS = 600;

/**
 * All that bears on the answer, in full.
 * @param {Approval} approval
 */
function details({ subject, rule, reason, excerpt }) {
  const variables = Object.entries(subject.env ?? {}).map(([name, value]) => `${name}=${quoted(value)}`);
  const verbatim = (/** @type {string | null | undefined} */ text) => text && code(text);
  return facts([
    ["Held by", verbatim(rule)],
    ["Reason", reason],
    ["Excerpt", verbatim(excerpt)],
    ["Variables", verbatim(variables.join("\n"))],
    ["Directory", verbatim(subject.cwd)],
    ["User", subject.user],
    ["Input", verbatim(subject.stdin)],
    ["Interactive", subject.interactive && "Its input stays open, and what it is sent later is not judged."],
    ["Filesystem", subject.filesystem && jsonBlock(subject.filesystem)],
    ["Policy", subject.policy && jsonBlock(subject.policy)],
  ]);
}

/** @param {Approval} approval */
function question(approval) {
  const { id, subject } = approval;
  const [state, expiry] = [
    h("span", { role: "status" }, badge("pending")),
    muted("expires ", ago(approval.expires_at)),
  ];
  const lasts = Object.assign(select(LASTS), {
    ariaLabel: "How long the answer lasts",
    hidden: subject.type === "policy",
  });
  const comment = h("input", { placeholder: "Comment (optional)", ariaLabel: "Comment" });
  /** @param {Approval} now */
  const update = (now) => {
    if (now.state === "pending") return;
    fill(state, badge(now.state));
    expiry.classList.add("spent");
    controls.disabled = true;
  };
  /** @param {string} verb */
  const answer = async (verb) => {
    const period_seconds = lasts.value === "period" ? PERIOD_SECONDS : undefined;
    update(
      await post(`/v1/approvals/${id}/${verb}`, {
        lasts: lasts.value,
        period_seconds,
        comment: comment.value || undefined,
      }),
    );
  };
  const controls = h(
    "fieldset",
    "toolbar",
    comment,
    lasts,
    button("Deny", () => answer("deny")),
    button("Approve", () => answer("approve"), { kind: "primary" }),
  );
  const title = [capital(subject.type), muted("from"), sandboxLink(approval.sandbox_id), state];
  const element = card(title, [h("pre", "subject", subjectLine(subject)), details(approval), controls], expiry);
  element.classList.add("question");
  return { element, update, isOpen: () => !controls.disabled };
}

/** @param {Approval[]} settled */
function earlier(settled) {
  const rows = settled.map((it) => [
    sandboxLink(it.sandbox_id),
    badge(it.state),
    code(subjectLine(it.subject).slice(0, 300)),
    muted(it.answer?.comment),
    ago(it.created_at),
  ]);
  return rows.length > 0 && card("Settled", table(["Sandbox", "State", "Subject*", "Comment", "Asked"], rows));
}

/** @param {View} view */
export function approvalsPage({ root, signal }) {
  const [list, full, past] = [h("div", "stack", loading()), h("div"), h("div")];
  root.append(heading("Approvals", "Nothing that is held here has been sent or started."), list, full, past);
  /** @type {Map<string, ReturnType<typeof question>>} */
  const cards = new Map();
  const none = h(
    "div",
    "card",
    empty(
      "shield",
      "Nothing is waiting",
      ["What an ", code("ask"), " rule holds shows here until it is answered. Try:"],
      h("pre", "block", "blastwall run --ask -- curl https://example.com"),
    ),
  );
  const reload = () => button("Clear the settled ones", () => dispatchEvent(new Event("hashchange")));
  const paintFull = painter(
    full,
    (/** @type {boolean} */ isFull) =>
      isFull && notice("warn", `More are waiting than the ${MOST_CARDS} that this page holds. `, reload()),
  );
  const paintPast = painter(past, earlier);

  return poll(signal, 2000, async () => {
    /** @type {Page<Approval>[]} */
    const [pending, recent] = await Promise.all([
      get(`/v1/approvals?state=pending&limit=${MOST_CARDS}`, signal),
      get("/v1/approvals?limit=25", signal),
    ]);
    if (!cards.size && (pending.items.length || !none.isConnected)) fill(list, !pending.items.length && none);
    for (const approval of pending.items.toReversed()) {
      if (cards.has(approval.id) || cards.size >= MOST_CARDS) continue;
      const made = question(approval);
      cards.set(approval.id, made);
      list.append(made.element);
    }
    const known = new Map([...pending.items, ...recent.items].map((it) => [it.id, it]));
    for (const [id, { isOpen, update }] of cards) {
      if (isOpen()) update(known.get(id) ?? (await get(`/v1/approvals/${id}`, signal)));
    }
    paintFull(Boolean(pending.next_cursor) || pending.items.some(({ id }) => !cards.has(id)));
    paintPast(recent.items.filter(({ id, state }) => state !== "pending" && !cards.has(id)));
  });
}
