import asyncio
import random
from itertools import combinations

import msgspec
import numpy as np
import pytest

from helpers import biased, checked, frame, make_settings, messages, micros, record, to_rounding
from offbeat import Engine, Intake, Pipeline, UsageError, snapshot
from offbeat.alerts.watch import Outlook
from offbeat.backtest.summary import summarise
from offbeat.base.durations import HOUR
from offbeat.base.episodes import Episode
from offbeat.cli.onboarding.check import check
from offbeat.demo import ward
from offbeat.engine.issuing import issue
from offbeat.forecasting.baseline import NORMAL_SCORES
from offbeat.forecasting.calibration import Calibration
from offbeat.forecasting.forecaster import Forecaster
from offbeat.metrics import Metrics
from offbeat.monitoring.chances import outlook, questions
from offbeat.settings import AlertSettings

LOW = {"variable": "MAP", "below": 65, "within": "2h"}
SETTINGS = make_settings(alerts={"low": LOW})


def told(pipeline):
    news, pipeline.news[:] = (
        [(item.entity, item.end is None) for item in pipeline.news if getattr(item, "rule", None)],
        [],
    )
    return news


def test_the_probability_is_the_spans_unless_one_moment_alone_is_likelier():
    (forecasts,) = Pipeline(SETTINGS).feed([record(0, 80, "MAP")], micros(0))

    def chance(rule, medians):
        asked = questions(rule, forecasts.series, forecasts.origins)
        quantiles = np.array(medians)[:, None] + 5 * NORMAL_SCORES
        thresholds = np.array([rule.threshold])
        return outlook(rule, forecasts.series, asked, quantiles, thresholds, Calibration())[1]["chance"].item()

    low, high = SETTINGS.alerts["low"], AlertSettings(variable="MAP", above=90, within="1h")
    assert chance(low, [80, 75, 72, 90, 60]) == pytest.approx(0.8413, abs=1e-3)
    assert chance(low, [80, 65 + 0.6745 * 5, 72, 90, 72]) == pytest.approx(0.25, abs=1e-3)
    assert chance(high, [80, 75, 72, 80, 90]) == pytest.approx(0.5)
    assert 0.01 > chance(low, [80] * 5) > chance(low, [90] * 5) > 0


def test_an_alert_on_a_forecast_stands_until_its_probability_has_halved_and_stayed_so():
    pipeline = Pipeline(SETTINGS)
    pipeline.feed([record(0, 80, "MAP")], micros(0))
    alerts, steps = pipeline.engine.alerts, [(1, 0.49), (2, 0.5), (3, 0.3), (4, 0.6), (4.1, 0.1), (5, 0.24), (6, 0.49)]
    states, news = [], []
    for hour, chance in steps:
        alerts.foresee("low", "a", Outlook(micros(hour), chance, 60, micros(hour + 1)), micros(hour))
        states.append(bool(alerts.episodes()))
        news += alerts.take_news()
    assert states == [False, True, True, True, True, False, False]
    opened, ended = news
    assert ended.reason == "unlikely"
    assert (opened.id, opened.start, opened.probability, ended.end) == (ended.id, micros(2), 0.5, micros(5))
    assert (opened.cause, opened.description) == ("forecast", "MAP is 80, and 50% likely to be below 65 within 2h.")
    assert Episode.from_message(msgspec.json.encode(ended.message())) == ended
    assert [
        Episode.from_message(junk) for junk in (None, b"[]", b"{}", b'{"start": "2026-03-01T00:00:00", "end": null}')
    ] == [None] * 4


def alerts_from(values, model=None, gap=0.25, together=False, **rule):
    """(start, end, cause) of each, in readings."""
    pipeline = Pipeline(make_settings(alerts={"low": LOW | rule}, learning={"fine_tune": False}), model)
    sent = [(record(place * gap, value, "MAP"), micros(place * gap)) for place, value in enumerate(values)]
    for batch in [sent] if together else [[one] for one in sent]:
        pipeline.feed([data for data, _ in batch], batch[-1][1])
    latest = {item.id: item for item in pipeline.news if getattr(item, "rule", None)}
    return [
        (round((one.start - micros(0)) / HOUR / gap), one.end and round((one.end - micros(0)) / HOUR / gap), one.cause)
        for one in latest.values()
    ]


CALM = np.random.default_rng(0).normal(82, 2, 96).tolist()


@pytest.mark.parametrize("modelled", [False, True])
@pytest.mark.parametrize("level", [45, 55, 64.9])
def test_a_rule_opens_with_the_first_reading_past_it_and_ends_after_recovery(ward_model, modelled, level):
    ((start, end, cause),) = alerts_from([*CALM, *[level] * 16, *CALM], ward_model if modelled else None)
    assert (start, cause) == (96, "reading")
    assert 115 <= end < 130


@pytest.mark.parametrize("gap", [1 / 3600, 0.25], ids=["thinned away", "superseded in its batch"])
def test_a_brief_crossing_between_two_forecasts_is_not_missed(gap):
    assert alerts_from([*CALM[:30], 50, 82, 82], gap=gap, together=True) == [(30, None, "reading")]


@pytest.mark.parametrize("gap", [1 / 60, 0.25, 1])
def test_readings_that_hover_at_the_threshold_are_one_alert(gap):
    assert len(alerts_from([*CALM[:30], *np.random.default_rng(1).normal(65, 2, 100)], gap=gap)) == 1


def test_a_site_with_noisy_probes_can_ask_for_several_readings():
    values = [*CALM[:40], 30, 82, 30, 31, 82, *CALM[:40], 50, 50, 50, 50]
    assert alerts_from(values, readings=3) == [(87, None, "reading")]


def test_an_open_alert_carries_its_present_value_unit_and_chance():
    pipeline = Pipeline(make_settings(variables={"MAP": {"unit": "mmHg"}}, alerts={"low": LOW}))
    first, second = (
        messages(pipeline.feed([record(hour, value, "MAP")], micros(hour)))[0]["alerts"][0]
        for hour, value in enumerate([64, 41])
    )
    ((opened, _), (present,)) = pipeline.news, pipeline.engine.alerts.episodes()
    assert (opened.value, opened.unit, opened.chance, opened.probability) == (64, "mmHg", first["chance"], 1)
    assert (second["id"], second["cause"], second["value"], second["unit"]) == (opened.id, "reading", 41, "mmHg")
    assert present.chance == second["chance"] > first["chance"] > 0.5
    assert present.description == "MAP is 41 mmHg, below 65."


def test_a_first_reading_just_past_the_threshold_has_an_even_chance_where_a_preset_expects_it_to_recover():
    pipeline = Pipeline(make_settings(preset="icu", alerts={"low": LOW}))
    first, second = (
        messages(pipeline.feed([record(hour, value, "MAP")], micros(hour)))[0] for hour, value in enumerate([64, 41])
    )
    assert first["variables"]["MAP"]["value"][0] > 65 > second["variables"]["MAP"]["value"][0]
    assert first["alerts"][0]["chance"] == pytest.approx(0.5, abs=0.1)
    assert (second["alerts"][0]["chance"] > 0.6, second["alerts"][0]["unit"]) == (True, "mmHg")


@pytest.mark.parametrize("mending", [record(24, 82, "MAP"), record(24, variable="MAP", retract=True)])
def test_an_alert_ends_at_once_when_its_reading_is_corrected_or_retracted(mending):
    pipeline = Pipeline(SETTINGS)
    pipeline.feed([record(place / 4, value, "MAP") for place, value in enumerate([*CALM, 28])], micros(24))
    pipeline.feed([mending], micros(24))
    assert told(pipeline) == [("a", True), ("a", False)]


def test_a_rule_on_a_counter_is_about_its_rises():
    rule = {"variable": "rain", "above": 10, "within": "1h"}
    pipeline = Pipeline(make_settings(variables={"rain": {"kind": "counter"}}, alerts={"heavy": rule}))
    for hour, total in enumerate([500, 501, 503, 520]):
        pipeline.feed([record(hour, total, "rain")], micros(hour))
    assert [(one.start, one.value) for one in pipeline.news] == [(micros(3), 17)]


def test_rules_are_judged_again_when_the_model_changes(ward_model):
    pipeline = Pipeline(SETTINGS)
    pipeline.feed([record(place / 4, value, "MAP") for place, value in enumerate(CALM[:20])], micros(5))
    assert told(pipeline) == []
    pipeline.learner.give(biased(ward_model, -20))
    assert pipeline.feed([], micros(5)) == []
    assert [one.cause for one in pipeline.engine.alerts.episodes()] == ["forecast"]


@pytest.mark.parametrize(
    ("tables", "rule", "reason"),
    [
        ({}, {"variable": "MPA"}, "no reading of MPA has arrived; the nearest name is MAP"),
        ({}, {"variable": "map"}, "no reading of map has arrived; the nearest name is MAP"),
        ({"preset": "icu"}, {"variable": "NIMAP"}, "no reading of NIMAP has arrived; the nearest name is MAP"),
        ({"preset": "icu"}, {"below": 0}, "no reading of MAP can be below 0; check its range and unit"),
        (
            {"preset": "icu", "input": {"only_declared": True}},
            {"variable": "MPA"},
            "input.only_declared leaves out MPA",
        ),
        ({"preset": "icu"}, {"variable": "mean arterial pressure"}, None),
    ],
)
def test_a_rule_that_cannot_fire_is_reported(tables, rule, reason, caplog, capsys, tmp_path):
    settings = make_settings(alerts={"low": LOW | rule}, **tables)
    pipeline, metrics = Pipeline(settings), Metrics(settings)
    readings = frame([("a", 0, name, 80) for name in ("HR", "MAP", "SpO2", "PaO2")])
    pipeline.feed(readings, micros(0))
    engine = snapshot.load(snapshot.dump(pipeline.engine), settings)
    for hour in range(3):
        metrics.show_engines([engine], "baseline", micros(hour))
    readings.write_parquet(tmp_path / "sample.parquet")
    assert asyncio.run(check(settings, tmp_path / "sample.parquet", 0))
    assert metrics.registry.get_sample_value("offbeat_alert_rule_unable", {"rule": "low"}) == bool(reason)
    for text in (caplog.text, capsys.readouterr().out, str(summarise(pipeline)["rules_unable_to_fire"])):
        assert text.count(reason or "cannot fire") == bool(reason)


@pytest.mark.parametrize(
    "ending", [record(9, 90, "MAP"), record(9, close=True), None], ids=["recovery", "close", "silence"]
)
def test_an_alert_outlives_a_restart_and_ends_once(ending):
    pipeline = Pipeline(SETTINGS)
    pipeline.feed([record(0, value, "MAP", entity) for entity, value in (("a", 55), ("b", 90))], micros(0))
    assert told(pipeline) == [("a", True)]
    pipeline.engine = snapshot.load(snapshot.dump(pipeline.engine), SETTINGS)
    pipeline.engine.peek("a", [HOUR], 0)
    pipeline.feed([record(1, 56, "MAP")], micros(1))
    assert told(pipeline) == []
    pipeline.feed([ending] if ending else [], micros(9 if ending else 60))
    pipeline.feed([record(hour, 90, "MAP") for hour in range(10, 30)] if ending else [], micros(30 if ending else 61))
    assert told(pipeline) == [("a", False)]


def test_what_was_published_after_the_snapshot_is_taken_on_and_a_removed_rule_ends():
    pipeline, journal = Pipeline(SETTINGS), []
    saved = snapshot.dump(pipeline.engine)
    for hour, value in enumerate([55, *[90] * 30, 55]):
        rows = checked(frame([("a", hour, "MAP", value)]), SETTINGS)
        journal.append(pipeline.intake.route(rows, micros(hour))[0])
        pipeline.feed(rows.drop("action", "unit", "ambiguous"), micros(hour))
    published = [one for one in pipeline.news if one.rule]
    assert [one.end is None for one in published] == [True, False, True]
    for known in range(1, 4):  # the worker died with this many published
        restored = snapshot.load(saved, SETTINGS)
        restored.alerts.adopt(published[:known])
        restored.apply(journal)
        restored.forecast(micros(31))
        unsent = {1: [(published[0].id, "crossed")], 2: [(published[2].id, "opened")], 3: []}
        assert [(one.id, one.notice) for one in restored.alerts.take_news()] == unsent[known]
        assert [one.id for one in restored.alerts.episodes()] == [published[0 if known == 1 else 2].id]
    (ended,) = snapshot.load(snapshot.dump(pipeline.engine), make_settings()).alerts.take_news()
    assert (ended.id, ended.end) == (published[2].id, micros(31))


def test_a_brief_crossing_in_a_catch_up_is_not_taken_for_part_of_an_alert_that_had_ended():
    pipeline = Pipeline(make_settings(alerts={"low": LOW}).without_learning())
    pipeline.feed([record(0, 50, "MAP")], micros(0))
    saved, values = snapshot.dump(pipeline.engine), [90, 91] * 6
    for hour, value in enumerate(values, 1):
        pipeline.feed([record(hour, value, "MAP")], micros(hour))
    assert [one.end is None for one in pipeline.news] == [True, False]
    restored, rows = snapshot.load(saved, pipeline.settings), enumerate([*values, 40, 90], 1)
    readings = checked(frame(("a", hour, "MAP", value) for hour, value in rows), pipeline.settings)
    restored.alerts.adopt(pipeline.news)
    restored.apply([pipeline.intake.route(readings[place], micros(place + 1))[0] for place in range(len(readings))])
    assert [(one.start, one.value) for one in restored.alerts.take_news()] == [(micros(13), 40)]


@pytest.mark.parametrize("seed", range(6))
def test_wherever_a_crash_falls_among_closes_each_crossing_is_in_an_alert_of_its_own_stay(seed):
    rng, pipeline = random.Random(seed), Pipeline(SETTINGS.without_learning())
    journal, saved, published, crossings, closes = [], [], [], [], []
    for hour in range(14):
        saved.append(snapshot.dump(pipeline.engine)), published.append([one for one in pipeline.news if one.rule])
        sent = [record(hour, value := rng.choice([50, 50, 66, 90]), "MAP")]
        sent += rng.choice(
            [[], [], [close := record(hour, None, None, close=True)], [close, close.replace(b"close", b"reopen")]]
        )
        crossings += [hour] * (value < 65)
        closes += [micros(hour)] * (len(sent) == 2)
        journal.append(pipeline.intake.route(pipeline.check(pipeline.intake.decode(sent)).readings, micros(hour))[0])
        pipeline.feed(sent, micros(hour))
    for since, known, until in rng.sample(list(combinations(range(14), 3)), 40):
        restored = snapshot.load(saved[since], pipeline.settings)
        restored.alerts.adopt(one for one in published[known] if one.offset >= restored.offset)
        restored.apply(journal[since:until])
        restored.forecast(micros(until))
        last = {one.id: one for one in (*published[known], *restored.alerts.take_news())}.values()
        assert {one.id for one in last if one.end is None} == {one.id for one in restored.alerts.episodes()}
        for time in (micros(hour) for hour in crossings if hour < until):
            began = max((close for close in closes if close < time), default=0)
            assert any(began < one.start <= time <= (one.end or time) for one in last), (since, known, until)


def test_a_move_during_a_crash_is_told_and_an_open_alert_outlives_its_record_on_the_topic():
    pipeline = Pipeline(SETTINGS.without_learning())
    for hour, sent in enumerate([record(0, 50, "MAP"), record(1, None, None, close=True), record(2, 50, "MAP")]):
        pipeline.feed([sent], micros(hour))
    restored, intake = snapshot.load(snapshot.dump(pipeline.engine), pipeline.settings), pipeline.intake
    move = pipeline.check(intake.decode([record(3, None, None, move_to={"ward": "HDU"})])).readings
    restored.apply([intake.route(move, micros(3))[0]])
    assert [(one.id, one.ward, one.end) for one in restored.alerts.take_news()] == [(pipeline.news[2].id, "HDU", None)]


def test_engines_that_share_a_pass_give_what_they_would_alone(ward_model):
    settings = make_settings(alerts={"low": LOW | {"below": 68}, "unseen": LOW | {"variable": "none"}})
    readings, forecaster = checked(ward.readings(beds=12, hours=10), settings), Forecaster(settings, ward_model)
    outcomes = []
    for together in (True, False):
        engines = [Engine(settings, forecaster) for _ in range(3)]
        for place, batch in Intake(settings, 3).route(readings, 0).items():
            engines[place].apply([batch] * (place + 1))
        assert engines[0].variables.names != engines[1].variables.names
        found = messages([issue(engines, 0)] if together else [engine.forecast(0) for engine in engines])
        outcomes.append([found, [[one.message() for one in engine.alerts.take_news()] for engine in engines]])
    assert outcomes[0] == to_rounding(outcomes[1])
    assert 0 < sum(len(engine.alerts.episodes()) for engine in engines) < 12


@pytest.mark.parametrize(
    ("change", "message"),
    [({"above": 1}, "either below or above"), ({"within": "5h"}, "longest horizon"), ({"clear": 0.9}, "clear")],
)
def test_mistakes_in_a_rule_are_named(change, message):
    with pytest.raises(UsageError, match=f"alerts.low.*{message}"):
        make_settings(alerts={"low": LOW | change})
