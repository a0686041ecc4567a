"""What the other fields of a wide record say about a reading's unit, and about which kind of rain it is."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from offbeat_connectors.dialect import Dialect, folded

_SYSTEMS = (1, 16, 17)  # WeeWX's US, METRIC and METRICWX
_GROUPS = {
    "outTemp inTemp dewpoint windchill heatindex appTemp": ("degF", "degC", "degC"),
    "windSpeed windGust": ("mph", "km/h", "m/s"),
    "rain hourRain dayRain rain24": ("inch", "cm", "mm"),
    "barometer pressure altimeter": ("inHg", "hPa", "hPa"),
}
_UNITS = {
    spelt: {name: units[place] for names, units in _GROUPS.items() for name in names.split()}
    for place, system in enumerate(_SYSTEMS)
    for spelt in (str(system), f"{system}.0")
}
_RAIN = {"rain_mm": "mm", "rain_cm": "cm", "rain_in": "inch"}
_UNIT_OF = re.compile(r"(.+?)\.?(?:units?|uom)")  # TempUnit, temp_unit, temperature.unit
_UNITS_BY_NAME = re.compile(r".*units\.(.+)")  # hourly_units.temperature
_SHARING = {"temp": ("dewpoint", "heatindex"), "temperature": ("dewpoint", "heatindex"), "speed": ("gust",)}


def units_of(system: Any) -> dict[str, str]:
    """WeeWX states the units of a whole record by one number, `usUnits`. These are for names that carry none."""
    return _UNITS.get(str(system).strip(), {})


@lru_cache(1024)
def unit_fields(names: tuple[str, ...], fields: tuple[str, ...]) -> dict[str, str]:
    """For each of the `names` whose unit one of the `fields` states, that field."""
    stems = [(found[1], field) for field in fields if (found := _UNIT_OF.fullmatch(folded(field)))]
    exact = {found[1]: field for field in fields if (found := _UNITS_BY_NAME.fullmatch(folded(field)))}
    stems, chosen = sorted(stems, key=lambda pair: -len(pair[0]))[:64], {}
    for name in names:
        key = folded(name)
        fitting = (field for stem, field in stems if _governs(stem, key))
        if field := exact.get(key) or next(fitting, None):
            chosen[name] = field
    return chosen


def _governs(stem: str, name: str) -> bool:
    """A short one, as in t_unit, must be the whole name."""
    stems = (stem, *_SHARING.get(stem, ()))
    return name in (stem, f"{stem}.value") or (len(stem) > 3 and any(one in name for one in stems))


def rain_names(fields: Collection[str], dialect: Dialect) -> dict[str, tuple[str, str]]:
    """The preset's variable and the unit for `rain_mm` and the like, where the sender can be told.

    WeeWX means what fell since its last record. rtl_433 means all that has fallen since the gauge was switched on.
    """
    if _RAIN.keys().isdisjoint(fields):
        return {}
    weewx = "usUnits" in fields or "dateTime" in fields
    rtl_433 = "model" in fields and ("mic" in fields or "battery_ok" in fields or "protocol" in fields)
    variable = "rain" if weewx else "rain_total" if rtl_433 else ""
    if not dialect.knows(variable):
        return {}
    return {name: (variable, unit) for name, unit in _RAIN.items() if name in fields and not dialect.knows(name)}
