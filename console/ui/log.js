// Shows the end of some output. Of a guest's escape sequences only the colours count, so none can erase or hide a line.

import { h } from "./dom.js";

const MOST_CHARACTERS = 512 * 1024;
const MOST_PIECES = 5000;
const ESC = "\u001b";
// What follows ESC: a control sequence, a title or link up to its end, a choice of character set, or such an end.
const SEQUENCE = /^(?:\[([0-?]{0,64})[ -/]?([@-~])|\]\P{Cc}{0,512}(?:(?!\n)\p{Cc}|$)|[()][0-~]|[=>78\\])/u;
const UNFINISHED = /^(?:\[[0-?]{0,64}|[()])?$/;

/**
 * The class of the text that follows an SGR sequence.
 * @param {string} colour
 * @param {string} parameters
 */
function recolour(colour, parameters) {
  const codes = parameters.split(";").map(Number);
  let next = colour;
  for (let index = 0; index < codes.length; index++) {
    const code = codes[index];
    if (code === 0 || code === 38 || code === 39) next = "";
    if ((code >= 30 && code <= 37) || (code >= 90 && code <= 97)) next = `ansi-${code % 10}`;
    if (code === 38 || code === 48) index += codes[index + 1] === 5 ? 2 : 4;
  }
  return next;
}

export class Log {
  element = h("pre", { className: "log", tabIndex: 0, role: "log", ariaLabel: "Output", ariaLive: "off" });
  /**
   * What a stream's next chunk continues.
   * @type {Map<string, {decoder: TextDecoder, rest: string, colour: string}>}
   */
  #streams = new Map();
  /**
   * Not on the page yet: a flood costs one layout a frame.
   * @type {{kind: string, text: string}[]}
   */
  #waiting = [];
  #characters = 0;

  /**
   * Returns the number of bytes.
   * @param {string} name Of the stream.
   * @param {string} base64
   */
  write(name, base64) {
    const stream = this.#streams.get(name) ?? { decoder: new TextDecoder(), rest: "", colour: "" };
    this.#streams.set(name, stream);
    const data = Uint8Array.from(atob(base64), (it) => it.charCodeAt(0));
    const text = stream.rest + stream.decoder.decode(data, { stream: true });
    const last = text.lastIndexOf(ESC);
    const end = last >= 0 && UNFINISHED.test(text.slice(last + 1)) ? last : text.length - Number(text.endsWith("\r"));
    stream.rest = text.slice(end);
    const [first, ...escaped] = text
      .slice(0, end)
      .replace(/\r+\n?/g, "\n")
      .split(ESC);
    this.#add(stream.colour, first);
    for (const part of escaped) {
      const match = SEQUENCE.exec(part);
      if (match?.[2] === "m") stream.colour = recolour(stream.colour, match[1]);
      this.#add(stream.colour, match ? part.slice(match[0].length) : ESC + part);
    }
    return data.length;
  }

  /**
   * A line of the console's own, in a style that output cannot have.
   * @param {string} text
   */
  note(text, tone = "plain") {
    this.#add(`note ${tone}`, text);
  }

  /** @param {string} kind @param {string} text */
  #add(kind, text) {
    if (!text) return;
    if (!this.#waiting.length) requestAnimationFrame(() => this.#draw());
    this.#waiting.push({ kind, text });
  }

  #draw() {
    const { element } = this;
    const follows = element.scrollHeight - element.scrollTop - element.clientHeight < 40;
    if (this.#waiting.length > MOST_PIECES) element.classList.add("cut");
    for (const { kind, text } of this.#waiting.splice(0).slice(-MOST_PIECES)) {
      const piece = element.appendChild(h("span", kind, text));
      this.#characters += piece.textContent.length;
    }
    for (let pieces = element.childElementCount; pieces > 1; pieces--) {
      if (pieces <= MOST_PIECES && this.#characters <= MOST_CHARACTERS) break;
      this.#characters -= element.firstChild?.textContent?.length ?? 0;
      element.firstChild?.remove();
      element.classList.add("cut");
    }
    if (follows) element.scrollTop = element.scrollHeight;
  }
}
