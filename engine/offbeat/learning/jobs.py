"""One training run: judge models on data that none of them has seen, then train the next candidate.

`run` is a pure function of its Job. The service calls it in another process, and the backtest in line.
"""

from dataclasses import dataclass, field, replace

from offbeat import training
from offbeat.base.arrays import Records
from offbeat.base.errors import UsageError
from offbeat.forecasting.calibration import Calibration
from offbeat.forecasting.forecaster import Forecaster
from offbeat.forecasting.trained import TrainedModel
from offbeat.history import History
from offbeat.intake.entity_table import EntityTable
from offbeat.learning.spans import Tallies, tally
from offbeat.learning.trials import Comparison, Trial
from offbeat.settings import Settings
from offbeat.training.fine_tuning import averaged, fine_tune
from offbeat.windows.variables import Variables
from offbeat_models import ModelError

# In standard errors of the gain.
PROMOTE_AT = 2.0
ROLL_BACK_AT = 3.0
MIN_GAIN, MIN_REGRESSION = 0.001, 0.01
EARLIER_TRIALS = 0.7  # the weight that a trial keeps, at each later one against the same model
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
    calibration: Calibration = field(default_factory=Calibration)
    table: EntityTable = field(default_factory=EntityTable)


@dataclass(frozen=True)
class Outcome:
    candidate_trial: Trial | None = None
    predecessor_trial: Trial | None = None
    candidate: bytes | None = None  # the next one; None if there was too little to train on
    student: bytes | None = None
    failure: str | None = None
    earlier: tuple[float, float] = (0, 0)  # the `record` before this run
    tallies: Tallies = field(default_factory=dict)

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
    history = History(job.log, variables, settings, job.table, fair=True)
    serving, candidate, student, predecessor = (
        TrainedModel.from_bytes(data) if data else None
        for data in (job.serving, job.candidate, job.student, job.predecessor)
    )
    judged, fresh = Outcome(earlier=job.record), history.origins(since=job.cycle) > 0
    forecaster = Forecaster.of(settings, serving)
    if fresh and (candidate or job.on_probation):
        comparison = Comparison(history, settings, job.cycle, forecaster)
        trials = (
            comparison.trial(candidate) if candidate else None,
            comparison.trial(predecessor) if job.on_probation else None,
        )
        judged = Outcome(*trials, earlier=job.record)
    if fresh:
        judged = replace(judged, tallies=tally(history, settings, job.cycle, forecaster.calibrated(job.calibration)))
    if judged.rolls_back or not history.origins():  # before any training, whose failure must not stop a rollback
        return judged

    serving = None if serving and serving.encoder.general else serving  # `train` starts from that one by itself
    # While the settings ask for another architecture than the one serving, its candidate is given time to catch up.
    losing = judged.candidate_trial and not judged.candidate_trial.gain > -ABANDON_AT
    if (losing and (not serving or (_as_asked(serving, settings) and not _lacks_inputs(serving, history)))) or not (
        candidate and student
    ):
        candidate = student = serving
    try:
        if not (candidate and student and _as_asked(student, settings)):
            candidate = student = training.train(history, settings)
        elif _outgrown(student, history, job.cycle) or _lacks_inputs(student, history):
            candidate = student = training.train(history, settings, like=student.network)
        elif fresh:
            student = fine_tune(student, history, job.cycle, settings)
            candidate = averaged(candidate, student)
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


def _lacks_inputs(model: TrainedModel, history: History) -> bool:
    """Whether there are neighbours or constants now, for which it has no place."""
    neighbours, known = training.neighbours_in(history), {own.name for own in model.encoder.constants}
    new_constants = any(own.name not in known for own in training.constants_in(history))
    return new_constants or neighbours not in (None, model.encoder.neighbours)


def _outgrown(model: TrainedModel, history: History, cycle: int) -> bool:
    """Whether a model that learned only from a young stream is better trained afresh: each time its data doubles."""
    learned, now = model.encoder.experience, history.origins()
    from_stream = learned < 1.05 * max(now - history.origins(since=cycle), 1)
    return from_stream and learned < YOUNG_ORIGINS and int(now).bit_length() > int(learned).bit_length()
