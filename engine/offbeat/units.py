"""Unit conversion by Pint, from UCUM's codes and the spellings that devices use."""

import re
from functools import cache
from typing import Any

# In lower case. To Pint, C is a coulomb, F a farad and mb a millibarn.
_SPELLINGS = {
    "degC": "c cel °c ℃ degc deg_c deg._c celsius mdc_dim_degc",
    "degF": "f [degf] °f ℉ degf deg_f deg._f fahrenheit mdc_dim_fahr",
    "/min": "bpm rpm beats/min beats/minute breaths/min breaths/minute br/min insp/min mdc_dim_beat_per_min "
    "mdc_dim_puls_per_min mdc_dim_resp_per_min",
    "percent": "% %rh mdc_dim_percent",
    "mmHg": "mmhg mm_hg mm[hg] mdc_dim_mmhg",
    "inHg": "inhg [in_i'hg]",
    "cmH2O": "cmh2o cm[h2o] mdc_dim_cm_h2o",
    "kPa": "kpa mdc_dim_kilo_pascal",
    "hPa": "hpa mb mbar",
    "knot": "kt kts [kn_i]",
    "km/h": "kmh kph",
    "inch": "[in_i]",
    "lb": "lbs [lb_av]",
    "deg": "°",
    "mL": "ml mdc_dim_milli_l",
    "kg": "mdc_dim_kilo_g",
    "cm": "mdc_dim_centi_m",
    "10*9/L": "k/ul k/mm3 giga.l-1",
}
_PINT = {spelling: unit for unit, spellings in _SPELLINGS.items() for spelling in spellings.split()}
# Pint evaluates what it is given as arithmetic, so a feed's text is taken apart here and it sees only single names.
_TERM = re.compile(r"([./*]?)(?:[xX]?10[*^eE](-?\d\d?)|(mmHg|cmH2O|[A-Za-zµμ_]+)\^?(-?\d)?|1)")


@cache
def _registry() -> Any:
    import pint  # takes most of a second, and most feeds need no conversion

    return pint.UnitRegistry()


def _quantity(text: str) -> tuple[float, Any]:
    """A multiple of a unit."""
    text = re.sub(r"\{[^{}]*\}", "", text).replace("²", "2").replace("³", "3").replace(" ", "_")
    text = _PINT.get(text.lower(), text)
    terms, registry = list(_TERM.finditer(text)), _registry()
    if len(text) > 40 or "".join(term[0] for term in terms) != text or not all(term[1] for term in terms[1:]):
        raise ValueError(text)
    multiple, unit = 1.0, registry.dimensionless
    for joint, tens, name, power in (term.groups("") for term in terms):
        sign = -1 if joint == "/" else 1
        multiple *= 10.0 ** (sign * int(tens or 0))
        unit *= registry.Unit(name) ** (sign * int(power or 1)) if name else registry.dimensionless
    return multiple, unit


def conversion(sent: str, wanted: str, molar_mass: float | None = None) -> tuple[float, float] | None:
    """The factor and the offset that take one to the other. None if either is unknown, or they are of two kinds."""
    if _PINT.get(sent.lower(), sent) == _PINT.get(wanted.lower(), wanted):
        return 1.0, 0.0
    # Older systems write every unit in capitals.
    return _convert(sent, wanted, molar_mass) or _convert(sent.lower(), wanted, molar_mass)


def _convert(sent: str, wanted: str, molar_mass: float | None) -> tuple[float, float] | None:
    from pint import PintError

    registry = _registry()
    try:
        (multiple, unit), (wanted_multiple, wanted_unit) = _quantity(sent), _quantity(wanted)
        # Pint takes an angle for a plain number, and would give so many per cent for so many degrees.
        if len({"radian" in str(registry.get_root_units(one)[1]) for one in (unit, wanted_unit)}) > 1:
            return None
        context = ("chemistry",) if molar_mass else ()
        weight = {"mw": registry.Quantity(molar_mass, "g/mol")} if molar_mass else {}
        zero, many = (registry.Quantity(x * multiple, unit).to(wanted_unit, *context, **weight).m for x in (0, 1000))
    except (PintError, ValueError, ArithmeticError):
        return None
    return (many - zero) / 1000 / wanted_multiple, zero / wanted_multiple


def same_unit(one: str | None, other: str | None) -> bool:
    """True also where either is not known."""
    if one is None or other is None:
        return True
    factor, offset = conversion(one, other) or (0, 0)
    return abs(factor - 1) + abs(offset) < 1e-9
