import numpy as np
import pytest

from helpers import checked, frame, make_settings, micros
from offbeat import Pipeline
from offbeat.demo import ward
from offbeat.history import History
from offbeat.training import train
from offbeat.windows.subwindows import sub_window_of
from offbeat_models import Worker
from offbeat_models.reimts.levels import cuts_for


def test_windows_are_cut_backwards_by_time():
    position = np.float32([0, 1, 4, 4.5, 9, 14, 14.5, 19, 24]) / 24
    assert sub_window_of(position, cuts_for([10 / 24])).tolist() == [2, 2, 2, 1, 1, 1, 0, 0, 0]
    assert sub_window_of(position, cuts_for([10 / 24, 5 / 24])).tolist() == [4, 4, 4, 3, 3, 2, 1, 1, 0]


@pytest.mark.parametrize("lookback", [24, 36, 48, 168])
def test_a_reading_exactly_one_period_old_is_in_the_older_part(lookback):
    age = np.arange(lookback)
    for period in range(3, lookback):
        assert (sub_window_of(np.float32(1 - age / lookback), cuts_for([period / lookback])) == age // period).all()


def test_reimts_is_handed_its_sub_windows(monkeypatch):
    settings = make_settings(model={"name": "reimts", "periods": ["12h", "6h"]}, training={"max_steps": 1})
    model = train(History.of(checked(ward.readings(beds=1, hours=30), settings), settings), settings)
    given, run = [], Worker.run
    monkeypatch.setattr(Worker, "run", lambda worker, batch: given.append(batch) or run(worker, batch))
    Pipeline(settings.without_learning(), model).feed(
        frame([("a", hour, "HR", 80) for hour in (1, 7, 13, 19, 24)]), micros(24)
    )
    assert given[-1].cell_part.tolist() == [3, 2, 1, 0, 0]
