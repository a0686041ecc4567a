"""Follows the alert rules in the settings file.

The file is read whole at every look and compared by its content, so it makes no difference how it was replaced. A file
that is still being written can be valid, with fewer rules or keys. So one that may be cut short must stay as it is for
longer than any other before it counts.
"""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

from pydantic import BaseModel

from offbeat.base.errors import UsageError
from offbeat.base.terminal import printable
from offbeat.service.context import log
from offbeat.settings import Settings
from offbeat_errors import OffbeatError

SETTLED_SECONDS = 1.0  # for which the content must stay the same, unless the file was asked for
GRACE_SECONDS = 10.0  # likewise, if it may be cut short, and then even if it was asked for
RETRY_SECONDS = 10.0  # for a faulty file, since what it lacks may be another file, such as a webhook's secret


class RuleFile:
    """`settings` are those that the service started with, and the last good rules."""

    def __init__(self, path: Path, settings: Settings) -> None:
        self._path = path
        self._content: bytes | None = None
        self._content_since = time.monotonic()
        self._due: float | None = self._content_since  # when to load the content, if it has yet to be taken
        self._asked = False
        self._told = ""  # the last fault that the log has given for this content
        self.settings = settings
        self.fault: str | None = None

    def ask(self) -> None:
        """Has the next refresh load the file, even if it has not changed. A signal handler may call this."""
        self._asked = True

    def refresh(self, check: Callable[[Settings], None]) -> None:
        """Brings `settings` and `fault` up to date. `check` raises for rules that cannot be used."""
        now = time.monotonic()
        content = self._read()
        if content != self._content:
            self._content = content
            self._content_since = now
            self._due = now + SETTLED_SECONDS
            self._told = ""
        asked = self._asked
        if asked:
            self._asked = False
            self._due = now
            self._told = ""
        if self._due is None or now < self._due:
            return
        try:
            self._load(check, now, asked=asked)
        except Exception as error:  # whatever is wrong with the file, the service goes on
            cause = str(error) if isinstance(error, OffbeatError) else f"loading it raised {type(error).__name__}"
            self.fault = printable("; ".join(cause.splitlines()), 1000)
            self._due = now + RETRY_SECONDS
            if self.fault != self._told:
                log.error("the settings file is faulty, so the alert rules stay as they were: %s", self.fault)
                self._told = self.fault

    def _load(self, check: Callable[[Settings], None], now: float, *, asked: bool) -> None:
        if not self._path.is_file():
            raise UsageError(f"there is no file {self._path}")
        loaded = Settings.load(self._path)
        if self._read() != self._content:
            return
        settings = self.settings.with_rules(loaded)
        changed = settings.alerts != self.settings.alerts
        if changed and self._may_be_cut_short(settings) and now < self._content_since + GRACE_SECONDS:
            log.info("the settings file may be cut short, so its rules count once it has stood for %g s", GRACE_SECONDS)
            self._due = self._content_since + GRACE_SECONDS
            return
        check(settings)
        if changed:
            log.info("the alert rules were read again: %s", _changes(self.settings, settings))
        elif asked or self.fault:
            log.info("the alert rules were read again, and have not changed")
        if others := sorted(_differences(settings, loaded)):
            log.warning("changes to these settings need a restart: %s", printable(", ".join(others), 1000))
        self.settings = settings
        self.fault = None
        self._due = None

    def _read(self) -> bytes | None:
        try:
            return self._path.read_bytes() if self._path.is_file() else None
        except OSError:
            return None

    def _may_be_cut_short(self, settings: Settings) -> bool:
        """Returns whether a rule, a rule's key or the end of the last line is missing."""
        for name, rule in self.settings.alerts.items():
            if name not in settings.alerts or rule.model_fields_set - settings.alerts[name].model_fields_set:
                return True
        return not (self._content or b"").endswith(b"\n")


def _changes(old: Settings, new: Settings) -> str:
    names = {
        "added": [name for name in new.alerts if name not in old.alerts],
        "changed": [name for name, rule in new.alerts.items() if old.alerts.get(name, rule) != rule],
        "removed": [name for name in old.alerts if name not in new.alerts],
    }
    return printable("; ".join(f"{verb} {', '.join(rules)}" for verb, rules in names.items() if rules), 1000)


def _differences(old: object, new: object, name: str = "") -> Iterator[str]:
    """Yields the names of the settings that differ. Their values may be secret."""
    if isinstance(old, BaseModel | dict) and isinstance(new, BaseModel | dict):
        old_keys = dict(old)
        new_keys = dict(new)
        for key in old_keys | new_keys:
            yield from _differences(old_keys.get(key), new_keys.get(key), f"{name}.{key}" if name else key)
    elif old != new:
        yield name
