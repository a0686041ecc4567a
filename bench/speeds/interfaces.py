"""Times one interface, and prints what one unit of its work costs, in seconds: `python interfaces.py NAME FOLDER`.

It uses only what every release has, so that `release.py` can run it on an earlier one too.
"""

import asyncio
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

FORECAST = {"lookback": "24h", "horizons": ["1h", "4h"]}
TOML = '[forecast]\nlookback = "24h"\nhorizons = ["1h", "4h"]\n'
START, CLIENTS = datetime(2025, 1, 1, tzinfo=UTC), 200
VITALS = [
    ("147842^MDC_ECG_HEART_RATE^MDC", "8867-4", "/min", 80),
    ("150456^MDC_PULS_OXIM_SAT_O2^MDC", "59408-5", "%", 94),
    ("151562^MDC_RESP_RATE^MDC", "9279-1", "/min", 18),
    ("150039^MDC_PRESS_BLD_ART_ABP_MEAN^MDC", "8478-0", "mm[Hg]", 75),
    ("150037^MDC_PRESS_BLD_ART_ABP_SYS^MDC", "8480-6", "mm[Hg]", 115),
]


def reading(entity: str, moment: datetime, number: int) -> dict:
    return {"entity": entity, "time": moment.isoformat(), "variable": f"v{number % 5}", "value": 50 + number * 7 % 11.5}


def hl7(bed: int, moment: datetime, values: list[float]) -> str:
    stamp = f"{moment:%Y%m%d%H%M%S}"
    head = (
        f"MSH|^~\\&|monitor|icu|||{stamp}||ORU^R01|{bed}|P|2.6\rPID|||{bed}^^^hospital^MR||Doe^Jo\rPV1||I|ICU^{bed}\r"
    )
    results = (
        f"OBX|{n}|NM|{code}|1.{n}.1.1|{value}|{unit}^{unit}^UCUM|||||R|||{stamp}\r"
        for n, ((code, _, unit, _), value) in enumerate(zip(VITALS, values, strict=True))
    )
    return f"{head}OBR|1|||182777000^monitoring^SCT|||{stamp}\r{''.join(results)}"


def influx(bed: int, moment: datetime, values: list[float]) -> str:
    fields = ",".join(f"v{n}={value}" for n, value in enumerate(values))
    return f"vitals,bed={bed},ward=icu {fields} {int(moment.timestamp()) * 10**9}"


def fhir(bed: int, moment: datetime, values: list[float]) -> str:
    _, code, unit, _ = VITALS[bed % len(VITALS)]
    head = {"resourceType": "Observation", "id": f"{bed}-{moment.minute}", "status": "final"}
    quantity = {"value": values[bed % len(VITALS)], "unit": unit, "system": "http://unitsofmeasure.org", "code": unit}
    coded = {"code": {"coding": [{"system": "http://loinc.org", "code": code}]}, "valueQuantity": quantity}
    return json.dumps(
        head | {"subject": {"reference": f"Patient/{bed}"}, "effectiveDateTime": moment.isoformat()} | coded
    )


def decoding(spell, folder: Path) -> float:
    """Per reading, in batches of 2,000 records from 1,000 beds. No time comes twice."""
    from offbeat import Intake, Settings

    tables = {"preset": "icu", "forecast": FORECAST, "input": {"format": spell.__name__, "timezone": "Europe/Paris"}}
    intake, rng, costs = Intake(Settings.from_dict(tables)), np.random.default_rng(0), []
    for first in range(0, 12_000, 2000):
        values = (rng.normal(0, 2, (2000, 5)) + [usual for *_, usual in VITALS]).round(1).tolist()
        records = [spell(n % 1000, START + timedelta(seconds=n), own).encode() for n, own in enumerate(values, first)]
        began = time.process_time()
        decoded = intake.decode(records)
        costs.append((time.process_time() - began) / len(decoded))
        assert decoded["reason"].null_count() == len(decoded) >= len(records)
    return float(np.median(costs[1:]))


def feed(as_frame: bool, folder: Path) -> float:
    """Per reading. Ten entities each send one a minute, and each reading brings a forecast."""
    import torch

    from offbeat import Pipeline, Settings

    torch.set_num_threads(1)
    pipeline, spent = Pipeline(Settings.from_dict({"forecast": FORECAST})), 0.0
    for number in range(1500):
        moment = START + timedelta(seconds=6 * number)
        one = reading(f"e{number % 10}", moment, number // 10)
        given, began = (
            pl.DataFrame([one | {"time": moment}]) if as_frame else [json.dumps(one).encode()],
            time.process_time(),
        )
        assert pipeline.feed(given, int(moment.timestamp() * 1e6))
        spent += (time.process_time() - began) * (number >= 700)
    return spent / 800


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _cpu(process: subprocess.Popen) -> float:
    ticks = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def http(folder: Path) -> float:
    """The worker's, per POST. Each client has an entity, and sends its next reading once the last is answered."""
    port, answered = _free_port(), [0]
    (folder / "offbeat.toml").write_text(f"{TOML}[http]\nport = {port}\n")

    async def client(number: int) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for turn in range(10**6):
            body = json.dumps(reading(f"e{number}", START + timedelta(minutes=turn), turn))
            writer.write(
                f"POST /api/readings HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            head = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(head.lower().partition(b"content-length:")[2].split()[0]))
            answered[0] += head.startswith(b"HTTP/1.1 200")

    async def load() -> float:
        clients = [asyncio.create_task(client(number)) for number in range(CLIENTS)]
        await asyncio.sleep(6)
        before = _cpu(worker), answered[0]
        await asyncio.sleep(8)
        assert not any(one.done() for one in clients)
        return (_cpu(worker) - before[0]) / (answered[0] - before[1])

    command = [sys.executable, "-m", "offbeat", "run", "-c", "offbeat.toml"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as worker:
        try:
            ready = ["curl", "--silent", "--fail", "--noproxy", "*", f"127.0.0.1:{port}/readyz"]
            while subprocess.run(ready, check=False, stdout=subprocess.DEVNULL).returncode:
                assert worker.poll() is None
                time.sleep(0.3)
            return asyncio.run(load())
        finally:
            worker.kill()


def _backtest(folder: Path, path: Path) -> float:
    (folder / "offbeat.toml").write_text(TOML)
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-m", "offbeat", "backtest", path, "-c", "offbeat.toml", "-o", "results"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def _stay(name: str, begins: datetime, count: int, minutes: int) -> pl.DataFrame:
    return pl.DataFrame([reading(name, begins + timedelta(minutes=minutes * n), n) for n in range(count)])


def small_files(folder: Path) -> float:
    """The whole command's, for 2,000 stays of 50 readings, each in its own file."""
    (folder / "stays").mkdir()
    for number in range(2000):
        _stay(f"e{number}", START + timedelta(seconds=number), 50, 6).write_csv(folder / "stays" / f"{number}.csv")
    return _backtest(folder, folder / "stays")


def far_apart(folder: Path) -> float:
    """The whole command's, for 100 stays of 1,000 readings, which begin a year apart."""
    stays = (_stay(f"e{number}", START + timedelta(days=365 * number), 1000, 1) for number in range(100))
    pl.concat(stays).write_csv(folder / "stays.csv")
    return _backtest(folder, folder / "stays.csv")


def demo(folder: Path) -> float:
    """Wall time until it prints its first forecast."""
    command, began = [sys.executable, "-u", "-m", "offbeat", "demo", "weather", "--port", "0"], time.monotonic()
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            assert any("vs last" in line for line in process.stdout)
            return time.monotonic() - began
        finally:
            with suppress(ProcessLookupError):
                process.send_signal(signal.SIGKILL)


INTERFACES = {f"decoding_{spell.__name__}": partial(decoding, spell) for spell in (hl7, influx, fhir)}
INTERFACES |= {"feed_records": partial(feed, False), "feed_frames": partial(feed, True)}
INTERFACES |= {timed.__name__: timed for timed in (demo, http, small_files, far_apart)}

if __name__ == "__main__":
    print(INTERFACES[sys.argv[1]](Path(sys.argv[2])))
