"""How cost grows with entities and with windows: Intake and one Engine in this process, with no broker."""

import gc
import time

import polars as pl

from offbeat import Engine, Intake, Settings, TrainedModel
from offbeat.base.garbage import calm_collector
from offbeat.forecasting.forecaster import Forecaster
from offbeat.intake.journal import JournalBatch
from offbeat_connectors.formats import json as json_format
from offbeat_connectors.log.interface import MAX_RECORD_BYTES
from speeds.feed import FORECAST, Feed, brief_model

BATCH, READINGS, PER_WINDOW = 10_000, 600_000, 200
SETTINGS = Settings.from_dict({"forecast": FORECAST | {"min_interval": "0s"}, "model": {"device": "cpu"}})


def filled(feed: Feed, model: TrainedModel) -> Engine:
    """With full windows, and forecasts awaiting their scores."""
    engine, route = Engine(SETTINGS, Forecaster(SETTINGS, model)), Intake(SETTINGS).route
    turns = 3 * feed.per_window // 4
    # The first three quarters come as late readings, so that no time goes on scores that would be settled by now.
    for first, count in ((turns, 1), (0, turns), (turns + 1, turns // 3)):
        feed.sent = first * feed.entities
        for left in range(count * feed.entities, 0, -250_000):
            engine.apply([route(feed.take(min(left, 250_000)), 0)[0]])
    return engine


def per_reading(entities: int, model: TrainedModel) -> float:
    """Microseconds from a JSON record to its share of scoring and of one forecast message per 100 readings or fewer."""
    engine, intake, spent, made = filled(feed := Feed(entities, PER_WINDOW), model), Intake(SETTINGS), 0.0, 0
    for done in range(BATCH, READINGS + 1, BATCH):
        records, began = json_format.encode(feed.take(BATCH)), time.process_time()
        batch = intake.route(intake.check(intake.decode(records)).readings, 0)[0]
        engine.apply([JournalBatch.decode(data, engine.offset + 1) for data in batch.encode(MAX_RECORD_BYTES)])
        while made < done / 100:
            made += len(engine.forecast(0).encode(MAX_RECORD_BYTES))
        spent += time.process_time() - began
    return round(1e6 * spent / READINGS, 2)


def per_forecast(readings: int, model: TrainedModel) -> float:
    engine, best = filled(feed := Feed(256, readings), model), float("inf")
    for _ in range(5):
        engine.apply([Intake(SETTINGS).route(feed.take(feed.entities), 0)[0]])
        began = time.process_time()
        while forecasts := engine.forecast(0):
            forecasts.encode(MAX_RECORD_BYTES)
        best = min(best, time.process_time() - began)
    return round(1e6 * best / feed.entities, 1)


def measure() -> dict[str, object]:
    model = brief_model()
    per_reading(1000, model)  # so that what is loaded once does not count against the smallest
    calm_collector()  # as the service does
    by_entities = {count: per_reading(count, model) for count in (1000, 10_000, 100_000)}
    by_window = {count: per_forecast(count, model) for count in (125, 500, 2000, 8000)}
    gc.unfreeze()
    return {
        "reading_cost_growth": round(by_entities[100_000] / by_entities[1000], 2),
        "reading_cost_spread": round(max(by_entities.values()) / min(by_entities.values()), 2),
        "microseconds_per_reading_by_entities": by_entities,
        "microseconds_per_forecast_by_window_readings": by_window,
        "polars_threads": pl.thread_pool_size(),
    }
