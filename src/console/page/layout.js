// Puts a graph into columns, from its sources on the left to its sinks on the right.

export const [WIDTH, HEIGHT] = [172, 54];
const [DOWN, LANE, MARGIN] = [12, 6, 6];
/** The least and the most room between two columns. */
const ACROSS = [56, 220];
const SWEEPS = 4;

function ranks(nodes, edges) {
  const known = [];
  const rank = (node) => {
    if (known[node] === undefined) {
      // Sagas can set one another off in a circle.
      known[node] = 0;
      known[node] = Math.max(0, ...edges.filter((edge) => edge[1] === node).map((edge) => rank(edge[0]) + 1));
    }
    return known[node];
  };
  const last = Math.max(...nodes.keys().map(rank));
  const late = known.map((own, node) => (["sink", "reconciliation"].includes(nodes[node].kind) ? last : own));
  const readers = (node) => edges.filter((edge) => edge[0] === node).map((edge) => late[edge[1]] - 1);
  return late.map((own, node) => (nodes[node].kind === "reference" ? Math.min(last, ...readers(node)) : own));
}

function stack(column) {
  let y = -column.reduce((sum, box) => sum + box.height + DOWN, -DOWN) / 2;
  for (const box of column) {
    box.y = y + box.height / 2;
    y += box.height + DOWN;
  }
}

/** Moves each box towards its neighbours on one side, so that few edges cross. */
function order(column, side) {
  const pull = (box) => (box[side].length ? box[side].reduce((sum, own) => sum + own.y, 0) / box[side].length : box.y);
  stack(column.sort((left, right) => pull(left) - pull(right)));
}

/**
 * Gives a box for each node, with its left edge and its middle, and for each edge the boxes that it passes from left
 * to right. Edges that skip a column go through it in a lane, one for each node that they leave. The columns
 * spread over `room`.
 */
export function layout({ nodes, edges, commands }, room) {
  const [columns, lanes] = [[], new Map()];
  const rank = ranks(nodes, [...edges, ...commands.filter((edge) => nodes[edge[1]].kind === "provider")]);
  const last = Math.max(...rank);
  const across = Math.min(Math.max((room - WIDTH - 2 * MARGIN) / (last || 1) - WIDTH, ACROSS[0]), ACROSS[1]);
  const add = (column, height) => {
    const box = { x: MARGIN + column * (WIDTH + across), y: 0, height, before: [], after: [] };
    (columns[column] ??= []).push(box);
    return box;
  };
  const boxes = rank.map((column) => add(column, HEIGHT));
  const route = (edge) => {
    const [left, right] = edge.toSorted((one, other) => rank[one] - rank[other]);
    const passed = [boxes[left]];
    for (let column = rank[left] + 1; column < rank[right]; column++) {
      const key = `${left} ${column}`;
      passed.push(lanes.get(key) ?? lanes.set(key, add(column, LANE)).get(key));
    }
    passed.push(boxes[right]);
    passed.slice(1).forEach((box, index) => {
      box.before.push(passed[index]);
      passed[index].after.push(box);
    });
    return passed;
  };
  const routes = [...edges, ...commands].map(route);
  columns.forEach(stack);
  for (let sweep = 0; sweep < SWEEPS; sweep++) {
    columns.toReversed().forEach((column) => column && order(column, "after"));
    columns.forEach((column) => order(column, "before"));
  }
  const half = MARGIN + Math.max(...columns.flat().map((box) => box.y + box.height / 2));
  columns.flat().forEach((box) => (box.y += half));
  return { boxes, routes, width: last * (WIDTH + across) + WIDTH + 2 * MARGIN, height: 2 * half };
}
