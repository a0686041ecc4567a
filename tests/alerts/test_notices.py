"""What people are told, and when."""

import numpy as np
import pytest

from helpers import MINUTE, make_settings, messages, micros, record
from offbeat import Pipeline, UsageError, snapshot
from offbeat.alerts.states import TRANSITIONS, Event, State
from offbeat.base.durations import HOUR
from offbeat.intake.journal import ENTRIES, Acknowledgement, JournalBatch

LOW = {"variable": "MAP", "below": 65, "within": "2h"}
ICU = {"preset": "icu", "alerts": {"low": LOW | {"variable": "any_map"}}}


class Ward:
    """A Pipeline, with times in minutes. It can be restarted from a snapshot at every step."""

    def __init__(self, restarting=False, **tables):
        self.settings = make_settings(**{"alerts": {"low": LOW}} | tables).without_learning()
        self.pipeline, self.restarting, self.news = Pipeline(self.settings), restarting, []

    def send(self, now, *records):
        """Returns the notices that follow."""
        if self.restarting:
            self.pipeline.engine = snapshot.load(snapshot.dump(self.pipeline.engine), self.settings)
        self.forecasts = messages(self.pipeline.feed(list(records), micros(now / 60)))
        new = [one for one in self.pipeline.news if getattr(one, "rule", None)]
        self.pipeline.news.clear()
        self.news += new
        return [one.reason or one.notice for one in new]

    def read(self, minute, value, variable="MAP", entity="a"):
        return self.send(minute, reading(minute, value, variable, entity))

    def follow(self, values, gap, start=0):
        """Returns the notices, by the place of the reading that brought them."""
        told = {place: self.read(start + place * gap, value) for place, value in enumerate(values)}
        return {place: notices for place, notices in told.items() if notices}

    def acknowledge(self, minute, silence=None):
        acknowledgement = Acknowledgement(self.news[-1].id, "Kim", silence and silence * MINUTE)
        batch = JournalBatch(micros(minute / 60), ENTRIES.to_frame(), acknowledgement=acknowledgement)
        self.pipeline.engine.apply([batch])
        return self.send(minute)

    def use_rules(self, minute, **rules):
        self.settings = self.settings.with_rules(make_settings(alerts=rules))
        if not self.restarting:
            self.pipeline.engine.use_rules(self.settings, micros(minute / 60))
        return self.send(minute)


def reading(minute, value, variable="MAP", entity="a", **extra):
    return record(minute / 60, value, variable, entity, **extra)


def event(minute, entity="a", **fields):
    return record(minute / 60, None, None, entity, **fields)


@pytest.fixture(params=[False, True], ids=["running", "restarted at every step"])
def ward(request):
    return lambda **tables: Ward(request.param, **tables)


CALM = np.random.default_rng(0).normal(82, 2, 24).round().tolist()


def test_every_open_state_can_be_reached_and_can_end():
    reached = {state for row in TRANSITIONS.values() for state, _ in row.values()}
    assert reached == set(State) == set(TRANSITIONS)
    assert all(TRANSITIONS[state][Event.END] == (State.CLEAR, "ended") for state in set(State) - {State.CLEAR})


@pytest.mark.parametrize("gap", [1, 15, 60])
def test_a_fall_after_a_dip_is_announced(ward, gap):
    icu = ward(**ICU)
    assert icu.follow([64, 70, 71, 38], gap) == {0: ["opened"], 3: ["worse"]}
    first, second = icu.news
    assert (second.id, second.sequence, second.value, second.worst, second.update) == (first.id, 1, 38, 38, True)
    assert (first.worse_at, second.description) == (57.5, "any_map is 38 mmHg, below 65.")


def test_a_forecast_that_comes_true_is_announced_even_if_it_was_silenced(ward):
    one = ward(alerts={"low": LOW | {"probability": 0.1}})
    assert one.follow([70, 68, 66], 30) == {0: ["opened"]}
    assert one.acknowledge(61, silence=120) == ["acknowledged"]
    assert one.read(90, 45) == ["crossed"]
    assert [(told.cause, told.acknowledged_by) for told in one.news] == [
        ("forecast", None),
        ("forecast", "Kim"),
        ("reading", None),
    ]


def test_a_crossing_after_a_clear_recovery_is_announced_and_sets_the_measure_of_worse(ward):
    assert ward().follow([40, 80, 81, 63, 62, 50], 20) == {0: ["opened"], 3: ["crossed"], 5: ["worse"]}


def test_a_second_deep_fall_is_announced_though_the_first_was_deeper_and_the_recovery_slight(ward):
    assert ward().follow([38, 67, 66, 67, 63, 66, 40], 20) == {0: ["opened"], 6: ["worse"]}


@pytest.mark.parametrize("gap", [1 / 60, 5, 60])
@pytest.mark.parametrize(("threshold", "usual", "noise"), [(65, 82, 2), (0, 6, 0.3), (-18, -12, 0.3), (2, 8, 0.3)])
def test_a_value_that_hovers_is_one_page(gap, threshold, usual, noise):
    rng = np.random.default_rng(1)
    values = [*rng.normal(usual, noise, 12), *rng.normal(threshold, noise, 60)]
    one = Ward(alerts={"low": LOW | {"below": threshold}})
    one.follow(values, gap)
    assert [told.notice for told in one.news if told.cause == "reading"] in (["opened"], ["crossed"])
    assert len({told.id for told in one.news}) == 1


@pytest.mark.parametrize(
    ("rule", "usual", "first", "no_news", "worse"),
    [
        ({"below": 65}, 82, 64, 60, 55),
        ({"below": 90}, 97, 89, 88, 84),
        ({"above": 38.5}, 37, 38.6, 38.9, 39.8),
        ({"below": 0}, 6, -0.1, -0.4, -2),
        ({"below": 65, "worse_by": 2}, 82, 64, 63, 61),
    ],
)
def test_clearly_worse_suits_the_variable(rule, usual, first, no_news, worse):
    one = Ward(alerts={"rule": {"variable": "MAP", "within": "1h", "probability": 0.98} | rule})
    calm = usual + abs(usual - first) * np.random.default_rng(0).normal(0, 0.08, 12)
    assert one.follow([*calm, first, no_news, worse], 5) == {12: ["opened"], 14: ["worse"]}


def test_a_retracted_artefact_does_not_hide_a_real_fall(ward):
    one = ward()
    assert one.follow([64, 20], 1) == {0: ["opened"], 1: ["worse"]}
    assert one.send(2, reading(1, None, retract=True)) == []
    assert one.read(3, 45) == ["worse"]


def test_a_clock_that_was_fast_and_is_corrected_hides_nothing(ward):
    one = ward()
    for minute in range(30):
        assert one.send(minute, reading(minute + 20, CALM[minute % 24])) == []
    told = [one.read(30 + minute, value) for minute, value in enumerate([81, 45, 44, 46, 45, 44, 45, 30])]
    assert told == [[], ["opened"], [], [], [], [], [], ["worse"]]


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4), (4, 0, 1, 2, 3), (4, 3, 2, 1, 0), (2, 4, 1, 3, 0)])
@pytest.mark.parametrize(
    ("rule", "values", "announced"),
    [
        ({}, [80, 45, 81, 80, 82], [45]),
        ({"readings": 3}, [80, 50, 50, 50, 82], [50]),
        ({"readings": 3}, [50, 50, 80, 50, 82], []),
        ({"variable": "rain", "below": None, "above": 10}, [0, 0, 25, 25, 25], [25]),
    ],
)
def test_order_and_batching_do_not_decide_whether_a_crossing_is_announced(rule, values, announced, order, together):
    rule = LOW | {"probability": 0.98} | rule
    one = Ward(alerts={"rule": rule}, variables={"rain": {"kind": "counter"}})
    records = [reading(place, values[place], rule["variable"]) for place in order]
    for batch in [records] if together else [[data] for data in records]:
        one.send(5, *batch)
    assert [told.value for told in one.pipeline.engine.alerts.episodes() if told.worst is None] == []
    assert [told.worst for told in one.pipeline.engine.alerts.episodes()] == announced


def test_a_late_crossing_says_so_and_stays_open_long_enough_to_be_seen(ward):
    one = ward()
    one.follow(CALM, 15)
    assert one.send(346, reading(50, 45)) == ["opened"]
    assert one.news[0].description == f"MAP was 45, below 65; its newest reading is {CALM[-1]:g}."
    assert one.send(347, reading(50, 45)) == []
    assert list(one.follow(CALM, 15, start=360).values()) == [["recovered"]]
    assert one.send(720, reading(50, 45)) == []


def test_a_fast_feed_that_is_sent_again_pages_no_one_again():
    one = Ward(alerts={"low": LOW | {"within": "4m"}})
    records = [reading(second / 60, 50 if second in (100, 101) else 82 + second % 3) for second in range(1800)]
    assert one.send(30, *records) == ["opened"]
    assert list(one.follow(CALM[:5], 0.3, start=30).values()) == [["recovered"]]
    assert one.send(32, *records) == []
    assert one.send(32, reading(200.5 / 60, 50)) == ["opened"]


@pytest.mark.parametrize("variable", ["MAP", "NIMAP"])
def test_a_reading_that_the_clock_rules_hold_is_judged(ward, variable):
    icu = ward(**ICU)
    icu.send(1400, *(reading(5 * place, value, variable) for place, value in enumerate(CALM)))
    assert icu.send(1401, reading(115 + 7 * 60, 40, variable)) == ["opened"]
    assert icu.pipeline.engine.clocks.held_count == 1


def test_a_cuff_whose_clock_is_fast_is_judged_as_it_arrives(ward):
    icu = ward(**ICU)
    for minute in range(20):
        icu.read(minute, 80, "HR")
    assert icu.send(20, reading(27, 45, "NIMAP")) == ["opened"]


@pytest.mark.parametrize("others_go_on", [False, True])
def test_the_cuff_is_judged_as_soon_as_the_line_lapses(ward, others_go_on):
    icu = ward(**ICU)
    icu.follow([84] * 10, 1)
    assert icu.read(13, 45, "NIMAP") == []
    told = [icu.read(minute, 80, "HR") if others_go_on else icu.send(minute) for minute in range(14, 23)]
    assert told == [[]] * 6 + [["opened"], [], []]
    assert icu.news[0].value == 45


def test_silence_pages_by_variable_and_by_entity(ward):
    one = ward(alerts={"no_map": {"variable": "MAP", "silent_for": "10m"}, "no_signal": {"silent_for": "10m"}})
    one.read(0, 80)
    assert one.read(9, 70, "HR") == []
    assert one.send(10, reading(0, 80)) == ["opened"]  # a repeat is no sign of life
    assert one.pipeline.engine.next_due(micros(10 / 60)) == micros(19 / 60)
    assert (one.send(18.9), one.send(19), one.send(50)) == ([], ["opened"], [])
    assert (one.read(60, 70, "HR"), one.send(61, event(61, close=True)), one.send(200)) == (
        ["recovered"],
        ["closed"],
        [],
    )
    assert [(told.rule, told.kind, told.description) for told in one.news[:3]] == [
        ("no_map", "silence", "No reading of MAP has come for 10m."),
        ("no_signal", "silence", "No reading has come for 10m."),
        ("no_signal", "silence", "Readings have resumed."),
    ]


def test_an_outage_is_not_taken_for_silence_before_its_backlog_is_read():
    one = Ward(alerts={"no_signal": {"silent_for": "10m"}})
    one.read(0, 80), one.read(0, 80, entity="b")
    one.pipeline.engine.asleep_until = micros(31 / 60)
    assert (one.send(30), one.send(30.5, reading(29, 80)), one.send(31)) == ([], [], ["opened"])
    assert one.news[0].entity == "b"


@pytest.mark.parametrize("others_go_on", [False, True])
def test_silence_never_looks_like_recovery(ward, others_go_on):
    one = ward()
    one.read(0, 45)
    told = {hour: one.read(60 * hour, 70, "HR") if others_go_on else one.send(60 * hour) for hour in range(1, 30)}
    assert {hour: notices for hour, notices in told.items() if notices} == {24: ["silent"]}
    assert one.news[-1].description == "Readings have stopped, so it is not known to have recovered."


def test_a_critical_alert_reminds_until_it_is_acknowledged(ward):
    one = ward(alerts={"low": LOW | {"severity": "critical"}})
    assert one.follow([60] * 7, 10) == {0: ["opened"], 3: ["reminder"], 6: ["reminder"]}
    assert one.acknowledge(65) == ["acknowledged"]
    assert one.follow([60] * 7, 10, start=70) == {}
    assert one.follow([40] * 4, 10, start=140) == {0: ["worse"], 3: ["reminder"]}
    assert [told.sequence for told in one.news] == list(range(6))


def test_a_silence_lapses_and_only_something_worse_breaks_through_it(ward):
    one = ward()
    one.read(0, 60)
    assert one.acknowledge(1, silence=120) == ["acknowledged"]
    assert (one.news[-1].acknowledged_by, one.news[-1].silenced_until) == ("Kim", micros(121 / 60))
    assert one.follow([80, 81, 60, 60, 60, 60, 60], 20, start=20) == {6: ["reminder"]}
    assert one.acknowledge(141, silence=120) == ["acknowledged"]
    assert one.read(150, 45) == ["worse"]
    assert one.news[-1].silenced_until is None


def test_an_archive_is_historic_and_neither_hides_nor_delays_the_present(ward):
    one = ward(alerts={"low": LOW | {"severity": "critical"}, "no_signal": {"silent_for": "10h"}})
    one.follow(CALM[:4], 1)
    month = 30 * 24 * 60
    old = [reading(60 * hour - month, value, entity=name) for name in "ab" for hour, value in enumerate([30, 31])]
    assert one.send(5, *old, reading(5, 60, entity="c")) == ["opened"] * 3
    assert [(told.entity, told.historic) for told in one.news] == [("c", False), ("a", True), ("b", True)]
    assert one.pipeline.engine.alerts.open_count("low") == 1
    assert one.read(6, 60) == ["opened", "superseded"]
    one.send(700)
    assert [told.notice for told in one.news if told.entity == "b"] == ["opened"]


def test_an_archive_has_an_alert_for_each_of_its_episodes():
    one = Ward()
    values = [*CALM[:8], 50, *CALM, 40, *CALM[:8]]
    one.send(0, *(reading(30 * place - 60 * 24 * 30, value) for place, value in enumerate(values)))
    assert [(told.notice, told.worst) for told in one.news] == [
        ("opened", 50),
        ("ended", 50),
        ("opened", 40),
        ("ended", 40),
    ]


def test_a_rule_follows_its_entities_in_and_out_of_a_ward(ward):
    one = ward(alerts={"low": LOW | {"where": "ward = 'ICU' and bed <> '9'"}})
    assert one.send(0, event(0, move_to={"ward": "East", "bed": "1"}), reading(0, 50)) == []
    assert one.send(1, event(1, move_to={"ward": "ICU", "bed": "1"})) == ["opened"]
    assert one.send(2, event(2, move_to={"ward": "ICU", "bed": "2"})) == ["moved"]
    assert one.send(3, event(3, move_to={"ward": "East", "bed": "3"}), reading(3, 30)) == ["excluded"]
    assert [(told.ward, told.bed) for told in one.news] == [("ICU", "1"), ("ICU", "2"), ("East", "3")]


@pytest.mark.parametrize(
    ("where", "covered"),
    [
        ("Age >= 18", "a"),
        ("age < 18 or ward like 'P%' or age is null", "bc"),
        ("entity in ('a', 'c')", "ac"),
        ("agee >= 18", "abc"),
        ("age = 'old'", "abc"),
    ],
)
def test_a_rule_may_go_by_the_entity_table_and_covers_everyone_if_it_cannot(tmp_path, where, covered):
    (tmp_path / "beds.csv").write_text("entity,Age\na,70\nb,7\n")
    one = Ward(alerts={"low": LOW | {"where": where}}, entities={"table": tmp_path / "beds.csv"})
    one.send(0, *(reading(0, 50, entity=name) for name in "abc"))
    assert "".join(told.entity for told in one.news) == covered
    assert bool(one.pipeline.engine.alerts.faulty_conditions()) == (covered == "abc")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"where": 'ward = "ICU"'}, "names icu.*single quotes"),
        ({"where": "ward = \u2018ICU\u2019"}, "plain single quotes"),
        ({"where": "bed = 5"}, "compares text with a number"),
        ({"where": "ward"}, "not a comparison"),
        ({"where": "ward = 'a') or (ward = 'b'"}, "closes a parenthesis"),
        ({"where": "ward in (select * from read_csv('x'))"}, "not understood|no function"),
        ({"silent_for": "10m"}, "write two rules"),
        ({"remind": "1ms"}, "at least"),
        ({"within": None}, "within is required"),
    ],
)
def test_mistakes_in_a_rule_are_named(change, message):
    with pytest.raises(UsageError, match=f"alerts.low.*({message})"):
        make_settings(alerts={"low": LOW | change})


def test_a_change_of_rules_ends_only_the_alerts_that_it_must(ward):
    one = ward()
    one.send(0, reading(0, 60), reading(0, 40, "HR"))
    assert one.use_rules(1, low=LOW | {"severity": "critical", "below": 62}) == []
    assert one.use_rules(2, low=LOW | {"below": 50, "probability": 0.98}) == ["rule_changed"]
    assert one.use_rules(3, low=LOW) == ["opened"]
    assert one.use_rules(4, renamed=LOW) == ["rule_changed", "opened"]
    assert one.use_rules(5, renamed=LOW | {"variable": "HR"}) == ["rule_changed", "opened"]
    assert one.use_rules(6) == ["rule_changed"]
    assert [(told.rule, told.variable) for told in one.news[3:]] == [
        ("low", "MAP"),
        *[("renamed", "MAP")] * 2,
        *[("renamed", "HR")] * 2,
    ]
    assert [told.id for told in one.news[::2]] == [told.id for told in one.news[1::2]]
    assert len({told.id for told in one.news}) == 4


def test_a_restart_does_not_end_an_alert_early():
    values = [*CALM[:8], 70, 66, 65.5, 66, 74, 80, 83, *CALM * 3]
    rule = {"alerts": {"low": LOW | {"probability": 0.3, "within": "4h"}}}
    running, restarted = (Ward(restarting, **rule).follow(values, 5) for restarting in (False, True))
    assert list(running.values()) == [["opened"], ["unlikely"]]
    assert restarted == running


def test_a_merge_and_a_reopening_bring_only_the_crossings_that_still_stand(ward):
    one = ward()
    one.follow([50, *CALM[:12]], 15)
    assert one.send(181, event(181, merge_into="b")) == []
    assert one.read(182, 50, entity="b") == ["opened"]
    assert one.send(183, event(183, "b", merge_into="c")) == ["merged", "opened"]
    assert one.send(184, event(184, "c", close=True)) == ["closed"]
    assert one.send(185, event(185, "c", reopen=True)) == ["opened"]
    assert len({told.id for told in one.news if told.notice == "opened"}) == 4


def test_an_erasure_ends_an_alert_with_no_values_and_the_next_is_its_own():
    one = Ward(alerts={"low": LOW, "no_signal": {"silent_for": "1h"}})
    one.read(0, 47.25, entity="stay-17")
    one.pipeline.erase("stay-17")
    assert one.send(1) == ["erased"]
    assert (one.news[-1].value, one.news[-1].worst, one.news[-1].sequence) == (None, None, 1)
    assert b"stay-17" not in snapshot.dump(one.pipeline.engine)
    assert one.pipeline.engine.next_due(micros(0) + 2 * HOUR) is None
    assert one.read(2, 46, entity="stay-17") == ["opened"]


@pytest.mark.parametrize("values", [[80] * 9, [60, 40]], ids=["it ended the alert", "it opened another"])
def test_what_a_stalled_worker_publishes_late_neither_hides_a_fall_nor_stays_open(values):
    owner, stalled = Ward(), Ward()
    owner.read(0, 60), stalled.read(0, 60)
    stalled.send(1, event(1, close=True))
    stalled.follow(values, 1, start=2)
    for message in stalled.news[1:]:
        owner.pipeline.engine.alerts.overhear(message, micros(1))
    owner.read(60, 45)
    last = {told.id: told for told in (*stalled.news, *owner.news[1:])}
    assert [(told.notice, told.value) for told in last.values() if told.end is None] == [("worse", 45)]
    assert last[owner.news[0].id].reason == "closed"


def test_a_rule_that_is_added_with_its_thresholds_while_stopped_opens_no_false_alert(tmp_path):
    (tmp_path / "beds.csv").write_text("entity,age\na,70\nb,70\n")
    tables = {"entities": {"table": tmp_path / "beds.csv"}}
    before = Ward(alerts={}, **tables)
    before.send(0, reading(0, 60), reading(0, 60, entity="b"))
    (tmp_path / "beds.csv").write_text("entity,age,alerts.low\na,70,30\nb,70,\n")
    after = Ward(**tables)
    after.pipeline.engine = snapshot.load(snapshot.dump(before.pipeline.engine), after.settings)
    assert after.send(1) == ["opened"]
    assert after.news[0].entity == "b"


def test_an_engine_that_is_behind_its_journal_goes_by_the_time_that_it_has_reached():
    one = Ward(alerts={"no_signal": {"silent_for": "10m"}})
    one.read(0, 80)
    engine = one.pipeline.engine
    engine.heard_until = micros(9 / 60)
    assert (one.send(14), engine.next_due(micros(14 / 60)), engine.next_alarm()) == ([], None, micros(10 / 60))
    engine.heard_until = micros(10 / 60)
    assert one.send(15) == ["opened"]


@pytest.mark.parametrize(("live", "notice"), [(30, "worse"), (38, "crossed"), (62, "crossed")])
def test_a_late_crossing_does_not_hide_a_live_one(ward, live, notice):
    one = ward()
    one.follow(CALM, 20)
    assert [one.send(461, reading(minute, 40)) for minute in (61, 62, 63)] == [["opened"], [], []]
    assert one.read(470, live) == [notice]


def test_a_late_deep_crossing_does_not_hide_a_live_fall(ward):
    one = ward()
    one.follow([*CALM, 63], 20)
    assert (one.send(481, reading(61, 30)), one.read(490, 38)) == (["worse"], ["worse"])


@pytest.mark.parametrize("between", [[63] * 12, [63, 70, 78] * 4, [85, 85, *[62] * 10]])
def test_a_deep_fall_that_is_over_does_not_hide_the_next(ward, between):
    assert ward().follow([22, *between, 33], 10) == {0: ["opened"], 13: ["worse"]}


@pytest.mark.parametrize(
    ("variable", "rule", "values"),
    [
        ("Temp", {"above": 38.3}, [38.4, 39.5, 40.8]),
        ("pH", {"below": 7.25}, [7.24, 7.1, 6.95]),
        ("SpO2", {"below": 92}, [91, 86, 81]),
    ],
)
def test_a_patient_who_is_admitted_ill_and_charted_seldom_is_announced_as_worse(variable, rule, values):
    one = Ward(preset="icu", alerts={"rule": {"variable": variable, "within": "4h"} | rule})
    told = [one.read(240 * place, value, variable) for place, value in enumerate(values)]
    assert told == [["opened"], ["worse"], ["worse"]]


def test_a_backlog_of_dips_is_one_page_that_stays_open(ward):
    backlog = [reading(minute, 60 if minute % 60 == 0 else 85) for minute in range(0, 720, 10)]
    assert ward().send(720, *backlog) == ["opened"]


def test_a_fast_feed_is_judged_among_its_own_neighbours_however_late():
    one = Ward(alerts={"low": LOW | {"readings": 3}})
    one.send(40, *(reading(second / 60, 82) for second in range(600, 2400)))
    assert [one.send(41, reading(second / 60, 35)) for second in range(4)] == [[], [], ["opened"], []]
    rain = Ward(alerts={"heavy": LOW | {"below": None, "above": 5}}, variables={"MAP": {"kind": "counter"}})
    totals = [reading(minute, minute / 2) for minute in range(1300)]
    assert (rain.send(1300, *totals), rain.send(1301, *totals[10:20]), rain.send(1302, *totals[99:110])) == ([], [], [])


QUIET = {"alerts": {"no_signal": {"silent_for": "10m"}}}


def test_a_monitor_whose_clock_is_slow_or_set_back_is_not_silent(ward):
    one = ward(**QUIET)
    one.read(0, 37, "Temp")
    told = [one.send(minute, reading(minute - 15 - 20.5 * (minute > 20), 80)) for minute in range(2, 50, 3)]
    assert not any(told)
    assert (one.send(48, event(48, merge_into="b")), one.send(57), one.send(58)) == ([], [], ["opened"])


def test_what_trails_a_discharge_is_no_new_stay_but_a_monitor_that_goes_on_is(ward):
    one = ward(**QUIET)
    one.read(0, 80), one.read(2, 80)
    one.send(2.5, event(1, close=True))
    assert [one.read(3, 80), one.send(30), one.read(90, 1, "Lactate"), one.send(200)] == [[]] * 4
    assert (one.follow([80] * 4, 4, start=300), one.send(322)) == ({}, ["opened"])


def test_silence_counts_from_when_a_rule_begins_to_cover_an_entity(ward):
    one = ward(alerts={"no_signal": {"silent_for": "10m", "where": "ward = 'ICU'"}})
    one.read(0, 80)
    moved = one.send(200, event(200, move_to={"ward": "ICU"}))
    assert (moved, one.send(209), one.send(210)) == ([], [], ["opened"])
