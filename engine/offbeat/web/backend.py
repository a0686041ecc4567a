"""What the HTTP side asks of the service, or of the demo."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, Field

from offbeat.base.episodes import Episode
from offbeat.engine.engine import Engine
from offbeat.intake.intake import Receipt
from offbeat.intake.journal import Acknowledgement
from offbeat.learning.versions import Catalogue
from offbeat.metrics import Metrics
from offbeat.settings import Settings
from offbeat_errors import OffbeatError

KEPT_OPEN, KEPT_DRIFTS, KEPT_ENDED = 20_000, 500, 5000
Waiting = Literal["waiting for Kafka", "waiting for its disk"]
Way = Literal["http", "hl7", "mllp"]  # by which a record was posted; the last two take only HL7


class Status(BaseModel):
    status: Literal["starting", "joining", "restoring", "ready", "stopping"] | Waiting
    partitions_left: int = Field(default=0, description="Journal partitions whose windows are not yet whole.")
    batches_left: int = Field(default=0, description="Journal batches left to apply, in those already loaded.")


class Elsewhere(OffbeatError):
    """Another worker owns the entity. Its argument is that worker's base URL."""


class Unavailable(OffbeatError):
    """What was asked cannot be done just now. Its argument says why."""


@dataclass
class AlertBook:
    """From the alerts topic: sensor faults that are open, the latest drift episodes, and the latest ended alerts."""

    faults: dict[tuple[str | None, str | None], Episode] = field(default_factory=dict)
    drifts: dict[str, Episode] = field(default_factory=dict)
    hides: Callable[[Episode, float], bool] = lambda episode, written: False  # erased, or no longer kept
    # By whether they are historic, so that an archive cannot push out the alerts that paged someone.
    _ended: dict[bool, dict[str, tuple[Episode, float]]] = field(default_factory=lambda: {False: {}, True: {}})

    def ended(self, *, historic: bool = False) -> list[Episode]:
        """Returns them newest first."""
        kept = reversed(self._ended[historic].values())
        return [episode for episode, written in kept if not self.hides(episode, written)]

    def drop_hidden(self) -> None:
        """To be called after each erasure."""
        for ended in self._ended.values():
            for key, (episode, written) in list(ended.items()):
                if self.hides(episode, written):
                    del ended[key]

    def add(self, episode: Episode, written: float = 0) -> None:
        """`written` is in milliseconds."""
        ended = self._ended[episode.historic]
        if episode.rule and episode.end is not None and not self.hides(episode, written):
            ended[episode.id] = episode, written
        if len(ended) > KEPT_ENDED:
            del ended[next(iter(ended))]
        if episode.entity is None:
            self.drifts[episode.id] = episode
        elif episode.end is None and not episode.rule:
            self.faults[episode.entity, episode.variable] = episode
        elif not episode.rule:
            self.faults.pop((episode.entity, episode.variable), None)
        if len(self.faults) > KEPT_OPEN:
            del self.faults[next(iter(self.faults))]
        if len(self.drifts) > KEPT_DRIFTS:
            del self.drifts[next(iter(self.drifts))]


async def _not_yet(*arguments: object) -> Any:
    raise Unavailable("this worker is starting")


async def _no_peers() -> list[str]:
    return []


@dataclass
class Backend:
    """HTTP starts before the engine, which fills these in. Work on Engines is given the time, and runs in its turn."""

    settings: Settings  # replaced when the alert rules change
    metrics: Metrics
    status: Callable[[], Status] = lambda: Status(status="starting")
    visit: Callable[[str, Callable[[Engine, int], Any]], Awaitable[Any]] = _not_yet  # the one that owns an entity
    visit_all: Callable[[Callable[[list[Engine], int], Any]], Awaitable[Any]] = _not_yet  # those of this worker
    submit: Callable[[bytes, str | None, Way], Awaitable[Receipt]] = _not_yet
    # An entity's newest forecast as it was published, of those whose "issued_at" or "origin" is up to a time.
    published: Callable[[str, int, Any], Awaitable[bytes | None]] = _not_yet
    erase: Callable[[str, float], Awaitable[dict[str, Any]]] = _not_yet  # only an `id`, if it takes longer than that
    acknowledge: Callable[[Acknowledgement, float], Awaitable[Episode | None]] = _not_yet  # None if it takes longer
    receipt: Callable[[str], dict[str, Any] | None] = lambda number: None
    peers: Callable[[], Awaitable[list[str]]] = _no_peers  # the base URLs of the other workers that own partitions
    catalogue: Callable[[], Catalogue] = Catalogue
    book: AlertBook = field(default_factory=AlertBook)
    rules_fault: str | None = None  # why the settings file's rules are not those in force
    title: str = ""
