import { Chart, colour, dots } from "./charts.js";
import { card, fill, h, table, when } from "./dom.js";

// From the bottom up: each lane's name, its colour, and the actions on it.
const LANES = [
  ["Drift", "warn", []],
  ["Refused", "soft", ["refused", "failed"]],
  ["Rolled back", "bad", ["rolled back", "dropped"]],
  ["Promoted", "good", ["promoted"]],
  ["Operator", "line", ["given", "pinned", "unpinned"]],
];
const laneOf = (event) => Math.max(LANES.findIndex(([, , actions]) => actions.includes(event.action)), 0);

export function learning(root) {
  const [facts, list] = [h("p.soft"), h("div.stacked")];
  let episodes = [];
  const spans = (plot) => {
    const middle = plot.valToPos(0, "y", true), thick = 5 * devicePixelRatio, { left, width } = plot.bbox;
    plot.ctx.fillStyle = colour("warn", "66")();
    for (const { start, end } of episodes) {
      const from = plot.valToPos(start, "x", true);
      plot.ctx.fillRect(from, middle - thick, (end === null ? left + width : plot.valToPos(end, "x", true)) - from, 2 * thick);
    }
  };
  const chart = new Chart("A timeline of the table below", {
    series: LANES.map(([name, tone]) => dots(name, tone, 11)),
    legend: { show: false },
    axis: { size: 92, splits: () => [...LANES.keys()], values: () => LANES.map(([name]) => name) },
    scales: { x: { range: (plot, low, high) => (low === null ? [null, null] : [low - (high - low) / 30 - 600, high + (high - low) / 30 + 600]) }, y: { range: [-0.5, LANES.length - 0.5] } },
    hooks: { draw: [spans] },
  });
  const timeline = card("Timeline, in the readings' own time", chart.element);
  root.append(h("h1", "Learning"), facts, timeline, card("What happened, and why", list));

  return async (get) => {
    const found = await get("learning");
    episodes = found.episodes;
    const course = !found.enabled ? "Learning is off." : found.pinned ? "It is pinned, so nothing is trained." : "Each candidate is tried on later data than it trained on, and serves only if it does better.";
    fill(facts, `Serving ${found.serving}. ${course}`);
    const drifts = episodes.map((one) => ({ time: one.start, action: `${one.kind} drift`, version: one.variable, reason: `${one.description} ${one.end === null ? "Still open." : `Ended ${when(one.end)}.`}` }));
    const events = [...found.events, ...drifts].sort((a, b) => a.time - b.time), dated = events.filter((event) => event.time);
    const times = [...new Set([...dated.map((event) => event.time), ...episodes.map((one) => one.end).filter(Boolean)])].sort((a, b) => a - b);
    timeline.hidden = !times.length;
    chart.draw([times, ...LANES.map((_, lane) => times.map((time) => (dated.some((event) => event.time === time && laneOf(event) === lane) ? lane : null)))]);
    const rows = events.reverse().map((event) => [when(event.time), h(`span.badge.${LANES[laneOf(event)][1]}`, event.action), event.version, event.reason]);
    fill(list, table({ When: "tight", What: "tight", "Model or variable": "tight", Why: "" }, rows, "Nothing yet. The first candidate is trained after a few horizons of readings."));
  };
}
