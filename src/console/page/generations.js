// The generations, a comparison of two, and the switches between them.

import { get, post } from "./api.js";
import { ask, failure } from "./dialog.js";
import { badge, button, card, code, empty, fill, h, heading, notice, quiet, row, table } from "./dom.js";
import { bytes, count, time } from "./format.js";
import { loadFlow, total } from "./live.js";

const TONES = { serving: "good", building: "warn", candidate: "info" };

const namesField = (label, names = []) => [
  label,
  h("textarea", { name: "names", rows: 5, spellcheck: "false" }, names.join("\n")),
];

/** Asks, and then sends the switch with the names that were typed. */
async function change(action, generation, question, redraw) {
  const submit = async ({ names }) => {
    const accept = names
      .split("\n")
      .map((name) => name.trim())
      .filter(Boolean);
    return `${(await post(action, { generation, accept })).serving} serves now. A running projector takes it over.`;
  };
  if (await ask({ ...question, submit })) loadFlow().finally(redraw);
}

function totals({ measures }) {
  const line = ({ name, serving, candidate }) =>
    serving === candidate
      ? h("div", {}, quiet(`${name} ${serving}`))
      : h("div", { class: "changed" }, `${name} ${serving ?? "none"} → ${candidate ?? "none"}`);
  return measures.map(line);
}

function comparison(diff, redraw) {
  const accepted = new Set();
  const box = (name) => {
    const onchange = ({ target }) => (target.checked ? accepted.add(name) : accepted.delete(name));
    return h("label", { class: "check" }, h("input", { type: "checkbox", onchange }), code(name));
  };
  const obstacles = diff.obstacles.flatMap(({ kind, count, first }) =>
    count > first.length ? [...first, { name: `${kind}:*`, detail: `All ${count} of this kind` }] : first,
  );
  const promote = () => {
    const question = {
      title: `Promote ${diff.candidate}`,
      text: `It is compared with ${diff.serving} again, and serves only if each obstacle is accepted.`,
      fields: [namesField("Names to accept, one on each line. A last * stands for any text", [...accepted])],
      confirm: "Promote",
    };
    change("promote", diff.candidate, question, redraw);
  };
  const rows = (name) => (own) => (own[name] ? h("span", { class: "changed" }, own[name]) : quiet("0"));
  const columns = [
    ["Table", (own) => own.name],
    ...["Missing", "Extra", "Changed"].map((title) => [title, rows(title.toLowerCase()), "number"]),
    ["Totals", totals, "wide"],
  ];
  return [
    card(
      [
        `${diff.candidate} against ${diff.serving}: ${count(
          total(diff.obstacles, (own) => own.count),
          "obstacle",
        )}`,
        quiet(`At epoch ${diff.epoch}`),
      ],
      obstacles.length
        ? table(
            [
              ["Accept", (own) => box(own.name)],
              ["Detail", (own) => own.detail, "wide"],
            ],
            obstacles,
          )
        : empty("Nothing differs", "The candidate has the same rows, and no findings."),
      h(
        "div",
        { class: "pager" },
        quiet(`The evidence is in ${diff.evidence}`),
        button(`Promote ${diff.candidate}`, promote, "primary"),
      ),
    ),
    card("Tables", table(columns, diff.tables)),
  ];
}

export async function generations(_, { redraw }) {
  const { generations, switches } = await get("generations");
  const outcome = h("div", { class: "stack" });
  const compare = async ({ name }) => {
    fill(outcome, notice("info", `Comparing ${name} with the generation that serves, row for row…`));
    fill(outcome, await post("diff", { generation: name }).then((diff) => comparison(diff, redraw), failure));
  };
  const rollBack = ({ name }) => {
    const question = {
      title: `Roll ${name} back`,
      text: "The generation that served before the last promotion catches up by its own rules, and serves again.",
      fields: [namesField("Lost files to accept, if any, as in input:SOURCE/FILE")],
      confirm: "Roll back",
      tone: "danger",
    };
    change("rollback", name, question, redraw);
  };
  const promotions = total(switches, (own) => (own.evidence ? 1 : -1));
  const action = (own) =>
    own.standing === "serving"
      ? promotions > 0 && button("Roll back", () => rollBack(own))
      : own.standing !== "building" && button("Compare", () => compare(own));
  const open = ({ findings }) =>
    findings.gaps + findings.unresolved_rejects + findings.errors + total(findings.breaks, (own) => own.count);
  const columns = [
    ["Name", (own) => h("strong", {}, own.name)],
    ["Standing", (own) => badge(own.standing, TONES[own.standing])],
    ["Deliveries", (own) => own.counts.deliveries.toLocaleString("en"), "number"],
    ["Findings", open, "number"],
    ["Size", (own) => bytes(own.bytes), "number"],
    ["Last commit", (own) => own.committed_at > 0 && time(own.committed_at)],
    ["", (own) => row(action(own)), "actions"],
  ];
  const history = [
    ["Time", (own) => time(own.at)],
    ["Switch", (own) => `${own.evidence ? "Promotion" : "Rollback"}, ${own.from} → ${own.to}`],
    ["Accepted", (own) => own.accepted.map((name) => h("div", {}, code(name))), "wide"],
  ];
  return [
    heading("Generations", ["Builds of the tables, side by side. ", code("foldline rebuild"), " makes a candidate."]),
    card(null, generations.length ? table(columns, generations) : empty("No checkpoint yet")),
    outcome,
    switches.length > 0 && card("Switches", table(history, switches.toReversed())),
  ];
}
