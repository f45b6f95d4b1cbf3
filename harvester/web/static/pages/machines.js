// The list of machines, from which the admin can drain them.

import { change } from "../address.js";
import { post } from "../api.js";
import { h } from "../dom.js";
import { ago, count, size } from "../format.js";
import { watch } from "../live.js";
import { act, confirmed } from "../widgets/actions.js";
import {
  badge,
  choices,
  empty,
  firstShown,
  heading,
  loaded,
  pager,
  searchField,
  table,
} from "../widgets/basics.js";
import { MACHINE_STATES, countByState, noMachines, stateOf } from "../widgets/machine-map.js";

const PAGE_SIZE = 50;

export function machinesPage({ settings, isAdmin }) {
  const machines = watch("/machines", { on: ["jobs", "machines"], everyMs: 5000 });
  const list = (all) => (all.length ? listMachines(all, settings, isAdmin) : noMachines());
  return [heading("Machines"), h("div", { class: "card" }, loaded(machines, list))];
}

function listMachines(all, settings, isAdmin) {
  const { search = "", state = "" } = settings;
  const isFound = (word) => word.toLowerCase().includes(search.trim().toLowerCase());
  const named = all.filter(({ name, labels }) => [name, ...labels].some(isFound));
  const matching = named.filter((machine) => !state || stateOf(machine) === state);
  const counts = Object.fromEntries(countByState(named));
  const options = Object.entries(MACHINE_STATES).map(([each, label]) => [
    each,
    `${label} ${count(counts[each] ?? 0)}`,
  ]);
  const first = firstShown(settings, matching.length);
  const hasSites = all.some(({ site }) => site !== all[0].site);
  return [
    h(
      "div",
      { class: "row" },
      searchField("Search by name or label", search, (text) => change({ search: text, first: "" })),
    ),
    choices("State", [["", `all ${count(named.length)}`], ...options], state, (chosen) =>
      change({ state: chosen, first: "" }),
    ),
    matching.length
      ? machineTable(matching.slice(first, first + PAGE_SIZE), hasSites, isAdmin)
      : empty("No machine matches", h("a", { href: "#/machines" }, "Clear the search and the filter")),
    pager(first, PAGE_SIZE, matching.length),
  ];
}

function machineTable(machines, hasSites, isAdmin) {
  const columns = [
    { title: "Machine", cell: (machine) => machine.name },
    hasSites && { title: "Site", class: "wide-only", cell: (machine) => machine.site },
    { title: "State", cell: (machine) => badge(stateOf(machine), MACHINE_STATES[stateOf(machine)]) },
    {
      title: "Reason",
      class: "fills muted wide-only",
      cell: ({ reason }) => h("span", { title: reason }, reason),
    },
    { title: "Failing", cell: (machine) => machine.failing_checks.join(", ") },
    { title: "Labels", class: "muted wide-only", cell: (machine) => machine.labels.join(", ") },
    { title: "Tasks", class: "number", cell: (machine) => machine.guests },
    {
      title: "Cpus at work",
      class: "number wide-only",
      cell: (machine) => `${machine.busy_cpus} of ${machine.cpus}`,
    },
    { title: "Memory", class: "number wide-only", cell: (machine) => size(machine.memory_bytes) },
    { title: "GPUs", class: "number wide-only", cell: (machine) => machine.gpus },
    { title: "System", class: "muted wide-only", cell: (machine) => `${machine.os} ${machine.arch}` },
    { title: "Version", class: "muted wide-only", cell: (machine) => machine.version },
    { title: "Last contact", class: "muted wide-only", cell: lastContact },
    isAdmin && { title: "Action", class: "number choices", cell: drainButton },
  ];
  return table(columns, machines, (machine) => `${machine.site}/${machine.name}`);
}

function lastContact({ last_contact: at }) {
  return at === null ? "unknown" : ago(at);
}

function drainButton({ name, state }) {
  const undo = state === "draining";
  const label = undo ? "End drain" : "Drain";
  const drain = async () => {
    const consequence = h("p", {}, "Its tasks move away, and it gets no more until the drain is ended.");
    if (!undo && !(await confirmed(`Drain ${name}?`, consequence, "Drain the machine"))) return null;
    return (await post(`/machines/${encodeURIComponent(name)}/drain`, { undo })).note;
  };
  return h("button", { "aria-label": `${label} ${name}`, onclick: () => act(drain) }, label);
}
