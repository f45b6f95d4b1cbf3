// Carries out what the user asks for, and says how it went.

import { h } from "../dom.js";
import { capitalised } from "../format.js";
import { refresh } from "../live.js";

const SUCCESS_MS = 4000;
const FAILURE_MS = 12_000;

export function toast(text, { isFailure = false } = {}) {
  const message = h("p", { "data-state": isFailure ? "failed" : "done" }, text);
  document.getElementById("toasts").append(message);
  setTimeout(() => message.remove(), isFailure ? FAILURE_MS : SUCCESS_MS);
}

/** Awaits `work`, and shows the sentence that it returns or else its error. */
export async function act(work) {
  try {
    const outcome = await work();
    if (outcome) toast(outcome);
  } catch (error) {
    toast(`${capitalised(error.message)}.`, { isFailure: true });
  }
  refresh();
}

/** Asks a question in a dialog, and resolves to whether the user has agreed. */
export function confirmed(question, content, verb) {
  const dialog = h("dialog", { "aria-label": question });
  const back = h("button", { onclick: () => dialog.close() }, "Go back");
  const agree = h("button", { class: "danger", onclick: () => dialog.close("yes") }, verb);
  dialog.append(h("h2", {}, question), content, h("div", { class: "row" }, back, agree));
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}
