// Buttons that do something, the dialogs that ask first, and the messages that tell how it went.

/** @import { Child } from "./dom.js" */
/** @import { Icon } from "./icons.js" */
import { ticketed } from "../api/client.js";
import { fill, h } from "./dom.js";
import { icon } from "./icons.js";
import { explain, notice } from "./parts.js";

/** @param {string} text */
export function toast(text, kind = "good") {
  const message = h("div", `toast ${kind}`, text);
  document.getElementById("toasts")?.append(message);
  setTimeout(() => message.remove(), kind === "bad" ? 10000 : 4000);
}

/**
 * Does one thing at a time for a button, without disabling it, which would lose the focus.
 * @param {HTMLElement} control
 * @param {() => unknown} act
 */
export async function busy(control, act, fail = (/** @type {unknown} */ error) => toast(explain(error), "bad")) {
  if (control.ariaBusy) return;
  control.ariaBusy = "true";
  try {
    await act();
  } catch (error) {
    fail(error);
  } finally {
    control.ariaBusy = null;
  }
}

/**
 * With the kind `bare`, the text is only for screen readers.
 * @param {string} text
 * @param {() => unknown} act
 * @param {{kind?: string, picture?: Icon}} [look]
 */
export function button(text, act, { kind = "", picture } = {}) {
  const isBare = kind === "bare";
  const element = h("button", { type: "button", className: kind }, picture && icon(picture), !isBare && text);
  if (isBare) Object.assign(element, { ariaLabel: text, title: text });
  element.onclick = () => busy(element, act);
  return element;
}

/** @param {string} name @param {HTMLElement} control */
export const field = (name, control) => h("label", "field", h("span", "", name), control);

/** @param {string[][]} options Each a value and its text. */
export const select = (options) =>
  h(
    "select",
    "",
    options.map(([value, text]) => h("option", { value }, text)),
  );

/**
 * A dialog, which stays open with the error if its action fails.
 * @param {string} title
 * @param {Child} body
 * @param {{verb: string, kind?: string, act: () => unknown}} [action]
 */
export function ask(title, body, action) {
  const problem = h("div", { role: "alert" });
  const cancel = button(action ? "Cancel" : "Close", () => dialog.close());
  const submit = action && h("button", action.kind ?? "primary", action.verb);
  const form = h("form", "stack", h("h2", "", title), body, problem, h("div", "actions", cancel, submit));
  const dialog = h("dialog", { ariaLabel: title }, form);
  form.onsubmit = (event) => {
    event.preventDefault();
    const act = async () => {
      await action?.act();
      dialog.close();
    };
    if (submit) busy(submit, act, (error) => fill(problem, notice("bad", explain(error))));
  };
  dialog.onclose = () => dialog.remove();
  document.getElementById("app")?.append(dialog);
  dialog.showModal();
}

/**
 * Streams it to disk, past the page.
 * @param {string} path
 * @param {string} name
 */
export async function download(path, name) {
  h("a", { href: (await ticketed(path)).href, download: name }).click();
}

/** @param {object} value @param {string} name */
export function saveJson(value, name) {
  const href = URL.createObjectURL(new Blob([`${JSON.stringify(value, null, 2)}\n`], { type: "application/json" }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}
