"""Forecast alerts: rules such as "MAP likely below 65 within 2 hours", with hysteresis."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from offbeat.arrays import Flags, Floats, Ints
from offbeat.durations import format_duration
from offbeat.episodes import Episode
from offbeat.features import Queries, Series
from offbeat.forecaster import chance_above
from offbeat.settings import AlertSettings, Settings
from offbeat.variables import number_names

LEADS = 4  # evenly spaced up to a rule's horizon


@dataclass(frozen=True)
class Assessment:
    """One rule, on the windows of a batch that have its variable."""

    rule: str
    window: Ints
    last: Floats
    probability: Floats
    open: Flags


def rules_of(settings: Settings) -> dict[str, AlertSettings]:
    """With each variable under its own name."""
    return {
        name: rule.model_copy(update={"variable": settings.variable(rule.variable)})
        for name, rule in settings.alerts.items()
    }


class Alarms:
    def __init__(self, settings: Settings) -> None:
        self.rules = rules_of(settings)
        self.open: dict[str, dict[str, Episode]] = {name: {} for name in self.rules}  # by rule, then entity
        self.news: list[Episode] = []  # for the caller to take and clear

    def questions(self, series: Series, origins: Ints) -> list[Queries]:
        """For each rule, its variable at its leads in every window that has it."""
        asked, numbers = [], {name: number for number, name in enumerate(series.variables.names)}
        for rule, number in zip(
            self.rules.values(), number_names([r.variable for r in self.rules.values()], numbers), strict=True
        ):
            window = series.window[series.variable == number]
            times = origins[window, None] + rule.within * np.arange(1, LEADS + 1) // LEADS
            asked.append(Queries(window.repeat(LEADS), np.full(times.size, number), times.ravel()))
        return asked

    def assess(
        self, entities: Sequence[str], origins: Ints, series: Series, asked: list[Queries], quantiles: Floats
    ) -> list[Assessment]:
        """`quantiles` answer `asked`, end to end. Opens and ends alerts."""
        assessments = []
        for (name, rule), queries in zip(self.rules.items(), asked, strict=True):
            own, quantiles = np.split(quantiles, [len(queries.time)])
            above = (
                chance_above(own, np.full(len(own), rule.threshold))
                if rule.below is None
                else chance_above(-own[:, ::-1], np.full(len(own), -rule.threshold))
            )
            window, probability, alerts = queries.window[::LEADS], above.reshape(-1, LEADS).max(axis=1), self.open[name]
            chances = np.zeros(len(entities))  # so an alert ends when its variable leaves the window
            chances[window] = probability
            was = np.fromiter(map(alerts.__contains__, entities), bool, len(entities))
            now = chances >= np.where(was, rule.clears_at, rule.probability)
            for place in np.flatnonzero(now != was).tolist():
                if now[place]:
                    self._begin(name, entities[place], int(origins[place]), round(float(chances[place]), 3))
                else:
                    self._end(name, entities[place], int(origins[place]))
            last = series.features["last"][series.find(window, queries.variable[::LEADS])]
            assessments.append(Assessment(name, window, last, probability, now[window]))
        return assessments

    def close(self, entity: str, until: int, time: int) -> None:
        """Ends the entity's alerts that began up to `until`."""
        for name, alerts in self.open.items():
            if entity in alerts and alerts[entity].start <= until:
                self._end(name, entity, time)

    def recall(self, episodes: Iterable[Episode]) -> None:
        """Takes on what has been published, in order. The alerts of a rule that has gone are ended."""
        for episode in {(one.rule, one.entity): one for one in episodes if one.rule}.values():
            alerts = self.open.get(episode.rule or "")
            if episode.end is not None and alerts is not None:
                alerts.pop(episode.entity or "", None)
            elif alerts is not None:
                alerts[episode.entity or ""] = episode
            elif episode.end is None:
                self.news.append(replace(episode, end=episode.start))

    def episodes(self) -> list[Episode]:
        return [episode for alerts in self.open.values() for episode in alerts.values()]

    def _begin(self, name: str, entity: str, time: int, probability: float) -> None:
        rule = self.rules[name]
        crossing = f"{'above' if rule.below is None else 'below'} {rule.threshold:g}"
        description = (
            f"{rule.variable} {crossing} within {format_duration(rule.within)}: {probability:.0%} likely when raised."
        )
        self.open[name][entity] = Episode("forecast", rule.variable, entity, time, None, description, name, probability)
        self.news.append(self.open[name][entity])

    def _end(self, name: str, entity: str, time: int) -> None:
        episode = self.open[name].pop(entity)
        self.news.append(replace(episode, end=max(time, episode.start)))
