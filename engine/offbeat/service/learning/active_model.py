"""The model that this worker forecasts with."""

from dataclasses import replace

from offbeat.base.archive import pack
from offbeat.base.errors import UsageError
from offbeat.forecasting.calibration import Calibration
from offbeat.forecasting.forecaster import Forecaster
from offbeat.forecasting.trained import TrainedModel
from offbeat.learning.learner import forecaster_for
from offbeat.learning.release import Release
from offbeat.learning.versions import Catalogue
from offbeat.service.context import log
from offbeat.settings import KafkaSettings, Settings
from offbeat_connectors.log import chunks
from offbeat_connectors.log.interface import Log, Outgoing
from offbeat_models import ModelError


class ActiveModel:
    """What this worker forecasts with: the latest release, or the model that it was started with."""

    def __init__(self, settings: Settings, given: TrainedModel | None) -> None:
        self._settings = settings
        self.forecaster = self._given = Forecaster(settings, given)  # replaced whole, so swaps are atomic
        self.unheard = self._unsent = given  # until a release shows that the Learner has heard of it
        self.term, self.catalogue, self._was_given = -1, Catalogue(), given is not None
        self.catalogue.start_from(settings.model.start)
        self._refused: str | None = None

    async def introduce(self, cluster: Log, kafka: KafkaSettings, latest: Release | None) -> None:
        """Sends the given model to the Learner, wherever that is, unless it is the one that was given last."""
        if self._unsent and not (latest and latest.catalogue.given == self._given.name):
            parts = (pack("command", {"command": "give"}, {"chunk": c}) for c in chunks.split(self._unsent.to_bytes()))
            await cluster.send(Outgoing(kafka.own("evidence"), part, partition=0) for part in parts)
        self._unsent = None

    def update(self, release: Release) -> None:
        catalogue, frozen, self.term = release.catalogue, not self._settings.learning.enabled, release.term
        self.catalogue = catalogue
        if catalogue.has(self._given.name):
            self.unheard = None
        if not catalogue.pinned and (self.unheard or (frozen and self._was_given)):
            self.forecaster = self._given
            return
        try:
            release = replace(release, calibration=Calibration()) if frozen else release
            self.forecaster = forecaster_for(release, self._settings, self.forecaster)
        except (UsageError, ModelError) as error:  # made under other settings, or by another release of Offbeat
            if self._refused != catalogue.serving:
                log.error("not serving the model %s: %s", catalogue.serving, error)
            self._refused = catalogue.serving
