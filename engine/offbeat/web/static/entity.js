import { Chart, colour, dots, line, rule } from "./charts.js";
import { ago, fill, h, number, percent, when } from "./dom.js";

export function entity(root, params, refresh) {
  const name = params.get("name") ?? "", panels = new Map();
  const [facts, notices, grid, complaint, omitted] = ["p.soft", "div", "div.grid.charts", "span.bad", "p.soft"].map((spec) => h(spec));
  const horizon = h("input", { size: 7, placeholder: "90m", onchange: refresh });
  const made = h("select", { onchange: refresh });
  const keys = [["dots", "readings"], ["", "forecast"], ["earlier", "earlier forecasts"], ["limit", "alert threshold"]];
  const controls = h(
    "div.controls",
    h("label", "Forecast ahead by ", horizon),
    complaint,
    h("label", "Earlier forecasts made ", made, " before"),
    keys.map(([style, text]) => h(`small.key.${style}`, text)),
  );
  complaint.role = "alert";
  root.append(h("h1", name), facts, notices, controls, grid, omitted);
  let refused;

  return async (get) => {
    const typed = horizon.value.trim(), asked = typed && typed !== refused ? { horizon: typed } : {};
    let found;
    try {
      found = await get("entity", { entity: name, ...asked });
    } catch (error) {
      if (error.status === 422) {
        refused = typed;
        fill(complaint, error.message);
        return;
      }
      if (error.status !== 404) throw error;
    }
    if (typed !== refused) fill(complaint);
    controls.hidden = !found;
    grid.classList.toggle("stale", Boolean(found?.stale));
    fill(facts, found && `Forecast from the reading of ${when(found.origin)}, which arrived ${ago(found.age)}. Model ${found.model}; bands are ${percent(found.interval)} intervals.`);
    fill(omitted, found?.omitted > 0 && `${number(found.omitted)} rarer variables are not drawn.`);
    fill(
      notices,
      !found && h("p.banner.warn", "There is no window for this entity. It has been closed or forgotten, or was never seen."),
      found?.stale && h("p.banner", `Stale: the last reading arrived ${ago(found.age)}, so this forecast has run out.`),
      (found?.alerts ?? []).map((alert) => h(`p.banner.${alert.rule ? "" : "warn"}`, `${alert.description} Since ${when(alert.start)}.`)),
    );
    const variables = found?.variables ?? [];
    if (!made.length && variables.length) made.append(...Object.keys(variables[0].earlier).map((lead) => new Option(lead, lead, false, true)));
    if (variables.length) horizon.placeholder = found.horizon;
    for (const known of panels.keys()) if (!variables.some((one) => one.name === known)) panels.delete(known);
    for (const one of variables) if (!panels.has(one.name)) panels.set(one.name, new Panel(one));
    const wanted = variables.map((one) => panels.get(one.name).element);
    if (wanted.length !== grid.children.length || wanted.some((panel, place) => panel !== grid.children[place])) grid.replaceChildren(...wanted);
    for (const one of variables) panels.get(one.name).show(one, found, made.value);
  };
}

class Panel {
  #shown = { thresholds: [] };
  #heading = h("div.row");

  constructor({ name, turn }) {
    const edge = (label) => line(label, "line", { width: 0, spanGaps: true, class: "unlisted" });
    this.chart = new Chart(`Readings and forecast of ${name}`, {
      series: [
        ...[line("Earlier", "earlier", { width: 1.5, spanGaps: true }), edge("low"), edge("high")],
        ...[line("Forecast", "line", { spanGaps: true }), edge("low"), edge("high")],
        dots("Reading", "ink"),
      ],
      bands: [{ series: [3, 2], fill: colour("earlier", "1c") }, { series: [6, 5], fill: colour("line", "38") }],
      scales: { y: { range: (plot, low, high) => this.#range(low, high) } },
      axis: turn ? { incrs: [1 / 720, 1 / 360, 1 / 72, 1 / 24, 1 / 8, 1 / 4, 1 / 2, 1].map((share) => share * turn), values: (plot, ticks) => ticks.map((tick) => number(((tick % turn) + turn) % turn)) } : {},
      hooks: { draw: [(plot) => this.#mark(plot)] },
    });
    this.element = h("section.card", this.#heading, this.chart.element);
  }

  show(variable, found, lead) {
    const { name, readings, forecast, kind } = variable, unit = variable.unit ?? "", earlier = variable.earlier[lead];
    const [value, lower, upper] = ["value", "lower", "upper"].map((column) => number(forecast[column][found.at]));
    const doubts = [
      variable.stale && h("span.badge.warn", `stale since ${when(variable.last_seen)}`),
      variable.doubted !== null && h("span.badge.warn", `${number(variable.doubted, 4)} awaits a second reading`),
    ];
    fill(
      this.#heading,
      h("h2", name, " ", h("small.soft", [unit, kind === "counter" && "rise between readings"].filter(Boolean).join(", ")), " ", ...doubts),
      h("span", h("span.soft", "last "), number(readings.value.at(-1), 4), h("span.soft", ` · in ${found.horizon} `), h("b", value), h("span.soft", ` (${lower} to ${upper})`)),
    );
    this.#shown = { ...variable, origin: found.origin };
    let [seen, curves] = [readings, [earlier, forecast]];
    if (variable.turn) {
      // Bearings are drawn within half a turn of the forecast, so that crossing north is not a leap.
      const { turn } = variable, wrap = (angle) => ((angle % turn) + turn) % turn;
      const near = (angle) => forecast.value[0] + wrap(angle - forecast.value[0] + turn / 2) - turn / 2;
      const arc = (from, to) => (to - from >= turn ? turn : wrap(to - from));
      seen = { ...readings, value: readings.value.map(near) };
      curves = curves.map((curve) => {
        const whole = (place) => arc(curve.lower[place], curve.upper[place]) >= turn, centre = curve.value.map(near);
        const lower = centre.map((middle, place) => middle - (whole(place) ? turn / 2 : arc(curve.lower[place], curve.value[place])));
        return { time: curve.time, value: centre, lower, upper: lower.map((low, place) => low + arc(curve.lower[place], curve.upper[place])) };
      });
    }
    const recent = (time, place) => seen.time[place] > found.origin - found.lookback;
    const tables = curves.map((curve) => [curve.time, curve.value, curve.lower, curve.upper]);
    const frame = [[found.origin - found.lookback, found.origin]];
    this.chart.draw(uPlot.join([...tables, [seen.time.filter(recent), seen.value.filter(recent)], frame]));
  }

  #range(low, high) {
    const all = [low ?? 0, high ?? 1, ...this.#shown.thresholds];
    const [least, most] = [Math.min(...all), Math.max(...all)], room = 0.07 * (most - least || Math.abs(most) || 1);
    return [least - room, most + room];
  }

  #mark(plot) {
    const { left, top, width, height } = plot.bbox, now = plot.valToPos(this.#shown.origin, "x", true);
    rule(plot, "soft", now, top, now, top + height);
    for (const level of this.#shown.thresholds.map((value) => plot.valToPos(value, "y", true))) rule(plot, "bad", left, level, left + width, level);
  }
}
