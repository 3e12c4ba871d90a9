// Connects a terminal on the page to a process, and goes on from the same byte after a cut.

/** @import { Terminal } from "@xterm/xterm" */
/** @import { OutputEvent } from "../api/types.js" */
import { ticketed } from "../api/client.js";
import { poll } from "../api/live.js";
import { ending } from "../ui/format.js";

const REPLAY_BYTES = 256 * 1024;
const BACKLOG_BYTES = 4 * 1024 * 1024;
const MESSAGE_BYTES = 64 * 1024;
const CLOSED_WITH_ERROR = 1011;
const MOST_REFUSALS = 5;

/**
 * Ends with the process, or with the signal.
 * @param {Terminal} terminal
 * @param {string} path The process's.
 * @param {number} written How much output it has had so far.
 * @param {AbortSignal} signal
 * @param {(state: string, text: string) => void} tell
 */
export function attach(terminal, path, written, signal, tell) {
  /** @type {WebSocket | undefined} */
  let socket;
  let received = Math.max(0, written - REPLAY_BYTES);
  let drawn = received;
  let [hasExited, refusals] = [false, 0];

  /** @param {string | Uint8Array<ArrayBuffer>} message */
  const send = (message) => socket?.readyState === WebSocket.OPEN && socket.send(message);
  const resize = () => send(JSON.stringify({ type: "resize", cols: terminal.cols, rows: terminal.rows }));
  /** @param {Uint8Array<ArrayBuffer>} data */
  const type = (data) => {
    // Old output may hold questions to the terminal, whose answers would now be typed at a prompt.
    if (drawn < written) return;
    for (let at = 0; at < data.length; at += MESSAGE_BYTES) send(data.subarray(at, at + MESSAGE_BYTES));
  };
  terminal.onResize(resize);
  terminal.onData((text) => type(new TextEncoder().encode(text)));
  terminal.onBinary((text) => type(Uint8Array.from(text, (it) => it.charCodeAt(0))));
  signal.addEventListener("abort", () => socket?.close());

  /** @param {MessageEvent<string | ArrayBuffer>} message */
  const take = ({ data }) => {
    if (typeof data !== "string") {
      received += data.byteLength;
      terminal.write(new Uint8Array(data), () => {
        drawn += data.byteLength;
      });
      // A browser's WebSocket cannot push back. The host keeps what is written meanwhile.
      if (received - drawn > BACKLOG_BYTES) socket?.close();
      return;
    }
    /** @type {OutputEvent} */
    const event = JSON.parse(data);
    if (event.type === "gap") {
      drawn += event.to - received;
      received = event.to;
    } else if (event.type === "exit") {
      hasExited = true;
      tell("done", ending(event));
    }
  };

  tell("pending", "connecting");
  return poll(signal, 1000, async () => {
    if (received - drawn > BACKLOG_BYTES / 2) return false;
    const url = await ticketed(`${path}/attach?stdout_offset=${received}`);
    signal.throwIfAborted();
    const opened = new WebSocket(url.href.replace(/^http/, "ws"));
    socket = opened;
    refusals++;
    opened.binaryType = "arraybuffer";
    opened.onmessage = take;
    opened.onopen = () => {
      refusals = 0;
      resize();
      tell("running", "connected");
    };
    /** @type {CloseEvent} */
    const closed = await new Promise((resolve) => opened.addEventListener("close", resolve));
    if (hasExited) return true;
    if (closed.code === CLOSED_WITH_ERROR) throw new Error(closed.reason);
    if (refusals >= MOST_REFUSALS) throw new Error("cannot open a WebSocket; a proxy may be in the way");
    tell("pending", "reconnecting");
    return false;
  });
}
