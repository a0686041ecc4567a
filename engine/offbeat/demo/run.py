"""Trains briefly on the start of a feed, then replays the rest through the engine at speed."""

import asyncio
import time
from collections.abc import Callable, Sequence

import polars as pl
import torch
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from offbeat import training
from offbeat.api import Backend, Status, serving
from offbeat.demo import ward, weather
from offbeat.durations import format_duration
from offbeat.forecasts import Forecasts, to_datetime
from offbeat.history import History
from offbeat.intake import Intake
from offbeat.learning.versions import Event
from offbeat.metrics import Metrics
from offbeat.pipeline import Pipeline
from offbeat.settings import Settings
from offbeat.terminal import console, progress
from offbeat.trained import TrainedModel
from offbeat_connectors.columns import from_frame

TITLES = {
    "weather": "New York airports, 2013: real readings (nycflights13, CC0)",
    "icu": "SIMULATED intensive-care ward: no real patients",
}
TRAINING_SHARE = 0.25
TRAINING_STEPS = 250
STEP_SECONDS = 0.04  # wall time for one shortest horizon of event time
PRINT_SECONDS = 5  # between tables, when the output is not a terminal


def run_demo(feed: str, seconds: float | None, port: int) -> None:
    torch.set_num_threads(1)
    source = weather if feed == "weather" else ward
    settings = Settings.from_dict(
        source.SETTINGS
        | {"training": {"max_steps": TRAINING_STEPS}, "learning": {"every": "7d"}, "http": {"port": port}}
    )
    readings = from_frame(source.readings(), None).sort("time", maintain_order=True)
    console.print(TITLES[feed])
    asyncio.run(_serve(Backend(settings, Metrics(settings)), readings, TITLES[feed], seconds))


async def _serve(backend: Backend, readings: pl.DataFrame, title: str, seconds: float | None) -> None:
    async with serving(backend) as address:
        split = readings["time"][int(len(readings) * TRAINING_SHARE)]
        past, future = readings.filter(pl.col("time") < split), readings.filter(pl.col("time") >= split)
        history = History.of(Intake(backend.settings).check(past).readings, backend.settings)
        with progress("Training KAFNet on the first quarter of the readings") as report:
            model = await _train(history, backend.settings, report)
        await _Replay(backend, Pipeline(backend.settings, model), title, address).run(future, seconds)


async def _train(history: History, settings: Settings, report: Callable[[int, int], None]) -> TrainedModel:
    """On a thread, which ends at its next step if Ctrl-C cancels this task."""
    task = asyncio.current_task()

    def on_progress(done: int, total: int) -> None:
        if task and task.cancelling():
            raise InterruptedError
        report(done, total)

    return await asyncio.to_thread(training.train, history, settings, on_progress)


class _Replay:
    def __init__(self, backend: Backend, pipeline: Pipeline, title: str, address: str) -> None:
        self._metrics, self._pipeline = backend.metrics, pipeline
        self._title, self._address = title, address
        self._turn = asyncio.Lock()  # the pipeline is used by one thread at a time
        self._now = 0
        self._latest: Event | None = None
        self._shown: tuple[Forecasts, int] | None = None
        backend.status, backend.peek = lambda: Status(status="ready"), self._peek

    async def run(self, readings: pl.DataFrame, seconds: float | None) -> None:
        step, screen = self._pipeline.settings.forecast.horizons[0], Console()
        steps = readings.group_by(-(-pl.col("time").dt.epoch("us") // step) * step, maintain_order=True)
        ends, printed = time.monotonic() + (float("inf") if seconds is None else seconds), 0.0
        with Live(console=screen, auto_refresh=False) as live:
            for (now,), rows in steps:
                began = time.monotonic()
                async with self._turn:
                    await asyncio.to_thread(self._step, rows, now)
                if began - printed >= (0.2 if screen.is_terminal else PRINT_SECONDS):
                    printed, table = began, self._table()
                    live.update(table, refresh=True)
                    if not screen.is_terminal:
                        screen.print(table)
                if time.monotonic() >= ends:
                    break
                await asyncio.sleep(began + STEP_SECONDS - time.monotonic())
            live.update(self._table())

    async def _peek(self, entity: str, horizons: Sequence[int]) -> Forecasts | None:
        async with self._turn:
            return await asyncio.to_thread(self._pipeline.engine.peek, entity, horizons, self._now)

    def _step(self, rows: pl.DataFrame, now: int) -> None:
        began, self._now = time.monotonic(), now
        checked = self._pipeline.check(rows, now)
        self._metrics.count_checked(checked)
        self._metrics.count_applied(self._pipeline.apply(checked.readings, now), now)
        for forecasts in self._pipeline.forecasts(now):
            # Latency is real time, although the pipeline runs on the replay's clock.
            self._metrics.count_published(forecasts, now + int((time.monotonic() - began) * 1e6))
            self._shown = forecasts, forecasts.entities.index(min(forecasts.entities))
        self._pipeline.learn()
        self._metrics.count_news(self._pipeline.news, now)
        self._latest = next((item for item in reversed(self._pipeline.news) if isinstance(item, Event)), self._latest)
        self._pipeline.news.clear()
        self._metrics.show_learner(self._pipeline.learner)
        self._metrics.show_engines([self._pipeline.engine], self._pipeline.engine.forecaster.name, now)

    def _table(self) -> Table:
        pipeline, horizons = self._pipeline, self._pipeline.settings.forecast.horizons
        table = Table(title=Text(self._title), caption_justify="left", box=None, pad_edge=False)
        if self._shown is None:
            return table
        forecasts, index = self._shown
        message = list(forecasts.messages())[index]
        table.add_column(Text(message["entity"]), no_wrap=True)
        ahead = [f"+{format_duration(horizon)}" for horizon in horizons]
        for heading in ("now", *ahead, f"{ahead[-1]} range", "MAE", "vs last"):
            table.add_column(heading, justify="right", no_wrap=True)
        lasts = forecasts.series.features["last"][forecasts.series.window == index]
        for (name, entry), last in sorted(zip(message["variables"].items(), lasts, strict=True), key=lambda x: x[0][0]):
            tally = pipeline.scoreboard.overall(name)
            ratio = tally.relative_mae if tally else None
            table.add_row(
                Text(name),
                *(_short(value) for value in (last, *entry["value"])),
                f"{_short(entry['lower'][-1])} to {_short(entry['upper'][-1])}",
                _short(tally.mae) if tally else "",
                Text(f"{ratio:.2f}", "green" if ratio < 1 else "yellow") if ratio else "",
            )
        event = self._latest
        table.caption = Text(
            f"{to_datetime(self._now):%Y-%m-%d %H:%M} UTC, {pipeline.accepted:,} readings, model {forecasts.model}\n"
            + (f"Last decision: {event.version} {event.action}, {event.reason}\n" if event else "")
            + '"vs last" is the error over that of repeating the last value: below 1 is better.\n'
            f"Metrics: {self._address}/metrics   Ctrl-C stops."
        )
        return table


def _short(value: float) -> str:
    return f"{value:.{0 if abs(value) >= 100 else 1 if abs(value) >= 1 else 2}f}"
