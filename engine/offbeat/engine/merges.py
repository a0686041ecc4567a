"""The names that were merged into others: where their rows go, and which names an erasure must follow."""

from collections.abc import Collection

import msgspec
from msgspec.structs import replace

from offbeat.windows.entities import Entities
from offbeat_connectors.readings import NAMESAKE

Rank = tuple[int, str]  # of a merge: its time, then the name that it ends. Of those that form a loop, the last stands.


class Merge(msgspec.Struct, frozen=True):
    survivor: str
    rank: Rank
    used: int  # arrival time
    heard: int  # the latest time of anything under the old name
    # The survivor's name. Where the merge gave an authority, only the survivor's Engine knows whether it is a namesake.
    known_as: str | None
    forwarding: bool = True  # afterwards, it is remembered only so that erasing one name erases the other
    reused: bool = False  # the old name has since been someone else's, so not even that
    alias: bool = False  # both names are still in use, so a close under either is the survivor's


class Merges:
    def __init__(self, entities: Entities, longest_gap: int) -> None:
        self._entities = entities
        self._longest_gap = longest_gap
        self.by_name: dict[str, Merge] = {}  # by the old name, oldest first
        self.forwarding: dict[str, None] = {}  # those of the names whose rows go to their survivor

    def add(self, name: str, merge: Merge) -> None:
        self.remove(name)
        self.by_name[name] = merge
        if merge.forwarding:
            self.forwarding[name] = None

    def remove(self, name: str) -> None:
        self.by_name.pop(name, None)
        self.forwarding.pop(name, None)

    def in_force(self, name: str) -> Merge | None:
        return self.by_name[name] if name in self.forwarding else None

    def hear(self, name: str, time: int, arrival: int) -> None:
        """Notes a row under a name that may have been merged. After a long gap, the name is someone else's."""
        if (merge := self.in_force(name)) is None:
            return
        if time - self._longest_gap > merge.heard:
            self.stop_forwarding(name)
        else:
            self.by_name[name] = replace(merge, used=arrival, heard=max(merge.heard, time))

    def stop_forwarding(self, name: str) -> None:
        if merge := self.in_force(name):
            self.add(name, replace(merge, forwarding=False))

    def note_any_reuse(self, name: str) -> None:
        if (merge := self.by_name.get(name)) and self._entities.has_window(name):
            self.by_name[name] = replace(merge, reused=True)

    def age(self, since: int, most: int) -> None:
        """Forgets the merges of expired names that were last used before `since`, and all but the `most` newest."""
        for name, merge in list(self.by_name.items()):
            if name in self._entities.slots:
                self.note_any_reuse(name)
            elif merge.used < since:
                self.remove(name)
            else:
                self.by_name[name] = replace(merge, forwarding=False)
                self.forwarding.pop(name, None)
        for name in list(self.by_name)[:-most]:
            self.remove(name)

    def links(self, names: Collection[str]) -> list[tuple[str, str]]:
        """Returns the merges that these were part of, but for one whose old name has since been someone else's.

        One that awaits its survivor's name is given as two empty names.
        """
        ids = set(map(plain_id, names))
        linked = []
        for name, merge in self.by_name.items():
            if merge.known_as is None:
                if name in names or plain_id(merge.survivor) in ids:
                    linked.append(("", ""))
            elif (name in names or merge.known_as in names) and not (merge.reused or self._entities.has_window(name)):
                linked.append((name, merge.known_as))
        return linked

    def erase(self, names: Collection[str]) -> None:
        """Forgets their merges. One that awaits its survivor's name stays until it is erased again."""
        for name, merge in list(self.by_name.items()):
            if merge.known_as is not None and (name in names or merge.known_as in names):
                self.remove(name)


def plain_id(name: str) -> str:
    return name.partition(NAMESAKE)[0]
