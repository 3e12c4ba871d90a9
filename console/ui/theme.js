// Light or dark: the system's choice, until the user makes another.

const STORED = "blastwall.theme";

export function restoreTheme() {
  const theme = localStorage.getItem(STORED);
  if (theme) document.documentElement.dataset.theme = theme;
  else delete document.documentElement.dataset.theme;
}

export function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (localStorage.getItem(STORED) ?? system) === "dark" ? "light" : "dark";
  if (next === system) localStorage.removeItem(STORED);
  else localStorage.setItem(STORED, next);
  restoreTheme();
}
