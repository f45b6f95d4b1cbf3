// Draws each machine as a tile in the colour of its state. In a large pool the tiles shrink to squares.

import { linkTo } from "../address.js";
import { h } from "../dom.js";
import { count, plural } from "../format.js";
import { bar, code, empty, legend } from "./basics.js";

const TILES_MAX = 48;

/** These are the states that the page shows, with their labels. */
export const MACHINE_STATES = {
  working: "working",
  idle: "idle",
  owner: "owner is there",
  paused: "paused",
  draining: "draining",
  asleep: "asleep",
  lost: "lost",
};

export function stateOf(machine) {
  if (machine.state !== "available") return machine.state;
  return machine.guests ? "working" : "idle";
}

/** Returns `[state, number]` for each state that some machine is in. */
export function countByState(machines) {
  const numberIn = (state) => machines.filter((machine) => stateOf(machine) === state).length;
  return Object.keys(MACHINE_STATES)
    .map((state) => [state, numberIn(state)])
    .filter(([, number]) => number);
}

export function machineLegend(machines) {
  return legend(
    countByState(machines).map(([state, number]) => [state, `${count(number)} ${MACHINE_STATES[state]}`]),
  );
}

export function noMachines() {
  const invite = code("harvester invite --role agent");
  return empty(
    "No machines yet",
    "The admin runs ",
    invite,
    ", and then ",
    code("harvester install"),
    " on a desktop.",
  );
}

export function machineMap(machines) {
  if (!machines.length) return noMachines();
  const isDense = machines.length > TILES_MAX;
  return h(
    "div",
    { class: isDense ? "map dense" : "map" },
    machines.map((machine) => tile(machine, isDense)),
  );
}

function tile(machine, isDense) {
  const state = stateOf(machine);
  const doing = state === "working" ? plural(machine.guests, "task") : MACHINE_STATES[state];
  const attributes = {
    href: linkTo("/machines", { search: machine.name }),
    title: `${machine.name}: ${doing}, ${plural(machine.cpus, "cpu")}\n${machine.reason}`.trim(),
    "data-state": state,
  };
  // A thousand squares would be a thousand stops for the Tab key. The page of machines lists them instead.
  if (isDense) return h("a", { ...attributes, tabindex: -1 });
  const load = bar([[state, machine.busy_cpus]], machine.cpus);
  return h("a", attributes, h("strong", {}, machine.name), h("small", {}, doing), load);
}
