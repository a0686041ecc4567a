"""Writes one of everything that Offbeat stores into a new folder, and what opening each must give.

Run it when a format's version rises: `python tests/formats/write.py 2`. Never change a folder that was released.
The readings are simulated.
"""

import json
import sys
from pathlib import Path

import polars as pl

from offbeat import Pipeline, Settings, snapshot
from offbeat.base.archive import pack
from offbeat.demo import ward
from offbeat.history import History
from offbeat.learning import state
from offbeat.learning.release import dump_release
from offbeat.training import train
from offbeat_connectors.columns import from_frame
from offbeat_connectors.log import chunks
from offbeat_connectors.log.database import Database
from offbeat_connectors.log.embedded import FILE_NAME
from offbeat_connectors.log.interface import Outgoing, Topic
from offbeat_models.reimts.backbones import BACKBONES

TABLES = {"forecast": {"lookback": "6h", "horizons": ["1h"]}, "training": {"max_steps": 30}}
MODELS = {"kafnet": {"width": 4}, "kafnet-pretrained": {}, "kafnet-published": {"name": "kafnet-published", "width": 4}}
MODELS |= {
    f"reimts-{name}": {"name": "reimts", "backbone": name, "width": 4, "backbone_width": 4, "periods": ["2h"]}
    for name in BACKBONES
}


def numbers(engine):
    table = engine.peek(min(engine.entities.slots), engine.settings.forecast.horizons, 0).table().sort("variable")
    return table.select("value", "lower", "upper").to_numpy().ravel().tolist()


def main(folder):
    folder.mkdir()
    readings = from_frame(ward.readings(beds=2, hours=10).filter(pl.col("variable").is_in(["HR", "Temp"])), None)
    readings = readings.with_columns(source=pl.lit("readings/0/abc"), record=pl.int_range(pl.len()))
    settings, now = Settings.from_dict(TABLES), readings["time"].dt.epoch("us").max()
    expected = {"settings": TABLES, "readings": len(readings), "models": {}}
    for name, options in MODELS.items():
        model = train(History.of(readings, settings), Settings.from_dict(TABLES | {"model": options}))
        model.save(folder / name)
        pipeline = Pipeline(settings, model)
        evidence = pipeline.apply(readings, now).evidence
        expected["models"][name] = numbers(pipeline.engine)
    pipeline.learner.pin(model.version)
    pipeline.learn()
    stored = {
        "journal": pipeline.intake.route(readings, now)[0].encode(10**6)[0],
        "snapshot": next(chunks.split(snapshot.dump(pipeline.engine))),
        "evidence": evidence.encode(0, 10**6)[0],
        "command": pack("command", {"command": "pin", "version": "baseline"}, {}),
        "learner": next(chunks.split(state.dump(pipeline.learner, offset=0, term=1))),
        "release": next(chunks.split(dump_release(pipeline.learner.release(term=1), with_model=True))),
    }
    database = Database(folder / FILE_NAME)
    database.ensure([Topic("journal", 1)])
    database.append([Outgoing("journal", stored["journal"], b"key", 0, [("header", b"text")])])
    database.mark("engine", {"journal": (1, "signed")})
    database.close()
    for name, data in stored.items():
        (folder / name).write_bytes(data)
    expected |= {"released": numbers(pipeline.engine), "version": model.version}
    expected |= {
        "pending": len(pipeline.engine.scorer.pending.of(pipeline.engine.entities.used())[0]),
        "scores": len(evidence.scores),
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(Path(__file__).parent / sys.argv[1])
