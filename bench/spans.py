"""The lowest temperature and the total rain of the next 24 hours, forecast every six on a weather task's stream."""

import argparse
import json

import polars as pl

import task_files
from accuracy import offbeat
from offbeat import Settings

TEMPERATURE, RAIN = "air_temperature_c", "precip_1h_mm"
DAY = pl.duration(hours=24)
TABLES = f'\n[variables.{TEMPERATURE}]\nspans = ["min"]\n\n[variables.{RAIN}]\nkind = "amount"\n'


def judge(forecasts: pl.DataFrame, stream: pl.DataFrame, variable: str, span: str) -> dict[str, float]:
    """Against the readings that followed. With none, there is no lowest, and the total is 0."""
    own = forecasts.filter(pl.col(span).is_not_null(), variable=variable).drop("actual")  # of the span's end alone
    readings = stream.filter(variable=variable).select("entity", read="time", actual="value")
    followed = pl.col("read").is_between("origin", "time", closed="right")
    truth = pl.col("actual").min() if span == "min" else pl.col("actual").sum()
    truths = own.lazy().join(readings.lazy(), "entity").filter(followed).group_by("entity", "origin").agg(truth)
    rows = own.join(truths.collect(), ["entity", "origin"], "inner" if span == "min" else "left").fill_null(0)
    miss = pl.col(span) - pl.col("actual")
    inside = pl.col("actual").is_between(pl.col(f"{span}_lower") - 1e-6, pl.col(f"{span}_upper") + 1e-6)
    figures = rows.select(spans=pl.len(), bias=miss.mean(), mae=miss.abs().mean(), coverage=inside.mean())
    return {name: round(value, 3) for name, value in figures.row(0, named=True).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", default="weather-rolling")
    task_files.add_arguments(parser)
    options = parser.parse_args()
    folder = task_files.make(options, options.task)
    config, queries, model, output = (folder / f"spans{end}" for end in (".toml", ".parquet", "-model", ""))
    config.write_text((folder / "offbeat.toml").read_text().replace('"6h"]', '"6h", "24h"]') + TABLES)
    assert len(Settings.load(config).forecast.horizons) == 4
    stream = pl.read_parquet(folder / "stream.parquet")
    asked = pl.read_parquet(folder / "queries.parquet").filter(pl.col("variable").is_in([TEMPERATURE, RAIN]))
    asked = asked.with_columns(time=pl.col("origin") + DAY).unique()
    asked.filter(pl.col("time") <= stream["time"].max()).write_parquet(queries)
    offbeat({}, "train", folder / "train.parquet", "-c", config, "-o", model)
    offbeat({}, "backtest", folder / "stream.parquet", "-c", config, "-m", model, "--queries", queries, "-o", output)
    forecasts = pl.read_parquet(output / "forecasts.parquet")
    print(
        json.dumps(
            {"min": judge(forecasts, stream, TEMPERATURE, "min"), "total": judge(forecasts, stream, RAIN, "total")}
        )
    )


if __name__ == "__main__":
    main()
