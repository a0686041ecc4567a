// uPlot, in the page's colours and at its container's width.

import { h } from "./dom.js";
import { number, when } from "./words.js";

/** Read at each drawing, so that it follows a change between light and dark. */
export function colour(name, alpha = "") {
  return () => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim() + alpha;
}

const DAY = "{D} {MMM}";
// From each spacing of ticks: their label, and what is added at a new year, month, day, hour, minute and second.
const TIME_LABELS = [
  [28 * 86400, "{MMM} {YYYY}", null, null, null, null, null, null, 1],
  [86400, DAY, null, null, null, null, null, null, 1],
  [60, "{HH}:{mm}", null, null, `\n${DAY}`, null, null, null, 1],
  [0.001, "{HH}:{mm}:{ss}", null, null, null, null, null, null, 1],
];

export function dots(label, name, size = 5) {
  return { label, stroke: colour(name), paths: () => null, points: { show: true, size, width: 0, fill: colour(name) } };
}

export function line(label, name, more = {}) {
  return { label, stroke: colour(name), width: 2, points: { show: false }, ...more };
}

export class Chart {
  #plot;

  /** `options` are uPlot's, with `series` less the times, and `axis` for the vertical one. */
  constructor(description, { series, axis, height = 200, ...options }) {
    this.element = h("div.chart", { role: "img", ariaLabel: description });
    const styled = { stroke: colour("soft"), font: "12px system-ui", ticks: { show: false }, grid: { stroke: colour("rule"), width: 1 } };
    const values = (plot, ticks) => ticks.map((tick) => number(tick, 5));
    this.#plot = new uPlot(
      {
        width: 300,
        height,
        padding: [8, 22, 0, 0],
        cursor: { y: false, drag: { x: false, y: false } },
        series: [{ label: "At", value: (plot, time) => (time === null ? "" : when(time)) }, ...series.map((one) => ({ value: (plot, value) => number(value, 4), ...one }))],
        axes: [{ ...styled, values: TIME_LABELS, size: 38, space: 70 }, { ...styled, values, size: 54, space: 26, ...axis }],
        ...options,
      },
      [[], ...series.map(() => [])],
      this.element,
    );
    const watcher = new ResizeObserver(([{ contentRect }]) => {
      if (contentRect.width) requestAnimationFrame(() => this.#plot.setSize({ width: contentRect.width, height }));
      else if (!this.element.isConnected) {
        watcher.disconnect();
        this.#plot.destroy();
      }
    });
    watcher.observe(this.element);
  }

  point(time) {
    this.#plot.setCursor({ left: time === null ? -10 : this.#plot.valToPos(time, "x"), top: 10 }, false);
  }

  draw(columns) {
    this.#plot.setData(columns);
  }
}

/** Draws a dashed line between two points, in the canvas's own pixels. */
export function rule(plot, name, ...ends) {
  const { ctx } = plot;
  ctx.save();
  Object.assign(ctx, { strokeStyle: colour(name)(), lineWidth: devicePixelRatio });
  ctx.setLineDash([4 * devicePixelRatio, 4 * devicePixelRatio]);
  ctx.beginPath();
  ctx.moveTo(ends[0], ends[1]);
  ctx.lineTo(ends[2], ends[3]);
  ctx.stroke();
  ctx.restore();
}
