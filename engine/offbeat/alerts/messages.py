"""An alert as it is published, and back again."""

from typing import Any

from offbeat.alerts.silence import SilenceWatch
from offbeat.alerts.states import State
from offbeat.alerts.threshold import ThresholdWatch
from offbeat.alerts.watch import Alert, Terms, Watch
from offbeat.base.arrays import NEVER
from offbeat.base.durations import SECOND, format_duration
from offbeat.base.episodes import Episode, Reason
from offbeat.forecasting.forecasts import Description

MINUTE = 60 * SECOND
ENDINGS: dict[Reason, str] = {
    "recovered": "The readings have recovered.",
    "unlikely": "A crossing is no longer likely.",
    "silent": "Readings have stopped, so it is not known to have recovered.",
    "corrected": "The readings that crossed were corrected or retracted.",
    "closed": "The entity was closed.",
    "merged": "The entity was merged into another.",
    "erased": "The entity was erased.",
    "excluded": "The rule no longer covers the entity.",
    "rule_changed": "The rule was changed or removed.",
    "superseded": "Newer readings, or another alert, have taken its place.",
}


def episode_of(watch: Watch, alert: Alert, about: Description, model: str | None = None) -> Episode:
    """Returns the message for a notice, with the watch's present figures."""
    rule = watch.rule
    silence = isinstance(watch, SilenceWatch)
    if isinstance(watch, ThresholdWatch):
        figures = _threshold_figures(watch, alert, rule.unit or about.units.get(rule.variable or ""))
        figures["model"] = model
    else:
        figures = _silence_figures(watch, alert)
    if alert.reason:
        ending = "Readings have resumed." if silence and alert.reason == "recovered" else ENDINGS[alert.reason]
        figures["description"] = f"{ending} {figures['description']}".strip()
    return Episode(
        kind="silence" if silence else "forecast",
        variable=rule.variable,
        entity=watch.entity,
        start=alert.start,
        end=alert.end,
        rule=rule.name,
        probability=alert.probability,
        severity=rule.settings.severity,
        label=about.label,
        ward=alert.terms.ward,
        bed=alert.terms.bed,
        update=alert.notice not in ("opened", "ended"),
        notice=alert.notice,
        reason=alert.reason,
        historic=watch.historic,
        sequence=alert.sequence,
        issued_at=alert.issued_at,
        acknowledged_by=alert.acknowledged_by,
        silenced_until=alert.silenced_until,
        id=alert.id,
        **figures,
    )


def alert_of(episode: Episode) -> Alert:
    """Returns the state that an open alert's message was made from."""
    threshold = episode.above if episode.below is None else episode.below
    foreseen = episode.kind == "forecast" and episode.worst is None
    return Alert(
        id=episode.id,
        state=State.FORESEEN if foreseen else State.CROSSED,
        start=episode.start,
        notice=episode.notice or "opened",
        sequence=episode.sequence,
        issued_at=episode.issued_at or episode.start,
        terms=Terms(True, threshold or 0.0, episode.ward, episode.bed),
        probability=episode.probability,
        crossing_at=None if foreseen else episode.crossing_at,
        worst=episode.worst,
        worse_at=episode.worse_at,
        acknowledged_by=episode.acknowledged_by,
        silenced_until=episode.silenced_until,
    )


def bare_end(episode: Episode, reason: Reason, now: int) -> Episode:
    """Returns the end of an alert that no watch is left to describe. It has no value and no place."""
    return Episode(
        kind=episode.kind,
        variable=episode.variable,
        entity=episode.entity,
        start=episode.start,
        end=max(now, episode.start),
        description=ENDINGS[reason],
        rule=episode.rule,
        severity=episode.severity,
        notice="ended",
        reason=reason,
        historic=episode.historic,
        sequence=episode.sequence + (episode.end is None),
        issued_at=now,
        id=episode.id,
    )


def _silence_figures(watch: Watch, alert: Alert) -> dict[str, Any]:
    subject = f"No reading of {watch.rule.variable}" if watch.rule.variable else "No reading"
    silent_for = watch.rule.settings.silent_for or 0
    lasted = max(alert.issued_at - alert.start, 0) + silent_for
    description = "" if alert.reason else f"{subject} has come for {_roughly(lasted)}."
    return {"description": description, "cause": "silence", "crossing_at": alert.crossing_at}


def _threshold_figures(watch: ThresholdWatch, alert: Alert, unit: str | None) -> dict[str, Any]:
    outlook = watch.outlook
    value = watch.newest if alert.value is None else alert.value
    past = value is not None and watch.rule.side * (value - alert.terms.threshold) > 0
    expected = outlook.chance is not None and outlook.chance >= watch.rule.settings.clears_at
    foreseen = alert.worst is None or (expected and not past)
    return {
        "description": _described(watch, alert, value, unit, foreseen=foreseen, past=past),
        "cause": "forecast" if foreseen else "reading",
        "value": value,
        "unit": unit,
        "above" if watch.rule.side > 0 else "below": alert.terms.threshold,
        "chance": None if outlook.chance is None else round(outlook.chance, 3),
        "forecast": None if outlook.extreme is None else float(f"{outlook.extreme:.5g}"),
        "crossing_at": outlook.crossing_at if alert.worst is None else alert.crossing_at,
        "worst": alert.worst,
        "worse_at": alert.worse_at,
    }


def _described(
    watch: ThresholdWatch, alert: Alert, value: float | None, unit: str | None, *, foreseen: bool, past: bool
) -> str:
    if value is None:
        return ""
    rule = watch.rule
    reading = f"{value:g} {unit}" if unit else f"{value:g}"
    crossing = f"{'above' if rule.side > 0 else 'below'} {alert.terms.threshold:g}"
    if alert.reason:
        return f"{rule.variable} was last {reading}."
    if alert.taken is not None and alert.taken < watch.series.clock and watch.newest not in (None, value):
        return f"{rule.variable} was {reading}, {crossing}; its newest reading is {watch.newest:g}."
    if foreseen and watch.outlook.chance is not None:
        within = format_duration(rule.settings.span)
        return f"{rule.variable} is {reading}, and {watch.outlook.chance:.0%} likely to be {crossing} within {within}."
    if foreseen:
        return f"{rule.variable} was last {reading}, and was likely to go {crossing}."
    if not past:
        return f"{rule.variable} is {reading}, and was lately {crossing}."
    silent = alert.issued_at - watch.heard if watch.heard != NEVER and not watch.historic else 0
    if alert.notice == "reminder" and silent >= rule.hold:
        return f"{rule.variable} was {reading}, {crossing}, and no reading has come for {_roughly(silent)}."
    return f"{rule.variable} is {reading}, {crossing}."


def _roughly(micros: int) -> str:
    unit = MINUTE if micros >= 2 * MINUTE else SECOND
    return format_duration(micros - micros % unit or micros)
