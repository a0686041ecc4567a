// An open alert, who has acknowledged it, and the form by which they do.

import { Refusal, request } from "./api.js";
import { fill, h } from "./dom.js";
import { alertBadge, clock, place, present, reason } from "./words.js";

const SILENCES = { "15m": "15 minutes", "30m": "30 minutes", "1h": "1 hour", "2h": "2 hours", "4h": "4 hours", "12h": "12 hours", "24h": "24 hours" };

/** What it says, and for a rule's alert its button. */
export function openAlert(alert, now) {
  const silenced = alert.silenced_until > now && `, and silenced until ${clock(alert.silenced_until, now)}`;
  const seen = alert.acknowledged_by && h("span.acknowledged", "✓ Acknowledged by ", h("bdi", alert.acknowledged_by), silenced, ".");
  const action = alert.acknowledged_by ? "Change" : "Acknowledge";
  const button = alert.rule && h("button", { value: alert.id, ariaLabel: `${action}: ${alert.rule} of ${alert.entity}`, onclick: () => ask(alert) }, action);
  return [h("p", reason(alert, now), seen), button];
}

/** The form lies outside the view, so that a refresh does not take away what has been typed. */
function ask(alert) {
  const by = h("input", { required: true, maxLength: 100, autocomplete: "off" });
  const silences = Object.entries(SILENCES).map(([duration, words]) => new Option(`Silence it for ${words}`, duration));
  const silence = h("select", new Option("Stop its reminders", ""), silences);
  const complaint = h("p.bad", { role: "alert" });
  const confirm = h("button.primary", "Acknowledge");
  const cancel = h("button", { type: "button", onclick: () => dialog.close() }, "Cancel");

  async function submit(event) {
    event.preventDefault();
    confirm.disabled = true;
    fill(complaint);
    try {
      const reply = await request(`alerts/${alert.id}/acknowledge`, { by: by.value, for: silence.value || null });
      const { detail } = await reply.json();
      if (!reply.ok) throw new Refusal(reply.status, detail);
      if (reply.status === 202) fill(complaint, "It is recorded, but not confirmed yet. The alert will show your name once it is.");
      else dialog.close();
    } catch (error) {
      fill(complaint, error instanceof Refusal ? `Not acknowledged: ${error.message.replace(/^by: /, "")}.` : "Offbeat gave no answer, so it may not be acknowledged. Try again.");
    }
    confirm.disabled = false;
    dispatchEvent(new Event("acknowledged"));
  }

  const who = [alert.label ? `${alert.label} (${alert.entity})` : alert.entity, place(alert)].filter(Boolean).join(", ");
  const form = h(
    "form",
    { onsubmit: submit },
    h("h2", who),
    h("p", alertBadge(alert), ` ${present(alert)}`),
    h("label", "Your name", by),
    h("label", "What to do", silence),
    h("p.soft", h("small", "After a silence, it is announced again. If it gets worse, it is announced at once either way.")),
    complaint,
    h("div.controls", confirm, cancel),
  );
  const dialog = h("dialog", { ariaLabel: "Acknowledge an alert", onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
}
