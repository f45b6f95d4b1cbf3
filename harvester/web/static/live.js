// Keeps the data that the page shows up to date.
//
// While a page is drawn, it calls `watch` for each thing that it needs, and is drawn again when one changes.
// The pool's revisions are polled, which is cheap, and the rest is fetched only when they have moved on.
// A long poll would hold one of the six connections that a browser shares among all tabs of one server.

import { queryString, request } from "./api.js";

const POLL_MS = 250;
const RETRY_MS = 1000;
const REST_FACTOR = 3;
const REST_MS_MAX = 5000;

const queries = new Map();
let revisions = null;
let draw = () => {};
let isDrawDue = false;

/** While the pool cannot be reached, this is the error. */
export let trouble = null;

class Query {
  data = undefined;
  error = undefined;
  isWanted = true;
  #text = undefined;
  #revision = null;
  #fetchedAt = -Infinity;
  #restsUntil = 0;
  #isFetching = false;

  constructor(path, options) {
    this.path = path;
    this.options = options;
  }

  expire() {
    this.#revision = null;
    this.#restsUntil = 0;
  }

  async refreshIfDue() {
    const { on = [], everyMs = Infinity, version = "" } = this.options;
    const revision = ["r", version, ...on.map((topic) => revisions[topic])].join("-");
    const began = performance.now();
    const isDue = revision !== this.#revision || began >= this.#fetchedAt + everyMs;
    if (!isDue || this.#isFetching || began < this.#restsUntil) return;
    const mayShare = this.#revision !== null || this.#text === undefined;
    this.#revision = revision;
    this.#fetchedAt = began;
    this.#isFetching = true;
    await this.#fetch(mayShare ? revision : null);
    this.#isFetching = false;
    // An answer that was slow to make is asked for less often, to spare the coordinator.
    const ended = performance.now();
    this.#restsUntil = ended + (this.error ? RETRY_MS : Math.min(REST_FACTOR * (ended - began), REST_MS_MAX));
  }

  async #fetch(revision) {
    try {
      const text = await (await request("GET", this.path, this.options.query, revision)).text();
      if (text === this.#text && !this.error) return;
      this.#text = text;
      this.data = this.options.asText ? text : JSON.parse(text);
      this.error = undefined;
    } catch (error) {
      this.error = error;
      if (!error.isAboutTheRequest) this.#revision = null;
    }
    redraw();
  }
}

/**
 * Returns `{data, error}` for a path of the API. Both are undefined until the first answer.
 * It is fetched again when a topic in `on` changes ("jobs" or "machines"), when `version` does, and at least
 * every `everyMs`. A query that takes over another's `slot` has its data meanwhile, so that a list does not
 * vanish, and the focus with it, whenever a filter changes.
 */
export function watch(path, options = {}) {
  const key = path + queryString(options.query ?? {});
  if (!queries.has(key)) {
    const query = new Query(path, options);
    if (options.slot)
      query.data = [...queries.values()].find((old) => old.options.slot === options.slot)?.data;
    queries.set(key, query);
  }
  return Object.assign(queries.get(key), { options, isWanted: true });
}

/** Fetches everything again, as is needed after an action. */
export function refresh() {
  for (const query of queries.values()) query.expire();
  redraw();
}

export function redraw() {
  if (isDrawDue) return;
  isDrawDue = true;
  setTimeout(() => {
    isDrawDue = false;
    for (const query of queries.values()) query.isWanted = false;
    draw();
    for (const [key, query] of queries) if (!query.isWanted) queries.delete(key);
    refreshWhatIsDue();
  });
}

function refreshWhatIsDue() {
  if (revisions && !trouble) for (const query of queries.values()) query.refreshIfDue();
}

async function poll() {
  const before = trouble;
  try {
    revisions = await (await request("GET", "/changes", {}, "any")).json();
    trouble = null;
  } catch (error) {
    trouble = error;
  }
  if (before?.message !== trouble?.message) refresh();
  refreshWhatIsDue();
}

export async function start(drawPage) {
  draw = drawPage;
  redraw();
  setInterval(() => document.hidden || redraw(), 1000); // Times such as "3 min ago" go on.
  for (;;) {
    if (!document.hidden) await poll();
    await new Promise((resolve) => setTimeout(resolve, trouble ? RETRY_MS : POLL_MS));
  }
}
