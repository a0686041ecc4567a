import asyncio
import json
import tomllib

import numpy as np
import polars as pl
import pytest

from helpers import at, make_settings
from offbeat import Intake, Settings, UsageError
from offbeat.base.durations import HOUR
from offbeat.cli.onboarding.check import check
from offbeat.cli.onboarding.proposal import propose
from offbeat.demo import stations, ward
from offbeat_connectors.files.reading import read_readings
from wire import READINGS, spelt


def follow(path, **given):
    """The proposed settings, and what they make of the file."""
    settings = Settings.from_dict(tomllib.loads(propose(path, {"timezone": "UTC"} | given)[0]))
    found = Intake(settings).check(pl.concat(read_readings(path, settings.dialect())))
    assert found.rejected.is_empty()
    return settings, found.readings


def station(hours=24 * 20):
    rng, hour = np.random.default_rng(0), np.arange(hours)
    rain = (rng.random(hours) < 0.2) * 0.4
    columns = {
        "Temp (°C)": np.where(hour == 7, -9999, rng.normal(10, 3, hours).round(1)),
        "Wind Dir": rng.integers(360, size=hours),
    }
    return pl.DataFrame(
        {
            "when": [at(int(h)) for h in hour],
            **columns,
            "rain": rain,
            "dailyrain": rain.reshape(-1, 24).cumsum(1).ravel().round(1),
            "sky": "clear",
        }
    )


def test_a_wide_european_export(tmp_path):
    rows = pl.concat(station().with_columns(Station=pl.lit(name)) for name in ("007", "008"))
    text = rows.with_columns(pl.col("when").dt.to_string("%d.%m.%Y %H:%M")).write_csv(separator=";", decimal_comma=True)
    (tmp_path / "w.csv").write_text("Export, March\n\n" + text, encoding="utf-8-sig")
    settings, readings = follow(tmp_path / "w.csv")
    assert (settings.forecast.lookback, settings.forecast.horizons) == (24 * HOUR, (HOUR, 4 * HOUR))
    assert {name: own.kind for name, own in settings.variables.items()} == {
        "Temp (°C)": "level",
        "Wind Dir": "angle",
        "rain": "amount",
        "dailyrain": "counter",
    }
    assert (settings.variables["Temp (°C)"].missing, set(readings["entity"])) == ((-9999,), {"007", "008"})
    assert (readings["time"].max(), len(readings)) == (rows["when"].max(), 4 * len(rows) - 2)
    with pytest.raises(UsageError, match="--timezone"):
        propose(tmp_path / "w.csv", {})
    assert follow(tmp_path / "w.csv", timezone="Europe/Paris")[1]["time"].min() == at(-1)


def test_day_and_month_are_never_guessed(tmp_path):
    station(48).with_columns(pl.col("when").dt.to_string("%d/%m/%Y %H:%M")).write_csv(tmp_path / "roof.csv")
    with pytest.raises(UsageError, match=r'--time-format "%d/%m/%Y %H:%M" or "%m/%d/%Y %H:%M"'):
        propose(tmp_path / "roof.csv", {})
    _, readings = follow(tmp_path / "roof.csv", time_format="%d/%m/%Y %H:%M")
    assert (set(readings["entity"]), readings["time"].max()) == ({"roof"}, at(47))


@pytest.mark.parametrize(
    "names", [["entity", "time", "variable", "value"], ["STAY_ID", "CHARTTIME", "LABEL", "VALUENUM"]]
)
@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_a_long_file(tmp_path, names, suffix):
    readings = ward.readings(beds=3, hours=20).with_columns(pl.col("variable").replace("HR", 'H"R\n]'))
    renamed = readings.rename(dict(zip(readings.columns, names, strict=True))).with_row_index("row_id")
    getattr(renamed, f"write_{suffix.replace('jsonl', 'ndjson')}")(path := tmp_path / f"r.{suffix}")
    assert follow(path)[1].select(readings.columns).equals(readings)


@pytest.mark.parametrize("by", [["entity"], ["day", "entity"], ["variable", "entity"]])
def test_a_folder_partitioned_by_columns(tmp_path, by):
    readings = ward.readings(beds=2, hours=30)
    readings.with_columns(day=pl.col("time").dt.date()).write_parquet(tmp_path, partition_by=by)
    for file in tmp_path.rglob("*.parquet"):  # unlike Spark and pandas, Polars leaves them in
        pl.read_parquet(file, hive_partitioning=False).drop(by).write_parquet(file)
    assert follow(tmp_path)[1].select(readings.columns).sort(pl.all()).equals(readings.sort(pl.all()))


@pytest.mark.parametrize(
    ("name", "suffix"),
    [("telegraf", "jsonl"), ("senml", "jsonl"), ("fhir", "ndjson"), ("influx", "lp"), ("hl7", "hl7")],
)
def test_files_of_messages(tmp_path, name, suffix):
    (path := tmp_path / f"r.{suffix}").write_bytes(b"\n".join(one.value for one in spelt(name)[1]))
    assert follow(path)[1].select("entity", "time", "value").equals(READINGS.drop("variable"))


@pytest.mark.parametrize("text", ["", "a,b\nx,y\n", "time\n2026-03-01T00:00Z\n"])
def test_a_file_with_no_readings_is_explained(tmp_path, text):
    (tmp_path / "r.csv").write_text(text)
    with pytest.raises(Exception, match=r"r\.csv") as raised:
        propose(tmp_path / "r.csv", {})
    assert type(raised.value).__name__ in ("UsageError", "ConnectorError")


@pytest.mark.parametrize(
    ("head", "row", "entities", "variables"),
    [
        ("patient_id,birth_date,recorded_at,vital,value", "{e},1950-01-0{e},2026-03-01T{h:02}:00Z,v{v},{x}", 2, 2),
        ("stn,date,hour,temp", "{e}{v},2026-03-01,{h},{x}", 4, 1),
        ("STATIONS_ID,MESS_DATUM,temp", "{e}{v},20260301{h:02},{x}", 4, 1),
        ("latitude,longitude,elevation,zone\n1,2,3,GMT\n\nsite,time,temp", "s{e}{v},2026-03-01T{h:02}:00,{x}", 4, 1),
        ("hadm_id,icustay_id,charttime,label,valuenum", "9,{e},2026-03-01 {h:02}:00,v{v},{x}", 2, 2),
    ],
)
def test_columns_are_told_apart(tmp_path, head, row, entities, variables):
    rows = [row.format(e=e, v=v, h=h, x=h + e / 4 + v / 2) for h in range(24) for e in (1, 2) for v in (1, 2)]
    (tmp_path / "r.csv").write_text("\n".join([head, *rows]))
    readings = follow(tmp_path / "r.csv")[1]
    assert [readings[name].n_unique() for name in ("entity", "variable", "time")] == [entities, variables, 24]
    assert readings["time"].max() == at(23)


def test_an_outside_forecast_is_told_by_its_times_of_issue(tmp_path):
    feed = pl.concat([stations.readings(3, 100), stations.outside_forecasts(100)], how="diagonal")
    feed.write_csv(tmp_path / "both.csv")
    settings, readings = follow(tmp_path / "both.csv")
    assert (list(settings.known_ahead), len(readings)) == (["outside_temperature"], len(feed))


def test_stations_are_not_merged(tmp_path):
    for name in ("st.anton", "st.moritz", "oslo/2026", "rome/2026"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        station(48).write_csv(tmp_path / f"{name}.csv")
    assert follow(tmp_path)[1]["entity"].n_unique() == 4
    pl.concat(station(48).select("when", which=n, temp=n) for n in (1, 2)).write_csv(tmp_path / "both.csv")
    with pytest.raises(UsageError, match="share an entity, a variable and a time"):
        propose(tmp_path / "both.csv", {})


def interleaved(path, label, **columns):
    """Two sensors that take turns, so that no two readings share a time."""
    rows = {"time": [at(n / 6) for n in range(40)], label: ["attic", "cellar"] * 20}
    pl.DataFrame(
        rows | {name: [a + n / 50 if n % 2 else b - n / 50 for n in range(40)] for name, (a, b) in columns.items()}
    ).write_csv(path)
    return path


def test_series_that_take_turns_are_not_merged(tmp_path):
    path = interleaved(tmp_path / "r.csv", "where", temp=(8, 25), damp=(90, 40))
    with pytest.raises(UsageError, match=r"where seems to tell several series apart. Say --entity where"):
        propose(path, {})
    assert set(follow(path, entity=["where"])[1]["entity"]) == {"attic", "cellar"}
    assert set(follow(path, ignore=["where"])[1]["entity"]) == {"r"}


def test_numbers_that_would_go_unused_are_asked_about(tmp_path):
    rows = [f"2026-03-01T{h:02}:00Z,{h}.5,{h}E,{h + 1}S,{h + 2}E" for h in range(9)]
    (path := tmp_path / "r.csv").write_text("\n".join(["time,a,b,c,d", *rows]))
    with pytest.raises(UsageError, match=r"most of its numbers would go unused, in b, c, d.*--set cell=PATTERN"):
        propose(path, {})
    assert len(follow(path, cell=r"([\d.]+)[ES]?")[1]) == 36


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([9_000_000_001 + n for n in range(9)], "years in the future"),
        (["2026-03-01T00:00Z"] * 9, "the same time"),
        ([f"{1950 + 5 * n}-01-01T00:00Z" for n in range(9)], "years apart"),
    ],
)
def test_times_that_make_no_sense_are_asked_about(tmp_path, times, message):
    pl.DataFrame({"time": times, "level": range(9)}).write_csv(tmp_path / "r.csv")
    with pytest.raises(UsageError, match=f"{message}.*--time"):
        propose(tmp_path / "r.csv", {})


def test_a_hundred_readings_a_second_get_a_useful_window(tmp_path):
    pl.DataFrame({"time": [at(n / 360_000) for n in range(3000)], "pleth": np.sin(np.arange(3000))}).write_csv(
        tmp_path / "r.csv"
    )
    forecast = follow(tmp_path / "r.csv")[0].forecast
    assert (forecast.lookback, forecast.horizons) == (HOUR // 12, (HOUR // 240, HOUR // 60))


def test_a_preset_is_offered_where_names_fit_it_but_for_their_units(tmp_path):
    columns = {"air_temperature_f": [41.0, 50.0], "wind_speed_km_h": [36.0, 18.0], "soil": [1, 2]}
    pl.DataFrame({"time": [at(0), at(1)], **columns}).rename({"wind_speed_km_h": "wind speed (km/h)"}).write_csv(
        path := tmp_path / "r.csv"
    )
    text, notes = propose(path, {})
    assert '# preset = "weather"' in text
    assert "--preset weather" in notes[0]
    settings = Settings.from_dict(tomllib.loads(propose(path, {}, "weather")[0]))
    found = Intake(settings).check(pl.concat(read_readings(path, settings.dialect()))).readings
    assert found.filter(time=at(0)).select("variable", "value").rows() == [
        ("temperature", 5),
        ("wind_speed", 10),
        ("soil", 1),
    ]


def test_check_names_what_it_left_out_and_suggests_no_unlike_name(tmp_path, capsys):
    (tmp_path / "roof.csv").write_text("time,AirTC_Avg,RH,WindDir\n2026-03-01T00:00Z,4,80,350\n")
    keys = {"entity": "$file", "only_declared": True}
    alerts = {"frost": {"variable": "temperature", "below": 0, "within": "1h"}}
    assert asyncio.run(check(make_settings(preset="weather", input=keys, alerts=alerts), tmp_path / "roof.csv", 1))
    shown = " ".join(capsys.readouterr().out.split())
    assert "Of AirTC_Avg, RH." in shown
    assert shown.endswith("no reading of temperature has arrived.")


def test_check_shows_what_it_understood_and_why_not(tmp_path, capsys):
    rows = [
        {"entity": "\x1b[2Ja", "time": "2026-03-01T00:00Z", "variable": name, "value": value}
        for name, value in (("pulse", 70), ("HR", 999), ("HR", None))
    ]
    (tmp_path / "r.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert asyncio.run(check(make_settings(preset="icu"), tmp_path / "r.jsonl", 1))
    shown = " ".join(capsys.readouterr().out.split())
    assert "1 readings of 1 entities understood" in shown
    assert "HR level 1 70 70 /min" in shown
    assert "1 rejected as out_of_range: a record has a value outside" in shown
    assert "r.jsonl row 2, for HR" in shown
    assert "\x1b" not in shown
