// Calls the REST API. The token is kept in localStorage, which unlike a cookie belongs to this port alone.

const TOKEN = "harvester-token";

export class ApiError extends Error {
  /** A status of 0 means that the server did not answer. */
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  /** Says whether asking again would be of no use until something in the pool has changed. */
  get isAboutTheRequest() {
    return this.status >= 400 && this.status < 500;
  }
}

export function keepToken(token) {
  localStorage.setItem(TOKEN, token);
}

/** Moves the token out of the address bar, so that it is not in a bookmark or a copied link. */
export function takeTokenFromAddress() {
  const token = new URLSearchParams(location.search).get("token");
  if (token === null) return;
  keepToken(token);
  history.replaceState(null, "", `/${location.hash}`);
}

export function queryString(values) {
  const given = Object.entries(values).filter(([, value]) => value || value === 0);
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

/** With a `revision`, the server may give the answer that another page has just had. */
export async function request(method, path, query = {}, revision = null) {
  const token = localStorage.getItem(TOKEN);
  if (!token) throw new ApiError(401, "there is no token");
  const headers = { Authorization: `Bearer ${encodeURIComponent(token)}` };
  if (revision !== null) headers["Harvester-Revision"] = revision;
  let response;
  try {
    response = await fetch(`/api/v1${path}${queryString(query)}`, { method, headers, credentials: "omit" });
  } catch {
    throw new ApiError(0, "the server does not answer; check that `harvester web` is still running");
  }
  if (!response.ok) throw new ApiError(response.status, (await response.json()).error);
  return response;
}

export async function get(path, query, revision) {
  return (await request("GET", path, query, revision)).json();
}

export async function post(path, query) {
  return (await request("POST", path, query)).json();
}

/** Saves an answer as a file. It is typed as plain bytes, so that the browser never shows it as a page. */
export async function download(path, query, name) {
  const data = await (await request("GET", path, query)).blob();
  const link = document.createElement("a");
  link.href = URL.createObjectURL(data.slice(0, data.size, "application/octet-stream"));
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
