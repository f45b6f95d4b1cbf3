// Chooses the page for the address, and draws it.

import { currentAddress } from "./address.js";
import { takeTokenFromAddress } from "./api.js";
import { h, render } from "./dom.js";
import { capitalised } from "./format.js";
import { redraw, start, trouble, watch } from "./live.js";
import { jobPage } from "./pages/job.js";
import { jobsPage } from "./pages/jobs.js";
import { machinesPage } from "./pages/machines.js";
import { overviewPage } from "./pages/overview.js";
import { reportPage } from "./pages/report.js";
import { signInPage } from "./pages/sign-in.js";
import { usersPage } from "./pages/users.js";
import { setUpTheme } from "./theme.js";
import { empty } from "./widgets/basics.js";

const PAGES = new Map([
  [undefined, overviewPage],
  ["jobs", jobsPage],
  ["machines", machinesPage],
  ["users", usersPage],
  ["report", reportPage],
]);
const main = document.querySelector("main");

function missingPage() {
  return empty("There is no such page", h("a", { href: "#/" }, "Go to the overview"));
}

function draw() {
  const { path, settings } = currentAddress();
  const [section, id] = path;
  const member = watch("/me").data;
  const needsToken = trouble?.status === 401;
  const page = needsToken
    ? signInPage
    : section === "jobs" && id
      ? jobPage
      : (PAGES.get(section) ?? missingPage);
  const content = page({ id, settings, isAdmin: member?.role === "admin" });
  render(main, h("div", { class: "page", "data-key": `${page.name} ${id}` }, content));
  document.title = [main.querySelector("h1")?.textContent, "Harvester"].filter(Boolean).join(" · ");

  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${section ?? ""}` ? "page" : null;
  }
  const role = member && member.name !== member.role ? ` (${member.role})` : "";
  render(document.getElementById("member"), member && member.name + role);
  const banner = document.getElementById("trouble");
  banner.hidden = !trouble || needsToken;
  render(banner, trouble && `${capitalised(trouble.message)}. This page keeps trying.`);
}

takeTokenFromAddress();
setUpTheme(document.getElementById("theme"));
document.getElementById("skip").onclick = () => main.focus();
addEventListener("hashchange", () => {
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
  redraw();
});
addEventListener("keydown", (event) => {
  const search = main.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target.matches("input, select")) return;
  event.preventDefault();
  search.focus();
});
start(draw);
