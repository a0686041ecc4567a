"""What columns are usually called. Each hint is tried in turn."""

import re
from collections.abc import Iterable

from offbeat_connectors.dialect import folded

TIMES = ("time", "timestamp|datetime|dateutc|charttime|ts", "date", ".*(time|dat[eu]|stamp|observed|valid|utc).*|.*at")
ENTITIES = (
    *(
        "entity",
        ".*stayid|(icu)?stay",
        "encounter(id)?|hadmid|visit(id)?",
        "(patient|subject|stations?|device)(id|name)?",
    ),
    "recordid|mrn|stn|host|site|bed|origin|location|id|serial(number)?|.*(station|patient|device)(?!type).*",
)
VARIABLES = (
    "variable",
    "param(eter)?|metric|signal|measure(ment)?|label|element|sensor(type)?",
    "itemid|item|code|name|type|key|entityid|field",
)
VALUES = ("value", "valuenum|val|reading|result|observation|state", ".*value")
UNITS = ("unit", "units|uom|valueuom|unitofmeasure(ment)?")
_LABELS = re.compile(
    r"#|no\.?|(.*[_ .])?id|.*[a-z](?-i:Id|ID)|interval|index|record|row|year|month|day|hour|minute|lat(itude)?"
    r"|lon(gitude)?|elevation|.*(stay|periodic|item|patient)id",
    re.IGNORECASE,
)


def named(names: Iterable[str], hints: tuple[str, ...]) -> str | None:
    """The first whose last part, folded, fits a hint."""
    keys = {name: folded(name.rpartition(".")[2]).lstrip("#") for name in names}
    return next((name for hint in hints for name, key in keys.items() if re.fullmatch(hint, key)), None)


def is_label(name: str) -> bool:
    """Whether numbers under this name are probably no readings."""
    return bool(_LABELS.fullmatch(name))
