// Shows an array's progress with a page of its tasks, or the copies of a service.

import { change } from "../address.js";
import { h } from "../dom.js";
import { count, duration, size } from "../format.js";
import { watch } from "../live.js";
import { badge, card, firstShown, legend, loaded, pager, table } from "./basics.js";
import { optional, stateBadge, taskBar, taskCount, taskStates } from "./job-table.js";

const PAGE_SIZE = 10;

export function watchTasks(job, settings) {
  const first = firstShown(settings, taskCount(job));
  return watch(`/jobs/${job.id}/tasks`, { query: { first, limit: PAGE_SIZE }, on: ["jobs"], slot: job.id });
}

/** `tasks` is from `watchTasks`, or null for a job whose tasks cannot be listed. */
export function tasksCard(job, tasks, settings) {
  const total = taskCount(job);
  return card(
    "Tasks",
    legend(taskStates(job).map(([state, number]) => [state, `${count(number)} ${state}`])),
    taskBar(job),
    tasks && [loaded(tasks, taskTable), pager(firstShown(settings, total), PAGE_SIZE, total)],
  );
}

export function copiesCard(job) {
  const health = ({ healthy }) => (healthy ? badge("done", "healthy") : badge("held", "not ready"));
  const columns = [
    { title: "Copy", cell: ({ copy }) => logLink(`copy ${copy}`, { rank: copy }) },
    { title: "State", cell: stateBadge },
    { title: "Health", cell: health },
    { title: "Machine", cell: (copy) => copy.machine },
    { title: "Restarts", class: "number", cell: (copy) => copy.restarts },
    { title: "Last failure", class: "wraps wide-only", cell: (copy) => copy.last_failure },
  ];
  return card("Copies", null, table(columns, job.copies));
}

function logLink(label, part) {
  return h(
    "button",
    { class: "link", title: "Show its logs and files", onclick: () => showLog(part) },
    label,
  );
}

function showLog(part) {
  change(part);
  document.querySelector("[aria-label=Logs]")?.scrollIntoView({ block: "nearest" });
}

function taskTable(tasks) {
  const parameters = Object.keys(tasks[0]?.parameters ?? {});
  const columns = [
    { title: "Task", cell: ({ task }) => logLink(`task ${task}`, { task }) },
    ...parameters.map((name) => ({
      title: name,
      class: "mono wraps",
      cell: (task) => task.parameters[name],
    })),
    { title: "State", cell: stateBadge },
    { title: "Machine", class: "wide-only", cell: (task) => task.machine },
    { title: "Run time", class: "number", cell: (task) => optional(task.run_s, duration) },
    { title: "Memory", class: "number wide-only", cell: (task) => optional(task.peak_memory_bytes, size) },
  ];
  return table(columns, tasks, (task) => `task ${task.task}`);
}
