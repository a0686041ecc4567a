"""Unit conversion by Pint, from UCUM's codes and the spellings that devices use."""

import re
from functools import cache, lru_cache
from typing import Any

from offbeat_connectors.readings import OR

# In lower case. To Pint, C is a coulomb, F a farad and mb a millibarn. The long numbers are IEEE 11073's codes. A
# degree sign that has been through the wrong encoding is a question mark, or has an Â before it.
_SPELLINGS = {
    "degC": "c cel °c ℃ ºc ?c \ufffdc â°c degc deg_c deg._c degrees_c celsius mdc_dim_degc 268192",
    "degF": "f [degf] °f ℉ ºf ?f \ufffdf â°f degf deg_f deg._f degrees_f fahrenheit mdc_dim_fahr 266560",
    "/min": "bpm rpm beat/min beats/min beats/minute breaths/min breaths/minute br/min insp/min mdc_dim_per_min 264672 "
    "mdc_dim_beat_per_min 264864 mdc_dim_puls_per_min 264896 mdc_dim_resp_per_min 264928",
    "percent": "% %rh %el /100 mdc_dim_percent 262688",
    "permille": "/1000",
    "1": "/ fraction mdc_dim_dimless 262656",
    "mmHg": "mmhg mm_hg mm[hg] mdc_dim_mmhg 266016",
    "inHg": "inhg in_hg [in_i'hg]",
    "cmH2O": "cmh2o cm[h2o] mdc_dim_cm_h2o",
    "kPa": "kpa mdc_dim_kilo_pascal",
    "hPa": "hpa mb mbar",
    "knot": "kt kts kn [kn_i]",
    "km/h": "kmh kph km_h",
    "m/s": "mps m_s",
    "lb": "lbs mdc_dim_lb",
    "deg": "° º degt",
    "mL": "ml mdc_dim_milli_l",
    "kg": "mdc_dim_kilo_g",
    "g": "mdc_dim_g",
    "cm": "mdc_dim_centi_m",
    "inch": "mdc_dim_inch",
    "10*9/L": "k/ul k/µl k/μl k/mcl k/mm3 k/cumm thou/ul thou/mcl giga.l-1",
}
# What these may also mean: billions and trillions of cells in much of Europe, and a depth of rain.
_CELLS, _WATER = (
    {"G/L": "10*9/L", "G/l": "10*9/L", "T/L": "10*12/L", "T/l": "10*12/L"},
    ("kg/m2", "kg.m-2", "kg_m-2", "l/m2"),
)
_CUSTOMARY = re.compile(
    r"\[(in|ft|yd|mi|nmi|lb|oz)_(?:i|us|av)\]"
)  # UCUM's. Its US lengths differ by two in a million.
_MULTIPLE = re.compile(r"(\d*\.?\d+)_(.+)")  # as in "0.1 °C"
_MDIL = re.compile(r"0004-([0-9a-f]{4})")  # Philips writes IEEE 11073's partition, and then the code in hexadecimal
_PINT = {spelling: unit for unit, spellings in _SPELLINGS.items() for spelling in spellings.split()}
# Pint evaluates what it is given as arithmetic, so a feed's text is taken apart here and it sees only single names.
_TERM = re.compile(r"([./*]?)(?:[xX]?10[*^eE](-?\d\d?)|(mmHg|cmH2O|[A-Za-zµμ_]+)\^?(-?\d)?|1)")


@cache
def _registry() -> Any:
    import pint  # takes most of a second, and most feeds need no conversion

    return pint.UnitRegistry()


def _spelt(text: str) -> str:
    """As Pint knows it."""
    text = re.sub(r"\{[^{}]*\}", "", text).strip().replace("²", "2").replace("³", "3").replace(" ", "_")
    if code := _MDIL.fullmatch(text.lower()):
        text = str(4 * 2**16 + int(code[1], 16))
    return _PINT.get(text.lower()) or _CUSTOMARY.sub(r"\1", text).replace("mcL", "uL")


def _quantity(text: str) -> tuple[float, Any]:
    """A multiple of a unit."""
    scaled = _MULTIPLE.fullmatch(text := _spelt(text))
    text = _spelt(scaled[2]) if scaled else text
    terms, registry = list(_TERM.finditer(text)), _registry()
    if len(text) > 40 or "".join(term[0] for term in terms) != text or not all(term[1] for term in terms[1:]):
        raise ValueError(text)
    multiple, unit = float(scaled[1]) if scaled else 1.0, registry.dimensionless
    for joint, tens, name, power in (term.groups("") for term in terms):
        sign = -1 if joint == "/" else 1
        multiple *= 10.0 ** (sign * int(tens or 0))
        unit *= registry.Unit(name) ** (sign * int(power or 1)) if name else registry.dimensionless
    return multiple, unit


@lru_cache(4096)
def conversion(
    sent: str, wanted: str, molar_mass: float | None = None, *, water: bool = False
) -> tuple[float, float] | None:
    """The factor and the offset that take one to the other. None if either is unknown, or they are of two kinds.

    With `water`, as for rain, a kilogram to the square metre is a millimetre.
    """
    if _spelt(sent) == _spelt(wanted):
        return 1.0, 0.0
    # Older systems write every unit in capitals.
    meanings = [sent, sent.lower(), _CELLS.get(sent), "mm" if water and _spelt(sent).lower() in _WATER else None]
    found = (
        _convert(
            meaning, _CELLS.get(wanted, wanted) if meaning and meaning.startswith(("10", "x10")) else wanted, molar_mass
        )
        for meaning in meanings
        if meaning
    )
    return next(filter(None, found), None)


@lru_cache(4096)
def is_unit(text: str) -> bool:
    return _spelt(text) in _SPELLINGS or any(_convert(one, one, None) for one in (text, text.lower()))


def spellings_of(stated: str | None) -> list[str]:
    """Those that a reading gives, in order of preference; or none, if they turn out to be no unit at all."""
    spellings = [one for one in (stated or "").split(OR) if one.strip()]
    return spellings if spellings and (not (stated or "").endswith(OR) or any(map(is_unit, spellings))) else []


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
