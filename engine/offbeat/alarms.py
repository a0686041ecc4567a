"""Forecast alerts: rules such as "MAP likely below 65 within 2 hours", with hysteresis."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from offbeat.arrays import Flags, Floats, Ints
from offbeat.durations import format_duration
from offbeat.episodes import Episode
from offbeat.features import Queries, Series
from offbeat.forecaster import chance_above
from offbeat.settings import AlertSettings, Settings

LEADS = 4  # evenly spaced up to a rule's horizon


@dataclass(frozen=True)
class Assessment:
    """One rule, on the windows of a batch that have its variable."""

    rule: str
    window: Ints
    last: Floats
    open: Flags


def questions(rule: AlertSettings, series: Series, origins: Ints) -> Queries:
    """Its variable at its leads, in every window that has it."""
    (number,) = series.variables.find([rule.variable])
    window = series.window[series.variable == number]
    times = origins[window, None] + rule.within * np.arange(1, LEADS + 1) // LEADS
    return Queries(window.repeat(LEADS), np.full(times.size, number), times.ravel())


def chances(rule: AlertSettings, asked: Queries, quantiles: Floats) -> tuple[Ints, Floats]:
    """The windows asked about, and for each the largest probability at any lead."""
    quantiles, threshold = (quantiles, rule.threshold) if rule.below is None else (-quantiles[:, ::-1], -rule.below)
    return asked.window[::LEADS], chance_above(quantiles, np.full(len(quantiles), threshold)).reshape(-1, LEADS).max(
        axis=1
    )


class Alarms:
    def __init__(self, settings: Settings) -> None:
        self.rules = {
            name: rule.model_copy(update={"variable": settings.variable(rule.variable)})
            for name, rule in settings.alerts.items()
        }
        self.open: dict[str, dict[str, Episode]] = {name: {} for name in self.rules}  # by rule, then entity
        self.news: list[Episode] = []  # for the caller to take and clear

    def update(self, name: str, entities: Sequence[str], origins: Ints, probabilities: Floats) -> Flags:
        """Opens and ends one rule's alerts, and says which now stand."""
        rule, was = self.rules[name], np.fromiter(map(self.open[name].__contains__, entities), bool, len(entities))
        now: Flags = probabilities >= np.where(was, rule.clears_at, rule.probability)
        for place in np.flatnonzero(now != was).tolist():
            if now[place]:
                self._begin(name, entities[place], int(origins[place]), round(float(probabilities[place]), 3))
            else:
                self._end(name, entities[place], int(origins[place]))
        return now

    def close(self, entity: str, until: int, time: int) -> None:
        """Ends the entity's alerts that began up to `until`."""
        for name, alerts in self.open.items():
            if entity in alerts and alerts[entity].start <= until:
                self._end(name, entity, time)

    def recall(self, episodes: Iterable[Episode], has_window: Callable[[str], bool]) -> None:
        """Takes on what has been published. Alerts whose rule or entity has gone are ended."""
        told = sorted((one for one in episodes if one.rule), key=lambda one: one.end is not None)
        for episode in {one.id: one for one in told}.values():
            alerts, entity = self.open.get(episode.rule or ""), episode.entity or ""
            if episode.end is not None:
                if alerts and entity in alerts and alerts[entity].id == episode.id:
                    del alerts[entity]
            elif alerts is not None and has_window(entity):
                alerts[entity] = episode
            else:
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
