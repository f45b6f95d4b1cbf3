// The buttons that steer a job.

import { get, post } from "../api.js";
import { h } from "../dom.js";
import { act, confirmed } from "./actions.js";
import { select } from "./basics.js";
import { isFinal } from "./job-table.js";

export function jobActions({ job, is_held_back: isHeld }, hasOneTask) {
  const button = (label, work, kind) =>
    h("button", { class: kind, "data-key": label, onclick: () => act(() => work(job)) }, label);
  if (isFinal(job)) return job.state !== "done" && button("Retry", retry);
  return [
    hasOneTask && ["running", "suspended"].includes(job.state) && button("Migrate", migrate),
    isHeld ? button("Release", release) : button("Hold", hold),
    button("Cancel", cancel, "danger"),
  ];
}

async function retry(job) {
  await post(`/jobs/${job.id}/retry`);
  return "The job is queued again.";
}

async function hold(job) {
  await post(`/jobs/${job.id}/hold`);
  return job.state === "queued" ? "The job is held." : "The job is held once it has been saved.";
}

async function release(job) {
  await post(`/jobs/${job.id}/release`);
  return "The job is released.";
}

async function cancel(job) {
  const consequence = h("p", {}, `${job.name} will stop. Its files and output are kept.`);
  if (!(await confirmed("Cancel this job?", consequence, "Cancel the job"))) return null;
  await post(`/jobs/${job.id}/cancel`);
  return "The job is being cancelled.";
}

async function migrate(job) {
  const here = job.attempts.at(-1)?.machine;
  const others = (await get("/machines")).filter(({ name, state }) => state === "available" && name !== here);
  const options = [["", "The best machine that is free"], ...others.map(({ name }) => [name, name])];
  let to = "";
  const destination = select("Destination", options, to, (chosen) => (to = chosen));
  if (!(await confirmed(`Move this job away from ${here}?`, destination, "Move the job"))) return null;
  await post(`/jobs/${job.id}/migrate`, { to });
  return "The job moves once it has been saved.";
}
