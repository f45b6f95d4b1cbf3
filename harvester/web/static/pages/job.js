// One job: where it has run, what it has used, its output and its files.

import { h } from "../dom.js";
import { capitalised, count, duration, moment, plural, size } from "../format.js";
import { watch } from "../live.js";
import { card, columns, empty, figure, heading, loaded, table } from "../widgets/basics.js";
import { chart } from "../widgets/chart.js";
import { filesCard } from "../widgets/files.js";
import { jobActions } from "../widgets/job-actions.js";
import { isFinal, optional, stateBadge, taskCount } from "../widgets/job-table.js";
import { logCard } from "../widgets/log.js";
import { copiesCard, tasksCard, watchTasks } from "../widgets/tasks.js";
import { timelineCard } from "../widgets/timeline.js";

const REFUSALS_MAX = 8;

export function jobPage({ id, settings }) {
  const progress = watch(`/jobs/${encodeURIComponent(id)}/progress`, { on: ["jobs"], everyMs: 2000 });
  return loaded(progress, (data) => describe(data, settings), "This job cannot be shown");
}

function describe(progress, settings) {
  const { job, kind } = progress;
  const isService = job.copies.length > 0;
  const hasOneTask = kind === "plain" && taskCount(job) === 1 && !isService;
  // Finding a job's place in a long queue is costly, so other jobs' changes do not refresh this.
  const version = `${job.state} ${job.attempts.length}`;
  const why = watch(`/jobs/${job.id}/why`, { version, everyMs: 3000 }).data;
  const tasks = ["array", "replicated"].includes(kind) ? watchTasks(job, settings) : null;
  let part = {};
  if (tasks) part = { task: settings.task ?? tasks.data?.[0]?.task };
  else if (!hasOneTask) part = { rank: settings.rank ?? 0 };
  const hasOutput = kind !== "calls" && !Object.values(part).includes(undefined);
  const events = why?.events ?? [];
  return [
    heading(job.name || job.id, jobActions(progress, hasOneTask)),
    h(
      "div",
      { class: "row" },
      stateBadge(job),
      job.state === "running" && hasOneTask && h("strong", {}, job.reason),
      h("span", { class: "mono" }, job.id),
      h("span", { class: "muted" }, `submitted by ${job.user}, ${moment(job.submitted_at)}`),
    ),
    notes(job, why),
    figures(job, hasOneTask),
    isService ? copiesCard(job) : !hasOneTask && tasksCard(job, tasks, settings),
    kind === "plain" && timelineCard(job, events, hasOneTask),
    useCharts(job),
    hasOutput && logCard(job, part, settings),
    columns(hasOutput && filesCard(job, part, settings), historyCard(events)),
    detailsCard(job),
  ];
}

function notes(job, why) {
  const note = (key, state, ...content) =>
    h("div", { class: "note", "data-key": key, "data-state": state }, content);
  const refusals = Object.entries(why?.machines ?? {}).slice(0, REFUSALS_MAX);
  const place = why?.place && h("p", {}, `It is number ${count(why.place)} in line.`);
  const reasons = refusals.map(([machine, refusal]) => h("p", { class: "muted" }, `${machine}: ${refusal}`));
  return [
    job.reason &&
      job.state !== "running" &&
      note("reason", job.state, capitalised(job.reason), place, reasons),
    job.hint && note("hint", "held", capitalised(job.hint)),
  ];
}

function figures(job, hasOneTask) {
  const shown = (value, format) => optional(value, format) ?? "–";
  const each = hasOneTask ? "" : " a task";
  const memory = job.memory_bytes ? `${size(job.memory_bytes)}${each} asked for` : "no limit asked for";
  const started = job.started_at ? `started ${moment(job.started_at)}` : "not started";
  const saved = job.checkpoint_method ? `saved by the ${job.checkpoint_method} method` : "not saved so far";
  return h(
    "div",
    { class: "figures", "data-key": "figures" },
    figure("Run time", shown(job.run_s, duration), started),
    figure("Cpu time", shown(job.cpu_s, duration), `${plural(job.cpus, "cpu")}${each} asked for`),
    figure("Peak memory", shown(job.peak_memory_bytes, size), memory),
    hasOneTask || job.copies.length
      ? figure("Moves", count(job.moves.length), saved)
      : figure("Tasks done", count(job.tasks.done ?? 0), `of ${count(taskCount(job))}`),
  );
}

function useCharts(job) {
  const use = watch(`/jobs/${job.id}/use`, { everyMs: isFinal(job) ? 30_000 : 2000 });
  const draw = (line, options) =>
    loaded(use, (series) =>
      series.samples.length
        ? chart(series, [{ ...line, isFilled: true }], options)
        : empty("Not measured", "A job is measured once it has run for some seconds."),
    );
  const cpus = { label: "cpus", state: "running", value: (sample) => sample.cpus };
  const memory = { label: "memory", state: "moving", value: (sample) => sample.memory_bytes };
  return columns(
    card("Cpu", null, draw(cpus)),
    card("Memory", null, draw(memory, { format: size, base: 2 })),
  );
}

function historyCard(events) {
  const eventColumns = [
    { title: "Time", class: "muted", cell: (event) => optional(event.at, moment) },
    { title: "Event", class: "wraps", cell: (event) => event.text },
  ];
  return card(
    "History",
    null,
    h("div", { class: "scrolls short" }, table(eventColumns, events.toReversed())),
  );
}

function detailsCard(job) {
  const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);
  const facts = [
    ["Command", job.command.map(quoted).join(" ")],
    ["Folder", job.folder],
    ["Image", job.image],
  ];
  const rows = facts.map(([name, value]) => value && [h("dt", {}, name), h("dd", { class: "mono" }, value)]);
  return card("Details", null, h("dl", { class: "facts" }, rows));
}
