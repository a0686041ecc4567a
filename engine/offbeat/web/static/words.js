// Numbers, times and alerts as a person would say them. Times are seconds since 1970.

import { h } from "./dom.js";

const POINTS = "N NNE NE ENE E ESE SE SSE S SSW SW WSW W WNW NW NNW".split(" ");
const FAULTS = { stuck: "is stuck", silent: "has gone silent" };
const format = (options) => new Intl.DateTimeFormat(undefined, { hourCycle: "h23", ...options });
const [DATE, DAY, CLOCK] = [{ dateStyle: "medium", timeStyle: "short" }, { dateStyle: "medium" }, { timeStyle: "short" }].map(format);
const WEEKDAY = format({ weekday: "short", hour: "2-digit", minute: "2-digit" });

export const wrap = (angle, turn) => ((angle % turn) + turn) % turn;
export const arc = (from, to, turn) => (to - from >= turn ? turn : wrap(to - from, turn));
export const compass = (degrees) => POINTS[Math.round(wrap(degrees, 360) / 22.5) % 16];
export const place = ({ ward, bed }) => [ward, bed && (/^bed/i.test(bed) ? bed : `bed ${bed}`)].filter(Boolean).join(", ");

// Significant digits, and the most decimals.
export const AS_READ = [4, 12];

/** Enough to tell an interval's ends apart. */
function precision(lower, upper) {
  const [size, width] = [Math.max(Math.abs(lower), Math.abs(upper)), upper - lower].map((own) => Math.floor(Math.log10(own)));
  return upper > lower ? [Math.min(Math.max(size - width + 1, 3), 6), Math.min(Math.max(2 - size, 4), 12)] : [];
}

export function number(value, digits = 3, decimals = 4) {
  if (value === null || value === undefined) return "–";
  const whole = Math.abs(value) >= 10 ** (digits - 1);
  const rounding = whole ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits, maximumFractionDigits: decimals, roundingPriority: "lessPrecision" };
  return value.toLocaleString("en", { ...rounding, signDisplay: "negative" });
}

/** With its unit, or as a compass point. */
export function quantity(value, { unit, turn }, digits = []) {
  if (turn === 360) return `${compass(value)} (${Math.round(wrap(value, 360))}°)`;
  return number(value, ...digits) + (unit ? `\u00a0${unit}` : "");
}

/** A forecast's value, and its range. */
export function estimate(value, lower, upper, variable) {
  const digits = precision(lower, upper), { turn } = variable;
  const ends = turn === 360 ? `${compass(lower)} round to ${compass(upper)}` : `${number(lower, ...digits)} to ${number(upper, ...digits)}`;
  return [quantity(value, variable, digits), turn && arc(lower, upper, turn) > 0.75 * turn ? "could be any direction" : `likely ${ends}`];
}

export function percent(share) {
  return share === null ? "–" : `${Math.round(100 * share)}%`;
}

/** A forecast is never certain, so it is not rounded to look so. */
export function chance(share) {
  return share < 0.01 ? "under 1%" : share > 0.99 ? "over 99%" : percent(share);
}

export function span(seconds) {
  if (seconds === null || seconds === undefined) return "–";
  const units = [["days", 86400, 2], ["h", 3600, seconds % 3600 ? 2 : 1], ["min", 60, 1], ["s", 1, 1]];
  const [unit, size] = units.find(([, size, least]) => seconds >= least * size) ?? ["ms", 0.001];
  return `${number(seconds / size, unit === "h" ? 2 : 1)}\u00a0${unit}`;
}

export function ago(seconds) {
  return seconds < 1 ? "just now" : `${span(seconds)} ago`;
}

export function when(seconds) {
  return seconds ? DATE.format(1000 * seconds) : "at the start";
}

/** With as much of the date as it takes to tell it from today's. */
export function clock(seconds, now) {
  const today = DAY.format(1000 * seconds) === DAY.format(1000 * now);
  return (today ? CLOCK : Math.abs(seconds - now) < 3 * 86400 ? WEEKDAY : DATE).format(1000 * seconds);
}

export function alertBadge(alert) {
  if (!alert.rule) return h("span.badge.warn", `◆ ${alert.variable ?? "it"} ${FAULTS[alert.kind] ?? "looks faulty"}`);
  const severity = alert.severity ?? "warning";
  if (alert.historic) return h("span.badge.soft", `△ historic: ${alert.rule}`);
  return h(`span.badge.${severity === "info" ? "line" : "bad"}`, `▲ ${severity}: ${alert.rule}`);
}

/** A silence's own description says how long it had lasted at its last message, which the page would soon outdate. */
export function present(alert) {
  if (alert.kind !== "silence") return alert.description;
  return alert.variable ? `Readings of ${alert.variable} have stopped.` : "Its readings have stopped.";
}

/** What an open alert rests on now, and since when. */
export function reason(alert, now) {
  const crossing = alert.cause === "forecast" && alert.crossing_at ? ` Likeliest by about ${clock(alert.crossing_at, now)}.` : "";
  return [alertBadge(alert), ` ${present(alert)}${crossing} `, h("span.soft", `Since ${clock(alert.start, now)}.`)];
}
