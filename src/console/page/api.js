// Requests, with the bearer token that this tab has been given.

import { ask } from "./dialog.js";
import { h, query } from "./dom.js";

const TOKEN = "foldline-token";

/** Shared by all requests that wait for a token. */
let asking = null;

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

export function forgetToken() {
  sessionStorage.removeItem(TOKEN);
  location.reload();
}

function askForToken() {
  const input = h("input", { name: "token", type: "password", required: true, pattern: "[ -~]+", autocomplete: "off" });
  asking ??= ask({
    title: "This service needs a token",
    text: hasToken()
      ? "That token is not known here."
      : "The scope read shows the overview and the tables. All else needs admin. Only this tab keeps the token.",
    fields: [["Bearer token", input]],
    confirm: "Sign in",
    isForced: true,
    submit: ({ token }) => sessionStorage.setItem(TOKEN, token.trim()),
  }).then(() => (asking = null));
  return asking;
}

/** A number that a double would change stays as it was written. */
const exact = (_, value, context) =>
  typeof value === "number" && context && String(value) !== context.source ? JSON.rawJSON(context.source) : value;

/** The body as text. A failure is thrown with the members of its problem. */
export async function request(path, options = {}) {
  for (;;) {
    const token = sessionStorage.getItem(TOKEN);
    const response = await fetch(path, { ...options, headers: token ? { Authorization: `Bearer ${token}` } : {} });
    const body = await response.text();
    if (response.ok) return body;
    if (response.status !== 401) {
      const problem = response.headers.get("content-type")?.includes("json") ? JSON.parse(body) : {};
      throw Object.assign(new Error(problem.detail ?? `the answer was ${response.status}`), problem);
    }
    if (token === sessionStorage.getItem(TOKEN)) await askForToken();
  }
}

export const read = async (path, parameters = {}) => JSON.parse(await request(`${path}?${query(parameters)}`), exact);

export const get = (name, parameters) => read(`console/api/${name}`, parameters);

export const post = async (name, body) =>
  JSON.parse(await request(`console/api/${name}`, { method: "POST", body: JSON.stringify(body) }));

export const segments = (parts) => parts.map(encodeURIComponent).join("/");
