"""`backtest --train-until`, its report in Chromium, and `compare`."""

import json
import re
import shutil
import sys
from datetime import timedelta

import numpy as np
import polars as pl
import pypdf
import pytest

from helpers import WARD_TOML, at, frame, record
from offbeat import cli
from offbeat.backtest import wording
from offbeat.backtest.scores import contrast
from offbeat.demo import stations, ward

TOML = f"""{WARD_TOML}[training]
max_steps = 150
[variables.MAP]
unit = "mmHg"
[variables.HR]
unit = "/min"
[alerts.low]
variable = "MAP"
below = 65
within = "2h"
"""
UNTIL = "2025-01-09T00:00:00Z"


def offbeat(folder, line, **environment):
    """Gives its exit code or message."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stopped:  # noqa: PT012
        patch.chdir(folder)
        patch.setattr(sys, "argv", ["offbeat", *line.split()])
        for name, value in environment.items():
            patch.setenv(f"OFFBEAT_{name}", value)
        cli.main()
    return stopped.value.code


def backtest(folder, readings, tables, options="--frozen"):
    (folder / "own.toml").write_text(tables)
    if isinstance(readings, list):
        (folder / (name := "own.jsonl")).write_bytes(b"\n".join(readings))
    else:
        readings.write_parquet(folder / (name := "own.parquet"))
    assert offbeat(folder, f"backtest {name} -c own.toml -o out {options}") == 0
    return pl.read_parquet(folder / "out/forecasts.parquet"), json.loads((folder / "out/summary.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    backtest(folder, ward.with_discharges(ward.readings(beds=8, hours=340)), TOML, f"--frozen --train-until {UNTIL}")
    return folder


@pytest.fixture
def page(browser):
    yield (page := browser.new_page())
    page.close()


def cells(page, table):
    return [
        [cell.replace("\xa0", " ").strip() for cell in row.locator("th, td").all_inner_texts()]
        for row in page.locator(f"#{table} tbody tr").all()
    ]


def test_only_what_follows_is_replayed_with_full_windows_and_with_what_then_happened(folder):
    forecasts, readings = (pl.read_parquet(folder / name) for name in ("out/forecasts.parquet", "own.parquet"))
    assert f"{forecasts['origin'].min():%F %H}" == "2025-01-09 00"
    assert forecasts["model"].unique().to_list() == [json.loads((folder / "out/summary.json").read_text())["model"]]
    assert forecasts.filter(pl.col("origin").dt.day() == 9, pl.col("origin").dt.hour() == 0)["yesterday"].count() > 20
    for row in forecasts.sample(300, seed=0).rows(named=True):
        own = dict(readings.filter(entity=row["entity"], variable=row["variable"]).select("time", "value").rows())
        slack, last = (row["time"] - row["origin"]) / 4, max(time for time in own if time <= row["origin"])
        assert row["last"] == own[last]
        for name, wanted in (("actual", row["time"]), ("yesterday", row["time"] - timedelta(days=1))):
            nearest = min(own, key=lambda time, wanted=wanted: abs(time - wanted))
            assert row[name] == (own[nearest] if abs(nearest - wanted) <= slack else None)


def test_the_reports_figures_are_those_of_the_parquet_file(folder, page):
    rows = pl.read_parquet(folder / "out/forecasts.parquet").drop_nulls("actual")
    rows = rows.with_columns((pl.col("value", "last", "yesterday") - pl.col("actual")).abs().name.suffix("_error"))
    inside = pl.col("actual").is_between("lower", "upper").mean()
    each = rows.group_by("variable").agg(pl.len(), pl.mean("value_error", "last_error"), inside=inside)
    each = each.with_columns(ratio=pl.col("value_error") / pl.col("last_error")).sort("ratio", descending=True)
    page.goto((folder / "out/report.html").as_uri())
    for shown, own in zip(cells(page, "variables"), each.rows(named=True), strict=True):
        unit = {"MAP": " mmHg", "HR": " /min"}.get(own["variable"], "")
        assert shown[:3] == [own["variable"], f"{own['len']:,}", f"{own['value_error']:.3g}{unit}"]
        assert float(shown[3].split("%")[0]) == pytest.approx(100 * abs(1 - own["ratio"]), abs=0.5)
        daily = rows.filter(variable=own["variable"]).drop_nulls("yesterday")
        gain = 1 - daily["value_error"].sum() / daily["yesterday_error"].sum()
        assert (float(shown[4].split("%")[0]), shown[5]) == (
            pytest.approx(100 * abs(gain), abs=0.5),
            f"{own['inside']:.0%}",
        )
    gain = 100 * (1 - np.exp(each.filter(pl.col("len") >= 500)["ratio"].log().mean()))
    said = re.fullmatch(
        rf"Offbeat had {gain:.0f}% less error than repeating the last value \((\d+) to (\d+)%\), "
        rf"on {rows['entity'].n_unique()} entities, 2025-01-09 to 2025-01-15\.",
        page.locator("#conclusion").inner_text(),
    )
    assert int(said[1]) < gain < int(said[2])
    name, *_, against, _ = cells(page, "entities")[0]
    own = rows.filter(pl.col("variable").is_in(each.filter(pl.col("len") >= 500)["variable"].implode()), entity=name)
    ratios = own.group_by("variable").agg(pl.sum("value_error") / pl.sum("last_error"))["value_error"]
    assert against == wording.change(np.exp(ratios.log().mean()))
    hour = rows.filter(pl.col("time") - pl.col("origin") == timedelta(hours=1), variable="MAP")["value_error"].mean()
    assert f"1\xa0h: {hour:.3g}\xa0mmHg" in page.locator(".horizons", has_text="MAP").inner_text()
    own, last = rows.filter(variable="MAP"), pl.col("last")
    tails = own.filter((last < last.quantile(0.02)) | (last > last.quantile(0.98)))
    assert next(row for row in cells(page, "unusual") if row[0] == "MAP")[2:4] == [
        str(len(tails)),
        f"{tails['value_error'].mean():.3g} mmHg",
    ]


def test_the_summary_has_the_figures_of_the_report(folder, page):
    summary = json.loads((folder / "out/summary.json").read_text())
    page.goto((folder / "out/report.html").as_uri())
    assert f"had {100 * (1 - summary['relative_mae']):.0f}% less error" in page.locator("#conclusion").inner_text()
    rows = pl.read_parquet(folder / "out/forecasts.parquet").drop_nulls("actual")
    rows = rows.with_columns(horizon=pl.format("{}h", (pl.col("time") - pl.col("origin")).dt.total_hours()))
    error, naive = ((pl.col(name) - pl.col("actual")).abs().mean() for name in ("value", "last"))
    each = rows.group_by("variable", "horizon").agg(pl.len(), error, error.alias("ratio") / naive)
    stated = [
        [row[key] for key in ("variable", "horizon", "count", "mae", "relative_mae")] for row in summary["scores"]
    ]
    assert stated == [pytest.approx(list(row)) for row in sorted(each.rows())]
    ratios = (
        rows.group_by("variable").agg(error / naive).filter(pl.col("variable").is_in(summary["headline_variables"]))
    )
    assert summary["relative_mae"] == pytest.approx(np.exp(ratios["value"].log().mean()), abs=1e-6)
    unusual = sum(row["unusual"]["count"] for row in summary["scores"] if row["variable"] == "MAP")
    assert next(row for row in cells(page, "unusual") if row[0] == "MAP")[2] == str(unusual)


def test_a_rule_is_in_words_with_counts_and_false_alerts(folder, page):
    page.goto((folder / "out/report.html").as_uri())
    assert page.locator("h3").inner_text() == "low: MAP is below 65 mmHg, or is at least 50% likely to be within 2\xa0h"
    low = pl.read_parquet(folder / "own.parquet").filter(pl.col("value") < 65, variable="MAP")
    onsets = low.filter(pl.col("time").diff().over("entity").fill_null(timedelta(days=1)) > timedelta(hours=2))
    found = json.loads((folder / "out/summary.json").read_text())["alerts"]["low"]
    assert found["onsets"] == pytest.approx(len(onsets.filter(pl.col("time").dt.day() >= 9)), abs=3)
    assert found["entity_days"] == pytest.approx(8 * (340 / 24 - 8), rel=0.05)  # less each stay's last hour
    alerts = pl.read_parquet(folder / "out/alerts.parquet")
    assert alerts["end"].dt.day().min() >= 9  # none is from the part that it trained on
    assert len(alerts) == found["rule"]["alerts"]
    assert 0 < found["rule"]["warned"] <= len(alerts.filter(cause="forecast")) - found["rule"]["false_alerts"]
    assert (found["threshold"]["warned"], found["threshold"]["false_alerts"]) == (0, 0)
    rows = [found[name] for name in ("rule", "threshold", "matched_threshold", "matched_by_notices")]
    for shown, row in zip(cells(page, "rule1"), rows, strict=True):
        for cell, name in ((shown[1], "alerts"), (shown[2], "notices")):
            rate, count = cell.splitlines()
            assert (float(rate), count) == (
                pytest.approx(row[name] / found["entity_days"], rel=0.05),
                f"{row[name]} in all",
            )
        assert shown[3:5] == [f"{row['share_open']:.0%}", str(row["false_alerts"])]
        assert shown[5].splitlines()[0] == f"{row['warned']} of {found['onsets']}"
        assert shown[6].splitlines()[0] == f"{row['first_warned']} of {found['first_onsets']}"
    choices = {row[0]: row for row in cells(page, "probabilities1")}
    assert choices["0.5, this rule"][1:5] == cells(page, "rule1")[0][1:5]
    assert [row[4] for row in choices.values()] == [str(row["false_alerts"]) for row in found["probabilities"]]


@pytest.mark.parametrize("width", [1280, 390])
def test_nothing_is_cut_off_or_too_small_on_a_screen_or_on_portrait_paper(folder, page, width, tmp_path):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto((folder / "out/report.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    heights = "all => all.map(one => one.getBoundingClientRect().height)"
    assert min(page.locator("svg text").evaluate_all(heights)) >= 12
    assert max(page.locator("td, tbody th, #points li").evaluate_all(heights)) < 100
    wanted = [
        cell for table in ("variables", "unusual", "rule1", "entities") for row in cells(page, table) for cell in row
    ]
    page.pdf(path=tmp_path / "report.pdf", format="A4", margin=dict.fromkeys(("left", "right"), "15mm"))
    printed = "".join("".join(sheet.extract_text().split()) for sheet in pypdf.PdfReader(tmp_path / "report.pdf").pages)
    assert [cell for cell in wanted if "".join(cell.split()) not in printed] == []
    assert "Firstonsetswarnedof" in printed


def test_the_worst_come_first_and_years_with_no_stay_take_no_room(tmp_path, page):
    rng = np.random.default_rng(0)
    noise = {f"stay{number}": 9 if number == 7 else 1 for number in range(12)}
    years = dict(zip(noise, -np.geomspace(1, 20, 12).round(2), strict=True))
    rows = [
        (name, 8760 * years[name] // 1 + hour, "HR", rng.normal(80, own))
        for name, own in noise.items()
        for hour in range(60)
    ]
    backtest(tmp_path, frame(rows), WARD_TOML)
    page.goto((tmp_path / "out/report.html").as_uri())
    assert cells(page, "entities")[0][0] == "stay7"
    assert page.locator("figcaption").first.inner_text().startswith("Among the worst: HR of stay7.")
    across = [
        float(point.split(",")[0]) for point in page.locator("#timeline polyline").get_attribute("points").split()
    ]
    assert np.diff(across) == pytest.approx(100 / (len(across) - 1), abs=0.02)
    assert len(across) >= 10


def test_a_thousand_variables_take_a_few_pages(tmp_path, page):
    rng = np.random.default_rng(0)
    rows = [("a", hour, f"v{number}", rng.normal()) for hour in range(16) for number in range(1000)]
    _, summary = backtest(tmp_path, frame(rows), WARD_TOML + "[limits]\nvariables = 1000\n")
    page.goto((tmp_path / "out/report.html").as_uri())
    worst = max(summary["against"]["persistence"]["each"].items(), key=lambda pair: pair[1]["ratio"])[0]
    assert (cells(page, "variables")[0][0], len(summary["against"]["persistence"]["each"])) == (worst, 1000)
    assert "too few entities and days to rule out luck" in summary["conclusion"]
    page.pdf(path=tmp_path / "report.pdf", format="A4")
    assert len(pypdf.PdfReader(tmp_path / "report.pdf").pages) <= 5


def test_outcomes_follow_units_corrections_counters_derivations_and_closes(tmp_path):
    tables = '[variables.T]\nunit = "degC"\n[variables.rain]\nkind = "counter"\n[variables.twice]\nderive = "2 * T"\n'
    sent = [record(hour, 50, "T", unit="degF") for hour in range(4)] + [record(2, 11, "T"), record(3.5, close=True)]
    sent += [record(hour, 100 + hour**2, "rain", unit="mm") for hour in range(4)] + [record(4, 30, "T")]
    forecasts, summary = backtest(tmp_path, sent, WARD_TOML + tables)
    assert [summary["variables"][name]["unit"] for name in ("T", "rain", "twice")] == ["degC", "mm", None]
    hourly = forecasts.filter(pl.col("time") - pl.col("origin") == timedelta(hours=1))
    found = {origin: dict(hourly.filter(origin=at(origin)).select("variable", "actual").rows()) for origin in (1, 2, 3)}
    assert found[1] == {"T": 11, "twice": 22, "rain": 3}
    assert found[2] == pytest.approx({"T": 10, "twice": 20, "rain": 5})
    assert set(found[3].values()) == {None}  # the next reading was another stay's
    assert hourly.drop_nulls("chance")["variable"].unique().to_list() == ["rain"]


def test_an_outside_forecast_is_a_rival_as_it_was_issued(tmp_path):
    tables = (
        '[entities]\nahead_from = "region"\n[variables.outside_temperature]\nahead = true\n[training]\nmax_steps = 5\n'
    )
    both = pl.concat([stations.readings(1, 720), issued := stations.outside_forecasts(720)], how="diagonal")
    forecasts, summary = backtest(tmp_path, both, WARD_TOML + tables, "--frozen --train-until 2026-03-22T00:00Z")
    for row in forecasts.sample(20, seed=0).rows(named=True):
        known = issued.filter(pl.col("known_at") <= row["origin"], time=row["time"])
        assert row["outside"] == pytest.approx(known["value"][-1])
    assert summary["against"]["outside"]["overall"]["high"] < 0.6
    assert "less error than the outside forecast" in (tmp_path / "out/report.html").read_text()


def test_the_interval_holds_the_truth_as_often_as_it_says_though_an_entitys_errors_go_together():
    rng, held = np.random.default_rng(0), 0
    for _ in range(100):
        luck = np.exp(rng.normal(0, 0.3, (2, 8, 1)) + rng.normal(0, 0.3, (2, 8, 30))).reshape(2, -1)
        rows = pl.DataFrame(
            {"entity": np.arange(8).repeat(30), "ours": 0.9 * luck[0], "persistence_error": luck[1], "variable": "v"}
        )
        rows = rows.with_columns(origin=pl.Series([at(24 * day) for day in range(30)] * 8)).with_columns(time="origin")
        found = contrast(rows.lazy(), "ours", "persistence_error", {}).overall
        held += found.low < 0.9 < found.high
    assert 90 <= held < 100


def test_a_constant_has_no_say_however_its_roundings_differ():
    errors = {"variable": ["moving", "constant"], "ours": [1, 1e-9], "theirs": [1, 1e-6], "persistence_error": [2, 0]}
    rows = pl.DataFrame(errors | {"entity": "a", "origin": at(0), "time": at(1)}, strict=False)
    assert contrast(rows.lazy(), "ours", "theirs", {}).overall.ratio == 1


def test_compare_finds_no_winner_between_seeds_but_does_against_the_baseline(folder, capsys):
    assert offbeat(folder, f"backtest own.parquet -c own.toml --frozen --train-until {UNTIL} -o seed", SEED="1") == 0
    assert offbeat(folder, "backtest own.parquet -c own.toml --frozen -o baseline", MODEL__START="scratch") == 0
    assert (
        len({pl.read_parquet(folder / name / "forecasts.parquet")["model"][0] for name in ("out", "seed", "baseline")})
        == 3
    )
    for names, verdict in (
        ("out seed", "There is no clear winner."),
        ("baseline out", "out is the best, by more than noise."),
        ("out baseline", "out is the best, by more than noise."),
        ("out seed baseline", "There is no clear winner."),
    ):
        capsys.readouterr()
        assert offbeat(folder, f"compare {names}") == 0
        assert capsys.readouterr().out.startswith(verdict)


def test_compare_says_the_same_in_either_order_and_names_a_variable_in_another_unit(folder, capsys):
    other = shutil.copytree(folder / "out", folder / "unlike")
    doubled = pl.col("actual") * (1 + (pl.col("variable") == "MAP"))
    pl.read_parquet(folder / "out/forecasts.parquet").with_columns(doubled).write_parquet(other / "forecasts.parquet")
    summary = json.loads((other / "summary.json").read_text())
    summary["variables"]["HR"]["kind"] = "amount"
    (other / "summary.json").write_text(json.dumps(summary, indent=2))
    said = []
    for names in ("out unlike", "unlike out"):
        capsys.readouterr()
        assert offbeat(folder, f"compare {names}") == 0
        said.append(sorted(capsys.readouterr().out.splitlines()[:5]))
    assert said[0] == said[1]
    assert any(line.startswith("Left out") and line.endswith(": MAP.") for line in said[0])


def test_the_words_fit_a_file_of_rain_alone_one_with_no_score_and_values_that_are_close(tmp_path, capsys):
    tables = f'{WARD_TOML}[variables.rain]\nkind = "amount"\n'
    _, summary = backtest(tmp_path, frame([("a", hour, "rain", hour % 5 // 3) for hour in range(100)]), tables)
    assert "than always saying none" in summary["conclusion"]
    backtest(tmp_path, frame([("a", 0, "rain", 1)]), tables)
    assert "Nothing could be scored" in "".join(capsys.readouterr())
    assert [wording.amount(101.27, None, 101.41), wording.amount(1013.2, None, 980)] == ["101.27", "1,013"]


def test_mistakes_are_named(folder):
    forecasts = pl.read_parquet(folder / "out/forecasts.parquet")
    changed = {"old": forecasts.drop("actual"), "other": forecasts.with_columns(entity=pl.lit("x"))}
    for name, rows in (changed | {"doubled": forecasts.with_columns(pl.col("actual") * 2)}).items():
        rows.write_parquet(shutil.copytree(folder / "out", folder / name) / "forecasts.parquet")
    start = "backtest own.parquet -c own.toml -o never --train-until"
    for line, message in (
        ("compare out", "two or more"),
        ("compare out out/", "two or more"),
        ("compare out .", "does not hold the results"),
        ("compare out old", "run that backtest again"),
        ("compare out other", "no forecast in common"),
        ("compare out doubled", "different readings"),
        (f"{start} 2030-01-01T00:00Z", "which run from 2025-01-01"),
        (f"{start} soon", "expected a time"),
        (f"{start} {UNTIL} -m model", "either --model or --train-until"),
    ):
        assert message in offbeat(folder, line)
    assert not (folder / "never").exists()
