"""What Offbeat is measured against. Each runs in a process of its own, and prints its records per CPU second.

python rivals.py NAME BOOTSTRAP TOPIC RECORDS
"""

import asyncio
import json
import sys
import tempfile
import time
from collections import defaultdict, deque
from datetime import datetime, timedelta

WINDOW, VARIABLES, LOOKBACK_MS = 500, 10, 86_400_000


class Meter:
    """Leaves out the first fifth, as a warm-up."""

    def __init__(self, records: int) -> None:
        self._records, self._seen, self._since = records, 0, None

    def done(self, more: int = 1) -> bool:
        self._seen += more
        if self._since is None and self._seen >= self._records // 5:
            self._since = self._seen, time.process_time()
        if finished := self._seen >= self._records:
            print(round((self._seen - self._since[0]) / (time.process_time() - self._since[1])), flush=True)
        return finished


def milliseconds(reading: dict) -> int:
    return int(datetime.fromisoformat(reading["time"]).timestamp() * 1000)


def full_window(now: int) -> list:
    """Stands in for the day before the first record."""
    return [[now - (WINDOW - n) * LOOKBACK_MS // WINDOW, f"variable{n % VARIABLES}", 50.25] for n in range(WINDOW)]


def quix(bootstrap: str, topic: str, records: int, keeping: str) -> None:
    """With no changelog topics, and so no recovery, which is in its favour."""
    from quixstreams import Application
    from quixstreams.dataframe.windows import Collect

    def in_state(reading: dict, state) -> None:
        now = milliseconds(reading)
        window = [*(state.get("window") or full_window(now)), [now, reading["variable"], reading["value"]]]
        while window[0][0] <= now - LOOKBACK_MS:
            del window[0]
        state.set("window", window)

    def in_memory(reading: dict) -> None:
        now, window = milliseconds(reading), windows[reading["entity"]]
        window.append((now, reading["variable"], reading["value"]))
        while window[0][0] <= now - LOOKBACK_MS:
            window.popleft()

    with tempfile.TemporaryDirectory() as folder:
        options = {"auto_offset_reset": "earliest", "use_changelog_topics": False, "loglevel": "ERROR"}
        app = Application(bootstrap, consumer_group=f"{topic}-{keeping}", state_dir=folder, **options)
        timing = {"timestamp_extractor": lambda reading, *_: milliseconds(reading)} if keeping == "window" else {}
        stream, meter, windows = app.dataframe(app.topic(topic, **timing)), Meter(records), defaultdict(deque)
        stream = stream.update(lambda _: meter.done() and app.stop())
        if keeping == "window":
            stream.tumbling_window(timedelta(days=1)).agg(readings=Collect()).final()
        elif keeping == "state":
            stream.update(in_state, stateful=True)
        else:
            stream.update(in_memory)
        app.run()


async def bare(bootstrap: str, topic: str, records: int) -> None:
    from aiokafka import AIOKafkaConsumer

    meter = Meter(records)
    async with AIOKafkaConsumer(topic, bootstrap_servers=bootstrap, auto_offset_reset="earliest") as consumer:
        while not meter.done(sum(map(len, (await consumer.getmany(timeout_ms=1000, max_records=10_000)).values()))):
            pass


async def relay(bootstrap: str, topic: str, records: int) -> None:
    """Passes each record on as it is, until it is stopped."""
    from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

    consumer = AIOKafkaConsumer(topic, bootstrap_servers=bootstrap)
    async with consumer, AIOKafkaProducer(bootstrap_servers=bootstrap) as producer:
        await consumer.seek_to_end()
        print("ready", flush=True)
        async for record in consumer:
            await producer.send(f"{topic}-forecasts", record.value, record.key)


async def diy(bootstrap: str, topic: str, records: int) -> None:
    """A deque per entity; for each record, its grid rebuilt and KAFNet as published run densely."""
    from types import SimpleNamespace

    import numpy as np
    import torch
    from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

    from offbeat_models import Shape, build, dense

    torch.set_num_threads(1)
    model, meter, windows = build("kafnet-published", Shape(VARIABLES, 0, 0, 0)), Meter(records), {}
    numbers = {f"variable{n}": n for n in range(VARIABLES)}
    asked, leads = torch.arange(VARIABLES).repeat_interleave(2), 1 + torch.tensor([1, 4]).repeat(VARIABLES) / 24
    queries = SimpleNamespace(query_window=0 * asked, query_variable=asked, query_time=leads)
    past = [(time, numbers[name], value) for time, name, value in full_window(0)]
    consumer = AIOKafkaConsumer(topic, bootstrap_servers=bootstrap, auto_offset_reset="earliest")
    async with consumer, AIOKafkaProducer(bootstrap_servers=bootstrap) as producer:
        async for record in consumer:
            reading = json.loads(record.value)
            now = milliseconds(reading)
            if (window := windows.get(reading["entity"])) is None:
                window = windows[reading["entity"]] = deque((now + ago, *rest) for ago, *rest in past)
            window.append((now, numbers[reading["variable"]], reading["value"]))
            while window[0][0] <= now - LOOKBACK_MS:
                window.popleft()
            times, variable, value = np.array(window).T
            times, row = np.unique(times, return_inverse=True)
            values, mask = np.zeros((2, 1, len(times), VARIABLES), np.float32)
            values[0, row, variable.astype(int)], mask[0, row, variable.astype(int)] = (value - 55) / 5, 1
            position = torch.tensor(1 + (times[None] - now) / LOOKBACK_MS, dtype=torch.float32)
            with torch.inference_mode():
                grid = dense.DenseBatch(position, torch.from_numpy(values), torch.from_numpy(mask > 0), queries)
                answers = (55 + 5 * dense.forward(model, grid)).reshape(VARIABLES, 2).tolist()
            forecast = {"entity": reading["entity"], "variables": dict(zip(numbers, answers, strict=True))}
            await producer.send(f"{topic}-forecasts", json.dumps(forecast).encode(), record.key)
            if meter.done():
                break


if __name__ == "__main__":
    name, *arguments = *sys.argv[1:4], int(sys.argv[4])
    if name.startswith("quix-"):
        quix(*arguments, keeping=name.removeprefix("quix-"))
    else:
        asyncio.run({"bare": bare, "diy": diy, "relay": relay}[name](*arguments))
