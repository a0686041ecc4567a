"""A backtest's figures for alert rules, on stays whose readings and forecasts are known."""

import json

import numpy as np
import polars as pl
import pytest

from cli.test_report import backtest, offbeat
from helpers import MINUTE, WARD_TOML, at, checked, frame, make_settings, micros
from offbeat import Pipeline
from offbeat.alerts.series import Reading
from offbeat.alerts.watch import Close, Outlook, Readings, Terms
from offbeat.backtest.recorder import BacktestRecorder, Recording
from offbeat.backtest.rule_scores import RuleScores
from offbeat.backtest.running import run_backtest
from offbeat.backtest.wording import rule_results

LOW = {"variable": "MAP", "below": 65, "within": "2h"}
LOW_TOML = WARD_TOML + '[alerts.low]\nvariable = "MAP"\nbelow = 65\nwithin = "2h"\n'


def judged(values, chances=None, threshold=65, closed_at=None, **changes):
    """Hourly readings, each with a forecast. `chances` are by hour, and the others are 0."""
    inputs = [(micros(0), Terms(threshold=threshold))]
    for hour, value in enumerate(values):
        time = micros(hour)
        inputs.append((time, Readings([Reading(time, value, time)])))
        inputs.append((time, Close(time) if hour == closed_at else Outlook(time, (chances or {}).get(hour, 0.0))))
    recording = Recording()
    recording.add("low", "a", inputs)
    recording.until = micros(len(values) - 1)
    return RuleScores("low", make_settings(alerts={"low": LOW | changes}), recording).figures()


def test_every_figure_on_a_known_stay():
    # Foreseen from 2, low at 4 and 5, and clear at 9. Then a forecast at 20 that comes to nothing, and ends at 21.
    found = judged([80] * 4 + [60, 50] + [80] * 19, {2: 0.6, 3: 0.6, 20: 0.6})
    assert (found["entity_days"], found["onsets"], found["first_onsets"], found["quiet_hours"]) == (1, 1, 1, 12)
    assert found["rule"] == {
        "alerts": 2,
        "alerts_per_entity_day": 2,
        "notices": 4,
        "notices_per_entity_day": 4,
        "by_notice": {"opened": 2, "crossed": 1, "worse": 1, "ended": 2},
        "share_open": 8 / 24,
        "false_alerts": 1,
        "false_alerts_per_entity_day": 1,
        "warned": 1,
        "onsets_warned": 1,
        "median_lead_minutes": 120,
        "first_warned": 1,
        "first_onsets_warned": 1,
        "first_median_lead_minutes": 120,
        "precision": 3 / 8,
        "recall": 1,
    }
    plain = found["threshold"]
    assert (plain["alerts"], plain["share_open"], plain["warned"], plain["false_alerts"]) == (1, 5 / 24, 0, 0)


def test_an_alert_that_an_earlier_crossing_opened_or_kept_open_warns_of_nothing():
    values = [80] * 4 + [60, 70, 70] * 3 + [80] * 5
    unforeseen = judged(values)
    foreseen_once = judged(values, {3: 0.9})
    assert (unforeseen["onsets"], unforeseen["first_onsets"]) == (3, 1)
    assert (unforeseen["rule"]["alerts"], unforeseen["rule"]["warned"]) == (1, 0)
    assert (foreseen_once["rule"]["alerts"], foreseen_once["rule"]["warned"]) == (1, 1)


def test_a_rule_that_is_always_open_does_not_read_as_perfect():
    found = judged([80] * 20 + [60] + [80] * 4, dict.fromkeys(range(25), 0.9))["rule"]
    assert (found["alerts"], found["share_open"], found["warned"]) == (1, 1, 0)


def test_an_alert_that_had_ended_before_the_onset_did_not_warn_of_it():
    found = judged([80] * 6 + [60] + [80] * 5, {4: 0.9})["rule"]
    assert (found["alerts"], found["warned"], found["false_alerts"]) == (2, 0, 0)


def test_a_first_onset_has_twelve_clear_hours_before_it_and_a_first_reading_is_no_onset():
    values = [80] * 40
    for hour in (0, 12, 25):
        values[hour] = 60
    found = judged(values)
    assert (found["onsets"], found["first_onsets"]) == (2, 1)


def test_a_crossing_in_the_next_stay_does_not_bear_out_an_alert():
    found = judged([80] * 6 + [60] * 2, {4: 0.9}, closed_at=5)
    assert (found["onsets"], found["rule"]["false_alerts"], found["rule"]["warned"]) == (0, 1, 0)


def test_a_rule_that_waits_for_several_readings_is_not_judged_on_lone_ones():
    values = [80, 50, 80, 80, 80, 80, 80, 50, 80, 80, 80, 80, 80, 60, 60, 60, 80]
    once, thrice = (judged(values, dict.fromkeys((12, 13, 14), 0.9), readings=count) for count in (1, 3))
    assert [(found["onsets"], found["threshold"]["alerts"]) for found in (once, thrice)] == [(3, 3), (1, 1)]
    assert [found["rule"]["median_lead_minutes"] for found in (once, thrice)] == [60, 180]


def test_a_plain_threshold_is_moved_until_it_has_as_many_alerts_and_is_credited_alike():
    values = [100] * 40
    values[5], values[15], values[29], values[30] = 70, 90, 68, 60
    found = judged(values, {5: 0.9})
    plain = found["matched_threshold"]
    assert (found["rule"]["alerts"], found["rule"]["warned"], found["threshold"]["alerts"]) == (2, 0, 1)
    assert (plain["at"], plain["alerts"], plain["false_alerts"]) == (90, 2, 1)
    assert (plain["first_warned"], plain["median_lead_minutes"]) == (1, 60)


def test_a_rule_with_few_alerts_but_many_notices_is_set_beside_a_threshold_with_as_many_notices():
    values = [100] * 40
    values[5], values[15], values[29], values[30] = 70, 90, 68, 60
    found = judged(values, {29: 0.9})
    assert (found["rule"]["alerts"], found["rule"]["notices"], found["rule"]["warned"]) == (1, 2, 1)
    assert found["matched_threshold"] == found["threshold"]
    assert (found["matched_by_notices"]["notices"], found["matched_by_notices"]["warned"]) == (2, 1)
    assert rule_results("It", found)[-1].endswith("and 2 notices, warned of 1 onset and 1 first onset.")


def test_a_plain_threshold_is_not_moved_past_a_value_that_nearly_every_reading_has():
    plain = judged([100] * 8 + [90, 60] + [100] * 11, {1: 0.9, 4: 0.9, 18: 0.9})["matched_threshold"]
    assert plain["at"] <= 100
    assert plain["share_open"] <= 0.25


def test_each_probability_has_the_figures_of_a_rule_with_that_probability():
    values = [80] * 20 + [60] + [80] * 9
    chances = {3: 0.25, 8: 0.45, 13: 0.65, 19: 0.85}
    table = judged(values, chances, probability=0.55)["probabilities"]
    alerts = {0.2: 4, 0.3: 3, 0.4: 3, 0.5: 2, 0.55: 2, 0.6: 2, 0.7: 1, 0.8: 1, 0.9: 1}
    assert {row["probability"]: row["alerts"] for row in table} == alerts
    assert [row["warned"] for row in table] == [1] * 8 + [0]
    alone = judged(values, chances, probability=0.3)
    rivals = {name: alone[name] for name in ("matched_threshold", "matched_by_notices")}
    assert table[1] == {"probability": 0.3, **alone["rule"], **rivals}


def test_where_every_reading_is_on_a_stride_the_replay_gives_the_engines_own_notices():
    rng = np.random.default_rng(0)
    rows = [
        (entity, hour, "MAP", round(rng.normal(72 + 12 * np.sin(hour / 5 + shift), 4)))
        for hour in range(80)
        for shift, entity in enumerate("abc")
    ]
    settings = make_settings(alerts={"low": LOW | {"probability": 0.3}}, learning={"enabled": False})
    pipeline = Pipeline(settings)
    recorder = BacktestRecorder(pipeline.engine)
    list(run_backtest(pipeline, checked(frame(rows), settings), recorder=recorder))
    alerts = RuleScores("low", settings, recorder.finish()).alerts
    replayed = [(alert.entity, alert.start, *notice) for alert in alerts for notice in alert.notices]
    told = [(one.entity, one.start, one.issued_at, one.notice) for one in pipeline.news if getattr(one, "rule", None)]
    assert sorted(replayed) == sorted(told)
    assert {notice for *_, notice in told} == {"opened", "crossed", "worse", "ended"}
    assert {alert.cause for alert in alerts} == {"forecast", "reading"}


def minutes(entity, values):
    return [(entity, minute / 60, "MAP", value) for minute, value in values]


def test_dips_between_two_forecasts_are_true_alerts_and_a_rule_that_no_forecast_opens_warns_of_none(tmp_path, capsys):
    dips = (130, 310, 490, 900)  # forecasts are on the hour
    readings = minutes("a", ((minute, 50 if minute in dips else 80) for minute in range(0, 1200, 10)))
    _, summary = backtest(tmp_path, frame(readings), LOW_TOML + "probability = 0.98\n")
    found = summary["alerts"]["low"]
    alerts = pl.read_parquet(tmp_path / "out/alerts.parquet")
    assert set(alerts["cause"]) == {"reading"}
    assert set(alerts["start"]) <= {at(minute / 60) for minute in dips}
    assert found["rule"]["alerts"] == summary["episodes"]["forecast"] == len(alerts) > 1
    assert (found["onsets"], found["rule"]["warned"], found["rule"]["false_alerts"]) == (4, 0, 0)
    open_for = (alerts["end"].fill_null(at(1190 / 60)) - alerts["start"]).sum()
    assert found["rule"]["share_open"] == pytest.approx(open_for.total_seconds() / 60 / 1190)
    said = " ".join(capsys.readouterr().err.split())
    assert f"Alert low raised {len(alerts)} alerts" in said
    assert "It warned of 0 of 4 onsets and 0 of 1 first onset, with 0 false alerts." in said


def test_silences_and_reminders_are_exact_though_a_backtest_goes_by_the_hour(tmp_path):
    quiet = '[alerts.quiet]\nsilent_for = "10m"\nremind = "4m"\n'
    heard = [minute for minute in range(0, 181, 5) if minute not in (70, 75, 80)]
    readings = minutes("a", ((minute, 50 if minute >= 125 else 80) for minute in heard))
    _, summary = backtest(tmp_path, frame(readings), LOW_TOML + 'remind = "10m"\nprobability = 0.98\n' + quiet)
    alerts = pl.read_parquet(tmp_path / "out/alerts.parquet").select("rule", "start", "end", "cause")
    assert alerts.rows() == [("quiet", at(75 / 60), at(85 / 60), "silence"), ("low", at(125 / 60), None, "reading")]
    assert summary["alerts"]["low"]["rule"]["by_notice"] == {"opened": 1, "reminder": 5}
    assert summary["alerts"]["quiet"] == {
        "entity_days": 3 / 24,
        "rule": {
            "alerts": 1,
            "alerts_per_entity_day": 8,
            "notices": 3,
            "notices_per_entity_day": 24,
            "by_notice": {"opened": 1, "reminder": 2, "ended": 1},
            "share_open": pytest.approx(10 / 180),
        },
    }
    assert "quiet: no reading for 10\xa0min" in (tmp_path / "out/report.html").read_text()


def test_a_late_reading_counts_from_when_it_was_known(tmp_path):
    readings = frame(minutes("a", ((minute, 80) for minute in range(0, 61, 5))))
    held_up = pl.col("time").is_between(at(20 / 60), at(35 / 60))
    readings = readings.with_columns(known_at=pl.when(held_up).then(pl.lit(at(38 / 60))).otherwise("time"))
    backtest(tmp_path, readings, WARD_TOML + '[alerts.quiet]\nvariable = "MAP"\nsilent_for = "10m"\n')
    alerts = pl.read_parquet(tmp_path / "out/alerts.parquet")
    assert alerts.select(pl.col("start", "end").dt.epoch("us")).rows() == [
        (micros(0) + 25 * MINUTE, micros(0) + 38 * MINUTE)
    ]


def test_figures_follow_where_and_each_entitys_threshold_and_compare_sets_them_side_by_side(tmp_path, capsys):
    (tmp_path / "beds.csv").write_text("entity,ward,alerts.low\nusual,ICU,\nlenient,ICU,55\nelsewhere,HDU,\n")
    readings = [
        (entity, hour, "MAP", 60 if hour == 6 else 80)
        for hour in range(13)
        for entity in ("usual", "lenient", "elsewhere")
    ]
    tables = LOW_TOML + 'probability = 0.98\n{}[entities]\ntable = "beds.csv"\n'
    backtest(tmp_path, frame(readings), tables.format(""))
    (tmp_path / "out").rename(tmp_path / "everyone")
    _, summary = backtest(tmp_path, frame(readings), tables.format("where = \"ward = 'ICU'\"\n"))
    found = summary["alerts"]["low"]
    assert pl.read_parquet(tmp_path / "out/alerts.parquet")["entity"].to_list() == ["usual"]
    assert (found["entity_days"], found["onsets"], found["threshold"]["alerts"]) == (1, 1, 1)

    capsys.readouterr()
    assert offbeat(tmp_path, "compare everyone out") == 0
    heading, everyone, icu, caution = capsys.readouterr().out.splitlines()[-4:]
    assert heading == "Alert low:"
    assert everyone.startswith("  everyone raised 2 alerts with 2 notices (1.3 and 1.3 per entity-day)")
    assert icu.startswith("  out raised 1 alert with 1 notice (1.0 and 1.0 per entity-day)")
    assert "not like for like" in caution

    del found["rule"]["notices"]
    (tmp_path / "out/summary.json").write_text(json.dumps(summary))
    assert offbeat(tmp_path, "compare everyone out") == 0
    assert "out is from an earlier release" in capsys.readouterr().out
