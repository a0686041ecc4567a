import numpy as np
import pytest

from helpers import make_settings, micros, record
from offbeat import Engine, Intake
from offbeat.base.arrays import NEVER
from offbeat.base.durations import SECOND


@pytest.mark.parametrize("seed", range(3))
def test_the_queue_gives_what_a_search_of_every_entity_would(seed):
    settings, rng, now = make_settings(forecast={"min_interval": "2s"}), np.random.default_rng(seed), micros(0)
    engine, intake, made = Engine(settings), Intake(settings), 0
    for step in range(120):
        now += int(rng.uniform(-60, -30) * SECOND if step == 60 else rng.uniform(0, SECOND))
        extras = [{"close": True} if chance < 0.1 else {"value": 1.0} for chance in rng.random(rng.integers(1, 6))]
        records = [record(step / 60, entity=f"e{rng.integers(20)}", **extra) for extra in extras]
        engine.apply([intake.route(intake.check(intake.decode(records)).readings, now)[0]])
        table = engine.entities.table
        owed = np.flatnonzero(table["waiting"] != NEVER)
        due = np.where(table["issued"][owed] > now, now, table["issued"][owed] + 2 * SECOND)
        found = [name for forecasts in iter(lambda now=now: engine.forecast(now), None) for name in forecasts.entities]
        assert sorted(found) == sorted(engine.entities.names[slot] for slot in owed[due <= now])
        assert engine.next_due(now) == min(due[due > now], default=None)
        made += len(found)
    assert made > 100
