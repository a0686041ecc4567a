"""Which model serves, which served before it, and why."""

from dataclasses import dataclass, field
from typing import Literal

from offbeat.forecasting.calibration import BASELINE, BUILT_IN, PRETRAINED

Action = Literal["given", "promoted", "refused", "rolled back", "pinned", "unpinned", "dropped", "failed"]
KEPT_EVENTS = 200


@dataclass(frozen=True)
class Event:
    action: Action
    version: str
    time: int  # event time of the newest evidence
    reason: str


@dataclass
class Version:
    name: str
    source: Literal["given", "learned"]
    time: int
    relative_mae: float | None = None  # in its latest trial, on data that it had not trained on


@dataclass
class Catalogue:
    """Plain data, small enough to publish with every release."""

    versions: list[Version] = field(default_factory=list)  # oldest first
    line: list[str] = field(default_factory=lambda: [BASELINE])  # those a rollback steps through; the last one serves
    pinned: bool = False
    given: str | None = None  # the model that an operator last started the service with, unless a pin has set it aside
    events: list[Event] = field(default_factory=list)

    @property
    def serving(self) -> str:
        return self.line[-1]

    @property
    def predecessor(self) -> str | None:
        return self.line[-2] if len(self.line) > 1 else None

    def has(self, name: str) -> bool:
        return name in BUILT_IN or any(version.name == name for version in self.versions)

    def start_from(self, start: str) -> None:
        """Has a rollback end where `model.start` says. A pin stands."""
        root = PRETRAINED if start == "pretrained" else BASELINE
        if root not in self.line and not (self.pinned and self.serving in BUILT_IN):
            self.line = [root if name in BUILT_IN else name for name in self.line]

    def serve(self, name: str) -> None:
        self.line = [*(earlier for earlier in self.line if earlier != name), name]

    def pin(self, name: str) -> None:
        """Going back past the given model sets it aside, so that to give it again has it serve again."""
        order = [*BUILT_IN, *(version.name for version in self.versions)]
        if self.given in order[order.index(name) + 1 :]:
            self.given = None
        self.serve(name)
        self.pinned = True

    def score(self, name: str, relative_mae: float | None) -> None:
        for version in self.versions:
            if version.name == name:
                version.relative_mae = relative_mae

    def drop(self, name: str) -> None:
        self.versions = [version for version in self.versions if version.name != name]
        self.given = None if self.given == name else self.given
        self.pinned &= name != self.serving
        self.line = [kept for kept in self.line if kept != name]

    def trim(self, limit: int) -> None:
        """Drops the oldest, but never the serving model, its predecessor, or the last one given."""
        spare = [version.name for version in self.versions if version.name not in (*self.line[-2:], self.given)]
        for name in spare[: max(len(self.versions) - limit, 0)]:
            self.drop(name)
        del self.events[:-KEPT_EVENTS]
