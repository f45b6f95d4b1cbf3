// Each user's share of the site, beside what they use.

import { linkTo } from "../address.js";
import { h } from "../dom.js";
import { count, percent } from "../format.js";
import { watch } from "../live.js";
import { bar, heading, loaded, table } from "../widgets/basics.js";

const EXPLANATION =
  "A share is the part of the site that is due to a user, among those who have jobs now. " +
  "Usage is the largest of the user's parts of its cpus, memory and GPUs.";

export function usersPage({ isAdmin }) {
  const users = watch("/users", { on: ["jobs", "machines"], everyMs: 5000 });
  const name = (user) =>
    isAdmin ? h("a", { href: linkTo("/jobs", { user: user.name }) }, user.name) : user.name;
  const part = (state, value) => [percent(value), bar([[state, value]], 1)];
  const columns = [
    { title: "User", class: "wraps", cell: name },
    { title: "Group", class: "wide-only", cell: (user) => user.group },
    { title: "Share", cell: (user) => part("idle", user.share) },
    { title: "Usage now", cell: (user) => part("working", user.usage) },
    { title: "Recent usage", class: "wide-only", cell: (user) => part("moving", user.recent_usage) },
    { title: "Running", class: "number", cell: (user) => count(user.running) },
    { title: "Waiting", class: "number wide-only", cell: (user) => count(user.waiting) },
    { title: "Cpu-hours", class: "number wide-only", cell: (user) => count(user.cpu_hours) },
    { title: "Hours lost", class: "number wide-only", cell: (user) => count(user.lost_cpu_hours) },
  ];
  return [
    heading("Users"),
    h("p", { class: "muted" }, EXPLANATION),
    h(
      "div",
      { class: "card" },
      loaded(users, (all) => table(columns, all, (user) => user.name)),
    ),
  ];
}
