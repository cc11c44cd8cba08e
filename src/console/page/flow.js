// The dataflow as a picture, with what each part is doing now.

import { fill, h, place, s } from "./dom.js";
import { count, duration, perSecond, short } from "./format.js";
import { HEIGHT, WIDTH, layout } from "./layout.js";
import { live, metric, now } from "./live.js";

const NAME_LETTERS = 19;
/** How far a command's edge is from the middle of a box, where the data goes. */
const ASIDE = 13;
/** What the page and the card take of the width. */
const PADDING = 100;

const named = (list, name) => list.find((own) => own.name === name);

/** What a node says of itself, its rate, and a tone if something is wrong. */
function reading({ kind, name, detail, table }, graph) {
  const { status, rates } = live;
  const isFailing = status.troubles.some((own) => own.subject.includes(`\`${name}\``));
  const [rows, rate] = [named(status.tables, table)?.rows, rates.tables.get(table)];
  const plain = { text: rows === undefined ? detail : `${short(rows)} ${rows === 1 ? "row" : "rows"}`, rate };
  switch (kind) {
    case "source": {
      const behind = named(status.sources, name)?.events;
      // Deliveries are counted for all sources together.
      const isOnly = graph.nodes.filter((own) => own.kind === kind).length === 1;
      const text = behind ? `${detail}, ${short(behind)} behind` : detail;
      return { text, rate: isOnly ? rates.deliveries : null, tone: isFailing && "bad" };
    }
    case "sink": {
      const { since, is_shed } = named(status.sinks, name) ?? {};
      const text = is_shed ? "shed" : since ? `${duration(now() - since)} behind` : detail;
      return { text, tone: isFailing ? "bad" : is_shed && "warn" };
    }
    case "reconciliation": {
      const { count: open, alarms } = named(status.breaks, name) ?? {};
      return { text: open ? count(open, "break") : "no breaks", tone: alarms ? "bad" : open > 0 && "warn" };
    }
    case "saga":
    case "reaction": {
      const parked = metric("sagas_stuck", name);
      return parked ? { text: `${short(parked)} parked`, rate, tone: "warn" } : plain;
    }
    default:
      return { ...plain, tone: isFailing && "bad" };
  }
}

function target({ kind, name, table }) {
  if (kind === "reconciliation") return place("breaks");
  if (kind === "saga" || kind === "reaction") return place("sagas", { saga: name });
  if (named(live.flow.tables ?? [], table)) return place("tables", { table });
  return kind === "aggregate" && place("timeline", { aggregate: name });
}

function curve(boxes, aside) {
  const y = (box) => box.y + (box.height === HEIGHT ? aside : 0);
  const parts = boxes.slice(1).map((box, index) => {
    const middle = (boxes[index].x + WIDTH + box.x) / 2;
    return `C${middle} ${y(boxes[index])} ${middle} ${y(box)} ${box.x} ${y(box)}`;
  });
  return `M${boxes[0].x + WIDTH} ${y(boxes[0])}${parts.join(`h${WIDTH}`)}`;
}

export function picture(graph) {
  const { boxes, routes, width, height } = layout(graph, document.querySelector("main").clientWidth - PADDING);
  const edges = [...graph.edges, ...graph.commands].map(([from, to], index) => {
    const isCommand = index >= graph.edges.length;
    const d = curve(routes[index], isCommand ? ASIDE : 0);
    const end = isCommand && { [boxes[from].x < boxes[to].x ? "marker-end" : "marker-start"]: "url(#arrow)" };
    const paths = [s("path", { d, ...end }), !isCommand && s("path", { d, class: "pulse" })];
    return { from, to, element: s("g", { class: isCommand ? "edge command" : "edge" }, paths) };
  });
  const light = (node) => () =>
    edges.forEach(({ from, to, element }) => element.classList.toggle("lit", node === from || node === to));
  const nodes = graph.nodes.map((node, index) => {
    const name = node.name.length > NAME_LETTERS ? `${node.name.slice(0, NAME_LETTERS - 1)}…` : node.name;
    const text = s("text", { class: "reading", x: 14, y: 45 });
    const rate = s("text", { class: "rate", x: WIDTH - 10, y: 45 });
    const group = s(
      "g",
      { transform: `translate(${boxes[index].x} ${boxes[index].y - HEIGHT / 2})` },
      s("title", {}, `${node.kind} ${node.name}`),
      s("rect", { class: "box", width: WIDTH, height: HEIGHT, rx: 8 }),
      s("rect", { class: "stripe", x: 5, y: 8, width: 3, height: HEIGHT - 16, rx: 1.5 }),
      s("text", { class: "kind", x: 14, y: 15 }, node.kind),
      s("text", { class: "name", x: 14, y: 31 }, name),
      text,
      rate,
    );
    const attributes = { href: target(node), onpointerenter: light(index), onpointerleave: light(null) };
    return { element: s("a", attributes, group), text, rate };
  });
  const arrow = s(
    "marker",
    {
      id: "arrow",
      viewBox: "0 0 8 8",
      refX: 8,
      refY: 4,
      markerWidth: 6,
      markerHeight: 6,
      orient: "auto-start-reverse",
    },
    s("path", { d: "M0 0L8 4L0 8Z" }),
  );
  const parts = [...edges, ...nodes].map((own) => own.element);
  const element = s("svg", { viewBox: `0 0 ${width} ${height}`, "aria-label": "The dataflow" }, arrow, parts);
  Object.assign(element.style, { maxWidth: `${width}px`, minWidth: `${0.7 * width}px` });

  function draw() {
    const readings = graph.nodes.map((node) => reading(node, graph));
    readings.forEach(({ text, rate, tone }, index) => {
      nodes[index].element.setAttribute("class", `node ${graph.nodes[index].kind} ${tone || ""}`);
      fill(nodes[index].text, text);
      fill(nodes[index].rate, rate > 0 && perSecond(rate));
    });
    for (const { from, to, element } of edges) {
      const rates = [from, to].map((node) => readings[node].rate ?? null).filter((rate) => rate !== null);
      element.classList.toggle("busy", rates.length > 0 && rates.every((rate) => rate > 0));
    }
  }
  return { element: h("div", { class: "flow scroll" }, element), draw };
}
