"""The page in headless Chromium, against `offbeat run`."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import polars as pl
import pytest
from playwright.sync_api import expect, sync_playwright

from deployment import HTTP, Deployment, eventually
from helpers import WARD_TOML, offbeat, record
from offbeat.base.episodes import Episode
from offbeat.demo import ward
from offbeat.service.alerts import outgoing
from offbeat.service.context import Context
from offbeat_connectors.columns import from_frame
from offbeat_connectors.formats import json as json_format

HOSTILE = "<img src=x onerror=alert(1)>&amp; #?/'\"%41"
ALERT = '[alerts.low]\nvariable = "MAP"\nbelow = 40\nwithin = "2h"\n'
ALERT += '[alerts.typo]\nvariable = "MPA"\nbelow = 40\nwithin = "2h"\n'
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
# How many of a canvas's pixels have the forecast's colour.
PAINTED = """canvas => {
  const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
  copy.drawImage(canvas, 0, 0);
  const { data } = copy.getImageData(0, 0, canvas.width, canvas.height);
  return data.filter((_, at) => at % 4 === 0 && data[at + 3] > 200 && data[at + 2] > data[at] + 100).length;
}"""
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def running(tmp_path_factory, model_dir):
    deployment = Deployment(None, "offbeat", tmp_path_factory.mktemp("page"))
    deployment.configure(f'preset = "icu"\n{WARD_TOML}{ALERT}', learning=True)
    try:
        worker = deployment.start("-m", model_dir)
        readings = ward.readings(beds=2, hours=12).with_columns(pl.col("entity").replace("sim-bed02-stay1", HOSTILE))
        worker.post(b"\n".join([*json_format.encode(from_frame(readings, None)), record(0, 999, entity=HOSTILE)]))
        worker.post(record(0, 1, HOSTILE, HOSTILE, time="2025-01-01T11:00:00Z"))
        eventually(lambda: worker.metric("scored_total"), "scores, while every entity's backlog gets some")
        for first in range(0, 10_000, 2000):
            worker.post(b"\n".join(record(0, 80, entity=f"crowd-{n:04}") for n in range(first, first + 2000)))
        yield deployment
    finally:
        deployment.close()


@pytest.fixture(scope="module")
def browser(program):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


@pytest.fixture
def page(browser, running):
    """Fails the test on any error in the console, any dialog, and any request that leaves the service."""
    home = f"http://127.0.0.1:{running.workers[0].port}/"
    page = browser.new_page(base_url=home)
    page.errors = errors = []
    page.on("console", lambda message: message.type in ("error", "warning") and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("dialog", lambda dialog: errors.append(dialog.message) or dialog.dismiss())
    page.on("request", lambda request: request.url.startswith(home) or errors.append(request.url))
    page.goto("/")
    yield page
    assert page.locator("main img").count() == 0
    page.close()
    assert errors == []


def open_entity(page, name):
    page.get_by_role("searchbox").fill(name)
    page.get_by_role("link", name=name, exact=True).last.click()
    expect(page.locator("h1")).to_have_text(name)


def test_the_overview_finds_one_in_ten_thousand_and_puts_alerts_first(page, running):
    expect(page.get_by_text("50 of 10,002")).to_be_visible()
    expect(page.locator(".tiles")).to_contain_text(re.compile(r"Relative error\d\.\d\d"))
    eventually(lambda: page.locator("canvas").first.evaluate(PAINTED) > 50, "the throughput to be drawn")
    running.workers[0].post(record(0, 20, "MAP", "zz-unwell"))
    expect(page.locator("section", has_text="Entities").locator("tbody tr").first).to_contain_text("zz-unwelllow")
    expect(page.locator("section", has_text="Open alerts")).to_contain_text("MAP is 20 mmHg, below 40.")
    running.workers[0].post(record(0.1, 25, "MAP", "zz-unwell"))
    expect(page.locator("section", has_text="Open alerts")).to_contain_text("MAP is 25 mmHg, below 40.")
    expect(
        page.get_by_text("Alert typo cannot fire: no reading of MPA has arrived; the nearest name is MAP.")
    ).to_be_visible()
    page.get_by_role("button", name="Show more").click()
    expect(page.get_by_text("200 of 10,003")).to_be_visible()
    page.get_by_role("searchbox").fill("CROWD-777")
    expect(page.get_by_text("10 of 10,")).to_be_visible()


def test_an_entity_is_drawn_updates_and_takes_any_horizon(page, running):
    open_entity(page, HOSTILE)
    heart = page.locator("section", has_text="HR /min")
    expect(heart).to_contain_text("in 4h")
    expect(page.locator("h2", has_text="onerror")).to_contain_text(HOSTILE)
    eventually(lambda: heart.locator("canvas").evaluate(PAINTED) > 50, "the forecast to be drawn")
    shown = running.workers[0].get("/api/entity", entity=HOSTILE).json()["variables"]
    assert len(next(one for one in shown if one["name"] == "HR")["earlier"]["4h"]["time"]) >= 6

    running.workers[0].post(record(0, 123, entity=HOSTILE, time="2025-01-01T12:30:00Z"))
    expect(heart).to_contain_text("last 123")
    (box := page.get_by_label("Forecast ahead by")).fill("95m")
    box.press("Enter")
    value = running.workers[0].get("/api/forecast", entity=HOSTILE, horizon="95m").json()["variables"]["HR"]["value"][0]
    expect(heart).to_contain_text("in 95m")
    assert float(heart.locator("b").inner_text()) == pytest.approx(value, rel=0.03)
    box.fill("9h")
    box.press("Enter")
    expect(page.get_by_text("the longest configured is 4h")).to_be_visible()
    assert "422" in page.errors.pop()


def test_a_probe_that_has_come_off_and_a_wild_reading_are_shown(page, running):
    sent = [record(n / 60, 97 * (n < 10), "SpO2", "crowd-0001") for n in range(30)]
    sent += [record(n / 60, 0.02 if n < 29 else 1.5, "hsTnT", "crowd-0001") for n in range(30)]
    running.workers[0].post(b"\n".join(sent))
    open_entity(page, "crowd-0001")
    expect(page.locator("h2", has_text="SpO2")).to_contain_text("stale since")
    expect(page.locator("h2", has_text="hsTnT")).to_contain_text("1.5 awaits a second reading")
    page.get_by_role("link", name="Input").click()
    expect(page.locator("tr", has_text="no_signal")).to_contain_text("20It has one of its variable's no_signal values")


def test_learning_and_input_give_reasons(page, running):
    drift = Episode("noise", HOSTILE, None, 1_735_700_000 * 10**6, None, f"{HOSTILE} got noisier.")
    records = outgoing(Context(running.settings, running.kafka, None, None, 1), [drift])
    with ThreadPoolExecutor() as pool:  # Playwright has this thread's event loop
        pool.submit(running.on_cluster, lambda log: log.send(records)).result()
    eventually(lambda: running.workers[0].metric("replay_readings"), "evidence, by which the Learner dates events")
    assert offbeat(running, "models", "pin").returncode == 0
    page.get_by_role("link", name="Learning").click()
    for text in ("the service was started with it", "by an operator", f"{HOSTILE} got noisier. Still open."):
        expect(page.locator("table", has_text=text)).to_be_visible()
    eventually(lambda: page.locator("canvas").evaluate(PAINTED) > 20, "the pin to be on the timeline")
    page.get_by_role("link", name="Input").click()
    expect(page.locator("tr", has_text="out_of_range")).to_contain_text("1It has a value outside its variable's range")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_works_by_keyboard_and_fits_a_phone(page, scheme):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 360, "height": 740})
    paper = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
    assert (int(paper) < 128) == (scheme == "dark")
    expect(page.get_by_text("50 of 10,0")).to_be_visible()
    while page.evaluate("document.activeElement.type") != "search":
        page.keyboard.press("Tab")
    page.keyboard.type("onerror")
    expect(page.get_by_text("1 of 1,")).to_be_visible()
    page.keyboard.press("Tab")
    with page.expect_response("**/api/entities*"):  # a refresh must not take the focus away
        pass
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text(HOSTILE)
    for route, awaited in ((None, "in 4h"), ("#/learning", "Serving"), ("#/input", "out_of_range"), ("#/", "50 of")):
        if route:
            page.goto(f"/{route}")
        expect(page.locator("main")).to_contain_text(awaited)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, route


def test_it_says_when_the_connection_is_lost_and_recovers(page):
    expect(page.locator("#link")).to_have_text("Live")
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("connection to Offbeat is lost")
    page.context.set_offline(False)
    expect(page.locator("#link")).to_have_text("Live")
    page.errors[:] = [error for error in page.errors if "ERR_INTERNET_DISCONNECTED" not in error]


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

    paths = ("overview", "entities", "entity?entity=a", "learning")
    assert (
        {HTTP.get(f"{home}/api/{path}").status_code for path in paths}
        == {HTTP.post(f"{home}/api/readings").status_code}
        == {401}
    )
    send(*range(20))
    page = browser.new_page()
    page.goto(f"{home}/#/entity?name=a")
    for typed, text in (("guess", "That token was refused"), ("sésame", "Stale: the last reading arrived")):
        page.get_by_label("http.token").fill(typed)
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_contain_text(text)
    eventually(lambda: len(earlier()[1]) > 15, "earlier forecasts")
    send(20, close=True)
    expect(page.locator("main")).to_contain_text("There is no window for this entity")
    send(21)
    assert eventually(earlier, "the next patient") == (21, [])
