// The first page: the figures of the moment, the dataflow, and the charts.

import { chart } from "./chart.js";
import { card, fill, h, notice, place, prose, quiet } from "./dom.js";
import { picture } from "./flow.js";
import { count, duration, perSecond, short } from "./format.js";
import { live, now, onSample, total } from "./live.js";

const oldest = (since) => (since ? `oldest ${duration(now() - since)}` : "none open");

/** Each with the page that it leads to, and a function that gives its figure, its remark and perhaps a tone. */
const TILES = [
  ["Events", null, ({ status, rates }) => [perSecond(rates.applied), `${short(status.counts.applied)} applied`]],
  ["Lag", null, ({ status }) => [short(total(status.sources, (own) => own.events)), "events not read"]],
  ["Latency", null, ({ rates }) => [rates.p99 === null ? "–" : duration(rates.p99), "p99, event to table"]],
  ["Gaps", "gaps", ({ status }) => [short(status.gaps), oldest(status.gaps_since), status.gaps && "warn"]],
  [
    "Rejects",
    "rejects",
    ({ status: { unresolved_rejects: open, counts } }) => [
      short(open),
      `of ${short(counts.rejected)} in all`,
      open && "warn",
    ],
  ],
  [
    "Breaks",
    "breaks",
    ({ status }) => {
      const [open, alarms] = ["count", "alarms"].map((name) => total(status.breaks, (own) => own[name]));
      return [short(open), count(alarms, "alarm"), alarms ? "bad" : open && "warn"];
    },
  ],
];

function tile([title, page, read]) {
  const [figure, remark] = [h("b"), quiet()];
  const element = h("a", { href: page && place(page) }, h("span", {}, title), figure, remark);
  const draw = () => {
    const [number, text, tone] = read(live);
    element.className = `card tile ${tone || ""}`;
    fill(figure, number);
    fill(remark, text);
  };
  return { element, draw };
}

function troubles() {
  const element = h("div", { class: "stack" });
  const line = ({ subject, since, cause }) =>
    notice(
      "warn",
      h("strong", {}, prose(subject)),
      ": ",
      prose(cause),
      since && quiet(` · for ${duration(now() - since)}`),
    );
  const errors = () => `Views cannot compute ${count(live.status.errors, "row")}; foldline_errors has them.`;
  const draw = () => fill(element, live.status.troubles.map(line), live.status.errors > 0 && notice("warn", errors()));
  return { element, draw };
}

/** A line for each source or sink. */
const each = (kind, value) =>
  live.status[kind].map(({ name }) => [
    name,
    (point) => point[kind].filter((own) => own.name === name).map((own) => value(own, point))[0],
  ]);

const members = (names) => () => Object.entries(names).map(([name, member]) => [name, (point) => point[member]]);

function charts() {
  const age = ({ since }, { time }) => (since ? Math.max(time - since, 0) : 0);
  const noLog = "Only logs and topics have a lag";
  return [
    chart("Rates", perSecond, members({ deliveries: "deliveries", commands: "commands", reads: "reads" }), "Measuring"),
    chart("Latency", duration, members({ p50: "p50", p99: "p99", "commit p99": "commit" }), "No event has come yet"),
    chart("Lag in events", short, () => each("sources", (own) => own.events), noLog),
    chart("Lag in time", duration, () => [...each("sources", age), ...each("sinks", age)], noLog),
  ];
}

export function overview(_, { signal, redraw }) {
  const { graph, generation } = live.flow;
  const [tiles, alerts, flow, plots] = [TILES.map(tile), troubles(), picture(graph), charts()];
  const draw = () => [...tiles, alerts, flow, ...plots].forEach((part) => part.draw());
  const elements = (parts) => parts.map((part) => part.element);
  onSample(() => (live.flow.generation === generation ? draw() : redraw()), signal);
  addEventListener("resize", draw, { signal });
  requestAnimationFrame(draw);
  return [
    h("div", { class: "tiles" }, elements(tiles)),
    alerts.element,
    card(
      ["Dataflow", quiet("Rates are of rows that come or go. A dashed line is a saga's command or call.")],
      flow.element,
    ),
    h("div", { class: "charts" }, elements(plots)),
  ];
}
