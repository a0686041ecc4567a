"""The Learner: evidence in; releases, training jobs and drift episodes out.

It needs no clock. Time passes for it as entities complete strides, and data is ordered by cycle: the number of
training runs started before it arrived. So one wrong timestamp can neither start nor stop learning. Only
`expire` is given the time.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np
import polars as pl

from offbeat.base.arrays import Ints, keys_of
from offbeat.base.episodes import Episode
from offbeat.base.errors import StateError
from offbeat.base.fairness import limit_of, weighted
from offbeat.forecasting.calibration import PRETRAINED, Calibration
from offbeat.forecasting.forecaster import Forecaster
from offbeat.forecasting.pretrained import shipped
from offbeat.forecasting.trained import TrainedModel
from offbeat.history import origin_gap
from offbeat.history.log import ARCHIVED
from offbeat.intake.entity_table import EntityTable
from offbeat.learning.calibrator import Calibrator
from offbeat.learning.influence import MAX_PACES, OriginRates
from offbeat.learning.jobs import MIN_GAIN, Job, Outcome
from offbeat.learning.release import Release
from offbeat.learning.replay import ReplayStore
from offbeat.learning.spans import Tallies, accumulated, solved
from offbeat.learning.trials import Trial
from offbeat.learning.versions import Action, Catalogue, Event, Version
from offbeat.monitoring.drift import Drift, Watch
from offbeat.monitoring.evidence import Evidence
from offbeat.monitoring.scoring import Scores
from offbeat.settings import Settings
from offbeat.windows.variables import Variables, renumbered
from offbeat_models import ModelError

DEFAULT_EVERY_TIMESCALES = 4
MIN_ORIGINS = 48  # new since the last run, to train on and to judge by
MANY_ORIGINS = 5000  # enough to run early, since entities may be too short-lived for a period to pass
MIN_NEW_SHARE = 0.01  # of the replay store: runs grow rarer as each day adds less
MIN_ARCHIVED = 500  # readings, for an archive that is half of the store to start a run by itself
PROBATION_RUNS = 3
MAX_BACKOFF = 4  # times the period, while candidates keep being refused
CANDIDATE, STUDENT = IN_TRAINING = ("candidate", "student")


@dataclass
class EvidencePosition:
    """The latest evidence from one journal partition."""

    journal: int
    first: int = -1
    last: int = -1
    piece: int = 0
    overlaps: bool = False  # it covers some offsets that earlier evidence did
    reach: int = -1  # the highest offset that any evidence has covered
    whole: int = -1  # the same, of evidence whose last piece came: a crash can fall between pieces

    def advance(self, evidence: Evidence) -> bool:
        """False if it holds nothing new."""
        same = (evidence.first, evidence.last) == (self.first, self.last)
        if evidence.last <= self.whole or (same and evidence.piece <= self.piece):
            return False
        if not same:
            self.overlaps = evidence.first <= self.reach
        self.first, self.last, self.piece = evidence.first, evidence.last, evidence.piece
        self.reach = max(self.reach, evidence.last)
        if evidence.piece == evidence.pieces - 1:
            self.whole = evidence.last
        return True


@dataclass
class Progress:
    """The Learner's plain state."""

    catalogue: Catalogue = field(default_factory=Catalogue)
    watches: dict[str, Watch] = field(default_factory=dict)
    faults: dict[str, int] = field(default_factory=dict)  # the start of each open sensor episode
    bookmarks: dict[int, EvidencePosition] = field(default_factory=dict)  # by journal partition
    time: int = 0  # event time of recent evidence; it only dates events
    cycle: int = 0
    unfinished: bool = False  # the run on the cycle before has yet to give its outcome
    scores: int = 0  # counted, ever
    new_origins: dict[int, int] = field(default_factory=dict)  # by entity key, in this cycle
    new_readings: int = 0
    new_archived: int = 0  # of those
    paces: dict[int, float] = field(default_factory=dict)  # by entity key
    arrival: int = 0  # of the latest evidence
    record: tuple[float, float] = (0, 0)  # of the candidates' trials against the serving model
    drifted: bool = False  # an episode has opened in this cycle
    hurried: bool = False  # the last run was started early by drift
    refusals: int = 0
    probation: int = 0
    tallies: Tallies = field(default_factory=dict)  # of spans and alert rules


def forecaster_for(release: Release, settings: Settings, current: Forecaster) -> Forecaster:
    """Loads the model only if `current` has another."""
    if current.name != release.catalogue.serving:
        built_in = shipped() if release.catalogue.serving == PRETRAINED else None
        model = TrainedModel.from_bytes(release.model) if release.model else built_in
        current = Forecaster.of(settings, model)
    return current.calibrated(release.calibration)


class Learner:
    def __init__(
        self, settings: Settings, progress: Progress | None = None, variables: list[str] | None = None
    ) -> None:
        self.settings = settings
        self.progress = progress or Progress()
        self.catalogue = self.progress.catalogue
        self.catalogue.start_from(settings.model.start)
        self.variables = Variables(settings.variables, settings.limits.variables, variables or ())
        self.models: dict[str, bytes] = {}  # the catalogue's, and those IN_TRAINING
        self.replay = ReplayStore(settings, self.variables)
        self.calibrator = Calibrator(settings.forecast, self.variables, blend=settings.learning.blend)
        self.drift = Drift(
            self.variables, origin_gap(settings.forecast) // 2, self.progress.watches, self.progress.faults
        )
        self._origin_rates = OriginRates(settings.forecast, self.progress.paces)
        self.news: list[Episode | Event] = []  # for the caller to take and clear
        self._running: Job | None = None
        self._spans = solved(self.progress.tallies, settings.forecast.interval)

    def observe(self, evidence: Evidence, partition: int = 0) -> None:
        progress, bookmark = self.progress, self.progress.bookmarks.get(partition)
        if bookmark is None or bookmark.journal != evidence.journal:
            bookmark = progress.bookmarks[partition] = EvidencePosition(evidence.journal)
        if not bookmark.advance(evidence):
            return
        names = pl.Series(evidence.variables, dtype=pl.String)
        if ((numbers := self.variables.admit(names)) < 0).any():
            self._forget_least_seen()
            numbers = self.variables.admit(names)
        if self.settings.learning.enabled and self.settings.learning.fine_tune:
            readings = renumbered(evidence.readings, numbers)
            archived = readings["cycle"] == ARCHIVED
            readings["cycle"] = np.where(archived, ARCHIVED, progress.cycle)
            readings["arrival"] = evidence.arrival
            self.replay.add(readings)
            if not bookmark.overlaps:
                progress.new_readings += len(readings)
                progress.new_archived += int(archived.sum())
        # After a crash an Engine may cover some offsets again, in a batch that reaches further. Its readings and
        # sensor changes can safely be repeated; its sums cannot, and are passed over.
        if not bookmark.overlaps:
            self._count(evidence, numbers)
        self.news += self.drift.add_sensors(evidence.sensors)

    def _forget_least_seen(self) -> None:
        """Frees a quarter of the room for variables, so that junk names cannot keep real ones out."""
        names, watches = self.variables.names, self.drift.watches
        pairs = np.array([watches[name].habits[0] if name in watches else 0 for name in names])
        numbers = self.variables.keep(np.argsort(pairs, kind="stable")[len(names) // 4 + 1 :])
        self.replay.renumber(numbers)
        self.calibrator.renumber(numbers)
        for number in np.flatnonzero(numbers < 0):
            self.news += self.drift.forget(names[number], self.progress.time)

    def _count(self, evidence: Evidence, numbers: Ints) -> None:
        progress, stretches = self.progress, renumbered(evidence.stretches, numbers)
        same_horizons = tuple(evidence.horizons) == self.settings.forecast.horizons
        scores = Scores(self.variables, renumbered(evidence.scores if same_horizons else evidence.scores[:0], numbers))
        progress.scores += len(scores.rows)
        if len(stretches):
            progress.time = int(np.median(stretches["time"]))
        # Partitions and hosts may be a little behind each other. A clock that was far ahead is given up.
        if (
            evidence.arrival > progress.arrival
            or progress.arrival - evidence.arrival > self.settings.forecast.idle_limit
        ):
            self._origin_rates.pass_time(max(evidence.arrival - progress.arrival, 0))
            progress.arrival = evidence.arrival
        weights = self._origin_rates.add(evidence.origins)
        episodes = self.drift.add(stretches, scores, weights)
        self.news += episodes
        if self.settings.learning.enabled:
            progress.drifted |= any(episode.end is None for episode in episodes)
            if len(progress.new_origins) < MAX_PACES:
                progress.new_origins = dict(Counter(progress.new_origins) + Counter(evidence.origins))
            if len(scores.rows):
                self.calibrator.add(scores, weighted(scores.rows["entity"], weights))

    def release(self, term: int = 0) -> Release:
        calibration = Calibration()
        if self.settings.learning.enabled:
            calibration = replace(self.calibrator.calibration(), stretches=self._spans[0], log_odds=self._spans[1])
        return Release(self.catalogue, self.models.get(self.catalogue.serving), calibration, term)

    def next_job(self, table: EntityTable | None = None) -> Job | None:
        """A training run, if one is due. Give its outcome to `finish` before asking for another.

        A Learner that was saved during a run gives that run again, on the same readings.
        """
        progress, catalogue, learning = self.progress, self.catalogue, self.settings.learning
        if self._running or catalogue.pinned or not (learning.enabled and learning.fine_tune):
            return None
        if progress.unfinished:  # newer readings are kept from it, since its candidate is to be judged on them
            log = self.replay.rows().compress(self.replay.rows()["cycle"] < progress.cycle)
        elif self._end_cycle_if_due():
            log = self.replay.rows()
        else:
            return None
        on_probation = progress.probation > 0 and catalogue.predecessor is not None
        progress.unfinished = True
        self._running = Job(
            settings=self.settings,
            cycle=progress.cycle - 1,
            variables=list(self.variables.names),
            log=log,
            serving=self._stored(catalogue.serving),
            candidate=self.models.get(CANDIDATE),
            student=self.models.get(STUDENT),
            on_probation=on_probation,
            predecessor=self._stored(catalogue.predecessor) if on_probation else None,
            record=progress.record,
            calibration=self.calibrator.calibration(),
            table=table or EntityTable(),
        )
        return self._running

    def _end_cycle_if_due(self) -> bool:
        progress, learning, forecast = self.progress, self.settings.learning, self.settings.forecast
        counts = np.fromiter(progress.new_origins.values(), float)
        counts = counts.clip(max=limit_of(counts, 1))  # no one entity sets the pace
        origins, elapsed = counts.sum(), counts.max(initial=0) * origin_gap(forecast)
        backoff = min(2 ** (progress.refusals // 3), MAX_BACKOFF)
        period = backoff * (learning.every or max(DEFAULT_EVERY_TIMESCALES * forecast.timescale, 2 * forecast.longest))
        worthwhile = learning.every or progress.new_readings >= backoff * MIN_NEW_SHARE * self.replay.size
        periodic = bool(worthwhile) and (elapsed >= period or origins >= backoff * MANY_ORIGINS)
        due = origins >= MIN_ORIGINS and (periodic or (progress.drifted and not progress.hurried))
        if not due and progress.new_archived < max(MIN_ARCHIVED, self.replay.size / 2):
            return False
        progress.refusals *= not progress.drifted
        progress.cycle, progress.new_origins, progress.new_readings = progress.cycle + 1, {}, 0
        progress.new_archived = 0
        progress.drifted, progress.hurried = False, not periodic
        return True

    def finish(self, job: Job, outcome: Outcome) -> None:
        if job is not self._running:  # an operator changed the serving model meanwhile
            return
        catalogue, progress = self.catalogue, self.progress
        self._running, progress.unfinished = None, False
        trial, review = outcome.candidate_trial, outcome.predecessor_trial
        if either := trial or review:
            catalogue.score(catalogue.serving, either.serving)
        progress.probation -= review is not None
        progress.record, progress.tallies = outcome.record, accumulated(progress.tallies, outcome.tallies)
        self._spans = solved(progress.tallies, self.settings.forecast.interval)
        if trial and job.candidate:
            self._judge(TrainedModel.version_of(job.candidate), job.candidate, trial, outcome.promotes)
        if review and outcome.rolls_back:
            self._step_back(f"the model before it was {_margin(review)} on later data")
        if outcome.failure:
            self._abandon_training()
            self._note("failed", catalogue.serving, outcome.failure)
        elif outcome.candidate and outcome.student:
            self.models |= {CANDIDATE: outcome.candidate, STUDENT: outcome.student}

    def erase(self, entities: Sequence[str]) -> list[str]:
        """Returns those that it had readings of. A run under way stands, or frequent erasures would stop learning."""
        keys = keys_of(entities)
        stored = self.replay.erase(keys)
        self._forget(keys)
        self.drift.erase(entities, keys.tolist())
        return list(compress(entities, stored))

    def expire(self, now: int) -> bool:
        """Forgets the stays that ended `learning.keep_closed` ago, and says whether there were any."""
        gone = self.replay.expire(now)
        if gone is not None:
            self._forget(gone)
        return gone is not None

    def _forget(self, keys: Ints) -> None:
        """Drops these entities' sums of scores and counts of origins."""
        records = self.calibrator.records
        records[np.isin(records["key"] - records["kind"], keys)] = 0
        for key in keys.tolist():
            self.progress.new_origins.pop(key, None)
            self.progress.paces.pop(key, None)

    def give(self, model: TrainedModel) -> None:
        """An operator's model serves, unless another is pinned. Given twice running, what was learned goes on."""
        if model.version != self.catalogue.given:
            if not self.catalogue.pinned:
                self._change_course()
                self.catalogue.given = model.version
                self.catalogue.serve(model.version)
            self._keep(Version(model.version, "given", self.progress.time), model.to_bytes())
            self._note("given", model.version, "the service was started with it")

    def pin(self, version: str) -> None:
        """Serves a kept version, and stops training until `unpin`."""
        if self.catalogue.has(version):
            self._change_course()
            self.catalogue.pin(version)
            self._note("pinned", version, "by an operator")

    def unpin(self) -> None:
        if self.catalogue.pinned:
            self.catalogue.pinned = False
            self._note("unpinned", self.catalogue.serving, "by an operator")

    def roll_back(self, version: str) -> None:
        """Steps back from `version`, if it is still the one serving."""
        if self.catalogue.serving == version and self.catalogue.predecessor:
            self._change_course()
            self._step_back("by an operator")

    def drop_misfits(self) -> None:
        """After a change of settings. A model that cannot be read is not dropped: another worker may read it."""
        for name, data in list(self.models.items()):
            try:
                reason = TrainedModel.from_bytes(data).misfit(self.settings)
            except ModelError as error:
                raise StateError(f"cannot use the stored model {name}: {error}") from None
            if reason:
                del self.models[name]
                if name not in IN_TRAINING:
                    self.catalogue.drop(name)
                    self._note("dropped", name, reason)

    def _stored(self, name: str | None) -> bytes | None:
        return shipped().to_bytes() if name == PRETRAINED else self.models.get(name or "")

    def _judge(self, name: str, data: bytes, trial: Trial, promotes: bool) -> None:
        reason = f"{_margin(trial)} than {self.catalogue.serving} on later data"
        if promotes:
            self.catalogue.serve(name)
            self._keep(Version(name, "learned", self.progress.time, trial.challenger), data)
            self.progress.probation, self.progress.refusals, self.progress.record = PROBATION_RUNS, 0, (0, 0)
        elif trial.gain > MIN_GAIN:
            reason += ", which could still be luck"
        else:
            self.progress.refusals += 1
        self._note("promoted" if promotes else "refused", name, reason)

    def _step_back(self, reason: str) -> None:
        name, self.progress.probation = self.catalogue.line.pop(), 0
        self.progress.record = (0, 0)
        self._note("rolled back", name, f"to {self.catalogue.serving}: {reason}")

    def _abandon_training(self) -> None:
        for name in IN_TRAINING:
            self.models.pop(name, None)
        self.progress.record = (0, 0)

    def _change_course(self) -> None:
        self._abandon_training()
        self._running, self.progress.unfinished = None, False
        self.progress.probation = self.progress.refusals = 0

    def _keep(self, version: Version, data: bytes) -> None:
        if not self.catalogue.has(version.name):
            self.catalogue.versions.append(version)
            self.models[version.name] = data
        self.catalogue.trim(self.settings.learning.keep_versions)
        self.models = {
            name: kept for name, kept in self.models.items() if name in IN_TRAINING or self.catalogue.has(name)
        }

    def _note(self, action: Action, version: str, reason: str) -> None:
        self.catalogue.events.append(Event(action, version, self.progress.time, reason))
        self.news.append(self.catalogue.events[-1])
        self.catalogue.trim(self.settings.learning.keep_versions)


def _margin(trial: Trial) -> str:
    return f"{abs(trial.gain):.1%} (±{trial.uncertainty:.1%}) {'better' if trial.gain > 0 else 'worse'}"
