"""WeeWX states the units of a whole record by one number, `usUnits`."""

from typing import Any

_SYSTEMS = (1, 16, 17)  # US, METRIC and METRICWX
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


def units_of(system: Any) -> dict[str, str]:
    """By field, for those whose names carry no unit."""
    return _UNITS.get(str(system).strip(), {})
