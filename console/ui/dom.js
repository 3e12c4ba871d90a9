// Builds elements. A string only ever becomes a text node, so nothing that a guest or a tenant wrote is markup.

/** @typedef {Node | string | number | false | null | undefined | Child[]} Child */

// Control characters, and those that hide text or turn it around. The two joiners belong to scripts and emoji.
const INVISIBLE = /[^\P{Cc}\n\t]|(?!\u200c|\u200d)[\p{Cf}\p{Zl}\p{Zp}]/gu;

/** @param {string} text */
export const visible = (text) => text.replace(INVISIBLE, (it) => `\\u{${it.codePointAt(0)?.toString(16)}}`);

/** @param {Child} child @returns {(Node | string)[]} */
function nodes(child) {
  if (Array.isArray(child)) return child.flatMap(nodes);
  if (child instanceof Node) return [child];
  return child || child === 0 ? [visible(String(child))] : [];
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string | Partial<HTMLElementTagNameMap[Tag]>} [properties] A string is the class.
 * @param {Child[]} children
 */
export function h(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  if (typeof properties !== "string") Object.assign(element, properties);
  else if (properties) element.className = properties;
  element.append(...nodes(children));
  return element;
}

/** @param {string} tag @param {Record<string, string | number>} attributes @param {Child[]} children */
export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...nodes(children));
  return element;
}

/** @param {Element} element */
const identity = (element) =>
  element.getAttribute("href") ?? element.getAttribute("name") ?? element.ariaLabel ?? element.textContent;

/**
 * Replaces the contents. The keyboard's focus goes to the link or button that takes its holder's place.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function fill(parent, ...children) {
  const focused = document.activeElement;
  const wanted = focused !== parent && focused && parent.contains(focused) && identity(focused);
  parent.replaceChildren(...nodes(children));
  if (!wanted) return;
  const heir = [...parent.querySelectorAll("a, button, input")].find((it) => identity(it) === wanted);
  if (heir instanceof HTMLElement) heir.focus({ preventScroll: true });
}

/**
 * A function that draws a value in `parent`, unless it is there already. So a poll disturbs no selection.
 * @template T
 * @param {Element} parent
 * @param {(value: T) => Child} draw
 */
export function painter(parent, draw) {
  let drawn = "";
  return (/** @type {T} */ value) => {
    const text = JSON.stringify([value]);
    if (text !== drawn) fill(parent, draw(value));
    drawn = text;
  };
}
