"""A rule as its watches use it: its settings, with what the other settings say of its variable."""

import math

from offbeat.settings import AlertSettings, Settings, VariableSettings

HOLD_SHARE = 4  # an alert is held for `within` divided by this, after the last thing that would have opened it


class Rule:
    """Times are in microseconds."""

    def __init__(self, name: str, settings: Settings, given: AlertSettings | None = None) -> None:
        """`given` stands in for the settings' own rule of that name."""
        given = given or settings.alerts[name]
        self.name = name
        self.variable = given.variable and settings.variable(given.variable)
        self.settings = given.model_copy(update={"variable": self.variable})
        self.side = given.side
        self.hold = given.span // HOLD_SHARE
        self.lookback = settings.forecast.lookback
        declared = settings.variables.get(self.variable or "", VariableSettings())
        self.unit = declared.unit
        self.counter = declared.kind == "counter"  # so the rule is about its rises
        self.static = declared.kind == "static"  # so its last reading stands, however old
        self.extent = declared.range[1] - declared.range[0] if declared.range else math.inf
        self.max_rate = declared.max_rate or math.inf

    @property
    def subject(self) -> str:
        """What it is about. If that changes it is another rule, and its alerts end."""
        if self.settings.silent_for:
            return f"silence of {self.variable}"
        return f"{self.side} {self.settings.readings} {self.counter} {self.variable}"


def rules_of(settings: Settings) -> dict[str, Rule]:
    return {name: Rule(name, settings) for name in settings.alerts}
