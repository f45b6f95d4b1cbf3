// Browses a job's folder, and downloads its files.

import { change } from "../address.js";
import { download } from "../api.js";
import { h } from "../dom.js";
import { capitalised, moment, plural, size } from "../format.js";
import { watch } from "../live.js";
import { act, toast } from "./actions.js";
import { card, empty, loaded, table } from "./basics.js";
import { isFinal, optional } from "./job-table.js";

const ROWS_MAX = 500;
const LARGE_BYTES = 8 << 20;

/** `part` names the task or the rank, if the job has several. */
export function filesCard(job, part, settings) {
  const path = settings.folder ?? "";
  const everyMs = isFinal(job) ? Infinity : 3000;
  const listing = watch(`/jobs/${job.id}/files`, { query: { ...part, path }, version: job.state, everyMs });
  const open = ({ name, kind, size: bytes }) => {
    const inner = path ? `${path}/${name}` : name;
    if (kind === "folder") return change({ folder: inner });
    if (bytes > LARGE_BYTES) toast(`Fetching ${name}, which is ${size(bytes)}.`);
    return act(() => download(`/jobs/${job.id}/file`, { ...part, path: inner }, name));
  };
  const list = ({ description, entries }) => [
    h("p", { class: "muted" }, `${capitalised(description)}.`),
    entries.length ? fileTable(entries.slice(0, ROWS_MAX), open) : empty("This folder is empty"),
    entries.length > ROWS_MAX &&
      h(
        "p",
        { class: "muted" },
        `${plural(entries.length - ROWS_MAX, "more file")}; \`harvester ls\` lists all.`,
      ),
  ];
  return card("Files", path && breadcrumbs(path), loaded(listing, list));
}

function breadcrumbs(path) {
  const names = path.split("/");
  const crumb = (name, depth) =>
    h("button", { class: "link", onclick: () => change({ folder: names.slice(0, depth).join("/") }) }, name);
  return h(
    "div",
    { class: "mono" },
    ["top", ...names].map((name, depth) => [depth > 0 && " / ", crumb(name, depth)]),
  );
}

function fileTable(entries, open) {
  const name = (entry) =>
    h("button", { class: "link", onclick: () => open(entry) }, entry.name, entry.kind === "folder" && "/");
  const columns = [
    { title: "Name", class: "wraps mono", cell: name },
    {
      title: "Size",
      class: "number",
      cell: (entry) => (entry.kind === "file" ? size(entry.size) : entry.kind),
    },
    {
      title: "Changed",
      class: "number muted wide-only",
      cell: (entry) => optional(entry.modified_at, moment),
    },
  ];
  return h(
    "div",
    { class: "scrolls short" },
    table(columns, entries, (entry) => `file ${entry.name}`),
  );
}
