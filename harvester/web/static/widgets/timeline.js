// Draws a job's attempts, with a lane for each machine that it has run on.

import { h } from "../dom.js";
import { duration, moment, now, plural, size } from "../format.js";
import { card, empty, legend, table } from "./basics.js";
import { timeAxis } from "./chart.js";
import { optional } from "./job-table.js";

const LANES_MAX = 12;
const LABELS = {
  queued: "waited",
  running: "running",
  suspended: "frozen",
  moving: "ran, then left",
  done: "ran to its end",
  failed: "failed",
  cancelled: "cancelled",
};
const FAILURES = [
  ...["time", "memory", "limit", "unhealthy", "environment"],
  ...["lost", "fault", "bad_checkpoint", "bad_input"],
];

export function timelineCard(job, events, hasOneTask) {
  const attempts = job.attempts.filter((attempt) => attempt.started_at !== null);
  if (!attempts.length)
    return card("Timeline", null, empty("It has not run yet", "Its machines will appear here."));
  const start = job.submitted_at;
  const end = Math.max(
    job.ended_at ?? now(),
    ...attempts.map((attempt) => attempt.ended_at ?? attempt.started_at),
  );
  const runs = attempts.map((attempt) => runOf(job, attempt, end, hasOneTask));
  const spans = hasOneTask ? [...waits(start, runs, end), ...runs, ...freezes(events, runs)] : runs;
  const lanes = [...Map.groupBy(spans, (span) => span.lane)];
  const share = (seconds) => `${(100 * seconds) / (end - start || 1)}%`;
  const draw = ({ state, from, to, detail = "" }) =>
    h("span", {
      "data-state": state,
      title: `${LABELS[state]}: ${duration(to - from)} from ${moment(from)}${detail}`,
      style: { left: share(from - start), width: share(to - from) },
    });
  const rows = lanes
    .slice(0, LANES_MAX)
    .map(([name, its]) => [
      h("span", { class: name === null && "muted" }, name ?? "in the queue"),
      h("div", { class: "lane" }, its.map(draw)),
    ]);
  const states = Object.entries(LABELS).filter(([state]) => spans.some((span) => span.state === state));
  return card(
    "Timeline",
    legend(states),
    h("div", { class: "timeline" }, rows, timeAxis(start, end)),
    lanes.length > LANES_MAX &&
      h("p", { class: "muted" }, `And ${plural(lanes.length - LANES_MAX, "more machine")}.`),
    job.moves.length > 0 && movesTable(job.moves),
  );
}

function runOf(job, attempt, end, hasOneTask) {
  const reason = attempt.ended_by;
  let state = "moving";
  if (reason === null) state = "running";
  else if (reason === "cancel") state = "cancelled";
  else if (FAILURES.includes(reason)) state = "failed";
  else if (reason === "exit" && !hasOneTask) state = "done";
  else if (reason === "exit")
    state = attempt === job.attempts.at(-1) && job.state === "done" ? "done" : "failed";
  const detail = reason ? `, ended by ${reason}` : "";
  return { lane: attempt.machine, state, from: attempt.started_at, to: attempt.ended_at ?? end, detail };
}

function waits(start, runs, end) {
  const froms = [start, ...runs.map((run) => run.to)];
  return froms
    .map((from, index) => ({ lane: null, state: "queued", from, to: runs[index]?.from ?? end }))
    .filter(({ from, to }) => to - from > (end - start) / 200);
}

/** A freeze lasts until the next thaw, or until the attempt ends. */
function freezes(events, runs) {
  return events.flatMap(({ kind, at }, index) => {
    const run = kind === "frozen" && runs.find(({ from, to }) => from <= at && at < to);
    if (!run) return [];
    const thaw = events.slice(index).find((event) => event.kind === "thawed");
    return [{ lane: run.lane, state: "suspended", from: at, to: Math.min(thaw?.at ?? Infinity, run.to) }];
  });
}

function movesTable(moves) {
  const columns = [
    { title: "Move", class: "wraps", cell: (move) => `${move.source} → ${move.destination}` },
    { title: "Way", class: "wide-only", cell: (move) => move.way },
    { title: "Sent", class: "number", cell: (move) => size(move.bytes) },
    { title: "Downtime", class: "number", cell: (move) => optional(move.downtime_s, duration) },
  ];
  return table(columns, moves.slice(-LANES_MAX));
}
