"""Chronos-2 (Ansari et al., 2025), a foundation model of 120 million parameters, with no training.

It needs a regular grid. Each series gets one that ends at its last reading, at the median gap of its variable, with
the newest reading of each step and a gap where there is none. Answers are interpolated between steps.
"""

import sys
import time

import numpy as np
import polars as pl

from peers import Task

CONTEXT, MOST_STEPS = 512, 64
LEVELS = {"lower": 0.05, "value": 0.5, "upper": 0.95}


def answer(task: Task) -> pl.DataFrame:
    from chronos import Chronos2Pipeline

    model, began = Chronos2Pipeline.from_pretrained("amazon/chronos-2"), time.process_time()
    readings = pl.concat([task.train, task.stream]).with_columns(pl.col("time").dt.epoch("us")).sort("time")
    gap = pl.col("time").diff().over("entity", "variable")
    gaps = dict(readings.with_columns(gap=gap).group_by("variable").agg(pl.col("gap").median()).rows())
    series = readings.partition_by("entity", "variable", as_dict=True)
    queries = task.queries.with_row_index().with_columns(pl.col("origin", "time").dt.epoch("us"))
    asked, found = [], np.empty((len(queries), len(LEVELS)))
    for (entity, variable, origin), own in queries.partition_by("entity", "variable", "origin", as_dict=True).items():
        past, step = series[entity, variable].filter(pl.col("time") <= origin), gaps[variable] or 1
        times, values = past["time"].to_numpy(), past["value"].to_numpy()
        if (turn := task.variables.turn[task.variables.find([variable])[0]]) > 0:
            values = values[-1] + (values - values[-1] + turn / 2) % turn - turn / 2
        back = np.rint((times[-1] - times) / step).astype(int)
        grid = np.full(min(back[0] + 1, CONTEXT), np.nan, np.float32)
        grid[-1 - back[back < CONTEXT]] = values[back < CONTEXT]
        asked.append((grid, own["index"].to_numpy(), (own["time"].to_numpy() - times[-1]) / step))
    asked.sort(key=lambda one: len(one[0]))  # a batch is padded to its longest
    for first in range(0, len(asked), 64):
        grids, rows, leads = zip(*asked[first : first + 64], strict=True)
        steps = int(np.clip(max(lead.max() for lead in leads) + 1, 1, MOST_STEPS))
        quantiles, _ = model.predict_quantiles(list(grids), steps, list(LEVELS.values()))
        for own, places, lead in zip(quantiles, rows, leads, strict=True):
            curves = np.sort(own[0].numpy(), axis=1).T
            found[places] = np.stack([np.interp(lead, np.arange(1, steps + 1), curve) for curve in curves], axis=1)
    rate = queries.n_unique(["entity", "origin"]) / (time.process_time() - began)
    print(f"Chronos-2 made {rate:.1f} forecasts per CPU second", file=sys.stderr)
    return task.queries.with_columns(**dict(zip(LEVELS, found.T, strict=True)))
