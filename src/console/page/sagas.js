// The open sagas and reactions, and the events of one.

import { get, post } from "./api.js";
import { ask, reason } from "./dialog.js";
import {
  badge,
  button,
  card,
  code,
  empty,
  h,
  heading,
  link,
  pager,
  place,
  prose,
  quiet,
  row,
  select,
  table,
} from "./dom.js";
import { duration, text, time } from "./format.js";
import { live, now } from "./live.js";

const TONES = { parked: "bad", compensating: "warn", held: "warn", running: "info", completed: "good" };

const status = (name) => badge(name, TONES[name]);

function remedies({ saga, id }, redraw) {
  const retry = () => ({
    title: `Retry ${saga} ${id}`,
    text: "Its step gets its attempts anew, under the same operation id.",
    confirm: "Retry",
    submit: () => post("retry", { saga, ids: [id] }).then(() => "A runner will try it again."),
  });
  const resolve = () => ({
    title: `Resolve ${saga} ${id}`,
    text: "If its step has succeeded, it goes on. If that has failed, it turns back. Closed, it ends as it is.",
    fields: [
      ["Outcome", select("outcome", ["succeeded", "failed", "closed"])],
      ["The step's result as JSON, if it has succeeded and declares one", h("input", { name: "result" })],
      reason(),
    ],
    confirm: "Resolve",
    tone: "danger",
    submit: ({ outcome, result, reason }) =>
      post("resolve", { saga, id, outcome, result: result || null, reason }).then(
        () => `It is resolved as ${outcome}.`,
      ),
  });
  const offer = (label, question) => button(label, async () => (await ask(question())) && redraw());
  return [offer("Retry", retry), offer("Resolve", resolve)];
}

async function oneSaga({ saga, id }, redraw) {
  const { events } = await get("saga", { saga, id });
  const standing = events.findLast((event) => event.payload.status)?.payload.status;
  const particulars = ({ payload }) =>
    Object.entries(payload)
      .filter(([name, value]) => value !== null && name !== "status" && name !== "step")
      .map(([name, value]) => h("div", {}, quiet(`${name} `), code(text(value))));
  const columns = [
    ["", (event) => quiet(event.version), "number"],
    ["Event", (event) => h("strong", {}, event.event_type)],
    ["Step", (event) => event.payload.step],
    ["Time", (event) => time(event.occurred_at)],
    ["Actor", (event) => event.actor],
    ["Particulars", particulars, "wide"],
  ];
  const tools = [standing && status(standing), standing === "parked" && remedies({ saga, id }, redraw)];
  return [heading(`${saga} ${id}`, link("All open sagas", "sagas"), tools), card(null, table(columns, events))];
}

export async function sagas(parameters, { redraw }) {
  const title = ["Sagas", "Open sagas and reactions: the parked ones first, and then the oldest."];
  if (!live.flow.graph.nodes.some(({ kind }) => kind === "saga" || kind === "reaction")) {
    return [heading(...title), card(null, empty("No sagas", "This pipeline declares no saga or reaction."))];
  }
  if (parameters.id) return oneSaga(parameters, redraw);
  const { open, counts, sagas } = await get("sagas", { saga: parameters.saga, status: parameters.status });
  const filter = (label, status) =>
    h(
      "a",
      { href: place("sagas", { ...parameters, status }), "aria-current": status === parameters.status && "true" },
      label,
    );
  const filters = Object.entries(counts).map(([name, number]) =>
    filter([name, number > 0 && h("b", {}, number)], name),
  );
  const columns = [
    ["Saga", (own) => own.saga],
    ["Id", ({ saga, id }) => link(id, "sagas", { saga, id })],
    ["Status", (own) => status(own.status)],
    ["Step", (own) => own.step],
    ["For", (own) => duration(now() - Date.parse(own.since))],
    ["Reason", (own) => own.reason && prose(own.reason), "wide"],
    ["", (own) => row(own.status === "parked" && remedies(own, redraw)), "actions"],
  ];
  return [
    heading(...title, parameters.saga && link(`Not only ${parameters.saga}`, "sagas"), button("Refresh", redraw)),
    h("div", { class: "tabs" }, filter("all", undefined), filters),
    card(
      null,
      open ? [table(columns, sagas), pager("sagas", {}, { rows: sagas, total: open })] : empty("None is open"),
    ),
  ];
}
