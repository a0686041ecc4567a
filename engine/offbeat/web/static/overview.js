import { Chart, line } from "./charts.js";
import { ago, alertBadge, card, entityLink, fill, h, number, percent, span, table, when } from "./dom.js";

const PAGE = 50, MOST = 2000;
const RECENT = 5; // samples, which the tiles average

export function overview(root, params, refresh) {
  const [title, notice, tiles, alerts, variables, list, count] = ["h1", "div", "dl.grid.tiles", "div.scroll.stacked", "div.scroll", "div", "span.soft"].map((spec) => h(spec));
  const fromZero = { height: 145, scales: { y: { range: (plot, low, high) => [0, 1.1 * high || 1] } } };
  const charts = {
    "Readings per second": new Chart("Readings per second", { ...fromZero, series: [line("Readings", "line")] }),
    "Latency, ms: median and 99%": new Chart("Latency", { ...fromZero, series: [line("Median", "line"), line("99%", "earlier")] }),
    "Lag, in records": new Chart("Lag", { ...fromZero, series: [line("Lag", "line")] }),
  };
  let limit = PAGE;
  const resize = (size) => ((limit = size), refresh());
  const search = h("input", { type: "search", placeholder: "Search", ariaLabel: "Search entities", oninput: () => resize(PAGE) });
  const more = h("button", { hidden: true, onclick: () => resize(Math.min(4 * limit, MOST)) }, "Show more");
  root.append(
    title,
    notice,
    tiles,
    h("div.grid.narrow", Object.entries(charts).map(([name, chart]) => card(name, chart.element))),
    h("div.grid", card("Open alerts", alerts), card("Recent error by variable", variables)),
    h("section.card", h("div.row", h("h2", "Entities"), search), list, h("div.controls", count, more)),
  );
  alerts.tabIndex = variables.tabIndex = 0;

  return async (get) => {
    const [state, found] = await Promise.all([get("overview"), get("entities", { search: search.value, limit })]);
    const { pulse } = state, milliseconds = (column) => column.map((seconds) => seconds && 1000 * seconds);
    fill(title, state.title || "Overview");
    fill(
      notice,
      state.status !== "ready" && h("p.banner.warn", `This worker is ${state.status}, so some entities may be missing.`),
      Object.entries(state.rules_unable_to_fire).map(([rule, reason]) => h("p.banner", `Alert ${rule} cannot fire: ${reason}.`)),
      state.silent_workers > 0 && h("p.banner", `${state.silent_workers} of the other workers did not answer, so their entities and alerts are missing.`),
    );
    fill(tiles, headline(state));
    const [readings, latency, lag] = Object.values(charts);
    readings.draw([pulse.time, pulse.readings]);
    latency.draw([pulse.time, milliseconds(pulse.p50), milliseconds(pulse.p99)]);
    lag.draw([pulse.time, pulse.lag]);
    fill(alerts, table({ Alert: "tight", "What it says": "", Since: "tight.wide" }, state.alerts.map(alertRow), "None."), state.open_alerts > state.alerts.length && h("p.soft", `And ${number(state.open_alerts - state.alerts.length)} more.`));
    fill(variables, table({ Variable: "", "Mean error": "number.wide", "Over last value's": "number", Coverage: "number" }, state.variables.map((one) => variableRow(one, state.interval)), "Nothing has been scored yet: that takes a horizon of readings."));
    const nothing = search.value ? "No entity's name has that in it." : "No readings have arrived yet.";
    fill(list, table({ Entity: "", Attention: "", "Last heard": "tight", "Newest reading": "tight.wide" }, found.entities.map(entityRow), nothing));
    fill(count, found.total > 0 && `${number(found.entities.length)} of ${number(found.total)}, those that need attention first`);
    more.hidden = found.entities.length >= Math.min(found.total, MOST);
  };
}

function headline(state) {
  const { pulse } = state, recent = (column) => column.slice(-RECENT).filter((value) => value !== null);
  const mean = (values) => (values.length ? values.reduce((a, b) => a + b) / values.length : null);
  const tile = (name, value, note, tone = "") => h("div.card", h("dt", name), h(`dd.${tone}`, value), h("dd.soft", h("small", note)));
  return [
    tile("Readings/s", number(mean(recent(pulse.readings))), `${number(mean(recent(pulse.forecasts)))} forecasts/s`),
    tile("Latency, 99%", span(mean(recent(pulse.p99))), `median ${span(mean(recent(pulse.p50)))}`),
    tile("Lag", number(pulse.lag.at(-1)), "records unread"),
    tile("Relative error", state.relative_mae?.toFixed(2) ?? "–", "last value's is 1", errorTone(state.relative_mae)),
    tile("Coverage", percent(state.coverage), `aiming at ${percent(state.interval)}`, coverageTone(state.coverage, state.interval)),
    tile("Model", state.model ?? "–", `${state.pinned ? "pinned, " : ""}on ${state.workers} worker${state.workers > 1 ? "s" : ""}`, "name"),
    tile("Open alerts", number(state.open_alerts), "of all kinds", state.open_alerts ? "bad" : ""),
  ];
}

const errorTone = (ratio) => (ratio === null ? "" : ratio > 1.02 ? "bad" : ratio < 0.98 ? "good" : "");
const coverageTone = (share, wanted) => (share !== null && share < wanted - 0.05 ? "bad" : "");

function alertRow(alert) {
  return [alertBadge(alert), alert.entity === null ? alert.description : [entityLink(alert.entity), `: ${alert.description}`], when(alert.start)];
}

function variableRow({ name, unit, mae, relative_mae: ratio, coverage }, wanted) {
  return [name, `${number(mae)} ${unit ?? ""}`, h(`span.${errorTone(ratio)}`, ratio?.toFixed(2) ?? "–"), h(`span.${coverageTone(coverage, wanted)}`, percent(coverage))];
}

function entityRow({ entity, alerts, stale, age, origin }) {
  return [entityLink(entity), [...alerts.map(alertBadge), stale && h("span.badge.soft", "stale")], ago(age), when(origin)];
}
