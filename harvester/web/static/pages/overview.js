// The pool at a glance.

import { change } from "../address.js";
import { h } from "../dom.js";
import { ago, count, now, percent, plural, sum } from "../format.js";
import { watch } from "../live.js";
import { card, choices, columns, empty, figure, heading, legend, loaded, table } from "../widgets/basics.js";
import { chart } from "../widgets/chart.js";
import { jobTable, noJobs } from "../widgets/job-table.js";
import { machineLegend, machineMap } from "../widgets/machine-map.js";

const ROWS_MAX = 6;
const SPANS = [
  ["3600", "Hour"],
  ["86400", "Day"],
  ["604800", "Week"],
  ["2592000", "Month"],
];
const CPU_LINES = [
  { label: "cpus on offer", state: "idle", value: (sample) => sample.cpus },
  { label: "cpus at work", state: "working", value: (sample) => sample.busy_cpus, isFilled: true },
];
const CAUSES = { owner: "owner came back", migrate: "asked to move", drain: "drained", preempt: "preempted" };

export function overviewPage({ settings, isAdmin }) {
  const overview = watch("/overview", { on: ["jobs", "machines"], everyMs: 5000 });
  const use = useCard(settings.span ?? SPANS[0][0]);
  return [
    heading("Overview"),
    loaded(overview, ({ machines, counts, jobs, moves }) => [
      figures(machines, counts, isAdmin),
      card("Machines", machineLegend(machines), machineMap(machines)),
      columns(use, jobsCard(jobs, counts, isAdmin)),
      moves.length > 0 && movesCard(moves),
    ]),
  ];
}

function figures(machines, counts, isAdmin) {
  const jobs = (state) => counts[state] ?? 0;
  const available = machines.filter((machine) => machine.state === "available");
  const cpus = sum(available.map((machine) => machine.cpus));
  const busy = sum(available.map((machine) => machine.busy_cpus));
  const interrupted = `${count(jobs("suspended"))} frozen, ${count(jobs("moving"))} moving`;
  const whose = isAdmin ? "Jobs" : "Your jobs";
  return h(
    "div",
    { class: "figures" },
    figure("Machines on offer", count(available.length), `of ${plural(machines.length, "machine")}`),
    figure("Cpus at work", count(busy), `${percent(cpus && busy / cpus)} of ${count(cpus)} on offer`),
    figure(`${whose} running`, count(jobs("running")), interrupted),
    figure(`${whose} queued`, count(jobs("queued")), `${count(jobs("held"))} held`),
    figure(`${whose} done`, count(jobs("done")), `${count(jobs("failed"))} failed`),
  );
}

function useCard(span) {
  const use = watch("/use", { query: { span }, everyMs: 5000 });
  const draw = (series) =>
    series.samples.length
      ? [chart(series, CPU_LINES), legend(CPU_LINES.map(({ state, label }) => [state, label]))]
      : empty("Nothing has been measured yet", "The coordinator records the site's use as it runs.");
  return card(
    "Use over time",
    choices("Span", SPANS, span, (chosen) => change({ span: chosen })),
    loaded(use, draw),
  );
}

function jobsCard(jobs, counts, isAdmin) {
  const none = sum(Object.values(counts))
    ? empty("Every job has ended", "None is running or waiting.")
    : noJobs();
  const list = jobs.length ? jobTable(jobs.slice(0, ROWS_MAX), { showsUser: isAdmin, isBrief: true }) : none;
  return card("Active jobs", h("a", { href: "#/jobs" }, "All jobs"), list);
}

function movesCard(moves) {
  const movesColumns = [
    { title: "Job", class: "mono", cell: ({ job }) => h("a", { href: `#/jobs/${job}` }, job) },
    { title: "Route", class: "wraps", cell: (move) => `${move.source} → ${move.destination}` },
    { title: "Why", class: "wide-only", cell: (move) => CAUSES[move.cause] ?? move.cause },
    { title: "Outcome", class: "wide-only", cell: (move) => (move.resumed ? "carried on" : "started again") },
    { title: "When", class: "number muted", cell: (move) => ago(now() - move.ago_s) },
  ];
  return card("Recent moves", null, table(movesColumns, moves.slice(0, ROWS_MAX)));
}
