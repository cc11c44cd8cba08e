// Lines over the time since the console was opened.

import { card, fill, h, s } from "./dom.js";
import { duration } from "./format.js";
import { live, now } from "./live.js";

const [HEIGHT, LEFT, TOP, BOTTOM] = [132, 50, 8, 20];
const SPANS = [30_000, 60_000, 120_000, 300_000, 600_000];
/** A line is broken where samples are further apart, as after the tab was hidden. */
const HOLE_MILLISECONDS = 5000;
const COLOURS = 6;

/** The least round number that is not below `value`, and whose half is round too. */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 2)));
  return [2, 4, 6, 8, 10].map((step) => step * power).find((own) => own >= value);
}

/** Stretches of points without a hole. */
function stretches(value) {
  const all = [];
  let last = -Infinity;
  for (const point of live.points.filter((own) => (value(own) ?? null) !== null)) {
    if (point.time - last > HOLE_MILLISECONDS) all.push([]);
    all.at(-1).push([point.time, value(point)]);
    last = point.time;
  }
  return all;
}

/** `lines` gives each line's name, and its value at a point. Call `draw` once the element is in the page. */
export function chart(title, format, lines, whyEmpty) {
  const [plot, legend] = [
    s("svg", { height: HEIGHT, role: "img", "aria-label": title }),
    h("div", { class: "legend" }),
  ];
  let pointer = null;

  function draw() {
    const [width, end] = [plot.clientWidth, live.points.at(-1)?.time ?? now()];
    const span = SPANS.find((own) => own >= end - (live.points[0]?.time ?? end)) ?? SPANS.at(-1);
    const shown = lines()
      .map(([name, value], index) => ({ name, value, parts: stretches(value), colour: `c${index % COLOURS}` }))
      .filter((line) => line.parts.length);
    const most = ceiling(Math.max(0, ...shown.flatMap((line) => line.parts.flat().map((own) => own[1]))));
    const x = (time) => LEFT + (width - LEFT - 4) * (1 - (end - time) / span);
    const y = (value) => TOP + (HEIGHT - TOP - BOTTOM) * (1 - value / most);
    const at = (pointer !== null && live.points.find((point) => x(point.time) >= pointer)) || live.points.at(-1);
    const level = (value) => [
      s("line", { x1: LEFT, x2: width, y1: y(value), y2: y(value) }),
      shown.length > 0 && s("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, format(value)),
    ];
    const stretch = (colour) => (part) => {
      const path = `M${part.map(([time, value]) => `${x(time)} ${y(value)}`).join("L")}h0`;
      return [
        s("path", { class: `area ${colour}`, d: `${path}V${y(0)}H${x(part[0][0])}Z` }),
        s("path", { class: `line ${colour}`, d: path }),
      ];
    };
    fill(
      plot,
      [0, most / 2, most].map(level),
      s("text", { x: LEFT, y: HEIGHT - 3 }, `${duration(span)} ago`),
      s("text", { x: width, y: HEIGHT - 3, "text-anchor": "end" }, "now"),
      shown.map((line) => line.parts.map(stretch(line.colour))),
      at && pointer !== null && s("line", { class: "cursor", x1: x(at.time), x2: x(at.time), y1: TOP, y2: y(0) }),
      !shown.length && s("text", { x: (LEFT + width) / 2, y: y(most * 0.68), "text-anchor": "middle" }, whyEmpty),
    );
    const entry = ({ name, value, colour }) =>
      h("span", { class: `key ${colour}` }, name, h("b", {}, (value(at) ?? null) === null ? "–" : format(value(at))));
    fill(legend, shown.map(entry));
  }

  const point = (offset) => {
    pointer = offset;
    draw();
  };
  plot.addEventListener("pointermove", (event) => point(event.offsetX));
  plot.addEventListener("pointerleave", () => point(null));
  return { element: card(title, h("div", { class: "chart" }, plot, legend)), draw };
}
