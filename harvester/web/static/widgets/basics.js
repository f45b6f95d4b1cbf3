// The small parts that every page is made of.

import { change } from "../address.js";
import { h } from "../dom.js";
import { capitalised, count } from "../format.js";
import { trouble } from "../live.js";

export function heading(title, ...controls) {
  return h("div", { class: "row spread" }, h("h1", {}, title), h("div", { class: "row" }, controls));
}

export function card(title, controls, ...content) {
  const top = h("div", { class: "row spread" }, h("h2", {}, title), controls);
  return h("section", { class: "card", "data-key": title, "aria-label": title }, top, content);
}

export function columns(...cards) {
  return h("div", { class: "columns" }, cards);
}

export function badge(state, label = state) {
  return h("span", { class: "badge", "data-state": state }, label);
}

export function figure(label, value, detail) {
  const caption = h("span", { class: "muted" }, label);
  return h("div", { class: "card" }, caption, h("strong", {}, value), h("small", {}, detail));
}

/** Draws a bar of `[state, amount]` parts, out of `total`. */
export function bar(parts, total, label) {
  const spans = parts.map(([state, amount]) =>
    h("span", { "data-state": state, style: { width: `${(100 * amount) / (total || 1)}%` } }),
  );
  return h("div", { class: "bar", role: label && "img", "aria-label": label, title: label }, spans);
}

/** Draws a legend of `[state, label]` entries. */
export function legend(entries) {
  return h(
    "ul",
    { class: "legend" },
    entries.map(([state, label]) => h("li", { "data-state": state }, label)),
  );
}

export function empty(title, ...advice) {
  return h("div", { class: "empty" }, h("strong", {}, title), h("p", {}, advice));
}

export function code(text) {
  return h("code", {}, text);
}

/** Shows `view(data)` once a watched query has its data, and until then says why it has none. */
export function loaded(query, view, failure = "This cannot be shown") {
  if (query.error?.isAboutTheRequest || (query.error && query.data === undefined)) {
    return empty(failure, `${capitalised(query.error.message)}.`);
  }
  if (query.data !== undefined) return view(query.data);
  return h("div", { class: "empty" }, trouble ? "Waiting for the pool…" : "Loading…");
}

/** Each column has a `title`, a function `cell` that takes a row, and perhaps a `class`. */
export function table(tableColumns, rows, keyOf = () => null) {
  const shown = tableColumns.filter(Boolean);
  const titles = shown.map((column) => h("th", { class: column.class, scope: "col" }, column.title));
  const cells = (row) => shown.map((column) => h("td", { class: column.class }, column.cell(row) ?? "–"));
  const body = rows.map((row) => h("tr", { "data-key": keyOf(row) }, cells(row)));
  const whole = h("table", {}, h("thead", {}, h("tr", {}, titles)), h("tbody", {}, body));
  return h("div", { class: "scrolls" }, whole);
}

/** Draws buttons for `[value, label]` options, of which `chosen` is pressed. */
export function choices(label, options, chosen, choose) {
  const buttons = options.map(([value, text]) =>
    h("button", { "aria-pressed": String(value === chosen), onclick: () => choose(value) }, text),
  );
  return h("div", { class: "row choices", role: "group", "aria-label": label }, buttons);
}

export function select(label, options, chosen, choose) {
  const entries = options.map(([value, text]) => h("option", { value, selected: value === chosen }, text));
  return h("select", { "aria-label": label, onchange: (event) => choose(event.target.value) }, entries);
}

export function searchField(label, value, search) {
  const oninput = (event) => search(event.target.value);
  return h("input", {
    type: "search",
    "aria-label": label,
    placeholder: `${label} (press /)`,
    value,
    oninput,
  });
}

/** Pages through `total` rows. The page's setting `first` holds the place. */
export function pager(first, pageSize, total) {
  if (total <= pageSize) return null;
  const button = (text, to, disabled) =>
    h("button", { disabled, onclick: () => change({ first: to || "" }) }, text);
  const last = Math.min(total, first + pageSize);
  return h(
    "div",
    { class: "row" },
    button("Previous", Math.max(0, first - pageSize), first === 0),
    button("Next", last, last === total),
    h("span", { class: "muted" }, `${count(first + 1)} to ${count(last)} of ${count(total)}`),
  );
}

/** Reads the setting `first`, which may be left over from a longer list. */
export function firstShown(settings, total) {
  const first = Number.parseInt(settings.first, 10);
  return first > 0 && first < total ? first : 0;
}
