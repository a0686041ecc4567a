"""Outside forecasts and neighbours, beyond what `accuracy.py` measures. Prints one JSON line per part.

- `withheld`: a week of `guided-rolling` without its outside forecast, beside a model that never had one.
- `bias`: a bias that grows by 0.1 °C a day at each of ten stations of `network-rolling`; and a year with none.
- `cost`: CPU time with and without neighbours, on simulated stations. It needs no data.
"""

import argparse
import gc
import json
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import polars as pl
import torch

import accuracy
import task_files
from offbeat import Engine, Intake, Settings, TrainedModel
from offbeat.base.durations import DAY, HOUR
from offbeat.base.episodes import Episode
from offbeat.base.garbage import calm_collector
from offbeat.demo import stations
from offbeat.engine.issuing import issue
from offbeat.forecasting.forecaster import Forecaster
from offbeat.history import History
from offbeat.intake.entity_table import EntityTable
from offbeat.intake.intake import table_batches
from offbeat.intake.journal import JournalBatch
from offbeat.pipeline import Pipeline
from offbeat.training import train
from offbeat_connectors.columns import from_frame
from offbeat_connectors.formats import json as json_format
from offbeat_connectors.log.interface import MAX_RECORD_BYTES

PARTS = ("withheld", "bias", "cost")
CREEP, CREEP_DAYS = 0.1, 40  # °C a day
PARTITIONS, VARIABLES, BATCH = 4, 5, 20_000


def withheld(options: argparse.Namespace) -> dict[str, object]:
    """Every fourth week goes without. Each starts once the last issue has run out, so that none of it is guided."""
    tasks, name = task_files.module(options), "guided-rolling" + options.dev * "-dev"
    task, folder = tasks.TASKS[name](), task_files.make(options, name)
    starts = pl.datetime_range(
        task.truth["origin"].min() + timedelta(weeks=2),
        task.truth["origin"].max() - timedelta(weeks=1),
        "4w",
        eager=True,
    )

    def within(column: str, before: timedelta) -> pl.Expr:
        return pl.any_horizontal(
            pl.col(column).is_between(start - before, start + timedelta(weeks=1), "left") for start in starts
        )

    own, ahead = folder / "withheld", pl.col("known_at").is_not_null()
    tasks.make(tasks.replace(task, stream=task.stream.filter(~(ahead & within("known_at", timedelta(days=2))))), own)
    accuracy.run_variant(own, accuracy.VARIANTS["offbeat"], own / "offbeat")
    if not (folder / "no-guidance" / "forecasts.parquet").exists():
        accuracy.run_variant(folder, accuracy.VARIANTS["no-guidance"], folder / "no-guidance")
    weeks = tasks.replace(task, truth=task.truth.filter(within("origin", timedelta(0))))
    without, never = (
        tasks.score(weeks, pl.read_parquet(path / "forecasts.parquet"))
        for path in (own / "offbeat", folder / "no-guidance")
    )
    return {
        "weeks": len(starts),
        "over_never_guided": round(without["relative_mae"] / never["relative_mae"], 3),
        **{key: without[key] for key in ("relative_mae", "median_coverage", "lowest_coverage")},
    }


def bias(options: argparse.Namespace) -> dict[str, object]:
    """No forecast goes into this detector where there are neighbours, so these run with no model."""
    tasks, folder = task_files.module(options), task_files.make(options, "network-rolling")
    settings = Settings.load(folder / "offbeat.toml").without_learning()
    settings = settings.model_copy(update={"model": settings.model.model_copy(update={"start": "scratch"})})
    year = tasks.between(
        tasks.feed("knmi_netherlands"), tasks.day(2024 - options.dev, 1), tasks.day(2025 - options.dev, 1)
    )

    def episodes(readings: pl.DataFrame) -> list[tuple[object, Episode]]:
        """Each with the time by which it had opened."""
        pipeline, found = Pipeline(settings), []
        for (day,), rows in readings.group_by(pl.col("time").dt.truncate("1d"), maintain_order=True):
            pipeline.apply(from_frame(rows, None), int(day.timestamp() * 1e6) + DAY)
            found += [(day + timedelta(days=1), one) for one in pipeline.news if one.kind == "bias" and one.end is None]
            pipeline.news.clear()
        return found

    untouched, warm = episodes(year), year.filter(variable="temperature_c")
    names = warm["entity"].unique().sort().to_list()
    caught, blamed = {}, 0
    for turn, name in enumerate(names[:: len(names) // 10][:10]):
        begins = year["time"].min() + timedelta(days=45 + 28 * turn)
        days = (pl.col("time") - begins).dt.total_hours().clip(0) / 24
        planted = warm.filter(days < CREEP_DAYS).with_columns(
            pl.col("value") + CREEP * days * (pl.col("entity") == name)
        )
        new = [
            (seen, one)
            for seen, one in episodes(planted)
            if seen > begins and one.id not in {own.id for _, own in untouched}
        ]
        caught[name] = next((round(CREEP * (seen - begins).days, 1) for seen, one in new if one.entity == name), None)
        anyway = {
            one.entity
            for seen, one in untouched
            if one.variable == "temperature_c" and abs(seen - begins).days < 2 * CREEP_DAYS
        }
        blamed += sum(one.entity not in {name, *anyway} for _, one in new)
    levels = year.filter(~pl.col("variable").is_in(["wind_direction_deg", "precipitation_mm"]))
    series = levels.select("entity", "variable").n_unique()
    by_variable = pl.Series([one.variable for _, one in untouched]).value_counts(sort=True).rows()
    return {"caught_at": caught, "others_blamed": blamed, "untouched_episodes": dict(by_variable), "series": series} | {
        "episodes_per_series_and_year": round(len(untouched) / series, 3)
    }


def _hours(count: int, first: int, last: int) -> pl.DataFrame:
    rows = stations.readings(count, last).slice(first * count)
    copies = (rows.with_columns(variable=pl.lit(f"v{k}"), value=pl.col("value") * (k + 1)) for k in range(VARIABLES))
    return from_frame(pl.concat(copies).sort("time", "entity", maintain_order=True), None)


def _microseconds(count: int, settings: Settings, model: TrainedModel, hours: int) -> float:
    """Per entity and hour: from JSON records, through the journal's bytes, to a forecast message."""
    intake, forecaster, table = (
        Intake(settings, PARTITIONS),
        Forecaster(settings, model),
        EntityTable(stations.table(count)),
    )
    engines, spent = [Engine(settings, forecaster) for _ in range(PARTITIONS)], 0.0
    intake.use_table(table)
    for engine in engines:
        engine.apply(table_batches(table, 0))
    past = _hours(count, 0, 48)
    for rows in (past.tail(count * VARIABLES), past.head(-count * VARIABLES)):  # late, so that none is scored
        for part in rows.iter_slices(500_000):
            for home, batch in intake.route(part, 0).items():
                engines[home].apply([batch])
    for engine in engines:
        engine.entities.mark_issued(engine.entities.used(), 0)
    for hour in range(48, 49 + hours):
        spent *= hour > 49  # the first hour has no published forecast to score
        shuffled = _hours(count, hour, hour + 1).sort(pl.col("entity").hash(hour), maintain_order=True)
        for rows in shuffled.iter_slices(BATCH):
            records, began = json_format.encode(rows), time.process_time()
            for home, batch in intake.route(intake.check(intake.decode(records)).readings, 0).items():
                engines[home].apply([JournalBatch.decode(data, 0) for data in batch.encode(MAX_RECORD_BYTES)])
            while forecasts := issue(engines, hour * HOUR):
                forecasts.encode(MAX_RECORD_BYTES)
            spent += time.process_time() - began
    return round(1e6 * spent / hours / count, 1)


def cost(options: argparse.Namespace) -> dict[str, object]:
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        stations.table(36).write_csv(path := Path(folder) / "stations.csv")
        plain = {"forecast": {"lookback": "48h", "horizons": ["1h", "3h", "6h"]}, "training": {"max_steps": 20}}
        for name, tables in {"without": {}, "with": {"entities": {"table": path}, "neighbours": {}}}.items():
            settings = Settings.from_dict(plain | tables)
            model = train(History.of(_hours(36, 0, 200), settings), settings)
            _microseconds(100, settings, model, hours=2)  # so that nothing is left to compile
            calm_collector()  # as the service does
            counts = (10_000, 100_000) if name == "with" else (10_000,)
            found[name] = {count: _microseconds(count, settings, model, max(60_000 // count, 2)) for count in counts}
    gc.unfreeze()
    return {
        "microseconds_per_entity_and_hour": found,
        "with_over_without": round(found["with"][10_000] / found["without"][10_000], 2),
        "100000_over_10000": round(found["with"][100_000] / found["with"][10_000], 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--dev", action="store_true", help="on the development data")
    task_files.add_arguments(parser)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for part in options.only:
        print(json.dumps({"part": part} | globals()[part](options)), flush=True)


if __name__ == "__main__":
    main()
