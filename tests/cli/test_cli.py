import json
import re
import resource
import signal
import subprocess
import sys

import polars as pl
import pytest

from helpers import WARD_TOML, at, frame
from local_kafka import free_port
from offbeat import cli
from offbeat.demo import ward


@pytest.fixture
def offbeat(tmp_path, monkeypatch):
    """Runs the command line in this process, in a folder with settings and readings. Gives its exit code or message."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "ward.toml").write_text(WARD_TOML + "[training]\nmax_steps = 5\n")
    (tmp_path / "kafka.toml").write_text(
        WARD_TOML + f'[kafka]\nbootstrap = "127.0.0.1:{free_port()}"\n[http]\nport = 0\n'
    )
    ward.readings(beds=2, hours=30).write_csv(tmp_path / "ward.csv")

    def run(line):
        monkeypatch.setattr(sys, "argv", ["offbeat", *line.split()])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code

    return run


def test_train_then_backtest(offbeat, tmp_path):
    count = len(pl.read_csv("ward.csv"))
    with (tmp_path / "ward.csv").open("a") as file:
        file.write("x,noon,HR,1\nx,2025-01-01T00:00:00Z,HR,NaN\n")
    assert offbeat("train ward.csv -c ward.toml -o model") == 0
    assert offbeat("backtest ward.csv -c ward.toml -m model --frozen -o all") == 0
    summary, forecasts = (
        json.loads((tmp_path / "all/summary.json").read_text()),
        pl.read_parquet("all/forecasts.parquet"),
    )
    assert (summary["accepted"], summary["rejected"], summary["skipped"]) == (
        count,
        {"bad_time": 1},
        {"missing_value": 1},
    )
    assert forecasts.columns == [
        "entity",
        "origin",
        "variable",
        "time",
        "value",
        "lower",
        "upper",
        "last",
        "model",
        "actual",
        "yesterday",
    ]

    report = (tmp_path / "all/report.html").read_text(encoding="utf-8")
    assert report.count("<figure>") == 6
    assert not re.search(r"<script|https?:|src=|href=", report)

    asked = forecasts.sample(20, seed=0).sort(pl.all())
    asked.select("entity", "origin", "variable", "time").write_csv("queries.csv")
    assert offbeat("backtest ward.csv -c ward.toml -m model --frozen --queries queries.csv -o some") == 0
    assert pl.read_parquet("some/forecasts.parquet").sort(pl.all())["value"].to_list() == pytest.approx(asked["value"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train ward.csv -c absent.toml -o model", "cannot read the settings file absent.toml"),
        ("train absent.csv -c ward.toml -o model", "cannot read absent.csv"),
        ("train empty -c ward.toml -o model", "has no .csv"),
        ("train ward.toml -c ward.toml -o model", "cannot tell the format"),
        ("train ward.csv -c ward.toml -o ward.csv", "cannot write to the folder"),
        ("backtest ward.csv -c ward.toml -m absent -o out", "cannot read the model"),
        ("backtest ward.csv -c ward.toml --queries ward.csv -o out", "no column named origin"),
        ("check -c ward.toml", "[kafka]"),
        ("alerts", "give the settings file"),
        ("alerts list -c ward.toml", "there is no journal"),
        ("alerts -c ward.toml acknowledge 0123 --by Sam --for 2d", "at most 24h"),
        ("alerts acknowledge 0123 --by \udcff -c ward.toml", "expected UTF-8 text"),
        ("publish ward.csv -c kafka.toml", "cannot reach Kafka"),
        ("publish ward.csv -c kafka.toml --speed 0", "--speed"),
    ],
)
def test_a_mistake_gets_one_short_line(offbeat, line, message):
    shown = offbeat(line)
    assert message in shown
    assert "\n" not in shown


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_one_settings_file_reads_an_archive_as_a_source(offbeat, tmp_path, capfd):
    pl.read_csv("ward.csv").rename({"entity": "stay", "variable": "label"}).write_csv("archive.csv", separator=";")
    assert offbeat("init archive.csv --source archive") == 0
    (tmp_path / "ward.toml").write_text(WARD_TOML + '[input]\nformat = "hl7"\n' + capfd.readouterr().out)
    assert offbeat("backtest archive.csv -c ward.toml --frozen --source archive -o out") == 0
    assert json.loads((tmp_path / "out/summary.json").read_text())["accepted"] == len(pl.read_csv("ward.csv"))
    assert "they have archive" in offbeat("check archive.csv -c ward.toml --source other")


def test_a_backtest_neither_reads_its_own_results_nor_replaces_anyone_elses(offbeat, tmp_path):
    (tmp_path / "ward.csv").rename(tmp_path / "empty/ward.csv")
    for output in ("empty/out", "empty", "empty", "empty/out"):
        assert offbeat(f"backtest empty -c ward.toml --frozen -o {output}") == 0
    assert (tmp_path / "empty/summary.json").read_text() == (tmp_path / "empty/out/summary.json").read_text()
    (tmp_path / "summary.json").write_text('{"mine": 1}')
    assert "summary.json was not written by Offbeat" in offbeat("backtest empty -c ward.toml --frozen -o .")
    assert (tmp_path / "summary.json").read_text() == '{"mine": 1}'


@pytest.mark.parametrize("trouble", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, "full disk"])
def test_a_backtest_that_is_cut_short_leaves_everything_as_it_was(offbeat, tmp_path, trouble, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python 3.11 would keep a .pyc that the limit cut short
    assert offbeat("backtest ward.csv -c ward.toml --frozen -o out") == 0
    ward.readings(beds=2, hours=30 if trouble == "full disk" else 5000, seed=1).write_csv("next.csv")
    before, command = (
        contents(tmp_path),
        [sys.executable, "-m", "offbeat", "backtest", "next.csv", "-c", "ward.toml", "-o", "out"],
    )
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert "Backtesting" in process.stderr.readline()
        if trouble == "full disk":
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (2000, 2000))
        else:
            process.send_signal(trouble)
        said = process.stderr.read()
    assert (process.returncode != 0, "Traceback" in said, contents(tmp_path) == before) == (True, False, True)


def test_the_demo_takes_its_device_from_the_environment(offbeat, monkeypatch):
    monkeypatch.setenv("OFFBEAT_MODEL__DEVICE", "cuda:99")
    assert "finds no such GPU" in offbeat("demo icu --seconds 0 --port 0")


def test_names_stay_text_in_the_report(offbeat, tmp_path):
    hostile = pl.col("entity", "variable") + '"><img src=x onerror=alert(1)>{{ 7 * 7 }}'
    pl.read_csv("ward.csv").with_columns(hostile).write_csv("<b>.csv")
    assert offbeat("backtest <b>.csv -c ward.toml --frozen -o out") == 0
    report = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "HR&#34;&gt;&lt;img src=x onerror=alert(1)&gt;{{ 7 * 7 }}" in report
    assert "<img" not in report
    assert "<b>.csv" not in report


def test_a_backtest_of_one_reading_still_reports(offbeat, tmp_path):
    pl.read_csv("ward.csv").head(1).write_csv("one.csv")
    assert offbeat("backtest one.csv -c ward.toml -o out") == 0
    assert "Nothing could be scored" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_readings_too_sparse_to_learn_from_are_explained(offbeat):
    pl.read_csv("ward.csv").head(1).write_csv("one.csv")
    assert "nothing to learn from" in offbeat("train one.csv -c ward.toml -o model")


@pytest.mark.parametrize(("feed", "expected"), [("icu", ["SIMULATED", "sim-bed"]), ("weather", ["EWR", "temperature"])])
def test_the_demo_shows_forecasts(offbeat, capsys, monkeypatch, feed, expected):
    monkeypatch.setattr("offbeat.demo.run.TRAINING_STEPS", 3)
    assert offbeat(f"demo {feed} --seconds 0.3 --port 0") == 0
    shown = capsys.readouterr().out
    assert all(text in shown for text in [*expected, "vs last"])


@pytest.mark.parametrize("feed", ["icu", "weather"])
def test_the_demos_alerts_are_live_and_it_ignores_a_hangup(offbeat, monkeypatch, feed):
    seen = []
    monkeypatch.setattr("offbeat.metrics.Metrics.count_news", lambda metrics, news, now: seen.extend(news))
    monkeypatch.setattr("offbeat.metrics.Metrics.show_learner", lambda *_: signal.raise_signal(signal.SIGHUP))
    assert offbeat(f"demo {feed} --seconds 0 --port 0") == 0
    assert {one.historic for one in seen if getattr(one, "rule", None)} == {False}


def with_imports(line):
    command = [sys.executable, "-X", "importtime", "-m", "offbeat", *line.split()]
    shown = subprocess.run(command, capture_output=True, text=True, check=False)
    return shown, {row.rpartition("|")[2].strip() for row in shown.stderr.splitlines()}


def test_training_loads_no_compiler_and_ends_quietly(offbeat):
    shown, loaded = with_imports("train ward.csv -c ward.toml -o model")
    assert (shown.returncode, "torch" in loaded, "torch._dynamo" in loaded) == (0, True, False)
    assert "leaked" not in shown.stderr


@pytest.mark.parametrize(
    "line",
    [
        "--help",
        "init ward.csv",
        "check ward.csv -c ward.toml",
        "publish ward.csv -c ward.toml",
        "models list -c ward.toml",
        "alerts acknowledge 0123 --by Sam -c ward.toml",
    ],
)
def test_a_command_that_runs_no_model_loads_no_torch(offbeat, line):
    shown, loaded = with_imports(line)
    assert ("offbeat.settings" in loaded, "torch" in loaded) == (True, False)
    assert shown.returncode == 0 or re.search("has no models yet|there is no journal", shown.stderr)


@pytest.mark.parametrize("with_queries", [False, True])
def test_a_backtest_lists_its_alerts_and_names_a_rule_that_cannot_fire(offbeat, tmp_path, capsys, with_queries):
    rule = '[alerts.low]\nvariable = "MAP"\nbelow = 65\nwithin = "2h"\n'
    (tmp_path / "rules.toml").write_text(WARD_TOML + rule + rule.replace("low]", "typo]").replace("MAP", "MPA"))
    values = [*[82] * 20, 50, *[82] * 20, 55]
    readings = frame([("a", place / 4, "MAP", value) for place, value in enumerate(values)])
    readings.write_parquet(tmp_path / "map.parquet")
    readings.select("entity", "variable", "time", origin="time").write_parquet(tmp_path / "queries.parquet")
    assert offbeat("backtest map.parquet -c rules.toml -o out" + " --queries queries.parquet" * with_queries) == 0
    alerts = pl.read_parquet(tmp_path / "out/alerts.parquet")
    assert alerts.columns == ["id", "rule", "entity", "start", "end", "cause"]
    assert alerts.select("rule", "entity", "start", pl.col("end").is_null(), "cause").rows() == [
        ("low", "a", at(5), False, "reading"),
        ("low", "a", at(10.25), True, "reading"),
    ]
    chances = pl.read_parquet(tmp_path / "out/chances.parquet")
    assert chances.columns == ["entity", "origin", "rule", "chance"]
    assert chances["rule"].unique().to_list() == ["low"]
    assert 0 < chances.filter(origin=at(4))["chance"].item() < chances.filter(origin=at(5))["chance"].item() < 1
    for text in (capsys.readouterr().err, (tmp_path / "out/report.html").read_text()):
        assert "Alert typo cannot fire: no reading of MPA has arrived; the nearest name is MAP." in text
