// The pages of gaps, rejects and breaks, as of the last commit.

import { get, post, read } from "./api.js";
import { ask, failure, reason } from "./dialog.js";
import { badge, button, card, code, empty, h, heading, link, pager, quiet, row, table } from "./dom.js";
import { duration, short, text } from "./format.js";
import { live, now } from "./live.js";

/** How many rows of `foldline_breaks` are read for what differs. */
const DETAILS = 1000;

const age = ({ since }) => (since ? duration(now() - since) : quiet("unknown"));

const subject = ({ aggregate, aggregate_id: id }) =>
  aggregate && id ? link(id, "timeline", { aggregate, id }) : (id ?? quiet("none"));

async function repair(name, body) {
  return `Recorded repair ${(await post(name, body)).repair}. A running pipeline applies it within seconds.`;
}

function skip({ aggregate, aggregate_id, missing_version: version }) {
  ask({
    title: `Skip version ${text(version)}`,
    text: `${aggregate} ${aggregate_id} passes it without a change of state. If that event comes later, it is a fork.`,
    fields: [reason()],
    confirm: "Skip",
    tone: "danger",
    submit: ({ reason }) => repair("skip", { aggregate, aggregate_id, version, reason }),
  });
}

function bars(ages) {
  const most = Math.max(1, ...ages.map((own) => own.count));
  const bar = ({ under_seconds: bound, count }, index) => {
    const column = h("div", { class: count ? "bar warn" : "bar" });
    column.style.height = `${(56 * count) / most}px`;
    const [from, to] = [ages[index - 1]?.under_seconds, bound].map((own) => own && duration(1000 * own));
    const label = from && to ? `${from} to ${to}` : to ? `under ${to}` : `over ${from}`;
    return h("div", {}, h("b", {}, short(count)), column, quiet(label));
  };
  return h("div", { class: "bars" }, ages.map(bar));
}

export async function gaps(parameters) {
  const page = await get("gaps", { after: parameters.after });
  const columns = [
    ["Age", age],
    ["Aggregate", (gap) => gap.aggregate],
    ["Id", subject],
    ["Waits for version", (gap) => text(gap.missing_version), "number"],
    ["", (gap) => row(button("Skip", () => skip(gap))), "actions"],
  ];
  return [
    heading("Gaps", "Aggregates that wait for a version, the oldest first. Their later events are parked."),
    page.total
      ? [card("By age", bars(page.ages)), card(null, table(columns, page.rows), pager("gaps", parameters, page))]
      : card(null, empty("No gaps", "No aggregate waits for a version.")),
  ];
}

function redrive(ids) {
  ask({
    title: ids ? `Redrive reject ${ids[0]}` : "Redrive all poison",
    text: "Poison is judged again from its original bytes, by the rules that run now. The new verdict replaces the old.",
    fields: [reason(false)],
    confirm: "Redrive",
    submit: ({ reason }) => repair("redrive", { ids, reason }),
  });
}

function dismiss({ id }) {
  ask({
    title: `Dismiss reject ${id}`,
    text: "It is resolved without being applied. Dismissed poison does not take its version, so later events need a skip too.",
    fields: [reason()],
    confirm: "Dismiss",
    tone: "danger",
    submit: ({ reason }) => repair("dismiss", { ids: [id], reason }),
  });
}

function correct({ id, raw }) {
  ask({
    title: "Deliver a corrected record",
    text: "The reject is resolved, and this record is delivered in its place.",
    fields: [
      ["Record", h("textarea", { name: "record", rows: 8, required: true, spellcheck: "false" }, raw)],
      reason(false),
    ],
    confirm: "Deliver",
    submit: ({ record, reason }) => repair("redrive", { ids: [id], record, reason }),
  });
}

const verdict = (reject) => badge(reject.reason, reject.resolved ? "" : "bad");

const remedies = (reject) =>
  reject.resolved
    ? [badge("resolved", "good")]
    : [
        reject.reason === "poison" && button("Redrive", () => redrive([reject.id])),
        button("Dismiss", () => dismiss(reject)),
      ];

async function oneReject(id) {
  const reject = await get("reject", { id });
  const facts = [
    ["Reason", verdict(reject)],
    ["Detail", reject.detail],
    ["Aggregate", [reject.aggregate, " ", subject(reject)]],
    ["Version", reject.version === null ? null : text(reject.version)],
    ["Event id", reject.event_id],
    ["Position", [reject.source, " ", code(reject.position)]],
    ["Resolution", reject.resolution],
  ];
  const canCorrect = !reject.resolved && !reject.is_cut;
  return [
    heading(
      `Reject ${id}`,
      link("All rejects", "rejects"),
      canCorrect && button("Correct", () => correct(reject)),
      remedies(reject),
    ),
    card(
      null,
      h(
        "dl",
        {},
        facts.map(([name, value]) => value && [h("dt", {}, name), h("dd", {}, value)]),
      ),
    ),
    card(
      ["Record", reject.is_cut && quiet("Only its start; foldline rejects --raw prints all")],
      h("pre", {}, reject.raw),
    ),
  ];
}

export async function rejects(parameters) {
  if (parameters.id) return oneReject(parameters.id);
  const page = await get("rejects", { after: parameters.after, all: parameters.all });
  const columns = [
    ["Reject", ({ id }) => link(code(id), "rejects", { id })],
    ["Reason", verdict],
    ["Aggregate", (reject) => reject.aggregate],
    ["Id", subject],
    ["Version", (reject) => reject.version !== null && text(reject.version), "number"],
    ["Detail", (reject) => reject.detail, "wide"],
    ["", (reject) => row(remedies(reject)), "actions"],
  ];
  return [
    heading(
      "Rejects",
      "Deliveries that could not be applied.",
      parameters.all ? link("Hide resolved", "rejects") : link("Show resolved", "rejects", { all: true }),
      live.status.unresolved_rejects > 0 && button("Redrive all poison", () => redrive(), "primary"),
    ),
    card(
      null,
      page.total
        ? [table(columns, page.rows), pager("rejects", parameters, page)]
        : empty("No rejects", "Nothing is left to mend."),
    ),
  ];
}

export async function breaks(parameters) {
  const page = await get("breaks", { after: parameters.after });
  const details =
    page.total &&
    live.flow.tables &&
    (await read("tables/foldline_breaks", { limit: DETAILS }).catch((error) => error));
  const differences = Map.groupBy(details?.rows ?? [], ({ name, key }) => JSON.stringify([name, key]));
  const rows = page.rows.flatMap((own) =>
    (differences.get(JSON.stringify([own.name, own.key])) ?? [{}]).map((difference) => ({ ...difference, ...own })),
  );
  const value = (name) => (own) => own.kind && (own[name] === null ? quiet("none") : code(own[name]));
  const columns = [
    ["Reconciliation", (own) => own.name],
    ["Key", (own) => own.key],
    ["Age", age],
    ["State", (own) => (own.alarm ? badge("alarm", "bad") : badge("in grace", "warn"))],
  ];
  const more = [
    // The table is ahead of the last commit.
    ["Kind", (own) => own.kind ?? (!details.next && quiet("healed since"))],
    ["Column", (own) => own.column_name],
    ["Expected", value("expected")],
    ["Actual", value("actual")],
  ];
  const where = live.flow.tables ? "" : " What differs is in the table foldline_breaks of the sinks.";
  return [
    heading("Breaks", `Keys on which a reconciliation's two sides differ.${where}`),
    details instanceof Error && failure(details),
    card(
      null,
      page.total
        ? [table(details?.rows ? [...columns, ...more] : columns, rows), pager("breaks", parameters, page)]
        : empty("No breaks", "No reconciliation has found a difference."),
    ),
  ];
}
