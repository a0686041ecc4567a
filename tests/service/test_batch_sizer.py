from offbeat.service.ingest.batch_sizer import BATCH_SECONDS, BatchSizer
from offbeat.settings import BatchSettings


def test_batches_grow_for_a_cheap_format_and_shrink_for_a_costly_one():
    for cost, settled in ((1e-7, 50_000), (5e-6, 10_000), (1e-3, 50), (1, 16)):
        pace = BatchSizer(BatchSettings())
        for _ in range(5):
            pace.note_batch(pace.size, pace.size * cost)
        assert abs(pace.size - settled) <= 1
        pace.note_batch(1, 100 * BATCH_SECONDS)  # one that was not full says nothing
        assert abs(pace.size - settled) <= 1


def test_it_waits_only_while_it_is_busy():
    pace, cpu, deadlines = BatchSizer(BatchSettings(deadline="40ms")), 0, []
    for second, load in enumerate([0.02] * 10 + [1] * 10 + [0.02] * 10):
        pace.note_clocks(second, cpu := cpu + load)
        deadlines.append(pace.deadline)
    assert deadlines[9] < 0.0001 > deadlines[29]
    assert 0.039 < deadlines[19] <= 0.04
