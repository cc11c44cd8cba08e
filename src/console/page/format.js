// Numbers, times and values as text.

const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const UNITS = [
  [86_400_000, "d"],
  [3_600_000, "h"],
  [60_000, "min"],
  [1000, "s"],
];

export const short = (number) => SHORT.format(number < 10 ? Math.round(number * 10) / 10 : number);

export const perSecond = (rate) => `${short(rate)}/s`;

export const count = (number, one, many = `${one}s`) => `${number.toLocaleString("en")} ${number === 1 ? one : many}`;

export function duration(milliseconds) {
  const [size, unit] = UNITS.find((own) => milliseconds >= own[0]) ?? [1, "ms"];
  const number = Math.max(milliseconds, 0) / size;
  return `${short(number < 10 ? number : Math.round(number))} ${unit}`;
}

export const bytes = (number) => (number < 2 ** 20 ? `${short(number / 1024)} KiB` : `${short(number / 2 ** 20)} MiB`);

/** Of milliseconds since 1970, or of ISO 8601. */
export function time(value) {
  const date = new Date(value);
  return Number.isNaN(date.getTime()) ? String(value) : `${date.toISOString().slice(0, 19).replace("T", " ")} UTC`;
}

/** A value of a table. Numbers have all their digits. */
export const text = (value) => (typeof value === "string" ? value : JSON.stringify(value ?? null));
