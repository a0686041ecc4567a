// For whoever runs the service: its speed, and how right it has lately been.

import { Chart, line } from "./charts.js";
import { card, fill, h, table } from "./dom.js";
import { number, percent, quantity, span } from "./words.js";

const RECENT = 5; // samples, which the tiles average

export function operations(root) {
  const [summary, tiles, variables] = ["p", "dl.grid.tiles", "div.stacked"].map((spec) => h(spec));
  const fromZero = { height: 145, scales: { y: { range: (plot, low, high) => [0, 1.1 * high || 1] } } };
  const charts = {
    "Readings per second": new Chart("Readings per second", { ...fromZero, series: [line("Readings", "line")] }),
    "Delay in ms: usual, and the slowest 1% (dashed)": new Chart("Delay", { ...fromZero, series: [line("Usual", "line"), line("Slowest 1%", "earlier", { dash: [6, 4] })] }),
    "Records waiting to be read": new Chart("Records waiting", { ...fromZero, series: [line("Waiting", "line")] }),
  };
  const drawn = h("div.grid.narrow", Object.entries(charts).map(([name, chart]) => card(name, chart.element)));
  root.append(h("h1", "Operations"), tiles, drawn, card("How right it has lately been", summary, variables));

  return async (get) => {
    const state = await get("overview"), { pulse } = state, milliseconds = (column) => column.map((seconds) => seconds && 1000 * seconds);
    const [readings, latency, lag] = Object.values(charts);
    fill(tiles, headline(state));
    readings.draw([pulse.time, pulse.readings]);
    latency.draw([pulse.time, milliseconds(pulse.p50), milliseconds(pulse.p99)]);
    lag.draw([pulse.time, pulse.lag]);
    fill(summary, state.relative_mae && `Forecasts have had ${against(state.relative_mae)} than repeating the last value. ${percent(state.coverage)} of readings fell in the likely range, which aims for ${percent(state.interval)}.`);
    const worstFirst = state.variables.toSorted((a, b) => (b.relative_mae ?? 1) - (a.relative_mae ?? 1));
    const columns = { Variable: "", "Usual miss": "", "Beside repeating the last value": "", "In the likely range": "" };
    fill(variables, table(columns, worstFirst.map((one) => variableRow(one, state.interval)), "Nothing has been checked yet: a forecast is checked once its time has come."));
  };
}

const against = (ratio) => `${percent(Math.abs(1 - ratio))} ${ratio < 1 ? "less" : "more"} error`;

function headline(state) {
  const { pulse } = state, recent = (column) => column.slice(-RECENT).filter((value) => value !== null);
  const mean = (values) => (values.length ? values.reduce((a, b) => a + b) / values.length : null);
  const tile = (name, value, note) => h("div.card", h("dt", name), h("dd", value), h("dd.soft", h("small", note)));
  return [
    tile("Readings a second", number(mean(recent(pulse.readings))), `and ${number(mean(recent(pulse.forecasts)))} forecasts`),
    tile("From reading to forecast", span(mean(recent(pulse.p50))), `the slowest 1% take ${span(mean(recent(pulse.p99)))}`),
    tile("Waiting to be read", number(pulse.lag.at(-1)), "records"),
    tile("Model", state.model ?? "–", `${state.pinned ? "pinned, " : ""}on ${state.workers} worker${state.workers > 1 ? "s" : ""}`),
  ];
}

function variableRow({ name, unit, mae, relative_mae: ratio, coverage }, wanted) {
  const few = coverage < wanted - 0.05;
  return [h("b", name), `off by ${quantity(mae, { unit })}`, h(`span.${ratio > 1.02 ? "bad" : ""}`, ratio === null ? "–" : against(ratio)), h(`span.${few ? "bad" : ""}`, `${percent(coverage)} inside${few ? ", too few" : ""}`)];
}
