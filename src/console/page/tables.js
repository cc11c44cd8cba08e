// The rows of the tables that the process serves.

import { read, segments } from "./api.js";
import { failure } from "./dialog.js";
import { badge, button, card, code, empty, h, heading, link, pager, place, quiet, search, table } from "./dom.js";
import { text } from "./format.js";
import { live } from "./live.js";

const NUMBERS = /^(tinyint|smallint|int|bigint|decimal|double|float|real)[^[]*$/i;

const isFinding = ({ name }) => name.startsWith("foldline_");

async function rows(chosen, parameters) {
  const given = chosen.key.map((_, index) => parameters[`key${index}`]);
  const prefix = given.slice(0, [...given, undefined].indexOf(undefined));
  const answer = await read(`tables/${segments([chosen.name, ...prefix])}`, { after: parameters.after });
  const page = { rows: answer.rows ?? [answer.row], next: answer.next };
  const aggregate = live.flow.graph.nodes.find(
    (own) => own.table === chosen.name && ["aggregate", "saga", "reaction"].includes(own.kind),
  );
  const column = ({ name, type }) => {
    const show = ({ [name]: value }) => {
      if (value === null) return quiet("null");
      return aggregate && name === "aggregate_id"
        ? link(value, "timeline", { aggregate: aggregate.name, id: value })
        : text(value);
    };
    return [[name, h("small", {}, type)], show, NUMBERS.test(type) ? "data number" : "data"];
  };
  return card(
    [chosen.name, quiet(`As of position ${text(answer.as_of_seq)} `, answer.stale && badge("stale", "warn"))],
    page.rows.length
      ? [table(chosen.columns.map(column), page.rows), pager("tables", parameters, page)]
      : empty("No rows"),
  );
}

export async function tables(parameters, { redraw }) {
  const [all, title] = [live.flow.tables, ["Tables", "What this process serves, in the order of each table's key."]];
  if (!all) {
    const why = ["This process keeps no tables in memory. They need ", code("foldline serve"), " with the role query."];
    return [heading(...title), card(null, empty("No tables here", why))];
  }
  const sorted = all.toSorted((left, right) => isFinding(left) - isFinding(right));
  const chosen = sorted.find((own) => own.name === parameters.table) ?? sorted[0];
  const tab = ({ name }) =>
    h("a", { href: place("tables", { table: name }), "aria-current": name === chosen.name && "true" }, name);
  const input = (column, index) => {
    const label = chosen.columns[column].name;
    return h("input", {
      name: `key${index}`,
      value: parameters[`key${index}`],
      placeholder: label,
      "aria-label": label,
    });
  };
  const finder = chosen.key.length > 0 && search("tables", { table: chosen.name }, "Find", chosen.key.map(input));
  return [
    heading(...title, finder, button("Refresh", redraw)),
    h("div", { class: "tabs" }, sorted.map(tab)),
    await rows(chosen, parameters).catch(failure),
  ];
}
