// Builds elements. A string is always text here, and the page's policy forbids every other way in.

import { count } from "./format.js";

const isThere = (value) => value !== null && value !== undefined && value !== false;

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(isThere));
  return element;
}

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes).filter((own) => isThere(own[1]))) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

export const h = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);

export const s = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const query = (parameters) =>
  new URLSearchParams(Object.entries(parameters).filter((own) => isThere(own[1]))).toString();

/** The address of one of the console's pages. */
export const place = (page, parameters = {}) => `#/${page}?${query(parameters)}`.replace(/\?$/, "");

export const link = (text, page, parameters) => h("a", { href: place(page, parameters) }, text);

export const button = (text, onclick, tone) => h("button", { type: "button", class: tone, onclick }, text);

export const badge = (text, tone = "") => h("span", { class: `badge ${tone}` }, text);

export const code = (text) => h("code", {}, text);

/** A message of the process, which has `names` in backticks. */
export const prose = (text) => text.split(/`([^`]*)`/).map((part, index) => (index % 2 ? code(part) : part));

export const quiet = (...text) => h("span", { class: "quiet" }, text);

export const row = (...children) => h("div", { class: "row" }, children);

export const empty = (title, ...text) => h("div", { class: "empty" }, h("strong", {}, title), h("p", {}, text));

export const notice = (tone, ...text) => h("div", { class: `notice ${tone}` }, text);

export const heading = (title, text, ...tools) =>
  h("div", { class: "heading" }, h("div", {}, h("h1", {}, title), h("p", {}, text)), row(tools));

export const card = (title, ...children) => h("section", { class: "card" }, title && h("h2", {}, title), children);

export const select = (name, options, chosen, onchange) =>
  h(
    "select",
    { name, "aria-label": name, onchange },
    options.map((own) => h("option", { selected: own === chosen }, own)),
  );

/** A form of one line, which leads to `page` with the values of its fields. */
export function search(page, kept, label, ...fields) {
  const onsubmit = (event) => {
    event.preventDefault();
    const given = [...new FormData(event.target)].filter((own) => own[1] !== "");
    location.hash = place(page, { ...kept, ...Object.fromEntries(given) });
  };
  return h("form", { class: "row", onsubmit }, fields, h("button", {}, label));
}

/** Each column is its title, what it shows of a row, and perhaps a class. */
export function table(columns, rows) {
  const line = (own) =>
    h(
      "tr",
      {},
      columns.map(([, show, kind]) => h("td", { class: kind }, show(own))),
    );
  const head = h(
    "tr",
    {},
    columns.map(([title, , kind]) => h("th", { class: kind }, title)),
  );
  return h("div", { class: "scroll" }, h("table", {}, h("thead", {}, head), h("tbody", {}, rows.map(line))));
}

export function pager(page, parameters, { rows, total, next }) {
  return h(
    "div",
    { class: "pager" },
    quiet(total === undefined ? count(rows.length, "row") : `${rows.length} of ${total.toLocaleString("en")}`),
    parameters.after && link("First page", page, { ...parameters, after: null }),
    isThere(next) && link("Next page", page, { ...parameters, after: next }),
  );
}
