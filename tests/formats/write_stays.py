"""Records a release's snapshot of a close that can be undone and of a merge, and the transfer that was on its way.

Run it with that release's packages on PYTHONPATH: `python tests/formats/write_stays.py 4`.
"""

import json
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import polars as pl

from offbeat import Engine, Intake, Settings, snapshot

TABLES = {
    "forecast": {"lookback": "6h", "horizons": ["1h"]},
    "variables": {"rain": {"kind": "amount"}, "day": {"derive": "sum(rain)", "over": "12h"}},
}
START = datetime(2026, 3, 1, tzinfo=UTC)
HOURS = 20


def message(entity, hours, **fields):
    return json.dumps({"entity": entity, "time": (START + timedelta(hours=hours)).isoformat(), **fields}).encode()


def stay(entity):
    messages = [message(entity, 0, move_to={"ward": "ICU", "bed": entity})]
    for hour in range(HOURS):
        messages.append(message(entity, hour, variable="HR", value=70 + hour % 5))
        messages.append(message(entity, hour, variable="rain", value=hour % 3))
    return messages


def batch(intake, messages):
    now = int((START + timedelta(hours=HOURS)).timestamp() * 1e6)
    return intake.route(intake.check(intake.decode(messages)).readings, now)[0]


def main(folder):
    folder.mkdir()
    settings = Settings.from_dict(TABLES)
    intake = Intake(settings)
    engine = Engine(settings)
    events = [message("closed", HOURS, close=True), message("old", HOURS, merge_into="survivor")]
    sent = batch(intake, [*stay("closed"), *stay("old"), *events])
    (transfers,) = engine.apply([sent]).transfers
    (record,) = intake.route(transfers.with_columns(source=pl.lit("journal/0/0")), sent.arrival)[0].encode(10**6)
    (folder / "snapshot").write_bytes(snapshot.dump(engine))
    (folder / "journal").write_bytes(record)


if __name__ == "__main__":
    main(Path(__file__).parent / f"stays-{sys.argv[1]}")
