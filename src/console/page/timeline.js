// One aggregate's events, and its state after any of them.

import { get, segments } from "./api.js";
import { failure } from "./dialog.js";
import { card, code, empty, fill, h, heading, link, notice, quiet, search, select, table } from "./dom.js";
import { text, time } from "./format.js";
import { live } from "./live.js";

/** How many events before the version that is asked for are shown with it. A page has twice as many. */
const BEFORE = 50;

function state(event, earlier) {
  const value = ([name, value]) => {
    const before = earlier && text(earlier.state[name]);
    const isChanged = earlier && before !== text(value);
    return [h("code", { class: isChanged && "changed" }, text(value)), isChanged && quiet(` was ${before}`)];
  };
  return table(
    [
      ["Column", (own) => own[0]],
      ["Value", value, "wide"],
    ],
    Object.entries(event.state),
  );
}

function findings({ gap, rejects }) {
  const reject = ({ id, reason, version, detail, resolved }) =>
    !resolved &&
    notice("bad", link(`Version ${text(version)} is rejected as ${reason}`, "rejects", { id }), `: ${detail}`);
  const waits =
    gap && notice("warn", `It waits for version ${text(gap.missing_version)}, with ${text(gap.parked)} parked.`);
  return [waits, rejects.map(reject)];
}

async function story({ aggregate, id, version }) {
  const after = version && String(BigInt(version) - BigInt(BEFORE) - 1n);
  const history = await get(`history/${segments([aggregate, id])}`, { after });
  const { events, next } = history;
  if (!events.length)
    return [findings(history), card(null, empty("No event", "None has been applied near that version."))];

  const [title, shown] = [h("span"), h("div")];
  const choose = (index) => {
    fill(title, `State at version ${text(events[index].version)}`);
    fill(shown, state(events[index], events[index - 1]));
    items.forEach((item, own) => (item.ariaCurrent = own === index ? "true" : null));
    slider.value = index;
  };
  const item = (event, index) =>
    h(
      "button",
      { type: "button", onclick: () => choose(index) },
      h("span", { class: "version" }, text(event.version)),
      h("strong", {}, event.event_type),
      quiet([event.actor, event.occurred_at && time(event.occurred_at)].filter(Boolean).join(" · ")),
      code(text(event.payload)),
    );
  const oninput = () => choose(slider.valueAsNumber);
  const slider = h("input", { type: "range", max: events.length - 1, "aria-label": "Version", oninput });
  const items = events.map(item);
  choose(
    Math.max(
      0,
      events.findLastIndex((event) => !version || BigInt(text(event.version)) <= BigInt(version)),
    ),
  );

  const around = (label, own) => link(label, "timeline", { aggregate, id, version: own });
  const first = BigInt(text(events[0].version));
  const more = [
    version && first > 1n && first === BigInt(after) + 1n && around("Earlier events", first - 1n),
    next !== null && around("Later events", BigInt(text(next)) + 1n),
  ];
  const list = [h("div", { class: "events" }, items), more.some(Boolean) && h("div", { class: "pager" }, more)];
  return [findings(history), h("div", { class: "halves" }, card("Events", list), card([title, slider], shown))];
}

export async function timeline(parameters) {
  const names = live.flow.graph.nodes
    .filter((own) => ["aggregate", "saga", "reaction"].includes(own.kind))
    .map((own) => own.name);
  const finder = search(
    "timeline",
    {},
    "Show",
    select("aggregate", names, parameters.aggregate),
    h("input", { name: "id", value: parameters.id, placeholder: "id", "aria-label": "id", required: true }),
    h("input", {
      name: "version",
      value: parameters.version,
      placeholder: "version",
      "aria-label": "version",
      pattern: "-?\\d+",
      size: 7,
    }),
  );
  return [
    heading("Timeline", "One aggregate's events, each with the state after it.", finder),
    parameters.id
      ? await story(parameters).catch(failure)
      : card(null, empty("Which aggregate?", "Give its id above.")),
  ];
}
