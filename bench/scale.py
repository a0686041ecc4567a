"""Memory, load time and recovery time at scale, through a Kafka of its own on loopback. Needs Linux's /proc.

Each entity gets 500 simulated readings of ten variables, all within one look-back. The worker has default settings and
a model. It is then killed, its disk is wiped, and a new one is timed until it is ready and answers the API: first
with Numba's cache of compiled code, and then without.

With --soak, entities come and go in real time instead, and memory and disk are sampled each half minute.
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
import time
import tomllib
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl

from deployment import Deployment, LocalKafka, Worker, eventually
from offbeat import Settings
from offbeat.base.durations import HOUR, SECOND
from offbeat.history import History
from offbeat.settings import OWN_TOPICS
from offbeat.training import train
from offbeat_connectors.columns import from_frame
from offbeat_connectors.formats import json as json_format
from offbeat_connectors.log.interface import Outgoing
from offbeat_connectors.readings import TIME

VARIABLES, ROUNDS = 10, 50
START = 1_735_689_600 * SECOND
LOAD = '[forecast]\nlookback = "24h"\nhorizons = ["1h", "4h"]\n'
SOAK = """[forecast]
lookback = "1m"
horizons = ["10s", "30s"]
min_interval = "5s"
[learning]
replay_readings = 100000
"""
SOAK_ENTITIES, SOAK_LIFE_SECONDS = 500, 90


def simulated(entity: np.ndarray, variable: np.ndarray, times: np.ndarray, cycle: int, **extra) -> pl.DataFrame:
    noise = np.random.default_rng(times[0]).normal(size=len(times))
    value = (50 + variable + 5 * np.sin(times / cycle + entity + variable) + noise).round(2)
    frame = pl.DataFrame({"entity": entity, "time": times, "variable": variable, "value": value, **extra})
    names = {name: name + pl.col(name).cast(pl.String) for name in ("entity", "variable")}
    return from_frame(frame.with_columns(pl.col("time").cast(TIME), **names), None)


def one_round(entities: int, number: int) -> pl.DataFrame:
    """One reading of each variable of each entity, at times of their own."""
    entity, variable = np.divmod(np.arange(entities * VARIABLES), VARIABLES)
    length = 23 * HOUR // ROUNDS
    times = (
        START + number * length + np.random.default_rng(number).integers(length // SECOND, size=len(entity)) * SECOND
    )
    return simulated(entity, variable, times, 2 * HOUR).sort("time")


def memory(worker: Worker, field: str = "VmRSS") -> float:
    """In GB. VmHWM is the peak."""
    line = next(x for x in Path(f"/proc/{worker.process.pid}/status").read_text().splitlines() if x.startswith(field))
    return int(line.split()[1]) * 1024 / 1e9


def cpu_seconds(process: Worker | int) -> float:
    ticks = (
        Path(f"/proc/{process if isinstance(process, int) else process.process.pid}/stat")
        .read_text()
        .rpartition(")")[2]
        .split()[11:13]
    )
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def records(deployment: Deployment, readings: pl.DataFrame) -> list[Outgoing]:
    partitions = (readings["entity"].hash() % deployment.kafka.partitions).to_list()
    pairs = zip(json_format.encode(readings), partitions, strict=True)
    return [Outgoing(deployment.kafka.input, data, None, partition) for data, partition in pairs]


def load(deployment: Deployment, model: Path, entities: int) -> dict[str, float]:
    deployment.configure(LOAD, kafka="", learning=True)
    worker, total = deployment.start("-m", model), entities * VARIABLES * ROUNDS
    idle, began = memory(worker), cpu_seconds(worker)

    async def send(cluster) -> None:
        for number in range(ROUNDS):
            await cluster.send(records(deployment, one_round(entities, number)))

    deployment.on_cluster(send)
    eventually(lambda: time.sleep(0.5) or worker.metric("readings_total") == total, "the load", seconds=total / 2000)
    result = {"entities": entities, "cpu_seconds_to_load": round(cpu_seconds(worker) - began, 1)}
    held = total - worker.metric("thinned_total")
    eventually(lambda: worker.metric("window_readings") == held, "the gauge of its windows")
    result |= {"readings": held, "window_bytes_per_reading": round(worker.metric("window_bytes") / held, 1)}
    result |= {"idle_gb": round(idle, 2), "peak_gb_above_idle": round(memory(worker, "VmHWM") - idle, 3)}

    for cache in ("kept", "wiped"):
        worker.kill_and_wipe()
        killed = time.monotonic()
        environment = {"NUMBA_CACHE_DIR": str(deployment.folder / "empty")} if cache == "wiped" else {}
        worker = deployment.start("-m", model, wait=False, environment=environment)
        eventually(worker.ready, "the new worker")
        assert worker.get("/api/forecast", entity="entity0").json()["variables"]
        result[f"seconds_to_serve_with_compiled_code_{cache}"] = round(time.monotonic() - killed, 1)
        eventually(lambda new=worker: new.metric("window_readings") == held, "the gauge of its windows", seconds=30)
        result["peak_gb_above_idle"] = max(result["peak_gb_above_idle"], round(memory(worker, "VmHWM") - idle, 3))
    return result


def soak(deployment: Deployment, broker: LocalKafka, minutes: float) -> dict[str, object]:
    """Half of the entities are closed, and half just fall silent."""
    deployment.configure(SOAK, kafka="", learning=True)
    worker, samples, bed = deployment.start(), [], np.arange(SOAK_ENTITIES)

    def sample(second: int) -> dict[str, float]:
        folders = [path for name in OWN_TOPICS for path in broker.folder.glob(f"data/{deployment.kafka.own(name)}-*")]
        folders += [worker.folder]
        disk = 0
        for path in (path for folder in folders for path in folder.rglob("*")):
            with suppress(FileNotFoundError):
                disk += path.stat().st_blocks * 512
        figures = {name: worker.metric(name) for name in ("entities", "readings_total", "training_runs_total")}
        return {
            "minute": second / 60,
            "memory_mb": round(memory(worker) * 1e3),
            "anonymous_mb": round(memory(worker, "RssAnon") * 1e3),  # without libraries' pages, which Linux may drop
            "disk_mb": round(disk / 1e6),
            **figures,
        }

    async def feed(cluster) -> None:
        began = time.monotonic()
        for second in range(1, int(60 * minutes) + 1):
            stay, age = np.divmod(second + bed, SOAK_LIFE_SECONDS)
            entity, now = stay * SOAK_ENTITIES + bed, np.full(len(bed), time.time_ns() // 1000)
            close = (age == SOAK_LIFE_SECONDS - 1) & (bed % 2 == 0)
            await cluster.send(records(deployment, simulated(entity, age % 5, now, 10 * SECOND, close=close)))
            if second % 30 == 0:
                samples.append(await asyncio.to_thread(sample, second))
                print(json.dumps(samples[-1]), file=sys.stderr)
            await asyncio.sleep(began + second - time.monotonic())

    deployment.on_cluster(feed)
    quarters = np.array_split(np.arange(len(samples)), 4)
    peaks = {
        f"peak_{name}_by_quarter": [max(samples[place][name] for place in quarter) for quarter in quarters]
        for name in ("memory_mb", "anonymous_mb", "disk_mb", "entities")
    }
    return peaks | {"last": samples[-1], "exit_code": worker.stop()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--entities", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--soak", type=float, metavar="MINUTES", help="at least 2")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, LocalKafka(Path(temporary) / "kafka") as broker:
        model = Path(temporary) / "model"
        if not options.soak:
            settings = Settings.from_dict(tomllib.loads(LOAD) | {"training": {"max_steps": 50}})
            train(History.of(pl.concat(one_round(50, n) for n in range(ROUNDS)), settings), settings).save(model)
        for entities in [0] if options.soak else options.entities:
            (folder := Path(temporary) / f"scale{entities}").mkdir()
            deployment = Deployment(broker.bootstrap, folder.name, folder)
            try:
                found = soak(deployment, broker, options.soak) if options.soak else load(deployment, model, entities)
                print(json.dumps(found), flush=True)
            finally:
                deployment.close()


if __name__ == "__main__":
    main()
