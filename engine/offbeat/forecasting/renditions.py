"""A published message in the forms that other systems take: flat rows, and FHIR R4 Observations."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

from offbeat.settings import Settings
from offbeat_connectors.formats.fhir import FORECAST_SYSTEM
from offbeat_connectors.readings import NAMESAKE

Message = dict[str, Any]  # as JSON has it
SPANS, NUMBERS = ("min", "max", "total"), ("value", "lower", "upper")
_HEADING = ("entity", "label", "ward", "bed", "origin", "issued_at", "model", "offset")
_OF_SERIES = ("unit", "last_seen", "stale")
_SPAN_COLUMNS = {f"{span}_{part}".removesuffix("_value"): (span, part) for span in SPANS for part in NUMBERS}
ROW_NUMBERS = (*NUMBERS, "mean", "chance", *_SPAN_COLUMNS)
ROW_COLUMNS = (*_HEADING, "variable", *_OF_SERIES, "time", *ROW_NUMBERS)
# HL7's own label for what a model has asserted.
_ASSERTED = {"system": "http://terminology.hl7.org/CodeSystem/v3-ObservationValue", "code": "AIAST"}


def rows(message: Message) -> Iterator[dict[str, Any]]:
    """One of ROW_COLUMNS for each variable and time."""
    heading = {name: message.get(name) for name in _HEADING}
    for variable, entry in message["variables"].items():
        series = heading | {"variable": variable} | {name: entry.get(name) for name in _OF_SERIES}
        numbers = {name: entry.get(name) for name in ROW_NUMBERS[:5]}
        numbers |= {name: entry.get(span, {}).get(part) for name, (span, part) in _SPAN_COLUMNS.items()}
        for place, time in enumerate(message["times"]):
            yield series | {"time": time} | {name: own and own[place] for name, own in numbers.items()}


def fhir_bundles(message: Message, settings: Settings, most: int | None = None) -> list[dict[str, Any]]:
    """Batches that a server takes as they are. Sent twice, they change nothing."""
    entries = [
        {
            "resource": (one := _observation(row, settings)),
            "request": {"method": "PUT", "url": f"Observation/{one['id']}"},
        }
        for row in rows(message)
    ]
    size = most or len(entries) or 1
    parts = [{"entry": entries[first : first + size]} for first in range(0, len(entries), size)] or [{}]
    return [{"resourceType": "Bundle", "type": "batch"} | part for part in parts]


def _observation(row: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """Its code is Offbeat's and not the variable's own, so that no system can take it for a measurement."""

    def coded(code: str, text: str) -> dict[str, Any]:
        return {"coding": [{"system": FORECAST_SYSTEM, "code": " ".join(code.split())}], "text": text}

    def quantity(name: str) -> dict[str, Any]:
        return {"value": row[name]} | ({"unit": row["unit"]} if row["unit"] and name != "chance" else {})

    (entity, _, authority), interval = (
        row["entity"].partition(NAMESAKE),
        f"of the {settings.forecast.interval:.0%} interval",
    )
    subject: dict[str, Any] = {"identifier": {"value": entity}}
    if authority:
        subject["identifier"]["assigner"] = {"display": authority}
    elif settings.input.format == "fhir" and not settings.input.entity and re.fullmatch(r"[A-Za-z0-9.-]{1,64}", entity):
        subject = {"reference": f"Patient/{entity}"}
    texts = {
        "lower": f"Lower end {interval}",
        "upper": f"Upper end {interval}",
        "mean": "Mean",
        "chance": "Chance of any",
    }
    texts |= {"min": "Lowest until then", "max": "Highest until then", "total": "Total until then"}
    identity = repr([row[name] for name in ("entity", "variable", "issued_at", "time")])
    return {
        "resourceType": "Observation",
        "id": hashlib.sha256(identity.encode()).hexdigest()[:32],
        "meta": {"security": [_ASSERTED], "tag": [{"system": FORECAST_SYSTEM, "code": "forecast"}]},
        "status": "preliminary",
        "code": coded(row["variable"], f"Forecast of {row['variable']}"),
        "subject": subject,
        "effectiveDateTime": row["time"],
        "issued": row["issued_at"],
        "valueQuantity": quantity("value"),
        "method": {"text": f"Forecast by Offbeat's model {row['model']}, from readings up to {row['origin']}"},
        "component": [
            {"code": coded(name, text), "valueQuantity": quantity(name)}
            for name, text in texts.items()
            if row[name] is not None
        ],
    }
