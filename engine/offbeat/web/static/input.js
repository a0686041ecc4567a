import { card, fill, h, table } from "./dom.js";
import { number } from "./words.js";

export function input(root) {
  const [facts, rejected, skipped] = [h("p.soft"), h("div.stacked"), h("div.stacked")];
  root.append(
    h("h1", "Input"),
    facts,
    card("Rejected", h("p.soft", "Each record is kept among the dead letters. ", h("code", "offbeat check"), " shows where some are."), rejected),
    card("Left out", h("p.soft", "These are no fault of their sender, and are only counted."), skipped),
  );

  return async (get) => {
    const state = await get("overview");
    const listing = (rows) => table({ Reason: "tight", Count: "number", "Cause, and what to change": "" }, rows.map((row) => [h("code", row.reason), number(row.count), row.advice]), "None.");
    fill(facts, `${number(state.readings)} readings have been applied. Counts begin when each worker starts.`);
    fill(rejected, listing(state.rejected));
    fill(skipped, listing(state.skipped));
  };
}
