// The list of jobs, with search and filters.

import { change } from "../address.js";
import { h } from "../dom.js";
import { count, plural, sum } from "../format.js";
import { watch } from "../live.js";
import { choices, empty, heading, loaded, searchField, select } from "../widgets/basics.js";
import { JOB_STATES, jobTable, noJobs } from "../widgets/job-table.js";

const PAGE_SIZE = 50;
const PERIODS = [
  ["", "Any time"],
  ["3600", "Last hour"],
  ["86400", "Last day"],
  ["604800", "Last week"],
];

function filter(changes) {
  change({ ...changes, pages: "" });
}

export function jobsPage({ settings, isAdmin }) {
  const { search = "", state = "", user = "", since = "" } = settings;
  // This holds the cursor of each page up to the one that is shown, so that there is a way back.
  const cursors = settings.pages?.split(",") ?? [];
  const live = { on: ["jobs"], everyMs: 10_000 };
  const query = { search, user, since };
  const page = watch("/search", {
    ...live,
    slot: "jobs",
    query: { ...query, state, limit: PAGE_SIZE, before: cursors.at(-1) },
  });
  const ofAllStates = state
    ? watch("/search", { ...live, slot: "counts", query: { ...query, limit: 0 } })
    : page;
  const counts = ofAllStates.data?.counts ?? {};
  const users = isAdmin ? (watch("/users", { everyMs: 30_000 }).data ?? []) : [];
  const userOptions = [["", "All users"], ...users.map(({ name }) => [name, name])];
  const stateOptions = [
    ["", `all ${count(sum(Object.values(counts)))}`],
    ...JOB_STATES.map((each) => [each, `${each} ${count(counts[each] ?? 0)}`]),
  ];
  const isFiltered = Boolean(search || state || user || since || cursors.length);
  const list = (data) =>
    data.jobs.length
      ? [jobTable(data.jobs, { showsUser: isAdmin }), pageButtons(data, cursors)]
      : isFiltered
        ? noMatches()
        : noJobs();
  return [
    heading(isAdmin ? "Everyone's jobs" : "Your jobs"),
    h(
      "div",
      { class: "card" },
      h(
        "div",
        { class: "row" },
        searchField("Search by name, command or id", search, (text) => filter({ search: text })),
        select("Submitted", PERIODS, since, (chosen) => filter({ since: chosen })),
        isAdmin && select("User", userOptions, user, (chosen) => filter({ user: chosen })),
      ),
      choices("State", stateOptions, state, (chosen) => filter({ state: chosen })),
      loaded(page, list),
    ),
  ];
}

function noMatches() {
  return empty("No job matches", h("a", { href: "#/jobs" }, "Clear the search and the filters"));
}

function pageButtons({ counts, more_before: older }, cursors) {
  if (older === null && !cursors.length) return null;
  const button = (text, pages, disabled) =>
    h("button", { disabled, onclick: () => change({ pages: pages.join(",") }) }, text);
  return h(
    "div",
    { class: "row" },
    button("Newer", cursors.slice(0, -1), !cursors.length),
    button("Older", [...cursors, older], older === null),
    h(
      "span",
      { class: "muted" },
      `Page ${cursors.length + 1}, ${plural(sum(Object.values(counts)), "job")} in all`,
    ),
  );
}
