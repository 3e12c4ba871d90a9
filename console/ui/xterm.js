// Opens xterm.js under a content security policy that allows no inline style.
//
// It writes <style> elements, and `style` attributes for 24-bit colour. Both are turned into calls
// to the CSS object model, which the policy leaves to scripts.

import { FitAddon } from "../vendor/addon-fit.mjs";
import { Terminal } from "../vendor/xterm.mjs";

const create = document.createElement.bind(document);

/** Stands in for a <style> element. */
function styleSheet() {
  const sheet = new CSSStyleSheet();
  document.adoptedStyleSheets = [...document.adoptedStyleSheets, sheet];
  const element = create("template");
  Object.defineProperty(element, "textContent", { set: (text) => sheet.replaceSync(text) });
  element.remove = () => {
    document.adoptedStyleSheets = document.adoptedStyleSheets.filter((other) => other !== sheet);
  };
  return element;
}

/** @this {HTMLElement} @param {string} name @param {string} value */
function setAttribute(name, value) {
  if (name === "style") this.style.cssText = value;
  else Element.prototype.setAttribute.call(this, name, value);
}

/** @param {string} tag */
function createElement(tag) {
  if (tag === "style") return styleSheet();
  return tag === "span" ? Object.assign(create(tag), { setAttribute }) : create(tag);
}

// For the whole page, since xterm.js makes its rows and scroll bar without its `documentOverride`.
Object.assign(document, { createElement });

/**
 * A terminal that fills `parent` until the signal is aborted.
 * @param {HTMLElement} parent
 * @param {AbortSignal} signal
 */
export function openTerminal(parent, signal) {
  const { fontFamily, backgroundColor, color } = getComputedStyle(parent);
  const terminal = new Terminal({
    fontFamily,
    fontSize: 13,
    lineHeight: 1.2,
    scrollback: 5000,
    minimumContrastRatio: 4.5,
    theme: { background: backgroundColor, foreground: color, selectionBackground: "#3b4470" },
    // A guest's link leads nowhere.
    linkHandler: { activate() {} },
  });
  const fit = new FitAddon();
  terminal.loadAddon(fit);
  terminal.open(parent);
  fit.fit();
  const observer = new ResizeObserver(() => fit.fit());
  observer.observe(parent);
  signal.addEventListener("abort", () => {
    observer.disconnect();
    terminal.dispose();
  });
  return terminal;
}
