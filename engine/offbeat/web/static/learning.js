import { Chart, colour, dots } from "./charts.js";
import { card, fill, h, table } from "./dom.js";
import { when } from "./words.js";

// From the bottom up: each lane's name, its colour, and the actions on it.
const LANES = [
  ["Drift", "warn", []],
  ["Not used", "soft", ["refused", "failed"]],
  ["Rolled back", "bad", ["rolled back", "dropped"]],
  ["Took over", "good", ["promoted"]],
  ["Operator", "line", ["given", "pinned", "unpinned"]],
];
const SENTENCES = {
  given: (name) => `The service was started with the model ${name}.`,
  promoted: (name, why) => `A newly trained model, ${name}, took over. It did ${why}.`,
  refused: (name, why) => `A newly trained model was tried, and the one in use was kept. The new one did ${why}.${/better[^,]*$/.test(why) ? " That is too little to be worth a change." : ""}`,
  "rolled back": (name, why) => `The model ${name} was withdrawn. Forecasts went back ${why}.`,
  pinned: (name) => `An operator fixed the model at ${name}, so no other will take over.`,
  unpinned: () => "An operator let newly trained models take over again.",
  dropped: (name, why) => `The model ${name} can no longer be used: ${why}.`,
  failed: (name, why) => `Training failed, and ${name} stays in use: ${why}.`,
};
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
  root.append(h("h1", "Learning"), facts, timeline, card("What happened, newest first", list));

  return async (get) => {
    const found = await get("learning");
    episodes = found.episodes;
    const course = !found.enabled ? "Learning is off." : found.pinned ? "It is pinned, so nothing is trained." : "A newly trained model takes over only if it does better on readings that it has not seen.";
    fill(facts, `Forecasts come from the model ${found.serving}. ${course}`);
    // Decisions keep the order in which they were made, though the readings that date them may have come out of order.
    let latest = -Infinity;
    const decisions = found.events.map((event) => ({ ...event, order: (latest = Math.max(latest, event.time)), text: SENTENCES[event.action](event.version, event.reason) }));
    const drifts = episodes.map((one) => ({ time: one.start, order: one.start, action: "drift", text: `${one.description} ${one.end === null ? "Still going on." : `Ended ${when(one.end)}.`}` }));
    const events = [...decisions, ...drifts].sort((a, b) => a.order - b.order), dated = events.filter((event) => event.time);
    const times = [...new Set([...dated.map((event) => event.time), ...episodes.map((one) => one.end).filter(Boolean)])].sort((a, b) => a - b);
    timeline.hidden = !times.length;
    chart.draw([times, ...LANES.map((_, lane) => times.map((time) => (dated.some((event) => event.time === time && laneOf(event) === lane) ? lane : null)))]);
    const rows = events.reverse().map((event) => [when(event.time), h(`span.badge.${LANES[laneOf(event)][1]}`, LANES[laneOf(event)][0]), event.text]);
    fill(list, table({ When: "tight", What: "tight", Why: "" }, rows, "Nothing yet. The first model is trained once enough forecasts have been checked."));
  };
}
