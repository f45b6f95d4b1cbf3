// Asks for the token, when the browser has none or an old one.

import { keepToken } from "../api.js";
import { h } from "../dom.js";
import { code } from "../widgets/basics.js";

function onsubmit(event) {
  event.preventDefault();
  keepToken(event.target.elements.token.value.split("token=").at(-1).trim());
  location.reload();
}

export function signInPage() {
  const field = h("input", {
    name: "token",
    type: "text",
    autocomplete: "off",
    "aria-label": "Token",
    required: true,
  });
  const advice = ["Open the address that ", code("harvester web"), " printed, or paste its token here."];
  return h(
    "div",
    { class: "card" },
    h(
      "div",
      { class: "empty" },
      h("h1", {}, "This page needs its token"),
      h("p", {}, advice),
      h(
        "p",
        {},
        "Each start of the server makes a new token, unless it is given ",
        code("--token-file"),
        ".",
      ),
      h("form", { class: "row", onsubmit }, field, h("button", {}, "Sign in")),
    ),
  );
}
