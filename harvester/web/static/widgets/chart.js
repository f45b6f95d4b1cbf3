// Draws samples over time. The plot is stretched to fit, and its labels are ordinary text around it.

import { h, svg } from "../dom.js";
import { count, moment } from "../format.js";

const WIDTH = 1000;
const HEIGHT = 100;
const GAP_STEPS = 3;
const GAP_S_MIN = 60; // Agents report less often than a young job is sampled.
const DAY_S = 86_400;

/**
 * Each of `lines` has a `label`, a `state` for its colour, a function `value` of a sample, and `isFilled`.
 * Where samples are missing, the lines break.
 */
export function chart({ samples, step_s: step }, lines, { format = count, base = 10 } = {}) {
  const start = samples[0].at;
  const end = samples.at(-1).at + step;
  const top = roundUp(Math.max(...lines.flatMap((line) => samples.map(line.value))), base);
  const x = (time) => ((WIDTH * (time - start)) / (end - start)).toFixed(1);
  const y = (value) => (HEIGHT * (1 - value / top)).toFixed(1);
  const describe = (sample) => lines.map((line) => `${line.label}: ${format(line.value(sample))}`).join(", ");

  const paths = unbrokenRuns(samples, step).flatMap((run) =>
    lines.map((line) => {
      const right = x(run.at(-1).at + step);
      const points = run.map((sample) => `${x(sample.at)},${y(line.value(sample))}`);
      const outline = `M${points.join("L")}H${right}`;
      const area =
        line.isFilled && svg("path", { class: "area", d: `${outline}V${HEIGHT}H${x(run[0].at)}Z` });
      return svg("g", { "data-state": line.state }, area, svg("path", { class: "line", d: outline }));
    }),
  );
  const tips = samples.map((sample) => {
    const place = { x: x(sample.at), width: x(start + step), height: HEIGHT };
    return svg("rect", place, svg("title", {}, `${moment(sample.at)}\n${describe(sample)}`));
  });
  const levels = [0, top / 2, top];
  const grid = svg("path", { class: "grid", d: levels.map((level) => `M0,${y(level)}H${WIDTH}`).join("") });
  const plot = svg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" },
    grid,
    paths,
    tips,
  );
  return h(
    "div",
    {
      class: "chart",
      role: "img",
      "aria-label": `At ${moment(samples.at(-1).at)}, ${describe(samples.at(-1))}`,
    },
    h(
      "div",
      { class: "axis upright" },
      levels.map((level) => h("span", {}, format(level))),
    ),
    h("div", { class: "plot" }, plot),
    timeAxis(start, end),
  );
}

export function timeAxis(start, end) {
  const seconds = end - start < DAY_S / 48;
  const times = [start, (start + end) / 2, end];
  return h(
    "div",
    { class: "axis" },
    times.map((time) => h("span", {}, moment(time, { seconds }))),
  );
}

/** Returns a round number that is at least `value`, and whose half is round too. */
function roundUp(value, base) {
  if (value <= 1) return 1;
  const unit = base ** Math.floor(Math.log(value) / Math.log(base));
  const multiples = base === 2 ? [1, 2] : [1, 2, 4, 6, 8, 10];
  return unit * (multiples.find((multiple) => unit * multiple >= value) ?? base);
}

function unbrokenRuns(samples, step) {
  const runs = [];
  for (const sample of samples) {
    const run = runs.at(-1);
    if (run && sample.at - run.at(-1).at <= Math.max(GAP_STEPS * step, GAP_S_MIN)) run.push(sample);
    else runs.push([sample]);
  }
  return runs;
}
