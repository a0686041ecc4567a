"""Turns feeds into views: a random part of one feed, under random settings, from which batches are drawn."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from offbeat import Settings
from offbeat.base.durations import HOUR
from offbeat.forecasting.encoding import Encoder
from offbeat.forecasting.scalers import Prior
from offbeat.history import History
from offbeat.history.log import LOGGED
from offbeat.settings import ForecastSettings, VariableSettings
from offbeat.training.batches import training_batch
from offbeat.training.stats import TrainingStats
from offbeat.windows.variables import Variables
from offbeat_connectors.dialect import folded
from offbeat_models.training import TrainingBatch
from pretraining import simulated

SIMULATED = "simulated"
# Each one's share of the views. A feed that is not listed has 1.
SHARES = {SIMULATED: 20, "physionet2012": 15, "cinc2009_icu_minute": 8, "isd_lite_us": 10, "inmet_brazil": 7}
SHARES |= {"knmi_netherlands": 6, "met_eireann": 3, "molene_brittany": 3, "noaa_buoy_soil_estuary": 8}
SHARES |= {"madrid_air_quality": 6, "uci_building_plant_traffic": 6, "camels_us_rivers": 2, "ctu_chb_labour": 2}
# The presets' names for variables that their aliases do not reach. Units agree.
KNOWN_AS = {"heart_rate_bpm": "HR", "pulse_bpm": "pulse", "respiratory_rate_per_min": "RespRate", "spo2_pct": "SpO2"}
KNOWN_AS |= {"abp_mean_mmhg": "MAP", "abp_systolic_mmhg": "SysABP", "abp_diastolic_mmhg": "DiasABP"}
KNOWN_AS |= {"nbp_mean_mmhg": "NIMAP", "nbp_systolic_mmhg": "SysBP", "nbp_diastolic_mmhg": "DiasBP"}
KNOWN_AS |= {"relative_humidity_pct": "humidity", "station_pressure_hpa": "pressure", "precipitation_mm": "rain"}
KNOWN_AS |= {"sea_level_pressure_hpa": "sea_level_pressure", "wind_speed_ms": "wind_speed", "wind_gust_ms": "wind_gust"}
KNOWN_AS |= {"solar_radiation_wm2": "solar_radiation"}
PRIOR_FEEDS = {"icu": ("physionet2012", "cinc2009_icu_minute"), "weather": ("inmet_brazil", "isd_lite_us")}
AMOUNTS = ("rain", "Urine", "appliances_wh", "lights_wh", "energy_kwh", "vehicles_per_hour")
VIEW_READINGS, SIMULATED_READINGS = 60_000, 12_000
TARGETS_PER_SERIES = 4


@dataclass(frozen=True)
class Feed:
    names: list[str]
    rows: np.ndarray  # LOGGED, by entity and time
    start: np.ndarray  # of each entity's rows
    gap: int  # between one entity's times, as a median

    @classmethod
    def of(cls, readings: pl.DataFrame) -> "Feed":
        if "known_at" in readings.columns:
            readings = readings.filter(pl.col("known_at").is_null())
        readings = readings.with_columns(pl.col("variable").replace(KNOWN_AS)).sort("entity", "time")
        rows, names = np.zeros(len(readings), LOGGED), sorted(readings["variable"].unique())
        rows["entity"], rows["time"] = readings["entity"].rle_id(), readings["time"].dt.epoch("us")
        rows["variable"], rows["value"] = readings["variable"].cast(pl.Enum(names)).to_physical(), readings["value"]
        gaps = np.diff(rows["time"])
        start = np.searchsorted(rows["entity"], np.arange(rows["entity"][-1] + 2))
        return cls(names, rows, start, int(np.median(gaps[gaps > 0])))

    @classmethod
    def simulated(cls, rng: np.random.Generator) -> "Feed":
        gap, time, values = simulated.feed(rng, SIMULATED_READINGS)
        rows = np.zeros(values.size, LOGGED)
        rows["time"], rows["value"] = time.repeat(len(values)), values.T.ravel()
        rows["variable"] = np.tile(np.arange(len(values)), len(time))
        return cls([f"v{number}" for number in range(len(values))], rows, np.array([0, len(rows)]), gap)


def priors(feeds: dict[str, Feed]) -> tuple[Prior, ...]:
    """For each of a preset's variables that its feeds have."""
    found: dict[tuple[str, str], Prior] = {}
    for preset, names in PRIOR_FEEDS.items():
        forecast = {"lookback": "24h", "horizons": ["4h"], "memory": "0s"}
        settings = Settings.from_dict({"preset": preset, "forecast": forecast})
        for feed in (feeds[name] for name in names if name in feeds):
            own = [settings.variable(name) for name in feed.names]
            variables = Variables(settings.variables, 10_000, [*own, *settings.variables])
            rows = feed.rows.copy()
            rows["variable"] = variables.find(own)[rows["variable"]]
            low, high = variables.low[rows["variable"]], variables.high[rows["variable"]]
            rows = rows[(low <= rows["value"]) & (rows["value"] <= high)]
            history = History(rows[: 4 * 10**6], variables, settings)
            stats = TrainingStats(history, np.random.default_rng(0), cells=2_000_000)
            for name in (name for name, count in stats.readings.items() if count > 1000 and name in settings.variables):
                scaler, table = stats.scaler(name), settings.variables[name]
                values = rows["value"][rows["variable"] == variables.names.index(name)]
                same_unit = [other for other, unit in table.sent_in.items() if unit == table.unit]
                spellings = tuple(sorted({folded(str(other)) for other in (name, *table.aliases, *same_unit)}))
                low, high = np.quantile(values, [0.002, 0.998]).tolist()
                seen = max(low - scaler.scale, low / 2) if low > 0 else low - scaler.scale, high + scaler.scale
                numbers = scaler.centre, scaler.scale, scaler.step, seen
                found.setdefault((preset, name), Prior(preset, spellings, table.unit, table.kind == "angle", *numbers))
    return tuple(found[key] for key in sorted(found))


def _forecast_settings(rng: np.random.Generator, gap: int, lasting: int) -> ForecastSettings:
    """For entities that last about so long."""
    lookback = gap * np.exp(rng.uniform(np.log(20), np.log(400)))
    if 5 * simulated.MINUTE <= gap <= 3 * HOUR and rng.random() < 0.75:
        lookback = rng.choice([12, 24, 24, 24, 48, 48, 48, 72, 168]) * HOUR
    lookback = int(min(lookback, 600 * gap, max(lasting * rng.choice([0.5, 0.5, 0.5, 0.25, 1]), 8 * gap)))
    lookback = lookback if lookback < 10 * HOUR else round(lookback / (6 * HOUR)) * 6 * HOUR
    longest = max(lookback // rng.choice([1, 2, 2, 4, 6, 6, 8, 8, 8, 12, 12, 24, 48]), gap)
    horizons = {max(longest // parts // gap, 1) * gap for parts in (1, 2, rng.choice([2, 4, 6, 6, 8, 24]))}
    memory = rng.choice([14, 14, 14, 14, 4, 30]) * lookback
    return ForecastSettings.model_construct(
        lookback=int(lookback), horizons=tuple(sorted(map(int, horizons))), memory=int(memory)
    )


def _lives(feed: Feed, rng: np.random.Generator, lookback: int) -> Iterable[np.ndarray]:
    """Stretches of random entities, many of them short, since the first days matter most."""
    for _ in range(400):
        entity = rng.integers(len(feed.start) - 1)
        rows = feed.rows[feed.start[entity] : feed.start[entity + 1]]
        length = int(lookback * np.exp(rng.uniform(np.log(1.5), np.log(25))))
        latest = np.searchsorted(rows["time"], rows["time"][-1] - length)
        first = np.searchsorted(rows["time"], rows["time"][rng.integers(latest + 1)])
        yield rows[first : np.searchsorted(rows["time"], rows["time"][first] + length)][: VIEW_READINGS // 3]


class View:
    def __init__(self, feed: Feed, general: Encoder, rng: np.random.Generator) -> None:
        sparser = int(rng.choice([1, 1, 1, 1, 1, 2, 3, 6]))
        lasting = int(np.median(feed.rows["time"][feed.start[1:] - 1] - feed.rows["time"][feed.start[:-1]]))
        forecast = _forecast_settings(rng, feed.gap * sparser, lasting)
        wanted = rng.random(len(feed.names)) < rng.choice([1, 1, 1, 0.5, 0.25])
        wanted[feed.rows["variable"][rng.integers(len(feed.rows))]] = True
        kept = np.where(rng.random(len(feed.names)) < 0.15, rng.uniform(0.1, 1, len(feed.names)), 1) * wanted
        parts, size = [], 0
        for life, rows in enumerate(_lives(feed, rng, forecast.lookback)):
            on_time = rows["time"] // feed.gap % sparser == 0
            parts.append(rows[on_time & (rng.random(len(rows)) < kept[rows["variable"]])])
            parts[-1]["entity"] = life
            if (size := size + len(parts[-1])) > min(VIEW_READINGS, 2 * len(feed.rows)):
                break
        log = np.concatenate(parts)
        kinds = {name: "angle" for name in feed.names if "direction" in name and rng.random() < 0.9}
        kinds |= {name: "amount" for name in feed.names if name in AMOUNTS and rng.random() < 0.6}
        named = rng.random() < 0.6
        if not named and rng.random() < 0.4:  # in other units, and perhaps upside down
            plain = np.array([name not in kinds for name in feed.names])[log["variable"]]
            shift = log["value"].std() * rng.normal(0, 3, len(feed.names))[log["variable"]] * (rng.random() < 0.5)
            log["value"] = np.where(plain, rng.choice([1, 1, -1]) * log["value"] + shift, log["value"])
        declared = {name: VariableSettings(kind=kind) for name, kind in kinds.items()}
        self.history = History(log, Variables(declared, len(feed.names), feed.names), Settings(forecast=forecast))
        self.usable = self.history.origins() >= 20
        if not self.usable:
            return
        times = {"lookback": forecast.lookback, "horizon": forecast.longest, "timescale": forecast.timescale}
        self.encoder = replace(general, **times, priors=general.priors if named else ())
        self._stats, self._chances = TrainingStats(self.history, rng, cells=60_000), self.history.chances()
        self._measure = replace(self.encoder, scalers=tuple(map(self._stats.scaler, self._stats.readings)))
        self._emphasis = self._stats.emphasis()
        self.width = len(self._stats.readings)
        self._series = max(
            len(self.encoder.describe(self._stats.sample, self.history.variables).window) / len(self._stats.sample), 1
        )
        self._naive, self._batches = 0.0, 0

    def draw(self, rng: np.random.Generator, series: int) -> TrainingBatch:
        """About so many series. Weights are such that, over time, no change at all would have a loss of 1."""
        count, most = max(round(series / self._series), 2), TARGETS_PER_SERIES * min(self.width, 12)
        examples = self.history.draw(rng, count, self._chances, most=most)
        made = training_batch(examples, self._stats, self.encoder, self._measure, (), self._emphasis, rng)
        self._naive += float(made.weight @ made.target.abs()) + 0.1 * float(made.weight.sum())
        self._batches += 1
        return replace(made, weight=made.weight * self._batches / max(self._naive, 1e-9))


def random_view(feeds: dict[str, Feed | None], general: Encoder, rng: np.random.Generator) -> View:
    """The feed None is a simulated one."""
    shares = np.array([SHARES.get(name, 1) for name in feeds], float)
    while True:
        feed = list(feeds.values())[rng.choice(len(feeds), p=shares / shares.sum())]
        if (view := View(feed or Feed.simulated(rng), general, rng)).usable:
            return view
