"""The page in headless Chromium, against `offbeat run`, on a desktop and on a phone."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime

import polars as pl
import pytest
from playwright.sync_api import expect

from deployment import HTTP, Deployment, eventually
from helpers import ALERT, WARD_TOML, offbeat, record
from offbeat import Intake, Settings
from offbeat.base.episodes import Episode
from offbeat.demo import stations, ward
from offbeat.history import History
from offbeat.service.alerts import outgoing
from offbeat.service.context import Context
from offbeat.training import train
from offbeat_connectors.columns import from_frame
from offbeat_connectors.formats import json as json_format

HOSTILE = "<img src=x onerror=alert(1)>&amp; #?/'\"%41"
TABLES = """
[alerts.low]
variable = "MAP"
below = 40
within = "2h"
severity = "critical"
[alerts.typo]
variable = "MPA"
below = 40
within = "2h"
[variables.rain]
kind = "amount"
unit = "mm"
[variables.wind]
kind = "angle"
[variables.strain]
derive = "HR / MAP"
spans = ["max"]
"""
ENTITIES = "entity,label,ward,bed,latitude,longitude\nbed3,,,,50,0\nbed07,Window,East,7,51,0\nbed10,,,,50,2\n"
# How many of a canvas's pixels have the forecast's colour.
PAINTED = """canvas => {
  const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
  copy.drawImage(canvas, 0, 0);
  const { data } = copy.getImageData(0, 0, canvas.width, canvas.height);
  return data.filter((_, at) => at % 4 === 0 && data[at + 3] > 200 && data[at + 2] > data[at] + 100).length;
}"""
NOW = int(time.time()) // 60 * 60
expect.set_options(timeout=120_000)


def reading(hours_ago, value, variable="HR", entity="a", **more):
    return record(
        0, value, variable, entity, time=datetime.fromtimestamp(NOW - 3600 * hours_ago, UTC).isoformat(), **more
    )


def clock(hours_ago):
    return f"{datetime.fromtimestamp(NOW - 3600 * hours_ago, UTC):%H:%M}"


def elsewhere(work, *arguments):
    with ThreadPoolExecutor() as pool:  # Playwright has this thread's event loop
        return pool.submit(work, *arguments).result()


@pytest.fixture(scope="module")
def running(tmp_path_factory, model_dir):
    deployment = Deployment(None, "offbeat", folder := tmp_path_factory.mktemp("page"))
    (folder / "entities.csv").write_text(ENTITIES)
    table = f'[entities]\ntable = "{folder / "entities.csv"}"\n[learning]\nfine_tune = false\n'
    deployment.configure(f'preset = "icu"\n{WARD_TOML}{TABLES}{table}', learning=True)
    try:
        worker = deployment.start("-m", model_dir)
        readings = ward.readings(beds=1, hours=12).with_columns(entity=pl.lit(HOSTILE))
        readings = readings.with_columns(pl.col("time") + pl.duration(seconds=NOW - 13 * 3600 - ward.START // 10**6))
        sent = [
            *json_format.encode(from_frame(readings, None)),
            reading(2, 999, entity=HOSTILE),
            reading(2, 1, HOSTILE, HOSTILE),
        ]
        sent += [reading(21, 37.5, "Temp", "late"), *(reading(hours, 70, entity="late") for hours in (3.5, 3.25, 3))]
        for hours in range(23, -1, -1):
            sent += [
                reading(hours, 0.4 * (hours % 3 == 1), "rain", "mast"),
                reading(hours, (350, 10)[hours % 2], "wind", "mast"),
            ]
        sent += [reading(0, 80, name, bed) for bed in ("bed10", "bed3", "bed07") for name in ("HR", "MAP")]
        worker.post(b"\n".join(sent))
        eventually(lambda: worker.metric("scored_total"), "scores, while every entity's backlog gets some")
        for first in range(0, 10_000, 2000):
            worker.post(b"\n".join(reading(0, 80, entity=f"crowd-{n:04}") for n in range(first, first + 2000)))
        yield deployment
    finally:
        deployment.close()


@contextmanager
def opened(browser, worker, width=1280):
    """Fails the test on any error in the console, any dialog, any request that leaves the service, and any overflow."""
    home = f"http://127.0.0.1:{worker.port}/"
    page = browser.new_page(base_url=home, viewport={"width": width, "height": 800}, timezone_id="UTC", locale="en-GB")
    page.errors = errors = []
    page.on("console", lambda message: message.type in ("error", "warning") and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("dialog", lambda dialog: errors.append(dialog.message) or dialog.dismiss())
    page.on("request", lambda request: request.url.startswith((home, "data:")) or errors.append(request.url))
    try:
        page.goto("/")
        yield page
        assert page.locator("main img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    finally:
        page.close()
    assert errors == []


def forgive(page, *causes):
    page.errors[:] = [error for error in page.errors if not any(cause in error for cause in causes)]


@pytest.fixture(params=[1280, 390])
def width(request):
    return request.param


@pytest.fixture
def page(browser, running, width):
    with opened(browser, running.workers[0], width) as page:
        yield page


def open_entity(page, name):
    page.get_by_role("searchbox").fill(name)
    page.get_by_role("link", name=name, exact=True).last.click()
    expect(page.locator("h1")).to_contain_text(name)


def panel(page, name):
    return page.locator(".charts section", has=page.locator("h2", has_text=re.compile(f"^{name} ")))


def hover(page, section, share):
    """So far across the chart."""
    (area := section.locator(".u-over")).scroll_into_view_if_needed()
    box = area.bounding_box()
    page.mouse.move(box["x"] + share * box["width"], box["y"] + 20, steps=2)
    return section.locator(".readout")


def test_pointing_shows_only_what_exists_at_that_time_with_its_range(page):
    open_entity(page, "late")  # its chart has 24 hours of readings, and then 4 of forecast
    heart = panel(page, "HR")
    eventually(lambda: heart.locator("canvas").evaluate(PAINTED) > 50, "the forecast to be drawn")
    ahead = hover(page, heart, 25.5 / 28)
    expect(ahead).to_have_text(re.compile(rf"{clock(1.5)} forecast [\d.]+\s/min, likely [\d.]+ to [\d.]+$"))
    expect(hover(page, heart, 0.3)).to_have_text(re.compile(r"\d\d:\d\d no reading$"))
    page.mouse.move(0, 0)
    heart.locator(".chart").focus()
    page.keyboard.press("ArrowLeft")
    expect(ahead).to_contain_text(f"{clock(3.25)} reading 70")


def test_forecasts_have_clock_times_values_have_ages_and_a_late_feed_is_pointed_out(page):
    open_entity(page, "late")
    expect(page.locator("main")).to_contain_text(
        re.compile(rf"Behind: the newest reading is from .*{clock(3)}, 3[.\d]*\sh ago")
    )
    expect(panel(page, "Temp").locator(".last")).to_have_text(re.compile(rf"37.5\s°C at .*{clock(21)}, 21\sh ago"))
    expect(panel(page, "HR").locator(".next")).to_contain_text(re.compile(rf"{clock(-1)}, in \d+\smin"))
    (box := page.get_by_label("Forecast ahead by")).fill("90 min")
    box.press("Enter")
    expect(panel(page, "HR").locator(".next")).to_contain_text(f"{clock(1.5)}, already past")


def test_the_address_holds_the_search_the_place_in_the_list_and_the_horizon(page):
    page.get_by_role("searchbox").fill("crowd-7")
    page.get_by_role("button", name="Show more", exact=True).click()
    (link := page.get_by_role("link", name="crowd-7070")).scroll_into_view_if_needed()
    top = page.evaluate("scrollY")
    link.click()
    (box := page.get_by_label("Forecast ahead by")).fill("95m")
    box.press("Enter")
    page.reload()
    expect(box).to_have_value("95m")
    expect(panel(page, "HR").locator(".next")).to_contain_text(clock(-95 / 60))
    page.go_back()
    expect(page.get_by_text("80 of 1,000")).to_be_visible()
    expect(page.get_by_role("searchbox")).to_have_value("crowd-7")
    expect(link).to_be_in_viewport()
    assert page.evaluate("scrollY") == pytest.approx(top, abs=5) != 0


def test_who_needs_attention_comes_first_with_values_and_place_and_then_goes_into_history(page, running, width):
    worker, name, attention = running.workers[0], f"zz-unwell-{width}", page.locator(".attention")
    expect(page.get_by_text(re.compile("^20 of 10,0"))).to_be_visible()
    assert page.evaluate("document.documentElement.scrollHeight") < 4 * 800
    worker.post(
        reading(9, 20, "MAP", name) + b"\n" + reading(9, None, None, name, move_to={"ward": "West", "bed": "4"})
    )
    for text in (name, "West, bed 4", "▲ critical: low", "MAP is 20 mmHg, below 40."):
        expect(attention.locator("li").first).to_contain_text(text)
    assert attention.locator("li").first.bounding_box()["y"] < 400
    worker.post(reading(8.9, 25, "MAP", name))
    expect(attention.locator("li").first).to_contain_text("MAP is 25 mmHg, below 40.")
    expect(attention.locator("li .values").first).to_contain_text(re.compile(r"MAP 25\smmHg"))
    page.get_by_role("searchbox").fill("nobody")
    expect(page.get_by_text("No name, ward or bed has that in it.")).to_be_visible()
    expect(attention).to_contain_text(name)
    expect(
        page.get_by_text("Alert typo cannot fire: no reading of MPA has arrived; the nearest name is MAP.")
    ).to_be_visible()

    eventually(lambda: worker.get("/api/forecast", entity=name, origin=f"{datetime.now(UTC):%FT%TZ}").is_success, "it")
    worker.post(b"\n".join(reading(quarter / 4, 85, "MAP", name) for quarter in range(32, -1, -1)))
    expect(attention).not_to_contain_text(name)
    page.get_by_role("link", name="Past alerts").click()
    page.locator("tr", has_text=name).get_by_role("link", name="Forecast then").click()
    expect(page.locator("section", has_text="The forecast as it was")).to_contain_text("The alert low was open")
    expect(page.locator("section", has_text="The forecast as it was")).to_contain_text(clock(9))
    expect(page.locator("section", has_text="Past alerts")).to_contain_text(
        re.compile(r"Recovered.*was 20\smmHg, below 40")
    )


def test_an_alert_is_acknowledged_and_silenced_and_the_past_and_a_faulty_file_are_told_apart(browser, alone):
    alone.configure(WARD_TOML + ALERT + '[alerts.quiet]\nvariable = "HR"\nsilent_for = "1s"\n')
    worker = alone.start()
    sent = [reading(0, 40, "MAP", f"bed{width}") for width in (1280, 390)]
    worker.post(b"\n".join([*sent, reading(0.1, 80, "HR", "unplugged"), reading(900, 40, "MAP", "archived")]))
    for width in (1280, 390):
        with opened(browser, worker, width) as page:
            attention = page.locator(".attention")
            row = attention.locator("li", has_text=f"bed{width}")
            row.get_by_role("button", name="Acknowledge").click()
            page.get_by_label("Your name").fill(" ")
            page.keyboard.press("Enter")
            expect(page.get_by_role("dialog")).to_contain_text("Not acknowledged: say who")
            page.get_by_label("Your name").fill(HOSTILE)
            page.get_by_label("What to do").select_option("30m")
            with page.expect_response("**/api/entities*"):  # a refresh must not take away what was typed
                pass
            with page.expect_response("**/acknowledge") as reply:
                page.get_by_role("dialog").get_by_role("button", name="Acknowledge").click()
            until = datetime.fromisoformat(reply.value.json()["silenced_until"])
            assert 29 < (until.timestamp() - time.time()) / 60 <= 30
            expect(row).to_contain_text(f"Acknowledged by {HOSTILE}, and silenced until")
            expect(row).to_contain_text(f"{until:%H:%M}.")
            expect(page.get_by_role("dialog")).to_have_count(0)
            expect(attention.locator(".badge", has_text="low")).to_have_count(2)
            assert page.evaluate("document.documentElement.scrollWidth") <= width

            expect(attention.locator("li", has_text="unplugged")).to_contain_text("Readings of HR have stopped")
            expect(attention.locator("h2")).to_have_text("Needs attention: 3")
            expect(attention).to_contain_text("One entity has only readings from the past")
            row.get_by_role("link").click()
            page.get_by_role("button", name="Change").click()
            page.get_by_label("Your name").fill("Ana")
            page.keyboard.press("Enter")
            expect(page.locator(".banner.alert")).to_contain_text("Acknowledged by Ana.")
            page.get_by_role("link", name="Past alerts").click()
            expect(page.locator("section", has_text="Historic")).to_contain_text(re.compile("archived.*paged no one"))
            forgive(page, "422")

    worker.post(reading(0, 81, "HR", "unplugged") + b"\n" + reading(0, None, None, "bed390", close=True))
    worker.folder.with_suffix(".toml").write_text(alone.config + "[alerts.")
    with opened(browser, worker, 390) as page:
        page.get_by_role("link", name="Past alerts").click()
        expect(page.locator("tr", has_text="unplugged")).to_contain_text("✓ Readings resumed")
        expect(page.locator("tr", has_text="bed390")).to_contain_text(re.compile("Closed.*worst MAP was 40, below 65"))
        expect(page.locator("#notes")).to_contain_text(re.compile("alert rules stay as they were: .* not valid TOML"))


def test_rain_is_a_chance_over_a_period_and_wind_is_a_compass_point(page, running):
    open_entity(page, "mast")
    chance = running.workers[0].get("/api/forecast", entity="mast").json()["variables"]["rain"]["chance"][-1]
    expect(panel(page, "rain").locator(".next")).to_contain_text(f"{chance:.0%} chance of any in the hour to then")
    expect(panel(page, "rain")).to_contain_text(re.compile(rf"In all by .*{clock(-4)}: [\d.]+\smm, likely"))
    expect(panel(page, "wind").locator(".last")).to_contain_text("N (350°)")
    expect(panel(page, "wind").locator(".next")).to_contain_text(re.compile(r"N \(\d+°\), likely N\w* round to N\w*"))


def test_names_sort_as_people_count_and_a_search_forgives_spaces_and_knows_places(page):
    names = page.locator("section", has_text="Everyone").locator("tbody a").filter(has_not_text="unwell")
    for typed, found in (
        ("bed", ["bed3", "Window (bed07)", "bed10"]),
        ("BED07 ", ["Window (bed07)"]),
        ("crowd-9999", ["crowd-9999"]),
        (" east window", ["Window (bed07)"]),
        ("East, bed 7", ["Window (bed07)"]),
    ):
        page.get_by_role("searchbox").fill(typed)
        expect(names).to_have_text(found)
    (south, north, east) = (page.locator(".map g", has_text=name).bounding_box() for name in ("bed3", "bed07", "bed10"))
    assert (north["y"] < south["y"] == east["y"], east["x"] > south["x"] + 50) == (True, True)


def test_an_entity_is_drawn_updates_and_takes_any_horizon(page, running, width):
    open_entity(page, HOSTILE)
    worker, heart = running.workers[0], panel(page, "HR")
    expect(page.locator("h2", has_text="onerror")).to_contain_text(HOSTILE)
    expect(panel(page, "strain")).to_contain_text(re.compile("worked out as HR / MAP.*Highest by"))
    shown = worker.get("/api/entity", entity=HOSTILE).json()["variables"]
    assert len(next(one for one in shown if one["name"] == "HR")["earlier"]["4h"]["time"]) >= 6
    worker.post(reading(width / 2000, value := 100 + width // 100, entity=HOSTILE))
    expect(heart.locator(".last")).to_contain_text(str(value))
    (box := page.get_by_label("Forecast ahead by")).fill("95m")
    box.press("Enter")
    expect(heart.locator(".next")).to_contain_text(clock(width / 2000 - 95 / 60))
    value = worker.get("/api/forecast", entity=HOSTILE, horizon="95m").json()["variables"]["HR"]["value"][0]
    assert float(heart.locator(".next b").inner_text().split()[0]) == pytest.approx(value, rel=0.03)
    box.fill("9h")
    box.press("Enter")
    expect(page.get_by_text("the longest configured is 4h")).to_be_visible()
    forgive(page, "422")


def test_a_probe_that_has_come_off_and_a_wild_reading_are_shown(page, running, width):
    sent = [reading(0.5 - n / 60, 97 * (n < 10), "SpO2", name := f"probe-{width}") for n in range(30)]
    sent += [reading(0.5 - n / 60, 0.02 if n < 29 else 1.5, "hsTnT", name) for n in range(30)]
    running.workers[0].post(b"\n".join(sent))
    open_entity(page, name)
    expect(page.locator("h2", has_text="SpO2")).to_contain_text("overdue")
    expect(page.locator("h2", has_text="hsTnT")).to_contain_text("1.5 awaits a second reading")
    page.get_by_role("link", name="Input").click()
    expect(page.locator("tr", has_text="no_signal")).to_contain_text("0It has one of its variable's no_signal values")
    expect(page.locator("tr", has_text="out_of_range")).to_contain_text("1It has a value outside its variable's range")


def test_operations_and_learning_are_in_plain_sentences_and_in_order(page, running):
    page.get_by_role("link", name="Operations").click()
    expect(page.locator("main")).to_contain_text(
        re.compile(r"Forecasts have had \d+% \w+ error than repeating the last")
    )
    eventually(lambda: page.locator("canvas").first.evaluate(PAINTED) > 50, "the throughput to be drawn")
    assert not re.search("Relative error|Coverage|window|partition", page.locator("main").inner_text())
    drift = Episode("noise", HOSTILE, None, 1_735_700_000 * 10**6, None, f"{HOSTILE} got noisier.")
    records = outgoing(Context(running.settings, running.kafka, None, None, 1), [drift])
    elsewhere(running.on_cluster, lambda log: log.send(records))
    page.get_by_role("link", name="Learning").click()
    expect(page.locator("table")).to_contain_text(f"{HOSTILE} got noisier. Still going on.")

    events = [
        ("promoted", "first", 900, "9% better"),
        ("refused", "second", 500, "0.1% better than first on later data"),
    ]
    events = [dict(zip(("action", "version", "time", "reason"), own, strict=True)) for own in events]
    page.route(
        "**/api/learning*", lambda route: route.fulfill(json=route.fetch().json() | {"events": events, "episodes": []})
    )
    expect(page.locator("tbody tr")).to_contain_text(["too little to be worth a change", "first, took over"])
    page.unroute_all(behavior="ignoreErrors")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_works_by_keyboard_and_every_view_fits(page, scheme, width):
    page.emulate_media(color_scheme=scheme)
    paper = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
    assert (int(paper) < 128) == (scheme == "dark")
    expect(page.get_by_text("20 of 10,0")).to_be_visible()
    while page.evaluate("document.activeElement.type") != "search":
        page.keyboard.press("Tab")
    page.keyboard.type("onerror")
    expect(page.get_by_text("1 of 1", exact=True)).to_be_visible()
    page.keyboard.press("Tab")
    with page.expect_response("**/api/entities*"):  # a refresh must not take the focus away
        pass
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text(HOSTILE)
    views = {"": "likely", "learning": "the model", "input": "out_of_range", "operations": "off by", "alerts": "ended"}
    for route, awaited in views.items():
        if route:
            page.goto(f"/#/{route}")
        expect(page.locator("main")).to_contain_text(awaited)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, route


def test_the_reference_needs_no_other_host(page):
    page.goto("/docs")
    expect(page.get_by_text("/api/forecast", exact=True)).to_be_visible()
    page.goto("/")


def test_one_statement_of_health_is_true_and_no_alerts_is_said_only_when_it_is_known(browser, alone, width):
    alone.configure('[forecast]\nlookback = "24h"\nhorizons = ["2s", "5s"]\n')
    with opened(browser, worker := alone.start(), width) as page:
        link, clear = page.locator("#link"), page.get_by_text("No alert is open")

        def feeding(delay, word):
            worker.post(record(0, 80, time=datetime.fromtimestamp(time.time() - delay, UTC).isoformat()))
            return word in link.inner_text()

        expect(link).to_have_text("Waiting for readings")
        eventually(lambda: feeding(3 * 3600, "Feed behind"), "a late feed")
        expect(page.locator("#trouble")).to_contain_text(re.compile(r"the newest reading is 3\sh old"))
        eventually(lambda: feeding(3 * 3600, "") and clear.is_visible(), "the all-clear")
        page.context.set_offline(True)
        expect(page.locator("#trouble")).to_contain_text("connection to Offbeat is lost")
        expect(clear).to_be_hidden()
        expect(page.get_by_text("alerts may be missing")).to_be_visible()
        page.context.set_offline(False)
        eventually(lambda: feeding(0, "Live"), "a live feed")
        expect(link).to_have_text("Feed stopped")
        expect(page.locator(".attention")).to_contain_text("■ stale")
        forgive(page, "ERR_INTERNET_DISCONNECTED")


def test_a_forecast_that_has_run_out_needs_attention_and_close_or_small_numbers_keep_their_digits(browser, alone):
    alone.configure(WARD_TOML)
    sent = [reading(n / 4, 29.92 + n % 3 / 100, "inHg") for n in range(60, -1, -1)]
    sent += [reading(0, 4e-5, "molar"), reading(5, 80, entity="backlogged")]
    (worker := alone.start()).post(b"\n".join(sent))
    with opened(browser, worker) as page:
        page.goto("/")
        expect(page.locator(".attention li")).to_have_text([re.compile("backlogged.*behind.*run out")])
        page.goto("/#/entity?name=a")
        expect(page.locator("section", has_text="molar").locator(".last b")).to_have_text("0.00004")
        ends = re.search(
            r"likely (\S+) to (\S+)", page.locator("section", has_text="inHg").locator(".next").inner_text()
        )
        assert 29.8 < float(ends[1]) < 29.93 < float(ends[2]) < 30


def test_a_token_is_asked_for_a_quiet_entity_is_stale_and_a_reused_bed_starts_empty(browser, alone):
    alone.configure('[forecast]\nlookback = "1h"\nhorizons = ["1s"]\n[http]\ntoken = "sésame"\n')
    home, token = f"http://127.0.0.1:{alone.start().port}", {"Authorization": "Bearer sésame".encode()}
    began = int(time.time()) - 100

    def send(*seconds, **more):
        lines = [record(0, 80, time=datetime.fromtimestamp(began + n, UTC).isoformat(), **more) for n in seconds]
        return HTTP.post(f"{home}/api/readings", content=b"\n".join(lines), headers=token)

    def earlier():
        found = HTTP.get(f"{home}/api/entity", params={"entity": "a"}, headers=token).json()
        return found.get("variables") and (found["origin"] - began, found["variables"][0]["earlier"]["1s"]["time"])

    paths = ("overview", "health", "alerts", "entities", "entity?entity=a", "learning")
    assert {HTTP.get(f"{home}/api/{path}").status_code for path in paths} == {401}
    assert HTTP.post(f"{home}/api/readings").status_code == 401
    send(*range(20))
    page = browser.new_page()
    page.goto(f"{home}/#/entity?name=a")
    for typed, text in (("guess", "That token was refused"), ("sésame", "Stale: the last reading arrived")):
        page.get_by_label("http.token").fill(typed)
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_contain_text(text)
    eventually(lambda: len(earlier()[1]) > 15, "earlier forecasts")
    send(20, close=True)
    expect(page.locator("main")).to_contain_text("Nothing is being forecast under this name")
    send(21)
    assert eventually(earlier, "the next patient") == (21, [])
    page.close()


def test_an_outside_forecast_is_beside_the_corrected_one_until_a_rollback(browser, alone, tmp_path):
    tables = (
        '[entities]\nahead_from = "region"\n[variables.outside_temperature]\nahead = true\n[training]\nmax_steps = 5\n'
    )
    alone.configure(WARD_TOML + tables + "[learning]\nfine_tune = false\n", learning=True)
    both = pl.concat([stations.readings(1, 600), stations.outside_forecasts(600)], how="diagonal")
    rows, settings = Intake(alone.settings).check(from_frame(both, None)).readings, Settings.load(alone.config_file)
    (model := train(History.of(rows, settings), settings)).save(tmp_path / "model")
    worker, first = (
        alone.start("-m", tmp_path / "model"),
        pl.coalesce("known_at", "time").dt.epoch("us") - stations.START,
    )
    worker.post(both.filter(first <= 24 * 3600 * 10**6).sort(first).write_ndjson().encode())
    issued = both.filter(first == 24 * 3600 * 10**6, entity="region")["value"][3]
    with opened(browser, worker) as page:
        open_entity(page, "s0")
        expect(panel(page, "temperature")).to_contain_text(f"The outside forecast says {issued:.3g}.")
        expect(page.locator("main")).to_contain_text(f"by the model {model.version}")
        assert offbeat(alone, "models", "rollback").returncode == 0
        expect(page.locator("main")).to_contain_text("by the model pretrained")
        page.get_by_role("link", name="Learning").click()
        told = [
            f"The model {model.version} was withdrawn. Forecasts went back to pretrained",
            "The service was started with",
        ]
        expect(page.locator("tbody tr")).to_contain_text(told)
        eventually(lambda: page.locator("canvas").is_visible(), "the timeline")


def test_any_worker_shows_every_entity_and_says_when_another_is_gone(browser, deployment):
    deployment.configure(WARD_TOML + TABLES, 'session_timeout = "20s"\n')
    first, second = deployment.start(), deployment.start()
    names = [f"bed{number}" for number in range(20)]
    elsewhere(deployment.send, [reading(0, 30, "MAP", name) for name in names])

    def owned():
        found = [name for name in names if first.get("/api/forecast", entity=name).status_code == 307]
        return first.ready() and second.ready() and first.get("/api/entities").json()["total"] == 20 and found

    others = eventually(owned, "the partitions to be shared")
    with opened(browser, first) as page:
        expect(page.locator("section", has_text="Everyone").locator("tbody a")).to_have_text(names)
        expect(page.locator(".attention h2")).to_have_text("Needs attention: 20")
        open_entity(page, others[0])
        expect(panel(page, "MAP").locator(".last")).to_contain_text("30")
        second.kill()
        expect(page.locator("#trouble")).to_contain_text("the worker that owns that entity is not answering")
        page.get_by_role("link", name="Now").click()
        expect(page.locator("#link")).to_have_text("Incomplete")
        forgive(page, "503")
