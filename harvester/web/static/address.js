// The part of the address after "#" holds the page and all of its settings, so each view can be linked to.

import { queryString } from "./api.js";
import { redraw } from "./live.js";

/** Returns the parts of the path, and the settings. */
export function currentAddress() {
  const [path, query = ""] = location.hash.slice(1).split("?");
  return { path: path.split("/").filter(Boolean), settings: Object.fromEntries(new URLSearchParams(query)) };
}

export function linkTo(path, settings = {}) {
  return `#${path}${queryString(settings)}`;
}

/** Changes some settings of this page. An empty value removes one. */
export function change(changes) {
  const { path, settings } = currentAddress();
  history.replaceState(null, "", linkTo(`/${path.join("/")}`, { ...settings, ...changes }));
  redraw();
}
