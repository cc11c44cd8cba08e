// What the process says of itself, once a second, and the rates that follow from that.

import { get, read, request } from "./api.js";

const PAUSE_MILLISECONDS = 1000;
const KEPT_MILLISECONDS = 600_000;
/** Rates and quantiles are over this many pauses. */
const WINDOW = 4;
/** The plan is read again after this many samples, since another generation may have come to serve. */
const FLOW_SAMPLES = 10;

const events = new EventTarget();
let skew = 0;

/** `points` has what the charts show, the oldest first. `failure` is set while the process does not answer. */
export const live = { flow: null, status: null, metrics: [], rates: null, points: [], failure: null };

/** By the process's clock. */
export const now = () => Date.now() + skew;

/** Calls `listener` after each sample, until `signal` ends that. */
export const onSample = (listener, signal) => events.addEventListener("sample", listener, { signal });

export const total = (list, value) => list.reduce((sum, own) => sum + value(own), 0);

export async function loadFlow() {
  live.flow = await get("flow");
  skew = live.flow.now - Date.now();
}

function parse(text) {
  return [...text.matchAll(/^foldline_(\w+)\{(.*)\} (\S+)$/gm)].map(([, name, labels, value]) => {
    const pairs = [...labels.matchAll(/(\w+)="([^"]*)"/g)].map((own) => own.slice(1));
    return { name, labels: Object.fromEntries(pairs), value: Number(value) };
  });
}

const series = (metrics, name) => metrics.filter((own) => own.name === name);

/** The sum of a metric's series, or of those of one saga. It is null if the process has none. */
export function metric(name, saga, metrics = live.metrics) {
  const found = series(metrics, name).filter((own) => !saga || own.labels.saga === saga);
  return found.length ? total(found, (own) => own.value) : null;
}

/** In milliseconds, of what a histogram has counted between two samples. It interpolates as Prometheus does. */
function quantile(name, share, samples) {
  const [before, after] = samples.map((own) => series(own.metrics, `${name}_bucket`));
  const counts = after.map((bucket, index) => bucket.value - (before[index]?.value ?? 0));
  const wanted = share * counts.at(-1);
  if (!(wanted > 0)) return null;
  const index = counts.findIndex((own) => own >= wanted);
  const [low, high] = [index - 1, index].map((own) => 1000 * Number(after[own]?.labels.le ?? 0));
  const below = counts[index - 1] ?? 0;
  return Number.isNaN(high) ? low : low + ((high - low) * (wanted - below)) / (counts[index] - below);
}

function rates(samples) {
  const seconds = (samples[1].time - samples[0].time) / 1000;
  const rate = (value) => {
    const [before, after] = samples.map(value);
    return after === null ? null : Math.max(after - (before ?? after), 0) / (seconds || 1);
  };
  const counter = (name) => rate((own) => metric(`${name}_total`, null, own.metrics));
  const changes = (name) => rate((own) => own.status.tables.find((table) => table.name === name)?.changes ?? null);
  return {
    deliveries: counter("deliveries"),
    applied: counter("applied"),
    commands: counter("commands"),
    reads: counter("reads"),
    tables: new Map(samples[1].status.tables.map(({ name }) => [name, changes(name)])),
    p50: quantile("event_to_table_seconds", 0.5, samples),
    p99: quantile("event_to_table_seconds", 0.99, samples),
    commit: quantile("commit_seconds", 0.99, samples),
  };
}

const recent = [];

async function sample() {
  const [status, text] = await Promise.all([read("status"), request("metrics")]);
  const [time, metrics] = [now(), parse(text)];
  recent.push({ time, status, metrics });
  recent.splice(0, recent.length - WINDOW - 1);
  Object.assign(live, { status, metrics, rates: rates([recent[0], recent.at(-1)]) });
  if (recent.length > 1) live.points.push({ time, sources: status.sources, sinks: status.sinks, ...live.rates });
  live.points = live.points.filter((point) => point.time > time - KEPT_MILLISECONDS);
}

async function follow(round) {
  if (!document.hidden) {
    live.failure = await sample().then(
      () => null,
      (error) => error,
    );
    if (!live.failure && round % FLOW_SAMPLES === 0) loadFlow().catch(() => {});
    events.dispatchEvent(new Event("sample"));
  }
  setTimeout(follow, PAUSE_MILLISECONDS, round + 1);
}

export async function start() {
  await loadFlow();
  await sample();
  setTimeout(follow, PAUSE_MILLISECONDS, 1);
}
