// The frame around the pages. A page is a function of its parameters and its visit, and gives elements.

import { forgetToken, hasToken } from "./api.js";
import { failure } from "./dialog.js";
import { badge, button, empty, fill, h, place, quiet } from "./dom.js";
import { breaks, gaps, rejects } from "./findings.js";
import { short } from "./format.js";
import { generations } from "./generations.js";
import { live, metric, onSample, start, total } from "./live.js";
import { overview } from "./overview.js";
import { sagas } from "./sagas.js";
import { tables } from "./tables.js";
import { timeline } from "./timeline.js";

/** Each with its title, and perhaps how many things in it want a person. It is drawn anew when that changes. */
const PAGES = new Map([
  ["", ["Overview", overview]],
  ["gaps", ["Gaps", gaps, () => live.status.gaps]],
  ["rejects", ["Rejects", rejects, () => live.status.unresolved_rejects]],
  ["breaks", ["Breaks", breaks, () => total(live.status.breaks, (own) => own.count)]],
  ["sagas", ["Sagas", sagas, () => metric("sagas_stuck")]],
  ["generations", ["Generations", generations]],
  ["tables", ["Tables", tables]],
  ["timeline", ["Timeline", timeline]],
]);
const REDRAW_MILLISECONDS = 2000;

const [main, nav, standing] = ["main", "nav", "#standing"].map((own) => document.querySelector(own));
const links = [...PAGES].map(([name, [title, , open]]) => {
  const mark = h("span", { class: "mark", hidden: true });
  return { name, open, mark, element: h("a", { href: place(name) }, title, mark) };
});
const signOut = button("Sign out", forgetToken, "plain");
const state = h("div", { class: "row" });

let visit = new AbortController();

async function show() {
  const [name, query] = location.hash.slice(2).split("?");
  const [title, page, open] = PAGES.get(name) ?? ["Unknown", () => empty("There is no such page")];
  visit.abort();
  const [{ signal }, seen] = [(visit = new AbortController()), open?.()];
  document.title = `${title} · ${live.flow.pipeline} · Foldline`;
  for (const own of links) own.element.ariaCurrent = own.name === name ? "page" : null;
  main.ariaBusy = "true";
  let content;
  try {
    content = await page(Object.fromEntries(new URLSearchParams(query)), { signal, redraw: show });
  } catch (error) {
    content = failure(error);
  }
  if (signal.aborted) return;
  fill(main, content).ariaBusy = null;
  const due = Date.now() + REDRAW_MILLISECONDS;
  onSample(() => open?.() !== seen && Date.now() > due && !document.querySelector("dialog") && show(), signal);
}

function readiness({ status, failure }) {
  if (failure) return badge("No answer", "bad");
  if (status.troubles.length) return badge("Needs attention", "warn");
  return status.ready ? badge("Ready", "good") : badge("Catching up", "warn");
}

function frame() {
  for (const { mark, open } of links) fill(mark, short(open?.() ?? 0)).hidden = !open?.();
  fill(state, h("strong", {}, live.flow.pipeline), quiet(live.flow.generation), readiness(live));
}

try {
  await start();
  fill(
    nav,
    links.map((own) => own.element),
  );
  frame();
  onSample(frame);
  addEventListener("hashchange", show);
  show();
} catch (error) {
  fill(main, failure(error));
}
fill(standing, state, hasToken() && signOut);
