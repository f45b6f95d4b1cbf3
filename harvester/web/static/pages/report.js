// The work done in a period, by user, group or machine.

import { change } from "../address.js";
import { download } from "../api.js";
import { h } from "../dom.js";
import { capitalised, count, sum } from "../format.js";
import { watch } from "../live.js";
import { act } from "../widgets/actions.js";
import { bar, card, choices, empty, figure, heading, loaded, table } from "../widgets/basics.js";

const DATES = "dates";
const PERIODS = [
  ["1d", "Day"],
  ["7d", "Week"],
  ["30d", "Month"],
  ["365d", "Year"],
  [DATES, "Dates"],
];
const BREAKDOWNS = [
  ["user", "User"],
  ["group", "Group"],
  ["machine", "Machine"],
];
const SMALL = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 });

export function reportPage({ settings, isAdmin }) {
  const { period = "30d", from = "", to = "" } = settings;
  const [by, title] = BREAKDOWNS.find(([value]) => value === settings.by) ?? BREAKDOWNS[0];
  const query = period === DATES ? { since: midnight(from, 0), until: midnight(to, 1) } : { since: period };
  const report = watch("/report", { query, everyMs: 10_000, slot: "report" });
  const save = () => act(() => download("/report.csv", { ...query, by }, `report-by-${by}.csv`));
  const controls = h(
    "div",
    { class: "row" },
    choices("Breakdown", BREAKDOWNS, by, (chosen) => change({ by: chosen })),
    h("button", { onclick: save }, "Download CSV"),
  );
  return [
    heading(
      isAdmin ? "Report" : "Report of your jobs",
      choices("Period", PERIODS, period, (chosen) => change({ period: chosen })),
      period === DATES && [dateField("From", "from", from), dateField("To", "to", to)],
    ),
    loaded(report, (data) => [
      figures(data.total),
      card("Breakdown", controls, breakdown(title, data[`by_${by}`])),
      data.total.energy_basis !== "measured" &&
        h("p", { class: "muted" }, `${capitalised(data.energy_assumption)}.`),
    ]),
  ];
}

/** Returns when a day begins by the browser's clock, in seconds since the epoch, or nothing for no date. */
function midnight(day, daysLater) {
  const date = new Date(`${day}T00:00`);
  const seconds = date.setDate(date.getDate() + daysLater) / 1000;
  return date.getFullYear() > 2000 ? seconds : ""; // A year that is still being typed is a small number.
}

function dateField(label, setting, value) {
  const onchange = (event) => change({ [setting]: event.target.value });
  return h("label", { class: "row" }, label, h("input", { type: "date", value, onchange }));
}

function amount(value) {
  if (value > 0 && value < 0.001) return "<0.001";
  return value < 1 ? SMALL.format(value) : count(value);
}

function figures(total) {
  return h(
    "div",
    { class: "figures" },
    figure("Cpu-hours", amount(total.cpu_hours), `${amount(total.used_cpu_hours)} used`),
    figure("Saved by moves", amount(total.saved_cpu_hours), "cpu-hours"),
    figure("Lost to evictions", amount(total.lost_cpu_hours), "cpu-hours"),
    figure("Energy", `${amount(total.energy_kwh)} kWh`, total.energy_basis),
  );
}

function breakdown(title, rows) {
  if (!rows.length) return empty("Nothing ran in this period", "Choose a longer one.");
  const all = sum(rows.map((row) => row.cpu_hours));
  const number = (label, field, extra = "") => ({
    title: label,
    class: `number ${extra}`,
    cell: (row) => amount(row[field]),
  });
  const columns = [
    { title, class: "wraps", cell: (row) => row.name },
    number("Cpu-hours", "cpu_hours"),
    { title: "Share", class: "wide-only", cell: (row) => bar([["working", row.cpu_hours]], all) },
    number("Used", "used_cpu_hours", "wide-only"),
    number("Saved", "saved_cpu_hours", "wide-only"),
    number("Lost", "lost_cpu_hours", "wide-only"),
    number("kWh", "energy_kwh"),
    { title: "Energy", class: "muted", cell: (row) => row.energy_basis },
  ];
  return table(columns, rows, (row) => row.name);
}
