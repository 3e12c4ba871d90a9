// Starts the console, and starts it afresh whenever the key or the tenant changes.

import { key, session } from "./api/session.js";
import { signInPage } from "./pages/sign-in.js";
import { showShell } from "./shell.js";
import { fill } from "./ui/dom.js";
import { refreshTimes } from "./ui/parts.js";
import { restoreTheme } from "./ui/theme.js";

const app = /** @type {HTMLElement} */ (document.getElementById("app"));
let current = new AbortController();

/** @param {string} [why] The user was signed out. */
function start(why) {
  current.abort();
  current = new AbortController();
  fill(app);
  if (key()) showShell(app, current.signal);
  else signInPage(app, why);
}

restoreTheme();
session.addEventListener("change", (event) => start(/** @type {CustomEvent} */ (event).detail));
setInterval(refreshTimes, 1000);
start();
