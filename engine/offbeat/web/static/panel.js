// One variable: what it is now and will be, in words and as a chart.

import { Chart, colour, dots, line, rule } from "./charts.js";
import { fill, h } from "./dom.js";
import { AS_READ, ago, arc, chance, clock, compass, estimate, number, quantity, span, wrap } from "./words.js";

const SPANS = { min: "Lowest", max: "Highest", total: "In all" };
const REACH = 6; // pixels, within which the pointer is on a reading
const STEPS = { ArrowLeft: -1, ArrowRight: 1 };

export class Panel {
  #shown = { thresholds: [] };
  #words = h("div");
  #readout = h("p.readout", { ariaLive: "polite" });
  #pointed = null;

  constructor({ name, turn }) {
    // An earlier forecast's band, which is very wide for a new entity, does not set the scale.
    const edge = (auto = true) => line("", "line", { width: 0, spanGaps: true, auto });
    const label = (tick) => (turn === 360 ? compass(tick) : number(wrap(tick, turn)));
    this.chart = new Chart(`Readings and forecast of ${name}. The arrow keys step through them.`, {
      series: [
        ...[line("Earlier", "earlier", { width: 1.5, dash: [2, 3], spanGaps: true }), edge(false), edge(false)],
        ...[line("Forecast", "line", { spanGaps: true }), edge(), edge()],
        dots("Reading", "ink"),
        line("Outside", "warn", { dash: [8, 4], spanGaps: true }),
      ],
      bands: [{ series: [3, 2], fill: colour("earlier", "14") }, { series: [6, 5], fill: colour("line", "38") }],
      height: 180,
      legend: { show: false },
      cursor: { y: false, points: { show: false }, drag: { x: false, y: false } },
      scales: { y: { range: (plot, low, high) => this.#range(low, high) } },
      axis: turn ? { incrs: [1 / 16, 1 / 8, 1 / 4, 1 / 2, 1].map((share) => share * turn), values: (plot, ticks) => ticks.map(label) } : {},
      hooks: { draw: [(plot) => this.#mark(plot)], setCursor: [(plot) => this.#hover(plot)] },
    });
    Object.assign(this.chart.element, { tabIndex: 0, onkeydown: (event) => this.#step(event), onblur: () => this.#tell(null) });
    this.element = h("section.card", this.#words, this.chart.element, this.#readout);
  }

  show(variable, found, lead) {
    const { forecast, turn } = variable, since = found.origin - found.lookback;
    const recent = (value, at) => variable.readings.time[at] > since, earlier = variable.earlier[lead];
    const readings = { time: variable.readings.time.filter(recent), value: variable.readings.value.filter(recent) };
    this.#shown = { ...variable, readings, earlier, lead, origin: found.origin, now: found.now, at: found.at };
    fill(this.#words, words(variable, found));
    // Bearings are drawn within half a turn of the forecast, so that crossing north is not a leap.
    const near = (value) => (turn && value !== null ? forecast.value[0] + wrap(value - forecast.value[0] + turn / 2, turn) - turn / 2 : value);
    const tables = [earlier, forecast].map(({ time, value, lower, upper }) => {
      if (!turn) return [time, value, lower, upper];
      const width = (at) => arc(lower[at], upper[at], turn), centre = value.map(near);
      const low = centre.map((middle, at) => middle - (width(at) >= turn ? turn / 2 : arc(lower[at], value[at], turn)));
      return [time, centre, low, low.map((end, at) => end + width(at))];
    });
    this.chart.draw(uPlot.join([...tables, [readings.time, readings.value.map(near)], [forecast.time, variable.outside.map(near)], [[since, found.origin]]]));
  }

  #hover(plot) {
    if (this.chart.element === document.activeElement && !this.chart.element.matches(":hover")) return;
    const { left } = plot.cursor, time = plot.posToVal(left, "x");
    this.#tell(left < 0 ? null : time, plot.posToVal(left + REACH, "x") - time);
  }

  #step(event) {
    if (!STEPS[event.key]) return;
    event.preventDefault();
    const { readings, forecast, origin } = this.#shown, times = [...readings.time, ...forecast.time], from = this.#pointed ?? origin;
    const next = (STEPS[event.key] > 0 ? times.find((time) => time > from) : times.findLast((time) => time < from)) ?? from;
    this.chart.point(next);
    this.#tell(next, 0);
  }

  /** Only what exists at that time, or within so many seconds of it. */
  #tell(time, reach) {
    this.#pointed = time;
    const shown = this.#shown, { readings, forecast, earlier, now } = shown;
    if (time === null || !readings) return fill(this.#readout);
    const nearest = ({ time: times }, within) => {
      const gaps = times.map((own) => Math.abs(own - time)), least = Math.min(...gaps);
      return least <= within ? gaps.indexOf(least) : -1;
    };
    const said = (curve, at) => estimate(curve.value[at], curve.lower[at], curve.upper[at], shown).join(", ");
    if (time > shown.origin) {
      const at = nearest(forecast, Infinity), wet = shown.chance[at], outside = shown.outside[at];
      const more = `${wet === null ? "" : `; ${chance(wet)} chance of any`}${outside === null ? "" : `; outside forecast ${quantity(outside, shown)}`}`;
      return fill(this.#readout, `${clock(forecast.time[at], now)} forecast ${said(forecast, at)}${more}`);
    }
    const [read, made] = [nearest(readings, reach), nearest(earlier, reach)];
    const parts = [
      read >= 0 && `${clock(readings.time[read], now)} reading ${quantity(readings.value[read], shown, AS_READ)}`,
      made >= 0 && `${clock(earlier.time[made], now)} as forecast ${shown.lead} before: ${said(earlier, made)}`,
    ];
    fill(this.#readout, parts.filter(Boolean).join(" · ") || `${clock(time, now)} no reading`);
  }

  #range(low, high) {
    const all = [low ?? 0, high ?? 1, ...this.#shown.thresholds];
    const [least, most] = [Math.min(...all), Math.max(...all)], room = 0.07 * (most - least || Math.abs(most) || 1);
    return [least - room, most + room];
  }

  #mark(plot) {
    const { forecast, origin, at, thresholds } = this.#shown, { ctx, bbox } = plot, { left, top, width, height } = bbox;
    if (!forecast) return;
    const [newest, target] = [origin, forecast.time[at]].map((time) => plot.valToPos(time, "x", true));
    rule(plot, "soft", newest, top, newest, top + height);
    for (const level of thresholds.map((value) => plot.valToPos(value, "y", true))) rule(plot, "bad", left, level, left + width, level);
    ctx.save();
    Object.assign(ctx, { fillStyle: colour("card")(), strokeStyle: colour("line")(), lineWidth: 2.5 * devicePixelRatio });
    ctx.setLineDash([]);
    ctx.beginPath();
    ctx.arc(target, plot.valToPos(plot.data[4][plot.data[0].indexOf(forecast.time[at])], "y", true), 5 * devicePixelRatio, 0, 2 * Math.PI);
    ctx.fill();
    ctx.stroke();
    ctx.restore();
  }
}

function words(variable, { at, now }) {
  const { name, readings, forecast, kind, derived, period } = variable, time = forecast.time[at], target = clock(time, now);
  const note = derived ? `worked out as ${derived}` : kind === "counter" && "its rise between readings";
  const doubts = [
    variable.stale && h("span.badge.warn", "■ overdue"),
    variable.doubted !== null && h("span.badge.warn", `◆ ${number(variable.doubted, ...AS_READ)} awaits a second reading`),
  ];
  const [last, read, wet, outside] = [readings.value.at(-1), readings.time.at(-1), variable.chance[at], variable.outside[at]];
  const ahead = h("span.soft", time < now ? `○ ${target}, already past: ` : `○ ${target}, in ${span(time - now)}: `);
  const [middle, range] = estimate(forecast.value[at], forecast.lower[at], forecast.upper[at], variable);
  const level = [h("b", middle), h("span.soft", `, ${range}`)];
  const spans = Object.entries(variable.spans).map(([key, numbers]) => `${SPANS[key]} by ${target}: ${estimate(...numbers, variable).join(", ")}.`);
  return [
    h("h2", name, " ", note && h("small.soft", note), " ", doubts),
    h(
      "div.row",
      last !== undefined && h("span.last", h("b", quantity(last, variable, AS_READ)), h("span.soft", ` at ${clock(read, now)}, ${ago(now - read)}`)),
      h("span.next", ahead, wet === null ? level : [h("b", `${chance(wet)} chance`), ` of any in ${period ? `the ${period === 3600 ? "hour" : span(period)} to then` : "that reading"}`]),
    ),
    h("small.soft", [...spans, outside !== null && `The outside forecast says ${quantity(outside, variable)}.`].filter(Boolean).join(" ")),
  ];
}
