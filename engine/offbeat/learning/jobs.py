"""One training run: judge models on data that none of them has seen, then train the next candidate.

`run` is a pure function of its Job. The service calls it in another process, and the backtest in line.
"""

from dataclasses import dataclass, replace

import numpy as np

from offbeat import training
from offbeat.arrays import Floats, Records
from offbeat.errors import UsageError
from offbeat.fairness import fair_weights
from offbeat.forecaster import Forecaster
from offbeat.history import Examples, History
from offbeat.settings import Settings
from offbeat.trained import TrainedModel
from offbeat.variables import Variables
from offbeat_models import ModelError

TRIAL_WINDOWS = 1024
TRIAL_CELLS = 1_000_000
MIN_GROUPS = 8  # separate stretches of an entity's time, below which a trial decides nothing
INTERVAL_WEIGHT = 0.1  # of the interval score, which is about six times the absolute error
# In standard errors of the gain.
PROMOTE_AT = 2.0
ROLL_BACK_AT = 3.0
MIN_GAIN, MIN_REGRESSION = 0.001, 0.01
EARLIER_TRIALS = 0.7  # the weight that a trial keeps, at each later one against the same model
LOSS_LEAD = 2.0  # an entity's losses stand out past this multiple of the next one's
YOUNG_ORIGINS = 10_000
ABANDON_AT = 0.1  # a candidate this much worse than the serving model is not trained further


@dataclass(frozen=True)
class Job:
    """Models are bytes, and None stands for the baseline."""

    settings: Settings
    cycle: int  # the rows of this cycle arrived after every model below was trained
    variables: list[str]
    log: Records
    serving: bytes | None
    candidate: bytes | None  # a running average of the student's weights
    student: bytes | None
    on_probation: bool  # whether to hold the serving model against the one before it
    predecessor: bytes | None
    record: tuple[float, float] = (0, 0)  # see Outcome


@dataclass(frozen=True)
class Trial:
    """A challenger against the serving model."""

    gain: float  # the share by which its loss is lower
    uncertainty: float  # the standard error of that
    challenger: float | None  # mean absolute errors over persistence's
    serving: float | None


@dataclass(frozen=True)
class Outcome:
    candidate_trial: Trial | None = None
    predecessor_trial: Trial | None = None
    candidate: bytes | None = None  # the next one; None if there was too little to train on
    student: bytes | None = None
    failure: str | None = None
    earlier: tuple[float, float] = (0, 0)  # the `record` before this run

    @property
    def record(self) -> tuple[float, float]:
        """The fading sum of successive candidates' gains over the serving model, and its variance.

        Each is the last with a little more training, and each trial has new data, so the evidence adds up.
        """
        if not (trial := self.candidate_trial):
            return self.earlier
        gains, variance = self.earlier
        return max(EARLIER_TRIALS * gains, 0) + trial.gain, EARLIER_TRIALS**2 * variance * (
            gains > 0
        ) + trial.uncertainty**2

    @property
    def promotes(self) -> bool:
        trial, (gains, variance) = self.candidate_trial, self.record
        proven = trial is not None and trial.gain > MIN_GAIN and gains > PROMOTE_AT * variance**0.5
        return proven and not self.rolls_back

    @property
    def rolls_back(self) -> bool:
        """Unless the candidate does better still."""
        trial, rival = self.predecessor_trial, self.candidate_trial.gain if self.candidate_trial else 0
        return trial is not None and trial.gain > max(ROLL_BACK_AT * trial.uncertainty, MIN_REGRESSION, rival)


def run(job: Job) -> Outcome:
    settings = job.settings
    variables = Variables(settings.variables, len(job.variables), job.variables)
    history = History(job.log, variables, settings.forecast, fair=True)
    serving, candidate, student, predecessor = (
        TrainedModel.from_bytes(data) if data else None
        for data in (job.serving, job.candidate, job.student, job.predecessor)
    )
    judged, fresh = Outcome(earlier=job.record), history.origins(since=job.cycle) > 0
    if fresh and (candidate or job.on_probation):
        judge = _Judge(history, job, serving)
        trials = judge.trial(candidate) if candidate else None, judge.trial(predecessor) if job.on_probation else None
        judged = Outcome(*trials, earlier=job.record)
    if judged.rolls_back or not history.origins():  # before any training, whose failure must not stop a rollback
        return judged

    # While the settings ask for another architecture than the one serving, its candidate is given time to catch up.
    losing = judged.candidate_trial and not judged.candidate_trial.gain > -ABANDON_AT
    if (losing and (not serving or _as_asked(serving, settings))) or not (candidate and student):
        candidate = student = serving
    try:
        if not (candidate and student and _as_asked(student, settings)):
            candidate = student = training.train(history, settings)
        elif _outgrown(student, history, job.cycle):
            candidate = student = training.train(history, settings, like=student.network)
        elif fresh:
            student = training.fine_tune(student, history, job.cycle, settings)
            candidate = training.averaged(candidate, student)
        else:
            return judged
    except (ModelError, UsageError) as error:
        return replace(judged, failure=str(error))
    return replace(judged, candidate=candidate.to_bytes(), student=student.to_bytes())


def _as_asked(model: TrainedModel, settings: Settings) -> bool:
    """Whether it has the architecture that the settings name. Where they are silent, any will do."""
    network, asked = model.network, settings.model
    named = "name" not in asked.model_fields_set or asked.name == network.name
    options = asked.architecture(settings.forecast.lookback)
    return named and all(network.options.get(key, value) == value for key, value in options.items())


def _outgrown(model: TrainedModel, history: History, cycle: int) -> bool:
    """Whether a model that learned only from a young stream is better trained afresh: each time its data doubles."""
    learned, now = model.encoder.experience, history.origins()
    from_stream = learned < 1.05 * max(now - history.origins(since=cycle), 1)
    return from_stream and learned < YOUNG_ORIGINS and int(now).bit_length() > int(learned).bit_length()


class _Judge:
    """Tries models on the same windows, whose origins and targets all arrived in the job's cycle."""

    def __init__(self, history: History, job: Job, serving: TrainedModel | None) -> None:
        self._settings, self._variables = job.settings, history.variables
        rng = np.random.default_rng([job.settings.seed, job.cycle, 1])
        chances = history.chances((history.row_cycle >= job.cycle).astype(float))
        cells = len(history.draw(rng, 8, chances).windows.cells) / 8
        count = int(np.clip(TRIAL_CELLS / (cells + 1), 32, min(TRIAL_WINDOWS, 32 + 2 * history.origins(job.cycle))))
        examples = history.draw(rng, count, chances, since=job.cycle)
        series = Forecaster(job.settings, serving).describe(examples.windows, self._variables)
        found = series.find(examples.queries.window, examples.queries.variable)
        queries, actual = examples.queries.keep(found >= 0), examples.actual[found >= 0]
        self._examples = Examples(examples.windows, examples.life, queries, actual)
        self._naive = abs(self._variables.change(queries.variable, series.features["last"][found[found >= 0]], actual))
        # Windows of one entity within a timescale of each other share their targets, so they count as one.
        blocks = np.stack([examples.life, examples.windows.origin // job.settings.forecast.timescale])
        self._entity = history.entity[examples.life[queries.window]]
        self._nearness = training.nearness(queries.time - examples.windows.origin[queries.window], history.forecast)
        self._group = np.unique(blocks[:, queries.window], axis=1, return_inverse=True)[1]
        self._serving = self._losses(serving)

    def trial(self, challenger: TrainedModel | None) -> Trial | None:
        if self._group.max(initial=0) + 1 < MIN_GROUPS:
            return None
        if challenger and not all(weights.isfinite().all() for weights in challenger.network.parameters()):
            return Trial(-1.0, 0.0, None, None)
        (loss, error), (serving_loss, serving_error) = self._losses(challenger), self._serving
        variable = self._examples.queries.variable
        share = self._shares(size := loss + serving_loss + self._naive)
        # Each variable counts by the square root of its targets, whatever its unit. Persistence's error is in the
        # divisor so that a variable which both models all but nail, like rain in a dry week, cannot decide.
        weight = np.sqrt(np.bincount(variable, share)) / np.bincount(variable, share * size).clip(1e-30)
        weight = share * (weight * (np.bincount(variable, share * self._naive) > 0))[variable]
        gains = np.bincount(self._group, weight * (serving_loss - loss)) / max(float(weight @ serving_loss), 1e-30)
        # As for Student's t, few groups understate it.
        uncertainty = float(gains.std(ddof=3) * np.sqrt(len(gains)))
        return Trial(
            float(gains.sum()), uncertainty, self._relative(error, share), self._relative(serving_error, share)
        )

    def _shares(self, size: Floats) -> Floats:
        """Each target's weight within its variable. An entity whose losses stand out has next to no say."""
        shares, variable = self._nearness.copy(), self._examples.queries.variable
        for number in np.unique(variable):
            own = np.flatnonzero(variable == number)
            shares[own] *= fair_weights(self._entity[own], size[own], LOSS_LEAD) ** 2
        return shares

    def _losses(self, model: TrainedModel | None) -> tuple[Floats, Floats]:
        """Per target: the loss that decides, and the absolute error within it."""
        forecaster, examples, variable = (
            Forecaster(self._settings, model),
            self._examples,
            self._examples.queries.variable,
        )
        answers = forecaster.answer(forecaster.describe(examples.windows, self._variables), examples.queries)
        miss = self._variables.change(variable, answers.value, examples.actual)
        below, above = answers.workings["below"], answers.workings["above"]
        outside = (miss - above).clip(0) + (-miss - below).clip(0)
        interval_score = below + above + 2 / (1 - self._settings.forecast.interval) * outside
        return abs(miss) + INTERVAL_WEIGHT * interval_score, abs(miss)

    def _relative(self, error: Floats, share: Floats) -> float | None:
        variable = self._examples.queries.variable
        counts, errors, naive = (np.bincount(variable, share * column) for column in (1, error, self._naive))
        defined = (errors > 0) & (naive > 0)
        if not defined.any():
            return None
        return float(np.exp(np.average(np.log(errors[defined] / naive[defined]), weights=np.sqrt(counts[defined]))))
