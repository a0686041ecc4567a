"""Readings as plain records, for training: from a file, or as the replay store keeps them."""

import numpy as np
import polars as pl

from offbeat.base.arrays import Flags, Ints, Records, joined, keys_of
from offbeat.features.derived import derive
from offbeat.history.events import as_enacted, followed
from offbeat.settings import Settings
from offbeat.settings.expressions import Derivation
from offbeat.windows.thinning import thinned
from offbeat.windows.variables import AMOUNT, Variables
from offbeat_connectors.files.spool import Spool
from offbeat_connectors.readings import CLOSE, MERGE, NAMESAKE, READINGS, REOPEN, RETRACT
from offbeat_connectors.visits import visit_note

SEGMENT_LOOKBACKS = 8  # readings are kept or dropped in runs this long, so that most windows stay whole
ARCHIVED = -1  # the cycle of a reading that was already older than the look-back when it came: it is never recent
# `entity` is its key. `cycle` counts the training runs that came before the row did. `delay` is from its time until it
# was known, where that is recorded: for a reading ahead it is negative. For a MERGE it is the survivor's key.
# `arrival` is when the Learner was told of the row, or 0 until that is known.
LOGGED = np.dtype(
    [
        ("entity", np.int64),
        ("time", np.int64),
        ("value", np.float64),
        ("delay", np.int64),
        ("arrival", np.int64),
        ("cycle", np.int32),
        ("variable", np.int16),
        ("action", np.uint8),
    ]
)


def settle(log: Records, variables: Variables, lookback: int) -> Records:
    """What stands of LOGGED rows, given in order of arrival, after replacement, retraction and thinning.

    Sorted by entity, time and variable, with each close after the readings that it ends. None may be ahead.
    """
    keys, variable = (
        ["entity", "time", "variable"],
        np.where(log["action"] == CLOSE, len(variables), log["variable"].astype(np.int64)),
    )
    rows = pl.DataFrame({name: log[name] for name in ("entity", "time", "action")} | {"variable": variable})
    is_last = pl.any_horizontal(pl.col(key).ne_missing(pl.col(key).shift(-1)) for key in keys)
    standing = rows.with_row_index().sort(*keys, "index").filter(is_last & (pl.col("action") != RETRACT))
    log = log.take(standing["index"].to_numpy())
    log["variable"] = standing["variable"].to_numpy()
    log = thinned(log, standing["entity"].to_numpy(writable=True), np.append(variables.kind == AMOUNT, False), lookback)
    log["variable"][log["action"] == CLOSE] = 0
    return log


def sample(readings: Spool, settings: Settings) -> pl.DataFrame:
    """In order of arrival: all of them, or as many as `training.max_readings` in runs that keep most windows whole."""
    rows, most = readings.readings(), settings.training.max_readings
    rows = rows.select(*READINGS, *{"known_at", "detail", "visit"} & set(rows.collect_schema()), "arrival", "place")
    if len(readings) > most:
        run = pl.col("time").dt.epoch("us") // (SEGMENT_LOOKBACKS * settings.forecast.lookback)
        keys = ["run"] if settings.entities_inform_others else ["entity", "run"]
        runs = rows.with_columns(run=run).group_by(keys).len().collect(engine="streaming").sort(keys)
        runs = runs[np.random.default_rng(settings.seed).permutation(len(runs))]
        chosen = runs.filter(pl.col("len").cast(pl.Int64).cum_sum() - pl.col("len") < most)
        is_event = pl.col("action") >= CLOSE
        kept = rows.filter(~is_event).with_columns(run=run).join(chosen.lazy(), on=keys, how="semi").drop("run")
        rows = pl.concat([kept.head(2 * most), rows.filter(is_event).head(most)])
    return rows.collect(engine="streaming").sort("arrival", "place")


def is_ahead(log: Records, variables: Variables) -> Flags:
    ahead: Flags = np.append(variables.ahead, False)[log["variable"]] & (log["action"] != CLOSE)
    return ahead


def logged(readings: pl.DataFrame, variables: Variables, settings: Settings) -> Records:
    """Returns a checked readings frame as LOGGED rows, with its events followed and its variables derived."""
    log, names = np.zeros(len(readings), LOGGED), readings["entity"].unique().sort()
    log["entity"] = keys_of(names.to_list())[readings["entity"].rank("dense").to_numpy() - 1]
    log["variable"], log["action"] = variables.admit(readings["variable"]), readings["action"]
    log["time"], log["value"] = readings["time"].dt.epoch("us"), readings["value"].to_numpy()
    if "known_at" in readings.columns:
        log["delay"] = (readings["known_at"] - readings["time"]).dt.total_microseconds().fill_null(0)
    is_alias = np.zeros(len(log), bool)
    if len(merges := np.flatnonzero(log["action"] == MERGE)):
        log["delay"][merges] = keys_of(_survivors(readings["detail"].gather(merges), set(names)))
        if "visit" in readings.columns:
            is_alias[merges] = [visit_note(text).several_ids for text in readings["visit"].gather(merges)]
    usable = (log["variable"] >= 0) | np.isin(log["action"], (CLOSE, REOPEN, MERGE))
    log = followed(as_enacted(log.compress(usable), is_alias[usable], settings))
    for derivation in settings.derivations():
        log = joined([log, _derived(log, derivation, variables, settings.forecast.lookback)], LOGGED)
    return log


def _survivors(targets: pl.Series, names: set[str]) -> list[str]:
    """Returns the names that merges lead to. Only a namesake's has its authority in it."""
    return [target if target in names else target.partition(NAMESAKE)[0] for target in targets]


def _derived(log: Records, derivation: Derivation, variables: Variables, lookback: int) -> Records:
    """Returns the values that a derived variable would have had in the windows."""
    read = np.isin(log["variable"], variables.find(derivation.inputs)) | (log["action"] == CLOSE)
    inputs = settle(log.compress(read), variables, lookback)
    life = lives(inputs)
    inputs = inputs.compress(inputs["action"] != CLOSE)
    found = derive(derivation, life, inputs, variables)
    rows = inputs.take(found.cell)
    kept = ~found.lapse
    if found.lapse.any():  # a window takes a lapse only once its clock has passed it
        kept[found.lapse] = found.time[found.lapse] <= _last_clocks(rows[found.lapse], log, variables, lookback)
    rows["variable"] = variables.find([derivation.variable])
    rows["time"] = found.time
    rows["value"] = found.value
    if inputs["delay"].any():  # it is known once all that it may rest on is
        known = pl.DataFrame({"life": life, "time": inputs["time"], "known": inputs["time"] + inputs["delay"]})
        latest = pl.col("known").rolling_max_by("time", f"{derivation.reach + 1}i").over("life")
        rows["delay"] = (known.select(latest).to_series().to_numpy()[found.cell] - found.time).clip(0)
    return rows.compress(kept)


def _last_clocks(rows: Records, log: Records, variables: Variables, lookback: int) -> Ints:
    """Returns the time of the last reading in each row's life. The rows are in order of entity and time."""
    settled = settle(log.compress(~is_ahead(log, variables)), variables, lookback)
    last = settled.compress(settled["action"] != CLOSE)[np.diff(lives(settled), append=-1) != 0]
    ends = pl.DataFrame({"entity": last["entity"], "time": last["time"], "end": last["time"]})
    asked = pl.DataFrame({"entity": rows["entity"], "time": rows["time"]})
    return asked.join_asof(ends, on="time", by="entity", strategy="forward", check_sortedness=False)["end"].to_numpy()


def lives(log: Records) -> Records:
    """For each settled row but the closes, a number from 0 that rises at each entity and after each close."""
    closes = log["action"] == CLOSE
    life = np.cumsum(closes | (log["entity"] != np.roll(log["entity"], 1)))[~closes]
    return np.cumsum(np.diff(life, prepend=life[:1]) != 0)
