"""How large a micro-batch may grow, and how long to wait for it: prompt when quiet, efficient when busy."""

from offbeat.base.durations import SECOND
from offbeat.settings import BatchSettings

FIRST_SIZE, LEAST_SIZE = 1000, 16
BATCH_SECONDS = 0.05  # of decoding: enough to spread a batch's fixed costs, whatever the format
LOAD_SECONDS = 0.5  # over which the load is measured


class BatchSizer:
    def __init__(self, limits: BatchSettings) -> None:
        self._limits = limits
        self._since: tuple[float, float] | None = None
        self.size = min(FIRST_SIZE, limits.size)
        self.deadline = 0.0  # seconds

    def note_batch(self, records: int, seconds: float) -> None:
        """Only a full batch says anything: a small one's cost is mostly fixed."""
        if records >= self.size:
            fitting = int(records * min(BATCH_SECONDS / max(seconds, 1e-9), 4))
            self.size = min(max(fitting, LEAST_SIZE), self._limits.size)

    def note_clocks(self, wall: float, cpu: float) -> None:
        """Waiting makes batches fewer, which is worth its delay only as the process nears a whole core."""
        then, used = self._since = self._since or (wall, cpu)
        if wall - then >= LOAD_SECONDS:
            load, self._since = min((cpu - used) / (wall - then), 1), (wall, cpu)
            self.deadline = (self.deadline + load**3 * self._limits.deadline / SECOND) / 2
