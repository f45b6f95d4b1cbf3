// Shows the end of a task's output, and follows it unless the reader has scrolled up.

import { change } from "../address.js";
import { download } from "../api.js";
import { h } from "../dom.js";
import { size } from "../format.js";
import { watch } from "../live.js";
import { act } from "./actions.js";
import { card, choices, loaded } from "./basics.js";
import { isFinal } from "./job-table.js";

const TAIL_BYTES = 64 << 10;
const STREAMS = ["stdout", "stderr"].map((name) => [name, name]);
const TERMINAL_CODES = /\x1b\[[0-9;?]*[A-Za-z]/g;

/** `part` names the task or the rank, if the job has several. */
export function logCard(job, part, settings) {
  const stream = settings.stream === "stderr" ? "stderr" : "stdout";
  const path = `/jobs/${job.id}/logs/${stream}`;
  const everyMs = isFinal(job) ? Infinity : 400;
  const log = watch(path, {
    query: { ...part, tail: TAIL_BYTES },
    version: job.state,
    everyMs,
    asText: true,
  });
  const controls = h(
    "div",
    { class: "row choices" },
    Object.entries(part).map(partField),
    choices("Stream", STREAMS, stream, (chosen) => change({ stream: chosen })),
    h("button", { onclick: () => act(() => download(path, part, `${job.id}.${stream}.txt`)) }, "Download"),
  );
  followTheEnd();
  return card(
    "Logs",
    controls,
    loaded(log, (text) => screen(text, stream)),
  );
}

function partField([name, value]) {
  const oninput = (event) => event.target.value && change({ [name]: event.target.value });
  return h("label", { class: "row muted" }, name, h("input", { type: "number", min: 0, value, oninput }));
}

function screen(text, stream) {
  const isCut = new Blob([text]).size >= TAIL_BYTES;
  return [
    isCut && h("p", { class: "muted" }, `This is the last ${size(TAIL_BYTES)}. Download has all of it.`),
    h(
      "pre",
      { class: "log", "data-key": stream, tabindex: 0, "aria-label": stream },
      asOnATerminal(text) || `Nothing has been printed on ${stream}.`,
    ),
  ];
}

/** Drops colour codes, and keeps only the last state of a line that a progress bar has drawn over. */
function asOnATerminal(text) {
  const lines = text.replace(TERMINAL_CODES, "").split("\n");
  return lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");
}

/** This is called before the page is updated, and scrolls after it. */
function followTheEnd() {
  const before = document.querySelector(".log");
  const wasAtTheEnd = !before || before.scrollHeight - before.scrollTop - before.clientHeight < 8;
  queueMicrotask(() => {
    const log = document.querySelector(".log");
    if (log && (wasAtTheEnd || log !== before)) log.scrollTop = log.scrollHeight;
  });
}
