// Lists jobs, and says how far each has got.

import { h } from "../dom.js";
import { ago, count, duration, moment, size, sum } from "../format.js";
import { badge, bar, code, empty, table } from "./basics.js";

export const JOB_STATES = ["running", "moving", "suspended", "queued", "held", "done", "failed", "cancelled"];
const IN_ORDER_OF_PROGRESS = [
  "done",
  "failed",
  "cancelled",
  "running",
  "moving",
  "suspended",
  "held",
  "queued",
];

export function isFinal(job) {
  return ["done", "failed", "cancelled"].includes(job.state);
}

export function taskCount(job) {
  return sum(Object.values(job.tasks));
}

/** Returns `[state, number]` for each state that some task is in. */
export function taskStates(job) {
  return IN_ORDER_OF_PROGRESS.filter((state) => job.tasks[state]).map((state) => [state, job.tasks[state]]);
}

export function taskBar(job) {
  const label = taskStates(job).map(([state, number]) => `${count(number)} ${state}`);
  return bar(taskStates(job), taskCount(job), label.join(", "));
}

export function stateBadge(job) {
  return badge(job.state, job.exit_code ? `${job.state} (exit ${job.exit_code})` : job.state);
}

export function noJobs() {
  return empty(
    "No jobs yet",
    "In your project's folder, run ",
    code("remote-run train.py"),
    " and it appears here.",
  );
}

export function optional(value, format) {
  return value === null || value === undefined ? null : format(value);
}

function where(job) {
  if (taskCount(job) > 1) return taskBar(job);
  const last = job.attempts.at(-1);
  return last && (last.ended_by === null || isFinal(job)) ? last.machine : null;
}

export function jobTable(jobs, { showsUser, isBrief = false }) {
  const name = (job) => h("a", { href: `#/jobs/${job.id}`, title: job.name }, job.name || job.id);
  const submitted = (job) => h("span", { title: moment(job.submitted_at) }, ago(job.submitted_at));
  const columns = [
    { title: "Job", class: "fills", cell: name },
    !isBrief && { title: "Id", class: "wide-only mono muted", cell: (job) => job.id },
    showsUser && { title: "User", class: "wide-only", cell: (job) => job.user },
    { title: "State", cell: stateBadge },
    { title: "Machine or tasks", class: "wide-only", cell: where },
    { title: "Run time", class: "wide-only number", cell: (job) => optional(job.run_s, duration) },
    !isBrief && {
      title: "Memory",
      class: "wide-only number",
      cell: (job) => optional(job.peak_memory_bytes, size),
    },
    !isBrief && { title: "Submitted", class: "number muted", cell: submitted },
  ];
  return table(columns, jobs, (job) => job.id);
}
