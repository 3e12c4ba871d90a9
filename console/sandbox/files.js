// Browses a guest's files. A file is only ever shown as text, or saved.
//
// Names are any bytes, so paths stay percent-encoded from the API's answer to the next request.

/** @import { FileInfo, Page } from "../api/types.js" */
/** @import { Tab } from "../pages/sandbox.js" */
import { get, Problem, query, request } from "../api/client.js";
import { ask, busy, button, download, toast } from "../ui/actions.js";
import { fill, h } from "../ui/dom.js";
import { bytes, plural } from "../ui/format.js";
import { icon } from "../ui/icons.js";
import { ago, card, code, empty, failure, link, muted, table } from "../ui/parts.js";

const PREVIEW_BYTES = 256 * 1024;

/** @param {Tab} tab @param {string} route @param {string} place */
const at = (tab, route, place) => `${tab.path}/${route}?path=${place.replace(/[^\w%/.~-]/gu, encodeURIComponent)}`;

/** @param {Tab} tab @param {string} place */
const href = (tab, place) => `#/sandboxes/${tab.id}/files${query({ path: place })}`;

/** @param {string} part */
function readable(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part;
  }
}

/** @param {Tab} tab @param {string} place */
function trail(tab, place) {
  const parts = place.split("/").filter((part) => part && part !== ".");
  const links = parts.map((part, index) => [
    index > 0 && muted("/"),
    link(href(tab, `/${parts.slice(0, index + 1).join("/")}`), readable(part)),
  ]);
  return h("span", "trail", link(href(tab, "/"), "/"), links);
}

/** @param {Tab} tab @param {FileInfo} entry */
const save = (tab, { type, name, encoded_path }) =>
  type === "directory"
    ? download(at(tab, "archive", encoded_path), `${name}.tar`)
    : download(at(tab, "files", encoded_path), name);

/** @param {Tab} tab @param {FileInfo} entry */
function row(tab, entry) {
  const isDirectory = entry.type === "directory";
  const act = () =>
    request("DELETE", `${at(tab, "files", entry.encoded_path)}&recursive=${isDirectory}`).then(() => filesTab(tab));
  const remove = () =>
    ask("Delete this?", h("p", "", code(entry.path), isDirectory && " and all that is in it"), {
      verb: "Delete",
      kind: "danger",
      act,
    });
  return [
    [
      h(
        "a",
        { className: "entry", href: href(tab, entry.encoded_path) },
        icon(isDirectory ? "folder" : "file"),
        entry.name,
      ),
      entry.link_target && muted(" → ", entry.link_target),
    ],
    entry.type === "file" && bytes(entry.size_bytes),
    muted(code(entry.mode), " ", entry.owner),
    ago(entry.modified_at),
    h(
      "div",
      "actions",
      button(`Download ${entry.name}`, () => save(tab, entry), { kind: "bare", picture: "down" }),
      button(`Delete ${entry.name}`, remove, { kind: "bare", picture: "trash" }),
    ),
  ];
}

/** @param {Tab} tab @param {string} place @param {Page<FileInfo>} page */
function directory(tab, place, { items, next_cursor }) {
  const chooser = h("input", { type: "file", multiple: true, hidden: true });
  const upload = button("Upload", () => chooser.click(), { picture: "up" });
  chooser.onchange = () =>
    busy(upload, async () => {
      const files = [...(chooser.files ?? [])];
      chooser.value = "";
      for (const body of files)
        await request("PUT", at(tab, "files", `${place}/${encodeURIComponent(body.name)}`), { body });
      toast(`Uploaded ${plural(files.length, "file")}.`);
      if (!tab.signal.aborted) await filesTab(tab);
    });
  const sorted = items.toSorted((a, b) => Number(b.type === "directory") - Number(a.type === "directory"));
  const body = items.length
    ? table(
        ["Name*", "Size", "Access", "Modified", ""],
        sorted.map((entry) => row(tab, entry)),
      )
    : empty("folder", "This directory is empty", "Upload a file, or write one from a command.");
  const more =
    next_cursor && h("footer", "", link(`${href(tab, place)}&cursor=${encodeURIComponent(next_cursor)}`, "More →"));
  return card(
    trail(tab, place),
    [body, more],
    chooser,
    button("Refresh", () => filesTab(tab)),
    upload,
  );
}

/**
 * Reads no more than it shows, whatever size the guest claims.
 * @param {Tab} tab
 * @param {FileInfo} entry
 */
async function preview(tab, entry) {
  const reader = (await request("GET", at(tab, "files", entry.encoded_path), { signal: tab.signal })).body?.getReader();
  const chunks = [];
  for (let size = 0; reader && size <= PREVIEW_BYTES; ) {
    const { done, value } = await reader.read();
    if (done) break;
    chunks.push(value);
    size += value.length;
  }
  await reader?.cancel();
  const start = new Blob(chunks);
  const text = await start.slice(0, PREVIEW_BYTES).text();
  if (!text) return empty("file", "This file is empty", "");
  if (text.includes("\0")) return empty("file", "This file is not text", "Download it to see what it holds.");
  const cut = start.size > PREVIEW_BYTES && h("footer", "muted", `Only the first ${bytes(PREVIEW_BYTES)} are shown.`);
  return [h("pre", { className: "block file", tabIndex: 0 }, text.replaceAll("\r\n", "\n")), cut];
}

/** @param {Tab} tab @returns {Promise<void>} */
export async function filesTab(tab) {
  const wanted = tab.parameters.get("path") ?? ".";
  try {
    /** @type {FileInfo} */
    const entry = await get(at(tab, "files/stat", wanted), tab.signal);
    const place = entry.encoded_path;
    const cursor = query({ cursor: tab.parameters.get("cursor") }).replace("?", "&");
    // Only trying tells what a link leads to.
    const page =
      entry.type !== "file" &&
      (await get(at(tab, "files/list", place) + cursor, tab.signal).catch((error) => {
        if (error.code !== "not_a_directory") throw error;
      }));
    if (page) return fill(tab.root, directory(tab, place, page));
    fill(
      tab.root,
      card(
        trail(tab, place),
        await preview(tab, entry),
        button("Download", () => save(tab, entry), { picture: "down" }),
      ),
    );
  } catch (error) {
    if (!(error instanceof Problem && wanted.startsWith("/"))) throw error;
    fill(tab.root, trail(tab, wanted), failure(error));
  }
}
